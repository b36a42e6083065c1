import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D

from torch_covshift.ratios import Known


def test_the_ratio_is_target_over_source(device):
    ratio = Known(source=D.Normal(0.0, 1.0), target=D.Normal(0.5, 1.0))
    for other in (ratio, pickle.loads(pickle.dumps(ratio)), copy.deepcopy(ratio).to(device)):
        found = other(torch.tensor([-1.0, 0, 1], device=device))
        assert (found.device.type, found.dtype) == (device.type, torch.float32)
        np.testing.assert_allclose(found.cpu(), [0.535, 0.882, 1.455], atol=1e-3)


def test_joint_and_independent_distributions_follow_the_input(device):
    x, covariance = np.random.default_rng(0).normal(size=(20, 2)), [[1, 0.5], [0.5, 2]]
    ratio = Known(source=D.Laplace(0.0, 2.0), target=D.MultivariateNormal(torch.ones(2), torch.tensor(covariance)))
    expected = stats.multivariate_normal([1, 1], covariance).pdf(x) / stats.laplace(0, 2).pdf(x).prod(1)
    with torch.device("meta"):
        np.testing.assert_allclose(ratio(torch.tensor(x, device=device)).cpu(), expected, rtol=1e-6)
    assert ratio(x[:0]).shape == (0,)


def test_mixtures_and_transformed_distributions():
    x = np.linspace(0.1, 3, 7)
    mixture = D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Normal(torch.tensor([0.0, 2]), 1.0))
    expected = stats.lognorm(1).pdf(x) / (stats.norm.pdf(x) + stats.norm.pdf(x, 2)) * 2
    np.testing.assert_allclose(Known(source=mixture, target=D.LogNormal(0.0, 1.0))(x), expected, rtol=1e-6)


def test_far_tails_and_rows_outside_a_support():
    assert Known(source=D.Normal(0.0, 1.0), target=D.Normal(0.0, 1.0))([1e4]) == 1
    ratio = Known(source=D.Uniform(0.0, 2.0), target=D.Uniform(1.0, 5.0))
    np.testing.assert_allclose(ratio([0.5, 1.5, 3, 9]), [0, 0.5, math.inf, 0])


def test_refusals():
    with pytest.raises(TypeError, match="target must be"):
        Known(source=D.Normal(0.0, 1.0), target=stats.norm())
    with pytest.raises(ValueError, match="3 features"):
        Known(source=D.Normal(torch.zeros(2), 1.0), target=D.Normal(0.0, 1.0))(np.zeros((4, 3)))
