"""What all feature maps share."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..inputs import Columns, Data, as_features, like_input
from ..kernels.base import as_kernel, check_kernel
from ..kernels.median import set_medians
from ..kernels.pairs import Pairs
from ..linalg.blas import lower_matmul, matmul
from ..operators import build_operator
from ..queries import is_one_row, unchecked
from ..rows import Rows, as_rows
from ..runtime.memory import large_empty
from ..runtime.precision import full_precision
from ..state import Model, frozen_copy, saved_as

_TRANSFORMED_ROWS = 2048  # at a time


@saved_as("Basis")
@dataclass(frozen=True)
class Basis:
    """phi(x) = kernel(x, centers) @ mixing, so that a model in these features is a kernel expansion."""

    kernel: nn.Module
    centers: Tensor  # (m, .)
    mixing: Tensor  # float64: upper triangular (m, m), or (m,) for a diagonal

    def __len__(self) -> int:
        return len(self.centers)

    @property
    def triangular(self) -> bool:
        return self.mixing.ndim == 2

    def __call__(self, x: Tensor) -> Tensor:
        """(..., n, d) to (..., n, m), differentiably."""
        dtype = self.precision(x.dtype)
        block = Pairs(x.to(dtype), self.centers.to(dtype)).evaluate(self.kernel)
        return (block @ self.mixing if self.triangular else block * self.mixing).to(x.dtype)

    def leading(self, count: int) -> "Basis":
        """The first ``count`` features, which depend on no later centre."""
        mixing = self.mixing[:count, :count] if self.triangular else self.mixing[:count]
        return Basis(self.kernel, self.centers[:count], mixing.clone())

    def precision(self, dtype: torch.dtype) -> torch.dtype:
        """A triangular mixing undoes near-dependence between columns, which float32 would have rounded away."""
        return torch.float64 if self.triangular else dtype

    def block(self, x: Tensor, dtype: torch.dtype, backend: str = "auto") -> Tensor:
        """(m, n): the transpose of phi(x), faster but without gradients."""
        block = build_operator(self.kernel, x, self.centers, dtype, backend).block().T
        return self.mix(block) if self.triangular else block.mul_(self.mixing[:, None].to(dtype))

    def expand(self, weights: Tensor) -> Tensor:
        """mixing @ weights: from (m, k) weights of the features to coefficients of the kernel columns."""
        return matmul(self.mixing, weights) if self.triangular else self.mixing[:, None] * weights

    def weights_of(self, coefficients: Tensor) -> Tensor:
        """The inverse of `expand`."""
        if self.triangular:
            return torch.linalg.solve_triangular(self.mixing, coefficients, upper=True)
        return coefficients / self.mixing[:, None]

    def mix(self, sums: Tensor) -> Tensor:
        """mixing.T @ sums: from (m, k) sums over kernel columns to sums over features, in the dtype of ``sums``."""
        mixing = self.mixing.to(sums.dtype)
        return lower_matmul(mixing.T, sums) if mixing.ndim == 2 else mixing[:, None] * sums


@saved_as("FeatureState")
@dataclass(frozen=True)
class FeatureState:
    basis: Basis
    example: Tensor  # (1, d): a row of the data
    columns: Columns


class FeatureMap(Model[FeatureState]):
    """A fitted map from (..., d) to (..., m), differentiable in its input.

    ``fit`` freezes a copy of the kernel. With ``learn_kernel`` the map follows the live kernel and passes it gradients.
    """

    def __init__(self, kernel: nn.Module, learn_kernel: bool) -> None:
        super().__init__()
        self.kernel, self.learn_kernel = as_kernel(kernel), learn_kernel

    @torch.no_grad()
    @full_precision()
    def fit(self, x: Data, weights: Data = None, x_target: Data = None) -> Self:
        """Draw the features, and return the map.

        Args:
            x: (n, d) rows.
            weights: (n,), for drawing centres; default ones.
            x_target: (q, d) unlabelled rows, for the rule "target"; default none.
        """
        count = len(as_features(x))
        rows = as_rows(x, torch.zeros(count, device="cpu"), weights)
        kernel, example = set_medians(frozen_copy(self.kernel, rows.device), rows), rows.examples[:1]
        check_kernel(self.kernel if self.learn_kernel else kernel, example)
        target = None if x_target is None else rows.as_features(x_target, "x_target")
        self.state = FeatureState(self.draw(kernel, rows, target), example, rows.columns)
        return self

    def forward(self, x: Data) -> Tensor:
        """The features (..., m), differentiable in x.

        Args:
            x: (..., d). A vector is one row, unless the map has one feature.
        """
        state = self.state
        width = state.example.shape[1]
        x = unchecked(x, "x") if isinstance(x, Tensor) else unchecked(x, "x", state.columns).to(state.example.device)
        if is_one_row(x, width):
            return self.forward(x.reshape(1, width))[0]
        x = x[:, None] if x.ndim == 1 else x
        if x.shape[-1] != width:
            raise ValueError(f"x has {x.shape[-1]} features (columns), but {width} are expected")
        with full_precision():
            return self._basis()(x)

    @torch.no_grad()
    @full_precision()
    def transform(self, x: Data) -> Any:
        """The features (q, m) without gradients: a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows.
        """
        state, basis = self.state, self._basis()
        rows = as_features(x, columns=state.columns, width=state.example.shape[1]).to(state.example.device)
        features = large_empty((len(rows), self(state.example).shape[1]), rows.dtype, rows.device)
        features[:, len(basis) :] = 0
        dtype = basis.precision(rows.dtype)
        for part, out in zip(rows.split(_TRANSFORMED_ROWS), features.split(_TRANSFORMED_ROWS)):
            out[:, : len(basis)] = basis.block(part, dtype).T
        return like_input(features, x)

    def _basis(self) -> Basis:
        return self.follow(self.kernel, self.state.basis) if self.learn_kernel else self.state.basis

    def draw(self, kernel: nn.Module, rows: Rows, target: Tensor | None) -> Basis:
        raise NotImplementedError

    def follow(self, kernel: nn.Module, drawn: Basis) -> Basis:
        """The same draw for the kernel as it is now, differentiable in its parameters."""
        raise NotImplementedError
