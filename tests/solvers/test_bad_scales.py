from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF, Linear, Polynomial, RationalQuadratic
from torch_covshift.linalg import sparse_inverse
from torch_covshift.rows import as_rows
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, Problem, costs
from torch_covshift.solvers.dual.system import RowSystem


def rational_ridge(x, y, query, shift, weights, degree, intercept):
    """Predictions under (1 + x . z)^degree, by elimination in exact arithmetic."""
    x, y, query, weights = (np.vectorize(Fraction)(reference.array(part)) for part in (x, y, query, weights))
    n = len(x)
    system = np.column_stack([weights[:, None] * (1 + x @ x.T) ** degree, weights * intercept, weights * y])
    system[range(n), range(n)] += Fraction(shift)
    system = np.vstack([system, [Fraction(intercept)] * n + [Fraction(not intercept), Fraction(0)]])
    for row in range(n + 1):
        pivot = system[row] / system[row, row]
        system -= np.outer(system[:, row], pivot)
        system[row] = pivot
    return ((1 + query @ x.T) ** degree @ system[:n, -1] + system[n, -1]).astype(float)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("fault", ["far origin", "outlier"])
def test_polynomial_fits_keep_their_digits(fault, intercept, device):
    x, y, weights, query = reference.problem(16, 2, device=device)
    x, y, weights = (part.mul(64).round() / 64 for part in (x, y, weights))
    if fault == "outlier":
        x[3] = 2000
    else:
        x, query = x + 300, query + 300
    path = cs.ridge_path(Polynomial(3), x, y, [2.0**-30, 2.0**-10], weights, intercept=intercept, leave_one_out=True)
    for index, penalty in enumerate(path.penalties):
        expected = rational_ridge(x, y, query, 16 * penalty, weights, 3, intercept)
        left_out = rational_ridge(x[1:], y[1:], x[:1], 16 * penalty, weights[1:], 3, intercept)
        assert reference.relative_error(path(query)[index], expected) < 1e-4
        assert reference.relative_error(y[:1] - path.loo_residuals[index, :1], left_out) < 1e-3


def test_a_fit_that_rounding_would_decide_is_refused():
    x, y, _, _ = reference.problem()
    with pytest.raises(cs.ConvergenceError, match="standardise x"):
        cs.KernelRidge(Polynomial(5)).fit(x + 1e6, y)


@pytest.mark.parametrize("code", [1e18, 9.97e36])
@pytest.mark.parametrize("solver", [None, ConjugateGradient(), Nystrom()])
def test_a_huge_code_for_missing_costs_other_rows_no_digits(code, solver, device):
    x, y, weights, query = reference.problem(150, 2, device=device, dtype=torch.float32)
    x[0] = code
    found = cs.KernelRidge(RBF(), 1e-3, solver).fit(x, y, weights)(query)
    expected = reference.ridge(
        lambda a, b: np.exp(-cdist(a.cpu(), b.cpu(), "sqeuclidean") / 2), x, y, query, 1e-3, weights
    )
    assert reference.relative_error(found, expected) < 1e-3


def test_clusters_far_apart_keep_their_inner_distances(device):
    x, y, _, _ = reference.problem(100, 6, device=device)
    x[::2, 0] += 1e8
    kernel, query = RationalQuadratic(2), x[:20] + 0.2
    expected = reference.ridge(lambda a, b: 1 / (1 + cdist(a.cpu(), b.cpu(), "sqeuclidean") / 8), x, y, query, 1e-3)
    for found in (cs.KernelRidge(kernel).fit(x, y)(query), cs.RidgeHead(kernel)(x, y, query)):
        assert reference.relative_error(found, expected) < 1e-6


def test_the_default_turns_to_cholesky_when_iterations_cost_more(monkeypatch):
    products, multiply = [], RowSystem.multiply
    monkeypatch.setattr(RowSystem, "multiply", lambda *a: products.append(1) or multiply(*a))
    monkeypatch.setattr(RowSystem, "precondition", lambda _, residual, columns: residual)
    x, y, weights, query = reference.problem(1600)
    kernel = RBF() + Linear()
    found = cs.KernelRidge(kernel, 1e-8).fit(x, y, weights)(query)
    assert 0 < len(products) <= 100
    assert reference.relative_error(found, cs.KernelRidge(kernel, 1e-8, Cholesky()).fit(x, y, weights)(query)) < 1e-9


def test_outliers_do_not_become_probes():
    x = reference.problem(64)[0]
    x[0] = 1e9
    assert Problem(RBF(), as_rows(x, x[:, 1], None), (1.0,), True, target=x).probes.points.abs().max() < 30


@pytest.mark.parametrize("degree", [1, 5])
def test_float32_polynomials_hold_far_from_the_rows(degree):
    x, y, weights, query = reference.problem(2000, 2, dtype=torch.float32)
    x = torch.stack([x[:, 0], x[:, 0] + 0.003 * x[:, 1]], 1) if degree == 1 else x.sigmoid()
    single, double = (
        cs.KernelRidge(Polynomial(degree), 1e-6).fit(x.to(dtype), y, weights)(3 * query.double())
        for dtype in (torch.float32, torch.float64)
    )
    assert reference.relative_error(single, double) < 1e-4


def test_a_sparse_term_that_rounding_breaks_is_left_out(monkeypatch):
    failures, last_rows = [], sparse_inverse._last_inverse_rows

    def indefinite(matrix, damping, count):
        rows, failed = last_rows(-matrix, 0, count)
        failures.append(bool(failed))
        return rows, failed

    monkeypatch.setitem(costs.SPARSE_ROW_COST, "cpu", -1e9)
    monkeypatch.setattr(sparse_inverse, "_last_inverse_rows", indefinite)
    x, y, weights, query = reference.problem(400)
    found = cs.KernelRidge(cs.kernels.Matern(), 1e-4, ConjugateGradient(max_rank=20)).fit(x, y, weights)(query)
    assert any(failures)
    assert reference.relative_error(found, reference.ridge(reference.matern(1.5), x, y, query, 1e-4, weights)) < 1e-3


def test_overflow_in_float32_is_mended_without_a_warning(recwarn):
    x, y, _, query = reference.problem(3000, 100, dtype=torch.float32)
    large = cs.KernelRidge(Linear(), 1e35).fit(1e19 * x, y)(1e19 * query)
    assert reference.relative_error(large, cs.KernelRidge(Linear()).fit(x, y)(query)) < 1e-4
    assert not recwarn


@pytest.mark.parametrize("seed", range(4))
def test_iterations_on_nearly_constant_features_reach_their_tolerance(seed):
    x = np.random.default_rng(seed).random((500, 1)).astype(np.float32)
    y = np.sin((3 + seed) * x[:, 0])
    found = cs.KernelRidge(RBF(10), 1e-10, Nystrom(method="cg")).fit(x, y).predict(x)
    assert reference.relative_error(found, reference.ridge(reference.rbf(10), x, y, x, 1e-10)) < 1e-3
