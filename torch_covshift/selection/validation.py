"""Splits of the source, and the target risk that their held-out rows estimate under the likelihood ratio."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..grouping import numbered
from ..inputs import (
    Data,
    as_features,
    as_groups,
    as_labels,
    positive_integer,
)
from ..preprocessing.copies import groups_with_copies
from ..ratios.samples import totals
from ..ridge import RidgePath, ridge_path
from ..runtime.randomness import random_stream, shuffled
from ..solvers import Solver

Split = tuple[Tensor, Tensor]  # the rows fitted and the rows held out
Predictor = Callable[[Tensor], Tensor]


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
