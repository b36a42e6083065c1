"""A source and a target as the user gave them, read and checked once."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ..inputs import Data, as_groups, as_weights
from .schema import Schema


@dataclass(frozen=True)
class Tables:
    x: Data
    x_target: Data  # None if there is no target
    schema: Schema
    cells: Tensor  # (N, d)
    target_cells: Tensor | None  # (m, d), on the same device
    weights: Tensor  # (N,)
    groups: Tensor | None  # (N,) codes, if any were given

    @classmethod
    def read(cls, x: Data, x_target: Data, weights: Data, groups: Data) -> Self:
        schema = Schema.of(x, x_target)
        cells = schema(x).detach()
        if len(cells) < 2:
            raise ValueError(f"x needs at least 2 rows, but has {len(cells)}")
        mass = as_weights(weights, cells).detach()
        if not mass.any():
            raise ValueError("weights are all zero")
        if not mass.all():
            schema = Schema.of(x, x_target, mass > 0)
            cells = schema(x).detach()
        target = None if x_target is None else schema(x_target, "x_target").detach().to(cells.device)
        if target is not None and len(target) == 0:
            raise ValueError("x_target has no rows")
        return cls(x, x_target, schema, cells, target, mass, None if groups is None else as_groups(groups, cells))
