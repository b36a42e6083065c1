"""The normal equations, factored."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import ConvergenceError
from ...kernels.bases import Monomials
from ...linalg.blas import GRAM_PART, matmul
from ...linalg.damped import DampedInverse
from ...runtime.randomness import random_stream
from ..base import Callback, Prepared, Solver
from ..precision import FLOAT32_PREDICTION_ERROR, most_float32_monomial_condition, sums_suit_float32
from ..problem import Solution, relative_residual
from .design import Design
from .equations import Moments, normal_equations
from .orthogonal import solve_orthogonally
from .prepared import PreparedFeatures
from .variances import FeatureEvidence, evidence_of

_LARGEST_CONDITION = 3e10  # of the normal equations: float64 then leaves five digits


def direct_dtype(design: Design) -> torch.dtype:
    """The precision to try first."""
    problem = design.problem
    single = problem.rows.dtype == torch.float32 and not (problem.leave_one_out or problem.gradients)
    return design.dtypes[0] if single else torch.float64


class PreparedDirect(PreparedFeatures):
    """Float32 gives way to float64, and that to QR factors, where rounding would move the predictions."""

    _gram: Tensor
    _rhs: Tensor
    _inverse: DampedInverse

    def __init__(self, solver: Solver, design: Design, equations: tuple[Moments, Tensor] | None = None) -> None:
        super().__init__(solver, design)
        self._form(torch.float64 if equations else direct_dtype(design), equations)

    @property
    def mean(self) -> Tensor:
        return self._moments.mean

    def fit(self, design: Design, start: Tensor | None, callback: Callback | None) -> Solution:
        rhs = self._rhs if design is self.design else design.rhs
        beta = self._inverse.solve_all(rhs)
        if self._dtype == torch.float32 and not self._survives_float32(design, beta):
            self._form(torch.float64)
            return self.fit(design, start, callback)
        if self._dtype == torch.float64 and self._ill_conditioned():
            self._moments, self._inverse, beta = solve_orthogonally(design)
        damped = beta.new_tensor(self.problem.dampings)[:, None] * beta
        image = matmul(self._gram, beta.flatten(1)).view(beta.shape) + damped
        residual = relative_residual(image - rhs[:, None], rhs[:, None])
        solution = design.solution(beta.flatten(1), self.mean, residual, "normal equations")
        return replace(solution, loo_residuals=self._left_out(design, beta)) if self.problem.leave_one_out else solution

    def invert(self, rhs: Tensor) -> Tensor:
        return self._inverse.solve_all(rhs)[:, 0]

    def at(self, penalties: Sequence[float]) -> Prepared:
        if self._dtype == torch.float32 or self._moments.is_root:  # whether those serve depends on the penalty
            return super().at(penalties)
        design = self.design.posed(replace(self.problem, penalties=tuple(penalties)))
        return PreparedDirect(self.solver, design, (self._moments, self._rhs))

    def evidence(self) -> FeatureEvidence:
        """The moments, or the rows themselves where they take less room."""
        rows = self.problem.rows
        if rows.count * (rows.width + 1) >= self._gram.numel():
            return evidence_of(self.design, self._moments)
        x, _, weights = rows.whole()
        return evidence_of(self.design, (x, weights))

    def _form(self, dtype: torch.dtype, equations: tuple[Moments, Tensor] | None = None) -> None:
        self._dtype = dtype
        self._moments, self._rhs = equations or normal_equations(self.design, dtype)
        self._gram = self._moments.matrix
        in_range = dtype == torch.float64 or sums_suit_float32(self._rhs / self.design.mean_weight)
        if in_range and self._gram.isfinite().all():
            self._inverse = self._moments.inverse(self.problem.dampings)
        elif dtype == torch.float32:
            self._form(torch.float64)
        else:
            raise ConvergenceError("the kernel's features overflow or are not finite on x: rescale x")

    def _ill_conditioned(self) -> bool:
        if self._moments.is_root:
            return True
        bound = self.design.agreed(self._gram.trace()) / min(self.problem.dampings)
        return not (bound <= _LARGEST_CONDITION or self.design.agreed(self._inverse.condition()) <= _LARGEST_CONDITION)

    def _survives_float32(self, design: Design, beta: Tensor) -> bool:
        """Whether a random change in the matrix, of the size of its rounding, leaves the predictions in place."""
        size, columns = len(self._gram), beta.flatten(1)
        monomials = isinstance(design.basis.kernel, Monomials)
        if monomials and design.agreed(self._inverse.condition()) > most_float32_monomial_condition(size):
            return False
        spread = self._gram.diagonal().abs().sqrt()[:, None]
        noise = torch.from_numpy(random_stream(0, "rounding").standard_normal((size, 1))).to(spread)
        parts = max(1, design.problem.rows.count / min(design.strip_rows, GRAM_PART))  # whose errors average out
        change = 2 * torch.finfo(torch.float32).eps / parts**0.5 * noise * spread * (spread * columns).norm(dim=0)
        which = torch.arange(columns.shape[1], device=beta.device) // beta.shape[2]
        return not design.relative_error(columns, self._inverse.solve(change, which)).gt(FLOAT32_PREDICTION_ERROR).any()

    def _left_out(self, design: Design, beta: Tensor) -> Tensor:
        """(n, p, k): each row's error over 1 less its leverage."""
        problem, residuals = design.problem, [beta[:0]]
        for x, y, weights in design.strips(problem.rows):
            features = design.features(x, torch.float64).sub_(self.mean).T
            forms = self._inverse.quadratic_forms(features) + problem.intercept / problem.rows.total_weight
            fitted = matmul(features, beta.flatten(1)).unflatten(1, beta.shape[1:])
            residuals.append(
                ((y - problem.label_offset)[:, None] - fitted) / (1 - weights[:, None] * forms)[:, :, None]
            )
        return design.team.gather(torch.cat(residuals))
