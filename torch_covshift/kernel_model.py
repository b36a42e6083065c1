"""What every fitted kernel expansion offers: predictions, variances, and how its solve went."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import Columns, Data, as_penalties, like_input
from .kernels import RBF
from .kernels.base import as_kernel, check_kernel
from .kernels.median import set_medians
from .queries import as_queries, row_wise
from .rows import Rows, as_rows
from .runtime.precision import full_precision
from .runtime.process import is_traced
from .solvers import Exact, Job, Prepared, Problem, Solution, Solver, choose
from .solvers.base import check_solver
from .solvers.dual.base import RowWeights
from .solvers.few_queries import FewQueries, are_few
from .solvers.precision import label_dtype, prediction_dtype
from .solvers.probes import SMALL_FIT, LabelledSample, Probes
from .solvers.variances import Evidence, Variances
from .state import Model, fingerprint, frozen_copy, saved_as


@saved_as("RidgeFit")
@dataclass(frozen=True)
class RidgeFit:
    solution: Solution
    penalties: tuple[float, ...]
    label_shape: tuple[int, ...]  # () or (k,)
    width: int
    columns: Columns
    evidence: Evidence | None = None  # None in format 1, and after `forget_rows`
    label_dtype: torch.dtype = torch.float32  # the narrowest in which predictions keep the labels' digits
    target: Tensor | None = None  # the rows of x_target that an exact fit watched, for `refit` to watch again
    sample: tuple[Tensor, Tensor] | None = None  # the places and labels of some rows, if `for_many_rows` needs them

    @classmethod
    def of(cls, problem: Problem, solution: Solution, evidence: Evidence | None) -> Self:
        rows = problem.rows
        sample = None
        if rows.dtype == torch.float32:
            # Trying float32 would add a third to the time of a small fit, so it waits for a call that could gain.
            if rows.count <= SMALL_FIT and problem.target is None and isinstance(evidence, RowWeights):
                sample = problem.labelled_sample.places, problem.labelled_sample.y
            else:
                solution = replace(solution, dtype=prediction_dtype(solution, problem.probes))
        dtype = label_dtype(problem.labelled_sample.y)
        watched = problem.target is not None and solution.iterations and isinstance(evidence, RowWeights)
        target = problem.probes.target if watched else None
        shapes = rows.label_shape, rows.width, rows.columns
        return cls(solution, problem.penalties, *shapes, evidence, dtype, target, sample)

    @torch.no_grad()
    def for_many_rows(self) -> Solution:
        """The solution with the least precision in which its predictions are accurate."""
        if self.sample is None or self.evidence is None:
            return self.solution
        (places, labels), x = self.sample, self.solution.centers
        rows = as_rows(x, x.new_zeros(len(x)))
        probes = Probes.of(rows, LabelledSample(x[places], labels, places), None, self.evidence.intercept)
        return replace(self.solution, dtype=prediction_dtype(self.solution, probes))


@dataclass
class Workspace:
    """What a model holds beside its state, to spare work. It is not saved, copied or moved."""

    prepared: Prepared | None = None
    labels: Tensor | None = None  # (n, k): those of the last solve, where they are not the prepared problem's own
    variances: Variances | None = None
    for_few_rows: FewQueries | None = None
    for_many_rows: Solution | None = None


class KernelModel(Model[RidgeFit]):
    """A fitted f(x) + b. Subclasses say how it is fitted, and may keep the leading dimension over penalties."""

    _default_solver: Solver = Exact()
    _row_dim = 0  # of predictions and variances

    def __init__(self, kernel: nn.Module | None, solver: Solver | None, intercept: bool) -> None:
        super().__init__()
        self.kernel = RBF("median") if kernel is None else as_kernel(kernel)
        self.solver = check_solver(solver)
        self.intercept = bool(intercept)

    def forward(self, x: Data) -> Tensor:
        """Predictions (q,) or (q, k) on the model's device. They are differentiable in x, also by ``torch.func``.

        They have the dtype of x, or float64 if float32 would lose the digits in which the labels differ.

        Args:
            x: (q, d) rows. A tensor (d,) is one row, whose prediction has no dimension q.
        """
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self.forward)(x)  # tracing would store the whole kernel block
        return row_wise(self._predictions, x, self.state.width, self._row_dim)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows.
        """
        return like_input(self(x), x)

    def variance(self, x: Data) -> Any:
        """k(z, z) - k' (K + n penalty / w)^-1 k at each row z of x, plus the intercept's share, as (q,).

        That is the posterior variance of f(z) + b in the Gaussian process whose mean is this fit, in the kernel's
        units and without the noise. All outputs share it. A tensor gives a tensor that is differentiable in it, and
        anything else a NumPy array. The first call does most of the work, and the model keeps that until `release`.

        Args:
            x: (q, d) rows.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.variance)(x)  # its steps depend on the data
        if self.state.evidence is None:
            raise ValueError(
                "variance needs a refit: this fit holds no weights, as it is from format 1 or has forgotten its rows"
            )
        return like_input(row_wise(self._variances, x, self.state.width, self._row_dim), x)

    def release(self) -> Self:
        """Free the factors kept for `variance` and for further solves. Any that is needed again is made again."""
        self._derived = None
        return self

    def forget_rows(self) -> Self:
        """Drop what only `variance` and `refit` need: the weights, and any rows or summary besides the centres."""
        self.state = replace(self.state, solution=self.state.for_many_rows(), evidence=None, target=None, sample=None)
        return self

    @property
    def solution(self) -> Solution:
        """How the solve went: its ``method``, true ``residual``, ``iterations``, ``history`` and ``converged``."""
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

    @property
    def _workspace(self) -> Workspace:
        if self._derived is None:
            self._derived = Workspace()
        return self._derived

    def _queries(self, x: Data) -> Tensor:
        state = self.state
        return as_queries(x, columns=state.columns, width=state.width).to(state.solution.centers.device)

    @full_precision()
    def _predictions(self, x: Data) -> Tensor:
        state, rows = self.state, self._queries(x)
        values = self._evaluator(rows)(rows).movedim(1, 0)
        return self._shaped(values).to(torch.promote_types(rows.dtype, state.label_dtype))

    def _evaluator(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """The solution in the form that is quickest on these rows."""
        state = self.state
        if is_traced():
            return state.solution
        workspace = self._workspace
        if are_few(rows, state.solution.centers):
            workspace.for_few_rows = workspace.for_few_rows or FewQueries(state.solution)
            return workspace.for_few_rows
        workspace.for_many_rows = workspace.for_many_rows or state.for_many_rows()
        return workspace.for_many_rows

    @full_precision()
    def _variances(self, x: Data) -> Tensor:
        state, rows, workspace = self.state, self._queries(x), self._workspace
        if workspace.variances is None:
            with torch.inference_mode(False), torch.no_grad():
                workspace.variances = state.evidence.variances(state.solution, state.penalties)  # type: ignore[union-attr]
        return self._shaped_variances(workspace.variances(rows)).to(rows.dtype)

    def _shaped(self, values: Tensor) -> Tensor:
        """From (penalties, ..., outputs) to the shape that the labels suggest."""
        return (values if self.state.label_shape else values[..., 0])[0]

    def _shaped_variances(self, variances: Tensor) -> Tensor:
        """From (q, penalties)."""
        return variances[:, 0]

    def _problem(
        self, rows: Rows, penalties: Iterable[float], x_target: Data = None, leave_one_out: bool = False
    ) -> Problem:
        with rows.team.together():
            penalties = as_penalties(penalties)
            kernel = frozen_copy(self.kernel, rows.device)
        set_medians(kernel, rows)
        with rows.team.together():
            for x, _, _ in rows.as_given():
                check_kernel(kernel, x)
            target = None if x_target is None else rows.as_features(x_target, "x_target")
        return Problem(kernel, rows, penalties, self.intercept, leave_one_out, target)

    def _prepare(self, problem: Problem, *other_settings: object) -> Prepared:
        team, solver = problem.rows.team, self.solver or self._default_solver
        if team.size > 1:
            # Processes that solved different problems would mix them without a sign, or wait for each other for ever.
            options = {name: value for name, value in vars(solver).items() if isinstance(value, str | int | float)}
            flags = problem.intercept, problem.leave_one_out, problem.target is None, *other_settings
            team.agree("the settings of the fit", (problem.penalties, type(solver).__name__, options, flags))
            team.agree("the kernel or its parameters", fingerprint(problem.kernel))
        with team.in_step():
            return choose(solver, Job.of(problem)).prepare(problem)
