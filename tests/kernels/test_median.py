"""The median distance, and kernels that take it as their lengthscale."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from tests.reference import problem
from torch_covshift.kernels import median_distance


@given(count=st.integers(2, 30), log_unit=st.integers(-200, 200), seed=st.integers(0, 99))
def test_weights_count_as_copies_in_any_units(count, log_unit, seed):
    random = np.random.default_rng(seed)
    x, copies = random.normal(size=(count, 3)), np.r_[1, 2, random.integers(4, size=count - 2)]
    distances = pdist(x.repeat(copies, 0))
    expected = 10.0**log_unit * np.quantile(distances[distances > 0], 0.5, method="inverted_cdf")
    assert median_distance(10.0**log_unit * x, copies) == pytest.approx(expected, rel=1e-12, abs=0)
    assert median_distance(10.0**log_unit * x.repeat(copies, 0)) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_sample_stands_for_many_rows(device):
    x = problem(2000, device=device)[0]
    assert median_distance(x) == pytest.approx(np.median(pdist(x.cpu().numpy())), rel=0.05)


def test_tied_rows_give_a_positive_distance():
    assert median_distance([0.0] * 90 + [3.0] * 10) == 3
    assert median_distance(torch.ones(5, 2)) == median_distance([[1.0, 2.0]]) == 1
