"""Large matrix products, outside autograd.

On the CPU they go to NumPy: its BLAS has a symmetric product, and on AMD processors is over twice as fast as torch's.
"""

import numpy as np
import torch
from torch import Tensor

from ..runtime.process import serial_blas
from ..runtime.rates import slowdown
from ..runtime.threads import in_parallel, split, thread_count

READ_COST = 25  # reading a float32 from main memory takes as long as this many flops of a large product
GRAM_PART = 2**14  # terms that `gram` sums in the working precision
_SMALL_FLOPS = 2e7  # fewer take less time than limiting the BLAS and waking threads
_GRAM_BLOCKS = 4  # threads that may always have a Gram matrix of their own; more only where `a` is larger than those
_LEAST_SPLIT = 512  # a triangle of so many rows is multiplied in strips, which skip most of its zeros
_FEWEST_STRIPS = 5
_SHORT_SUM = 256  # terms: a float32 sum of so few is off by about one rounding
_SHORTEST_SUM = 16  # terms: where signs cancel, such a sum is off by about as much as the terms themselves are
_ROWS_IN_SUM = 64  # in `weighted_row_sum`: adding up more partial sums would take a tenth as long as reading the rows
_MOST_CLOSE_COLUMNS = 8  # for more, writing out so many partial sums would take longer than reading the matrix
_MOST_PARTIAL_SUMS = 2**24  # held at once


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(n, r) @ (r, k)."""
    (n, inner), k = a.shape, b.shape[1]
    flops = max(2 * n * inner * k, READ_COST * max(a.numel(), b.numel()))
    if a.device.type != "cpu":
        return _in_short_sums(a, b, _SHORT_SUM, a.dtype)
    if flops < _SMALL_FLOPS:
        return a @ b
    left, right, threads = a.numpy(), b.numpy(), thread_count(flops)
    with serial_blas():
        if inner > 8 * max(n, k):
            return torch.from_numpy(sum(in_parallel(lambda part: left[:, part] @ right[part], split(inner, threads))))
        product = torch.empty(n, k, dtype=a.dtype, device=a.device)
        out = product.numpy()
        if n >= k:
            in_parallel(lambda part: np.matmul(left[part], right, out=out[part]), split(n, threads))
        else:
            in_parallel(lambda part: np.matmul(left, right[:, part], out=out[:, part]), split(k, threads))
        return product


def summed_closely(a: Tensor, b: Tensor) -> Tensor:
    """a @ b by torch, as float64. On a GPU, float32 sums are short, and so add little to the rounding of their terms.

    Where float64 is slow they are very short, which can spare a solver its check in float64.
    """
    shortest = slowdown(torch.float64, a.device) > 2 and min(len(a), b.shape[1]) <= _MOST_CLOSE_COLUMNS
    return _in_short_sums(a, b, _SHORTEST_SUM if shortest else _SHORT_SUM, torch.float64)


def _in_short_sums(a: Tensor, b: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """a @ b by torch. On a GPU, float32 sums are cut into pieces of ``length``, which are added in ``dtype``.

    The BLAS of a CPU sums in blocks by itself. A GPU's may add thousands of terms in turn, and lose a digit or two.
    A product that is wide both ways is left as it is: cutting it would cost more than the arithmetic.
    """
    (n, inner), k = a.shape, b.shape[1]
    wide = min(n, k) > _SHORT_SUM // 4 and inner < max(n, k)
    if a.device.type == "cpu" or a.dtype != torch.float32 or inner < 2 * length or n * k == 0 or wide:
        return (a @ b).to(dtype)
    whole = inner - inner % length
    left = a[:, :whole].unflatten(1, (-1, length)).transpose(0, 1)
    right = b[:whole].unflatten(0, (-1, length))
    total = (a[:, whole:] @ b[whole:]).to(dtype)
    step = max(1, min(_MOST_PARTIAL_SUMS, max(a.numel(), b.numel())) // (n * k))
    for pair in zip(left.split(step), right.split(step)):
        total += torch.bmm(*pair).sum(0, dtype=dtype)
    return total


def weighted_row_sum(weights: Tensor, a: Tensor) -> Tensor:
    """weights (n,) @ a (n, m) on the CPU, as float64, from float32 sums that are short.

    With a single vector the BLAS adds thousands of terms in turn, which rounds far more than the terms themselves do.
    """
    vector, array = weights.numpy(), a.numpy()

    def partial_sum(part: slice) -> np.ndarray:
        total = np.zeros(array.shape[1])
        for start in range(part.start, part.stop, _ROWS_IN_SUM):
            rows = slice(start, min(start + _ROWS_IN_SUM, part.stop))
            total += vector[rows] @ array[rows]
        return total

    with serial_blas():
        first, *others = in_parallel(partial_sum, split(len(a), thread_count(READ_COST * a.numel())))
    return torch.from_numpy(sum(others, first))


def lower_matmul(lower: Tensor, b: Tensor) -> Tensor:
    """lower @ b for a lower triangular matrix, skipping most of its zeros."""
    if len(lower) < _LEAST_SPLIT:
        return matmul(lower, b)
    return torch.cat([matmul(lower[rows, : rows.stop], b[: rows.stop]) for rows in _strips(len(lower))])


def matmul_lower(a: Tensor, lower: Tensor) -> Tensor:
    """a @ lower, likewise."""
    if len(lower) < _LEAST_SPLIT:
        return matmul(a, lower)
    parts = _strips(len(lower))
    return torch.cat([matmul(a[:, part.start :], lower[part.start :, part]) for part in parts], 1)


def _strips(size: int) -> list[slice]:
    return split(size, max(_FEWEST_STRIPS, size // _LEAST_SPLIT))


def lower_inverse(lower: Tensor) -> Tensor:
    """The inverse of a lower triangular matrix, by halves: a third of the work of solving for the identity."""
    if len(lower) < 2 * _LEAST_SPLIT or lower.requires_grad:
        identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    inverse, (top, bottom) = torch.zeros_like(lower), split(len(lower), 2)
    inverse[top, top], inverse[bottom, bottom] = lower_inverse(lower[top, top]), lower_inverse(lower[bottom, bottom])
    inverse[bottom, top] = lower_matmul(inverse[bottom, bottom], matmul_lower(lower[bottom, top], inverse[top, top]))
    inverse[bottom, top].neg_()
    return inverse


def gram(a: Tensor) -> Tensor:
    """a @ a.T in float64, for a of shape (r, n). Summing in parts keeps float32 rounding from growing with n."""
    rank, length = a.shape
    if a.device.type != "cpu" or rank * rank * length < _SMALL_FLOPS:
        total = a.new_zeros(rank, rank, dtype=torch.float64)
        for part in a.split(GRAM_PART, 1):
            total += _in_short_sums(part, part.T, _SHORT_SUM, a.dtype)
        return total
    array = a.numpy()
    threads = min(thread_count(rank * rank * length), max(_GRAM_BLOCKS, length // rank))

    def partial_sum(part: slice) -> np.ndarray:
        total = np.zeros((rank, rank))
        for start in range(part.start, part.stop, GRAM_PART):
            block = array[:, start : min(start + GRAM_PART, part.stop)]
            total += block @ block.T
        return total

    with serial_blas():
        first, *others = in_parallel(partial_sum, split(length, threads))
    return torch.from_numpy(sum(others, first))
