"""The system over rows, for conjugate gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ...operators import KernelOperator
from ...operators.choose import for_repeated_use
from .. import costs
from ..iteration import Check, System
from .matrix import WeightedKernel
from .preconditioner import Preconditioner

_FEWEST_PRODUCTS = 6  # that a solve is likely to take
_MOST_HELD_BYTES = 2**27  # of a stored matrix that is kept from one solve to the next
_ROWS_PER_SAMPLED_ROW = 128  # so that the sample costs a few percent of a product
_FEWEST_SAMPLED, _MOST_SAMPLED = 256, 2048  # rows: these give the rounding to about 5% and 2%
_FLOAT32_CHECKS = 2  # in one solve: if the second fails too, refinement needs a residual with less rounding
_LARGEST_ROUNDING = 0.75  # of the tolerance: it and the rest add in squares, so one more iteration makes room for it
_LIGHT_SHARE = 1e-12  # of the largest weight: dividing by the root of more leaves ten digits
_LARGEST_PRIOR = 10  # times the mean k(x, x): a row beyond it could hold much of the rounding, and not be sampled
_STANDARD_ERRORS = 2  # added to what the sample says that rounding hides


class RowSystem(System):
    """The centred `WeightedKernel`. Every process knows all rows, and holds an even share of each vector.

    points: (q, d), the probes.
    columns: how many are solved at a time.
    stores: whether the matrix may be kept in memory where that pays.
    precondition: builds the preconditioner, given the operator K.
    """

    _operator: KernelOperator  # K in the working precision, stored or not

    def __init__(
        self,
        matrix: WeightedKernel,
        dtype: torch.dtype,
        points: Tensor,
        columns: int,
        stores: bool,
        precondition: Callable[[KernelOperator], Preconditioner],
    ) -> None:
        self.team = matrix.team
        self._matrix = matrix
        self._points = points
        self._columns = columns
        self._stores = stores
        self._root = matrix.root[matrix.own]
        self._dampings = matrix.root.new_tensor(matrix.dampings)
        self._samples_rounding = costs.samples_rounding(len(matrix), matrix.x.shape[1], matrix.x.device)
        self._float32_checks = 0
        self._may_confirm = False
        self._checked_by_sample = False
        self._use(dtype)
        self.preconditioner = precondition(self._operator)
        self.patience = self.preconditioner.patience

    @contextmanager
    def solving(self) -> Iterator[None]:
        """Around each solve. A large stored matrix is let go afterwards, as the system may be kept for long."""
        self._float32_checks = _FLOAT32_CHECKS if self._samples_rounding else 0
        self._may_confirm = self._samples_rounding and self._has_even_rows
        self._store(self.preconditioner.iterations)
        cost = (self.preconditioner.iterations + 1) * self._operator.cost(self._columns)
        self.expected_seconds = costs.expected_seconds(cost, self._operator.device, self.team.size)
        try:
            yield
        finally:
            if self._operator.shape.numel() * self._operator.dtype.itemsize > _MOST_HELD_BYTES:
                self._operator = self._matrix_free

    def coefficients(self, u: Tensor) -> Tensor:
        """(n, c): S u, from every process's share of u."""
        return self.team.join(self._root * u, len(self._matrix))

    def multiply(self, v: Tensor, which: Tensor) -> Tensor:
        return self._image(self._product(self._operator, self.coefficients(v)), v, which)

    def precondition(self, residual: Tensor, which: Tensor) -> Tensor:
        return self._matrix.centring.project(self.preconditioner.solve(residual, which))

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self.team.sum((a * b).sum(0))

    def norm(self, residual: Tensor, preconditioned: Tensor) -> Tensor:
        return self.dot(residual, residual).sqrt()

    def confirm(self, rhs: Tensor, solution: Tensor, running: Tensor, which: Tensor, allowed: Tensor) -> Check:
        """Only rounding parts the running residual from the true one, and float64 on sampled rows shows how far."""
        if self._may_confirm and (self.norm(running, running) <= allowed).all():
            coefficients = self.coefficients(solution)
            exact = self._product(self._on_sample, coefficients)
            values = self._implied_values(rhs - running - self._dampings[which] * solution, coefficients, exact)
            rounding = values[self._sample] - exact
            if (self._size(rounding) <= _LARGEST_ROUNDING * allowed).all():
                self._checked_by_sample = True
                return Check(running, self._hidden(running, rounding), values)
        return self.check(rhs, solution, which, allowed)

    def check(self, rhs: Tensor, solution: Tensor, which: Tensor, allowed: Tensor) -> Check:
        """A float64 pass costs 2 to 64 float32 ones, so where rounding is small it is made on sampled rows only."""
        coefficients = self.coefficients(solution)
        if self._operator.dtype == torch.float32 and self._float32_checks:
            exact = self._product(self._on_sample, coefficients)
            rounded = self._product(self._on_sample_in_float32, coefficients)
            if (self._size(exact - rounded) <= _LARGEST_ROUNDING * allowed).all():
                self._float32_checks -= 1
                self._checked_by_sample = True
                values = self._product(self._operator, coefficients)
                residual = rhs - self._image(values, solution, which)
                return Check(residual, self._hidden(residual, values[self._sample] - exact), values)
        self._float32_checks, self._checked_by_sample = 0, False
        values = self._product(self._operator if self._operator.dtype == torch.float64 else self._precise, coefficients)
        return Check(rhs - self._image(values, solution, which), torch.zeros_like(allowed), values)

    def at_probes(self, solutions: Tensor) -> Tensor:
        size = self.dot(solutions, solutions).sqrt().clamp_min(1e-300)  # unit columns stay within float32's range
        return self._product(self._on_points, self.coefficients(solutions / size)) * size

    def raise_precision(self) -> bool:
        if self._checked_by_sample:  # the first thing to try is a better residual
            self._float32_checks = 0
            self._may_confirm = self._checked_by_sample = False
            return True
        single = self._operator.dtype == torch.float32
        if single:
            self._use(torch.float64)
        return self.preconditioner.widen(self._operator) or single

    def raise_rank(self) -> bool:
        raised = self.preconditioner.strengthen(self._operator)
        self.patience = max(self.patience, self.preconditioner.patience)
        return raised

    def _store(self, products: float) -> None:
        """Keep the matrix in memory, if that makes so many products faster."""
        if self._stores and self._operator is self._matrix_free:
            self._operator = for_repeated_use(self._operator, self._columns, round(products))

    def _use(self, dtype: torch.dtype) -> None:
        self._matrix_free = self._matrix.operator(dtype, shared=True)
        self._operator = self._matrix_free
        self._on_points = self._matrix.operator(dtype, self._points, shared=True)
        self._store(_FEWEST_PRODUCTS)

    @cached_property
    def _precise(self) -> KernelOperator:
        return self._matrix.operator(torch.float64, shared=True)

    @cached_property
    def _sample(self) -> Tensor:
        """The numbers of rows at even steps of the total weight."""
        weights = self._matrix.weights
        count = min(_MOST_SAMPLED, max(_FEWEST_SAMPLED, len(weights) // _ROWS_PER_SAMPLED_ROW))
        steps = (torch.arange(count, dtype=weights.dtype, device=weights.device) + 0.5) / count
        return torch.searchsorted(weights.cumsum(0), steps * weights.sum())

    @cached_property
    def _on_sample(self) -> KernelOperator:
        return self._matrix.operator(torch.float64, self._matrix.x[self._sample], shared=True)

    @cached_property
    def _on_sample_in_float32(self) -> KernelOperator:
        return self._matrix.operator(torch.float32, self._matrix.x[self._sample], shared=True)

    @cached_property
    def _has_even_rows(self) -> bool:
        matrix = self._matrix
        return bool(matrix.diagonal.max() * matrix.weights.mean() <= _LARGEST_PRIOR * matrix.level)

    def _implied_values(self, image: Tensor, coefficients: Tensor, exact: Tensor) -> Tensor:
        """(n, c): K @ coefficients, from its centred ``image`` under S and its ``exact`` values at the sampled rows."""
        matrix = self._matrix
        values = self.team.join(image, len(matrix)) / matrix.root
        if matrix.intercept:
            values += (exact - values[self._sample]).mean(0)
        light = (matrix.weights <= _LIGHT_SHARE * matrix.weights.max()).nonzero()[:, 0]
        if len(light):
            on_light = matrix.operator(torch.float64, matrix.x[light], shared=True)
            values[light] = self._product(on_light, coefficients)
        return values

    def _size(self, errors: Tensor) -> Tensor:
        """(c,): about the weighted norm over all rows, of errors at the sampled ones."""
        return (errors.square().mean(0) * self._matrix.weights.sum()).sqrt()

    def _hidden(self, residual: Tensor, rounding: Tensor) -> Tensor:
        """The true squared norm less that of ``residual``, given the error of its product at the sampled rows."""
        matrix = self._matrix
        seen = self.team.join(residual, len(matrix))[self._sample] / matrix.root[self._sample]
        terms = ((seen + rounding) ** 2 - seen**2) * matrix.weights.sum()
        return terms.mean(0) + _STANDARD_ERRORS * terms.std(0) / len(terms) ** 0.5

    def _product(self, operator: KernelOperator, coefficients: Tensor) -> Tensor:
        return self.team.sum(operator.multiply(coefficients, self.team))

    def _image(self, values: Tensor, u: Tensor, which: Tensor) -> Tensor:
        return self._matrix.centring.project(self._root * values[self._matrix.own]) + self._dampings[which] * u
