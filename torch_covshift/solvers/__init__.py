"""Solvers: frozen options that turn a `Problem` into a `Solution`."""

from .base import Problem, Solution, Solver
from .cholesky import Cholesky
from .conjugate_gradient import ConjugateGradient
from .exact import Exact
from .nystrom import Nystrom
from .random_features import RandomFeatures

__all__ = ["Cholesky", "ConjugateGradient", "Exact", "Nystrom", "Problem", "RandomFeatures", "Solution", "Solver"]
