"""Ridge regression on the features of a basis: (Phi.T W Phi + n penalty I) beta = Phi.T W y."""

from dataclasses import dataclass, replace

import torch

from ..features.base import Basis
from ..inputs import one_of
from ..runtime.memory import require_memory
from .base import Problem, Solution
from .design import Design
from .direct import direct_precision, solve_directly
from .iteration import IterativeSolver
from .primal import SAMPLE_PER_FEATURE, PrimalSystem

_EXPECTED_ITERATIONS = 10


@dataclass(frozen=True, kw_only=True)
class FeatureSolver(IterativeSolver):
    """``method`` is "direct" (O(n m^2) time), "cg" (O(n m) an iteration) or "auto", whichever costs less.

    For "cg", ``tol`` bounds the residual in the preconditioner's norm, which measures the error in the fitted values.
    """

    method: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.method, "method", ("auto", "direct", "cg"))

    def solve_in(self, basis: Basis, problem: Problem) -> Solution:
        if problem.leave_one_out and self.method == "cg":
            raise ValueError("leave_one_out needs a factorisation: use method='direct' or 'auto'")
        check_size(problem, len(basis))
        design = Design(problem, basis, self.backend)
        if problem.leave_one_out or self.solves_directly(design):
            return solve_directly(design)
        outcome = self.iterate(PrimalSystem(design, self.seed))
        solution = design.solution(outcome.solution, design.mean, outcome.residual)
        return replace(solution, iterations=outcome.iterations, converged=outcome.converged)

    def solves_directly(self, design: Design) -> bool:
        return self.method == "direct" or (self.method == "auto" and _direct_is_cheaper(design))


def check_size(problem: Problem, features: int) -> None:
    with problem.rows.team.together():
        alternative = "use fewer, or solvers.ConjugateGradient for the exact fit"
        require_memory(64 * features**2, problem.rows.device, f"a fit on {features:,} features", alternative)


def _direct_is_cheaper(design: Design) -> bool:
    rows, features = design.problem.rows, len(design.basis)
    if rows.count <= 2 * SAMPLE_PER_FEATURE * features:
        return True
    outputs, some = len(rows.label_mean), rows.examples.repeat(64, 1)[:2048]  # enough to choose the real backend
    system, preconditioner = design.precisions

    def product(dtype: torch.dtype, columns: float) -> float:
        return design.operator(some, dtype).cost(round(columns)) / len(some)

    def outer_product(dtype: torch.dtype) -> float:
        arithmetic = features * (2.6 if design.basis.mixing.ndim == 2 else 1.2) + 200
        return product(dtype, 0) + features * arithmetic * dtype.itemsize / 4

    direct = outer_product(direct_precision(design)) + 3 * features * outputs
    passes = _EXPECTED_ITERATIONS * product(system, 2 * outputs * len(design.problem.penalties) ** 0.5)
    sample = 1.5 * SAMPLE_PER_FEATURE * features / rows.count * outer_product(preconditioner)
    return design.team.collect(direct <= passes + 2 * product(torch.float64, 1.5 * outputs) + sample)[0]
