"""The exact solver for large n."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..inputs import positive_integer
from ..kernels.pairs import diagonal
from ..operators import KernelOperator, build_operator
from ..operators.choose import for_repeated_use
from ..runtime.memory import require_memory
from ..state import saved_as
from .base import Problem, Solution
from .dual import dual_solution
from .iteration import IterativeSolver, System
from .preconditioning import Preconditioner
from .probes import probe_points, relative_change

_SMALLEST_FLOAT32_SHIFT = 3e-6  # times sqrt(n) and the mean of w k(x, x): the size of float32's error in S K S
_CHECKED_ROWS = 128
_FEWEST_ESTIMATED_ROWS = 25_000
_FEWEST_PRODUCTS = 6  # that a solve is likely to take


@saved_as("ConjugateGradient")
@dataclass(frozen=True)
class ConjugateGradient(IterativeSolver):
    """Matrix-free preconditioned conjugate gradients: O(n^2) time an iteration, and O(n rank) memory.

    The preconditioner is a randomly pivoted Cholesky factor of S K S. Its rank follows cost and free memory, up to
    ``max_rank``. Products run in float32 wherever the true residual shows that to be enough.
    """

    max_rank: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_rank is not None:
            positive_integer(self.max_rank, "max_rank")

    def solve(self, problem: Problem) -> Solution:
        if problem.leave_one_out:
            raise ValueError("leave_one_out needs a factorisation: use solvers.Cholesky, Nystrom or RandomFeatures")
        system = DualSystem(problem, self)
        outcome = self.iterate(system, system.start())
        shape = (problem.rows.count, len(problem.penalties), -1)
        coefficients = system.coefficients(outcome.solution).view(shape)
        solution, _ = dual_solution(problem, system.rows, coefficients, system.values.view(shape))
        return replace(solution, residual=outcome.residual, iterations=outcome.iterations, converged=outcome.converged)


class DualSystem(System):
    """The system of `dual`. Every rank knows all rows, and holds an even share of each vector."""

    most_stored_rows = 2**31  # up to this many rows, the matrix is kept in memory where that pays

    def __init__(self, problem: Problem, options: ConjugateGradient) -> None:
        super().__init__(problem)
        with self.team.together():
            job = f"solving {len(self.columns):,} columns of {problem.rows.count:,} rows"
            needed = 8 * 16 * problem.rows.count * len(self.columns)
            require_memory(needed, problem.rows.device, job, "fit fewer outputs or penalties at once")
        self.rows = x, y, weights = problem.whole()
        self.options, self._own = options, self.team.share(len(x))
        self._root = weights.sqrt()[self._own, None]
        self._unit = self._root / weights.sum().sqrt() if problem.intercept else None
        self.relabel(y)

        kernel_diagonal = diagonal(problem.kernel, x.double())
        level = float((weights * kernel_diagonal).mean())
        single = min(problem.shifts) >= _SMALLEST_FLOAT32_SHIFT * len(x) ** 0.5 * level and 1e-20 < level < 1e20
        self._use(torch.float32 if single else torch.float64)
        self._precise: KernelOperator | None = None
        self._probes = self._operator(probe_points(x, options.seed), self.operator.dtype)
        self._preconditioner = Preconditioner(problem, self.rows, kernel_diagonal, self._unit, options)
        self._preconditioner.build(self.operator)
        self._store_for(round(self._preconditioner.iterations))
        self.patience = self._preconditioner.patience

    def relabel(self, y: Tensor) -> None:
        """Pose the system for the labels y (n, k), keeping its operator and preconditioner."""
        self.rhs = self._project(self._root * y[self._own]).repeat(1, len(self.problem.penalties))
        self.values = y.new_zeros(len(y), len(self.columns))  # K times the coefficients last checked

    def start(self) -> Tensor | None:
        if self.problem.start is None:
            return None
        start = self.problem.start[self._own] / self._root
        return self._project(start.where(self._root > 0, 0)).repeat(1, len(self.problem.penalties))

    def coefficients(self, u: Tensor) -> Tensor:
        return self.team.join(self._root * u, len(self.rows.x))

    def multiply(self, v: Tensor, columns: Tensor) -> Tensor:
        return self._image(self.team.sum(self.operator.multiply(self.coefficients(v), self.team)), v, columns)

    def precondition(self, residual: Tensor, columns: Tensor) -> Tensor:
        return self._project(self._preconditioner.solve(residual, columns // self.outputs))

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self.team.sum((a * b).sum(0))

    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        return self.dot(residual, residual).sqrt()

    def true_residual(self, solution: Tensor, accuracy: Tensor) -> Tensor:
        coefficients = self.coefficients(solution)
        single = self._precise is None and self.operator.dtype == torch.float32
        # On few rows, estimating the rounding costs about as much as avoiding it.
        few = len(coefficients) < _FEWEST_ESTIMATED_ROWS
        if single and (few or self.team.sum((~(self._rounding(coefficients) <= accuracy)).sum())):
            self._precise = self._operator(self.rows.x, torch.float64)
        self.values = self.team.sum((self._precise or self.operator).multiply(coefficients, self.team))
        return self.rhs - self._image(self.values, solution, self.columns)

    def prediction_error(self, solution: Tensor, correction: Tensor) -> Tensor:
        both = torch.cat([solution, correction], 1)
        size = self.dot(both, both).sqrt().clamp_min(1e-300)  # unit columns stay within float32's range
        predictions = self.team.sum(self._probes.multiply(self.coefficients(both / size), self.team)) * size
        return relative_change(predictions, self.problem.intercept)

    def raise_precision(self) -> bool:
        if self.operator.dtype == self._preconditioner.dtype == torch.float64:
            return False
        self._use(torch.float64)
        self._probes = self._operator(probe_points(self.rows.x, self.options.seed), torch.float64)
        self._preconditioner.build(self.operator)
        return True

    def raise_rank(self) -> bool:
        raised = self._preconditioner.raise_rank(self.operator)
        self.patience = max(self.patience, self._preconditioner.patience)
        return raised

    def _use(self, dtype: torch.dtype) -> None:
        self.operator = self._operator(self.rows.x, dtype)
        self._store_for(_FEWEST_PRODUCTS)

    def _store_for(self, products: int) -> None:
        if self.options.backend == "auto" and self.team.size == 1 and len(self.rows.x) <= self.most_stored_rows:
            self.operator = for_repeated_use(self.operator, len(self.columns), products)

    def _operator(self, x: Tensor, dtype: torch.dtype) -> KernelOperator:
        return build_operator(self.problem.kernel, x, self.rows.x, dtype, self.options.backend)

    def _rounding(self, coefficients: Tensor) -> Tensor:
        """The norm of float32's error in S K coefficients, estimated from rows at even steps of the total weight."""
        x, _, weights = self.rows
        steps = torch.linspace(0.001, 0.999, _CHECKED_ROWS, dtype=weights.dtype, device=x.device)
        rows = x[torch.searchsorted(weights.cumsum(0), steps * weights.sum())]
        exact, rounded = (
            self._operator(rows, dtype).multiply(coefficients) for dtype in (torch.float64, torch.float32)
        )
        return ((exact - rounded).square().mean(0) * weights.sum()).sqrt()

    def _image(self, values: Tensor, u: Tensor, columns: Tensor) -> Tensor:
        return self._project(self._root * values[self._own]) + self.shifts[columns] * u

    def _project(self, v: Tensor) -> Tensor:
        return v if self._unit is None else v - self._unit * self.dot(self._unit, v)
