from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from tests.simulated_cuda import CONSUMER, CUDA, simulated_cuda
from torch_covshift.kernels import Matern
from torch_covshift.linalg import sparse_inverse
from torch_covshift.linalg.neighbours import dimension, neighbourhoods
from torch_covshift.linalg.sparse_inverse import LowRankPlusSparseInverse


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize(("setting", "place"), [(nullcontext, "cpu"), (simulated_cuda, CUDA)], ids=["host", "card"])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("count", "largest_condition"), [(5, 1.0001), (48, 1.0001), (400, 2.0)])
def test_sparse_inverse_is_exact_on_few_rows_and_close_on_many(
    count, largest_condition, centred, setting, place, monkeypatch
):
    monkeypatch.setattr(sparse_inverse, "_COPIED_BYTES", 800)  # 48 rows then take two uneven pieces
    x, dampings = normal(count, 2), [1e-3, 0.5]
    matrix = torch.from_numpy(reference.matern(0.5)(x, x))
    unit = torch.nn.functional.normalize(normal(count, 1, seed=1).abs(), dim=0)
    basis = torch.linalg.svd(unit).U[:, int(centred) :]  # of the vectors on which to invert
    images = torch.cat([matrix @ basis + damping * basis for damping in dampings], 1)
    parts = x, matrix, images, unit, torch.linalg.cholesky(matrix)[:, :3].T.contiguous()
    with setting():
        x, matrix, images, unit, factor = (part.to(place) for part in parts)
        inverse = LowRankPlusSparseInverse(
            factor,
            lambda rows: matrix[rows[:, None], rows],
            neighbourhoods(x, 48, 0),
            dampings,
            unit if centred else None,
        )
        solved = inverse.solve(images, torch.arange(images.shape[1], device=place) // basis.shape[1]).cpu()
    for part in solved.chunk(2, 1):
        values = torch.linalg.eigvals(basis.T @ part).real
        assert 1 / largest_condition < values.min() <= values.max() < largest_condition * values.min()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 3, 40]), st.integers(3, 60))
def test_each_row_is_in_one_group_and_its_neighbours_come_earlier(count, distinct, width, size):
    x, seen = normal(distinct, width)[torch.arange(count) % distinct], set()
    for rows, members in neighbourhoods(x, size, 0):
        near, group = set(rows[:-members].tolist()), set(rows[-members:].tolist())
        assert near <= seen and not group & seen
        assert len(near) + len(group) == len(rows) == min(size, len(seen) + members)
        seen |= group
    assert seen == set(range(count))


@pytest.mark.parametrize("width", [2, 5])
def test_the_dimension_is_that_of_the_rows_and_not_of_their_embedding(width):
    assert dimension(normal(3000, width) @ normal(width, 50, seed=1)) == pytest.approx(width, rel=0.2)
    assert dimension(torch.ones(100, width)) == pytest.approx(1)


@pytest.mark.parametrize(("free_bytes", "most"), [(None, 2**28), (2**27, 2**25)])
def test_memory_is_bounded_at_768_features_on_a_consumer_card(free_bytes, most):
    count, kernel = 3000 if free_bytes is None else 600, Matern(1.5, 30.0)
    with torch.no_grad(), simulated_cuda(free_bytes, CONSUMER) as card:
        x = normal(count, 768).to(CUDA)
        groups, factor = neighbourhoods(x / 30, 192, 0), x.new_zeros(8, count)
        LowRankPlusSparseInverse(factor, lambda rows: kernel(x[rows]), groups, [1e-3], None)
        assert card.peak < most
