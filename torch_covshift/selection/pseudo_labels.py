"""Choosing the penalty by pseudo-labels (K. Wang, arXiv:2302.10160), which needs no likelihood ratio."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..inputs import Data, as_labels, as_penalties, column_names, positive_number, require_same_order, usable_weights
from ..ridge import KernelRidge, RidgePath, ridge_path
from ..solvers import Solver
from .grid import Kernels, candidate_kernels, is_list
from .validation import deal_folds, group_count, held_together, labelled_rows, target_risk, target_rows


@dataclass(frozen=True)
class PseudoLabelSelection:
    """The candidates of `pseudo_label`, and the one nearest to the pseudo-labels.

    Attributes:
        candidates: the path of the best kernel, fitted on one half of the source.
        risks: the mean squared distance from the pseudo-labels on the target, as (penalties,), or as
            (kernels, penalties) if a list of kernels was given.
        kernels: those tried.
    """

    candidates: RidgePath
    risks: Tensor
    kernels: tuple[nn.Module, ...] = ()

    @property
    def penalties(self) -> tuple[float, ...]:
        """Those tried."""
        return self.candidates.penalties

    @property
    def kernel(self) -> nn.Module:
        """The best kernel."""
        return self.kernels[int(self.risks.argmin()) // len(self.penalties)]

    @property
    def penalty(self) -> float:
        """The best penalty."""
        return self.penalties[int(self.risks.argmin()) % len(self.penalties)]

    @property
    def model(self) -> KernelRidge:
        """The best candidate, which has seen half of the rows."""
        return self.candidates.select(int(self.risks.argmin()) % len(self.penalties))


@torch.no_grad()
def pseudo_label(
    kernel: Kernels,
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

    Args:
        kernel: a kernel, or a list of them to try. The one whose candidates best predict the other half of the source
            then makes the pseudo-labels.
        x: (n, d) source rows.
        y: (n,) or (n, k) labels.
        x_target: (m, d) target rows.
        penalties: those to try; by default the paper's, (0.1 / n) 2^j up to 1.
        weights: (n,) survey weights, for both fits; default ones.
        groups: (n,) labels of any type. The halves keep a group together, and so the copies of a row.
        imputation_penalty: that of the fit which makes the pseudo-labels; by default the paper's, 0.1 / n.
        solver: as in `KernelRidge`; by default the fastest exact one.
        intercept: as in `KernelRidge`.
        seed: of the halves. None halves the rows in the order given, which suits only rows that are already shuffled.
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
    kernels = candidate_kernels(kernel, rows, weights)
    paths = [
        ridge_path(each, rows[first], labels[first], penalties, weights[first], solver, intercept) for each in kernels
    ]
    other_half = rows[second], labels[second], weights[second]
    imputing = _best_on(paths, *other_half) if len(paths) > 1 else 0
    imputed = KernelRidge(kernels[imputing], slight, solver, intercept).fit(*other_half)(target)
    risks = torch.stack([(path(target) - imputed).square().flatten(1).mean(1) for path in paths])
    candidates = paths[int(risks.argmin()) // len(penalties)]
    candidates.state = replace(candidates.state, columns=column_names(x))
    return PseudoLabelSelection(candidates, risks if is_list(kernel) else risks[0], kernels)


def _best_on(paths: list[RidgePath], x: Tensor, y: Tensor, weights: Tensor) -> int:
    """The number of the path that has the least error on these rows."""
    residuals = torch.stack([(y - path(x)).reshape(len(path.penalties), len(x), -1) for path in paths])
    return int(target_risk(residuals, weights).amin(1).argmin())
