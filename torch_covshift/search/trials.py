"""One kernel tried at several penalties: its held-out residuals, and the fit on all rows at any of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ridge import KernelRidge, ridge_path
from ..selection.doubly_robust import DoublyRobustPath, doubly_robust_path
from ..selection.left_out import factors_exactly, left_out_residuals, left_out_variances
from ..selection.sizes import Sizes
from ..selection.validation import (
    Split,
    group_count,
    held_out_residuals,
    held_out_rows,
    holdout_order,
    make_splits,
    part_fitter,
)
from ..solvers import ConjugateGradient, Exact, Nystrom, Solver
from ..state import saved_as
from .patchwork import Patches, PatchSystem

_FOLDS = 5
_MOST_FOLDED_ROWS = 40_000  # more would sharpen no choice, and would only cost time
_ENOUGH_HELD_ROWS = 2000
_ENOUGH_HELD_GROUPS = 400
_GAUGE_ROWS = 500  # each query costs the square of this


def solver_for(x: Tensor, given: Solver | None, sizes: Sizes, seed: int, default_kernels: bool) -> Solver:
    """The user's solver, or else the one for so many rows."""
    if given is not None:
        return given
    if len(x) > sizes.exact_rows:
        return Nystrom(sizes.centres, seed=seed)
    if default_kernels and x.is_cpu and len(x) > sizes.stored_rows:
        return ConjugateGradient(store_matrix=False)
    return Exact()


@dataclass(frozen=True)
class Trial:
    penalties: Sequence[float]
    residuals: Tensor  # (p, h, k) at `Bench.held`
    fit: Callable[[int], nn.Module]  # on all rows, at the penalty with this index


@saved_as("Gauge")
@dataclass(frozen=True)
class Gauge:
    """How unsure a fit is at a row: the variance of its Gaussian process there, over the typical noise variance.

    If ``ridge`` holds only a sample of the source, it overstates that. Then only what passes ``usual`` counts.
    """

    ridge: KernelRidge
    damping: float
    usual: float

    def __call__(self, x: Tensor) -> Tensor:
        return (self.ridge.variance(x) - self.usual).clamp_min(0) / self.damping


class Bench:
    """Holds out the same whole groups from every trial, so that trials can be compared row by row.

    Without ``splits``, each group is left out in turn, in closed form.
    """

    def __init__(
        self,
        x: Tensor,
        groups: Tensor,
        x_target: Tensor | None,
        solver: Solver | Patches,
        sizes: Sizes,
        seed: int,
        closed_form: bool = True,
    ) -> None:
        self.x = x
        self.groups = groups
        self.x_target = x_target
        self.solver = solver
        self.sizes = sizes
        self.seed = seed
        self.grouped = group_count(groups) < len(x)
        self.in_patches = isinstance(solver, Patches)
        self.dense = closed_form and len(x) <= sizes.leave_one_out_rows and factors_exactly(solver)  # type: ignore[arg-type]
        self.splits = [] if self.dense or (self.in_patches and not self.grouped) else _enough_splits(groups, seed)
        self.held = held_out_rows(self.splits) if self.splits else torch.arange(len(x), device=x.device)

    def can_weigh(self, weights: Tensor) -> bool:
        """Whether the held-out rows, and the rows of every fit, have an effective sample size of at least 2."""
        parts = [weights[self.held], *(weights[kept] for kept, _ in self.splits)]
        return all(part.sum() ** 2 / part.square().sum() >= 2 for part in parts)

    def ridge(self, kernel: nn.Module, y: Tensor, penalties: Sequence[float], weights: Tensor) -> Trial:
        solver = self.solver
        if isinstance(solver, Patches):
            return self._in_patches(kernel, y, penalties[0], weights, solver)
        if not (self.splits or self.grouped):
            path = ridge_path(kernel, self.x, y, penalties, weights, solver, leave_one_out=True)
            return Trial(penalties, path.loo_residuals, lambda index: path.select(index).forget_rows())

        def fit(index: int) -> KernelRidge:
            ridge = KernelRidge(kernel, penalties[index], solver)
            return ridge.fit(self.x, y, weights, x_target=self.x_target).forget_rows().release()

        if not self.splits:
            return Trial(penalties, left_out_residuals(kernel, self.x, y, penalties, weights, self.groups), fit)
        fitter = part_fitter(kernel, self.x, y, penalties, weights, solver, True, self.x_target)
        return Trial(penalties, held_out_residuals(fitter, self.x, y, self.splits), fit)

    def _in_patches(self, kernel: nn.Module, y: Tensor, penalty: float, weights: Tensor, options: Patches) -> Trial:
        def fit(rows: Tensor | slice) -> tuple[nn.Module, Tensor]:
            return PatchSystem(kernel, self.x[rows], self.x_target, options).fit(
                y[rows], len(self.x) * penalty, weights[rows]
            )

        if self.splits:
            residuals = held_out_residuals(lambda rows: lambda x: fit(rows)[0](x)[None], self.x, y, self.splits)
            return Trial([penalty], residuals, lambda _: fit(slice(None))[0])
        model, residuals = fit(slice(None))
        return Trial([penalty], residuals[None], lambda _: model)

    def doubly_robust(
        self, kernel: nn.Module, y: Tensor, penalties: Sequence[float], weights: Tensor, pilot_penalty: float
    ) -> Trial:
        target = self.target_sample(self.sizes.dense_target_rows)
        assert isinstance(self.solver, Solver)
        pilot = KernelRidge(kernel, pilot_penalty, self.solver)

        def path(rows: Tensor | slice, tried: Sequence[float] = penalties) -> DoublyRobustPath:
            x, groups = self.x[rows], self.groups[rows]
            return doubly_robust_path(
                kernel, x, y[rows], target, tried, weights[rows], pilot=pilot, groups=groups, seed=self.seed
            )

        residuals = held_out_residuals(path, self.x, y, self.splits)
        return Trial(penalties, residuals, lambda index: path(slice(None), [penalties[index]]))

    def gauge(self, kernel: nn.Module, penalty: float, weights: Tensor) -> tuple[Gauge, Tensor]:
        """The `Gauge` for a fit with these weights (n,), and what it reads (h,) at the rows when they are held out."""
        damping = len(self.x) * penalty
        if self.dense:
            variances, ridge = left_out_variances(kernel, self.x, penalty, weights, self.groups)
            return Gauge(ridge, damping, 0.0), variances / damping
        split = self.splits[0] if self.splits else holdout_order(len(self.x), self.seed, self.x.device).chunk(2)
        kept, held = (rows[:_GAUGE_ROWS] for rows in split)
        ridge = KernelRidge(kernel, penalty).fit(self.x[kept], torch.zeros_like(weights[kept]), weights[kept])
        usual = float(ridge.variance(self.x[held]).max())
        return Gauge(ridge, damping, usual), torch.zeros_like(weights[self.held])

    def target_sample(self, size: int) -> Tensor:
        """Up to ``size`` target rows, or source rows if there is no target."""
        rows = self.x if self.x_target is None else self.x_target
        return rows[holdout_order(len(rows), self.seed, rows.device)[:size]]


def _enough_splits(groups: Tensor, seed: int) -> list[Split]:
    splits = make_splits(groups, min(_FOLDS, group_count(groups)), seed, _MOST_FOLDED_ROWS)
    for count in range(1, len(splits)):
        held = held_out_rows(splits[:count])
        if len(held) >= _ENOUGH_HELD_ROWS and len(groups[held].unique()) >= _ENOUGH_HELD_GROUPS:
            return splits[:count]
    return splits
