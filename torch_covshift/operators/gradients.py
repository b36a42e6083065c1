"""Gradients of a matrix-free product, in memory that is linear in the rows."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..runtime.precision import full_precision
from .base import EntryOperator
from .entries import RadialEntries

_MOST_SLOPE_COLUMNS = 256  # beyond this many, differentiating tiles is the cheaper way
_LARGEST_SLOPE_RADIUS = 1e8  # `_by_slope` subtracts sums of this size, which leaves half of float64's digits


def differentiable_product(operator: EntryOperator, v: Tensor) -> Tensor:
    entries = operator.entries
    return _Product.apply(operator, v, entries.a, entries.b, *entries.parameters.values())


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: EntryOperator, v: Tensor, *sources: Tensor) -> Tensor:
        context.operator, context.names = operator, list(operator.entries.parameters)
        context.save_for_backward(v, *sources)
        if v.numel() == 0 or operator.shape[0] == 0:
            return v.new_zeros(operator.shape[0], v.shape[1], dtype=torch.float64)
        return operator.multiply(v)

    @staticmethod
    @full_precision()
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        operator, (v, *sources), (_, of_v, *wanted) = context.operator, context.saved_tensors, context.needs_input_grad
        entries = operator.entries
        gradients: list[Tensor | None]
        if not any(wanted) or 0 in (v.numel(), len(cotangent)):
            gradients = [torch.zeros_like(source) if needed else None for source, needed in zip(sources, wanted)]
        elif (
            isinstance(entries, RadialEntries)
            and v.shape[1] * (entries.a.shape[1] + 1) <= _MOST_SLOPE_COLUMNS
            and entries.radius <= _LARGEST_SLOPE_RADIUS
            and not torch.is_grad_enabled()
        ):
            gradients = _by_slope(operator, entries, cotangent, v.double(), wanted)
        else:
            gradients = _by_tiles(operator, cotangent, v, sources, context.names, wanted)
        return None, operator.T.apply(cotangent).to(v.dtype) if of_v else None, *gradients


def _by_slope(
    operator: EntryOperator, entries: RadialEntries, u: Tensor, v: Tensor, wanted: list[bool]
) -> list[Tensor | None]:
    """The gradient of u.T K v in a_i is 2 sum_j K'_ij (u_i . v_j) (a_i - b_j): one more product, with K' the slope."""
    slope = type(operator)(dataclasses.replace(entries, profile=entries.profile.slope))

    def gradient(slope: EntryOperator, u: Tensor, v: Tensor) -> Tensor:
        a, b = slope.entries.a, torch.nn.functional.pad(slope.entries.b, (0, 1), value=1.0)
        sums = slope.multiply((v[:, :, None] * b[:, None]).flatten(1)).view(len(a), v.shape[1], -1)
        sums = (sums * u[:, :, None]).sum(1)
        return 2 * (a * sums[:, -1:] - sums[:, :-1])

    if slope.symmetric:
        return [gradient(slope, torch.cat([u, v], 1), torch.cat([v, u], 1)), None]
    return [gradient(slope, u, v) if wanted[0] else None, gradient(slope.T, v, u) if wanted[1] else None]


def _by_tiles(
    operator: EntryOperator, u: Tensor, v: Tensor, sources: list[Tensor], names: list[str], wanted: list[bool]
) -> list[Tensor | None]:
    totals = [torch.zeros_like(source) if needed else None for source, needed in zip(sources, wanted)]
    higher_order = torch.is_grad_enabled()
    for rows, columns in operator.tiles():
        places: list[Any] = [rows, columns, *[...] * len(names)]
        with torch.enable_grad():
            a, b, *values = parts = [source[place] for source, place in zip(sources, places)]
            tile = operator.entries.evaluate(a, b, dict(zip(names, values)))
        if not tile.requires_grad:
            break
        pull = u[rows].to(tile.dtype) @ v[columns].to(tile.dtype).T
        needed = [(part, total, place) for part, total, place in zip(parts, totals, places) if total is not None]
        found = torch.autograd.grad(
            tile, [part for part, _, _ in needed], pull, create_graph=higher_order, materialize_grads=True
        )
        for gradient, (_, total, place) in zip(found, needed):
            total[place] += gradient
    return totals
