"""User data to checked tensors, once, at the boundary."""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .frames import Columns as Columns
from .frames import Data as Data
from .frames import as_array, as_list, is_float_block, named_columns, row_index
from .frames import column_names as column_names

Matrix = TypeVar("Matrix", Tensor, np.ndarray)


def as_features(
    data: Data, name: str = "x", *, columns: Columns = None, width: int | None = None, first_row: int = 0
) -> Tensor:
    """Finite (n, d) rows in float32 or float64, which may share memory with ``data``.

    A DataFrame is aligned to ``columns`` by name. A vector is one column. ``first_row`` numbers the rows in messages.
    """
    return as_matrix(_as_tensor(data, name, columns, first_row), name, width)


def as_matrix(x: Matrix, name: str, width: int | None = None) -> Matrix:
    """A tensor or an array as (n, width), where a vector is one column."""
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"{name} must have shape (rows, features) or (rows,), not {tuple(x.shape)}")
    if width is not None and x.shape[1] != width:
        raise ValueError(f"{name} has {x.shape[1]} features (columns), but {width} are expected")
    return x


def as_labels(
    data: Data, x: Tensor, name: str = "y", *, columns: Columns = None, first_row: int = 0, widen: bool = True
) -> Tensor:
    """Finite (n,) or (n, k) labels on the device of ``x``, in float64 unless ``widen`` is false.

    A DataFrame is aligned to ``columns`` by name.
    """
    y = _as_tensor(data, name, columns, first_row)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), not {tuple(y.shape)}")
    require_same_length(x, y, name)
    return y.to(x.device, torch.float64 if widen else y.dtype)


def as_weights(data: Data, x: Tensor, name: str = "weights", *, first_row: int = 0) -> Tensor:
    """Non-negative (n,) weights in float64 on the device of ``x``; None means ones."""
    if data is None:
        return torch.ones(len(x), dtype=torch.float64, device=x.device)
    weights = as_labels(data, x, name, first_row=first_row)
    if weights.numel() != len(x):
        raise ValueError(f"{name} must hold one value per row, not shape {tuple(weights.shape)}")
    weights = weights.reshape(-1)
    if (weights < 0).any():
        raise ValueError(f"{name} is negative at row {first_row + int((weights < 0).nonzero()[0])}")
    return weights


def usable_weights(weights: Data, x: Tensor, name: str) -> Tensor:
    """`as_weights` without gradients, of which at least one is positive."""
    weights = as_weights(weights, x, name).detach()
    if not weights.any():
        raise ValueError(f"{name} are all zero")
    return weights


def as_groups(groups: Data, x: Tensor, name: str = "groups") -> Tensor:
    """(n,) int64 codes on the device of ``x``, which count from 0 in the order that the groups first appear.

    ``groups`` holds a label of any type for each row, or several columns whose combination is the label.
    None puts each row in a group of its own. A missing label is refused.
    """
    if groups is None:
        return torch.arange(len(x), device=x.device)
    if isinstance(groups, str | bytes) or not hasattr(groups, "__len__") or getattr(groups, "ndim", 1) == 0:
        raise TypeError(f"{name} must hold one label per row, not {groups!r}")
    require_same_length(x, groups, name)
    codes: dict[Any, int] = {}
    found = [codes.setdefault(_as_key(label), len(codes)) for label in as_list(groups)]
    for label, code in codes.items():
        if is_missing(label):
            raise ValueError(f"{name} has a missing value at row {found.index(code)}: every row needs a group")
    return torch.tensor(found, dtype=torch.int64, device=x.device)


def require_same_length(x: Data, other: Data, name: str, x_name: str = "x") -> None:
    if len(other) != len(x):
        raise ValueError(f"{name} has {len(other)} rows, but {x_name} has {len(x)}: their lengths must match")


def require_same_order(x: Data, *others: Data) -> None:
    """Refuse pandas objects whose indexes hold the same labels in different orders, because rows match by position.

    ``others`` are the labels, weights or groups of ``x`` as the user gave them. Anything without an index is skipped.
    """
    indexes = [index for index in map(row_index, (x, *others)) if index is not None]
    for first, second in itertools.combinations(indexes, 2):
        if len(first) != len(second) or first.equals(second):
            continue
        own, other = first.append(second).factorize()[0].reshape(2, -1)
        if (own != other).any() and (np.sort(own) == np.sort(other)).all():
            row = int((own != other).argmax())
            raise ValueError(
                "the features and their labels, weights or groups have the same index in different orders "
                f"(row {row} is {first.to_list()[row]!r} in one and {second.to_list()[row]!r} in the other): "
                "align them, as with y.loc[x.index], or pass y.to_numpy() to match rows by position"
            )


