"""KernelLogistic against SciPy's trust-region optimiser on the dense objective."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF, Linear, Matern, Sobolev
from torch_covshift.logistic import model as logistic_model
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures


def data(classes=2, n=90, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    x, query = random.normal(size=(n, 2)), random.normal(0.4, 1, size=(30, 2))
    signal = np.sin(2 * x[:, 0]) + x[:, 1] + noise * random.normal(size=n)
    return x, signal.argsort().argsort() * classes // n, np.exp(random.normal(size=n)), query


def optimum(kernel, x, y, weights, query, penalty, intercept=True, centers=None):
    """The probabilities at ``query``, over the span of the kernel at ``centers``."""
    centers = x if centers is None else centers
    values, vectors = np.linalg.eigh(kernel(centers, centers))
    keep = values > 1e-12 * values[-1]
    mixing = vectors[:, keep] / np.sqrt(values[keep])
    design, on_query = (np.c_[kernel(rows, centers) @ mixing, np.full(len(rows), intercept)] for rows in (x, query))
    own = y[:, None] == np.unique(y)
    spread = np.array([[0.0, 1.0]]) if own.shape[1] == 2 else np.eye(own.shape[1])
    shares, penalised = weights[:, None] / len(x), penalty * np.r_[np.ones(keep.sum()), 0][:, None]

    def objective(flat):
        theta = flat.reshape(-1, len(spread))
        logs = log_softmax(design @ theta @ spread, 1)
        gradient = design.T @ (shares * (np.exp(logs) - own)) @ spread.T + 2 * penalised * theta
        return -(shares * own * logs).sum() + (penalised * theta**2).sum(), gradient.ravel()

    def hessian_times(flat, direction):
        theta, direction = (part.reshape(-1, len(spread)) for part in (flat, direction))
        p, change = softmax(design @ theta @ spread, 1), design @ direction @ spread
        bent = p * (change - (p * change).sum(1, keepdims=True))
        return (design.T @ (shares * bent) @ spread.T + 2 * penalised * direction).ravel()

    start = np.zeros(design.shape[1] * len(spread))
    found = minimize(objective, start, jac=True, hessp=hessian_times, method="trust-ncg", options={"gtol": 1e-12})
    return softmax(on_query @ found.x.reshape(-1, len(spread)) @ spread, 1)


def assert_close(found, expected, atol=2e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("solver", [None, ConjugateGradient(max_rank=10), Nystrom(90, method="direct")], ids=str)
@pytest.mark.parametrize(("classes", "penalty", "intercept"), [(2, 1e-3, True), (2, 1e-6, False), (4, 1e-4, True)])
def test_exact_fits_reach_the_optimum(solver, classes, penalty, intercept):
    x, y, weights, query = data(classes)
    model = cs.KernelLogistic(Matern(), penalty, solver, intercept).fit(x, y, weights)
    assert_close(model.predict_proba(query), optimum(reference.matern(1.5), x, y, weights, query, penalty, intercept))
    assert model.solution.converged and model.solution.residual <= 1e-4
    assert model(torch.tensor(query)).shape == ((30,) if classes == 2 else (30, classes))


@pytest.mark.parametrize("method", ["direct", "cg"])
@pytest.mark.parametrize(("classes", "intercept"), [(2, True), (3, True), (3, False)])
def test_nystrom_reaches_the_optimum_over_its_centres(method, classes, intercept):
    x, y, weights, query = data(classes, n=600)
    model = cs.KernelLogistic(RBF(), 1e-5, Nystrom(centers=x[:20], method=method), intercept)
    expected = optimum(reference.rbf(), x, y, weights, query, 1e-5, intercept, x[:20])
    assert_close(model.fit(x.astype(np.float32), y, weights).predict_proba(query), expected)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_large_fit_starts_on_its_leading_features_and_reaches_the_same_optimum(classes, device, monkeypatch):
    x, y, weights, query = data(classes, n=600)
    model = cs.KernelLogistic(RBF(), 1e-5, Nystrom(centers=x[:40]))
    steps = model.fit(x, y, weights).solution.iterations
    monkeypatch.setattr(logistic_model, "_FEWEST_FEATURES", 10)
    monkeypatch.setattr(logistic_model, "_LEADING_SHARE", 0.6)
    model.fit(x, y, weights, device=device)
    assert_close(model.predict_proba(query), optimum(reference.rbf(), x, y, weights, query, 1e-5, centers=x[:40]))
    assert model.solution.iterations < steps


def test_random_features_reach_the_optimum_over_their_features():
    x, y, weights, query = data(3)
    waves = cs.features.RandomFourier(RBF(), 30).fit(x, weights).transform
    expected = optimum(lambda a, b: waves(a) @ waves(b).T, x, y, weights, query, 1e-3)
    assert_close(cs.KernelLogistic(RBF(), solver=RandomFeatures(30)).fit(x, y, weights).predict_proba(query), expected)


@pytest.mark.parametrize(("kernel", "dense"), [(Linear(), reference.polynomial(1, 0)), (Sobolev(), reference.sobolev)])
def test_kernels_with_solvers_of_their_own(kernel, dense):
    x, y, weights, query = data(3)
    x, query = np.exp(x[:, 1:]), np.exp(query[:, 1:])
    found = cs.KernelLogistic(kernel).fit(x, y, weights).predict_proba(query)
    assert_close(found, optimum(dense, x, y, weights, query, 1e-3))


@given(st.integers(0, 1000), st.integers(2, 4), st.integers(-7, 0), st.sampled_from([0.0, 1.0]))
def test_any_small_problem_even_a_separable_one(seed, classes, exponent, noise):
    x, y, weights, query = data(classes, 20, seed, noise)
    found = cs.KernelLogistic(RBF(), 10.0**exponent).fit(x, y, weights).predict_proba(query)
    assert_close(found, optimum(reference.rbf(), x, y, weights, query, 10.0**exponent), 1e-3)


@pytest.mark.parametrize("kernel", [RBF(), Linear()])
def test_separable_rows_converge_at_a_tiny_penalty(kernel):
    x = data()[0]
    model = cs.KernelLogistic(kernel, 1e-12).fit(x, x[:, 0] > 0)
    assert model.solution.converged and (model.predict(x) == (x[:, 0] > 0)).all()


def test_a_class_of_two_rows():
    x, y, weights, query = data()
    y[:2] = 7
    found = cs.KernelLogistic(RBF()).fit(x, y, weights).predict_proba(query)
    np.testing.assert_allclose(found, optimum(reference.rbf(), x, y, weights, query, 1e-3), rtol=1e-3)


@pytest.mark.parametrize("solver", [Cholesky(), ConjugateGradient(), Nystrom(100)], ids=str)
def test_weights_are_copies_and_weight_zero_is_no_row(solver):
    x, y, _, query = data(3, 40)
    counts = np.arange(40) % 4
    y[0] = 9  # its only row has no weight
    weighted = cs.KernelLogistic(RBF(), 0.1 / 40, solver).fit(x, y, counts)
    copied = cs.KernelLogistic(RBF(), 0.1 / 60, solver).fit(x.repeat(counts, 0), y.repeat(counts))
    assert weighted.classes.tolist() == [0, 1, 2]
    assert_close(weighted.predict_proba(query), copied.predict_proba(query))


@pytest.mark.parametrize(
    "names",
    [
        np.array(["b", "a", "c"]),
        np.array([True, False]),
        np.array([5.0, -1.0]),
        np.array([2**60 + 1, 2**60]),
        np.array(["2021-01-01", "2020-01-01"], "datetime64[D]"),
        np.array(["z", 3], object),
    ],
    ids=str,
)
def test_labels_of_any_type_come_back_as_they_were_also_from_a_file(names):
    x, y, _, query = data(len(names), 40)
    buffer, model = io.BytesIO(), cs.KernelLogistic(RBF())
    torch.save(cs.KernelLogistic(RBF()).fit(x, names[y]).state_dict(), buffer)
    model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert model.classes.dtype == names.dtype and (model.classes[:2] == names[1::-1]).all()
    assert (model.predict(query) == names[cs.KernelLogistic(RBF()).fit(x, y).predict(query)]).all()


def test_containers_streams_and_column_order(tmp_path):
    x, y, weights, query = data(3, 40)
    solver, text = Nystrom(10), np.array(["a", "b", "c"])[y]
    expected = cs.KernelLogistic(RBF(), solver=solver).fit(x, y, weights).predict_proba(query)
    np.save(tmp_path / "x.npy", x)
    for arguments in (
        (x, list(text), weights),
        (x, pd.Series(text, dtype="category"), weights),
        (x, pd.Series(y, dtype="Int64"), weights),
        (torch.tensor(x), torch.tensor(y)[:, None], weights),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), text, weights),
        (((x[part], text[part], weights[part]) for part in np.array_split(np.arange(40), 20)),),
    ):
        assert_close(cs.KernelLogistic(RBF(), solver=solver).fit(*arguments).predict_proba(query), expected, 1e-6)
    model = cs.KernelLogistic(RBF(), solver=solver).fit(pd.DataFrame(x, columns=["u", "v"]), text, weights)
    assert_close(model.predict_proba(pd.DataFrame(query[:, ::-1], columns=["v", "u"])), expected, 1e-6)
    assert model.predict_proba(query[:0]).shape == (0, 3) and model.predict(query[:1]).shape == (1,)


def test_autocast_far_origins_aliasing_and_randomness():
    x, y, weights, query = map(torch.tensor, data())
    state, kernel, rows = torch.get_rng_state(), RBF(600.0), 1.7e9 + 600 * x
    with torch.autocast("cpu"):
        model = cs.KernelLogistic(kernel).fit(rows, y, weights)
    rows.zero_()
    kernel.log_lengthscale.data.zero_()
    expected = cs.KernelLogistic(RBF()).fit(x, y, weights).predict_proba(query)
    assert_close(model.predict_proba(1.7e9 + 600 * query), expected)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.autograd.gradcheck(cs.KernelLogistic(RBF()).fit(x, y), x[:3].clone().requires_grad_())


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (["a"] * 50, None, "only one class"),
        ([0, 1] * 25, [0, 1] * 25, "only one class"),
        (np.linspace(0, 1, 50), None, "row 1 .* continuous"),
        (np.arange(50) * 1000, None, "continuous"),
        ([0, 1] * 24 + [np.nan, 1], None, "row 48 is missing"),
        (pd.Series(["a", None] * 25), None, "row 1 is missing"),
        (np.ma.masked_equal([0, 1, 2, 1, 0] * 10, 2), None, "row 2 is missing"),
        (np.ones((50, 2)), None, "one class label per row"),
        ([0, 1] * 20, None, "40 rows"),
        ([0, 1] * 25, [0] * 50, "all zero"),
    ],
)
def test_bad_labels_are_refused_and_leave_the_earlier_fit(y, weights, message):
    x, good, _, _ = data(n=50)
    model = cs.KernelLogistic(RBF()).fit(x, good)
    state = model.state
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, weights)
    assert model.state is state


def test_a_fit_that_stops_short_warns_or_raises(monkeypatch):
    x, y, _, _ = data()
    steps = cs.KernelLogistic(RBF(), solver=ConjugateGradient()).fit(x, y).solution.iterations
    assert cs.KernelLogistic(RBF(), solver=ConjugateGradient(max_iter=steps)).fit(x, y).solution.converged
    with pytest.warns(cs.ConvergenceWarning, match="after 2 Newton steps"):
        assert not cs.KernelLogistic(RBF(), solver=ConjugateGradient(max_iter=2)).fit(x, y).solution.converged
    monkeypatch.setattr(logistic_model, "_MOST_STEPS", 2)
    with pytest.raises(cs.ConvergenceError, match="raise the penalty"):
        cs.KernelLogistic(RBF()).fit(x, y)


def test_the_dense_solver_is_refused_at_once_on_too_many_rows():
    with pytest.raises(ValueError, match="ConjugateGradient"):
        cs.KernelLogistic(RBF(), solver=Cholesky()).fit(np.arange(300_000.0), np.arange(300_000) % 2)
