"""What every solver must do. The approximations get enough features to be exact, or are compared with themselves."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF, Matern

EXACT = {
    "default": None,
    "cholesky": cs.solvers.Cholesky(),
    "cg": cs.solvers.ConjugateGradient(),
    "cg low rank": cs.solvers.ConjugateGradient(max_rank=10),
    "nystrom": cs.solvers.Nystrom(500),
    "nystrom cg": cs.solvers.Nystrom(500, method="cg"),
}
ALL = EXACT | {
    "waves": cs.solvers.RandomFeatures(100),
    "waves cg": cs.solvers.RandomFeatures(30, method="cg"),
    "few centres cg": cs.solvers.Nystrom(30, method="cg"),
}
exact = pytest.mark.parametrize("solver", EXACT.values(), ids=EXACT)
every = pytest.mark.parametrize("solver", ALL.values(), ids=ALL)


def fit(solver, x, y, weights=None, penalty=1e-3, kernel=None, intercept=True):
    return cs.KernelRidge(kernel or RBF(), penalty, solver, intercept).fit(x, y, weights)


@exact
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("intercept", [True, False])
def test_predictions_match_the_dense_solve(solver, dtype, intercept, device):
    x, y, weights, query = reference.problem(outputs=2, dtype=dtype, device=device)
    model = fit(solver, x, y, weights, 1e-4, Matern(2.5, 1.5), intercept)
    expected = reference.ridge(reference.matern(2.5, 1.5), x, y, query, 1e-4, weights, intercept)
    assert reference.relative_error(model(query), expected) < 1e-3
    assert (model(query).dtype, model(query).device) == (dtype, x.device)
    assert model.solution.converged and model.solution.residual <= 1e-4


@given(st.sampled_from(list(EXACT)), st.integers(2, 60), st.integers(1, 6), st.floats(-6, 1), st.integers(0, 99))
def test_random_problems_match_the_dense_solve(name, count, width, log_penalty, seed):
    x, y, weights, query = reference.problem(count, width, seed=seed)
    expected = reference.ridge(reference.rbf(2), x, y, query, 10**log_penalty, weights**3)
    assert reference.relative_error(fit(EXACT[name], x, y, weights**3, 10**log_penalty, RBF(2))(query), expected) < 1e-3


@exact
def test_weights_are_used_as_given(solver):
    model = fit(solver, [0, 1], [0, 1], [1, 3], penalty=0.5, intercept=False)
    np.testing.assert_allclose(model.predict([0, 0.5, 1]), [0.26385, 0.53495, 0.70999], atol=1e-5)


@exact
def test_a_weight_counts_copies_and_zero_drops_the_row(solver, device):
    x, y, _, query = reference.problem(90, device=device)
    counts = torch.arange(90, device=device) % 4
    copies = x.repeat_interleave(counts, 0), y.repeat_interleave(counts)
    weighted = fit(solver, x, y.where(counts > 0, 1e6), counts, 0.1 / 90)
    assert reference.relative_error(weighted(query), fit(solver, *copies, None, 0.1 / len(copies[0]))(query)) < 1e-3


@exact
def test_repeated_rows_fit_their_group_means(solver, device):
    x, y, _, query = reference.problem(240, device=device)
    expected = reference.ridge(reference.rbf(), x[:8], y.view(30, 8).mean(0), query, 1e-5)
    assert reference.relative_error(fit(solver, x[:8].repeat(30, 1), y, penalty=1e-5)(query), expected) < 1e-3


@exact
def test_ill_conditioned_float32_rows_give_the_float64_answer(solver, device):
    x = torch.from_numpy(np.random.default_rng(0).random((500, 1), np.float32)).to(device)
    y = (3 * x[:, 0]).sin()
    model = fit(solver, x, y, penalty=1e-10, kernel=RBF(10))
    assert reference.relative_error(model(x), reference.ridge(reference.rbf(10), x, y, x, 1e-10)) < 1e-3


@every
def test_the_intercept_is_free(solver, device):
    x, y, weights, query = reference.problem(dtype=torch.float32, device=device)
    assert (fit(solver, x, torch.full_like(y, 100), weights)(query) - 100).abs().max() < 1e-4
    moved = fit(solver, x, y.double() + 1000, weights)(query) - 1000
    assert reference.relative_error(moved, fit(solver, x, y, weights)(query)) < 1e-3


@every
def test_each_output_meets_its_own_tolerance(solver, device):
    x, y, weights, query = reference.problem(device=device)
    found = fit(solver, x, torch.stack([y, 1e-9 * y, 0 * y, 1e60 * y], 1), weights)(query)
    assert reference.relative_error(found[:, 1] * 1e9, found[:, 0]) < 1e-3
    assert reference.relative_error(found[:, 3] / 1e60, found[:, 0]) < 1e-3
    assert not found[:, 2].any()


@every
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_only_the_ratio_of_weights_to_penalty_matters(solver, scale):
    x, y, weights, query = reference.problem()
    scaled = fit(solver, x, y, weights * scale, 1e-3 * scale)
    assert reference.relative_error(scaled(query), fit(solver, x, y, weights)(query)) < 1e-3


@every
def test_timestamps_fit_like_small_numbers(solver, device):
    x = 60 * torch.arange(200, dtype=torch.float64, device=device)
    y = (x / 900).sin()
    late, early = (fit(solver, x + start, y, kernel=RBF(600))(x + start + 30) for start in (1.7e9, 0))
    assert reference.relative_error(late, early) < 1e-3


@every
def test_ambient_precision_changes_nothing_and_is_left_alone(solver, device):
    x, y, weights, query = reference.problem(d=6, dtype=torch.float32, device=device)
    expected = fit(solver, x, y, weights)(query)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            found = fit(solver, x, y, weights)(query)
            assert torch.is_autocast_enabled(device.type) and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(found, expected)


@every
def test_fits_repeat_and_leave_the_global_generators_alone(solver, device):
    x, y, weights, query = reference.problem(device=device)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1]
    assert torch.equal(fit(solver, x, y, weights)(query), fit(solver, x, y, weights)(query))
    assert torch.equal(torch.get_rng_state(), torch_state) and (np.random.get_state()[1] == numpy_state).all()


@every
def test_one_row_is_fitted_by_the_intercept(solver):
    assert fit(solver, [[1.0, 2.0]], [3.0]).predict([[0.0, 0.0]]) == pytest.approx([3.0])


@every
@pytest.mark.parametrize("count", [2, 20])
def test_a_path_holds_the_single_fits(solver, count, device):
    x, y, weights, query = reference.problem(device=device)
    penalties = np.geomspace(1, 1e-5, count)
    path = cs.ridge_path(RBF(), x, y, penalties, weights, solver)
    assert path(query).shape == (count, len(query))
    for index in (0, count // 2, -1):
        single = fit(solver, x, y, weights, penalties[index])
        assert reference.relative_error(path(query)[index], single(query)) < 1e-3
        assert reference.relative_error(path.select(index)(query), single(query)) < 1e-3


@exact
def test_the_hilbert_norm_is_that_of_the_expansion(solver):
    model = fit(solver, *reference.problem(100)[:3])
    centers, coefficients = model.solution.centers, reference.array(model.coefficients)
    assert float(model.hilbert_norm) ** 2 == pytest.approx(
        coefficients @ reference.rbf()(centers, centers) @ coefficients, rel=1e-4
    )


@pytest.mark.parametrize("count", [1, 15])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("kernel", "solver"),
    [
        (RBF(), None),
        (cs.kernels.Sobolev(), None),
        (cs.kernels.Polynomial(2), None),
        (RBF(), cs.solvers.Nystrom(centers=np.linspace(0, 3, 6))),
        (RBF(), cs.solvers.RandomFeatures(300)),
    ],
)
def test_leave_one_out_residuals_are_those_of_refits(kernel, solver, intercept, count, device):
    x, y, weights, _ = reference.problem(300, 1, outputs=2, device=device)
    x, weights[2] = x.abs(), 0
    path = cs.ridge_path(kernel, x, y, np.geomspace(1e-4, 1, count), weights, solver, intercept, leave_one_out=True)
    for row in (0, 2, 299):
        refit = fit(solver, x, y, weights * (torch.arange(300, device=device) != row), 1e-4, kernel, intercept)
        assert reference.relative_error(path.loo_residuals[0, row], y[row] - refit(x[row : row + 1])[0]) < 1e-6
