"""Kernels, penalties and strengths of weighting, compared by the target risk that held-out source rows estimate."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import Data, as_penalties, require_same_length, require_same_order, usable_weights
from ..kernels.base import as_kernel
from ..kernels.median import awaits_median, set_medians
from ..solvers import Solver
from ..state import frozen_copy
from .left_out import has_closed_form, left_out_residuals
from .validation import (
    Split,
    group_count,
    held_out_residuals,
    held_out_rows,
    held_together,
    holdout_order,
    labelled_rows,
    make_splits,
    part_fitter,
    target_risk,
)

FOLDS_FOR_WANT_OF_A_CLOSED_FORM = 20

Kernels = nn.Module | Iterable[nn.Module]


@dataclass(frozen=True)
class Selection:
    """The estimated target risk of each fit that was tried, and the choice with the least.

    Attributes:
        exponents: those tried. A fit has the weights ratio^exponent.
        penalties: those tried.
        risks: (exponents, penalties), or (kernels, exponents, penalties) if a list of kernels was given.
        kernels: those tried. One with the lengthscale "median" is here as a copy that has the number.
    """

    exponents: tuple[float, ...]
    penalties: tuple[float, ...]
    risks: Tensor
    kernels: tuple[nn.Module, ...] = ()

    @property
    def kernel(self) -> nn.Module:
        """The best kernel."""
        return self.kernels[int(self.risks.argmin()) // len(self.penalties) // len(self.exponents)]

    @property
    def exponent(self) -> float:
        """The best exponent."""
        return self.exponents[int(self.risks.argmin()) // len(self.penalties) % len(self.exponents)]

    @property
    def penalty(self) -> float:
        """The best penalty, for a fit of all the rows."""
        return self.penalties[int(self.risks.argmin()) % len(self.penalties)]


def cross_validate(
    kernel: Kernels,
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

    Args:
        kernel: a kernel, or a list of them to try on the same folds.
        x: (n, d) rows.
        y: (n,) or (n, k) labels.
        penalties: those to try. Every fit keeps n * penalty as it is for all rows.
        ratios: (n,), q / p at x; default ones.
        weights: (n,), the survey weights w; default ones.
        groups: (n,) labels of any type. A group is held out whole, and so are the copies of a row.
        exponents: those to try, from 0 to 1. The fits have the weights w * ratio^exponent.
        folds: their number. None means `leave_one_out`.
        solver: as in `KernelRidge`; by default the fastest exact one.
        intercept: as in `KernelRidge`.
        seed: of the folds.
    """
    grid = _Grid(kernel, x, y, penalties, ratios, weights, groups, exponents, solver, intercept)
    if folds is None and not has_closed_form(grid.groups, solver):
        folds = min(group_count(grid.groups), FOLDS_FOR_WANT_OF_A_CLOSED_FORM)
    return grid.search(None if folds is None else make_splits(grid.groups, folds, seed))


