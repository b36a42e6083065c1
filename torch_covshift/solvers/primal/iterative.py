"""The system over features, by conjugate gradients."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...linalg.blas import matmul
from ...linalg.cholesky import damped_cholesky
from ...linalg.damped import DampedInverse
from ...rows import Batch, by_weight
from ...runtime.randomness import random_stream
from ..base import Callback
from ..iteration import Check, IterativeSolver, System
from ..problem import Solution
from .design import Design
from .prepared import PreparedFeatures
from .variances import FeatureEvidence, evidence_of

SAMPLE_PER_FEATURE = 6  # rows, drawn by leverage: the condition number is then about 5, for 8 to 10 iterations
PILOT_SHARE = 1 / 3  # of the sample: the size of an earlier one, drawn by weight, from which leverage is estimated

_SKETCH_COLUMNS = 8  # they give each leverage to about a half, which is ample for drawing rows
_LEVERAGE_POWER = 0.7  # damps the estimates' noise, and the pilot's overestimates
_SAMPLE_GROWTH = 3
_EVIDENCE_PER_FEATURE = 64  # rows kept for variances, which scripts/benchmark_variance.py shows to be enough
_FEWEST_EVIDENCE_ROWS = 2**14


class PreparedFeatureIterations(PreparedFeatures):
    solver: IterativeSolver

    def __init__(self, solver: IterativeSolver, design: Design) -> None:
        super().__init__(solver, design)
        self._system = FeatureSystem(design, solver.seed)

    @property
    def mean(self) -> Tensor:
        return self.design.mean

    def fit(self, design: Design, start: Tensor | None, callback: Callback | None) -> Solution:
        start = self._weights_of(start)
        outcome = self.solver.iterate(self._system, design.rhs, self.problem, design.probes, start, callback)
        return outcome.onto(design.solution(outcome.solution, self.mean, 0.0, "conjugate gradients over features"))

    def invert(self, rhs: Tensor) -> Tensor:
        probes = self.design.probes
        unlabelled = replace(probes, labels=torch.zeros_like(probes.labels[:, :1]))
        return self.solver.iterate(self._system, rhs, self.problem, unlabelled).solution

    def evidence(self) -> FeatureEvidence:
        return evidence_of(self.design, self._system.large_sample)

    def _weights_of(self, coefficients: Tensor | None) -> Tensor | None:
        """The inverse of ``basis.expand``. Coefficients of another basis are no use as a start."""
        mixing = self.design.basis.mixing
        if coefficients is None or len(coefficients) != len(mixing):
            return None
        if mixing.ndim == 1:
            return coefficients / mixing[:, None]
        return torch.linalg.solve_triangular(mixing, coefficients, upper=True)


class FeatureSystem(System):
    """Preconditioned by the same system on rows drawn by leverage. Every process holds whole vectors."""

    patience = 40  # five times what a good sample takes

    def __init__(self, design: Design, seed: int) -> None:
        self.team = design.team
        self._design = design
        self._seed = seed
        self._dampings = design.basis.mixing.new_tensor(design.problem.dampings)
        self._dtype, self._sample_dtype = design.dtypes
        self._closely = False  # the last rise in precision, after float64
        self._build(SAMPLE_PER_FEATURE * len(design.basis))

    def multiply(self, v: Tensor, which: Tensor) -> Tensor:
        return self._product(v, self._dtype) + self._dampings[which] * v

    def precondition(self, residual: Tensor, which: Tensor) -> Tensor:
        return self._inverse.solve(residual, which)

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
        self._closely = self._dtype == torch.float64
        self._dtype = torch.float64
        return True

    def raise_rank(self) -> bool:
        if self._sample_size >= self._design.problem.rows.count and self._sample_dtype == torch.float64:
            return False
        self._sample_dtype = torch.float64
        self._build(_SAMPLE_GROWTH * self._sample_size)
        return True

    def _product(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        return self._design.multiply_closely(v) if self._closely else self._design.multiply(v, dtype)

    def _build(self, sample_size: int) -> None:
        design, rows = self._design, self._design.problem.rows
        self._sample_size = sample_size
        importance: Callable[[Batch], Tensor] = by_weight
        if sample_size < rows.count:
            pilot = rows.sample(round(PILOT_SHARE * sample_size), self._seed + 1)
            importance = self._leverage(design.sample_gram(*pilot, self._sample_dtype))
        sizes = sample_size, max(_FEWEST_EVIDENCE_ROWS, _EVIDENCE_PER_FEATURE * len(design.basis))
        sample, self.large_sample = rows.samples(sizes, self._seed + 2, importance)
        self._inverse = DampedInverse.of(design.sample_gram(*sample, self._sample_dtype), design.problem.dampings)

    def _leverage(self, pilot: Tensor) -> Callable[[Batch], Tensor]:
        """Estimates of w phi.T (pilot + damping I)^-1 phi, which is large on heavy or unusual rows."""
        design, rounding = self._design, torch.finfo(self._sample_dtype).eps * float(pilot.trace())
        factor = damped_cholesky(pilot, max(min(design.problem.dampings), rounding))
        noise = random_stream(self._seed, "leverage").standard_normal((len(pilot), _SKETCH_COLUMNS))
        sketch = torch.linalg.solve_triangular(factor.T, torch.from_numpy(noise).to(pilot), upper=True)
        coefficients, offset = design.basis.expand(sketch), design.mean.T @ sketch

        def leverage(batch: Batch) -> Tensor:
            images = design.operator(batch.x, self._sample_dtype).apply(coefficients) - offset
            return batch.weights * images.square().mean(1).clamp_min(1e-300) ** _LEVERAGE_POWER

        return leverage
