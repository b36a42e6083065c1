"""The exact solver for linear and polynomial kernels with few enough monomials."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...features.base import Basis
from ...kernels.pairs import call_like_input
from ..base import Job, Prepared, Solver
from ..problem import Problem
from .design import Design
from .direct import PreparedDirect
from .prepared import check_size

_CACHED_VALUES = 2**19  # features and labels in a strip, so that the passes over it stay in the cache
_FEWEST_STRIP_ROWS = 4096  # with fewer, adding up the results of wide strips would show
_FEWEST_VECTOR_FEATURES = 12  # torch's loops along shorter rows are slow, so those are transposed first
_TYPICAL_PLACE = 0.618  # of the total weight; no round share, since a total or a marker may stand at such a row


@dataclass(frozen=True)
class Monomial(Solver):
    basis: Basis

    @property
    def leaves_one_out(self) -> bool:
        return True

    def check(self, job: Job) -> None:
        check_size(job, len(self.basis))

    def prepare(self, problem: Problem) -> Prepared:
        is_linear = self.basis.centers.shape[1] == 1
        return PreparedDirect(self, (_LinearDesign if is_linear else Design)(problem, self.basis))


class _LinearDesign(Design):
    """The features are the rows themselves, after any constant. Passes over memory are then all that a fit costs."""

    def __init__(self, problem: Problem, basis: Basis) -> None:
        super().__init__(problem, basis)
        if problem.rows.device.type == "cpu":
            self.strip_rows = max(_FEWEST_STRIP_ROWS, _CACHED_VALUES // (len(basis) + len(problem.rows.label_mean)))

    def features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        columns = call_like_input(self.basis.kernel.transform, x.to(dtype)).T  # type: ignore[arg-type]
        mixing, first = self.basis.mixing[:, None].to(dtype), len(self.basis) - len(columns)
        short = len(columns) < _FEWEST_VECTOR_FEATURES
        features = columns.new_empty(len(mixing), len(x)) if short else columns.new_empty(len(x), len(mixing)).T
        features[:first] = mixing[:first]
        torch.mul(columns, mixing[first:], out=features[first:])
        return features

    def typical_row(self) -> Tensor:
        """The row at which the running weight passes a fixed share, which takes no random number for each row."""
        rows = self.problem.rows
        if not (rows.resident and rows.device.type == "cpu" and rows.team.size == 1):
            return super().typical_row()
        x, _, weights = next(rows.as_given())
        running = weights.cumsum(0)
        return x[torch.searchsorted(running, _TYPICAL_PLACE * running[-1:])]
