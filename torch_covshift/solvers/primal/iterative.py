"""The system over features, by conjugate gradients."""

from dataclasses import replace

import torch
from torch import Tensor

from ...linalg.blas import matmul
from ..base import Callback
from ..iteration import Check, IterativeSolver, System
from ..problem import Solution
from .design import Design
from .preconditioner import SampledInverse, leading_count, sample_size
from .prepared import PreparedFeatures
from .variances import FeatureEvidence, evidence_of

_SAMPLE_GROWTH = 3
_LEADING_SHARE = 0.5  # of the features: a start from more would save less than its own passes cost
_LEADING_TOLERANCE = 5e-3  # the other features move the fit by about so much
_EVIDENCE_PER_FEATURE = 64  # rows kept for variances, which scripts/benchmark_variance.py shows to be enough
_FEWEST_EVIDENCE_ROWS = 2**14


class PreparedFeatureIterations(PreparedFeatures):
    solver: IterativeSolver

    def __init__(self, solver: IterativeSolver, design: Design, expected_seconds: float = 0.0) -> None:
        super().__init__(solver, design)
        kept_rows = max(_FEWEST_EVIDENCE_ROWS, _EVIDENCE_PER_FEATURE * len(design.basis))
        self._system = FeatureSystem(design, solver.seed, kept_rows)
        self._system.expected_seconds = expected_seconds

    @property
    def mean(self) -> Tensor:
        return self.design.mean

    def fit(self, design: Design, start: Tensor | None, callback: Callback | None) -> Solution:
        # Coefficients of another basis are no use as a start.
        start = design.basis.weights_of(start) if start is not None and len(start) == len(design.basis) else None
        if start is None and callback is None and self.solver.max_iter is None:  # those count every iteration
            start = self._on_leading_features(design)
        outcome = self.solver.iterate(self._system, design.rhs, self.problem, design.probes, start, callback)
        return outcome.onto(design.solution(outcome.solution, self.mean, 0.0, "conjugate gradients over features"))

    def invert(self, rhs: Tensor) -> Tensor:
        probes = self.design.probes
        unlabelled = replace(probes, labels=torch.zeros_like(probes.labels[:, :1]))
        return self.solver.iterate(self._system, rhs, self.problem, unlabelled).solution

    def estimate(self, rhs: Tensor) -> Tensor:
        return self._system.precondition(rhs, rhs.new_zeros(1, dtype=torch.int64))

    def evidence(self) -> FeatureEvidence:
        return evidence_of(self.design, self._system.sampled.kept)

    def _on_leading_features(self, design: Design) -> Tensor | None:
        """Weights to start from, if the preconditioner's features are so few that passes over them cost little."""
        sampled, total = self._system.sampled, len(design.basis)
        if sampled.features > _LEADING_SHARE * total:
            return None
        leading = design.leading(sampled.features)
        system = FeatureSystem(leading, self.solver.seed, sampled=sampled)
        rough = replace(self.solver, tol=max(self.solver.tol, _LEADING_TOLERANCE))
        beta = rough.iterate(system, leading.rhs, self.problem, design.probes).solution
        return torch.nn.functional.pad(beta, (0, 0, 0, total - len(beta)))


class FeatureSystem(System):
    """Every process holds whole vectors."""

    patience = 40  # five times what a good sample takes

    def __init__(
        self,
        design: Design,
        seed: int,
        kept_rows: int = 0,
        sampled: SampledInverse | None = None,
        dtype: torch.dtype | None = None,
        leading: int = 0,
    ) -> None:
        """``sampled`` may be one that was made for the leading features; otherwise one is made for ``leading`` of them,
        by default as many as seem to need it. ``kept_rows`` is as in `SampledInverse`.
        """
        self.team = design.team
        self._design = design
        self._seed = seed
        self._kept_rows = kept_rows
        self._dampings = design.mean.new_tensor(design.problem.dampings)
        self.dtype = dtype or design.dtypes[0]
        self._closely = False  # the last rise in precision, after float64
        if sampled is None:
            features = leading or leading_count(design)
            sampled = self._sampled(
                features, sample_size(features, design.problem.rows.count), design.leading(features).dtypes[1]
            )
        self._use(sampled)

    def multiply(self, v: Tensor, which: Tensor) -> Tensor:
        return self._product(v, self.dtype) + self._dampings[which] * v

    def precondition(self, residual: Tensor, which: Tensor) -> Tensor:
        return self._solve(residual, which)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self._design.agreed((a * b).sum(0))

    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        return self.dot(residual, preconditioned).abs().sqrt()

    def check(self, rhs: Tensor, solution: Tensor, which: Tensor, allowed: Tensor) -> Check:
        values = self._product(solution, torch.float64)
        return Check(rhs - values - self._dampings[which] * solution, torch.zeros_like(allowed), values)

    def at_probes(self, solutions: Tensor) -> Tensor:
        return self._design.agreed(matmul(self._design.probe_features, solutions))

    def raise_precision(self) -> bool:
        if self._closely:
            return False
        self._closely = self.dtype == torch.float64
        self.dtype = torch.float64
        return True

    def raise_rank(self) -> bool:
        sampled, total = self.sampled, len(self._design.basis)
        whole = sampled.size >= self._design.problem.rows.count and sampled.features == total
        if whole and sampled.dtype == torch.float64:
            return False
        self._use(self._sampled(min(total, 2 * sampled.features), _SAMPLE_GROWTH * sampled.size, torch.float64))
        return True

    def _product(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        return self._design.multiply_closely(v) if self._closely else self._design.multiply(v, dtype)

    def _use(self, sampled: SampledInverse) -> None:
        self.sampled = sampled
        self._solve = sampled.solver(self._design.basis)

    def _sampled(self, features: int, size: int, dtype: torch.dtype) -> SampledInverse:
        return SampledInverse(self._design.leading(features), size, dtype, self._seed, self._kept_rows)
