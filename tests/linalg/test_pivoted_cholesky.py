import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.linalg import pivoted_cholesky
from torch_covshift.linalg.pivoted_cholesky import PivotedCholesky, greedy_cholesky


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@given(st.integers(1, 12), st.integers(0, 100))
def test_pivoted_cholesky_recovers_a_low_rank_matrix_and_skips_zero_weights(rank, seed):
    root, scale = normal(60, rank, seed=seed), normal(60, seed=seed).clamp_min(0)
    matrix = root @ root.T
    cholesky = PivotedCholesky(lambda i, j: matrix[i][:, j], matrix.diagonal(), scale, 40, torch.float64, seed)
    while cholesky.grow(5):
        pass
    assert reference.relative_error(cholesky.factor.T @ cholesky.factor, scale * matrix * scale[:, None]) < 1e-9
    assert (scale[cholesky.pivots] > 0).all()


@pytest.mark.parametrize(("kernel", "width"), [(reference.rbf(2), 2), (reference.rbf(3), 5), (reference.rbf(), 9)])
def test_greedy_pivots_in_blocks_on_a_card_span_what_lapack_s_do(kernel, width, monkeypatch):
    monkeypatch.setattr(pivoted_cholesky, "_HOST_ROWS", 48)
    x = normal(450, width).repeat(2, 1)[:600]
    matrix = torch.from_numpy(kernel(x, x))
    with simulated_cuda() as card:
        on_card = matrix.to(CUDA)
        before = card.moved
        pivots, lower = greedy_cholesky(on_card, 1e-11, 600)
        assert card.moved - before < matrix.nbytes / 3
        assert len(greedy_cholesky(on_card, 1e-11, 50)[0]) == 50
        pivots, lower = pivots.cpu(), lower.cpu()
    assert len(pivots) == pytest.approx(len(greedy_cholesky(matrix, 1e-11, 600)[0]), rel=0.1)
    assert torch.equal(lower, lower.tril()) and (lower @ lower.T - matrix[pivots][:, pivots]).abs().max() < 1e-13
    explained = torch.linalg.solve_triangular(lower, matrix[pivots], upper=False).square().sum(0)
    assert (1 - explained).abs().max() < 1.1e-11
