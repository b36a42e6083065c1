"""The exact solver for linear and polynomial kernels with few enough monomials."""

from dataclasses import dataclass

from ...features.base import Basis
from ..base import Job, Prepared, Solver
from ..problem import Problem
from .design import Design
from .direct import PreparedDirect
from .prepared import check_size


@dataclass(frozen=True)
class Monomial(Solver):
    basis: Basis

    @property
    def leaves_one_out(self) -> bool:
        return True

    def check(self, job: Job) -> None:
        check_size(job, len(self.basis))

    def prepare(self, problem: Problem) -> Prepared:
        return PreparedDirect(self, Design(problem, self.basis))
