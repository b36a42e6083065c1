"""Predictive variances of every solver, against ordinary kriging."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs
from tests import reference, saved_models
from tests.reference import array, problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, Sobolev
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures, costs
from torch_covshift.solvers.dual import variances
from torch_covshift.solvers.primal import iterative

EXACT = [None, Cholesky(), ConjugateGradient(), Nystrom(300), Nystrom(300, method="cg")]
APPROXIMATE = [Nystrom(9), Nystrom(9, method="cg"), RandomFeatures(10), RandomFeatures(10, method="cg")]


@pytest.fixture
def by_iteration(monkeypatch):
    """As for rows too many to factor."""
    monkeypatch.setattr(variances, "_dense_fits", lambda matrix: False)


def hard_problem(count, width=3, device="cpu", dtype=torch.float64):
    """With copies and zero weights, and queries on the rows, near them and far away."""
    x, y, weights, query = problem(count, width, device=device, dtype=dtype, queries=60)
    x[:10], weights[10:20] = x[20], 0
    query[:20], query[50:] = x[5:25], 4 * query[50:]
    return x, y, weights, query


def worst(found, expected):
    return np.abs(array(found) / expected - 1).max()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("solver", EXACT, ids=repr)
def test_variances_are_those_of_kriging(solver, intercept, device):
    x, y, weights, query = hard_problem(200, device=device)
    found = cs.KernelRidge(Matern(1.5, 2.0), 1e-4, solver, intercept).fit(x, y, weights).variance(query)
    assert (found.shape, found.device) == ((60,), x.device)
    assert worst(found, reference.variance(reference.matern(1.5, 2.0), x, query, 1e-4, weights, intercept)) < 1e-6


@given(st.integers(1, 40), st.integers(1, 4), st.floats(-6, 1), st.booleans(), st.integers(0, 99))
def test_random_problems_and_polynomials(count, width, log_penalty, intercept, seed):
    x, y, weights, query = problem(count, width, seed=seed)
    for kernel, formula in ((RBF(2), reference.rbf(2)), (Polynomial(2), reference.polynomial(2, 1))):
        found = cs.KernelRidge(kernel, 10**log_penalty, intercept=intercept).fit(x, y, weights**3).variance(query)
        assert (
            relative_error(found, reference.variance(formula, x, query, 10**log_penalty, weights**3, intercept)) < 1e-5
        )


@pytest.mark.parametrize("intercept", [True, False])
def test_the_sobolev_kernel_takes_ties_zeros_and_points_past_the_end(intercept, device):
    x, y, weights, query = hard_problem(300, 1, device)
    x, query = x.abs().round(decimals=1), query.abs()
    query[:5] = x[:5]
    query[5] = 0
    model = cs.KernelRidge(3 * Sobolev(), 3e-4, intercept=intercept).fit(x, y, weights)
    expected = 3 * reference.variance(reference.sobolev, x, query, 1e-4, weights, intercept)
    np.testing.assert_allclose(array(model.variance(query)), expected, rtol=1e-8, atol=1e-12)
    assert torch.autograd.gradcheck(model.variance, query[-12:].requires_grad_())


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("kernel", "formula", "width", "penalty"),
    [
        (RBF(2.0), reference.rbf(2.0), 3, 1e-4),
        (RBF(2.0), reference.rbf(2.0), 8, 1e-5),
        (Matern(1.5, 2.0), reference.matern(1.5, 2.0), 5, 1e-4),
        (Matern(0.5) + Linear(), lambda x, z: reference.matern(0.5)(x, z) + array(x) @ array(z).T, 2, 1e-7),
    ],
    ids=["low rank", "smooth", "rough", "nearly noiseless"],
)
def test_iterative_variances_are_within_five_percent(kernel, formula, width, penalty, intercept, by_iteration, device):
    x, y, weights, query = hard_problem(1200, width, device, torch.float32)
    model = cs.KernelRidge(kernel, penalty, intercept=intercept).fit(x, y, weights)
    found = model.variance(query)
    assert worst(found, reference.variance(formula, x, query, penalty, weights, intercept)) < 0.05
    assert worst(model.variance(query[7:9]), array(found[7:9])) < 1e-2 and model.variance(query[:0]).shape == (0,)


def test_iterative_variances_have_the_dense_gradient(monkeypatch):
    x, y, weights, query = hard_problem(1000, 4)
    model, gradients = cs.KernelRidge(Matern(2.5, 1.5), 1e-4).fit(x, y, weights), []
    for dense in (True, False):
        monkeypatch.setattr(variances, "_dense_fits", lambda matrix: dense)  # noqa: B023
        gradients += torch.autograd.grad(model.release().variance(query.requires_grad_()).sum(), query)
    assert 0 < (gradients[1] - gradients[0]).norm(dim=1).div(gradients[0].norm(dim=1)).max() < 0.02


def test_slow_iterations_give_way_to_a_factor(monkeypatch):
    monkeypatch.setattr(costs, "most_dense_variance_rows", lambda device: 0)
    monkeypatch.setattr(variances, "_ITERATIONS_BEFORE_DENSE", 1)
    x, y, weights, query = hard_problem(1000, 2)
    found = cs.KernelRidge(RBF(0.1), 1e-7).fit(x, y, weights).variance(query)
    assert worst(found, reference.variance(reference.rbf(0.1), x, query, 1e-7, weights)) < 1e-6


@pytest.mark.parametrize("solver", APPROXIMATE, ids=repr)
def test_approximations_have_the_variance_of_their_features(solver, device):
    x, y, weights, query = hard_problem(400, device=device)
    features = cs.features.Nystrom(RBF(), 9) if isinstance(solver, Nystrom) else cs.features.RandomFourier(RBF(), 10)
    phi, phi_query = (array(features.fit(x, weights)(rows)) for rows in (x, query))
    missed = 1 - np.square(phi_query).sum(1)  # of k(z, z); none for pairs of waves
    expected = reference.variance(reference.polynomial(1, 0), phi, phi_query, 1e-3, weights) + missed
    assert worst(cs.KernelRidge(RBF(), 1e-3, solver).fit(x, y, weights).variance(query), expected) < 1e-6


def test_a_long_stream_keeps_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(iterative, "_FEWEST_EVIDENCE_ROWS", 5000)
    x, y, weights, query = problem(60_000)
    batches = list(zip(*(part.split(7000) for part in (x, y, weights))))
    sampled, whole = (cs.KernelRidge(RBF(2), 1e-6, Nystrom(40, method=name)).fit(batches) for name in ("cg", "direct"))
    assert sum(part.numel() for part in sampled.state_dict().values()) < 25_000
    assert 0 < worst(sampled.variance(query), array(whole.variance(query))) < 0.05


@pytest.mark.parametrize(
    ("kernel", "solver"),
    [(Linear(), None), *((Matern(2.5), solver) for solver in [None, ConjugateGradient(), *APPROXIMATE])],
)
def test_variances_are_differentiable_and_survive_a_load(kernel, solver, device):
    x, y, weights, query = hard_problem(100, device=device)
    model, loaded = cs.KernelRidge(kernel, 1e-2, solver).fit(x, y, weights), cs.KernelRidge(kernel)
    expected = model.variance(query)
    loaded.load_state_dict(model.state_dict())
    for part in (x, weights):
        part.zero_()
    for other in (loaded, copy.deepcopy(model), model.release()):
        assert torch.equal(other.variance(query), expected)
    assert torch.autograd.gradcheck(loaded.variance, query[18:22].clone().requires_grad_())
    assert isinstance(model.variance(array(query)), np.ndarray) and model.variance(query[:0]).shape == (0,)


def test_a_fit_by_qr_factors_has_variances_too():
    x, y, weights, query = problem(200, 2)
    x = x[:, :1].repeat(1, 2)  # copied columns leave the normal equations singular but for the penalty
    query = query[:, :1].repeat(1, 2)
    model = cs.KernelRidge(Linear(), 1e-12).fit(x, y, weights)
    assert model.state.evidence.summary.is_root
    assert (
        worst(model.variance(query), 1e-6 * reference.variance(reference.polynomial(1, 0), x, query, 1e-6, weights))
        < 1e-4
    )


def test_variances_are_never_negative():
    x = torch.linspace(0, 1, 300, dtype=torch.float64)
    found = cs.KernelRidge(1e4 * RBF(3.0), 1e-12).fit(x, x * 0).variance(x)
    assert found.min() >= 0 and found.max() < 1e-9


def test_paths_and_constrained_fits_have_one_variance_for_each_penalty():
    x, y, weights, query = problem(100, outputs=2)
    path = cs.ridge_path(RBF(), x, y, [1e-4, 1e-1], weights)
    ball = cs.ConstrainedRegression(RBF(), 0.5).fit(x, y, weights)
    for found, penalties in ((path.variance(query), path.penalties), (ball.variance(query).T, ball.penalty.tolist())):
        expected = [reference.variance(reference.rbf(), x, query, penalty, weights) for penalty in penalties]
        assert worst(found, np.stack(expected)) < 1e-8
    torch.testing.assert_close(path.select(1).variance(query), path.variance(query)[1])


def test_a_fit_without_weights_asks_for_a_refit():
    state, query, _ = saved_models.load(1)["iterative"]
    old = cs.KernelRidge(RBF())
    old.load_state_dict(state)
    for model in (old, cs.KernelRidge(RBF()).fit(query, query).forget_rows()):
        with pytest.raises(ValueError, match="needs a refit"):
            model.variance(query)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_head_has_a_variance_for_each_task(intercept, device):
    x, _, weights, query = hard_problem(60, device=device)
    head = cs.RidgeHead(RBF(1.5), 1e-2, intercept=intercept).to(device)
    found = head.variance(x.view(2, 30, 3), query, weights.view(2, 30))
    for rows, part in zip((slice(30), slice(30, None)), found, strict=True):
        assert (
            worst(part, reference.variance(reference.rbf(1.5), x[rows], query, 1e-2, weights[rows], intercept)) < 1e-8
        )
    inputs = [part.clone().requires_grad_() for part in (x[20:28], query[20:23], weights[20:28], x.new_tensor(0.1))]
    assert torch.autograd.gradcheck(head.variance, inputs, fast_mode=True)
    with pytest.raises(ValueError, match=r"KernelRidge\.variance"):
        cs.RidgeHead(RBF(), solver=Nystrom(5)).variance(x, query)
