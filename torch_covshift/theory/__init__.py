"""The objects of Ma, Pathak and Wainwright (arXiv:2205.02986): spectra, bounds, rates and families of shifts."""

from ..ratios.truncation import truncation_level
from ..selection.rates import bounded_penalty, minimax_rate, truncated_penalty
from .bounds import ErrorBound, best_penalty, lower_bound, upper_bound
from .shifts import GaussianShift, Shift, SignShift, TwoStepShift
from .spectra import ExponentialDecay, FiniteRank, PolynomialDecay, Spectrum, empirical_spectrum
from .target_error import affine_target_error, target_error

__all__ = [
    "ErrorBound",
    "ExponentialDecay",
    "FiniteRank",
    "GaussianShift",
    "PolynomialDecay",
    "Shift",
    "SignShift",
    "Spectrum",
    "TwoStepShift",
    "affine_target_error",
    "best_penalty",
    "bounded_penalty",
    "empirical_spectrum",
    "lower_bound",
    "minimax_rate",
    "target_error",
    "truncated_penalty",
    "truncation_level",
    "upper_bound",
]
