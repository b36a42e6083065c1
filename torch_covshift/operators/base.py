"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..inputs import as_operand
from ..runtime.precision import full_precision
from ..runtime.team import ALONE, Team
from .entries import Entries

Index = Tensor | slice
EVERYTHING = slice(None)


class Twice(NamedTuple):
    misfits: Tensor  # (n, k): K @ v - offset
    sums: Tensor  # (m, k): K.T @ (weights * misfits)


class KernelOperator(ABC):
    """K = k(x, z), of shape (n, m). Like the dense block, it stands for the kernel and rows that it was made from.

    ``@`` is for users, and differentiable. The other methods are for solvers, and run under ``torch.no_grad``.

    Args:
        x: (n, d) rows.
        z: (m, d) rows.
        dtype: the precision to work in.
    """

    backend: str

    def __init__(self, x: Tensor, z: Tensor, dtype: torch.dtype) -> None:
        self.shape = torch.Size((len(x), len(z)))
        self.symmetric = x is z
        self.dtype, self.device = dtype, x.device

    def __matmul__(self, v: Any) -> Tensor:
        """(m,) to (n,), or (m, k) to (n, k)."""
        whole_numbers = isinstance(v, Tensor) and not (v.is_floating_point() or v.is_complex())
        v = (v.to(self.dtype) if whole_numbers else as_operand(v, "v")).to(self.device)
        if v.ndim not in (1, 2) or len(v) != self.shape[1]:
            raise ValueError(f"v must have shape ({self.shape[1]},) or ({self.shape[1]}, k), not {tuple(v.shape)}")
        with full_precision():
            product = self.apply(v if v.ndim == 2 else v[:, None]).to(torch.promote_types(self.dtype, v.dtype))
        return product if v.ndim == 2 else product[:, 0]

    @property
    @abstractmethod
    def T(self) -> "KernelOperator":
        """The transpose."""

    @abstractmethod
    def apply(self, v: Tensor) -> Tensor:
        """K @ v in float64, for v of shape (m, k), recording gradients."""

    @abstractmethod
    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        """This process's summand of K @ v, in float64. It calls no collective.

        Args:
            v: (m, k).
            team: the processes that share the product; by default this one alone.
        """

    @abstractmethod
    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        """These rows and columns of K, as a new dense tensor.

        Args:
            rows: a slice or a tensor of row numbers; default all.
            columns: likewise.
        """

    @abstractmethod
    def cost(self, outputs: int) -> float:
        """The time of a product with this many columns, in flops of a large float32 matrix product on the device."""

    def multiply_twice(self, v: Tensor, weights: Tensor, offset: Tensor) -> Twice:
        """Both products in float64, for weights (n,) and an offset (n, k) or (1, k). A backend may take one pass."""
        misfits = self.multiply(v) - offset
        return Twice(misfits, self.T.multiply(weights[:, None] * misfits))


class EntryOperator(KernelOperator):
    """An operator that computes every one of its ``entries`` for each product."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries.a, entries.b, entries.dtype)
        self.entries = entries

    @cached_property
    def T(self) -> Self:  # type: ignore[override]
        return type(self)(self.entries.transposed())

    @abstractmethod
    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """The rows and columns of blocks that cover the matrix, each small enough to differentiate."""
