"""What each way of solving costs, in flops of a large float32 matrix product on the same device.

Operators price their own products. The factors here count flops, plus passes over memory at `READ_COST`; those that say
"timed" were fitted on two CPU cores to the fits of scripts/benchmark_exact.py and scripts/benchmark_approximate.py.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..linalg.blas import READ_COST
from ..linalg.neighbours import GROUPS_PER_NEIGHBOURHOOD, dimension
from ..operators import build_operator
from ..runtime.rates import slowdown, throughput

# Where conjugate gradients overtake a dense factor for one output: timed on the CPU, and estimated for CUDA.
MOST_DENSE_ROWS = {"cpu": 1500, "cuda": 8000}
SPARSE_ROW_COST = {"cpu": 5e5, "cuda": 5e5}  # timed: clustering a row, and voting on its neighbours

_DENSE_ROWS_PER_OUTPUT = 40  # timed: each further output costs the factor nothing, and iterations a column
_DENSE_ROWS_FOR_VARIANCES = 4  # times as many: iterations would take a column for every query
_MOST_CHECKED_ROWS = 10_000  # timed: below this, estimating float32's rounding saves less than it risks
_NARROW = 8  # features, for which that was timed: they cost an entry as much as its exponential does
_FLOPS_PER_SECOND = 1.2e11  # timed: of cost that two cores get through, over whole fits
_PRICED_ROWS = 1024  # enough for an operator to take the backend that all rows would
_FULL_RATE = 2  # the slowdown of float64 on a CPU, for which the limits above hold

_FACTOR_FLOPS = 2.8  # for each row and squared rank: 1 to eliminate, 1 for the Gram matrix, and the rest timed
_FACTOR_ENTRY_COST = 1000  # timed: computing, scaling and squaring one entry of the factor
_CONDITION_BASE = 0.3  # timed: the condition number is this, plus the slope times the eigenvalue left out / damping
_CONDITION_SLOPE = 1.2

_NEIGHBOURHOOD_SIZES = (96, 144, 192, 288, 384, 576, 768, 1152, 1536)
_GROUP_COST = {"cpu": 6e7, "cuda": 4e10}  # of the calls for one group: timed, and for CUDA counted as 2 ms of launches
_SEARCH_COST = 1000  # timed: of one row for one group, to cluster it and to see whether it is near
_GATHER_COST = 600  # timed: transposing one entry of the factor, and gathering it into its neighbourhoods
_NEIGHBOUR_PAIR_COST = 500  # timed: computing and copying one entry of a neighbourhood's block
_SPARSE_ENTRY_COST = 320  # timed: the four passes of an iteration over one entry of the sparse term
_SPARSE_COLUMN_COST = 30  # timed: the same for each column, with its gathers
# The sparse term alone leaves a condition number of about this, by nu, over the 0.7th power of the number of pivots in
# a neighbourhood, and times the square of the rows' dimension over 5. Fitted to iterations on real and normal rows.
_SPARSE_CONDITION = {0.5: 25.0, 1.5: 70.0, 2.5: 85.0, math.inf: 200.0}
_SPARSE_POWER = 0.7
_USUAL_DIMENSION, _LEAST_DIMENSION = 5.0, 3.0
_SPARSE_SPAN = 4  # dampings within this ratio share a sparse term, which at most doubles their condition number

_FEWEST_CERTIFIED_ROWS = 50_000  # timed: on fewer, finding that the rank is not low would add over 10% to the fit
_PRODUCTS_OF_A_FIT = 12  # timed: a smooth kernel, with its preconditioner and its float64 check
_CERTIFIED_PASSES = 8  # timed: over all rows and centres, counting those over the leading centres for less
_CERTIFIED_CUBES = 2.5  # timed: flops for each cubed centre, to grow the centres and the preconditioner

_FEATURE_ITERATIONS = 10  # that a leverage sample usually takes
_FEATURE_CUBES = 4  # timed: flops for each cubed feature, to draw them and to factor their matrices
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


def expected_seconds(cost: float, device: torch.device, processes: int) -> float:
    """Roughly how long work of this cost takes. It is for telling the user, and decides nothing."""
    return cost / (_FLOPS_PER_SECOND * throughput(device) * processes)


def entry_cost(kernel: nn.Module, example: Tensor, dtype: torch.dtype, outputs: int) -> float:
    """Of one entry in a large product with so many columns, for rows like ``example`` (1, d)."""
    rows = example.expand(_PRICED_ROWS, -1)
    return build_operator(kernel, rows, rows.clone(), dtype).cost(outputs) / _PRICED_ROWS**2


def samples_rounding(count: int, width: int, device: torch.device) -> bool:
    """Whether a product in float64 costs so much that a residual's rounding is better judged on sampled rows."""
    entry = max(1, (_NARROW + width) / (2 * _NARROW))
    return count**2 * entry * slowdown(torch.float64, device) >= _MOST_CHECKED_ROWS**2 * _FULL_RATE


