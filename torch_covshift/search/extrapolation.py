"""Predictions beyond the source's range: the trend that carries on there, and how fast the doubt about it grows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.transforms import quantile_knots
from ..preprocessing.scaling import Scaling, standardise
from ..state import saved_as
from .effects import Predictor

_PROFILES = 1024  # rows times features
_MOST_PROFILE_ROWS = 32
_BLOCK_VALUES = 2**22
_PROOF_FOR_A_SLOPE = 2.5  # standard errors
_STRAIGHT = 0.3  # a feature is straight if its slopes deviate by less than this share of their mean
_LEAST_VARIANCE = 0.01  # of standardised rows in any direction
_TYPICAL = 0.3  # rows lose the trend below this ratio of their squared Euclidean to their Mahalanobis distance
_BEND = 5.0  # with this, the 90% interval for x^2 still covers at 6 deviations
_FARTHEST = 1e100  # standard deviations, whose square is still finite
_SAME_VALUE = 1e-6  # relative; above the rounding of float32


@saved_as("Trend")
@dataclass(frozen=True)
class Trend:
    """The slopes with which predictions go on where ``scaling`` clamps a feature."""

    scaling: Scaling  # of all d columns
    falling: Tensor  # (d, k) below the lower limit, for each standard deviation
    rising: Tensor  # (d, k) above the upper limit
    axes: Tensor  # (d, r): principal axes, scaled so that `_trust` can take the Mahalanobis distance from them

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, k), which is 0 within the limits."""
        excess = beyond(self.scaling, x)
        rise = excess.clamp_min(0) @ self.rising + excess.clamp_max(0) @ self.falling
        return rise * self._trust(self.scaling(x) + excess)[:, None]

    def _trust(self, rows: Tensor) -> Tensor:
        """Near 0 for a row that breaks the source's strong correlations, as one mistyped value does."""
        rows = rows / (1 + rows.detach().abs().amax(1, keepdim=True))
        plain = rows.square().sum(1)
        mahalanobis = plain / _LEAST_VARIANCE - (rows @ self.axes).square().sum(1)
        return (plain / (_TYPICAL * mahalanobis.clamp_min(torch.finfo(torch.float32).tiny))).clamp_max(1).square()


@saved_as("Reach")
@dataclass(frozen=True)
class Reach:
    """The source's range, and how doubtful a prediction is for each standard deviation past it."""

    scaling: Scaling  # of all d columns, with the range as its limits
    rates: Tensor  # (d,) in typical errors
    watched: Tensor  # (d,) bool: the features in which the target must keep within the range

    def variance(self, x: Tensor) -> Tensor:
        """(q,) in squared typical errors. It is infinite where a feature that the source holds constant differs."""
        scaling = self.scaling
        unseen = self.watched & (scaling.gain == 0) & ~x.double().isclose(scaling.low, _SAME_VALUE, 0)
        return (beyond(scaling, x).abs() @ self.rates).square().masked_fill(unseen.any(1), torch.inf)

    def distance(self, x: Tensor) -> Tensor:
        """(q,): the standard deviations by which a row passes the range, in its farthest watched feature."""
        return (beyond(self.scaling, x).abs() * self.watched).amax(1)


def beyond(scaling: Scaling, x: Tensor) -> Tensor:
    """(q, d): what ``scaling`` clamps off each value, in its units."""
    return ((x.double() - x.double().clamp(scaling.low, scaling.high)) * scaling.gain).clamp(-_FARTHEST, _FARTHEST)


def source_range(x: Tensor, limits: tuple[Tensor, Tensor], numbers: Tensor) -> Scaling:
    """The standard scaling of the ``numbers`` (d,), limited to the range of x (n, d) as far as ``limits`` pass it.

    Other features have no range to leave, and the gain 0.
    """
    low, high = (ends.double().clamp(*limits) for ends in x.aminmax(dim=0))
    plain = standardise(x, (low, high))
    return Scaling(
        plain.centre, plain.gain * numbers, low.where(numbers, -torch.inf), high.where(numbers, torch.inf), None
    )


