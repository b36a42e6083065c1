"""Second derivatives for tasks that the default solver has fitted by iterations: the dense solve, made on demand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.positive import learnable_tensors
from ..runtime.precision import full_precision
from ..runtime.process import keeps_graph, run_with
from .task import Task

Predict = Callable[[Task], Tensor]


def with_second_derivatives(kernel: nn.Module, tasks: Task, quick: Predict, dense: Predict) -> Tensor:
    """``quick(tasks)``. A backward pass that itself records a graph goes through ``dense(tasks)`` instead."""
    named, rows = learnable_tensors(kernel), tasks[:-1]

    def run(predict: Predict, tensors: list[Tensor]) -> Tensor:
        given = Task(*tensors[: len(rows)], mask=tasks.mask)  # type: ignore[misc]
        return run_with(kernel, dict(zip(named, tensors[len(rows) :])), lambda: predict(given))

    inputs = (*rows, *named.values())
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):  # type: ignore[union-attr]
        return quick(tasks)
    return _Either.apply(lambda tensors: run(quick, tensors), lambda tensors: run(dense, tensors), *inputs)


class _Either(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, quick: Callable[..., Tensor], dense: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            predictions = quick(leaves)
        context.dense = dense
        context.save_for_backward(predictions, *leaves, *inputs)
        return predictions.detach().clone()

    @staticmethod
    @full_precision()
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        predictions, *saved = context.saved_tensors
        sources, inputs = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        recording, needed = torch.is_grad_enabled(), context.needs_input_grad[2:]
        if recording:
            # Through views, as one input may come from another, and that path must not count twice.
            sources = [tensor.view_as(tensor) for tensor in inputs]
            predictions = context.dense(sources)
        wanted = [source for source, need in zip(sources, needed) if need]
        found = iter(
            torch.autograd.grad(
                predictions, wanted, cotangent, recording or keeps_graph(), recording, allow_unused=True
            )
        )
        return None, None, *(next(found) if need else None for need in needed)
