"""Whether the source has rows where the target does. No weights take part: uniform ones can hide any gap."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OverlapWarning
from .levels import Tally
from .samples import Samples, survey_size

POOR = 0.75  # the share of covered target rows below which the overlap is poor

_ROWS = 5_000  # of each sample, for the test of single features
_QUERIES = 500  # for the test of whole rows
_GAP = 0.2  # source deviations between a value and the nearest source value, beyond which it is uncovered
_WIDE_GAP = 1.0  # no tail of the source reaches this far, so a few such values are enough to name a feature
_NOTABLE = 0.05  # the share of uncovered target values from which a continuous feature is named
_RAREST = 0.005  # the same for a discrete one, and beyond the wide gap
_MOST_LEVELS = 12  # of a discrete feature
_FALSE_ALARMS = 0.05  # the chance of naming any feature that is constant in the source only by luck
_MOST_NAMED = 10


@dataclass(frozen=True)
class Overlap:
    share: float  # of the target rows that the source covers
    features: tuple[str, ...]  # the columns that lack overlap on their own, worst first
    uncovered: tuple[float, ...] = ()  # for each column, the share of target values that the source has nothing near

    @property
    def poor(self) -> bool:
        return self.share < POOR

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


def measure_overlap(samples: Samples, tallies: dict[int, Tally], names: tuple[str, ...]) -> Overlap:
    """From the features of both samples, and the tallies of some of the columns, which have these ``names``."""
    size = survey_size(_ROWS, len(samples.roles))
    few = samples.at_most(size).only("number", "gap", "level")  # a date that is covered has its season covered too
    numbers = few.only("number")
    covered = torch.ones_like(few.target.weights)  # the chance of it, for each row
    shares, lacking = [0.0] * len(names), set()
    if numbers.roles:
        outside, is_lacking = far_values(numbers)
        covered *= ~(outside & is_lacking[:, None]).any(0)
        lacking = set(numbers.owners[is_lacking].tolist())
        for column, share in zip(numbers.owners.tolist(), few.target.mean(outside.T.double()).tolist()):
            shares[column] = share
    kept = samples.random_rows(size)[1].cpu().numpy()
    for column, tally in tallies.items():
        shares[column] += tally.unseen
        if tally.novel > _RAREST:
            covered *= torch.from_numpy(1 - tally.is_unseen[kept] * (tally.novel / tally.unseen)).to(covered.device)
        if tally.novel > _RAREST or tally.all_new:
            lacking.add(column)
    step = -(-len(few.target) // _QUERIES)
    mass = few.target.weights[::step] * covered[::step]
    far = _far_rows(few.units(few.source.rows), few.units(few.target.rows[::step]), few.source.codes)
    close = (mass @ (~far).double() / mass.sum()).nan_to_num(1)
    named = tuple(names[column] for column in sorted(lacking, key=lambda column: (-shares[column], column)))
    return Overlap(float(few.target.mean(covered) * close), named, tuple(shares))


def far_values(samples: Samples) -> tuple[Tensor, Tensor]:
    """Which target values (d, m) are far from every source value, and which features (d,) have too many of them."""
    strips = samples.surveyed(_ROWS).strips()
    outside, lacking = zip(*(_far_values(strip, len(samples.roles)) for strip in strips))
    return torch.cat(outside), torch.cat(lacking)


def _far_values(few: Samples, width: int) -> tuple[Tensor, Tensor]:
    """For some of ``width`` features."""
    source, target = (few.units(sample.rows) for sample in few)
    distances, own_distances, levels = _gaps(source.T.contiguous(), target.T.contiguous(), few.source.codes)
    n, m = (sample.group_count for sample in few)
    deviations = 4 + math.sqrt(2 * math.log(width))  # the largest of many shares is high by chance

    def excess(gap: float) -> Tensor:
        """(d,): by how much more of the target than of the source is this far out, or 0 if chance can explain it."""
        by_chance = (own_distances > gap).double().mean(1)
        found = few.target.mean((distances > gap).T.double()) - by_chance
        noise = ((by_chance + 1 / n) * (1 / n + 1 / m)).sqrt()
        # For a feature that is constant in the source, the chance that all its other values fell to the target.
        unlikely = (levels == 1) & ((m / (n + m)) ** (found * m) < _FALSE_ALARMS / width)
        return found.where((found > deviations * noise) | unlikely, 0)

    near, far = excess(_GAP), excess(_WIDE_GAP)
    lacking = (near > _NOTABLE) | (far > _RAREST) | ((near > _RAREST) & (levels <= _MOST_LEVELS))
    return distances > _GAP, lacking


def _gaps(source: Tensor, target: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Distances in source deviations, for source values (d, n) in ``groups`` (n,) and target values (d, m).

    Returns (d, m) from each target value to the nearest source value; (d, n) from each source value to the nearest of
    another group; and (d,) the number of distinct source values.
    """
    unit = source.std(1, correction=0, keepdim=True) + 1e-8
    values, order = source.sort(1)
    ends = torch.full_like(unit, torch.inf)
    ordered = torch.cat([-ends, values, ends], 1)
    after = torch.searchsorted(ordered, target)
    distances = (ordered.gather(1, after) - target).minimum(target - ordered.gather(1, after - 1))
    # Sorted values form runs of one group. The nearest values of other groups lie just before and just after a run.
    edge = torch.ones_like(unit, dtype=torch.bool)
    changes = groups[order].diff() != 0
    below = ordered[:, :-2].where(torch.cat([edge, changes], 1), -torch.inf).cummax(1).values
    above = ordered[:, 2:].where(torch.cat([changes, edge], 1), torch.inf).flip(1).cummin(1).values.flip(1)
    return distances / unit, (values - below).minimum(above - values) / unit, 1 + (values.diff() > 0).sum(1)


def _far_rows(source: Tensor, target: Tensor, groups: Tensor) -> Tensor:
    """Which target rows are farther from the source than nearly all source rows are from another group's rows."""
    step = -(-len(source) // _QUERIES)
    own = torch.cdist(source[::step], source)
    own = own.masked_fill_((own < 1e-5) | (groups[::step, None] == groups), torch.inf).amin(1)  # nor do copies count
    return torch.cdist(target, source).amin(1) > 1.25 * own.quantile(0.99, interpolation="higher")