class Slopes:
    """How a fit changes along each feature, from its values at the low end, the middle and the high end.

    x: (n, d) source rows in random order, in the user's units.
    box: their `source_range`.
    columns: (c,), the features to follow. The others have no slope.
    errors: (k,), the fit's typical error.
    count: the number of independent rows behind the fit.
    """

    def __init__(
        self, predict: Predictor, x: Tensor, box: Scaling, columns: Tensor, errors: Tensor, count: int
    ) -> None:
        self.x = x
        self.box = box
        self.errors = errors
        self.followed = torch.zeros_like(box.gain, dtype=torch.bool).index_fill_(0, columns, True)
        self.halves = errors.new_zeros(2, x.shape[1], len(errors))
        self.spread = torch.zeros_like(self.halves[0])
        if len(columns):
            secants = _secants(predict, x, box, columns)
            self.halves[:, columns] = secants.mean(2)
            self.spread[columns] = secants.std((0, 2), correction=0)
        mean = self.halves.mean(0)
        self.mean = mean.where(mean.abs() > _PROOF_FOR_A_SLOPE * errors / count**0.5, 0)
        self.straight = (self.spread < _STRAIGHT * self.mean.abs()).any(1)

    def trend(self, scaling: Scaling, wild: tuple[Tensor, Tensor]) -> Trend:
        """Slopes no steeper than the mean one, nor than that of their own half. ``wild`` ends, (d,) each, get none."""
        gentler = self.halves.abs().minimum(self.mean.abs()) * (self.halves.sign() + self.mean.sign()) / 2
        steadiness = 1 / (1 + (self.spread / self.mean).square()).nan_to_num(torch.inf)
        falling, rising = gentler * steadiness * ~torch.stack(wild)[:, :, None]
        _, sizes, axes = torch.linalg.svd(self.box(self.x) / len(self.x) ** 0.5, full_matrices=False)
        # Woodbury: (C + v I)^-1 = I / v - V diag(1 / v - 1 / (s^2 + v)) V'.
        axes = axes.T * (1 / _LEAST_VARIANCE - 1 / (sizes.square() + _LEAST_VARIANCE)).clamp_min(0).sqrt()
        return Trend(replace(scaling, gain=self.box.gain, kept=None), falling, rising, axes)

    def reach(self, idle: Tensor, ignored: Tensor) -> Reach:
        """Doubt grows by an error for each deviation, and more along a bend. ``idle`` features add only their slope."""
        bends, slopes = ((part / self.errors).nan_to_num(0, 0).amax(1) for part in (self.spread, self.mean.abs()))
        # Among very many features every row passes the range in a few, so those that were not followed share one error.
        unfollowed = (~self.followed & (self.box.gain > 0)).sum().clamp_min(1)
        rates = torch.where(idle, slopes, 1 + _BEND * bends).where(self.followed, unfollowed.double().rsqrt())
        return Reach(self.box, rates, ~(idle | ignored))


def _secants(predict: Predictor, x: Tensor, box: Scaling, columns: Tensor) -> Tensor:
    """(2, c, rows, k): the slope over the lower and the upper half of each feature, with the others as in some rows."""
    low, high = quantile_knots(x, 50)[:, [1, 49]].T.clamp(box.low, box.high)
    low, high = low.where(low < high, box.low), high.where(low < high, box.high)
    knots = torch.stack([low, (low + high) / 2, high])
    rows = x[: max(2, min(_MOST_PROFILE_ROWS, _PROFILES // len(columns)))].double()
    every = torch.arange(x.shape[1], device=x.device)
    values = []
    for part in columns.split(max(1, _BLOCK_VALUES // (3 * rows.numel()))):
        changed = torch.where((part[:, None] == every)[:, None], knots[:, None, None], rows)
        values.append(predict(changed.flatten(0, 2)).unflatten(0, changed.shape[:3]))
    steps = ((high - low) / 2 * box.gain)[columns]
    return torch.cat(values, 1).diff(dim=0) / steps.where(steps > 0, torch.inf)[:, None, None]
