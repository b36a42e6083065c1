"""Packs rows for the compiled loops and spreads their work over threads."""

import math
from collections.abc import Hashable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...runtime.memory import free_bytes
from ...runtime.process import serial_blas
from ...runtime.randomness import random_stream
from ...runtime.team import ALONE, Team
from ...runtime.threads import in_parallel, split, thread_count
from ..base import EVERYTHING, Index, Twice
from ..compiled import CompiledOperator, excess_error
from ..entries import Entries
from ..tiled import TiledOperator
from .loops import loops
from .panel import ROWS
from .program import Program, program

_TILE = 512
_PANEL_BYTES = 2**18  # of right-hand rows that a panel reads, to stay in the second-level cache
_MOST_LOOP_OUTPUTS = 24  # with more, BLAS multiplies a filled tile faster than the loop does
_TRIAL_ROWS = 100  # shapes are not compiled in, so a corner of the matrix checks the same code

# Times for one float32 entry, in flops of a large matrix product.
_OUTPUT_COST = 3  # a fused multiply-add with its loads
_WRITE_COST = 50  # writing it to fresh memory


class FusedOperator(CompiledOperator):
    backend = "fused"

    def __init__(self, entries: Entries, given: Program | None = None) -> None:
        super().__init__(entries)
        self._program = given or program(entries)
        self._variant, a, b, self._plan, cost = self._program
        self._entry_cost = cost * self.slowdown
        self._dtype, self._lanes = self._plan.dtype, self._variant.lanes
        self._loops = loops(self._variant)
        self._a, self._b = a.numpy(), b.numpy()
        vectors = _PANEL_BYTES // (a.shape[1] * self._lanes * self._dtype.itemsize)
        self._panel = int(np.clip(vectors * self._lanes, self._lanes, _TILE))

    def variant(self, outputs: int) -> Hashable:
        return self._variant, outputs > _MOST_LOOP_OUTPUTS

    def trial(self, v: Tensor, checked: list[Tensor]) -> float:
        corner, v = self._corner(v.shape[1])
        return excess_error(corner.entries, v, corner.launch(v))

    def multiply_twice(self, v: Tensor, weights: Tensor, offset: Tensor) -> Twice:
        def trial() -> float:
            corner, u = self._corner(v.shape[1])
            product = corner._multiply_twice(u, u.new_ones(corner.shape[0]), torch.zeros_like(u[:1])).sums
            return excess_error(corner.entries.transposed(), TiledOperator(corner.entries).multiply(u), product)

        trusted = self.trusts((self.variant(3 * v.shape[1]), "twice"), trial)
        return (self._multiply_twice if trusted else super().multiply_twice)(v, weights, offset)

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        def trial() -> float:
            corner, v = self._corner(1)
            return excess_error(corner.entries, v, corner._block(EVERYTHING, EVERYTHING).double() @ v)

        return (self._block if self.trusts((self._variant, "block"), trial) else super().block)(rows, columns)

    def _corner(self, outputs: int) -> tuple["FusedOperator", Tensor]:
        """This very program on the first few rows and columns, and vectors to try it on."""
        cut = self._program._replace(a=self._program.a[:_TRIAL_ROWS], b=self._program.b[:_TRIAL_ROWS])
        corner = FusedOperator(self.entries.corner(_TRIAL_ROWS), cut)
        return corner, torch.from_numpy(random_stream(0, "trial").standard_normal((corner.shape[1], outputs)))

    def launch(self, v: Tensor, team: Team = ALONE) -> Tensor:
        threads = thread_count(self.cost(v.shape[1]) / team.size)
        tiles = self._tiles[team.process :: team.size]
        # Threads that own whole rows of tiles share one result; otherwise each needs its own.
        private = self.symmetric or team.size > 1 or self.shape[0] < 8 * threads * _TILE
        group = 1 if private else -(-self.shape[1] // _TILE)
        shares = [tiles[group * part.start : group * part.stop] for part in split(len(tiles) // group, threads)]
        bytes_per_output = 8 * len(self._left) * (threads if private else 1)
        step = v.shape[1] if v.shape[1] * bytes_per_output < 2**27 else free_bytes(self.device) // 8 // bytes_per_output
        parts = [self._multiply(part.detach().numpy(), shares, private) for part in v.split(max(1, step), 1)]
        return torch.from_numpy(np.hstack(parts))

    def _multiply_twice(self, v: Tensor, weights: Tensor, offset: Tensor) -> Twice:
        (n, m), outputs = self.shape, v.shape[1]
        left, right, columns = self._left, self._right, self._padded(v.numpy(), self._lanes)
        row_weights = self._padded(weights.numpy(), ROWS)
        misfits = self._padded(offset.expand(n, outputs).numpy(), ROWS)  # they take the place of the offsets
        vectors = _aligned(outputs, len(columns), dtype=self._dtype)
        vectors[:] = columns.T

        def by_loop(rows: slice) -> np.ndarray:
            out = np.zeros(vectors.shape)
            panel, sums = (_aligned(height, len(columns), dtype=self._dtype) for height in (ROWS, outputs))
            self._loops.multiply_twice(
                left[rows], right, self._plan, vectors, row_weights[rows], misfits[rows], out, panel, sums
            )
            return out.T

        def by_blas(rows: slice) -> np.ndarray:
            out, buffer = np.zeros(columns.shape), _aligned(_TILE // 2, len(columns), dtype=self._dtype)
            for top in range(rows.start, rows.stop, len(buffer)):
                strip = slice(top, min(top + len(buffer), rows.stop))
                tile = self._fill(left, right, strip, slice(0, len(columns)), buffer)
                misfits[strip] = tile @ columns - misfits[strip]
                out += tile.T @ (row_weights[strip, None] * misfits[strip])
            return out

        with serial_blas():
            shares = _whole_steps(len(misfits), ROWS, thread_count(self.cost(2 * outputs)))
            parts = in_parallel(by_loop if 3 * outputs <= _MOST_LOOP_OUTPUTS else by_blas, shares)
        return Twice(torch.from_numpy(misfits[:n]).double(), torch.from_numpy(sum(parts[1:], parts[0])[:m]))

    def _block(self, rows: Index, columns: Index) -> Tensor:
        a, b = (
            side[at.numpy() if isinstance(at, Tensor) else at] for side, at in ((self._a, rows), (self._b, columns))
        )
        left = self._padded(a, ROWS)
        right = self._right if isinstance(columns, slice) and len(b) == len(self._b) else self._packed(b)
        width = len(right) * self._lanes
        block = torch.empty(len(left), width, dtype=self.entries.working_dtype, device=self.device)
        out, threads = block.numpy(), thread_count(len(a) * len(b) * (self._entry_cost + _WRITE_COST))
        shares = _whole_steps(len(left), ROWS, threads)
        in_parallel(lambda part: self._fill(left, right, part, slice(0, width), out[part]), shares)
        return block[: len(a), : len(b)].to(self.dtype)

    def cost(self, outputs: int) -> float:
        return self.shape.numel() * (self._entry_cost / (1 + self.symmetric) + _OUTPUT_COST * self.slowdown * outputs)

    @cached_property
    def _left(self) -> np.ndarray:
        return self._padded(self._a, self._lanes)

    @cached_property
    def _right(self) -> np.ndarray:
        return self._packed(self._b)

    @cached_property
    def _tiles(self) -> np.ndarray:
        """Rows of (top, bottom, start, stop, whether the tile stands for its mirror image too)."""
        height = len(self._left) if self.symmetric else -(-self.shape[0] // ROWS) * ROWS
        width = len(self._right) * self._lanes
        tops, starts = np.arange(0, height, _TILE), np.arange(0, width, _TILE)
        down, across = np.nonzero(tops[:, None] <= (starts if self.symmetric else starts + height))
        top, start = tops[down], starts[across]
        mirrored = (top != start) & self.symmetric
        return np.stack([top, np.minimum(top + _TILE, height), start, np.minimum(start + _TILE, width), mirrored], 1)

    def _multiply(self, v: np.ndarray, shares: list[np.ndarray], private: bool) -> np.ndarray:
        left, right, columns, outputs = self._left, self._right, self._padded(v, self._lanes), v.shape[1]
        results = np.zeros((len(shares) if private else 1, len(left) * outputs))

        def by_loop(share: int) -> None:
            panel, sums = (_aligned(height, self._panel, dtype=self._dtype) for height in (ROWS, outputs))
            out = results[share % len(results)].reshape(outputs, -1)
            self._loops.multiply(
                left, right, self._plan, np.ascontiguousarray(shares[share]), vectors, out, panel, sums
            )

        def by_blas(share: int) -> None:
            out, buffer = results[share % len(results)].reshape(-1, outputs), _aligned(_TILE, _TILE, dtype=self._dtype)
            for top, bottom, start, stop, mirrored in shares[share].tolist():
                tile = self._fill(left, right, slice(top, bottom), slice(start, stop), buffer)
                out[top:bottom] += tile @ columns[start:stop]
                if mirrored:
                    out[start:stop] += tile.T @ columns[top:bottom]

        if outputs > _MOST_LOOP_OUTPUTS:
            with serial_blas():
                in_parallel(by_blas, range(len(shares)))
            return results.sum(0).reshape(-1, outputs)[: self.shape[0]]
        vectors = _aligned(outputs, len(columns), dtype=self._dtype)
        vectors[:] = columns.T
        in_parallel(by_loop, range(len(shares)))
        return results.sum(0).reshape(outputs, -1).T[: self.shape[0]]

    def _fill(self, left: np.ndarray, right: np.ndarray, rows: slice, columns: slice, out: np.ndarray) -> np.ndarray:
        self._loops.block(left, right, self._plan, rows.start, rows.stop, columns.start, columns.stop, self._panel, out)
        return out[: rows.stop - rows.start, : columns.stop - columns.start]

    def _padded(self, rows: np.ndarray, multiple: int) -> np.ndarray:
        padded = np.zeros((-(-len(rows) // multiple) * multiple, *rows.shape[1:]), self._dtype)
        padded[: len(rows)] = rows
        return padded

    def _packed(self, rows: np.ndarray) -> np.ndarray:
        groups = self._padded(rows, self._lanes).reshape(-1, self._lanes, rows.shape[1])
        packed = _aligned(len(groups), rows.shape[1], self._lanes, dtype=self._dtype)
        torch.from_numpy(packed).copy_(torch.from_numpy(groups).mT)
        return packed


def _aligned(*shape: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def _whole_steps(length: int, step: int, parts: int) -> list[slice]:
    return [slice(part.start * step, part.stop * step) for part in split(length // step, parts)]
