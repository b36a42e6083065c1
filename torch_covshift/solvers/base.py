"""What solvers take and give."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels.pairs import Pairs
from ..operators import build_operator
from ..rows import Batch, Rows
from ..runtime.memory import require_memory
from ..state import saved_as


@dataclass(frozen=True)
class Problem:
    """For each penalty, minimise (1/n) sum_i w_i (f(x_i) + b - y_i)^2 + penalty |f|^2."""

    kernel: nn.Module
    rows: Rows
    penalties: tuple[float, ...]
    intercept: bool
    leave_one_out: bool = False
    target: Tensor | None = None  # unlabelled rows that an approximation should serve
    start: Tensor | None = None  # (n, k) coefficients for an iterative solver to start from

    @property
    def shifts(self) -> list[float]:
        """n * penalty, which is added to the diagonal."""
        return [self.rows.count * penalty for penalty in self.penalties]

    @property
    def label_offset(self) -> Tensor:
        """(k,): taken off the labels first, so that a large mean costs no digits."""
        return self.rows.label_mean * self.intercept

    def whole(self) -> Batch:
        """Every rank's rows in memory, with the offset taken off the labels."""
        rows = self.rows
        with rows.team.together():
            needed = 32 * rows.count * (rows.width + len(rows.label_mean))
            require_memory(needed, rows.device, f"an exact fit of {rows.count:,} rows", "use solvers.Nystrom")
        x, y, weights = rows.whole()
        return Batch(x, y - self.label_offset, weights)


@saved_as("Solution")
@dataclass(frozen=True)
class Solution:
    """f(x) + b = kernel(x, centers) @ coefficients + intercepts, for p penalties and k outputs."""

    kernel: nn.Module
    centers: Tensor  # (m, .)
    coefficients: Tensor  # (m, p, k), float64 like the rest
    intercepts: Tensor  # (p, k)
    hilbert_norms: Tensor  # (p, k)
    residual: float  # true and relative; the largest over penalties and outputs
    iterations: int = 0
    converged: bool = True
    loo_residuals: Tensor | None = None  # (n, p, k): y_i less its prediction by the fit without row i
    dtype: torch.dtype = torch.float64  # the least precision in which predictions are accurate

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) to (q, p, k) in float64, differentiable in x."""
        coefficients = self.coefficients.flatten(1)
        if torch.compiler.is_compiling():
            values = Pairs(x.double(), self.centers.double()).evaluate(self.kernel) @ coefficients
        else:
            dtype = torch.promote_types(x.dtype, self.dtype)
            values = build_operator(self.kernel, x, self.centers, dtype).apply(coefficients)
        return values.unflatten(1, self.intercepts.shape) + self.intercepts


class Solver(ABC):
    @abstractmethod
    def solve(self, problem: Problem) -> Solution:
        """Runs under ``torch.no_grad``."""


def relative_residual(residual: Tensor, rhs: Tensor) -> float:
    """The largest ratio of norms over the first dimension, where 0 / 0 is 0."""
    return float((residual.norm(dim=0) / rhs.norm(dim=0).clamp_min(torch.finfo(rhs.dtype).tiny)).max())
