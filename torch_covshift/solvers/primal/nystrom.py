"""The Nyström solver."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from ...features.base import Basis
from ...features.centers import check_rule
from ...features.nystrom import draw_nystrom
from ...inputs import Data, positive_integer
from ...kernels import Warped
from ...kernels.pairs import diagonal
from ...state import saved_as
from ..base import LiveBasis
from ..problem import Problem
from .base import FeatureSolver
from .numbered import numbered, numbered_rows, positions


@saved_as("NystromSolver")
@dataclass(frozen=True)
class Nystrom(FeatureSolver):
    """The best f among combinations of k(., z) at some centres z, in O(m^2) memory.

    Args:
        num_centers: the most centres, m; default 2,000.
        centers: a rule of `features.Nystrom`, by default "uniform", or the rows (m, d) themselves.
        method: "direct" takes O(n m^2) time, "cg" O(n m) an iteration, and the default "auto" is the cheaper.
        tol: for "cg", it bounds the residual in the preconditioner's norm, which measures the error in the fitted
            values; default 1e-4.
        max_iter: as in `ConjugateGradient`; default None.
        backend: likewise; default "auto".
        seed: of the centres; default 0.
    """

    whitened = True

    num_centers: int = 2000
    centers: str | Data = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_integer(self.num_centers, "num_centers")
        check_rule(self.centers)

    @property
    def feature_count(self) -> int:
        return self.num_centers if isinstance(self.centers, str) else len(self.centers)

    def draw(self, problem: Problem) -> Basis:
        rows = problem.rows
        level = float(diagonal(problem.kernel, rows.examples.double()).median()) * rows.total_weight / rows.count
        # Below the rounding of k(x, x), what tells the centres apart is lost, and no residual would show it.
        if min(problem.penalties) < torch.finfo(torch.float64).eps * level:
            raise ValueError(
                f"penalty is lost to rounding beside a kernel of size {level:.1e}: centre and scale x, or raise it"
            )
        return draw_nystrom(
            problem.kernel, rows, problem.target, self.centers, self.num_centers, self.seed, saved=False
        )

    def follow(self, kernel: nn.Module, problem: Problem, x: Tensor, query: Tensor) -> LiveBasis:
        # The rule "target" draws centres from the queries too.
        rule, target, candidates = self.centers, None, x
        if not isinstance(rule, str):
            candidates = problem.rows.as_features(rule, "centers")
            candidates = rule.to(candidates).view_as(candidates) if isinstance(rule, Tensor) else candidates
            rule = numbered(candidates)
        elif rule == "target":
            candidates = torch.cat([x, query])
            target = numbered(candidates)[len(x) :]
        with torch.no_grad():
            blind = Warped(problem.kernel, nn.ConstantPad1d((0, -1), 0.0))  # drops the numbers
            drawn = draw_nystrom(blind, numbered_rows(problem), target, rule, self.num_centers, self.seed)
        centers = candidates[positions(drawn.centers)]
        return LiveBasis(Basis(kernel, centers, drawn.mixing), Basis(problem.kernel, centers.detach(), drawn.mixing))

    @property
    def given_rows(self) -> Data | None:
        return None if isinstance(self.centers, str) else self.centers

    def with_rows(self, rows: Tensor) -> Self:
        return replace(self, centers=rows)

    def describe(self) -> str:
        return f"Nystrom with {self.feature_count:,} centres"
