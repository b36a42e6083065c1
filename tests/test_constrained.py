import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize

import torch_covshift as cs
from tests import reference
from tests.reference import array, problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Sobolev


def by_eigenvalues(kernel, x, y, query, radius, weights, intercept=True):
    """The fit whose constraint binds, from the secular equation."""
    y, w, gram = array(y), array(weights), kernel(x, x)
    root = np.diag(w**0.5) - intercept * np.outer(w**0.5, w) / w.sum()
    values, vectors = np.linalg.eigh(root @ gram @ root.T)
    values, parts = values.clip(0), vectors.T @ root @ y
    shift = np.exp(brentq(lambda t: (values * parts**2 / (values + np.exp(t)) ** 2).sum() - radius**2, -20, 60))
    return reference.ridge(kernel, x, y, query, shift / len(y), w, intercept)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("radius", [0.3, 1.0, 2.0])
def test_matches_a_general_optimiser(device, intercept, radius):
    x, y, weights, query = problem(25, device=device)
    kernel, w = reference.matern(1.5), array(weights)
    lower = np.linalg.cholesky(kernel(x, x))
    design = np.c_[lower, np.full(25, float(intercept))]
    best = minimize(
        lambda v: w @ (design @ v - array(y)) ** 2,
        np.zeros(26),
        jac=lambda v: 2 * design.T @ (w * (design @ v - array(y))),
        constraints={"type": "ineq", "fun": lambda v: radius**2 - v[:-1] @ v[:-1]},
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x
    model = cs.ConstrainedRegression(Matern(nu=1.5), radius, intercept=intercept).fit(x, y, weights)
    expected = kernel(query, x) @ np.linalg.solve(lower.T, best[:-1]) + best[-1]
    assert relative_error(model(query), expected) < 1e-4
    assert float(model.hilbert_norm) == pytest.approx(np.linalg.norm(best[:-1]), rel=1e-4)


@given(seed=st.integers(0, 999), log_radius=st.floats(-6, 1.5), log_scale=st.floats(-8, 8), intercept=st.booleans())
def test_lands_on_the_sphere_in_any_units(seed, log_radius, log_scale, intercept):
    x, y, weights, query = problem(60, d=2, seed=seed)
    y, radius = y * 10**log_scale, 10 ** (log_radius + log_scale)
    model = cs.ConstrainedRegression(RBF(), radius, intercept=intercept).fit(x, y, weights)
    alpha = array(model.coefficients)
    assert np.sqrt(alpha @ reference.rbf()(x, x) @ alpha) == pytest.approx(radius, rel=1e-6, abs=0)
    assert relative_error(model(query), by_eigenvalues(reference.rbf(), x, y, query, radius, weights, intercept)) < 1e-6


@pytest.mark.parametrize(
    "solver",
    [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(150), cs.solvers.RandomFeatures(200)],
    ids=["exact", "cg", "nystrom", "features"],
)
def test_equals_the_ridge_fit_of_the_same_norm(device, solver):
    x, y, weights, query = problem(400, device=device)
    ridge = cs.KernelRidge(RBF(), 3e-4, solver).fit(x, y, weights)
    model = cs.ConstrainedRegression(RBF(), ridge.hilbert_norm, solver).fit(x, y, weights)
    assert relative_error(model(query), ridge(query)) < 1e-3
    assert float(model.penalty) == pytest.approx(3e-4, rel=1e-2)
    assert model.solution.converged


def test_takes_a_hundred_thousand_rows():
    x, y = cs.theory.TwoStepShift(3).labelled(lambda x: torch.sin(6 * x[:, 0]), 100_000)
    model = cs.ConstrainedRegression(Sobolev(), 4.0, intercept=False).fit(x, y)
    knots = np.r_[0, np.unique(array(x))]
    slopes_squared = np.diff(model.predict(knots)) ** 2 / np.diff(knots)
    assert np.sqrt(slopes_squared.sum()) == pytest.approx(4.0, rel=1e-4)


def test_each_output_has_its_own_penalty(device):
    x, y, weights, query = problem(80, outputs=5, device=device)
    y = y * y.new_tensor([1, 1.1, 1e4, 1e-9, 0])
    model = cs.ConstrainedRegression(Matern(nu=0.5)).fit(x, y, weights)
    found, kernel = model(query), reference.matern(0.5)
    for j in range(3):
        assert relative_error(found[:, j], by_eigenvalues(kernel, x, y[:, j], query, 1.0, weights)) < 1e-6
    assert relative_error(found[:, 3], reference.ridge(kernel, x, y[:, 3], query, 0.0, weights)) < 1e-5
    assert not found[:, 4].any()
    assert model.penalty.shape == model.hilbert_norm.shape == (5,)


@pytest.mark.parametrize("radius", [10.0, 1e6, 1e30])
@pytest.mark.parametrize("solver", [None, cs.solvers.Cholesky()], ids=["features", "dense"])
def test_a_wide_ball_gives_the_least_squares_fit_of_least_norm(radius, solver):
    x, y, _, query = problem(100)
    x = torch.cat([x, x[:, :1] + x[:, 1:2]], 1)
    query = torch.cat([query, query[:, :1]], 1)
    slopes = np.linalg.pinv(array(x), 1e-10) @ array(y)
    model = cs.ConstrainedRegression(Linear(), radius, solver, intercept=False).fit(x, y)
    assert relative_error(model(query), array(query) @ slopes) < 1e-4
    assert float(model.hilbert_norm) == pytest.approx(np.linalg.norm(slopes), rel=1e-3)


def test_a_huge_column_does_not_hide_the_others():
    x, y, weights, query = problem(100)
    units = x.new_tensor([1e15, 1, 1])
    model = cs.ConstrainedRegression(Linear(), 10.0).fit(x * units, y, weights)
    plain = cs.KernelRidge(Linear(), 1e-12).fit(x, y, weights)
    assert relative_error(model(query * units), plain(query)) < 1e-5


def test_a_radius_beyond_float64_gives_a_fit_inside_the_ball():
    x, y, _, _ = problem(100, d=1)
    wide, narrow = (cs.ConstrainedRegression(RBF(), radius).fit(x, y) for radius in (1e12, 100.0))
    assert 100 < wide.hilbert_norm < 1e12
    assert (wide(x) - y).norm() < (narrow(x) - y).norm()


def test_repeated_rows_in_a_wide_ball_give_group_means():
    x, y, _, _ = problem(300, d=1)
    levels = torch.arange(1.0, 6.0).double()
    x = levels.repeat(60)
    for kernel in (Sobolev(), Matern(nu=0.5)):
        model = cs.ConstrainedRegression(kernel, 1e6).fit(x, y)
        assert relative_error(model(levels), y.view(60, 5).mean(0)) < 1e-4


def test_weights_count_rows():
    x, y, _, query = problem(30)
    counts = torch.arange(30) % 4
    weighted = cs.ConstrainedRegression(RBF()).fit(x, y, counts * 1e-3)
    repeated = cs.ConstrainedRegression(RBF()).fit(x.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    assert relative_error(weighted(query), repeated(query)) < 1e-7


def test_the_intercept_is_free():
    x, y, weights, query = problem(50)
    base, moved, flat = (cs.ConstrainedRegression(RBF()).fit(x, v, weights) for v in (y, y + 1000, 0 * y + 100))
    assert relative_error(moved(query) - 1000, base(query)) < 1e-7
    assert relative_error(flat(query), np.full(50, 100)) < 1e-12


def test_takes_frames_streams_and_float32_under_any_ambient_setting():
    x, y, weights, query = problem(60)
    expected, names = cs.ConstrainedRegression(RBF()).fit(x, y, weights)(query), ["a", "b", "c"]
    framed = cs.ConstrainedRegression(RBF()).fit(pd.DataFrame(array(x), columns=names), y.tolist(), array(weights))
    assert relative_error(framed.predict(pd.DataFrame(array(query), columns=names)[names[::-1]]), expected) < 1e-9
    streamed = cs.ConstrainedRegression(RBF()).fit(zip(x.split(25), y.split(25), weights.split(25)))
    assert relative_error(streamed(query), expected) < 1e-9
    with torch.device("meta"), torch.autocast("cpu"):
        single = cs.ConstrainedRegression(RBF()).fit(x.float(), y.float(), weights)(query.float())
    assert single.dtype == torch.float32
    assert relative_error(single, expected) < 1e-4


def test_saved_state_loads_into_a_fresh_model():
    x, y, _, query = problem(40, outputs=2)
    model, fresh, file = cs.ConstrainedRegression(RBF()).fit(x, y), cs.ConstrainedRegression(RBF()), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(fresh(query), model(query))
    assert torch.equal(fresh.penalty, model.penalty)


@pytest.mark.parametrize("radius", [0, -1.0, float("nan"), float("inf")])
def test_refuses_a_bad_radius(radius):
    with pytest.raises(ValueError, match="radius must be positive"):
        cs.ConstrainedRegression(RBF(), radius)


def test_a_refusal_leaves_the_earlier_fit():
    x, y, _, query = problem(40, d=1)
    model = cs.ConstrainedRegression(Sobolev()).fit(x.abs(), y)
    before = model(query.abs())
    with pytest.raises(ValueError, match="negative"):
        model.fit(x, y)
    assert torch.equal(model(query.abs()), before)
