"""Sums and products of RBF, Matern and rational quadratic kernels, in the form that one fused loop computes."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import RBF, Product, RationalQuadratic
from ..kernels.base import Term, is_plain, terms
from ..kernels.pairs import Pairs, Transform
from ..kernels.stationary import Profile, Radial
from ..kernels.tree import Mapper, identity
from .entries import FEWEST_INNER_FEATURES, KernelEntries, RadialEntries

_MOST_FACTORS = 4  # in a product: the polynomials of more could outweigh the floor under their exponential
_MOST_PRODUCTS = 8  # once brackets are multiplied out; the time to compile grows with them
_FLOAT32_WEIGHTS = 1e-10, 1e10  # times an entry, these stay within float32's normal range


class Factor(NamedTuple):
    """profile(|scale * (g(x) - g(z))|^2), or with ``alpha`` the rational quadratic (1 + |...|^2 / alpha)^-alpha."""

    transforms: tuple[Transform, ...]  # g
    scale: Tensor  # one number, or one per feature
    profile: Profile
    alpha: float = 0.0

    def ratio(self, other: "Factor") -> float | None:
        """c, if this factor's distance is c times that of ``other``."""
        if identity(self.transforms) != identity(other.transforms):
            return None
        if len({self.scale.numel(), other.scale.numel()} - {1}) > 1:
            return None
        low, high = map(float, (self.scale / other.scale).aminmax())
        return low if math.isclose(low, high, rel_tol=1e-14) else None


class WeightedProduct(NamedTuple):
    """weight times the product of the factors."""

    weight: float
    factors: tuple[Factor, ...]


class Step(NamedTuple):
    """One factor, as the loop reads it. Steps follow each other product by product."""

    distance: int  # which of the shared distances it is a function of
    ratio: float  # its own distance over that one
    profile: Profile
    alpha: float
    weight: float  # of its product
    last: bool  # whether it ends that product


@torch.no_grad()
def multiplied_out(found: list[Term], above: tuple[Transform, ...] = ()) -> list[WeightedProduct] | None:
    """The sum of the terms as a sum of products, or None if a leaf is of another kind or the sum is too long."""
    total: list[WeightedProduct] = []
    for term in found:
        transforms = above + term.transforms
        if is_plain(term.leaf, Product):
            sums = [multiplied_out(terms(factor), transforms) or [] for factor in term.leaf.kernels]
        else:
            sums = [[WeightedProduct(1.0, (factor,))] if (factor := _factor(term.leaf, transforms)) else []]
        if not 0 < math.prod(map(len, sums)) <= _MOST_PRODUCTS - len(total):
            return None
        for choice in itertools.product(*sums):
            weight = float(term.scale) * math.prod(part.weight for part in choice)
            total.append(WeightedProduct(weight, _merged([factor for part in choice for factor in part.factors])))
    return total if all(len(product.factors) <= _MOST_FACTORS and product.weight for product in total) else None


def stationary_groups(found: list[Term]) -> list[list[Term]]:
    """The terms in groups: single stationary kernels of the same rows together, and each other term alone."""
    groups: dict[object, list[Term]] = {}
    for number, term in enumerate(found):
        single = is_plain(term.leaf, Radial) or is_plain(term.leaf, RationalQuadratic)
        groups.setdefault(identity(term.transforms) if single else number, []).append(term)
    return [group[at : at + _MOST_PRODUCTS] for group in groups.values() for at in range(0, len(group), _MOST_PRODUCTS)]


@dataclass(frozen=True, eq=False, kw_only=True)
class StationaryEntries(KernelEntries):
    """A kernel that is also known as a sum of ``products``. Gradients go by the kernel, and the loop by the sum."""

    products: list[WeightedProduct]

    @cached_property
    def working_dtype(self) -> torch.dtype:  # type: ignore[override]
        least, most = _FLOAT32_WEIGHTS
        safe = all(least < product.weight < most for product in self.products)
        safe = safe and all(distance.working_dtype == self.dtype for distance in self.distances)
        return self.dtype if safe else torch.float64

    @cached_property
    def distances(self) -> list[RadialEntries]:
        """For each shared distance, the rows in the shortest unit of length of its factors, and their roughest one."""
        a = self.a.detach()
        mapper, distances = Mapper(Pairs(a, a if self.b is self.a else self.b.detach())), []
        for leader in self._leaders:
            sharing = [factor for factor in self._factors if factor.ratio(leader)]
            pairs = mapper.through(leader.transforms)
            if leader.scale.numel() not in (1, width := pairs.x.shape[1]):
                raise ValueError(f"lengthscale has {leader.scale.numel()} values, but x has {width} features")
            a, b = pairs.scaled(leader.scale)
            roughest = min((factor.profile for factor in sharing), key=lambda profile: profile.smooth)
            distances.append(RadialEntries(a, b, self.dtype, roughest))
        return distances

    @property
    def beats_separate_loops(self) -> bool:
        """Not if one distance needs float64 and another does not, nor for several wide ones, which crowd registers."""
        wide = any(distance.a.shape[1] >= FEWEST_INNER_FEATURES for distance in self.distances)
        return len(self.distances) == 1 or (not wide and len({part.working_dtype for part in self.distances}) == 1)

    @cached_property
    def steps(self) -> list[Step]:
        steps = []
        for product in self.products:
            for factor in product.factors:
                ratios = [factor.ratio(leader) for leader in self._leaders]
                distance, ratio = next((number, ratio) for number, ratio in enumerate(ratios) if ratio)
                steps.append(Step(distance, ratio, factor.profile, factor.alpha, product.weight, False))
            steps[-1] = steps[-1]._replace(last=True)
        return steps

    def evaluate(self, a: Tensor, b: Tensor, parameters: dict[str, Tensor]) -> Tensor:
        # The working dtype holds for centred rows, so rows that are wider than it must not be rounded first.
        wide = torch.promote_types(self.working_dtype, torch.promote_types(a.dtype, b.dtype))
        return self._block(a.to(wide), b.to(wide), parameters).to(self.working_dtype)

    @property
    def _factors(self) -> list[Factor]:
        return [factor for product in self.products for factor in product.factors]

    @cached_property
    def _leaders(self) -> list[Factor]:
        """For each shared distance, the factor with the largest multiple of it."""
        leaders: list[Factor] = []
        for factor in sorted(self._factors, key=lambda factor: -float(factor.scale.max())):
            if not any(factor.ratio(leader) for leader in leaders):
                leaders.append(factor)
        return leaders


@torch.no_grad()
def _factor(leaf: nn.Module, transforms: tuple[Transform, ...]) -> Factor | None:
    if is_plain(leaf, Radial):
        return Factor(transforms, leaf.scale(leaf.lengthscale.numel()).cpu(), leaf.profile)
    if is_plain(leaf, RationalQuadratic):
        scale = RBF.rate * leaf.inverse_lengthscale(leaf.lengthscale.numel()).cpu()
        return Factor(transforms, scale, RBF.profile, float(leaf.alpha))
    return None


def _merged(factors: list[Factor]) -> tuple[Factor, ...]:
    """The same product, in which RBF factors of the same rows are one, because their squared distances add."""
    merged: dict[object, Factor] = {}
    for number, factor in enumerate(factors):
        gaussian = factor.profile == RBF.profile and not factor.alpha
        key = (identity(factor.transforms), factor.scale.numel()) if gaussian else number
        merged[key] = factor._replace(scale=factor.scale.hypot(merged[key].scale)) if key in merged else factor
    return tuple(merged.values())
