"""The kernel class, and the ways to combine kernels."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from ..inputs import Data, as_operand, column_names
from ..runtime.precision import full_precision
from ..state import saved_as
from .pairs import Block, Pairs, Transform, diagonal
from .positive import PositiveArguments

Kind = TypeVar("Kind", bound="Kernel")

ADAPTERS: list[Callable[[Any], Any]] = []  # each turns another library's kernel into ours, and returns all else as is


class Kernel(PositiveArguments):
    """A positive semi-definite kernel. Subclass it with ``formula``, for every backend, or ``forward``, for tiles."""

    def formula(self, pairs: Pairs) -> Block:
        """The block, from the methods of ``pairs`` and arithmetic.

        Args:
            pairs: the `Pairs` of two sets of rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward or formula")

    def forward(self, x: Data, z: Data = None) -> Tensor:
        """The block k(x_i, z_j), as (..., n, m).

        Args:
            x: (..., n, d) rows. A vector is one feature.
            z: (..., m, d) rows; default x.
        """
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
        """k(x_i, x_i), as (n,).

        Args:
            x: (n, d) rows.
        """
        return diagonal(self, x)

    def check(self, x: Tensor) -> None:
        """Raise if the kernel is not positive semi-definite on these rows.

        Args:
            x: (n, d) training rows.
        """
        for child in self.parts():
            if isinstance(child, Kernel):
                child.check(x)

    def is_surely_finite(self, width: int) -> bool:
        """Whether its parameters alone show that it is finite on rows of this width, which spares a trial."""
        return False

    def parts(self) -> list[nn.Module]:
        """The kernels that this one applies to the same rows."""
        return []

    def terms(self) -> list["Term"]:
        """The kernel as a sum. Each term has a ``scale``, the ``transforms`` of its rows, and a ``leaf`` kernel."""
        return terms(self)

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
    """scale * k(x, z), also written ``scale * kernel``.

    Args:
        kernel: any kernel.
        scale: one positive, learnable number; default 1.
    """

    def __init__(self, kernel: nn.Module, scale: float | Tensor = 1.0) -> None:
        super().__init__()
        self.kernel = as_kernel(kernel)
        self.add_positive("scale", scale)

    @property
    def scale(self) -> Tensor:
        """One number, in float64."""
        return self.logarithm("scale").exp()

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
    """k1(x, z) + k2(x, z) + ..., also written ``k1 + k2``.

    Args:
        *kernels: one or more.
    """

    def formula(self, pairs: Pairs) -> Block:
        return functools.reduce(operator.add, map(pairs.evaluate, self.kernels))


@saved_as("Product")
class Product(_Combination):
    """k1(x, z) * k2(x, z) * ..., also written ``k1 * k2``.

    Args:
        *kernels: one or more.
    """

    def formula(self, pairs: Pairs) -> Block:
        return functools.reduce(operator.mul, map(pairs.evaluate, self.kernels))


@saved_as("Warped")
class Warped(Kernel):
    """k(g(x), g(z)) for a module g that maps each row alone: a choice of columns, a metric or a network.

    Args:
        kernel: any kernel k, whose fast backends are kept.
        transform: g, from rows (n, d) to (n, e).
    """

    def __init__(self, kernel: nn.Module, transform: nn.Module) -> None:
        super().__init__()
        self.kernel, self.transform = as_kernel(kernel), transform

    def formula(self, pairs: Pairs) -> Block:
        return pairs.mapped(self.transform).evaluate(self.kernel)


class Term(NamedTuple):
    """scale * leaf(g(x), g(z)), where g applies the ``transforms`` in order."""

    leaf: nn.Module
    scalings: tuple[Scaled, ...] = ()
    transforms: tuple[Transform, ...] = ()

    @property
    def scale(self) -> Tensor | float:
        """The product of the scales, with their gradients, or 1.0 if there are none."""
        return math.prod((scaling.scale for scaling in self.scalings), start=1.0)


def terms(kernel: nn.Module) -> list[Term]:
    """The terms whose sum is ``kernel``, which may be any module. This is the one walk over a kernel's tree.

    It opens `Sum`, `Scaled` and `Warped`. All else is a leaf: a `Product`, whose factors have terms of their own, a
    user's module, and a subclass that computes other values than its base.
    """
    if is_plain(kernel, Sum):
        return [term for part in kernel.kernels for term in terms(part)]
    if is_plain(kernel, Scaled):
        return [term._replace(scalings=(kernel, *term.scalings)) for term in terms(kernel.kernel)]
    if is_plain(kernel, Warped):
        return [term._replace(transforms=(kernel.transform, *term.transforms)) for term in terms(kernel.kernel)]
    return [Term(kernel)]


def as_kernel(kernel: Any) -> nn.Module:
    """Any module with ``forward(x, z)`` is a kernel, and so are GPyTorch's."""
    for adapt in ADAPTERS:
        kernel = adapt(kernel)
    if not isinstance(kernel, nn.Module):
        raise TypeError(f"kernel must be a torch.nn.Module, such as kernels.RBF(), not {kernel!r}")
    return kernel


def own_copy(kernel: nn.Module) -> nn.Module:
    """A copy to learn, whose positive arguments are float64 logarithms of its own, wherever the original has them."""
    kernel = copy.deepcopy(kernel)
    for part in list(kernel.modules()):
        if isinstance(part, PositiveArguments):
            part.take_over()
    return kernel


def is_plain(kernel: nn.Module, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether ``kernel`` is a ``kind`` that no subclass has given other values, so that shortcuts hold for it."""
    return isinstance(kernel, kind) and kernel.has_formula and type(kernel).formula is kind.formula


def check_kernel(kernel: nn.Module, x: Tensor) -> None:
    """Refuse, before any long work, a kernel that does not suit these rows."""
    if isinstance(kernel, Kernel):
        kernel.check(x)
    if len(x) == 0 or (isinstance(kernel, Kernel) and kernel.is_surely_finite(x.shape[1])):
        return
    rows, others = x[:3].double(), x[:2].double()
    block = Pairs(rows, others).evaluate(kernel)
    if not isinstance(block, Tensor) or block.shape != (len(rows), len(others)):
        raise ValueError("kernel(x, z) must return a tensor with one row per row of x and one column per row of z")
    if not block.isfinite().all():
        raise ValueError("kernel(x, z) is not finite on x: check its parameters and the scale of x")
