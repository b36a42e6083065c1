"""How each column has shifted on its own, and how much of that the weights take away."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..preprocessing.schema import Column
from ..state import saved_as
from .levels import Tally
from .reading import Reading
from .samples import Sample, Samples, blocks

FALSE_ALARMS = 0.01  # the chance of naming any column when none has shifted

_ROWS = 20_000  # of each sample, for the tests of numbers
_GAP, _NEW, _RARE = "(missing)", "(new levels)", "(rare levels)"


@saved_as("FeatureShift")
@dataclass(frozen=True)
class FeatureShift:
    """How one of the user's columns differs between the samples.

    Args:
        name: the column's.
        distance: from 0 to 1. Kolmogorov and Smirnov's, with a gap as the lowest value. For a category it is the
            total variation beyond chance, with rare levels pooled, or the share of new levels if that is larger.
        p_value: of that distance, times the number of columns.
        mean_shift: target mean less source mean, in deviations of both samples together; 0 for a category.
        spread_ratio: target deviation over source deviation; 1 for a category.
        uncovered: the share of target values that are far from every source value, or that the source lacks.
        kind: "number", "date", "duration", "ordered" or "category".
        level: the level whose share moved most, or "(missing)", "(new levels)" or "(rare levels)". For another kind
            than a category it is "(missing)" if the gaps moved more than the mean did, and otherwise None.
        shares: of that level, in the source and in the target.
        balance_before: the standardised mean difference, |target mean - source mean| over the root of the mean of
            their variances. It is the largest over the values, the gaps and the levels. Under 0.1 counts as balanced.
        balance_after: the same, with the source's mean weighted by the ratios.
    """

    name: str
    distance: float
    p_value: float
    mean_shift: float
    spread_ratio: float
    uncovered: float
    kind: str = "number"
    level: str | None = None
    shares: tuple[float, float] | None = None
    balance_before: float | None = None  # None in a fit that was saved without them
    balance_after: float | None = None

    @property
    def change(self) -> str:
        """The shift in a few words."""
        if self.shares is None:
            return f"mean {self.mean_shift:+.2f} deviations, spread times {self.spread_ratio:.2f}"
        level = self.level if self.level in (_GAP, _NEW, _RARE) else repr(self.level)
        return f"{level} from {self.shares[0]:.1%} to {self.shares[1]:.1%}"


def feature_shifts(reading: Reading, products: Tensor) -> tuple[FeatureShift, ...]:
    """For each column, where ``products`` (n,) holds the weight times the ratio of each row of the source sample."""
    columns, uncovered = reading.columns, reading.overlap.uncovered
    samples = reading.samples.only("number")
    found = {}
    if samples.roles:
        owners = samples.owners.tolist()
        gaps = None if reading.features is None else [cells[:, owners].isnan() for cells in reading.cells]
        for j, row in zip(owners, _number_table(samples, gaps, products).tolist()):
            found[j] = _number_shift(columns[j], uncovered[j], *row)
    mass = products.cpu().numpy()
    for j, column in enumerate(columns):
        if column.kind == "category":
            found[j] = _category_shift(column, reading.tallies[j], mass)
    return tuple(replace(found[j], p_value=min(1.0, len(columns) * found[j].p_value)) for j in range(len(columns)))


def marginal_tests(samples: Samples) -> tuple[Tensor, Tensor]:
    """Each feature's Kolmogorov-Smirnov distance, and its asymptotic p-value.

    Each sample counts for its effective size, divided by the design effect of its groups on the feature's ranks.
    """
    distances, p_values = zip(*map(_marginal_tests, samples.strips()))
    return torch.cat(distances), torch.cat(p_values)


def _marginal_tests(samples: Samples) -> tuple[Tensor, Tensor]:
    source, target = samples
    values, order = torch.cat([source.rows.T, target.rows.T], 1).sort(1)
    steps = torch.cat([source.weights / source.weights.sum(), -target.weights / target.weights.sum()])
    # The distribution functions are compared after the last of each run of equal values.
    gaps = steps[order].cumsum(1)[:, :-1].where(values[:, 1:] != values[:, :-1], 0)
    distance = gaps.abs().amax(1)
    noise = torch.zeros_like(distance)
    for sample in samples:
        effects = 1 if sample.groups is None else sample.design_effects(_ranks(sample))
        noise += effects / sample.weights.sum()
    return distance, (2 * torch.exp(-2 * distance**2 / noise)).clamp_max(1)


def _ranks(sample: Sample) -> Tensor:
    """(n, d): the weight of the rows with a lower value."""
    columns = sample.rows.T.contiguous()
    ordered, order = columns.sort(1)
    return pad(sample.weights[order].cumsum(1), (1, 0)).gather(1, torch.searchsorted(ordered, columns)).T


def _number_table(samples: Samples, gaps: list[Tensor] | None, products: Tensor) -> Tensor:
    """A row of the arguments of `_number_shift` for each feature, where ``gaps`` marks each sample's filled values."""
    source, target = samples
    if gaps is not None:
        source, target = (replace(each, rows=each.rows.masked_fill(gap, -math.inf)) for each, gap in zip(samples, gaps))
    tests = marginal_tests(replace(samples, source=source, target=target).surveyed(_ROWS))
    means, variances, missing = _moments(samples, source.rows, torch.stack([source.weights, products]))
    (new_mean,), (new_variance,), (new_missing,) = _moments(samples, target.rows, target.weights[None])
    # Without values in a sample, the gaps alone tell the story.
    differences = (new_mean - means).nan_to_num(0)
    spread_ratio = (new_variance / variances[0]).sqrt().nan_to_num(1, math.inf)
    balance = _standardised(differences, variances[0], new_variance)
    gap_balance = _share_balance(missing, new_missing)
    return torch.stack([*tests, differences[0], spread_ratio, missing[0], new_missing, *balance, *gap_balance], 1)


