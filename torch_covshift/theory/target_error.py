"""E_Q (model(x) - truth(x))^2, the squared L2 distance under the target.

``truth`` maps (q, d) to (q,) or (q, k), and so does the model, after any leading dimensions such as the penalties of
a `RidgePath`. Errors have the shape of the predictions without q.
"""

import math

import torch
from torch import Tensor

from .shifts import Device, Function, Shift


@torch.no_grad()
def target_error(
    model: Function, truth: Function, shift: Shift, count: int = 10_000, seed: int = 0, device: Device = "cpu"
) -> Tensor:
    """By Monte Carlo, on ``count`` target rows."""
    return _differences(model, truth, shift.target(count, seed, device)).square().mean(-1)


@torch.no_grad()
def affine_target_error(model: Function, truth: Function, shift: Shift, device: Device = "cpu") -> Tensor:
    """In closed form, if model - truth is affine in x: its square at the mean, plus a variance for each feature."""
    steps = torch.eye(shift.width + 1, dtype=torch.float64, device=device)[:, 1:]  # none, then one along each feature
    checks = steps.new_tensor([[-1.7], [0.4]]) * torch.linspace(1, 0.5, shift.width, device=device)
    x = shift.target_mean + math.sqrt(shift.target_variance) * torch.cat([steps, checks])
    values = _differences(model, truth, x)
    middle, slopes = values[..., :1], values[..., 1:-2] - values[..., :1]
    rounding = 1e-6 * (values.abs().max() + truth(x).abs().max())
    if ((middle + slopes @ checks.T - values[..., -2:]).abs() > rounding).any():
        raise ValueError("model - truth is not affine in x: use target_error")
    return middle[..., 0].square() + slopes.square().sum(-1)


def _differences(model: Function, truth: Function, x: Tensor) -> Tensor:
    """model(x) - truth(x), with the rows last."""
    found, expected = model(x), truth(x)
    if expected.shape[:1] != x.shape[:1] or found.shape[-expected.ndim :] != expected.shape:
        raise ValueError(
            f"on {len(x)} rows, truth gives shape {tuple(expected.shape)} and model {tuple(found.shape)}: "
            "both must give (rows,) or both (rows, outputs)"
        )
    return (found.to(expected.device) - expected).double().movedim(-expected.ndim, -1)
