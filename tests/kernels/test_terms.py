"""The walk over a kernel's tree, and what is built on it."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.reference import problem, relative_error
from torch_covshift import kernel_operator
from torch_covshift.features.polynomial import polynomial_basis
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, Product, Sum, Warped
from torch_covshift.kernels.base import terms
from torch_covshift.kernels.pairs import Pairs
from torch_covshift.kernels.tree import ColumnRange, Mapper, leaves, map_once, takes_batches

X = problem(12)[0]


class Cauchy(nn.Module):
    def forward(self, x, z):
        return 1 / (1 + (x[:, None] - z).square().sum(-1))


class Doubled(Sum):
    def formula(self, pairs):
        return 2 * super().formula(pairs)


class Counted(nn.Tanh):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def seeded_layer():
    layer = nn.Linear(3, 3)
    with torch.no_grad():
        layer.weight.copy_(X[:3] / 2)
        layer.bias.copy_(X[3])
    return layer


TRANSFORMS = st.sampled_from([seeded_layer(), nn.Tanh(), torch.sin])
TREES = st.recursive(
    st.sampled_from([RBF, Matern, Linear, Cauchy, lambda: Doubled(RBF(), Linear())]).map(lambda make: make()),
    lambda trees: (
        st.builds(Sum, trees, trees)
        | st.builds(Product, trees, trees)
        | st.builds(Warped, trees, TRANSFORMS)
        | st.builds(lambda tree, scale: scale * Sum(tree), trees, st.floats(0.5, 2))
    ),
    max_leaves=6,
)


@given(TREES)
def test_terms_add_up_to_the_kernel(kernel):
    mapper = Mapper(Pairs(X, X[:5]))
    total = sum(term.scale * mapper.through(term.transforms).evaluate(term.leaf) for term in terms(kernel))
    expected = Pairs(X, X[:5]).evaluate(kernel)
    assert relative_error(total, expected) < 1e-13
    assert relative_error(kernel_operator(kernel, X, X[:5]) @ torch.eye(5).double(), expected) < 1e-12


@given(TREES)
def test_mapping_once_keeps_values_and_gradients(kernel):
    x = X.clone().requires_grad_()
    plain, rows = map_once(kernel, x)
    assert all(isinstance(transform, ColumnRange) for leaf in leaves(plain) for transform in leaf.transforms)
    found, expected = kernel_operator(plain, rows[:7], rows) @ X, Pairs(x[:7], x).evaluate(kernel) @ X
    assert relative_error(found, expected) < 1e-12
    sources = [x, *kernel.parameters()]
    for ours, theirs in zip(*(torch.autograd.grad(value.square().sum(), sources) for value in (found, expected))):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_a_shared_transform_runs_once():
    shared = Counted()
    kernel = Warped(RBF() + 2 * Linear(), shared) + Warped(Warped(Matern(), nn.Tanh()), shared)
    assert [len(term.transforms) for term in kernel.terms()] == [1, 1, 2]
    assert kernel_operator(kernel, X).backend == "tiled+linear" and shared.calls == 1
    map_once(kernel * Warped(RBF(), shared), X)
    assert shared.calls == 2


def test_mapping_once_keeps_the_fast_paths():
    x = problem(1000)[0]
    plain, rows = map_once(2 * Warped(RBF(), nn.Linear(3, 5)) + Linear(), x)
    assert rows.shape == (1000, 8) and kernel_operator(plain, rows).backend == "fused+linear"
    kernel = RBF()
    assert map_once(kernel, x) == (kernel, x) and map_once(Warped(kernel, nn.Tanh()), x)[0] is kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batch_normalisation_sees_all_rows_once(dtype):
    network = nn.Sequential(seeded_layer(), nn.BatchNorm1d(3))
    twin = copy.deepcopy(network)
    assert relative_error(map_once(Warped(RBF(), network), X.to(dtype))[1], twin(X.float())) < 1e-5
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_leaves_are_found_inside_products():
    inner, outer, matern = nn.Tanh(), nn.Tanh(), Matern()
    found = leaves(Warped(RBF() * (Linear() + Warped(matern, inner)), outer))
    assert len(found) == 3 and (found[2].leaf, found[2].transforms) == (matern, (outer, inner))


def test_only_formulas_take_batches():
    assert takes_batches(Warped(RBF() * Matern(), nn.Tanh()) + Linear())
    assert not any(map(takes_batches, [Cauchy(), RBF() * Warped(Cauchy(), nn.Tanh()), Doubled(RBF(), Cauchy())]))


def test_polynomials_have_exact_features_under_a_common_transform_only():
    shared = nn.Tanh()
    kernel = 2 * Warped(Polynomial(2), shared) * Warped(Linear(), shared) + Warped(3 * Linear(), shared)
    with torch.no_grad():
        features = polynomial_basis(kernel, X[:1], 100)(X)
        assert relative_error(features @ features.T, kernel(X)) < 1e-13
        assert polynomial_basis(kernel + Linear(), X[:1], 100) is None
