"""The kernels to learn: three that err in different ways on tables, one for embeddings, or the user's own."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ..grouping import numbered
from ..kernels import RBF, Linear, Matern, Polynomial, Product, RationalQuadratic, Scaled, Sum, Warped, median_distance
from ..kernels.base import Kernel, own_copy
from ..kernels.levels import SameLevel
from ..kernels.median import set_medians
from ..kernels.pairs import Pairs
from ..kernels.stationary import Stationary
from ..kernels.transforms import Metric, MonotoneWarp, Ramps, Rescale
from ..kernels.tree import ColumnRange
from ..preprocessing.labels import label_link
from ..preprocessing.scaling import Scaling
from .features import KernelFeatures

FEWEST_EMBEDDING_FEATURES = 100

_MOST_RAMPS = 256  # each is a column that is held for every row
_MOST_MIXED_FEATURES = 64  # a full metric has the square of this many parameters
_FEWEST_MIXED_AXES = 4  # along which the levels of categories can learn to be alike
_LEVEL_VARIANCE = 0.03  # at the start, of the labels' variance
_CURVE_GAIN = 2.5  # makes the curve of a number about as large as its line
_LEVEL_GAIN = 3.0  # makes the effects of a category's levels about as large as the curve of a number
_EVENING = 0.7  # beside additive curves, a kernel does better on skewed numbers if it sees them almost by rank
_SCREENED_ROWS = 2000
_COUNTED_ROWS, _DENSE = 200, 0.15  # a dense feature has distinct values in this share of so many rows
_STANDING_OUT = 20.0  # the largest of 10,000 squared normal values is about 17 times their mean
_UNEVEN_SPREADS = 0.15  # the deviation of their logarithms
_EMBEDDING_REACH = 1.5  # median distances
_EMBEDDING_STEPS = 8  # a few parameters, from a good start
_UNITLESS = (RBF, Matern, RationalQuadratic, Linear, Polynomial, Scaled, Sum, Product, nn.ModuleList)


@dataclass(frozen=True)
class Family:
    name: str
    kernel: nn.Module
    root: bool = False  # whether it is fitted to the square root of the labels
    uneven_noise: bool = False  # whether the noise level varies with x
    isotropic: bool = False  # whether it treats all numbers alike, and so has only a few parameters

    @property
    def steps(self) -> int | None:
        return _EMBEDDING_STEPS if self.isotropic else None


@dataclass(frozen=True)
class Layout:
    """What the features of scaled rows are: first numbers, then others up to ``width``, then codes."""

    numbers: int
    meaningful: int  # those before the shared axes of large categories, which mean nothing one by one
    width: int
    ties: Tensor  # (width,): equal for the features that together stand for one thing, such as a category
    spreads: Tensor  # (numbers,): their standard deviations before scaling

    @classmethod
    def of(cls, features: KernelFeatures, scaling: Scaling) -> Self:
        kept = slice(None) if scaling.kept is None else scaling.kept
        numbers = int(features.have_role("number")[kept].sum())
        meaningful = int((~features.have_role("point", "code"))[kept].sum())
        width = int((~features.have_role("code"))[kept].sum())
        shared = features.have_role("indicator", "point", "cycle")
        ties = torch.where(shared, -1 - features.owners, torch.arange(len(shared), device=shared.device))
        return cls(numbers, meaningful, width, numbered(ties[kept][:width]), scaling.gain[kept][:numbers].reciprocal())

    @property
    def units(self) -> int:
        return int(self.ties.max()) + 1


def table_families(x: Tensor, layout: Layout) -> list[Family]:
    """Starting kernels for scaled rows (n, p). Each warps the numbers, and adds a linear trend and level effects."""
    width, numbers, rows = layout.width, x[:, : layout.numbers], x[:, : layout.width]
    ties = None if layout.units == width else layout.ties
    reach, gain = 1.35 * math.sqrt(layout.units), math.exp(-1) / math.sqrt(layout.units)

    def with_trend(kernel: nn.Module, *transforms: nn.Module, trend: float = 0.35, additive: bool = False) -> nn.Module:
        slopes = Rescale(rows, trend * gain, ties)
        slopes.log_gains.data[layout.numbers :] = math.log(_LEVEL_GAIN) * additive
        warps = [MonotoneWarp(numbers, evening=_EVENING * additive)] if layout.numbers else []
        return Warped(kernel, nn.Sequential(*warps, *transforms)) + Warped(Linear(), slopes)

    def matern(nu: float, lengthscale: float) -> Kernel:
        if ties is None:
            return Matern(nu, [lengthscale] * width)
        return Warped(Matern(nu, lengthscale), Rescale(rows, 1.0, ties))

    def two_scales(lengthscale: float) -> nn.Module:
        return 0.6 * matern(1.5, lengthscale) + 0.08 * matern(1.5, lengthscale / math.e)

    def metric() -> nn.Module:
        if layout.numbers > _MOST_MIXED_FEATURES or not layout.meaningful:
            return Rescale(rows, 1 / reach, ties)
        axes = min(layout.meaningful, max(layout.numbers, _FEWEST_MIXED_AXES))
        return Metric(rows, reach, ties, (layout.meaningful, axes))

    additive = with_trend(two_scales(reach), additive=True)
    if layout.numbers:
        additive = additive + curves(numbers, gain)
    starts = {
        "two-scale Matern 3/2, learned metric": with_trend(two_scales(1.0), metric()),
        "Matern 1/2, learned metric": with_trend(0.6 * matern(0.5, 1.0), metric(), trend=1.0),
        "two-scale Matern 3/2 and additive curves": additive,
    }
    return [Family(name, with_levels(kernel, x, layout), kernel is additive) for name, kernel in starts.items()]


def curves(numbers: Tensor, gain: float) -> Kernel:
    """A sum of one curve for each of the scaled numbers (n, d), beside a line of this gain."""
    pieces = max(1, min(12, _MOST_RAMPS // numbers.shape[1]))
    return Warped(Linear(), Ramps(numbers, pieces, _CURVE_GAIN * gain))


def embedding_families(x: Tensor, layout: Layout) -> list[Family]:
    """Kernels with one lengthscale for all numbers: standardised, and in their own proportions if those are uneven."""
    rows = x[:, : layout.width]
    logs = layout.spreads.log()
    shapes = {"standardised features": torch.zeros_like(logs)}
    if logs.std() > _UNEVEN_SPREADS:
        shapes["features as given"] = logs - (torch.logsumexp(2 * logs, 0) - math.log(len(logs))) / 2
    families = []
    for name, shape in shapes.items():
        fixed = Rescale(rows).requires_grad_(False)
        fixed.log_gains[: layout.numbers] = shape
        distance = median_distance(fixed(rows[:_SCREENED_ROWS]))
        transforms = [fixed]
        if layout.width > layout.numbers:
            # Each of the other columns starts as weighty as a tenth of the embedding.
            transforms.append(Rescale(rows, 1.0, (layout.ties - layout.numbers + 1).clamp_min(0)))
            transforms[1].log_gains.data[1:] = math.log(layout.numbers / 10) / 2
        kernel = Warped(Matern(1.5, _EMBEDDING_REACH * distance), nn.Sequential(*transforms))
        families.append(Family(f"Matern 3/2 on the {name}", with_levels(kernel, x, layout), isotropic=True))
    return families


def example_kernel() -> nn.Module:
    """A kernel of the default kind, with a trend, to ask a solver whether it takes those."""
    return Matern() + Linear()


def holds_an_embedding(x: Tensor) -> bool:
    """Whether very many of the numbers (n, d) take many values, unlike indicators and counts."""
    if x.shape[1] < FEWEST_EMBEDDING_FEATURES:
        return False
    some = x[:: math.ceil(len(x) / _COUNTED_ROWS)]
    distinct = (some.sort(0).values.diff(dim=0) != 0).sum(0)
    return int((distinct > _DENSE * len(some)).sum()) >= FEWEST_EMBEDDING_FEATURES


def prominence(x: Tensor, y: Tensor) -> Tensor:
    """(d,): n r^2 of labels (n, k) with each feature of scaled rows (n, d), plus with its square; about 2 by chance."""

    def tamed(values: Tensor) -> Tensor:
        values = (values - values.mean(0)).float()
        limits = 3 * values.square().mean(0).sqrt()  # or one row that is far out in both would pass for evidence
        values = values.clamp_(-limits, limits)
        return nn.functional.normalize(values.sub_(values.mean(0)), dim=0)

    step = math.ceil(len(x) / _SCREENED_ROWS)
    x, labels = x[::step], tamed(label_link(y)(y)[::step])
    return torch.stack([tamed(part).T @ labels for part in (x, x.square())]).square().mean(2).sum(0) * len(x)


def some_stand_out(prominences: Tensor) -> bool:
    """A few features do in a wide table. In an embedding each holds a little of everything."""
    return bool(prominences.max() > _STANDING_OUT * prominences.mean().minimum(prominences.quantile(0.75)))


def with_levels(kernel: nn.Module, x: Tensor, layout: Layout) -> nn.Module:
    """With a shrunken effect for each level of each code. They are part of the fit, so holding out a row is exact."""
    codes = [ColumnRange(column, column + 1) for column in range(layout.width, x.shape[1])]
    if codes:
        effects = [_LEVEL_VARIANCE * Warped(SameLevel(), code) for code in codes]
        kernel = Sum(Warped(kernel, ColumnRange(0, layout.width)), *effects)
    return kernel.to(x.device)


def has_units(kernel: nn.Module) -> bool:
    """Whether the kernel may depend on the features' own units and origin, which scaling would then falsify."""
    frozen = any(not parameter.requires_grad for parameter in kernel.parameters())
    return frozen or any(type(module) not in _UNITLESS for module in kernel.modules())


