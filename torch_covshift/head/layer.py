"""The layer."""

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features
from ..kernels.base import as_kernel, check_kernel
from ..kernels.positive import log_parameter
from ..kernels.tree import leaves, map_once
from ..runtime.precision import full_precision
from ..solvers import Cholesky, Exact, Job, Solver, choose
from ..solvers.base import check_solver
from ..solvers.precision import label_dtype
from ..state import saved_as
from .dense import predict_densely, variances_densely
from .features import predict_by_features
from .rows import predict_by_rows
from .task import Task, as_tasks, check_penalty


@saved_as("RidgeHead")
class RidgeHead(nn.Module):
    """The predictions at ``x_query`` of `KernelRidge` fitted to (x, y, weights), as one differentiable step.

    Gradients reach x, y, the queries, the weights, the penalty and the kernel's parameters.

    kernel, solver, intercept: as in `KernelRidge`.
    penalty: a number, or a tensor or parameter that is used as it is; default 1e-3.
    learn_penalty: whether its logarithm becomes a parameter of the layer; default False.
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
        check_penalty(penalty)
        self.kernel = as_kernel(kernel)
        self.solver = check_solver(solver)
        self.intercept = bool(intercept)
        self.log_penalty = log_parameter(penalty, "penalty") if learn_penalty else None
        self.given_penalty = None if learn_penalty else penalty

    @property
    def penalty(self) -> float | Tensor:
        return self.log_penalty.exp() if self.given_penalty is None else self.given_penalty  # type: ignore[union-attr]

    def forward(
        self, x: Data, y: Data, x_query: Data, weights: Data = None, penalty: float | Tensor | None = None
    ) -> Tensor:
        """Predictions (..., q) or (..., q, k), whose leading dimensions number independent tasks.

        x: (..., n, d).
        y: (..., n) or (..., n, k).
        x_query: (..., q, d), or (q, d) for all tasks.
        weights: (..., n); default ones.
        penalty: replaces the layer's own for this call; one value, or one for each task.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(x, y, x_query, weights, penalty)  # its steps depend on the data
        with full_precision():
            tasks, shape = as_tasks(x, y, x_query, weights, self.penalty if penalty is None else penalty)
            dtype = torch.promote_types(tasks.dtype, label_dtype(tasks.y.detach().flatten(0, 1)))
            kernel, tasks, solver = self._set_up(tasks, self.solver or Exact())
            if solver.dense:
                return predict_densely(kernel, tasks, self.intercept).reshape(shape).to(dtype)
            predictions = [self._predict(solver, kernel, Task(*task)) for task in zip(*tasks)]
            return torch.stack(predictions).reshape(shape).to(dtype)

    @full_precision()
    def variance(self, x: Data, x_query: Data, weights: Data = None, penalty: float | Tensor | None = None) -> Tensor:
        """(..., q): `KernelRidge.variance` for each task, by the dense solver, and differentiable like `forward`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.variance)(x, x_query, weights, penalty)
        if self.solver is not None and self.solver.approximate:
            raise ValueError(f"the head has variances of exact fits only: for {self.solver}, use KernelRidge.variance")
        tasks, shape = as_tasks(x, None, x_query, weights, self.penalty if penalty is None else penalty, labelled=False)
        dtype = tasks.dtype
        kernel, tasks, _ = self._set_up(tasks, Cholesky())
        return variances_densely(kernel, tasks, self.intercept).reshape(shape).to(dtype)

    def extra_repr(self) -> str:
        return f"solver={self.solver}, intercept={self.intercept}"

    def _set_up(self, tasks: Task, solver: Solver) -> tuple[nn.Module, Task, Solver]:
        """The kernel without its transforms, the rows after them, and the solver that will run."""
        kernel, tasks, solver = _mapped(self.kernel, tasks, solver)
        size, count, outputs = tasks.y.shape
        with torch.no_grad():
            check_kernel(kernel, tasks.x.flatten(0, 1))
            job = Job(kernel, tasks.x[0, :1], count, outputs, gradients=True, tasks=size)
            return kernel, tasks, choose(solver, job)

    def _predict(self, solver: Solver, kernel: nn.Module, task: Task) -> Tensor:
        problem = task.problem(kernel, self.intercept)
        task = task._replace(x=task.x.double())  # its gradient is a small sum of large parts
        if (basis := solver.follow(kernel, problem, task.x, task.query)) is None:
            return predict_by_rows(solver, kernel, task, problem)
        return predict_by_features(solver, basis, task, problem)


def _mapped(kernel: nn.Module, tasks: Task, solver: Solver) -> tuple[nn.Module, Task, Solver]:
    """Run each transform once on all rows, or dropout and batch statistics would differ from block to block."""
    if not any(leaf.transforms for leaf in leaves(kernel)):
        return kernel, tasks, solver
    size, count, width = tasks.x.shape
    shared = tasks.query.stride(0) == 0  # all tasks have the same queries
    parts = [tasks.x.flatten(0, 1), tasks.query[0] if shared else tasks.query.flatten(0, 1)]
    if solver.given_rows is not None:
        parts.append(as_features(solver.given_rows, "centers", width=width).to(tasks.x.device))
    kernel, rows = map_once(kernel, torch.cat([part.double() for part in parts]))
    x, query, *given = rows.split(list(map(len, parts)))
    query = query.expand(size, -1, -1) if shared else query.unflatten(0, tasks.query.shape[:2])
    tasks = tasks._replace(x=x.unflatten(0, (size, count)), query=query)
    return kernel, tasks, solver.with_rows(*given) if given else solver
