"""What ShiftRegressor chooses, and how well it predicts."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import torch_covshift as cs
from torch_covshift.selection.sizes import Sizes


def curved(seed, count=300, noise=0.1):
    random = np.random.default_rng(seed)
    x, z = random.normal(0, 1, count), random.normal(0.8, 0.5, 500)
    return x, x**2 + random.normal(0, noise, count), z


def error(model, z):
    return np.mean((model.predict(z) - z**2) ** 2)


TRUE_RATIO = cs.ratios.Known(source=Normal(0.0, 1.0), target=Normal(0.8, 0.5))


@pytest.mark.parametrize("seed", range(3))
def test_auto_weights_a_line_on_a_curve_and_recovers_most_of_the_gain(seed):
    x, y, z = curved(seed)
    auto, plain = (cs.ShiftRegressor(cs.kernels.Linear(), weighting=how).fit(x, y, z) for how in ("auto", "none"))
    best = np.mean((np.polyval(np.polyfit(z, z**2, 1), z) - z**2) ** 2)
    assert auto.report.weighting.exponent > 0
    assert error(plain, z) - error(auto, z) > 0.9 * (error(plain, z) - best)
    assert "they lower the estimated target risk" in str(auto.report)


def test_auto_leaves_a_flexible_kernel_unweighted():
    x, y, z = curved(0)
    model = cs.ShiftRegressor().fit(x, y, z)
    assert model.report.weighting.exponent == 0
    assert error(model, z) < 0.003
    assert sum(kernel.share for kernel in model.report.kernels) == pytest.approx(1)


def test_truncated_is_the_papers_estimator():
    x, y, z = curved(0, 100)
    kernel, ratios = cs.kernels.RBF(0.7).requires_grad_(False), lambda rows: (3 * rows[:, 0] - 1).exp()
    model = cs.ShiftRegressor(kernel, ratios, "truncated", penalty=1e-3).fit(x, y)
    weights = np.minimum(np.exp(3 * x - 1), 10)
    assert weights.max() == 10
    expected = cs.KernelRidge(kernel, 1e-3).fit(x, y, weights).predict(z)
    np.testing.assert_allclose(model.predict(z), expected, atol=1e-8)


@pytest.mark.parametrize("weighting", ["truncated", "doubly_robust"])
@pytest.mark.parametrize(("kernel", "most"), [(cs.kernels.Linear(), 0.2), (None, 0.02)])
def test_forced_weightings(weighting, kernel, most):
    x, y, z = curved(1)
    model = cs.ShiftRegressor(kernel, weighting=weighting).fit(x, y, z[:200])
    assert error(model, z) < most
    assert len(model.report.kernels) == 1
    assert "as asked" in str(model.report)


@pytest.mark.parametrize("ratio", [cs.ratios.ULSIF(), cs.ratios.KLIEP(), cs.ratios.KMM(), TRUE_RATIO])
def test_every_ratio_serves(ratio):
    x, y, z = curved(2)
    model = cs.ShiftRegressor(cs.kernels.Linear(), ratio).fit(x, y, z)
    assert error(model, z) < 0.25
    assert np.isfinite(model.interval(z)[0]).mean() > 0.95
    assert model.report.ratio == type(ratio).__name__
    assert not getattr(ratio, "fitted", False)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_ratio_that_leaves_almost_no_rows_is_set_aside(rows):
    x, y, z = curved(2, 50)
    ratio, solver = lambda at: at[:, 0] < np.sort(x)[rows], cs.solvers.ConjugateGradient()
    model = cs.ShiftRegressor(cs.kernels.Linear(), ratio, "truncated", solver).fit(x, y, z)
    assert np.isfinite(model.predict(z)).all()
    assert "too few source rows" in str(model.report)


def test_a_fitted_ratio_is_used_as_it_is():
    x, y, z = curved(2)
    ratio = cs.ratios.Classifier().fit(source=x, target=z)
    np.testing.assert_array_equal(cs.ShiftRegressor(cs.kernels.Linear(), ratio).fit(x, y).ratios, ratio(x))


def test_a_given_kernel_learns_one_lengthscale_per_feature():
    x = np.random.default_rng(0).normal(size=(250, 6))
    model = cs.ShiftRegressor(cs.kernels.RBF()).fit(x[:150] * 10.0 ** np.arange(6), np.sin(3 * x[:150, 0]))
    assert np.median(np.abs(model.predict(x[150:] * 10.0 ** np.arange(6)) - np.sin(3 * x[150:, 0]))) < 0.02


def test_a_kernel_with_an_origin_sees_unscaled_features():
    x = np.linspace(0, 1, 100)
    assert np.abs(cs.ShiftRegressor(cs.kernels.Sobolev()).fit(x, x**2).predict(x) - x**2).max() < 0.02


@pytest.mark.parametrize(
    "solver", [cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(40), cs.solvers.RandomFeatures(200)]
)
def test_forced_solvers(solver):
    x, y, z = curved(3)
    model = cs.ShiftRegressor(cs.kernels.RBF(), solver=solver).fit(x, y, z)
    assert error(model, z) < 0.005
    assert ("an approximation" in str(model.report)) == (not isinstance(solver, cs.solvers.ConjugateGradient))


@pytest.mark.parametrize(
    ("count", "weighting", "leave_one_out", "solver"),
    [
        (200, "auto", True, "Exact"),
        (201, "auto", True, "Patches"),
        (201, "truncated", False, "Exact"),
        (250, "truncated", False, "ConjugateGradient"),
        (251, "truncated", False, "Nystr"),
    ],
)
def test_each_side_of_each_size_threshold(count, weighting, leave_one_out, solver, monkeypatch):
    sizes = Sizes(leave_one_out_rows=200, stored_rows=249, exact_rows=250, centres=60, patch_rows=40, patch_centres=30)
    monkeypatch.setattr("torch_covshift.search.regression.sizes_for", lambda device: sizes)
    x, y, z = curved(4, count)
    model = cs.ShiftRegressor(weighting=weighting).fit(x, y, z)
    assert model.report.leave_one_out == leave_one_out
    assert model.report.solver.startswith(solver)
    assert model.report.approximate == (solver in ("Patches", "Nystr"))
    assert error(model, z) < 0.006


def test_intervals_cover_the_target_where_source_intervals_would_not():
    coverages = []
    for seed in range(8):
        x, _, z = curved(seed, 400)
        y, labels = (np.random.default_rng(seed + 50).normal(rows, np.exp(rows)) for rows in (x, z))
        fits = (cs.ShiftRegressor(cs.kernels.Linear()).fit(x, y, target) for target in (z, None))
        coverages.append([np.mean((low <= labels) & (labels <= high)) for low, high in (f.interval(z) for f in fits)])
    weighted, plain = np.mean(coverages, 0)
    assert 0.88 < weighted < 0.93
    assert plain < 0.85


def test_intervals_allow_for_what_the_kernel_learns_from_few_rows():
    coverages = []
    for seed in range(8):
        x, noise = np.split(np.random.default_rng(seed).normal(size=(1060, 13)), [12], 1)
        y = np.sin(x[:, 0]) + noise[:, 0]
        low, high = cs.ShiftRegressor().fit(x[:60], y[:60]).interval(x[60:])
        coverages.append(np.mean((low <= y[60:]) & (y[60:] <= high)))
    assert 0.83 < np.mean(coverages) < 0.96  # plain leave-one-out residuals cover 0.76


def test_intervals_widen_with_the_noise_and_the_coverage(device):
    random = np.random.default_rng(0)
    x = torch.tensor(random.normal(size=300), device=device)
    model = cs.ShiftRegressor().fit(x, x + torch.tensor(random.normal(size=300), device=device) * (x / 2).exp())
    narrow, wide = (torch.sub(*model.interval(x.new_tensor([-1, 1]), level)[::-1]) for level in (0.5, 0.9))
    assert (wide > narrow).all()
    assert float(wide[1] / wide[0]) == pytest.approx(np.e, rel=0.25)


def test_labels_that_pile_up_at_a_limit_are_not_predicted_beyond_it():
    x = np.random.default_rng(0).normal(size=200)
    assert cs.ShiftRegressor().fit(x, x.clip(max=1)).predict(np.linspace(0, 5, 50)).max() <= 1
    assert cs.ShiftRegressor().fit(x, x).predict([x.max() + 0.5]) > x.max() + 0.3
