"""Estimates of the target risk from held-out source rows, weighted by the likelihood ratio."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, as_labels, as_penalties, as_weights, positive_integer
from ..ridge import RidgePath, ridge_path
from ..runtime.randomness import random_stream, shuffled
from ..solvers import Solver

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
    exponents: Iterable[float] = (0.0, 0.5, 1.0),
    folds: int | None = 5,
    solver: Solver | None = None,
    intercept: bool = True,
    seed: int = 0,
) -> Selection:
    """sum_i ratio_i r_i^2 / sum_i ratio_i, where r_i is the residual of the fit without row i's fold.

    x is (n, d), y is (n,) or (n, k), and ``ratios`` (n,) holds q / p at x. ``folds=None`` leaves out one row at a
    time, in closed form. Every fit keeps n * penalty as it is for all rows.
    """
    x, y = labelled_rows(x, y)
    ratios, penalties, exponents = usable_weights(ratios, x, "ratios"), as_penalties(penalties), tuple(exponents)
    if not exponents or not all(0 <= exponent <= 1 for exponent in exponents):
        raise ValueError(f"exponents must be one or more numbers from 0 to 1, not {exponents}")
    splits = None if folds is None else make_splits(len(x), folds, seed, x.device)

    def risks(weights: Tensor) -> Tensor:
        if splits is None:
            path = ridge_path(kernel, x, y, penalties, weights, solver, intercept, leave_one_out=True)
            return target_risk(path.loo_residuals, ratios)
        residuals = held_out_residuals(part_fitter(kernel, x, y, penalties, weights, solver, intercept), x, y, splits)
        return target_risk(residuals, ratios[held_out_rows(splits)])

    return Selection(exponents, penalties, torch.stack([risks(ratios**exponent) for exponent in exponents]))


def leave_one_out(
    kernel: nn.Module,
    x: Data,
    y: Data,
    penalties: Iterable[float],
    ratios: Data = None,
    *,
    exponents: Iterable[float] = (0.0, 0.5, 1.0),
    solver: Solver | None = None,
    intercept: bool = True,
) -> Selection:
    """`cross_validate` with one row in each fold, at the cost of one factorisation for each exponent."""
    return cross_validate(
        kernel, x, y, penalties, ratios, exponents=exponents, folds=None, solver=solver, intercept=intercept
    )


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


def make_splits(count: int, folds: int, seed: int, device: torch.device, most_rows: int | None = None) -> list[Split]:
    """Random folds of ``count`` rows, or of ``most_rows`` drawn from them."""
    if not 2 <= positive_integer(folds, "folds") <= count:
        raise ValueError(f"folds must be from 2 to the number of rows, {count}, not {folds}")
    parts = holdout_order(count, seed, device)[:most_rows].tensor_split(folds)
    return [(torch.cat(parts[:fold] + parts[fold + 1 :]), parts[fold]) for fold in range(folds)]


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


def gain_over(residuals: Tensor, reference: Tensor, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """How much lower the target risk of residuals (..., h, k) is than that of ``reference``, and the standard error.

    The ratios count as random too, so that a gain at a few heavy rows is never more than a few errors large.
    """
    terms = (reference.square() - residuals.square()).mean(-1) * ratios / ratios.sum()
    return terms.sum(-1), terms.std(-1, correction=0) * len(ratios) ** 0.5
