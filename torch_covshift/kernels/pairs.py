"""The geometry that kernel formulas are written over, so that one formula serves every backend."""

import threading
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..linalg.sorting import sorted_columns
from ..runtime.memory import FEWEST_HUGE_PAGE_VALUES, large_empty
from ..runtime.process import is_traced

Block = Any  # a tensor, or a lazy tensor with the same arithmetic
Transform = Callable[[Tensor], Tensor]  # a module or a function that maps each row alone

_IN_USE: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_DIRECT_WIDTH = 4  # above this many features, a float64 matrix product beats subtraction
LARGEST_PRODUCT_NORM = {torch.float32: 5.0, torch.float64: 1e3}  # of rows whose distances come from inner products
LARGEST_EXPONENT = {torch.float32: 60.0, torch.float64: 300.0}  # exp(-s) stops here, short of slow denormals


class OwnPrecision(nn.Module):
    """A transform that casts its parameters itself, as rounding them to the rows' dtype would cost digits."""


def call_like_input(module: Callable[..., Tensor], *inputs: Tensor, keep_statistics: bool = False) -> Tensor:
    """Call a user's module with its parameters in the dtype and on the device of the inputs.

    With ``keep_statistics``, what the call writes to cast buffers, as batch normalisation does, is copied back.
    """
    if not isinstance(module, nn.Module) or isinstance(module, OwnPrecision):
        return module(*inputs)
    if torch.compiler.is_compiling():
        return _call_with_casts(module, inputs, keep_statistics)
    with _IN_USE.setdefault(module, threading.RLock()):  # the casts stand in the module itself during the call
        return _call_with_casts(module, inputs, keep_statistics)


def _call_with_casts(module: nn.Module, inputs: tuple[Tensor, ...], keep_statistics: bool) -> Tensor:
    def cast(value: Tensor) -> Tensor:
        return value.to(inputs[0] if value.is_floating_point() else inputs[0].device)

    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    changed = {name: copy for name, value in tensors.items() if (copy := cast(value)) is not value}
    result = functional_call(module, changed, inputs) if changed else module(*inputs)
    if keep_statistics and module.training and not is_traced():
        for name, buffer in module.named_buffers():
            if name in changed and not torch.equal(changed[name], cast(buffer)):
                buffer.detach().copy_(changed[name].detach())
    return result


def distance_factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Rows whose inner products are |a - b|^2."""
    a_norms = a.square().sum(-1, keepdim=True)
    b_norms = a_norms if b is a else b.square().sum(-1, keepdim=True)
    left = torch.cat([a, a_norms, torch.ones_like(a_norms)], -1)
    return left, torch.cat([-2 * b, torch.ones_like(b_norms), b_norms], -1)


def distances_by_product(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|^2 for float64 rows. What is below the rounding error becomes 0, so that copies are exactly 0 apart."""
    left, right = distance_factors(a, b)
    return zero_lost_distances(left @ right.mT, left[..., -2:-1])


def zero_lost_distances(squared: Tensor, a_norms: Tensor) -> Tensor:
    """Set to 0 the squared distances that are below the rounding of the rows' squared norms (..., n, 1)."""
    lost = squared <= 64 * torch.finfo(squared.dtype).eps * a_norms
    # Only the value becomes 0, because a distance of 0 still has a second derivative.
    if is_traced():
        return squared - squared.detach().where(lost, 0)
    squared.detach().masked_fill_(lost, 0)
    return squared


