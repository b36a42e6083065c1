"""A source and a target sample: checked together, and brought to common units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..inputs import Columns, Data, as_features, column_names
from ..preprocessing.scaling import Scaling, pooled_scaling
from ..runtime.randomness import random_stream, shuffled

FOLDS = 5

_SUMMARY_ROWS = 10_000  # of each sample: enough for its quantiles and spread
_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class Samples:
    source: Tensor  # (n, d)
    target: Tensor  # (m, d), on the same device and in the same dtype
    columns: Columns

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns or tuple(f"column {index}" for index in range(self.source.shape[1]))

    def require(self, count: int, user: str) -> None:
        for name, rows in (("source", self.source), ("target", self.target)):
            if len(rows) < count:
                raise ValueError(f"{name} has {len(rows)} rows, but {user} needs at least {count} for its folds")

    def at_most(self, size: int, seed: int = 0) -> "Samples":
        """Up to ``size`` random rows of each."""
        random = random_stream(seed, "subsample")
        return Samples(subsample(self.source, size, random), subsample(self.target, size, random), self.columns)


def as_samples(source: Data, target: Data) -> Samples:
    """Both samples in the coarser of their dtypes, or else rounding alone would tell them apart."""
    columns, x = column_names(source), as_features(source, "source").detach()
    z = as_features(target, "target", columns=columns, width=x.shape[1]).detach()
    for name, rows in (("source", x), ("target", z)):
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows")
    dtype = x.dtype if x.dtype == z.dtype else torch.float32
    return Samples(x.to(dtype), z.to(x.device, dtype), columns)


def deal(count: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """A random fold for each row, with the folds as even as can be."""
    return shuffled(count, random, device) % FOLDS


def subsample(rows: Tensor, size: int, random: np.random.Generator) -> Tensor:
    return rows if len(rows) <= size else rows[shuffled(len(rows), random, rows.device)[:size]]


def blocks(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    """Runs of rows that stay small when each row grows to ``width`` values."""
    return rows.split(max(1024, _BLOCK_VALUES // width))


def common_units(samples: Samples) -> Scaling:
    few = samples.at_most(_SUMMARY_ROWS)
    return pooled_scaling(few.source, few.target)
