"""Centres that grow where the earlier ones miss the most: randomly pivoted Cholesky, without its n x m factor."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...features.base import Basis
from ...linalg.blas import gram, lower_matmul, matmul, matmul_lower
from ...linalg.pivoted_cholesky import greedy_cholesky, tapered
from ...operators import KernelOperator, build_operator
from ...runtime.memory import free_bytes
from ...runtime.randomness import exponential, random_stream
from ..dual.matrix import WeightedKernel
from ..precision import sum_dtype
from .prior import DRAWS, prior_draws

LEADING = 0.8  # of the damping: once no larger eigenvalue is left out, further features need no preconditioner
SURVEY_CENTERS = 384  # by then it shows how fast the eigenvalues fall, and which rows are unusual

_FIRST_POOL = 8192  # rows, drawn by weight: enough to tell within a few hundred centres whether the rank is low
_ROWS_PER_POOL_ROW = 12
_LEAST_POOL, _LARGEST_POOL = 2**14, 2**17
_EVEN_SHARE = 0.3  # of the pool's importance, which keeps rows in it that the first centres serve well
_FALL_BETWEEN_SURVEYS = 4  # of the remainder: after less, a new pool would be much like the last
_SURVEY_ROUNDING = 1.0  # of a typical miss: only rows that miss far more have to be found
_TINY = 1e-300  # keeps a pool where the centres miss nothing at all
_OVERLOOKED = 0.5  # of the heaviest remainder allowed: a row that is so heavy should be in the pool
_OUTLIERS = 256
_EXACT_ROWS = 512
_FIRST_STAGE = 4  # rows whose remainder is computed, for each one of a fresh sample
_STRIP_ROWS = 2**19  # at a time, in the pass over all rows
_FIRST_STEP, _LARGEST_STEP = 128, 1024
_GROWTH, _LEAST_GROWTH = 0.5, 0.04  # of the number of centres, in one step
_STEEPENING = 1.5  # added to the power by which the eigenvalues fall, as a smooth kernel's keeps growing
_TRACE_POWER = 3.5  # of the number of centres, by which the trace that they miss usually falls
_GREEDY_SHARE = 0.12  # of a step: greedy choices alone serve typical rows twice as badly as random ones
_CANDIDATES = 1.1  # for each new centre, as some turn out to be near-copies of others
_LEAST_NEW_SHARE = 1e-2  # of a candidate's remainder, which the step's other centres must leave for it to be taken
_SMALLEST_PIVOT = 1e-9  # of k(x, x): the inverse factor's rounding would pass for a smaller remainder
_BYTES_PER_PAIR = 40  # of centres: the inverse factor twice while it grows, and a margin


def most_in_memory(device: torch.device) -> int:
    return math.isqrt(free_bytes(device) // _BYTES_PER_PAIR)


class Sample(NamedTuple):
    places: Tensor  # (s,): the numbers of the rows
    weights: Tensor  # (s,): under which their sums stand for those over all rows


def priority_sample(rows: Sample, importance: Tensor, size: int, random: np.random.Generator) -> tuple[Sample, Tensor]:
    """Up to ``size`` of the rows, with chances that follow their ``importance``; and where they stood among them."""
    priority = importance / exponential(len(importance), random, importance.device)
    highest, picks = priority.topk(min(size + 1, int(importance.count_nonzero())))
    if len(picks) <= size:
        return Sample(rows.places[picks], rows.weights[picks]), picks
    picks = picks[:size]
    chances = -torch.expm1(-importance[picks] / highest[size])
    return Sample(rows.places[picks], rows.weights[picks] / chances), picks


class GrowingCenters:
    """The centres, and what they miss of k(x, x) on a pool of rows that stands for all.

    That remainder is estimated by how badly the centres interpolate a few random functions from the kernel's prior.
    """

    pool: Sample
    remainder: Tensor  # (pool,)
    surveyed: Tensor  # (n,): every row's remainder at the last survey, which says how unusual it is

    def __init__(self, matrix: WeightedKernel) -> None:
        self._matrix = matrix
        self._random = random_stream(0, "centres")
        self._everyone = Sample(torch.arange(len(matrix), device=matrix.x.device), matrix.weights)
        self.places = self._everyone.places[:0]
        self._inverse = matrix.weights.new_zeros(0, 0)  # of the Cholesky factor of the centres' matrix
        self._draws_at_centers = matrix.weights.new_zeros(0, DRAWS)
        self.history: list[tuple[int, float]] = []  # numbers of centres, with the `left_out` of each
        self.outliers: Tensor | None = None  # the numbers of the most unusual rows, from the first survey
        self._missed_at_survey = math.inf
        self._overlooked = math.inf  # the weighted remainder below which a row may be missing from the pool
        first, _ = priority_sample(self._everyone, matrix.weights, _FIRST_POOL, self._random)
        self._origin = matrix.x[first.places[:1]]
        self._use(first)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def basis(self) -> Basis:
        return Basis(self._matrix.kernel, self._matrix.x[self.places], self._inverse.T)

    @property
    def missed(self) -> float:
        """The trace of S K S that the centres leave out."""
        return self._matrix.team.collect(float(self.pool.weights @ self.remainder))[0]

    @property
    def left_out(self) -> float:
        """About the largest eigenvalue of S K S that the centres leave out: what one more would take off `missed`."""
        return _TRACE_POWER * self.missed / len(self) if len(self) else math.inf

    @property
    def heaviest(self) -> float:
        """The largest weighted remainder of a row in the pool. A few unusual rows hardly show in `missed`."""
        return self._matrix.team.collect(float(self._weighted_remainder.max()))[0]

    @property
    def _weighted_remainder(self) -> Tensor:
        return self._matrix.weights[self.pool.places] * self.remainder

    def expected(self, goal: float) -> float:
        """An optimistic guess at the number of centres whose `left_out` is ``goal``, from the last steps."""
        count, left_out = len(self), self.left_out
        if left_out <= goal or not count:
            return count
        # The steepest of them, as rows that a survey has just found make the eigenvalues rise for a step or two.
        powers = [
            math.log(before / after) / math.log(more / fewer)
            for (fewer, before), (more, after) in pairwise(self.history[-4:])
            if more > fewer > 0 and min(before, after) > 0
        ]
        return count * (left_out / max(goal, _TINY)) ** (1 / (max([0.0, *powers]) + _STEEPENING))

    def towards(self, goal: float, heaviest: float, limit: int) -> Iterator[None]:
        """Grow, yielding after each step, until at most ``goal`` is left out or there are ``limit`` centres.

        heaviest: the largest weighted remainder that a row may keep. Surveys find such rows outside the pool.
        """
        grown = True
        while True:
            done = not grown or (self.left_out <= goal and self.heaviest <= heaviest)
            first_due = self.outliers is None and (done or len(self) >= SURVEY_CENTERS)
            if first_due or (done and self._may_overlook(_OVERLOOKED * heaviest)):
                self.survey()
            elif done:
                return
            grown = self.grow(goal, limit)
            yield

    def grow(self, goal: float, limit: int) -> bool:
        """Add centres towards a `left_out` of ``goal``, up to ``limit`` in all. Returns whether there were any."""
        count = len(self)
        wanted = min(_GROWTH * count, max(_LEAST_GROWTH * count, self.expected(goal) * (1 + _LEAST_GROWTH) - count))
        size = min(limit - count, _LARGEST_STEP, max(_FIRST_STEP, round(wanted)))
        if size <= 0:
            return False
        # A row that stands alone would wait long for its turn, so the heaviest come first.
        importance = self.pool.weights * self.remainder
        heaviest = self._weighted_remainder.topk(min(len(importance), round(_GREEDY_SHARE * size))).indices
        importance[heaviest] *= len(importance)
        _, picks = priority_sample(self.pool, importance, round(_CANDIDATES * size), self._random)
        picks = self._extend(self.agreed(picks), size)
        self._draws_at_centers = torch.cat([self._draws_at_centers, self._draws[picks]])
        if len(picks):
            self._misses -= self._expansion(self._matrix.x[self.pool.places], self._interpolation(first=count))
            self._misses[picks] = 0
            self.remainder = self._misses.square().mean(1)
        self.history.append((len(self), self.left_out))
        return len(picks) > 0

    def _may_overlook(self, eigenvalue: float) -> bool:
        """Whether a row outside the pool could by itself leave out an eigenvalue so large, and a survey would tell."""
        overlooked = self.missed < self._missed_at_survey / _FALL_BETWEEN_SURVEYS and self._overlooked > eigenvalue
        return self._matrix.team.collect(overlooked)[0]

    def survey(self) -> None:
        """Look at every row, and make a new pool that holds those which the centres serve worst."""
        matrix = self._matrix
        self.surveyed = matrix.team.join(self._remainders(matrix.x[matrix.own]), len(matrix))
        missed = matrix.weights * self.surveyed
        importance = missed + _EVEN_SHARE * missed.sum() / matrix.weights.sum() * matrix.weights
        size = min(_LARGEST_POOL, max(_LEAST_POOL, len(matrix) // _ROWS_PER_POOL_ROW))
        self._use(priority_sample(self._everyone, importance + _TINY * matrix.weights, size, self._random)[0])
        self._missed_at_survey = float(missed.sum())
        self._overlooked = 0.0 if len(matrix) <= size else float(importance.sum()) / size
        if self.outliers is None:  # later, the most unusual rows are centres, and have no remainder
            self.outliers = self.pool.places[self.remainder.topk(min(_OUTLIERS, len(self.remainder))).indices]

    def exact_left_out(self) -> float:
        """`left_out` by the kernel itself, on a few rows. The draws lack the rarest frequencies of a Matern kernel."""
        rows = self.fresh_sample(_EXACT_ROWS, lambda x: self.remainder.new_ones(len(x)), self._random)
        x, matrix = self._matrix.x[rows.places], self._matrix
        remainders = matrix.diagonal[rows.places] - self.basis.block(x, torch.float64).square().sum(0)
        return _TRACE_POWER * float(rows.weights @ remainders) / len(self)

    def fresh_sample(self, size: int, influence: Callable[[Tensor], Tensor], random: np.random.Generator) -> Sample:
        """Rows by their share in a fit's error: the root of their remainder, times the ``influence`` (s,) of x (s, d).

        They are not from the pool, on which the centres were chosen and so do better than on other rows.
        """
        weights, reach = self._matrix.weights, self.surveyed.sqrt()
        importance = weights * ((reach + weights @ reach / weights.sum()).square() + _TINY)
        rows, _ = priority_sample(self._everyone, importance.index_fill(0, self.places, 0), _FIRST_STAGE * size, random)
        rows = Sample(*map(self.agreed, rows))
        x, importance = self._matrix.x[rows.places], rows.weights
        for factor in (self._remainders(x).sqrt(), influence(x)):  # both are rough, so no row is left out for either
            importance = importance * (factor / (rows.weights @ factor / weights.sum())).nan_to_num(0).add(_EVEN_SHARE)
        return Sample(*map(self.agreed, priority_sample(rows, importance, size, random)[0]))

    def _remainders(self, x: Tensor) -> Tensor:
        matrix, remainders, coefficients = self._matrix, [], self._interpolation()
        typical_miss = (self.pool.weights @ self.remainder / matrix.weights.sum()).sqrt()
        dtype = sum_dtype(matrix.diagonal[self.places], coefficients, typical_miss, _SURVEY_ROUNDING)
        for rows in x.split(_STRIP_ROWS):
            misses = prior_draws(matrix.kernel, rows, self._origin, dtype) - self._expansion(rows, coefficients, dtype)
            remainders.append(misses.square().mean(1).nan_to_num(0))
        return torch.cat(remainders)

    def _use(self, pool: Sample) -> None:
        self.pool = Sample(*map(self.agreed, pool))
        x = self._matrix.x[self.pool.places]
        self._draws = prior_draws(self._matrix.kernel, x, self._origin, torch.float64)
        self._misses = self._draws - self._expansion(x, self._interpolation()) if len(self) else self._draws.clone()
        self.remainder = self._misses.square().mean(1)

    def _interpolation(self, first: int = 0) -> Tensor:
        """The centres' coefficients for what the features from number ``first`` on add to the draws' interpolants."""
        inverse = self._inverse[first:]
        return matmul(matmul(inverse, self._draws_at_centers).T, inverse).T

    def _expansion(self, x: Tensor, coefficients: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self._operator(x, self._matrix.x[self.places], dtype).multiply(coefficients)

    def _extend(self, picks: Tensor, size: int) -> Tensor:
        """Make centres of up to ``size`` of these rows of the pool, and return those."""
        x, count = self._matrix.x[self.pool.places[picks]], len(self)
        core = self._operator(x, x, torch.float64).block()
        known = (
            lower_matmul(self._inverse, self._operator(self._matrix.x[self.places], x, torch.float64).block())
            if count
            else core[:0]
        )
        floor = _SMALLEST_PIVOT * core.diagonal()
        core = core - gram(known.T)
        # On a unit diagonal, the greedy order drops near-copies of other candidates and keeps the draw's fairness.
        spread = tapered(core.diagonal().maximum(floor / _LEAST_NEW_SHARE).sqrt())
        chosen, lower = (
            greedy_cholesky(core / spread / spread[:, None], _LEAST_NEW_SHARE, size) if len(x) else (picks, core)
        )
        chosen, lower = self.agreed(chosen), self.agreed(lower)
        corner = torch.linalg.solve_triangular(lower, torch.diag(1 / spread[chosen]), upper=False)
        inverse = self._inverse.new_zeros(count + len(chosen), count + len(chosen))
        inverse[:count, :count], inverse[count:, count:] = self._inverse, corner
        inverse[count:, :count] = -matmul_lower(matmul(corner, known[:, chosen].T), self._inverse)
        self._inverse = inverse
        self.places = torch.cat([self.places, self.pool.places[picks[chosen]]])
        return picks[chosen]

    def _operator(self, x: Tensor, z: Tensor, dtype: torch.dtype) -> KernelOperator:
        return build_operator(self._matrix.kernel, x, z, dtype)

    def agreed(self, values: Tensor) -> Tensor:
        """The first process's, as others with different hardware may round, and so choose, differently."""
        team = self._matrix.team
        width = team.collect(values.shape[1:])[0]
        return team.gather(values if team.process == 0 else values.new_zeros(0, *width))
