"""Batches of small tasks by Cholesky factors, differentiable to any order."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.pairs import Pairs, diagonal
from ..kernels.tree import takes_batches
from ..linalg.cholesky import cholesky_solve, factor_or_raise
from ..operators import build_operator
from ..solvers.intercept import bordered, with_ones
from .task import Task

_MOST_QUERY_ENTRIES = 2**20  # of one task; more are not stored


def predict_densely(kernel: nn.Module, tasks: Task, intercept: bool) -> Tensor:
    """(tasks, q, k)."""
    x, y, query, weights = tasks.x.double(), tasks.y, tasks.query.double(), tasks.weights
    if not intercept:
        return _values(kernel, query, x, _fit(kernel, tasks, y))
    mean = ((weights * y).sum(1, keepdim=True) / weights.sum(1, keepdim=True)).detach()  # so that it costs no digits
    coefficients, bias = bordered(_fit(kernel, tasks, with_ones(y - mean)), 1)
    return _values(kernel, query, x, coefficients) + bias + mean


def variances_densely(kernel: nn.Module, tasks: Task, intercept: bool) -> Tensor:
    """(tasks, q). The fit to the labels k(x, z) gives the weights of the best linear prediction at z."""
    query = tasks.query.double()
    columns = _blocks(kernel, tasks.x.double(), query)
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
    matrix, root = _blocks(kernel, x, x), tasks.weights.detach().sqrt()
    factor = factor_or_raise((matrix.detach() * root).mul_(root.mT), tasks.damping.detach()[:, 0])
    return _Coefficients.apply(matrix, tasks.weights, tasks.damping, labels, factor)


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
        multiplier = (cotangent - matrix @ adjoint) / damping  # adjoint / weights, but defined where they are 0
        of_matrix = -adjoint @ coefficients.mT if context.needs_input_grad[0] else None
        of_weights = (multiplier * (y - matrix @ coefficients)).sum(2, keepdim=True)
        return of_matrix, of_weights, -(multiplier * coefficients).sum((1, 2), keepdim=True), adjoint, None


def _values(kernel: nn.Module, query: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    if query.shape[1] * x.shape[1] <= _MOST_QUERY_ENTRIES:
        return _blocks(kernel, query, x) @ coefficients
    parts = zip(query, x, coefficients)
    return torch.stack([build_operator(kernel, rows, z, torch.float64).apply(v) for rows, z, v in parts])


def _blocks(kernel: nn.Module, x: Tensor, z: Tensor) -> Tensor:
    """(tasks, n, m). A user's module need not know of batches, so it gets one task at a time."""
    if takes_batches(kernel):
        return Pairs(x, z).evaluate(kernel)
    return torch.stack([Pairs(rows, rows if z is x else others).evaluate(kernel) for rows, others in zip(x, z)])
