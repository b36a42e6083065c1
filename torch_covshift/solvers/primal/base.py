"""Solvers that approximate the kernel by features."""

from abc import abstractmethod
from dataclasses import dataclass

import torch

from ...features.base import Basis
from ...inputs import one_of
from ..base import Prepared
from ..costs import FeatureCosts
from ..iteration import IterativeSolver
from ..problem import Problem
from .design import Design
from .direct import PreparedDirect, direct_dtype
from .iterative import PreparedFeatureIterations
from .preconditioner import PILOT_SHARE, SAMPLE_PER_FEATURE, leading_count

_PRICED_ROWS = 2048  # enough for an operator to take the backend that all rows would


@dataclass(frozen=True, kw_only=True)
class FeatureSolver(IterativeSolver):
    """A solver over features, by the ``method`` that `Nystrom` describes.

    Args:
        method: "direct" takes O(n m^2) time, "cg" O(n m) an iteration, and the default "auto" is the cheaper. For "cg",
            ``tol`` bounds the residual in the preconditioner's norm, which measures the error in the fitted values.
    """

    approximate = True

    method: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.method, "method", ("auto", "direct", "cg"))

    @property
    def leaves_one_out(self) -> bool:
        return self.method != "cg"

    @abstractmethod
    def draw(self, problem: Problem) -> Basis: ...

    def prepare(self, problem: Problem) -> Prepared:
        design = Design(problem, problem.basis or self.draw(problem), self.backend)
        direct = (
            self.method == "direct" or problem.leave_one_out or (self.method == "auto" and _direct_is_cheaper(design))
        )
        return PreparedDirect(self, design) if direct else PreparedFeatureIterations(self, design)


def _direct_is_cheaper(design: Design) -> bool:
    rows, basis = design.problem.rows, design.basis
    leading = leading_count(design) if len(basis) < rows.count else len(basis)
    sampled_share = (1 + PILOT_SHARE) * SAMPLE_PER_FEATURE * leading / rows.count * (leading / len(basis)) ** 2
    if sampled_share >= 2 / 3:  # the preconditioner alone would be most of the direct solve
        return True
    some = rows.examples.repeat(64, 1)[:_PRICED_ROWS]

    def product(dtype: torch.dtype, columns: float) -> float:
        return design.operator(some, dtype).cost(round(columns)) / len(some)

    costs = FeatureCosts(len(basis), len(rows.label_mean), basis.mixing.ndim == 2, product, rows.device)
    dtype, sample_dtype = design.dtypes
    iterative = costs.iterative(dtype, len(design.problem.penalties), sample_dtype, sampled_share)
    return design.team.collect(costs.direct(direct_dtype(design)) <= iterative)[0]
