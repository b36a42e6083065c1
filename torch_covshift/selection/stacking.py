"""How much of each model to put in an average."""

import numpy as np
import torch
from torch import Tensor

_SHRINKAGE = 0.15  # of the best model's risk
_FEW_ROWS = 1000  # more effective rows than this need that much less shrinkage
_DISAGREEMENT = 0.3


def stacking_shares(residuals: Tensor, weights: Tensor, target_predictions: Tensor | None = None) -> Tensor:
    """Shares s >= 0 with sum 1 that minimise the weighted mean square of sum_j s_j r_j, shrunk towards equal ones.

    Args:
        residuals: (models, h, k), held out.
        weights: (h,), of those rows.
        target_predictions: (models, m, k); default none. With them, a model also loses share for straying from the
            others on the target, which no source residual can show.
    """
    from scipy.optimize import nnls

    risks = _moments(residuals * (weights / weights.mean()).sqrt()[:, None])
    least = float(risks.diagonal().min())
    if target_predictions is not None:
        risks = risks + _DISAGREEMENT * _moments(target_predictions - target_predictions.mean(0))
    count = float(weights.sum().square() / weights.square().sum())
    ridge = _SHRINKAGE * min(1, _FEW_ROWS / count) * least + 1e-12 * float(risks.trace()) or 1.0
    factor = np.linalg.cholesky(risks.cpu().numpy() / ridge + np.eye(len(risks)))
    shares = nnls(factor.T, np.linalg.solve(factor, np.ones(len(risks))))[0]  # min s'Cs - 2 sum s, then rescaled
    return torch.from_numpy(shares / shares.sum()).to(residuals.device)


def _moments(values: Tensor) -> Tensor:
    flat = values.flatten(1).double()
    return flat @ flat.T / flat.shape[1]
