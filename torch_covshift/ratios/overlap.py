"""Whether the source has rows where the target does. No weights take part: uniform ones can hide any gap."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OverlapWarning
from .samples import Samples

_ROWS = 5_000  # of each sample, for the test of single features
_QUERIES = 500  # for the test of whole rows
_GAP = 0.2  # source deviations between a value and the nearest source value, beyond which it is uncovered
_NOTABLE = 0.05  # the share of uncovered target values from which a continuous feature is named
_RAREST = 0.005  # the same for a discrete one
_MOST_LEVELS = 12  # of a discrete feature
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


def measure_overlap(samples: Samples) -> tuple[Overlap, Tensor]:
    """The overlap, and each feature's (d,) share of target values that are far from every source value."""
    few = samples.at_most(_ROWS)
    source, target = (samples.units(sample.rows) for sample in few)
    outside, by_chance, levels = _far_values(source.T.contiguous(), target.T.contiguous(), few.source.codes)
    shares = few.target.mean(outside.T.double())
    n, m = (sample.group_count for sample in few)
    noise = ((by_chance + 1 / n) * (1 / n + 1 / m)).sqrt()
    deviations = 4 + math.sqrt(2 * math.log(len(shares)))  # the largest of many shares is high by chance
    margin = (deviations * noise).clamp_min(_NOTABLE)
    # A discrete feature has no tails to explain a new value, and a constant one needs no test.
    margin = margin.where(levels > _MOST_LEVELS, deviations * noise).where(levels > 1, 0).clamp_min(_RAREST)
    lacking = shares - by_chance > margin
    covered = ~(outside & lacking[:, None]).any(0)
    step = -(-len(target) // _QUERIES)
    mass = few.target.weights[::step] * covered[::step]
    near = (mass @ (~_far_rows(source, target[::step], few.source.codes)).double() / mass.sum()).nan_to_num(1)
    order = shares.argsort(descending=True, stable=True)
    named = tuple(samples.names[index] for index in order[lacking[order]].tolist())
    return Overlap(float(few.target.mean(covered.double()) * near), named), shares


def _far_values(source: Tensor, target: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For source values (d, n) in ``groups`` (n,), and target values (d, m):

    (d, m) whether a target value has no source value near; (d,) the share of source values that have none of another
    group near; and (d,) the number of distinct source values.
    """
    gap = _GAP * source.std(1, correction=0, keepdim=True) + 1e-9
    values, order = source.sort(1)
    ends = torch.full_like(gap, torch.inf)
    ordered = torch.cat([-ends, values, ends], 1)
    outside = ordered.gather(1, torch.searchsorted(ordered, target - gap)) > target + gap
    # Sorted values form runs of one group. The nearest values of other groups lie just before and just after a run.
    edge = torch.ones_like(gap, dtype=torch.bool)
    changes = groups[order].diff() != 0
    below = ordered[:, :-2].where(torch.cat([edge, changes], 1), -torch.inf).cummax(1).values
    above = ordered[:, 2:].where(torch.cat([changes, edge], 1), torch.inf).flip(1).cummin(1).values.flip(1)
    lonely = (values - below > gap) & (above - values > gap)
    return outside, lonely.double().mean(1), 1 + (values.diff() > 0).sum(1)


def _far_rows(source: Tensor, target: Tensor, groups: Tensor) -> Tensor:
    """Which target rows are farther from the source than nearly all source rows are from another group's rows."""
    step = -(-len(source) // _QUERIES)
    own = torch.cdist(source[::step], source)
    own = own.masked_fill_((own < 1e-5) | (groups[::step, None] == groups), torch.inf).amin(1)  # nor do copies count
    return torch.cdist(target, source).amin(1) > 1.25 * own.quantile(0.99, interpolation="higher")
