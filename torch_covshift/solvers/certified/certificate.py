"""How far a fit on centres is from the exact one, measured with the true kernel.

With coefficients a that solve the system for the Nyström matrix N, the true system's residual is g = (K - N) a, and
the fit's error is the exact fit to the labels g. That is estimated by fitting g on a sample. The same fit with random
signs shows the sample's noise, for which the bound allows: on a narrow target, noise could hide the whole error.
"""

import math
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...operators import KernelOperator, build_operator
from ...runtime.randomness import normal, random_stream
from ..dual.matrix import WeightedKernel
from ..precision import FLOAT32_PREDICTION_ERROR, sum_dtype
from ..probes import column_median, spaced
from .centers import GrowingCenters, Sample, priority_sample
from .rounds import Rounds

ALLOWED = 1e-3

_SAMPLE = 4096  # rows at which g is computed: more than the directions that most such fits resolve
_TYPICAL_ROWS = 512
_TARGET_ROWS = 1024  # of each process
_STRETCHES = 1.0, 1.5, 2.5  # the last is for the solve alone, as centres for so far out would cost several times more
_REPLICATES = 8  # with random signs: they give the noise in one direction to a quarter
_STANDARD_ERRORS = 2.5
_PRECONDITIONER_NOISE = 0.7  # it errs as a fit to the sample would, but less, as its own sample is larger
_ROUNDING = 2 * FLOAT32_PREDICTION_ERROR  # of float32 predictions: that limit is itself checked on a few points only
_MARGIN = 1.2  # the preconditioner stands in for the inverse, and is off by about so much


class _Points(NamedTuple):
    x: Tensor  # (q, d)
    shares: Tensor  # (q,): in their mean square error

    @classmethod
    def evenly(cls, x: Tensor) -> Self:
        return cls(x, x.new_ones(len(x), dtype=torch.float64) / len(x))


class _Effect(NamedTuple):
    """On the predictions at the certificate's points."""

    estimate: Tensor  # (q, c)
    noise: Tensor  # (q, replicates, c): draws of the estimate's error


class Certificate:
    """For the present ``centers``, and the coefficients that follow from the errors of ``rounds`` as they improve.

    Each bound is the worst over typical rows, outlying ones, rows moved off the data and the target.
    """

    def __init__(self, matrix: WeightedKernel, centers: GrowingCenters, rounds: Rounds) -> None:
        self._matrix = matrix
        self._centers = centers
        self._rounds = rounds
        self._random = random_stream(len(centers), "certificate")
        sets = [*_hard_points(matrix, centers), _target(matrix, rounds.design.problem.target)]
        self._sizes = [len(each.x) for each in sets]
        self._points = torch.cat([each.x.double() for each in sets])
        self._roots = torch.cat([each.shares for each in sets]).sqrt()[:, None]
        self._on_points = rounds.design.operator(self._points, torch.float64)
        on_target = self._on_points.multiply(rounds.basis.expand(rounds.beta)).split(self._sizes)[-1]
        yardsticks = rounds.design.probes.yardsticks(rounds.design.probe_features @ rounds.beta, on_target)
        self._yardsticks = rounds.design.agreed(torch.stack(yardsticks))  # (2, c): away from the target, and on it

    def bounds(self) -> tuple[float, float]:
        """The centres' part, and the whole, which also allows for the rounding of predictions."""
        missed, unsolved = self._of_centers(), self._of_solve()
        whole = max(self._bound(missed, unsolved), self._bound(unsolved, far=True))
        return self._bound(missed), math.hypot(whole, _ROUNDING * (self._matrix.x.dtype == torch.float32))

    def bound_of_solve(self) -> float:
        """The solve's part, which takes no pass over the rows."""
        return self._bound(self._of_solve(), far=True)

    def _of_centers(self) -> _Effect:
        """The fit to g, which more centres would lower."""
        matrix, rounds = self._matrix, self._rounds
        coefficients = rounds.weighted_errors / rounds.dampings
        dtype = sum_dtype(matrix.diagonal, coefficients, self._yardsticks.amin(0))
        true_kernel = matrix.operator(dtype, matrix.x[self._sample.places], shared=True)
        residual = matrix.team.sum(true_kernel.multiply(coefficients, matrix.team))
        residual -= self._on_sample.multiply(rounds.basis.expand(rounds.error_sums / rounds.dampings))
        fits = self._fit(torch.cat([residual[:, None], self._scrambled(residual)], 1))
        return _Effect(fits[:, 0], fits[:, 1:])

    def _of_solve(self) -> _Effect:
        """What more iterations would take away."""
        rounds = self._rounds
        coefficients, offset = rounds.basis.expand(-rounds.missing), rounds.design.mean.T @ -rounds.missing
        estimate = self._on_points.multiply(coefficients) - offset
        if not self._sizes[-1]:  # over widely spread points, the preconditioner's errors only add to the estimate
            return _Effect(estimate, estimate.new_zeros(len(estimate), _REPLICATES, estimate.shape[1]))
        on_sample = self._on_sample.multiply(coefficients) - offset
        return _Effect(estimate, _PRECONDITIONER_NOISE * self._fit(self._scrambled(on_sample)))

    def _bound(self, *effects: _Effect, far: bool = False) -> float:
        """On their sum, relative as in `Probes`. ``far`` adds the last of the stretches."""
        estimate, noise = (sum(parts[1:], parts[0]) for parts in zip(*effects))
        estimates, noises = (
            (estimate * self._roots).split(self._sizes),
            (noise * self._roots[:, None]).split(self._sizes),
        )
        *elsewhere, farthest, on_target = map(_upper_size, estimates, noises)
        sizes = torch.stack([*elsewhere, farthest] if far else elsewhere).amax(0)
        errors = _MARGIN * torch.stack([sizes, on_target]) / self._yardsticks
        return float(self._rounds.design.agreed(errors).nan_to_num(0, torch.inf).max())  # constant labels give 0 / 0

    @cached_property
    def _sample(self) -> Sample:
        return self._centers.fresh_sample(_SAMPLE, self._influence, self._random)

    @cached_property
    def _on_sample(self) -> KernelOperator:
        return self._rounds.design.operator(self._matrix.x[self._sample.places], torch.float64)

    def _influence(self, x: Tensor) -> Tensor:
        """(s,): how far a label at each row moves random sums of the points' predictions, by the leading features."""
        sampled, (elsewhere, on_target) = self._rounds.system.sampled, self._yardsticks
        design, least = sampled.design, self._rounds.which[self._rounds.dampings.argmin()]
        parts = (normal((len(self._points), _REPLICATES), self._random, x.device) * self._roots).split(self._sizes)
        scales = [*[1.0] * (len(parts) - 2), 0.0, float((elsewhere / on_target).nan_to_num(1).max())]
        mixtures = torch.cat([part * scale for part, scale in zip(parts, scales)])
        sums = design.basis.mix(design.operator(self._points, torch.float64).T.multiply(mixtures))
        beta = sampled.inverse.solve(sums - design.mean * mixtures.sum(0), least.expand(_REPLICATES))
        values = design.operator(x, torch.float64).multiply(design.basis.expand(beta))
        return (values - design.mean.T @ beta).norm(dim=1)

    def _scrambled(self, labels: Tensor) -> Tensor:
        """(s, c) to (s, replicates, c), with the variance that sampling gives each row's term in a sum."""
        chances = self._matrix.weights[self._sample.places] / self._sample.weights
        signs = normal((len(labels), _REPLICATES), self._random, labels.device).sign()
        return (signs * (1 - chances[:, None]).clamp_min(0).sqrt())[:, :, None] * labels[:, None]

    def _fit(self, labels: Tensor) -> Tensor:
        """(s, r, c) to (q, r, c): about the exact fits, at the points, to labels that are known on the sample."""
        rounds, shape = self._rounds, labels.shape[1:]
        weighted = self._sample.weights[:, None] * labels.flatten(1)
        total, mean, dampings = weighted.sum(0), rounds.design.mean, rounds.dampings.repeat(shape[0])
        sums = rounds.basis.mix(self._on_sample.T.multiply(weighted))
        beta = rounds.system.precondition(sums - mean * total, rounds.which.repeat(shape[0]))
        intercepts = total * self._matrix.centring.mean_variance - mean.T @ beta
        # Beyond the centres' span only the damping resists, and the fit is (K - N) W labels / damping.
        fits = self._on_points.multiply(rounds.basis.expand(beta - sums / dampings))
        true_kernel = build_operator(
            rounds.basis.kernel, self._points, self._matrix.x[self._sample.places], torch.float64
        )
        return (fits + true_kernel.multiply(weighted / dampings) + intercepts).unflatten(1, shape)


