"""The convergence rules of every iterative solver."""

import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ConvergenceError, ConvergenceWarning
from ..inputs import one_of, positive_integer, positive_number
from ..linalg.cg import conjugate_gradient
from ..operators import BACKENDS
from ..runtime.progress import progress_bar
from ..runtime.randomness import check_seed
from .base import Problem, Solver

PREDICTION_ERROR = 4e-4  # what the estimate may reach, so that the error itself stays under 1e-3
_MARGIN = 0.85  # the running residual drifts from the true one, so aim a little lower
_RESIDUAL_ERROR = 0.1  # of the tolerance: rounding of this size moves a residual at the tolerance by 0.5%
_MOST_ITERATIONS = 5000


class System(ABC):
    """A positive definite system with one column for each penalty and output."""

    rhs: Tensor
    patience: int  # iterations after which a stronger preconditioner would have paid for itself

    def __init__(self, problem: Problem) -> None:
        self.problem, self.team, self.outputs = problem, problem.rows.team, len(problem.rows.label_mean)
        self.columns = torch.arange(len(problem.penalties) * self.outputs, device=problem.rows.device)
        self.shifts = problem.rows.label_mean.new_tensor(problem.shifts).repeat_interleave(self.outputs)

    @abstractmethod
    def multiply(self, v: Tensor, columns: Tensor) -> Tensor:
        """The product in the working precision."""

    @abstractmethod
    def precondition(self, residual: Tensor, columns: Tensor) -> Tensor: ...

    @abstractmethod
    def dot(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        """The size of each residual, in the norm that ``tol`` refers to."""

    @abstractmethod
    def true_residual(self, solution: Tensor, accuracy: Tensor) -> Tensor:
        """The residual computed afresh, with an error of at most ``accuracy`` in each column's norm."""

    @abstractmethod
    def prediction_error(self, solution: Tensor, correction: Tensor) -> Tensor:
        """How much ``correction`` would move each column's predictions, relative to their spread."""

    @abstractmethod
    def raise_precision(self) -> bool:
        """Move to float64, if there is anything left to move."""

    @abstractmethod
    def raise_rank(self) -> bool:
        """Strengthen the preconditioner, if there is room."""


class Outcome(NamedTuple):
    solution: Tensor
    residual: float
    iterations: int
    converged: bool


@dataclass(frozen=True, kw_only=True)
class IterativeSolver(Solver):
    """Stops when each output's true relative residual is at most ``tol`` and its predictions have settled.

    Rank and precision rise as needed. A fit that still falls short raises `ConvergenceError`, unless ``max_iter``
    was given: then it warns, and ``solution.converged`` is false.
    """

    tol: float = 1e-4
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

    def most_iterations(self, system: System) -> int:
        return self.max_iter or _MOST_ITERATIONS

    def iterate(self, system: System, start: Tensor | None = None) -> Outcome:
        run = _Run(system, self.tol, start)
        with progress_bar("conjugate gradients", total=100, unit="%") as bar:
            while not run.converged and run.iterations < (limit := self.most_iterations(system)):
                if not run.advance(limit - run.iterations, bar):
                    break
        if not run.converged:
            message = (
                f"the residual is {run.relative_residual:.1e} after {run.iterations} iterations, for tol={self.tol:g}"
            )
            if self.max_iter is None:
                raise ConvergenceError(f"{message}: raise the penalty, or use solvers.Cholesky or solvers.Nystrom")
            warnings.warn(f"{message}: the fit has not converged", ConvergenceWarning, stacklevel=2)
        return Outcome(run.solution, run.relative_residual, run.iterations, run.converged)


class _Run:
    """Rounds of conjugate gradients, each judged by the true residual."""

    def __init__(self, system: System, tol: float, start: Tensor | None) -> None:
        self.system, self.tol, self.iterations = system, tol, 0
        self.solution, self.residual = torch.zeros_like(system.rhs), system.rhs
        size = system.team.sum(system.rhs.abs().sum(0))
        if ((size > 0) & (size < 1e-120)).any():  # its square would underflow, and pass for converged
            raise ValueError("y or the weights are too close to 0 for float64: rescale them")
        self._measure()
        if start is not None:
            self._accept(start)

    @property
    def converged(self) -> bool:
        return bool((self.excess <= 1).all())

    @property
    def relative_residual(self) -> float:
        return float((self.norms / self.scale).max())

    def advance(self, most_iterations: int, bar: Any) -> bool:
        """Run one round and adapt the system to its result. Returns whether another could help."""
        system, before, allowed = self.system, self.norms, min(most_iterations, self.system.patience)

        def report(excess: float) -> None:
            bar.update(max(0, int(100 * (1 + math.log(max(excess, 1)) / math.log(self.tol))) - bar.n))

        def aimed(*state: Tensor) -> Tensor:
            return self._excess(*state) / _MARGIN

        solution, running, count = conjugate_gradient(
            system.multiply, system.precondition, system.dot, aimed, self.solution, self.residual, allowed, report
        )
        self.iterations += count
        self._accept(solution)
        stuck = ~(self.excess <= 1) & ~(self.norms < before / 3)
        if self.converged or count == most_iterations:
            return False
        if count < allowed or (stuck & (self.excess > 3 * running)).any():
            changed = bool(stuck.any()) and (system.raise_precision() or system.raise_rank())
            hopeful = not (stuck & ~(self.norms < 0.9 * before)).any()
        else:
            hopeful, changed = True, float(self.excess.max()) > 10 and system.raise_rank()
            system.patience *= 1 if changed else 2
        if changed:
            self._measure()
        return changed or (hopeful and count > 0)

    def _measure(self) -> None:
        """Sizes under the present preconditioner."""
        system = self.system
        preconditioned = system.precondition(system.rhs, system.columns)
        self.scale = system.norm(system.rhs, preconditioned).clamp_min(torch.finfo(torch.float64).tiny)
        if self.residual is not system.rhs:
            preconditioned = system.precondition(self.residual, system.columns)
        self.norms = system.norm(self.residual, preconditioned)
        self.excess = self._excess(self.solution, self.residual, preconditioned, system.columns)

    def _accept(self, solution: Tensor) -> None:
        """Take the new solution, except in columns where rounding has made it far worse."""
        system = self.system
        residual = system.true_residual(solution, _RESIDUAL_ERROR * self.tol * self.scale)
        preconditioned = system.precondition(residual, system.columns)
        norms = system.norm(residual, preconditioned)
        excess = self._excess(solution, residual, preconditioned, system.columns)
        better = norms <= 1e3 * self.norms
        self.solution, self.residual = solution.where(better, self.solution), residual.where(better, self.residual)
        self.norms, self.excess = norms.where(better, self.norms), excess.where(better, self.excess)
        if not better.all():
            system.true_residual(
                self.solution, _RESIDUAL_ERROR * self.tol * self.scale
            )  # systems remember their last product

    def _excess(self, solution: Tensor, residual: Tensor, preconditioned: Tensor, columns: Tensor) -> Tensor:
        """How many times too large the worse of residual and prediction error is."""
        by_residual = self.system.norm(residual, preconditioned) / (self.tol * self.scale[columns]).clamp_min(1e-300)
        error = self.system.prediction_error(solution, preconditioned).nan_to_num(0).clamp_max(1)
        return by_residual.maximum(error / (PREDICTION_ERROR * max(1, self.tol / 1e-4)))
