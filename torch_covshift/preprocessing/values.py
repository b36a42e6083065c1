"""What one column holds, whichever library, type or spelling of "missing" holds it."""

import datetime
import math
import numbers
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..frames import Data, as_array, as_series
from ..inputs import is_missing

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NANOSECONDS_A_DAY = 86_400 * 10**9
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
_ISO_TIME = re.compile(r"\d\d:\d\d(:\d\d(\.\d+)?)?")
_ARRAY_KINDS = {"b": "boolean", "i": "number", "u": "number", "f": "number", "M": "date", "m": "duration"}


@dataclass(frozen=True)
class Values:
    """A column of n rows, as ``items[places]``. Dates and durations are in days."""

    kinds: frozenset[str]  # of the values that are not missing: "number", "boolean", "date", "duration", "text"
    items: np.ndarray  # numbers with NaN for a gap; or objects, each a number, a text or None
    places: np.ndarray | None = None  # (n,); None if there is one item for each row
    categorical: bool = False  # whether its type says so
    order: tuple[str, ...] | None = None  # all the levels that an ordered type declares

    @classmethod
    def of(cls, column: Data, name: str, exact: bool = False) -> Self:
        """From a table's column or a vector. ``exact`` keeps the digits of long integers that stand beside gaps."""
        series = as_series(column)
        if series is not None and series.dtype.is_nested():
            raise _unreadable(name, "nested values")
        if series is not None and _library_finds_levels(series, exact):
            return cls._of_levels(series, name)
        array = as_array(column)
        if array.dtype.kind in "OUT":
            return cls._of_objects(*_distinct(array.tolist(), name), name)
        if array.dtype.kind not in _ARRAY_KINDS:
            raise _unreadable(name, "binary values" if array.dtype.kind == "S" else f"values of type {array.dtype}")
        items = _days(array) if array.dtype.kind in "Mm" else array
        return cls(frozenset([_ARRAY_KINDS[array.dtype.kind]] if (items == items).any() else []), items)

    @classmethod
    def _of_objects(cls, distinct: list[Any], places: np.ndarray, name: str) -> Self:
        read = [_read(value, name) for value in distinct]
        items = np.fromiter((item for _, item in read), object, len(read))
        return cls(frozenset(kind for kind, item in read if item is not None), items, places)

    @classmethod
    def _of_levels(cls, series: Any, name: str) -> Self:
        import narwhals.stable.v2 as narwhals

        distinct = series.drop_nulls().unique().to_list()
        places = np.zeros(len(series), np.int64)
        if distinct:
            codes = list(range(len(distinct)))
            places = series.replace_strict(distinct, codes, default=len(codes), return_dtype=narwhals.Int64).to_numpy()
        values = cls._of_objects([*distinct, None], places, name)
        if series.dtype not in (narwhals.Categorical, narwhals.Enum):
            return values
        order = None
        if narwhals.is_ordered_categorical(series):
            declared = (_read(level, name)[1] for level in series.cat.get_categories().to_list())
            order = tuple(dict.fromkeys(_label(item) for item in declared if item is not None))
        return replace(values, categorical=True, order=order)

    def numbers(self) -> np.ndarray:
        """(n,) in float64, or in float32 if that is how they came. The column must hold no text."""
        single = self.items.dtype.kind == "f" and self.items.dtype.itemsize <= 4
        items = self.items.astype(np.float32 if single else np.float64, copy=False)
        return items if self.places is None else items[self.places]

    def levels(self) -> tuple[list[str], np.ndarray]:
        """The distinct values as text, and (n,) the number of each row's among them, which is -1 for a gap."""
        items, places = (self.items, self.places) if self.places is not None else _unique(self.items)
        codes: dict[str, int] = {}
        found = [-1 if item is None or item != item else codes.setdefault(_label(item), len(codes)) for item in items]
        return list(codes), np.array(found, np.int64)[places]

    def with_dates(self) -> Self:
        """With text read as dates or as times of day if all of it is in ISO 8601, which has only one reading."""
        if self.kinds != {"text"} or self.places is None:
            return self
        first = next(item for item in self.items if item is not None)
        pattern, kind = (_ISO_TIME, datetime.time) if _ISO_TIME.fullmatch(first) else (_ISO_DATE, datetime.datetime)
        if not all(item is None or pattern.fullmatch(item) for item in self.items):
            return self
        try:
            return self._of_objects([item and kind.fromisoformat(item) for item in self.items], self.places, "")
        except ValueError:
            return self

    def first_text(self) -> tuple[str, int]:
        """A text of the column and its row, for a message: one that is no number or date, if there is one."""
        texts = [(place, item) for place, item in enumerate(self.items) if isinstance(item, str)]
        place, text = next((pair for pair in texts if not pair[1].lstrip("+-")[:1].isdigit()), texts[0])
        return text, int(np.argmax(self.places == place))