def as_ratios(data: Data, name: str = "ratios") -> Tensor:
    """Non-negative values, one per row and in the shape given. They may be infinite."""
    ratios = _as_tensor(data, name, None, finite=False)
    if ratios.ndim == 0 or ratios.numel() != len(ratios):
        raise ValueError(f"{name} must hold one value per row, not shape {tuple(ratios.shape)}")
    if not (ratios >= 0).all():
        raise ValueError(f"{name} is negative or NaN at row {int((~(ratios >= 0)).nonzero()[0, 0])}")
    return ratios


def as_operand(data: Data, name: str, columns: Columns = None) -> Tensor:
    """A tensor in float32 or float64, of any shape and with any values, for calls that read no data on the host."""
    return _as_tensor(data, name, columns, finite=False)


def like_input(result: Tensor, data: Data) -> Any:
    """A tensor on the device of ``data`` if that is a tensor, and a NumPy array otherwise."""
    return result.to(data.device) if isinstance(data, Tensor) else result.detach().cpu().numpy()


def positive_number(value: Any, name: str) -> float:
    if isinstance(value, str | bool) or not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value.item() if isinstance(value, Tensor | np.ndarray) else value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {number}")
    return number


def as_penalties(penalties: Iterable[float]) -> tuple[float, ...]:
    penalties = tuple(positive_number(penalty, "penalty") for penalty in penalties)
    if not penalties:
        raise ValueError("penalties is empty")
    return penalties


def positive_integer(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def one_of(value: Any, name: str, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _as_tensor(data: Data, name: str, columns: Columns, first_row: int = 0, finite: bool = True) -> Tensor:
    if data is None:
        raise TypeError(f"{name} must hold numbers, not None")
    if hasattr(data, "toarray") or getattr(data, "layout", torch.strided) != torch.strided:
        raise TypeError(f"{name} is sparse: pass a dense array")
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.stack(data)  # np.asarray would drop the masks
    if not finite and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked (missing) values: fill or drop them")
    names = column_names(data)
    if isinstance(data, Tensor):
        tensor = data
    elif names is None:
        tensor = torch.from_numpy(_as_array(data, name))
    else:
        tensor, names = torch.from_numpy(_frame_array(data, name, names, columns or names)), columns or names
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, not complex ones")
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.float() if tensor.is_floating_point() else tensor.double()
    if finite:
        _require_finite(tensor.detach(), name, names, first_row)
    return tensor


def _frame_array(frame: Data, name: str, names: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
    if wanted == names and len(set(names)) == len(names) and is_float_block(frame):
        return _as_array(frame.to_numpy(), name)
    parts = zip(wanted, named_columns(frame, name, wanted))
    return np.stack([_as_array(part, f"column {column!r} of {name}") for column, part in parts], 1)


def _as_array(data: Data, name: str) -> np.ndarray:
    try:
        array = as_array(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    if array.dtype.kind == "M":
        raise TypeError(f"{name} holds dates: convert them to numbers in a unit of your choice")
    if array.dtype.kind == "O":
        array = np.array([_as_number(value, name) for value in array.flat]).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "SUT" else array.dtype
        raise TypeError(f"{name} must hold real numbers, not {kind}")
    if np.ma.is_masked(data):
        array = np.where(data.mask, np.nan, array)
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.require(array, np.float32 if single else np.float64, ["C", "W", "A"])


def _as_number(value: Any, name: str) -> float:
    if is_missing(value):
        return math.nan
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must hold numbers, not text such as {value!r}")
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must hold numbers, not {type(value).__name__}")
    return float(value)


def _as_key(label: Any) -> Any:
    """A label that compares by value."""
    if isinstance(label, Tensor | np.ndarray):
        label = label.tolist()
    return tuple(map(_as_key, label)) if isinstance(label, list | tuple) else label


def is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_missing, value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, numbers.Number | np.datetime64) and bool(value != value)


def _require_finite(tensor: Tensor, name: str, names: Columns, first_row: int) -> None:
    if tensor.ndim == 0 or math.isfinite(tensor.sum()) or tensor.isfinite().all():
        return
    row, *rest = (~tensor.isfinite()).nonzero()[0].tolist()
    fault = "NaN (a missing value)" if tensor[(row, *rest)].isnan() else "an infinite value"
    column = f", column {repr(names[rest[0]]) if names else rest[0]}" if rest else ""
    raise ValueError(f"{name} has {fault} at row {first_row + row}{column}: all values must be finite")
