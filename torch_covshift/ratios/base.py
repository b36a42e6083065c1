"""What all estimated ratios share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..grouping import fingerprints
from ..inputs import Columns, Data, like_input
from ..preprocessing.scaling import Scaling
from ..preprocessing.schema import Schema
from ..queries import row_wise
from ..runtime.precision import full_precision
from ..runtime.randomness import check_seed
from ..state import Model, saved_as
from .features import Features
from .reading import Ignore, Reading, read_samples, used_cells
from .samples import Samples, blocks, totals

Function = Callable[[Tensor], Tensor]  # rows in common units to ratios; a dataclass, so that it can be saved

_TYPICAL_BASIS = 256


@saved_as("RatioFit")
@dataclass(frozen=True)
class RatioFit:
    units: Scaling
    function: Function
    source_keys: Tensor  # the sorted fingerprints of the distinct source rows
    source_ratios: Tensor  # their values, averaged over copies
    columns: Columns
    used: tuple[bool, ...] | None = None  # for each column, whether it takes part; None for all
    schema: Schema | None = None  # None in a fit that was saved without one, whose columns are all numbers
    features: Features | None = None  # None for numbers without gaps


class Ratio(Model[RatioFit]):
    """An estimate of q(x) / p(x) from a sample of each. Subclasses say how it is fitted.

    Args:
        seed: one seed gives one fit.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = check_seed(seed)

    @torch.no_grad()
    @full_precision()
    def fit(
        self,
        *,
        source: Data,
        target: Data,
        weights: Data = None,
        groups: Data = None,
        target_groups: Data = None,
        ignore: Ignore = (),
        check_overlap: bool = True,
    ) -> Self:
        """Fit q / p to a sample of each, on the device of the source.

        Args:
            source: (n, d) rows drawn from p, which may be a raw table with categories, dates and gaps.
            target: (m, d) rows drawn from q.
            weights: (n,) survey weights on any scale; ones by default. p is then the weighted source, so a source row
                stands for the target with weight ``weights * ratio(source)``.
            groups: (n,) labels of any type. Rows of one group are held out together, and are no independent evidence
                of a shift. By default, copies and clusters are looked for in the rows themselves.
            target_groups: (m,), the same for the target.
            ignore: the names or positions of columns that take no part; none by default.
            check_overlap: whether to give an `OverlapWarning` if much of the target lies where the source has no rows.
        """
        reading = read_samples(source, target, weights, groups, target_groups, ignore)
        if check_overlap:
            reading.overlap.warn()
        return self.fit_reading(reading)

    @torch.no_grad()
    @full_precision()
    def fit_reading(self, reading: Reading) -> Self:
        """`fit` without the check of overlap, for samples that are already read.

        Args:
            reading: from `read_samples` or `read_cells`, which the diagnostics can share.
        """
        function, values = self.estimate(reading.samples)
        keys = fingerprints(reading.source)[reading.weights > 0]
        keys, copies, counts = keys.unique(return_inverse=True, return_counts=True)
        means = totals(values[reading.places], copies, len(keys)) / counts
        units, schema = reading.samples.units, reading.schema
        self.state = RatioFit(units, function, keys, means, schema.names, reading.used, schema, reading.features)
        return self

    @property
    def schema(self) -> Schema:
        """How the fit reads a table."""
        state = self.state
        return state.schema or Schema.of_numbers(state.columns, len(state.used or state.units.gain), state.used or ())

    def forward(self, x: Data) -> Any:
        """q / p at some rows, as (q,). A row of the fitted source gets its cross-fitted value.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        schema, rows = self.schema, x.detach() if isinstance(x, Tensor) else x
        return like_input(row_wise(lambda rows: self.at_cells(schema(rows)), rows, len(schema.columns)), x)

    @torch.no_grad()
    @full_precision()
    def at_cells(self, cells: Tensor) -> Tensor:
        """q / p, as (q,) on the model's device, at rows that are already read.

        Args:
            cells: (q, d), from `schema`.
        """
        state = self.state
        rows = used_cells(cells, state.used or ()).to(state.source_keys.device)
        keys = fingerprints(rows)
        places = torch.searchsorted(state.source_keys, keys).clamp_max(len(state.source_keys) - 1)
        ratios, unseen = state.source_ratios[places], (state.source_keys[places] != keys).nonzero()[:, 0]
        for part in blocks(unseen, len(state.units.gain) + _TYPICAL_BASIS) if len(unseen) else ():
            features = rows[part] if state.features is None else state.features(rows[part])
            ratios[part] = state.function(state.units(features).nan_to_num_(0))  # a gap is at the median
        return ratios.to(rows.dtype)

    def estimate(self, samples: Samples) -> tuple[Function, Tensor]:
        """The ratio as a function of rows in common units, and its (n,) float64 values for the source rows.

        Args:
            samples: the features of both, with their weights, groups and units.
        """
        raise NotImplementedError
