"""From the user's two tables to `Samples`."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..inputs import Columns, Data, as_groups, as_weights, column_names, require_same_order
from ..preprocessing.scaling import keep_units, pooled_scaling
from ..preprocessing.schema import UNSEEN, Column, Schema, column_count
from ..preprocessing.tables import Tables
from ..runtime.precision import full_precision
from .clusters import by_constant_features, by_distance, with_groups
from .features import Features
from .levels import Tally
from .overlap import Overlap, measure_overlap
from .samples import Sample, Samples, joined_units
from .ties import without_copies, without_fine_differences

Ignore = str | int | Iterable[str | int]

_SUMMARY_ROWS = 10_000  # of each sample: enough for its quantiles and spread
_INDICATOR_GAIN = math.sqrt(2)  # two levels are then as far apart as the values of an even 0/1 column are


@dataclass(frozen=True)
class Reading:
    """Both samples, as a ratio and the diagnostics need them. Columns are numbered among those that take part."""

    schema: Schema
    used: tuple[bool, ...]  # for each of the schema's columns, whether it takes part
    features: Features | None  # None for numbers without gaps
    samples: Samples  # of features
    cells: tuple[Tensor, Tensor]  # of the rows of the samples
    tallies: dict[int, Tally]  # by column: those with levels, and those with gaps in the target alone
    source: Tensor  # (n, used columns): the cells as given
    weights: Tensor  # (n,), as given
    places: Tensor  # for each source row of positive weight, its row in the samples, where copies are merged
    target_places: Tensor  # the same for each target row

    @property
    def columns(self) -> tuple[Column, ...]:
        return _only(self.schema.columns, self.used)

    @cached_property
    @torch.no_grad()
    @full_precision()
    def overlap(self) -> Overlap:
        return measure_overlap(self.samples, self.tallies, tuple(column.name for column in self.columns))


def read_samples(
    source: Data, target: Data, weights: Data, groups: Data, target_groups: Data, ignore: Ignore, name: str = "weights"
) -> Reading:
    """Check the arguments of `Ratio.fit`, and read the tables. ``name`` is that of ``weights``."""
    require_same_order(source, weights, groups)
    require_same_order(target, target_groups)
    used = used_columns(ignore, column_names(source), column_count(source, "source"))
    tables = Tables.read(source, target, weights, groups, used=used, names=("source", "target", name), fewest=1)
    x, z = tables.cells, tables.target_cells
    if z is None:
        raise TypeError("target must hold rows, not None")
    target_codes = None if target_groups is None else as_groups(target_groups, z, "target_groups")
    return read_cells(tables.schema, x, z, tables.weights, tables.groups, target_groups=target_codes)


@torch.no_grad()
@full_precision()
def read_cells(
    schema: Schema,
    source: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    groups: Tensor | None = None,
    ignored: Tensor | Sequence[bool] | None = None,
    target_groups: Tensor | None = None,
    target_weights: Tensor | None = None,
) -> Reading:
    """Merge copies, find clusters and make features, for tables that are already read and checked.

    Args:
        schema: the one that gave the cells.
        source: (n, d) cells.
        target: (m, d) cells.
        weights: (n,) in float64; ones by default.
        groups: (n,) codes; by default they are looked for.
        ignored: (d,) bool, the columns that take no part besides those that the schema leaves out; by default none.
        target_groups: (m,) codes, likewise.
        target_weights: (m,) positive; ones by default.
    """
    skipped = [False] * len(schema.columns) if ignored is None else map(bool, ignored)
    used = tuple(column.used and not skip for column, skip in zip(schema.columns, skipped))
    if not any(used):
        raise ValueError("ignore leaves no column")
    columns = _only(schema.columns, used)
    given, weights = used_cells(source, used), as_weights(weights, source)
    x, z = _in_one_precision(given, used_cells(target, used).to(given.device), columns)
    first = Sample.of(x, weights, groups)
    first = first if weights.all() else first.take(weights > 0)
    new_gaps = (z.isnan().any(0) & ~first.rows.isnan().any(0)).tolist()
    blurred = [j for j, each in enumerate(columns) if new_gaps[j] or (each.has_levels and (z[:, j] == UNSEEN).any())]
    first, second, places = without_copies(first, Sample.of(z, as_weights(target_weights, z), target_groups), blurred)
    cells = first.rows, second.rows
    features = None
    tallies: dict[int, Tally] = {}
    if all(column.kind == "number" for column in columns) and not any(part.sum().isnan() for part in cells):
        samples = _with_dependence(first, second)
    else:
        features, samples, tallies = _encoded(first, second, columns, new_gaps)
    return Reading(schema, used, features, samples, cells, tallies, given, weights, *places)


def used_cells(cells: Tensor, used: tuple[bool, ...]) -> Tensor:
    return cells.detach() if all(used) else cells.detach()[:, [index for index, kept in enumerate(used) if kept]]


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


def _only(columns: tuple[Column, ...], used: tuple[bool, ...]) -> tuple[Column, ...]:
    return tuple(column for column, kept in zip(columns, used) if kept)


def _in_one_precision(x: Tensor, z: Tensor, columns: tuple[Column, ...]) -> tuple[Tensor, Tensor]:
    """Both in the coarser, or rounding alone would tell them apart. Beside levels or dates, that goes by column."""
    is_number = torch.tensor([column.kind == "number" for column in columns], device=x.device)
    if is_number.all():
        return (x, z) if x.dtype == z.dtype else (x.float(), z.float())

    def was_single(cells: Tensor) -> Tensor:
        cells = cells.nan_to_num(0)
        return (cells.float() == cells).all(0) & (cells.frac() != 0).any(0)

    rounded = is_number & (was_single(x) != was_single(z))
    return x.float().double().where(rounded, x), z.float().double().where(rounded, z)


def _with_dependence(source: Sample, target: Sample) -> Samples:
    """Samples of plain numbers, with their units and the groups that they show."""
    samples = Samples.of_numbers(source, target, keep_units(source.rows))
    if not samples.roles:
        return samples
    strips = samples.surveyed(_SUMMARY_ROWS).strips()
    units = joined_units(pooled_scaling(strip.source.rows, strip.target.rows) for strip in strips)
    samples = with_groups(replace(samples, units=units), by_constant_features)
    return with_groups(without_fine_differences(samples), by_distance)


def _encoded(
    source: Sample, target: Sample, columns: tuple[Column, ...], new_gaps: list[bool]
) -> tuple[Features, Samples, dict[int, Tally]]:
    """From samples of cells. Only the numbers are searched for groups: the rows of a level are no unit."""
    features = Features.of(columns, source)
    count = features.roles.count("number")
    encoded = [features.encoded(sample.rows) for sample in (source, target)]
    plain = _with_dependence(replace(source, rows=encoded[0][:, :count]), replace(target, rows=encoded[1][:, :count]))
    source, target = replace(plain.source, rows=source.rows), replace(plain.target, rows=target.rows)
    tallies = {
        j: Tally.of(source, target, j, len(column.levels))
        for j, column in enumerate(columns)
        if column.has_levels or new_gaps[j]
    }
    features = features.with_levels({j: tally for j, tally in tallies.items() if columns[j].kind == "category"})
    first, second = (
        replace(sample, rows=features.with_indicators([scaled.rows, rest[:, count:]], sample.rows))
        for sample, scaled, rest in zip((source, target), plain, encoded)
    )
    # Indicators and waves are not standardised, which would put the rows of a rare level far from all others.
    fixed = keep_units(first.rows[:, count:])
    units = joined_units([plain.units, replace(fixed, gain=fixed.gain * _INDICATOR_GAIN)])
    return features, Samples(first, second, units, features.owners, features.roles), tallies
