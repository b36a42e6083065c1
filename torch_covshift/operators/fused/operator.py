"""Packs rows for the compiled loops and spreads their work over threads."""

import dataclasses
import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...kernels.pairs import LARGEST_EXPONENT
from ...runtime.memory import free_bytes
from ...runtime.process import serial_blas
from ...runtime.team import ALONE, Team
from ...runtime.threads import in_parallel, split, thread_count
from ..base import EVERYTHING, Index
from ..entries import Entries, RadialEntries
from ..tiled import TiledOperator
from .loops import ROWS, Variant, loops

_TILE = 512
_PANEL_BYTES = 2**18  # of right-hand rows that a panel reads, to stay in the second-level cache
_FEWEST_INNER_FEATURES = 48  # from here, inner products save enough over subtraction to be worth their rounding
_MOST_LOOP_OUTPUTS = 24  # with more, BLAS multiplies a filled tile faster than the loop does
_VECTOR_BYTES = 256 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64  # ROWS of these fit in registers

# Times for one float32 entry, in flops of a large matrix product.
_PROFILE_COST = 18  # the exponential and its polynomial
_FEATURE_COST = 2.3  # a subtraction and a fused multiply-add
_OUTPUT_COST = 3  # a fused multiply-add with its loads
_WRITE_COST = 50  # writing it to fresh memory


class FusedOperator(TiledOperator):
    backend = "fused"

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        dtype, sides = entries.working_dtype, (entries.a.detach(), entries.b.detach())
        self._dtype, self._lanes = np.dtype(f"f{dtype.itemsize}"), _VECTOR_BYTES // dtype.itemsize
        inner, coefficients, root, over_s = True, (), False, False
        if isinstance(entries, RadialEntries):
            factors = entries.factors if entries.a.shape[1] >= _FEWEST_INNER_FEATURES and min(self.shape) > 64 else None
            inner, sides = factors is not None, factors or sides
            coefficients, root, over_s = dataclasses.astuple(entries.profile)
        self._loops = loops(
            Variant(8 * dtype.itemsize, self._lanes, inner, coefficients, root, over_s, LARGEST_EXPONENT[dtype])
        )
        self._a, self._b = (side.numpy() for side in sides)
        self._panel = int(np.clip(_PANEL_BYTES // (self._a.shape[1] * _VECTOR_BYTES) * self._lanes, self._lanes, _TILE))

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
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

    def multiply_twice(self, v: Tensor, weights: Tensor, offset: Tensor) -> Tensor:
        (n, m), outputs = self.shape, v.shape[1]
        left, right, columns = self._left, self._right, self._padded(v.numpy(), self._lanes)
        row_weights, offsets = self._padded(weights.numpy(), ROWS), self._padded(offset.expand(n, -1).numpy(), ROWS)
        vectors = _aligned(outputs, len(columns), dtype=self._dtype)
        vectors[:] = columns.T

        def by_loop(rows: slice) -> np.ndarray:
            out = np.zeros(vectors.shape)
            panel, sums = (_aligned(height, len(columns), dtype=self._dtype) for height in (ROWS, outputs))
            self._loops.multiply_twice(left[rows], right, vectors, row_weights[rows], offsets[rows], out, panel, sums)
            return out.T

        def by_blas(rows: slice) -> np.ndarray:
            out, buffer = np.zeros(columns.shape), _aligned(_TILE // 2, len(columns), dtype=self._dtype)
            for top in range(rows.start, rows.stop, len(buffer)):
                strip = slice(top, min(top + len(buffer), rows.stop))
                tile = self._fill(left, right, strip, slice(0, len(columns)), buffer)
                out += tile.T @ (row_weights[strip, None] * (tile @ columns - offsets[strip]))
            return out

        with serial_blas():
            shares = _whole_steps(len(offsets), ROWS, thread_count(self.cost(2 * outputs)))
            parts = in_parallel(by_loop if 3 * outputs <= _MOST_LOOP_OUTPUTS else by_blas, shares)
        return torch.from_numpy(sum(parts[1:], parts[0])[:m])

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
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

    @property
    def _entry_cost(self) -> float:
        return (_PROFILE_COST + _FEATURE_COST * self._a.shape[1]) * self.slowdown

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
            self._loops.multiply(left, right, np.ascontiguousarray(shares[share]), vectors, out, panel, sums)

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
        self._loops.block(left, right, rows.start, rows.stop, columns.start, columns.stop, self._panel, out)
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
