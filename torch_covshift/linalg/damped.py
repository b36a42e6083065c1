"""Solves with one dense positive semi-definite matrix plus a damping times the identity, for many dampings."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .blas import matmul
from .cholesky import Spectrum, cholesky_solve, damped_cholesky, factors_or_spectrum, spectrum

_FACTORS_PER_EIGH = 12  # an eigendecomposition takes about 4 n^3 flops, and a Cholesky factor n^3 / 3
_SMALL_ENTRIES = 2**20  # of all factors together: so few cost no time, whatever their number
_POLE_SPAN = 1e3  # the ratio between the largest and the smallest damping that one factor serves
_POLE_PLACE = 0.35  # below the middle of that span, as smaller dampings converge more slowly
_SOLVES_PER_POLE = 40  # about what the tolerance takes at that span
_KRYLOV_TOLERANCE = 1e-7


class DampedInverse:
    """(matrix + damping I)^-1 for each of ``dampings``, from a lower factor for each or from one spectrum."""

    def __init__(self, parts: list[Tensor] | Spectrum, dampings: Sequence[float]) -> None:
        self._parts = parts
        self._dampings = parts[0].new_tensor(dampings)

    @classmethod
    def of(cls, matrix: Tensor, dampings: Sequence[float]) -> Self:
        # Factors are preferred where they are affordable, because they lose nothing to badly scaled features.
        few = len(dampings) <= _FACTORS_PER_EIGH / 4 or len(dampings) * len(matrix) ** 2 < _SMALL_ENTRIES
        return cls(factors_or_spectrum(matrix, dampings) if few else spectrum(matrix), dampings)

    def condition(self) -> Tensor:
        """How much solves amplify rounding. Cholesky factors do not mind the scale of each row and column."""
        if isinstance(self._parts, Spectrum):
            damped = self._parts.values + self._dampings.min()
            return damped[-1] / damped[0]
        factor = self._parts[int(self._dampings.argmin())]
        return factor.square().sum(1) @ torch.cholesky_inverse(factor).diagonal()

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        """Column j of ``rhs`` (n, k) solved with the damping numbered ``which[j]``."""
        if isinstance(self._parts, Spectrum):
            values, vectors = self._parts
            return matmul(vectors, matmul(vectors.T, rhs) / (values[:, None] + self._dampings[which]))
        solution = torch.zeros_like(rhs)
        for number, factor in enumerate(self._parts):
            solution = torch.where(which == number, cholesky_solve(factor, rhs), solution)
        return solution

    def solve_all(self, rhs: Tensor) -> Tensor:
        """(n, dampings, k): every column of ``rhs`` (n, k) solved with every damping."""
        if not isinstance(self._parts, Spectrum):
            return torch.stack([cholesky_solve(factor, rhs) for factor in self._parts], 1)
        values, vectors = self._parts
        scaled = matmul(vectors.T, rhs)[:, None] / (values[:, None] + self._dampings)[:, :, None]
        return matmul(vectors, scaled.flatten(1)).view(scaled.shape)

    def matrix(self, index: int) -> Tensor:
        """(n, n): the inverse itself, for the damping with this number."""
        if not isinstance(self._parts, Spectrum):
            return torch.cholesky_inverse(self._parts[index])
        values, vectors = self._parts
        return matmul(vectors / (values + self._dampings[index]), vectors.T)

    def diagonals(self) -> Tensor:
        """(n, dampings): the diagonal of each inverse."""
        if isinstance(self._parts, Spectrum):
            return matmul(self._parts.vectors**2, 1 / (self._parts.values[:, None] + self._dampings))
        return torch.stack([self.matrix(index).diagonal().clone() for index in range(len(self._parts))], 1)

    def quadratic_forms(self, rows: Tensor) -> Tensor:
        """(q, dampings): v.T (matrix + damping I)^-1 v for each row v of ``rows`` (q, n), differentiable in them."""
        if isinstance(self._parts, Spectrum):
            values, vectors = self._parts
            product = torch.matmul if rows.requires_grad else matmul
            return product(product(rows, vectors) ** 2, 1 / (values[:, None] + self._dampings))
        halves = (torch.linalg.solve_triangular(factor, rows.T, upper=False) for factor in self._parts)
        return torch.stack([half.square().sum(0) for half in halves], 1)


class KrylovInverse:
    """The same inverses from factors at a few dampings, the poles, which is cheaper for few right-hand sides.

    Repeated solves at a pole span a subspace that holds the solutions for all dampings near it. Where the dampings are
    too small for that, this raises ``torch.linalg.LinAlgError``.
    """

    def __init__(self, matrix: Tensor, dampings: Sequence[float]) -> None:
        poles = _poles(dampings)
        self._matrix = matrix
        self._dampings = matrix.new_tensor(dampings)
        self._factors = [damped_cholesky(matrix, pole) for pole in poles]
        self._nearest_pole = (self._dampings[:, None] / matrix.new_tensor(poles)).log().abs().argmin(1)

    @staticmethod
    def pays(size: int, dampings: Sequence[float], columns: int) -> bool:
        """Whether it saves factors, with a subspace that stays far smaller than the matrix."""
        poles = len(_poles(dampings))
        return (
            poles + 1 < len(dampings)
            and poles < _FACTORS_PER_EIGH / 2
            and _SOLVES_PER_POLE * poles * columns < size / 4
        )

    def solve_all(self, rhs: Tensor) -> Tensor:
        """As in `DampedInverse`."""
        matrix, dampings = self._matrix, self._dampings
        newest = basis = torch.linalg.qr(rhs).Q
        image = matmul(matrix, basis)
        needed = self._factors
        while basis.shape[1] < len(matrix) / 3:
            for factor in needed * 3:
                newest = cholesky_solve(factor, newest)
                for _ in range(2):  # once leaves rounding error along the basis
                    newest = torch.linalg.qr(newest - basis @ (basis.T @ newest)).Q
                basis = torch.cat([basis, newest], 1)
            image = torch.cat([image, matmul(matrix, basis[:, image.shape[1] :])], 1)
            values, vectors = torch.linalg.eigh(basis.T @ image)
            small = vectors @ (vectors.T @ (basis.T @ rhs) / (values + dampings[:, None])[:, :, None])
            solution = basis @ small
            residual = (rhs - image @ small - dampings[:, None, None] * solution).norm(dim=1)
            rounding = 10 * torch.finfo(rhs.dtype).eps * values[-1] * solution.norm(dim=1)
            pending = ~(residual <= _KRYLOV_TOLERANCE * rhs.norm(dim=0) + rounding).all(1)
            needed = [self._factors[pole] for pole in self._nearest_pole[pending].unique().tolist()]
            if not needed:
                return solution.transpose(0, 1).contiguous()
        raise torch.linalg.LinAlgError("the subspace did not converge")


def _poles(dampings: Sequence[float]) -> list[float]:
    """One in each equal part of the dampings' range, on a logarithmic scale."""
    span = max(dampings) / min(dampings)
    count = max(1, math.ceil(math.log(span) / math.log(_POLE_SPAN) - 1e-6))
    return [min(dampings) * span ** ((part + _POLE_PLACE) / count) for part in range(count)]
