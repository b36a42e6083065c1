"""Fits in a finite basis B, differentiated through B.T W e = shift R a and sum(W e) = 0, with e = y - B a - b.

R is the matrix of the Hilbert norm. The basis is drawn as `KernelRidge` draws it, and follows the rows it came from.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..features.base import Basis
from ..features.fourier import draw_fourier, stationary_terms
from ..features.nystrom import draw_nystrom
from ..kernels import Warped
from ..linalg.shifted import ShiftedInverse
from ..operators import KernelOperator, build_operator
from ..rows import Rows, as_rows
from ..solvers import Nystrom, Problem, RandomFeatures
from ..solvers.design import Design
from ..solvers.feature_space import FeatureSolver, check_size
from ..solvers.primal import PrimalSystem
from .implicit import attach
from .task import Task

_EXTRA_ACCURACY = 10  # gradients settle later than predictions do
_LEAST_TOLERANCE = 1e-8


def predict_by_centers(solver: Nystrom, kernel: nn.Module, task: Task, intercept: bool) -> Tensor:
    """(q, k). The rule "target" draws centres from the queries too."""
    problem, count = task.problem(kernel, intercept), len(task.x)
    rule, target, candidates = solver.centers, None, task.x
    if not isinstance(rule, str):
        candidates = problem.rows.as_features(rule, "centers")
        candidates = rule.to(candidates).view_as(candidates) if isinstance(rule, Tensor) else candidates
        rule = _numbered(candidates)
    elif rule == "target":
        candidates = torch.cat([task.x, task.query])
        target = _numbered(candidates)[count:]
    with torch.no_grad():
        blind = Warped(problem.kernel, nn.ConstantPad1d((0, -1), 0.0))  # drops the numbers
        drawn = draw_nystrom(blind, _numbered_rows(task), target, rule, solver.num_centers, solver.seed)
    centers = candidates[drawn.centers[:, -1].long()]
    basis = Basis(problem.kernel, centers.detach(), drawn.mixing)

    def norm_matrix(v: Tensor) -> Tensor:
        return build_operator(kernel, centers, centers, torch.float64, solver.backend).apply(v)

    return _predict(_Inverse(solver, problem, basis), kernel, centers, norm_matrix, task)


def predict_by_waves(solver: RandomFeatures, kernel: nn.Module, task: Task, intercept: bool) -> Tensor:
    """(q, k)."""
    stationary_terms(kernel)
    origin = task.x[_numbered_rows(task).typical[0, -1].long()].double()
    task = task._replace(x=task.x - origin, query=task.query - origin)
    problem = task.problem(kernel, intercept)
    check_size(problem, solver.num_features)
    waves = draw_fourier(kernel, torch.zeros_like(origin), solver.num_features, solver.orthogonal, solver.seed)
    basis = replace(waves, centers=waves.centers.detach(), mixing=waves.mixing.detach())
    inverse = _Inverse(solver, problem, basis)
    return _predict(inverse, waves.kernel, waves.centers, lambda v: v / waves.mixing[:, None] ** 2, task)


class _Inverse:
    """Solves with the matrix of the two conditions. Intercepts are the last row of each vector."""

    @torch.no_grad()
    def __init__(self, solver: FeatureSolver, problem: Problem, basis: Basis) -> None:
        check_size(problem, len(basis))
        self.solver = replace(solver, tol=min(solver.tol, max(solver.tol / _EXTRA_ACCURACY, _LEAST_TOLERANCE)))
        self.design = Design(problem, basis, solver.backend)
        self._system: ShiftedInverse | PrimalSystem
        if solver.solves_directly(self.design):
            gram = self.design.gram((batch.x, batch.weights) for batch in problem.rows)
            self._system = ShiftedInverse(gram, problem.shifts)
        else:
            self._system = PrimalSystem(self.design, solver.seed)

    @torch.no_grad()
    def fit(self) -> Tensor:
        return self._solve(self.design.rhs, self.design.problem.label_offset)

    def adjoint(self, cotangent: Tensor) -> list[Tensor]:
        design, problem = self.design, self.design.problem
        rhs = design.basis.mix(cotangent[:-1]) - design.mean * cotangent[-1]
        return [self._solve(rhs, cotangent[-1] * (problem.intercept / problem.rows.total_weight))]

    def _solve(self, rhs: Tensor, level: Tensor) -> Tensor:
        """In the centred features the intercept, ``level``, is independent of the rest."""
        if isinstance(self._system, ShiftedInverse):
            beta = self._system.solve_all(rhs)[0]
        else:
            self._system.rhs = rhs
            beta = self.solver.iterate(self._system).solution
        return torch.cat([self.design.basis.expand(beta), level - self.design.mean.T @ beta])


def _predict(
    inverse: _Inverse, kernel: nn.Module, centers: Tensor, norm_matrix: Callable[[Tensor], Tensor], task: Task
) -> Tensor:
    def operator(rows: Tensor, others: Tensor = centers) -> KernelOperator:
        # Coefficients of nearly dependent columns are large and cancel, so all products are in float64.
        return build_operator(kernel, rows, others, torch.float64, inverse.solver.backend)

    solution, mixing = inverse.fit(), inverse.design.basis.mixing
    coefficients, bias = solution[:-1], solution[-1]
    if torch.is_grad_enabled():
        # Moving nearly dependent centres mostly remixes their columns. That changes no prediction, but would amplify
        # the solver's residual, so it is undone to first order: each column keeps its values at the present centres.
        anchors = operator(centers.detach()) if mixing.ndim == 2 else None
        drift = 0 if anchors is None else mixing @ (mixing.T @ _change(anchors.apply(coefficients)))
        columns, held = operator(task.x), coefficients - drift
        pull = task.weights * (task.y - bias - columns.apply(held))
        slope = columns.T.apply(pull) - task.shift * norm_matrix(held)
        if anchors is not None:
            slope = slope - _change(anchors.T.apply(mixing @ (mixing.T @ slope.detach())))
        solution = attach(solution, [torch.cat([slope, pull.sum(0, keepdim=True)])], inverse.adjoint)
        coefficients, bias = solution[:-1] - drift, solution[-1]
    return operator(task.query).apply(coefficients) + bias


def _change(values: Tensor) -> Tensor:
    """Zeros with the gradient of ``values``."""
    return values - values.detach()


def _numbered(x: Tensor) -> Tensor:
    """The rows with their positions as a last column, so that a draw tells which it took, even among copies."""
    return torch.cat([x.detach().double(), torch.arange(len(x), dtype=torch.float64, device=x.device)[:, None]], 1)


def _numbered_rows(task: Task) -> Rows:
    return as_rows(_numbered(task.x), task.y, task.weights)
