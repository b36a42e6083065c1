"""One kernel tried at several penalties: its held-out residuals, and the fit on all rows at any of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..ridge import KernelRidge, ridge_path
from ..selection.doubly_robust import MOST_DENSE_TARGET_ROWS, DoublyRobustPath, doubly_robust_path
from ..selection.validation import Split, held_out_residuals, held_out_rows, holdout_order, make_splits, part_fitter
from ..solvers import Cholesky, ConjugateGradient, Exact, Job, Nystrom, Solver

MOST_LEAVE_ONE_OUT_ROWS = 2500
MOST_EXACT_ROWS = 25_000
NYSTROM_CENTERS = 2000
_MOST_STORED_ROWS = 8000
_FOLDS = 5
_MOST_FOLDED_ROWS = 40_000  # more would sharpen no choice, and would only cost time
_ENOUGH_HELD_ROWS = 2000


def solver_for(x: Tensor, given: Solver | None, seed: int, default_kernels: bool) -> Solver:
    """The solver for these rows. A dense one that cannot hold them is refused now, before kernels are learned."""
    if given is not None and given.dense:
        given.check(Job(nn.Identity(), x[:1], len(x)))
    if given is not None:
        return given
    if len(x) > MOST_EXACT_ROWS:
        return Nystrom(NYSTROM_CENTERS, seed=seed)
    if default_kernels and x.is_cpu and len(x) > _MOST_STORED_ROWS:
        return ConjugateGradient(backend="fused")  # which never keeps the matrix: gigabytes, for few iterations
    return Exact()


@dataclass(frozen=True)
class Trial:
    penalties: Sequence[float]
    residuals: Tensor  # (p, h, k) at `Bench.held`
    fit: Callable[[int], nn.Module]  # on all rows, at the penalty with this index


class Bench:
    """Holds out the same rows from every trial, so that trials can be compared row by row."""

    def __init__(self, x: Tensor, x_target: Tensor | None, solver: Solver, seed: int, closed_form: bool = True) -> None:
        self.x, self.x_target, self.solver, self.seed = x, x_target, solver, seed
        self.splits: list[Split] = []
        if not (closed_form and len(x) <= MOST_LEAVE_ONE_OUT_ROWS and isinstance(solver, Exact | Cholesky)):
            splits = make_splits(len(x), min(_FOLDS, len(x)), seed, x.device, _MOST_FOLDED_ROWS)
            self.splits = splits[: math.ceil(_ENOUGH_HELD_ROWS / len(splits[0][1]))]
        self.held = held_out_rows(self.splits) if self.splits else slice(None)

    def can_weigh(self, weights: Tensor) -> bool:
        """Whether the held-out rows, and the rows of every fit, have an effective sample size of at least 2."""
        parts = [weights[self.held], *(weights[kept] for kept, _ in self.splits)]
        return all(part.sum() ** 2 / part.square().sum() >= 2 for part in parts)

    def ridge(self, kernel: nn.Module, y: Tensor, penalties: Sequence[float], weights: Tensor) -> Trial:
        if not self.splits:
            path = ridge_path(kernel, self.x, y, penalties, weights, self.solver, leave_one_out=True)
            return Trial(penalties, path.loo_residuals, path.select)

        def fit(index: int) -> KernelRidge:
            return KernelRidge(kernel, penalties[index], self.solver).fit(self.x, y, weights, x_target=self.x_target)

        fitter = part_fitter(kernel, self.x, y, penalties, weights, self.solver, True, self.x_target)
        return Trial(penalties, held_out_residuals(fitter, self.x, y, self.splits), fit)

    def doubly_robust(
        self, kernel: nn.Module, y: Tensor, penalties: Sequence[float], weights: Tensor, pilot_penalty: float
    ) -> Trial:
        target, pilot = self.target_sample(MOST_DENSE_TARGET_ROWS), KernelRidge(kernel, pilot_penalty, self.solver)

        def path(rows: Tensor | slice, tried: Sequence[float] = penalties) -> DoublyRobustPath:
            x = self.x[rows]
            return doubly_robust_path(kernel, x, y[rows], target, tried, weights[rows], pilot=pilot, seed=self.seed)

        residuals = held_out_residuals(path, self.x, y, self.splits)
        return Trial(penalties, residuals, lambda index: path(slice(None), [penalties[index]]))

    def target_sample(self, size: int) -> Tensor:
        """Up to ``size`` target rows, or source rows if there is no target."""
        rows = self.x if self.x_target is None else self.x_target
        return rows[holdout_order(len(rows), self.seed, rows.device)[:size]]
