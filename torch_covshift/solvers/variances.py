"""Predictive variances: k(z, z) - k' (K + damping / w)^-1 k, plus the intercept's share if there is one.

That is the posterior variance of f(z) + b for a Gaussian process whose row i has noise of variance damping / w_i.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.precision import full_precision
from .problem import Solution

_BLOCK_ENTRIES = 2**23  # 64 MiB in float64
_FEWEST_BLOCK_ROWS = 32  # fewer would leave matrix products waiting for memory


class Variances(ABC):
    """Takes queries a block at a time, in the backward pass too, so that memory does not grow with their number."""

    def __init__(self, entries_per_query: int) -> None:
        self.block_rows = max(_FEWEST_BLOCK_ROWS, _BLOCK_ENTRIES // entries_per_query)

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, p) in float64: never negative, and differentiable once in x."""
        return _InBlocks.apply(self, x.double()).clamp_min(0)

    @abstractmethod
    def block(self, x: Tensor) -> Tensor:
        """(q, p) for a few float64 rows, with a gradient if x requires one."""


@dataclass(frozen=True)
class Evidence(ABC):
    """What a fit keeps of its rows, beyond its `Solution`, to give variances."""

    count: int  # of the rows
    intercept: bool

    def variances(self, solution: Solution, penalties: Sequence[float]) -> Variances:
        return self.at_dampings(solution, [self.count * penalty for penalty in penalties])

    @abstractmethod
    def at_dampings(self, solution: Solution, dampings: list[float]) -> Variances: ...


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, variances: Variances, x: Tensor) -> Tensor:
        context.variances = variances
        context.save_for_backward(x)
        return torch.cat([variances.block(part) for part in x.detach().split(variances.block_rows)])

    @staticmethod
    @once_differentiable
    @full_precision()
    def backward(context: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        variances, (x,) = context.variances, context.saved_tensors
        gradients = []
        for part, outer in zip(x.split(variances.block_rows), cotangent.split(variances.block_rows)):
            rows = part.detach().requires_grad_()
            with torch.enable_grad():
                gradients += torch.autograd.grad(variances.block(rows), rows, outer)
        return None, torch.cat(gradients)
