import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs
from torch_covshift.kernels import RBF, Linear, Matern, RationalQuadratic
from torch_covshift.preprocessing.labels import label_link
from torch_covshift.preprocessing.scaling import plausible_range, standardise
from torch_covshift.search.families import Layout, table_families
from torch_covshift.selection import learn_kernel
from torch_covshift.selection.gaussian_process import Observations, Process


def default_families(x):
    width = x.shape[1]
    return table_families(x, Layout(width, width, width, torch.arange(width), torch.ones(width)))


def rows(count, width, device="cpu"):
    return torch.from_numpy(np.random.default_rng(1).normal(size=(count, width))).to(device)


class Periodic(torch.nn.Module):
    def __init__(self, period):
        super().__init__()
        self.log_period = torch.nn.Parameter(torch.tensor(math.log(period), dtype=torch.float64))
        self.log_width = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, z):
        return (-2 * ((math.pi * (x - z.T) / self.log_period.exp()).sin() / self.log_width.exp()).square()).exp()


def log_density(covariance, y):
    return torch.distributions.MultivariateNormal(0 * y[:, 0], covariance).log_prob(y.T).mean()


def best_log_likelihood(kernel, x, y):
    """For each row, of the standardised labels (n, 1), over a grid of amplitudes and noise levels."""
    y, gram, eye = (y - y.mean()) / y.std(correction=0), kernel(x, x).detach(), torch.eye(len(x))
    return max(log_density(a * gram + 1 + noise * eye, y) for a in (0.3, 1, 3) for noise in (0.01, 0.1, 1)) / len(x)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("which", range(5))
def test_the_likelihood_and_its_gradient_are_those_of_a_normal_density(which, grouped):
    x, y = rows(40, 7).split([5, 2], 1)
    x[1] = x[0]
    kernels = [family.kernel for family in default_families(x)] + [RBF() * Matern(2.5), RationalQuadratic() + Linear()]
    precisions, groups = torch.linspace(0.2, 1, 40).double(), torch.arange(40) // 3
    process = Process(kernels[which], x, uneven_noise=True, grouped=grouped)
    process.slopes.data += 0.2
    share, deviations = process.group_share() * grouped, (process.noise_level() * process.noise()(x)).sqrt()
    noise = ((1 - share) / precisions).diag() + share * (groups[:, None] == groups)
    covariance = process.amplitude() * process.kernel(x) + 1 + noise * deviations * deviations[:, None]
    loss = -sum(log_density(covariance[half, half], y[half]) for half in (slice(20), slice(20, 40)))
    blocks = Observations(x, y, precisions, groups if grouped else None).take(torch.arange(40).view(2, 20))
    parameters = [parameter for parameter in process.parameters() if parameter.requires_grad]
    expected, found = (torch.autograd.grad(value, parameters) for value in (loss, process.surrogate(blocks)))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert process.level(blocks).log_likelihood == pytest.approx(-loss.item(), abs=1e-3)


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
    assert twice.penalty == pytest.approx(once.penalty, rel=1e-4)  # which gives the same fit


def test_rows_that_are_equal_by_chance_each_count():
    random = np.random.default_rng(0)
    x = np.arange(600) % 6
    y = random.random(600) < 0.15 + 0.7 * (x > 2)
    learned = learn_kernel(RBF(), x, y)
    found = cs.KernelRidge(learned.kernel, learned.penalty).fit(x, y).predict([0, 5])
    np.testing.assert_allclose(found, [0.15, 0.85], atol=0.08)


def test_a_weight_counts_as_that_many_copies_and_zero_as_no_row():
    x, y = rows(60, 3).split([2, 1], 1)
    counts = torch.arange(60) % 4
    y[counts == 0] = 1e6
    weighted = learn_kernel(RBF(), x, y, counts)
    repeated = learn_kernel(RBF(), x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0))
    assert 60 * weighted.penalty == pytest.approx(90 * repeated.penalty)
    assert weighted.kernel.lengthscale.item() == pytest.approx(repeated.kernel.lengthscale.item())


def test_rows_of_little_weight_teach_little():
    x, noise = rows(200, 2).split(1, 1)
    clean = torch.arange(200) % 2 == 0
    y = (2 * x).sin() + noise * torch.where(clean, 0.05, 1)[:, None]
    learned = learn_kernel(RBF(), x, y, torch.where(clean, 1, 0.0025))
    assert learned.penalty < learn_kernel(RBF(), x, y).penalty / 20


