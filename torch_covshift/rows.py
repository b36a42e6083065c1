"""Labelled, weighted rows that can be read many times, wherever they are kept."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .inputs import (
    Columns,
    Data,
    as_features,
    as_labels,
    as_weights,
    column_names,
    require_same_length,
    require_same_order,
)
from .runtime.randomness import uniform_at
from .runtime.team import ALONE, Team

_BATCH_VALUES = 2**22  # of x and y together, in one batch read from disk or sent to a device
_CACHED_VALUES = 2**18  # labels that are widened at a time, so that the copy stays in a CPU's cache


class Batch(NamedTuple):
    x: Tensor  # (n, d), in the user's precision
    y: Tensor  # (n,) or (n, k) in the user's precision, and (n, k) in float64 from iterating over `Rows`
    weights: Tensor  # (n,), float64


def by_weight(batch: Batch) -> Tensor:
    return batch.weights


def evenly(batch: Batch) -> Tensor:
    return batch.weights.sign()


@dataclass(frozen=True)
class Rows:
    """This process's rows, with totals over all processes."""

    read: Callable[[], Iterable[Batch]]
    resident: bool  # whether they are a single batch on the device
    count: int
    first: int  # the position of this process's first row among all
    total_weight: float
    label_mean: Tensor  # (k,), weighted
    label_shape: tuple[int, ...]  # () or (k,)
    examples: Tensor  # (at most 64, d): evenly spaced rows, the same on every process
    columns: Columns
    dtype: torch.dtype
    device: torch.device
    team: Team

    @property
    def width(self) -> int:
        return self.examples.shape[1]

    @cached_property
    def typical(self) -> Tensor:
        """(1, d): a row drawn by weight, which does not depend on batches or processes."""
        return self.sample(1, 0)[0]

    def __iter__(self) -> Iterator[Batch]:
        for x, y, weights in self.as_given():
            yield Batch(x, self._wide_labels if self.resident and y.dtype != torch.float64 else y.double(), weights)

    def as_given(self) -> Iterator[Batch]:
        """The batches with labels (n, k) that may be float32: a float64 copy of many takes longer than a linear fit."""
        for x, y, weights in self.read():
            y = y if y.ndim == 2 else y[:, None]
            yield Batch(x.to(self.device, self.dtype), y.to(self.device), weights.to(self.device))

    @cached_property
    def _wide_labels(self) -> Tensor:
        return next(self.as_given()).y.double()

    def whole(self) -> Batch:
        """A copy of every process's rows."""
        return Batch(*(self.team.gather(part) for part in _concatenate(self)))

    def sample(self, size: int, seed: int, importance: Callable[[Batch], Tensor] = by_weight) -> tuple[Tensor, Tensor]:
        """Up to ``size`` distinct rows of x in order of priority, and weights under which their sums are unbiased.

        This is priority sampling: important rows are always kept, and the draw does not depend on batches or processes.
        """
        return self.samples([size], seed, importance)[0]

    def samples(
        self, sizes: Sequence[int], seed: int, importance: Callable[[Batch], Tensor] = by_weight
    ) -> list[tuple[Tensor, Tensor]]:
        """The `sample` of each size, from one pass over the rows. Each holds the smaller ones."""
        most = max(sizes) + 1
        places = range(self.first, self.first)
        kept: list[Tensor] = []
        for batch in self.as_given():
            places = range(places.stop, places.stop + len(batch.x))
            scores, noise = importance(batch), uniform_at(places, self.count, seed, "rows", self.device)
            best = _highest([scores / noise, scores, batch.x, batch.weights], most)
            kept = _highest([torch.cat(pair) for pair in zip(kept, best)], most) if kept else best
        priority, scores, x, weights = _highest([self.team.gather(part) for part in kept], most)
        positive = int(priority.count_nonzero())
        found = []
        for size in sizes:
            cutoff = priority[size] if len(priority) > size else priority.new_zeros(())
            top = slice(min(size, positive))
            found.append((x[top], weights[top] * (cutoff / scores[top]).clamp_min(1)))
        return found

    def as_features(self, data: Data, name: str) -> Tensor:
        """Other rows with the same columns, on the same device."""
        return as_features(data, name, columns=self.columns, width=self.width).detach().to(self.device)


def as_rows(
    x: Data, y: Data = None, weights: Data = None, device: torch.device | str | None = None, team: Team = ALONE
) -> Rows:
    """Check arrays, memory-mapped arrays, or (with no ``y``) an iterable of (x, y) or (x, y, weights) batches."""
    with team.together():
        read, columns, in_memory = _open(x, y, weights)
        count, total_weight, label_sum, examples = 0, 0.0, 0.0, []
        for batch in read():
            examples.append(_spaced(batch.x))
            count, total_weight = count + len(batch.x), total_weight + float(batch.weights.sum())
            label_sum = label_sum + _label_sum(batch)  # type: ignore[assignment]
    label_shape, width = tuple(batch.y.shape[1:]), batch.x.shape[1]
    team.agree("the columns and dtype of x and the shape of y", (width, columns, batch.x.dtype, label_shape))
    counts, total_weight = team.collect(count), sum(team.collect(total_weight))
    if sum(counts) == 0:
        raise ValueError("x has no rows")
    if not 0 < total_weight < np.inf:
        raise ValueError("weights are all zero" if total_weight == 0 else "weights are too large: their sum overflows")
    device = batch.x.device if device is None else torch.empty(0, device=device).device
    resident = in_memory and device == batch.x.device
    return Rows(
        read=(lambda: map(Batch._make, _slices(batch))) if in_memory and not resident else read,
        resident=resident,
        count=sum(counts),
        first=sum(counts[: team.process]),
        total_weight=total_weight,
        label_mean=team.sum(torch.as_tensor(label_sum, device=device).reshape(-1)) / total_weight,
        label_shape=label_shape,
        examples=_spaced(team.gather(_spaced(torch.cat(examples)).to(device))),
        columns=columns,
        dtype=batch.x.dtype,
        device=device,
        team=team,
    )


