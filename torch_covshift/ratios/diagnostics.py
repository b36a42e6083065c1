"""How far the target is from the source, and how far a set of weights can be trusted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..inputs import Data, as_ratios, require_same_length, require_same_order
from ..runtime.precision import full_precision
from ..state import saved_as
from .overlap import Overlap, listed, measure_overlap
from .reading import Ignore, read_samples
from .samples import Samples, totals
from .truncation import chosen_level

_ROWS = 20_000  # of each sample, for the tests of features
FALSE_ALARMS = 0.01  # the chance of naming any feature when none has shifted
_SHORTEST_TAIL = 5


@saved_as("FeatureShift")
@dataclass(frozen=True)
class FeatureShift:
    name: str
    distance: float  # Kolmogorov-Smirnov: the largest gap between the two distribution functions
    p_value: float  # of that distance, times the number of features
    mean_shift: float  # target mean less source mean, in deviations of both samples together
    spread_ratio: float  # target deviation over source deviation
    uncovered: float  # the share of target values that are far from every source value


@saved_as("Diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    source_rows: int
    target_rows: int
    effective_sample_size: float  # (sum w)^2 / sum w^2
    max_ratio: float  # max w / mean w, which estimates the largest ratio from below
    second_moment: float  # mean w^2 / (mean w)^2: how many times weighting raises the variance of a mean
    tail_index: float | None  # above 1/2, the true second moment is infinite; None for a short or tied tail
    threshold: float
    share_truncated: float  # of the source rows whose weight is above the threshold
    overlap: float  # the share of target rows that the source covers
    without_overlap: tuple[str, ...]  # the features that lack overlap on their own, worst first
    features: tuple[FeatureShift, ...]  # in the order of the columns

    @property
    def shifted(self) -> tuple[str, ...]:
        """The features whose distribution changed, most changed first."""
        ordered = sorted(self.features, key=lambda feature: -feature.distance)
        return tuple(feature.name for feature in ordered if feature.p_value < FALSE_ALARMS)

    @property
    def poor_overlap(self) -> bool:
        return Overlap(self.overlap, self.without_overlap).poor

    def warn(self) -> None:
        """Give an `OverlapWarning` that names the features, if the overlap is poor."""
        Overlap(self.overlap, self.without_overlap).warn()

    def __str__(self) -> str:
        lines = {
            "effective sample size": f"{self.effective_sample_size:,.0f} of {self.source_rows:,} source rows",
            "largest ratio": f"{self.max_ratio:.3g} times the mean",
            "cost of weighting": f"{self.second_moment:.3g} times the variance",
            "tail index": "no tail to fit" if self.tail_index is None else f"{self.tail_index:.2f}",
            "truncated": f"{self.share_truncated:.1%} of the weights, at {self.threshold:.3g}",
            "overlap": f"{self.overlap:.0%} of {self.target_rows:,} target rows",
            "shifted features": listed(self.shifted) or "none",
            "without overlap": listed(self.without_overlap) or "none",
        }
        return "\n".join(f"{label:<23}{text}" for label, text in lines.items())


@torch.no_grad()
@full_precision()
def diagnose(
    *,
    source: Data,
    target: Data,
    weights: Data = None,
    threshold: float | None = None,
    source_weights: Data = None,
    groups: Data = None,
    target_groups: Data = None,
    ignore: Ignore = (),
) -> Diagnostics:
    """Describe the shift between two samples, and the ratios that are to correct it.

    Args:
        source: (n, d) rows.
        target: (m, d) rows.
        weights: (n,) untruncated ratios at the source rows; ones by default.
        threshold: the truncation level to report on; sqrt(n) by default.
        source_weights: (n,) survey weights, which `Ratio.fit` takes as ``weights``; ones by default.
        groups, target_groups, ignore: as for `Ratio.fit`.
    """
    require_same_order(source, weights)
    reading = read_samples(source, target, source_weights, groups, target_groups, ignore, "source_weights")
    samples, count = reading.samples, len(reading.source)
    level = chosen_level(count, threshold, None)
    counted = reading.weights > 0
    ratios, mass = _checked_ratios(weights, reading.source)[counted], reading.weights[counted]
    overlap, uncovered = measure_overlap(samples)
    # Copies of a row are one row, with their mean ratio. Infinite ratios share all the mass.
    relative = totals(mass * (ratios / ratios.max()).nan_to_num(1), reading.places, len(samples.source))
    relative /= totals(mass, reading.places, len(samples.source))
    mean = samples.source.mean(relative)
    products = samples.source.weights * relative
    size = float(products.sum() ** 2 / products.square().sum()) if ratios.any() else 0.0
    return Diagnostics(
        source_rows=count,
        target_rows=reading.target_rows,
        effective_sample_size=size,
        max_ratio=float(relative.max() / mean) if size else math.inf,
        second_moment=float(samples.source.mean(relative.square()) / mean**2) if size else math.inf,
        tail_index=tail_index(relative),
        threshold=level,
        share_truncated=float((ratios > level).double().mean()),
        overlap=overlap.share,
        without_overlap=overlap.features,
        features=_feature_shifts(samples.at_most(_ROWS), uncovered),
    )


def tail_index(weights: Tensor) -> float | None:
    """The shape of a generalised Pareto law on the largest min(n / 5, 3 sqrt n) weights (Zhang and Stephens, 2009)."""
    count = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    if count < _SHORTEST_TAIL:
        return None
    largest = weights.topk(count + 1).values.flip(0)
    excess = (largest[1:] - largest[0]) / (largest[-1] - largest[0])
    quartile = excess[int(count / 4 + 0.5) - 1]
    if not quartile > 1e-200 or 2 * len(excess.unique()) < count:
        return None
    steps = torch.arange(30 + math.isqrt(count), dtype=weights.dtype, device=weights.device) + 0.5
    rates = 1 + (1 - (len(steps) / steps).sqrt()) / (3 * quartile)
    shapes = torch.log1p(-rates[:, None] * excess).mean(1)
    likelihoods = (count * ((-rates / shapes).log() - shapes - 1)).nan_to_num(-math.inf)
    return float(torch.log1p(-(likelihoods.softmax(0) @ rates) * excess).mean())


def _checked_ratios(weights: Data, source: Tensor) -> Tensor:
    if weights is None:
        return source.new_ones(len(source), dtype=torch.float64)
    ratios = as_ratios(weights, "weights").to(source.device, torch.float64).reshape(-1)
    require_same_length(source, ratios, "weights", "source")
    return ratios


def _feature_shifts(samples: Samples, uncovered: Tensor) -> tuple[FeatureShift, ...]:
    means, spreads = [], []
    for sample in samples:
        u = samples.units(sample.rows)
        origin = u[0].clone()  # so that a constant column has a spread of exactly 0
        means.append(origin + sample.mean(u.sub_(origin)))
        spreads.append(sample.mean(u.sub_(means[-1] - origin).square_()).sqrt())
    spread_ratio = (spreads[1] / spreads[0]).where(spreads[1] != spreads[0], 1)
    table = torch.stack([*marginal_tests(samples), means[1] - means[0], spread_ratio, uncovered], 1)
    return tuple(FeatureShift(name, *row) for name, row in zip(samples.names, table.tolist()))


def marginal_tests(samples: Samples) -> tuple[Tensor, Tensor]:
    """Each feature's Kolmogorov-Smirnov distance, and its asymptotic p-value times the number of features.

    Each sample counts for its effective size, divided by the design effect of its groups on the feature's ranks.
    """
    values, functions, sizes = [], [], []
    for sample in samples:
        columns = sample.rows.T.contiguous()
        ordered, order = columns.sort(1)
        size = sample.weights.sum()
        values.append(ordered)
        functions.append(pad(sample.weights[order].cumsum(1) / size, (1, 0)))
        if sample.groups is not None:
            size = size / sample.design_effects(functions[-1].gather(1, torch.searchsorted(ordered, columns)).T)
        sizes.append(size)

    def heights(side: int, right: bool) -> Tensor:
        return functions[side].gather(1, torch.searchsorted(values[side], values[0], right=right))

    # The gap is largest just at, or just before, a source value.
    distance = torch.cat([heights(0, right) - heights(1, right) for right in (False, True)], 1).abs().amax(1)
    tail = 2 * torch.exp(-2 * distance**2 / (1 / sizes[0] + 1 / sizes[1]))
    return distance, (len(distance) * tail).clamp_max(1)
