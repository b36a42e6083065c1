"""Rows as sums of float16 pieces, from which tensor cores find distances without cancellation.

|a|^2 + |b|^2 - 2 a . b loses the distance of nearby rows to the rounding of its large terms. So rows are measured in
units of 1/2048 of the largest norm, and cut into a whole number and a fraction. The whole numbers are exact in
float16, and every sum of their products is an integer below 2^24, exact in float32. Only the terms with a fraction in
them are rounded, and they are two thousand times smaller.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..entries import RadialEntries

_UNITS_IN_RADIUS = 2048
_TWO_PIECE_RADIUS = 3.0  # two pieces place a row within about 4e-8 of the radius
_THREE_PIECE_RADIUS = 16.0  # three leave about 1e-10 of its square in a squared distance


class Side(NamedTuple):
    rows: Tensor
    norms: Tensor | None = None

    def part(self, rows: slice) -> "Side":
        return Side(self.rows[rows], None if self.norms is None else self.norms[rows])


def piece_count(entries: RadialEntries) -> int:
    """How many pieces give float32 accuracy, or 0 if only subtraction does."""
    if entries.working_dtype == torch.float64 or not entries.profile.smooth or entries.radius > _THREE_PIECE_RADIUS:
        return 0
    return 2 if entries.radius <= _TWO_PIECE_RADIUS else 3


def unit_length(entries: RadialEntries) -> float:
    return (entries.radius or 1.0) / _UNITS_IN_RADIUS


def split_rows(rows: Tensor, count: int) -> Side:
    """From float64 rows (n, d) in units, the pieces (n, count, padded d) and -|row|^2 / 2 as (n, 2): whole and rest."""
    width = rows.shape[1]
    pieces = rows.new_zeros(len(rows), count, 16 if width <= 16 else width + -width % 32, dtype=torch.float16)
    kept = rows.round()
    pieces[:, 0, :width], whole = kept, kept.square().sum(1)
    for piece in pieces[:, 1:, :width].unbind(1):
        kept += piece.copy_(rows - kept)
    return Side(pieces, (torch.stack([whole, kept.square().sum(1) - whole], 1) / -2).float())
