"""Weighted conformal intervals (Tibshirani, Barber, Candès and Ramdas, 2019)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .inputs import Data, as_features, as_ratios, like_input, positive_number, require_same_order

_ROUNDING = 1e-12  # a share that equals the coverage but for rounding reaches it


def conformal_radius(residuals: Data, weights: Data, target_weights: Data, coverage: float = 0.9) -> Any:
    """The smallest r with sum_i w_i [|residual_i| <= r] >= coverage (sum_i w_i + v), for each target weight v.

    The result is (m,) or (m, k), and infinite where no r is enough.

    Args:
        residuals: (n,) or (n, k), from rows that the model did not see.
        weights: (n,), the untruncated ratios w at those rows.
        target_weights: (m,), the ratios v at the target rows, on the same scale.
        coverage: the share of labels that the intervals are to hold; default 0.9.
    """
    coverage = check_coverage(coverage)
    require_same_order(residuals, weights)
    errors = as_features(residuals, "residuals").detach()
    mass = as_ratios(weights, "weights").detach().to(errors.device, torch.float64).reshape(-1)
    own_mass = as_ratios(target_weights, "target_weights").detach().to(mass).reshape(-1)
    if len(mass) != len(errors):
        raise ValueError(f"weights has {len(mass)} rows, but residuals has {len(errors)}: their lengths must match")
    if mass.isinf().any():
        raise ValueError(f"weights is infinite at row {int(mass.isinf().nonzero()[0])}")
    radius = _weighted_quantiles(errors.abs().T, mass, own_mass, coverage).T
    is_vector = (residuals.ndim if isinstance(residuals, Tensor) else np.ndim(residuals)) == 1
    return like_input(radius[:, 0] if is_vector else radius, residuals)


def check_coverage(coverage: Any) -> float:
    share = positive_number(coverage, "coverage")
    if share >= 1:
        raise ValueError(f"coverage must be a share between 0 and 1, such as 0.9, not {coverage}")
    return share


def _weighted_quantiles(errors: Tensor, mass: Tensor, own_mass: Tensor, coverage: float) -> Tensor:
    """From errors (k, n) to (k, m)."""
    if not mass.any():
        return errors.new_full((len(errors), len(own_mass)), torch.inf)
    mass, own_mass = mass / mass.max(), own_mass / mass.max()  # so that their sum cannot overflow
    ordered, order = errors.contiguous().sort(1)
    needed = coverage * (1 - _ROUNDING) * (mass.sum() + own_mass)
    places = torch.searchsorted(mass[order].cumsum(1), needed.repeat(len(errors), 1))
    return torch.nn.functional.pad(ordered, (0, 1), value=torch.inf).gather(1, places)