def _library_finds_levels(series: Any, exact: bool) -> bool:
    """Whether its own library finds the distinct values better than a pass over Python objects does."""
    import narwhals.stable.v2 as narwhals

    dtype = series.dtype
    if dtype in (narwhals.Categorical, narwhals.Enum) or (dtype.is_integer() and exact):
        return True
    return series.implementation.is_polars() and dtype in (narwhals.String, narwhals.Int128)


def _distinct(values: list[Any], name: str) -> tuple[list[Any], np.ndarray]:
    try:
        codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    except TypeError as error:
        raise _unreadable(name, "nested values") from error
    return list(codes), np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _unique(array: np.ndarray) -> tuple[list[Any], np.ndarray]:
    distinct, places = np.unique(array, return_inverse=True)
    return distinct.tolist(), places


def _read(value: Any, name: str) -> tuple[str, Any]:
    """The kind of a value, and the value as a number, a text or None."""
    if isinstance(value, str):
        return "text", unicodedata.normalize("NFC", value.strip()) or None
    if isinstance(value, bytes | Collection | complex):
        raise _unreadable(
            name, "binary values" if isinstance(value, bytes) else f"values of type {type(value).__name__}"
        )
    if is_missing(value):
        return "number", None
    if isinstance(value, bool | np.bool_):
        return "boolean", int(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _ARRAY_KINDS[value.dtype.kind], float(_days(np.asarray(value)))
    if isinstance(value, numbers.Number):
        return "number", int(value) if isinstance(value, numbers.Integral) else float(value)  # type: ignore[arg-type]
    return _read_time(getattr(value, "start_time", value)) or ("text", str(value))  # a pandas period is its start


def _read_time(value: Any) -> tuple[str, float] | None:
    if isinstance(value, datetime.timedelta):
        return "duration", _span_in_days(value)
    if isinstance(value, datetime.time):
        return "duration", _span_in_days(datetime.datetime.combine(_EPOCH, value, datetime.UTC) - _EPOCH)
    if isinstance(value, datetime.datetime):
        return "date", _span_in_days((value if value.tzinfo else value.replace(tzinfo=datetime.UTC)) - _EPOCH)
    return ("date", float((value - _EPOCH.date()).days)) if isinstance(value, datetime.date) else None


def _days(times: np.ndarray) -> np.ndarray:
    """Whole days plus a quotient of two exact integers, so that every unit gives the same bits."""
    whole = times.astype(f"{times.dtype.kind}8[D]")
    return whole.astype(np.int64) + (times - whole) / np.timedelta64(1, "D")


def _span_in_days(span: datetime.timedelta) -> float:
    nanoseconds = span.seconds * 10**9 + span.microseconds * 1000 + getattr(span, "nanoseconds", 0)
    return span.days + nanoseconds / _NANOSECONDS_A_DAY


def _label(item: Any) -> str:
    """A level's text. A gap turns a column of codes into floats, so 1.0 is "1"."""
    if isinstance(item, float) and math.isfinite(item) and item.is_integer():
        return str(int(item))
    return str(int(item) if isinstance(item, bool) else item)


def _unreadable(name: str, what: str) -> TypeError:
    # scikit-learn's checks look for the words from "argument" to "number".
    rule = "each value of this argument must be a string, a number or a date"
    return TypeError(f"{name} holds {what}, but {rule}: spread the column over several, or drop it")
