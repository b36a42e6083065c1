"""A sparse inverse Cholesky factor of what a low-rank factor leaves out.

What a rough kernel leaves out is local, so each group of rows is predicted well by the nearest rows before it (a block
form of Vecchia's approximation). A group shares one dense factor, so hundreds of neighbours cost only matrix products.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .blas import gram, matmul
from .damped import DampedInverse
from .neighbours import Neighbourhood
from .preconditioner import least_damping

_STRIPS_PER_NEIGHBOURHOOD = 16  # G is held in strips of equal height, and each group fills half a strip with zeros
_GRAM_ROWS = 4096  # of G F.T at a time: fewer would spend their time adding up Gram matrices
_COPIED_BYTES = 2**27  # of the factor at a time
_ROUNDING = 100  # in units of the factor's precision: what subtracting it from a diagonal entry may be off by


class LowRankPlusSparseInverse:
    """(F.T @ F + (G.T @ G)^-1)^-1, where G is the sparse inverse factor of A - F.T @ F + damping I, for each damping.

    It works in one process. Raises ``torch.linalg.LinAlgError`` where rounding leaves that difference indefinite; F
    can then still serve a `LowRankInverse`.

    factor: F (r, n). It may later lose its part along ``excluded``, which changes nothing on the complement.
    block: maps row numbers (q,) to a new (q, q) block of A, in the dtype of F.
    excluded: None, or a unit vector (n, 1) on whose complement to invert.
    """

    def __init__(
        self,
        factor: Tensor,
        block: Callable[[Tensor], Tensor],
        neighbourhoods: Sequence[Neighbourhood],
        dampings: Sequence[float],
        excluded: Tensor | None,
    ) -> None:
        self._parts = [_DampedPart(factor, neighbourhoods) for _ in dampings]
        failures = []
        with _by_column(factor) as pieces:
            for number, (rows, members) in enumerate(neighbourhoods):
                columns = torch.cat([piece.index_select(0, rows) for piece in pieces], 1)
                remainder = block(rows)
                remainder.diagonal().mul_(1 + _ROUNDING * torch.finfo(factor.dtype).eps)
                remainder -= gram(columns)
                for part, damping in zip(self._parts, dampings):
                    inverse_rows, failed = _last_inverse_rows(remainder, damping, members)
                    part.add(number, inverse_rows, columns)
                    failures.append(failed)
        if torch.stack(failures).any():
            raise torch.linalg.LinAlgError("what the factor leaves out is not positive definite")
        for part in self._parts:
            part.finish(excluded)

    @property
    def nbytes(self) -> int:
        """Beside those of F."""
        return sum(part.strips.nbytes for part in self._parts)

    def solve(self, rhs: Tensor, which: Tensor) -> Tensor:
        """Column j of ``rhs`` (n, k) solved with the damping numbered ``which[j]``."""
        size = rhs.norm(dim=0).clamp_min(torch.finfo(rhs.dtype).tiny)  # unit columns stay within float32's range
        solution = torch.zeros_like(rhs)
        for number, part in enumerate(self._parts):
            solution = torch.where(which == number, part.solve(rhs / size), solution)
        return solution * size


@contextmanager
def _by_column(factor: Tensor) -> Iterator[list[Tensor]]:
    """Pieces (n, .) of F.T, whose rows are gathered five times as fast as the columns of F.

    A large F is transposed piece by piece in its own memory, and is restored afterwards.
    """
    if factor.nbytes <= _COPIED_BYTES or not factor.is_contiguous():
        yield [factor.T.contiguous()]
        return
    parts, pieces = factor.split(max(1, _COPIED_BYTES // factor[0].nbytes)), []
    spare = torch.empty_like(parts[0])
    for part in parts:
        pieces.append(part.view(-1, len(part)).copy_(spare[: len(part)].copy_(part).T))
    try:
        yield pieces
    finally:
        for part, piece in zip(parts, pieces):
            part.copy_(spare[: len(part)].copy_(piece.T))


def _last_inverse_rows(matrix: Tensor, damping: float, count: int) -> tuple[Tensor, Tensor]:
    """The last ``count`` rows of the inverse Cholesky factor of matrix + damping I, and a flag if there is none."""
    damped = matrix.clone().T  # LAPACK's order
    damped.diagonal().add_(damping)
    lower, failed = torch.linalg.cholesky_ex(damped)
    last = matrix.new_zeros(count, len(matrix))
    last[:, -count:].diagonal().fill_(1)
    return torch.linalg.solve_triangular(lower.T, last.T, upper=True).T, failed


class _DampedPart:
    """The inverse for one damping. With D^-1 = G.T G, it is D^-1 - D^-1 F.T (I + F D^-1 F.T)^-1 F D^-1."""

    def __init__(self, factor: Tensor, neighbourhoods: Sequence[Neighbourhood]) -> None:
        size = max(len(rows) for rows, _ in neighbourhoods)
        height = -(-size // _STRIPS_PER_NEIGHBOURHOOD)
        counts = [-(-members // height) for _, members in neighbourhoods]
        padded = [torch.nn.functional.pad(rows, (0, size - len(rows))) for rows, _ in neighbourhoods]
        self.strips = factor.new_zeros(sum(counts), height, size)  # the rows of G, at the columns of their index
        self._index = torch.cat([rows.expand(count, -1) for rows, count in zip(padded, counts)])
        self._by_group = self.strips.split(counts)
        self._factor = factor
        self._pending: list[Tensor] = []  # rows of G F.T
        self._core = factor.new_zeros(len(factor), len(factor), dtype=torch.float64)  # the Gram matrix of all others
        self._unit: Tensor | None = None

    def add(self, group: int, inverse_rows: Tensor, columns: Tensor) -> None:
        """Take a group's rows of G, given the columns of F, as (q, r), in its neighbourhood."""
        self._by_group[group].flatten(0, 1)[: len(inverse_rows), : inverse_rows.shape[1]] = inverse_rows
        self._pending.append(matmul(inverse_rows, columns))
        if sum(map(len, self._pending)) >= _GRAM_ROWS or group == len(self._by_group) - 1:
            self._core += gram(torch.cat(self._pending).T)
            self._pending = []

    def finish(self, excluded: Tensor | None) -> None:
        core = self._core
        self._damping = max(1.0, least_damping(core, self._factor.dtype))
        if excluded is not None:
            unit = self._whiten(excluded)
            unit = unit / unit.norm()
            along = matmul(self._factor, self._transposed(unit).to(self._factor.dtype)).double()
            core -= along * along.T
            self._unit = unit
        self._inverse = DampedInverse.of(core, [self._damping])
        del self._core

    def solve(self, rhs: Tensor) -> Tensor:
        factor = self._factor
        small = matmul(factor, self._sparse_solve(rhs).to(factor.dtype)).double()
        explained = matmul(self._inverse.solve_all(small)[:, 0].T.to(factor.dtype), factor).T
        return self._sparse_solve(rhs - explained) / self._damping

    def _sparse_solve(self, v: Tensor) -> Tensor:
        """D^-1 v, on the complement of the excluded vector."""
        white = self._whiten(v)
        if self._unit is not None:
            white -= self._unit * (self._unit * white).sum((0, 1))
        return self._transposed(white)

    def _whiten(self, v: Tensor) -> Tensor:
        """G @ v in float64, as (strips, height, k)."""
        return torch.bmm(self.strips, v.to(self.strips.dtype)[self._index]).double()

    def _transposed(self, white: Tensor) -> Tensor:
        """G.T @ white in float64, as (n, k)."""
        terms = torch.bmm(white.to(self.strips.dtype).mT, self.strips).mT.flatten(0, 1).double()
        total = terms.new_zeros(self._factor.shape[1], terms.shape[1])
        return total.index_put_((self._index.flatten(),), terms, accumulate=True)  # `index_add_` sums in no fixed order
