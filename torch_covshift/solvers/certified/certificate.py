"""How far a fit on centres is from the exact one, measured with the true kernel.

With coefficients a that solve the system for the Nyström matrix N, the true system's residual is g = (K - N) a, and
the fit's error is the exact fit to the labels g. Smoothing shrinks, so on typical rows the error is at most the root
mean square of g. At other points it is estimated by fitting g on a sample, whose noise only raises the estimate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...operators import KernelOperator, build_operator
from ...runtime.randomness import random_stream
from ..dual.matrix import WeightedKernel
from ..precision import sum_dtype
from ..probes import column_median
from .centers import GrowingCenters, Sample, priority_sample
from .rounds import Rounds

ALLOWED = 1e-3

_SAMPLE = 4096  # rows at which g is computed: more than the directions that most such fits resolve
_STRETCHED_ROWS = 512
_STRETCHES = 1.5, 2.5  # the second is for the solve alone, as centres for so far out would cost several times as much
_MARGIN = 1.3  # the estimates at outlying rows and off the data vary by about so much from sample to sample


class Bound(NamedTuple):
    """Errors as `Probes` measure them: the worst of typical rows, outlying ones, points off the data and the target."""

    of_centers: float  # which more centres would lower
    of_solve: float  # which more iterations would lower

    @property
    def total(self) -> float:
        return math.hypot(*self)  # the two are independent


def measure(matrix: WeightedKernel, centers: GrowingCenters, rounds: Rounds) -> Bound:
    """The bound for the coefficients that follow from the errors of ``rounds``.

    If the solve alone is too far off, the centres' part is left at 0, as it is the costly one to find.
    """
    design, basis, yardstick = rounds.design, rounds.basis, rounds.yardstick
    outlying, outside, far = (
        build_operator(matrix.kernel, points, basis.centers, torch.float64) for points in _hard_points(matrix, centers)
    )

    def effect(rhs: Tensor, operators: list[KernelOperator]) -> Tensor:
        change = rounds.system.precondition(rhs, rounds.which)
        coefficients, offset = basis.expand(change), design.mean.T @ change
        sizes = torch.stack([(each.multiply(coefficients) - offset).square().mean(0).sqrt() for each in operators])
        return _MARGIN * design.relative_error(rounds.beta, change).maximum(sizes.amax(0) / yardstick)

    def largest(errors: Tensor) -> float:
        return float(design.agreed(errors).nan_to_num(0, torch.inf).max())  # constant labels give 0 / 0

    if (of_solve := largest(effect(rounds.residual, [outlying, outside, far]))) > ALLOWED:
        return Bound(0.0, of_solve)
    sample, coefficients = _sample(centers), rounds.weighted_errors / rounds.dampings
    x = matrix.x[sample.places]
    true_kernel = matrix.operator(sum_dtype(matrix.diagonal, coefficients, design.agreed(yardstick)), x, shared=True)
    on_sample = build_operator(matrix.kernel, x, basis.centers, torch.float64)
    residual = matrix.team.sum(true_kernel.multiply(coefficients, matrix.team))
    residual -= on_sample.multiply(basis.expand(design.rhs / rounds.dampings))
    weighted = sample.weights[:, None] * residual
    typical = ((weighted * residual).sum(0) / matrix.weights.sum()).sqrt() / yardstick
    elsewhere = effect(basis.mix(on_sample.T.multiply(weighted)) - design.mean * weighted.sum(0), [outlying, outside])
    return Bound(largest(typical.maximum(elsewhere)), of_solve)


def _hard_points(matrix: WeightedKernel, centers: GrowingCenters) -> list[Tensor]:
    """The most unusual rows; and typical rows moved away from the middle of the data, by each of `_STRETCHES`."""
    pool = centers.pool
    typical, _ = priority_sample(pool, pool.weights, _STRETCHED_ROWS, random_stream(0, "stretched rows"))
    rows = matrix.x[centers.agreed(typical.places)]
    middle = column_median(rows)
    return [matrix.x[centers.outliers], *(middle + stretch * (rows - middle) for stretch in _STRETCHES)]


def _sample(centers: GrowingCenters) -> Sample:
    """Rows by their share in the error: g grows as the root of the remainder, and unusual rows move a fit the most."""
    reach = centers.first_remainder.sqrt()
    importance = centers.pool.weights * centers.remainder.sqrt() * (reach + reach.mean())
    sample, _ = priority_sample(centers.pool, importance, _SAMPLE, random_stream(len(centers), "certificate"))
    return Sample(*map(centers.agreed, sample))
