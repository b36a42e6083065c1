"""The random-feature solver."""

from dataclasses import dataclass

from ..features.fourier import draw_fourier, stationary_terms
from ..inputs import positive_integer
from ..state import saved_as
from .base import Problem, Solution
from .feature_space import FeatureSolver, check_size


@saved_as("RandomFeatures")
@dataclass(frozen=True)
class RandomFeatures(FeatureSolver):
    """Ridge regression on the ``num_features`` features of `features.RandomFourier`, in O(m^2) memory."""

    num_features: int = 2000
    orthogonal: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_integer(self.num_features, "num_features")

    def solve(self, problem: Problem) -> Solution:
        stationary_terms(problem.kernel)
        check_size(problem, self.num_features)
        origin = problem.rows.typical[0]
        return self.solve_in(
            draw_fourier(problem.kernel, origin, self.num_features, self.orthogonal, self.seed), problem
        )
