"""Solvers: frozen options that prepare a `Problem` once, and then solve it for any labels."""

from .base import Job, Prepared, Solver
from .choose import Exact, choose
from .dual.base import PreparedInverse
from .dual.cholesky import Cholesky
from .dual.conjugate_gradient import ConjugateGradient
from .dual.matrix import WeightedKernel
from .dual.preconditioner import Preconditioner
from .primal.nystrom import Nystrom
from .primal.random_features import RandomFeatures
from .problem import Problem, Solution

__all__ = [
    "Cholesky",
    "ConjugateGradient",
    "Exact",
    "Job",
    "Nystrom",
    "Preconditioner",
    "Prepared",
    "PreparedInverse",
    "Problem",
    "RandomFeatures",
    "Solution",
    "Solver",
    "WeightedKernel",
    "choose",
]
