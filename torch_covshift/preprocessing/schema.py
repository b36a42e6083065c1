"""A table as users hold it, as cells: one column of numbers for each of its columns, with NaN for a gap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..frames import as_series, is_float_block, named_columns
from ..grouping import fingerprints
from ..inputs import Columns, Data, as_matrix, as_operand, column_names
from ..state import saved_as
from .kinds import FEWEST_IDS, NEARLY_ALL, is_id_name, kind_of_levels, refuse_misread
from .values import Values

UNSEEN = -1  # the cell of a level that the source lacks

_LEFT_OUT = ("id", "text", "empty", "ignored")
_PLURALS = {"number": "numbers", "date": "dates", "duration": "durations", "text": "text"}


@saved_as("Column")
@dataclass(frozen=True)
class Column:
    """How one of the user's columns is read.

    Its cells are, by ``kind``:
        "number": the numbers, with booleans as 0 and 1.
        "date", "duration": days, for dates since 1970 in UTC. A time of day is a duration.
        "category", "ordered": positions in ``levels``, and `UNSEEN` for a level that the source lacks. An ordered
            level that the source declares but lacks lies halfway between its neighbours.
        "id", "text", "empty", "ignored": 0. The column is left out, and later tables need not have it.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    holds: str | None = None  # of levels: "number" or "text", and None if they are a mix
    between: tuple[tuple[str, float], ...] = ()  # each declared level that the source lacks, with its cell

    @property
    def used(self) -> bool:
        return self.kind not in _LEFT_OUT

    @property
    def has_levels(self) -> bool:
        return self.kind in ("category", "ordered")

    def read(self, column: Data, name: str) -> np.ndarray:
        """(n,) cells from this column of the table called ``name``."""
        where = f"column {self.name!r} of {name}"
        values = Values.of(column, where, exact=self.has_levels)
        values = values.with_dates() if self.kind in ("date", "duration") else values
        expected = self.holds if self.has_levels else self.kind
        found = _kinds(values)
        # Text among the levels of a mixed column is text still, so only a column without any is refused.
        if expected and found - {expected} and not (expected == "text" and "text" in found):
            other = max(found - {expected})
            example = ", such as {!r} at row {}".format(*values.first_text()) if other == "text" else ""
            raise TypeError(
                f"{where} holds {_PLURALS[other]}{example}, but in the source it holds {_PLURALS[expected]}: "
                "give it one type in both"
            )
        if not self.has_levels:
            return values.numbers()
        cells = {level: float(code) for code, level in enumerate(self.levels)} | dict(self.between)
        levels, codes = values.levels()
        return np.array([*(cells.get(level, UNSEEN) for level in levels), math.nan])[codes]


