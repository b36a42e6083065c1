import dataclasses
import io
import re
import sys
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.simulated_cuda import CONSUMER, CUDA, simulated_cuda
from torch_covshift.kernels import RBF, Linear, Matern, Warped
from torch_covshift.solvers import ConjugateGradient, Job, choose, costs, iteration
from torch_covshift.solvers.dual.base import PreparedRows
from torch_covshift.solvers.dual.preconditioner import LowRankPreconditioner
from torch_covshift.solvers.dual.system import RowSystem


def dense_residual(model, kernel, x, y, weights, penalty):
    y, weights, alpha = map(reference.array, (y, weights, model.coefficients))
    residual = np.sqrt(weights) * (y - kernel(x, x) @ alpha - len(y) * penalty * alpha / weights)
    return np.linalg.norm(residual) / np.linalg.norm(np.sqrt(weights) * y)


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-10])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("estimated_rows", [0, 10**6])
def test_the_reported_residual_is_the_true_one(tol, dtype, estimated_rows, device, monkeypatch):
    monkeypatch.setattr(costs, "_MOST_CHECKED_ROWS", estimated_rows)
    x, y, weights, _ = reference.problem(1200, 5, dtype=dtype, device=device)
    model = cs.KernelRidge(RBF(), 1e-6, ConjugateGradient(tol=tol), intercept=False).fit(x, y, weights)
    true = dense_residual(model, reference.rbf(), x, y, weights, 1e-6)
    assert true <= 1.02 * tol
    margin = 0.2 if estimated_rows == 0 else 0.1  # a sample's estimate is raised by two standard errors
    assert true - 0.1 * tol <= model.solution.residual <= true + margin * tol


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("width", "penalty"), [(4, 1e-4), (4, 1e-7), (400, 1e-4)])
def test_a_costly_fit_is_checked_on_sampled_rows_where_rounding_allows(width, penalty, intercept, monkeypatch):
    monkeypatch.setattr(costs, "_MOST_CHECKED_ROWS", 0)
    passes, check = [], RowSystem.check
    monkeypatch.setattr(RowSystem, "check", lambda *arguments: passes.append(1) or check(*arguments))
    x, y, weights, _ = reference.problem(1500, width, dtype=torch.float32)
    weights[:40], weights[40:80] = 0, 1e-20
    kernel, errors, result = reference.rbf(width**0.5), [], PreparedRows.result
    monkeypatch.setattr(PreparedRows, "result", lambda *a: (errors.append((fit := result(*a)).errors), fit)[1])
    model = cs.KernelRidge(RBF(width**0.5), penalty, ConjugateGradient(), intercept).fit(x, y, weights)
    y, weights, alpha = map(reference.array, (y, weights, model.coefficients))
    true_errors = y - kernel(x, x) @ alpha - float(model.bias)
    residual = np.sqrt(weights) * true_errors - len(y) * penalty * alpha / np.sqrt(np.where(weights > 0, weights, 1))
    centred = y - intercept * np.average(y, weights=weights)
    assert np.linalg.norm(residual) <= 1e-4 * np.linalg.norm(np.sqrt(weights) * centred)
    assert np.abs(reference.array(errors[0])[:, 0, 0] - true_errors).max() < 1e-3  # also at rows without weight
    assert bool(passes) == (penalty < 1e-5)


def test_the_callers_limit_warns_and_reports_the_true_residual():
    x, y, weights, _ = reference.problem(800, 5)
    with pytest.warns(cs.ConvergenceWarning, match="after 3 iterations"):
        model = cs.KernelRidge(RBF(), 1e-6, ConjugateGradient(max_iter=3, max_rank=20), False).fit(x, y, weights)
    assert (model.solution.converged, model.solution.iterations) == (False, 3)
    assert model.solution.residual == pytest.approx(dense_residual(model, reference.rbf(), x, y, weights, 1e-6), 1e-3)


def test_converging_on_the_last_allowed_step_is_converging():
    data = reference.problem(800, 5)[:3]
    needed = cs.KernelRidge(RBF(), 1e-4, ConjugateGradient()).fit(*data).solution.iterations
    with warnings.catch_warnings(action="error"):
        assert cs.KernelRidge(RBF(), 1e-4, ConjugateGradient(max_iter=needed)).fit(*data).solution.converged


