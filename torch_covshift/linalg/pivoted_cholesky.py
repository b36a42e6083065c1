"""Blocked randomly pivoted Cholesky: a low-rank factor of a matrix that is read a few rows at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..runtime.process import serial_blas
from ..runtime.randomness import random_stream
from ..runtime.team import ALONE, Team
from .blas import matmul

_OVERSAMPLING = 2


def greedy_cholesky(matrix: Tensor, floor: float, limit: int) -> tuple[Tensor, Tensor]:
    """Up to ``limit`` pivots, largest remainder first and all above ``floor``, and the Cholesky factor on them."""
    from scipy.linalg.lapack import dpstrf

    with serial_blas():
        factor, order, rank, _ = dpstrf(matrix.double().cpu().numpy(), tol=floor, lower=True)
    rank = min(rank, limit) if matrix.diagonal().max() > floor else 0
    pivots = torch.from_numpy(order[:rank].astype(np.int64) - 1)
    return pivots.to(matrix.device), torch.from_numpy(np.tril(factor[:rank, :rank])).to(matrix.device)


def tapered(spread: Tensor) -> Tensor:
    """Scales that leave a diagonal falling slightly, so that order, not rounding, breaks ties between pivots."""
    return spread * torch.linspace(1, 1.01, len(spread), dtype=spread.dtype, device=spread.device)


class PivotedCholesky:
    """Builds F with F.T @ F close to S K S, where S = diag(scale), by pivots drawn in proportion to what F misses.

    ``block(rows, columns)`` reads K. Each rank of ``team`` holds its share of the columns of F.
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
        self._block, self._scale, self._team = block, scale, team
        self._random = random_stream(seed, "pivots")
        self._own = team.share(len(scale))
        self._diagonal = diagonal.double() * scale**2
        self._storage = torch.empty(max_rank, len(scale[self._own]), dtype=dtype, device=scale.device)
        self._floor = 30 * torch.finfo(dtype).eps  # a smaller share of a diagonal entry is rounding error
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
        floor = max(1e-3, self._floor * float((self._diagonal[candidates] / spread**2).min()))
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
        waits = torch.from_numpy(self._random.standard_exponential(len(mass))).to(mass.device)
        return (mass / waits).topk(min(size, int(mass.count_nonzero()))).indices

    def _columns(self, index: Tensor) -> Tensor:
        """F[:, index], from whichever ranks hold them."""
        held = (index >= self._own.start) & (index < self._own.stop)
        columns = self.factor.new_zeros(self.rank, len(index))
        columns[:, held] = self.factor[:, index[held] - self._own.start]
        return self._team.sum(columns)
