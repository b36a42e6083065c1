"""The dense solver."""

from dataclasses import dataclass, replace

import torch

from ..errors import ConvergenceError
from ..linalg.blas import matmul
from ..linalg.shifted import ShiftedInverse, solve_shifted
from ..operators import build_operator
from ..runtime.memory import require_memory
from ..state import saved_as
from .base import Problem, Solution, Solver
from .dual import dual_solution

_LARGEST_RESIDUAL = 1e-4


@saved_as("Cholesky")
@dataclass(frozen=True)
class Cholesky(Solver):
    """Factors the n x n matrix in float64, whatever the input: O(n^3) time and O(n^2) memory."""

    def solve(self, problem: Problem) -> Solution:
        with problem.rows.team.together():
            self.check_size(problem.rows.count, problem.rows.device, len(problem.penalties), problem.leave_one_out)
        rows = x, y, weights = problem.whole()
        operator, root = build_operator(problem.kernel, x, x, torch.float64), weights.sqrt()[:, None]
        matrix, unit = operator.block().mul_(root).mul_(root.T), root / root.norm() * problem.intercept
        if problem.intercept:
            image = matmul(matrix, unit)
            # Project both sides. The excluded direction gets the mean eigenvalue, as 0 would amplify its rounding.
            image -= unit * ((unit.T @ image + matrix.trace() / len(x)) / 2)
            excluded_value = matrix.trace() / len(x)
            matrix.addmm_(torch.cat([image, unit], 1), torch.cat([unit, image], 1).T, alpha=-1)
        if problem.leave_one_out:
            inverse = ShiftedInverse(matrix, problem.shifts)
            dual = inverse.solve_all(root * y)
        else:
            dual = solve_shifted(matrix, root * y, problem.shifts)
        coefficients = (root * (dual - unit * (unit.T @ dual))).transpose(0, 1).contiguous()
        values = operator.multiply(coefficients.flatten(1)).view(coefficients.shape)
        solution, errors = dual_solution(problem, rows, coefficients, values)
        if not solution.residual <= _LARGEST_RESIDUAL:
            raise ConvergenceError(
                f"the residual is {solution.residual:.1e} in float64: the penalty is too small for the scale of the "
                "kernel, or the kernel is not finite and positive semi-definite on x"
            )
        if not problem.leave_one_out:
            return solution
        shifts = y.new_tensor(problem.shifts)
        diagonal = inverse.quadratic_forms().T
        if problem.intercept:
            diagonal = diagonal - unit**2 / (excluded_value + shifts)
        return replace(solution, loo_residuals=errors / (shifts * diagonal)[:, :, None])

    @staticmethod
    def bytes_needed(count: int, penalties: int, leave_one_out: bool) -> int:
        matrices = 2 if penalties == 1 and not leave_one_out else 6
        return 8 * matrices * count**2

    @classmethod
    def check_size(cls, count: int, device: torch.device, penalties: int = 1, leave_one_out: bool = False) -> None:
        needed, job = cls.bytes_needed(count, penalties, leave_one_out), f"solvers.Cholesky on {count:,} rows"
        require_memory(needed, device, job, "use solvers.Nystrom" if leave_one_out else "use solvers.ConjugateGradient")
