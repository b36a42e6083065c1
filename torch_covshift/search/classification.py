"""Classes by the regression search: one Newton step on the log loss, from a pilot fit's held-out probabilities.

Near scores s with probabilities p, the log loss is half the squared error for the labels s + (y - p) / c, weighted by
the curvature c. The search learns its kernels on those labels, so it sees the log odds, where effects add up.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..state import saved_as
from .calibration import HeldOut
from .regression import Findings, Search
from .shift import Shift
from .trials import left_out_predictions

_LEAST_CURVATURE = 0.04  # that of two classes at p = 0.02; a flatter row would get a wild label
_LEAST_SHARE = 0.05  # of a class's frequency: where the pilot's least-squares probabilities stop
_PILOT_PRIOR, _FINAL_PRIOR = 5.0, 0.3  # standard deviations of the slopes
_BIAS_PRIOR = 2.0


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


def indicators(labels: Tensor) -> Tensor:
    """(n, classes) from the labels that the search is given, which for two classes are (n, 1): those of the second."""
    return torch.cat([1 - labels, labels], 1) if labels.shape[1] == 1 else labels


def class_scores(fitted: Tensor) -> Tensor:
    """(q, classes) from a fit's outputs, of which for two classes there is one."""
    return torch.cat([-fitted, fitted], 1) if fitted.shape[1] == 1 else fitted


def classify(pilot: Search, shift: Shift) -> tuple[Findings, Softmax]:
    """From a search on indicator labels: findings whose predictions are probabilities, and the map to those."""
    source, labels = pilot.first.source, indicators(pilot.source.y)
    frequencies = source.weights @ labels / source.weights.sum()
    relative = (indicators(left_out_predictions(pilot.first, pilot.sizes)) - frequencies) / frequencies
    guesses = [relative * frequencies.sqrt(), (relative + 1).clamp_min(_LEAST_SHARE).log()]
    start = Softmax(frequencies.new_zeros(2), frequencies.log())
    logs = fit_softmax(guesses, labels, source.weights, start, _PILOT_PRIOR)(*guesses)

    curvatures = _curvatures(logs.exp()).clamp_min(_LEAST_CURVATURE)
    working = logs - logs.mean(1, keepdim=True) + (labels - logs.exp()) / curvatures[:, None]
    weights = source.weights * curvatures
    stepped = replace(pilot.source, y=working[:, -source.y.shape[1] :], weights=weights / weights.mean())
    found = Search(replace(stepped, groups=source.groups), pilot.target, pilot.features, pilot.settings).run(shift)

    held, rows = found.held, found.held.rows
    scores, labels = class_scores(stepped.y[rows] - held.errors), labels[rows]
    mass, ratios = (part * (source.weights / stepped.weights)[rows] for part in (held.mass, held.ratios))
    start = Softmax(frequencies.new_ones(1), torch.zeros_like(frequencies))
    # The root of the ratio gives up a little of the target for much less variance.
    softmax = fit_softmax([scores], labels, (mass * source.weights[rows]).sqrt(), start, _FINAL_PRIOR)
    probabilities = softmax(scores).exp()
    misses = 1 - (probabilities * labels).sum(1, keepdim=True)
    held = HeldOut(rows, held.groups, mass, ratios, labels - probabilities, misses, held.one_at_a_time)
    return replace(found, held=held, predictions=probabilities), softmax


def _curvatures(probabilities: Tensor) -> Tensor:
    """(n,): tr H^2 / tr H for the log loss's Hessian H = diag(p) - p p', which for two classes is its eigenvalue."""
    second, third = probabilities.square().sum(1), probabilities.pow(3).sum(1)
    return ((second - 2 * third + second.square()) / (1 - second).clamp_min(1e-9)).clamp_max(0.5)
