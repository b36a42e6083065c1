"""The default solver: the fastest exact method for the problem."""

from contextlib import suppress
from dataclasses import dataclass

from ..errors import ConvergenceError
from ..features.polynomial import polynomial_basis
from ..runtime.memory import free_bytes
from ..state import saved_as
from .base import Problem, Solution, Solver
from .cholesky import Cholesky
from .conjugate_gradient import ConjugateGradient
from .design import Design
from .direct import solve_directly
from .feature_space import check_size
from .iteration import System
from .sobolev import sobolev_scale, solve_sobolev

MOST_DENSE_ROWS = {"cpu": 1500, "cuda": 8000}  # for one output; the dense solver gains with each further one
MOST_POLYNOMIAL_FEATURES = 4000
FEWEST_SORTED_ROWS = 256  # the dense solver does fewer in a millisecond or two, with nothing to compile


@saved_as("Exact")
@dataclass(frozen=True)
class Exact(Solver):
    """What ``solver=None`` means: the kernel's structure if it has any, else Cholesky or conjugate gradients."""

    def solve(self, problem: Problem) -> Solution:
        rows = problem.rows
        most_features = min(max(rows.count, 64), max(rows.width + 1, MOST_POLYNOMIAL_FEATURES))
        if (basis := polynomial_basis(problem.kernel, rows.examples[:1], most_features)) is not None:
            check_size(problem, len(basis))
            return solve_directly(Design(problem, basis))
        if rows.width == 1 and rows.count >= FEWEST_SORTED_ROWS and sobolev_scale(problem.kernel):
            return solve_sobolev(problem)
        dense_bytes = Cholesky.bytes_needed(rows.count, len(problem.penalties), problem.leave_one_out)
        dense_fits = 2 * dense_bytes < min(rows.team.collect(free_bytes(rows.device)))
        dense_rows = MOST_DENSE_ROWS.get(rows.device.type, 0) + 40 * (len(rows.label_mean) - 1)
        if problem.leave_one_out or (dense_fits and rows.count <= dense_rows):
            return Cholesky().solve(problem)
        if not dense_fits:
            return ConjugateGradient().solve(problem)
        with suppress(ConvergenceError):
            return _WhileCheaperThanCholesky().solve(problem)
        return Cholesky().solve(problem)


class _WhileCheaperThanCholesky(ConjugateGradient):
    def most_iterations(self, system: System) -> int:
        return max(100, system.problem.rows.count // 20)
