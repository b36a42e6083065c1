"""The layer, and its choice of a method."""

from functools import partial

import torch
from torch import Tensor, nn

from ..inputs import Data
from ..kernels.base import as_kernel, check_kernel, log_parameter
from ..runtime.precision import full_precision
from ..solvers import Cholesky, ConjugateGradient, Exact, Nystrom, RandomFeatures, Solver
from ..solvers.exact import MOST_DENSE_ROWS
from ..state import saved_as
from .dense import predict_densely
from .dual import predict_by_products
from .primal import predict_by_centers, predict_by_waves
from .task import Task, as_tasks, check_penalty


@saved_as("RidgeHead")
class RidgeHead(nn.Module):
    """The predictions at ``x_query`` of `KernelRidge` fitted to (x, y, weights), as one differentiable step.

    Gradients reach x, y, the queries, the weights, the penalty and the kernel's parameters. ``penalty`` is a number,
    or a tensor or parameter that is used as it is; ``learn_penalty`` makes its logarithm a parameter of the layer.
    """

    def __init__(
        self,
        kernel: nn.Module,
        penalty: float | Tensor = 1e-3,
        solver: Solver | None = None,
        intercept: bool = True,
        learn_penalty: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(solver, Cholesky | ConjugateGradient | Exact | Nystrom | RandomFeatures | None):
            raise TypeError(f"solver must be None or one of those in solvers, such as Cholesky(), not {solver!r}")
        check_penalty(penalty)
        self.kernel, self.solver, self.intercept = as_kernel(kernel), solver, bool(intercept)
        self.log_penalty = log_parameter(penalty, "penalty") if learn_penalty else None
        self.given_penalty = None if learn_penalty else penalty

    @property
    def penalty(self) -> float | Tensor:
        return self.log_penalty.exp() if self.given_penalty is None else self.given_penalty  # type: ignore[union-attr]

    def forward(
        self, x: Data, y: Data, x_query: Data, weights: Data = None, penalty: float | Tensor | None = None
    ) -> Tensor:
        """x (..., n, d), y (..., n[, k]), x_query (..., q, d) and weights (..., n) to predictions (..., q[, k]).

        Leading dimensions number independent tasks, which may share queries (q, d). ``penalty`` replaces the layer's
        own for this call, and may hold one value per task.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x, y, x_query, weights, penalty)  # its steps depend on the data
        with full_precision():
            tasks, shape = as_tasks(x, y, x_query, weights, self.penalty if penalty is None else penalty)
            with torch.no_grad():
                check_kernel(self.kernel, tasks.x.flatten(0, 1))
            return self._predict(tasks).reshape(shape).to(torch.promote_types(tasks.x.dtype, tasks.query.dtype))

    def extra_repr(self) -> str:
        return f"solver={self.solver}, intercept={self.intercept}"

    def _predict(self, tasks: Task) -> Tensor:
        solver = self.solver or Exact()
        if isinstance(solver, Exact):
            small = tasks.x.shape[1] <= MOST_DENSE_ROWS.get(tasks.x.device.type, 0)
            solver = Cholesky() if small else ConjugateGradient()
        if isinstance(solver, Cholesky):
            return predict_densely(self.kernel, tasks, self.intercept)
        if isinstance(solver, ConjugateGradient):
            method = partial(predict_by_products, solver)
        elif isinstance(solver, Nystrom):
            method = partial(predict_by_centers, solver)
        else:
            method = partial(predict_by_waves, solver)
        return torch.stack([method(self.kernel, Task(*task), self.intercept) for task in zip(*tasks)])
