"""Variances of a fit over features: damping phi.T (Phi.T W Phi + damping I)^-1 phi, plus what the features miss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...features.base import Basis
from ...features.nystrom import nystrom_basis
from ...kernels.pairs import diagonal
from ...rows import as_rows
from ...state import saved_as
from ..problem import Problem, Solution
from ..variances import Evidence, Variances
from .design import Design
from .equations import Moments, normal_equations


@saved_as("FeatureEvidence")
@dataclass(frozen=True)
class FeatureEvidence(Evidence):
    total_weight: float
    amplitudes: Tensor | None  # (m,): a diagonal mixing. A triangular one is large, and follows from the centres
    summary: Moments | tuple[Tensor, Tensor]  # or rows (s, d) and weights (s,) that stand for all

    def at_dampings(self, solution: Solution, dampings: list[float]) -> Variances:
        if self.amplitudes is None:
            return self.in_basis(nystrom_basis(solution.kernel, solution.centers), dampings)
        return self.in_basis(Basis(solution.kernel, solution.centers, self.amplitudes), dampings)

    def in_basis(self, basis: Basis, dampings: list[float]) -> Variances:
        moments = self.summary
        if not isinstance(moments, Moments):
            x, weights = moments
            problem = Problem(basis.kernel, as_rows(x, torch.zeros_like(weights), weights), (), self.intercept)
            moments, _ = normal_equations(Design(problem, basis), torch.float64)
        return FeatureVariances(basis, moments, dampings, self.intercept / self.total_weight)


def evidence_of(design: Design, summary: Moments | tuple[Tensor, Tensor]) -> FeatureEvidence:
    rows, amplitudes = design.problem.rows, None if design.basis.triangular else design.basis.mixing
    return FeatureEvidence(rows.count, design.problem.intercept, rows.total_weight, amplitudes, summary)


class FeatureVariances(Variances):
    def __init__(self, basis: Basis, moments: Moments, dampings: list[float], mean_variance: float) -> None:
        super().__init__(len(basis))
        self._basis = basis
        self._mean = moments.mean
        self._inverse = moments.inverse(dampings)
        self._dampings = moments.mean.new_tensor(dampings)
        self._mean_variance = mean_variance

    def block(self, x: Tensor) -> Tensor:
        basis = self._basis
        features = basis(x) if x.requires_grad else basis.block(x, torch.float64).T
        variances = self._dampings * (self._inverse.quadratic_forms(features - self._mean.T) + self._mean_variance)
        if not basis.triangular:
            return variances
        # Nyström features fade far from the centres, where a variance must return to k(z, z).
        return variances + (diagonal(basis.kernel, x) - features.square().sum(1)).clamp_min(0)[:, None]
