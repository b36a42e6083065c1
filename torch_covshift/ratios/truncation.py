"""Truncation of likelihood ratios."""

import math
from typing import Any

from ..inputs import Data, as_ratios, like_input, positive_number
from ..runtime.team import Team


def truncation_level(count: int, second_moment: float = 1.0) -> float:
    """sqrt(n V^2).

    Args:
        count: n, the number of source rows.
        second_moment: V^2, a bound on the mean of the squared ratio under the source; default 1.
    """
    if positive_number(second_moment, "second_moment") < 1:
        raise ValueError(f"second_moment is at least 1 for every likelihood ratio, so it cannot be {second_moment}")
    return math.sqrt(count * second_moment)


def chosen_level(count: int, threshold: float | None, second_moment: float | None) -> float:
    """The user's threshold, or else the `truncation_level`."""
    if threshold is None:
        return truncation_level(count, 1.0 if second_moment is None else second_moment)
    if second_moment is not None:
        raise ValueError("pass threshold or second_moment, not both")
    return positive_number(threshold, "threshold")


def truncate(
    ratios: Data, threshold: float | None = None, second_moment: float | None = None, group: Any = None
) -> Any:
    """min(ratios, threshold), where the threshold is sqrt(n * second_moment) unless it is given.

    The second moment defaults to its lower bound, 1. It is not estimated from the ratios: that would make the
    threshold their Euclidean norm, which truncates nothing.

    Args:
        ratios: (n,) non-negative values.
        threshold: a level of your own, in place of that formula.
        second_moment: a bound on the source's mean squared ratio; default 1.
        group: a torch.distributed group, whose processes' rows all count in n; by default none.
    """
    team = Team(group)
    with team.together():
        values = as_ratios(ratios)
    count = sum(team.collect(len(values)))
    with team.together():
        level = chosen_level(count, threshold, second_moment)
    team.agree("the threshold", level)
    return like_input(values.clamp_max(level), ratios)
