"""A source and a target as the user gave them, read and checked once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..inputs import Data, as_groups, as_weights, require_same_order, usable_weights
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
    target_weights: Tensor | None = None  # (m,), likewise
    target_groups: Tensor | None = None  # (m,) codes, likewise

    @classmethod
    def read(
        cls,
        x: Data,
        x_target: Data,
        weights: Data,
        groups: Data,
        *,
        used: Sequence[bool] = (),
        names: tuple[str, str, str] = ("x", "x_target", "weights"),
        fewest: int = 2,
    ) -> Self:
        """``used`` is as in `Schema.of`, and ``names`` are for messages. The source needs ``fewest`` rows."""
        name, target_name, weights_name = names
        schema = Schema.of(x, x_target, used=used, names=(name, target_name))
        cells = schema(x, name).detach()
        if len(cells) < fewest:
            fault = f"needs at least {fewest} rows, but has {len(cells)}" if fewest > 1 else "has no rows"
            raise ValueError(f"{name} {fault}")
        mass = usable_weights(weights, cells, weights_name)
        if not mass.all():
            schema = Schema.of(x, x_target, mass > 0, used=used, names=(name, target_name))
            cells = schema(x, name).detach()
        target = None if x_target is None else schema(x_target, target_name).detach().to(cells.device)
        if target is not None and len(target) == 0:
            raise ValueError(f"{target_name} has no rows")
        return cls(x, x_target, schema, cells, target, mass, None if groups is None else as_groups(groups, cells))

    def with_target_design(self, weights: Data, groups: Data) -> Self:
        """With the target's survey weights (m,) and groups (m,), either of which may be None."""
        if weights is None and groups is None:
            return self
        if self.target_cells is None:
            raise ValueError("target_weights and target_groups need x_target")
        require_same_order(self.x_target, weights, groups)
        mass = usable_weights(weights, self.target_cells, "target_weights")
        codes = None if groups is None else as_groups(groups, self.target_cells, "target_groups")
        return replace(self, target_weights=mass, target_groups=codes)

    def present_target(self) -> tuple[Tensor, Tensor]:
        """The numbers of the target rows whose weight is not 0, and their weights."""
        assert self.target_cells is not None
        weights = as_weights(self.target_weights, self.target_cells)
        rows = weights.nonzero()[:, 0]
        return rows, weights[rows]

    def present_cells(self) -> Tensor:
        """The cells of those rows."""
        assert self.target_cells is not None
        return self.target_cells if self.target_weights is None else self.target_cells[self.target_weights > 0]
