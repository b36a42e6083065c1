"""The functions that a solver fits in, as Newton's method needs them: gradients in, steps out.

A point is a tensor with one column for each score, and points add as their functions do. So do gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..operators import KernelOperator
from ..rows import Batch
from ..solvers import Prepared, Problem, Solution, Solver
from ..solvers.dual.base import PreparedRows
from ..solvers.iteration import IterativeSolver
from ..solvers.primal.prepared import PreparedFeatures

_STEP_TOLERANCE = 1e-3  # of an iterative solve over rows: most of its residual is label noise, which moves no score


class Space(ABC):
    """Holds one prepared ridge problem for each score, whose weights are that score's ``curvatures`` (n, k)."""

    def __init__(self, first: Prepared, curvatures: Tensor) -> None:
        self.problem = first.problem
        self.curvatures = curvatures
        self._solver = first.solver
        self._prepared = [first]
        self._adopt(first)
        self._prepare_rest()

    @property
    def damping(self) -> float:
        return self.problem.dampings[0]

    def reweigh(self, curvatures: Tensor) -> None:
        self.curvatures = curvatures
        self._prepared = []  # so that old and new factors are never held at once
        self._prepare_rest()

    def _prepare_rest(self) -> None:
        for column in self.curvatures.T[len(self._prepared) :]:
            self._prepared.append(self._solver.prepare(reweighted(self.problem, column)))

    @abstractmethod
    def _adopt(self, first: Prepared) -> None:
        """Keep what all the problems share."""

    @abstractmethod
    def constant(self, intercepts: Tensor) -> Tensor:
        """The point with f = 0 and these intercepts (1, k)."""

    @abstractmethod
    def scores(self, point: Tensor) -> Tensor:
        """(n, k): f + b at the rows."""

    @abstractmethod
    def inner(self, point: Tensor, other: Tensor) -> Tensor:
        """The inner product of their f in the kernel's Hilbert space, for each score."""

    @abstractmethod
    def gradient(self, point: Tensor, slopes: Tensor) -> Tensor:
        """Of loss + damping |f|^2 / 2, where the loss has these ``slopes`` (n, k) in the scores."""

    @abstractmethod
    def slope(self, gradient: Tensor, step: Tensor) -> Tensor:
        """The derivative along ``step`` that the gradient gives."""

    @abstractmethod
    def solve(self, gradient: Tensor) -> Tensor:
        """The inverse Hessian of the ridge problems times the gradient."""

    @abstractmethod
    def expansion(self, point: Tensor) -> Solution:
        """The point as a kernel expansion."""

    def _solution(self, point: Tensor, kernel: torch.nn.Module, centers: Tensor, coefficients: Tensor) -> Solution:
        norms = self.inner(point, point).clamp_min(0).sqrt()
        return Solution(kernel, centers, coefficients[:, None].contiguous(), point[-1:].clone(), norms[None], 0.0)


class FeatureSpace(Space):
    """Points and gradients are (m + 1, k): one row for each feature, and last the intercept."""

    _prepared: list[PreparedFeatures]  # type: ignore[assignment]

    def _adopt(self, first: PreparedFeatures) -> None:  # type: ignore[override]
        self._design = first.design
        self._basis = first.design.basis
        self.problem = replace(self.problem, basis=self._basis)
        self._kept: list[KernelOperator] = []
        if self.problem.rows.resident:
            self._kept = list(self._operators())

    def constant(self, intercepts: Tensor) -> Tensor:
        return torch.nn.functional.pad(intercepts, (0, 0, len(self._basis), 0))

    def scores(self, point: Tensor) -> Tensor:
        coefficients = self._basis.expand(point[:-1])
        parts = [operator.multiply(coefficients) for operator in self._operators()]
        return torch.cat(parts) + point[-1]

    def inner(self, point: Tensor, other: Tensor) -> Tensor:
        return (point[:-1] * other[:-1]).sum(0)

    def gradient(self, point: Tensor, slopes: Tensor) -> Tensor:
        sums, first = torch.zeros_like(point[:-1]), 0
        for operator in self._operators():
            sums += operator.T.multiply(slopes[first : first + operator.shape[0]])
            first += operator.shape[0]
        return torch.cat([self._basis.mix(sums) + self.damping * point[:-1], slopes.sum(0, keepdim=True)])

    def slope(self, gradient: Tensor, step: Tensor) -> Tensor:
        return (gradient * step).sum()

    def solve(self, gradient: Tensor) -> Tensor:
        steps = []
        for prepared, column in zip(self._prepared, gradient.split(1, 1)):
            # In the centred features, the intercept is independent of the rest.
            # Iterating would double the passes over the rows, for errors that the next Newton step removes anyway.
            weights = prepared.estimate(column[:-1] - prepared.mean * column[-1])
            level = column[-1] * (self.problem.intercept / prepared.problem.rows.total_weight)
            steps.append(torch.cat([weights, level - prepared.mean.T @ weights * self.problem.intercept]))
        return torch.cat(steps, 1)

    def expansion(self, point: Tensor) -> Solution:
        return self._solution(point, self._basis.kernel, self._basis.centers, self._basis.expand(point[:-1]))

    def _operators(self) -> Iterable[KernelOperator]:
        """For each batch of rows. All are in float64, as the coefficients of nearly dependent centres cancel."""
        return self._kept or (self._design.operator(x, torch.float64) for x, _, _ in self.problem.rows if len(x))


