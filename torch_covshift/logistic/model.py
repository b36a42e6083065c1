"""The estimator."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..classes import Classes, ClassReader
from ..errors import ConvergenceError, ConvergenceWarning
from ..inputs import Data, like_input, positive_number, require_same_order
from ..kernel_model import KernelModel, RidgeFit
from ..rows import Rows, as_rows
from ..runtime.precision import full_precision
from ..solvers import Exact, Job, Problem, Solution, Solver, choose
from ..solvers.iteration import DEFAULT_TOLERANCE, IterativeSolver
from ..solvers.primal.base import FeatureSolver
from ..state import saved_as
from .loss import LogLoss, probabilities
from .newton import Descent, minimise
from .spaces import reweighted, space_of

_MOST_STEPS = 2000  # two classes take about 10, and many classes at a tiny penalty a few hundred
# For the start on the leading features, as timed by scripts/benchmark_logistic.py.
_FEWEST_FEATURES, _FEWEST_ROWS_PER_FEATURE = 500, 10
_LEADING_SHARE = 0.2
_LEADING_TOLERANCE = 0.1  # the other features move the scores by about so much
_MOST_LEADING_STEPS = 20


@saved_as("LogisticFit")
@dataclass(frozen=True)
class LogisticFit(RidgeFit):
    classes: Classes = field(kw_only=True)


@saved_as("KernelLogistic")
class KernelLogistic(KernelModel):
    """Minimises (1/n) sum_i w_i * -log p(y_i | x_i) + penalty sum_c |f_c|^2.

    With two classes there is one score f(x) + b, the log odds of the second. With more there is one score
    f_c(x) + b_c for each, and p is their softmax. Calling the model gives the scores, as (q,) or (q, classes).

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``; default ``RBF("median")``.
        penalty: default 1e-3. scikit-learn's C is 1 / (2 n penalty).
        solver: one from `solvers`, for the ridge problem of each Newton step. The default None picks the fastest exact
            one. Its ``tol`` and ``max_iter``, if it has them, apply to the Newton steps.
        intercept: whether b is free, which is the default, rather than 0.
    """

    state: LogisticFit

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
        device: torch.device | str | None = None,
    ) -> Self:
        """Fit the rows, and return the model. A fit that does not converge raises `ConvergenceError`.

        Args:
            x: (n, d), or without y an iterable of (x, y) or (x, y, weights) batches.
            y: (n,), class labels of any type.
            weights: (n,), used as given; default ones.
            x_target: (q, d), rows at which you will predict. Nyström may draw centres from them.
            device: where to compute; default that of x.
        """
        reader = ClassReader()
        rows = _numbered_rows(reader, x, y, weights, device)
        codes, weights = (torch.cat(parts) for parts in zip(*((batch.y[:, 0], batch.weights) for batch in rows)))
        classes, codes = reader.sorted(codes.long(), weights)
        # Near a point the log loss is half a weighted squared error, so the ridge problems have twice the penalty.
        problem = self._problem(rows, [2 * positive_number(self.penalty, "penalty")], x_target)
        fit = RidgeFit.of(problem, self._solve(problem, LogLoss(codes, weights, len(classes))), None)
        shape = (len(classes),) if len(classes) > 2 else ()
        self.state = LogisticFit(fit.solution, (self.penalty,), shape, fit.width, fit.columns, classes=classes)
        return self

    @property
    def classes(self) -> np.ndarray:
        """The distinct labels, sorted: the order of the columns of `predict_proba`."""
        return self.state.classes.array()

    @torch.no_grad()
    def predict_proba(self, x: Data) -> Any:
        """(q, classes): a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows.
        """
        return like_input(self._probabilities(x), x)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """(q,): the likeliest label of each row. It is a tensor if x is one and the labels are numeric.

        Args:
            x: (q, d) rows.
        """
        return self.state.classes.labels(self._probabilities(x).argmax(-1), x)

    def variance(self, x: Data) -> Any:
        raise TypeError("KernelLogistic has no variance: predict_proba gives its uncertainty")

    def _probabilities(self, x: Data) -> Tensor:
        scores = self(x)
        return probabilities(scores if self.state.label_shape else scores[..., None])

    def _solve(self, problem: Problem, loss: LogLoss) -> Solution:
        intercepts = loss.best_constant() * self.intercept
        # A certificate holds for one set of labels and weights, and these change with every step.
        solver = choose(Exact(low_rank=False) if self.solver in (None, Exact()) else self.solver, Job.of(problem))
        tol, limit = (solver.tol, solver.max_iter) if isinstance(solver, IterativeSolver) else (DEFAULT_TOLERANCE, None)
        scores, coarse = intercepts.expand(problem.rows.count, -1), None
        if isinstance(solver, FeatureSolver) and limit is None:  # a limit counts every step
            problem = replace(problem, basis=solver.draw(reweighted(problem, loss.curvatures(scores)[:, 0])))
            coarse = _on_leading_features(solver, problem, loss, intercepts, tol)
        space = space_of(solver, problem, loss.curvatures(coarse.scores if coarse else scores))
        start = coarse or Descent(space.constant(intercepts), scores)
        point, _, history = minimise(space, loss, start, tol, limit or _MOST_STEPS)
        progress: dict[str, Any] = {"residual": history[-1], "iterations": len(history), "history": history}
        solution = replace(space.expansion(point), converged=history[-1] <= tol, **progress)
        if not solution.converged:
            message = f"the scores still move by {solution.residual:.1e} after {solution.iterations} Newton steps"
            if solution.iterations != limit:
                raise ConvergenceError(f"{message}, for tol={tol:g}: raise the penalty")
            warnings.warn(f"{message}, for tol={tol:g}: the fit has not converged", ConvergenceWarning, stacklevel=2)
        return replace(solution, method="Newton steps")


def _on_leading_features(
    solver: FeatureSolver, problem: Problem, loss: LogLoss, intercepts: Tensor, tol: float
) -> Descent | None:
    """A start for a large fit. The first steps change the curvatures most, and on few features they cost little."""
    assert problem.basis is not None
    total, count = len(problem.basis), problem.rows.count
    if total < _FEWEST_FEATURES or count < _FEWEST_ROWS_PER_FEATURE * total:
        return None
    leading, scores = round(_LEADING_SHARE * total), intercepts.expand(count, -1)
    problem = replace(problem, basis=problem.basis.leading(leading))
    space = space_of(replace(solver, method="cg"), problem, loss.curvatures(scores))
    start = Descent(space.constant(intercepts), scores)
    point, scores, _ = minimise(space, loss, start, max(tol, _LEADING_TOLERANCE), _MOST_LEADING_STEPS)
    return Descent(torch.cat([point[:-1], point.new_zeros(total - leading, point.shape[1]), point[-1:]]), scores)


def _numbered_rows(reader: ClassReader, x: Data, y: Data, weights: Data, device: torch.device | str | None) -> Rows:
    """The checked rows, with the reader's numbers for labels."""

    def numbered(parts: Any) -> Any:
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3) or np.isscalar(parts[0]):
            return parts  # for `as_rows` to refuse
        require_same_order(*parts)
        return parts[0], reader.read(parts[1]), *parts[2:]

    if y is not None:
        require_same_order(x, y, weights)
        return as_rows(x, reader.read(y), weights, device)
    is_stream = isinstance(x, Iterable) and not hasattr(x, "shape")
    return as_rows(map(numbered, x) if is_stream else x, None, weights, device)