def treats_features_alike(kernel: nn.Module, x: Tensor) -> bool:
    """Whether the kernel takes rows like x (n, p), with the same values whatever the order of the features."""
    rows = x[:: math.ceil(len(x) / _COUNTED_ROWS)].double()
    kernel = own_copy(kernel).to(x.device)
    try:
        kernel = set_medians(kernel, rows)
        given, moved = (Pairs(part, part).evaluate(kernel) for part in (rows, rows.roll(1, 1)))
    except (IndexError, RuntimeError, ValueError):  # it expects another number of features
        return False
    return torch.allclose(given, moved, rtol=1e-3, atol=1e-4 * float(given.abs().max()), equal_nan=True)


def own_family(kernel: nn.Module, x: Tensor) -> Family:
    """A copy of the user's kernel. On standardised rows its lengthscales start afresh, one per feature."""
    name = type(kernel).__name__
    kernel = own_copy(kernel).to(x.device)
    if not has_units(kernel):
        stationary = [module for module in kernel.modules() if isinstance(module, Stationary)]
        longest = max((float(module.log_lengthscale.detach().mean()) for module in stationary), default=0.0)
        for module in stationary:
            given = module.log_lengthscale.detach().mean() - longest  # terms keep the ratios between them
            start = given + math.log(x.shape[1]) / 2 + x.new_zeros(x.shape[1], dtype=torch.float64)
            module.log_lengthscale = nn.Parameter(start)
    return Family(name, kernel)
