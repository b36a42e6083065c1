"""The exact solver for the one-dimensional Sobolev kernel: a sort and two passes.

The passes are sequential, so they run on the CPU, wherever the rows are.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..base import Callback, Prepared, Solver
from ..intercept import bordered, with_ones
from ..problem import Problem
from .base import PreparedRows, RowFit
from .brownian import SortedRows


@dataclass(frozen=True)
class Sorted(Solver):
    """For c min(x, z) on one feature, in O(n log n)."""

    @property
    def leaves_one_out(self) -> bool:
        return True

    def prepare(self, problem: Problem) -> Prepared:
        return _PreparedSorted(self, problem)


class _PreparedSorted(PreparedRows):
    def __init__(self, solver: Solver, problem: Problem) -> None:
        super().__init__(solver, problem)
        self._sorted = SortedRows.of(self.matrix)
        self._places = np.empty_like(self._sorted.order)
        self._places[self._sorted.order] = np.arange(len(self._places))

    def fit(self, labels: Tensor, start: Tensor | None = None, callback: Callback | None = None) -> RowFit:
        intercept = self.matrix.intercept
        fits, slack = self._smooth(with_ones(labels) if intercept else labels)
        solution, errors = self.direct_result(
            labels, (bordered(fits, 0)[0] if intercept else fits).contiguous(), "sorted"
        )
        if not self.problem.leave_one_out:
            return RowFit(solution, errors)
        if intercept:  # it takes a share of each row's slack
            of_ones, weights = fits[:, :, -1], self.matrix.weights[:, None]
            slack -= (
                labels.new_tensor(self.problem.dampings) * of_ones**2 / of_ones.sum(0) / weights.where(weights > 0, 1)
            )
        return RowFit(replace(solution, loo_residuals=errors / slack[:, :, None]), errors)

    def _smooth(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Without an intercept: the coefficients (n, p, k), and 1 less each row's leverage (n, p)."""
        from ...linalg.brownian import smooth

        rows, dampings = self._sorted, np.array(self.problem.dampings)
        fits = np.empty((*labels.shape, len(dampings)))
        slack = np.empty((len(labels), len(dampings)))
        smooth(rows.gaps, rows.weights, labels.cpu().numpy()[rows.order], dampings, fits, slack)
        found = fits.transpose(0, 2, 1).take(self._places, 0), slack.take(self._places, 0)
        return torch.from_numpy(found[0]).to(labels.device), torch.from_numpy(found[1]).to(labels.device)
