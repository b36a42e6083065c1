"""The quick ways for few queries, small fits and linear kernels give what the general ones do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Periodic, Polynomial, Warped
from torch_covshift.solvers.few_queries import are_few

KERNELS = {
    "rough": lambda: Matern(0.5, [1.0, 2.0, 3.0]),
    "short": lambda: RBF(1e-4),
    "sum": lambda: 2 * Warped(Matern(2.5) + 0.1 * Linear(), torch.nn.Tanh()) + Periodic(3.0) * RBF(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_few_queries_equal_the_operator_also_on_copies_and_wild_rows(name):
    x, y, weights, query = problem(40, outputs=2, queries=6)
    x[1], x[2, 0], query[0], query[1], query[2, 1], query[3] = x[0], 1e30, x[0], x[2], 1e200, x[5] + 1e-4
    path = cs.ridge_path(KERNELS[name](), x, y, [1e-3, 0.1], weights)
    assert are_few(query, x)
    torch.testing.assert_close(path(query), path.solution(query).movedim(1, 0), rtol=1e-9, atol=1e-11)


def test_what_is_kept_for_few_queries_follows_the_fit():
    x, y, _, query = problem(30)
    model = cs.KernelRidge(RBF()).fit(x, y)
    with torch.inference_mode():
        before = model(query)
    assert torch.equal(model(query), before)
    torch.testing.assert_close(model.refit(2 * y)(query), 2 * before)


@pytest.mark.parametrize(("penalty", "dtype"), [(1e-2, torch.float32), (1e-10, torch.float64)])
def test_a_small_fit_tries_float32_when_many_rows_arrive(penalty, dtype):
    x, y, _, query = problem(100, 1, dtype=torch.float32, queries=1000)
    model, loaded = cs.KernelRidge(RBF(3.0), penalty).fit(x, y), cs.KernelRidge()
    assert model.state.for_many_rows().dtype == dtype and not are_few(query, x)
    assert relative_error(model(query), reference.ridge(reference.rbf(3.0), x, y, query, penalty)) < 1e-4
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(query), model(query))
    assert torch.equal(loaded.forget_rows()(query), model(query)) and loaded.state.sample is None


@given(
    width=st.sampled_from([1, 3, 20]),
    outputs=st.sampled_from([1, 30]),
    unit=st.sampled_from([1e-60, 1.0, 1e60]),
    intercept=st.booleans(),
)
def test_linear_fits_of_float32_rows_keep_the_digits_of_any_labels(width, outputs, unit, intercept):
    x, y, weights, query = problem(200, width, outputs, dtype=torch.float32)
    y = y + 1e5 * intercept if unit == 1 else unit * y.double()
    model = cs.KernelRidge(Linear(), 1e-3, intercept=intercept).fit(x + 3, y, weights)
    peer = Ridge(0.2, fit_intercept=intercept).fit(*map(reference.array, (x + 3, y, weights)))
    expected = peer.predict(reference.array(query)).reshape(-1, outputs)
    centre = expected.mean(0)
    assert relative_error(model.predict(query.double().numpy()) - centre, expected - centre) < 1e-4


@pytest.mark.parametrize("width", [2, 20])
def test_a_linear_kernel_with_a_constant_and_a_transform(width, device):
    x, y, weights, query = problem(80, width, device=device)
    model = cs.KernelRidge(2 * Warped(Polynomial(1, 3.0), torch.nn.Tanh()), 0.2, intercept=False).fit(x, y, weights)
    expected = reference.ridge(reference.polynomial(1, 3.0), x.tanh(), y, query.tanh(), 0.1, weights, False)
    assert model.solution.method == "normal equations" and relative_error(model(query), expected) < 1e-10
