"""The ratio and the diagnosis for a one-call model, without the columns that would only get in their way."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import OverlapWarning
from ..inputs import Data, as_ratios, column_names
from ..ratios import Classifier, Diagnostics, Ratio, diagnose, truncate
from ..ratios.overlap import listed
from ..ratios.reading import Ignore, used_columns

RatioFunction = Callable[[Tensor], Data]


@dataclass(frozen=True)
class Shift:
    ratio: RatioFunction | None
    ratios: Tensor  # (N,) at the source rows as given, untruncated; ones without a ratio
    diagnostics: Diagnostics | None  # None without target rows
    names: tuple[str, ...]  # of all d columns
    ignored: Tensor  # (d,) bool: the columns that the user left out
    idle: Tensor  # (d,) bool: those left out because they lack overlap and the fit hardly uses them

    @property
    def truncated(self) -> Tensor:
        return truncate(self.ratios)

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
                stacklevel=3,
            )


class ShiftEstimator:
    """Estimates the shift between source and target. Making it checks the arguments, and does no long work.

    x, x_target: as the user gave them, for the names of their columns; x_target may be None.
    rows: (N, d), x as a checked tensor.
    weights, groups: (N,) or None.
    ratio: the user's estimator or function, or None for `Classifier`.
    """

    def __init__(
        self,
        x: Data,
        x_target: Data,
        rows: Tensor,
        weights: Tensor | None,
        groups: Tensor | None,
        ratio: RatioFunction | None,
        ignore: Ignore,
        seed: int,
    ) -> None:
        columns = column_names(x)
        if isinstance(ratio, Ratio) and ratio.fitted and columns and ratio.state.columns not in (None, columns):
            raise ValueError(f"ratio was fitted on the columns {ratio.state.columns}, but x has {columns}")
        self.x = x
        self.x_target = x_target
        self.groups = groups
        self.rows = rows
        self.weights = weights
        self.names = columns or tuple(f"column {index}" for index in range(rows.shape[1]))
        self.ignored = ~torch.tensor(used_columns(ignore, columns, rows.shape[1]), device=rows.device)
        self.has_target = x_target is not None
        self.ratio = Classifier(seed=seed) if ratio is None else ratio
        self.must_fit = isinstance(self.ratio, Ratio) and not self.ratio.fitted

    @property
    def has_ratio(self) -> bool:
        return self.has_target or not self.must_fit

    def estimate(self, idle_among: Callable[[list[int]], list[int]]) -> Shift:
        """``idle_among`` picks, from the numbers of some columns, those that the fit hardly uses."""
        shift = self._without(torch.zeros_like(self.ignored))
        if shift.diagnostics is None or not (self.must_fit and shift.diagnostics.without_overlap):
            return shift
        idle = torch.zeros_like(self.ignored)
        for column in idle_among([self.names.index(name) for name in shift.diagnostics.without_overlap]):
            idle[column] = True
        return self._without(idle) if idle.any() and not (idle | self.ignored).all() else shift

    def with_groups(self, shift: Shift, groups: Tensor | None) -> Shift:
        """Diagnosed anew if it shows poor overlap and ``groups`` (N,) were found since: new units are no gap."""
        if groups is None or shift.diagnostics is None or not shift.diagnostics.poor_overlap:
            return shift
        return self._diagnosed(shift, groups)

    def _without(self, idle: Tensor) -> Shift:
        ratio = self.ratio if self.has_ratio else None
        if isinstance(ratio, Ratio):
            ratio = copy.deepcopy(ratio).to(self.rows.device)
            if self.must_fit:
                ratio.fit(weights=self.weights, groups=self.groups, check_overlap=False, **self._samples(idle))
        ratios = ratios_at(ratio, self.rows)
        if ratios.isinf().any():
            raise ValueError(f"ratio is infinite at row {int(ratios.isinf().nonzero()[0])} of x")
        shift = Shift(ratio, ratios, None, self.names, self.ignored, idle)
        return self._diagnosed(shift, self.groups) if self.has_target else shift

    def _diagnosed(self, shift: Shift, groups: Tensor | None) -> Shift:
        found = diagnose(weights=shift.ratios, source_weights=self.weights, groups=groups, **self._samples(shift.idle))
        return replace(shift, diagnostics=found)

    def _samples(self, idle: Tensor) -> dict[str, Any]:
        return {"source": self.x, "target": self.x_target, "ignore": (idle | self.ignored).nonzero()[:, 0].tolist()}


def ratios_at(ratio: RatioFunction | None, rows: Tensor) -> Tensor:
    """(q,) in float64, for rows (q, d) in the user's units; ones without a ratio."""
    if ratio is None:
        return rows.new_ones(len(rows), dtype=torch.float64)
    values = as_ratios(ratio(rows), "ratio").detach().to(rows.device, torch.float64, copy=True).reshape(-1)
    if len(values) != len(rows):
        raise ValueError(f"ratio must give one value for each of {len(rows)} rows, not {len(values)}")
    return values
