"""The fit on the centres, by iterative refinement that goes on as they grow.

In float64, each iteration's pass also updates every row's error. Where float32 serves, a round solves for a correction
in that, and then takes one float64 pass.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...features.base import Basis
from ...linalg.cg import Iterate, conjugate_gradient
from ...operators import build_operator
from ...rows import as_rows
from ..base import Callback
from ..dual.matrix import WeightedKernel
from ..precision import refinement_dtype, single_if
from ..primal.design import Design
from ..primal.iterative import FeatureSystem
from ..primal.preconditioner import SampledInverse
from ..problem import Problem

_MOST_GAIN = 400  # of one round: float32's rounding leaves a true residual of about so much less than it began with
_LEAST_GAIN = 10  # a round that gains less is held up by rounding


class _Pass(NamedTuple):
    """What a change in the weights does."""

    change: Tensor  # (m, c)
    values: Tensor  # (n, c): at the rows, less their weighted mean
    mean: Tensor  # (c,)
    sums: Tensor  # (m, c): K.T W values


class Rounds:
    """Weights ``beta`` (m, p k) of the features, and the ``errors`` y - f - b (n, p k) that they leave.

    leading: how many features the preconditioner needs a sample's matrix for.
    sampled: that preconditioner, if there is one already.
    """

    design: Design  # its right-hand side is out of date

    def __init__(
        self,
        matrix: WeightedKernel,
        problem: Problem,
        labels: Tensor,
        basis: Basis,
        leading: int,
        sampled: SampledInverse | None,
    ) -> None:
        own, penalties = matrix.own, len(problem.penalties)
        self._matrix = matrix
        self._problem = replace(
            problem, rows=as_rows(matrix.x[own], labels[own], matrix.weights[own], team=matrix.team)
        )
        self.sampled = sampled
        self._leading = leading
        self.which = torch.arange(penalties, device=labels.device).repeat_interleave(labels.shape[1])
        self.dampings = labels.new_tensor(problem.dampings)[self.which]
        self.intercepts = matrix.centring.mean(labels).repeat(penalties)
        self.errors = labels.repeat(1, penalties) - self.intercepts
        self.history: list[float] = []
        self.stopped = False
        self.beta = self.errors[:0]
        self._precise = False  # whether even corrections are solved in float64
        self._kernel_sums = labels.new_zeros(0, 1 + len(self.which))  # K.T W times the intercept's ones and the errors
        self._size = ((matrix.weights @ self.errors.square()).sqrt()).clamp_min(1e-300)
        self.extend(basis)

    def extend(self, basis: Basis) -> None:
        """Go on in a basis that begins with the present one. Only the new centres take a pass."""
        matrix, new = self._matrix, basis.centers[len(self.beta) :]
        columns = torch.cat([matrix.centring.shares[:, None] * matrix.weights.sum(), self.weighted_errors], 1)
        operator = build_operator(matrix.kernel, new, matrix.x[matrix.own], torch.float64)
        self._kernel_sums = torch.cat([self._kernel_sums, matrix.team.sum(operator.multiply(columns[matrix.own]))])
        self.basis = basis
        self.beta = torch.cat([self.beta, self.beta.new_zeros(len(new), len(self.which))])
        self.design = Design(self._problem, basis, label_sums=basis.mix(self._kernel_sums))
        self._operator = self.design.operator(matrix.x[matrix.own], torch.float64)
        self._forget("system", "error_sums", "missing")

    @cached_property
    def system(self) -> FeatureSystem:
        self._precise = self._precise or refinement_dtype(self.design.noise, len(self._matrix)) == torch.float64
        dtype = single_if(not self._precise)  # more centres only add to the rounding
        system = FeatureSystem(self.design, 0, sampled=self.sampled, dtype=dtype, leading=self._leading)
        self.sampled = system.sampled
        return system

    @property
    def weighted_errors(self) -> Tensor:
        return self._matrix.weights[:, None] * self.errors

    @cached_property
    def error_sums(self) -> Tensor:
        """(m, p k): Phi.T W errors."""
        return self.basis.mix(self._kernel_sums[:, 1:])

    @property
    def residual(self) -> Tensor:
        """(m, p k): the true one, of the system over features."""
        return self.error_sums - self.dampings * self.beta

    @cached_property
    def missing(self) -> Tensor:
        """(m, p k): about what the weights lack."""
        return self.system.precondition(self.residual, self.which)

    @property
    def relative_residual(self) -> float:
        """In the preconditioner's norm, which measures the error in the fitted values, over the labels' spread."""
        return float((self.system.norm(self.residual, self.missing) / self._size).max())

    @property
    def noise(self) -> Tensor:
        """(p k,): the root mean square of the errors, over what the errors of predictions are relative to."""
        weights, probes = self._matrix.weights, self.design.probes
        predictions = self.design.probe_features @ self.beta
        yardstick, _ = probes.yardsticks(predictions, predictions[:0])
        return self.design.agreed(((weights @ self.errors.square()) / weights.sum()).sqrt() / yardstick).nan_to_num(0)

    def improve(self, tol: float, callback: Callback | None) -> None:
        """One round towards a relative residual of ``tol``."""
        system, before, goal = self.system, self.relative_residual, tol * self._size
        single = system.dtype == torch.float32
        if single:
            goal = goal.maximum(system.norm(self.residual, self.missing) / _MOST_GAIN)
        first, passes = self.beta.clone(), []

        def multiply(v: Tensor, columns: Tensor) -> Tensor:
            if single:
                return system.multiply(v, self.which[columns])
            passes.append(self._pass(v))
            return self.basis.mix(passes[0].sums) + self.dampings[columns] * v

        def measure(state: Iterate) -> Tensor:
            if passes:  # the solution has moved along that pass's direction, whose length is 1
                done, columns = passes.pop(), state.columns
                length = ((first[:, columns] + state.solution - self.beta[:, columns]) * done.change).sum(0)
                self._take(_Pass(*(length * part for part in done)), columns)
            norms = system.norm(state.residual, state.preconditioned)
            return torch.stack([norms / goal[state.columns], norms / self._size[state.columns]])

        def report(measures: list[float]) -> bool:
            self.history.append(measures[1])
            return callback is not None and any(system.team.collect(bool(callback(len(self.history), measures[1]))))

        result = conjugate_gradient(
            multiply,
            lambda v, columns: system.precondition(v, self.which[columns]),
            system.dot,
            measure,
            torch.zeros_like(first),
            self.residual,
            system.patience,
            report,
            self.missing,
        )
        self.stopped = result.stopped
        if result.iterations == system.patience and system.raise_rank():
            self.sampled = system.sampled
            self._forget("missing")
        if single and result.iterations:
            self.move(result.solution)
            if self.relative_residual > max(2 * tol, before / _LEAST_GAIN):
                self._precise = True
                self._forget("system")

    def move(self, change: Tensor) -> None:
        """Add ``change`` (m, p k) to the weights."""
        self._take(self._pass(change), torch.arange(len(self.which), device=change.device))

    def _pass(self, change: Tensor) -> _Pass:
        matrix, offset = self._matrix, self.design.mean.T @ change
        values, sums = self._operator.multiply_twice(self.basis.expand(change), matrix.weights[matrix.own], offset)
        values = matrix.team.join(values, len(matrix))
        mean = matrix.centring.mean(values)  # only rounding, but a coefficient is an error over a tiny damping
        return _Pass(change, values - mean, offset[0] + mean, matrix.team.sum(sums) - self._kernel_sums[:, :1] * mean)

    def _take(self, done: _Pass, columns: Tensor) -> None:
        self.beta[:, columns] += done.change
        self.errors[:, columns] -= done.values
        self.intercepts[columns] -= done.mean
        self._kernel_sums[:, 1 + columns] -= done.sums
        self._forget("error_sums", "missing")

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)
