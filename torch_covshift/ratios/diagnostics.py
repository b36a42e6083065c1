"""How far the target is from the source, and how far a set of weights can be trusted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..inputs import Data, as_ratios
from ..preprocessing.scaling import Scaling
from ..runtime.precision import full_precision
from ..state import saved_as
from .overlap import Overlap, listed, overlap_by_feature
from .samples import Samples, as_samples, common_units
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
    max_ratio: float  # max w / mean w, which estimates B from below
    second_moment: float  # mean w^2 / (mean w)^2, which estimates V^2
    tail_index: float | None  # above 1/2, V^2 is infinite; None for a short or tied tail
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
            "largest ratio (B)": f"{self.max_ratio:.3g}",
            "second moment (V^2)": f"{self.second_moment:.3g}",
            "tail index": "no tail to fit" if self.tail_index is None else f"{self.tail_index:.2f}",
            "truncated": f"{self.share_truncated:.1%} of the weights, at {self.threshold:.3g}",
            "overlap": f"{self.overlap:.0%} of {self.target_rows:,} target rows",
            "shifted features": listed(self.shifted) or "none",
            "without overlap": listed(self.without_overlap) or "none",
        }
        return "\n".join(f"{label:<23}{text}" for label, text in lines.items())


@torch.no_grad()
@full_precision()
def diagnose(*, source: Data, target: Data, weights: Data = None, threshold: float | None = None) -> Diagnostics:
    """Describe source rows (n, d), target rows (m, d) and the untruncated ratios (n,) at the source rows.

    ``weights=None`` means ones. ``threshold`` is the truncation level to report on, by default sqrt(n).
    """
    samples = as_samples(source, target)
    count = len(samples.source)
    ratios = _checked_ratios(weights, samples.source)
    level = chosen_level(count, threshold, None)
    units = common_units(samples)
    overlap, uncovered = overlap_by_feature(samples, units)
    relative = (ratios / ratios.max()).nan_to_num(1)  # infinite ratios share all the mass
    size = float(relative.sum() ** 2 / relative.square().sum()) if ratios.any() else 0.0
    return Diagnostics(
        source_rows=count,
        target_rows=len(samples.target),
        effective_sample_size=size,
        max_ratio=float(1 / relative.mean()) if size else math.inf,
        second_moment=count / size if size else math.inf,
        tail_index=tail_index(relative),
        threshold=level,
        share_truncated=float((ratios > level).double().mean()),
        overlap=overlap.share,
        without_overlap=overlap.features,
        features=_feature_shifts(samples.at_most(_ROWS), units, uncovered),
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
    if len(ratios) != len(source):
        raise ValueError(f"weights has {len(ratios)} rows, but source has {len(source)}: their lengths must match")
    return ratios


def _feature_shifts(samples: Samples, units: Scaling, uncovered: Tensor) -> tuple[FeatureShift, ...]:
    spread, mean = torch.std_mean(units(samples.source), 0, correction=0)
    new_spread, new_mean = torch.std_mean(units(samples.target), 0, correction=0)
    spread_ratio = (new_spread / spread).where(new_spread != spread, 1)
    table = torch.stack([*marginal_tests(samples), new_mean - mean, spread_ratio, uncovered], 1)
    return tuple(FeatureShift(name, *row) for name, row in zip(samples.names, table.tolist()))


def marginal_tests(samples: Samples) -> tuple[Tensor, Tensor]:
    """Each feature's Kolmogorov-Smirnov distance, and its asymptotic p-value times the number of features."""
    n, m = len(samples.source), len(samples.target)
    source, target = (rows.T.contiguous().sort(1).values for rows in (samples.source, samples.target))
    # The gap is largest just at, or just before, a source value.
    gaps = [
        torch.searchsorted(source, source, right=right).double() / n
        - torch.searchsorted(target, source, right=right).double() / m
        for right in (False, True)
    ]
    distance = torch.cat(gaps, 1).abs().amax(1)
    return distance, (2 * len(source) * torch.exp(-2 * n * m / (n + m) * distance**2)).clamp_max(1)
