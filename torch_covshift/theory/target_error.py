"""E_Q (model(x) - truth(x))^2, the squared L2 distance under the target."""

import math

import torch
from torch import Tensor

from .shifts import Device, Function, Shift

_DRAWN_VALUES = 2**20
_FEWEST_ROWS = 10_000
_STANDARD_ERRORS = 4  # within which the drawn rows confirm the value for uncorrelated features


@torch.no_grad()
def target_error(
    model: Function, truth: Function, shift: Shift, count: int = 10_000, seed: int = 0, device: Device = "cpu"
) -> Tensor:
    """E_Q (model(x) - truth(x))^2 by Monte Carlo, in the shape of the predictions without q.

    Args:
        model: a function from rows (q, d) to (..., q) or (..., q, k), such as a fit or a `RidgePath`.
        truth: a function from rows (q, d) to (q,) or (q, k).
        shift: whose target Q it is.
        count: of the target rows; default 10,000.
        seed: of those rows; default 0.
        device: on which the functions are called; default "cpu".
    """
    return _differences(model, truth, shift.target(count, seed, device)).square().mean(-1)


@torch.no_grad()
def affine_target_error(model: Function, truth: Function, shift: Shift, device: Device = "cpu") -> Tensor:
    """`target_error` in closed form, if model - truth = a + b . (x - the target's mean): a^2 + b' S b.

    S is the target's covariance. The value is exact if the shift states its moments and has uncorrelated features, and
    otherwise rests on a large sample.

    Args:
        model: a function from rows (q, d) to (..., q) or (..., q, k), such as a fit or a `RidgePath`.
        truth: a function from rows (q, d) to (q,) or (q, k).
        shift: whose target Q it is.
        device: on which the functions are called; default "cpu".
    """
    count = max(_FEWEST_ROWS, _DRAWN_VALUES // shift.width)
    mean, deviation = _target_moments(shift, count, device)
    steps = torch.eye(shift.width + 1, dtype=torch.float64, device=device)[:, 1:]  # none, then one along each feature
    checks = steps.new_tensor([[-1.7], [0.4]]) * torch.linspace(1, 0.5, shift.width, device=device)
    x = mean + deviation * torch.cat([steps, checks])
    values = _differences(model, truth, x)
    middle, slopes = values[..., :1], values[..., 1:-2] - values[..., :1]
    rounding = 1e-6 * (values.abs().max() + truth(x).abs().max())
    if ((middle + slopes @ checks.T - values[..., -2:]).abs() > rounding).any():
        raise ValueError("model - truth is not affine in x: use target_error")
    exact = slopes.square().sum(-1)
    if shift.width == 1 or shift.uncorrelated:
        return middle[..., 0].square() + exact
    standard = (shift.target(count, 0, device) - mean) / deviation.where(deviation > 0, 1)
    squares = (slopes @ standard.T).square()
    agrees = (squares.mean(-1) - exact).abs() <= _STANDARD_ERRORS * squares.std(-1) / math.sqrt(count)
    return middle[..., 0].square() + exact.where(agrees, squares.mean(-1))


def _target_moments(shift: Shift, count: int, device: Device) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each feature: as stated, or else those of ``count`` rows."""
    if shift.target_mean is None or shift.target_variance is None:
        variance, mean = torch.var_mean(shift.target(count, 0, device), 0)
    else:
        stated = shift.target_mean, shift.target_variance
        mean, variance = (torch.as_tensor(value, dtype=torch.float64, device=device) for value in stated)
    return mean, variance.sqrt()


def _differences(model: Function, truth: Function, x: Tensor) -> Tensor:
    """model(x) - truth(x), with the rows last."""
    found, expected = model(x), truth(x)
    if expected.shape[:1] != x.shape[:1] or found.shape[-expected.ndim :] != expected.shape:
        raise ValueError(
            f"on {len(x)} rows, truth gives shape {tuple(expected.shape)} and model {tuple(found.shape)}: "
            "both must give (rows,) or both (rows, outputs)"
        )
    return (found.to(expected.device) - expected).double().movedim(-expected.ndim, -1)
