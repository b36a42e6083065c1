"""How strong a preconditioner the exact solver builds."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..linalg.blas import READ_COST
from ..linalg.pivoted_cholesky import PivotedCholesky
from ..linalg.preconditioner import LowRankInverse
from ..operators import KernelOperator, build_operator
from ..rows import Batch
from ..runtime.memory import free_bytes
from ..runtime.progress import progress_bar
from .base import Problem

if TYPE_CHECKING:
    from .conjugate_gradient import ConjugateGradient

_SMALLEST_FLOAT32_PENALTY = 1e-7  # relative to the mean of w k(x, x); below it the Woodbury identity needs float64
_MEMORY_SHARE = 0.4
_BUILD_SHARE = 0.5  # iterations fall about as 1 / rank, so stop building at this share of their expected cost


class Preconditioner:
    """Grows a pivoted Cholesky factor for as long as that costs less than the iterations it saves."""

    def __init__(
        self, problem: Problem, rows: Batch, diagonal: Tensor, excluded: Tensor | None, options: "ConjugateGradient"
    ) -> None:
        self._problem, self._rows, self._diagonal, self._excluded = problem, rows, diagonal, excluded
        self._options, self._team, self._outputs = options, problem.rows.team, rows.y.shape[1]
        self.rank, self._exhausted = 0, False
        self._inverse: LowRankInverse | None = None

    def build(self, operator: KernelOperator, least_rank: int = 0) -> None:
        problem, (x, _, weights), self._inverse = self._problem, self._rows, None
        single = min(problem.penalties) >= _SMALLEST_FLOAT32_PENALTY * float((weights * self._diagonal).mean())
        self.dtype = operator.dtype if single else torch.float64
        self._product_cost = max(self._team.collect(operator.cost(self._outputs * len(problem.penalties) ** 0.5)))
        if operator.dtype != self.dtype:
            operator = build_operator(problem.kernel, x, x, self.dtype, self._options.backend)
        limit = self._rank_limit()
        room = min(limit, max(least_rank, 64, int(math.sqrt(30 * self._product_cost / len(x)))))
        cholesky = PivotedCholesky(
            operator.block, self._diagonal, weights.sqrt(), room, self.dtype, self._options.seed, self._team
        )
        level = 0.0
        with progress_bar("preconditioner", unit=" pivots") as bar:
            while added := cholesky.grow(min(512, max(64, room // 12))):
                level = added
                bar.update(cholesky.rank - bar.n)
                enough = self._build_cost(cholesky.rank) > _BUILD_SHARE * self._solve_cost(cholesky.rank, level)
                if cholesky.rank >= least_rank and (enough or level < 0.01 * min(problem.shifts)):
                    break
        self.rank, self._exhausted = cholesky.rank, cholesky.rank == limit or (not added and cholesky.rank < room)
        self.patience = max(40, int(4 * self._build_cost(self.rank) / self._iteration_cost(self.rank)))
        missed = float(cholesky.remainder.mean())
        shifts = [shift + missed for shift in problem.shifts]
        self._inverse = LowRankInverse(cholesky.factor, shifts, self._excluded, self._team)

    def raise_rank(self, operator: KernelOperator) -> bool:
        if not self._exhausted:
            self.build(operator, 2 * self.rank)
            return True
        return False

    def solve(self, residual: Tensor, which: Tensor) -> Tensor:
        assert self._inverse is not None
        return self._inverse.solve(residual, which)

    def _rank_limit(self) -> int:
        count = len(self._rows.x)
        budget = _MEMORY_SHARE * min(self._team.collect(free_bytes(self._rows.x.device)))
        per_rank = count / self._team.size * self.dtype.itemsize
        by_memory = min(0.8 * budget / per_rank, math.sqrt(budget / 64))
        return max(1, min(count, int(by_memory), self._options.max_rank or count))

    def _build_cost(self, rank: int) -> float:
        return len(self._rows.x) * rank * (2.5 * rank + 500) * self.dtype.itemsize / 4

    def _iteration_cost(self, rank: int) -> float:
        return self._product_cost + len(self._rows.x) * rank * (READ_COST + 2 * self._outputs) * self.dtype.itemsize / 2

    def _solve_cost(self, rank: int, level: float) -> float:
        """``level`` is the size of the factor's newest rows, which stands for the largest eigenvalue left out."""
        condition = 1 + 2 * level / min(self._problem.shifts)
        return math.sqrt(condition) * math.log(2 / self._options.tol) / 2 * self._iteration_cost(rank)
