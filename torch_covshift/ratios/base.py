"""What all estimated ratios share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..grouping import fingerprints
from ..inputs import Columns, Data, like_input
from ..preprocessing.scaling import Scaling
from ..runtime.precision import full_precision
from ..runtime.randomness import check_seed
from ..state import Model, saved_as
from .overlap import measure_overlap
from .reading import Ignore, read_rows, read_samples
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


class Ratio(Model[RatioFit]):
    """An estimate of q(x) / p(x) from a sample of each. Subclasses say how it is fitted."""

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
            source: (n, d) rows drawn from p.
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
            measure_overlap(reading.samples)[0].warn()
        function, values = self.estimate(reading.samples)
        keys = fingerprints(reading.source)[reading.weights > 0]
        keys, copies, counts = keys.unique(return_inverse=True, return_counts=True)
        means = totals(values[reading.places], copies, len(keys)) / counts
        self.state = RatioFit(reading.samples.units, function, keys, means, reading.columns, reading.used)
        return self

    @torch.no_grad()
    @full_precision()
    def forward(self, x: Data) -> Any:
        """q / p at rows (q, d), as (q,). A row of the fitted source gets its cross-fitted value."""
        state = self.state
        used = state.used or (True,) * len(state.units.gain)
        rows = read_rows(x, "x", state.columns, used).to(state.source_keys.device)
        keys = fingerprints(rows)
        places = torch.searchsorted(state.source_keys, keys).clamp_max(len(state.source_keys) - 1)
        ratios, unseen = state.source_ratios[places], (state.source_keys[places] != keys).nonzero()[:, 0]
        for part in blocks(unseen, rows.shape[1] + _TYPICAL_BASIS) if len(unseen) else ():
            ratios[part] = state.function(state.units(rows[part]))
        return like_input(ratios.to(rows.dtype), x)

    def estimate(self, samples: Samples) -> tuple[Function, Tensor]:
        """The ratio as a function of rows in common units, and its (n,) float64 values for the source rows."""
        raise NotImplementedError
