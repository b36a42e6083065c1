"""Calling a layer on rows under ``torch.func`` and ``torch.export``, where no value can be read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .inputs import Columns, Data, as_features, as_matrix, as_operand
from .runtime.process import forward_mode, is_traced

RowFunction = Callable[[Tensor], Tensor]  # (q, d) to (q, ...), where each result depends on its own row alone


def as_queries(data: Data, name: str = "x", *, columns: Columns = None, width: int | None = None) -> Tensor:
    """`as_features` that checks only the shape while torch traces the call. A bad value then gives NaN."""
    if is_traced():
        return as_matrix(unchecked(data, name, columns), name, width)
    return as_features(data, name, columns=columns, width=width)


def unchecked(data: Data, name: str, columns: Columns = None) -> Tensor:
    """`as_operand` that torch can trace."""
    if isinstance(data, Tensor) and is_traced():
        return data.to(torch.promote_types(data.dtype, torch.float32) if data.is_floating_point() else torch.float64)
    return as_operand(data, name, columns)


def is_one_row(x: Tensor, width: int) -> bool:
    """Whether x is (width,), as ``vmap`` passes a row. With one feature a vector is many rows, and a number is one."""
    return x.ndim == min(1, width - 1) and x.numel() == width


def row_wise(function: Callable[[Data], Any], x: Data, width: int, dim: int = 0) -> Any:
    """``function(x)`` for a frozen model that treats each row alone, also under any ``torch.func`` transform.

    The function runs outside the transforms, on plain tensors. So it may branch on values and use compiled loops, and
    its memory stays bounded. Gradients reach only x.

    Args:
        function: from rows (q, width) to a tensor.
        x: those rows. For a tensor that `is_one_row`, the result has no dimension q.
        width: the number of features.
        dim: the dimension of the function's result that runs over the rows.
    """
    if not isinstance(x, Tensor):
        return function(x)
    if is_one_row(x, width):
        return row_wise(function, x.reshape(1, width), width, dim).squeeze(dim)
    if torch.compiler.is_compiling() or not is_traced():
        return function(x)
    return _RowWise.apply(lambda rows: function(rows).movedim(dim, 0), as_matrix(x, "x", width)).movedim(0, dim)


class _RowWise(torch.autograd.Function):
    """A batch is just more rows, and a derivative is another function of single rows."""

    @staticmethod
    def forward(function: RowFunction, x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[RowFunction, Tensor], output: Tensor) -> None:
        context.function, x = inputs
        context.shape, context.dtype = output.shape, output.dtype
        context.save_for_backward(x)
        context.save_for_forward(x)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        (x,) = context.saved_tensors
        return None, _pulled_back(context.function, x, cotangent)

    @staticmethod
    def jvp(context: Any, _: None, tangent: Tensor) -> Tensor:  # type: ignore[override]
        (x,), shape = context.saved_tensors, context.shape
        units = torch.eye(shape[1:].numel(), dtype=context.dtype, device=x.device).view(-1, *shape[1:])
        with forward_mode():
            x = torch.autograd.forward_ad.unpack_dual(x).primal
            slopes = [(_pulled_back(context.function, x, unit.expand(shape)) * tangent).sum(1) for unit in units]
            return torch.stack(slopes, 1).view(shape).to(context.dtype)

    @staticmethod
    def vmap(_: Any, dims: tuple[None, int], function: RowFunction, x: Tensor) -> tuple[Tensor, int]:
        x = x.movedim(dims[1], 0)
        return _RowWise.apply(function, x.flatten(0, 1)).unflatten(0, x.shape[:2]), 0


def _pulled_back(function: RowFunction, x: Tensor, cotangent: Tensor) -> Tensor:
    """(q, d): the gradient in x of the sum of cotangent * function(x)."""
    width, dtype = x.shape[1], x.dtype

    def gradient(joined: Tensor, create_graph: bool) -> Tensor:
        rows = joined[:, :width].to(dtype)
        values = function(rows)
        pulls = joined[:, width:].reshape(values.shape).to(values.dtype)
        return torch.autograd.grad(values, rows, pulls, create_graph=create_graph)[0]

    def of_joined_rows(joined: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # for a derivative of higher order
            return gradient(joined, True)
        pulled = joined[:, width:].any(1)  # a Jacobian pulls on one row at a time
        with torch.enable_grad():
            found = gradient(joined[pulled].detach().requires_grad_(), False)
        return found.new_zeros(len(joined), width).index_put_((pulled,), found)

    columns = cotangent.reshape(len(x), cotangent.shape[1:].numel())
    return _RowWise.apply(of_joined_rows, torch.cat([x, columns.to(x.device)], 1))
