"""A sparse inverse Cholesky factor of what a low-rank factor leaves out.

What a rough kernel leaves out is local, so each row is predicted well by its nearest earlier rows.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..runtime.randomness import random_stream, shuffled
from ..runtime.team import ALONE
from .preconditioner import LowRankInverse

NEIGHBOURS = 12
_TREE_WIDTH = 10  # a k-d tree is slow in more dimensions, so wider points are projected
_FACTOR_ROWS = 256  # transposed at a time
_GROUPS = {"cpu": 512, "cuda": 2**16}  # neighbourhoods handled at a time


def earlier_neighbours(points: Tensor, seed: int) -> Tensor:
    """(n, NEIGHBOURS + 1): near rows that come earlier in a random order, or -1 for none, and last the row itself."""
    from scipy.spatial import KDTree

    if points.shape[1] > _TREE_WIDTH:
        points = points @ torch.linalg.eigh(points[:: len(points) // 4096 + 1].T.cov())[1][:, -_TREE_WIDTH:]
    random = random_stream(seed, "neighbours")
    order = shuffled(len(points), random, points.device)
    # Jitter stops all the copies of a row from choosing the same few neighbours.
    ordered = points[order].cpu().numpy() + 1e-3 * random.standard_normal(points.shape)
    found, stop = np.full((len(points), NEIGHBOURS + 1), -1), len(points)
    found[:, -1] = np.arange(len(points))
    while stop > 1:
        start, tree = stop * 3 // 4, KDTree(ordered[:stop], leafsize=32, balanced_tree=False)
        near = tree.query(ordered[start:stop], min(stop, NEIGHBOURS + 5), eps=1, workers=torch.get_num_threads())[1]
        near = np.where(near < found[start:stop, -1:], near, -1)
        near = np.take_along_axis(near, np.argsort(near < 0, axis=1, kind="stable")[:, :NEIGHBOURS], 1)
        found[start:stop, : near.shape[1]], stop = near, start
    positions = torch.from_numpy(found).to(order.device)
    return torch.where(positions >= 0, order[positions], -1)[order.argsort()]


class LowRankPlusSparseInverse:
    """(F.T @ F + (G.T @ G)^-1)^-1, where G is the sparse inverse factor of A - F.T @ F + shift I.

    ``blocks`` maps index sets (b, q) to the (b, q, q) blocks of A. The rest is as in `LowRankInverse`, on one rank.
    """

    def __init__(
        self, factor: Tensor, blocks: Callable[[Tensor], Tensor], groups: Tensor, shift: float, excluded: Tensor | None
    ) -> None:
        self._index = groups.clamp_min(0)
        self._values = _inverse_rows(_explained(factor, self._index), blocks, groups, shift)
        by_column = self._index.flatten().argsort(stable=True)
        offsets = torch.searchsorted(self._index.flatten()[by_column], groups[:, -1].contiguous())
        self._transposed = by_column // groups.shape[1], offsets, self._values.flatten()[by_column]
        for rows in factor.split(_FACTOR_ROWS):
            rows.copy_(self._whiten(rows.T).T)
        self._unit = None if excluded is None else torch.nn.functional.normalize(self._whiten(excluded), dim=0)
        self._inner = LowRankInverse(factor, [1.0], self._unit, ALONE)

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        white = self._whiten(rhs)
        white = white if self._unit is None else white - self._unit * (self._unit.T @ white)
        index, offsets, values = self._transposed
        return embedding_bag(index, self._inner.solve(white, which), offsets, mode="sum", per_sample_weights=values)

    def _whiten(self, v: Tensor) -> Tensor:
        """G @ v."""
        return embedding_bag(self._index, v.contiguous(), mode="sum", per_sample_weights=self._values.to(v.dtype))


def _explained(factor: Tensor, index: Tensor) -> Tensor:
    """The blocks of F.T @ F on each neighbourhood."""
    total, step = factor.new_zeros(*index.shape, index.shape[1]), _GROUPS[factor.device.type]
    for rows in factor.split(_FACTOR_ROWS):
        columns = rows.T.contiguous()
        for part, sets in zip(total.split(step), index.split(step)):
            gathered = columns.index_select(0, sets.flatten()).unflatten(0, sets.shape)
            part.baddbmm_(gathered, gathered.mT)
    return total


def _inverse_rows(explained: Tensor, blocks: Callable[[Tensor], Tensor], groups: Tensor, shift: float) -> Tensor:
    """The last row of the inverse Cholesky factor of each neighbourhood's block: the entries of G."""
    rows, step = [], 8 * _GROUPS[groups.device.type]
    for part, sets in zip(explained.split(step), groups.split(step)):
        whole, present = blocks(sets.clamp_min(0)), sets >= 0
        remainder = (whole - part) * (present[:, None] & present[:, :, None])
        rounding = 100 * torch.finfo(part.dtype).eps * whole.diagonal(dim1=1, dim2=2)
        remainder.diagonal(dim1=1, dim2=2).add_(rounding + shift)
        last = torch.zeros_like(remainder[:, :, :1])
        last[:, -1] = 1
        rows.append(torch.linalg.solve_triangular(torch.linalg.cholesky(remainder).mT, last, upper=True)[:, :, 0])
    return torch.cat(rows)
