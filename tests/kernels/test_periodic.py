"""The periodic and spectral mixture kernels against their formulas, by subtraction."""

import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import array, problem, relative_error
from torch_covshift.kernels import RBF, Periodic, SpectralMixture

WEIGHTS, MEANS, SCALES = np.array([1.5, 0.5]), np.array([[0.3, 0.1], [1.1, 0.6]]), np.array([[0.1, 0.2], [0.3, 0.05]])


def differences(x, z):
    return array(x)[:, None] - array(z)


def periodic(period, lengthscale):
    return lambda x, z: np.exp(-2 * ((np.sin(np.pi * differences(x, z) / period) / lengthscale) ** 2).sum(2))


def mixture(means, scales):
    def kernel(x, z):
        t = differences(x, z)[:, :, None]
        return (
            (WEIGHTS[:, None] * np.exp(-2 * (np.pi * scales * t) ** 2) * np.cos(2 * np.pi * means * t)).sum(2).prod(2)
        )

    return kernel


CASES = {  # the kernel, its reference and the number of features
    "periodic": (lambda: Periodic(1.7, 0.8), periodic(1.7, 0.8), 1),
    "per feature": (lambda: Periodic([1.0, 2.5], [0.7, 2.0]), periodic([1.0, 2.5], [0.7, 2.0]), 2),
    "fading": (lambda: Periodic() * RBF(2.0), lambda x, z: periodic(1, 1)(x, z) * reference.rbf(2.0)(x, z), 1),
    "mixture": (lambda: SpectralMixture(WEIGHTS, MEANS[:, 0], SCALES[:, 0]), mixture(MEANS[:, :1], SCALES[:, :1]), 1),
    "mixtures": (lambda: SpectralMixture(WEIGHTS, MEANS, SCALES), mixture(MEANS, SCALES), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_diagonals_and_products(name, device):
    make, expected, width = CASES[name]
    kernel, (x, y, _, z) = make().to(device), problem(750, width, device=device)
    assert relative_error(kernel(z, x), expected(z, x)) < 1e-12
    assert relative_error(kernel.diagonal(z), expected(z, z).diagonal()) < 1e-12
    operator = cs.kernel_operator(kernel, x)
    assert relative_error(operator @ y, expected(x, x) @ array(y)) < 1e-9
    assert operator.backend == "fused" or device.type != "cpu" or name == "mixtures"
    parameters, other = list(kernel.parameters()), cs.kernel_operator(kernel, x, z)
    gradients = (torch.autograd.grad((block @ y).square().sum(), parameters) for block in (other.T, kernel(z, x)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(60)], ids=repr)
@pytest.mark.parametrize("name", CASES)
def test_fits_heads_and_saved_state(name, solver, device):
    make, dense, width = CASES[name]
    x, y, weights, query = problem(60, width, device=device, dtype=torch.float32)
    expected = reference.ridge(dense, x, y, query, 1e-3, weights)
    model = cs.KernelRidge(make())
    model.load_state_dict(cs.KernelRidge(make(), solver=solver).fit(x, y, weights).state_dict())
    assert relative_error(model(query), expected) < 1e-3
    assert relative_error(cs.RidgeHead(make(), solver=solver)(x, y, query, weights), expected) < 1e-3


def test_far_rows_keep_their_phase():
    steps = 600 * torch.arange(50.0, dtype=torch.float64)[:, None]
    assert relative_error(Periodic(86_400.0)(steps + 1.7e9), periodic(86_400, 1)(steps, steps)) < 1e-9
    x = (1e4 * steps / 600).float()
    assert relative_error(Periodic(7.0)(x), periodic(7, 1)(x, x)) < 1e-6


@pytest.mark.filterwarnings("ignore::torch_covshift.OverlapWarning")
@pytest.mark.parametrize(
    "kernel", [Periodic(7.0), SpectralMixture([1.0], [1 / 7], [1e-3])], ids=["periodic", "mixture"]
)
def test_the_regressor_keeps_the_period_in_the_units_of_x(kernel):
    x = torch.linspace(0, 70, 120, dtype=torch.float64)
    y, target = (2 * torch.pi * x / 7).sin(), x + 14
    noise = 0.1 * torch.from_numpy(np.random.default_rng(0).normal(size=120))
    assert relative_error(cs.ShiftRegressor(kernel).fit(x, y + noise, target).predict(target[:96]), y[:96]) < 0.1


def test_arguments_of_the_wrong_size_are_refused():
    for kernel in (Periodic([1.0, 2.0]), SpectralMixture(WEIGHTS, MEANS, SCALES)):
        with pytest.raises(ValueError, match="but x has 3"):
            kernel(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="a row for each"):
        SpectralMixture(WEIGHTS, [1.0, 2.0, 3.0], SCALES)
    with pytest.raises(ValueError, match="period must be positive"):
        Periodic(0.0)
