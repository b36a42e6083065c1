"""The head's arguments as checked tensors that keep their gradients.

While torch traces the head, no branch may depend on a value. Only shapes are checked then, and bad values give NaN.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import (
    Columns,
    Data,
    as_labels,
    as_weights,
    column_names,
    positive_number,
    require_same_length,
    require_same_order,
)
from ..queries import as_queries, unchecked
from ..rows import as_rows
from ..runtime.process import is_traced
from ..solvers import Problem
from ..state import frozen_copy


class Task(NamedTuple):
    """One regression, or with a leading dimension on every field a batch of them."""

    x: Tensor  # (n, d)
    y: Tensor  # (n, k), float64 like the weights and the penalty
    query: Tensor  # (q, d)
    weights: Tensor  # (n, 1)
    penalty: Tensor  # (1, 1)
    mask: Tensor | None = None  # (n, 1): false on padded rows, which have weight 0 and a real row's features

    @property
    def damping(self) -> Tensor:
        return (self.x.shape[-2] if self.mask is None else self.mask.sum(-2, keepdim=True)) * self.penalty

    def one(self, number: int) -> Self:
        """A task of the batch, without its padding."""
        x, y, query, weights, penalty = (part[number] for part in self[:-1])  # type: ignore[index]
        if self.mask is not None:
            x, y, weights = (part[self.mask[number, :, 0]] for part in (x, y, weights))
        return type(self)(x, y, query, weights, penalty)

    def problem(self, kernel: nn.Module, intercept: bool) -> Problem:
        """What a solver needs of a single task, without gradients."""
        rows = as_rows(self.x, self.y, self.weights)
        kernel, penalties = frozen_copy(kernel, rows.device), (float(self.penalty.detach()),)
        return Problem(kernel, rows, penalties, intercept, target=self.query.detach(), gradients=True)


class Shapes(NamedTuple):
    batch: tuple[int, ...]  # the dimensions that number the tasks
    predictions: tuple[int, ...]


def as_tasks(
    x: Data, y: Data, query: Data, weights: Data, penalty: float | Tensor, mask: Data, labelled: bool = True
) -> tuple[Task, Shapes]:
    """The tasks along one leading dimension. Unless ``labelled``, y is 0."""
    columns = None if isinstance(x, Tensor) else column_names(x)
    if not is_traced():
        require_same_order(x, y, weights, mask)
    batch = tuple(x.shape[:-2]) if _dimensions(x) > 2 else ()
    if batch:
        named = ("x", x), ("y", y), ("weights", weights), ("mask", mask)
        x, y, weights, mask = [_stacked(part, name, x.shape[:-1]) for name, part in named]
    size = math.prod(batch)
    if mask is not None:
        x, y, weights, mask = _padding_replaced(x, y, weights, mask, size)
    rows = as_queries(x)
    if rows.shape[0] == 0:
        raise ValueError("x has no rows")
    count, width = rows.shape[0] // size, rows.shape[1]
    labels = _labels(y if labelled else rows.new_zeros(rows.shape[0]), rows)
    mass = _weights(weights, rows, size).reshape(size, count, 1)
    queries = _queries(query, batch, columns, width)
    if queries.device != rows.device:
        raise ValueError(f"x is on {rows.device}, but x_query is on {queries.device}")
    tasks = Task(
        rows.reshape(size, count, width),
        labels.reshape(size, count, -1),
        queries,
        mass,
        _penalties(penalty, batch, rows.device),
        None if mask is None else mask.reshape(size, count, 1),
    )
    return tasks, Shapes(batch, (*batch, queries.shape[1], *labels.shape[1:]))


def check_penalty(penalty: float | Tensor) -> None:
    for value in (penalty.min(), penalty.max()) if isinstance(penalty, Tensor) else (penalty,):
        positive_number(value, "penalty")


def _dimensions(data: Data) -> int:
    return len(getattr(data, "shape", ()))


def _stacked(data: Data, name: str, leading: tuple[int, ...]) -> Data:
    """The rows of all tasks, one after another."""
    if data is None:
        return None
    data = data if isinstance(data, Tensor) else np.asanyarray(data)  # which keeps a mask
    if tuple(data.shape[: len(leading)]) != tuple(leading):
        raise ValueError(f"the shape of {name} must start with {tuple(leading)} to match x, but is {tuple(data.shape)}")
    return data.reshape(math.prod(leading), *data.shape[len(leading) :])


def _padding_replaced(x: Data, y: Data, weights: Data, mask: Data, size: int) -> tuple[Data, ...]:
    """For the stacked rows of ``size`` tasks. A padded row takes its task's first real features, and 0 for the rest."""
    x = unchecked(x, "x")
    mask = (mask if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))).to(x.device)
    if mask.dtype != torch.bool or mask.shape != x.shape[:1]:
        raise ValueError(f"mask must hold one boolean for each row of x, not {mask.dtype} of shape {tuple(mask.shape)}")
    by_task = mask.reshape(size, -1)
    if not (is_traced() or by_task.any(1).all()):
        raise ValueError("mask leaves a task with no rows: it must be true on the real rows")
    first = by_task.int().argmax(1) + by_task.shape[1] * torch.arange(size, device=x.device)
    stand_ins = x.detach()[first[:, None].expand_as(by_task).flatten()]

    def replaced(values: Tensor, name: str, padding: Tensor | float) -> Tensor:
        if values.shape[:1] != x.shape[:1]:
            require_same_length(x, values, name)
        return values.to(x.device).where(mask.reshape(-1, *[1] * (values.ndim - 1)), padding)

    y = None if y is None else replaced(unchecked(y, "y"), "y", 0.0)
    weights = mask.double() if weights is None else replaced(unchecked(weights, "weights"), "weights", 0.0)
    return replaced(x, "x", stand_ins), y, weights, mask


def _labels(data: Data, rows: Tensor, name: str = "y") -> Tensor:
    if not is_traced():
        return as_labels(data, rows, name)
    labels = unchecked(data, name)
    if labels.ndim not in (1, 2) or labels.shape[0] != rows.shape[0]:
        raise ValueError(f"{name} must have one row for each row of x, not shape {tuple(labels.shape)}")
    return labels.to(rows.device, torch.float64)


def _weights(data: Data, rows: Tensor, size: int) -> Tensor:
    if data is None:
        return rows.new_ones(rows.shape[0], dtype=torch.float64)
    if is_traced():
        weights = _labels(data, rows, "weights")
        return weights.where(weights >= 0, torch.nan)
    weights = as_weights(data, rows)
    if not (weights.detach().reshape(size, -1).sum(1) > 0).all():
        raise ValueError("weights are all zero" + " in one of the tasks" * (size > 1))
    return weights


def _queries(query: Data, batch: tuple[int, ...], columns: Columns, width: int) -> Tensor:
    if not batch or _dimensions(query) <= 2:
        return as_queries(query, "x_query", columns=columns, width=width).expand(math.prod(batch), -1, -1)
    leading = (*batch, query.shape[-2])
    rows = as_queries(_stacked(query, "x_query", leading), "x_query", columns=columns, width=width)
    return rows.unflatten(0, (math.prod(batch), leading[-1]))


def _penalties(penalty: float | Tensor, batch: tuple[int, ...], device: torch.device) -> Tensor:
    if not is_traced():
        check_penalty(penalty)
    values = torch.as_tensor(penalty, dtype=torch.float64, device=device)
    if values.numel() != 1 and values.shape != batch:
        raise ValueError(f"penalty must be one number, or one per task {batch}, not shape {tuple(values.shape)}")
    return values.reshape(-1, 1, 1).expand(math.prod(batch), 1, 1)
