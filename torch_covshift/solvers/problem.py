"""What solvers take and give."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from ..features.base import Basis
from ..kernels.pairs import Pairs
from ..operators import build_operator
from ..rows import Batch, Rows
from ..runtime.memory import require_memory
from ..runtime.process import is_traced
from ..state import saved_as
from .probes import LabelledSample, Probes

_COPIES_OF_ROWS = 4  # that an exact fit holds in float64: the rows, scaled, and packed for each side of a product


def bytes_of_rows(count: int, width: int) -> int:
    """What an exact fit needs for its copies of so many rows, with so many features and outputs together."""
    return 8 * _COPIES_OF_ROWS * count * width


@dataclass(frozen=True)
class Problem:
    """For each penalty, minimise (1/n) sum_i w_i (f(x_i) + b - y_i)^2 + penalty |f|^2.

    Attributes:
        kernel: frozen, and on the device of the rows.
        rows: iterating over them gives batches of x, y and weights.
        penalties: p positive numbers.
        intercept: whether b is free, rather than 0.
        leave_one_out: whether solutions need their ``loo_residuals``; default False.
        target: (q, d) rows at which the user will predict; default none.
        gradients: whether solutions will be differentiated, which takes more accuracy; default False.
        basis: for a solver over features, in place of one that it would draw; default none.
    """

    kernel: nn.Module
    rows: Rows
    penalties: tuple[float, ...]
    intercept: bool
    leave_one_out: bool = False
    target: Tensor | None = None
    gradients: bool = False
    basis: Basis | None = None

    @property
    def dampings(self) -> list[float]:
        """n * penalty, which is what is added to the diagonal."""
        return [self.rows.count * penalty for penalty in self.penalties]

    @property
    def label_offset(self) -> Tensor:
        """(k,): taken off the labels first, so that a large mean costs no digits."""
        return self.rows.label_mean * self.intercept

    @cached_property
    def labelled_sample(self) -> LabelledSample:
        return LabelledSample.of(self.rows)

    @cached_property
    def probes(self) -> Probes:
        return Probes.of(self.rows, self.labelled_sample, self.target, self.intercept)

    def owning_its_rows(self) -> Self:
        """The same problem, safe from later changes to the caller's tensors. Rows on disk are not copied."""
        if not self.rows.resident:
            return self
        batches = [Batch(*(part.clone() for part in batch)) for batch in self.rows.read()]
        return replace(self, rows=replace(self.rows, read=lambda: batches))

    def whole(self) -> Batch:
        """A copy of every process's rows, in memory."""
        rows = self.rows
        with rows.team.together():
            needed = bytes_of_rows(rows.count, rows.width + len(rows.label_mean))
            require_memory(needed, rows.device, f"an exact fit of {rows.count:,} rows", "use solvers.Nystrom")
        return rows.whole()

    def relabelled(self, labels: Tensor) -> Self:
        """The same problem for the float64 ``labels`` (n, k) of all processes' rows."""
        rows = self.rows

        def read() -> Iterator[Batch]:
            first = rows.first
            for batch in rows.read():
                yield batch._replace(y=labels[first : first + len(batch.x)])
                first += len(batch.x)

        label_sum = torch.stack([batch.weights.to(labels.device) @ batch.y for batch in read()]).sum(0)
        label_mean = rows.team.sum(label_sum) / rows.total_weight
        return replace(self, rows=replace(rows, read=read, label_mean=label_mean, label_shape=(labels.shape[1],)))


@saved_as("Solution")
@dataclass(frozen=True)
class Solution:
    """f(x) + b = kernel(x, centers) @ coefficients + intercepts, for p penalties and k outputs.

    Attributes:
        kernel: the fit's frozen copy, or the basis functions of a fit over features.
        centers: (m, .), the rows z or what describes each basis function.
        coefficients: (m, p, k), in float64 like the rest.
        intercepts: (p, k).
        hilbert_norms: (p, k).
        residual: true and relative; the largest over penalties and outputs.
        iterations: 0 for a direct solve.
        converged: false only if a callback or ``max_iter`` stopped the solve, or a solver of your own fell short.
        loo_residuals: (n, p, k), if asked for: y_i less its prediction by the fit without row i.
        dtype: the least precision in which predictions are known to be accurate.
        history: the running relative residual after each iteration.
        method: which algorithm ran.
        bound: of a certified fit, its estimated distance from the exact one, with a margin.
    """

    kernel: nn.Module
    centers: Tensor
    coefficients: Tensor
    intercepts: Tensor
    hilbert_norms: Tensor
    residual: float
    iterations: int = 0
    converged: bool = True
    loo_residuals: Tensor | None = None
    dtype: torch.dtype = torch.float64
    history: tuple[float, ...] = ()
    method: str = ""
    bound: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, p, k) in float64, differentiable in x."""
        dtype = torch.promote_types(x.dtype, self.dtype)
        values = expansion(self.kernel, x, self.centers, self.coefficients.flatten(1), dtype)
        return values.unflatten(1, self.intercepts.shape) + self.intercepts

    def following(self, history: tuple[float, ...]) -> Self:
        """With the iterations of an earlier solve, from which this one started, before its own."""
        return replace(self, history=history + self.history, iterations=len(history) + self.iterations)


def expansion(kernel: nn.Module, x: Tensor, centers: Tensor, coefficients: Tensor, dtype: torch.dtype) -> Tensor:
    """kernel(x, centers) @ coefficients in float64: matrix-free in ``dtype``, or densely for torch to trace."""
    if is_traced():
        return Pairs(x.double(), centers.double()).evaluate(kernel) @ coefficients
    return build_operator(kernel, x, centers, dtype).apply(coefficients)


def relative_residual(residual: Tensor, rhs: Tensor) -> float:
    """The largest ratio of norms over the first dimension, where 0 / 0 is 0."""
    return float((residual.norm(dim=0) / rhs.norm(dim=0).clamp_min(torch.finfo(rhs.dtype).tiny)).max())
