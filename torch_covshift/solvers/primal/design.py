"""The weighted least-squares problem in a finite basis, read batch by batch and never held whole."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ...features.base import Basis
from ...linalg.blas import gram
from ...operators import KernelOperator, build_operator
from ...rows import Batch
from ...runtime.progress import progress_bar
from ..precision import feature_dtypes
from ..probes import Probes
from ..problem import Problem, Solution

_STRIP_ENTRIES = 2**22  # features held at once: 32 MiB in float64
_FEWEST_STRIP_ROWS = 4096  # with fewer, adding up the m x m results would cost as much as making them


class Design:
    """Phi = basis(x), centred by its weighted ``mean`` if there is an intercept."""

    def __init__(self, problem: Problem, basis: Basis, backend: str = "auto", label_sums: Tensor | None = None) -> None:
        """``label_sums`` (m, 1 + k) spares a pass: it is basis(x).T W times the columns of `labels`."""
        self.problem = problem
        self.basis = basis
        self.team = problem.rows.team
        self.mean_weight = problem.rows.total_weight / problem.rows.count  # divided out, to stay in float32's range
        self.strip_rows = max(_FEWEST_STRIP_ROWS, _STRIP_ENTRIES // max(len(basis), problem.rows.width))
        self._backend = backend
        self._operators: dict[torch.dtype, KernelOperator] = {}  # of rows that are resident
        if label_sums is not None:
            self._label_sums = label_sums

    def posed(self, problem: Problem) -> Self:
        """For the same rows with other labels or penalties."""
        design = copy.copy(self)
        design.problem = problem
        stale = ["noise"] if problem.rows is self.problem.rows else ["noise", "_label_sums"]
        for name in stale:
            vars(design).pop(name, None)
        return design

    def leading(self, count: int) -> "Design":
        """For the first ``count`` features."""
        if count == len(self.basis):
            return self
        return Design(self.problem, self.basis.leading(count), self._backend, self._label_sums[:count])

    @property
    def mean(self) -> Tensor:
        """(m, 1)."""
        return self._label_sums[:, :1] / self.problem.rows.total_weight

    @property
    def rhs(self) -> Tensor:
        """Phi.T W y, (m, k)."""
        return self._label_sums[:, 1:]

    @property
    def probes(self) -> Probes:
        return self.problem.probes

    @cached_property
    def probe_features(self) -> Tensor:
        """(q, m): the features, not centred, of the probes."""
        return self.features(self.probes.points, torch.float64).T

    @cached_property
    def noise(self) -> Tensor:
        """(m,): the mean square of each feature's rounding in float32, times the mean weight over the least penalty."""
        rounding = self.features(self.probes.points, torch.float32).T - self.probe_features
        return self.agreed(rounding.square().mean(0)) * self.mean_weight / min(self.problem.penalties)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The least precision that serves for the system itself, and for a preconditioner."""
        return feature_dtypes(self.noise, self.problem.rows.count)

    def agreed(self, values: Tensor) -> Tensor:
        """The mean over processes, so that rounding cannot make them decide differently."""
        return self.team.sum(values) / self.team.size

    def relative_error(self, beta: Tensor, change: Tensor) -> Tensor:
        """(c,): what a ``change`` (m, c) in the weights ``beta`` does to the predictions, as `Probes` measure it."""
        return self.agreed(self.probes.relative_error(self.probe_features @ beta, self.probe_features @ change))

    def operator(self, x: Tensor, dtype: torch.dtype) -> KernelOperator:
        return build_operator(self.basis.kernel, x, self.basis.centers, dtype, self._backend)

    def multiply(self, v: Tensor, dtype: torch.dtype) -> Tensor:
        """Phi.T W Phi v."""
        coefficients, offset, sums = self.basis.expand(v), self.mean.T @ v, torch.zeros_like(v)
        for operator, batch in self._batches(dtype):
            sums += operator.multiply_twice(coefficients, batch.weights / self.mean_weight, offset).sums
        return self.basis.mix(self.team.sum(sums)) * self.mean_weight

    def multiply_closely(self, v: Tensor) -> Tensor:
        """`multiply` in two float64 passes, which also take out the mean that rounding leaves in Phi v."""
        coefficients, offset = self.basis.expand(v), self.mean.T @ v
        sums, total = torch.zeros_like(v), torch.zeros_like(offset)
        for operator, batch in self._batches(torch.float64):
            values = batch.weights[:, None] * (operator.multiply(coefficients) - offset)
            sums += operator.T.multiply(values)
            total += values.sum(0)
        return self.basis.mix(self.team.sum(sums)) - self.mean * self.team.sum(total)

    def sample_gram(self, x: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        """Phi.T W Phi on a sample that every process holds, and of which each takes a share."""
        total, mean = self.mean.new_zeros(len(self.basis), len(self.basis)), self.mean.to(dtype)
        own = self.team.share(len(x))
        for rows, mass in self.strips([(x[own], weights[own])]):
            total += gram(self.features(rows, dtype).sub_(mean).mul_((mass / self.mean_weight).sqrt().to(dtype)))
        return self.team.sum(total) * self.mean_weight

    def centred_strips(self, dtype: torch.dtype) -> tuple[Tensor, Iterator[tuple[Tensor, Tensor, Tensor]]]:
        """A centre (m, 1), and for each strip of rows its features (m, s), their factors (s,), and its labels as given.

        The features are less the centre, and times the factors: the root of each row's weight over the mean weight.
        Their mean is not known before this pass, and sums around 0 would cancel, so the centre is a typical row's.
        """
        centre = self.agreed(self.features(self.typical_row(), torch.float64)).to(dtype) * self.problem.intercept

        def read() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for x, y, weights in self.strips(self.problem.rows.as_given()):
                root = (weights / self.mean_weight).sqrt_().to(dtype)
                yield self.features(x, dtype).sub_(centre).mul_(root), root, y

        return centre, read()

    def typical_row(self) -> Tensor:
        """(1, d), the same on every process."""
        return self.problem.rows.typical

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

    def solution(self, beta: Tensor, mean: Tensor, residual: float, method: str) -> Solution:
        """The model with weights beta (m, p k) on the features less ``mean``."""
        problem, basis, shape = self.problem, self.basis, (len(self.problem.penalties), -1)
        intercepts = problem.label_offset - (mean.T @ beta).view(shape)
        coefficients, norms = basis.expand(beta).unflatten(1, shape), beta.norm(dim=0).view(shape)
        return Solution(basis.kernel, basis.centers, coefficients, intercepts, norms, residual, method=method)

    def labels(self, y: Tensor) -> Tensor:
        """(s, 1 + k): a column for the intercept, and the labels less their offset."""
        return torch.nn.functional.pad(y - self.problem.label_offset, (1, 0), value=float(self.problem.intercept))

    @cached_property
    def _label_sums(self) -> Tensor:
        sums = self.problem.label_offset.new_zeros(len(self.basis), 1 + len(self.problem.label_offset))
        for operator, (_, y, weights) in self._batches(torch.float64):
            sums += operator.T.multiply(weights[:, None] * self.labels(y))
        return self.basis.mix(self.team.sum(sums))

    def _batches(self, dtype: torch.dtype) -> Iterator[tuple[KernelOperator, Batch]]:
        rows = self.problem.rows
        for batch in rows:
            if len(batch.x) == 0:
                continue
            operator = self._operators.get(dtype) or self.operator(batch.x, dtype)
            if rows.resident:
                self._operators[dtype] = operator
            yield operator, batch
