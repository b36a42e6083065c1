"""The kernel class, and the ways to combine kernels."""

import copy
import functools
import operator
import sys
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import Data, as_operand, column_names
from ..runtime.precision import full_precision
from ..state import saved_as
from .pairs import Block, Pairs, diagonal

Kind = TypeVar("Kind", bound="Kernel")


def log_parameter(value: Any, name: str, most_dimensions: int = 0) -> nn.Parameter:
    """A positive quantity, learned through its logarithm, and in float64 so that it keeps the value given."""
    device = value.device if isinstance(value, Tensor) else "cpu"
    try:
        tensor = torch.as_tensor(value if isinstance(value, Tensor) else np.array(value), device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number, not {value!r}") from error
    tensor = tensor.detach().double()
    if tensor.ndim > most_dimensions or tensor.numel() == 0:
        allowed = "one number, or one per feature" if most_dimensions else "one number"
        raise ValueError(f"{name} must be {allowed}, not shape {tuple(tensor.shape)}")
    if not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return nn.Parameter(tensor.log())


class Kernel(nn.Module):
    """A positive semi-definite kernel. Subclass it with ``formula``, for every backend, or ``forward``, for tiles."""

    def formula(self, pairs: Pairs) -> Block:
        raise NotImplementedError(f"{type(self).__name__} must define forward or formula")

    def forward(self, x: Data, z: Data = None) -> Tensor:
        """The block k(x_i, z_j): (..., n, d) and (..., m, d) to (..., n, m). Vectors are single features."""
        if not (isinstance(x, Tensor) and isinstance(z, Tensor | None)):
            columns = column_names(x)
            x, z = as_operand(x, "x"), None if z is None else as_operand(z, "z", columns)
        x, z = (rows[:, None] if rows.ndim == 1 else rows for rows in (x, x if z is None else z))
        if x.shape[-1] != z.shape[-1]:
            raise ValueError(f"x has {x.shape[-1]} features, but z has {z.shape[-1]}")
        dtype = torch.promote_types(x.dtype, z.dtype)
        dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
        with full_precision():
            return self.formula(Pairs(x.to(dtype), z.to(dtype)))

    def diagonal(self, x: Tensor) -> Tensor:
        """k(x_i, x_i): (n, d) to (n,)."""
        return diagonal(self, x)

    def check(self, x: Tensor) -> None:
        """Raise if the kernel is not positive semi-definite on these rows."""
        for child in self.parts():
            if isinstance(child, Kernel):
                child.check(x)

    def parts(self) -> list[nn.Module]:
        """The kernels that this one applies to the same rows."""
        return []

    @property
    def has_formula(self) -> bool:
        return type(self).forward is Kernel.forward

    def __add__(self, other: nn.Module) -> "Kernel":
        return Sum(self, other) if isinstance(other, nn.Module) else NotImplemented

    def __radd__(self, other: nn.Module | int) -> "Kernel":
        if isinstance(other, nn.Module):
            return Sum(other, self)
        return self if other == 0 else NotImplemented  # the built-in sum starts from 0

    def __mul__(self, other: nn.Module | float | Tensor) -> "Kernel":
        return Product(self, other) if isinstance(other, nn.Module) else Scaled(self, other)

    __rmul__ = __mul__


@saved_as("Scaled")
class Scaled(Kernel):
    """scale * k(x, z), also written ``scale * kernel``."""

    def __init__(self, kernel: nn.Module, scale: float | Tensor = 1.0) -> None:
        super().__init__()
        self.kernel = as_kernel(kernel)
        self.log_scale = log_parameter(scale, "scale")

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp()

    def formula(self, pairs: Pairs) -> Block:
        return pairs.evaluate(self.kernel) * pairs.constant(self.scale)

    def parts(self) -> list[nn.Module]:
        return [self.kernel]


class _Combination(Kernel):
    def __init__(self, *kernels: nn.Module) -> None:
        super().__init__()
        if not kernels:
            raise ValueError(f"{type(self).__name__} needs at least one kernel")
        self.kernels = nn.ModuleList()
        for kernel in map(as_kernel, kernels):
            self.kernels.extend(kernel.kernels if type(kernel) is type(self) else [kernel])  # type: ignore[arg-type]

    def parts(self) -> list[nn.Module]:
        return list(self.kernels)


@saved_as("Sum")
class Sum(_Combination):
    """k1(x, z) + k2(x, z) + ..., also written ``k1 + k2``."""

    def formula(self, pairs: Pairs) -> Block:
        return functools.reduce(operator.add, map(pairs.evaluate, self.kernels))


@saved_as("Product")
class Product(_Combination):
    """k1(x, z) * k2(x, z) * ..., also written ``k1 * k2``."""

    def formula(self, pairs: Pairs) -> Block:
        return functools.reduce(operator.mul, map(pairs.evaluate, self.kernels))


@saved_as("Warped")
class Warped(Kernel):
    """k(g(x), g(z)) for a module g that maps each row alone: a choice of columns, a metric or a network."""

    def __init__(self, kernel: nn.Module, transform: nn.Module) -> None:
        super().__init__()
        self.kernel, self.transform = as_kernel(kernel), transform

    def formula(self, pairs: Pairs) -> Block:
        return pairs.mapped(self.transform).evaluate(self.kernel)


def as_kernel(kernel: Any) -> nn.Module:
    """Any module with ``forward(x, z)`` is a kernel, and so are GPyTorch's."""
    if "gpytorch" in sys.modules and isinstance(kernel, sys.modules["gpytorch"].kernels.Kernel):
        from .borrowed import borrow

        return borrow(kernel)
    if not isinstance(kernel, nn.Module):
        raise TypeError(f"kernel must be a torch.nn.Module, such as kernels.RBF(), not {kernel!r}")
    return kernel


def own_copy(kernel: nn.Module) -> nn.Module:
    """A copy to re-parametrise and learn, in which GPyTorch's kernels have become ours as far as they can."""
    kernel = copy.deepcopy(kernel)
    for part in list(kernel.modules()):
        if hasattr(part, "take_over"):
            part.take_over()  # type: ignore[operator]
    return kernel


def is_plain(kernel: nn.Module, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether ``kernel`` is a ``kind`` that no subclass has given other values, so that shortcuts hold for it."""
    return isinstance(kernel, kind) and kernel.has_formula and type(kernel).formula is kind.formula


def check_kernel(kernel: nn.Module, x: Tensor) -> None:
    """Refuse, before any long work, a kernel that does not suit these rows."""
    if isinstance(kernel, Kernel):
        kernel.check(x)
    if len(x) == 0:
        return
    rows, others = x[:3].double(), x[:2].double()
    block = Pairs(rows, others).evaluate(kernel)
    if not isinstance(block, Tensor) or block.shape != (len(rows), len(others)):
        raise ValueError("kernel(x, z) must return a tensor with one row per row of x and one column per row of z")
    if not block.isfinite().all():
        raise ValueError("kernel(x, z) is not finite on x: check its parameters and the scale of x")
