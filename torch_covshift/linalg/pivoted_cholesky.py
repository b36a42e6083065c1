"""Blocked randomly pivoted Cholesky: a low-rank factor of a matrix that is read a few rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..runtime.process import blas_threads
from ..runtime.randomness import exponential, random_stream
from ..runtime.team import ALONE, Team
from .blas import matmul

_OVERSAMPLING = 2  # candidates for each pivot, because some turn out to be near-copies of others
_ROUNDING = 30  # in units of the factor's precision: a smaller share of a diagonal entry is rounding error
_LEAST_NEW_SHARE = 1e-3  # of a candidate's remainder, which the block's other pivots must leave for it to be taken
_HOST_ROWS = 1024  # so few are factored on the host faster than a GPU's launches take
_THREADED_ROWS = 4096  # so many take seconds to factor, beside which two pools of threads hardly disturb each other
_LEAST_PIVOT_SHARE = 0.05  # of the largest remainder, in a block: rounding grows with the inverse of this


def greedy_cholesky(matrix: Tensor, floor: float, limit: int) -> tuple[Tensor, Tensor]:
    """Up to ``limit`` pivots, largest remainder first and all above ``floor``, and the Cholesky factor on them.

    A large matrix on a GPU stays there. Its pivots are then greedy within blocks, and nearly so between them.
    """
    if matrix.device.type == "cpu" or len(matrix) <= _HOST_ROWS:
        return _greedy_on_host(matrix, floor, limit)
    remainder = matrix.double()
    alive = torch.arange(len(matrix), device=matrix.device)  # the rows that the remainder still has
    columns = remainder.new_zeros(len(matrix), min(limit, len(matrix)))
    pivots = alive[:0]
    while len(alive) and (rank := len(pivots)) < limit:
        largest, candidates = remainder.diagonal().topk(min(_HOST_ROWS, len(alive)))
        least = max(floor, _LEAST_PIVOT_SHARE * float(largest[0]))
        chosen, lower = _greedy_on_host(remainder[candidates[:, None], candidates], least, limit - rank)
        if len(chosen) == 0:
            break
        chosen = candidates[chosen]
        new = torch.linalg.solve_triangular(lower, remainder[chosen], upper=False).T
        new[chosen] = lower
        columns[alive, rank : rank + len(chosen)] = new
        pivots = torch.cat([pivots, alive[chosen]])
        left = (remainder.diagonal() - new.square().sum(1)).index_fill_(0, chosen, 0)
        kept = (left > floor).nonzero()[:, 0]
        alive, new = alive[kept], new[kept]
        remainder = remainder[kept[:, None], kept].addmm_(new, new.T, alpha=-1)
    return pivots, columns[pivots, : len(pivots)]


def _greedy_on_host(matrix: Tensor, floor: float, limit: int) -> tuple[Tensor, Tensor]:
    from scipy.linalg.lapack import dpstrf

    array = matrix.double().cpu().numpy()
    with blas_threads(torch.get_num_threads() if len(array) >= _THREADED_ROWS else 1):
        factor, order, rank, _ = dpstrf(array.T, tol=floor, lower=True)  # the same matrix, in LAPACK's order
    rank = min(rank, limit) if array.diagonal().max() > floor else 0  # LAPACK always takes a first pivot
    pivots = torch.from_numpy(order[:rank].astype(np.int64) - 1)
    return pivots.to(matrix.device), torch.from_numpy(factor[:rank, :rank].T).contiguous().triu_().T.to(matrix.device)


def tapered(spread: Tensor) -> Tensor:
    """Scales that leave a diagonal falling slightly, so that order, not rounding, breaks ties between pivots."""
    return spread * torch.linspace(1, 1.01, len(spread), dtype=spread.dtype, device=spread.device)


class PivotedCholesky:
    """Builds F with F.T @ F close to S K S, where S = diag(scale), by pivots drawn in proportion to what F misses.

    ``block(rows, columns)`` reads K. Each process of ``team`` holds its share of the columns of F.
    """

    def __init__(
        self,
        block: Callable[[Tensor, Tensor | slice], Tensor],
        diagonal: Tensor,
        scale: Tensor,
        max_rank: int,
        dtype: torch.dtype,
        seed: int = 0,
        team: Team = ALONE,
    ) -> None:
        self._block = block
        self._scale = scale
        self._team = team
        # All processes must draw the same pivots, and long draws differ between a CPU and a GPU.
        self._drawn_on = scale.device if len(set(team.collect(scale.device.type))) == 1 else torch.device("cpu")
        self._random = random_stream(seed, "pivots")
        self._own = team.share(len(scale))
        self._diagonal = diagonal.double() * scale**2
        self._storage = torch.empty(max_rank, len(scale[self._own]), dtype=dtype, device=scale.device)
        self._floor = _ROUNDING * torch.finfo(dtype).eps
        self.remainder = self._diagonal.clone()  # the diagonal of S K S - F.T @ F
        self.pivots = torch.empty(0, dtype=torch.long, device=scale.device)

    @property
    def rank(self) -> int:
        return len(self.pivots)

    @property
    def factor(self) -> Tensor:
        return self._storage[: self.rank]

    def grow(self, size: int) -> float:
        """Add up to ``size`` rows to F. Returns their mean squared norm, or 0 if the matrix or storage is used up."""
        size = min(size, len(self._storage) - self.rank)
        candidates = self._draw(_OVERSAMPLING * size)
        if len(candidates) == 0:
            return 0.0
        known, scale = self._columns(candidates), self._scale[candidates]
        core = self._block(candidates, candidates).double() * scale * scale[:, None] - matmul(known.T, known)
        # On a unit diagonal, the greedy order drops near-copies of other candidates and keeps the draw's fairness.
        spread = tapered(self.remainder[candidates].sqrt())
        floor = max(_LEAST_NEW_SHARE, self._floor * float((self._diagonal[candidates] / spread**2).min()))
        chosen, lower = greedy_cholesky(core / spread / spread[:, None], min(floor, 0.5), size)
        if len(chosen) == 0:
            return 0.0
        inverse = torch.linalg.solve_triangular(lower, torch.diag(1 / spread[chosen]), upper=False)
        mixing = torch.cat([-matmul(inverse, known[:, chosen].T.double()), inverse * scale[chosen]], 1)
        new = self._storage[self.rank : self.rank + len(chosen)]
        torch.mul(self._block(candidates[chosen], self._own), self._scale[self._own].to(new.dtype), out=new)
        rows = matmul(mixing.to(new.dtype), self._storage[: self.rank + len(chosen)])
        new.copy_(rows)
        explained = self._team.join(rows.square_().sum(0), len(self._scale))
        self.pivots = torch.cat([self.pivots, candidates[chosen]])
        self.remainder = (self.remainder - explained).clamp_min(0).index_fill(0, self.pivots, 0)
        return float(explained.sum()) / len(chosen)

    def _draw(self, size: int) -> Tensor:
        """Distinct indices, in proportion to the remainder."""
        mass = torch.where(self.remainder > self._floor * self._diagonal, self.remainder, 0)
        waits = exponential(len(mass), self._random, self._drawn_on).to(mass.device)
        return (mass / waits).topk(min(size, int(mass.count_nonzero()))).indices

    def _columns(self, index: Tensor) -> Tensor:
        """F[:, index], from whichever processes hold them."""
        held = (index >= self._own.start) & (index < self._own.stop)
        columns = self.factor.new_zeros(self.rank, len(index))
        columns[:, held] = self.factor[:, index[held] - self._own.start]
        return self._team.sum(columns)
