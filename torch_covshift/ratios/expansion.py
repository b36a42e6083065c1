"""What uLSIF, KLIEP and KMM share: a ratio that is linear in Gaussian basis functions, tuned by cross-validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from ..features.base import Basis
from ..inputs import positive_integer, positive_number
from ..kernels import RBF
from ..linalg.blas import gram
from ..runtime.randomness import random_stream, shuffled
from ..state import frozen_copy, saved_as
from .base import Function, Ratio
from .marginals import FALSE_ALARMS, marginal_tests
from .samples import FOLDS, Sample, Samples, blocks
from .truncation import truncation_level

_LENGTHSCALES = tuple(2 ** (1 - step / 1.5) for step in range(8))  # times the typical distance between rows
_IGNORED = 1e9  # the lengthscale of a feature that takes no part


@saved_as("Expansion")
@dataclass(frozen=True)
class Expansion:
    """clamp(c_0 + basis(u) @ c_1:, 0, bound)."""

    basis: Basis
    coefficients: Tensor
    bound: float

    def __call__(self, u: Tensor) -> Tensor:
        return (self.coefficients[0] + self.basis(u) @ self.coefficients[1:]).clamp(0, self.bound)


@dataclass(frozen=True)
class Folded:
    """One sample's values of the constant and the basis functions, a row each."""

    columns: Tensor  # (rows, k)
    fold: Tensor  # (rows,), where FOLDS marks a row that is never held out
    weights: Tensor  # (rows,)

    @cached_property
    def parts(self) -> list[tuple[Tensor, Tensor]]:
        """The row numbers and the columns of each fold."""
        indices = [(self.fold == number).nonzero()[:, 0] for number in range(FOLDS + 1)]
        return [(index, self.columns.index_select(0, index)) for index in indices]

    def moments(self, second: bool = False) -> Tensor:
        """(FOLDS + 1, k[, k]): the weighted mean row, or outer product, without each fold and lastly over all rows."""
        if second:
            sums = torch.stack([gram((part * self.weights[index, None].sqrt()).T) for index, part in self.parts])
        else:
            sums = torch.stack([self.weights[index] @ part for index, part in self.parts])
        kept = sums.sum(0) - torch.cat([sums[:-1], torch.zeros_like(sums[:1])])
        return kept / (kept[:, :1, :1] if second else kept[:, :1])

    def held_out(self, coefficients: Tensor) -> Tensor:
        """(rows, c): each row's value under the (FOLDS + 1, k, c) coefficients that were fitted without it."""
        values = self.columns.new_empty(len(self.fold), coefficients.shape[2])
        for (index, part), fitted in zip(self.parts, coefficients):
            values[index] = part @ fitted
        return values