@saved_as("Schema")
@dataclass(frozen=True)
class Schema:
    """What each column of the source holds. Calling it reads any table with those columns as cells."""

    columns: tuple[Column, ...]
    names: Columns  # None if the source was an array

    @classmethod
    def of(
        cls,
        x: Data,
        x_target: Data = None,
        counted: Tensor | None = None,
        *,
        used: Sequence[bool] = (),
        names: tuple[str, str] = ("x", "x_target"),
    ) -> Self:
        """Learn the columns' kinds and levels.

        Args:
            x: the source, (n, d).
            x_target: the target, by default none. It only helps to tell ids where the source's rows repeat.
            counted: (n,) bool, the rows that have weight; by default all. The others shape nothing.
            used: (d,), False for a column that is not to be read; by default all are read.
            names: of ``x`` and ``x_target`` in messages.
        """
        name, given = names[0], column_names(x)
        rows = slice(None) if counted is None else counted.cpu().numpy()
        table = _opened(x, name, given, None, used)
        titles = given or _numbered_names(len(table) if isinstance(table, list) else table.shape[1])
        if isinstance(table, Tensor):
            columns = _number_columns(table.detach(), titles, counted)
        else:
            columns = [
                Column(title, "ignored") if part is None else _column(title, part, rows, name)
                for title, part in zip(titles, table)
            ]
        columns = [
            Column(column.name, "ignored") if used and not used[j] else column for j, column in enumerate(columns)
        ]
        schema = cls(tuple(columns), given)._without_keys(x, x_target, rows, *names)
        if not any(column.used for column in schema.columns):
            kinds = ", ".join(f"{column.name!r} ({column.kind})" for column in schema.columns[:10])
            raise ValueError(f"{name} has no column to learn from, as all are left out: {kinds}")
        return schema

    @classmethod
    def of_numbers(cls, names: Columns, width: int, used: Sequence[bool] = ()) -> Self:
        """For a table of plain numbers, as every fit saved without a schema was."""
        kinds = ["number" if kept else "ignored" for kept in used or [True] * width]
        return cls(tuple(map(Column, names or _numbered_names(width), kinds)), names)

    @property
    def numeric(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    def __call__(self, data: Data, name: str = "x") -> Tensor:
        """(n, d) cells. A table is aligned by name, and an array by position. Infinity is refused.

        If all columns are numbers, a tensor passes through. Cells are float32 only where all that are read are.
        """
        table = _opened(data, name, self.names, len(self.columns), [column.used for column in self.columns])
        cells = self._of_numbers(table, name) if isinstance(table, Tensor) else self._of_columns(table, name)
        if not torch.compiler.is_exporting():
            self._refuse_infinity(cells.detach(), name)
        return cells

    def _of_numbers(self, table: Tensor, name: str) -> Tensor:
        if self.numeric:
            return table
        others = [j for j, column in enumerate(self.columns) if column.used and column.kind != "number"]
        if others and torch.compiler.is_exporting():
            first = self.columns[others[0]]
            raise TypeError(
                f"only a model of numbers can be exported, but {first.name!r} is of the kind {first.kind!r}"
            )
        kept = torch.tensor([column.kind == "number" for column in self.columns], device=table.device)
        cells = (table.double() if others else table).where(kept, 0)
        for j in others:
            read = self.columns[j].read(table[:, j].detach().cpu().numpy(), name)
            cells[:, j] = torch.from_numpy(read).to(table.device)
        return cells

    def _of_columns(self, table: list[Data], name: str) -> Tensor:
        read = {j: column.read(table[j], name) for j, column in enumerate(self.columns) if column.used}
        single = all(part.dtype == np.float32 and self.columns[j].kind == "number" for j, part in read.items())
        zeros = np.zeros(len(next(iter(read.values()))), np.float32 if single else np.float64)
        return torch.from_numpy(np.stack([read.get(j, zeros) for j in range(len(table))], 1, dtype=zeros.dtype))

    def _refuse_infinity(self, cells: Tensor, name: str) -> None:
        if not math.isfinite(cells.nansum()) and cells.isinf().any():
            row, j = cells.isinf().nonzero()[0].tolist()
            column = repr(self.columns[j].name) if self.names else j
            raise ValueError(f"{name} has an infinite value at row {row}, column {column}: make it finite or missing")

    def _without_keys(self, x: Data, x_target: Data, rows: slice | np.ndarray, name: str, target_name: str) -> Self:
        """With two more kinds of id: whole numbers that are named like one, and ids in a table whose rows repeat.

        Unnamed whole numbers stay, even if they count the rows: a year or a step in time does that too.
        """
        columns = list(self.columns)
        for j, column in enumerate(self.columns):
            named = column.kind == "number" and is_id_name(column.name)
            if not (named or (column.kind == "category" and len(column.levels) >= FEWEST_IDS)):
                continue
            new = x_target is not None and self._is_new(j, x, x_target, name, target_name)
            if not (named or new) or sum(other.used for other in columns) == 1:
                continue
            values = self._read_one(j, x, name)[rows]
            values = values[~np.isnan(values)]
            # Only the target can tell a repeated row from a unit that was measured twice.
            count = min(len(values), len(fingerprints(self(x, name)).cpu()[rows].unique())) if new else len(values)
            if len(np.unique(values)) > max(NEARLY_ALL * count, FEWEST_IDS - 1) and not (values % 1).any():
                columns[j] = Column(column.name, "id")
        return type(self)(tuple(columns), self.names)

    def _is_new(self, j: int, x: Data, x_target: Data, name: str, target_name: str) -> bool:
        """Whether the target has the column, and nearly all its values there are ones that the source lacks."""
        names = column_names(x_target)
        if names and self.names and self.columns[j].name not in names:
            return False
        values = self._read_one(j, x_target, target_name)
        new = values == UNSEEN if self.columns[j].has_levels else ~np.isin(values, self._read_one(j, x, name))
        return bool(new.sum() > NEARLY_ALL * len(values))

    def _read_one(self, j: int, data: Data, name: str) -> np.ndarray:
        table = _opened(data, name, self.names, len(self.columns), [k == j for k in range(len(self.columns))])
        return self.columns[j].read(table[:, j].detach().cpu().numpy() if isinstance(table, Tensor) else table[j], name)


def column_count(data: Data, name: str) -> int:
    if names := column_names(data):
        return len(names)
    table = _opened(data, name, None, None, ())
    return len(table) if isinstance(table, list) else table.shape[1]


def _opened(data: Data, name: str, names: Columns, width: int | None, used: Sequence[bool]) -> Tensor | list[Data]:
    """A table of plain numbers as a tensor (n, d), and any other as its d columns, with None for one not read."""
    given = column_names(data)
    if given is not None:
        names = names or given
        if width is not None and len(names) != width:
            raise ValueError(f"{name} has {len(names)} features (columns), but {width} are expected")
        if names == given and is_float_block(data):
            return as_operand(data, name)
        used = used or [True] * len(names)
        parts = iter(named_columns(data, name, tuple(title for title, kept in zip(names, used) if kept)))
        return [next(parts) if kept else None for kept in used]
    if as_series(data) is not None and width in (None, 1):
        return [data]
    if isinstance(data, list | tuple):
        data = _from_lists(data, name)
    elif not isinstance(data, Tensor) and hasattr(data, "__array__"):
        data = np.asanyarray(data)
    if np.ma.isMaskedArray(data):
        data = np.where(np.ma.getmaskarray(data), np.nan if data.dtype.kind in "biuf" else np.array(None), data.data)
    if isinstance(data, np.ndarray) and data.dtype.kind in "OUTMm":
        return [part if not used or used[j] else None for j, part in enumerate(as_matrix(data, name, width).T)]
    return as_matrix(as_operand(data, name), name, width)


def _from_lists(rows: Data, name: str) -> np.ndarray:
    if any(map(np.ma.isMaskedArray, rows)):
        return np.ma.stack(rows)
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    return np.array(rows, object) if array.dtype.kind == "U" else array  # or numbers beside text would become text


def _number_columns(table: Tensor, names: tuple[str, ...], counted: Tensor | None) -> list[Column]:
    if len(table) == 0:
        return [Column(name, "number") for name in names]
    gaps = table.isnan()
    empty = (gaps if counted is None else gaps[counted.to(table.device)]).all(0)
    return [Column(name, "empty" if is_empty else "number") for name, is_empty in zip(names, empty.tolist())]


def _column(title: str, column: Data, rows: slice | np.ndarray, name: str) -> Column:
    """From the source's column, of which only ``rows`` count."""
    where = f"column {title!r} of {name}"
    values = Values.of(column, where).with_dates()
    kinds = _kinds(values)
    if len(kinds) == 1 and "text" not in kinds and not (values.categorical and "number" in values.kinds):
        return Column(title, "empty" if np.isnan(values.numbers()[rows]).all() else min(kinds))
    if len(kinds) > 1 and kinds != {"number", "text"}:
        raise TypeError(f"{where} mixes {' and '.join(_PLURALS[kind] for kind in sorted(kinds))}: give it one type")
    all_levels, codes = values.levels()
    present = codes[rows][codes[rows] >= 0]
    levels = sorted(all_levels[code] for code in np.unique(present).tolist())
    holds = min(kinds) if len(kinds) == 1 else None
    if not levels:
        return Column(title, "empty" if len(codes) else "number")
    if values.order is not None:
        return _ordered_column(title, values.order, set(levels), holds)
    refuse_misread(values, levels, where)
    kind = kind_of_levels(levels, len(present))
    return Column(title, kind, tuple(levels), holds) if kind == "category" else Column(title, kind)


def _ordered_column(title: str, order: tuple[str, ...], present: set[str], holds: str | None) -> Column:
    levels: list[str] = []
    between = []
    for level in order:
        if level in present:
            levels.append(level)
        else:
            between.append((level, len(levels) - 0.5))
    return Column(title, "ordered", tuple(levels), holds, tuple(between))


def _kinds(values: Values) -> set[str]:
    return {"number" if kind == "boolean" else kind for kind in values.kinds}


def _numbered_names(width: int) -> tuple[str, ...]:
    return tuple(f"column {index}" for index in range(width))
