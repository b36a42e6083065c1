"""The exact fit by conjugate gradients, differentiated through W e = shift a, with errors e = y - K a - b.

The adjoint of that condition is the same weighted fit to other labels, so it reuses the preconditioner.
"""

import torch
from torch import Tensor, nn

from ..kernels.pairs import diagonal
from ..operators import build_operator
from ..solvers import ConjugateGradient, Problem
from ..solvers.conjugate_gradient import DualSystem
from .implicit import attach
from .task import Task

_MOST_STORED_ROWS = 4096  # the system lives until the backward pass, so it may not hold a large matrix
_MOST_FLOAT64_ROWS = 256  # so few gain nothing from float32, whose rounding would drown finite differences
_COEFFICIENT_SLACK = 2.0  # how much less accurate than the predictions the coefficients may be
_FLOAT32_ERROR = 1e-7  # of a kernel entry; large coefficients of opposite signs amplify it
_LARGEST_GRADIENT_ERROR = 2e-4


def predict_by_products(solver: ConjugateGradient, kernel: nn.Module, task: Task, intercept: bool) -> Tensor:
    """(q, k)."""
    x, y, query, weights, _ = task
    with torch.no_grad():
        system = _System(task.problem(kernel, intercept), solver)
        solution, errors = system.fit(system.rows.y)
        solution[-1] += system.problem.label_offset
    dtype = torch.promote_types(torch.promote_types(x.dtype, query.dtype), system.least_dtype)
    if torch.is_grad_enabled():
        fixed = solution[:-1]

        def adjoint(cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            of_errors, multiplier = system.adjoint(cotangent)
            return of_errors, (multiplier * errors).sum(1, keepdim=True), -(multiplier * fixed).sum().view(1, 1)

        values = build_operator(kernel, x, x, dtype, solver.backend).apply(fixed)
        solution = attach(solution, (y - values, weights, task.shift), adjoint)
    return build_operator(kernel, query, x, dtype, solver.backend).apply(solution[:-1]) + solution[-1]


class _System(DualSystem):
    most_stored_rows = _MOST_STORED_ROWS

    def __init__(self, problem: Problem, solver: ConjugateGradient) -> None:
        super().__init__(problem, solver)
        if problem.rows.dtype == torch.float64 and problem.rows.count <= _MOST_FLOAT64_ROWS:
            self.raise_precision()
        self._weights, self._shift = self.rows.weights[:, None], problem.shifts[0]
        self._diagonal = diagonal(problem.kernel, self.rows.x.double())[:, None]

    @property
    def least_dtype(self) -> torch.dtype:
        """The precision that products with the coefficients need."""
        error = _FLOAT32_ERROR * float((self._weights * self._diagonal).norm()) / self._shift
        return self.operator.dtype if error < _LARGEST_GRADIENT_ERROR else torch.float64

    def prediction_error(self, solution: Tensor, correction: Tensor) -> Tensor:
        """Gradients are linear in the coefficients, which settle later than the predictions do."""
        change = correction.norm(dim=0) / solution.norm(dim=0)
        return super().prediction_error(solution, correction).maximum(change / _COEFFICIENT_SLACK)

    def fit(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients with the intercept below them (n + 1, k), and the errors (n, k)."""
        self.relabel(labels)
        coefficients = self.coefficients(self.options.iterate(self).solution)
        errors = labels - self.values
        bias = self._weights.T @ errors * (self.problem.intercept / self._weights.sum())
        # shift a / w is best for heavy rows, and y - K a - b for light ones: a Jacobi step mixes them.
        mixed = (errors - bias + self._diagonal * coefficients) / (self._weights * self._diagonal + self._shift)
        return torch.cat([coefficients, bias]), self._shift * mixed

    def adjoint(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """c and m = c / w that solve K c + shift m + constant = cotangent[:-1], with sum(c) = cotangent[-1]."""
        labels, level = cotangent[:-1], cotangent[-1:] * (self.problem.intercept / self._weights.sum())
        if self.problem.intercept:
            x = self.rows.x
            operator = build_operator(self.problem.kernel, x, x, self.least_dtype, self.options.backend)
            labels = labels - operator.multiply(self._weights / self._weights.sum()) * cotangent[-1:]
        solution, errors = self.fit(labels)
        return solution[:-1] + self._weights * level, errors / self._shift + level