def test_falling_short_is_an_error_that_keeps_the_earlier_fit():
    x, y, weights, query = reference.problem()
    model = cs.KernelRidge(RBF(), solver=ConjugateGradient()).fit(x, y)
    before, model.solver = model(query), ConjugateGradient(tol=1e-25)
    with pytest.raises(cs.ConvergenceError, match="residual"):
        model.fit(x, -y, weights)
    assert torch.equal(model(query), before)


@pytest.mark.parametrize("solver", [None, ConjugateGradient()])
def test_a_hopeless_penalty_raises(solver):
    with pytest.raises(cs.ConvergenceError, match="penalty"):
        cs.KernelRidge(RBF(10), 1e-25, solver).fit(*reference.problem(200, 1)[:3])


def test_labels_whose_squares_underflow_are_refused():
    x, y, _, _ = reference.problem()
    with pytest.raises(ValueError, match="rescale"):
        cs.KernelRidge(RBF(), solver=ConjugateGradient()).fit(x, 1e-200 * y)


def test_the_rank_rises_when_convergence_is_slow(monkeypatch):
    ranks, build = [], LowRankPreconditioner._build
    monkeypatch.setattr(LowRankPreconditioner, "_build", lambda self, *a: (build(self, *a), ranks.append(self.rank)))
    x, y, weights, query = reference.problem(1500, 4)
    model = cs.KernelRidge(RBF(0.7), 1e-10, ConjugateGradient()).fit(x, y, weights)
    assert ranks[-1] > ranks[0]
    assert (
        reference.relative_error(model(query), reference.ridge(reference.rbf(0.7), x, y, query, 1e-10, weights)) < 1e-3
    )


@pytest.mark.parametrize("power", [0, 1, 4])
def test_predictions_settle_where_weights_are_light_and_labels_are_noise(power):
    x, _, weights, query = reference.problem(2000, 4, dtype=torch.float32)
    y = torch.from_numpy(np.random.default_rng(1).normal(size=2000))
    model = cs.KernelRidge(Matern(1.5, 2), 1e-5).fit(x, y, weights**power)
    expected = reference.ridge(reference.matern(1.5, 2), x, y, query - 1, 1e-5, weights**power)
    assert 0 < model.solution.iterations < iteration.MOST_ITERATIONS
    assert reference.relative_error(model(query - 1), expected) < 1e-3


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("width", [2, 12])
def test_the_sparse_term_saves_iterations_and_changes_no_answer(width, intercept, monkeypatch, device):
    x, y, weights, query = reference.problem(1500, 2, dtype=torch.float32, device=device)
    x[:100], weights[-50:] = x[0], 0
    lift = torch.nn.ZeroPad1d((0, width - 2))
    model = cs.KernelRidge(Warped(Matern(0.5), lift) + Linear(), 1e-6, ConjugateGradient(max_rank=50), intercept)
    monkeypatch.setitem(costs._GROUP_COST, "cuda", 0)  # a card's launches would outweigh so small a fit
    iterations = []
    for cost in (1e30, 0):
        monkeypatch.setitem(costs.SPARSE_ROW_COST, device.type, cost)
        iterations.append(model.fit(x, y, weights).solution.iterations)
    kernel = lambda a, b: reference.matern(0.5)(a, b) + reference.polynomial(1, 0)(a, b)  # noqa: E731
    assert reference.relative_error(model(query), reference.ridge(kernel, x, y, query, 1e-6, weights, intercept)) < 1e-3
    assert iterations[1] < iterations[0] / 2


@pytest.mark.parametrize(
    ("kernel", "formula"), [(Matern(1.5), reference.matern(1.5)), (RBF(0.4), reference.rbf(0.4))], ids=["matern", "rbf"]
)
def test_a_path_gets_sparse_terms_for_its_small_penalties(kernel, formula, monkeypatch):
    x, y, weights, query = reference.problem(1200, 3, dtype=torch.float32)
    penalties, iterations = [1e-2, 1e-5, 2e-5, 1.0, 1e-4], []
    for cost in (1e30, -1e9):
        monkeypatch.setitem(costs.SPARSE_ROW_COST, "cpu", cost)
        path = cs.ridge_path(kernel, x, y, penalties, weights, ConjugateGradient(max_rank=60))
        iterations.append(path.solution.iterations)
    for penalty, found in zip(penalties, path(query)):
        assert reference.relative_error(found, reference.ridge(formula, x, y, query, penalty, weights)) < 1e-3
    assert iterations[1] < iterations[0] / 2


