"""The dense solver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...errors import ConvergenceError
from ...linalg.cholesky import SINGULAR
from ...operators.structured import StoredOperator
from ...runtime.memory import require_memory
from ...state import saved_as
from ..base import Callback, Job, Prepared, Solver
from ..problem import Problem
from .base import PreparedRows, RowFit
from .dense import CentredMatrix, DenseInverse, dense_bytes
from .matrix import WeightedKernel

_MOST_KEPT_ROWS = 512  # for more, copying the matrix to fresh memory takes about as long as computing it again
_BYTES_WITH_GRADIENTS = 80  # for each entry of the matrix: its factor, the steps of its formula and their gradients


@saved_as("Cholesky")
@dataclass(frozen=True)
class Cholesky(Solver):
    """Factors the n x n matrix in float64, whatever the input: O(n^3) time and O(n^2) memory."""

    dense = True

    @property
    def leaves_one_out(self) -> bool:
        return True

    def prepare(self, problem: Problem) -> "PreparedCholesky":
        return PreparedCholesky(self, problem)

    def check(self, job: Job) -> None:
        size = f"{job.tasks:,} x {job.count:,}" if job.tasks > 1 else f"{job.count:,}"
        alternative = "use solvers.Nystrom" if job.leave_one_out else "use solvers.ConjugateGradient"
        require_memory(self.bytes_needed(job), job.example.device, f"solvers.Cholesky on {size} rows", alternative)

    @staticmethod
    def bytes_needed(job: Job) -> int:
        if job.gradients:
            return _BYTES_WITH_GRADIENTS * job.tasks * job.count**2
        return dense_bytes(job.count, spectrum=job.penalties > 1 or job.leave_one_out)


class PreparedCholesky(PreparedRows):
    def __init__(
        self,
        solver: Solver,
        problem: Problem,
        rows: tuple[WeightedKernel, Tensor] | None = None,
        centred: CentredMatrix | None = None,
    ) -> None:
        super().__init__(solver, problem, rows)
        self._centred = centred or CentredMatrix.of(self.matrix, self._block())
        self.variances = self._inverse = DenseInverse(self.matrix, self._centred, problem.dampings)

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        coefficients = self._inverse.coefficients(labels, self.problem.leave_one_out)
        solution, errors = self.direct_result(labels, coefficients, "Cholesky")
        if not solution.converged:
            raise ConvergenceError(f"the residual is {solution.residual:.1e} in float64: {SINGULAR}")
        if self.problem.leave_one_out:
            solution = replace(solution, loo_residuals=errors / self._inverse.slack()[:, :, None])
        return RowFit(solution, errors)

    def inverse(self, index: int = 0) -> Tensor:
        """(n, n): the matrix M with coefficients = M y, at the penalty with this number.

        Without a set B of rows, their residuals would be (M_BB)^-1 (M y)_B, and (M_BB)^-1 their covariance.
        """
        return self._inverse.entries(index)

    def _block(self) -> Tensor:
        """K, to overwrite. A small one is also kept for the residual, which would otherwise compute it again."""
        block = self._precise.block()
        if len(block) <= _MOST_KEPT_ROWS:
            self._precise = StoredOperator(block.clone())
        return block

    def at(self, penalties: Sequence[float]) -> Prepared:
        problem = replace(self.problem, penalties=tuple(penalties))
        return PreparedCholesky(self.solver, problem, (self.matrix, self.labels), self._centred)
