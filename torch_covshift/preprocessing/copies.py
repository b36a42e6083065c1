"""Rows that a join or a resampling has repeated, which hold no more evidence than one of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..grouping import fingerprints, first_rows, merge_copies, numbered
from .labels import wild_labels

_MOST_LEVELS = 9  # so few distinct rows, each repeated often, are the levels of an experiment
_ODDS_OF_COPIES = 100  # features that predict a 0/1 label very well reach about 30
_NEARLY_ALL = 0.99
_OFTEN = 5  # rows for each distinct one
_SORTED_COLUMNS = 8


@dataclass(frozen=True)
class Source:
    """The labelled rows as a search sees them: each once, with a positive weight, in an order of their own."""

    x: Tensor  # (n, d)
    y: Tensor  # (n, k)
    weights: Tensor  # (n,) with mean 1: the survey weights, summed over copies
    groups: Tensor  # (n,) codes
    rows: Tensor  # (n,): their numbers among the rows as given
    places: Tensor  # for each row as given, its number among these n; -1 for a row of weight 0
    variances: Tensor | None = None  # (n,) of the labels' noise, if they are known; the weights are divided by them

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weights: Tensor, groups: Tensor) -> Self:
        """From rows (N, d), labels (N, k), weights (N,) and group codes (N,). Their order makes no difference."""
        order = _sorted_rows(x, y)
        order = order[weights[order] > 0]
        places = torch.full_like(groups, -1)
        x, y, weights, groups = x[order], y[order], weights[order] / weights.max(), groups[order]
        codes, first = _originals(x, y)
        places[order] = codes
        totals = weights.new_zeros(len(first)).index_put_((codes,), weights, accumulate=True)
        return cls(x[first], y[first], totals / totals.mean(), numbered(groups[first]), order[first], places)

    @property
    def copies(self) -> int:
        """How many of the rows as given repeat another."""
        return int((self.places >= 0).sum()) - len(self.x)

    def wild_labels(self) -> tuple[tuple[int, float], ...]:
        """The number, among the rows as given, and the value of each wild label."""
        wild = wild_labels(self.y)
        return tuple(sorted(zip(self.rows[wild.nonzero()[:, 0]].tolist(), self.y[wild].tolist())))

    def as_given(self, values: Tensor) -> Tensor:
        """From (n, ...) to one value for each row as given, which is NaN at rows of weight 0."""
        return torch.cat([values, torch.full_like(values[:1], torch.nan)])[self.places]


def groups_with_copies(x: Tensor, y: Tensor, groups: Tensor) -> Tensor:
    """(n,) group codes in which the copies of a row join the group of the first."""
    codes, first = _originals(x, y)
    return numbered(groups[first][codes])


def _originals(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A code for each row that it shares with its copies, and the first row with each code."""
    codes = merge_copies(torch.cat([x, y], 1)) if has_copies(x, y) else torch.arange(len(x), device=x.device)
    return codes, first_rows(codes, int(codes.max()) + 1)


def has_copies(x: Tensor, y: Tensor) -> bool:
    """Whether rows with equal features (n, d) have equal labels (n, k) far more often than other rows do.

    With few values of each, rows are equal by chance. Those are separate observations, and all of them count.
    """
    features, labels = fingerprints(x), fingerprints(y)
    keys = torch.stack([features, labels, 3 * features + labels])
    values, counts = keys[1].unique(return_counts=True)
    # A label that most rows have, such as 0, would hide what the other rows show.
    return _agree_too_often(*keys) or _agree_too_often(*keys[:, keys[1] != values[counts.argmax()]])


def _agree_too_often(features: Tensor, labels: Tensor, rows: Tensor) -> bool:
    """From the fingerprints (n,) of the features, of the labels, and of both together."""
    count, distinct = len(rows), len(rows.unique())
    if not 1 < distinct < count:
        return False
    tied, equal = _equal_pairs(features), _equal_pairs(rows)
    if count > _OFTEN * distinct and (distinct <= _MOST_LEVELS or equal < _NEARLY_ALL * tied):
        return False
    others = count * (count - 1) / 2 - tied
    agree_by_chance = _equal_pairs(labels) - equal
    return equal * (others - agree_by_chance) > _ODDS_OF_COPIES * (tied - equal + 0.5) * agree_by_chance


def _equal_pairs(keys: Tensor) -> float:
    counts = keys.unique(return_counts=True)[1].double()
    return float(counts @ (counts - 1)) / 2


def _sorted_rows(x: Tensor, y: Tensor) -> Tensor:
    """An order that depends neither on the order given nor on the units."""
    keys = torch.cat([x[:, :_SORTED_COLUMNS], y[:, :1]], 1).T.flip(0)
    return torch.from_numpy(np.lexsort(keys.cpu().numpy())).to(x.device)
