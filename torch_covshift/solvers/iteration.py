"""The convergence rules of every iterative solver."""

import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ConvergenceError, ConvergenceWarning
from ..inputs import one_of, positive_integer, positive_number
from ..linalg.cg import Iterate, conjugate_gradient
from ..operators import BACKENDS
from ..runtime.progress import progress_bar
from ..runtime.randomness import check_seed
from ..runtime.team import Team
from .base import Callback, Solver
from .probes import Probes
from .problem import Problem, Solution

DEFAULT_TOLERANCE = 1e-4
PREDICTION_ERROR = 4e-4  # what the estimate may reach, so that the error itself stays under 1e-3

_COEFFICIENT_ERROR = 0.3  # of tol: a gradient that is a single number can be 30 times as far off as they are
_LEAST_COEFFICIENT_ERROR = 1e-7  # float64 cannot always do better
_MARGIN = 0.85  # the running residual drifts from the true one, so aim a little lower
_MOST_HIDDEN = 0.7  # of tol: a round makes up for so much known rounding, and must still be able to reach its aim
MOST_ITERATIONS = 5000
_LEAST_GAIN = 3  # a round that shrinks a residual by a smaller factor is held up by rounding or by its preconditioner
_HOPELESS = 0.9  # the share of its residual that a round may leave, if nothing can be raised
_FAR = 10  # times the tolerance: from so far off, a stronger preconditioner still pays
_DIVERGED = 1e3  # times the earlier residual: conjugate gradients can raise it for a while, but not by so much
_TINY_RHS = 1e-120  # its square would underflow, and pass for converged


class Check(NamedTuple):
    """A residual computed afresh."""

    residual: Tensor
    hidden: Tensor  # (c,): what rounding in it hides of each column's squared norm
    values: Tensor  # (., c): the product that it came from, for the solver to use again


