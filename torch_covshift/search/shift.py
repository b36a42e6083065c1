"""The ratio and the diagnosis for a one-call model, without the columns that would only get in their way."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import OverlapWarning
from ..inputs import Data, as_ratios
from ..preprocessing.schema import Schema
from ..preprocessing.tables import Tables
from ..ratios import Classifier, Diagnostics, Ratio, truncate
from ..ratios.diagnostics import diagnose_reading
from ..ratios.overlap import listed
from ..ratios.reading import Ignore, Reading, read_cells, used_columns

RatioFunction = Callable[[Data], Data]


@dataclass(frozen=True)
class Shift:
    ratio: RatioFunction | None
    ratios: Tensor  # (N,) at the source rows as given, untruncated; ones without a ratio
    diagnostics: Diagnostics | None  # None without target rows
    names: tuple[str, ...]  # of all d columns
    ignored: Tensor  # (d,) bool: the columns that the user left out
    idle: Tensor  # (d,) bool: those left out because they lack overlap and the fit hardly uses them
    target_groups: Tensor | None = None  # codes of the target rows with any weight, equal for copies and in a unit

    @property
    def truncated(self) -> Tensor:
        return truncate(self.ratios)

    @property
    def poor_overlap(self) -> bool:
        return self.diagnostics is not None and self.diagnostics.poor_overlap

    def named(self, mask: Tensor) -> tuple[str, ...]:
        return tuple(name for name, chosen in zip(self.names, mask.tolist()) if chosen)

    def warn(self) -> None:
        if self.diagnostics is not None:
            self.diagnostics.warn()
        if idle := self.named(self.idle):
            warnings.warn(
                f"the target lies outside the source's range in {listed(idle)}, which the fit hardly uses. The ratio "
                "and the intervals take it that this stays so. Pass the name to ignore= to agree, or drop the column.",
                OverlapWarning,
                stacklevel=4,
            )


class ShiftEstimator:
    """Estimates the shift between source and target. Making it checks the arguments, and does no long work.

    ratio: the user's estimator or function, or None for `Classifier`.
    """

    def __init__(self, tables: Tables, ratio: RatioFunction | None, ignore: Ignore, seed: int) -> None:
        columns = tables.schema.names
        if isinstance(ratio, Ratio) and ratio.fitted and columns and ratio.state.columns not in (None, columns):
            raise ValueError(f"ratio was fitted on the columns {ratio.state.columns}, but x has {columns}")
        self.tables = tables
        self.names = tuple(column.name for column in tables.schema.columns)
        self.ignored = ~torch.tensor(used_columns(ignore, columns, len(self.names)), device=tables.cells.device)
        self.has_target = tables.target_cells is not None
        self.ratio = Classifier(seed=seed) if ratio is None else ratio
        self.must_fit = isinstance(self.ratio, Ratio) and not self.ratio.fitted

    @property
    def has_ratio(self) -> bool:
        return self.has_target or not self.must_fit

    def estimate(self, idle_among: Callable[[list[int]], list[int]]) -> Shift:
        """``idle_among`` picks, from the numbers of some columns, those that the fit hardly uses."""
        tables, idle = self.tables, torch.zeros_like(self.ignored)
        reading = self._read(idle, tables.groups) if self.has_target else None
        if reading is not None and self.must_fit and reading.overlap.features:
            chosen = idle_among([self.names.index(name) for name in reading.overlap.features])
            if 0 < len(chosen) < sum(reading.used):
                idle[chosen] = True
                reading = self._read(idle, tables.groups)
        ratio = self.ratio if self.has_ratio else None
        if isinstance(ratio, Ratio):
            ratio = copy.deepcopy(ratio).to(tables.cells.device)
            if reading is not None and self.must_fit:
                ratio.fit_reading(reading)
        ratios = ratios_at(ratio, tables.x, tables.cells, tables.schema)
        if ratios.isinf().any():
            raise ValueError(f"ratio is infinite at row {int(ratios.isinf().nonzero()[0])} of x")
        shift = Shift(ratio, ratios, None, self.names, self.ignored, idle)
        return shift if reading is None else _diagnosed(shift, reading)

    def with_groups(self, shift: Shift, groups: Tensor | None) -> Shift:
        """Diagnosed anew if it shows poor overlap and ``groups`` (N,) were found since: new units are no gap."""
        return _diagnosed(shift, self._read(shift.idle, groups)) if groups is not None and shift.poor_overlap else shift

    def _read(self, idle: Tensor, groups: Tensor | None) -> Reading:
        tables = self.tables
        assert tables.target_cells is not None
        rows, weights = tables.present_target()
        target = tables.present_cells()
        codes = None if tables.target_groups is None else tables.target_groups[rows]
        return read_cells(
            tables.schema, tables.cells, target, tables.weights, groups, idle | self.ignored, codes, weights
        )


def _diagnosed(shift: Shift, reading: Reading) -> Shift:
    groups = reading.samples.target.codes[reading.target_places]
    return replace(shift, diagnostics=diagnose_reading(reading, shift.ratios), target_groups=groups)


def ratios_at(ratio: RatioFunction | None, x: Data, cells: Tensor, schema: Schema | None) -> Tensor:
    """(q,) in float64, at rows x whose ``cells`` are from ``schema``; ones without a ratio.

    A user's function gets a table of numbers as a tensor, and any other table as it is.
    """
    if ratio is None:
        return cells.new_ones(len(cells), dtype=torch.float64)
    if isinstance(ratio, Ratio) and ratio.schema == schema:
        return ratio.at_cells(cells).to(cells.device, torch.float64)
    values = as_ratios(ratio(cells if schema is None or schema.numeric else x), "ratio")
    values = values.detach().to(cells.device, torch.float64, copy=True).reshape(-1)
    if len(values) != len(cells):
        raise ValueError(f"ratio must give one value for each of {len(cells)} rows, not {len(values)}")
    return values
