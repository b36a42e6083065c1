"""What all estimated ratios share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..inputs import Columns, Data, as_features, fingerprints, like_input
from ..preprocessing.scaling import Scaling
from ..runtime.precision import full_precision
from ..runtime.randomness import check_seed
from ..state import Model, saved_as
from .overlap import measure_overlap
from .samples import Samples, as_samples, blocks, common_units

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


class Ratio(Model[RatioFit]):
    """An estimate of q(x) / p(x) from a sample of each. Subclasses say how it is fitted."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = check_seed(seed)

    @torch.no_grad()
    @full_precision()
    def fit(self, *, source: Data, target: Data, check_overlap: bool = True) -> Self:
        """Fit to source rows (n, d) and target rows (m, d), on the device of the source.

        ``check_overlap`` gives an `OverlapWarning` if much of the target lies where the source has no rows.
        """
        samples = as_samples(source, target)
        units = common_units(samples)
        if check_overlap:
            measure_overlap(samples, units).warn()
        function, values = self.estimate(samples, units)
        keys, copies, counts = fingerprints(as_features(source)).unique(return_inverse=True, return_counts=True)
        means = values.new_zeros(len(keys)).index_put_((copies,), values, accumulate=True) / counts
        self.state = RatioFit(units, function, keys, means, samples.columns)
        return self

    @torch.no_grad()
    @full_precision()
    def forward(self, x: Data) -> Any:
        """q / p at rows (q, d), as (q,). A row of the fitted source gets its cross-fitted value."""
        state = self.state
        rows = as_features(x, columns=state.columns, width=len(state.units.gain)).to(state.source_keys.device)
        keys = fingerprints(rows)
        places = torch.searchsorted(state.source_keys, keys).clamp_max(len(state.source_keys) - 1)
        ratios, unseen = state.source_ratios[places], (state.source_keys[places] != keys).nonzero()[:, 0]
        for part in blocks(unseen, rows.shape[1] + _TYPICAL_BASIS) if len(unseen) else ():
            ratios[part] = state.function(state.units(rows[part]))
        return like_input(ratios.to(rows.dtype), x)

    def estimate(self, samples: Samples, units: Scaling) -> tuple[Function, Tensor]:
        """The ratio as a function of rows in ``units``, and its (n,) float64 values for the source rows."""
        raise NotImplementedError
