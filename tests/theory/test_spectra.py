import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from torch_covshift.kernels import Linear, Matern, Sobolev
from torch_covshift.theory import (
    ExponentialDecay,
    FiniteRank,
    PolynomialDecay,
    TwoStepShift,
    empirical_spectrum,
    lower_bound,
)


@given(st.floats(-40, 3))
def test_effective_dimension_of_inverse_squares_has_a_closed_form(log_level):
    root = np.pi * 10 ** (-log_level / 2)
    found = PolynomialDecay(1).effective_dimension(10**log_level)
    assert found == pytest.approx((root / np.tanh(root) - 1) / 2, rel=1e-8)


@pytest.mark.parametrize("smoothness", [0.6, 2.0, 50.0])
def test_decay_agrees_with_a_long_sum(smoothness):
    spectrum, power, terms = PolynomialDecay(smoothness, scale=3), 2 * smoothness, 10**6
    values, rest = 3 * np.arange(1.0, terms + 1) ** -power, 3 * terms ** (1 - power) / (power - 1)
    assert spectrum.trace == pytest.approx(values.sum() + rest, rel=1e-6)
    assert spectrum.effective_dimension(0.01) == pytest.approx((values / (values + 0.01)).sum() + 100 * rest, rel=1e-5)


def test_finite_rank_sorts_and_pads():
    spectrum = FiniteRank([1, 0, 3])
    assert (spectrum.rank, spectrum.trace, spectrum.effective_dimension(1)) == (2, 4, 1.25)
    assert spectrum.eigenvalues(4).tolist() == [3, 1, 0, 0]
    assert FiniteRank(6).effective_dimension(0.5) == pytest.approx(4)


def test_empirical_spectrum_is_exact_on_few_rows_and_errs_upwards_on_more(device):
    x = reference.problem(400, device=device)[0]
    exact = FiniteRank(np.linalg.eigvalsh(reference.matern(1.5, 2.0)(x, x)) / 400)
    whole, sketch = (empirical_spectrum(Matern(nu=1.5, lengthscale=2.0), x, centers) for centers in (400, 150))
    assert whole.eigenvalues(400) == pytest.approx(exact.eigenvalues(400), abs=1e-10)
    assert sketch.trace == pytest.approx(1)
    for level in (1e-1, 1e-2, 1e-3):
        assert 1 <= sketch.effective_dimension(level) / exact.effective_dimension(level) < 1.1


def test_empirical_spectrum_of_many_rows_nears_that_of_the_distribution():
    x = TwoStepShift(1).target(50_000).float()
    with torch.device("meta"):
        found = empirical_spectrum(Sobolev(), x, num_centers=100).eigenvalues(4)
    assert found == pytest.approx(((np.arange(4) + 0.5) * np.pi) ** -2, rel=0.03)


def test_empirical_spectrum_finds_a_finite_rank():
    assert empirical_spectrum(Linear(), reference.problem(500)[0].numpy(), num_centers=50).rank == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FiniteRank(0), "rank"),
        (lambda: FiniteRank([1.0, -1.0]), "non-negative"),
        (lambda: FiniteRank([]), "at least one"),
        (lambda: FiniteRank([np.nan]), "NaN"),
        (lambda: FiniteRank(3).effective_dimension(0), "level"),
        (lambda: PolynomialDecay(0.5), "above 1/2"),
        (lambda: empirical_spectrum(Linear(), np.zeros((0, 2))), "x_target has no rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(log_rate=st.floats(-3.5, 1), log_level=st.floats(-30, 3))
def test_exponential_decay_equals_its_sums(log_rate, log_level):
    rate, level = 10**log_rate, 10**log_level
    spectrum, values = ExponentialDecay(rate, 3.0), 3 * np.exp(-rate * np.arange(1, 110 / rate))
    assert spectrum.eigenvalues(5) == pytest.approx(values[:5])
    assert spectrum.trace == pytest.approx(values.sum())
    assert spectrum.effective_dimension(level) == pytest.approx((values / (values + level)).sum())
    assert lower_bound(spectrum, 1000) == pytest.approx((values + np.arange(1, len(values) + 1) / 1000).min())
