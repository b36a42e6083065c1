"""The weighted least-squares problem in a finite basis, read batch by batch and never held whole."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..features.base import Basis
from ..linalg.blas import gram
from ..operators import KernelOperator, build_operator
from ..rows import Batch
from ..runtime.progress import progress_bar
from .base import Problem, Solution
from .probes import probe_points

_STRIP_ENTRIES = 2**22
_FLOAT32_PRODUCT_NOISE = 1.5e-4  # above this, rounds of refinement cost more than working in float64


class Design:
    """Phi = basis(x), centred by its weighted ``mean`` if there is an intercept."""

    def __init__(self, problem: Problem, basis: Basis, backend: str = "auto") -> None:
        self.problem, self.basis, self.team, self._backend = problem, basis, problem.rows.team, backend
        self.mean_weight = problem.rows.total_weight / problem.rows.count  # divided out, to stay in float32's range
        self.strip_rows = max(4096, _STRIP_ENTRIES // max(len(basis), problem.rows.width))
        self._kept: dict[torch.dtype, list[tuple[KernelOperator, Batch]]] = {}

    @property
    def mean(self) -> Tensor:
        """(m, 1)."""
        return self._label_sums[:, :1] / self.problem.rows.total_weight

    @property
    def rhs(self) -> Tensor:
        """Phi.T W y, (m, k)."""
        return self._label_sums[:, 1:]

    @cached_property
    def probes(self) -> Tensor:
        """(m, q): the features, not centred, of the points at which predictions are watched."""
        return self.features(probe_points(self.problem.rows.examples, 0), torch.float64)

    @cached_property
    def precisions(self) -> tuple[torch.dtype, torch.dtype]:
        """The least precision that serves for the system itself, and for a preconditioner."""
        rows = self.problem.rows
        rounding = self.features(probe_points(rows.examples, 0), torch.float32) - self.probes
        noise = self.agreed(rounding.square().mean(1)) * rows.total_weight / min(self.problem.shifts)
        system, preconditioner = noise.sum() / rows.count < _FLOAT32_PRODUCT_NOISE**2, noise.max() < 0.3
        return torch.float32 if system else torch.float64, torch.float32 if preconditioner else torch.float64

    def agreed(self, values: Tensor) -> Tensor:
        """The mean over ranks, so that rounding cannot make them decide differently."""
        return self.team.sum(values) / self.team.size

    def operator(self, x: Tensor, dtype: torch.dtype) -> KernelOperator:
        return build_operator(self.basis.kernel, x, self.basis.centers, dtype, self._backend)

    def multiply(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        """Phi.T W Phi v."""
        coefficients, offset, sums = self.basis.expand(v), self.mean.T @ v, torch.zeros_like(v)
        for operator, batch in self._batches(dtype):
            sums += operator.multiply_twice(coefficients, batch.weights / self.mean_weight, offset)
        return self.basis.mix(self.team.sum(sums)) * self.mean_weight

    def multiply_closely(self, v: Tensor) -> Tensor:
        """`multiply` in two float64 passes, which also take out the mean that rounding leaves in Phi v."""
        coefficients, offset = self.basis.expand(v), self.mean.T @ v
        sums, total = torch.zeros_like(v), torch.zeros_like(offset)
        for operator, batch in self._batches(torch.float64):
            values = batch.weights[:, None] * (operator.multiply(coefficients) - offset)
            sums, total = sums + operator.T.multiply(values), total + values.sum(0)
        return self.basis.mix(self.team.sum(sums)) - self.mean * self.team.sum(total)

    def gram(self, parts: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype = torch.float64) -> Tensor:
        """Phi.T W Phi over the ranks' pairs of rows and weights."""
        total, mean = self.basis.mixing.new_zeros(len(self.basis), len(self.basis)), self.mean.to(dtype)
        for x, weights in self.strips(parts):
            total += gram(self.features(x, dtype).sub_(mean).mul_((weights / self.mean_weight).sqrt().to(dtype)))
        return self.team.sum(total) * self.mean_weight

    def features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(m, s): the transpose of basis(x), not centred."""
        return self.basis.block(x, dtype, self._backend)

    def strips(self, batches: Iterable[tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
        """The batches, cut to as many rows as `features` should take at once."""
        step = self.strip_rows
        with progress_bar("feature products", unit=" rows") as bar:
            for batch in batches:
                for start in range(0, len(batch[0]), step):
                    yield tuple(part[start : start + step] for part in batch)
                    bar.update(min(step, len(batch[0]) - start))

    def solution(self, beta: Tensor, mean: Tensor, residual: float) -> Solution:
        """The model with weights beta (m, p k) on the features less ``mean``."""
        problem, basis, shape = self.problem, self.basis, (len(self.problem.penalties), -1)
        intercepts = problem.label_offset - (mean.T @ beta).view(shape)
        coefficients = basis.expand(beta).unflatten(1, shape)
        return Solution(basis.kernel, basis.centers, coefficients, intercepts, beta.norm(dim=0).view(shape), residual)

    def labels(self, y: Tensor) -> Tensor:
        """(s, 1 + k): a column for the intercept, and the labels less their offset."""
        return torch.nn.functional.pad(y - self.problem.label_offset, (1, 0), value=float(self.problem.intercept))

    @cached_property
    def _label_sums(self) -> Tensor:
        sums = self.basis.mixing.new_zeros(len(self.basis), 1 + len(self.problem.label_offset))
        for operator, (_, y, weights) in self._batches(torch.float64):
            sums += operator.T.multiply(weights[:, None] * self.labels(y))
        return self.basis.mix(self.team.sum(sums))

    def _batches(self, dtype: torch.dtype) -> Iterable[tuple[KernelOperator, Batch]]:
        rows = self.problem.rows
        batches = ((self.operator(batch.x, dtype), batch) for batch in rows if len(batch.x))
        if rows.resident and dtype not in self._kept:
            self._kept[dtype] = list(batches)
        return self._kept.get(dtype, batches)
