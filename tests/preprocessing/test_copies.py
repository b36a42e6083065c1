import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_covshift.preprocessing.copies import Source, has_copies


@given(st.integers(0, 99), st.sampled_from([0.0, 0.8]), st.integers(2, 6))
def test_copies_become_one_row_with_their_total_weight(seed, zeros, most):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(200, 2)), random.normal(size=(200, 1)) * (random.random((200, 1)) >= zeros)
    rows = random.permutation(np.repeat(np.arange(200), random.integers(1, most + 1, 200)))
    weights = random.exponential(size=len(rows))
    source = Source.of(*map(torch.tensor, (x[rows], y[rows], weights, np.arange(len(rows)))))
    totals = np.bincount(rows, weights)
    assert source.copies == len(rows) - 200
    np.testing.assert_array_equal(source.as_given(source.x), x[rows])
    np.testing.assert_allclose(source.as_given(source.weights), (totals / totals.mean())[rows])


@given(st.integers(0, 99), st.integers(2, 12), st.sampled_from([0.01, 0.3, 3.0]))
def test_counts_on_a_grid_are_equal_by_chance(seed, levels, rate):
    random = np.random.default_rng(seed)
    x = random.integers(0, levels, (600, 2))
    y = random.poisson(rate * (1 + x[:, :1]))
    assert not has_copies(torch.tensor(x).double(), torch.tensor(y).double())


def test_a_few_copies_show_among_labels_that_are_mostly_zero():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(200, 2)))
    rows = torch.arange(220) % 200
    assert has_copies(x[rows], (x[rows, :1] - 0.8).clamp_min(0))
