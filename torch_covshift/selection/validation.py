"""Estimates of the target risk from held-out source rows, weighted by the likelihood ratio."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..grouping import numbered
from ..inputs import (
    Data,
    as_features,
    as_groups,
    as_labels,
    as_penalties,
    as_weights,
    positive_integer,
    require_same_order,
)
from ..preprocessing.copies import groups_with_copies
from ..ratios.samples import totals
from ..ridge import RidgePath, ridge_path
from ..runtime.randomness import random_stream, shuffled
from ..solvers import Solver
from .left_out import has_closed_form, left_out_residuals

_FOLDS_FOR_WANT_OF_A_CLOSED_FORM = 20

Split = tuple[Tensor, Tensor]  # the rows fitted and the rows held out
Predictor = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Selection:
    """The estimated target risk of the fit with weights ratio^exponent, for each exponent and penalty."""

    exponents: tuple[float, ...]
    penalties: tuple[float, ...]
    risks: Tensor  # (exponents, penalties)

    @property
    def exponent(self) -> float:
        return self.exponents[int(self.risks.argmin()) // len(self.penalties)]

    @property
    def penalty(self) -> float:
        return self.penalties[int(self.risks.argmin()) % len(self.penalties)]


@torch.no_grad()
def cross_validate(
    kernel: nn.Module,
    x: Data,
    y: Data,
    penalties: Iterable[float],
    ratios: Data = None,
    *,
    weights: Data = None,
    groups: Data = None,
    exponents: Iterable[float] = (0.0, 0.5, 1.0),
    folds: int | None = 5,
    solver: Solver | None = None,
    intercept: bool = True,
    seed: int = 0,
) -> Selection:
    """sum_i w_i ratio_i r_i^2 / sum_i w_i ratio_i, where r_i is the residual of the fit without row i's fold.

    x, y: rows (n, d) and labels (n,) or (n, k).
    penalties: those to try. Every fit keeps n * penalty as it is for all rows.
    ratios: (n,), q / p at x; by default ones.
    weights: (n,), the survey weights w; by default ones.
    groups: (n,) labels of any type. A group is held out whole, and so are the copies of a row.
    exponents: the fits have weights w * ratio^exponent.
    folds: their number; None leaves out one group at a time, in closed form. For groups of several rows that needs
        the dense solver and at most 4,000 rows; otherwise there are 20 folds.
    """
    require_same_order(x, y, ratios, weights, groups)
    x, y = labelled_rows(x, y)
    ratios = usable_weights(ratios, x, "ratios")
    weights = usable_weights(weights, x, "weights")
    mass = usable_weights(weights * ratios, x, "weights times ratios")
    groups = held_together(x, y, groups)
    penalties, exponents = as_penalties(penalties), tuple(exponents)
    if not exponents or not all(0 <= exponent <= 1 for exponent in exponents):
        raise ValueError(f"exponents must be one or more numbers from 0 to 1, not {exponents}")
    if folds is None and not has_closed_form(groups, solver):
        folds = min(group_count(groups), _FOLDS_FOR_WANT_OF_A_CLOSED_FORM)
    splits = None if folds is None else make_splits(groups, folds, seed)

    def risks(fit_weights: Tensor) -> Tensor:
        if splits is None:
            residuals = left_out_residuals(kernel, x, y, penalties, fit_weights, groups, solver, intercept)
            return target_risk(residuals, mass)
        fitter = part_fitter(kernel, x, y, penalties, fit_weights, solver, intercept)
        return target_risk(held_out_residuals(fitter, x, y, splits), mass[held_out_rows(splits)])

    return Selection(exponents, penalties, torch.stack([risks(weights * ratios**power) for power in exponents]))


def leave_one_out(
    kernel: nn.Module,
    x: Data,
    y: Data,
    penalties: Iterable[float],
    ratios: Data = None,
    *,
    weights: Data = None,
    groups: Data = None,
    exponents: Iterable[float] = (0.0, 0.5, 1.0),
    solver: Solver | None = None,
    intercept: bool = True,
) -> Selection:
    """`cross_validate` with one row, or one group, in each fold, at the cost of one factorisation for each exponent."""
    options: dict[str, Any] = {"weights": weights, "groups": groups, "solver": solver, "intercept": intercept}
    return cross_validate(kernel, x, y, penalties, ratios, exponents=exponents, folds=None, **options)


def labelled_rows(x: Data, y: Data) -> tuple[Tensor, Tensor]:
    """Checked x (n, d) and y (n, k), with enough rows to hold one out."""
    x = as_features(x).detach()
    y = as_labels(y, x).detach()
    if len(x) < 2:
        raise ValueError(f"x needs at least 2 rows, but has {len(x)}")
    return x, y.reshape(len(x), -1)


def target_rows(x_target: Data, x: Tensor, columns: tuple[str, ...] | None) -> Tensor:
    rows = as_features(x_target, "x_target", columns=columns, width=x.shape[1]).detach().to(x.device)
    if len(rows) == 0:
        raise ValueError("x_target has no rows")
    return rows


def usable_weights(weights: Data, x: Tensor, name: str) -> Tensor:
    weights = as_weights(weights, x, name).detach()
    if not weights.any():
        raise ValueError(f"{name} are all zero")
    return weights


def holdout_order(count: int, seed: int, device: torch.device) -> Tensor:
    return shuffled(count, random_stream(seed, "held-out rows"), device)


def held_together(x: Tensor, y: Tensor, groups: Data) -> Tensor:
    """(n,) codes of the rows that must be held out together: the user's groups, joined by copies of a row."""
    return require_groups(groups_with_copies(x, y, as_groups(groups, x)))


