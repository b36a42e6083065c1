"""From scores to calibrated probabilities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..state import saved_as

_BIAS_PRIOR = 2.0  # the standard deviation of each bias


@saved_as("Softmax")
@dataclass(frozen=True)
class Softmax:
    """log p = sum_j slopes_j scores_j + biases, less what makes p add up to 1."""

    slopes: Tensor  # (j,), not negative
    biases: Tensor  # (classes,)

    def __call__(self, *scores: Tensor) -> Tensor:
        """Scores (q, classes) to log probabilities (q, classes)."""
        return (torch.stack(scores, 2) @ self.slopes + self.biases).log_softmax(1)


def fit_softmax(scores: list[Tensor], labels: Tensor, weights: Tensor, start: Softmax, prior: float) -> Softmax:
    """The most probable one for indicator ``labels`` (h, classes), under normal priors around ``start``.

    A held-out prediction leans away from its own label, so a negative slope would read the labels off the scores.
    """
    from scipy.optimize import minimize

    counts = labels * (weights * (weights.sum() / weights.square().sum()))[:, None]
    origin, sizes = torch.cat([start.slopes, start.biases]), [len(scores), labels.shape[1]]
    widths = origin.new_tensor([prior] * sizes[0] + [_BIAS_PRIOR] * sizes[1])

    @torch.enable_grad()
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = origin.new_tensor(point).requires_grad_()
        total = ((values - origin) / widths).square().sum() / 2 - (
            counts * Softmax(*values.split(sizes))(*scores)
        ).sum()
        return float(total.detach()), torch.autograd.grad(total, values)[0].cpu().numpy()

    bounds = [(0, None)] * sizes[0] + [(None, None)] * sizes[1]
    found = minimize(loss, origin.cpu().numpy(), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12)
    return Softmax(*(part.clone() for part in origin.new_tensor(found.x).split(sizes)))
