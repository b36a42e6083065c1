"""Products by KeOps lazy tensors. This is the only file that imports pykeops."""

import math
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.bases import cosine
from ..kernels.pairs import Block, Pairs
from ..runtime.team import ALONE, Team
from .entries import Entries, KernelEntries, RadialEntries, WaveEntries
from .tiled import TiledOperator


@cache
def _lazy_tensor() -> Any:
    os.environ.setdefault("KEOPS_VERBOSE", "0")
    from pykeops.torch import LazyTensor

    return LazyTensor


class LazyPairs(Pairs):
    """The geometry of `Pairs` as lazy tensors."""

    def call(self, kernel: nn.Module) -> Block:
        raise TypeError(f"KeOps needs a formula, and {type(kernel).__name__} has only forward")

    def constant(self, value: Tensor) -> Block:
        return _lazy_tensor()(value.to(self.x).reshape(1, 1, 1))

    def inner_product(self) -> Block:
        x, z = self.sides(self.x, self.z)
        return (x * z).sum(-1)

    def minimum(self) -> Block:
        x, z = self.sides(self.x, self.z)
        return math.prod((x[k] - z[k]).ifelse(z[k], x[k]) for k in range(self.x.shape[1]))

    def squared_distance(self, scale: Tensor) -> Block:
        x, z = self.sides(self.x, self.z)
        return ((x - z) * _lazy_tensor()(scale.to(self.x).reshape(1, 1, -1))).sqnorm2()

    def sqrt(self, block: Block) -> Block:
        return block.sqrt()

    def exp_minus(self, block: Block) -> Block:
        return (-block).exp()

    def sides(self, x: Tensor, z: Tensor) -> tuple[Block, Block]:
        return _lazy_tensor()(x.contiguous()[:, None]), _lazy_tensor()(z.contiguous()[None])


class KeopsOperator(TiledOperator):
    backend = "keops"

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        entries, rows = self.entries, team.share(self.shape[0])
        product = v.new_zeros(self.shape[0], v.shape[1], dtype=torch.float64)
        dtype = entries.working_dtype
        pairs = LazyPairs(entries.a[rows].detach().to(dtype), entries.b.detach().to(dtype))
        terms = _formula(entries, pairs) * _lazy_tensor()(v.detach().to(dtype).contiguous()[None])
        product[rows] = terms.sum(1, backend="GPU" if v.is_cuda else "CPU")
        return product

    def cost(self, outputs: int) -> float:
        return self.shape.numel() * (30 + 4 * self.entries.a.shape[1] + 2 * outputs)


def _formula(entries: Entries, pairs: LazyPairs) -> Block:
    if isinstance(entries, RadialEntries):
        a, b = pairs.sides(pairs.x, pairs.z)
        return entries.profile(a.sqdist(b), pairs)
    if isinstance(entries, WaveEntries):
        return cosine(pairs.inner_product())
    assert isinstance(entries, KernelEntries)
    return pairs.evaluate(entries.kernel)
