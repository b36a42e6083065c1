"""Choosing the penalty by pseudo-labels (K. Wang, arXiv:2302.10160), which needs no likelihood ratio."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..inputs import Data, as_labels, as_penalties, column_names, positive_number, require_same_order
from ..ridge import KernelRidge, RidgePath, ridge_path
from ..solvers import Solver
from .validation import deal_folds, group_count, held_together, labelled_rows, target_rows, usable_weights


@dataclass(frozen=True)
class PseudoLabelSelection:
    candidates: RidgePath  # fitted on one half of the source
    risks: Tensor  # (penalties,): the mean squared distance from the pseudo-labels on the target

    @property
    def penalties(self) -> tuple[float, ...]:
        return self.candidates.penalties

    @property
    def penalty(self) -> float:
        return self.penalties[int(self.risks.argmin())]

    @property
    def model(self) -> KernelRidge:
        return self.candidates.select(int(self.risks.argmin()))


@torch.no_grad()
def pseudo_label(
    kernel: nn.Module,
    x: Data,
    y: Data,
    x_target: Data,
    penalties: Iterable[float] | None = None,
    *,
    weights: Data = None,
    groups: Data = None,
    imputation_penalty: float | None = None,
    solver: Solver | None = None,
    intercept: bool = True,
    seed: int | None = 0,
) -> PseudoLabelSelection:
    """Fit candidates on half the source, and keep the one nearest on x_target to a barely penalised fit on the rest.

    The defaults are the paper's: candidates (0.1 / n) 2^j up to 1, and 0.1 / n for the imputation.
    ``seed=None`` halves the rows in the order given, which suits only rows that are already shuffled.
    Both fits take the survey ``weights`` (n,). The halves keep ``groups`` (n,), and the copies of a row, together.
    """
    require_same_order(x, y, weights, groups)
    rows, labels = labelled_rows(x, y)
    target, count = target_rows(x_target, rows, column_names(x)), len(rows)
    doublings = (0.1 / count * 2**power for power in range(math.ceil(math.log2(10 * count)) + 1))
    penalties = as_penalties(doublings if penalties is None else penalties)
    slight = 0.1 / count if imputation_penalty is None else positive_number(imputation_penalty, "imputation_penalty")
    weights = usable_weights(weights, rows, "weights")
    groups = held_together(rows, labels, groups)
    first = groups < group_count(groups) // 2 if seed is None else deal_folds(groups, 2, seed) == 0
    second = ~first
    labels = labels.view(as_labels(y, rows).shape)
    candidates = ridge_path(kernel, rows[first], labels[first], penalties, weights[first], solver, intercept)
    candidates.state = replace(candidates.state, columns=column_names(x))
    imputed = KernelRidge(kernel, slight, solver, intercept).fit(rows[second], labels[second], weights[second])(target)
    return PseudoLabelSelection(candidates, (candidates(target) - imputed).square().flatten(1).mean(1))
