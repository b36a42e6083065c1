"""The certified low-rank fit, at sizes that a dense solve can check. Its samples are cut down to match."""

import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import array, problem, relative_error
from torch_covshift import solvers
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Sobolev, Warped
from torch_covshift.solvers.certified import centers, certificate, prior, solver

COUNT = 3000


@pytest.fixture(autouse=True)
def as_for_many_rows(monkeypatch):
    monkeypatch.setattr(solver, "most_certified_centers", lambda *_: 1100)
    for name, value in {"_FIRST_POOL": 600, "_LEAST_POOL": 1500, "_FIRST_STEP": 32}.items():
        monkeypatch.setattr(centers, name, value)
    monkeypatch.setattr(certificate, "_SAMPLE", 500)
    monkeypatch.setattr(centers, "_OUTLIERS", 30)
    monkeypatch.setattr(solver, "_SURVEY_CENTERS", 96)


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
def test_no_certified_fit_is_more_than_its_promise_off(kind, seed):
    x, y, weights = awkward(kind, seed)
    lengthscale, penalty = (1.5, 2.0, 1.2)[seed % 3], (1e-4, 1e-6, 1e-5)[seed % 3]
    target = 0.3 * x[-200:] + 2
    model = cs.KernelRidge(RBF(lengthscale), penalty).fit(x.astype(np.float32), y, weights, x_target=target)
    x = x.astype(np.float32)
    queries = [x[-200:], x[np.argsort(-np.abs(x).max(1))[:30]], 1.5 * x[:200], target]
    expected = reference.ridge(reference.rbf(lengthscale), x, y, np.vstack(queries), penalty, weights)
    if (
        kind != "heavy tails" or seed % 3 == 0
    ):  # under the smaller penalties, too many rows stand alone for centres to pay
        assert model.solution.method == "certified" and 0 < model.solution.bound <= 1e-3
    for query, part in zip(queries, np.split(expected, np.cumsum(list(map(len, queries)))), strict=False):
        assert distance(model.predict(query), part, expected[:200].std()) < 1e-3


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
    monkeypatch.setattr(centers.GrowingCenters, "grow", lambda self, most: sizes.append(len(self)) or grow(self, most))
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
