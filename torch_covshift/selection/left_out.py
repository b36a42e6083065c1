"""Leaving out one group of rows at a time, in closed form.

With M = (K + n penalty / w)^-1, the fit without the rows B has the residuals (M_BB)^-1 (M y)_B there, and a Gaussian
process gives them the covariance (M_BB)^-1.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..kernel_model import RidgeFit
from ..ridge import KernelRidge, ridge_path
from ..rows import as_rows
from ..runtime.precision import full_precision
from ..solvers import Cholesky, Problem, Solver
from ..solvers.dual.cholesky import PreparedCholesky
from ..state import frozen_copy

_MOST_ROWS = 4000  # each penalty costs an inverse
_LEAST_WEIGHT = 1e-10  # of the largest; M_BB is singular at a weight of 0


def has_closed_form(groups: Tensor, solver: Solver | None) -> bool:
    """Whether `left_out_residuals` gives this solver's residuals, for codes (n,), at a cost that is worth it."""
    return _all_single(groups) or (len(groups) <= _MOST_ROWS and (solver is None or factors_exactly(solver)))


def factors_exactly(solver: Solver) -> bool:
    return solver.leaves_one_out and not solver.approximate


@full_precision()
def left_out_residuals(
    kernel: nn.Module,
    x: Tensor,
    y: Tensor,
    penalties: Sequence[float],
    weights: Tensor,
    groups: Tensor,
    solver: Solver | None = None,
    intercept: bool = True,
) -> Tensor:
    """(p, n, k): each label in y (n, k) less its prediction by the fit without its group, for each penalty."""
    if _all_single(groups):
        return ridge_path(kernel, x, y, penalties, weights, solver, intercept, leave_one_out=True).loo_residuals
    y = y - y.mean(0) * intercept
    residuals = y.new_empty(len(penalties), *y.shape)
    prepared = _prepared(kernel, x, penalties[0], positive_weights(weights), intercept)
    for index, penalty in enumerate(penalties):
        inverse = prepared.at([penalty]).inverse()  # type: ignore[attr-defined]
        dual = inverse @ y
        for rows, covariances in _covariances(inverse, groups):
            residuals[index, rows] = covariances @ dual[rows]
    return residuals


@full_precision()
def left_out_variances(
    kernel: nn.Module, x: Tensor, penalty: float, weights: Tensor, groups: Tensor
) -> tuple[Tensor, KernelRidge]:
    """`KernelRidge.variance` at each row (n,) for the fit without its group, and a fit of all rows to labels of 0."""
    weights = positive_weights(weights)
    prepared = _prepared(kernel, x, penalty, weights, True)
    variances = torch.empty_like(weights)
    for rows, covariances in _covariances(prepared.inverse(), groups):
        variances[rows] = covariances.diagonal(dim1=1, dim2=2)
    whole = KernelRidge(kernel, penalty)
    whole.state = RidgeFit.of(prepared.problem, prepared.solve(), prepared.evidence())
    return (variances - len(x) * penalty / weights).clamp_min(0), whole


def _prepared(kernel: nn.Module, x: Tensor, penalty: float, weights: Tensor, intercept: bool) -> PreparedCholesky:
    rows = as_rows(x, torch.zeros_like(weights), weights)
    return Cholesky().prepare(Problem(frozen_copy(kernel, x.device), rows, (penalty,), intercept))


def _covariances(inverse: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For all g groups of each size s at once: their rows (g, s), and (M_BB)^-1 as (g, s, s)."""
    order = groups.argsort(stable=True)
    _, codes, counts = groups[order].unique_consecutive(return_inverse=True, return_counts=True)
    for size in counts.unique().tolist():
        rows = order[counts[codes] == size].view(-1, size)
        yield rows, torch.linalg.inv(inverse[rows[:, :, None], rows[:, None]])


def positive_weights(weights: Tensor) -> Tensor:
    return weights.clamp_min(_LEAST_WEIGHT * weights.max())


def _all_single(groups: Tensor) -> bool:
    return int(groups.max()) + 1 == len(groups)
