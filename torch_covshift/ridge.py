"""Weighted kernel ridge regression, for one penalty or a path of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import Columns, Data, as_features, as_penalties, like_input, positive_number
from .kernels.base import as_kernel, check_kernel
from .rows import Rows, as_rows
from .runtime.precision import full_precision
from .runtime.team import Team
from .solvers import Exact, Problem, Solution, Solver
from .solvers.probes import without_outliers
from .state import Model, fingerprint, frozen_copy, saved_as

_FLOAT32_PREDICTION_ERROR = 1e-4


@saved_as("RidgeFit")
@dataclass(frozen=True)
class RidgeFit:
    solution: Solution
    penalties: tuple[float, ...]
    label_shape: tuple[int, ...]  # () or (k,)
    width: int
    columns: Columns


class KernelModel(Model[RidgeFit]):
    """A fitted f(x) + b. Subclasses say how it is fitted, and may keep the leading dimension over penalties."""

    def __init__(self, kernel: nn.Module, solver: Solver | None, intercept: bool) -> None:
        super().__init__()
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be None or an instance such as solvers.Cholesky(), not {solver!r}")
        self.kernel, self.solver, self.intercept = as_kernel(kernel), solver, bool(intercept)

    def forward(self, x: Data) -> Tensor:
        """Predictions for x (q, d), on the model's device and in the dtype of x; differentiable in x."""
        state = self.state
        if torch.compiler.is_exporting():
            return self._shaped(state.solution(x if x.ndim == 2 else x[:, None]).movedim(1, 0)).to(x.dtype)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x)  # tracing would store the whole kernel block
        with full_precision():
            x = as_features(x, columns=state.columns, width=state.width).to(state.solution.centers.device)
            return self._shaped(state.solution(x).movedim(1, 0)).to(x.dtype)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise."""
        return like_input(self(x), x)

    @property
    def solution(self) -> Solution:
        """How the solve went: ``residual`` (true and relative), ``iterations`` and ``converged``."""
        return self.state.solution

    @property
    def coefficients(self) -> Tensor:
        """The weights of k(., z) at ``solution.centers``, which for an exact kernel solve are the training rows."""
        return self._shaped(self.solution.coefficients.movedim(1, 0))

    @property
    def bias(self) -> Tensor:
        """The intercept b."""
        return self._shaped(self.solution.intercepts)

    @property
    def hilbert_norm(self) -> Tensor:
        """|f| in the kernel's Hilbert space, for each output."""
        return self._shaped(self.solution.hilbert_norms)

    def _shaped(self, values: Tensor) -> Tensor:
        """From (penalties, ..., outputs) to the shape that the labels suggest."""
        return (values if self.state.label_shape else values[..., 0])[0]

    @torch.no_grad()
    @full_precision()
    def _solve(
        self,
        rows: Rows,
        penalties: Iterable[float],
        x_target: Data = None,
        start: Data = None,
        leave_one_out: bool = False,
    ) -> RidgeFit:
        with rows.team.together():
            penalties = as_penalties(penalties)
            kernel = frozen_copy(self.kernel, rows.device)
            for x, _, _ in rows:
                check_kernel(kernel, x)
            target = None if x_target is None else rows.as_features(x_target, "x_target")
            first = None if start is None else _padded_start(start, rows)
        problem = Problem(kernel, rows, penalties, self.intercept, leave_one_out, target, first)
        solver = self.solver or Exact()
        if rows.team.size > 1:
            _require_agreement(problem, solver)
        with rows.team.in_step():
            solution = solver.solve(problem)
        if rows.dtype == torch.float32 and _survives_float32(solution, without_outliers(rows.examples)):
            solution = replace(solution, dtype=torch.float32)
        return RidgeFit(solution, penalties, rows.label_shape, rows.width, rows.columns)


