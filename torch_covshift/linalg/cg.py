"""Preconditioned conjugate gradients, for many right-hand sides at once."""

from collections.abc import Callable

import torch
from torch import Tensor

ColumnMap = Callable[[Tensor, Tensor], Tensor]  # (vectors, which columns of the system they belong to) -> vectors


def conjugate_gradient(
    multiply: ColumnMap,
    precondition: ColumnMap,
    dot: Callable[[Tensor, Tensor], Tensor],
    excess: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    solution: Tensor,
    residual: Tensor,
    max_iter: int,
    report: Callable[[float], None] = lambda _: None,
) -> tuple[Tensor, Tensor, int]:
    """Improve ``solution`` (n, k), whose residual is given, until each column's ``excess`` is at most 1.

    ``excess`` takes the solution, the residual, the preconditioned residual and the column numbers. Returns the new
    solution, its running excess and the number of products. A column stops early where rounding makes the matrix
    look indefinite. The loop reads from the device once an iteration.
    """
    solution, last_excess = solution.clone(), residual.new_zeros(residual.shape[1])
    columns = torch.arange(residual.shape[1], device=residual.device)
    direction, image, curvature = torch.zeros_like(residual), torch.zeros_like(residual), torch.ones_like(last_excess)
    for iteration in range(max_iter + 1):
        search = precondition(residual, columns)
        last_excess[columns] = excess(solution[:, columns], residual, search, columns)
        pending = torch.where(curvature > 0, last_excess[columns], 0).nan_to_num(0)
        on_host = pending.tolist()
        report(max(on_host))
        remaining = sum(value > 1 for value in on_host)
        if remaining == 0 or iteration == max_iter:
            break
        if remaining < len(columns):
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
    return solution, last_excess, iteration
