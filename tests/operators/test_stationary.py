"""Sums and products of stationary kernels in one fused loop. Each structure compiles, so these share few."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests import reference
from tests.reference import array, matern, problem, rbf, relative_error
from torch_covshift import kernel_operator
from torch_covshift.kernels import RBF, Linear, Matern, Product, RationalQuadratic, Warped
from torch_covshift.kernels.tree import ColumnRange
from torch_covshift.operators import build_operator

TOLERANCE = {torch.float32: 3e-6, torch.float64: 1e-12}
LENGTHS = st.floats(0.3, 30)


def fused(kernel, x, z=None, dtype=None):
    operator = build_operator(kernel, x, x if z is None else z, dtype or x.dtype, "fused")
    assert operator.backend == "fused"
    return operator


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@given(lengthscale=st.floats(0.02, 30), alpha=st.floats(0.01, 1e4))
@torch.no_grad()
def test_the_logarithm_of_a_rational_quadratic_holds_at_any_shape(dtype, lengthscale, alpha):
    x = problem(70, dtype=dtype)[0]
    expected = np.exp(-alpha * np.log1p(reference.distances(x, x, lengthscale) ** 2 / (2 * alpha)))
    assert relative_error(fused(RationalQuadratic(lengthscale, alpha), x).block(), expected) < TOLERANCE[dtype]


@given(first=LENGTHS, second=LENGTHS, scale=st.floats(1e-3, 1e3))
@torch.no_grad()
def test_a_sum_shares_one_distance_and_one_loop(first, second, scale):
    x, _, weights, z = problem(130, dtype=torch.float32)
    operator = fused(scale * Matern(1.5, first) + Matern(1.5, second), x, z)
    assert len(operator.entries.distances) == 1
    expected = scale * matern(1.5, first)(x, z) + matern(1.5, second)(x, z)
    assert relative_error(operator.multiply(z), expected @ array(z)) < 3e-6
    twice = expected.T @ (array(weights)[:, None] * (expected @ array(z) - array(x)))
    assert relative_error(operator.multiply_twice(z.double(), weights.double(), x.double()).sums, twice) < 3e-6


@pytest.mark.parametrize("width", [3, 60])
def test_a_product_on_other_columns_and_its_gradients(width):
    x, y, _, _ = problem(90, width)
    lengths = np.sqrt(width) * np.linspace(1, 2, width)
    kernel = RBF(lengths) * RBF(lengths[::-1].copy()) * Warped(Matern(1.5), ColumnRange(0, 2))
    product = fused(kernel, x.requires_grad_()) @ y
    expected = rbf(lengths)(x, x) * rbf(lengths[::-1])(x, x) * matern(1.5)(x[:, :2], x[:, :2])
    assert relative_error(product, expected @ array(y)) < 1e-12
    sources = [x, *kernel.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(value @ y, sources) for value in (product, kernel(x) @ y)))


@torch.no_grad()
def test_float32_work_keeps_the_digits_of_timestamps_and_of_extreme_scales():
    minutes = nn.functional.pad(60 * torch.arange(100.0, dtype=torch.float64)[:, None], (0, 2))
    expected = matern(1.5, 600)(minutes, minutes) + matern(1.5, 900)(minutes, minutes)
    for scale in (1.0, 1e-60, 1e60):
        operator = fused(scale * (Matern(1.5, 600) + Matern(1.5, 900)), minutes + 1.7e9, dtype=torch.float32)
        assert relative_error(operator.multiply(minutes) / scale, expected @ array(minutes)) < 3e-6


def test_other_products_stay_on_tiles():
    x = problem(800)[0]
    for kernel in (RBF() * Linear(), Product(*(Matern(1.5, 1 + number) for number in range(5)))):
        assert kernel_operator(kernel, x).backend == "tiled"
    with pytest.raises(ValueError, match="lengthscale has 2 values, but x has 3 features"):
        kernel_operator(RBF([1.0, 2.0]) * Matern(), x)
