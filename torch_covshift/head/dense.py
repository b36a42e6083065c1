"""Batches of small tasks by Cholesky factors, differentiable to any order."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ConvergenceError
from ..kernels.pairs import Pairs
from ..linalg.shifted import cholesky_solve
from ..operators import build_operator
from ..runtime.memory import require_memory
from .task import Task

_BYTES_PER_ENTRY = 80  # of the kernel matrix: its factor, the steps of its formula and their gradients
_MOST_QUERY_ENTRIES = 2**20  # of one task; more are not stored


def predict_densely(kernel: nn.Module, tasks: Task, intercept: bool) -> Tensor:
    """(tasks, q, k)."""
    x, y, query, weights = tasks.x.double(), tasks.y, tasks.query.double(), tasks.weights
    size, count = x.shape[:2]
    job = f"solvers.Cholesky on {size:,} x {count:,} rows"
    require_memory(_BYTES_PER_ENTRY * size * count**2, x.device, job, "use solvers.ConjugateGradient")
    matrix = _blocks(kernel, x, x)
    factor = _factor(matrix.detach(), weights.detach().sqrt(), tasks.shift.detach())
    if intercept:
        mean = ((weights * y).sum(1, keepdim=True) / weights.sum(1, keepdim=True)).detach()
        labels = nn.functional.pad(y - mean, (0, 1), value=1.0)
        fitted = _Coefficients.apply(matrix, weights, tasks.shift, labels, factor)
        # The intercept is the multiple of the fit to ones that leaves the coefficients summing to 0.
        bias = fitted[..., :-1].sum(1, keepdim=True) / fitted[..., -1:].sum(1, keepdim=True)
        return _values(kernel, query, x, fitted[..., :-1] - fitted[..., -1:] * bias) + bias + mean
    return _values(kernel, query, x, _Coefficients.apply(matrix, weights, tasks.shift, y, factor))


class _Coefficients(torch.autograd.Function):
    """a = (W K + shift I)^-1 W y. That map is symmetric, so its adjoint is itself, with the same factor."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, weights: Tensor, shift: Tensor, y: Tensor, factor: Tensor) -> Tensor:
        root = weights.sqrt()
        coefficients = root * cholesky_solve(factor, root * y)
        context.save_for_backward(matrix, weights, shift, y, factor, coefficients)
        return coefficients

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        matrix, weights, shift, y, factor, coefficients = context.saved_tensors
        adjoint = _Coefficients.apply(matrix, weights, shift, cotangent, factor)
        multiplier = (cotangent - matrix @ adjoint) / shift  # adjoint / weights, but defined where they are 0
        of_matrix = -adjoint @ coefficients.mT if context.needs_input_grad[0] else None
        of_weights = (multiplier * (y - matrix @ coefficients)).sum(2, keepdim=True)
        return of_matrix, of_weights, -(multiplier * coefficients).sum((1, 2), keepdim=True), adjoint, None


def _factor(matrix: Tensor, root: Tensor, shift: Tensor) -> Tensor:
    scaled = (matrix * root).mul_(root.mT)
    diagonal = scaled.diagonal(dim1=1, dim2=2)
    lost = shift[:, 0, 0] < 1e3 * torch.finfo(scaled.dtype).eps * diagonal.amax(1)
    diagonal += shift[:, 0]
    factor, failed = torch.linalg.cholesky_ex(scaled)
    if (lost | (failed != 0)).any():
        raise ConvergenceError(
            "the system is singular in float64: the penalty is too small for the scale of the kernel, or the kernel "
            "is not finite and positive semi-definite on x"
        )
    return factor


def _values(kernel: nn.Module, query: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    if query.shape[1] * x.shape[1] <= _MOST_QUERY_ENTRIES:
        return _blocks(kernel, query, x) @ coefficients
    parts = zip(query, x, coefficients)
    return torch.stack([build_operator(kernel, rows, z, torch.float64).apply(v) for rows, z, v in parts])


def _blocks(kernel: nn.Module, x: Tensor, z: Tensor) -> Tensor:
    """(tasks, n, m). A user's module need not know of batches, so it gets one task at a time."""
    package = __name__.partition(".")[0] + "."
    if all(type(part).__module__.startswith((package, nn.ModuleList.__module__)) for part in kernel.modules()):
        return Pairs(x, z).evaluate(kernel)
    return torch.stack([Pairs(rows, rows if z is x else others).evaluate(kernel) for rows, others in zip(x, z)])
