import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift import theory
from torch_covshift.theory import FiniteRank, PolynomialDecay, best_penalty, lower_bound, minimax_rate, upper_bound

DECAY = PolynomialDecay(1)


@pytest.mark.parametrize(("bound", "expected"), [(1, 0.00919), (5, 0.00538), (10, 0.00427), (15, 0.00373)])
def test_minimisers_for_inverse_squares(bound, expected):
    assert best_penalty(DECAY, 8000, bound) == pytest.approx(expected, abs=1e-5)


def test_upper_bound_by_hand():
    found = upper_bound(FiniteRank([3, 1]), 0.5, 100, 2, noise_variance=4, norm=3)
    assert found == pytest.approx((9, 0.08 * math.log(100) * 1.25))
    assert found.total == found.bias + found.variance


@given(st.integers(1, 10**7), st.floats(1, 1e3), st.floats(0.01, 100), st.sampled_from([DECAY, FiniteRank(5)]))
def test_no_allowed_penalty_beats_the_best(count, bound, norm, spectrum):
    best, lowest = best_penalty(spectrum, count, bound, norm=norm), 10 * spectrum.trace / count
    others = [upper_bound(spectrum, lowest * step, count, bound, norm=norm).total for step in np.logspace(0, 8, 50)]
    assert best >= lowest
    assert upper_bound(spectrum, best, count, bound, norm=norm).total <= min(others) * (1 + 1e-5)


@pytest.mark.parametrize("count", [10, 8000, 10**8])
def test_lower_bound_is_the_infimum_over_delta(count):
    deltas = np.logspace(-4, 0, 200_000)
    assert lower_bound(DECAY, count, 3) == pytest.approx((deltas**2 + 3 * np.ceil(1 / deltas) / count).min(), rel=1e-4)


@pytest.mark.parametrize(
    ("spectrum", "kind"),
    [(FiniteRank(8), {"rank": 8}), (DECAY, {"smoothness": 1}), (PolynomialDecay(2), {"smoothness": 2})],
)
@pytest.mark.parametrize(("count", "bound"), [(10**4, 1), (10**6, 30), (10**9, 1000)])
def test_bounds_and_rates_agree_up_to_constants_and_a_logarithm(spectrum, kind, count, bound):
    rate, penalty = minimax_rate(count, bound, **kind), theory.bounded_penalty(count, bound, **kind)
    assert rate <= lower_bound(spectrum, count, bound) <= 2 * rate
    assert rate <= upper_bound(spectrum, penalty, count, bound).total <= 3 * rate * math.log(count)


def test_penalties_by_hand():
    log = math.log(1000)
    assert theory.bounded_penalty(1000, 8, rank=5, noise_variance=2) == pytest.approx(log / 100)
    assert theory.bounded_penalty(1000, 8, smoothness=1) == pytest.approx(log ** (2 / 3) / 200)
    assert theory.truncated_penalty(1000, 8, rank=5) == pytest.approx(log**3 / 25)
    assert theory.truncated_penalty(1000, 8, smoothness=1) == pytest.approx(log**2 / 25)
    assert theory.truncation_level(1000, 10) == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: upper_bound(DECAY, 0.1, 100, 0.5), "bound must be at least 1"),
        (lambda: upper_bound(DECAY, 0, 100), "penalty"),
        (lambda: best_penalty(DECAY, 0), "count"),
        (lambda: best_penalty(DECAY, 100, math.inf), "bound must be positive and finite"),
        (lambda: lower_bound(DECAY, 100, noise_variance=-1), "noise_variance"),
        (lambda: lower_bound([1.0], 100), "spectrum"),
        (lambda: minimax_rate(100), "one of rank and smoothness"),
        (lambda: minimax_rate(100, rank=2, smoothness=1), "one of rank and smoothness"),
        (lambda: theory.truncated_penalty(100, theory.GaussianShift(1, 2).second_moment, rank=2), "second_moment"),
        (lambda: theory.truncation_level(100, math.inf), "second_moment"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
