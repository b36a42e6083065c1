"""Variances of an exact fit whose matrix has low numerical rank, in time linear in the rows.

They are those of a fit on centres that leave out nothing near the damping, plus what the centres miss of k(z, z). The
features' matrix comes from samples of the rows, drawn by leverage. The leading features hold most of a variance, and
get a sample whose size follows from its measured noise. What further features add is small, and takes fewer rows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...rows import as_rows
from ...runtime.progress import progress_bar
from ...state import saved_as
from .. import costs
from ..dual.base import RowWeights
from ..dual.matrix import WeightedKernel
from ..dual.variances import row_variances
from ..precision import variance_feature_dtype
from ..primal.design import Design
from ..primal.equations import Moments
from ..primal.preconditioner import SAMPLE_PER_FEATURE, SampledInverse
from ..primal.variances import FeatureVariances
from ..problem import Problem, Solution
from ..variances import Variances
from .centers import LEADING, GrowingCenters, most_in_memory

# scripts/benchmark_variance.py measures the errors and times that follow from these.
_LEVELS = LEADING, 0.1, 0.012  # of the damping, for the largest eigenvalue that each level's centres leave out
_FINE_LEVEL, _FEW_CENTERS = 1e-3, 1500  # so few cost little, and the last level then goes further
_MOST_EXCESS = 2  # times the last level, by the exact remainder: the centres do best on the rows they were chosen from
_CHECKS = 4
_HEAVIEST = 3  # times that, for a single row's remainder
_FEWER_ROWS = 4  # at each level than at the one before
_NOISE = 0.012  # of a variance: the standard error that the sample may give it
_LEAST_PER_FEATURE = 64  # rows for each leading one: a sample's variances are too large by about the inverse of this


@saved_as("CertifiedWeights")
@dataclass(frozen=True)
class CertifiedWeights(RowWeights):
    """Of rows whose matrix a certified fit has found to have low rank."""

    def at_dampings(self, solution: Solution, dampings: list[float]) -> Variances:
        matrix = WeightedKernel(solution.kernel, solution.centers, self.weights, dampings, self.intercept)
        return low_rank_variances(matrix)


def low_rank_variances(matrix: WeightedKernel) -> Variances:
    count, damping, device = len(matrix), min(matrix.dampings), matrix.x.device
    if count <= costs.most_dense_variance_rows(device):
        return row_variances(matrix)
    centers = GrowingCenters(matrix)
    if not (sizes := _grow(centers, damping, most_in_memory(device))):
        return row_variances(matrix)
    rows = as_rows(matrix.x, torch.zeros_like(matrix.weights), matrix.weights)
    design = Design(Problem(matrix.kernel, rows, (damping / count,), matrix.intercept), centers.basis)

    def variances(features: int, gram: Tensor) -> Variances:
        moments = Moments(gram[:features, :features], False, design.mean[:features])
        mean_variance = matrix.intercept / rows.total_weight
        return FeatureVariances(design.leading(features).basis, moments, matrix.dampings, mean_variance)

    terms: list[tuple[int, Variances]] = []
    for before, features, sample in zip([0, *sizes], sizes, _samples(design.leading(sizes[0]), len(sizes))):
        level_design = design.leading(features)
        gram = level_design.sample_gram(*sample, variance_feature_dtype(level_design.noise))
        terms += [(1, variances(features, gram))] + ([(-1, variances(before, gram))] if before else [])
    return _SignedSum(terms, len(centers))


def _grow(centers: GrowingCenters, damping: float, limit: int) -> list[int]:
    """The number of centres at each level; or none, if memory or precision runs out first."""
    with progress_bar("variances", unit=" centres") as bar:

        def reach(level: float, most: int = limit) -> int:
            for _ in centers.towards(level * damping, _HEAVIEST * level * damping, most):
                bar.update(len(centers) - bar.n)
            return len(centers)

        sizes = [reach(level) for level in _LEVELS]
        reach(_FINE_LEVEL, min(limit, _FEW_CENTERS))
        for _ in range(_CHECKS if sizes[0] else 0):
            excess = centers.exact_left_out() / (_LEVELS[-1] * damping)
            if excess <= _MOST_EXCESS:
                return sorted({*sizes[:-1], len(centers)})
            reach(centers.left_out / damping / excess)
    return []


class _SignedSum(Variances):
    def __init__(self, terms: list[tuple[int, Variances]], features: int) -> None:
        super().__init__(features)
        self._terms = terms

    def block(self, x: Tensor) -> Tensor:
        return torch.stack([sign * term.block(x) for sign, term in self._terms]).sum(0)


def _samples(design: Design, levels: int) -> list[tuple[Tensor, Tensor]]:
    """Rows and weights for each level. The first are enough for the probes' variances, to judge by a small sample."""
    rows, features = design.problem.rows, len(design.basis)
    pilot = SampledInverse(design, SAMPLE_PER_FEATURE * features, design.dtypes[1], 0)
    x, weights = pilot.sample
    wanted = design.probe_features.T - design.mean
    beta = pilot.inverse.solve_all(wanted)[:, 0]
    values = design.operator(x, torch.float64).multiply(design.basis.expand(beta)) - design.mean.T @ beta
    # Each row has a share in a variance, and the squares of the shares give the noise of their sampled sum.
    shares = (weights[:, None] * values.square() / (wanted * beta).sum(0)).nan_to_num(0, 0, 0)
    size = max(_LEAST_PER_FEATURE * features, len(x) * float(shares.square().sum(0).mean()) / _NOISE**2)
    sizes = [min(rows.count, math.ceil(max(size / _FEWER_ROWS**level, 2 * pilot.size))) for level in range(levels)]
    return rows.samples(sizes, 1, pilot.importance)
