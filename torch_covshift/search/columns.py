"""What a fit found of each of the user's columns, for its report."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..preprocessing.schema import Schema
from ..state import saved_as
from .shift import Shift


@saved_as("ColumnReport")
@dataclass(frozen=True)
class ColumnReport:
    """One of the user's columns.

    Attributes:
        name: the column's.
        kind: how it was read; "id", "text" and "empty" columns are left out.
        effect: the standard deviation of the predictions as it varies over the source and the other columns stay.
            It is in the labels' units, or in probability.
        shift: its `FeatureShift.distance`, from 0 to 1; NaN if it was not measured.
        unseen: the share of target rows with a level or a gap in it that the source lacks.
    """

    name: str
    kind: str
    effect: float
    shift: float
    unseen: float


def column_reports(schema: Schema, effects: Tensor, unseen: Tensor | None, shift: Shift) -> tuple[ColumnReport, ...]:
    """The greatest effect first, from `column_effects` (d, k) and the shares (d,) of unseen values."""
    distances = {each.name: each.distance for each in shift.diagnostics.features} if shift.diagnostics else {}
    shares = [0.0] * len(effects) if unseen is None else unseen.tolist()
    columns = (
        ColumnReport(column.name, column.kind, effect, distances.get(column.name, math.nan), share)
        for column, effect, share in zip(schema.columns, effects.mean(1).sqrt().tolist(), shares)
    )
    return tuple(sorted(columns, key=lambda column: -column.effect))