@pytest.mark.parametrize(("count", "cycles"), [(100, 5), (300, 30), (1500, 100)])
def test_a_true_period_is_kept(count, cycles):
    x = cycles * torch.from_numpy(np.random.default_rng(0).random((count, 1)))
    y = (2 * math.pi * x).sin() + 0.5 * (4 * math.pi * x).cos() + 0.2 * rows(count, 1)
    learned = learn_kernel(Periodic(1.0), x, y)
    assert learned.kernel.log_period.exp().item() == pytest.approx(1, abs=0.03 / cycles)
    assert learned.kernel.log_width.dtype == torch.float32


@given(st.integers(0, 1000), st.floats(0.05, 20), st.sampled_from([1, 2, 40]))
def test_the_result_is_never_less_likely_than_the_start(seed, scale, steps):
    random = np.random.default_rng(seed)
    x = torch.from_numpy(random.uniform(0, 8, (50, 1)))
    y = (2 * math.pi * x / scale).sin() + 0.1 * torch.from_numpy(random.normal(size=(50, 1)))
    for start in (RBF(scale / 4), Periodic(scale)):
        found = learn_kernel(start, x, y, steps=steps).log_likelihood
        assert found > best_log_likelihood(start, x, y) - 0.05  # which the prior on the noise level may cost


def test_the_likelihood_is_that_of_the_result():
    x, noise = rows(80, 3).split([2, 1], 1)
    y = x[:, :1].sin() + 0.2 * noise
    learned = learn_kernel(Matern(), x, y)
    y, matrix = label_link(y)(y), learned.kernel(x) + 80 * learned.penalty * torch.eye(80)
    best = max(log_density(amplitude * matrix + 1, y) for amplitude in np.geomspace(0.1, 100, 60))
    assert learned.log_likelihood == pytest.approx(best.item() / 80, abs=0.01)


@pytest.mark.parametrize(("width", "trend", "start"), [(1, 0, 1.0), (1, 10, 1.0), (4, 0, 2.0), (1, 0, 1e-4)])
def test_a_lengthscale_far_from_the_start_is_found(width, trend, start):
    random = np.random.default_rng(0)
    x, z = random.uniform(-1.7, 1.7, (2, 400, width))
    truth, new = (np.sin(15 * math.pi * each[:, 0] / 1.7) + trend * each[:, 0] for each in (x, z))
    y = truth + 0.1 * random.normal(size=400)
    learned = learn_kernel(RBF([start] * width), x, y)
    assert np.mean((cs.KernelRidge(learned.kernel, learned.penalty).fit(x, y).predict(z) - new) ** 2) < 0.01


def test_groups_do_not_teach_the_kernel_to_tell_them_apart(device):
    groups = torch.arange(300, device=device) // 10
    fixed, effects = rows(30, 4, device)[groups].split([3, 1], 1)
    varying, noise = rows(300, 2, device).split(1, 1)
    x, y = torch.cat([varying, fixed], 1), varying.sin() + 0.7 * effects + 0.3 * noise
    plain, grouped = (learn_kernel(RBF([2.0] * 4), x, y, groups=each) for each in (None, groups))
    assert grouped.kernel.lengthscale[1:].min() > 2 * plain.kernel.lengthscale[1:].min()
    assert (plain.group_share, grouped.group_share) == pytest.approx((0, 0.49 / 0.58), abs=0.1)


@pytest.mark.parametrize("name", ["y", "weights", "groups"])
def test_an_index_in_another_order_is_refused(name):
    column = pd.Series(np.arange(10.0))
    with pytest.raises(ValueError, match="index"):
        learn_kernel(RBF(), column, **{"y": column, name: column[::-1]})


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


def test_known_noise_leaves_the_amplitude_to_the_signal():
    random = np.random.default_rng(0)
    x, variances = random.normal(size=(300, 40)), np.exp(random.normal(3, 1, size=300))
    y = 100 + x @ random.normal(0, 2, size=40) + random.normal(size=300) * variances**0.5
    found = cs.selection.learn_kernel(Linear().requires_grad_(False), x, y, variances=variances)
    assert 2.5 < 1 / (300 * found.penalty) < 6.5  # the slopes' variance is 4
    with pytest.raises(ValueError, match="variances must hold one positive number"):
        cs.selection.learn_kernel(Linear(), x, y, variances=0 * variances)
