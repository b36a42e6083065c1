"""Features and labels brought to unit scale, and labels back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.transforms import quantile_knots

_FEWEST_AT_A_CAP = 8


def _spread(values: Tensor) -> Tensor:
    """The standard deviation of each column, which is exactly 0 for a constant one and never overflows."""
    span = values.amax(0) - values.amin(0)
    return span * ((values - values[0]) / span.where(span > 0, 1)).std(0, correction=0)


@dataclass(frozen=True)
class Scaling:
    """(clamp(x, low, high) - centre) * gain, column by column, in float64."""

    centre: Tensor
    gain: Tensor
    low: Tensor
    high: Tensor
    kept: Tensor  # the columns that are passed on

    def __call__(self, x: Tensor) -> Tensor:
        return ((x.double().clamp(self.low, self.high) - self.centre) * self.gain)[:, self.kept]


def keep_units(x: Tensor) -> Scaling:
    zeros = x.new_zeros(x.shape[1], dtype=torch.float64)
    return Scaling(zeros, zeros + 1, zeros - torch.inf, zeros + torch.inf, torch.arange(len(zeros), device=x.device))


def standardise(x: Tensor, limits: tuple[Tensor, Tensor] | None = None) -> Scaling:
    """Mean 0 and variance 1 after clamping to ``limits``. Constant columns are dropped, but for one if all are."""
    plain = keep_units(x)
    low, high = limits or (plain.low, plain.high)
    clamped = x.double().clamp(low, high)
    spread = _spread(clamped)
    kept = spread.nonzero()[:, 0] if spread.any() else plain.kept[:1]
    return Scaling(clamped.mean(0), spread.reciprocal().where(spread > 0, 0), low, high, kept)


def plausible_range(x: Tensor, x_target: Tensor | None) -> tuple[Tensor, Tensor]:
    """Limits for each feature that pass the bulk of both samples but stop wild values."""
    source = quantile_knots(x, 100)
    target = source if x_target is None else quantile_knots(x_target, 100)
    return -_upper_limit(-source.flip(1), -target.flip(1)), _upper_limit(source, target)


def _upper_limit(source: Tensor, target: Tensor) -> Tensor:
    """From (d, 101) percentiles: the largest source value that is not wild, or a margin past either bulk."""
    bulk = source[:, 99] - source[:, 1]
    largest = source[:, 100].minimum(source[:, 99] + 10 * bulk.where(bulk > 0, torch.inf))
    return largest.maximum(source[:, 99].maximum(target[:, 99]) + bulk / 4)


def label_limits(y: Tensor) -> tuple[Tensor, Tensor]:
    """For each output, the least and the greatest label if rows pile up there, as at a cap or at 0; else infinite."""
    return -_cap(-y), _cap(y)


def _cap(y: Tensor) -> Tensor:
    top = y.amax(0)
    second = y.where(y < top, -torch.inf).amax(0)
    return top.where((y == top).sum(0) >= (2 * (y == second).sum(0)).clamp_min(_FEWEST_AT_A_CAP), torch.inf)


@dataclass(frozen=True)
class Link:
    """Labels as a model sees them: standardised, with ``root`` after a square root of their height above the least."""

    root: bool
    origin: Tensor  # (k,), as are the others
    unit: Tensor
    centre: Tensor
    spread: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        values = (y - self.origin) / self.unit.where(self.unit != 0, 1)
        return ((values.sqrt() if self.root else values) - self.centre) / self.spread

    def inverse(self, fitted: Tensor) -> Tensor:
        values = fitted * self.spread + self.centre
        return (values.clamp_min(0).square() if self.root else values) * self.unit + self.origin


def label_link(y: Tensor, root: bool = False) -> Link:
    """The link for labels (n, k)."""
    unit, zeros = _spread(y), torch.zeros_like(y[0])
    if not root:
        return Link(False, y.mean(0), unit, zeros, zeros + 1)
    origin = y.amin(0) - unit / 10
    roots = Link(True, origin, unit, zeros, zeros + 1)(y)
    spread = _spread(roots)
    return Link(True, origin, unit, roots.mean(0), spread.where(spread > 0, 1))
