"""Bounds on the squared L2 error under the target, for any spectrum. Their universal constants are taken as 1."""

import math
from typing import NamedTuple

import numpy as np

from ..inputs import positive_number
from ..selection.rates import coordinate_variance, log_count, shift_size
from .spectra import Spectrum


class ErrorBound(NamedTuple):
    """The two terms of `upper_bound`.

    Attributes:
        bias: the squared bias.
        variance: what the noise adds.
    """

    bias: float
    variance: float

    @property
    def total(self) -> float:
        """Their sum."""
        return self.bias + self.variance


def upper_bound(
    spectrum: Spectrum,
    penalty: float,
    count: int,
    bound: float = 1.0,
    *,
    noise_variance: float = 1.0,
    norm: float = 1.0,
) -> ErrorBound:
    """penalty B norm^2 + (sigma^2 B log n / n) sum_j mu_j / (mu_j + penalty B).

    It bounds the error of the unweighted fit when ratios are at most B and penalty >= 10 sup k(x, x) / n.

    Args:
        spectrum: of the kernel under the target.
        penalty: of the fit.
        count: n, the number of source rows.
        bound: B; default 1.
        noise_variance: sigma^2; default 1.
        norm: of the true function; default 1.
    """
    bound = shift_size(bound, "bound")
    level, variance = positive_number(penalty, "penalty") * bound, coordinate_variance(count, bound, noise_variance)
    dimension = _checked(spectrum).effective_dimension(level)
    return ErrorBound(level * positive_number(norm, "norm") ** 2, variance * log_count(count) * dimension)


def best_penalty(
    spectrum: Spectrum,
    count: int,
    bound: float = 1.0,
    *,
    noise_variance: float = 1.0,
    norm: float = 1.0,
    kernel_bound: float | None = None,
) -> float:
    """The minimiser of `upper_bound` among the penalties that it holds for: those from 10 ``kernel_bound`` / n.

    Args:
        spectrum: of the kernel under the target.
        count: n, the number of source rows.
        bound: B; default 1.
        noise_variance: sigma^2; default 1.
        norm: of the true function; default 1.
        kernel_bound: sup k(x, x); by default the least that this can be, the trace of the spectrum.
    """
    from scipy.optimize import minimize_scalar

    def total(log_penalty: float) -> float:
        return upper_bound(
            spectrum, math.exp(log_penalty), count, bound, noise_variance=noise_variance, norm=norm
        ).total

    at_one = total(0.0)
    lowest = 10 * (spectrum.trace if kernel_bound is None else positive_number(kernel_bound, "kernel_bound")) / count
    highest = max(lowest, at_one / (float(bound) * float(norm) ** 2))  # beyond it, the bias alone exceeds at_one
    # The bound is convex in the penalty, so it has one minimum.
    found = minimize_scalar(total, bounds=(math.log(lowest), math.log(highest)), options={"xatol": 1e-9})
    return max(lowest, math.exp(found.x))


def lower_bound(spectrum: Spectrum, count: int, shift: float = 1.0, *, noise_variance: float = 1.0) -> float:
    """The infimum over delta of delta^2 + sigma^2 S d(delta) / n, with d(delta) the first j where mu_j <= delta^2.

    No estimator does better over the unit ball on the hardest pair, `SignShift`. That pair has B = V^2, so the
    ``shift`` S may be either.

    Args:
        spectrum: of the kernel under the target.
        count: n, the number of source rows.
        shift: S; default 1.
        noise_variance: sigma^2; default 1.
    """
    variance, terms = coordinate_variance(count, shift_size(shift, "shift"), noise_variance), 64
    while True:
        # Between eigenvalues d(delta) is constant, so the infimum is at one of them.
        least = float((_checked(spectrum).eigenvalues(terms) + variance * np.arange(1, terms + 1)).min())
        if least <= variance * terms:
            return least
        terms *= 4


def _checked(spectrum: Spectrum) -> Spectrum:
    if not isinstance(spectrum, Spectrum):
        raise TypeError(f"spectrum must be a Spectrum, such as FiniteRank(eigenvalues), not {type(spectrum).__name__}")
    return spectrum
