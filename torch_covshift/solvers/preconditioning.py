"""How strong a preconditioner the exact solver builds. Costs are in flops of a large float32 matrix product."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..kernels import Kernel, Matern, Warped
from ..kernels.base import is_plain
from ..kernels.pairs import Pairs
from ..linalg.blas import READ_COST
from ..linalg.pivoted_cholesky import PivotedCholesky
from ..linalg.preconditioner import LowRankInverse
from ..linalg.sparse_inverse import LowRankPlusSparseInverse, earlier_neighbours
from ..operators import KernelOperator, build_operator
from ..rows import Batch
from ..runtime.memory import free_bytes
from ..runtime.progress import progress_bar
from .base import Problem

if TYPE_CHECKING:
    from .conjugate_gradient import ConjugateGradient

_SMALLEST_FLOAT32_PENALTY = 1e-7  # relative to the mean of w k(x, x); below it the Woodbury identity needs float64
_MEMORY_SHARE = 0.4
_SPARSE_GAIN = {0.5: 0.4, 1.5: 0.7, 2.5: 0.85}  # by nu: the share of iterations left by the sparse term
_SPARSE_ROW_COST = {"cpu": 4e6, "cuda": 2e8}  # mostly the neighbour search, which runs on the host
_SPARSE_ENTRY_COST = 1e4  # for each entry of the factor


class Preconditioner:
    """A pivoted Cholesky factor, and for Matern kernels a sparse term, each as large as pays for itself."""

    def __init__(
        self, problem: Problem, rows: Batch, diagonal: Tensor, excluded: Tensor | None, options: "ConjugateGradient"
    ) -> None:
        self._problem, self._rows, self._diagonal, self._excluded = problem, rows, diagonal, excluded
        self._options, self._team, self._count = options, problem.rows.team, len(rows.x)
        self._columns = rows.y.shape[1] * len(problem.penalties) ** 0.5  # larger penalties drop out early
        self._inverse: LowRankInverse | LowRankPlusSparseInverse | None = None
        alone = self._team.size == 1 and len(problem.penalties) == 1  # the sparse term serves one shift, on one rank
        self._rough = _roughest_term(problem.kernel, rows.x.double()) if alone and _batches(problem.kernel) else None

    def build(self, operator: KernelOperator, least_rank: int = 0) -> None:
        problem, (x, _, weights), self._inverse = self._problem, self._rows, None
        single = min(problem.penalties) >= _SMALLEST_FLOAT32_PENALTY * float((weights * self._diagonal).mean())
        self.dtype = operator.dtype if single else torch.float64
        self._product_cost = max(self._team.collect(operator.cost(self._columns)))
        if operator.dtype != self.dtype:
            operator = build_operator(problem.kernel, x, x, self.dtype, self._options.backend)
        cholesky, self.iterations = self._factor(operator, least_rank)
        self.rank = cholesky.rank
        self.patience = max(40, int(4 * self._build_cost(self.rank) / self._iteration_cost(self.rank)))
        missed = float(cholesky.remainder.mean())
        if self._rough and self._sparse_saving(self.rank, self.iterations) > 0:
            nu, points = self._rough
            groups = earlier_neighbours(points, self._options.seed)
            # A little extra on the diagonal damps the few rows that their neighbours seem to predict too well.
            shift = problem.shifts[0] + missed * nu / 3
            with suppress(torch.linalg.LinAlgError):  # beside a far larger term, the remainder is lost to rounding
                self._inverse = LowRankPlusSparseInverse(cholesky.factor, self._blocks, groups, shift, self._excluded)
        if self._inverse is None:
            shifts = [shift + missed for shift in problem.shifts]
            self._inverse = LowRankInverse(cholesky.factor, shifts, self._excluded, self._team)

    def raise_rank(self, operator: KernelOperator) -> bool:
        if self._exhausted:
            return False
        self.build(operator, 2 * self.rank)
        return True

    def solve(self, residual: Tensor, which: Tensor) -> Tensor:
        assert self._inverse is not None
        return self._inverse.solve(residual, which)

    def _factor(self, operator: KernelOperator, least_rank: int) -> tuple[PivotedCholesky, float]:
        """The factor, and the iterations expected with it alone."""
        limit, scale = self._rank_limit(), self._rows.weights.sqrt()
        affordable = int(math.sqrt(10 * self._product_cost / self._count))
        room, block = (
            min(limit, max(least_rank, 64, affordable)),
            min(512, max(64, affordable // 14, least_rank // 8), limit // 3 + 1),
        )
        cholesky = PivotedCholesky(
            operator.block, self._diagonal, scale, room, self.dtype, self._options.seed, self._team
        )
        history = [(0, 0.0)]
        with progress_bar("preconditioner", unit=" pivots") as bar:
            while level := cholesky.grow(block):
                bar.update(cholesky.rank - bar.n)
                # The newest rows of the factor stand for the largest eigenvalue that it leaves out.
                condition = 0.3 + 1.2 * level / min(self._problem.shifts)
                history.append((cholesky.rank, math.sqrt(condition) * math.log(2 / self._options.tol) / 2))
                if cholesky.rank >= least_rank and not self._worth_growing(history):
                    break
        self._exhausted = cholesky.rank == limit or (not level and cholesky.rank < room)
        return cholesky, history[-1][1]

    def _worth_growing(self, history: list[tuple[int, float]]) -> bool:
        """Whether a slightly larger rank saves more than it costs, if iterations go on falling as a power of it."""
        if len(history) < 4:
            return True
        (earlier_rank, earlier), (rank, iterations) = history[max(2, len(history) * 2 // 3 - 1)], history[-1]
        power = min(2.0, max(0.4, math.log(earlier / iterations) / math.log(rank / earlier_rank)))
        return self._total_cost(1.1 * rank, iterations / 1.1**power) < self._total_cost(rank, iterations)

    def _rank_limit(self) -> int:
        budget = _MEMORY_SHARE * min(self._team.collect(free_bytes(self._rows.x.device)))
        per_rank = self._count / self._team.size * self.dtype.itemsize
        by_memory = min(0.8 * budget / per_rank, math.sqrt(budget / 64))
        return max(1, min(self._count, int(by_memory), self._options.max_rank or self._count))

    def _build_cost(self, rank: float) -> float:
        return self._count * rank * (2.8 * rank + 1000) * self.dtype.itemsize / 4

    def _iteration_cost(self, rank: float) -> float:
        return self._product_cost + self._count * rank * (1.5 * READ_COST + 2 * self._columns) * self.dtype.itemsize / 2

    def _sparse_saving(self, rank: float, iterations: float) -> float:
        if self._rough is None:
            return 0.0
        cost = self._count * (_SPARSE_ROW_COST[self._rows.x.device.type] + _SPARSE_ENTRY_COST * rank)
        return max(0.0, (1 - _SPARSE_GAIN[self._rough[0]]) * iterations * self._iteration_cost(rank) - cost)

    def _total_cost(self, rank: float, iterations: float) -> float:
        return self._build_cost(rank) + iterations * self._iteration_cost(rank) - self._sparse_saving(rank, iterations)

    def _blocks(self, sets: Tensor) -> Tensor:
        """The blocks of S K S on index sets (b, q)."""
        x, root = self._rows.x[sets].double(), self._rows.weights[sets].sqrt()
        return Pairs(x, x).evaluate(self._problem.kernel) * root[:, None] * root[:, :, None]


def _roughest_term(kernel: nn.Module, x: Tensor) -> tuple[float, Tensor] | None:
    """The nu of the kernel's roughest Matern part, and the rows in that part's unit of length."""
    if is_plain(kernel, Matern):
        return kernel.nu, Pairs(x, x).scaled(kernel.scale(x.shape[1]))[0]
    if is_plain(kernel, Warped):
        return _roughest_term(kernel.kernel, Pairs(x, x).mapped(kernel.transform).x)
    terms = (_roughest_term(part, x) for part in (kernel.parts() if isinstance(kernel, Kernel) else ()))
    return min(filter(None, terms), key=lambda term: (term[0], -term[1].shape[1]), default=None)


def _batches(kernel: nn.Module) -> bool:
    """Whether the kernel takes a batch of small sets of rows, as all formulas do."""
    if not (isinstance(kernel, Kernel) and kernel.has_formula):
        return False
    return all(map(_batches, [kernel.kernel] if isinstance(kernel, Warped) else kernel.parts()))
