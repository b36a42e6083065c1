"""Gradients on each backend against finite differences, with repeated rows and a query on a training row."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from tests.reference import relative_error
from torch_covshift.kernels import RBF, Linear, Matern, RationalQuadratic

KERNELS = {
    "rbf": lambda: RBF([0.7, 1.0, 2.5]),
    "matern 1/2": lambda: Matern(0.5, 1.3),
    "matern 3/2": lambda: Matern(1.5, 1.3),
    "sum": lambda: 2.0 * Matern(2.5) + 0.5 * Linear() + RationalQuadratic([0.7, 1.0, 2.5], 0.7),
}


class Product(nn.Module):
    def __init__(self, kernel, operator):
        super().__init__()
        self.kernel, self.operator = kernel, operator

    def forward(self, v, *rows):
        return self.operator(self.kernel, *rows) @ v


def function_of_everything(kernel, operator, *inputs):
    """The product as a function of the kernel's parameters and the inputs, and a point at which to check it."""
    module = Product(kernel, operator).double()
    names, values = zip(*module.named_parameters())

    def product(*arguments):
        return functional_call(module, dict(zip(names, arguments)), arguments[len(names) :])

    return product, [value.detach().to(inputs[0].device).requires_grad_() for value in (*values, *inputs)]


@pytest.fixture
def rows(normal):
    x, z = normal(6, 3), normal(5, 3, seed=1)
    x[1], z[0], z[1] = x[0], x[0], x[2]
    return x, z


@pytest.mark.parametrize("name", KERNELS)
def test_gradients_in_v_x_z_and_parameters(name, operator, rows, normal):
    # A central difference is 0 at the cusp of Matern 1/2, as its gradient is by convention.
    product, point = function_of_everything(KERNELS[name](), operator, normal(5, seed=2), *rows)
    assert gradcheck(product, point, fast_mode=True, atol=1e-6, rtol=1e-5, check_undefined_grad=False)


def test_gradients_of_a_symmetric_product(operator, rows, normal):
    product, point = function_of_everything(KERNELS["rbf"](), operator, normal(6, seed=2), rows[0])
    assert gradcheck(product, point, fast_mode=True, atol=1e-6, rtol=1e-5, check_undefined_grad=False)


def test_second_derivatives(operator, normal):
    product, point = function_of_everything(RBF(), operator, normal(4, seed=2), normal(3, 3), normal(4, 3, seed=1))
    assert gradgradcheck(product, point, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize("outputs", [64, 65])
def test_float32_gradients_either_side_of_the_switch_to_tiles(outputs, operator, rows, normal):
    x, z, v, u = *rows, normal(5, outputs, seed=2), normal(6, outputs, seed=3)
    single = x.float().requires_grad_()
    (found,) = torch.autograd.grad(operator(RBF(), single, z.float()) @ v.float(), single, u.float())
    dense = ((x.requires_grad_()[:, None] - z).square().sum(-1) / -2).exp()
    assert relative_error(found, torch.autograd.grad(dense @ v, x, u)[0]) < 3e-6
