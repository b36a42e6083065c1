"""The certified low-rank fit, at sizes that a dense solve can check. Its samples are cut down to match."""

import io
import re
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import array, problem, relative_error
from torch_covshift import solvers
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Sobolev, Warped
from torch_covshift.solvers import costs
from torch_covshift.solvers.certified import centers, certificate, prior, solver, variances
from torch_covshift.solvers.primal import base

COUNT = 3000


@pytest.fixture(autouse=True)
def as_for_many_rows(monkeypatch):
    monkeypatch.setattr(costs.CertifiedCosts, "most_centers", lambda _: 1100)
    for name, value in {"_FIRST_POOL": 600, "_LEAST_POOL": 1500, "_FIRST_STEP": 32}.items():
        monkeypatch.setattr(centers, name, value)
    monkeypatch.setattr(certificate, "_SAMPLE", 500)
    monkeypatch.setattr(centers, "_OUTLIERS", 30)
    for module in (centers, solver):
        monkeypatch.setattr(module, "SURVEY_CENTERS", 96)


def distance(found, expected, spread):
    return np.sqrt(np.mean((array(found) - expected) ** 2)) / spread


def awkward(kind, seed):
    """Rows, labels and weights of a kind that random centres serve badly."""
    random = np.random.default_rng(seed)
    x, weights = random.normal(size=(COUNT, 3)), np.ones(COUNT)
    if kind == "heavy tails":
        x = random.standard_t(3, size=x.shape)
    elif kind == "far clusters":
        x[:25] += 9
        x[25:28] -= 12
    elif kind == "skewed weights":
        weights = np.exp(2.5 * x[:, 0] - 3) * (x[:, 1] < 1)
    elif kind == "copies":
        x = x[random.integers(700, size=COUNT)].round(1)
    noise = random.standard_t(4, size=COUNT) * random.choice([0.01, 0.3])
    return x, np.sin(x).sum(1) + noise, weights


@pytest.mark.parametrize("seed", (0, 1, 2, 6))
@pytest.mark.parametrize("kind", ["heavy tails", "far clusters", "skewed weights", "copies"])
def test_no_certified_fit_is_further_off_than_its_bound(kind, seed):
    x, y, weights = awkward(kind, seed)
    x, random = x.astype(np.float32), np.random.default_rng(seed + 100)
    lengthscale, penalty = (1.5, 2.0, 1.2)[seed % 3], (1e-4, 1e-6, 1e-5)[seed % 3]
    typical = x[random.choice(COUNT, 300, p=weights / weights.sum())]
    queries = [typical, x[np.argsort(-np.abs(x).max(1) * (weights > 0))[:30]], 1.5 * typical]
    targets = [width * random.normal(size=(200, 3)) + 1.5 * random.normal(size=3) for width in (0.3, 0.02)]
    expected = reference.ridge(reference.rbf(lengthscale), x, y, np.vstack(queries + targets), penalty, weights)
    *expected, _ = np.split(expected, np.cumsum(list(map(len, queries + targets))))
    spread = expected[0].std()
    for target, on_target in zip(targets, expected[3:]):
        model = cs.KernelRidge(RBF(lengthscale), penalty).fit(x, y, weights, x_target=target)
        # Under the smaller penalties, too many rows of the heavy tails stand alone for centres to pay.
        if kind != "heavy tails" or seed % 3 == 0:
            assert model.solution.method == "certified" and 0 < model.solution.bound <= 1e-3
        distances = [distance(model.predict(query), part, spread) for query, part in zip(queries, expected)]
        distances.append(distance(model.predict(target), on_target, np.clip(on_target.std(), 1e-3 * spread, spread)))
        assert max(distances) < (model.solution.bound or 1e-3)


