"""Positive parameters have a network's dtype and shapes, and yet keep the float64 value that was given."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import torch_covshift as cs
from tests import reference, saved_kernels
from torch_covshift.kernels import RBF, Matern, Periodic


def network():
    kernel = 0.3 * RBF(600.0) + Periodic(86_400.0)
    return nn.ModuleList([nn.Linear(2, 2), cs.RidgeHead(kernel, 0.7, learn_penalty=True), cs.KernelRidge()])


def values(head):
    scaled, periodic = head.kernel.kernels
    return [part.item() for part in (scaled.scale, scaled.kernel.lengthscale, periodic.period, head.penalty)]


@pytest.mark.parametrize(
    "change",
    [
        lambda modules: vector_to_parameters(parameters_to_vector(modules.parameters()), modules.parameters()),
        lambda modules: modules.float(),
        lambda modules: modules.double().float(),
        lambda modules: modules.bfloat16().float(),
        lambda modules: modules.to("meta").to_empty(device="cpu").load_state_dict(network().state_dict()),
        lambda modules: modules.load_state_dict(network().double().state_dict()),
    ],
)
def test_a_network_keeps_its_dtype_and_its_kernel_every_digit(change):
    modules = network()
    change(modules)
    assert all(part.dtype == torch.float32 and part.ndim > 0 for part in modules.parameters())
    assert values(modules[1]) == pytest.approx([0.3, 600, 86_400, 0.7], rel=1e-14)


def test_float64_parameters_hold_the_value_themselves():
    for kernel in (RBF(600.0).double(), RBF(torch.tensor(600.0, dtype=torch.float64))):
        assert kernel.log_lengthscale.item() == pytest.approx(math.log(600), rel=1e-15)
    kernel.log_lengthscale.data += 0.1
    assert kernel.float().lengthscale.item() == pytest.approx(600 * math.exp(0.1), rel=1e-14)


def test_a_changed_parameter_counts_as_it_is():
    kernel = RBF([600.0, 600.0])
    kernel.state_dict()["log_lengthscale"][0] = 0  # as a moving average of weights is written
    assert kernel.lengthscale.tolist() == pytest.approx([1, 600], rel=1e-14)
    for other in (RBF(), RBF([1.0] * 3).double(), RBF(nn.Parameter(torch.ones(2, dtype=torch.float64)))):
        other.load_state_dict(kernel.state_dict())
        assert other.lengthscale.tolist() == pytest.approx([1, 600], rel=1e-14)
    kernel.load_state_dict(RBF(7.0).state_dict())
    assert kernel.lengthscale.shape == () and kernel.log_lengthscale.shape == (1,)


def test_timestamps_keep_float64_accuracy():
    minutes = 60 * torch.arange(40, dtype=torch.float64)[:, None]
    x, y = 1.7e9 + minutes, (minutes[:, 0] / 500).sin()
    expected = reference.ridge(reference.matern(2.5, 600.0), minutes, y, minutes + 30, 1e-3)
    head = copy.deepcopy(cs.RidgeHead(Matern(2.5, 600.0), 1e-3, learn_penalty=True))
    for found in (head(x, y, x + 30), cs.KernelRidge(head.kernel).fit(x, y)(x + 30)):
        assert reference.relative_error(found, expected) < 1e-11


@pytest.mark.parametrize("name", saved_kernels.KERNELS)
def test_files_of_version_0_2_load_whole(name):
    state, expected = saved_kernels.load()[name]
    modules, again = saved_kernels.make(name), saved_kernels.make(name)
    modules.load_state_dict(state)
    again.load_state_dict(modules.state_dict())
    for loaded in (modules, again):
        head, ridge = saved_kernels.outputs(loaded)
        torch.testing.assert_close(ridge, expected[1], rtol=1e-11, atol=0)
        # GPyTorch's own parameters are float32, and its constraints are now applied before they are widened.
        torch.testing.assert_close(head, expected[0], rtol=1e-11 if name in ("own", "repeating") else 1e-5, atol=0)
