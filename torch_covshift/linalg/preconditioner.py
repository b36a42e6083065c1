"""The inverse of a low-rank matrix plus a damping, by the Woodbury identity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.team import Team
from .blas import gram, matmul
from .damped import DampedInverse


class LowRankInverse:
    """(F.T @ F + damping I)^-1 for each of ``dampings``, on the complement of the unit vector ``excluded`` if given.

    ``factor`` is F (r, n), which is overwritten. It and all vectors hold this process's share of the n entries.
    """

    def __init__(self, factor: Tensor, dampings: Sequence[float], excluded: Tensor | None, team: Team) -> None:
        if excluded is not None:
            along = team.sum(matmul(factor, excluded.to(factor.dtype)))
            factor.addmm_(along, excluded.T.to(factor.dtype), alpha=-1)
        core = team.sum(gram(factor))
        # A smaller damping would be lost when the identity subtracts nearly equal vectors.
        floor = 2 * torch.finfo(factor.dtype).eps * float(core.trace())
        dampings = [max(damping, floor) for damping in dampings]
        self._factor = factor
        self._team = team
        self._dampings = core.new_tensor(dampings)
        self._core = DampedInverse.of(core, dampings)

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        """Column j of ``rhs`` (n, k) solved with the damping numbered ``which[j]``."""
        size = self._team.sum(rhs.square().sum(0)).sqrt().clamp_min(torch.finfo(rhs.dtype).tiny)
        small = self._team.sum(matmul(self._factor, (rhs / size).to(self._factor.dtype)).double())
        explained = matmul(self._core.solve(small, which).T.to(self._factor.dtype), self._factor).T
        return (rhs - explained * size) / self._dampings[which]
