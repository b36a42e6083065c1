"""Logistic regression of "target" against "source" that learns the prior variances of its own coefficients."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..linalg.blas import gram, matmul

_FEE = 3.0  # a family of one column stays in use if its squared z-score is above 1 + this
_FIRST_VARIANCE = 0.3
_MOST_STEPS = 25
_SETTLED = 0.02  # a smaller gain in log likelihood ends the search
_LARGEST_VARIANCE = 100.0  # keeps the fit finite where the samples can be told apart without error
_INTERCEPT_VARIANCE = 1e4
_UNUSED = 1e-3  # degrees of freedom


class Block(NamedTuple):
    columns: Tensor  # (rows, k), of which the first is 1
    labels: Tensor  # (rows,), 1 for the target
    weights: Tensor  # (rows,)


@dataclass(frozen=True)
class Posterior:
    """Laplace's approximation, for log odds = columns[:, kept] @ mean + offset."""

    kept: Tensor
    mean: Tensor
    variances: Tensor  # of the prior
    covariance: Tensor
    offset: float

    def left_out(self, block: Block) -> Tensor:
        """columns @ mean without each row in turn, by one Newton step from the fit to all rows."""
        scores = block.columns @ self.mean
        chance = torch.sigmoid(scores + self.offset)
        spread = block.weights * (matmul(block.columns, self.covariance) * block.columns).sum(1)
        return scores + spread * (chance - block.labels) / (1 - spread * chance * (1 - chance)).clamp_min(1e-3)


def learn(block: Block, families: Tensor, offset: float, inflation: Tensor) -> Posterior:
    """Alternate Newton steps with MacKay's updates of the families' variances, dropping columns that fall out of use.

    Args:
        block: the rows, with k columns.
        families: (f, k - 1), 1 where a column after the first takes a share of a family's prior variance.
        offset: the log odds of a row about which nothing is known.
        inflation: (k,), how many times the likelihood overstates the evidence for each column.
    """
    kept = torch.arange(block.columns.shape[1], device=families.device)
    mean, scales = families.new_zeros(len(kept)), _FIRST_VARIANCE / families.sum(1).sqrt()
    for _ in range(_MOST_STEPS):
        variances = torch.cat([scales.new_full((1,), _INTERCEPT_VARIANCE), scales @ families])
        mean, covariance, gain = _newton_step(lambda: [block], mean, variances, offset)  # noqa: B023
        posterior = Posterior(kept, mean, variances, covariance, offset)
        freedom = (1 - covariance.diagonal() / variances).clamp_min(1e-12)
        used = freedom > _UNUSED
        gain, used_count = torch.stack([gain, 1 + used[1:].sum()]).tolist()
        if gain < _SETTLED:
            break
        evidence = (mean / variances).square() / inflation[kept]
        scales = _updated_scales(scales, families, evidence[1:], (freedom / variances)[1:])
        if 10 * used_count < 9 * len(used):
            others = used[1:].nonzero()[:, 0]
            index = torch.cat([kept.new_zeros(1), 1 + others])
            kept, mean, families = kept[index], mean[index], families[:, others]
            block = block._replace(columns=block.columns[:, index])
    return posterior


def refit(read: Callable[[], Iterable[Block]], start: Posterior, offset: float, steps: int = 10) -> Posterior:
    """The posterior under the prior of ``start``, for rows that are read a block at a time."""
    mean = start.mean
    for _ in range(steps):
        mean, covariance, gain = _newton_step(read, mean, start.variances, offset)
        if gain < 0.5:  # Newton's method squares the error, so the next step would gain almost nothing
            break
    return Posterior(start.kept, mean, start.variances, covariance, offset)


def _updated_scales(scales: Tensor, families: Tensor, evidence: Tensor, stiffness: Tensor) -> Tensor:
    """The fixed-point step for the evidence, in which each family pays a fee, so that noise alone keeps none alive."""
    signal, freedom = scales * (families @ evidence), scales * (families @ stiffness)
    change = signal / (freedom + _FEE * freedom.clamp_max(1)).clamp_min(1e-300)
    return (scales * change).clamp(1e-12, _LARGEST_VARIANCE)


def _newton_step(
    read: Callable[[], Iterable[Block]], mean: Tensor, variances: Tensor, offset: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The next mean, the inverse Hessian at this one, and the fall in loss that the full step promises."""
    gradient, hessian = mean / variances, torch.diag(1 / variances)
    for columns, labels, weights in read():
        chance = torch.sigmoid(columns @ mean + offset)
        gradient += (weights * (chance - labels)) @ columns
        hessian += gram((columns * (weights * chance * (1 - chance)).sqrt()[:, None]).T)
    # The prior keeps the Hessian definite, so there is no need to wait for the device's verdict.
    covariance = torch.cholesky_inverse(torch.linalg.cholesky_ex(hessian).L)
    step = covariance @ gradient
    lengths = 0.5 ** torch.arange(6, dtype=mean.dtype, device=mean.device)
    trials = mean - lengths[:, None] * step
    losses = (trials**2 / variances).sum(1) / 2
    for columns, labels, weights in read():
        odds = trials @ columns.T + offset
        losses += binary_cross_entropy_with_logits(odds, labels.expand_as(odds), reduction="none") @ weights
    return trials[losses.argmin(0, keepdim=True)][0], covariance, gradient @ step / 2


def calibrate(scores: Tensor, source_weights: Tensor, target_weights: Tensor, steepest: float) -> tuple[float, float]:
    """Platt's slope, at most ``steepest``, and intercept: they turn held-out scores into log ratios.

    ``scores`` (n + m,) are those of the source and then the target, whose weights are (n,) and (m,).
    """
    from scipy.optimize import minimize

    n, m = float(source_weights.sum()), float(target_weights.sum())
    weights = torch.cat([source_weights, target_weights])
    # Labels short of 0 and 1 keep the ratios finite where the scores separate the samples.
    labels = torch.full_like(weights, (m + 1) / (m + 2))
    labels[: len(source_weights)] = 1 / (n + 2)

    def loss(line: list[float]) -> tuple[float, list[float]]:
        odds = scores * line[0] + (line[1] + math.log(m / n))
        error = weights * (odds.sigmoid() - labels)
        total = binary_cross_entropy_with_logits(odds, labels, weights, reduction="sum")
        value, *gradient = torch.stack([total, error @ scores, error.sum()]).tolist()
        return value, gradient

    slope, intercept = minimize(loss, [1, 0], jac=True, bounds=[(0, steepest), (None, None)], tol=1e-12).x
    return float(slope), float(intercept)
