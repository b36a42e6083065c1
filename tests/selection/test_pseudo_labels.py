import numpy as np
import pandas as pd
import pytest
import torch

import torch_covshift as cs
from torch_covshift.selection import pseudo_label


def truth(x):
    return np.cos(2 * np.pi * x) - 1


def halves(random, left, right):
    return np.concatenate([random.uniform(0, 0.5, left), random.uniform(0.5, 1, right)])


def test_the_published_run():
    """Wang's simulation (arXiv:2302.10160) at n = 500, B = 5 and seed 10000, with its three excess risks."""
    random, most = np.random.RandomState(10000), int(500 * 5 / 6)
    x = halves(random, most, 500 - most)
    random.shuffle(x)
    y = truth(x) + random.randn(500)
    x_target = halves(random, 500 - most, most)
    x_test = halves(np.random.RandomState(10000), 10000 - int(10000 * 5 / 6), int(10000 * 5 / 6))

    chosen = pseudo_label(cs.kernels.Sobolev(), x, y, x_target, intercept=False, seed=None)
    risks = ((chosen.candidates.predict(x_test) - truth(x_test)) ** 2).mean(1)
    hold_out = ((chosen.candidates.predict(x[250:]) - y[250:]) ** 2).mean(1).argmin()
    oracle = ((chosen.candidates.predict(x_target) - truth(x_target)) ** 2).mean(1).argmin()
    assert ((chosen.model.predict(x_test) - truth(x_test)) ** 2).mean() == pytest.approx(0.023704081, abs=1e-8)
    assert risks[hold_out] == pytest.approx(0.048828046, abs=1e-8)
    assert risks[oracle] == pytest.approx(0.015288176, abs=1e-8)


def test_sorted_rows_are_shuffled_before_halving(device):
    x = torch.linspace(0, 1, 300, dtype=torch.float64, device=device)
    chosen = pseudo_label(cs.kernels.RBF(0.2), x, (6 * x).sin(), x[200:])
    assert (chosen.model(x) - (6 * x).sin()).abs().max() < 0.1


def test_the_model_aligns_columns_by_name():
    x = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 2)), columns=["a", "b"])
    model = pseudo_label(cs.kernels.RBF(), x, x.a, x[["b", "a"]]).model
    np.testing.assert_array_equal(model.predict(x[["b", "a"]]), model.predict(x))


def test_several_kernels_face_the_same_pseudo_labels():
    random = np.random.default_rng(0)
    x, target = random.random(200), random.random(100) ** 0.5
    y, kernels = truth(x) + 0.1 * random.normal(size=200), [cs.kernels.Linear(), cs.kernels.RBF(0.3)]
    found, alone = pseudo_label(kernels, x, y, target), pseudo_label(kernels[1], x, y, target)
    assert found.kernel is kernels[1] and found.penalty == alone.penalty
    assert torch.equal(found.risks[1], alone.risks) and found.risks[0].min() > 0.1
    assert np.array_equal(found.model.predict(target), alone.model.predict(target))
