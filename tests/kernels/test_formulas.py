import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as sk

from tests import reference
from torch_covshift import kernels

SCALES = [0.5, 1.0, 2.0, 0.7, 1.5, 3.0]
CASES = {
    "rbf": lambda d: (kernels.RBF(1.3), sk.RBF(1.3)),
    "rbf per feature": lambda d: (kernels.RBF(SCALES[:d]), sk.RBF(SCALES[:d])),
    "matern 1/2": lambda d: (kernels.Matern(0.5, 0.8), sk.Matern(0.8, nu=0.5)),
    "matern 3/2": lambda d: (kernels.Matern(1.5, SCALES[:d]), sk.Matern(SCALES[:d], nu=1.5)),
    "matern 5/2": lambda d: (kernels.Matern(2.5, 2.0), sk.Matern(2.0, nu=2.5)),
    "rational quadratic": lambda d: (kernels.RationalQuadratic(1.2, 0.7), sk.RationalQuadratic(1.2, 0.7)),
    "linear": lambda d: (kernels.Linear(), sk.DotProduct(0)),
    "polynomial": lambda d: (kernels.Polynomial(3, 4.0), sk.DotProduct(2) ** 3),
    "sobolev": lambda d: (kernels.Sobolev(), reference.sobolev),
    "combined": lambda d: (
        2 * kernels.RBF(2.0) * kernels.Matern(0.5) + kernels.Linear(),
        2 * sk.RBF(2.0) * sk.Matern(1.0, nu=0.5) + sk.DotProduct(0),
    ),
}


@pytest.mark.parametrize("width", [2, 4, 5])
@pytest.mark.parametrize("name", CASES)
def test_blocks_and_diagonals_match_scikit_learn(name, width, device):
    kernel, expected = CASES[name](width)
    x, _, _, z = (part.abs() for part in reference.problem(30, width, device=device))
    z[0] = x[0]
    rows = reference.array(x)
    np.testing.assert_allclose(reference.array(kernel(x, z)), expected(rows, reference.array(z)), rtol=1e-10)
    np.testing.assert_allclose(reference.array(kernel.diagonal(x)), expected(rows, rows).diagonal(), rtol=1e-10)


@given(st.sampled_from(list(CASES)), st.integers(1, 6), st.integers(0, 1000))
def test_matrices_are_positive_semi_definite(name, width, seed):
    matrix = CASES[name](width)[0](reference.problem(25, width, seed=seed)[0].abs()).detach()
    assert torch.linalg.eigvalsh(matrix)[0] > -1e-10 * matrix.trace()


@pytest.mark.parametrize("width", [1, 6])
def test_far_points_lose_no_digits(width, device):
    x = torch.zeros(3, width, device=device)
    x[:, 0] = torch.tensor([10000.0, 10001.0, 0.0])
    assert kernels.RBF()(x, x)[0, 1].item() == pytest.approx(0.60653, abs=1e-5)


@pytest.mark.parametrize("width", [2, 6])
@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 1e30), (torch.float64, 1e160), (torch.float64, 1e200)])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("rbf", "matern", "rational"))])
def test_rows_whose_squares_overflow_are_unrelated(name, dtype, far, width, device):
    kernel = CASES[name](width)[0]
    x = (far * reference.problem(9, width, dtype=dtype, device=device)[0]).requires_grad_()
    block = kernel(x)
    np.testing.assert_allclose(reference.array(block), np.eye(9), atol=1e-20)
    assert all(part.abs().max() < 1e-9 for part in torch.autograd.grad(block.sum(), [x, *kernel.parameters()]))


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("linear", "sobolev")])
def test_every_parameter_gets_a_finite_gradient_at_repeated_rows(name):
    kernel, x = CASES[name](5)[0], reference.problem(6, 5)[0].repeat(2, 1)
    kernel(x, x).square().sum().backward()
    assert all(part.grad.isfinite().all() and part.grad.any() for part in kernel.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kernels.RBF(0), "lengthscale must be positive"),
        (lambda: kernels.RBF([1, float("nan")]), "lengthscale must be positive"),
        (lambda: kernels.RBF("long"), "lengthscale must be a number"),
        (lambda: kernels.Matern(nu=2), "nu must be one of"),
        (lambda: kernels.Polynomial(1.5), "degree"),
        (lambda: -1 * kernels.Linear(), "scale must be positive"),
        (lambda: kernels.RBF([1, 2])(torch.ones(2, 3)), "2 values, but x has 3 features"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
