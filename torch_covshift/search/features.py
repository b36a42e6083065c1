"""The rows that a one-call model's kernels see, made from a table's cells without its labels."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..preprocessing.encoding import Encoding
from ..preprocessing.scaling import Scaling
from ..preprocessing.schema import Schema
from ..runtime.randomness import random_stream
from ..state import saved_as

MOST_AXES = 12  # for the levels of one category

# With these gains, two rows differ about as much in a column of any kind as in a standardised number.
_GAINS = {"gap": 2**0.5, "level": 2**0.5, "cycle": 1.0, "indicator": 1.0, "point": 1.0, "code": 1.0}


@saved_as("KernelFeatures")
@dataclass(frozen=True)
class KernelFeatures:
    """Cells (n, d) to rows (n, p): the features of ``encoding``, then a point for each category, then codes.

    Each level is a point on the unit sphere, and a new level is the origin. A few levels have an axis each. Many share
    `MOST_AXES`, so that they stand only about equally far apart, and their code lets a kernel tell each exactly.
    """

    encoding: Encoding
    placed: tuple[int, ...]  # which of the encoding's level columns have points
    points: tuple[Tensor, ...]  # (levels + 1, axes) for each of those; the last row is for a new level
    coded: tuple[int, ...]  # which of them have a code: those with many levels, and ordered ones

    @classmethod
    def of(cls, schema: Schema, cells: Tensor, weights: Tensor, codes: bool, seed: int) -> Self:
        """From the source's cells (n, d) and weights (n,). ``codes`` says whether the kernel knows what codes are."""
        encoding = Encoding.of(schema, cells, weights, most_levels=0)
        if not (encoding.roles or len(encoding.level_owners)):  # only constant categories, but a kernel needs a feature
            encoding = replace(encoding, level_owners=encoding.sizes.nonzero()[0])
        counts = encoding.level_counts.tolist()
        ordered = [schema.columns[owner].kind == "ordered" for owner in encoding.level_owners.tolist()]
        unordered = (index for index in range(len(counts)) if not ordered[index])
        placed = tuple(sorted(unordered, key=lambda index: counts[index] > MOST_AXES))
        points = tuple(_points(counts[index], seed).to(cells.device) for index in placed)
        coded = tuple(index for index, count in enumerate(counts) if codes and (ordered[index] or count > MOST_AXES))
        return cls(encoding, placed, points, coded)

    def __call__(self, cells: Tensor) -> Tensor:
        """Differentiable in the cells. Numbers without gaps are returned as they are."""
        rows = self.encoding(cells)
        if not (self.placed or self.coded):
            return rows
        levels = self.encoding.levels(cells)
        points = [table[levels[:, index]] for index, table in zip(self.placed, self.points)]
        return torch.cat([rows.double(), *points, levels[:, list(self.coded)].double()], 1)

    @property
    def roles(self) -> tuple[str, ...]:
        """(p,): the encoding's, then "indicator" for a level's own axis, "point" for a shared one, and "code"."""
        kinds = ["point" if len(table) > MOST_AXES + 1 else "indicator" for table in self.points for _ in table.T]
        return (*self.encoding.roles, *kinds, *["code"] * len(self.coded))

    @property
    def owners(self) -> Tensor:
        """(p,): the column that each feature comes from."""
        repeated = [index for index, table in zip(self.placed, self.points) for _ in range(table.shape[1])]
        return torch.cat([self.encoding.owners, self.encoding.level_owners[[*repeated, *self.coded]]])

    def moved_columns(self, schema: Schema) -> list[str]:
        """The names of the columns that are not just one number each; none if the features are the columns in order."""
        owners = self.owners.tolist()
        if owners == list(range(len(schema.columns))):
            return []
        others = {owner for owner, role in zip(owners, self.roles) if role != "number"}
        return [column.name for j, column in enumerate(schema.columns) if j in others or j not in owners]

    def have_role(self, *roles: str) -> Tensor:
        """(p,) bool."""
        return torch.tensor([role in roles for role in self.roles], device=self.encoding.owners.device)

    def for_numbers_only(self, scaling: Scaling) -> Scaling:
        """``scaling`` for the numbers. Other features have no outliers and a size of their own. Codes stay whole."""
        numbers = self.have_role("number")
        gains = scaling.gain.new_tensor([_GAINS.get(role, 0.0) for role in self.roles])
        return replace(
            scaling,
            centre=scaling.centre.masked_fill(self.have_role("code"), 0),
            gain=scaling.gain.where(numbers, gains * (scaling.gain > 0)),
            low=scaling.low.where(numbers, -torch.inf),
            high=scaling.high.where(numbers, torch.inf),
        )


def _points(count: int, seed: int) -> Tensor:
    if count <= MOST_AXES:
        return torch.eye(count + 1, count, dtype=torch.float64, device="cpu")
    draws = random_stream(seed, "levels").standard_normal((count, MOST_AXES))
    spread = torch.linalg.qr(torch.from_numpy(draws)).Q  # orthogonal axes keep the points as far apart as may be
    return torch.nn.functional.pad(spread / spread.norm(dim=1, keepdim=True), (0, 0, 0, 1))
