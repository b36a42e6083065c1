from unittest import mock

import numpy as np
import pytest
import torch

from tests.reference import relative_error
from tests.simulated_cuda import CONSUMER, CUDA, DATA_CENTRE, simulated_cuda
from torch_covshift.linalg import blas


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@pytest.fixture
def tasks(monkeypatch):
    """Two threads, and the number of tasks in each piece of work that is split over them."""
    spy = mock.Mock(wraps=blas.in_parallel)
    monkeypatch.setattr(blas, "in_parallel", spy)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield lambda: [len(call.args[1]) for call in spy.call_args_list]
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "expected"), [((3, 4, 5), []), ((3501, 500, 2), [2]), ((2, 500, 3501), [2]), ((30, 60_001, 20), [2])]
)
def test_products_match_torch_for_each_way_of_splitting(shape, expected, tasks):
    a, b = normal(*shape[:2]), normal(*shape[1:], seed=1)
    assert relative_error(blas.matmul(a, b), a @ b) < 1e-13 and tasks() == expected


@pytest.mark.parametrize(("shape", "expected"), [((3, 4), []), ((400, 301), [2]), ((30, 50_001), [2])])
def test_gram_matrices_match_torch(shape, expected, tasks):
    a = normal(*shape)
    assert relative_error(blas.gram(a), a @ a.T) < 1e-13 and tasks() == expected


def test_triangular_product(tasks):
    lower, b = normal(700, 700).tril(), normal(700, 300)
    assert relative_error(blas.lower_matmul(lower, b), lower @ b) < 1e-13 and 2 in tasks()


@pytest.mark.parametrize("shape", [(150, 16_001, 3), (3, 16_384, 150), (100, 5000, 100), (4, 512, 4), (2, 513, 0)])
def test_long_float32_sums_on_a_card_are_off_by_about_one_rounding(shape):
    a, b = ((1 + normal(*part, seed=seed)).float() for seed, part in enumerate([shape[:2], shape[1:]]))
    with simulated_cuda():
        product, square = blas.matmul(a.to(CUDA), b.to(CUDA)).cpu(), blas.gram(a.to(CUDA)).cpu()
    for found, expected in (product, a.double() @ b.double()), (square, a.double() @ a.double().T):
        assert found.shape == expected.shape and (found - expected).norm() <= 2e-7 * expected.norm()


@pytest.mark.parametrize(("card", "most"), [(CONSUMER, 1e-7), (DATA_CENTRE, 3.5e-7)], ids=["consumer", "data centre"])
def test_sums_that_cancel_are_closest_where_float64_is_slow(card, most):
    a, b = normal(200, 5001).float(), normal(5001, 2, seed=1).float()
    with simulated_cuda(card=card):
        left, right = a.to(CUDA), b.to(CUDA)
        found = blas.summed_closely(left, right).cpu(), blas.summed_closely(right.T, left.T).cpu().T
    assert all(relative_error(product, a.double() @ b.double()) < most for product in found)


def test_triangular_products_and_inverse():
    random = np.random.default_rng(0)
    lower = torch.from_numpy(np.tril(random.normal(size=(1100, 1100))) / 100 + np.eye(1100))
    assert relative_error(blas.matmul_lower(lower[-9:], lower), lower[-9:] @ lower) < 1e-13
    assert relative_error(blas.lower_inverse(lower), np.linalg.inv(lower)) < 1e-13
