import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import torch_covshift as cs
from torch_covshift.theory import GaussianShift, Shift, SignShift, TwoStepShift, affine_target_error, target_error

SHIFTS = [GaussianShift(1.5, 0.7, -0.6), TwoStepShift(4), SignShift(3, 4), SignShift(3, 4, hidden="first")]
each_shift = pytest.mark.parametrize("shift", SHIFTS, ids=["gaussian", "steps", "signs", "first"])


@each_shift
def test_the_ratio_turns_the_source_into_the_target(device, shift):
    x, z = shift.source(200_000, device=device), shift.target(200_000, device=device)
    ratio = shift.ratio(x)
    assert float(ratio.mean()) == pytest.approx(1, rel=0.02)
    assert float(ratio.square().mean()) == pytest.approx(shift.second_moment, rel=0.02)
    assert float(ratio.max()) == pytest.approx(shift.bound, rel=1e-4)
    assert torch.allclose(ratio @ (x + 1).cos() / len(x), (z + 1).cos().mean(0), atol=0.015)


@given(st.floats(0.8, 3), st.floats(0.2, 1.2), st.floats(-1, 1))
def test_gaussian_ratio_and_second_moment_match_the_densities(p, q, gap):
    shift, x = GaussianShift(p, q, gap), np.linspace(-25, 25, 5001)
    source, target = norm.logpdf(x, 0, p**0.5), norm.logpdf(x, gap, q**0.5)
    assert shift.ratio(x) == pytest.approx(np.exp(target - source))
    assert shift.second_moment == pytest.approx(np.trapezoid(np.exp(2 * target - source), x), rel=1e-6)


def test_gaussian_limits():
    assert GaussianShift(0.9, 1).second_moment == pytest.approx(1.00623, abs=1e-5)
    assert GaussianShift(0.9, 1).bound == GaussianShift(gap=1).bound == math.inf
    assert GaussianShift(0.5, 1).second_moment == GaussianShift(gap=50).second_moment == math.inf
    assert GaussianShift().bound == GaussianShift().second_moment == 1


@each_shift
def test_samples_follow_the_seed_alone(shift):
    state = torch.get_rng_state()
    with torch.device("meta"):
        x, y = shift.labelled(lambda x: x[:, 0], 5000, noise_variance=4, seed=1)
    assert torch.equal(x, shift.source(5000, seed=1))
    assert not torch.equal(x, shift.source(5000, seed=2))
    assert float((y - x[:, 0]).var()) == pytest.approx(4, rel=0.1)
    assert torch.equal(state, torch.get_rng_state())


@each_shift
def test_closed_form_and_monte_carlo_errors_agree(device, shift):
    def truth(x):
        return torch.stack([2 * x.sum(1), 1 - x[:, 0]], 1)

    path = cs.ridge_path(cs.kernels.Linear(), *shift.labelled(truth, 30, device=device), [0.01, 0.1, 1])
    exact = affine_target_error(path, truth, shift, device)
    assert exact.shape == (3, 2)
    assert torch.allclose(exact, target_error(path, truth, shift, 200_000, device=device), rtol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TwoStepShift(0.9), "bound must be at least 1"),
        (lambda: SignShift(math.inf, 3), "bound"),
        (lambda: SignShift(2, 3, hidden="last"), "hidden"),
        (lambda: GaussianShift(0), "source_variance"),
        (lambda: GaussianShift(gap=math.nan), "gap"),
        (lambda: SignShift(2, 3).ratio(np.ones((4, 2))), "features"),
        (lambda: TwoStepShift(2).source(0), "count"),
        (lambda: target_error(lambda x: x[:, 0], torch.sin, TwoStepShift(2)), "shape"),
        (lambda: affine_target_error(torch.square, torch.clone, SignShift(2, 2)), "not affine"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("correlation", "tolerance"), [(0.9, 0.01), (-0.5, 0.01), (0.0, 1e-12)])
def test_the_affine_error_follows_a_correlated_target(correlation, tolerance):
    class Correlated(GaussianShift):
        width = 2

        def draw_target(self, random, count):
            return random.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], count)

    found = affine_target_error(lambda x: x[:, 0], lambda x: x[:, 1], Correlated())
    assert found.item() == pytest.approx(2 - 2 * correlation, rel=tolerance)


class Slanted(Shift):
    """P is uniform on the unit square, and Q has the density 2 x_1."""

    width, bound = 2, 2.0

    def draw_source(self, random, count):
        return random.random((count, 2))

    def draw_target(self, random, count):
        return self.draw_source(random, count) ** [0.5, 1]

    def density_ratio(self, x):
        return 2 * x[:, 0]


def test_a_shift_of_your_own_needs_three_public_methods():
    shift = Slanted()
    x, y = shift.labelled(lambda x: x.sum(1), 20_000, noise_variance=0)
    assert float((shift.ratio(x) * y).mean()) == pytest.approx(float(shift.target(20_000).sum(1).mean()), abs=0.02)
    for error in (target_error, affine_target_error):  # E (x_1 + x_2)^2 = 1/2 + 2/3 + 1/3
        assert float(error(lambda x: x.sum(1), lambda x: 0 * x[:, 0], shift)) == pytest.approx(1.5, rel=0.02)
    shift.width = 3
    with pytest.raises(ValueError, match="draw_source has 2 features"):
        shift.source(5)
    with pytest.raises(NotImplementedError, match="must define draw_target"):
        Shift().target(5)
