"""Our matrix-free products inside GPyTorch and linear_operator."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from linear_operator import LinearOperator
from torch import Tensor, nn

from ..inputs import Data, as_features, column_names, one_of
from ..kernels.base import as_kernel
from ..kernels.pairs import Pairs, diagonal
from ..kernels.positive import learnable_tensors
from ..operators import BACKENDS, build_operator
from ..runtime.precision import full_precision
from ..runtime.process import run_with
from ..state import saved_as

_PAIRS_PER_BLOCK = 1024


def linear_operator(kernel: nn.Module, x: Data, z: Data = None, backend: str = "auto") -> LinearOperator:
    """`kernel_operator` as a ``LinearOperator``, whose solves and log-determinants pass gradients to its arguments.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        x: (n, d) rows.
        z: (m, d) rows; by default x, whose symmetry is then used.
        backend: "auto", which is the default, "fused", "tiled", "keops" or "triton".
    """
    one_of(backend, "backend", BACKENDS)
    kernel, rows = as_kernel(kernel), as_features(x)
    others = rows if z is None or z is x else as_features(z, "z", columns=column_names(x), width=rows.shape[1])
    dtype = torch.promote_types(rows.dtype, others.dtype)
    tensors = rows.to(dtype), others.to(dtype), *learnable_tensors(kernel).values()
    return KernelMatrix(*tensors, kernel=kernel, backend=backend, same=others is rows)


@saved_as("MatrixFreeKernel")
class MatrixFreeKernel(gpytorch.kernels.Kernel):
    """A GPyTorch kernel that applies another through `linear_operator`.

    Args:
        kernel: one of ours or of GPyTorch's.
        backend: as in `kernel_operator`; default "auto".
    """

    def __init__(self, kernel: nn.Module, backend: str = "auto") -> None:
        super().__init__()
        self.kernel, self.backend = as_kernel(kernel), backend

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor | LinearOperator:
        """The (n, m) operator, as GPyTorch calls for it.

        Args:
            x1: (n, d) rows.
            x2: (m, d) rows.
            diag: whether to give only the diagonal; default False.
            **_: GPyTorch's other options, which are ignored.
        """
        same = x1 is x2 or (not (x1.requires_grad or x2.requires_grad) and torch.equal(x1, x2))
        matrix = linear_operator(self.kernel, x1, None if same else x2, self.backend)
        return matrix.diagonal() if diag else matrix


class KernelMatrix(LinearOperator):
    """k(x, z), or with ``same`` k(x, x). It is rebuilt from its tensors, so the parameters are among them."""

    def __init__(self, x: Tensor, z: Tensor, *parameters: Tensor, kernel: nn.Module, backend: str, same: bool) -> None:
        super().__init__(x, z, *parameters, kernel=kernel, backend=backend, same=same)
        self.x, self.z, self.parameters = x, x if same else z, parameters
        self.kernel, self.backend = kernel, backend

    def to_dense(self) -> Tensor:
        return self._with_parameters(lambda: Pairs(self.x, self.z).evaluate(self.kernel))

    def _size(self) -> torch.Size:
        return torch.Size((len(self.x), len(self.z)))

    def _matmul(self, rhs: Tensor) -> Tensor:
        rows_first = rhs if rhs.ndim == 1 else rhs.movedim(-2, 0)
        columns = rows_first.reshape(len(self.z), -1)
        product = self._with_parameters(
            lambda: build_operator(self.kernel, self.x, self.z, self.dtype, self.backend).apply(columns)
        )
        product = product.to(rhs.dtype).view(len(self.x), *rows_first.shape[1:])
        return product if rhs.ndim == 1 else product.movedim(0, -2).contiguous()

    def _transpose_nonbatch(self) -> "KernelMatrix":
        return self._on(self.z, self.x)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "KernelMatrix":
        return self._on(self.x[row_index], self.z[col_index])

    def _diagonal(self) -> Tensor:
        if self.x is not self.z:
            return super()._diagonal()
        return self._with_parameters(lambda: diagonal(self.kernel, self.x))

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        rows, columns = torch.broadcast_tensors(row_index, col_index)
        entries = []
        for pair in zip(rows.flatten().split(_PAIRS_PER_BLOCK), columns.flatten().split(_PAIRS_PER_BLOCK)):
            (i, down), (j, across) = (index.unique(return_inverse=True) for index in pair)
            entries.append(self._getitem(i, j).to_dense()[down, across])
        return torch.cat(entries).view(rows.shape)

    def _on(self, x: Tensor, z: Tensor) -> "KernelMatrix":
        return KernelMatrix(x, z, *self.parameters, kernel=self.kernel, backend=self.backend, same=x is z)

    @full_precision()
    def _with_parameters(self, job: Callable[[], Tensor]) -> Tensor:
        return run_with(self.kernel, dict(zip(learnable_tensors(self.kernel), self.parameters)), job)
