"""How far the target is from the source, and how far a set of weights can be trusted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..inputs import Data, as_ratios, require_same_length, require_same_order
from ..runtime.precision import full_precision
from ..state import saved_as
from .marginals import FALSE_ALARMS, FeatureShift, feature_shifts
from .overlap import Overlap, listed
from .reading import Ignore, Reading, read_samples
from .samples import totals
from .truncation import chosen_level

_SHORTEST_TAIL = 5
_MOST_BALANCES = 10  # lines of the text


@saved_as("Diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    """What `diagnose` found, for ratios w. Print it, or read its fields.

    Args:
        source_rows: n.
        target_rows: m.
        effective_sample_size: (sum w)^2 / sum w^2.
        max_ratio: max w / mean w, which estimates the largest ratio from below.
        second_moment: mean w^2 / (mean w)^2: how many times weighting raises the variance of a mean.
        tail_index: above 1/2, the true second moment is infinite; None for a short or tied tail.
        threshold: the truncation level.
        share_truncated: of the source rows, those whose weight is above it.
        overlap: the share of target rows that the source covers.
        without_overlap: the columns that lack overlap on their own, worst first.
        features: one for each column that takes part, in their order.
        left_out: ids, free text and columns without a value in the source.
    """

    source_rows: int
    target_rows: int
    effective_sample_size: float
    max_ratio: float
    second_moment: float
    tail_index: float | None
    threshold: float
    share_truncated: float
    overlap: float
    without_overlap: tuple[str, ...]
    features: tuple[FeatureShift, ...]
    left_out: tuple[str, ...] = ()

    @property
    def shifted(self) -> tuple[str, ...]:
        """The columns whose distribution changed, most changed first."""
        ordered = sorted(self.features, key=lambda feature: -feature.distance)
        return tuple(feature.name for feature in ordered if feature.p_value < FALSE_ALARMS)

    @property
    def poor_overlap(self) -> bool:
        """Whether the source covers under 75% of the target."""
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
        lines |= {"left out": listed(self.left_out)} if self.left_out else {}
        return "\n".join([*(f"{label:<23}{text}" for label, text in lines.items()), *self._balance_lines()])

    def _balance_lines(self) -> list[str]:
        """A table of the columns that are least balanced, before or after weighting."""
        features = [feature for feature in self.features if feature.balance_before is not None]
        features.sort(key=lambda feature: -max(feature.balance_before or 0, feature.balance_after or 0))
        shown, rest = features[:_MOST_BALANCES], len(features) - _MOST_BALANCES
        if not shown:
            return []
        width = max(21, *(len(repr(feature.name)) for feature in shown))
        rows = [
            f"{each.name!r:<{width}}  {each.balance_before:>6.2f}  {each.balance_after:>6.2f}  {each.change}"
            for each in shown
        ]
        head = ["", "balance: standardised mean differences, before and after weighting"]
        more = [f"and {rest:,} more, which are better balanced"] if rest > 0 else []
        return [*head, f"{'':<{width}}  before   after", *rows, *more]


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
        source: (n, d) rows, which may be a raw table.
        target: (m, d) rows.
        weights: (n,) untruncated ratios at the source rows; ones by default.
        threshold: the truncation level to report on; sqrt(n) by default.
        source_weights: (n,) survey weights, which `Ratio.fit` takes as ``weights``; ones by default.
        groups: (n,) labels of units, as for `Ratio.fit`; by default they are looked for.
        target_groups: (m,), the same for the target.
        ignore: the names or positions of columns that take no part; none by default.
    """
    require_same_order(source, weights)
    reading = read_samples(source, target, source_weights, groups, target_groups, ignore, "source_weights")
    return diagnose_reading(reading, weights, threshold)


@torch.no_grad()
@full_precision()
def diagnose_reading(reading: Reading, weights: Data = None, threshold: float | None = None) -> Diagnostics:
    """`diagnose`, for samples that are already read."""
    samples, count = reading.samples, len(reading.source)
    level = chosen_level(count, threshold, None)
    counted = reading.weights > 0
    ratios, mass = _checked_ratios(weights, reading.source)[counted], reading.weights[counted]
    # Copies of a row are one row, with their mean ratio. Infinite ratios share all the mass.
    relative = totals(mass * (ratios / ratios.max()).nan_to_num(1), reading.places, len(samples.source))
    relative /= totals(mass, reading.places, len(samples.source))
    mean = samples.source.mean(relative)
    products = samples.source.weights * relative
    size = float(products.sum() ** 2 / products.square().sum()) if ratios.any() else 0.0
    return Diagnostics(
        source_rows=count,
        target_rows=len(reading.target_places),
        effective_sample_size=size,
        max_ratio=float(relative.max() / mean) if size else math.inf,
        second_moment=float(samples.source.mean(relative.square()) / mean**2) if size else math.inf,
        tail_index=tail_index(relative),
        threshold=level,
        share_truncated=float((ratios > level).double().mean()),
        overlap=reading.overlap.share,
        without_overlap=reading.overlap.features,
        features=feature_shifts(reading, products if size else samples.source.weights),
        left_out=tuple(
            column.name for column in reading.schema.columns if not column.used and column.kind != "ignored"
        ),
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
