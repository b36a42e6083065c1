"""The fit on the centres, by iterative refinement that goes on as they grow.

Each round takes one float64 pass for the true residual, and solves for a correction, mostly in float32.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...features.base import Basis
from ...kernels.pairs import diagonal
from ...linalg.cg import Iterate, conjugate_gradient
from ...operators import build_operator
from ...rows import as_rows
from ..base import Callback
from ..dual.matrix import WeightedKernel
from ..precision import refinement_dtype, sum_dtype
from ..primal.design import Design
from ..primal.iterative import FeatureSystem
from ..primal.preconditioner import SampledInverse
from ..problem import Problem

_MOST_GAIN = 400  # of one round: float32's rounding leaves a true residual of about so much less than it began with


class Rounds:
    """Weights ``beta`` (m, p k) of the features, and the ``errors`` y - f - b (n, p k) that they leave.

    sampled: a preconditioner for the leading features, if there is one already.
    """

    def __init__(
        self, matrix: WeightedKernel, problem: Problem, labels: Tensor, basis: Basis, sampled: SampledInverse | None
    ) -> None:
        own, penalties = matrix.own, len(problem.penalties)
        self._matrix = matrix
        self._problem = replace(
            problem, rows=as_rows(matrix.x[own], labels[own], matrix.weights[own], team=matrix.team)
        )
        self.sampled = sampled
        self.which = torch.arange(penalties, device=labels.device).repeat_interleave(labels.shape[1])
        self.dampings = labels.new_tensor(problem.dampings)[self.which]
        self.intercepts = matrix.centring.mean(labels).repeat(penalties)
        self.errors = labels.repeat(1, penalties) - self.intercepts
        self.history: list[float] = []
        self.stopped = False
        self.precise = False  # whether even corrections are solved in float64
        self.beta = self.errors[:0]
        self._kernel_sums = labels.new_zeros(0, 1 + len(self.which))
        self._size = ((matrix.weights @ self.errors.square()).sqrt()).clamp_min(1e-300)
        self.extend(basis)

    def extend(self, basis: Basis) -> None:
        """Go on in a basis that begins with the present one."""
        self.basis = basis
        self.beta = torch.nn.functional.pad(self.beta, (0, 0, 0, len(basis) - len(self.beta)))
        self._forget("design", "system")

    @cached_property
    def design(self) -> Design:
        """Its right-hand side is Phi.T W errors. Only centres that are new to these errors take a pass."""
        matrix, new = self._matrix, self.basis.centers[len(self._kernel_sums) :]
        if len(new):
            columns = torch.cat([matrix.centring.shares[:, None] * matrix.weights.sum(), self.weighted_errors], 1)
            operator = build_operator(matrix.kernel, new, matrix.x[matrix.own], torch.float64)
            self._kernel_sums = torch.cat([self._kernel_sums, matrix.team.sum(operator.multiply(columns[matrix.own]))])
        return Design(self._problem, self.basis, label_sums=self.basis.mix(self._kernel_sums))

    @cached_property
    def system(self) -> FeatureSystem:
        dtype = torch.float64 if self.precise else refinement_dtype(self.design.noise, len(self._matrix))
        system = FeatureSystem(self.design, 0, sampled=self.sampled, dtype=dtype)
        self.sampled = system.sampled
        return system

    @property
    def weighted_errors(self) -> Tensor:
        return self._matrix.weights[:, None] * self.errors

    @property
    def residual(self) -> Tensor:
        """(m, p k): the true one, of the system over features."""
        return self.design.rhs - self.dampings * self.beta

    @property
    def relative_residual(self) -> float:
        """In the preconditioner's norm, which measures the error in the fitted values, over the labels' spread."""
        residual = self.residual
        return float((self.system.norm(residual, self.system.precondition(residual, self.which)) / self._size).max())

    @property
    def yardstick(self) -> Tensor:
        """(p k,): what the errors of predictions are relative to."""
        probes = self._problem.probes
        operator = build_operator(self.basis.kernel, probes.points, self.basis.centers, torch.float64)
        return probes.yardstick(operator.multiply(self.basis.expand(self.beta)))

    def improve(self, tol: float, callback: Callback | None) -> None:
        """One round towards a relative residual of ``tol``."""
        system, residual = self.system, self.residual
        search = system.precondition(residual, self.which)
        goal = (system.norm(residual, search) / _MOST_GAIN).maximum(tol * self._size)

        def measure(state: Iterate) -> Tensor:
            norms = system.norm(state.residual, state.preconditioned)
            return torch.stack([norms / goal[state.columns], norms / self._size[state.columns]])

        def report(measures: list[float]) -> bool:
            self.history.append(measures[1])
            return callback is not None and any(system.team.collect(bool(callback(len(self.history), measures[1]))))

        result = conjugate_gradient(
            lambda v, columns: system.multiply(v, self.which[columns]),
            lambda v, columns: system.precondition(v, self.which[columns]),
            system.dot,
            measure,
            torch.zeros_like(residual),
            residual,
            system.patience,
            report,
            search,
        )
        self.stopped = result.stopped
        if result.iterations == system.patience and system.raise_rank():
            self.sampled = system.sampled
        self.move(result.solution)

    def move(self, change: Tensor) -> None:
        """Add ``change`` (m, p k) to the weights."""
        matrix, basis = self._matrix, self.basis
        self.beta = self.beta + change
        coefficients = basis.expand(change)
        # Rounding here acts as noise in the labels, which no later residual would show.
        dtype = sum_dtype(diagonal(basis.kernel, basis.centers.double()), coefficients, self.yardstick)
        if self._problem.target is not None:  # it may lie off the data, where that noise is magnified
            dtype = torch.float64
        dtype = max(matrix.team.collect(dtype), key=lambda each: each.itemsize)
        operator = build_operator(matrix.kernel, matrix.x[matrix.own], basis.centers, dtype)
        self.errors = self.errors - matrix.team.join(operator.multiply(coefficients), len(matrix))
        mean = matrix.centring.mean(self.errors)
        self.errors -= mean
        self.intercepts = self.intercepts + mean
        self._kernel_sums = self._kernel_sums[:0]
        self._forget("design", "system")

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)
