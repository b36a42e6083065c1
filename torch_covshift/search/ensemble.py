"""The fitted average of several kernels, and how wide its intervals should be from row to row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..preprocessing.labels import label_link
from ..preprocessing.scaling import Scaling
from ..selection.likelihood import NoiseModel
from ..selection.stacking import stacking_shares
from ..state import saved_as
from .candidates import Member, Weighting
from .extrapolation import Reach, Trend
from .trials import Gauge

_QUERY_ROWS = 2**15  # at a time, as the kernels' transforms widen each row
_FADE = 0.25  # standard deviations, of a feature and of the labels, over which the root's share is lost
_FARTHEST_SUPPORTED = 1.0  # standard deviations past the source's range
_LEVEL_STEPS = 8


@saved_as("Ensemble")
@dataclass(frozen=True)
class Ensemble:
    """clamp(sum_j share_j member_j(x) + level sqrt(noise(x)) + trend(x), limits), for x in the user's units."""

    scaling: Scaling
    members: tuple[Member, ...]
    noise: NoiseModel
    weighting: Weighting
    limits: tuple[Tensor, Tensor] | None = None  # the labels' floor and cap, (k,) each
    level: Tensor | None = None  # (k,)
    trend: Trend | None = None
    label_range: tuple[Tensor, Tensor] | None = None  # (k,) each
    reach: Reach | None = None
    gauge: Gauge | None = None
    most_doubt: float = torch.inf  # of a supported row, over its noise variance

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, k) in float64."""
        parts = [x] if torch.compiler.is_exporting() else x.split(_QUERY_ROWS)
        return self.limited(torch.cat([self.unlimited(part) for part in parts]))

    def limited(self, values: Tensor) -> Tensor:
        return values.clamp(*self.limits) if self.limits else values

    def unlimited(self, x: Tensor) -> Tensor:
        rows = self.scaling(x)
        mean = self._average(x, rows)
        if self.level is not None:
            mean = mean + self.level * self.noise(rows).sqrt()[:, None]
        return mean if self.trend is None else mean + self.trend(x)

    def interval(self, x: Tensor, quantiles: Tensor, least_doubts: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction -+ quantiles (q, k) * sqrt(noise + doubt). Finite ends stop at the limits.

        ``least_doubts`` (q,) are a floor under the gauge's, which may or may not have seen their cause.
        """
        noise, doubt = self._variances(x, least_doubts)
        radius = (quantiles * (noise + doubt).sqrt()[:, None]).nan_to_num(torch.inf, torch.inf)
        middle = self(x)
        low, high = (self.limited(end).where(radius.isfinite(), end) for end in (middle - radius, middle + radius))
        return low, high

    def is_near(self, x: Tensor) -> Tensor:
        """(q,) bool: whether a row is about as near to the source as the held-out rows were."""
        noise, doubt = self._variances(x, x.new_zeros(()))
        return (doubt <= self.most_doubt * noise) & self.is_in_range(x)

    def is_in_range(self, x: Tensor) -> Tensor:
        """(q,) bool: whether no feature is far past the source's range."""
        bounded = ~self.is_unbounded(x)
        return bounded if self.reach is None else bounded & (self.reach.distance(x) <= _FARTHEST_SUPPORTED)

    def remoteness(self, x: Tensor) -> Tensor:
        """(q,): 0 for a row that `is_in_range`, and rising smoothly to 1 far from the source."""
        assert self.reach is not None
        excess = (self.reach.distance(x) - _FARTHEST_SUPPORTED).clamp_min(0)
        return (1 - 1 / (1 + excess.square())).masked_fill(self.is_unbounded(x), 1)

    def is_unbounded(self, x: Tensor) -> Tensor:
        """(q,) bool: whether the doubt is infinite."""
        return x.new_zeros(len(x), dtype=torch.bool) if self.reach is None else self.reach.variance(x).isinf()

    def _variances(self, x: Tensor, least_doubts: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.scaling(x)
        noise = self.noise(rows)
        if self.gauge is None or self.reach is None:
            return noise, torch.zeros_like(noise)
        return noise, self.gauge(rows).maximum(least_doubts) + self.reach.variance(x)

    def _average(self, x: Tensor, rows: Tensor) -> Tensor:
        """Beyond the source a line in the root is a parabola. So the root gives way where labels leave their range."""
        used = [each for each in self.members if each.choice.share]
        parts = torch.stack([each.choice.share * each(rows) for each in used])
        mean = parts.sum(0)
        if self.label_range is None or self.reach is None or not used[-1].link.root:
            return mean
        plain_share = sum(each.choice.share for each in used[:-1])
        plain = parts[:-1].sum(0) / plain_share if plain_share else self.members[0](rows)
        unit = used[-1].link.unit
        outside = (plain - plain.clamp(*self.label_range)).abs() / unit.where(unit > 0, 1)
        fade = (outside / _FADE).clamp_max(1) * (self.reach.distance(x) / _FADE).clamp_max(1)[:, None]
        return mean.lerp(plain, fade)


def stack(
    members: Sequence[Member], residuals: Tensor, y: Tensor, mass: Tensor, target: Tensor
) -> tuple[tuple[Member, ...], Tensor]:
    """The members with their shares, and the residuals of their average. Every output counts alike.

    residuals: (members, h, k), held out, at rows that count for the target by ``mass`` (h,).
    y: (n, k), for the labels' scale.
    target: (m, d), as the members see them.
    """
    standard = label_link(y)
    on_target = torch.stack([standard(member(target)) for member in members])
    # The root of the mass gives up a little of the target for much less variance.
    shares = stacking_shares(standard(residuals + standard.origin), mass.sqrt(), on_target)
    shared = (replace(each, choice=replace(each.choice, share=share)) for each, share in zip(members, shares.tolist()))
    return tuple(shared), torch.tensordot(shares, residuals, 1)


def mean_level(ensemble: Ensemble, x: Tensor, y: Tensor, weights: Tensor, sample: Tensor) -> Tensor:
    """(k,): the level at which the weighted mean prediction at rows x (n, d) is that of the labels y (n, k).

    Discounting noisy rows lowers the mean of skewed labels, whose large values are the noisy ones. So each row
    moves in proportion to its noise. The fit is evaluated at the rows ``sample`` only.
    """
    fitted, labels = ensemble.unlimited(x[sample]), y[sample]
    scale = ensemble.noise(ensemble.scaling(x[sample])).sqrt()[:, None]
    shares = weights[sample] / weights[sample].sum()
    # What the sample's labels are off by, its predictions are off by too, as far as they follow the labels.
    centred = labels - shares @ labels
    slope = ((shares @ (centred * (fitted - shares @ fitted))) / (shares @ centred.square())).nan_to_num(0, 0, 0)
    mean = weights @ y / weights.sum()
    goal = mean + slope * (shares @ labels - mean)
    level = torch.zeros_like(goal)
    for _ in range(_LEVEL_STEPS):  # more than one, as rows at a limit do not move
        level += (goal - shares @ ensemble.limited(fitted + level * scale)) / (shares @ scale)
    return level