class RowSpace(Space):
    """Points are (2 n + 1, k): coefficients, scores and the intercept. Gradients (n, k) are those in the scores."""

    def _adopt(self, first: PreparedRows) -> None:  # type: ignore[override]
        self._x = first.matrix.x
        self._kernel = first.matrix.operator(torch.float64)

    def constant(self, intercepts: Tensor) -> Tensor:
        count = len(self._x)
        return torch.nn.functional.pad(intercepts.expand(count + 1, -1), (0, 0, count, 0))

    def scores(self, point: Tensor) -> Tensor:
        return point[len(self._x) : -1]

    def inner(self, point: Tensor, other: Tensor) -> Tensor:
        return (point[: len(self._x)] * (self.scores(other) - other[-1])).sum(0)

    def gradient(self, point: Tensor, slopes: Tensor) -> Tensor:
        return slopes + self.damping * point[: len(self._x)]

    def slope(self, gradient: Tensor, step: Tensor) -> Tensor:
        return (gradient * self.scores(step)).sum()

    def solve(self, gradient: Tensor) -> Tensor:
        labels = (gradient / self.curvatures).where(self.curvatures > 0, 0)
        fits = [prepared.solve(column.contiguous()) for prepared, column in zip(self._prepared, labels.split(1, 1))]
        coefficients = torch.cat([fit.coefficients[:, 0] for fit in fits], 1)
        intercepts = torch.cat([fit.intercepts for fit in fits], 1)
        return torch.cat([coefficients, self._kernel.multiply(coefficients) + intercepts, intercepts])

    def expansion(self, point: Tensor) -> Solution:
        return self._solution(point, self.problem.kernel, self._x, point[: len(self._x)])


def space_of(solver: Solver, problem: Problem, curvatures: Tensor) -> Space:
    """The space that ``solver`` fits in, prepared for ``curvatures`` (n, k)."""
    if isinstance(solver, IterativeSolver):
        solver = replace(solver, tol=_STEP_TOLERANCE, max_iter=None)
    first = solver.prepare(reweighted(problem, curvatures[:, 0]))
    if not isinstance(first, PreparedFeatures | PreparedRows):
        raise TypeError(f"solver must prepare a solvers.PreparedInverse for a logistic fit, which {solver} does not")
    return (FeatureSpace if isinstance(first, PreparedFeatures) else RowSpace)(first, curvatures)


def reweighted(problem: Problem, weights: Tensor) -> Problem:
    """The same rows with other ``weights`` (n,), and labels of 0."""
    rows, weights = problem.rows, weights.contiguous()

    def read() -> Iterator[Batch]:
        first = 0
        for batch in rows.read():
            own = weights[first : first + len(batch.x)]
            yield Batch(batch.x, torch.zeros_like(own), own)
            first += len(own)

    total = float(weights.sum())
    return replace(problem, rows=replace(rows, read=read, total_weight=total, label_mean=weights.new_zeros(1)))
