"""From the user's two tables to `Samples`."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..inputs import Columns, Data, as_features, as_groups, as_weights, column_names, require_same_order
from ..preprocessing.scaling import pooled_scaling
from ..runtime.randomness import random_stream
from .clusters import by_constant_features, by_distance, with_groups
from .samples import Sample, Samples
from .ties import without_copies, without_fine_differences

Ignore = str | int | Iterable[str | int]

_SUMMARY_ROWS = 10_000  # of each sample: enough for its quantiles and spread


@dataclass(frozen=True)
class Reading:
    samples: Samples
    columns: Columns  # all those of the source
    used: tuple[bool, ...]  # for each of them, whether it takes part
    source: Tensor  # (n, used columns), as given
    weights: Tensor  # (n,), as given
    places: Tensor  # for each source row of positive weight, its row in the samples, where copies are merged
    target_rows: int


def read_samples(
    source: Data, target: Data, weights: Data, groups: Data, target_groups: Data, ignore: Ignore, name: str = "weights"
) -> Reading:
    """Check the arguments of `Ratio.fit`, merge copies and find clusters. ``name`` is that of ``weights``."""
    require_same_order(source, weights, groups)
    require_same_order(target, target_groups)
    columns = column_names(source)
    used = used_columns(ignore, columns, len(columns) if columns else as_features(source, "source").shape[1])
    x, z = read_rows(source, "source", columns, used), read_rows(target, "target", columns, used)
    for side, rows in (("source", x), ("target", z)):
        if len(rows) == 0:
            raise ValueError(f"{side} has no rows")
    mass = as_weights(weights, x, name).detach()
    if not mass.any():
        raise ValueError(f"{name} are all zero")
    dtype = x.dtype if x.dtype == z.dtype else torch.float32  # the coarser, or rounding alone would tell them apart
    z = z.to(x.device, dtype)
    first = Sample.of(x.to(dtype), mass, None if groups is None else as_groups(groups, x))
    first = first if mass.all() else first.take(mass > 0)
    codes = None if target_groups is None else as_groups(target_groups, z, "target_groups")
    first, second, places = without_copies(first, Sample.of(z, as_weights(None, z), codes))
    random = random_stream(0, "subsample")
    units = pooled_scaling(*(sample.at_most(_SUMMARY_ROWS, random).rows for sample in (first, second)))
    names = columns or tuple(f"column {index}" for index in range(len(used)))
    samples = Samples(first, second, units, _only(names, used))
    samples = with_groups(samples, by_constant_features)
    samples = with_groups(without_fine_differences(samples), by_distance)
    return Reading(samples, columns, used, x, mass, places, len(z))


def read_rows(data: Data, name: str, columns: Columns, used: tuple[bool, ...]) -> Tensor:
    """The columns that take part. Of a DataFrame no others are read, so they may hold text or be absent."""
    if columns and column_names(data):
        return as_features(data, name, columns=_only(columns, used)).detach()
    rows = as_features(data, name, width=len(used)).detach()
    return rows if all(used) else rows[:, [index for index, kept in enumerate(used) if kept]]


def _only(names: tuple[str, ...], used: tuple[bool, ...]) -> tuple[str, ...]:
    return tuple(name for name, kept in zip(names, used) if kept)


def used_columns(ignore: Ignore, columns: Columns, width: int) -> tuple[bool, ...]:
    """For each column, whether ``ignore`` leaves it in."""
    used = [True] * width
    for column in [ignore] if isinstance(ignore, str | numbers.Integral) else ignore:  # type: ignore[union-attr]
        if isinstance(column, str) and column in (columns or ()):
            used[(columns or ()).index(column)] = False
        elif isinstance(column, numbers.Integral) and not isinstance(column, bool) and -width <= int(column) < width:
            used[column] = False
        else:
            raise ValueError(f"ignore holds {column!r}, which is neither the name nor the position of a source column")
    if not any(used):
        raise ValueError("ignore leaves no column")
    return tuple(used)
