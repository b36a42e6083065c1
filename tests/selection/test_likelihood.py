import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.kernels import RBF, Linear, Matern, RationalQuadratic
from torch_covshift.preprocessing.labels import label_link
from torch_covshift.preprocessing.scaling import plausible_range, standardise
from torch_covshift.search.families import default_families
from torch_covshift.selection import learn_kernel
from torch_covshift.selection.likelihood import _Process


def rows(count, width, device="cpu"):
    return torch.from_numpy(np.random.default_rng(1).normal(size=(count, width))).to(device)


@pytest.mark.parametrize("which", range(5))
def test_the_gradient_is_that_of_a_normal_density(which):
    x, y = rows(40, 7).split([5, 2], 1)
    x[1] = x[0]
    kernels = [family.kernel for family in default_families(x)] + [RBF() * Matern(2.5), RationalQuadratic() + Linear()]
    process = _Process(kernels[which], x, uneven_noise=True)
    covariance = process.amplitude() * process.kernel(x) + 1 + (process.noise_level() * process.noise()(x)).diag()
    loss = -torch.distributions.MultivariateNormal(0 * y[:, 0], covariance).log_prob(y.T).mean()
    expected, found = (
        torch.autograd.grad(value, list(process.parameters())) for value in (loss, process.surrogate(x, y))
    )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("count", [300, 3000])
def test_it_finds_the_feature_that_matters_and_the_noise(count, device):
    x, noise = rows(count, 4, device).split([3, 1], 1)
    kernel, noise = RBF([1.0] * 3), 0.1 * noise[:, 0] * (x[:, 1] / 2).exp()
    learned = learn_kernel(kernel, x, (2 * x[:, 0]).sin() + noise, uneven_noise=True)
    assert learned.kernel.lengthscale[1:].min() > 5 * learned.kernel.lengthscale[0]
    assert learned.noise.slopes.tolist() == pytest.approx([0, 1, 0], abs=0.25)
    assert kernel.lengthscale.tolist() == [1, 1, 1]


def test_repeated_rows_change_nothing():
    x, y = rows(60, 3).split([2, 1], 1)
    once, twice = (learn_kernel(Matern(0.5), x.repeat(times, 1), y.repeat(times, 1)) for times in (1, 2))
    assert 2 * twice.penalty == pytest.approx(once.penalty, rel=1e-4)


def test_an_indefinite_kernel_is_refused():
    class Distance(torch.nn.Module):
        def forward(self, x, z):
            return torch.cdist(x, z)

    with pytest.raises(ValueError, match="positive semi-definite"):
        learn_kernel(Distance(), rows(30, 2), rows(30, 1))


@given(st.booleans(), st.sampled_from([0.0, 1e-200, 1.0, 1e200]))
def test_links_can_be_undone(root, size):
    y = size * rows(20, 2)
    link = label_link(y, root)
    torch.testing.assert_close(link.inverse(link(y)), y, rtol=1e-9, atol=0)


def test_a_wild_value_does_not_crush_its_feature():
    x = rows(500, 1)
    x[0] = 1e12
    assert standardise(x, plausible_range(x, None))(x)[1:].std() > 0.3
