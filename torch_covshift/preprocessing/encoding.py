"""From cells to finite features, with no use of the labels."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..state import saved_as
from .schema import UNSEEN, Schema

CYCLES = (365.2425, 7.0, 1.0)  # the year, the week and the day, in days

_LEAST_SPAN = 0.8  # of a cycle: seven daily values span 6/7 of a week
_LEAST_SPREAD = 0.01  # a wave that varies less over the source is constant but for rounding


@saved_as("Encoding")
@dataclass(frozen=True)
class Encoding:
    """Cells (n, d) to features (n, p), which come in four runs, each named in ``roles``.

    "number": a number, date, duration or ordered rank, with the source's median in a gap.
    "gap": 1 in a gap. Columns whose gaps coincide in the source share one flag, the mean of theirs.
    "cycle": a sine or cosine of a date, and 0 in a gap.
    "level": 1 at one level of a category, of which a gap is one. With just two levels, any third gives 1/2.
    """

    owners: Tensor  # (p,): the column that each feature comes from
    roles: tuple[str, ...]  # (p,)
    fills: Tensor  # for each "number", its median
    has_gaps: Tensor  # (d,) bool, in the source
    sizes: Tensor  # (d,): how many levels a column has, not counting the gap; 0 for a column of another kind
    flagged: Tensor  # (2, g): each column that has a gap flag, and the number of that flag
    waves: Tensor  # (2, w): for each "cycle", its period in days and its phase in turns
    indicated: Tensor  # for each "level", its code
    level_owners: Tensor  # (c,): the categories, ordered ones too, that have three levels or more

    @classmethod
    def of(cls, schema: Schema, cells: Tensor, weights: Tensor | None = None, most_levels: int = 8) -> Self:
        """Learn the encoding from the source.

        Args:
            schema: the one that gave the cells.
            cells: (n, d).
            weights: (n,), ones by default. Rows of weight 0 shape nothing.
            most_levels: a category of three levels or more gets an indicator for this many, the most frequent.
        """
        device, columns = cells.device, schema.columns
        table = cells.detach().cpu().numpy()
        mass = None if weights is None or (weights == weights[0]).all() else weights.detach().cpu().numpy()
        if mass is not None:
            table, mass = table[mass > 0], mass[mass > 0]
        gaps = np.isnan(table)
        has_gaps = gaps.any(0)
        sizes = np.array([len(column.levels) for column in columns])
        numbers = [j for j, column in enumerate(columns) if column.used and column.kind != "category"]
        flagged = [j for j in numbers if has_gaps[j]]
        patterns: dict[bytes, int] = {}
        flags = [patterns.setdefault(np.packbits(gaps[:, j]).tobytes(), len(patterns)) for j in flagged]
        flag_owners = [flagged[flags.index(flag)] for flag in range(len(patterns))]
        waves = [(j, *wave) for j in numbers if columns[j].kind == "date" for wave in _waves(table[~gaps[:, j], j])]
        levels = [
            (j, code)
            for j, column in enumerate(columns)
            if column.kind == "category"
            for code in _indicated(np.nan_to_num(table[:, j], nan=sizes[j]).astype(np.int64), mass, most_levels)
        ]
        runs = {"number": numbers, "gap": flag_owners, "cycle": [w[0] for w in waves], "level": [j for j, _ in levels]}

        def tensor(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        return cls(
            owners=tensor([j for owners in runs.values() for j in owners]),
            roles=tuple(role for role, owners in runs.items() for _ in owners),
            fills=tensor(_medians(table.T[numbers], mass, bool(flagged)), torch.float64),
            has_gaps=tensor(has_gaps, torch.bool),
            sizes=tensor(sizes),
            flagged=tensor([flagged, flags]),
            waves=tensor([[wave[1] for wave in waves], [wave[2] for wave in waves]], torch.float64),
            indicated=tensor([code for _, code in levels]),
            level_owners=tensor(np.flatnonzero(sizes + has_gaps >= 3)),
        )

    @property
    def level_counts(self) -> Tensor:
        """(c,): how many codes each of `level_owners` has, with one for the gap if the source has any."""
        return (self.sizes + self.has_gaps)[self.level_owners]

    def __call__(self, cells: Tensor) -> Tensor:
        """(n, p) finite features, differentiable in the cells. Numbers without gaps are returned as they are."""
        runs = len(self.fills), self.roles.count("gap"), self.waves.shape[1], len(self.indicated)
        only_numbers = runs[0] == len(self.roles) == cells.shape[1]
        if only_numbers and not (torch.compiler.is_exporting() or self.sizes.any() or cells.detach().sum().isnan()):
            return cells
        numbers, _, dates, categories = self.owners.split(runs)
        values = cells[:, numbers]
        unknown = values.isnan() | ((values == UNSEEN) & (self.sizes[numbers] > 0))
        parts = [torch.where(unknown, self.fills.to(cells.dtype), values)]
        if runs[1]:
            parts.append(self._flags(cells, runs[1]))
        if runs[2]:
            days = cells[:, dates]
            turns = days.nan_to_num(0).remainder(self.waves[0]) / self.waves[0] + self.waves[1]
            parts.append(torch.sin(2 * math.pi * turns).where(~days.isnan(), 0))
        if runs[3]:
            codes = self._codes(cells, categories)
            halfway = (codes == UNSEEN) & ((self.sizes + self.has_gaps)[categories] == 2)
            parts.append((codes == self.indicated).to(cells.dtype).masked_fill(halfway, 0.5))
        return torch.cat(parts, 1)

    def levels(self, cells: Tensor) -> Tensor:
        """(n, c) codes for `level_owners`, below `level_counts`. A gap has the last, and a new level `UNSEEN`."""
        return self._codes(cells, self.level_owners)

    def unseen(self, cells: Tensor) -> Tensor:
        """(n, d) bool: a level, or a gap, that the source lacks in that column."""
        new_level = (self.sizes > 0) & ((cells < 0) | (cells.frac() > 0))
        return new_level | (cells.isnan() & ~self.has_gaps)

    def _codes(self, cells: Tensor, columns: Tensor) -> Tensor:
        values = cells.detach()[:, columns]
        gap = self.sizes.where(self.has_gaps, UNSEEN)[columns]
        return torch.where(values.isnan(), gap, values.where(values.frac() == 0, UNSEEN).long())

    def _flags(self, cells: Tensor, count: int) -> Tensor:
        columns, flags = self.flagged
        gaps = cells[:, columns].isnan().to(cells.dtype)
        members = gaps.new_zeros(count).index_add(0, flags, torch.ones_like(flags, dtype=gaps.dtype))
        return gaps.new_zeros(gaps.shape[0], count).index_add(1, flags, gaps) / members


def _medians(columns: np.ndarray, weights: np.ndarray | None, has_gaps: bool) -> np.ndarray:
    """(k,) for columns (k, n): always one of the values, so that a weight of 3 acts as three copies."""
    if not len(columns):
        return np.zeros(0)
    weights = None if weights is None else np.broadcast_to(weights, columns.shape)
    return (np.nanquantile if has_gaps else np.quantile)(columns, 0.5, 1, method="inverted_cdf", weights=weights)


def _waves(days: np.ndarray) -> list[tuple[float, float]]:
    """The period and phase of the sine and cosine of each cycle that the dates span, and resolve."""
    days = np.unique(days)
    if len(days) < 3:
        return []
    span = np.ptp(np.quantile(days, [0.01, 0.99], method="nearest"))  # a stray date spans nothing
    step = np.diff(days).min()
    return [
        (period, phase)
        for period in CYCLES
        for phase in (0.0, 0.25)
        if span >= _LEAST_SPAN * period
        and step <= period / 2
        and np.sin(2 * np.pi * (days / period + phase)).std() > _LEAST_SPREAD
    ]


def _indicated(codes: np.ndarray, weights: np.ndarray | None, most_levels: int) -> list[int]:
    totals = np.bincount(codes, weights)
    if len(totals) <= 2:
        return list(range(1, len(totals)))
    return sorted(np.argsort(-totals, kind="stable")[:most_levels].tolist())
