import numpy as np
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.reference import array, problem, relative_error
from torch_covshift.kernels import Mercer

FREQUENCIES = (np.arange(500) + 0.5) * np.pi
EIGENVALUES = np.array([2.0, 0.5, 0.1])


def sines(x):
    return 2**0.5 * torch.sin(x * x.new_tensor(FREQUENCIES))


def test_the_series_of_brownian_motion_sums_to_the_minimum(device):
    x = torch.linspace(0, 1, 9, dtype=torch.float64, device=device)
    assert np.abs(array(Mercer(FREQUENCIES**-2, sines)(x)) - reference.sobolev(x, x)).max() < 1e-3


@pytest.mark.parametrize(("features", "formula"), [(None, array), (torch.tanh, lambda x: np.tanh(array(x)))])
def test_fits_in_feature_space(device, features, formula):
    x, y, weights, query = problem(200, device=device)
    model = cs.KernelRidge(Mercer(EIGENVALUES, features), 0.1).fit(x, y, weights)
    expected = reference.ridge(lambda a, b: formula(a) * EIGENVALUES @ formula(b).T, x, y, query, 0.1, weights)
    assert relative_error(model(query), expected) < 1e-9
    assert len(model.coefficients) == 3


def test_saved_state_restores_the_eigenvalues():
    x, y, _, query = problem(50)
    model = cs.KernelRidge(Mercer(EIGENVALUES, torch.nn.Tanh())).fit(x, y)
    fresh = cs.KernelRidge(Mercer([1, 1, 1], torch.nn.Tanh()))
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(query), model(query))
    assert array(fresh.kernel.eigenvalues) == pytest.approx(EIGENVALUES)


def test_refuses_bad_arguments():
    with pytest.raises(ValueError, match="eigenvalues must be positive"):
        Mercer([1.0, -0.5])
    with pytest.raises(TypeError, match="features"):
        Mercer([1.0], "sines")
    with pytest.raises(ValueError, match="2 eigenvalues"):
        cs.KernelRidge(Mercer([1.0, 0.5])).fit(*problem(20)[:2])
