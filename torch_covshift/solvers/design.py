"""The weighted least-squares problem in a finite basis, read batch by batch and never held whole."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..features.base import Basis
from ..linalg.blas import gram
from ..operators import KernelOperator, build_operator
from ..rows import Batch
from ..runtime.progress import progress_bar
from .base import Problem

_STRIP_ENTRIES = 2**23


class Design:
    """Phi = basis(x), centred by its weighted ``mean`` if there is an intercept. ``rhs`` is Phi.T W y."""

    def __init__(self, problem: Problem, basis: Basis, backend: str = "auto") -> None:
        self.problem, self.basis, self.team, self._backend = problem, basis, problem.rows.team, backend
        self._kept: dict[torch.dtype, list[tuple[KernelOperator, Batch]]] = {}
        self._mean_weight = problem.rows.total_weight / problem.rows.count  # divided out, to stay in float32's range
        sums = basis.mixing.new_zeros(len(basis), 1 + len(problem.label_offset))
        for operator, (_, y, weights) in self.batches(torch.float64):
            labels = torch.nn.functional.pad(y - problem.label_offset, (1, 0), value=float(problem.intercept))
            sums += operator.T.multiply(weights[:, None] * labels)
        sums = basis.mix(self.team.sum(sums))
        self.mean, self.rhs = sums[:, :1] / problem.rows.total_weight, sums[:, 1:]

    def operator(self, x: Tensor, dtype: torch.dtype) -> KernelOperator:
        return build_operator(self.basis.kernel, x, self.basis.centers, dtype, self._backend)

    def batches(self, dtype: torch.dtype) -> Iterable[tuple[KernelOperator, Batch]]:
        rows = self.problem.rows
        batches = ((self.operator(batch.x, dtype), batch) for batch in rows if len(batch.x))
        if rows.resident and dtype not in self._kept:
            self._kept[dtype] = list(batches)
        return self._kept.get(dtype, batches)

    def multiply(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        """Phi.T W Phi v."""
        coefficients, offset, sums = self.basis.expand(v), self.mean.T @ v, torch.zeros_like(v)
        for operator, batch in self.batches(dtype):
            sums += operator.multiply_twice(coefficients, batch.weights / self._mean_weight, offset)
        return self.basis.mix(self.team.sum(sums)) * self._mean_weight

    def gram(self, parts: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype = torch.float64) -> Tensor:
        """Phi.T W Phi over the ranks' pairs of rows and weights."""
        total = self.mean.new_zeros(len(self.basis), len(self.basis))
        with progress_bar("feature products", unit=" rows") as bar:
            for x, weights in parts:
                for rows, features in self._strips(x, dtype):
                    total += gram(features.mul_((weights[rows] / self._mean_weight).sqrt().to(dtype)))
                    bar.update(features.shape[1])
        return self.team.sum(total) * self._mean_weight

    def features(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """This rank's rows of Phi in strips (s, m), with their offset labels and weights."""
        for x, y, weights in self.problem.rows:
            for rows, features in self._strips(x, torch.float64):
                yield features.T, y[rows] - self.problem.label_offset, weights[rows]

    def strip(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The (m, s) transpose of Phi on the rows x."""
        return self.basis.mix(self.operator(x, dtype).block().T).sub_(self.mean.to(dtype))

    def _strips(self, x: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        step = max(2048, _STRIP_ENTRIES // len(self.basis))
        for start in range(0, len(x), step):
            yield slice(start, start + step), self.strip(x[start : start + step], dtype)
