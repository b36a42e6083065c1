"""Points at which a solver watches its predictions, and what their errors are relative to."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..linalg.sorting import sorted_columns
from ..rows import Rows
from ..runtime.randomness import random_stream

_COUNT = 64  # of each kind: the root mean square of so many is right to about a tenth
SMALL_FIT = 400  # rows: so many probes would add a third to its time, so it gets a third of them
_OFF_DATA_STEP = 1 / 3  # of the distance between two random rows
_MISFITS_IN_YARDSTICK = 10  # in median absolute training errors: more than the spread of all but very clean labels
_LEAST_YARDSTICK = 1e-2  # of the spread of the predictions, for labels that have no noise
_LEAST_TARGET_YARDSTICK = 1e-3  # the same, for a target on which they hardly vary
_CONSTANT = 1e-9  # of the size of the predictions: a smaller spread is their rounding


class LabelledSample(NamedTuple):
    """A few evenly spaced rows of each process's first batch."""

    x: Tensor  # (l, d)
    y: Tensor  # (l, k)
    places: Tensor  # (l,): their numbers among all rows

    @classmethod
    def of(cls, rows: Rows) -> Self:
        x, y, _ = next(rows.as_given())
        places = spaced(len(x), _COUNT if rows.count > SMALL_FIT else _COUNT // 3, x.device)
        return cls(*(rows.team.gather(part) for part in (x[places], y[places].double(), places + rows.first)))


@dataclass(frozen=True)
class Probes:
    """Labelled rows, then as many moved off the data, where errors are larger, then any rows of the target."""

    points: Tensor  # (., d)
    places: Tensor  # (l,): the numbers of the labelled rows
    labels: Tensor  # (l, k)
    centred: bool  # whether an intercept makes up for any constant

    @classmethod
    def of(cls, rows: Rows, sample: LabelledSample, target: Tensor | None, centred: bool) -> Self:
        x = sample.x
        picks = torch.from_numpy(_picks(len(rows.examples), len(x))).to(x.device)
        tame = _without_outliers(torch.cat([x, rows.examples[picks]]), rows.examples)
        moved, towards, away = tame[len(x) :].chunk(3)
        points = [tame[: len(x)], moved + _OFF_DATA_STEP * (towards - away)]
        if target is not None:
            target = rows.team.gather(target[spaced(len(target), _COUNT, x.device)].to(x.dtype))
            points.append(_without_outliers(target, target) if len(target) else target)
        return cls(torch.cat(points), sample.places, sample.y, centred)

    @property
    def target(self) -> Tensor | None:
        """The points that are rows of the target, if there are any."""
        points = self.points[2 * len(self.labels) :]
        return points.clone() if len(points) else None

    def relabelled(self, labels: Tensor) -> Self:
        """For other labels (n, k) of the same rows."""
        return replace(self, labels=labels[self.places])

    def relative_error(self, predictions: Tensor, errors: Tensor, columns: Tensor | None = None) -> Tensor:
        """(c,): the root mean square of ``errors`` (., c) in ``predictions`` (., c) at the points, over a yardstick.

        The yardstick is the spread of the predictions. Under a strong trend that would hide errors as large as all the
        detail in one place, so it is cut to a few training errors, and on the target to the spread there. ``columns``
        says which of the p k fits these are, if not all. Neither argument needs its intercept.
        """
        count, source = len(self.labels), 2 * len(self.labels)
        # A user's kernel may be undefined off the data.
        predictions, errors = predictions.nan_to_num(0, 0, 0), errors.nan_to_num(0, 0, 0)
        errors = errors - errors[:count].mean(0) if self.centred else errors
        spread, yardstick = self._scales(predictions, columns)
        error = _size(errors[:source]) / yardstick
        if len(errors) == source:
            return error
        return error.maximum(_size(errors[source:]) / self._on_target(predictions[source:], spread, yardstick))

    def yardsticks(self, predictions: Tensor, on_target: Tensor) -> tuple[Tensor, Tensor]:
        """(p k,) each: what errors are relative to away from the target, and on it, given the predictions there."""
        spread, yardstick = self._scales(predictions, None)
        return yardstick, self._on_target(on_target, spread, yardstick)

    def _on_target(self, predictions: Tensor, spread: Tensor, yardstick: Tensor) -> Tensor:
        if len(predictions) < 2:
            return yardstick
        return self._spread(predictions).clamp(_LEAST_TARGET_YARDSTICK * spread, spread)

    def _scales(self, predictions: Tensor, columns: Tensor | None) -> tuple[Tensor, Tensor]:
        """The spread of the predictions, and the yardstick."""
        count, source = len(self.labels), 2 * len(self.labels)
        columns = torch.arange(predictions.shape[1], device=predictions.device) if columns is None else columns
        misfits = self.labels[:, columns % self.labels.shape[1]] - predictions[:count]
        misfits = misfits - column_median(misfits) if self.centred else misfits
        spread = self._spread(predictions[:source]) + _CONSTANT * _size(predictions[:source])
        return spread, (_MISFITS_IN_YARDSTICK * column_median(misfits.abs())).clamp(_LEAST_YARDSTICK * spread, spread)

    def _spread(self, predictions: Tensor) -> Tensor:
        return _size(predictions - predictions.mean(0) if self.centred else predictions)


def _without_outliers(x: Tensor, typical: Tensor) -> Tensor:
    """Clamped to twice the width of the central 90% of the ``typical`` rows beyond its ends.

    Under a polynomial or linear term, one wild row's prediction would hide the errors at all others.
    """
    ordered, tail = sorted_columns(typical), round(len(typical) / 20)
    low, high = ordered[tail], ordered[-1 - tail]
    return x.clamp(low - 2 * (high - low), high + 2 * (high - low))


@lru_cache(64)
def _picks(among: int, count: int) -> np.ndarray:
    return random_stream(0, "probes").integers(among, size=3 * count)


def spaced(length: int, most: int, device: torch.device) -> Tensor:
    return torch.arange(0, length, length // most + 1, device=device)


def _size(values: Tensor) -> Tensor:
    return values.norm(dim=0) / len(values) ** 0.5


def column_median(values: Tensor) -> Tensor:
    # Not `median`, which CUDA refuses under torch.use_deterministic_algorithms.
    return values.sort(0).values[len(values) // 2]