class System(ABC):
    """A positive definite matrix plus a damping for each penalty. ``which`` gives each column's penalty by number."""

    team: Team
    patience: int  # iterations after which a stronger preconditioner would have paid for itself
    expected_seconds = 0.0  # of a solve, for the progress bar; 0 if unknown

    @abstractmethod
    def multiply(self, v: Tensor, which: Tensor) -> Tensor:
        """The product in the working precision."""

    @abstractmethod
    def precondition(self, residual: Tensor, which: Tensor) -> Tensor: ...

    @abstractmethod
    def dot(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        """The size of each residual, in the norm that ``tol`` refers to."""

    @abstractmethod
    def check(self, rhs: Tensor, solution: Tensor, which: Tensor, allowed: Tensor) -> Check:
        """The true residual, accurate enough to tell whether each column's norm is within ``allowed``."""

    def confirm(self, rhs: Tensor, solution: Tensor, running: Tensor, which: Tensor, allowed: Tensor) -> Check:
        """`check` after a round, whose ``running`` residual may do if it is shown to be within ``allowed``."""
        return self.check(rhs, solution, which, allowed)

    @abstractmethod
    def at_probes(self, solutions: Tensor) -> Tensor:
        """(., c): what each column predicts at the points of the probes, but for the intercept."""

    @abstractmethod
    def raise_precision(self) -> bool:
        """Move to float64, if there is anything left to move."""

    @abstractmethod
    def raise_rank(self) -> bool:
        """Strengthen the preconditioner, if there is room."""


class Outcome(NamedTuple):
    solution: Tensor  # (., p k)
    values: Tensor | None  # of the solution's `Check`; None if it is still 0
    residual: float
    history: tuple[float, ...]
    converged: bool

    def onto(self, solution: Solution) -> Solution:
        """The solution, with how the iterations went."""
        progress: dict[str, Any] = {"iterations": len(self.history), "history": self.history}
        return replace(solution, residual=self.residual, converged=self.converged, **progress)


@dataclass(frozen=True, kw_only=True)
class IterativeSolver(Solver):
    """The options that all iterative solvers share. `ConjugateGradient` describes them.

    Args:
        tol: default 1e-4.
        max_iter: default None. If given and reached, the fit warns, and ``solution.converged`` is false.
        backend: how kernel products are computed; default "auto".
        seed: for pivots, centres and frequencies; default 0.
    """

    tol: float = DEFAULT_TOLERANCE
    max_iter: int | None = None
    backend: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        if positive_number(self.tol, "tol") >= 1:
            raise ValueError(f"tol is relative, so it must be below 1, not {self.tol}")
        if self.max_iter is not None:
            positive_integer(self.max_iter, "max_iter")
        one_of(self.backend, "backend", BACKENDS)
        check_seed(self.seed)

    def iterate(
        self,
        system: System,
        rhs: Tensor,
        problem: Problem,
        probes: Probes,
        start: Tensor | None = None,
        callback: Callback | None = None,
        budget: int = MOST_ITERATIONS,
    ) -> Outcome:
        """Solve ``rhs`` (., k) at each penalty, from ``start`` (., k) or (., p k). ``max_iter`` beats ``budget``."""
        limit = self.max_iter or budget
        with progress_bar("conjugate gradients", total=100, unit="%", seconds=system.expected_seconds) as bar:
            run = _Run(system, rhs, problem, probes, self.tol, callback, bar)
            if start is not None:
                run.accept(start.repeat(1, len(run.columns) // start.shape[1]))
            while not run.converged and len(run.history) < limit and run.advance(limit - len(run.history)):
                pass
        if not (run.converged or run.stopped):
            message = f"the residual is {run.residual_share:.1e} after {len(run.history)} iterations"
            unsettled = ", but the predictions or gradients still move" if run.residual_share <= self.tol else ""
            message += f", for tol={self.tol:g}{unsettled}"
            if self.max_iter is None:
                raise ConvergenceError(f"{message}: raise the penalty, or use solvers.Cholesky or solvers.Nystrom")
            warnings.warn(f"{message}: the fit has not converged", ConvergenceWarning, stacklevel=2)
        return Outcome(run.solution, run.values, run.residual_share, tuple(run.history), run.converged)


class _Run:
    """Rounds of conjugate gradients, each judged by the true residual."""

    scale: Tensor  # (p k,): the norm of each right-hand side
    shares: Tensor  # each residual's norm over that
    excess: Tensor  # how many times too far off each column is
    preconditioned: Tensor  # the residual after the preconditioner

    def __init__(
        self,
        system: System,
        rhs: Tensor,
        problem: Problem,
        probes: Probes,
        tol: float,
        callback: Callback | None,
        bar: Any,
    ) -> None:
        size = system.team.sum(rhs.abs().sum(0))
        if ((size > 0) & (size < _TINY_RHS)).any():
            raise ValueError("y or the weights are too close to 0 for float64: rescale them")
        self.system = system
        self.probes = probes
        self.tol = tol
        self.for_gradients = problem.gradients
        self.callback = callback
        self.bar = bar
        self.rhs = rhs.repeat(1, len(problem.penalties))
        self.columns = torch.arange(self.rhs.shape[1], device=rhs.device)
        self.which = self.columns // rhs.shape[1]
        self.history: list[float] = []
        self.stopped = False
        self.solution = torch.zeros_like(self.rhs)
        self.residual = self.rhs
        self.hidden = rhs.new_zeros(len(self.columns))
        self.values: Tensor | None = None
        self._measure_afresh()

    @property
    def converged(self) -> bool:
        return bool((self.excess <= 1).all())

    @property
    def residual_share(self) -> float:
        return float(self.shares.max())

    def advance(self, most_iterations: int) -> bool:
        """Run one round and adapt the system to its result. Returns whether another could help."""
        system, before = self.system, self.shares
        allowed = min(most_iterations, system.patience)
        hidden = self.hidden.clamp_min(0).minimum((_MOST_HIDDEN * self.tol * self.scale) ** 2)
        result = conjugate_gradient(
            lambda v, columns: system.multiply(v, self.which[columns]),
            lambda residual, columns: system.precondition(residual, self.which[columns]),
            system.dot,
            lambda state: torch.stack(self._measure(state, hidden[state.columns], _MARGIN)),
            self.solution,
            self.residual,
            allowed,
            self._report,
            self.preconditioned,
        )
        self.stopped = result.stopped
        self.accept(result.solution, None if self.for_gradients else result.residual)
        if self.converged or self.stopped or result.iterations == most_iterations:
            return False
        stuck = ~(self.excess <= 1) & ~(self.shares < before / _LEAST_GAIN)
        drifted = stuck & (self.excess > _LEAST_GAIN * result.measures[0])
        if result.iterations < allowed or drifted.any():
            changed = bool(stuck.any()) and (system.raise_precision() or system.raise_rank())
            hopeful = not (stuck & ~(self.shares < _HOPELESS * before)).any()
        else:
            changed = float(self.excess.max()) > _FAR and system.raise_rank()
            hopeful = True
            system.patience *= 1 if changed else 2
        if changed:
            self._measure_afresh()
        return changed or (hopeful and result.iterations > 0)

    def accept(self, solution: Tensor, running: Tensor | None = None) -> None:
        """Take the new solution, except in columns where rounding has made it far worse."""
        if running is None:
            check = self.system.check(self.rhs, solution, self.which, self.tol * self.scale)
        else:
            check = self.system.confirm(self.rhs, solution, running, self.which, self.tol * self.scale)
        preconditioned = self.system.precondition(check.residual, self.which)
        excess, shares = self._measure(Iterate(solution, check.residual, preconditioned, self.columns), check.hidden)
        better = shares <= _DIVERGED * self.shares
        self.solution = solution.where(better, self.solution)
        self.residual = check.residual.where(better, self.residual)
        self.hidden = check.hidden.where(better, self.hidden)
        self.values = check.values.where(better, 0 if self.values is None else self.values)
        self.preconditioned = preconditioned.where(better, self.preconditioned)
        self.excess = excess.where(better, self.excess)
        self.shares = shares.where(better, self.shares)

    def _measure_afresh(self) -> None:
        """Under the present preconditioner, which some norms depend on."""
        system = self.system
        self.preconditioned = system.precondition(self.rhs, self.which)
        self.scale = system.norm(self.rhs, self.preconditioned).clamp_min(torch.finfo(torch.float64).tiny)
        if self.residual is not self.rhs:
            self.preconditioned = system.precondition(self.residual, self.which)
        state = Iterate(self.solution, self.residual, self.preconditioned, self.columns)
        self.excess, self.shares = self._measure(state, self.hidden)

    def _measure(self, state: Iterate, hidden: Tensor | float = 0.0, margin: float = 1.0) -> tuple[Tensor, Tensor]:
        """How many times too large the worse of residual and prediction error is, and the relative residual."""
        system = self.system
        norms = (system.norm(state.residual, state.preconditioned) ** 2 + hidden).clamp_min(0).sqrt()
        shares = norms / self.scale[state.columns]
        # The preconditioned residual is about the step that is still missing.
        predictions, errors = system.at_probes(torch.cat([state.solution, state.preconditioned], 1)).chunk(2, 1)
        error = self.probes.relative_error(predictions, errors, state.columns).nan_to_num(0).clamp_max(1)
        allowed_error = PREDICTION_ERROR * max(1, self.tol / DEFAULT_TOLERANCE)
        excess = (shares / self.tol).maximum(error / allowed_error)
        if self.for_gradients:  # they are linear in the coefficients, which settle later than the predictions do
            step, size = (system.dot(part, part) for part in (state.preconditioned, state.solution))
            change = (step / size).sqrt().nan_to_num(0).clamp_max(1)
            excess = excess.maximum(change / max(_COEFFICIENT_ERROR * self.tol, _LEAST_COEFFICIENT_ERROR))
        return excess / margin, shares

    def _report(self, measures: list[float]) -> bool:
        excess, share = measures
        self.history.append(share)
        done = 1 + math.log(min(max(1, excess), 1 / self.tol)) / math.log(self.tol)
        self.bar.update(max(0, int(100 * done) - self.bar.n))
        if self.callback is None:
            return False
        return any(self.system.team.collect(bool(self.callback(len(self.history), share))))
