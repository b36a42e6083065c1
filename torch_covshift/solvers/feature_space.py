"""Ridge regression on the features of a basis: (Phi.T W Phi + n penalty I) beta = Phi.T W y."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..features.base import Basis
from ..inputs import one_of
from ..linalg.blas import matmul
from ..linalg.shifted import ShiftedInverse
from ..runtime.memory import require_memory
from .base import Problem, Solution, relative_residual
from .design import Design
from .iteration import IterativeSolver
from .primal import SAMPLE_PER_FEATURE, PrimalSystem

_EXPECTED_ITERATIONS = 20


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
        solution = _solution(design, outcome.solution, outcome.residual)
        return replace(solution, iterations=outcome.iterations, converged=outcome.converged)

    def solves_directly(self, design: Design) -> bool:
        return self.method == "direct" or (self.method == "auto" and _direct_is_cheaper(design))


def check_size(problem: Problem, features: int) -> None:
    with problem.rows.team.together():
        alternative = "use fewer, or solvers.ConjugateGradient for the exact fit"
        require_memory(64 * features**2, problem.rows.device, f"a fit on {features:,} features", alternative)


def solve_directly(design: Design) -> Solution:
    problem = design.problem
    gram = design.gram((batch.x, batch.weights) for batch in problem.rows)
    if not gram.isfinite().all():
        raise ConvergenceError("the kernel's features overflow or are not finite on x: rescale x")
    inverse, shifts = ShiftedInverse(gram, problem.shifts), gram.new_tensor(problem.shifts)
    beta = inverse.solve_all(design.rhs).transpose(0, 1).contiguous()
    image = matmul(gram, beta.flatten(1)).view(beta.shape) + shifts[:, None] * beta
    solution = _solution(design, beta.flatten(1), relative_residual(image - design.rhs[:, None], design.rhs[:, None]))
    if not problem.leave_one_out:
        return solution
    residuals = [beta[:0]]
    for features, y, weights in design.features():
        leverage = weights * (inverse.quadratic_forms(features) + problem.intercept / problem.rows.total_weight)
        errors = y[:, None] - matmul(features, beta.flatten(1)).unflatten(1, beta.shape[1:])
        residuals.append(errors / (1 - leverage.T[:, :, None]))
    return replace(solution, loo_residuals=design.team.gather(torch.cat(residuals)))


def _solution(design: Design, beta: Tensor, residual: float) -> Solution:
    problem, basis, shape = design.problem, design.basis, (len(design.problem.penalties), -1)
    intercepts = problem.label_offset - (design.mean.T @ beta).view(shape)
    coefficients = basis.expand(beta).unflatten(1, shape)
    return Solution(basis.kernel, basis.centers, coefficients, intercepts, beta.norm(dim=0).view(shape), residual)


def _direct_is_cheaper(design: Design) -> bool:
    problem, features = design.problem, len(design.basis)
    per_row = features**2 * (7 if design.basis.mixing.ndim == 2 else 2.5) + 300 * features
    columns = design.rhs.shape[1] * len(problem.penalties) ** 0.5
    operator = next((operator for operator, _ in design.batches(torch.float32)), None)
    pass_per_row = max(design.team.collect(operator.cost(2 * columns) / operator.shape[0] if operator else 0.0))
    sample_cost = SAMPLE_PER_FEATURE * features * per_row
    return problem.rows.count * per_row <= sample_cost + _EXPECTED_ITERATIONS * problem.rows.count * pass_per_row