class KernelRatio(Ratio):
    """Tries each lengthscale and penalty on some of the rows, then fits the best to all of them."""

    bound = math.inf
    penalties: Sequence[float] = (1e3, *(5.0**-step for step in range(1, 8)))  # the first gives a constant
    tuning_rows = 10_000  # of each sample

    def __init__(self, lengthscale: float | None, penalty: float | None, num_centers: int, seed: int) -> None:
        super().__init__(seed)
        self.lengthscale = None if lengthscale is None else positive_number(lengthscale, "lengthscale")
        self.penalty = None if penalty is None else positive_number(penalty, "penalty")
        self.num_centers = positive_integer(num_centers, "num_centers")

    def estimate(self, samples: Samples) -> tuple[Function, Tensor]:
        samples.require(2 * FOLDS, type(self).__name__)
        few = samples.at_most(self.tuning_rows, self.seed)
        basis, penalty = self._tune(few)
        return self.finish(basis, *self._folded(samples, basis), penalty)

    def basis(self, kernel: RBF, centers: Tensor, source: Tensor) -> Basis:
        """The functions, from rows of the target and of the source in common units."""
        return Basis(kernel, centers, torch.ones_like(centers[:, 0]))

    def solve(self, source: Folded, target: Folded, penalties: Sequence[float]) -> Tensor:
        """(FOLDS + 1, k, len(penalties)): the coefficients without each fold, and lastly from all rows."""
        raise NotImplementedError

    def losses(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The terms of each sample's ratios whose two means add up to the loss."""
        return squared_losses(source, target)

    def finish(self, basis: Basis, source: Folded, target: Folded, penalty: float) -> tuple[Function, Tensor]:
        coefficients = self.solve(source, target, [penalty])
        function = Expansion(basis, coefficients[-1, :, 0].clone(), self.bound)
        return function, source.held_out(coefficients)[:, 0].clamp(0, self.bound)

    def _tune(self, samples: Samples) -> tuple[Basis, float]:
        centers = samples.units(samples.target.rows[self._center_rows(samples.target)])
        others = samples.units(samples.at_most(self.num_centers, self.seed).source.rows)
        lengthscales = _candidate_lengthscales(samples) if self.lengthscale is None else [self.lengthscale]
        penalties = self.penalties if self.penalty is None else [self.penalty]
        bases = [self.basis(frozen_copy(RBF(length), centers.device), centers, others) for length in lengthscales]
        scores = torch.stack([self._scores(samples, basis, penalties) for basis in bases])
        best = int(scores.nan_to_num(math.inf).argmin())
        return bases[best // len(penalties)], penalties[best % len(penalties)]

    def _scores(self, samples: Samples, basis: Basis, penalties: Sequence[float]) -> Tensor:
        """The held-out loss plus a margin of standard errors, because a spiky ratio can have a low loss by luck."""
        source, target = self._folded(samples, basis)
        coefficients = self.solve(source, target, penalties)
        tested = (target.fold < FOLDS).nonzero()[:, 0]
        ratios = source.held_out(coefficients), target.held_out(coefficients)[tested]
        held = replace(samples, target=samples.target.take(tested))
        terms = self.losses(*(part.clamp(0, self.bound) for part in ratios))
        loss = held.source.mean(terms[0]) + held.target.mean(terms[1])
        variance = held.source.variance_of_mean(terms[0]) + held.target.variance_of_mean(terms[1])
        return loss + math.hypot(1, held.caution - 1) * variance.sqrt()

    def _center_rows(self, target: Sample) -> Tensor:
        """Random rows, from at most half of the groups."""
        random = random_stream(self.seed, "centers")
        order = shuffled(len(target), random, target.rows.device)
        if target.groups is None:
            return order[: min(self.num_centers, len(target) // 2)]
        return order[target.places(random)[order] < target.group_count // 2][: self.num_centers]

    def _folded(self, samples: Samples, basis: Basis) -> tuple[Folded, Folded]:
        random = random_stream(self.seed, "folds")
        parts = []
        for sample in samples:
            columns = sample.weights.new_ones(len(sample), 1 + len(basis))
            width = sample.rows.shape[1] + len(basis)
            for part, out in zip(blocks(sample.rows, width), blocks(columns, width)):
                out[:, 1:] = basis(samples.units(part))
            parts.append(Folded(columns, sample.places(random) % FOLDS, sample.weights))
        # A narrow basis would fit its own centres, and their groups, for free.
        codes = samples.target.codes
        parts[1].fold.masked_fill_(torch.isin(codes, codes[self._center_rows(samples.target)]), FOLDS)
        return parts[0], parts[1]


def _candidate_lengthscales(samples: Samples) -> list[Tensor]:
    """A range over all features, and one over those that shifted, which many idle features would otherwise drown."""
    live, shifted = samples.units.gain > 0, marginal_tests(samples)[1] * len(samples.roles) < FALSE_ALARMS

    def grid(subset: Tensor) -> list[Tensor]:
        columns = max(1, len(samples.owners[subset].unique()))  # the indicators of a category count as one
        distance = torch.full_like(samples.units.gain, math.sqrt(2 * columns)).where(subset, _IGNORED)
        return [distance * factor for factor in _LENGTHSCALES]

    return grid(live)[1::2] + grid(shifted) if 0 < 2 * int(shifted.sum()) <= int(live.sum()) else grid(live)


def squared_losses(source: Tensor, target: Tensor, alpha: float = 0.0) -> tuple[Tensor, Tensor]:
    """(1 - alpha) r^2 / 2 and alpha r^2 / 2 - r, continued above r = sqrt(n) as the Kullback-Leibler loss.

    The true ratio is still the best, but a spike between the source rows cannot gain in proportion to its height.
    """
    level = truncation_level(len(source))
    source_square, target_square = (huber_loss(r, torch.zeros_like(r), "none", level) for r in (source, target))
    gain = target.clamp_max(level) + level * (target / level).clamp_min(1).log()
    return (1 - alpha) * source_square, alpha * target_square - gain


def ridge_coefficients(second: Tensor, first: Tensor, penalties: Sequence[float]) -> Tensor:
    """(f, k, len(penalties)): (H + penalty I)^-1 h for H (f, k, k) and h (f, k), with no penalty on the constant."""
    solutions = []
    for penalty in penalties:
        matrix = second.clone()
        matrix.diagonal(0, 1, 2)[:, 1:] += max(penalty, 1e-12)
        solutions.append(torch.cholesky_solve(first[:, :, None], torch.linalg.cholesky(matrix)))
    return torch.cat(solutions, 2)
