"""The whole matrix in memory, factored in float64."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...kernels.pairs import diagonal
from ...linalg.blas import matmul
from ...linalg.damped import DampedInverse, KrylovInverse
from ..intercept import Centring
from ..variances import Variances
from .matrix import WeightedKernel


class CentredMatrix(NamedTuple):
    """S K S with both sides centred, which no damping changes."""

    entries: Tensor  # (n, n)
    centring: Centring
    mean_column: Tensor  # (n, 1): S times the weighted mean of the columns of K, before centring
    filler: Tensor  # the eigenvalue given to the direction that centring excludes

    @classmethod
    def of(cls, matrix: WeightedKernel, block: Tensor) -> Self:
        """From the ``block`` K, which is overwritten."""
        entries = block.mul_(matrix.root).mul_(matrix.root.T)
        centring = Centring(matrix.weights, matrix.intercept) if matrix.team.size > 1 else matrix.centring
        filler = entries.trace() / len(entries)  # the mean eigenvalue, as 0 would amplify that direction's rounding
        if (unit := centring.unit) is None:
            return cls(entries, centring, torch.zeros_like(matrix.root), filler)
        image = matmul(entries, unit)
        side = image - unit * ((unit.T @ image + filler) / 2)
        entries.addmm_(torch.cat([side, unit], 1), torch.cat([unit, side], 1).T, alpha=-1)
        return cls(entries, centring, image * centring.mean_variance.sqrt(), filler)


class DenseInverse(Variances):
    """M = (K + damping / w)^-1 on coefficients that sum to 0, for each damping. Factors are made on first use."""

    def __init__(self, matrix: WeightedKernel, centred: CentredMatrix, dampings: Sequence[float]) -> None:
        super().__init__(len(matrix))
        self._matrix = matrix
        self._centred = centred
        self._dampings = list(dampings)

    def coefficients(self, labels: Tensor, needs_diagonals: bool) -> Tensor:
        """(n, p, k): M @ labels (n, k)."""
        root, centring = self._matrix.root, self._centred.centring
        solutions = self._solve(root * labels, needs_diagonals)
        return (root * centring.project(solutions.flatten(1))).view(solutions.shape)

    def slack(self) -> Tensor:
        """(n, p): 1 less each row's leverage, which is its error's share of its leave-one-out residual."""
        dampings, unit = self._matrix.root.new_tensor(self._dampings), self._centred.centring.unit
        diagonals = self._inverse.diagonals()
        return dampings * (diagonals if unit is None else diagonals - unit**2 / (self._centred.filler + dampings))

    def entries(self, index: int) -> Tensor:
        """(n, n): M for the damping with this number."""
        inverse, unit = self._inverse.matrix(index), self._centred.centring.unit
        if unit is not None:
            inverse.addmm_(unit / (self._centred.filler + self._dampings[index]), unit.T, alpha=-1)
        return inverse.mul_(self._matrix.root).mul_(self._matrix.root.T)

    def block(self, x: Tensor) -> Tensor:
        """The variance under the centred kernel, plus that of the weighted mean of the noise."""
        matrix, (_, centring, mean_column, _) = self._matrix, self._centred
        columns, averaging = matrix.columns(x), matrix.root * centring.mean_variance
        prior = diagonal(matrix.kernel, x)[:, None] - (2 * columns - mean_column.T) @ averaging
        explained = self._inverse.quadratic_forms(centring.project(columns.T - mean_column).T)
        return prior - explained + centring.mean_variance * x.new_tensor(self._dampings)

    @cached_property
    def _inverse(self) -> DampedInverse:
        return DampedInverse.of(self._centred.entries, self._dampings)

    @cached_property
    def _krylov(self) -> KrylovInverse:
        return KrylovInverse(self._centred.entries, self._dampings)

    def _solve(self, rhs: Tensor, needs_diagonals: bool) -> Tensor:
        factored = needs_diagonals or "_inverse" in vars(self)
        if not factored and KrylovInverse.pays(len(rhs), self._dampings, rhs.shape[1]):
            with suppress(torch.linalg.LinAlgError):  # the dampings are too small for a subspace
                return self._krylov.solve_all(rhs)
        return self._inverse.solve_all(rhs)


def dense_bytes(count: int, spectrum: bool) -> int:
    """The matrix and its factor, or for an eigendecomposition also the vectors and LAPACK's workspace."""
    return 8 * count**2 * (6 if spectrum else 2)


def dense_inverse(matrix: WeightedKernel) -> DenseInverse:
    return DenseInverse(matrix, CentredMatrix.of(matrix, matrix.operator(torch.float64).block()), matrix.dampings)
