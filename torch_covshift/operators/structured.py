"""Operators that never visit all pairs: sums, inner products, the one-dimensional Sobolev kernel, stored matrices."""

import itertools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ..linalg.blas import READ_COST, matmul, summed_closely, weighted_row_sum
from ..runtime.memory import large_empty
from ..runtime.rates import slowdown
from ..runtime.team import ALONE, Team
from ..runtime.threads import split
from .base import EVERYTHING, Index, KernelOperator, Twice

_STORED_TILE_SIDE = {"cpu": 1024, "cuda": 4096}  # large enough to hide the work of starting a block


class SumOperator(KernelOperator):
    """sum_t scale_t K_t, with each term on its own backend."""

    def __init__(self, terms: Sequence[tuple[Tensor | float, KernelOperator]]) -> None:
        first = terms[0][1]
        self.shape, self.symmetric, self.dtype, self.device = first.shape, first.symmetric, first.dtype, first.device
        one = torch.ones((), dtype=torch.float64, device=self.device)
        self.terms = [(one * scale if isinstance(scale, float) else scale.to(one), term) for scale, term in terms]
        self.backend = "+".join(dict.fromkeys(term.backend for _, term in terms))

    @property
    def T(self) -> KernelOperator:
        return SumOperator([(scale, term.T) for scale, term in self.terms])

    def apply(self, v: Tensor) -> Tensor:
        return torch.stack([scale * term.apply(v) for scale, term in self.terms]).sum(0)

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        return torch.stack([scale * term.multiply(v, team) for scale, term in self.terms]).sum(0)

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        (scale, first), *others = self.terms
        block = first.block(rows, columns).mul_(scale)
        for scale, term in others:
            block.addcmul_(term.block(rows, columns), scale)
        return block

    def cost(self, outputs: int) -> float:
        return sum(term.cost(outputs) for _, term in self.terms)

    def multiply_twice(self, v: Tensor, weights: Tensor, offset: Tensor) -> Twice:
        if len(self.terms) > 1:
            return super().multiply_twice(v, weights, offset)
        scale, term = self.terms[0]
        misfits, sums = term.multiply_twice(scale * v, weights, offset)
        return Twice(misfits, scale * sums)


class _LinearTimeOperator(KernelOperator):
    """So cheap that it works in float64, is differentiated as it stands, and is left to one process."""

    def __init__(self, x: Tensor, z: Tensor, dtype: torch.dtype) -> None:
        super().__init__(x, z, dtype)
        self.x = x.double()
        self.z = self.x if self.symmetric else z.double()

    @property
    def T(self) -> KernelOperator:
        return type(self)(self.z, self.x, self.dtype)

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        return self.apply(v) if team.process == 0 else self.x.new_zeros(len(self.x), v.shape[1])

    def cost(self, outputs: int) -> float:
        return sum(self.shape) * self.x.shape[1] * _product_cost(torch.float64, self.device, outputs)


class InnerProductOperator(_LinearTimeOperator):
    """x @ z.T."""

    backend = "linear"

    def apply(self, v: Tensor) -> Tensor:
        return self.x @ (self.z.T @ v.double())

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        return matmul(self.x[rows].detach(), self.z[columns].detach().T).to(self.dtype)


class MinimumOperator(_LinearTimeOperator):
    """min(x, z) in one dimension: the z_j below x contribute z_j v_j, and the rest x v_j."""

    backend = "sorted"

    def apply(self, v: Tensor) -> Tensor:
        z, order = self.z[:, 0].sort()
        v, x = v[order].double(), self.x[:, 0].contiguous()
        below, count = (torch.nn.functional.pad(part.cumsum(0), (0, 0, 1, 0)) for part in (z[:, None] * v, v))
        # Both sides of a tie are averaged, which gives it the gradient that torch.minimum does.
        places = torch.searchsorted(z, x), torch.searchsorted(z, x, right=True)
        low, high = (below[place] + self.x * (count[-1] - count[place]) for place in places)
        return (low + high) / 2

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        return torch.minimum(self.x[rows], self.z[columns].T).to(self.dtype)


class LevelOperator(_LinearTimeOperator):
    """[x = z] for one column of codes: each row gets the sum of v over its own level."""

    backend = "levels"

    def apply(self, v: Tensor) -> Tensor:
        levels, codes = torch.cat([self.x, self.z]).detach()[:, 0].unique(return_inverse=True)
        sums = self.x.new_zeros(len(levels), v.shape[1]).index_put((codes[len(self.x) :],), v.double(), accumulate=True)
        return sums[codes[: len(self.x)]]

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        return (self.x[rows] == self.z[columns].T).to(self.dtype)


class StoredOperator(KernelOperator):
    """A matrix kept in memory, for solvers that would otherwise compute costly entries many times."""

    backend = "stored"

    def __init__(self, matrix: Tensor, symmetric: bool = False) -> None:
        super().__init__(matrix, matrix if symmetric else matrix.T, matrix.dtype)
        self.matrix = matrix

    @classmethod
    def of(cls, operator: KernelOperator) -> Self:
        """The matrix of ``operator``. Of a symmetric one, only a triangle is computed."""
        if not operator.symmetric:
            return cls(operator.block())
        count, side = operator.shape[0], _STORED_TILE_SIDE[operator.device.type]
        matrix = large_empty((count, count), operator.dtype, operator.device)
        for rows, columns in itertools.combinations_with_replacement(split(count, -(-count // side)), 2):
            matrix[rows, columns] = tile = operator.block(rows, columns)
            if rows != columns:
                matrix[columns, rows] = tile.T.contiguous()  # torch transposes in blocks only into a whole tensor
        return cls(matrix, symmetric=True)

    @property
    def T(self) -> KernelOperator:
        return self if self.symmetric else StoredOperator(self.matrix.T)

    def apply(self, v: Tensor) -> Tensor:
        return (self.matrix @ v.to(self.dtype)).double()

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        rows, product = team.share(self.shape[0]), v.new_zeros(self.shape[0], v.shape[1], dtype=torch.float64)
        if self.device.type != "cpu":
            product[rows] = summed_closely(self.matrix[rows], v.to(self.dtype))
        elif self.symmetric and self.dtype == torch.float32 and v.shape[1] == 1:
            product = weighted_row_sum(v[rows, 0].float(), self.matrix[rows])[:, None]
        else:
            product[rows] = matmul(self.matrix[rows], v.to(self.dtype))
        return product

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        if isinstance(rows, Tensor) and isinstance(columns, Tensor):
            return self.matrix[rows[:, None], columns]
        return self.matrix[rows, columns].clone()

    def cost(self, outputs: int) -> float:
        return stored_cost(self, outputs)


def stored_cost(operator: KernelOperator, outputs: int) -> float:
    """What a product would cost if the operator's matrix were in memory."""
    return operator.shape.numel() * _product_cost(operator.dtype, operator.device, outputs)


def _product_cost(dtype: torch.dtype, device: torch.device, outputs: int) -> float:
    """Of reading a number from memory, and of a multiplication and an addition with it for each output."""
    return READ_COST * dtype.itemsize / 4 + 2 * outputs * slowdown(dtype, device)
