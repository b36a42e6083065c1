"""The tables and columns of pandas, polars and Arrow, through narwhals, which is imported only when one is met."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from narwhals.stable.v2 import Series

Data = Any  # a tensor, a NumPy array, nested lists, or a table or column of pandas, polars or Arrow
Columns = tuple[str, ...] | None

_PLAIN = (Tensor, np.ndarray, list, tuple, int, float, type(None))


def column_names(data: Data) -> Columns:
    """A table's column names, and None for anything else."""
    labels = _labels(data)
    return None if labels is None else tuple(map(str, labels))


def named_columns(table: Data, name: str, wanted: tuple[str, ...]) -> list[Data]:
    """The columns that are ``wanted``, in that order. Each must be there once, and the others do not matter."""
    labels = _labels(table) or []
    by_name, counts = {str(label): label for label in labels}, Counter(map(str, labels))
    if missing := [column for column in wanted if column not in by_name]:
        raise ValueError(f"{name} is missing the columns {missing}")
    if repeated := [column for column in wanted if counts[column] > 1]:
        raise ValueError(f"{name} has more than one column named {repeated[0]!r}")
    if not labels:
        raise ValueError(f"{name} has no columns")
    return [table[by_name[column]] for column in wanted]


def is_float_block(data: Data) -> bool:
    """Whether it is a pandas table of NumPy floats, which is much quicker to read whole than column by column."""
    if isinstance(data, _PLAIN) or not _narwhals().dependencies.is_pandas_dataframe(data):
        return False
    return {kind.kind if isinstance(kind, np.dtype) else None for kind in set(data.dtypes)} == {"f"}


def as_series(data: Data) -> "Series[Any] | None":
    """A table's column as narwhals sees it, and None for anything else, or for one that NumPy holds as it is."""
    if isinstance(data, _PLAIN) or isinstance(getattr(data, "dtype", None), np.dtype):
        return None
    narwhals = _narwhals()
    if arrow := narwhals.dependencies.get_pyarrow():
        if hasattr(getattr(data, "dtype", None), "pyarrow_dtype"):  # Arrow reads its own types best
            data = arrow.array(data)
        if isinstance(data, arrow.Array):
            data = arrow.chunked_array([data])
    return narwhals.from_native(data, series_only=True) if narwhals.dependencies.is_into_series(data) else None


def as_array(data: Data) -> np.ndarray:
    """As ``np.asarray``, but the dates of a column are in UTC, and its missing values stay missing."""
    series = as_series(data)
    if series is None:
        return np.asarray(data)
    if series.implementation.is_pyarrow() and series.dtype == _narwhals().Categorical:
        native = series.to_native()
        return native.cast(native.type.value_type).to_numpy()  # without the cast, Arrow gives gaps some level
    return series.to_numpy()


def as_list(data: Data) -> list[Any]:
    """One item for each row. Unlike an array, it rounds no long integer that stands beside floats or gaps."""
    if (names := column_names(data)) is not None:
        return list(zip(*map(as_list, named_columns(data, "the table", names))))
    if (series := as_series(data)) is not None:
        return series.to_list()
    return data.tolist() if hasattr(data, "tolist") else list(data)


def row_index(data: Data) -> Any:
    """The index of a pandas table or column, and None for anything else."""
    if isinstance(data, _PLAIN):
        return None
    known = _narwhals().dependencies
    return data.index if known.is_pandas_like_dataframe(data) or known.is_pandas_like_series(data) else None


def _labels(data: Data) -> list[Any] | None:
    """The keys of a table's columns. narwhals is not asked for them, as it refuses even unused names that repeat."""
    if isinstance(data, _PLAIN):
        return None
    known = _narwhals().dependencies
    if known.is_polars_lazyframe(data):
        raise TypeError("a LazyFrame holds no rows yet: call its collect() first")
    if (arrow := known.get_pyarrow()) and isinstance(data, arrow.Table | arrow.RecordBatch):
        return data.column_names
    return list(data.columns) if known.is_into_dataframe(data) else None


def _narwhals() -> Any:
    import narwhals.stable.v2

    return narwhals.stable.v2
