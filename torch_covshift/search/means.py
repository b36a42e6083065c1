"""The mean label of the target population, with its standard error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..grouping import numbered
from ..intervals import check_coverage
from ..ratios.samples import Sample
from ..selection.validation import group_sums
from ..state import saved_as
from .calibration import student
from .regression import Findings, Search
from .shift import Shift

_MOST_BALANCED = 64  # features, those with the widest gaps
# A wide prior for the line in the features that the fit has missed: its variance, over that of the noise.
_MISSED_SIGNAL = 10.0


@saved_as("TargetMean")
@dataclass(frozen=True, repr=False)
class TargetMean:
    """The doubly robust estimate: the mean prediction on the target, plus the weighted mean held-out residual.

    Attributes:
        value: a float for one output, and else an array with one value for each output or class.
        standard_error: likewise. It allows for being an estimate, so that 1.645 of it to each side are the 90%
            interval. It is infinite if the overlap is poor, as ``value`` is then an extrapolation.
        freedom: the degrees of freedom behind the standard error.
    """

    value: Any
    standard_error: Any
    freedom: float

    @property
    def known(self) -> bool:
        """Whether the source covers the target, so that the standard error is finite."""
        return bool(np.isfinite(self.standard_error).all())

    def interval(self, coverage: float = 0.9) -> tuple[Any, Any]:
        """The ends of Student's confidence interval.

        Args:
            coverage: the chance that it holds the true mean; default 0.9.
        """
        radius = self.standard_error / _widening(self.freedom) * student(self.freedom, check_coverage(coverage))
        return self.value - radius, self.value + radius

    def __repr__(self) -> str:
        value, error = (np.array2string(np.asarray(part), precision=4) for part in (self.value, self.standard_error))
        if not self.known:
            return f"TargetMean(unknown, as the source does not cover the target; extrapolation gives {value})"
        return f"TargetMean({value} +- {error})"


def target_mean(
    search: Search, shift: Shift, found: Findings, labels: Tensor, target: Sample, predictions: Tensor
) -> TargetMean:
    """For the search's ``labels`` (n, k). The rows (m, p) of ``target`` are features, with ``predictions`` (m, k)."""
    held, value = found.held, target.mean(predictions)
    residuals, freedom = labels[held.rows] - found.predictions, 1.0
    errors = torch.full_like(value, math.inf)
    if held.mass.any():
        shares = held.mass / held.mass.sum()
        weights = shares if shift.poor_overlap else balanced(shares, *_features(search, shift, found, target))
        value = value + weights @ residuals
        if not shift.poor_overlap:
            errors, freedom = _standard_errors(search, found, weights, target, predictions)
    if search.settings.measurements:
        value = found.ensemble.limited(value)
    else:
        value = value.clamp_min(0) / value.clamp_min(0).sum()
    return TargetMean(value.cpu().numpy(), errors.cpu().numpy(), freedom)


def balanced(shares: Tensor, x: Tensor, goal: Tensor) -> Tensor:
    """Weights (h,) near ``shares`` that add up to 1 and nearly give scaled features x (h, p) the means ``goal`` (p,).

    These are the weights of a ridge regression on x, evaluated at the goal. An estimated ratio is shrunk, and so is
    the fit, which leaves a bias along any feature that is still out of balance.
    """
    means = shares @ x
    chosen = (goal - means).abs().topk(min(_MOST_BALANCED, len(goal))).indices
    centred, gaps = x[:, chosen] - means[chosen], (goal - means)[chosen]
    covariance = centred.T @ (shares[:, None] * centred)
    covariance.diagonal().add_(len(goal) * shares.square().sum() / _MISSED_SIGNAL)
    return shares * (1 + centred @ torch.linalg.solve(covariance, gaps))


def variance_of_sum(residuals: Tensor, expected: Tensor, weights: Tensor, shares: Tensor, groups: Tensor) -> Tensor:
    """(k,) for weights @ residuals (h, k): the mean of the jackknife's estimate and one from ``expected`` squares.

    The first alone is too small just when the few heavy rows happen to have small residuals. The residuals were
    centred with ``shares`` (h,), and ``groups`` (h,) are codes.
    """

    def between(values: Tensor) -> Tensor:
        """(groups, k): the sum of the products of different rows."""
        return group_sums(values, groups).square() - group_sums(values.square(), groups)

    sizes = expected.sqrt()
    correlation = (between(residuals).sum(0) / between(sizes).sum(0)).nan_to_num(0).clamp(0, 1)
    sizes = weights[:, None] * sizes
    modelled = group_sums(sizes.square(), groups) + correlation * between(sizes)
    seen = group_sums(weights[:, None] * residuals, groups).square()
    return (1 - group_sums(shares, groups)).clamp_min(1e-6) ** -2 @ (seen + modelled) / 2


def _standard_errors(
    search: Search, found: Findings, weights: Tensor, target: Sample, predictions: Tensor
) -> tuple[Tensor, float]:
    """(k,), and their degrees of freedom, where the residuals have these `balanced` weights (h,)."""
    held = found.held
    shares, groups = held.mass / held.mass.sum(), numbered(held.groups[held.rows])
    expected = _expected_squares(search, found, shares)
    # The errors are the residuals, raised by as much as learning the kernel has flattered them.
    of_source = variance_of_sum(held.errors - shares @ held.errors, expected, weights, shares, groups)
    of_target = target.variance_of_mean(predictions)
    total = of_source + of_target
    # Welch and Satterthwaite's degrees of freedom for a sum of two variances.
    inverse = (of_source / total).square() / _freedom(weights[:, None] * expected.sqrt(), groups)
    inverse += (of_target / total).square() / _freedom(target.weights[:, None], target.codes)
    freedom = float(1 / inverse.nan_to_num(0).max())
    return total.sqrt() * _widening(freedom), freedom


def _features(search: Search, shift: Shift, found: Findings, target: Sample) -> tuple[Tensor, Tensor]:
    """Those that the user does not ignore: scaled, at the held-out rows, and as the target's means.

    Idle ones count: an effect that is small beside the noise may still be large beside a standard error.
    """
    features, scaling, rows = search.features, found.ensemble.scaling, found.held.rows
    used = ~(shift.ignored[features.owners] | features.have_role("code"))
    used = used if scaling.kept is None else used[scaling.kept]
    x, goal = search.first.source.x[rows][:, used], target.mean(scaling(target.rows))[used]
    if search.settings.kernel is None:
        return x, goal
    gain = x.std(0).reciprocal().nan_to_num(0, 0)  # a user's kernel may keep the features' own units
    return x * gain, goal * gain


def _expected_squares(search: Search, found: Findings, shares: Tensor) -> Tensor:
    """(h, k), of the held-out residuals."""
    if not search.settings.measurements:
        return found.predictions * (1 - found.predictions)
    noise = found.ensemble.noise(search.first.source.x[found.held.rows])
    return torch.outer(noise / (shares @ noise), shares @ found.held.errors.square())


def _freedom(sizes: Tensor, groups: Tensor) -> Tensor:
    """(k,): of the estimated variance of a sum over groups, whose rows' terms have these expected sizes (h, k)."""
    squares = group_sums(sizes, groups).square()
    shares = squares / squares.sum(0)
    return (1 / shares.square().sum(0) - 1).nan_to_num(1).clamp_min(1)


def _widening(freedom: float) -> float:
    """The half-width of Student's 90% interval over that of the normal one."""
    return student(freedom) / student(math.inf)
