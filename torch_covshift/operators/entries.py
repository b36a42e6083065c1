"""A kernel matrix ready for a backend: two sets of rows, and the rule that turns a pair of them into an entry."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels.bases import cosine
from ..kernels.pairs import LARGEST_PRODUCT_NORM, Pairs, distance_factors, distances_by_product, subtract_near_pairs
from ..kernels.positive import learnable_tensors
from ..kernels.stationary import Profile
from ..linalg.blas import matmul
from ..runtime.memory import large_empty
from ..runtime.rates import slowdown

# Rounding in float32 moves an entry by about 1e-7 times the largest coordinate when distances are found by
# subtraction, and by 1e-7 times its square when they are found by inner products.
_LARGEST_FLOAT32_COORDINATE = 100.0
FEWEST_INNER_FEATURES = 48  # from here, inner products save a fused loop enough to be worth their rounding
_CACHED_VALUES = 2**19  # of rows that are prepared at a time on a CPU, where large temporaries are slow to allocate

# Rough times of an entry in a tile on a CPU, in flops of a large matrix product.
_FORMULA_COST = 600  # a pass over the tile for each step of a general formula
_FORMULA_FEATURE_COST = 8
_PROFILE_COST = 250  # the few passes that turn squared distances into an RBF or Matern kernel
_PRODUCT_FEATURE_COST = 3  # distances by one matrix product


@dataclass(frozen=True, eq=False)
class Entries:
    """``a`` (n, d) and ``b`` (m, d) keep all their digits and gradients; ``dtype`` is the precision asked for."""

    a: Tensor
    b: Tensor
    dtype: torch.dtype

    def transposed(self) -> Self:
        return dataclasses.replace(self, a=self.b, b=self.a)

    def corner(self, size: int) -> Self:
        """The first rows and columns, without gradients. They keep the working dtype of the whole."""
        a, b = self.a[:size].detach(), self.b[:size].detach()
        corner = dataclasses.replace(self, a=a, b=b, dtype=self.working_dtype)
        vars(corner)["working_dtype"] = self.working_dtype
        return corner

    def rounding(self, rows: Tensor, columns: slice, exact: Tensor) -> Tensor:
        """How far from its ``exact`` values any backend may put this block, by working in the working dtype."""
        return self.tile(rows, columns) - exact

    @property
    def working_dtype(self) -> torch.dtype:
        """The precision in which the rows give entries as accurate as ``dtype`` suggests."""
        return self.dtype

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {}

    def evaluate(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        """The block for some of the rows, differentiable in all three arguments."""
        raise NotImplementedError

    def tile(self, rows: Tensor | slice, columns: Tensor | slice) -> Tensor:
        """The block for some of the rows, as fast as torch can make it."""
        return self.evaluate(self.a[rows], self.b[columns], {})

    @property
    def tile_cost(self) -> float:
        """Of one entry by `tile`, in flops of a large matrix product in the working dtype."""
        return _FORMULA_COST + _FORMULA_FEATURE_COST * self.a.shape[1]


@dataclass(frozen=True, eq=False)
class KernelEntries(Entries):
    """kernel(a, b), for any kernel."""

    kernel: nn.Module
    swapped: bool = False  # kernel(b, a).T instead, which differs where b describes basis functions

    def transposed(self) -> Self:
        return dataclasses.replace(super().transposed(), swapped=not self.swapped)

    @cached_property
    def working_dtype(self) -> torch.dtype:  # type: ignore[override]
        if (
            self.dtype == torch.float64
            or self.a.dtype == self.b.dtype == torch.float32
            or 0 in map(len, (self.a, self.b))
        ):
            return self.dtype
        # Whether float64 rows survive rounding depends on the kernel, so try it on evenly spaced runs of them.
        a, b = (torch.cat([run[:8] for run in rows.detach().double().chunk(8)]) for rows in (self.a, self.b))
        with torch.no_grad():
            exact, rounded = self._block(a, b, {}), self._block(a.float(), b.float(), {})
        return torch.float32 if (exact - rounded).norm() <= 1e-6 * exact.norm() else torch.float64

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: value for name, value in learnable_tensors(self.kernel).items() if value.requires_grad}

    def evaluate(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        return self._block(a.to(self.working_dtype), b.to(self.working_dtype), parameters)

    def _block(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        named, rows = (
            {f"kernel.{name}": value for name, value in parameters.items()},
            (b, a) if self.swapped else (a, b),
        )
        block = functional_call(_Call(self.kernel), named, rows) if named else Pairs(*rows).evaluate(self.kernel)
        return block.T if self.swapped else block


class _Call(nn.Module):
    def __init__(self, kernel: nn.Module) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return Pairs(a, b).evaluate(self.kernel)


@dataclass(frozen=True, eq=False)
class RadialEntries(Entries):
    """profile(|a - b|^2), for float64 rows that are centred, and scaled to the kernel's own unit of length."""

    profile: Profile

    @cached_property
    def radius(self) -> float:
        sides = [self.a] if self.a is self.b else [self.a, self.b]
        return max((float(rows.detach().norm(dim=1).max()) for rows in sides if len(rows)), default=0.0)

    @property
    def working_dtype(self) -> torch.dtype:
        safe = self.radius <= _LARGEST_FLOAT32_COORDINATE and not self.profile.over_s
        return self.dtype if safe else torch.float64

    @property
    def by_products(self) -> bool:
        """Whether inner products in the working dtype give accurate squared distances."""
        return self.profile.smooth and self.radius <= LARGEST_PRODUCT_NORM[self.working_dtype]

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Rows whose inner products are the squared distances, if those are accurate in the working dtype."""
        if not self.by_products:
            return None
        dtype, sides = self.working_dtype, (self.a.detach(), self.b.detach())

        def of(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            rounded = a.to(dtype)
            return distance_factors(rounded, rounded if self.b is self.a else b.to(dtype))

        pieces = max(rows.numel() for rows in sides) // _CACHED_VALUES
        if pieces < 2 or not self.a.is_cpu:
            return of(*sides)
        left, right = (large_empty((len(rows), rows.shape[1] + 2), dtype, rows.device) for rows in sides)
        for a, b, left_piece, right_piece in zip(*(rows.tensor_split(pieces) for rows in (*sides, left, right))):
            left_piece[:], right_piece[:] = of(a, b)
        return left, right

    def evaluate(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        squared = distances_by_product(a, b)
        cusp = not self.profile.smooth and self.working_dtype == torch.float64
        if cusp or self.radius > LARGEST_PRODUCT_NORM[torch.float64]:
            squared = subtract_near_pairs(squared, a, b)
        squared = squared.to(self.working_dtype)
        values = self.profile(squared, Pairs(a, b))
        if squared.requires_grad and self.profile.root and self.profile.smooth:  # the root hides the slope at 0
            values = values + self.profile.slope.coefficients[0] * squared.where(squared == 0, 0)
        return values

    def tile(self, rows: Tensor | slice, columns: Tensor | slice) -> Tensor:
        if self.factors is None:
            return super().tile(rows, columns)
        left, right = self.factors[0][rows], self.factors[1][columns]
        return self.profile(matmul(left, right.T), Pairs(left, right))

    @property
    def tile_cost(self) -> float:
        if self.by_products:
            return _PROFILE_COST + _PRODUCT_FEATURE_COST * self.a.shape[1]
        # The distances are then in float64 whatever the working dtype, which a consumer card pays dearly for.
        device = self.a.device
        in_float64 = 2 * self.a.shape[1] * slowdown(torch.float64, device) / slowdown(self.working_dtype, device)
        return max(super().tile_cost, _FORMULA_COST + in_float64)


@dataclass(frozen=True, eq=False)
class WaveEntries(Entries):
    """cos(2 pi a . b)."""

    @cached_property
    def working_dtype(self) -> torch.dtype:  # type: ignore[override]
        if self.dtype == torch.float64 or 0 in (len(self.a), len(self.b)):
            return self.dtype
        # The median, because rough kernels draw a few huge frequencies whose features are noise anyway.
        a, b = (rows.detach()[:: len(rows) // 256 + 1] for rows in (self.a, self.b))
        turns = (b.square() @ a.square().mean(0)).median().sqrt()
        return self.dtype if turns < _LARGEST_FLOAT32_COORDINATE / 10 else torch.float64

    def rounding(self, rows: Tensor, columns: slice, exact: Tensor) -> Tensor:
        """A wave of very many turns has no digits left for its phase."""
        turns = self.a[rows].abs().double() @ self.b[columns].abs().double().T
        return (math.tau * torch.finfo(self.working_dtype).eps * turns).clamp_max(2)

    def evaluate(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        return cosine(a.to(self.working_dtype) @ b.to(self.working_dtype).T)
