import numpy as np
import pytest
import torch

import torch_covshift as cs
from torch_covshift.selection import doubly_robust_path


@pytest.mark.parametrize("intercept", [False, True])
def test_it_minimises_its_objective(intercept, device):
    """For a linear kernel the objective is a quadratic in the slopes and the intercept."""
    random = np.random.default_rng(1)
    x, z, y, w = random.normal(size=(12, 2)), random.normal(1, size=(9, 2)), random.normal(size=12), random.random(12)
    pilot = cs.KernelRidge(cs.kernels.RBF(), 0.1)
    path = doubly_robust_path(
        cs.kernels.Linear(),
        torch.tensor(x, device=device),
        y,
        z,
        [0.01, 1.0],
        w,
        pilot=pilot,
        folds=12,
        intercept=intercept,
    )
    assert not pilot.fitted
    left_out = [pilot.fit(x[~held], y[~held]).predict(np.vstack([x[held], z])) for held in np.eye(12, dtype=bool)]
    residuals, imputed = y - np.array(left_out)[:, 0], np.mean(left_out, 0)[1:]
    offset = intercept * np.average(residuals, weights=w)
    a, b = (np.column_stack([rows, np.ones(len(rows))])[:, : 2 + intercept] for rows in (x, z))
    for penalty, found in zip(path.penalties, path.predict(z)):
        ridge = penalty * np.diag([1, 1, 0][: 2 + intercept])
        right = b.T @ (imputed + offset) / 9 + a.T @ (w * (residuals - offset)) / 12
        np.testing.assert_allclose(found, b @ np.linalg.solve(b.T @ b / 9 + ridge, right), atol=1e-8)


@pytest.mark.parametrize("right", ["pilot", "weights"])
def test_one_right_part_is_enough(right):
    random = np.random.default_rng(1)
    x, z = random.normal(0, 1, 1200), random.normal(0.7, 0.5, 1000)
    weights = 2 * np.exp(x**2 / 2 - 2 * (x - 0.7) ** 2) if right == "weights" else np.ones(1200)
    pilot = cs.KernelRidge(cs.kernels.Polynomial(2) if right == "pilot" else cs.kernels.Linear(), 1e-6)
    fitted = doubly_robust_path(cs.kernels.Linear(), x, x**2, z, [1e-6], weights, pilot=pilot).predict(z)[0]
    best, plain = (np.polyval(np.polyfit(rows, rows**2, 1), z) for rows in (z, x))
    assert np.mean((fitted - best) ** 2) < 0.1 * np.mean((plain - best) ** 2)
