"""Kernels that are given the caller's own parameters, or tensors computed from them."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_covshift as cs
from tests.reference import problem, relative_error
from torch_covshift.kernels import RBF, Matern, Mercer, Polynomial, RationalQuadratic
from torch_covshift.kernels.base import own_copy
from torch_covshift.solvers import ConjugateGradient, Nystrom, RandomFeatures

X, Y, WEIGHTS, QUERY = problem(25, queries=4)
KERNELS = {
    "scaled": lambda a, b: a * RBF(b),
    "per feature": lambda a, b: Matern(2.5, torch.stack([a, b, a * b])),
    "rational": RationalQuadratic,
    "product": lambda a, b: Polynomial(2, a) * (b * RBF(b)),
    "mercer": lambda a, b: Mercer(torch.stack([a, b, a + b])),
}
USES = {
    "block": lambda kernel: kernel(X, QUERY),
    "operator": lambda kernel: cs.kernel_operator(kernel, QUERY, X) @ Y,
    "head": lambda kernel: cs.RidgeHead(kernel, 0.1)(X, Y, QUERY, WEIGHTS),
    "iterative head": lambda kernel: cs.RidgeHead(kernel, 0.1, ConjugateGradient(tol=1e-10))(X, Y, QUERY),
    "nystrom head": lambda kernel: cs.RidgeHead(kernel, 0.1, Nystrom(centers=X[:3]))(X, Y, QUERY),
}


def parameters(dtype=torch.float64):
    return [nn.Parameter(torch.tensor(value, dtype=dtype)) for value in (0.7, 1.6)]


def assert_gradients(use, make):
    """Against central differences of kernels that are constructed from plain values."""
    given = parameters()
    found = torch.stack(torch.autograd.grad(use(make(*given)).square().sum(), given))
    with torch.no_grad():
        at = torch.stack(given)
        up, down = (
            torch.stack([use(make(*(at + step))).square().sum() for step in size * torch.eye(2)])
            for size in (2**-14, -(2**-14))
        )
    assert relative_error(found, (up - down) * 2**13) < 1e-5


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", KERNELS)
def test_gradients_reach_the_caller_s_tensors(name, use):
    assert_gradients(USES[use], KERNELS[name])


def test_gradients_pass_through_random_features_and_gpytorch():
    from torch_covshift.interop.gpytorch import linear_operator

    assert_gradients(lambda kernel: cs.RidgeHead(kernel, 0.1, RandomFeatures(20))(X, Y, QUERY), KERNELS["rational"])
    assert_gradients(lambda kernel: linear_operator(kernel, X) @ Y, KERNELS["per feature"])


def test_the_kernel_follows_an_optimiser_and_a_fit_does_not():
    scale, lengthscale = nn.Parameter(torch.ones(1)), nn.Parameter(torch.full((3,), 2.0))
    kernel = scale * RBF(lengthscale)
    assert {id(value) for value in kernel.parameters()} == {id(scale), id(lengthscale)}
    model = cs.KernelRidge(kernel).fit(X, Y)
    before = model(QUERY)
    with torch.no_grad():
        scale *= 3
        lengthscale /= 2
    assert relative_error(kernel(X), (3 * RBF())(X)) < 1e-14
    assert torch.equal(model(QUERY), before) and not before.requires_grad


@pytest.mark.parametrize("name", KERNELS)
def test_saved_state_loads_into_a_kernel_constructed_either_way(name):
    model = cs.KernelRidge(KERNELS[name](*parameters(torch.float32))).fit(X, Y)
    plain = cs.KernelRidge(KERNELS[name](*torch.ones(2)))
    plain.load_state_dict(model.state_dict())
    given = cs.KernelRidge(KERNELS[name](*(nn.Parameter(torch.tensor(1.0)) for _ in range(2))))
    given.load_state_dict(plain.state_dict())
    for other in (plain, given, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(QUERY), model(QUERY))
        assert relative_error(other.kernel(X), model.kernel(X)) < 1e-6


def test_a_copy_to_learn_has_logarithms_of_its_own():
    kernel = KERNELS["product"](*parameters())
    learned = own_copy(kernel)
    assert all(".log_" in name for name, _ in learned.named_parameters())
    assert relative_error(learned(X), kernel(X)) < 1e-14


def test_a_list_of_parameters_is_refused():
    with pytest.raises(TypeError, match="lengthscale must be a number, an array or a single tensor"):
        RBF(parameters())