def _open(x: Data, y: Data, weights: Data) -> tuple[Callable[[], Iterable[Batch]], Columns, bool]:
    """A reader of checked batches, the column names, and whether the rows are in memory."""
    if y is None:
        if hasattr(x, "shape") or not isinstance(x, Iterable):
            raise TypeError("y is missing: pass labels, or an iterable of (x, y) batches as x")
        if weights is not None:
            raise ValueError("weights of a stream belong in its batches: yield (x, y, weights)")
        return (*_spool(x), False)
    if isinstance(x, np.memmap):
        arrays = [part if hasattr(part, "shape") else np.asarray(part) for part in (x, y, weights) if part is not None]
        for name, part in zip(("y", "weights"), arrays[1:]):
            require_same_length(x, part, name)
        return lambda: _checked(_slices(arrays)), None, False
    batches = list(_checked([(x, y, weights)]))
    return lambda: batches, column_names(x), True


def _checked(batches: Iterable[Data], names: list[Columns] | None = None) -> Iterator[Batch]:
    """Each batch checked, and checked against the first, whose column names are appended to ``names``."""
    names, first, row = [] if names is None else names, None, 0
    for parts in batches:
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3) or np.isscalar(parts[0]):
            raise TypeError("without y, x must be an iterable of (x, y) or (x, y, weights) batches")
        if first is None:
            names.append(column_names(parts[0]))
            label_names = column_names(parts[1])
        require_same_order(*parts)
        x = as_features(parts[0], columns=names[0], width=first and first.x.shape[1], first_row=row)
        y = as_labels(parts[1], x, columns=label_names, first_row=row, widen=False)
        weights = as_weights(parts[2] if len(parts) == 3 else None, x, first_row=row)
        batch = Batch(x.detach(), y.detach(), weights.detach())
        first = first or batch
        more_outputs = len(column_names(parts[1]) or ()) > y.shape[-1]  # aligning by name would drop them
        if more_outputs or y.shape[1:] != first.y.shape[1:] or x.dtype != first.x.dtype:
            raise ValueError(f"the dtype of x or the number of outputs in y changes at row {row}")
        row += len(x)
        yield batch
    if first is None:
        raise ValueError("x has no rows: the iterable gave no batch")


def _label_sum(batch: Batch) -> Tensor:
    step = max(1, (_CACHED_VALUES if batch.y.is_cpu else _BATCH_VALUES) // batch.y.shape[1:].numel())
    first, *others = (weights @ y.double() for weights, y in zip(batch.weights.split(step), batch.y.split(step)))
    return sum(others, first)


def _slices(arrays: Data) -> Iterator[Data]:
    size = max(1, _BATCH_VALUES // sum(int(np.prod(array.shape[1:])) for array in arrays))
    for start in range(0, max(1, len(arrays[0])), size):
        yield tuple(array[start : start + size] for array in arrays)


def _spool(stream: Iterable[Data]) -> tuple[Callable[[], Iterable[Batch]], Columns]:
    """Copy a stream to a temporary file: solvers read many times, and a stream may run once, or differ each time."""
    file, stored = tempfile.TemporaryFile(), 0  # noqa: SIM115  # it lives as long as `read`

    def read() -> Iterator[Batch]:
        file.seek(0)
        for _ in range(stored):
            yield Batch(*(torch.from_numpy(np.load(file)).to(device) for _ in Batch._fields))

    weakref.finalize(read, file.close)
    names: list[Columns] = []
    for batch in _merged(_checked(stream, names)):
        device, stored = batch.x.device, stored + 1
        for part in batch:
            np.save(file, part.cpu().numpy())
    return read, names[0]


def _merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same rows in batches of a size that keeps solvers busy."""
    pending: list[Batch] = []
    values = 0
    for batch in batches:
        pending.append(Batch(*(part.clone() for part in batch)))  # a stream may reuse its buffers
        values += sum(part.numel() for part in batch)
        if values >= _BATCH_VALUES:
            yield _concatenate(pending)
            pending, values = [], 0
    if pending:
        yield _concatenate(pending)


def _concatenate(batches: Iterable[Batch]) -> Batch:
    return Batch(*map(torch.cat, zip(*batches)))


def _highest(parts: list[Tensor], size: int) -> list[Tensor]:
    """The rows of each part at the ``size`` highest values of the first."""
    order = parts[0].topk(min(size, len(parts[0]))).indices
    return [part[order] for part in parts]


def _spaced(x: Tensor) -> Tensor:
    return x[:: len(x) // 64 + 1].clone()