@pytest.mark.parametrize(("points", "most"), [(1, 4.0), (200, 1.9)])
def test_noise_rarely_hides_the_truth_and_adds_little_where_it_is_spread_out(points, most):
    """The truth and the noise have one norm each, in 400 columns. A plain estimate of one point is short in half."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(points, 9, 400, generator=generator, dtype=torch.float64) / points**0.5
    sizes = certificate._upper_size(points**-0.5 + noise[:, 0], noise[:, 1:])
    assert sizes.quantile(0.01) > 1 and sizes.median() < most


def test_ten_times_the_rows_take_hardly_more_centres_and_no_more_iterations(monkeypatch):
    counts, result = [], solver._PreparedCertified._result
    monkeypatch.setattr(solver._PreparedCertified, "_result", lambda *a: counts.append(len(a[1])) or result(*a))
    few, many = (cs.KernelRidge(RBF(1.5), 1e-4).fit(*problem(count)[:3]).solution for count in (20_000, 200_000))
    assert few.method == many.method == "certified"
    assert counts[1] <= 1.3 * counts[0] and many.iterations <= few.iterations + 1


@pytest.mark.parametrize(
    ("kind", "kernel", "formula", "width"),
    [
        ("heavy tails", RBF(2.0), reference.rbf(2.0), 3),
        ("skewed weights", RBF(0.6), reference.rbf(0.6), 2),
        ("far clusters", Matern(2.5, 1.0), reference.matern(2.5), 1),
    ],
)
def test_variances_come_from_centres_and_a_sample_also_after_a_load(kind, kernel, formula, width, monkeypatch):
    monkeypatch.setitem(costs.MOST_DENSE_ROWS, "cpu", 0)
    monkeypatch.delattr(variances, "row_variances")
    x, y, weights = awkward(kind, 0)
    x = x[:, :width]
    query = torch.tensor(np.vstack([x[:100], 1.5 * x[-100:] + 1, x[:3] + 50]), requires_grad=True)
    model, loaded = cs.KernelRidge(kernel, 1e-4).fit(x, y, weights), cs.KernelRidge(kernel)
    loaded.load_state_dict(model.state_dict())
    found, expected = loaded.variance(query), reference.variance(formula, x, query, 1e-4, weights)
    assert np.abs(array(found) / expected - 1).max() < 0.03
    assert torch.equal(found, model.variance(query))
    step = 1e-5 * torch.ones_like(query)
    slopes = (model.variance(query + step) - model.variance(query - step)) / 2e-5
    assert relative_error(torch.autograd.grad(found.sum(), query)[0].sum(1), slopes) < 1e-4


def test_variances_of_many_rows_need_only_some_of_them(monkeypatch):
    """Each of 300 points is repeated 400 times, which makes one row of 400 times the weight."""
    sizes, draw = [], variances._samples
    monkeypatch.setattr(variances, "_samples", lambda *a: sizes.extend(draw(*a)) or sizes)
    x, y, weights, query = problem(300, 3, queries=300)
    model = cs.KernelRidge(RBF(3.0), 1e-3).fit(x.repeat(400, 1), y.repeat(400), weights.repeat(400))
    errors = array(model.variance(query)) / reference.variance(reference.rbf(3.0), x, query, 1e-3, weights) - 1
    assert np.abs(errors).max() < 0.05 and len(sizes[0][0]) < 60_000


def test_a_card_certifies_too(device, monkeypatch):
    monkeypatch.setattr(costs, "most_dense_rows", lambda *_: 0)
    x, y, weights, query = problem(1500, 2, dtype=torch.float32, device=device)
    model = cs.KernelRidge(RBF(1.5), 1e-5).fit(x, y, weights, x_target=query)
    assert model.solution.method == "certified" and isinstance(model.state.evidence, variances.CertifiedWeights)
    assert relative_error(model(query), reference.ridge(reference.rbf(1.5), x, y, query, 1e-5, weights)) < 1e-3
    expected = reference.variance(reference.rbf(1.5), x, query, 1e-5, weights)
    assert np.abs(array(model.variance(query)) / expected - 1).max() < 0.03


@pytest.mark.parametrize(
    ("chosen", "stage"),
    [(None, "certified fit"), (solvers.Nystrom(500), "features"), (solvers.RandomFeatures(500), "features")],
)
def test_a_long_fit_says_how_long_before_it_passes_over_the_rows(chosen, stage, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(costs, "_FLOPS_PER_SECOND", 1e3)
    monkeypatch.setattr(base, "_FEWEST_TIMED_ENTRIES", 0)
    monkeypatch.setattr(centers.GrowingCenters, "survey", Mock(side_effect=InterruptedError))
    monkeypatch.setattr(base, "Design", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        cs.KernelRidge(RBF(1.5), 1e-5, chosen).fit(*problem(COUNT)[:3])
    assert re.search(rf"{stage} \(about [\d,]+ (hours|days) to fit\)", stream.getvalue())


def test_a_refit_holds_on_the_narrow_target_of_the_fit():
    x, y, _ = awkward("copies", 1)
    target = 0.03 * x[:64] + [2.5, 2.5, 0]
    model = cs.KernelRidge(RBF(1.5), 1e-4).fit(x, -y, x_target=target)
    loaded = cs.KernelRidge(RBF())
    loaded.load_state_dict(model.state_dict())
    expected = reference.ridge(reference.rbf(1.5), x, y, target, 1e-4)
    for each in (model, loaded):
        assert distance(each.refit(y).predict(target), expected, expected.std()) < 1e-3
        assert each.state.target is not None
    assert model.forget_rows().state.target is None


@pytest.mark.parametrize("intercept", [True, False])
def test_paths_outputs_and_norms(intercept, device):
    x, y, weights, query = problem(COUNT, outputs=2, dtype=torch.float32, device=device)
    y = torch.cat([y + 50, y[:, :1] * 0], 1)
    solvers_ = solvers.Exact(), solvers.Cholesky()
    path, dense = (cs.ridge_path(RBF(1.5), x, y, [1e-2, 1e-5], weights, each, intercept) for each in solvers_)
    if device.type == "cpu":  # a card factors so few rows
        assert path.solution.method == "certified" and path.solution.residual <= 1e-4
    assert relative_error(path(query) - 50 * intercept, dense(query) - 50 * intercept) < 1e-3
    assert relative_error(path.hilbert_norm, dense.hilbert_norm) < 1e-2
    assert not path(query)[..., 2].any() and path.coefficients.shape == (2, COUNT, 3)


def test_it_is_an_exact_fit_to_everything_else(monkeypatch):
    x, y, weights, query = problem(COUNT, outputs=2)
    kernel, loaded = 2 * RBF(1.5) + Linear(), cs.KernelRidge(2 * RBF() + Linear())
    batches = zip(*(part.split(700) for part in (x, y[:, 0], weights)))
    model, dense = (
        cs.KernelRidge(kernel, 1e-5).fit(batches, keep=True),
        cs.KernelRidge(kernel, 1e-5, solvers.Cholesky()),
    )
    loaded.load_state_dict(model.state_dict())
    assert loaded.solution.bound == model.solution.bound is not None
    assert relative_error(loaded(query), dense.fit(x, y[:, 0], weights)(query)) < 1e-3
    assert relative_error(loaded.variance(query), dense.variance(query)) < 1e-6
    monkeypatch.delattr(centers.GrowingCenters, "survey")
    assert relative_error(model.refit(y[:, 1])(query), dense.refit(y[:, 1])(query)) < 1e-3


def test_a_stopped_fit_has_no_bound_until_it_is_resumed():
    x, y, weights, query = problem(COUNT)
    model, seen = cs.KernelRidge(RBF(1.5), 1e-5), []
    model.fit(x, y, weights, callback=lambda iteration, _: seen.append(iteration) or iteration == 1)
    assert (model.solution.converged, model.solution.bound) == (False, None)
    model.resume(lambda iteration, _: seen.append(iteration))
    assert model.solution.bound <= 1e-3 and seen == list(range(1, model.solution.iterations + 1))
    assert relative_error(model(query), reference.ridge(reference.rbf(1.5), x, y, query, 1e-5, weights)) < 1e-3


@pytest.mark.parametrize(("kernel", "formula"), [(Matern(0.5), reference.matern(0.5)), (RBF(0.3), reference.rbf(0.3))])
def test_a_high_rank_is_found_early_and_left_to_conjugate_gradients(kernel, formula, monkeypatch):
    sizes, grow = [], centers.GrowingCenters.grow
    monkeypatch.setattr(centers.GrowingCenters, "grow", lambda self, *a: sizes.append(len(self)) or grow(self, *a))
    x, y, weights, query = problem(COUNT, 4)
    model = cs.KernelRidge(kernel, 1e-5).fit(x, y, weights)
    assert (model.solution.method, model.solution.bound) == ("conjugate gradients", None) and 0 < max(sizes) < 100
    assert relative_error(model(query), reference.ridge(formula, x, y, query, 1e-5, weights)) < 1e-3


def test_a_certificate_that_fails_late_hands_its_fit_on(monkeypatch):
    monkeypatch.setattr(solver, "ALLOWED", 1e-15)
    x, y, weights, query = problem(COUNT)
    model = cs.KernelRidge(RBF(1.5), 1e-5).fit(x, y, weights)
    assert model.solution.method == "conjugate gradients" and model.solution.residual <= 1e-4
    assert relative_error(model(query), reference.ridge(reference.rbf(1.5), x, y, query, 1e-5, weights)) < 1e-3


def test_what_needs_the_full_solve_gets_it():
    x, y, _, _ = problem(COUNT)
    models = [cs.KernelRidge(RBF(2), solver=each) for each in (solvers.ConjugateGradient(), solvers.Exact(False))]
    models += [cs.KernelRidge(Sobolev()), cs.ConstrainedRegression(RBF(2))]
    assert {model.fit(x.abs(), y).solution.method for model in models} == {"conjugate gradients"}


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_table_of_one_row_repeated(value):
    x, y = torch.full((COUNT, 2), value), torch.arange(COUNT) % 2
    assert cs.KernelRidge(RBF() * Linear()).fit(x, y).predict(x[:1]) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(
    "kernel",
    [
        RBF([1.0, 2.0]),
        2 * Matern() + Linear(),
        RationalQuadratic() * Polynomial(2, 3.0),
        Warped(RBF(), torch.nn.Tanh()),
    ],
)
@torch.no_grad()
def test_prior_draws_have_the_kernel_as_covariance(kernel, monkeypatch):
    monkeypatch.setattr(prior, "DRAWS", 4000)
    x = problem(12, 2)[0]
    draws = prior.prior_draws(kernel, x, x[:1], torch.float64)
    assert relative_error(draws @ draws.T / 4000, kernel(x)) < 0.15
    assert torch.allclose(prior.prior_draws(kernel, x[5:], x[:1], torch.float64), draws[5:])


@torch.no_grad()
def test_prior_draws_show_a_remainder_a_million_times_below_the_kernel(monkeypatch):
    monkeypatch.setattr(prior, "DRAWS", 200)
    grid = torch.arange(-8, 8, 0.45, dtype=torch.float64)[:, None]
    between = grid[10:-10] + 0.225
    interpolation = np.linalg.solve(reference.rbf()(grid, grid), reference.rbf()(grid, between)).T
    remainder = (1 - (interpolation * reference.rbf()(between, grid)).sum(1)).mean()
    at_grid, at_between = (array(prior.prior_draws(RBF(), x, grid[:1], torch.float64)) for x in (grid, between))
    assert remainder < 1e-6 and np.mean((at_between - interpolation @ at_grid) ** 2) == pytest.approx(
        remainder, rel=0.5, abs=0
    )
