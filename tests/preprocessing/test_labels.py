import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.preprocessing.labels import label_limits, wild_labels

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(500, 2))


@pytest.mark.parametrize(
    ("y", "floor", "cap"),
    [
        (X[:, 0], -np.inf, np.inf),
        (X[:, 0].clip(-1, 1.5), -1, 1.5),
        (RANDOM.poisson(2, 500), 0, np.inf),
        ((X[:, 0] > 1) * np.exp(X[:, 1]), 0, np.inf),
    ],
)
def test_floors_and_caps(y, floor, cap):
    assert [float(end) for end in label_limits(torch.tensor(X), torch.tensor(y).double()[:, None])] == [floor, cap]


@given(st.integers(0, 99), st.integers(30, 300), st.integers(0, 3), st.sampled_from([-999.0, 9999.0]))
def test_codes_are_wild_and_a_long_tail_is_not(seed, count, coded, code):
    y = np.random.default_rng(seed).exponential(size=(count, 1))
    y[:coded] = code
    assert wild_labels(torch.tensor(y)).nonzero()[:, 0].tolist() == list(range(coded))