def _upper_size(estimate: Tensor, noise: Tensor) -> Tensor:
    """(c,): what the norm of the truth is very likely below, given an effect on one set of points.

    Only the noise along the truth can hide it, and that has at most the variance sqrt(trace(covariance^2)). The rest of
    the noise adds to the estimate's square.
    """
    draws = noise.shape[1]
    scale = noise.abs().sum((0, 1)).clamp_min(1e-300)  # keeps fourth powers within range
    products = torch.einsum("qrc,qsc->crs", noise / scale, noise / scale)
    squares = products.diagonal(dim1=1, dim2=2)
    pairs = (products.square().sum((1, 2)) - squares.square().sum(1)).clamp_min(0) / (draws * (draws - 1))
    along, total = pairs.sqrt() * scale**2, squares.mean(1) * scale**2
    seen = estimate.square().sum(0)
    return seen.sqrt().maximum((seen - total + along).clamp_min(0).sqrt() + _STANDARD_ERRORS * along.sqrt())


def _hard_points(matrix: WeightedKernel, centers: GrowingCenters) -> list[_Points]:
    """The most unusual rows; and rows that stand for all, moved away from the middle by each of `_STRETCHES`."""
    pool, outliers = centers.pool, matrix.x[centers.outliers]
    # Half are drawn for their remainder, as a few badly served rows can hold most of the mean square error.
    importance = pool.weights * (1 + (centers.remainder * matrix.weights.sum() / centers.missed).nan_to_num(0, 0))
    typical, _ = priority_sample(pool, importance, _TYPICAL_ROWS, random_stream(0, "stretched rows"))
    rows, weights = matrix.x[centers.agreed(typical.places)], centers.agreed(typical.weights)
    middle = column_median(rows)
    stretched = (_Points(middle + stretch * (rows - middle), weights / weights.sum()) for stretch in _STRETCHES)
    return [_Points.evenly(outliers), *stretched]


def _target(matrix: WeightedKernel, target: Tensor | None) -> _Points:
    if target is None:
        return _Points.evenly(matrix.x[:0])
    return _Points.evenly(matrix.team.gather(target[spaced(len(target), _TARGET_ROWS, target.device)].double()))
