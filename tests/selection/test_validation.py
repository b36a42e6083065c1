import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import torch_covshift as cs
from torch_covshift.selection import cross_validate, leave_one_out, stacking_shares
from torch_covshift.selection.validation import gain_over, make_splits


@pytest.mark.parametrize("folds", [None, 20])
def test_risks_equal_those_of_refits_by_scikit_learn(folds, device):
    random = np.random.default_rng(1)
    x, y, ratios = random.normal(size=(20, 3)), random.normal(size=(20, 2)), random.exponential(size=20)
    ratios[3] = 0
    found = cross_validate(cs.kernels.Linear(), torch.tensor(x, device=device), y, [0.01, 1.0], ratios, folds=folds)
    for row, exponent in enumerate(found.exponents):
        for column, penalty in enumerate(found.penalties):
            losses = []
            for held in np.eye(20, dtype=bool):
                fit = Ridge(20 * penalty).fit(x[~held], y[~held], ratios[~held] ** exponent)
                losses.append(np.mean((fit.predict(x[held]) - y[held]) ** 2))
            assert float(found.risks[row, column]) == pytest.approx(np.average(losses, weights=ratios))
    assert found.risks[found.exponents.index(found.exponent), found.penalties.index(found.penalty)] == found.risks.min()


def test_weighted_validation_finds_weights_for_a_line_on_a_curve():
    random = np.random.default_rng(2)
    x = random.normal(1, 0.5, 150)
    y, ratios = np.sinc(x) + random.normal(0, 0.25, 150), 2 * np.exp(2 * (x - 1) ** 2 - 8 * (x - 2) ** 2)
    assert leave_one_out(cs.kernels.Linear(), x, y, [1e-6], ratios).exponent > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratios": np.zeros(6)}, "ratios are all zero"),
        ({"ratios": -np.ones(6)}, "ratios is negative"),
        ({"folds": 7}, "folds"),
        ({"exponents": [2]}, "exponents"),
        ({"penalties": []}, "penalties"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(cs.kernels.RBF(), np.arange(6), np.arange(6), **{"penalties": [1.0], **change})


@given(st.integers(5, 60), st.integers(2, 5), st.integers(0, 99))
def test_each_row_is_held_out_once(count, folds, seed):
    splits = make_splits(count, folds, seed, torch.device("cpu"))
    assert sorted(torch.cat([held for _, held in splits]).tolist()) == list(range(count))
    assert all(sorted(torch.cat(split).tolist()) == list(range(count)) for split in splits)


def test_a_gain_at_one_heavy_row_is_no_proof():
    ratios = torch.tensor([1e9] + [1.0] * 99)
    gain, error = gain_over(torch.zeros(100, 1), torch.ones(100, 1), ratios)
    assert gain == pytest.approx(1)
    assert error == pytest.approx(1, abs=0.01)


@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([0.0, 1e-8, 1.0, 1e8]))
def test_shares_lie_on_the_simplex(seed, models, size):
    residuals = size * torch.from_numpy(np.random.default_rng(seed).normal(size=(models, 30, 2)))
    shares = stacking_shares(residuals, torch.ones(30, dtype=torch.float64), residuals)
    assert shares.min() >= 0
    assert shares.sum() == pytest.approx(1)


def test_shares_follow_the_weighted_rows_and_the_target():
    noise, weights = torch.from_numpy(np.random.default_rng(1).normal(size=(3, 400, 1))), torch.ones(400).double()
    uneven = noise.clone()
    uneven[0, :200] *= 10
    uneven[1, 200:] *= 10
    assert stacking_shares(uneven[:2], weights * (torch.arange(400) < 200))[1] > 0.95
    stray = noise * 0 + torch.tensor([0, 0, 5.0])[:, None, None]
    noise[2] /= 3
    assert stacking_shares(noise, weights, stray)[2] < stacking_shares(noise, weights)[2] - 0.2