def test_rows_that_cannot_fit_are_refused_before_they_are_read():
    with pytest.raises(ValueError, match=r"1,000,000,000 rows needs .* GiB.*Nystrom"):
        choose(None, Job(RBF(), torch.zeros(1, 5000), 10**9))


@pytest.mark.parametrize(("rate", "told"), [(1e3, True), (1e12, False)])
def test_a_long_fit_says_how_long_before_its_first_product(rate, told, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(costs, "_FLOPS_PER_SECOND", rate)
    monkeypatch.setattr(RowSystem, "multiply", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        cs.KernelRidge(RBF(), solver=ConjugateGradient()).fit(*reference.problem(400)[:3])
    for stage in ("preconditioner", "conjugate gradients"):
        assert bool(re.search(rf"{stage} \(about \d+ (hours|days) to fit\)", stream.getvalue())) == told


@pytest.mark.parametrize(
    "options", [{"tol": 0}, {"tol": 2}, {"max_iter": 0}, {"backend": "fast"}, {"max_rank": 0}, {"seed": -1}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ConjugateGradient(**options)


@pytest.mark.parametrize("solver", [None, cs.solvers.Nystrom(400, method="cg")], ids=repr)
@pytest.mark.parametrize("told", [True, False], ids=["x_target", "no x_target"])
@pytest.mark.parametrize("seed", range(2))
def test_a_strong_trend_does_not_hide_errors_on_a_narrow_target(seed, told, solver):
    x, y, weights, query = reference.problem(2500, 4, dtype=torch.float32, seed=seed)
    y, query[:, 0] = y + 100 * x[:, 0], 1 + query[:, 0] / 200
    found = cs.KernelRidge(RBF(3.0), 1e-6, solver).fit(x, y, weights, x_target=query if told else None).predict(query)
    if solver is None:
        expected = reference.ridge(reference.rbf(3.0), x, y, query, 1e-6, weights)
    else:
        direct = cs.KernelRidge(RBF(3.0), 1e-6, dataclasses.replace(solver, method="direct"))
        expected = direct.fit(x.double(), y, weights).predict(query.double().numpy())
    assert np.sqrt(np.mean((reference.array(found) - expected) ** 2)) < 1e-3 * expected.std()


@pytest.mark.parametrize("width", [1, 3, 12])
@pytest.mark.parametrize("kernel", [RBF(), Matern(0.5), Matern(2.5) + Linear()], ids=["rbf", "matern", "sum"])
@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_rows_fit(count, kernel, width, monkeypatch):
    monkeypatch.setitem(costs.SPARSE_ROW_COST, "cpu", -1e9)
    x, y, weights, query = reference.problem(count, width)
    for intercept in (True, False):
        found, expected = (
            cs.KernelRidge(kernel, solver=solver, intercept=intercept).fit(x, y, weights)(query)
            for solver in (ConjugateGradient(), cs.solvers.Cholesky())
        )
        assert reference.relative_error(found, expected) < 1e-3


@pytest.mark.filterwarnings("ignore:KeOps cannot run")
def test_a_consumer_card_makes_no_full_pass_in_float64(monkeypatch):
    """Rounding falls as 1 / (penalty sqrt(n)), so a fit of a million rows has less than this one."""
    monkeypatch.setattr("torch_covshift.operators.tiled._DEVICE_TILE_SIDE", 1024)  # quicker on the host, as accurate
    x, y, weights, _ = reference.problem(21_000, 8, dtype=torch.float32)
    with simulated_cuda(card=CONSUMER) as card:
        model = cs.KernelRidge(RBF(8**0.5), 1e-6).fit(x, y, weights, device=CUDA)
        coefficients, bias = model.coefficients.cpu(), model.bias.cpu()
    assert card.entries[torch.float64] < 0.1 * len(x) ** 2
    errors = y - bias - cs.kernel_operator(RBF(8**0.5), x.double()) @ coefficients
    residual = weights.sqrt() * (errors - len(x) * 1e-6 * coefficients / weights)
    assert residual.norm() <= 1e-4 * (weights.sqrt() * (y - weights @ y / weights.sum())).norm()
