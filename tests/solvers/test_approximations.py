import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.utils.data import DataLoader, TensorDataset

import torch_covshift as cs
from tests import reference
from torch_covshift import rows
from torch_covshift.features import nystrom
from torch_covshift.kernels import RBF, Linear, Matern, RationalQuadratic
from torch_covshift.solvers import Nystrom, RandomFeatures
from torch_covshift.solvers.primal import preconditioner


@pytest.mark.parametrize(
    ("solver", "sizes", "last"), [(Nystrom, (10, 60, 400), 1e-4), (RandomFeatures, (20, 200, 2000), 0.05)]
)
def test_approximations_converge_to_the_exact_weighted_fit(solver, sizes, last, device):
    x, y, weights, query = reference.problem(600, device=device)
    expected = reference.ridge(reference.rbf(1.5), x, y, query, 1e-3, weights)
    fits = (cs.KernelRidge(RBF(1.5), 1e-3, solver(size)).fit(x, y, weights) for size in sizes)
    errors = [reference.relative_error(model(query), expected) for model in fits]
    assert errors == sorted(errors, reverse=True) and errors[-1] < last


@pytest.mark.parametrize("method", ["direct", "cg"])
@pytest.mark.parametrize("power", [1, 5])
@pytest.mark.parametrize(
    ("solver", "features"), [(Nystrom, cs.features.Nystrom), (RandomFeatures, cs.features.RandomFourier)]
)
def test_fits_are_ridge_regression_on_the_features_however_skewed_the_weights(solver, features, power, method, device):
    x, y, weights, query = reference.problem(6000, outputs=2, dtype=torch.float32, device=device)
    weights = weights**power / (weights**power).mean()
    model = cs.KernelRidge(Matern(2.5, 2), 1e-5, solver(150, method=method)).fit(x, y, weights)
    phi = features(Matern(2.5, 2), 150).fit(x, weights)
    peer = Ridge(6000 * 1e-5).fit(*map(reference.array, (phi(x.double()), y, weights)))
    assert reference.relative_error(model(query), peer.predict(reference.array(phi(query.double())))) < 1e-3
    assert model.solution.iterations < 30


def streams(x, y, weights, folder):
    for name, part in zip("xyw", (x, y, weights)):
        np.save(folder / name, part.numpy())
    return {
        "loader": [DataLoader(TensorDataset(x, y, weights), batch_size=64)],
        "generator": [iter(zip(x.split(333), y.split(333), weights.split(333)))],
        "frames": [
            [
                (pd.DataFrame(x[:0].numpy()), y[:0]),
                (pd.DataFrame(x[:9].numpy()), y[:9], weights[:9]),
                (pd.DataFrame(x[9:].numpy())[[2, 0, 1]], y[9:], weights[9:]),
            ]
        ],
        "mapped": [np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xyw"],
    }


@pytest.mark.parametrize("source", ["loader", "generator", "frames", "mapped"])
@pytest.mark.parametrize(
    "solver", [Nystrom(40), Nystrom(40, method="cg"), RandomFeatures(40), RandomFeatures(40, method="cg"), None]
)
def test_a_streamed_fit_equals_the_one_in_memory(source, solver, device, tmp_path, monkeypatch):
    x, y, weights, query = reference.problem(1000)
    expected = cs.KernelRidge(RBF(), solver=solver).fit(x, y, weights)
    monkeypatch.setattr(rows, "_BATCH_VALUES", 1000)
    model = cs.KernelRidge(RBF(), solver=solver).fit(*streams(x, y, weights, tmp_path)[source], device=device)
    assert model.solution.centers.device.type == device.type
    assert reference.relative_error(model(query), expected(query)) < 2e-4


def test_few_distinct_rows_all_become_centres():
    x, y, _, query = reference.problem(3000)
    model = cs.KernelRidge(RBF(), 1e-4, Nystrom(40)).fit(x[:30].repeat(100, 1), y)
    expected = reference.ridge(reference.rbf(), x[:30], y.view(100, 30).mean(0), query, 1e-4)
    assert reference.relative_error(model(query), expected) < 1e-6


def test_a_linear_term_on_timestamps_is_refused_rather_than_rounded_away():
    x, y, _, _ = reference.problem()
    with pytest.raises(ValueError, match="centre and scale x"):
        cs.KernelRidge(RBF() + Linear(), solver=Nystrom(50)).fit(x + 1.7e9, y)


def test_centres_cover_a_sorted_stream_and_data_from_the_same_seed():
    x = np.random.default_rng(0).random(20_000)
    for values in (x, np.sort(x)):
        batches = ((part, np.sin(12 * part)) for part in np.split(values, 20))
        model = cs.KernelRidge(Matern(1.5, 0.2), 1e-7, Nystrom(100)).fit(batches)
        assert np.abs(model.predict(x) - np.sin(12 * x)).max() < 0.02


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batch"),
        ([(np.ones((2, 2)), np.ones(2)), (np.ones((2, 3)), np.ones(2))], "3 features"),
        ([(np.ones((2, 2)), np.ones(2)), (np.ones((2, 2)), [1, np.nan])], "y has NaN.*row 3"),
        ([np.ones((2, 2))], r"\(x, y\)"),
    ],
)
def test_bad_streams_are_refused(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cs.KernelRidge(RBF(), solver=Nystrom(5)).fit(batches)


@pytest.mark.parametrize("kernel", [Linear(), RBF() + Linear(), RBF() * RationalQuadratic()])
def test_a_kernel_without_random_features_is_sent_to_nystrom(kernel):
    with pytest.raises(ValueError, match="use Nystrom"):
        cs.KernelRidge(kernel, solver=RandomFeatures()).fit(*reference.problem()[:2])


def test_many_centres_are_preconditioned_by_their_leading_features(monkeypatch):
    monkeypatch.setattr(preconditioner, "_FEWEST_LEADING", 100)
    monkeypatch.setattr(preconditioner, "_RUN", 50)
    monkeypatch.setattr(nystrom, "_FEWEST_FACTORED", 1000)
    sizes, invert = [], preconditioner.DampedInverse.of
    x, y, weights, query = reference.problem(5000, 5)
    expected = cs.ridge_path(RBF(2), x, y, [1e-4, 1e-2], weights, Nystrom(1100, method="direct"))(query)
    monkeypatch.setattr(preconditioner.DampedInverse, "of", lambda *a: sizes.append(len(a[0])) or invert(*a))
    path = cs.ridge_path(RBF(2), x, y, [1e-4, 1e-2], weights, Nystrom(1100, method="cg"))
    assert max(sizes) < 500 < 1000 < len(path.solution.centers) and path.solution.iterations < 15
    assert reference.relative_error(path(query), expected) < 1e-3


@pytest.mark.parametrize("method", ["direct", "cg"])
def test_many_centres_give_the_same_fit_without_inverting_their_factor(method, monkeypatch):
    x, y, weights, query = reference.problem(2000, 4)
    expected = cs.KernelRidge(RBF(), 1e-4, Nystrom(150, method="direct")).fit(x, y, weights)
    monkeypatch.setattr(nystrom, "_FEWEST_FACTORED", 100)
    model = cs.KernelRidge(RBF(), 1e-4, Nystrom(150, method=method)).fit(x, y, weights, keep=True)
    assert reference.relative_error(model(query), expected(query)) < 1e-3
    assert reference.relative_error(model.variance(query), expected.variance(query)) < 1e-6
    assert model.refit(y, start=expected.coefficients).solution.iterations == 0
