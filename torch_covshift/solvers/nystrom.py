"""The Nyström solver."""

from dataclasses import dataclass

from ..features.centers import check_rule
from ..features.nystrom import draw_nystrom
from ..inputs import Data, positive_integer
from .base import Problem, Solution
from .feature_space import FeatureSolver


@dataclass(frozen=True)
class Nystrom(FeatureSolver):
    """The best f among combinations of k(., z) at up to ``num_centers`` centres z, in O(m^2) memory.

    ``centers`` is a rule of `features.Nystrom`, or the rows themselves.
    """

    num_centers: int = 2000
    centers: str | Data = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_integer(self.num_centers, "num_centers")
        check_rule(self.centers)

    def solve(self, problem: Problem) -> Solution:
        basis = draw_nystrom(problem.kernel, problem.rows, problem.target, self.centers, self.num_centers, self.seed)
        return self.solve_in(basis, problem)
