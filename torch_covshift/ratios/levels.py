"""How often each level of a column occurs in each sample, and what chance alone would make of that.

With many rare levels, much of a new sample has levels that the source lacks, even with no shift. Good and Turing's
estimate of that share is the share of source rows whose level occurs once.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .samples import Sample

LEAST_ROWS = 5  # that a level should expect in a sample to stand alone: Cochran's rule for the chi-squared test

_DEVIATIONS = 4.0  # by which new levels must exceed chance
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Side:
    """One sample's rows, on the CPU."""

    codes: np.ndarray  # (n,)
    weights: np.ndarray  # (n,), which add up to the effective sample size
    groups: np.ndarray | None  # (n,)
    group_count: int
    shares: np.ndarray  # of each code

    @classmethod
    def of(cls, sample: Sample, column: int, size: int) -> Self:
        cells, weights = sample.rows[:, column].cpu().numpy(), sample.weights.cpu().numpy()
        known = np.where((cells >= 0) & (cells == np.floor(cells)), cells, size + 1) if size else np.zeros(len(cells))
        codes = np.where(np.isnan(cells), max(size, 1), known).astype(np.int64)
        groups = None if sample.groups is None else sample.groups.cpu().numpy()
        shares = np.bincount(codes, weights, max(size, 1) + 2) / weights.sum()
        return cls(codes, weights, groups, sample.group_count, shares)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of a group and a level that has rows, the level and its share of all the weight."""
        mass = self.weights / self.weights.sum()
        if self.groups is None:
            return self.codes, mass
        keys, places = np.unique(self.groups * len(self.shares) + self.codes, return_inverse=True)
        return keys % len(self.shares), np.bincount(places, mass)

    def row_shares(self, buckets: np.ndarray) -> np.ndarray:
        """The share of all the weight that a typical row of each bucket has, given a bucket for each code."""
        mass, places, count = self.weights / self.weights.sum(), buckets[self.codes], buckets.max() + 1
        return np.bincount(places, mass**2, count) / np.bincount(places, mass, count).clip(1e-300)

    def independent_rows(self) -> float:
        """The effective sample size over the levels' mean design effect (Rao and Scott, 1981)."""
        (levels, mass), size = self.pairs(), self.weights.sum()
        of_groups = mass if self.groups is None else np.bincount(self.groups, self.weights) / size
        variance = (mass**2 / self.shares[levels]).sum() - (of_groups**2).sum()
        freedom = np.count_nonzero(self.shares) - 1
        if freedom == 0:
            return min(size, self.group_count)
        return size / max(1, size * variance / freedom * self.group_count / max(1, self.group_count - 1))


@dataclass(frozen=True)
class Tally:
    """A column's levels in both samples. The last two codes are the gap, and any level that the source lacks."""

    source: Side
    target: Side

    @classmethod
    def of(cls, source: Sample, target: Sample, column: int, size: int) -> Self:
        """From samples of cells, and the number of levels. With 0, all numbers are one level beside the gap."""
        return cls(Side.of(source, column, size), Side.of(target, column, size))

    @cached_property
    def pooled_shares(self) -> np.ndarray:
        """Over both samples. Levels chosen by one sample's counts would seem too frequent in it."""
        n, m = self.source.weights.sum(), self.target.weights.sum()
        return (n * self.source.shares + m * self.target.shares) / (n + m)

    @property
    def is_unseen(self) -> np.ndarray:
        """(m,) bool: whether the source lacks a target row's level."""
        return self.source.shares[self.target.codes] == 0

    @cached_property
    def unseen(self) -> float:
        """The share of the target whose level the source lacks."""
        return min(1.0, float(self.target.shares[self.source.shares == 0].sum()))

    @cached_property
    def novel(self) -> float:
        """The share of the target that is of another population's levels, or 0 if chance explains the unseen ones."""
        chance, deviations = self._by_chance
        return (self.unseen - chance) / (1 - chance) if deviations > _DEVIATIONS else 0.0

    @property
    def all_new(self) -> bool:
        """Whether nearly all the target's levels are new though the source's repeat, as those of units do."""
        source = self.source
        if self.unseen <= _NEARLY_ALL:
            return False
        return self._excess(source.codes, len(source.codes), len(self.target.codes))[1] > _DEVIATIONS

    def buckets(self, least_share: float, source_share: float = 0.0, pooled_share: float = 0.0) -> np.ndarray:
        """A bucket for each code: the levels with ``least_share`` by falling frequency, and lastly all the rest.

        The rarest levels join the rest until it has ``source_share`` of the source and ``pooled_share`` of both.
        """
        shares = np.where(self.source.shares > 0, self.pooled_shares, 0)
        order = np.argsort(-shares, kind="stable")
        from_here = [np.cumsum(each[order][::-1])[::-1] for each in (self.source.shares, self.pooled_shares)]
        enough = (from_here[0] >= source_share - 1e-9) & (from_here[1] >= pooled_share) & (from_here[1] > 0)
        own = min(int((shares >= max(least_share, 1e-300)).sum()), max(0, int(enough.sum()) - 1))
        return np.minimum(order.argsort(), own)

    def test(self) -> tuple[np.ndarray, float, float]:
        """The buckets that hold enough rows to compare; the total variation between the samples; its p-value.

        What chance adds to the total variation, 0.2 for 150 levels in 1,000 rows, is taken off its square. The
        p-value is the smaller, doubled, of Pearson's chi-squared test and the test of new levels.
        """
        from scipy.special import chdtrc, ndtr

        n, m = self.source.independent_rows(), self.target.independent_rows()
        least = LEAST_ROWS / min(n, m)
        tested = self.buckets(least, pooled_share=least)
        p, q = (np.bincount(tested, side.shares) for side in (self.source, self.target))
        noise = np.maximum(1 / n, self.source.row_shares(tested)) + np.maximum(1 / m, self.target.row_shares(tested))
        statistic = ((p - q) ** 2 / (noise * (n * p + m * q) / (n + m))).sum()
        chance = min(chdtrc(len(p) - 1, statistic) if len(p) > 1 else 1, ndtr(-self._by_chance[1]))
        shown = self.buckets(least)
        variation = np.abs(np.bincount(shown, self.source.shares - self.target.shares)).sum() / 2
        shares = np.bincount(shown, self.pooled_shares).clip(0, 1)
        by_chance = np.sqrt(shares * (1 - shares) * (1 / n + 1 / m) / (2 * math.pi)).sum()
        distance = math.sqrt(max(0, variation**2 - by_chance**2))
        return shown, max(distance, self.novel), min(1.0, 2 * float(chance))

    @cached_property
    def _by_chance(self) -> tuple[float, float]:
        n, m = (min(side.group_count, side.weights.sum()) for side in (self.source, self.target))
        return self._excess(self.source.pairs()[0], n, m)

    def _excess(self, levels: np.ndarray, n: float, m: float) -> tuple[float, float]:
        """The unseen share that chance gives, and how many deviations the target's is above it.

        ``levels`` lists each level once for each of the n independent units that has it. The arcsine steadies a
        share's variance, which for Good and Turing's estimate is at most twice the binomial one. Each share gives up
        half a unit, since the arcsine is too steep near 0 and 1.
        """
        once = np.bincount(levels, minlength=len(self.source.shares)) == 1
        chance = min(1.0, float(self.source.shares[once].sum()))
        gap = math.asin(math.sqrt(max(0, self.unseen - 0.5 / m))) - math.asin(math.sqrt(min(1, chance + 0.5 / n)))
        return chance, 2 * gap / math.sqrt(2 / n + 1 / m)
