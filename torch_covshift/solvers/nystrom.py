"""The Nyström solver."""

from dataclasses import dataclass

import torch

from ..features.centers import check_rule
from ..features.nystrom import draw_nystrom
from ..inputs import Data, positive_integer
from ..kernels.pairs import diagonal
from ..state import saved_as
from .base import Problem, Solution
from .feature_space import FeatureSolver


@saved_as("NystromSolver")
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
        rows = problem.rows
        level = float(diagonal(problem.kernel, rows.examples.double()).median()) * rows.total_weight / rows.count
        # Below the rounding of k(x, x), what tells the centres apart is lost, and no residual would show it.
        if min(problem.penalties) < torch.finfo(torch.float64).eps * level:
            raise ValueError(
                f"penalty is lost to rounding beside a kernel of size {level:.1e}: centre and scale x, or raise it"
            )
        basis = draw_nystrom(problem.kernel, problem.rows, problem.target, self.centers, self.num_centers, self.seed)
        return self.solve_in(basis, problem)
