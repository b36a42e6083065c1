"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ColumnMap = Callable[[Tensor, Tensor], Tensor]  # (vectors, which columns of the system they belong to) -> vectors


class Iterate(NamedTuple):
    """The columns that are still being solved."""

    solution: Tensor  # (n, c)
    residual: Tensor  # (n, c)
    preconditioned: Tensor  # (n, c): the residual after the preconditioner
    columns: Tensor  # (c,): their numbers


class Round(NamedTuple):
    solution: Tensor  # (n, k)
    residual: Tensor  # (n, k), as the recurrence has it: rounding lets it drift from the true one
    measures: Tensor  # (., k): the last result of ``measure`` for each column
    iterations: int
    stopped: bool  # by ``report``


def conjugate_gradient(
    multiply: ColumnMap,
    precondition: ColumnMap,
    dot: Callable[[Tensor, Tensor], Tensor],
    measure: Callable[[Iterate], Tensor],
    solution: Tensor,
    residual: Tensor,
    max_iter: int,
    report: Callable[[list[float]], bool] = lambda _: False,
    preconditioned: Tensor | None = None,
) -> Round:
    """Improve ``solution`` (n, k), whose ``residual`` is given, until each column is good enough.

    ``measure`` gives (., c) figures. The first is the excess: a column is done when that is at most 1, or where
    rounding makes the matrix look indefinite. After each iteration ``report`` gets the largest of each figure, and
    stops the loop by returning True. ``preconditioned`` spares the first use of the preconditioner. The loop reads from
    the device once an iteration.
    """
    solution, last_residual = solution.clone(), torch.empty_like(residual)
    columns = torch.arange(residual.shape[1], device=residual.device)
    direction, image = torch.zeros_like(residual), torch.zeros_like(residual)
    curvature = residual.new_ones(len(columns))
    search = precondition(residual, columns) if preconditioned is None else preconditioned
    measures = measure(Iterate(solution, residual, search, columns))
    for iteration in range(max_iter + 1):
        pending = torch.where(curvature > 0, measures[0, columns], 0).nan_to_num(0)
        on_host = torch.cat([measures.amax(1), pending]).tolist()
        stopped = iteration > 0 and report(on_host[: len(measures)])
        remaining = sum(value > 1 for value in on_host[len(measures) :])
        if stopped or remaining == 0 or iteration == max_iter:
            break
        if remaining < len(columns):
            last_residual[:, columns] = residual
            keep = (pending <= 1).argsort(stable=True)[:remaining]
            columns, curvature = columns[keep], curvature[keep]
            residual, search, direction, image = (part[:, keep] for part in (residual, search, direction, image))
        # Orthogonalising against the last image, not by the usual ratio, tolerates a rounded preconditioner.
        direction = search - direction * (dot(search, image) / curvature)
        size = dot(direction, direction).sqrt()  # unit columns can neither overflow nor underflow in float32
        direction = direction / size
        image = multiply(direction, columns)
        curvature = dot(direction, image)
        step = torch.where(curvature > 0, dot(direction, residual) / curvature, 0)
        solution.index_add_(1, columns, direction * step)
        residual = residual - image * step
        search = precondition(residual, columns)
        measures[:, columns] = measure(Iterate(solution[:, columns], residual, search, columns))
    last_residual[:, columns] = residual
    return Round(solution, last_residual, measures, iteration, stopped)
