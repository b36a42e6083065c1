"""Centres that grow where the earlier ones miss the most: randomly pivoted Cholesky, without its n x m factor."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...features.base import Basis
from ...linalg.blas import gram, lower_matmul, matmul, matmul_lower
from ...linalg.pivoted_cholesky import greedy_cholesky, tapered
from ...operators import KernelOperator, build_operator
from ...runtime.randomness import exponential, random_stream
from ..dual.matrix import WeightedKernel
from ..precision import sum_dtype
from .prior import DRAWS, prior_draws

_FIRST_POOL = 8192  # rows, drawn by weight: enough to tell within a few hundred centres whether the rank is low
_ROWS_PER_POOL_ROW = 12
_LEAST_POOL, _LARGEST_POOL = 2**14, 2**17
_EVEN_SHARE = 0.3  # of the pool's importance, which keeps rows in it that the first centres serve well
_FALL_BETWEEN_SURVEYS = 4  # of the remainder: after less, a new pool would be much like the last
_SURVEY_ROUNDING = 1.0  # of a typical miss: only rows that miss far more have to be found
_TINY = 1e-300  # keeps a pool where the centres miss nothing at all
_OUTLIERS = 256
_STRIP_ROWS = 2**19  # at a time, in the pass over all rows
_FIRST_STEP, _LARGEST_STEP = 128, 1024
_GROWTH = 0.5
_CANDIDATES = 1.25  # for each new centre, as some turn out to be near-copies of others
_LEAST_NEW_SHARE = 1e-2  # of a candidate's remainder, which the step's other centres must leave for it to be taken
_SMALLEST_PIVOT = 1e-9  # of k(x, x): the inverse factor's rounding would pass for a smaller remainder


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
    first_remainder: Tensor  # when the pool was drawn: it says how unusual a row is, even once that is a centre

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
        self._stale = False
        first, _ = priority_sample(self._everyone, matrix.weights, _FIRST_POOL, self._random)
        self._origin = matrix.x[first.places[:1]]
        self._use(first)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def basis(self) -> Basis:
        return Basis(self._matrix.kernel, self._matrix.x[self.places], self._inverse.T)

    @property
    def left_out(self) -> float:
        """About the largest eigenvalue of S K S that the centres leave out: the mean of what the newest took away."""
        return self.history[-1][1] if self.history and not self._stale else math.inf

    def grow(self, limit: int) -> bool:
        """Add centres, up to ``limit`` in all. Returns whether there were any to add."""
        size = min(limit - len(self), _LARGEST_STEP, max(_FIRST_STEP, round(_GROWTH * len(self))))
        if size <= 0:
            return False
        before, count = float(self.pool.weights @ self.remainder), len(self)
        _, picks = priority_sample(
            self.pool, self.pool.weights * self.remainder, round(_CANDIDATES * size), self._random
        )
        picks = self._extend(self.agreed(picks), size)
        self._draws_at_centers = torch.cat([self._draws_at_centers, self._draws[picks]])
        if len(picks):
            self._misses -= self._expansion(self._matrix.x[self.pool.places], self._interpolation(first=count))
            self._misses[picks] = 0
            self.remainder = self._misses.square().mean(1)
        gain = max(0.0, before - float(self.pool.weights @ self.remainder))
        self.history.append((len(self), self._matrix.team.collect(gain / size)[0]))
        self._stale = False
        return len(picks) > 0

    def may_overlook(self, eigenvalue: float) -> bool:
        """Whether a row outside the pool could by itself leave out an eigenvalue so large, and a survey would tell."""
        missed = float(self.pool.weights @ self.remainder)
        overlooked = self._overlooked > eigenvalue and missed < self._missed_at_survey / _FALL_BETWEEN_SURVEYS
        return self._matrix.team.collect(overlooked)[0]

    def survey(self) -> None:
        """Look at every row, and make a new pool that holds those which the centres serve worst."""
        matrix, remainders, coefficients = self._matrix, [], self._interpolation()
        typical_miss = (self.pool.weights @ self.remainder / matrix.weights.sum()).sqrt()
        dtype = sum_dtype(matrix.diagonal[self.places], coefficients, typical_miss, _SURVEY_ROUNDING)
        for x in matrix.x[matrix.own].split(_STRIP_ROWS):
            misses = prior_draws(matrix.kernel, x, self._origin, dtype) - self._expansion(x, coefficients, dtype)
            remainders.append(misses.square().mean(1).nan_to_num(0))
        missed = matrix.weights * matrix.team.join(torch.cat(remainders), len(matrix))
        importance = missed + _EVEN_SHARE * missed.sum() / matrix.weights.sum() * matrix.weights
        size = min(_LARGEST_POOL, max(_LEAST_POOL, len(matrix) // _ROWS_PER_POOL_ROW))
        self._use(priority_sample(self._everyone, importance + _TINY * matrix.weights, size, self._random)[0])
        self._missed_at_survey = float(missed.sum())
        self._overlooked = 0.0 if len(matrix) <= size else float(importance.sum()) / size
        self._stale = True  # the rows now found may hide far larger eigenvalues
        if self.outliers is None:  # later, the most unusual rows are centres, and have no remainder
            self.outliers = self.pool.places[self.remainder.topk(min(_OUTLIERS, len(self.remainder))).indices]

    def _use(self, pool: Sample) -> None:
        self.pool = Sample(*map(self.agreed, pool))
        x = self._matrix.x[self.pool.places]
        self._draws = prior_draws(self._matrix.kernel, x, self._origin, torch.float64)
        self._misses = self._draws - self._expansion(x, self._interpolation()) if len(self) else self._draws.clone()
        self.remainder = self._misses.square().mean(1)
        self.first_remainder = self.remainder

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
