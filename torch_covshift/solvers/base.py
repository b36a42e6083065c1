"""The protocol: a `Solver` is frozen options, and what it has `Prepared` keeps a factor or a preconditioner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from torch import Tensor, nn

from ..features.base import Basis
from ..inputs import Data
from ..runtime.team import ALONE, Team
from .problem import Problem, Solution
from .variances import Evidence, Variances

Callback = Callable[[int, float], bool | None]  # (iteration, relative residual) -> True to stop


@dataclass(frozen=True)
class Job:
    """What is known of a fit before its rows are read: enough to choose a solver, or to refuse one.

    Attributes:
        kernel: the kernel.
        example: (1, d), a row on the device of the fit.
        count: n, the number of rows.
        outputs: k; default 1.
        penalties: their number; default 1.
        leave_one_out: whether ``loo_residuals`` are wanted; default False.
        gradients: whether solutions will be differentiated; default False.
        tasks: the fits of this size that `RidgeHead` makes in one call; default 1.
        team: the processes that share the fit; by default this one alone.
    """

    kernel: nn.Module
    example: Tensor
    count: int
    outputs: int = 1
    penalties: int = 1
    leave_one_out: bool = False
    gradients: bool = False
    tasks: int = 1
    team: Team = ALONE

    @classmethod
    def of(cls, problem: Problem) -> Self:
        rows = problem.rows
        sizes = rows.count, len(rows.label_mean), len(problem.penalties)
        return cls(problem.kernel, rows.examples[:1], *sizes, problem.leave_one_out, problem.gradients, team=rows.team)


class LiveBasis(NamedTuple):
    """A basis that follows the rows and kernel that it was drawn from, so that gradients reach them."""

    live: Basis
    frozen: Basis  # the same without gradients
    origin: Tensor | None = None  # (d,): to be taken off all rows first


class Adjoint(NamedTuple):
    """The multipliers of the conditions that a solution meets, from which all its gradients follow."""

    expansion: Tensor  # (m + 1, k): one for each coefficient, and last for the intercept
    per_weight: Tensor | None = None  # (n, k), from solvers over rows: ``expansion`` over w, defined even where w is 0


class Solver(ABC):
    """Subclass it with `prepare`. The other members say what a solver can do, and their defaults suit most."""

    approximate: ClassVar[bool] = False  # whether it fits in a smaller space than the kernel's own
    dense: ClassVar[bool] = False  # whether it factors the whole matrix, so that `RidgeHead` may do all tasks at once

    @abstractmethod
    def prepare(self, problem: Problem) -> "Prepared":
        """Do the work that does not depend on the labels. It and its result run under ``torch.no_grad``.

        Args:
            problem: the rows, kernel and penalties.
        """

    @property
    def leaves_one_out(self) -> bool:
        """Whether its solutions can hold ``loo_residuals``."""
        return False

    def takes(self, kernel: nn.Module) -> bool:
        """Whether it can fit this kernel.

        Args:
            kernel: any kernel.
        """
        return True

    def check(self, job: Job) -> None:
        """Raise ``ValueError``, naming the alternative, if it cannot do the job.

        Args:
            job: the sizes and needs of the fit.
        """
        if job.leave_one_out and not self.leaves_one_out:
            raise ValueError(
                f"leave_one_out needs a factorisation, and {self} has none: use solvers.Cholesky, or Nystrom or "
                "RandomFeatures with method='direct' or 'auto'"
            )

    def delegate(self, job: Job) -> "Solver":
        """The solver that does the job in its place.

        Args:
            job: the sizes and needs of the fit.
        """
        return self

    def follow(self, kernel: nn.Module, problem: Problem, x: Tensor, query: Tensor) -> LiveBasis | None:
        """For `RidgeHead`: the basis that it fits in, or None if it has one coefficient for each row.

        Args:
            kernel: the live kernel, with its gradients.
            problem: the task without gradients.
            x: (n, d), its rows with gradients.
            query: (q, d), likewise.
        """
        return None

    @property
    def given_rows(self) -> Data | None:
        """Any rows among its options, such as given centres, which must be scaled or mapped as the data are."""
        return None

    def with_rows(self, rows: Tensor) -> Self:
        """The same solver with these in place of `given_rows`.

        Args:
            rows: (m, e), those after scaling or a transform.
        """
        return self

    def describe(self) -> str:
        """Its name and size, for a report."""
        return type(self).__name__


def check_solver(solver: Solver | None) -> Solver | None:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be None or an instance such as solvers.Cholesky(), not {solver!r}")
    return solver


def counted_from(iterations: int, callback: Callback | None) -> Callback | None:
    """The callback for a solve that goes on from so many iterations."""
    return None if callback is None else lambda iteration, residual: callback(iterations + iteration, residual)


class Prepared(ABC):
    """A problem with its factor or preconditioner, ready for any labels.

    Args:
        solver: the one that made it.
        problem: what it solves.
    """

    def __init__(self, solver: Solver, problem: Problem) -> None:
        self.solver = solver
        self.problem = problem

    @abstractmethod
    def solve(
        self, labels: Tensor | None = None, start: Tensor | None = None, callback: Callback | None = None
    ) -> Solution:
        """The fit at every penalty.

        Args:
            labels: (n, k) in float64, for the rows of all processes. None means the problem's own.
            start: (m, k) coefficients of an earlier fit, for an iterative solver to begin from.
            callback: called by an iterative solver after each iteration.
        """

    @abstractmethod
    def adjoint(self, cotangent: Tensor) -> Adjoint:
        """The transposed solve at the only penalty.

        Args:
            cotangent: (m + 1, k), a gradient in the coefficients and, last, the intercept.
        """

    @abstractmethod
    def evidence(self) -> Evidence:
        """What a saved fit needs to give variances."""

    def variance(self, x: Tensor) -> Tensor:
        """(q, p): the quadratic forms of `KernelRidge.variance`.

        Args:
            x: (q, d) rows.
        """
        return self.variances(x)

    @property
    @abstractmethod
    def variances(self) -> Variances:
        """The function behind `variance`."""

    def at(self, penalties: Sequence[float]) -> "Prepared":
        """The same rows prepared for other penalties, sharing whatever does not depend on them.

        Args:
            penalties: one or more.
        """
        return self.solver.prepare(replace(self.problem, penalties=tuple(penalties)))

    @property
    def worth_keeping(self) -> bool:
        """Whether a model should hold on to it unasked: it is small, and owns copies of the rows that it reads."""
        return False