def subtract_near_pairs(squared: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Redo by subtraction the distances in which inner products cancelled more than four digits, or overflowed."""
    near = (~(squared >= 1e-4 * a.square().sum(-1, keepdim=True))).nonzero(as_tuple=True)
    a, b = (rows.expand(*squared.shape[:-2], -1, -1) for rows in (a, b))
    step = max(1, squared.numel() // a.shape[-1])  # so that the differences take no more memory than the block
    parts = zip(*(index.split(step) for index in near))
    return squared.index_put(near, torch.cat([(a[*at, i] - b[*at, j]).square().sum(-1) for *at, i, j in parts]))


class Pairs:
    """All pairs of rows of x and z, as blocks (..., n, m). On KeOps a subclass gives lazy ones in their place.

    Args:
        x: (..., n, d) rows.
        z: (..., m, d) rows.
    """

    def __init__(self, x: Tensor, z: Tensor) -> None:
        self.x, self.z = x, z

    def evaluate(self, kernel: Any) -> Block:
        """The block of another kernel.

        Args:
            kernel: any kernel.
        """
        return kernel.formula(self) if getattr(kernel, "has_formula", False) else self.call(kernel)

    def call(self, kernel: nn.Module) -> Block:
        """The block of a kernel that has only ``forward``."""
        return call_like_input(kernel, self.x, self.z)

    def mapped(self, transform: Transform) -> Self:
        """The pairs of the mapped rows.

        Args:
            transform: a module or a function from (n, d) to (n, e) that maps each row alone.
        """

        def each_row(rows: Tensor) -> Tensor:
            return call_like_input(transform, rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])

        x = each_row(self.x)
        return type(self)(x, x if self.z is self.x else each_row(self.z))

    def constant(self, value: Tensor) -> Block:
        """The number in a form that combines with blocks.

        Args:
            value: a tensor of one number, such as a parameter.
        """
        return value.to(self.x)

    def inner_product(self) -> Block:
        """x . z."""
        return self.x @ self.z.mT

    def minimum(self) -> Block:
        """The product over features of min(x, z)."""
        block, *others = (torch.minimum(*column) for column in self._columns(self.x, self.z))
        for other in others:
            block = block * other
        return block

    def squared_distance(self, scale: Tensor) -> Block:
        """|scale * (x - z)|^2.

        Args:
            scale: a tensor () or (d,).
        """
        width = self.x.shape[-1]
        if width <= _DIRECT_WIDTH:
            scales = self.constant(scale).expand(width)
            return sum(((a - b) * by).square() for (a, b), by in zip(self._columns(self.x, self.z), scales))
        a, b = self.scaled(scale)
        squared = distances_by_product(a, b)
        if not is_traced() and (a.detach().norm(dim=-1) > LARGEST_PRODUCT_NORM[a.dtype]).any():
            squared = subtract_near_pairs(squared, a, b)
        return squared.to(self.x.dtype)

    def radial(self, profile: Any, scale: Tensor) -> Block:
        """A `Profile` of the `squared_distance`."""
        return profile(self.squared_distance(scale), self)

    def scaled(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """x and z in float64, centred together and then scaled, so that a far origin costs no digits."""
        centre = self.centre()
        scale = scale.to(centre)

        def each(rows: Tensor) -> Tensor:
            if is_traced():  # under vmap the scale alone may have a batch
                return (rows - centre) * scale
            if rows.numel() < FEWEST_HUGE_PAGE_VALUES or rows.requires_grad or centre.ndim > 2:
                return (rows - centre).mul_(scale)
            return large_empty(rows.shape, centre.dtype, rows.device).copy_(rows).sub_(centre).mul_(scale)

        b = each(self.z)
        return (b if self.x is self.z else each(self.x)), b

    def centre(self) -> Tensor:
        """(..., 1, d) in float64: a point among the rows of z."""
        some = self.z.detach()[..., :: max(1, self.z.shape[-2] // 64), :]
        # The mean of the middle values, because one code for "missing", such as 1e30, would move the plain mean.
        middle = sorted_columns(some)[..., some.shape[-2] // 3 : some.shape[-2] - some.shape[-2] // 3, :]
        return middle.double().nanmean(-2, keepdim=True).nan_to_num()

    def sqrt(self, block: Block) -> Block:
        """The square root, with a zero gradient at 0 in place of an infinite one.

        Args:
            block: from another method, or from arithmetic on those.
        """
        return block.clamp_min(torch.finfo(block.dtype).tiny).sqrt_()

    def at_most(self, block: Block, largest: float) -> Block:
        """The block, capped at a number.

        Args:
            block: from another method, or from arithmetic on those.
            largest: the cap.
        """
        return block.clamp_max(largest)

    def exp_minus(self, block: Block) -> Block:
        """exp(-block), kept clear of slow denormal numbers.

        Args:
            block: from another method, or from arithmetic on those.
        """
        return block.clamp_max(LARGEST_EXPONENT[block.dtype]).neg_().exp_()

    def _columns(self, x: Tensor, z: Tensor) -> Any:
        return zip(x.unsqueeze(-2).unbind(-1), z.mT.contiguous().unsqueeze(-2).unbind(-3))


class SelfPairs(Pairs):
    """Each row of x (n, d) with itself: the (n,) diagonal of the block."""

    def call(self, kernel: nn.Module) -> Block:
        return torch.cat([call_like_input(kernel, rows, rows).diagonal().clone() for rows in self.x.split(128)])

    def inner_product(self) -> Block:
        return self.x.square().sum(-1)

    def minimum(self) -> Block:
        return self.x.prod(-1)

    def squared_distance(self, scale: Tensor) -> Block:
        return self.x.new_zeros(len(self.x))


def diagonal(kernel: nn.Module, x: Tensor) -> Tensor:
    """k(x_i, x_i) for any kernel."""
    return SelfPairs(x, x).evaluate(kernel)
