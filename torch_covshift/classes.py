"""Class labels of any type, as numbers from 0 and back."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .frames import as_array, column_names, named_columns
from .inputs import Data, is_missing
from .state import saved_as

_MOST_UNCHECKED_CLASSES = 20  # with more, and under two rows for each, the labels are measurements or identifiers


@saved_as("Classes")
@dataclass(frozen=True)
class Classes:
    """The distinct labels in rising order. Text, numbers, booleans and NumPy's dates can be saved."""

    values: tuple[Any, ...]
    dtype: str  # NumPy's name for the type in which they are returned

    def __len__(self) -> int:
        return len(self.values)

    def array(self) -> np.ndarray:
        return np.fromiter(self.values, object, len(self)).astype(self.dtype)

    def indicators(self, y: Data) -> np.ndarray:
        """(n, classes) bool: which class each label is, if any."""
        return np.array([[label == value for value in self.values] for label in _plain_values(_as_column(y))], bool)

    def labels(self, codes: Tensor, like: Data) -> Any:
        """The labels with these numbers: a tensor if ``like`` is one and they are numeric, else a NumPy array."""
        array = self.array()
        if isinstance(like, Tensor) and array.dtype.kind in "biuf":
            return torch.from_numpy(array).to(like.device)[codes.to(like.device)]
        return array[codes.cpu().numpy()]


class ClassReader:
    """Numbers labels as they are first seen, batch by batch. `sorted` then puts the classes in order."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}
        self._dtypes: set[np.dtype] = set()
        self._count = 0

    def read(self, y: Data) -> np.ndarray:
        """(n,): the provisional numbers of labels y (n,) or (n, 1). Missing and fractional labels are refused."""
        labels = _as_column(y)
        if labels.dtype.kind == "O":
            distinct, places = labels, np.arange(len(labels))
        else:
            distinct, places = np.unique(labels, return_inverse=True)
        values = _plain_values(distinct)
        known = len(self._codes)
        codes = np.array([self._codes.setdefault(value, len(self._codes)) for value in values], np.int64)[places]
        for value, code in list(self._codes.items())[known:]:
            if fault := _fault(value):
                raise ValueError(f"y at row {self._count + int((codes == code).argmax())} {fault}")
        self._dtypes.add(labels.dtype)
        self._count += len(labels)
        return codes

    def sorted(self, codes: Tensor, weights: Tensor) -> tuple[Classes, Tensor]:
        """The classes, and each row's number among them, from all rows' provisional ``codes`` and ``weights`` (n,).

        A row of weight 0 counts as absent, so a class that has no others is left out, and its rows get the number 0.
        """
        seen = list(self._codes)
        present = [seen[code] for code in codes[weights > 0].unique().tolist()]
        if len(present) < 2:
            raise ValueError(f"y has only one class with any weight, {present[0]!r}: at least two are needed")
        if len(seen) > max(_MOST_UNCHECKED_CLASSES, self._count / 2):
            raise ValueError(
                f"y has {len(seen):,} distinct values in {self._count:,} rows, so it looks continuous: "
                "use a regressor, or group the values into classes"
            )
        present.sort(key=lambda value: ("" if isinstance(value, numbers.Real) else type(value).__name__, value))
        places = {value: place for place, value in enumerate(present)}
        renumbered = codes.new_tensor([places.get(value, 0) for value in seen])[codes]
        return Classes(tuple(present), self._common_dtype(present).str), renumbered

    def _common_dtype(self, values: list[Any]) -> np.dtype:
        kinds = {dtype.kind for dtype in self._dtypes}
        if len(kinds) == 1 and kinds != {"O"}:
            return np.result_type(*self._dtypes)
        numeric = all(isinstance(value, bool | int | float) for value in values)
        return np.array(values).dtype if numeric else np.dtype(object)


def _as_column(y: Data) -> np.ndarray:
    if isinstance(y, Tensor):
        y = y.detach().cpu()
        y = y.float() if y.dtype == torch.bfloat16 else y  # NumPy has no such type
    if (names := column_names(y)) and len(names) == 1:
        (y,) = named_columns(y, "y", names)
    # A list that mixes numbers and text would otherwise all become text.
    labels = np.array(y, object) if isinstance(y, list | tuple) else as_array(y)
    if np.ma.is_masked(y):
        labels = np.where(y.mask, np.array(None), labels)
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"y must hold one class label per row, not shape {labels.shape}")
    return labels.reshape(-1)


def _plain_values(labels: np.ndarray) -> list[Any]:
    """As Python's own types, which compare by value and can be saved. Dates become counts of their unit."""
    if labels.dtype.kind in "mM":
        return np.where(np.isnat(labels), np.array(None), labels.astype(np.int64)).tolist()
    return [value.item() if isinstance(value, np.generic | Tensor) else value for value in labels.tolist()]


def _fault(value: Any) -> str | None:
    if is_missing(value):
        return "is missing: every row needs a class"
    if isinstance(value, float) and not value.is_integer():
        return f"is {value}, so y looks continuous: use a regressor, or give the classes as whole numbers or text"
    return None
