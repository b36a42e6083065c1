"""The link in the graph between a solution, found without gradients, and what it depends on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.precision import full_precision
from ..runtime.process import keeps_graph

Adjoint = Callable[[Tensor], Sequence[Tensor]]


def attach(solution: Tensor, sources: Sequence[Tensor], adjoint: Adjoint) -> Tensor:
    """``solution``, whose cotangent ``adjoint`` turns into the gradients of ``sources``."""
    return _Implicit.apply(solution, adjoint, *sources)


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, solution: Tensor, adjoint: Adjoint, *sources: Tensor) -> Tensor:
        context.adjoint, context.shapes = adjoint, [source.shape for source in sources]
        return solution.clone()

    @staticmethod
    @full_precision()
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("second derivatives through RidgeHead need solver=solvers.Cholesky()")
        adjoint = context.adjoint
        if not keeps_graph():
            del context.adjoint  # it holds the solver's factors, which a loss kept for a log should not
        if not cotangent.isfinite().all():  # a gradient scaler overflows on purpose, and must see that it did
            return None, None, *(cotangent.new_full(shape, torch.nan) for shape in context.shapes)
        return None, None, *adjoint(cotangent)
