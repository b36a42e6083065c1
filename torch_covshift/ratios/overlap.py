"""Whether the source has rows where the target does. No weights take part: uniform ones can hide any gap."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OverlapWarning
from ..preprocessing.scaling import Scaling
from .samples import Samples

_ROWS = 5_000  # of each sample, for the test of single features
_QUERIES = 500  # for the test of whole rows
_GAP = 0.2  # source deviations between a value and the nearest source value, beyond which it is uncovered
_NOTABLE = 0.05  # the share of uncovered target values from which a feature is named
_POOR = 0.75
_MOST_NAMED = 10


@dataclass(frozen=True)
class Overlap:
    share: float  # of the target rows that the source covers
    features: tuple[str, ...]  # those that lack overlap on their own, worst first

    @property
    def poor(self) -> bool:
        return self.share < _POOR

    def warn(self) -> None:
        if self.poor:
            where = f"in {listed(self.features)}" if self.features else "in a combination of features"
            warnings.warn(
                f"poor overlap: {1 - self.share:.0%} of the target rows lie where the source has none, {where}. "
                "No weights can make up for that, and predictions there are extrapolation.",
                OverlapWarning,
                stacklevel=3,
            )


def listed(names: tuple[str, ...]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + rest


def measure_overlap(samples: Samples, units: Scaling) -> Overlap:
    return overlap_by_feature(samples, units)[0]


def overlap_by_feature(samples: Samples, units: Scaling) -> tuple[Overlap, Tensor]:
    """The overlap, and each feature's (d,) share of target values that are far from every source value."""
    few = samples.at_most(_ROWS)
    source, target = units(few.source), units(few.target)
    outside, by_chance = _far_values(source.T.contiguous(), target.T.contiguous())
    shares = outside.double().mean(1)
    noise = ((by_chance + 1 / len(source)) * (1 / len(source) + 1 / len(target))).sqrt()
    deviations = 4 + math.sqrt(2 * math.log(len(shares)))  # the largest of many shares is high by chance
    lacking = shares - by_chance > (deviations * noise).clamp_min(_NOTABLE)
    covered = ~outside[lacking].any(0)
    step = -(-len(target) // _QUERIES)
    near = ~_far_rows(source, target[::step])[covered[::step]]
    share = float(covered.double().mean()) * (float(near.double().mean()) if len(near) else 1.0)
    order = shares.argsort(descending=True, stable=True)
    names = samples.names
    return Overlap(share, tuple(names[index] for index in order[lacking[order]].tolist())), shares


def _far_values(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """For (d, n) and (d, m): which target values have no source value near, and the same share within the source."""
    gap = _GAP * source.std(1, correction=0, keepdim=True) + 1e-9
    ends = torch.full_like(gap, torch.inf)
    ordered = torch.cat([-ends, source.sort(1).values, ends], 1)
    outside = ordered.gather(1, torch.searchsorted(ordered, target - gap)) > target + gap
    wide = ordered.diff() > gap
    return outside, (wide[:, 1:] & wide[:, :-1]).double().mean(1)


def _far_rows(source: Tensor, target: Tensor) -> Tensor:
    """Which target rows are farther from the source than nearly all source rows are from their neighbours."""
    own = torch.cdist(source[:: -(-len(source) // _QUERIES)], source)
    own = own.masked_fill_(own < 1e-5, torch.inf).amin(1)  # a row's copies are not its neighbours
    return torch.cdist(target, source).amin(1) > 1.25 * own.quantile(0.99, interpolation="higher")