def require_groups(groups: Tensor) -> Tensor:
    if group_count(groups) < 2:
        raise ValueError("groups puts all rows in one group, but at least 2 are needed to hold one out")
    return groups


def group_count(groups: Tensor) -> int:
    return int(groups.max()) + 1


def group_sums(values: Tensor, groups: Tensor) -> Tensor:
    """From values (n, ...) to the sum in each group."""
    return totals(values, groups, group_count(groups))


def deal_folds(groups: Tensor, folds: int, seed: int) -> Tensor:
    """(n,): a random fold for each row, with equally many whole groups in each fold."""
    count = group_count(groups)
    return (holdout_order(count, seed, groups.device).argsort() * folds // count)[groups]


def make_splits(groups: Tensor, folds: int, seed: int, most_rows: int | None = None) -> list[Split]:
    """Random folds of whole groups, for codes (n,): of all rows, or of ``most_rows`` drawn from them."""
    rows = shuffled(len(groups), random_stream(seed, "folded rows"), groups.device)[:most_rows]
    groups = numbered(groups[rows])
    if not 2 <= positive_integer(folds, "folds") <= group_count(groups):
        raise ValueError(f"folds must be from 2 to the number of rows or groups, {group_count(groups)}, not {folds}")
    dealt = deal_folds(groups, folds, seed)
    return [(rows[dealt != fold], rows[dealt == fold]) for fold in range(folds)]


def held_out_rows(splits: Sequence[Split]) -> Tensor:
    return torch.cat([held for _, held in splits])


def held_out_residuals(fit: Callable[[Tensor], Predictor], x: Tensor, y: Tensor, splits: Sequence[Split]) -> Tensor:
    """(p, h, k) at `held_out_rows`, where ``fit(rows)`` gives a path of p fits."""
    return torch.cat([y[held] - fit(kept)(x[held]) for kept, held in splits], 1)


def part_fitter(
    kernel: nn.Module,
    x: Tensor,
    y: Tensor,
    penalties: Sequence[float],
    weights: Tensor,
    solver: Solver | None,
    intercept: bool,
    x_target: Tensor | None = None,
) -> Callable[[Tensor], RidgePath]:
    """`ridge_path` on any part of the rows, with n * penalty as it is for all."""

    def fit(rows: Tensor) -> RidgePath:
        raised = [penalty * len(x) / len(rows) for penalty in penalties]
        return ridge_path(kernel, x[rows], y[rows], raised, weights[rows], solver, intercept, x_target=x_target)

    return fit


def target_risk(residuals: Tensor, ratios: Tensor) -> Tensor:
    """The weighted mean square of residuals (..., h, k), over rows and outputs."""
    return residuals.square().mean(-1) @ ratios / ratios.sum()


def gain_over(
    residuals: Tensor, reference: Tensor, ratios: Tensor, groups: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """How much lower the target risk of residuals (p, h, k) is than that of ``reference``, and the standard error.

    The ratios count as random too, so that a gain at a few heavy rows is never more than a few errors large.
    The rows of one of the ``groups`` (h,) count as one observation.
    """
    terms = ((reference.square() - residuals.square()).mean(-1) * ratios / ratios.sum()).movedim(-1, 0)
    terms = terms if groups is None else group_sums(terms, numbered(groups))
    return terms.sum(0), terms.std(0, correction=0) * len(terms) ** 0.5
