"""The minimax rates of Ma, Pathak and Wainwright (arXiv:2205.02986), and penalties that attain them.

The kernel has ``rank`` D, or eigenvalues j^(-2a) under the target with a the ``smoothness``. Constants are 1 and
|f*| = 1: for another norm, divide ``noise_variance`` by |f*|^2 to get the penalty.
"""

import math

from ..inputs import positive_integer, positive_number


def minimax_rate(
    count: int,
    shift: float = 1.0,
    *,
    rank: int | None = None,
    smoothness: float | None = None,
    noise_variance: float = 1.0,
) -> float:
    """sigma^2 S D / n, or (sigma^2 S / n)^(2a / (2a + 1)).

    Args:
        count: n, the number of source rows.
        shift: S, which is either B or V^2; default 1.
        rank: D, for a kernel of finite rank.
        smoothness: a > 1/2, for eigenvalues j^(-2a). Give this or the rank.
        noise_variance: sigma^2; default 1.
    """
    if (rank is None) == (smoothness is None):
        raise ValueError("pass exactly one of rank and smoothness")
    variance = coordinate_variance(count, shift_size(shift, "shift"), noise_variance)
    if rank is not None:
        return variance * positive_integer(rank, "rank")
    power = decay_power(smoothness)
    return variance ** (power / (power + 1))


def bounded_penalty(
    count: int,
    bound: float = 1.0,
    *,
    rank: int | None = None,
    smoothness: float | None = None,
    noise_variance: float = 1.0,
) -> float:
    """For the unweighted fit when ratios are at most B: the rate with sigma^2 log n for sigma^2, divided by B.

    Args:
        count: n, the number of source rows.
        bound: B; default 1.
        rank: D, for a kernel of finite rank.
        smoothness: a > 1/2, for eigenvalues j^(-2a). Give this or the rank.
        noise_variance: sigma^2; default 1.
    """
    bound, noise = shift_size(bound, "bound"), positive_number(noise_variance, "noise_variance") * log_count(count)
    return minimax_rate(count, bound, rank=rank, smoothness=smoothness, noise_variance=noise) / bound


def truncated_penalty(
    count: int,
    second_moment: float = 1.0,
    *,
    rank: int | None = None,
    smoothness: float | None = None,
    noise_variance: float = 1.0,
) -> float:
    """For the fit weighted by truncated ratios of second moment V^2: the rate with sigma^2 log^3 n for sigma^2.

    Args:
        count: n, the number of source rows.
        second_moment: V^2; default 1.
        rank: D, for a kernel of finite rank.
        smoothness: a > 1/2, for eigenvalues j^(-2a). Give this or the rank.
        noise_variance: sigma^2; default 1.
    """
    shift = shift_size(second_moment, "second_moment")
    noise = positive_number(noise_variance, "noise_variance") * log_count(count) ** 3
    return minimax_rate(count, shift, rank=rank, smoothness=smoothness, noise_variance=noise)


def coordinate_variance(count: int, shift: float, noise_variance: float) -> float:
    """sigma^2 S / n: the variance of one coefficient, when the shift leaves n / S useful rows."""
    return positive_number(noise_variance, "noise_variance") * shift / positive_integer(count, "count")


def log_count(count: int) -> float:
    """log n, but at least 1, so that a single row gets a positive penalty."""
    return max(1.0, math.log(positive_integer(count, "count")))


def shift_size(value: float, name: str) -> float:
    """A checked B or V^2."""
    size = positive_number(value, name)
    if size < 1:
        raise ValueError(f"{name} must be at least 1, because a likelihood ratio has mean 1, not {size}")
    return size


def decay_power(smoothness: float | None) -> float:
    """2a, for a checked smoothness a."""
    power = 2 * positive_number(smoothness, "smoothness")
    if power <= 1:
        raise ValueError(f"smoothness must be above 1/2, or the eigenvalues have no finite sum, not {smoothness}")
    return power
