"""The one place where a solver is chosen."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..errors import ConvergenceError
from ..features.polynomial import polynomial_basis
from ..runtime.memory import free_bytes
from ..state import saved_as
from . import costs
from .base import Callback, Job, Prepared, Solver
from .certified.solver import Certified, most_centers
from .dual.base import PreparedRows, RowFit
from .dual.brownian import brownian_rate
from .dual.cholesky import Cholesky, PreparedCholesky
from .dual.conjugate_gradient import ConjugateGradient, PreparedIterations
from .dual.sobolev import Sorted
from .primal.polynomial import Monomial
from .problem import Problem

MOST_POLYNOMIAL_FEATURES = 4000  # their normal equations then take a second or so to factor
_ALWAYS_FEW_FEATURES = 64  # so few are worth their better conditioning even where the rows are fewer still
_ALWAYS_FREE_BYTES = 2**22  # not worth asking the system about


def choose(solver: Solver | None, job: Job) -> Solver:
    """The solver that will do the job, for the one that the user gave. One that cannot is refused now.

    Args:
        solver: the user's, or None for `Exact`.
        job: the sizes and needs of the fit.
    """
    chosen = (solver or Exact()).delegate(job)
    with job.team.together():
        chosen.check(job)
    return chosen


@saved_as("Exact")
@dataclass(frozen=True)
class Exact(Solver):
    """What ``solver=None`` means: the cheapest way to predictions within 1e-3 of a dense float64 solve.

    That is the kernel's structure if it has any, else Cholesky, a certified low-rank fit or conjugate gradients.

    Args:
        low_rank: whether many rows may get the certified fit; default True.
    """

    low_rank: bool = True

    @property
    def leaves_one_out(self) -> bool:
        return True

    def prepare(self, problem: Problem) -> Prepared:
        return choose(self, Job.of(problem)).prepare(problem)

    def delegate(self, job: Job) -> Solver:
        if not job.gradients and (structured := _structured(job)):
            return structured
        if job.leave_one_out:
            return Cholesky()
        device, needed = job.example.device, 2 * Cholesky.bytes_needed(job)
        fits = needed <= _ALWAYS_FREE_BYTES or needed <= min(job.team.collect(free_bytes(device)))
        if fits and job.count <= costs.most_dense_rows(device, job.outputs):
            return Cholesky()
        iterations = _WhileCheaper() if fits else ConjugateGradient()
        centers = most_centers(job) if self.low_rank and not job.gradients else 0
        return Certified(centers, iterations) if centers else iterations


def _structured(job: Job) -> Solver | None:
    width = job.example.shape[1]
    most_features = min(max(job.count, _ALWAYS_FEW_FEATURES), max(width + 1, MOST_POLYNOMIAL_FEATURES))
    if (basis := polynomial_basis(job.kernel, job.example, most_features)) is not None:
        return Monomial(basis)
    return Sorted() if brownian_rate(job.kernel, job.count, width) else None


class _WhileCheaper(ConjugateGradient):
    """Conjugate gradients that give way to the dense solver once they have cost as much."""

    def prepare(self, problem: Problem) -> PreparedRows:
        return _PreparedWhileCheaper(self, problem, costs.iterations_per_factor(problem.rows.count))


class _PreparedWhileCheaper(PreparedIterations):
    _gave_way = False

    @cached_property
    def _dense(self) -> PreparedCholesky:
        return PreparedCholesky(Cholesky(), self.problem, (self.matrix, self.labels))

    @property
    def worth_keeping(self) -> bool:
        return super().worth_keeping and not self._gave_way

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        if not self._gave_way:
            try:
                return super().fit(labels, start, callback)
            except ConvergenceError:
                self._gave_way = True
        return self._dense.fit(labels)
