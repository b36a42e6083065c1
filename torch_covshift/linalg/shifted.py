"""Solves with one dense positive semi-definite matrix plus many multiples of the identity."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .blas import matmul

_FACTORS_PER_EIGH = 12  # an eigendecomposition costs at least this many Cholesky factorisations
_POLE_SPAN = 1e3  # of the shifts that one factorisation serves in `solve_shifted`
_KRYLOV_TOLERANCE = 1e-7


def shifted_cholesky(matrix: Tensor, shift: float) -> Tensor:
    """The lower factor of matrix + shift I."""
    factor = matrix.clone(memory_format=torch.contiguous_format).T  # LAPACK's order, so that it works in place
    factor.diagonal().add_(shift)
    return torch.linalg.cholesky(factor, out=factor)


def cholesky_solve(factor: Tensor, rhs: Tensor) -> Tensor:
    """``torch.cholesky_solve`` without its copy of the factor."""
    half = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


class ShiftedInverse:
    """(matrix + shift I)^-1 for each of ``shifts``: by Cholesky factors if they are few, else by one eigh."""

    def __init__(self, matrix: Tensor, shifts: Sequence[float]) -> None:
        self._shifts = matrix.new_tensor(shifts)
        self._factors: list[Tensor] = []
        # Small matrices are factored anyway, because Cholesky loses nothing to badly scaled features.
        if len(shifts) <= _FACTORS_PER_EIGH / 4 or len(shifts) * len(matrix) ** 2 < 2**20:
            try:
                self._factors = [shifted_cholesky(matrix, shift) for shift in shifts]
                return
            except torch.linalg.LinAlgError:
                pass  # the shift is below the rounding of the matrix, which clamping the eigenvalues mends
        values, self._vectors = torch.linalg.eigh(matrix)
        self._values = values.clamp_min(0)

    @classmethod
    def from_factors(cls, factors: Sequence[Tensor], shifts: Sequence[float]) -> Self:
        """From a lower factor of matrix + shift I for each shift."""
        inverse = cls.__new__(cls)
        inverse._factors, inverse._shifts = list(factors), factors[0].new_tensor(shifts)
        return inverse

    def condition(self) -> Tensor:
        """How much solves amplify rounding. Cholesky factors do not mind the scale of each row and column."""
        if not self._factors:
            return (self._values[-1] + self._shifts.min()) / (self._values[0] + self._shifts.min())
        factor = self._factors[int(self._shifts.argmin())]
        return factor.square().sum(1) @ torch.cholesky_inverse(factor).diagonal()

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        """Column j of ``rhs`` (n, k) solved with the shift numbered ``which[j]``."""
        if not self._factors:
            return matmul(self._vectors, matmul(self._vectors.T, rhs) / (self._values[:, None] + self._shifts[which]))
        solution = torch.zeros_like(rhs)
        for number, factor in enumerate(self._factors):
            solution = torch.where(which == number, cholesky_solve(factor, rhs), solution)
        return solution

    def solve_all(self, rhs: Tensor) -> Tensor:
        """(shifts, n, k): every column solved with every shift."""
        if self._factors:
            return torch.stack([cholesky_solve(factor, rhs) for factor in self._factors])
        scaled = matmul(self._vectors.T, rhs)[:, None] / (self._values[:, None] + self._shifts)[:, :, None]
        return matmul(self._vectors, scaled.flatten(1)).view(scaled.shape).transpose(0, 1)

    def quadratic_forms(self, rows: Tensor | None = None) -> Tensor:
        """(shifts, len(rows)): v.T (matrix + shift I)^-1 v for each row v, by default those of the identity."""
        if not self._factors:
            rotated = self._vectors if rows is None else matmul(rows, self._vectors)
            return matmul(rotated**2, 1 / (self._values[:, None] + self._shifts)).T
        if rows is None:
            return torch.stack([torch.cholesky_inverse(factor).diagonal().clone() for factor in self._factors])
        halves = (torch.linalg.solve_triangular(factor, rows.T, upper=False) for factor in self._factors)
        return torch.stack([half.square().sum(0) for half in halves])


def solve_shifted(matrix: Tensor, rhs: Tensor, shifts: Sequence[float]) -> Tensor:
    """(shifts, n, k): (matrix + shift I)^-1 rhs for every shift, at the cost of a few factorisations."""
    poles = _poles(shifts)
    few_columns = 40 * len(poles) * rhs.shape[1] < len(matrix) / 4
    if len(shifts) > len(poles) + 1 and len(poles) < _FACTORS_PER_EIGH / 2 and few_columns:
        try:
            return _rational_krylov(matrix, rhs, matrix.new_tensor(shifts), poles)
        except torch.linalg.LinAlgError:
            pass  # the shifts are too small for a subspace method
    return ShiftedInverse(matrix, shifts).solve_all(rhs)


def _poles(shifts: Sequence[float]) -> list[float]:
    """One in each equal part of the shifts' range, below its middle, as smaller shifts converge more slowly."""
    span = max(shifts) / min(shifts)
    count = max(1, math.ceil(math.log(span) / math.log(_POLE_SPAN) - 1e-6))
    return [min(shifts) * span ** ((part + 0.35) / count) for part in range(count)]


def _rational_krylov(matrix: Tensor, rhs: Tensor, shifts: Tensor, poles: list[float]) -> Tensor:
    """Galerkin solutions in the span of repeated solves at the poles, which holds those for all shifts near them."""
    factors = [shifted_cholesky(matrix, pole) for pole in poles]
    newest = basis = torch.linalg.qr(rhs).Q
    image, needed = matmul(matrix, basis), factors
    nearest = (shifts[:, None] / shifts.new_tensor(poles)).log().abs().argmin(1)
    while basis.shape[1] < len(matrix) / 3:
        for factor in needed * 3:
            newest = cholesky_solve(factor, newest)
            for _ in range(2):  # once leaves rounding error along the basis
                newest = torch.linalg.qr(newest - basis @ (basis.T @ newest)).Q
            basis = torch.cat([basis, newest], 1)
        image = torch.cat([image, matmul(matrix, basis[:, image.shape[1] :])], 1)
        values, vectors = torch.linalg.eigh(basis.T @ image)
        small = vectors @ (vectors.T @ (basis.T @ rhs) / (values + shifts[:, None])[:, :, None])
        solution = basis @ small
        residual = (rhs - image @ small - shifts[:, None, None] * solution).norm(dim=1)
        rounding = 10 * torch.finfo(rhs.dtype).eps * values[-1] * solution.norm(dim=1)
        pending = ~(residual <= _KRYLOV_TOLERANCE * rhs.norm(dim=0) + rounding).all(1)
        needed = [factors[pole] for pole in nearest[pending].unique().tolist()]
        if not needed:
            return solution
    raise torch.linalg.LinAlgError("the subspace did not converge")
