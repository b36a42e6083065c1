"""The system of `feature_space` for conjugate gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..linalg.blas import matmul
from ..linalg.shifted import ShiftedInverse, shifted_cholesky
from ..rows import Batch, by_weight
from ..runtime.randomness import random_stream
from .design import Design
from .iteration import System
from .probes import relative_change

SAMPLE_PER_FEATURE = 6
_SKETCH_COLUMNS = 8
_PILOT_SHARE = 3  # the sample is this many times the pilot sample from which leverage is estimated
_LEVERAGE_POWER = 0.7  # damps the estimates' noise, and the pilot's overestimates


class PrimalSystem(System):
    """Preconditioned by the same system on a sample of the rows, drawn by leverage. Every rank holds whole vectors."""

    patience = 40
    _closely = False  # the last rise in precision, after float64

    def __init__(self, design: Design, seed: int) -> None:
        super().__init__(design.problem)
        self._design, self._seed = design, seed
        self.rhs = design.rhs.repeat(1, len(self.problem.penalties))
        self._dtype, self._sample_dtype = design.precisions
        self._build(SAMPLE_PER_FEATURE * len(design.basis))

    def multiply(self, v: Tensor, columns: Tensor) -> Tensor:
        return self._product(v, self._dtype) + self.shifts[columns] * v

    def precondition(self, residual: Tensor, columns: Tensor) -> Tensor:
        return self._inverse.solve(residual, columns // self.outputs)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self._design.agreed((a * b).sum(0))

    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        return self.dot(residual, preconditioned).abs().sqrt()

    def true_residual(self, solution: Tensor, accuracy: Tensor) -> Tensor:
        return self.rhs - self._product(solution, torch.float64) - self.shifts * solution

    def prediction_error(self, solution: Tensor, correction: Tensor) -> Tensor:
        predictions = matmul(self._design.probes.T, torch.cat([solution, correction], 1))
        return self._design.agreed(relative_change(predictions, self.problem.intercept))

    def raise_precision(self) -> bool:
        if self._closely:
            return False
        self._closely, self._dtype = self._dtype == torch.float64, torch.float64
        return True

    def raise_rank(self) -> bool:
        if self._sample_size >= self.problem.rows.count and self._sample_dtype == torch.float64:
            return False
        self._sample_dtype = torch.float64
        self._build(3 * self._sample_size)
        return True

    def _product(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        return self._design.multiply_closely(v) if self._closely else self._design.multiply(v, dtype)

    def _build(self, sample_size: int) -> None:
        self._sample_size = sample_size
        importance: Callable[[Batch], Tensor] = by_weight
        if sample_size < self.problem.rows.count:
            importance = self._leverage(self._gram(sample_size // _PILOT_SHARE, by_weight, self._seed + 1))
        self._inverse = ShiftedInverse(self._gram(sample_size, importance, self._seed + 2), self.problem.shifts)

    def _gram(self, size: int, importance: Callable[[Batch], Tensor], seed: int) -> Tensor:
        x, weights = self.problem.rows.sample(size, seed, importance)
        own = self.team.share(len(x))
        return self._design.gram([(x[own], weights[own])], self._sample_dtype)

    def _leverage(self, pilot: Tensor) -> Callable[[Batch], Tensor]:
        """Estimates of w phi.T (pilot + shift I)^-1 phi, which is large on the heavy or unusual rows a sample needs."""
        design, rounding = self._design, torch.finfo(self._sample_dtype).eps * float(pilot.trace())
        factor = shifted_cholesky(pilot, max(min(self.problem.shifts), rounding))
        noise = random_stream(self._seed, "leverage").standard_normal((len(pilot), _SKETCH_COLUMNS))
        sketch = torch.linalg.solve_triangular(factor.T, torch.from_numpy(noise).to(pilot), upper=True)
        coefficients, offset = design.basis.expand(sketch), design.mean.T @ sketch

        def leverage(batch: Batch) -> Tensor:
            images = design.operator(batch.x, self._sample_dtype).apply(coefficients) - offset
            return batch.weights * images.square().mean(1).clamp_min(1e-300) ** _LEVERAGE_POWER

        return leverage
