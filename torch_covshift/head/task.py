"""The head's arguments as checked tensors that keep their gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, as_labels, as_weights, column_names, positive_number, require_same_order
from ..rows import as_rows
from ..solvers import Problem
from ..state import frozen_copy


class Task(NamedTuple):
    """One regression, or with a leading dimension on every field a batch of them."""

    x: Tensor  # (n, d)
    y: Tensor  # (n, k), float64 like the weights and the penalty
    query: Tensor  # (q, d)
    weights: Tensor  # (n, 1)
    penalty: Tensor  # (1, 1)

    @property
    def damping(self) -> Tensor:
        return self.x.shape[-2] * self.penalty

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, self.query.dtype)

    def problem(self, kernel: nn.Module, intercept: bool) -> Problem:
        """What a solver needs of a single task, without gradients."""
        rows = as_rows(self.x, self.y, self.weights)
        kernel, penalties = frozen_copy(kernel, rows.device), (float(self.penalty.detach()),)
        return Problem(kernel, rows, penalties, intercept, target=self.query.detach(), gradients=True)


def as_tasks(
    x: Data, y: Data, query: Data, weights: Data, penalty: float | Tensor, labelled: bool = True
) -> tuple[Task, tuple[int, ...]]:
    """The tasks along one leading dimension, and the shape of their predictions. Unless ``labelled``, y is 0."""
    require_same_order(x, y, weights)
    if _dimensions(x) > 2:
        batch, count = tuple(x.shape[:-2]), x.shape[-2]
        x, y, weights = (
            _stacked(x, "x", x.shape[:-1]),
            _stacked(y, "y", x.shape[:-1]),
            _stacked(weights, "weights", x.shape[:-1]),
        )
        rows = as_features(x)
    else:
        rows = as_features(x)
        batch, count = (), len(rows)
    if len(rows) == 0:
        raise ValueError("x has no rows")
    labels, size, width = as_labels(y if labelled else rows.new_zeros(len(rows)), rows), math.prod(batch), rows.shape[1]
    mass = as_weights(weights, rows).view(size, count, 1)
    if not (mass.detach().sum(1) > 0).all():
        raise ValueError("weights are all zero" + " in one of the tasks" * bool(batch))
    queries = _queries(query, batch, lambda data: as_features(data, "x_query", columns=column_names(x), width=width))
    if queries.device != rows.device:
        raise ValueError(f"x is on {rows.device}, but x_query is on {queries.device}")
    penalties = _penalties(penalty, batch, rows.device)
    tasks = Task(rows.view(size, count, width), labels.view(size, count, -1), queries, mass, penalties)
    return tasks, (*batch, queries.shape[1], *labels.shape[1:])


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


def _queries(query: Data, batch: tuple[int, ...], checked: Callable[[Data], Tensor]) -> Tensor:
    if not batch or _dimensions(query) <= 2:
        return checked(query).expand(math.prod(batch), -1, -1)
    leading = (*batch, query.shape[-2])
    return checked(_stacked(query, "x_query", leading)).unflatten(0, (math.prod(batch), leading[-1]))


def _penalties(penalty: float | Tensor, batch: tuple[int, ...], device: torch.device) -> Tensor:
    check_penalty(penalty)
    values = torch.as_tensor(penalty, dtype=torch.float64, device=device)
    if values.numel() != 1 and values.shape != batch:
        raise ValueError(f"penalty must be one number, or one per task {batch}, not shape {tuple(values.shape)}")
    return values.reshape(-1, 1, 1).expand(math.prod(batch), 1, 1)
