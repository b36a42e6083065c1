import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF, Linear, Polynomial, Sobolev
from torch_covshift.solvers import costs
from torch_covshift.solvers.dual.brownian import FEWEST_SORTED_ROWS


@pytest.mark.parametrize("extra", [0, 1])
def test_both_sides_of_the_dense_threshold(extra):
    x, y, weights, query = reference.problem(costs.MOST_DENSE_ROWS["cpu"] + extra)
    model = cs.KernelRidge(RBF(), 1e-5).fit(x, y, weights)
    assert model.solution.method == ("conjugate gradients" if extra else "Cholesky")
    assert reference.relative_error(model(query), reference.ridge(reference.rbf(), x, y, query, 1e-5, weights)) < 1e-3


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("kernel", "expected", "features"),
    [
        (Linear(), reference.polynomial(1, 0), 3),
        (Polynomial(3, 2.0), reference.polynomial(3, 2), 20),
        (Polynomial(2, 0), reference.polynomial(2, 0), 6),
        (4 * Linear() * Linear() + Linear(), lambda x, z: (x @ z.T * (4 * x @ z.T + 1)).cpu().numpy(), 9),
    ],
)
def test_polynomial_kernels_solve_in_feature_space(kernel, expected, features, intercept, device):
    x, y, weights, query = reference.problem(outputs=2, device=device)
    model = cs.KernelRidge(kernel, 1e-2, intercept=intercept).fit(x, y, weights)
    assert len(model.solution.centers) == features
    assert (
        reference.relative_error(model(query), reference.ridge(expected, x, y, query, 1e-2, weights, intercept)) < 1e-9
    )


def test_a_linear_fit_survives_timestamps_and_copied_columns():
    x, y, weights, query = reference.problem()
    small, late = (cs.KernelRidge(Linear()).fit((1e6 * x + start).repeat(1, 2), y, weights) for start in (0, 1.7e9))
    expected = reference.ridge(reference.polynomial(1, 0), x, y, query, 1e-9, weights)
    assert reference.relative_error(small((1e6 * query).repeat(1, 2)), expected) < 1e-4
    assert reference.relative_error(late((1e6 * query + 1.7e9).repeat(1, 2)), expected) < 1e-4


@pytest.mark.parametrize("count", [FEWEST_SORTED_ROWS - 1, FEWEST_SORTED_ROWS])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_sobolev_solver_takes_ties_zeros_and_points_past_the_end(count, intercept, device):
    x, y, weights, query = reference.problem(count, 1, outputs=2, device=device)
    x, query = x.abs().round(decimals=1), 2 * query.abs()
    x[:20] += 1e-15
    weights[30:40] = 0
    model = cs.KernelRidge(3 * Sobolev(), 3e-4, intercept=intercept).fit(x, y, weights)
    expected = reference.ridge(reference.sobolev, x, y, query, 1e-4, weights, intercept)
    assert reference.relative_error(model(query), expected) < 1e-9


@pytest.mark.parametrize("kernel", [Sobolev(), Polynomial(5)])
def test_structure_makes_half_a_million_rows_easy(kernel):
    x = np.random.default_rng(0).random(500_000)
    model = cs.KernelRidge(kernel, 1e-7).fit(x, np.sin(2 * x))
    assert np.abs(model.predict(x) - np.sin(2 * x)).max() < 5e-3


def test_the_sobolev_kernel_refuses_negative_rows():
    with pytest.raises(ValueError, match="row 1 of x is negative"):
        cs.KernelRidge(Sobolev() + RBF()).fit([1.0, -1.0], [0, 1])


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (cs.solvers.Cholesky(), "GiB.*ConjugateGradient"),
        (cs.solvers.Nystrom(300_000), "GiB.*ConjugateGradient"),
        (cs.solvers.RandomFeatures(10**7), "GiB.*ConjugateGradient"),
    ],
)
def test_sizes_that_cannot_fit_are_refused_with_the_alternative(solver, message):
    with pytest.raises(ValueError, match=message):
        cs.KernelRidge(RBF(), solver=solver).fit(torch.zeros(300_000, 2), torch.zeros(300_000))
