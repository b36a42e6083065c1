from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests import reference
from tests.simulated_cuda import CONSUMER, CUDA, simulated_cuda
from torch_covshift.kernels import Matern
from torch_covshift.linalg import neighbours
from torch_covshift.linalg.neighbours import NEIGHBOURS, earlier_neighbours
from torch_covshift.linalg.sparse_inverse import LowRankPlusSparseInverse


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize(("setting", "place"), [(nullcontext, "cpu"), (simulated_cuda, CUDA)], ids=["host", "card"])
@pytest.mark.parametrize(("count", "largest_condition"), [(5, 1.0001), (NEIGHBOURS + 1, 1.0001), (400, 3.0)])
def test_sparse_inverse_is_exact_on_few_rows_and_close_on_many(count, largest_condition, setting, place, monkeypatch):
    monkeypatch.setattr(neighbours, "_LEAF_ROWS", 64)
    x = normal(count, 2)
    matrix = torch.from_numpy(reference.matern(0.5)(x, x))
    parts = x, matrix, matrix + 1e-3 * torch.eye(count), torch.linalg.cholesky(matrix)[:, :3].T.contiguous()
    with setting():
        x, matrix, damped, factor = (part.to(place) for part in parts)
        groups = earlier_neighbours(x, 0)
        inverse = LowRankPlusSparseInverse(
            factor, lambda sets: matrix[sets[:, :, None], sets[:, None]], groups, 1e-3, None, width=2
        )
        values = torch.linalg.eigvals(inverse.solve(damped, groups.new_zeros(count)).cpu()).real
    assert 0 < values.max() / values.min() < largest_condition


@pytest.mark.parametrize("width", [2, 8])
def test_the_card_finds_neighbours_as_near_as_the_host_s_without_moving_the_rows(width):
    x = normal(3000, width).repeat(2, 1)[:5001]
    with simulated_cuda() as card:
        rows = x.to(CUDA)
        found = earlier_neighbours(rows, 0)
        assert card.moved <= 2 * x.nbytes + 8 * len(x)  # the rows, and the draws of so small a job
        found = found.cpu()
    expected = earlier_neighbours(x, 0)
    assert (found < 0).sum() == NEIGHBOURS * (NEIGHBOURS + 1) // 2  # only the first few rows lack earlier ones
    ordered = found.sort(1).values
    assert not ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any()
    ours, theirs = ((x[sets] - x[:, None]).norm(dim=2)[sets >= 0].mean() for sets in (found, expected))
    assert ours < 1.05 * theirs


@pytest.mark.parametrize(("free_bytes", "most"), [(None, 2**30), (2**27, 2**26)])
def test_memory_is_bounded_at_768_features_on_a_consumer_card(free_bytes, most):
    """The neighbourhoods of all these rows at once would take more than that."""
    count, kernel = 3000 if free_bytes is None else 600, Matern(1.5, 30.0)
    with torch.no_grad(), simulated_cuda(free_bytes, CONSUMER) as card:
        x = normal(count, 768).to(CUDA)
        groups, factor = earlier_neighbours(x / 30, 0), x.new_zeros(8, count)
        LowRankPlusSparseInverse(factor, lambda sets: kernel(x[sets]), groups, 1e-3, None, width=768)
        assert card.peak < most
