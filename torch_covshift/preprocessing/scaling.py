"""Features brought to unit scale, in ways that a few wild values cannot upset."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.transforms import quantile_knots
from ..state import saved_as


def column_spread(values: Tensor) -> Tensor:
    """The standard deviation of each column, which is exactly 0 for a constant one and never overflows."""
    span = values.amax(0) - values.amin(0)
    shares = (values - values[0]).div_(span.where(span > 0, 1))
    return span * shares.sub_(shares.mean(0)).square_().mean(0).sqrt()  # `std` is slow along the rows


@saved_as("Scaling")
@dataclass(frozen=True)
class Scaling:
    """(clamp(x, low, high) - centre) * gain, column by column, in float64."""

    centre: Tensor
    gain: Tensor
    low: Tensor
    high: Tensor
    kept: Tensor | None  # the columns that are passed on; None for all

    def __call__(self, x: Tensor) -> Tensor:
        scaled = x.double().clamp(self.low, self.high).sub_(self.centre).mul_(self.gain)
        return scaled if self.kept is None else scaled[:, self.kept]


def keep_units(x: Tensor) -> Scaling:
    zeros = x.new_zeros(x.shape[1], dtype=torch.float64)
    return Scaling(zeros, zeros + 1, zeros - torch.inf, zeros + torch.inf, None)


def standardise(x: Tensor, limits: tuple[Tensor, Tensor] | None = None) -> Scaling:
    """Mean 0 and variance 1 after clamping to ``limits``. Constant columns are dropped, but for one if all are."""
    plain = keep_units(x)
    low, high = limits or (plain.low, plain.high)
    clamped = x.double().clamp(low, high)
    spread = column_spread(clamped)
    kept = spread.nonzero()[:, 0] if spread.any() else x.new_zeros(1, dtype=torch.long)
    return Scaling(clamped.mean(0), spread.reciprocal().where(spread > 0, 0), low, high, kept)


def plausible_range(x: Tensor, x_target: Tensor | None, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Limits (d,) for each feature that pass the bulk of both samples but stop wild values.

    A far value is no error if its label, in y (n, k), is far out too. The limits pass those rows.
    """
    source = quantile_knots(x, 100)
    target = source if x_target is None else quantile_knots(x_target, 100)
    low, high = -_upper_limit(-source.flip(1), -target.flip(1)), _upper_limit(source, target)
    if y is None:
        return low, high
    least, most = quantile_knots(y, 100)[:, [1, 99]].T
    bulk = most - least
    borne_out = x[(((y > most + bulk) | (y < least - bulk)) & (bulk > 0)).any(1)]
    return torch.cat([low[None], borne_out]).amin(0), torch.cat([high[None], borne_out]).amax(0)


def _upper_limit(source: Tensor, target: Tensor) -> Tensor:
    """From (d, 101) percentiles: the largest source value that is not wild, or a margin past either bulk."""
    bulk = source[:, 99] - source[:, 1]
    largest = source[:, 100].minimum(source[:, 99] + 10 * bulk.where(bulk > 0, torch.inf))
    return largest.maximum(source[:, 99].maximum(target[:, 99]) + bulk / 4)


def pooled_scaling(source: Tensor, target: Tensor) -> Scaling:
    """Median 0 and variance 1 over both samples, with limits that pass their tails. A constant column becomes 0."""
    (low, high), (target_low, target_high) = _tail_limits(source), _tail_limits(target)
    low, high = low.minimum(target_low), high.maximum(target_high)
    pooled = torch.cat([source, target]).clamp(low, high)
    # Not `median`, which CUDA refuses under torch.use_deterministic_algorithms.
    median = pooled.topk((len(pooled) + 1) // 2, 0, largest=False, sorted=False).values.amax(0)
    return replace(standardise(pooled), centre=median, low=low, high=high, kept=None)


def _tail_limits(x: Tensor) -> tuple[Tensor, Tensor]:
    """Half the width of the central 99% beyond its ends, or the whole range where that width is 0."""
    count = 1 + (len(x) + 150) // 200
    lowest, highest = (x.topk(count, 0, largest).values.double() for largest in (False, True))
    margin = (highest[-1] - lowest[-1]) / 2
    return (lowest[-1] - margin).where(margin > 0, lowest[0]), (highest[-1] + margin).where(margin > 0, highest[0])
