"""Points at which a solver watches its predictions."""

import torch
from torch import Tensor

from ..runtime.randomness import random_stream

_PROBES = 128


def probe_points(x: Tensor, seed: int) -> Tensor:
    """Rows of x, half of them moved off the data, where a shifted target may lie and errors are larger."""
    picks = torch.from_numpy(random_stream(seed, "probes").integers(len(x), size=(3, _PROBES))).to(x.device)
    points, towards, away = without_outliers(x[picks.flatten()]).unflatten(0, picks.shape)
    points[::2] += (towards - away)[::2] / 3
    return points


def without_outliers(x: Tensor) -> Tensor:
    """Under a polynomial or linear term, one wild row's prediction would hide the errors at all others."""
    ordered = x.sort(0).values
    low, high = ordered[len(x) // 20], ordered[-1 - len(x) // 20]
    return x.clamp(low - 2 * (high - low), high + 2 * (high - low))


def relative_change(predictions: Tensor, centred: bool) -> Tensor:
    """From (q, 2k) predictions of k solutions and then of their corrections, the ratios of their norms."""
    predictions = predictions.nan_to_num(0, 0, 0)  # a user's kernel may be undefined off the data
    spread = predictions - predictions.mean(0) * centred
    size, change = spread.norm(dim=0).chunk(2)
    return change / (size + 1e-9 * predictions.norm(dim=0).chunk(2)[0])
