"""Preconditioners for the exact solver: the protocol, and the default one."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress

import torch
from torch import Tensor

from ...kernels import RBF, Matern
from ...kernels.base import is_plain
from ...kernels.pairs import Pairs
from ...kernels.tree import Mapper, leaves
from ...linalg.neighbours import neighbourhoods
from ...linalg.pivoted_cholesky import PivotedCholesky
from ...linalg.preconditioner import LowRankInverse
from ...linalg.sparse_inverse import LowRankPlusSparseInverse
from ...operators import KernelOperator
from ...runtime.memory import free_bytes, unless_out_of_memory
from ...runtime.progress import progress_bar
from ..costs import IterationCosts, Plan, RoughPart, expected_iterations, expected_seconds
from ..precision import preconditioner_dtype
from .matrix import WeightedKernel

_MEMORY_SHARE = 0.4  # of what is free
_FACTOR_SHARE = 0.8  # of that, for the factor itself
_SPARSE_SHARE = 0.5  # of the room for the factor, for sparse terms beside it
_SQUARE_BYTES = 64  # for each squared rank: the Gram matrix, and its copies while it is factored
_AFFORDABLE_PRODUCTS = 10  # room is made for the rank at which n rank^2 equals the cost of so many products
_BLOCKS = 14  # in which that room is filled: enough to see how fast the iterations fall
_LEAST_BLOCK, _LARGEST_BLOCK = 64, 512  # pivots at a time: matrix products are slow below, and gain no more above
_LEAST_POWER, _LARGEST_POWER = 0.4, 2.0  # of the rank, by which iterations fall: from rough kernels to smooth ones
_TYPICAL_PRODUCTS = 16  # that a fit costs in all: about 10 for a smooth kernel, and 25 for a rough one
_TRIAL_GROWTH = 1.1
_LEAST_PATIENCE = 40
_PLANS_IN_PATIENCE = 2  # a sparse term may take so many times its expected iterations
_BUILDS_IN_PATIENCE = 4  # twice the rank costs four times as much


class Preconditioner(ABC):
    """An approximation to the inverse of a `WeightedKernel`. Subclass it with `solve`, and ignore the intercept."""

    iterations: float = 20  # that a solve is expected to take, which says whether storing the matrix pays
    patience: int = _LEAST_PATIENCE  # iterations after which `strengthen` is called
    nbytes: float = math.inf  # that it holds: if they are few, a fitted model keeps it

    @abstractmethod
    def solve(self, residual: Tensor, which: Tensor) -> Tensor:
        """About (S K S + damping I)^-1 residual, by a symmetric and positive definite map.

        Args:
            residual: (n, c) in float64; among several processes, the rows ``matrix.own`` of that.
            which: (c,), the number of each column's damping in ``matrix.dampings``.
        """

    def strengthen(self, operator: KernelOperator) -> bool:
        """Become a better approximation, as iterations are slow. Returns whether it did.

        Args:
            operator: K, without the weights.
        """
        return False

    def widen(self, operator: KernelOperator) -> bool:
        """Move to float64, as rounding holds the iterations up. Returns whether there was anything to move.

        Args:
            operator: K in float64, without the weights.
        """
        return False


class LowRankPreconditioner(Preconditioner):
    """A randomly pivoted Cholesky factor, and for rough kernels a sparse term, each as large as pays for itself."""

    def __init__(
        self,
        matrix: WeightedKernel,
        operator: KernelOperator,
        outputs: int,
        tol: float,
        max_rank: int | None,
        seed: int,
    ) -> None:
        self._matrix = matrix
        self._tol = tol
        self._max_rank = max_rank or len(matrix)
        self._seed = seed
        self._columns = outputs * len(matrix.dampings) ** 0.5  # larger penalties drop out early
        self._rough = _roughest_part(matrix) if matrix.team.size == 1 else None  # a sparse term is not shared
        self._build(operator)

    def solve(self, residual: Tensor, which: Tensor) -> Tensor:
        plain = residual if self._plain is None else self._plain.solve(residual, which)
        if self._sparse is None:
            return plain
        spans = self._span_numbers[which]
        return self._sparse.solve(residual, spans).where(spans >= 0, plain)

    def strengthen(self, operator: KernelOperator) -> bool:
        if self._exhausted:
            return False
        self._build(operator, 2 * self.rank)
        return True

    def widen(self, operator: KernelOperator) -> bool:
        if self.dtype == torch.float64:
            return False
        self._build(operator)
        return True

    def _build(self, operator: KernelOperator, least_rank: int = 0) -> None:
        matrix, count = self._matrix, len(self._matrix)
        self._plain: LowRankInverse | None = None  # their memory is needed for the next
        self._sparse: LowRankPlusSparseInverse | None = None
        self.dtype = torch.promote_types(
            operator.dtype, preconditioner_dtype(count, matrix.level, min(matrix.dampings))
        )
        product = max(matrix.team.collect(operator.cost(self._columns)))
        limit = rank_limit(matrix, self.dtype)
        room = int(_SPARSE_SHARE * limit)
        costs = IterationCosts(
            count, self._columns, product, self.dtype, matrix.x.device, matrix.dampings, self._tol, self._rough, room
        )
        operator = operator if operator.dtype == self.dtype else matrix.operator(self.dtype)
        cholesky = self._factor(operator, costs, least_rank, min(self._max_rank, limit))
        self.rank = cholesky.rank
        self.nbytes = cholesky.factor.nbytes
        self.patience = max(
            _LEAST_PATIENCE, int(_BUILDS_IN_PATIENCE * costs.build(self.rank) / costs.iteration(self.rank))
        )
        missed, plan = float(cholesky.remainder.mean()), costs.plan(self.rank, self.iterations)
        if plan.size and missed > 0:
            # Beside a far larger term, the remainder is lost to rounding.
            with suppress(torch.linalg.LinAlgError), unless_out_of_memory():
                self._add_sparse_term(cholesky.factor, operator, plan)
        if self._sparse is None or max(matrix.dampings) > plan.spans[-1][1]:
            dampings = [damping + missed for damping in matrix.dampings]
            self._plain = LowRankInverse(cholesky.factor, dampings, matrix.centring.unit, matrix.team)

    def _add_sparse_term(self, factor: Tensor, operator: KernelOperator, plan: Plan) -> None:
        assert self._rough is not None
        matrix, root = self._matrix, self._matrix.root.to(self.dtype)

        def block(rows: Tensor) -> Tensor:
            return operator.block(rows, rows).mul_(root[rows]).mul_(root[rows].T)

        groups = neighbourhoods(self._rough.points(), plan.size, self._seed)
        middles = [math.sqrt(least) * math.sqrt(largest) for least, largest in plan.spans]
        numbers = [
            next((number for number, (_, largest) in enumerate(plan.spans) if damping <= largest), -1)
            for damping in matrix.dampings
        ]
        self._span_numbers = torch.tensor(numbers, device=factor.device)  # -1 where the factor alone will do
        self._sparse = LowRankPlusSparseInverse(factor, block, groups, middles, matrix.centring.unit)
        self.nbytes += self._sparse.nbytes
        self.iterations = plan.iterations
        self.patience = max(self.patience, int(_PLANS_IN_PATIENCE * plan.iterations))

    def _factor(self, operator: KernelOperator, costs: IterationCosts, least_rank: int, limit: int) -> PivotedCholesky:
        matrix = self._matrix
        affordable = int(math.sqrt(_AFFORDABLE_PRODUCTS * costs.product / len(matrix)))
        room = min(limit, max(least_rank, _LEAST_BLOCK, affordable))
        block = min(_LARGEST_BLOCK, max(_LEAST_BLOCK, affordable // _BLOCKS, least_rank // 8), limit // 3 + 1)
        scale = matrix.root[:, 0]
        cholesky = PivotedCholesky(operator.block, matrix.diagonal, scale, room, self.dtype, self._seed, matrix.team)
        history = [(0, 0.0)]
        seconds = expected_seconds(_TYPICAL_PRODUCTS * costs.product, matrix.x.device, matrix.team.size)
        with progress_bar("preconditioner", unit=" pivots", seconds=seconds) as bar:
            # The newest rows of the factor stand for the largest eigenvalue that it leaves out.
            while left_out := cholesky.grow(block):
                bar.update(cholesky.rank - bar.n)
                history.append((cholesky.rank, expected_iterations(left_out, min(matrix.dampings), self._tol)))
                if cholesky.rank >= least_rank and not _worth_growing(history, costs):
                    break
        self._exhausted = cholesky.rank == limit or (not left_out and cholesky.rank < room)
        self.iterations = history[-1][1]
        return cholesky


def rank_limit(matrix: WeightedKernel, dtype: torch.dtype) -> int:
    """The largest rank of a factor that free memory allows."""
    budget = _MEMORY_SHARE * min(matrix.team.collect(free_bytes(matrix.x.device)))
    row_bytes = len(matrix) / matrix.team.size * dtype.itemsize
    return max(1, int(min(len(matrix), _FACTOR_SHARE * budget / row_bytes, math.sqrt(budget / _SQUARE_BYTES))))


def _roughest_part(matrix: WeightedKernel) -> RoughPart | None:
    """The kernel's roughest Matern, or an RBF that stands alone."""
    found, parts = list(leaves(matrix.kernel)), []
    for term in found:
        if is_plain(term.leaf, Matern) or (is_plain(term.leaf, RBF) and len(found) == 1):
            x = matrix.x.double() if term.transforms else matrix.x
            rows = Mapper(Pairs(x, x)).through(term.transforms).x
            parts.append(RoughPart(getattr(term.leaf, "nu", math.inf), rows, term.leaf.scale(rows.shape[1])))
    return min(parts, key=lambda part: (part.nu, -part.rows.shape[1]), default=None)


def _worth_growing(history: list[tuple[int, float]], costs: IterationCosts) -> bool:
    """Whether a slightly larger rank saves more than it costs, if iterations go on falling as a power of it.

    history: each rank so far with its expected iterations. The power is fitted to the last third.
    """
    if len(history) < 4:
        return True
    (earlier_rank, earlier), (rank, iterations) = history[max(2, len(history) * 2 // 3 - 1)], history[-1]
    power = min(_LARGEST_POWER, max(_LEAST_POWER, math.log(earlier / iterations) / math.log(rank / earlier_rank)))
    return costs.plan(_TRIAL_GROWTH * rank, iterations / _TRIAL_GROWTH**power).cost < costs.plan(rank, iterations).cost
