import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import torch_covshift as cs
from torch_covshift.selection import cross_validate, hold_out, leave_one_out, stacking_shares
from torch_covshift.selection.left_out import left_out_variances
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


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("folds", "solver"), [(None, None), (6, None), (None, cs.solvers.Nystrom(20))])
def test_groups_are_held_out_whole_with_survey_weights(folds, solver, intercept, device):
    random = np.random.default_rng(1)
    x, y = random.normal(size=(20, 3)), random.normal(size=20)
    ratios, weights = random.exponential(size=(2, 20))
    weights[3], groups = 0, random.permutation(list("aaaaabbbbbccccdddeef"))
    options = {"weights": weights, "groups": groups, "folds": folds, "solver": solver, "intercept": intercept}
    found = cross_validate(cs.kernels.Linear(), torch.tensor(x, device=device), y, [0.1], ratios, **options)
    for risk, exponent in zip(found.risks[:, 0].tolist(), found.exponents):
        errors = y.copy()
        for held in groups == np.unique(groups)[:, None]:
            fit = Ridge(2, fit_intercept=intercept).fit(x[~held], y[~held], (weights * ratios**exponent)[~held])
            errors[held] -= fit.predict(x[held])
        assert risk == pytest.approx(np.average(errors**2, weights=weights * ratios), rel=1e-5)


@pytest.mark.parametrize("folds", [None, 5])
def test_copies_do_not_vouch_for_each_other(folds):
    x, y = np.random.default_rng(0).normal(size=(2, 60))
    found = cross_validate(cs.kernels.Matern(0.5, 0.1), np.tile(x, 3), np.tile(y, 3), [1e-8, 1.0], folds=folds)
    assert found.penalty == 1
    assert found.risks.min() > 0.8 * y.var()


@given(st.integers(0, 99), st.integers(1, 4))
def test_left_out_variances_equal_those_of_refits(seed, size):
    random = np.random.default_rng(seed)
    x, weights = torch.from_numpy(random.normal(size=(10, 2))), torch.from_numpy(0.1 + random.random(10))
    groups = torch.from_numpy(random.permutation(10) // size)
    found, _ = left_out_variances(cs.kernels.RBF(), x, 0.01, weights, groups)
    for held in groups == groups.unique()[:, None]:
        fit = cs.KernelRidge(cs.kernels.RBF(), 0.1 / int((~held).sum())).fit(x[~held], x[~held], weights[~held])
        torch.testing.assert_close(found[held], fit.variance(x[held]))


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
        ({"groups": [1] * 6}, "one group"),
        ({"exponents": [2]}, "exponents"),
        ({"penalties": []}, "penalties"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(cs.kernels.RBF(), np.arange(6), np.arange(6), **{"penalties": [1.0], **change})


@given(st.integers(5, 60), st.integers(2, 5), st.integers(0, 99))
def test_each_row_is_held_out_once_and_with_its_group(count, folds, seed):
    groups = torch.arange(count) % max(5, count // 3)
    splits = make_splits(groups, folds, seed)
    assert sorted(torch.cat([held for _, held in splits]).tolist()) == list(range(count))
    assert all(sorted(torch.cat(split).tolist()) == list(range(count)) for split in splits)
    assert not any(torch.isin(groups[held], groups[kept]).any() for kept, held in splits)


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


@pytest.mark.parametrize("search", [cross_validate, leave_one_out, hold_out])
def test_several_kernels_are_tried_on_the_same_splits(search):
    random = np.random.default_rng(0)
    x, ratios = random.normal(size=(60, 1)), random.exponential(size=60)
    y, kernels = np.sin(3 * x[:, 0]), [cs.kernels.Linear(), cs.kernels.RBF(0.5), cs.kernels.RBF(50.0)]
    found = search(kernels, x, y, [1.0, 1e-4], ratios)
    alone = [search(kernel, x, y, [1.0, 1e-4], ratios) for kernel in kernels]
    assert torch.equal(found.risks, torch.stack([each.risks for each in alone]))
    assert (found.kernel, found.exponent, found.penalty) == (kernels[1], alone[1].exponent, 1e-4)


def test_a_hold_out_is_one_fit_without_those_rows(device):
    random = np.random.default_rng(1)
    x, y, weights = random.normal(size=(20, 3)), random.normal(size=20), random.exponential(size=20)
    groups, rows = np.arange(20) // 5, torch.tensor(x, device=device)

    def risk(held):
        fit = Ridge(20 * 0.1).fit(x[~held], y[~held], weights[~held])
        return pytest.approx(np.average((fit.predict(x[held]) - y[held]) ** 2, weights=weights[held]))

    def found(**options):
        return hold_out(cs.kernels.Linear(), rows, y, [0.1], weights=weights, **options).risks[:, 0].tolist()

    assert found(held=x[:, 0] > 0.3) == [risk(x[:, 0] > 0.3)] * 3
    assert found(held=0.25, groups=groups)[0] in [risk(groups == group) for group in range(4)]
    for bad in (1, groups, groups < 0, groups[1:] < 1):
        with pytest.raises(ValueError, match="held "):
            found(held=bad)