def expected_iterations(left_out: float, damping: float, tol: float) -> float:
    """The classical bound sqrt(condition) log(2 / tol) / 2, given the largest eigenvalue that a factor leaves out."""
    return math.sqrt(_CONDITION_BASE + _CONDITION_SLOPE * left_out / damping) * _iterations_per_root(tol)


def _iterations_per_root(tol: float) -> float:
    return math.log(2 / tol) / 2


@dataclass(frozen=True, eq=False)
class RoughPart:
    """The part of a kernel whose near rows explain what a low-rank factor leaves out."""

    nu: float  # infinite for RBF
    rows: Tensor  # (n, .), as it sees them
    scale: Tensor  # its inverse unit of length: one number, or one per feature

    def points(self) -> Tensor:
        return self.rows.double() * self.scale

    @cached_property
    def dimension(self) -> float:
        return dimension(self.points())


class Plan(NamedTuple):
    """How to precondition with a factor of a given rank."""

    cost: float  # of the whole solve
    iterations: float
    size: int = 0  # of the sparse term's neighbourhoods, or 0 for no such term
    spans: tuple[tuple[float, float], ...] = ()  # the least and largest damping of each sparse term


@dataclass(frozen=True)
class IterationCosts:
    """Of conjugate gradients over ``count`` rows, with a low-rank factor in ``dtype``."""

    count: int
    columns: float
    product: float  # the cost of one product with that many columns
    dtype: torch.dtype
    device: torch.device
    dampings: Sequence[float]
    tol: float
    rough: RoughPart | None  # for which a sparse term could be built
    room: int  # for so many entries of sparse terms in each row

    def build(self, rank: float) -> float:
        return self.count * rank * (_FACTOR_FLOPS * rank + _FACTOR_ENTRY_COST) * self._slowdown

    def iteration(self, rank: float) -> float:
        """One product, and two passes over the factor."""
        return self.product + self._passes(rank)

    def plan(self, rank: float, iterations: float) -> Plan:
        """The cheapest, given the ``iterations`` that the factor would take by itself."""
        plans = [Plan(self.build(rank) + iterations * self.iteration(rank), iterations)]
        least_sparse_cost = self.count * self._calls(_NEIGHBOURHOOD_SIZES[len(_NEIGHBOURHOOD_SIZES) // 2])
        if self.rough is not None and iterations * self.iteration(rank) > 2 * least_sparse_cost:
            plans += [self._sparse_plan(rank, iterations, size, self.rough) for size in _NEIGHBOURHOOD_SIZES]
        return min(plan for plan in plans if plan.size * len(plan.spans) <= self.room)

    def _sparse_plan(self, rank: float, plain_iterations: float, size: int, rough: RoughPart) -> Plan:
        spread = (max(_LEAST_DIMENSION, rough.dimension) / _USUAL_DIMENSION) ** 2
        condition = spread * _SPARSE_CONDITION[rough.nu] / (size * rank / self.count) ** _SPARSE_POWER
        iterations = (plain_iterations**-2 + 1 / (condition * _iterations_per_root(self.tol) ** 2)) ** -0.5
        # Iterations fall as the root of the damping, so larger ones finish as soon with the factor alone.
        slow = [one for one in self.dampings if one <= min(self.dampings) * (plain_iterations / iterations) ** 2]
        spans = _spans(slow or [min(self.dampings)])
        inverses = len(spans) + (len(slow) < len(self.dampings))
        pairs = GROUPS_PER_NEIGHBOURHOOD * size  # of all blocks, for each row
        shared = _GATHER_COST * rank + pairs * (rank + _NEIGHBOUR_PAIR_COST)
        each = pairs * size + 2 * size * rank  # to factor the blocks, and to multiply the factor by the result
        arithmetic = (shared + len(spans) * each + (inverses - 1) * rank**2) * self._slowdown
        entry = _SPARSE_ENTRY_COST * self.dtype.itemsize / 4 + _SPARSE_COLUMN_COST * self.columns * self._slowdown
        iteration = self.product + inverses * self._passes(rank) + self.count * len(spans) * size * entry
        cost = self.build(rank) + self.count * (arithmetic + self._calls(size)) + iterations * iteration
        return Plan(cost, iterations, size, spans)

    def _calls(self, size: int) -> float:
        """For each row, the part of building a sparse term that is not arithmetic."""
        group = _GROUP_COST[self.device.type] + _SEARCH_COST * self.count
        return SPARSE_ROW_COST[self.device.type] + group * GROUPS_PER_NEIGHBOURHOOD / size

    def _passes(self, rank: float) -> float:
        """Two over the factor, of which the second finds half of it in the cache."""
        reading = 1.5 * READ_COST * self.dtype.itemsize / 4
        return 2 * self.count * rank * (reading + 2 * self.columns * self._slowdown)

    @cached_property
    def _slowdown(self) -> float:
        return slowdown(self.dtype, self.device)


def _spans(dampings: Sequence[float]) -> tuple[tuple[float, float], ...]:
    spans: list[tuple[float, float]] = []
    for damping in sorted(dampings):
        least = spans.pop()[0] if spans and damping <= _SPARSE_SPAN * spans[-1][0] else damping
        spans.append((least, damping))
    return tuple(spans)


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

    def of_fit(self, count: int, penalties: int, method: str) -> float:
        """Roughly, for all rows and before the features are drawn. Whitened ones mostly need float64."""
        dtype = torch.float64 if self.whitened else torch.float32
        each = {"direct": self.direct(dtype), "cg": self.iterative(dtype, penalties, torch.float32, 0)}
        return count * each.get(method, min(each.values())) + _FEATURE_CUBES * self.features**3

    def _outer_product(self, dtype: torch.dtype) -> float:
        per_feature = self.features * (_GRAM_FLOPS + _WHITENING_FLOPS * self.whitened) + _FEATURE_ENTRY_COST
        return self.product(dtype, 0) + self.features * per_feature * slowdown(dtype, self.device)


@dataclass(frozen=True)
class CertifiedCosts:
    """Of a certified fit of ``count`` rows, for so many ``columns`` of outputs and penalties."""

    count: int
    columns: int
    entry: Callable[[torch.dtype, int], float]  # the cost of one kernel entry in a product with so many columns
    device: torch.device

    def of_fit(self, centers: float) -> float:
        return centers * self._per_center + centers**3 * _CERTIFIED_CUBES * slowdown(torch.float64, self.device)

    def most_centers(self) -> int:
        """Up to how many centres it costs less than conjugate gradients; 0 for too few rows."""
        if self.count < _FEWEST_CERTIFIED_ROWS * max(1.0, throughput(self.device)) ** (1 / 3):
            return 0
        entry = (self.entry(torch.float32, 0) + self.entry(torch.float32, 2 * self.columns)) / 4  # on one triangle
        return bisect_left(range(self.count), _PRODUCTS_OF_A_FIT * self.count**2 * entry, key=self.of_fit)

    @cached_property
    def _per_center(self) -> float:
        return _CERTIFIED_PASSES * self.count * self.entry(torch.float64, 2 * self.columns)
