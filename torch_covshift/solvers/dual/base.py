"""What all solvers over rows share: the intercept, the residual, the adjoint and the variances."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...operators import KernelOperator
from ...state import saved_as
from ..base import Adjoint, Callback, Prepared, Solver
from ..intercept import bordered, with_ones
from ..problem import Problem, Solution, relative_residual
from ..variances import Evidence, Variances
from .matrix import WeightedKernel
from .variances import row_variances

LARGEST_RESIDUAL = 1e-4  # of a direct solve: the iterative solvers' default tolerance


class RowFit(NamedTuple):
    solution: Solution
    errors: Tensor  # (n, p, k): y - f - b


class PreparedRows(Prepared):
    """A fit with one coefficient for each row. It owns copies of them: ``matrix``, and ``labels`` (n, k)."""

    def __init__(
        self, solver: Solver, problem: Problem, rows: tuple[WeightedKernel, Tensor] | None = None, backend: str = "auto"
    ) -> None:
        super().__init__(solver, problem)
        if rows is None:
            x, y, weights = problem.whole()
            team = problem.rows.team
            rows = WeightedKernel(problem.kernel, x, weights, problem.dampings, problem.intercept, team, backend), y
        self.matrix, self.labels = rows

    @abstractmethod
    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        """`solve` for labels (n, k) whose weighted mean is about 0 if there is an intercept."""

    def solve(
        self, labels: Tensor | None = None, start: Tensor | None = None, callback: Callback | None = None
    ) -> Solution:
        return self.solve_with_errors(labels, start, callback).solution

    def solve_with_errors(
        self, labels: Tensor | None = None, start: Tensor | None = None, callback: Callback | None = None
    ) -> RowFit:
        if start is not None and len(start) > len(self.matrix):
            raise ValueError(f"start has {len(start)} rows, but x has only {len(self.matrix)}")
        labels = self.labels if labels is None else labels
        offset = self.problem.label_offset if labels is self.labels else self.matrix.centring.mean(labels)
        solution, errors = self.fit(labels - offset, start, callback)  # so that a large mean costs no digits
        return RowFit(replace(solution, intercepts=solution.intercepts + offset), errors)

    def settled_errors(self, fit: RowFit) -> Tensor:
        """(n, k) at the only penalty. They are y - f - b, and also damping a / w: each is used where it is accurate."""
        matrix, (damping,) = self.matrix, self.problem.dampings
        prior, weights = matrix.diagonal[:, None], matrix.weights[:, None]
        # This is one Jacobi step. It takes the first form for light rows, and the second for heavy ones.
        return damping * (fit.errors[:, 0] + prior * fit.solution.coefficients[:, 0]) / (weights * prior + damping)

    def adjoint(self, cotangent: Tensor) -> Adjoint:
        """c and m = c / w that solve K c + damping m + constant = cotangent[:-1], with sum(c) = cotangent[-1].

        That is the same weighted fit to other labels.

        Args:
            cotangent: (n + 1, k).
        """
        matrix, (damping,) = self.matrix, self.problem.dampings
        labels, of_intercept = cotangent[:-1], cotangent[-1:]
        shares = matrix.centring.shares[:, None]
        if matrix.intercept:
            labels = labels - self._mean_column * of_intercept
        fit = self.solve_with_errors(labels)
        expansion = torch.cat([fit.solution.coefficients[:, 0] + shares * of_intercept, fit.solution.intercepts])
        return Adjoint(expansion, self.settled_errors(fit) / damping + matrix.centring.mean_variance * of_intercept)

    def evidence(self) -> Evidence:
        return RowWeights(len(self.matrix), self.matrix.intercept, self.matrix.weights)

    @cached_property
    def variances(self) -> Variances:
        return row_variances(self._alone)

    def result(self, labels: Tensor, coefficients: Tensor, values: Tensor, method: str) -> RowFit:
        """The fit with ``coefficients`` (n, p, k), given ``values``, which are K times them."""
        matrix = self.matrix
        errors = labels[:, None] - values
        intercepts = matrix.centring.mean(errors)
        errors -= intercepts
        root = matrix.root[:, :, None]
        damped = coefficients * coefficients.new_tensor(self.problem.dampings)[:, None]
        residual = relative_residual(root * errors - damped / root.where(root > 0, 1), root * labels[:, None])
        norms = (coefficients * values).sum(0).clamp_min(0).sqrt()
        solution = Solution(matrix.kernel, matrix.x, coefficients, intercepts, norms, residual, method=method)
        return RowFit(solution, errors)

    def direct_result(self, labels: Tensor, coefficients: Tensor, method: str) -> RowFit:
        """`result` of a solve that has no iterations to judge it."""
        values = self._precise.multiply(coefficients.flatten(1)).view(coefficients.shape)
        solution, errors = self.result(labels, coefficients, values, method)
        return RowFit(solution if solution.residual <= LARGEST_RESIDUAL else replace(solution, converged=False), errors)

    @cached_property
    def _precise(self) -> KernelOperator:
        return self.matrix.operator(torch.float64)

    @cached_property
    def _mean_column(self) -> Tensor:
        return self._precise.multiply(self.matrix.centring.shares[:, None])

    @property
    def _alone(self) -> WeightedKernel:
        """The matrix for this process by itself, at the problem's dampings."""
        matrix = self.matrix
        return WeightedKernel(matrix.kernel, matrix.x, matrix.weights, self.problem.dampings, matrix.intercept)


class PreparedInverse(PreparedRows):
    """The base for a solver of your own: write `coefficients`, and the rest follows from it.

    ``self.matrix`` is the `WeightedKernel` of the problem.

    Args:
        solver: the one that made it.
        problem: what it solves.
        rows: the matrix and the labels (n, k) of another such object, to share; by default the problem's are copied.
        backend: of the matrix's operators; default "auto".
    """

    @abstractmethod
    def coefficients(self, labels: Tensor) -> Tensor:
        """(n, p, k): S (S K S + damping I)^-1 S labels for each damping, with no intercept.

        Args:
            labels: (n, k), in float64.
        """

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        if self.matrix.intercept:
            coefficients, _ = bordered(self.coefficients(with_ones(labels)), 0)
        else:
            coefficients = self.coefficients(labels)
        return self.direct_result(labels, coefficients.contiguous(), self.solver.describe())


@saved_as("RowWeights")
@dataclass(frozen=True)
class RowWeights(Evidence):
    """The rows themselves are the solution's centres."""

    weights: Tensor  # (n,)

    def at_dampings(self, solution: Solution, dampings: list[float]) -> Variances:
        return row_variances(WeightedKernel(solution.kernel, solution.centers, self.weights, dampings, self.intercept))
