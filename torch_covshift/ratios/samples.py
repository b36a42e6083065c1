"""A source and a target sample, with what is known of how their rows depend on one another."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..grouping import numbered
from ..preprocessing.scaling import Scaling
from ..runtime.randomness import random_stream, shuffled

FOLDS = 5

_FEW_GROUPS = 30  # evidence from this many groups has tails so much heavier than normal that it counts half
_BLOCK_VALUES = 2**21
_SURVEY_VALUES = 2**22  # of each sample, for a look at every feature
_LEAST_SURVEY = 2_000  # rows
_CACHED_VALUES = 2**18


@dataclass(frozen=True)
class Sample:
    """Weighted rows. Those of one group may depend on one another, and those of different groups do not."""

    rows: Tensor  # (n, d)
    weights: Tensor  # (n,), positive; they add up to the effective sample size
    groups: Tensor | None  # (n,) codes that count from 0; None if each row stands alone

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor, groups: Tensor | None = None) -> Self:
        """From weights on any scale, and any integers as groups. One group alone leaves nothing to hold out."""
        weights = weights / weights.max()
        if groups is not None:
            groups = numbered(groups)
            groups = groups if 0 < int(groups.max()) < len(rows) - 1 else None
        return cls(rows, weights * (weights.sum() / weights.square().sum()), groups)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def codes(self) -> Tensor:
        """(n,): the group of each row, even where it stands alone."""
        return torch.arange(len(self), device=self.rows.device) if self.groups is None else self.groups

    @property
    def group_count(self) -> int:
        return len(self) if self.groups is None else int(self.groups.max()) + 1

    def take(self, index: Tensor | slice) -> Self:
        return self.of(self.rows[index], self.weights[index], None if self.groups is None else self.groups[index])

    def at_most(self, size: int, random: np.random.Generator) -> Self:
        return self if len(self) <= size else self.take(shuffled(len(self), random, self.rows.device)[:size])

    def places(self, random: np.random.Generator) -> Tensor:
        """(n,): the place of each row's group in a random order of the groups."""
        return shuffled(self.group_count, random, self.rows.device)[self.codes]

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of values (n,) or (n, k)."""
        return self.weights @ values / self.weights.sum()

    def variance_of_mean(self, values: Tensor) -> Tensor:
        """(k,): the squared standard error of the `mean` of values (n, k), from its spread between groups."""
        parts = (values - self.mean(values)) * (self.weights / self.weights.sum())[:, None]
        count = self.group_count
        if self.groups is not None:
            parts = totals(parts, self.groups, count)
        return parts.square().sum(0) * (count / max(1, count - 1))

    def design_effects(self, values: Tensor) -> Tensor:
        """(k,): how many times groups raise the variance of the mean of each column of values (n, k); at least 1."""
        if self.groups is None:
            return torch.ones_like(values[0])
        alone = replace(self, groups=None).variance_of_mean(values)
        return (self.variance_of_mean(values) / alone).nan_to_num(1).clamp_min(1)


@dataclass(frozen=True)
class Samples:
    """Both samples, on one device and in one dtype. Iterating gives the source and then the target."""

    source: Sample
    target: Sample
    units: Scaling  # which bring the numbers to median 0 and variance 1 over both
    owners: Tensor  # (p,): the column that each feature comes from
    roles: tuple[str, ...]  # (p,), as in `Encoding`, with the numbers first

    @classmethod
    def of_numbers(cls, source: Sample, target: Sample, units: Scaling) -> Self:
        width = source.rows.shape[1]
        return cls(source, target, units, torch.arange(width, device=source.rows.device), ("number",) * width)

    def only(self, *roles: str) -> Self:
        """With just the features that have these roles."""
        kept = [index for index, role in enumerate(self.roles) if role in roles]
        return self if len(kept) == len(self.roles) else self._with_features(kept)

    def strips(self) -> Iterator[Self]:
        """A few features at a time, for work on single features that is then done within the cache."""
        step, width = max(8, _CACHED_VALUES // sum(map(len, self))), len(self.roles)
        return (self._with_features(list(range(start, min(width, start + step)))) for start in range(0, width, step))

    def _with_features(self, kept: list[int]) -> Self:
        source, target = (replace(sample, rows=sample.rows[:, kept]) for sample in self)
        units = self.units
        units = Scaling(units.centre[kept], units.gain[kept], units.low[kept], units.high[kept], None)
        return type(self)(source, target, units, self.owners[kept], tuple(self.roles[index] for index in kept))

    def __iter__(self) -> Iterator[Sample]:
        return iter((self.source, self.target))

    @property
    def grouped(self) -> bool:
        return any(sample.groups is not None for sample in self)

    @property
    def caution(self) -> float:
        """How many times more evidence of a shift is asked for, because a sample has few independent rows."""
        return 1 + _FEW_GROUPS / min(sample.group_count for sample in self)

    @property
    def log_odds(self) -> float:
        """That a row of which nothing is known belongs to the target."""
        return math.log(self.target.weights.sum() / self.source.weights.sum())

    def labels_and_weights(self) -> tuple[Tensor, Tensor]:
        """(n + m,) each, for the source and then the target, whose rows have the label 1."""
        weights = torch.cat([self.source.weights, self.target.weights])
        return (torch.arange(len(weights), device=weights.device) >= len(self.source)).double(), weights

    def require(self, count: int, user: str) -> None:
        for name, sample in zip(("source", "target"), self):
            if len(sample) < count:
                raise ValueError(
                    f"{name} has {len(sample)} rows, not counting copies, but {user} needs {count} for its folds"
                )

    def at_most(self, size: int, seed: int = 0) -> Self:
        """Up to ``size`` random rows of each."""
        source, target = (
            each if len(each) <= size else each.take(rows) for each, rows in zip(self, self.random_rows(size, seed))
        )
        return replace(self, source=source, target=target)

    def surveyed(self, size: int) -> Self:
        """`at_most`, with fewer rows if the features are very many."""
        return self.at_most(survey_size(size, len(self.roles)))

    def random_rows(self, size: int, seed: int = 0) -> list[Tensor]:
        """The numbers of the rows that `at_most` takes from each."""
        random = random_stream(seed, "subsample")
        return [subsample(torch.arange(len(each), device=each.rows.device), size, random) for each in self]


def joined_units(parts: Iterable[Scaling]) -> Scaling:
    """For the columns of all the parts side by side."""
    centre, gain, low, high = map(torch.cat, zip(*((each.centre, each.gain, each.low, each.high) for each in parts)))
    return Scaling(centre, gain, low, high, None)


def survey_size(rows: int, width: int) -> int:
    return min(rows, max(_LEAST_SURVEY, _SURVEY_VALUES // max(1, width)))


def totals(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """(count, ...): the sum of the values (n, ...) that have each of the codes (n,)."""
    # Unlike index_add_, this adds in a fixed order on CUDA.
    return values.new_zeros(count, *values.shape[1:]).index_put_((codes,), values, accumulate=True)


def subsample(rows: Tensor, size: int, random: np.random.Generator) -> Tensor:
    return rows if len(rows) <= size else rows[shuffled(len(rows), random, rows.device)[:size]]


def blocks(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    """Runs of rows that stay small when each row grows to ``width`` values."""
    return rows.split(max(1024, _BLOCK_VALUES // width))
