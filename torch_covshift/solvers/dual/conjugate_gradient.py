"""The exact solver for large n."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...inputs import positive_integer
from ...operators import KernelOperator
from ...runtime.memory import free_bytes, require_memory
from ...state import saved_as
from ..base import Callback, Job
from ..iteration import MOST_ITERATIONS, IterativeSolver
from ..precision import product_dtype
from ..problem import Problem, bytes_of_rows
from .base import PreparedRows, RowFit
from .matrix import WeightedKernel
from .preconditioner import LowRankPreconditioner, Preconditioner
from .system import RowSystem

_VECTORS = 16  # in float64 for each column, in the loop and its checks together
_KEPT_SHARE = 0.05  # of free memory: a preconditioner that small stays with its model
_MOST_FLOAT64_ROWS = 256  # so few gain nothing from float32, whose rounding would drown finite differences


@saved_as("ConjugateGradient")
@dataclass(frozen=True)
class ConjugateGradient(IterativeSolver):
    """Matrix-free preconditioned conjugate gradients: O(n^2) time an iteration, and O(n rank) memory.

    Products run in float32 wherever the true residual shows that to be enough. Rank and precision rise as needed, and a
    fit that still falls short raises `ConvergenceError`.

    Args:
        max_rank: caps the default preconditioner, a randomly pivoted Cholesky factor whose rank otherwise follows cost
            and free memory; default None.
        preconditioner: a function or class that takes the `WeightedKernel` and gives a `Preconditioner`; default None.
        store_matrix: whether the n x n matrix may be kept in memory during a solve, where it fits and pays; default
            True.
        tol: the solve stops when each output's true relative residual is at most this and its predictions have settled;
            default 1e-4.
        max_iter: default None. If given and reached, the fit warns, and ``solution.converged`` is false.
        backend: of the kernel products, as in `kernel_operator`; default "auto".
        seed: of the pivots; default 0.
    """

    max_rank: int | None = None
    preconditioner: Callable[[WeightedKernel], Preconditioner] | None = None
    store_matrix: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_rank is not None:
            positive_integer(self.max_rank, "max_rank")
        if not (self.preconditioner is None or callable(self.preconditioner)):
            raise TypeError(
                f"preconditioner must be None, or a class or function that builds one, not {self.preconditioner!r}"
            )

    def prepare(self, problem: Problem) -> PreparedRows:
        return PreparedIterations(self, problem)

    def check(self, job: Job) -> None:
        super().check(job)
        columns = job.outputs * job.penalties
        vectors, rows = 8 * _VECTORS * job.count * columns, bytes_of_rows(job.count, job.example.shape[1] + job.outputs)
        description, alternative = f"an exact fit of {job.count:,} rows", "use solvers.Nystrom"
        if columns > 1 and vectors > rows:
            description = f"solving {columns:,} columns of {job.count:,} rows"
            alternative = "fit fewer outputs or penalties at once"
        require_memory(vectors + rows, job.example.device, description, alternative)


class PreparedIterations(PreparedRows):
    solver: ConjugateGradient

    def __init__(self, solver: ConjugateGradient, problem: Problem, budget: int = MOST_ITERATIONS) -> None:
        super().__init__(solver, problem, backend=solver.backend)
        matrix = self.matrix
        self._budget = budget
        dtype = product_dtype(len(matrix), matrix.level, min(matrix.dampings))
        if problem.gradients and matrix.x.dtype == torch.float64 and len(matrix) <= _MOST_FLOAT64_ROWS:
            dtype = torch.float64
        columns = self.labels.shape[1] * len(matrix.dampings)
        stores = solver.store_matrix and solver.backend == "auto" and matrix.team.size == 1
        self.system = RowSystem(matrix, dtype, problem.probes.points, columns, stores, self._preconditioner)

    @property
    def worth_keeping(self) -> bool:
        return self.system.preconditioner.nbytes <= _KEPT_SHARE * free_bytes(self.matrix.x.device)

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        matrix, system = self.matrix, self.system
        root, penalties = matrix.root[matrix.own], len(matrix.dampings)
        rhs = matrix.centring.project(root * labels[matrix.own])
        if start is not None:  # it belongs to the leading rows
            start = torch.nn.functional.pad(start, (0, 0, 0, len(matrix) - len(start)))[matrix.own]
            start = matrix.centring.project((start / root).where(root > 0, 0))
        with system.solving():
            probes = self.problem.probes.relabelled(labels)
            outcome = self.solver.iterate(system, rhs, self.problem, probes, start, callback, self._budget)
        coefficients = system.coefficients(outcome.solution).unflatten(1, (penalties, -1))
        values = (
            torch.zeros_like(coefficients) if outcome.values is None else outcome.values.reshape(coefficients.shape)
        )
        solution, errors = self.result(labels, coefficients, values, "conjugate gradients")
        return RowFit(outcome.onto(solution), errors)

    def _preconditioner(self, operator: KernelOperator) -> Preconditioner:
        solver = self.solver
        if solver.preconditioner is not None:
            return solver.preconditioner(self.matrix)
        return LowRankPreconditioner(
            self.matrix, operator, self.labels.shape[1], solver.tol, solver.max_rank, solver.seed
        )
