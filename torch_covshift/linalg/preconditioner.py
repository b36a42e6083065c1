"""The inverse of a low-rank matrix plus a damping, by the Woodbury identity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.team import Team
from .blas import gram, matmul
from .damped import DampedInverse


def least_damping(core: Tensor, dtype: torch.dtype) -> float:
    """For a factor in ``dtype`` with the Gram matrix ``core``: less is lost in subtracting nearly equal vectors."""
    return 2 * torch.finfo(dtype).eps * float(core.trace())


def project_rows(factor: Tensor, excluded: Tensor | None, team: Team) -> None:
    """Take from each row of ``factor`` (r, n), in place, its part along the unit vector ``excluded`` (n, 1)."""
    if excluded is not None:
        along = team.sum(matmul(factor, excluded.to(factor.dtype)))
        factor.addmm_(along, excluded.T.to(factor.dtype), alpha=-1)


class LowRankInverse:
    """(F.T @ F + damping I)^-1 for each of ``dampings``, on the complement of the unit vector ``excluded`` if given.

    ``factor`` is F (r, n), which is overwritten. It and all vectors hold this process's share of the n entries.
    """

    def __init__(self, factor: Tensor, dampings: Sequence[float], excluded: Tensor | None, team: Team) -> None:
        project_rows(factor, excluded, team)
        core = team.sum(gram(factor))
        floor = least_damping(core, factor.dtype)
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