def _moments(samples: Samples, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(k, d) each: means and variances in common units, and the share of gaps, under each of the weights (k, n)."""
    origin = samples.units(rows.amax(0, keepdim=True))  # so that a constant column has a variance of exactly 0
    sums = weights.new_zeros(3, len(weights), rows.shape[1])
    for part, mass in zip(blocks(rows, rows.shape[1]), blocks(weights.T, rows.shape[1])):
        gaps = part == -math.inf
        u = samples.units(part).sub_(origin).masked_fill_(gaps, 0)
        sums += torch.stack([mass.T @ values for values in (gaps.double(), u, u * u)])
    missing = sums[0] / weights.sum(1, keepdim=True)
    present = (weights.sum(1, keepdim=True) - sums[0]).where(missing < 1 - 1e-12, math.nan)
    mean = sums[1] / present
    return origin + mean, (sums[2] / present - mean**2).clamp_min(0), missing


def _standardised(differences: Tensor, variance: Tensor, new_variance: Tensor) -> Tensor:
    return (differences.abs() / ((variance + new_variance) / 2).sqrt()).nan_to_num(0, math.inf)


def _share_balance(shares: Tensor, new_shares: Tensor) -> Tensor:
    """(2, k), from the source's shares before and after weighting (2, k), and the target's (k,)."""
    shares, new_shares = shares.round(decimals=12), new_shares.round(decimals=12)  # so that a sum to 1 is exactly 1
    return _standardised(new_shares - shares, shares[0] * (1 - shares[0]), new_shares * (1 - new_shares))


def _number_shift(
    column: Column,
    uncovered: float,
    distance: float,
    p_value: float,
    mean_shift: float,
    spread_ratio: float,
    missing: float,
    new_missing: float,
    before: float,
    after: float,
    gaps_before: float,
    gaps_after: float,
) -> FeatureShift:
    level, shares = (_GAP, (missing, new_missing)) if gaps_before > before else (None, None)
    balance = max(before, gaps_before), max(after, gaps_after)
    return FeatureShift(
        column.name, distance, p_value, mean_shift, spread_ratio, uncovered, column.kind, level, shares, *balance
    )


def _category_shift(column: Column, tally: Tally, products: np.ndarray) -> FeatureShift:
    buckets, distance, p_value = tally.test()
    if tally.novel:  # then they are a bucket of their own
        buckets = np.where(tally.source.shares == 0, buckets.max() + 1, buckets)
    weighted = np.bincount(tally.source.codes, products, len(buckets)) / products.sum()
    table = np.stack([np.bincount(buckets, each) for each in (tally.source.shares, weighted, tally.target.shares)])
    before, after = _share_balance(torch.from_numpy(table[:2]), torch.from_numpy(table[2])).amax(1).tolist()
    # Of two levels that moved equally far, the one that grew.
    most = int(np.argmax(np.abs(table[2] - table[0]) + 1e-9 * (table[2] > table[0])))
    members = np.flatnonzero((buckets == most) & (tally.pooled_shares > 0))
    level = (*column.levels, _GAP, _NEW)[members[0]] if len(members) == 1 else _RARE if table[0, most] else _NEW
    shares = float(table[0, most]), float(table[2, most])
    return FeatureShift(
        column.name, distance, p_value, 0.0, 1.0, tally.unseen, column.kind, level, shares, before, after
    )
