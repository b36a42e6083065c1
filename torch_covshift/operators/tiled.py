"""Products by dense tiles: any kernel on any device, and the base that faster backends override."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..linalg.blas import summed_closely
from ..runtime.memory import free_bytes
from ..runtime.rates import slowdown
from ..runtime.team import ALONE, Team
from .base import EVERYTHING, EntryOperator, Index
from .entries import Entries
from .gradients import differentiable_product

_CPU_TILE_SIDE = 512  # stays in the cache
_DEVICE_TILE_SIDE = 8192  # hides the time of launching kernels
_SHARED_TILE_SIDE = 4096  # processes must cut alike, whatever memory each has
_LEAST_SIDE = 128  # and its multiples suit the blocks of a GPU's matrix products
_BYTES_PER_ENTRY = 256  # a tile's temporaries and gradients, with room to spare
_OUTPUT_COST = 3  # for each entry: a multiplication and an addition, at the lower rate of a thin matrix product


class TiledOperator(EntryOperator):
    backend = "tiled"
    divides_by_rows = False  # whether each process takes its share of the rows, in place of the backend's own plan

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries)
        self._row_shares: dict[tuple[int, int], TiledOperator] = {}

    def apply(self, v: Tensor) -> Tensor:
        return differentiable_product(self, v)

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        if team.size == 1 or not self.divides_by_rows:
            return self.summand(v, team)
        rows = team.share(self.shape[0])
        product = v.new_zeros(self.shape[0], v.shape[1], dtype=torch.float64)
        product[rows] = self._on_rows(rows.start, rows.stop).multiply(v)
        return product

    def summand(self, v: Tensor, team: Team) -> Tensor:
        """`multiply`, with the work divided as suits this backend."""
        product = v.new_zeros(self.shape[0], v.shape[1], dtype=torch.float64)
        v = v.to(self.entries.working_dtype)
        for rows, columns in list(self.tiles(team, self.symmetric))[team.process :: team.size]:
            tile = self.entries.tile(rows, columns)
            product[rows] += summed_closely(tile, v[columns])
            if self.symmetric and rows != columns:
                product[columns] += summed_closely(v[rows].T, tile).T
        return product

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        i, j = (at if isinstance(at, Tensor) else range(size)[at] for size, at in zip(self.shape, (rows, columns)))
        block = torch.empty(len(i), len(j), dtype=self.dtype, device=self.device)
        for down, across in _tiles(len(i), len(j), self._side(ALONE), False):
            block[down, across] = self.entries.tile(_as_index(i[down]), _as_index(j[across]))
        return block

    def cost(self, outputs: int) -> float:
        entry = self.entries.tile_cost / (1 + self.symmetric) + _OUTPUT_COST * outputs
        return self.shape.numel() * entry * self.slowdown

    @property
    def slowdown(self) -> float:
        """How many times as long the arithmetic takes as it would in float32."""
        return slowdown(self.entries.working_dtype, self.device)

    def tiles(self, team: Team = ALONE, upper_only: bool = False) -> Iterator[tuple[slice, slice]]:
        return _tiles(self.shape[0], self.shape[1], self._side(team), upper_only)

    def _on_rows(self, start: int, stop: int) -> "TiledOperator":
        """The operator of some of the rows, which is kept for the next product."""
        kept = self._row_shares
        if (start, stop) not in kept:
            kept[start, stop] = type(self)(dataclasses.replace(self.entries, a=self.entries.a[start:stop]))
        return kept[start, stop]

    def _side(self, team: Team) -> int:
        if self.device.type == "cpu":
            return _CPU_TILE_SIDE
        return _SHARED_TILE_SIDE if team.size > 1 else self._device_side

    @cached_property
    def _device_side(self) -> int:
        side = math.isqrt(max(0, free_bytes(self.device)) // _BYTES_PER_ENTRY)
        return max(_LEAST_SIDE, min(_DEVICE_TILE_SIDE, side - side % _LEAST_SIDE))


def _as_index(at: Tensor | range) -> Index:
    return slice(at.start, at.stop, at.step) if isinstance(at, range) else at


def _tiles(height: int, width: int, side: int, upper_only: bool) -> Iterator[tuple[slice, slice]]:
    """Squares, stretched to the same area where the matrix is thinner than one."""
    tall, wide = (side if upper_only else max(side, side * side // max(16, other)) for other in (width, height))
    for top in range(0, height, tall):
        for left in range(top if upper_only else 0, width, wide):
            yield slice(top, top + tall), slice(left, left + wide)
