"""Fits over rows, differentiated through W e = damping a, with errors e = y - K a - b.

The adjoint of that condition is the same weighted fit to other labels, so it reuses the factor or preconditioner.
"""

import torch
from torch import Tensor, nn

from ..operators import build_operator
from ..solvers import Problem, Solver
from ..solvers.dual.base import PreparedRows
from ..solvers.precision import gradient_dtype
from .implicit import attach
from .task import Task


def predict_by_rows(solver: Solver, kernel: nn.Module, task: Task, problem: Problem) -> Tensor:
    """(q, k)."""
    x = task.x
    with torch.no_grad():
        prepared = solver.prepare(problem)
        if not isinstance(prepared, PreparedRows):
            raise TypeError(f"in RidgeHead, {solver} must prepare a solvers.PreparedInverse, or `follow` a basis")
        fit = prepared.solve_with_errors()
        coefficients, errors = fit.solution.coefficients[:, 0], prepared.settled_errors(fit)
    solution, backend = torch.cat([coefficients, fit.solution.intercepts]), prepared.matrix.backend
    needed = gradient_dtype(prepared.matrix.weights * prepared.matrix.diagonal, problem.dampings[0])
    dtype = torch.promote_types(torch.promote_types(problem.rows.dtype, task.query.dtype), needed)
    if torch.is_grad_enabled():

        def adjoint(cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            expansion, per_weight = prepared.adjoint(cotangent)
            assert per_weight is not None
            of_weights, of_damping = (per_weight * errors).sum(1, keepdim=True), -(per_weight * coefficients).sum()
            return expansion[:-1], of_weights, of_damping.view(1, 1)

        values = build_operator(kernel, x, x, dtype, backend).apply(coefficients)
        solution = attach(solution, (task.y - values, task.weights, task.damping), adjoint)
    return build_operator(kernel, task.query, x, dtype, backend).apply(solution[:-1]) + solution[-1]
