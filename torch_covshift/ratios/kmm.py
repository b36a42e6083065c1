"""Kernel mean matching (Huang, Smola, Gretton, Borgwardt and Schölkopf, 2006)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..features import Nystrom
from ..features.base import Basis
from ..inputs import positive_number
from ..kernels import RBF
from ..linalg.blas import gram
from ..state import saved_as
from .base import Function
from .expansion import Expansion, Folded, KernelRatio, ridge_coefficients

_TOLERANCE = 1e-8  # of the gradient, which is a difference of feature means
_MOST_STEPS = 500


@saved_as("KMM")
class KMM(KernelRatio):
    """The weights 0 <= w <= bound with mean 1 that minimise |mean_i w_i phi(x_i) - mean_j phi(z_j)|^2 + penalty var(w).

    phi is a Gaussian kernel's Nyström map. The source rows get exactly these weights, which have the form
    clamp(f(x), 0, bound); other rows get the same function.

    Args:
        bound: the largest weight; default 1000.
        lengthscale: in standard deviations of the features; by default chosen by cross-validation.
        penalty: by default chosen likewise.
        num_centers: of the map; default 200.
        seed: one seed gives one fit; default 0.
    """

    def __init__(
        self,
        bound: float = 1000.0,
        *,
        lengthscale: float | None = None,
        penalty: float | None = None,
        num_centers: int = 200,
        seed: int = 0,
    ) -> None:
        super().__init__(lengthscale, penalty, num_centers, seed)
        self.bound = positive_number(bound, "bound")
        if self.bound <= 1:
            raise ValueError(f"bound must be above 1 for weights with mean 1, not {bound}")

    def basis(self, kernel: RBF, centers: Tensor, source: Tensor) -> Basis:
        from_source = source[: self.num_centers // 2]
        rows = torch.cat([centers[: self.num_centers - len(from_source)], from_source])
        return Nystrom(kernel, centers=rows).fit(rows).state.basis

    def solve(self, source: Folded, target: Folded, penalties: Sequence[float]) -> Tensor:
        """Without the limits on w, which is close enough to tune by."""
        return ridge_coefficients(source.moments(second=True), target.moments(), penalties)

    def finish(self, basis: Basis, source: Folded, target: Folded, penalty: float) -> tuple[Function, Tensor]:
        coefficients = match_means(source.columns, source.weights, target.moments()[-1], penalty, self.bound)
        return Expansion(basis, coefficients, self.bound), (source.columns @ coefficients).clamp(0, self.bound)


def match_means(columns: Tensor, mass: Tensor, goal: Tensor, penalty: float, bound: float) -> Tensor:
    """c such that w = clamp(columns @ c, 0, bound) solves the problem, by Newton's method on its dual.

    ``columns`` (n, k) and their wanted means ``goal`` (k,), weighted by ``mass`` (n,), begin with the constant 1.
    """
    mass = mass / mass.sum()
    constant = (torch.arange(len(goal), device=goal.device) == 0).double()
    coefficients, ridge = constant, penalty * (1 - constant)
    lengths = 0.5 ** torch.arange(40, dtype=goal.dtype, device=goal.device)
    for _ in range(_MOST_STEPS):
        values = columns @ coefficients
        weights = values.clamp(0, bound)
        gradient = (mass * weights) @ columns - goal + ridge * coefficients
        if gradient.norm() < _TOLERANCE:
            return coefficients
        free = weights == values
        hessian = gram(columns[free].mul_(mass[free, None].sqrt()).T) + torch.diag(ridge + 1e-12)
        step = torch.linalg.solve(hessian, gradient)
        moved = columns @ step
        for length in lengths:  # the dual is convex, so it has fallen if its slope is still downhill
            change = ((values - length * moved).clamp(0, bound) - weights) @ (mass * moved)
            if change + (gradient - length * ridge * step) @ step >= -1e-6 * (gradient @ step):
                break
        coefficients = coefficients - length * step
    raise ConvergenceError(f"KMM did not converge with penalty {penalty:g}: raise it")
