"""Equal values that chance does not explain.

Where values are few, rows are equal by chance, and as often between the samples as within each. Ties that stay
within one sample were made: by a join, by a unit that was measured many times, or by an encoding.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..grouping import connected, fingerprints, first_rows, numbered
from ..runtime.randomness import normal, random_stream
from .samples import Sample, Samples, totals

SURVEY_ROWS = 4_000  # of each sample. Groups too small to show among these are too many to be memorised

_PROBES = 12
_FEWEST_DISTINCT = 16  # fewer rows than this in both samples together are the levels of a discrete feature
_EXCESS = 4  # ties within a sample count as made if they are this many times as likely as ties between the samples
_SHARED = 0.25  # values are levels of a discrete feature if this share of the repeated ones repeats in both samples
_FOLD_COUNTS = (2, 25)  # the range of source values for each target value that cross-fitting gives
_FOLD_VALUES = 4  # a cross-fitted encoding has about this many source values near each target value
_SAME_MEAN = 4.0  # standard errors
_BLUR = 2.0  # times the distance that holds them: the samples' variances around that value then differ by a fifth


@dataclass(frozen=True)
class Ties:
    """How often each distinct value occurs in each sample."""

    values: Tensor  # (v,), sorted
    counts: Tensor  # (2, v): in the source and in the target

    @classmethod
    def of(cls, source: Tensor, target: Tensor) -> "Ties":
        values, codes = torch.cat([source, target]).unique(return_inverse=True)
        parts = codes.split([len(source), len(target)])
        return cls(values, torch.stack([part.bincount(minlength=len(values)) for part in parts]))

    def levels(self, side: int) -> Tensor:
        """The sorted distinct values of the source (0) or the target (1)."""
        return self.values[self.counts[side] > 0]

    def made(self) -> list[bool]:
        """For the source and the target, whether its ties are beyond chance."""
        counts, repeated = self.counts.double(), self.counts > 1
        sizes = counts.sum(1)
        within = (counts * (counts - 1)).sum(1) / sizes.square()
        between = counts.prod(0).sum() / sizes.prod()
        discrete = repeated.all(0).sum() > _SHARED * repeated.sum(1).min()
        return ((within > _EXCESS * between) & ~discrete).tolist()

    def interleaved(self) -> bool:
        """Whether the samples' values alternate at least a third as often as in a random order, unlike years or ids."""
        in_target = self.counts[1] > 0
        runs, targets = 1 + int((in_target[1:] != in_target[:-1]).sum()), int(in_target.sum())
        return runs >= max(3, 2 * targets * (1 - targets / len(in_target)) / 3)


def without_copies(source: Sample, target: Sample, blurred: list[int]) -> tuple[Sample, Sample, list[Tensor]]:
    """Both samples with each set of copies as one row of their total weight, and the new place of each one's rows.

    In the ``blurred`` columns the target has levels or gaps of its own. Those make ties, or hide the ties between the
    samples, so copies must also show without them.
    """
    keys = fingerprints(source.rows), fingerprints(target.rows)
    found = _have_copies(*keys)
    if any(found) and blurred:
        index = torch.tensor(blurred, device=source.rows.device)
        without = _have_copies(*(fingerprints(each.rows.index_fill(1, index, 0)) for each in (source, target)))
        found = [both and other for both, other in zip(found, without)]
    merged, places = [], []
    for sample, key, has_copies in zip((source, target), keys, found):
        places.append(numbered(key) if has_copies else torch.arange(len(sample), device=key.device))
        merged.append(_merged(sample, places[-1]) if has_copies else sample)
    return merged[0], merged[1], places


def _have_copies(source_keys: Tensor, target_keys: Tensor) -> list[bool]:
    ties = Ties.of(source_keys, target_keys)
    return ties.made() if len(ties.values) >= _FEWEST_DISTINCT else [False, False]


def _merged(sample: Sample, copies: Tensor) -> Sample:
    count = int(copies.max()) + 1
    first = first_rows(copies, count)
    groups = None if sample.groups is None else connected(copies, sample.groups)[first]
    return Sample.of(sample.rows[first], totals(sample.weights, copies, count), groups)


def tied_columns(samples: Samples, side: int) -> Iterator[tuple[int, Ties]]:
    """The columns in which the source (0) or the target (1) repeats values of its own, among the other's values."""
    source, target = (sample.rows for sample in samples.surveyed(SURVEY_ROWS))
    own, other = (target, source) if side else (source, target)
    # A few values of each column rule out most columns, without sorting them.
    probes = own[:: math.ceil(len(own) / _PROBES)]
    repeated = torch.stack([(own == probe).sum(0, dtype=torch.int16) > 1 for probe in probes])
    columns = (repeated.double().mean(0) > 1 / 3).nonzero()[:, 0]
    private = repeated[:, columns] & (other[:, columns] != probes[:, None, columns]).all(1)
    for column in columns[private.double().mean(0) > 1 / 3].tolist():
        ties = Ties.of(source[:, column], target[:, column])
        if ties.made()[side] and ties.interleaved():
            yield column, ties


def without_fine_differences(samples: Samples) -> Samples:
    """Add noise to each column whose values in the target are few, and lie amid many close values of the source.

    A cross-fitted target encoding does that: the source has the means of each fold, and the target the overall means.
    """
    if samples.target.groups is not None:  # then its repeated values already count for little
        return samples
    source, target = samples.source.rows, samples.target.rows
    random = random_stream(0, "blur")
    for column, ties in tied_columns(samples, 1):
        source_levels, target_levels = ties.levels(0).double(), ties.levels(1).double()
        folds = len(source_levels) / len(target_levels)
        if len(target_levels) < 2 or not _FOLD_COUNTS[0] <= folds <= _FOLD_COUNTS[1] or _on_a_grid(source_levels):
            continue
        distances = (target_levels[:, None] - source_levels).abs()
        reach = distances.topk(_FOLD_VALUES, 1, largest=False).values[:, -1].median()
        excess = _fold_variance(source[:, column].double(), target[:, column].double())
        blur = (_BLUR**2 * excess.maximum(reach**2)).minimum(samples.units.gain[column] ** -2)
        if source is samples.source.rows:
            source, target = source.clone(), target.clone()
        for rows, variance in ((source, blur), (target, blur + excess)):
            rows[:, column] += variance.sqrt() * normal((len(rows),), random, rows.device)
    return replace(samples, source=replace(samples.source, rows=source), target=replace(samples.target, rows=target))


def _fold_variance(source: Tensor, target: Tensor) -> Tensor:
    """The source's excess variance if the means agree. For a category of little effect, folds add as much as it has."""
    (variance, mean), (new_variance, new_mean) = torch.var_mean(source), torch.var_mean(target)
    agree = (new_mean - mean).square() < _SAME_MEAN**2 * (variance / len(source) + new_variance / len(target))
    return (variance - new_variance).clamp_min(0) * agree


def _on_a_grid(levels: Tensor) -> bool:
    """Whether many gaps between the sorted levels are equal, as those of months or doses are."""
    gaps = levels.diff().sort().values
    return bool((gaps.diff() < 1e-4 * gaps[1:]).double().mean() > 0.4)
