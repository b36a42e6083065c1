"""Solvers that approximate the kernel by features."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from ...features.base import Basis
from ...inputs import one_of
from ...runtime.progress import progress_bar
from ..base import Prepared
from ..costs import FeatureCosts, entry_cost, expected_seconds
from ..iteration import IterativeSolver
from ..problem import Problem
from .design import Design
from .direct import PreparedDirect, direct_dtype
from .iterative import PreparedFeatureIterations
from .preconditioner import PILOT_PER_FEATURE, SAMPLE_PER_FEATURE, leading_count

_FEWEST_TIMED_ENTRIES = 2**26  # a fit with fewer is over before anyone wonders how long it takes
_PRICED_ROWS = 2048  # enough for an operator to take the backend that all rows would


@dataclass(frozen=True, kw_only=True)
class FeatureSolver(IterativeSolver):
    """A solver over features, by the ``method`` that `Nystrom` describes.

    Args:
        method: "direct" takes O(n m^2) time, "cg" O(n m) an iteration, and the default "auto" is the cheaper. For "cg",
            ``tol`` bounds the residual in the preconditioner's norm, which measures the error in the fitted values.
    """

    approximate = True
    whitened: ClassVar[bool] = False  # whether its features are a triangular mixing of kernel columns

    method: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.method, "method", ("auto", "direct", "cg"))

    @property
    def leaves_one_out(self) -> bool:
        return self.method != "cg"

    @property
    def feature_count(self) -> int:
        """The most that it draws, which says how long a fit takes; 0 if unknown."""
        return 0

    @abstractmethod
    def draw(self, problem: Problem) -> Basis: ...

    def prepare(self, problem: Problem) -> Prepared:
        method = "direct" if problem.leave_one_out else self.method
        seconds = self._expected_seconds(problem, method)
        with progress_bar("features", seconds=seconds):
            design = Design(problem, problem.basis or self.draw(problem), self.backend)
            if method == "direct" or (method == "auto" and _direct_is_cheaper(design)):
                return PreparedDirect(self, design)
            return PreparedFeatureIterations(self, design, seconds)

    def _expected_seconds(self, problem: Problem, method: str) -> float:
        rows = problem.rows
        features = min(self.feature_count, rows.count) if self.whitened else self.feature_count
        if (rows.count + features) * features < _FEWEST_TIMED_ENTRIES:
            return 0.0

        def product(dtype: torch.dtype, columns: float) -> float:
            return features * entry_cost(problem.kernel, rows.examples[:1], dtype, round(columns))

        costs = FeatureCosts(features, len(rows.label_mean), self.whitened, product, rows.device)
        return expected_seconds(costs.of_fit(rows.count, len(problem.penalties), method), rows.device, rows.team.size)


def _direct_is_cheaper(design: Design) -> bool:
    rows, basis = design.problem.rows, design.basis
    leading = leading_count(design) if len(basis) < rows.count else len(basis)
    sampled_share = (PILOT_PER_FEATURE + SAMPLE_PER_FEATURE) * leading / rows.count * (leading / len(basis)) ** 2
    if sampled_share >= 2 / 3:  # the preconditioner alone would be most of the direct solve
        return True
    some = rows.examples.repeat(64, 1)[:_PRICED_ROWS]

    def product(dtype: torch.dtype, columns: float) -> float:
        return design.operator(some, dtype).cost(round(columns)) / len(some)

    costs = FeatureCosts(len(basis), len(rows.label_mean), basis.triangular, product, rows.device)
    dtype, sample_dtype = design.dtypes
    iterative = costs.iterative(dtype, len(design.problem.penalties), sample_dtype, sampled_share)
    return design.team.collect(costs.direct(direct_dtype(design)) <= iterative)[0]