def leave_one_out(
    kernel: Kernels,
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
    """`cross_validate` with one row, or one group, in each fold, from one factorisation for each kernel and exponent.

    For groups of several rows that closed form needs the dense solver and few rows. Otherwise folds stand in for it.

    Args:
        kernel: a kernel, or a list of them to try.
        x: (n, d) rows.
        y: (n,) or (n, k) labels.
        penalties: those to try.
        ratios: (n,), q / p at x; default ones.
        weights: (n,), the survey weights w; default ones.
        groups: (n,) labels of any type. A group is held out whole, and so are the copies of a row.
        exponents: those to try, from 0 to 1. The fits have the weights w * ratio^exponent.
        solver: any but `ConjugateGradient`; by default an exact one.
        intercept: as in `KernelRidge`.
    """
    return cross_validate(
        kernel,
        x,
        y,
        penalties,
        ratios,
        weights=weights,
        groups=groups,
        exponents=exponents,
        folds=None,
        solver=solver,
        intercept=intercept,
    )


def hold_out(
    kernel: Kernels,
    x: Data,
    y: Data,
    penalties: Iterable[float],
    ratios: Data = None,
    *,
    weights: Data = None,
    groups: Data = None,
    exponents: Iterable[float] = (0.0, 0.5, 1.0),
    held: float | Data = 0.2,
    solver: Solver | None = None,
    intercept: bool = True,
    seed: int = 0,
) -> Selection:
    """`cross_validate` on a single split, which is enough at large n: one path for each kernel and exponent.

    Args:
        kernel: a kernel, or a list of them to try on the same split.
        x: (n, d) rows.
        y: (n,) or (n, k) labels.
        penalties: those to try. Every fit keeps n * penalty as it is for all rows.
        ratios: (n,), q / p at x; default ones.
        weights: (n,), the survey weights w; default ones.
        groups: (n,) labels of any type. A random split holds out a group whole, and so the copies of a row.
        exponents: those to try, from 0 to 1. The fits have the weights w * ratio^exponent.
        held: the share of the rows or groups to hold out at random, or (n,) booleans that are true on the rows to
            hold out, such as the latest ones.
        solver: as in `KernelRidge`; by default the fastest exact one.
        intercept: as in `KernelRidge`.
        seed: of the random split.
    """
    require_same_order(x, held)
    grid = _Grid(kernel, x, y, penalties, ratios, weights, groups, exponents, solver, intercept)
    mask = _random_mask(grid.groups, float(held), seed) if isinstance(held, numbers.Real) else _given_mask(held, grid.x)
    if not (grid.mass[mask].any() and grid.mass[~mask].any()):
        raise ValueError("held must leave rows with a positive weight and ratio on both sides of the split")
    return grid.search([((~mask).nonzero()[:, 0], mask.nonzero()[:, 0])])


def is_list(kernel: Kernels) -> bool:
    return isinstance(kernel, nn.ModuleList) or (
        isinstance(kernel, Iterable) and not isinstance(kernel, nn.Module | str)
    )


def candidate_kernels(kernel: Kernels, x: Tensor, weights: Tensor) -> tuple[nn.Module, ...]:
    """The kernels to try. A lengthscale "median" is set once from all rows, so that every fit has the same kernel."""
    given: list[Any] = list(kernel) if is_list(kernel) else [kernel]  # type: ignore[arg-type]
    if not given:
        raise ValueError("kernel is an empty list")
    return tuple(
        set_medians(frozen_copy(ours, x.device), x, weights) if awaits_median(ours) else each
        for each, ours in zip(given, map(as_kernel, given))
    )


class _Grid:
    """The checked arguments of a search."""

    def __init__(
        self,
        kernel: Kernels,
        x: Data,
        y: Data,
        penalties: Iterable[float],
        ratios: Data,
        weights: Data,
        groups: Data,
        exponents: Iterable[float],
        solver: Solver | None,
        intercept: bool,
    ) -> None:
        require_same_order(x, y, ratios, weights, groups)
        self.x, self.y = labelled_rows(x, y)
        self.ratios = usable_weights(ratios, self.x, "ratios")
        self.weights = usable_weights(weights, self.x, "weights")
        self.mass = usable_weights(self.weights * self.ratios, self.x, "weights times ratios")
        self.groups = held_together(self.x, self.y, groups)
        self.penalties = as_penalties(penalties)
        self.exponents = tuple(exponents)
        if not self.exponents or not all(0 <= exponent <= 1 for exponent in self.exponents):
            raise ValueError(f"exponents must be one or more numbers from 0 to 1, not {self.exponents}")
        self.several = is_list(kernel)
        self.kernels = candidate_kernels(kernel, self.x, self.weights)
        self.solver = solver
        self.intercept = intercept

    @torch.no_grad()
    def search(self, splits: list[Split] | None) -> Selection:
        """On these splits, or with None by leaving out one group at a time."""
        # Without a shift, every exponent gives the same fit.
        exponents = self.exponents[:1] if (self.ratios == 1).all() else self.exponents
        found = [self._risks(as_kernel(kernel), power, splits) for kernel in self.kernels for power in exponents]
        risks = torch.stack(found).unflatten(0, (len(self.kernels), -1))
        risks = risks.expand(-1, len(self.exponents), -1).contiguous()
        return Selection(self.exponents, self.penalties, risks if self.several else risks[0], self.kernels)

    def _risks(self, kernel: nn.Module, exponent: float, splits: list[Split] | None) -> Tensor:
        """(penalties,)."""
        problem = kernel, self.x, self.y, self.penalties, self.weights * self.ratios**exponent
        if splits is None:
            return target_risk(left_out_residuals(*problem, self.groups, self.solver, self.intercept), self.mass)
        residuals = held_out_residuals(part_fitter(*problem, self.solver, self.intercept), self.x, self.y, splits)
        return target_risk(residuals, self.mass[held_out_rows(splits)])


def _random_mask(groups: Tensor, share: float, seed: int) -> Tensor:
    if not 0 < share < 1:
        raise ValueError(f"held must be a share between 0 and 1, or a boolean for each row, not {share}")
    count = group_count(groups)
    taken = min(max(1, round(share * count)), count - 1)
    return (holdout_order(count, seed, groups.device).argsort() < taken)[groups]


def _given_mask(held: Data, x: Tensor) -> Tensor:
    values = np.asarray(held.cpu() if isinstance(held, Tensor) else held)
    if values.dtype != bool or values.ndim != 1:
        raise ValueError(f"held must be a share or a boolean for each row, not {values.dtype} of shape {values.shape}")
    require_same_length(x, values, "held")
    return torch.tensor(values.copy(), device=x.device)
