"""Doubly robust kernel ridge regression (after Lee and Ma, arXiv:2511.11003)."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import (
    Columns,
    Data,
    as_labels,
    as_penalties,
    column_names,
    like_input,
    require_same_order,
    usable_weights,
)
from ..kernels.base import as_kernel
from ..kernels.median import set_medians
from ..operators import kernel_operator
from ..queries import as_queries, row_wise
from ..ridge import KernelRidge, RidgePath, ridge_path
from ..runtime.precision import full_precision
from ..solvers import Cholesky, ConjugateGradient
from ..solvers.problem import expansion
from ..state import Model, frozen_copy, saved_as
from .sizes import sizes_for
from .validation import group_count, held_together, labelled_rows, make_splits, target_rows


@saved_as("DoublyRobustFit")
@dataclass(frozen=True)
class DoublyRobustFit:
    kernel: nn.Module
    x: Tensor  # (n, d)
    pulls: Tensor  # (n, k): w r / n
    path: RidgePath  # on the target rows, of the pilot's k outputs and then the k of kernel(., x) @ pulls
    label_shape: tuple[int, ...]
    columns: Columns


@saved_as("DoublyRobustPath")
class DoublyRobustPath(Model[DoublyRobustFit]):
    """The fits of `doubly_robust_path`. Predictions have a leading dimension over the penalties."""

    @property
    def penalties(self) -> tuple[float, ...]:
        """The p penalties, in the order given."""
        return self.state.path.penalties

    def forward(self, x: Data) -> Tensor:
        """Predictions (penalties, q) or (penalties, q, k), differentiable in x.

        Args:
            x: (q, d) rows.
        """
        return row_wise(self._predictions, x, self.state.x.shape[1], dim=1)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows.
        """
        return like_input(self(x), x)

    @full_precision()
    def _predictions(self, x: Data) -> Tensor:
        state = self.state
        given = as_queries(x, columns=state.columns, width=state.x.shape[1])
        rows = given.to(state.x)
        pilot, explained = state.path(rows).chunk(2, -1)
        correction = expansion(state.kernel, rows, state.x, state.pulls, rows.dtype) - explained
        values = pilot + correction / rows.new_tensor(self.penalties)[:, None, None]
        return (values if state.label_shape else values[..., 0]).to(given.dtype)


@torch.no_grad()
def doubly_robust_path(
    kernel: nn.Module,
    x: Data,
    y: Data,
    x_target: Data,
    penalties: Iterable[float],
    weights: Data,
    *,
    pilot: KernelRidge,
    groups: Data = None,
    folds: int = 5,
    intercept: bool = True,
    seed: int = 0,
) -> DoublyRobustPath:
    """Minimise mean (f - f0)^2 over x_target - 2 mean w r f over x + penalty |f|^2, for each penalty.

    f0 is the cross-fitted pilot, and r its held-out residuals. Up to a constant this is the target risk if either the
    pilot or the weights are right. ``path(x_new)`` is (p, q) or (p, q, k).

    Args:
        kernel: that of f. A lengthscale "median" is the target's.
        x: (n, d) source rows.
        y: (n,) or (n, k) labels.
        x_target: (m, d) target rows.
        penalties: p positive numbers.
        weights: (n,), w = q / p at x, times any survey weights.
        pilot: the model for f0, of which copies are fitted.
        groups: (n,) labels of any type. The folds keep a group together, and so the copies of a row.
        folds: of the pilot; default 5.
        intercept: whether f has a free one; default True.
        seed: of the folds; default 0.
    """
    require_same_order(x, y, weights, groups)
    rows, labels = labelled_rows(x, y)
    label_shape, columns = tuple(as_labels(y, rows).shape[1:]), column_names(x)
    rows, target = rows.double(), target_rows(x_target, rows, columns).double()
    weights, penalties = usable_weights(weights, rows, "weights"), as_penalties(penalties)
    kernel, pilot = set_medians(frozen_copy(as_kernel(kernel), rows.device), target), copy.deepcopy(pilot)
    residuals, imputed = torch.empty_like(labels), labels.new_zeros(len(target), labels.shape[1])
    groups = held_together(rows, labels, groups)
    splits = make_splits(groups, min(folds, group_count(groups)), seed)
    for kept, held in splits:
        pilot.fit(rows[kept], labels[kept])
        residuals[held] = labels[held] - pilot(rows[held])
        imputed += pilot(target) / len(splits)
    if intercept:  # the pilot's own intercept is corrected first, which leaves none for the penalised part to carry
        offset = weights @ residuals / weights.sum()
        residuals, imputed = residuals - offset, imputed + offset
    pulls = weights[:, None] * residuals / len(rows)
    both = torch.cat([imputed, kernel_operator(kernel, target, rows) @ pulls], 1)
    # The solver's error is divided by the penalty, so the usual tolerance would not do.
    dense = len(target) <= sizes_for(rows.device).dense_target_rows
    solver = Cholesky() if dense else ConjugateGradient(tol=1e-8)
    model = DoublyRobustPath()
    path = ridge_path(kernel, target, both, penalties, None, solver, intercept)
    model.state = DoublyRobustFit(kernel, rows.clone(), pulls, path, label_shape, columns)
    return model
