"""Logistic regression of "target" against "source" that learns the prior variances of its own coefficients."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..linalg.blas import gram, matmul

Block = tuple[Tensor, Tensor]  # columns (rows, k), of which the first is 1; labels (rows,), 1 for the target

_FEE = 3.0  # a group of one column stays in use if its squared z-score is above 1 + this
_FIRST_VARIANCE = 0.3
_MOST_STEPS = 25
_SETTLED = 0.02  # a smaller gain in log likelihood ends the search
_LARGEST_VARIANCE = 100.0  # keeps the fit finite where the samples can be told apart without error
_INTERCEPT_VARIANCE = 1e4
_UNUSED = 1e-3  # degrees of freedom


@dataclass(frozen=True)
class Posterior:
    """Laplace's approximation, for log odds = columns[:, kept] @ mean + offset."""

    kept: Tensor
    mean: Tensor
    variances: Tensor  # of the prior
    covariance: Tensor
    offset: float

    def left_out(self, columns: Tensor, labels: Tensor) -> Tensor:
        """columns @ mean without each row in turn, by one Newton step from the fit to all rows."""
        scores = columns @ self.mean
        chance = torch.sigmoid(scores + self.offset)
        spread = (matmul(columns, self.covariance) * columns).sum(1)
        return scores + spread * (chance - labels) / (1 - spread * chance * (1 - chance)).clamp_min(1e-3)


def learn(columns: Tensor, labels: Tensor, groups: Tensor, offset: float) -> Posterior:
    """Alternate Newton steps with MacKay's updates of the groups' variances, dropping columns that fall out of use."""
    kept = torch.arange(columns.shape[1], device=columns.device)
    mean, scales = columns.new_zeros(len(kept)), _FIRST_VARIANCE / groups.sum(1).sqrt()
    for _ in range(_MOST_STEPS):
        variances = torch.cat([scales.new_full((1,), _INTERCEPT_VARIANCE), scales @ groups])
        mean, covariance, gain = _newton_step(lambda: [(columns, labels)], mean, variances, offset)  # noqa: B023
        posterior = Posterior(kept, mean, variances, covariance, offset)
        if gain < _SETTLED:
            break
        freedom = (1 - covariance.diagonal() / variances).clamp_min(1e-12)
        scales = _updated_scales(scales, groups, (mean / variances)[1:], (freedom / variances)[1:])
        used = freedom > _UNUSED
        used[0] = True
        if 10 * int(used.sum()) < 9 * len(used):
            kept, mean, columns, groups = kept[used], mean[used], columns[:, used], groups[:, used[1:]]
    return posterior


def refit(read: Callable[[], Iterable[Block]], start: Posterior, offset: float, steps: int = 10) -> Posterior:
    """The posterior under the prior of ``start``, for rows that are read a block at a time."""
    mean = start.mean
    for _ in range(steps):
        mean, covariance, gain = _newton_step(read, mean, start.variances, offset)
        if gain < 0.5:  # Newton's method squares the error, so the next step would gain almost nothing
            break
    return Posterior(start.kept, mean, start.variances, covariance, offset)


def _updated_scales(scales: Tensor, groups: Tensor, pull: Tensor, stiffness: Tensor) -> Tensor:
    """The fixed-point step for the evidence, in which each group pays a fee, so that noise alone keeps none alive."""
    signal, freedom = scales * (groups @ pull**2), scales * (groups @ stiffness)
    change = signal / (freedom + _FEE * freedom.clamp_max(1)).clamp_min(1e-300)
    return (scales * change).clamp(1e-12, _LARGEST_VARIANCE)


def _newton_step(
    read: Callable[[], Iterable[Block]], mean: Tensor, variances: Tensor, offset: float
) -> tuple[Tensor, Tensor, float]:
    """The next mean, the inverse Hessian at this one, and the fall in loss that the full step promises."""
    gradient, hessian = mean / variances, torch.diag(1 / variances)
    for columns, labels in read():
        chance = torch.sigmoid(columns @ mean + offset)
        gradient += (chance - labels) @ columns
        hessian += gram((columns * (chance * (1 - chance)).sqrt()[:, None]).T)
    covariance = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    step = covariance @ gradient
    lengths = 0.5 ** torch.arange(6, dtype=mean.dtype, device=mean.device)
    trials = mean - lengths[:, None] * step
    losses = (trials**2 / variances).sum(1) / 2
    for columns, labels in read():
        odds = trials @ columns.T + offset
        losses += binary_cross_entropy_with_logits(odds, labels.expand_as(odds), reduction="none").sum(1)
    return trials[losses.argmin()], covariance, float(gradient @ step) / 2


def calibrate(source: Tensor, target: Tensor, steepest: float) -> tuple[float, float]:
    """Platt's slope, at most ``steepest``, and intercept: they turn held-out scores of both samples into log ratios."""
    from scipy.optimize import minimize

    n, m = len(source), len(target)
    scores = torch.cat([source, target])
    # Labels short of 0 and 1 keep the ratios finite where the scores separate the samples.
    labels = torch.cat([torch.full_like(source, 1 / (n + 2)), torch.full_like(target, (m + 1) / (m + 2))])

    def loss(line: list[float]) -> tuple[float, list[float]]:
        odds = scores * line[0] + (line[1] + math.log(m / n))
        error = odds.sigmoid() - labels
        return float(binary_cross_entropy_with_logits(odds, labels, reduction="sum")), [
            float(error @ scores),
            float(error.sum()),
        ]

    slope, intercept = minimize(loss, [1, 0], jac=True, bounds=[(0, steepest), (None, None)], tol=1e-12).x
    return float(slope), float(intercept)
