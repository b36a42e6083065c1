import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_covshift as cs
from tests import reference
from torch_covshift.linalg.cg import conjugate_gradient
from torch_covshift.linalg.cholesky import factor_or_raise, factor_with_jitter
from torch_covshift.linalg.damped import DampedInverse, KrylovInverse
from torch_covshift.linalg.preconditioner import LowRankInverse
from torch_covshift.runtime.team import ALONE


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def rough_matrix(x):
    return torch.from_numpy(reference.matern(0.5)(x, x))


@given(st.integers(1, 30), st.integers(1, 4), st.integers(0, 100))
def test_conjugate_gradients_solve_each_column(size, columns, seed):
    root, rhs = normal(size, size, seed=seed), normal(size, columns, seed=seed + 1) * 100.0 ** torch.arange(columns)
    matrix = root @ root.T + torch.eye(size)
    result = conjugate_gradient(
        multiply=lambda v, _: matrix @ v,
        precondition=lambda r, _: r / matrix.diagonal()[:, None],
        dot=lambda a, b: (a * b).sum(0),
        measure=lambda state: (state.residual.norm(dim=0) / rhs[:, state.columns].norm(dim=0) / 1e-10)[None],
        solution=torch.zeros_like(rhs),
        residual=rhs,
        max_iter=200,
    )
    assert (result.measures <= 1).all()
    assert ((rhs - matrix @ result.solution - result.residual).norm(dim=0) < 1e-12 * rhs.norm(dim=0)).all()
    assert ((result.solution - torch.linalg.solve(matrix, rhs)).norm(dim=0) < 1e-8 * rhs.norm(dim=0)).all()


@pytest.mark.parametrize(("make", "count"), [(DampedInverse.of, 1), (DampedInverse.of, 30), (KrylovInverse, 30)])
def test_many_dampings_match_separate_solves(make, count):
    matrix, rhs, dampings = rough_matrix(normal(500, 2)), normal(500, 1), np.geomspace(1e-3, 1e2, count).tolist()
    for found, damping in zip(make(matrix, dampings).solve_all(rhs).unbind(1), dampings, strict=True):
        assert reference.relative_error(found, np.linalg.solve(matrix.numpy() + damping * np.eye(500), rhs)) < 1e-7


def test_a_dense_path_of_one_output_needs_no_eigendecomposition(monkeypatch):
    monkeypatch.delattr(DampedInverse, "of")
    x, y, weights, query = reference.problem(800)
    path = cs.ridge_path(cs.kernels.Matern(0.5), x, y, np.geomspace(1e-5, 1e-1, 20), weights)
    assert (
        reference.relative_error(path(query)[0], reference.ridge(reference.matern(0.5), x, y, query, 1e-5, weights))
        < 1e-6
    )


def test_each_way_with_a_singular_matrix():
    root = normal(6, 2)
    matrix, rhs = root @ root.T - 1e-12 * torch.eye(6), root[:, :1]
    assert reference.relative_error(matrix @ DampedInverse.of(matrix, [1e-14]).solve_all(rhs)[:, 0], rhs) < 1e-9
    factor = factor_with_jitter(matrix.clone(), [0.0, 1e-6])
    assert reference.relative_error(factor @ factor.T, matrix) < 2e-6
    with pytest.raises(cs.ConvergenceError, match="singular"):
        factor_or_raise(matrix[None].clone(), matrix.new_full((1, 1), 1e-14))


def test_woodbury_inverse_serves_each_damping():
    factor, rhs = normal(5, 40), normal(40, 2)
    found = LowRankInverse(factor.clone(), [0.5, 3.0], None, ALONE).solve(rhs, torch.tensor([1, 0]))
    for column, damping in enumerate([3.0, 0.5]):
        expected = torch.linalg.solve(factor.T @ factor + damping * torch.eye(40), rhs[:, column])
        assert reference.relative_error(found[:, column], expected) < 1e-12
