"""Batches of small tasks by Cholesky factors, differentiable to any order."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.pairs import diagonal
from ..linalg.cholesky import cholesky_solve, factor_or_raise
from ..operators import build_operator
from ..runtime.process import is_traced
from ..solvers.intercept import bordered, with_ones
from .blocks import blocks
from .task import Task

_MOST_QUERY_ENTRIES = 2**20  # of one task; more are not stored
_LEAST_DAMPING = (
    2e-13  # of the largest diagonal entry: float64 then keeps three digits of it, as `factor_or_raise` asks
)


def predict_densely(kernel: nn.Module, tasks: Task, intercept: bool) -> Tensor:
    """(tasks, q, k)."""
    tasks = tasks._replace(x=tasks.x.double())
    x, y, query, weights = tasks.x, tasks.y, tasks.query.double(), tasks.weights
    if not intercept:
        return _values(kernel, query, x, _fit(kernel, tasks, y))
    mean = (weights.mT @ y / weights.sum(1, keepdim=True)).detach()  # taken off so that it costs no digits
    coefficients, bias = bordered(_fit(kernel, tasks, with_ones(y - mean)), 1)
    return _values(kernel, query, x, coefficients) + (bias + mean)


def variances_densely(kernel: nn.Module, tasks: Task, intercept: bool) -> Tensor:
    """(tasks, q). The fit to the labels k(x, z) gives the weights of the best linear prediction at z."""
    query = tasks.query.double()
    columns = blocks(kernel, tasks.x.double(), query)
    priors = diagonal(kernel, query.flatten(0, 1)).view(query.shape[:2]) if query.numel() else query.sum(2)
    fits = _fit(kernel, tasks, with_ones(columns) if intercept else columns)
    variances = priors - (columns * fits[..., : query.shape[1]]).sum(1)
    if intercept:  # it makes up what those weights lack of summing to 1
        sums = fits.sum(1)
        variances = variances + (1 - sums[:, :-1]) ** 2 / sums[:, -1:]
    return variances.clamp_min(0)


def _fit(kernel: nn.Module, tasks: Task, labels: Tensor) -> Tensor:
    """The coefficients (tasks, n, k) without an intercept."""
    x = tasks.x.double()
    matrix = blocks(kernel, x, x)
    if is_traced():
        return _fit_plainly(matrix, tasks, labels)
    root = tasks.weights.detach().sqrt()
    factor = factor_or_raise((matrix.detach() * root).mul_(root.mT), tasks.damping.detach()[:, 0])
    return _Coefficients.apply(matrix, tasks.weights, tasks.damping, labels, factor)


def _fit_plainly(matrix: Tensor, tasks: Task, labels: Tensor) -> Tensor:
    """By torch's own differentiable steps, which every transform knows. A singular system gives NaN.

    The symmetric form would take the root of the weights, which has no derivative at 0.
    """
    weighted, damping = tasks.weights * matrix, tasks.damping
    largest = weighted.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    damping = damping.where(damping > _LEAST_DAMPING * largest, torch.nan)
    system = weighted + damping * torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    # Not `solve`, whose second derivatives are wrong in forward mode.
    factor, pivots, _ = torch.linalg.lu_factor_ex(system)
    return torch.linalg.lu_solve(factor, pivots, tasks.weights * labels)


class _Coefficients(torch.autograd.Function):
    """a = (W K + damping I)^-1 W y. That map is symmetric, so its adjoint is itself, with the same factor."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, weights: Tensor, damping: Tensor, y: Tensor, factor: Tensor) -> Tensor:
        root = weights.sqrt()
        coefficients = root * cholesky_solve(factor, root * y)
        context.save_for_backward(matrix, weights, damping, y, factor, coefficients)
        return coefficients

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        matrix, weights, damping, y, factor, coefficients = context.saved_tensors
        adjoint = _Coefficients.apply(matrix, weights, damping, cotangent, factor)
        of_matrix = -adjoint @ coefficients.mT if context.needs_input_grad[0] else None
        if not any(context.needs_input_grad[1:3]):
            return of_matrix, None, None, adjoint, None
        multiplier = (cotangent - matrix @ adjoint) / damping  # adjoint / weights, but defined where they are 0
        of_weights = (multiplier * (y - matrix @ coefficients)).sum(2, keepdim=True)
        return of_matrix, of_weights, -(multiplier * coefficients).sum((1, 2), keepdim=True), adjoint, None


def _values(kernel: nn.Module, query: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    if is_traced() or query.shape[1] * x.shape[1] <= _MOST_QUERY_ENTRIES:
        return blocks(kernel, query, x) @ coefficients
    parts = zip(query, x, coefficients)
    return torch.stack([build_operator(kernel, rows, z, torch.float64).apply(v) for rows, z, v in parts])
