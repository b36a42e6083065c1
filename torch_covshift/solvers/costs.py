"""What each way of solving costs, in flops of a large float32 matrix product on the same device.

Operators price their own products. The factors here count flops, plus passes over memory at `READ_COST`; those that say
"timed" were fitted on two CPU cores to the fits of scripts/benchmark_exact.py and scripts/benchmark_approximate.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..linalg.blas import READ_COST
from ..runtime.rates import slowdown, throughput

# Where conjugate gradients overtake a dense factor for one output: timed on the CPU, and estimated for CUDA.
MOST_DENSE_ROWS = {"cpu": 1500, "cuda": 8000}
SPARSE_ROW_COST = {"cpu": 4e6, "cuda": 2e7}  # mostly the neighbour search: timed, and for CUDA counted

_DENSE_ROWS_PER_OUTPUT = 40  # timed: each further output costs the factor nothing, and iterations a column
_DENSE_ROWS_FOR_VARIANCES = 4  # times as many: iterations would take a column for every query
_MOST_CHECKED_ROWS = 25_000  # timed: below this, estimating float32's rounding saves less than it risks
_FULL_RATE = 2  # the slowdown of float64 on a CPU, for which the limits above hold

_FACTOR_FLOPS = 2.8  # for each row and squared rank: 1 to eliminate, 1 for the Gram matrix, and the rest timed
_FACTOR_ENTRY_COST = 1000  # timed: computing, scaling and squaring one entry of the factor
_SPARSE_ENTRY_COST = 1e4  # timed: gathering one entry of the factor into the neighbourhoods that hold it
_SPARSE_GAIN = {0.5: 0.4, 1.5: 0.7, 2.5: 0.85}  # timed, by nu: the share of iterations left by the sparse term
_CONDITION_BASE, _CONDITION_SLOPE = (
    0.3,
    1.2,
)  # timed: the condition number, from the eigenvalue left out over the damping

_FEWEST_CERTIFIED_ROWS = 50_000  # timed: on fewer, finding that the rank is not low would add over 5% to the fit
_PRODUCTS_OF_A_FIT = 8  # timed: a smooth kernel, with its preconditioner and its float64 check
_CERTIFIED_PASSES = 14  # timed: over all rows and centres, counting those over the leading centres for less
_CERTIFIED_CUBES = 5  # timed: flops for each cubed centre, to grow the centres and the preconditioner

_FEATURE_ITERATIONS = 10  # that a leverage sample usually takes
_GRAM_FLOPS = 1.2  # for each row and squared feature: 1 for the symmetric product, and the rest timed
_WHITENING_FLOPS = 1.4  # the same for a triangular mixing, which is multiplied in five blocks
_FEATURE_ENTRY_COST = 200  # timed: storing, centring and weighting one feature of one row


def most_dense_rows(device: torch.device, outputs: int = 1) -> int:
    """Up to here a float64 factor, at n^3, beats float32 iterations, at n^2."""
    limit = MOST_DENSE_ROWS.get(device.type, 0) + _DENSE_ROWS_PER_OUTPUT * (outputs - 1)
    return max(MOST_DENSE_ROWS["cpu"], round(limit * _FULL_RATE / slowdown(torch.float64, device)))


def most_dense_variance_rows(device: torch.device) -> int:
    return _DENSE_ROWS_FOR_VARIANCES * most_dense_rows(device)


def iterations_per_factor(count: int) -> int:
    """About as many iterations as a dense factor of n rows costs."""
    return max(100, count // 20)


def tolerated_rounding(count: int, device: torch.device) -> float:
    """The share of the tolerance that rounding may take in a residual, before that is computed in float64 instead.

    Rounding and the rest add in squares, so 0.6 leaves 0.8. So much can cost a second round, which pays only where
    float64 is slow.
    """
    float64 = slowdown(torch.float64, device)
    if count**2 * float64 < _MOST_CHECKED_ROWS**2 * _FULL_RATE:
        return 0.0
    return 0.6 if float64 > _FULL_RATE else 0.2


def expected_iterations(left_out: float, damping: float, tol: float) -> float:
    """The classical bound sqrt(condition) log(2 / tol) / 2, given the largest eigenvalue that a factor leaves out."""
    return math.sqrt(_CONDITION_BASE + _CONDITION_SLOPE * left_out / damping) * math.log(2 / tol) / 2


@dataclass(frozen=True)
class IterationCosts:
    """Of conjugate gradients over ``count`` rows, with a low-rank factor in ``dtype``."""

    count: int
    columns: float
    product: float  # the cost of one product with that many columns
    dtype: torch.dtype
    device: torch.device
    nu: float | None  # of the Matern part for which a sparse term could be built

    def build(self, rank: float) -> float:
        return self.count * rank * (_FACTOR_FLOPS * rank + _FACTOR_ENTRY_COST) * slowdown(self.dtype, self.device)

    def iteration(self, rank: float) -> float:
        """One product, and two passes over the factor, of which the second finds half of it in the cache."""
        reading = 1.5 * READ_COST * self.dtype.itemsize / 4
        arithmetic = 2 * self.columns * slowdown(self.dtype, self.device)
        return self.product + 2 * self.count * rank * (reading + arithmetic)

    def sparse_saving(self, rank: float, iterations: float) -> float:
        if self.nu is None:
            return 0.0
        cost = self.count * (SPARSE_ROW_COST[self.device.type] + _SPARSE_ENTRY_COST * rank)
        return max(0.0, (1 - _SPARSE_GAIN[self.nu]) * iterations * self.iteration(rank) - cost)

    def total(self, rank: float, iterations: float) -> float:
        return self.build(rank) + iterations * self.iteration(rank) - self.sparse_saving(rank, iterations)


@dataclass(frozen=True)
class FeatureCosts:
    """Of a fit over ``features`` features, for each row."""

    features: int
    outputs: int
    whitened: bool  # whether the features are a triangular mixing of kernel columns
    product: Callable[[torch.dtype, float], float]  # the cost for one row of a product with so many columns
    device: torch.device

    def direct(self, dtype: torch.dtype) -> float:
        return self._outer_product(dtype) + 3 * self.features * self.outputs

    def iterative(self, dtype: torch.dtype, penalties: int, sample_dtype: torch.dtype, sampled_share: float) -> float:
        """The iterations, in which larger penalties drop out early; two float64 passes; and the preconditioner."""
        passes = _FEATURE_ITERATIONS * self.product(dtype, 2 * self.outputs * penalties**0.5)
        checks = 2 * self.product(torch.float64, 1.5 * self.outputs)
        return passes + checks + sampled_share * self._outer_product(sample_dtype)

    def _outer_product(self, dtype: torch.dtype) -> float:
        per_feature = self.features * (_GRAM_FLOPS + _WHITENING_FLOPS * self.whitened) + _FEATURE_ENTRY_COST
        return self.product(dtype, 0) + self.features * per_feature * slowdown(dtype, self.device)


def most_certified_centers(
    count: int, columns: int, entry_cost: Callable[[torch.dtype, int], float], device: torch.device
) -> int:
    """Up to how many centres a certified fit costs less than conjugate gradients; 0 for too few rows.

    entry_cost: of one kernel entry in a product with so many columns, in a precision.
    """
    if count < _FEWEST_CERTIFIED_ROWS * max(1.0, throughput(device)) ** (1 / 3):
        return 0
    budget = _PRODUCTS_OF_A_FIT * count**2 * (entry_cost(torch.float32, 0) + entry_cost(torch.float32, 2 * columns)) / 4
    per_center = _CERTIFIED_PASSES * count * entry_cost(torch.float64, 2 * columns)
    cubic = _CERTIFIED_CUBES * slowdown(torch.float64, device)
    return int(min(budget / per_center, (budget / cubic) ** (1 / 3)))
