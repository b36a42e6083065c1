"""Cholesky factors, and what to do when a matrix is too near singular to have one.

A factor that decides an answer never gets a larger diagonal, as that would change the user's penalty: it is refused
(`factor_or_raise`), or replaced by an eigendecomposition whose result is then checked (`factors_or_spectrum`). A factor
that only guides a search gets the least jitter that works (`factor_with_jitter`).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ConvergenceError

SINGULAR = (
    "the penalty is too small for the scale of the kernel, or the kernel is not finite and positive semi-definite on x"
)
_LEAST_DAMPING = 1e3  # in roundings of the largest diagonal entry: three digits of the damping must survive the sum


class Spectrum(NamedTuple):
    values: Tensor  # (n,), rising and not negative
    vectors: Tensor  # (n, n), one in each column


def damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """The lower factor of matrix + damping I. Raises ``torch.linalg.LinAlgError`` if there is none."""
    factor = matrix.clone(memory_format=torch.contiguous_format).T  # LAPACK's order, so that it works in place
    factor.diagonal().add_(damping)
    return torch.linalg.cholesky(factor, out=factor)


def cholesky_solve(factor: Tensor, rhs: Tensor) -> Tensor:
    """``torch.cholesky_solve`` without its copy of the factor."""
    half = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def factor_or_raise(matrices: Tensor, dampings: Tensor) -> Tensor:
    """The lower factors of matrices (b, n, n) + dampings (b, 1) I. The matrices are overwritten."""
    diagonal = matrices.diagonal(dim1=1, dim2=2)
    lost = dampings[:, 0] < _LEAST_DAMPING * torch.finfo(matrices.dtype).eps * diagonal.amax(1)
    diagonal += dampings
    factors, failed = torch.linalg.cholesky_ex(matrices)
    if (lost | (failed != 0)).any():
        raise ConvergenceError(f"the system is singular in float64: {SINGULAR}")
    return factors


def factors_or_spectrum(matrix: Tensor, dampings: Sequence[float]) -> list[Tensor] | Spectrum:
    """A lower factor of matrix + damping I for each damping, or the spectrum if one is below the matrix's rounding."""
    try:
        return [damped_cholesky(matrix, damping) for damping in dampings]
    except torch.linalg.LinAlgError:
        return spectrum(matrix)


def spectrum(matrix: Tensor) -> Spectrum:
    """Of a positive semi-definite matrix, whose negative eigenvalues can only be rounding errors."""
    values, vectors = torch.linalg.eigh(matrix)
    return Spectrum(values.clamp_min(0), vectors)


def factor_with_jitter(matrices: Tensor, jitters: Sequence[float]) -> Tensor:
    """The lower factors of matrices (..., n, n), whose diagonals grow in place by each share until all exist."""
    for jitter in jitters:
        matrices.diagonal(dim1=-2, dim2=-1).mul_(1 + jitter)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if not failed.any():
            return factors
    raise ValueError("kernel is not finite and positive semi-definite on x")
