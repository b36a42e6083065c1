"""From held-out errors to an estimate of the target's error, and to the rows that the source can vouch for."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..grouping import numbered
from ..intervals import conformal_radius
from ..selection.validation import group_sums

USUAL_COVERAGE = 0.9


@dataclass(frozen=True)
class HeldOut:
    """Source rows that were predicted by fits without their groups."""

    rows: Tensor  # (h,): their numbers in the `Source`
    groups: Tensor  # (n,): the codes of all source rows, as they were held out
    mass: Tensor  # (h,): survey weights times truncated ratios
    ratios: Tensor  # (h,): the same without truncation
    errors: Tensor  # (h, k), raised by as much as learning the kernel on these rows has flattered them
    scores: Tensor  # (h, k): each error over its expected size, raised likewise
    one_at_a_time: bool  # or else in folds

    def root_mean_square(self, mass: Tensor) -> tuple[float, float, float]:
        """The error with these weights (h,), and the ends of a 90% range for it, in which each group counts once."""
        losses, shares = self.errors.square().mean(1), mass / mass.sum()
        risk = float(shares @ losses)
        if not risk > 0:
            return 0.0, 0.0, 0.0
        groups = numbered(self.groups[self.rows])
        freedom = effective_groups(shares, groups) - 1
        relative_error = float(group_sums(shares * (losses / risk - 1), groups).norm())
        factor = math.exp(student(freedom) * relative_error / 2)
        return risk**0.5, risk**0.5 / factor, risk**0.5 * factor


def allowance_for_few_groups(design_effects: Tensor) -> float:
    """How much Student's quantile grows when rows with these design effects (h,) count for what they are worth.

    The conformal quantile allows for having few rows, but it counts the rows of one group as independent.
    """
    return student(float(design_effects.reciprocal().sum()) - 1) / student(len(design_effects) - 1)


def effective_groups(weights: Tensor, groups: Tensor) -> float:
    """Kish's effective number of groups, for weights (n,) and codes (n,)."""
    return float(weights.sum().square() / group_sums(weights, groups).square().sum())


def student(freedom: float, coverage: float = USUAL_COVERAGE) -> float:
    """The half-width of Student's interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(max(1.0, freedom), (1 + coverage) / 2))


def outweighed(held_ratios: Tensor, ratios: Tensor, coverage: float = USUAL_COVERAGE) -> Tensor:
    """(q,) bool: whether the held-out rows (h,) weigh too little, beside each of ``ratios``, for a finite interval."""
    return conformal_radius(held_ratios * 0, held_ratios, ratios, coverage).isinf()
