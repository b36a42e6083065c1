"""Kernels of the inner product x . z."""

import math

import torch
from torch import Tensor

from ..inputs import positive_integer
from ..state import saved_as
from .base import Kernel
from .pairs import Block, Pairs


@saved_as("Linear")
class Linear(Kernel):
    """x . z."""

    def formula(self, pairs: Pairs) -> Block:
        return pairs.inner_product()


@saved_as("Polynomial")
class Polynomial(Kernel):
    """(offset + x . z)^degree.

    Args:
        degree: a positive integer; default 2.
        offset: default 1. A positive one is learnable, and 0 stays 0.
    """

    log_offset: Tensor | None

    def __init__(self, degree: int = 2, offset: float | Tensor = 1.0) -> None:
        super().__init__()
        self.degree = positive_integer(degree, "degree")
        if offset == 0 and not getattr(offset, "requires_grad", False):
            self.log_offset = None
        else:
            self.add_positive("offset", offset)

    @property
    def offset(self) -> Tensor:
        """One number."""
        return torch.zeros((), device="cpu") if self.log_offset is None else self.logarithm("offset").exp()

    def formula(self, pairs: Pairs) -> Block:
        base = pairs.inner_product() + pairs.constant(self.offset)
        return math.prod([base] * (self.degree - 1), start=base)  # KeOps takes powers in single precision

    def extra_repr(self) -> str:
        return f"degree={self.degree}, offset={float(self.offset.detach()):.3g}"
