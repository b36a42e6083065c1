"""Grows the centres until the certificate holds, and otherwise hands over to conjugate gradients."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...features.base import Basis
from ...operators import build_operator
from ...runtime.progress import progress_bar
from ..base import Callback, Job, Prepared, Solver, counted_from
from ..costs import CertifiedCosts, entry_cost, expected_seconds
from ..dual.base import PreparedRows, RowFit
from ..dual.conjugate_gradient import ConjugateGradient
from ..iteration import DEFAULT_TOLERANCE
from ..primal.preconditioner import SampledInverse
from ..problem import Problem, Solution
from ..variances import Evidence, Variances
from .centers import LEADING, SURVEY_CENTERS, GrowingCenters, most_in_memory
from .certificate import ALLOWED, Certificate
from .prior import has_draws
from .rounds import Rounds
from .variances import CertifiedWeights, low_rank_variances

_FEWEST_CENTERS = 1024  # if no more would pay, neither would trying
_FIRST_SHORTFALL = 1.2  # fits of flights and normal rows end with so many times the centres that they first expect
_USUAL_NOISE = 0.2  # errors over the yardstick: only labels that are all but exact have much less
_BOUND_PER_NOISE = 0.25  # a first guess: times the noise and the missed trace, over the damping and sqrt(n)
_BOUND_POWER = 0.9  # of what is left out, by which the bound falls
_FIRST_AIM = 5.0  # times the allowed bound
_AIM = 0.8  # of the allowed bound, for the centres' part: the solve's adds to it, and each estimate varies
_SOLVE_AIM = 0.5  # the same for the solve's part
_ROUGH_TOLERANCE = 2e-2  # for the solve on the leading centres: the others move the fit by about so much
_FIRST_TOLERANCE = 1e-3  # the same for the solve on those of the first aim
_TOLERANCE = 5e-5  # errors off the data are about ten times as large
_MOST_ROUNDS = 6


def most_centers(job: Job) -> int:
    """Up to how many centres a certified fit is worth trying, or 0."""
    by_time = _costs(job).most_centers() if has_draws(job.kernel) else 0
    most = by_time and min(by_time, most_in_memory(job.example.device))
    most = min(job.team.collect(most))
    return most if most >= _FEWEST_CENTERS else 0


def _costs(job: Job) -> CertifiedCosts:
    entry = partial(entry_cost, job.kernel, job.example)
    return CertifiedCosts(job.count, job.outputs * job.penalties, entry, job.example.device)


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
        self._grow(LEADING * self._damping)
        self._leading = len(self._centers or ())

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

    def evidence(self) -> Evidence:
        if self._centers is None:
            return super().evidence()
        return CertifiedWeights(len(self.matrix), self.matrix.intercept, self.matrix.weights)

    @cached_property
    def variances(self) -> Variances:
        return super().variances if self._centers is None else low_rank_variances(self._alone)

    @cached_property
    def _iterations(self) -> PreparedRows:
        return self.solver.otherwise.prepare(self.problem)

    def _attempt(
        self, centers: GrowingCenters, labels: Tensor, start: Tensor | None, callback: Callback | None
    ) -> RowFit:
        """The certified fit; or the last one tried, if the callback stopped it or the centres were given up."""
        rounds = Rounds(self.matrix, self.problem, labels, centers.basis, self._leading, self._sampled)
        if start is not None:
            rounds.move(self._weights_of(centers.basis, start).expand_as(rounds.beta))
        rounds.improve(_ROUGH_TOLERANCE, callback)
        of_centers = self._guess(centers, float((rounds.noise / rounds.dampings).max()))
        # The first aim is short of the last: its passes are cheaper, and its certificate shows how far there is to go.
        aim = _FIRST_AIM if of_centers > _AIM * ALLOWED else _AIM
        solve_aim = _SOLVE_AIM
        for _ in range(_MOST_ROUNDS):
            if not rounds.stopped and of_centers > aim * ALLOWED:
                goals = (self._goal(centers, of_centers, each) for each in (aim, _AIM))
                if not self._grow(*goals) or len(centers) == len(rounds.basis):
                    break
                rounds.extend(centers.basis)
            if not rounds.stopped and aim == _FIRST_AIM:
                rounds.improve(_FIRST_TOLERANCE, callback)
            elif not rounds.stopped:
                self._solve(centers, rounds, solve_aim * ALLOWED, callback)
            self._sampled = rounds.sampled
            if rounds.stopped:
                return self._result(centers, rounds, None)
            of_centers, bound = Certificate(self.matrix, centers, rounds).bounds()
            if bound <= ALLOWED and rounds.relative_residual <= DEFAULT_TOLERANCE:
                return self._result(centers, rounds, bound)
            if aim == _AIM and of_centers <= _AIM * ALLOWED:  # the two parts happen to add up
                solve_aim *= _SOLVE_AIM**2
            aim = _AIM
        self._give_up()
        return self._result(centers, rounds, None)

    def _solve(self, centers: GrowingCenters, rounds: Rounds, allowed: float, callback: Callback | None) -> None:
        """Iterate until the solve's part of the bound is at most ``allowed``, or for a few rounds."""
        tol = _TOLERANCE
        for _ in range(_MOST_ROUNDS):
            rounds.improve(tol, callback)
            excess = Certificate(self.matrix, centers, rounds).bound_of_solve() / allowed
            if rounds.stopped or (excess <= 1 and rounds.relative_residual <= DEFAULT_TOLERANCE):
                return
            tol = min(tol, _AIM * rounds.relative_residual / max(excess, 1))

    def _guess(self, centers: GrowingCenters, noise_over_damping: float) -> float:
        """Of the centres' bound, were the errors independent."""
        return _BOUND_PER_NOISE * centers.missed * noise_over_damping / math.sqrt(len(self.matrix))

    def _goal(self, centers: GrowingCenters, bound: float, aim: float = _AIM) -> float:
        """What the centres may leave out for ``aim`` times the allowed bound, if they now give this ``bound``."""
        return centers.left_out * (aim * ALLOWED / max(bound, 1e-100)) ** (1 / _BOUND_POWER)

    def _grow(self, goal: float, final_goal: float | None = None) -> bool:
        """Until at most ``goal`` is left out. Returns False, and gives the centres up, once they look too few to do.

        final_goal: that of the whole fit. Until the labels are known, it is that of usual ones.
        """
        centers, most = self._centers, self.solver.most_centers
        assert centers is not None
        with ExitStack() as stack:
            bar = None
            # A row errs by its remainder times its leverage, and both are about its remainder over the damping.
            for _ in centers.towards(goal, math.sqrt(goal * self._damping), most):
                if len(centers) < SURVEY_CENTERS:
                    continue
                needed = self._usual_need(centers, goal) if final_goal is None else centers.expected(final_goal)
                if needed > most:
                    return self._give_up()
                bar = stack.enter_context(self._bar(needed)) if bar is None else bar
                bar.update(len(centers) - bar.n)
        return len(centers) > 0 or self._give_up()

    def _usual_need(self, centers: GrowingCenters, goal: float) -> float:
        usual = self._goal(centers, self._guess(centers, _USUAL_NOISE / self._damping))
        return _FIRST_SHORTFALL * centers.expected(min(goal, usual))

    def _bar(self, centers: float) -> Any:
        """A progress bar that says how long a fit with so many centres takes."""
        job = Job.of(self.problem)
        seconds = expected_seconds(_costs(job).of_fit(centers), job.example.device, job.team.size)
        return progress_bar("certified fit", unit=" centres", seconds=seconds)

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
