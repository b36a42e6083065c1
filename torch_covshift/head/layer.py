"""The layer."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from ..inputs import Data
from ..kernels.base import as_kernel, check_kernel
from ..kernels.positive import checked_logarithm, learnable_tensors
from ..runtime.memory import require_memory
from ..runtime.precision import full_precision
from ..runtime.process import break_graph, is_traced, run_with
from ..solvers import Cholesky, Exact, Job, Solver, choose, costs
from ..solvers.base import check_solver
from ..solvers.precision import label_dtype
from ..state import saved_as
from ..state.logarithms import Logarithms
from .dense import predict_densely, variances_densely
from .features import predict_by_features
from .rows import predict_by_rows
from .second_order import with_second_derivatives
from .task import Shapes, Task, as_tasks, check_penalty
from .transforms import mapped

_NEEDS_CHOLESKY = (
    "RidgeHead needs solver=solvers.Cholesky() under torch.func, torch.export and torch.compile(fullgraph=True), "
    "because the steps of other solvers depend on the data"
)


@saved_as("RidgeHead")
class RidgeHead(Logarithms):
    """The predictions at ``x_query`` of `KernelRidge` fitted to (x, y, weights), as one differentiable step.

    Gradients reach x, y, the queries, the weights, the penalty and the kernel's parameters.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        penalty: a number, or a tensor or parameter that is used as it is; default 1e-3.
        solver: one from `solvers`; by default the fastest exact one.
        intercept: whether b is free, which is the default, rather than 0.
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
        if learn_penalty:
            self.add_logarithm("penalty", *checked_logarithm(penalty, "penalty"))
        else:
            self.log_penalty = None
        self.given_penalty = None if learn_penalty else penalty

    @property
    def penalty(self) -> float | Tensor:
        """The present penalty: as given, or the learned one in float64."""
        return self.logarithm("penalty").exp() if self.given_penalty is None else self.given_penalty

    def forward(
        self,
        x: Data,
        y: Data,
        x_query: Data,
        weights: Data = None,
        penalty: float | Tensor | None = None,
        mask: Data = None,
        kernel_parameters: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Predictions (..., q) or (..., q, k), whose leading dimensions number independent tasks.

        Args:
            x: (..., n, d) rows.
            y: (..., n) or (..., n, k) labels.
            x_query: (..., q, d), or (q, d) for all tasks.
            weights: (..., n); default ones.
            penalty: one value, or one for each task; by default the layer's own.
            mask: (..., n), true on the real rows, which by default all are. The others may hold anything, and count
                neither in the fit nor in n.
            kernel_parameters: a value (..., *shape) for each task, under names from ``kernel.named_parameters()``; by
                default the kernel's own. For a single number, (...) will do.
        """
        if torch.compiler.is_compiling() and not self._compiles(x):
            return self._eagerly(x, y, x_query, weights, penalty, mask, kernel_parameters)
        # The solve is in float64, which autocast and TF32 leave alone, so a compiled graph needs no shield.
        with nullcontext() if torch.compiler.is_compiling() else full_precision():
            tasks, shapes = as_tasks(x, y, x_query, weights, self.penalty if penalty is None else penalty, mask)
            solver = self._solver_to_try()
            predictions = self._each_kernel(self._predictions, solver, tasks, shapes, kernel_parameters)
            return predictions.reshape(shapes.predictions).to(torch.promote_types(_dtype(tasks), _of_labels(y, tasks)))

    def variance(
        self,
        x: Data,
        x_query: Data,
        weights: Data = None,
        penalty: float | Tensor | None = None,
        mask: Data = None,
        kernel_parameters: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """(..., q): `KernelRidge.variance` for each task, by the dense solver, and differentiable like `forward`.

        Args:
            x: (..., n, d) rows.
            x_query: (..., q, d), or (q, d) for all tasks.
            weights: (..., n); default ones.
            penalty: as in `forward`.
            mask: as in `forward`.
            kernel_parameters: as in `forward`.
        """
        if self.solver is not None and self.solver.approximate:
            raise ValueError(f"the head has variances of exact fits only: for {self.solver}, use KernelRidge.variance")
        with nullcontext() if torch.compiler.is_compiling() else full_precision():
            penalty = self.penalty if penalty is None else penalty
            tasks, shapes = as_tasks(x, None, x_query, weights, penalty, mask, labelled=False)
            variances = self._each_kernel(self._variances, Cholesky(), tasks, shapes, kernel_parameters)
            return variances.reshape(shapes.predictions).to(_dtype(tasks))

    def extra_repr(self) -> str:
        return f"solver={self.solver}, intercept={self.intercept}"

    @property
    def _is_automatic(self) -> bool:
        return self.solver is None or isinstance(self.solver, Exact)

    def _compiles(self, x: Data) -> bool:
        """Whether to join the graph. Otherwise `torch.compile` runs the head between two graphs."""
        if torch.compiler.is_exporting():
            return True
        if not isinstance(x, Tensor):
            return False
        if self._is_automatic:
            return x.shape[max(0, x.ndim - 2)] <= costs.MOST_DENSE_ROWS.get(x.device.type, 0)
        return self.solver.dense  # type: ignore[union-attr]

    def _eagerly(self, *arguments: object) -> Tensor:
        break_graph(_NEEDS_CHOLESKY)
        return torch.compiler.disable(self.forward)(*arguments)

    def _solver_to_try(self) -> Solver:
        solver = self.solver or Exact()
        if not is_traced() or solver.dense:
            return solver
        if not self._is_automatic:
            raise RuntimeError(_NEEDS_CHOLESKY)
        return Cholesky()

    def _each_kernel(
        self,
        job: Callable[[Solver, Task], Tensor],
        solver: Solver,
        tasks: Task,
        shapes: Shapes,
        parameters: Mapping[str, Tensor] | None,
    ) -> Tensor:
        """The job on all tasks, each under its own kernel parameters if there are any."""
        if not parameters:
            return job(solver, tasks)
        values = _per_task(self.kernel, parameters, shapes.batch, tasks.x.device)

        def alone(solver: Solver, own: dict[str, Tensor], parts: tuple[Tensor, ...]) -> Tensor:
            return run_with(self.kernel, own, partial(job, solver, Task(*[part[None] for part in parts])))[0]

        parts = tuple(part for part in tasks if part is not None)
        together = self._chosen(solver, self.kernel, tasks).dense
        if together:
            results = torch.func.vmap(partial(alone, Cholesky()), randomness="different")(values, parts)
            if is_traced() or results.isfinite().all():  # else one by one, for the error that names the cause
                return results
        each = ({name: value[number] for name, value in values.items()} for number in range(len(tasks.x)))
        return torch.stack([alone(solver, own, task) for own, task in zip(each, zip(*parts))])

    def _chosen(self, solver: Solver, kernel: nn.Module, tasks: Task) -> Solver:
        if torch.compiler.is_compiling():
            return solver
        with torch.no_grad():
            if not is_traced():
                check_kernel(kernel, tasks.x.flatten(0, 1))
            return choose(solver, _job(kernel, tasks))

    def _predictions(self, solver: Solver, tasks: Task) -> Tensor:
        kernel, tasks, solver = mapped(self.kernel, tasks, solver)
        solver = self._chosen(solver, kernel, tasks)
        if solver.dense:
            return predict_densely(kernel, tasks, self.intercept)

        def one_by_one(tasks: Task) -> Tensor:
            return torch.stack([self._predict(solver, kernel, tasks.one(number)) for number in range(len(tasks.x))])

        def densely(tasks: Task) -> Tensor:
            needed, job = Cholesky.bytes_needed(_job(kernel, tasks)), "second derivatives through RidgeHead"
            require_memory(needed, tasks.x.device, job, "they take the dense solver, so use fewer rows")
            return predict_densely(kernel, tasks, self.intercept)

        return with_second_derivatives(kernel, tasks, one_by_one, densely) if self._is_automatic else one_by_one(tasks)

    def _variances(self, solver: Solver, tasks: Task) -> Tensor:
        kernel, tasks, solver = mapped(self.kernel, tasks, solver)
        self._chosen(solver, kernel, tasks)  # refuses what would not fit in memory
        return variances_densely(kernel, tasks, self.intercept)

    def _predict(self, solver: Solver, kernel: nn.Module, task: Task) -> Tensor:
        problem = task.problem(kernel, self.intercept)
        task = task._replace(x=task.x.double())  # its gradient is a small sum of large parts
        if (basis := solver.follow(kernel, problem, task.x, task.query)) is None:
            return predict_by_rows(solver, kernel, task, problem)
        return predict_by_features(solver, basis, task, problem)


def _dtype(tasks: Task) -> torch.dtype:
    return torch.promote_types(tasks.x.dtype, tasks.query.dtype)


def _of_labels(y: Data, tasks: Task) -> torch.dtype:
    """The narrowest dtype that keeps the labels' digits. While torch traces, that must follow from their type alone."""
    given = getattr(y, "dtype", None)
    if given is torch.float32 or is_traced():
        return torch.float64 if given is torch.float64 else torch.float32
    return label_dtype(tasks.y.detach().flatten(0, 1))


def _job(kernel: nn.Module, tasks: Task) -> Job:
    size, count, outputs = tasks.y.shape
    return Job(kernel, tasks.x[0, :1], count, outputs, gradients=True, tasks=size)


def _per_task(
    kernel: nn.Module, given: Mapping[str, Tensor], batch: tuple[int, ...], device: torch.device
) -> dict[str, Tensor]:
    """The checked parameters, with the tasks along one leading dimension."""
    own, found = learnable_tensors(kernel), {}
    for name, value in given.items():
        if name not in own:
            raise ValueError(f"kernel_parameters names {name!r}, but the kernel's parameters are {list(own)}")
        shape = (*batch, *own[name].shape)
        shapes = [shape, batch] if own[name].numel() == 1 else [shape]
        if not isinstance(value, Tensor) or tuple(value.shape) not in shapes:
            raise ValueError(f"kernel_parameters[{name!r}] must be a tensor of shape {shape}: a value for each task")
        found[name] = value.to(device).reshape(-1, *own[name].shape)
    return found
