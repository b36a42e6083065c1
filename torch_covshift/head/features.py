"""Fits in a finite basis B, differentiated through B.T W e = damping R a and sum(W e) = 0, with e = y - B a - b.

R is the matrix of the Hilbert norm. The basis is drawn as `KernelRidge` draws it, and follows the rows it came from.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..operators import KernelOperator, build_operator
from ..solvers import Problem, Solver
from ..solvers.base import LiveBasis
from .implicit import attach
from .task import Task


def predict_by_features(solver: Solver, basis: LiveBasis, task: Task, problem: Problem) -> Tensor:
    """(q, k)."""
    live, backend = basis.live, getattr(solver, "backend", "auto")
    if basis.origin is not None:
        task = task._replace(x=task.x - basis.origin, query=task.query - basis.origin)
        problem = task.problem(problem.kernel, problem.intercept)
    with torch.no_grad():
        prepared = solver.prepare(replace(problem, basis=basis.frozen))
        fit = prepared.solve()

    def operator(rows: Tensor) -> KernelOperator:
        # Coefficients of nearly dependent columns are large and cancel, so all products are in float64.
        return build_operator(live.kernel, rows, live.centers, torch.float64, backend)

    coefficients, bias, mixing = fit.coefficients[:, 0], fit.intercepts[0], live.mixing
    if torch.is_grad_enabled():
        # Moving nearly dependent centres mostly remixes their columns. That changes no prediction, but would amplify
        # the solver's residual, so it is undone to first order: each column keeps its values at the present centres.
        anchors = operator(live.centers.detach()) if mixing.ndim == 2 else None
        drift = 0 if anchors is None else mixing @ (mixing.T @ _change(anchors.apply(coefficients)))
        columns, held = operator(task.x), coefficients - drift
        pull = task.weights * (task.y - bias - columns.apply(held))
        of_norm = held / mixing[:, None] ** 2 if anchors is None else operator(live.centers).apply(held)
        slope = columns.T.apply(pull) - task.damping * of_norm
        if anchors is not None:
            slope = slope - _change(anchors.T.apply(mixing @ (mixing.T @ slope.detach())))
        conditions = torch.cat([slope, pull.sum(0, keepdim=True)])
        solution = attach(
            torch.cat([coefficients, bias[None]]),
            [conditions],
            lambda cotangent: [prepared.adjoint(cotangent).expansion],
        )
        coefficients, bias = solution[:-1] - drift, solution[-1]
    return operator(task.query).apply(coefficients) + bias


def _change(values: Tensor) -> Tensor:
    """Zeros with the gradient of ``values``."""
    return values - values.detach()
