"""Kernel ridge regression under covariate shift."""

from . import features, kernels, plots, ratios, selection, solvers, theory
from .classifier import ShiftClassifier
from .constrained import ConstrainedRegression
from .errors import ConvergenceError, ConvergenceWarning, NotFittedError, OverlapWarning, StateError
from .head import RidgeHead
from .intervals import conformal_radius
from .logistic import KernelLogistic
from .loss import TruncatedLoss
from .operators import kernel_operator
from .ratios import truncate
from .regressor import ShiftRegressor
from .ridge import KernelRidge, RidgePath, ridge_path

__version__ = "0.3.0"

__all__ = [
    "ConstrainedRegression",
    "ConvergenceError",
    "ConvergenceWarning",
    "KernelLogistic",
    "KernelRidge",
    "NotFittedError",
    "OverlapWarning",
    "RidgeHead",
    "RidgePath",
    "ShiftClassifier",
    "ShiftRegressor",
    "StateError",
    "TruncatedLoss",
    "conformal_radius",
    "features",
    "kernel_operator",
    "kernels",
    "plots",
    "ratios",
    "ridge_path",
    "selection",
    "solvers",
    "theory",
    "truncate",
]
