"""Weighted kernel ridge regression, for one penalty or a path of them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import Data, as_features, as_labels, positive_number
from .kernel_model import KernelModel, RidgeFit, Workspace
from .rows import Rows, as_rows
from .runtime.precision import full_precision
from .runtime.team import Team
from .solvers import Job, Prepared, Problem, Solution, Solver, choose
from .solvers.base import Callback, counted_from
from .solvers.dual.base import RowWeights
from .state import frozen_copy, saved_as


@saved_as("KernelRidge")
class KernelRidge(KernelModel):
    """Minimises (1/n) sum_i w_i (f(x_i) + b - y_i)^2 + penalty |f|^2.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``; default ``RBF("median")``.
        penalty: default 1e-3. scikit-learn's alpha is n times this.
        solver: one from `solvers`. The default None picks the fastest exact one.
        intercept: whether b is free, which is the default, rather than 0.
    """

    def __init__(
        self,
        kernel: nn.Module | None = None,
        penalty: float = 1e-3,
        solver: Solver | None = None,
        intercept: bool = True,
    ) -> None:
        super().__init__(kernel, solver, intercept)
        self.penalty = positive_number(penalty, "penalty")

    @torch.no_grad()
    @full_precision()
    def fit(
        self,
        x: Data,
        y: Data = None,
        weights: Data = None,
        *,
        x_target: Data = None,
        start: Data = None,
        callback: Callback | None = None,
        keep: bool = False,
        device: torch.device | str | None = None,
        group: Any = None,
    ) -> Self:
        """Fit the rows, and return the model.

        Args:
            x: (n, d) rows, or without y an iterable of (x, y) or (x, y, weights) batches.
            y: (n,) or (n, k) labels.
            weights: (n,), used as given; default ones.
            x_target: (q, d) rows at which you will predict; default none. Iterations watch them, and Nyström may draw
                centres from them.
            start: earlier ``coefficients``, for an iterative solver to begin from; default none. They belong to the
                leading rows.
            callback: called with (iteration, relative residual) after each iteration; default none. Returning True
                stops the fit.
            keep: whether to keep the factor or preconditioner for `refit` and `resume` even if it is large; default
                False.
            device: where to compute; default that of x.
            group: a torch.distributed group, whose processes each pass their own rows and all get the model of all
                rows; default none.
        """
        rows = as_rows(x, y, weights, device, Team(group))
        with rows.team.together():
            first = _checked_start(start, len(rows.label_mean), rows)
            _check_callback(callback)
        problem = self._problem(rows, [self.penalty], x_target)
        if keep or callback is not None:
            problem = problem.owning_its_rows()
        self.release()  # so that two factors are never held at once
        prepared = self._prepare(problem, start is None, callback is None)
        with rows.team.in_step():
            solution = prepared.solve(None, first, callback)
            self.state = RidgeFit.of(problem, solution, prepared.evidence())
        stopped = callback is not None and not solution.converged
        if rows.team.size == 1 and (keep or stopped or prepared.worth_keeping):
            self._derived = Workspace(prepared)
        return self

    @torch.no_grad()
    @full_precision()
    def refit(self, y: Data, *, start: Data = None, callback: Callback | None = None) -> Self:
        """Fit new labels to the rows, weights, kernel and penalty of the last fit, reusing its factor.

        A fit whose centres are its rows makes the factor again if it has none. Fits over features, which include those
        of linear and polynomial kernels, need ``fit(..., keep=True)``.

        Args:
            y: (n,) or (n, k) labels, which are matched to the rows by position.
            start: as in `fit`.
            callback: as in `fit`.
        """
        _check_callback(callback)
        prepared = self._workspace.prepared or self._prepared_again()
        rows = prepared.problem.rows
        labels = as_labels(y, rows.examples[:1].expand(rows.count, -1)).detach()
        columns = labels.reshape(rows.count, -1).clone()
        first = _checked_start(start, columns.shape[1], rows)
        self._adopt(prepared, prepared.solve(columns, first, callback), columns, tuple(labels.shape[1:]))
        return self

    @torch.no_grad()
    @full_precision()
    def resume(self, callback: Callback | None = None) -> Self:
        """Go on with a fit that its callback or ``max_iter`` stopped. ``solution.history`` and the count carry on.

        After ``max_iter``, a large fit or one over features needs ``fit(..., keep=True)``.

        Args:
            callback: as in `fit`.
        """
        _check_callback(callback)
        before, workspace = self.solution, self._workspace
        if before.converged:
            return self
        if workspace.prepared is None:
            raise ValueError(
                "this model no longer holds its labels: go on with fit(x, y, weights, start=model.coefficients)"
            )
        counted = counted_from(before.iterations, callback)
        solution = workspace.prepared.solve(workspace.labels, before.coefficients[:, 0], counted).following(
            before.history
        )
        self._adopt(workspace.prepared, solution, workspace.labels, self.state.label_shape)
        return self

    def _adopt(self, prepared: Prepared, solution: Solution, labels: Tensor | None, shape: tuple[int, ...]) -> None:
        """Take a new solution on the same rows, whose variances stay as they are."""
        problem, before, variances = prepared.problem, self.state, self._workspace.variances
        # A factor that was made again may be another solver's, whose solution has other centres.
        evidence = before.evidence if prepared is self._workspace.prepared else prepared.evidence()
        fit = RidgeFit.of(problem if labels is None else problem.relabelled(labels), solution, evidence)
        self.state = replace(fit, label_shape=shape, columns=before.columns)
        self._derived = Workspace(prepared, labels, variances)

    def _prepared_again(self) -> Prepared:
        state = self.state
        if not isinstance(state.evidence, RowWeights):
            raise ValueError("this model does not hold its rows and weights: call fit(..., keep=True) before refit")
        weights = state.evidence.weights
        rows = as_rows(state.solution.centers, torch.zeros_like(weights), weights)
        problem = Problem(state.solution.kernel, rows, state.penalties, state.evidence.intercept, target=state.target)
        # The fit is exact, even if it was loaded into a model that has an approximate solver.
        solver = None if self.solver is None or self.solver.approximate else self.solver
        return choose(solver, Job.of(problem)).prepare(problem)


@saved_as("RidgePath")
class RidgePath(KernelModel):
    """The fits of `ridge_path`. Predictions, variances and attributes have a leading dimension over the penalties.

    Construct one only to load saved state into it.

    Args:
        kernel: as in `KernelRidge`.
        solver: likewise.
        intercept: likewise.
    """

    _row_dim = 1

    def __init__(self, kernel: nn.Module, solver: Solver | None = None, intercept: bool = True) -> None:
        super().__init__(kernel, solver, intercept)

    @property
    def penalties(self) -> tuple[float, ...]:
        """The p penalties, in the order given."""
        return self.state.penalties

    @property
    def loo_residuals(self) -> Tensor:
        """(p, n) or (p, n, k): each label less its prediction by the fit without its row, with n * penalty fixed."""
        if self.solution.loo_residuals is None:
            raise ValueError("this path has no leave-one-out residuals: pass leave_one_out=True to ridge_path")
        return self._shaped(self.solution.loo_residuals.movedim(1, 0))

    def select(self, index: int) -> KernelRidge:
        """One of the fits as a model of its own, with no further solve.

        Args:
            index: a position in `penalties`.
        """
        index, solution = range(len(self.penalties))[index], self.solution
        one = slice(index, index + 1)
        solution = replace(
            solution,
            kernel=frozen_copy(solution.kernel, solution.centers.device),
            coefficients=solution.coefficients[:, one].clone(),
            intercepts=solution.intercepts[one],
            hilbert_norms=solution.hilbert_norms[one],
            loo_residuals=None,
        )
        model = KernelRidge(self.kernel, self.penalties[index], self.solver, self.intercept)
        model.state = replace(self.state, solution=solution, penalties=self.penalties[one])
        return model

    def _shaped(self, values: Tensor) -> Tensor:
        return values if self.state.label_shape else values[..., 0]

    def _shaped_variances(self, variances: Tensor) -> Tensor:
        return variances.T


@torch.no_grad()
@full_precision()
def ridge_path(
    kernel: nn.Module,
    x: Data,
    y: Data,
    penalties: Iterable[float],
    weights: Data = None,
    solver: Solver | None = None,
    intercept: bool = True,
    *,
    leave_one_out: bool = False,
    x_target: Data = None,
    callback: Callback | None = None,
    device: torch.device | str | None = None,
    group: Any = None,
) -> RidgePath:
    """`KernelRidge` for every penalty, sharing factors and kernel passes: ``path(x_new)`` is (p, q) or (p, q, k).

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        x: (n, d) rows, or without y an iterable of (x, y) or (x, y, weights) batches.
        y: (n,) or (n, k) labels.
        penalties: p positive numbers.
        weights: (n,), used as given; default ones.
        solver: one from `solvers`; by default the fastest exact one.
        intercept: whether b is free, which is the default, rather than 0.
        leave_one_out: whether to compute ``path.loo_residuals``, which every solver but `ConjugateGradient` can;
            default False.
        x_target: (q, d) rows at which you will predict; default none. Iterations watch them, and Nyström may draw
            centres from them.
        callback: called with (iteration, relative residual) after each iteration; default none. Returning True stops
            the fit.
        device: where to compute; default that of x.
        group: a torch.distributed group, whose processes each pass their own rows and all get the model of all rows;
            default none.
    """
    if not isinstance(penalties, Iterable):
        raise TypeError(f"penalties must be a sequence of numbers, not {penalties!r}")
    _check_callback(callback)
    path = RidgePath(kernel, solver, intercept)
    problem = path._problem(as_rows(x, y, weights, device, Team(group)), penalties, x_target, leave_one_out)
    prepared = path._prepare(problem, callback is None)
    with problem.rows.team.in_step():
        path.state = RidgeFit.of(problem, prepared.solve(callback=callback), prepared.evidence())
    return path


def _checked_start(start: Data, outputs: int, rows: Rows) -> Tensor | None:
    if start is None:
        return None
    return as_features(start, "start", width=outputs).detach().to(rows.device, torch.float64)


def _check_callback(callback: Callback | None) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be None or a function of (iteration, residual), not {callback!r}")
