"""The target's mean: its weights and variance against formulas and simulation, and the one call against the truth."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import torch_covshift as cs
from torch_covshift.kernels import RBF, Linear
from torch_covshift.search import means


def problem(n=200, m=300, seed=0):
    """The target's mean label is 4."""
    random = np.random.default_rng(seed)
    x, target = random.normal(size=(n, 2)), random.normal([0.5, 0], size=(m, 2))
    return x, 3 + 2 * x[:, 0] + random.normal(size=n), target


def linear(**options):
    return cs.ShiftRegressor(Linear().requires_grad_(False), **options)


def true_ratio(rows):
    return (0.5 * rows[:, 0] - 0.125).exp()


@given(st.integers(0, 1000), st.integers(0, 5))
def test_balanced_weights_are_those_of_a_ridge_regression(seed, width):
    random = np.random.default_rng(seed)
    x, y, goal, shares = *(random.normal(size=size) for size in [(20, width), 20, width]), random.dirichlet([1] * 20)
    design, penalty = np.c_[np.ones(20), x], width * shares @ shares / means._MISSED_SIGNAL if width else 0
    normal = design.T @ (shares[:, None] * design) + penalty * np.diag([0] + [1] * width)
    expected = np.r_[1, goal] @ np.linalg.solve(normal, design.T @ (shares * y))
    assert means.balanced(*map(torch.tensor, (shares, x, goal))).numpy() @ y == pytest.approx(expected)


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_the_variance_is_that_of_many_draws(correlation):
    random, groups = np.random.default_rng(0), torch.arange(400) // 4
    weights, sizes = torch.tensor(random.dirichlet([2] * 400)), torch.tensor(random.uniform(0.5, 2, (400, 1)))
    own, common = (torch.tensor(random.normal(size=(400, 2000))) for _ in range(2))
    errors = sizes * ((1 - correlation) ** 0.5 * own + correlation**0.5 * common[groups])
    found = means.variance_of_sum(errors - weights @ errors, sizes.square(), weights, weights, groups)
    assert float(found.mean()) == pytest.approx(float((weights @ errors).var()), rel=0.1)


def test_a_wrong_kernel_or_a_wrong_ratio_still_gives_the_mean():
    x, y, target = problem(900, 2000)
    curved = linear(ratio=true_ratio, weighting="none").fit(x, y + 4 * x[:, 0] ** 2, target).target_mean()
    unweighted = linear(ratio=lambda rows: 1 + 0 * rows[:, 0]).fit(x, y, target).target_mean()
    assert abs(curved.value - 9) < 2.5 * curved.standard_error < 1.5
    assert abs(unweighted.value - 4) < 2.5 * unweighted.standard_error
    assert unweighted.standard_error == pytest.approx((1.25 / 900 + 4 / 2000) ** 0.5, rel=0.1)


def test_the_interval_and_the_text():
    x, y, target = problem(40)
    mean = linear().fit(x, y, target).target_mean()
    assert isinstance(mean.value, float) and isinstance(mean.standard_error, float) and mean.known
    assert mean.interval() == pytest.approx(stats.norm.interval(0.9, mean.value, mean.standard_error))
    ratio = np.ptp(mean.interval(0.99)) / np.ptp(mean.interval(0.5))
    assert ratio == pytest.approx(stats.t.ppf(0.995, mean.freedom) / stats.t.ppf(0.75, mean.freedom))
    assert f"{mean.value:.3f}"[:-1] in repr(mean)
    with pytest.raises(ValueError, match="x_target"):
        linear().fit(x, y).target_mean()


def test_outputs_keep_their_units_and_constant_ones_are_exact():
    x, y, target = problem()
    mean = linear().fit(x, np.c_[y, 1e9 + 1e-3 * y, 0 * y], target).target_mean()
    assert mean.value[1] - 1e9 == pytest.approx(1e-3 * mean.value[0], rel=1e-3)
    assert mean.standard_error[1] == pytest.approx(1e-3 * mean.standard_error[0], rel=1e-2)
    assert mean.value[2] == mean.standard_error[2] == 0


def test_copies_and_rows_of_one_unit_add_no_certainty():
    x, y, target = problem(100, 100)
    once = linear(ratio=true_ratio).fit(x, y, target).target_mean()
    thrice, units = [part.repeat(3, 0) for part in (x, y, target)], np.arange(300) // 3
    blurred = [part + 0.1 * np.random.default_rng(1).normal(size=part.shape) for part in thrice]
    for model in (
        linear(ratio=true_ratio).fit(*thrice),
        linear(ratio=true_ratio).fit(*blurred, groups=units, target_groups=units),
    ):
        assert model.target_mean().standard_error == pytest.approx(once.standard_error, rel=0.1)


def test_the_sources_survey_weights_count():
    x, y, target = problem()
    hidden = np.arange(200) % 2  # oversampled: the population has 10%
    plain, weighted = (
        linear().fit(x, y + 10 * hidden, target, weights).target_mean() for weights in (None, 9 - 8 * hidden)
    )
    assert abs(weighted.value - 5) < 2 * weighted.standard_error and plain.value > 8


def test_the_targets_survey_weights_count_and_weight_zero_is_no_row():
    x, y, _ = problem(400)
    target = np.random.default_rng(1).normal(size=(600, 2))
    weights = true_ratio(torch.tensor(target))
    model = linear().fit(x, y, target, target_weights=weights)
    mean = model.target_mean()
    assert abs(mean.value - 4) < 2 * mean.standard_error < 0.4
    assert np.corrcoef(model.ratios.log(), x[:, 0])[0, 1] > 0.8
    padded = linear().fit(x, y, np.r_[target + 50, target], target_weights=np.r_[0 * weights, 7 * weights])
    assert padded.target_mean().interval() == pytest.approx(mean.interval(), rel=1e-4)
    for arguments, message in [
        ({"x_target": target, "target_weights": 0 * weights}, "target_weights are all zero"),
        ({"x_target": target, "target_groups": [1, 2]}, "target_groups"),
        ({"target_weights": weights}, "need x_target"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(x, y, **arguments)


def test_a_ratio_with_exact_zeros_and_an_ignored_column():
    x, y, target = problem(300, 600)
    x, target = np.c_[x, np.arange(300) % 2], np.c_[target, np.full(600, 30)][target[:, 0] > 0]
    model = linear(ratio=lambda rows: true_ratio(rows) * (rows[:, 0] > 0) / 0.69, ignore=2).fit(x, y, target)
    assert 0 < model.target_mean().standard_error < 0.2


def test_poor_overlap_gives_no_confident_number():
    x, y, target = problem()
    with pytest.warns(cs.OverlapWarning):
        model = cs.ShiftRegressor(RBF().requires_grad_(False)).fit(x, y, target + 50)
    with pytest.warns(cs.OverlapWarning, match="mean is unknown"):
        mean = model.target_mean()
    assert mean.interval() == (-np.inf, np.inf) and np.isfinite(mean.value) and "unknown" in repr(mean)


def test_the_share_of_a_rare_class_stays_a_share_with_some_doubt():
    x, _, target = problem()
    y = x[:, 0].argsort().argsort() < 2
    mean = cs.ShiftClassifier(RBF().requires_grad_(False)).fit(x, y, target).target_mean()
    assert 0 <= mean.value[1] < 0.02 and mean.value.sum() == pytest.approx(1) and mean.standard_error[1] > 1e-3
