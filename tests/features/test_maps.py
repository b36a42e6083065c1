from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import torch_covshift as cs
from tests import reference
from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.features import Nystrom, RandomFourier
from torch_covshift.kernels import RBF, Matern, RationalQuadratic
from torch_covshift.linalg import pivoted_cholesky


def gram_error(features, kernel, x):
    return reference.relative_error(features(x) @ features(x).T, kernel(x, x))


@pytest.mark.parametrize("orthogonal", [True, False])
@pytest.mark.parametrize(
    "kernel",
    [RBF([1, 2, 3]), Matern(0.5, 2), Matern(1.5, 2), Matern(2.5), RationalQuadratic(1.5, 0.6), 3 * RBF() + Matern()],
)
def test_random_features_average_to_the_kernel(kernel, orthogonal, device):
    x = reference.problem(30, device=device)[0]
    assert gram_error(RandomFourier(kernel, 40_001, orthogonal).fit(x), kernel, x) < 0.025


def test_rbf_features_follow_the_convention():
    near, far = RandomFourier(RBF(), 100_000).fit([0.0, 1.0]).transform([0.0, 1.0])
    assert near @ far == pytest.approx(0.6065, abs=0.01)


def test_orthogonal_frequencies_lower_the_error():
    x, kernel = reference.problem(40, 16)[0], RBF(6)
    plain, orthogonal = (
        np.mean([gram_error(RandomFourier(kernel, 64, choice, seed).fit(x), kernel, x) for seed in range(10)])
        for choice in (False, True)
    )
    assert orthogonal < 0.8 * plain


@pytest.mark.parametrize("rule", ["uniform", "weighted", "pivoted", "target"])
def test_nystrom_features_are_exact_at_their_centres(rule, device):
    x, _, weights, query = reference.problem(device=device)
    features = Nystrom(Matern(), 40, rule).fit(x, weights, query)
    centers = features.state.basis.centers
    assert centers.shape == (40, 3)
    assert reference.relative_error(features(x) @ features(centers).T, reference.matern(1.5)(x, centers)) < 1e-9


def test_centres_follow_weights_and_target():
    x, _, weights, query = reference.problem(2000)
    mean = {
        rule: Nystrom(RBF(), 100, rule).fit(x, weights**2, query + 20).state.basis.centers[:, 0].mean()
        for rule in ("uniform", "weighted", "target")
    }
    assert mean["uniform"] + 0.8 < mean["weighted"] < mean["target"] - 2


def test_given_centres_are_aligned_by_name_and_copies_give_zero_features():
    frame = pd.DataFrame(reference.problem(20)[0].numpy(), columns=list("abc"))
    phi = Nystrom(RBF(), centers=pd.concat([frame, frame])[["c", "a", "b"]]).fit(frame).transform(frame)
    assert phi.shape == (20, 40) and not phi[:, 20:].any()
    assert reference.relative_error(phi @ phi.T, reference.rbf()(frame, frame)) < 1e-9


@pytest.mark.parametrize("kind", [Nystrom, RandomFourier])
@pytest.mark.parametrize("learn_kernel", [True, False])
def test_maps_sit_in_a_network(kind, learn_kernel):
    x, kernel = reference.problem(40, dtype=torch.float32)[0], RBF()
    features = kind(kernel, 10, learn_kernel=learn_kernel).fit(x)
    network = torch.nn.Sequential(torch.nn.Linear(3, 3), features, torch.nn.Linear(10, 1))
    network(x.view(4, 10, 3)).square().sum().backward()
    assert network[0].weight.grad.all()
    assert (kernel.log_lengthscale.grad is not None) == learn_kernel
    assert torch.autograd.gradcheck(features, x[:3].double().requires_grad_())


class Sigmoid(torch.nn.Module):
    def forward(self, x, z):
        return (x @ z.T / 3 + 1).tanh()


class Distance(torch.nn.Module):
    def forward(self, x, z):
        return torch.cdist(x, z)


class RoundedGaussian(torch.nn.Module):
    def forward(self, x, z):
        return (-torch.cdist(x.float(), z.float()).square() / 8).exp().to(x.dtype)


@pytest.mark.parametrize("rule", ["uniform", "pivoted", "given"])
@pytest.mark.parametrize("kernel", [Sigmoid(), Distance(), 0.1 * RBF() + Sigmoid()], ids=["tanh", "distance", "sum"])
def test_an_indefinite_kernel_has_no_nystrom_features(kernel, rule, device):
    x, y, _, _ = reference.problem(device=device)
    centers = x[:100] if rule == "given" else rule
    with pytest.raises(ValueError, match="positive semi-definite"):
        Nystrom(kernel, 20, centers).fit(x)
    with pytest.raises(ValueError, match="positive semi-definite"):
        cs.KernelRidge(kernel, solver=cs.solvers.Nystrom(20, centers)).fit(x, y)


def test_float32_rounding_does_not_count_as_indefinite():
    x = reference.problem(1000)[0]
    assert gram_error(Nystrom(RoundedGaussian(), 60).fit(x), RBF(2.0), x) < 1e-2


def test_many_centres_are_factored_once_and_on_the_card():
    x = reference.problem(2600, 6)[0]
    with simulated_cuda() as card, mock.patch("torch.linalg.cholesky", side_effect=AssertionError("a second factor")):
        rows = x.to(CUDA)
        with mock.patch.object(pivoted_cholesky, "_HOST_ROWS", 128):
            features = Nystrom(RBF(), 1200).fit(rows)
        assert card.moved < 8 * 1200**2 / 2
        centers = features.state.basis.centers
        found, centers = (features(rows[:50]) @ features(centers).T).cpu(), centers.cpu()
    assert len(centers) == 1200 and reference.relative_error(found, reference.rbf()(x[:50], centers)) < 1e-9
