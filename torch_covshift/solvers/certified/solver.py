"""Grows the centres until the certificate holds, and otherwise hands over to conjugate gradients."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from ...features.base import Basis
from ...operators import build_operator
from ...runtime.memory import free_bytes
from ...runtime.progress import progress_bar
from ..base import Callback, Job, Prepared, Solver, counted_from
from ..costs import most_certified_centers
from ..dual.base import PreparedRows, RowFit
from ..dual.conjugate_gradient import ConjugateGradient
from ..iteration import DEFAULT_TOLERANCE
from ..primal.preconditioner import SampledInverse
from ..problem import Problem, Solution
from .centers import GrowingCenters
from .certificate import ALLOWED, Bound, measure
from .prior import has_draws
from .rounds import Rounds

# In units of the damping, for the largest eigenvalue that the centres leave out.
_LEADING = 0.8  # from here on, further features need no place in the preconditioner
_USUAL_NEED = 0.02  # at which the certificate holds for noise of a fifth of the labels' spread

_SURVEY_CENTERS = 384  # by then it shows how fast the eigenvalues fall, and which rows are unusual
_FEWEST_CENTERS = 1024  # if no more would pay, neither would trying
_STEEPENING = 1.5  # added to the power by which the eigenvalues fall, as a smooth kernel's keeps growing
_FIRST_SHORTFALL = 1.4  # fits of flights and normal rows end with so many times the centres that they first expect
_AIM = 0.9  # of the allowed bound, which falls about in proportion to what is left out
_ROUGH_TOLERANCE = 3e-3  # for the first solve, which only shows the size of the coefficients
_TOLERANCE = 5e-5
_BOUND_PER_NOISE = 0.3  # a first guess: times what is left out over the damping, and the errors over the yardstick
_LEAST_GAIN = 10  # a round that gains less is held up by rounding
_MOST_ROUNDS = 8
_BYTES_PER_PAIR = 40  # of centres: the inverse factor twice while it grows, and a margin
_PRICED_ROWS = 1024  # enough for an operator to take the backend that all rows would


def most_centers(job: Job) -> int:
    """Up to how many centres a certified fit is worth trying, or 0."""
    device, columns = job.example.device, job.outputs * job.penalties

    def entry_cost(dtype: torch.dtype, outputs: int) -> float:
        rows = job.example.expand(_PRICED_ROWS, -1)
        return build_operator(job.kernel, rows, rows.clone(), dtype).cost(outputs) / _PRICED_ROWS**2

    by_time = most_certified_centers(job.count, columns, entry_cost, device) if has_draws(job.kernel) else 0
    most = min(job.team.collect(by_time and min(by_time, math.isqrt(free_bytes(device) // _BYTES_PER_PAIR))))
    return most if most >= _FEWEST_CENTERS else 0


@dataclass(frozen=True)
class Certified(Solver):
    """most_centers: beyond which ``otherwise`` is the cheaper solver."""

    most_centers: int
    otherwise: ConjugateGradient

    def check(self, job: Job) -> None:
        self.otherwise.check(job)

    def prepare(self, problem: Problem) -> Prepared:
        return _PreparedCertified(self, problem)


class _PreparedCertified(PreparedRows):
    """The centres suit the labels seen so far, and grow further if new ones need it."""

    solver: Certified

    def __init__(self, solver: Certified, problem: Problem) -> None:
        super().__init__(solver, problem)
        self._damping = min(problem.dampings)
        self._sampled: SampledInverse | None = None
        self._centers: GrowingCenters | None = GrowingCenters(self.matrix)
        self._grow(_LEADING * self._damping, _USUAL_NEED * self._damping, _FIRST_SHORTFALL)

    @property
    def worth_keeping(self) -> bool:
        return "_iterations" in vars(self) and self._iterations.worth_keeping

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        history: tuple[float, ...] = ()
        if self._centers is not None:
            attempt = self._attempt(self._centers, labels, start, callback)
            if self._centers is not None:
                return attempt
            start, history = attempt.solution.coefficients.flatten(1), attempt.solution.history
        solution, errors = self._iterations.fit(labels, start, counted_from(len(history), callback))
        return RowFit(solution.following(history), errors)

    @cached_property
    def _iterations(self) -> PreparedRows:
        return self.solver.otherwise.prepare(self.problem)

    def _attempt(
        self, centers: GrowingCenters, labels: Tensor, start: Tensor | None, callback: Callback | None
    ) -> RowFit:
        """The certified fit; or the last one tried, if the callback stopped it or the centres were given up."""
        rounds = Rounds(self.matrix, self.problem, labels, centers.basis, self._sampled)
        if start is not None:
            rounds.move(self._weights_of(centers.basis, start).expand_as(rounds.beta))
        rounds.improve(_ROUGH_TOLERANCE, callback)
        noise = ((self.matrix.weights @ rounds.errors.square()) / self.matrix.weights.sum()).sqrt() / rounds.yardstick
        guess = _BOUND_PER_NOISE * centers.left_out * float((noise / rounds.dampings).nan_to_num(0).max())
        bound, tol = Bound(self.matrix.team.collect(guess)[0], math.inf), _TOLERANCE
        for _ in range(_MOST_ROUNDS):
            if rounds.stopped:
                return self._result(centers, rounds, None)
            if bound.of_centers > _AIM * ALLOWED:
                goal = centers.left_out * _AIM * ALLOWED / bound.of_centers
                if not self._grow(goal, goal):
                    break
                rounds.extend(centers.basis)
            before = rounds.relative_residual
            rounds.improve(tol, callback)
            rounds.precise |= rounds.relative_residual > max(2 * tol, before / _LEAST_GAIN)
            bound, self._sampled = measure(self.matrix, centers, rounds), rounds.sampled
            if bound.total <= ALLOWED and rounds.relative_residual <= DEFAULT_TOLERANCE:
                return self._result(centers, rounds, bound.total)
            if bound.of_solve > ALLOWED / 3:
                tol = min(tol, rounds.relative_residual * ALLOWED / 6 / bound.of_solve)
        self._give_up()
        return self._result(centers, rounds, None)

    def _grow(self, goal: float, final_goal: float, shortfall: float = 1.0) -> bool:
        """Until at most ``goal`` is left out. Gives the centres up as soon as ``final_goal`` looks out of reach.

        shortfall: how many times the expected number of centres must be within reach.
        """
        centers, most = self._centers, self.solver.most_centers
        assert centers is not None
        count = len(centers)
        with progress_bar("centres", unit=" centres") as bar:
            while centers.left_out > goal:
                grown = centers.grow(most)
                bar.update(len(centers) - count - bar.n)
                if len(centers) >= _SURVEY_CENTERS and shortfall * _expected_centers(centers, final_goal) > most:
                    return self._give_up()
                first_due = centers.outliers is None and len(centers) >= _SURVEY_CENTERS
                if first_due or ((centers.left_out <= goal or not grown) and centers.may_overlook(final_goal / 2)):
                    centers.survey()
                elif not grown:  # the limit is reached, or only rounding is left
                    break
        return len(centers) > count or self._give_up()

    def _give_up(self) -> bool:
        self._centers = self._sampled = None
        return False

    def _weights_of(self, basis: Basis, coefficients: Tensor) -> Tensor:
        """The features' weights for the part of k(., x) @ coefficients that they span."""
        x = self.matrix.x[: len(coefficients)]
        return basis.mix(build_operator(basis.kernel, basis.centers, x, torch.float64).multiply(coefficients))

    def _result(self, centers: GrowingCenters, rounds: Rounds, bound: float | None) -> RowFit:
        """The fit with a coefficient for every row."""
        matrix, pool, shape = self.matrix, centers.pool, (len(self.problem.penalties), -1)
        coefficients = rounds.weighted_errors / rounds.dampings
        # Independent coefficients add their squares times the remainder to the squared norm, beyond the centres' span.
        beyond = (pool.weights / matrix.weights[pool.places] * centers.remainder) @ coefficients[pool.places].square()
        norms = (rounds.beta.square().sum(0) + beyond).sqrt()
        # Within that span, these coefficients give beta plus the residual over the damping, which is far too much.
        coefficients[centers.places[: len(rounds.basis)]] -= rounds.basis.expand(rounds.residual / rounds.dampings)
        solution = Solution(
            matrix.kernel,
            matrix.x,
            coefficients.unflatten(1, shape),
            rounds.intercepts.view(shape),
            norms.view(shape),
            rounds.relative_residual,
            iterations=len(rounds.history),
            converged=bound is not None,
            history=tuple(rounds.history),
            method="certified",
            bound=bound,
        )
        return RowFit(solution, rounds.errors.unflatten(1, shape))


def _expected_centers(centers: GrowingCenters, goal: float) -> float:
    """An optimistic guess at the number that leaves out no more than ``goal``, from the last steps."""
    steps, (count, left_out) = centers.history[-4:], centers.history[-1]
    if left_out <= goal or count == steps[0][0]:
        return count
    # The steepest of them, as rows that a survey has just found make the eigenvalues rise for a step or two.
    pairs = [
        (before, after) for before, after in pairwise(steps) if after[0] > before[0] and min(before[1], after[1]) > 0
    ]
    power = max([0.0, *(math.log(before[1] / after[1]) / math.log(after[0] / before[0]) for before, after in pairs)])
    return count * (left_out / max(goal, 1e-300)) ** (1 / (power + _STEEPENING))
