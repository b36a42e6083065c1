"""What both ways of solving over features share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...runtime.memory import require_memory
from ..base import Adjoint, Callback, Job, Prepared, Solver
from ..problem import Solution
from ..variances import Variances
from .design import Design
from .variances import FeatureEvidence

_BYTES_PER_SQUARED_FEATURE = 64  # the mixing, the normal equations, their factor, and copies while those are made


def check_size(job: Job, features: int) -> None:
    needed, alternative = (
        _BYTES_PER_SQUARED_FEATURE * features**2,
        "use fewer, or solvers.ConjugateGradient for the exact fit",
    )
    require_memory(needed, job.example.device, f"a fit on {features:,} features", alternative)


class PreparedFeatures(Prepared):
    """A fit with one weight for each feature. New labels take a pass over the problem's rows, which it does not own."""

    def __init__(self, solver: Solver, design: Design) -> None:
        super().__init__(solver, design.problem)
        self.design = design

    @property
    @abstractmethod
    def mean(self) -> Tensor:
        """(m, 1): by which the features are centred."""

    @abstractmethod
    def fit(self, design: Design, start: Tensor | None, callback: Callback | None) -> Solution:
        """`solve` for the labels of ``design``, which has this one's rows and penalties."""

    @abstractmethod
    def invert(self, rhs: Tensor) -> Tensor:
        """(Phi.T W Phi + damping I)^-1 rhs (m, k), at the only penalty."""

    def estimate(self, rhs: Tensor) -> Tensor:
        """About `invert`, with no pass over the rows."""
        return self.invert(rhs)

    @abstractmethod
    def evidence(self) -> FeatureEvidence: ...

    def solve(
        self, labels: Tensor | None = None, start: Tensor | None = None, callback: Callback | None = None
    ) -> Solution:
        design = self.design if labels is None else self.design.posed(self.problem.relabelled(labels))
        return self.fit(design, start, callback)

    def adjoint(self, cotangent: Tensor) -> Adjoint:
        """In the centred features, the intercept is independent of the rest."""
        basis, problem = self.design.basis, self.problem
        beta = self.invert(basis.mix(cotangent[:-1]) - self.mean * cotangent[-1])
        level = cotangent[-1] * (problem.intercept / problem.rows.total_weight)
        return Adjoint(torch.cat([basis.expand(beta), level - self.mean.T @ beta]))

    def at(self, penalties: Sequence[float]) -> Prepared:
        return self.solver.prepare(replace(self.problem, penalties=tuple(penalties), basis=self.design.basis))

    @cached_property
    def variances(self) -> Variances:
        return self.evidence().in_basis(self.design.basis, self.problem.dampings)
