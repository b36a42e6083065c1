"""The exact problem as (S K S + n penalty I) u = S y, with S = diag(sqrt w) and coefficients S u.

An intercept adds the constraint that the coefficients sum to 0, so u is kept orthogonal to sqrt w.
"""

from torch import Tensor

from ..rows import Batch
from .base import Problem, Solution, relative_residual


def dual_solution(problem: Problem, rows: Batch, coefficients: Tensor, values: Tensor) -> tuple[Solution, Tensor]:
    """The solution and its (n, p, k) errors y - f - b, given coefficients (n, p, k) and ``values``, K times them."""
    x, y, weights = rows
    errors = y[:, None] - values
    intercepts = (weights @ errors.flatten(1)).view(errors.shape[1:]) * (problem.intercept / weights.sum())
    errors -= intercepts
    root = weights.sqrt()[:, None, None]
    shifted = coefficients * coefficients.new_tensor(problem.shifts)[:, None]
    residual = root * errors - shifted / root.where(root > 0, 1)
    norms = (coefficients * values).sum(0).clamp_min(0).sqrt()
    fit = relative_residual(residual, root * y[:, None])
    return Solution(problem.kernel, x, coefficients, intercepts + problem.label_offset, norms, fit), errors
