"""The transforms of a kernel, run once on all rows, or dropout and batch statistics would differ between blocks."""

import torch
from torch import nn

from ..inputs import as_features
from ..kernels.tree import leaves, map_once
from ..runtime.process import is_traced
from ..solvers import Solver
from .task import Task


def mapped(kernel: nn.Module, tasks: Task, solver: Solver) -> tuple[nn.Module, Task, Solver]:
    """The kernel without its transforms, and the tasks and the solver's rows after them."""
    if not any(leaf.transforms for leaf in leaves(kernel)):
        return kernel, tasks, solver
    size, count, width = tasks.x.shape
    shared = tasks.query.stride(0) == 0  # all tasks have the same queries
    parts = [tasks.x.flatten(0, 1), tasks.query[0] if shared else tasks.query.flatten(0, 1)]
    real = None if tasks.mask is None or is_traced() else tasks.mask.flatten()
    if real is not None:  # padding must not count in a batch's statistics
        parts[0] = parts[0][real]
    if solver.given_rows is not None:
        parts.append(as_features(solver.given_rows, "centers", width=width).to(tasks.x.device))
    kernel, rows = map_once(kernel, torch.cat([part.double() for part in parts]))
    x, query, *given = rows.split([part.shape[0] for part in parts])
    if real is not None:
        x = x[(real.cumsum(0) - 1).clamp_min(0)]
    query = query.expand(size, -1, -1) if shared else query.unflatten(0, tasks.query.shape[:2])
    tasks = tasks._replace(x=x.unflatten(0, (size, count)), query=query)
    return kernel, tasks, solver.with_rows(*given) if given else solver
