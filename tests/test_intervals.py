import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift import conformal_radius


@pytest.mark.parametrize(
    ("weights", "target_weights", "coverage", "expected"),
    [
        ([1] * 5, [1], 0.9, [math.inf]),
        ([1] * 9, [1], 0.9, [9]),
        ([1] * 9, [1], 0.3, [3]),
        ([4, 3, 1, 1], [1, 9], 0.65, [2, math.inf]),
        ([0, 1, 0], [0, math.inf], 0.9, [2, math.inf]),
        ([0, 0], [0, 1], 0.5, [math.inf, math.inf]),
    ],
)
@pytest.mark.parametrize("scale", [1, 0.1, 1e-300, 1e307])
def test_values_by_hand(weights, target_weights, coverage, expected, scale, device):
    residuals = torch.arange(1.0, len(weights) + 1, device=device)
    with torch.device("meta"):
        found = conformal_radius(residuals, np.multiply(weights, scale), np.multiply(target_weights, scale), coverage)
    assert (found.device, found.dtype) == (residuals.device, residuals.dtype)
    assert found.tolist() == expected


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 4)), min_size=1, max_size=30),
    st.integers(1, 6),
    st.integers(1, 99),
)
def test_against_exact_arithmetic(rows, own, percent):
    needed = Fraction(percent, 100) * (own + sum(weight for _, weight in rows))
    enough = [radius for radius in range(6) if sum(w for r, w in rows if abs(r) <= radius) >= needed]
    assert conformal_radius(*zip(*rows), [own], percent / 100) == min(enough, default=math.inf)


def test_true_ratios_give_the_coverage_even_with_few_rows():
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        x, z = random.normal(size=40), random.normal(0.7, 1, 20)
        radius = conformal_radius(np.exp(x) * random.normal(size=40), np.exp(0.7 * x), np.exp(0.7 * z), 0.8)
        covered.append(np.abs(np.exp(z) * random.normal(size=20)) <= radius)
    assert 0.795 < np.mean(covered) < 0.85


def test_shapes_follow_the_residuals():
    residuals, weights = np.random.default_rng(0).normal(size=(2, 30, 30))
    weights = np.exp(weights[0])
    found = conformal_radius(residuals, weights, [1, 2], 0.7)
    assert found.shape == (2, 30)
    np.testing.assert_array_equal(found[:, 4], conformal_radius(pd.Series(residuals[:, 4]), weights, [1, 2], 0.7))
    assert conformal_radius(residuals[:, :1], weights[:, None], []).shape == (0, 1)
    assert conformal_radius([], [], [1.0]).tolist() == [math.inf]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, math.nan], [1, 1], [1]), "residuals has NaN"),
        (([1, 2], [1], [1]), "lengths must match"),
        (([1, 2], [1, -1], [1]), "weights is negative"),
        (([1, 2], [1, math.inf], [1]), "weights is infinite at row 1"),
        (([1, 2], [1, 1], [math.nan]), "target_weights"),
        (([1, 2], [1, 1], [1], 90), "coverage"),
        (([1, 2], [1, 1], [1], 0), "coverage"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        conformal_radius(*arguments)
