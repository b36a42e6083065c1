"""The median distance, and kernels that take it as their lengthscale."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import torch_covshift as cs
from tests import reference
from tests.reference import problem
from torch_covshift.kernels import RBF, Matern, Warped, median_distance
from torch_covshift.kernels.tree import leaves


@given(count=st.integers(2, 30), log_unit=st.integers(-200, 200), seed=st.integers(0, 99))
def test_weights_count_as_copies_in_any_units(count, log_unit, seed):
    random = np.random.default_rng(seed)
    x, copies = random.normal(size=(count, 3)), np.r_[1, 2, random.integers(4, size=count - 2)]
    distances = pdist(x.repeat(copies, 0))
    expected = 10.0**log_unit * np.quantile(distances[distances > 0], 0.5, method="inverted_cdf")
    assert median_distance(10.0**log_unit * x, copies) == pytest.approx(expected, rel=1e-12, abs=0)
    assert median_distance(10.0**log_unit * x.repeat(copies, 0)) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_sample_stands_for_many_rows(device):
    x = problem(2000, device=device)[0]
    assert median_distance(x) == pytest.approx(np.median(pdist(x.cpu().numpy())), rel=0.05)


def test_tied_rows_give_a_positive_distance():
    assert median_distance([0.0] * 90 + [3.0] * 10) == 3
    assert median_distance(torch.ones(5, 2)) == median_distance([[1.0, 2.0]]) == 1


def test_the_default_kernel_suits_any_units(device):
    x, y, weights, query = problem(60, device=device)
    expected = reference.ridge(reference.rbf(median_distance(x, weights)), x, y, query, 1e-3, weights)
    model = cs.KernelRidge()
    for unit in (1e-6, 1e6):
        assert reference.relative_error(model.fit(unit * x, y, weights)(unit * query), expected) < 1e-9
    loaded = cs.KernelRidge()
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(query), model(query))
    stream = zip(x.split(7), y.split(7), weights.split(7))
    assert reference.relative_error(loaded.fit(stream)(query), expected) < 1e-9


def test_each_term_takes_the_median_of_the_rows_that_it_sees():
    x, y, _, _ = problem(30)
    kernel = 2 * Matern(1.5, "median") * Warped(RBF("median"), torch.nn.Tanh()) + RBF(3.0)
    fitted = cs.KernelRidge(kernel).fit(x, y).solution.kernel
    found = [leaf.lengthscale.item() for leaf, _, _ in leaves(fitted)]
    assert found == pytest.approx([median_distance(x), median_distance(x.tanh()), 3], rel=1e-12)


@pytest.mark.parametrize(
    "use",
    [
        lambda kernel, x, y: cs.KernelLogistic(kernel).fit(x, y > 0)(x),
        lambda kernel, x, y: cs.ConstrainedRegression(kernel).fit(x, y)(x),
        lambda kernel, x, y: cs.features.RandomFourier(kernel, 8).fit(x)(x),
        lambda kernel, x, y: cs.selection.leave_one_out(kernel, x, y, [0.1], groups=np.arange(30) // 2).risks,
        lambda kernel, x, y: cs.selection.pseudo_label(kernel, x, y, x, [0.1]).risks,
        lambda kernel, x, y: cs.selection.learn_kernel(kernel, x, y, steps=2).kernel.lengthscale,
        lambda kernel, x, y: cs.theory.empirical_spectrum(kernel, x).eigenvalues(3),
    ],
)
def test_everything_that_is_fitted_takes_the_median(use):
    x, y, _, _ = problem(30)
    torch.testing.assert_close(use(RBF("median"), x, y), use(RBF(median_distance(x)), x, y))


def test_other_uses_are_refused_with_the_remedy():
    x, y, _, _ = problem(10)
    kernel = RBF("median")
    for use in (
        lambda: kernel(x),
        lambda: cs.kernel_operator(kernel, x),
        lambda: cs.RidgeHead(kernel)(x, y, x),
        lambda: cs.features.Nystrom(kernel, 3, learn_kernel=True).fit(x),
    ):
        with pytest.raises(ValueError, match="median_distance"):
            use()
    with pytest.raises(ValueError, match="'median', not 'mean'"):
        RBF("mean")