@saved_as("KernelRidge")
class KernelRidge(KernelModel):
    """Minimises (1/n) sum_i w_i (f(x_i) + b - y_i)^2 + penalty |f|^2, where scikit-learn's alpha is n * penalty.

    ``solver=None`` picks the fastest exact solver. ``intercept=False`` fixes b at 0.
    """

    def __init__(
        self, kernel: nn.Module, penalty: float = 1e-3, solver: Solver | None = None, intercept: bool = True
    ) -> None:
        super().__init__(kernel, solver, intercept)
        self.penalty = positive_number(penalty, "penalty")

    def fit(
        self,
        x: Data,
        y: Data = None,
        weights: Data = None,
        *,
        x_target: Data = None,
        start: Data = None,
        device: torch.device | str | None = None,
        group: Any = None,
    ) -> Self:
        """Fit x (n, d), y (n,) or (n, k) and weights (n,), or without y an iterable of (x, y[, weights]) batches.

        ``x_target`` guides the centres of `solvers.Nystrom`. ``start`` holds earlier coefficients of the leading
        rows, for conjugate gradients to begin from. ``device`` is where to compute, by default that of x. With a
        torch.distributed ``group``, each rank passes its own rows and all get the model of all rows.
        """
        self.state = self._solve(as_rows(x, y, weights, device, Team(group)), [self.penalty], x_target, start)
        return self


@saved_as("RidgePath")
class RidgePath(KernelModel):
    """The fits of `ridge_path`. Predictions and attributes have a leading dimension over the penalties."""

    def __init__(self, kernel: nn.Module, solver: Solver | None = None, intercept: bool = True) -> None:
        super().__init__(kernel, solver, intercept)

    @property
    def penalties(self) -> tuple[float, ...]:
        return self.state.penalties

    @property
    def loo_residuals(self) -> Tensor:
        """(p, n) or (p, n, k): each label less its prediction by the fit without its row, with n * penalty fixed."""
        if self.solution.loo_residuals is None:
            raise ValueError("this path has no leave-one-out residuals: pass leave_one_out=True to ridge_path")
        return self._shaped(self.solution.loo_residuals.movedim(1, 0))

    def select(self, index: int) -> KernelRidge:
        """The fit at ``penalties[index]`` as a model of its own, with no further solve."""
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
    device: torch.device | str | None = None,
    group: Any = None,
) -> RidgePath:
    """`KernelRidge` for every penalty, sharing factors and kernel passes: ``path(x_new)`` is (len(penalties), q).

    ``leave_one_out`` also computes ``path.loo_residuals``, which every solver but `ConjugateGradient` can.
    """
    if not isinstance(penalties, Iterable):
        raise TypeError(f"penalties must be a sequence of numbers, not {penalties!r}")
    path = RidgePath(kernel, solver, intercept)
    path.state = path._solve(as_rows(x, y, weights, device, Team(group)), penalties, x_target, None, leave_one_out)
    return path


def _require_agreement(problem: Problem, solver: Solver) -> None:
    """Ranks that solved different problems would mix them without a sign, or wait for each other for ever."""
    options = {name: value for name, value in vars(solver).items() if isinstance(value, str | int | float)}
    flags = problem.intercept, problem.leave_one_out, problem.target is None, problem.start is None
    problem.rows.team.agree("the settings of the fit", (problem.penalties, type(solver).__name__, options, flags))
    problem.rows.team.agree("the kernel or its parameters", fingerprint(problem.kernel))


def _padded_start(start: Data, rows: Rows) -> Tensor:
    first = as_features(start, "start", width=len(rows.label_mean)).detach().to(rows.device, torch.float64)
    if len(first) > rows.count:
        raise ValueError(f"start has {len(first)} rows, but x has only {rows.count}")
    return nn.functional.pad(first, (0, 0, 0, rows.count - len(first)))


def _survives_float32(solution: Solution, x: Tensor) -> bool:
    """Large coefficients of opposite signs can cancel more digits than float32 has."""
    exact, rounded = (replace(solution, dtype=dtype)(x) for dtype in (torch.float64, torch.float32))
    return bool(
        ((exact - rounded).norm(dim=0) <= _FLOAT32_PREDICTION_ERROR * (exact - exact.mean(0)).norm(dim=0)).all()
    )
