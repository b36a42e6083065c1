"""The geometry of `Pairs` as lazy tensors, so that each kernel's own formula compiles."""

import copy
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ...kernels.bases import cosine
from ...kernels.pairs import Block, Pairs, Transform
from ..entries import Entries, KernelEntries, RadialEntries
from .toolchain import lazy_tensor

Axis = Callable[[Tensor], Block]  # lays rows along the rows or the columns of the lazy matrix


class LazyPairs(Pairs):
    def __init__(self, x: Tensor, z: Tensor, x_axis: Axis, z_axis: Axis) -> None:
        super().__init__(x, z)
        self._axes = x_axis, z_axis

    def call(self, kernel: nn.Module) -> Block:
        raise TypeError(f"KeOps needs a formula, and {type(kernel).__name__} has only forward")

    def mapped(self, transform: Transform) -> Self:
        dense, lazy = Pairs(self.x, self.z).mapped(transform), copy.copy(self)
        lazy.x, lazy.z = dense.x, dense.z
        return lazy

    def constant(self, value: Tensor) -> Block:
        return lazy_tensor()(value.detach().to(self.x).flatten().contiguous())

    def inner_product(self) -> Block:
        x, z = self.sides()
        return x | z

    def minimum(self) -> Block:
        x, z = self.sides()
        return math.prod((x[k] - z[k]).ifelse(z[k], x[k]) for k in range(self.x.shape[1]))

    def squared_distance(self, scale: Tensor) -> Block:
        x, z = self.sides()
        return ((x - z) * self.constant(scale)).sqnorm2()

    def sqrt(self, block: Block) -> Block:
        return (block + torch.finfo(self.x.dtype).tiny).sqrt()  # never 0, because a slope divides by it

    def at_most(self, block: Block, largest: float) -> Block:
        return (block - largest).ifelse(largest, block)

    def exp_minus(self, block: Block) -> Block:
        return (-block).exp()

    def sides(self) -> tuple[Block, Block]:
        return self._axes[0](self.x), self._axes[1](self.z)


class Layout:
    """A lazy matrix whose columns are cut into equal ``slices``, which KeOps sums side by side as a batch."""

    def __init__(self, slices: int) -> None:
        self.slices = slices

    def down(self, rows: Tensor) -> Block:
        return self._variable(_padded(rows, 1)[:, :, None])

    def across(self, rows: Tensor, zeros: bool = False) -> Block:
        return self._variable(_padded(rows, self.slices, zeros)[:, None])

    def matrix(self, entries: Entries, rows: slice, columns: slice) -> Block:
        a, b = (side.detach().to(entries.working_dtype) for side in (entries.a[rows], entries.b[columns]))
        pairs = LazyPairs(a, b, self.down, self.across)
        if isinstance(entries, KernelEntries):
            return (LazyPairs(b, a, self.across, self.down) if entries.swapped else pairs).evaluate(entries.kernel)
        if isinstance(entries, RadialEntries):
            return entries.profile(self.down(a).sqdist(self.across(b)), pairs)
        return cosine(pairs.inner_product())

    def _variable(self, batch: Tensor) -> Block:
        return lazy_tensor()(batch if self.slices > 1 else batch[0])


def _padded(rows: Tensor, slices: int, zeros: bool = False) -> Tensor:
    """(slices, length, d), filled up with zeros or the last row. KeOps would take a single row for a parameter."""
    missing = max(2 * slices - len(rows), -len(rows) % slices)
    if missing:
        rows = torch.cat([rows, (torch.zeros_like(rows[-1:]) if zeros else rows[-1:]).expand(missing, -1)])
    return rows.detach().contiguous().view(slices, -1, rows.shape[1])
