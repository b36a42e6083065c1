"""A sparse inverse Cholesky factor of what a low-rank factor leaves out.

What a rough kernel leaves out is local, so each row is predicted well by its nearest earlier rows.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..runtime.memory import step_size
from ..runtime.team import ALONE
from .preconditioner import LowRankInverse

_MOST_FACTOR_ROWS = 256  # transposed at a time
# The most that one step may allocate: on the CPU to stay near the cache, and on a GPU enough to hide its launches.
_GATHER_BYTES = {"cpu": 7 * 2**20, "cuda": 2**30}
_BLOCK_BYTES = {"cpu": 2**27, "cuda": 2**30}
_ROW_COPIES, _BLOCK_COPIES = 10, 12  # float64 temporaries in evaluating a kernel: of its rows, and of its block
_ROUNDING = 100  # in units of the factor's precision: what subtracting it from a diagonal entry may be off by


class LowRankPlusSparseInverse:
    """(F.T @ F + (G.T @ G)^-1)^-1, where G is the sparse inverse factor of A - F.T @ F + damping I.

    It works in one process. If constructing it fails, F is still whole, and can serve a `LowRankInverse`.

    factor: F (r, n), which the first solve overwrites.
    blocks: maps index sets (b, q) to the (b, q, q) blocks of A.
    groups: (n, q), from `earlier_neighbours`.
    excluded: None, or a unit vector (n, 1) on whose complement to invert.
    width: the most features that ``blocks`` holds for a row, which sets how many sets it is given at once.
    """

    def __init__(
        self,
        factor: Tensor,
        blocks: Callable[[Tensor], Tensor],
        groups: Tensor,
        damping: float,
        excluded: Tensor | None,
        width: int,
    ) -> None:
        self._factor = factor
        self._index = groups.clamp_min(0)
        self._values = _inverse_rows(_explained(factor, self._index), blocks, groups, damping, width)
        by_column = self._index.flatten().argsort(stable=True)
        offsets = torch.searchsorted(self._index.flatten()[by_column], groups[:, -1].contiguous())
        self._transposed = by_column // groups.shape[1], offsets, self._values.flatten()[by_column]
        self._unit = None if excluded is None else torch.nn.functional.normalize(self._whiten(excluded), dim=0)

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        white = self._whiten(rhs)
        white = white if self._unit is None else white - self._unit * (self._unit.T @ white)
        index, offsets, values = self._transposed
        return embedding_bag(index, self._inner.solve(white, which), offsets, mode="sum", per_sample_weights=values)

    @cached_property
    def _inner(self) -> LowRankInverse:
        """(G F.T F G.T + I)^-1."""
        for rows in _strips(self._factor):
            rows.copy_(self._whiten(rows.T).T)
        return LowRankInverse(self._factor, [1.0], self._unit, ALONE)

    def _whiten(self, v: Tensor) -> Tensor:
        """G @ v."""
        return embedding_bag(self._index, v.contiguous(), mode="sum", per_sample_weights=self._values.to(v.dtype))


def _strips(factor: Tensor) -> tuple[Tensor, ...]:
    """The rows of F, as many at a time as can be copied twice."""
    return factor.split(step_size(2 * factor.shape[1] * factor.itemsize, factor.device, _MOST_FACTOR_ROWS))


def _sets_at_a_time(bytes_each: int, most_bytes: dict[str, int], device: torch.device) -> int:
    return step_size(bytes_each, device, most_bytes[device.type] // bytes_each)


def _explained(factor: Tensor, index: Tensor) -> Tensor:
    """The blocks of F.T @ F on each neighbourhood."""
    size = index.shape[1]
    total = factor.new_zeros(len(index), size, size)
    for rows in _strips(factor):
        columns = rows.T.contiguous()
        step = _sets_at_a_time(size * max(size, len(rows)) * factor.itemsize, _GATHER_BYTES, factor.device)
        for part, sets in zip(total.split(step), index.split(step)):
            gathered = columns.index_select(0, sets.flatten()).unflatten(0, sets.shape)
            part.baddbmm_(gathered, gathered.mT)
    return total


def _inverse_rows(
    explained: Tensor, blocks: Callable[[Tensor], Tensor], groups: Tensor, damping: float, width: int
) -> Tensor:
    """The last row of the inverse Cholesky factor of each neighbourhood's block: the entries of G."""
    rows, size = [], groups.shape[1]
    step = _sets_at_a_time(8 * size * (_ROW_COPIES * width + _BLOCK_COPIES * size), _BLOCK_BYTES, groups.device)
    for part, sets in zip(explained.split(step), groups.split(step)):
        whole, present = blocks(sets.clamp_min(0)), sets >= 0
        remainder = (whole - part) * (present[:, None] & present[:, :, None])
        rounding = _ROUNDING * torch.finfo(part.dtype).eps * whole.diagonal(dim1=1, dim2=2)
        remainder.diagonal(dim1=1, dim2=2).add_(rounding + damping)
        last = torch.zeros_like(remainder[:, :, :1])
        last[:, -1] = 1
        rows.append(torch.linalg.solve_triangular(torch.linalg.cholesky(remainder).mT, last, upper=True)[:, :, 0])
    return torch.cat(rows)
