"""Nyström features."""

from functools import cached_property

import torch
from torch import Tensor, nn

from ..inputs import Data, positive_integer
from ..kernels.pairs import Pairs
from ..linalg.blas import lower_inverse
from ..operators import build_operator
from ..rows import Rows
from ..runtime.memory import require_memory
from ..state import saved_as
from .base import Basis, FeatureMap
from .centers import check_rule, choose_centers

_NUGGET = 1e-12  # of the diagonal: a tenth of the smallest pivot that a centre is chosen with
_FEWEST_FACTORED = 3000  # centres: the inverse of fewer takes a fraction of a second
_MOST_SOLVED_COLUMNS = 256  # more than the probes, and fewer than a strip of rows
_PAIR_BYTES = 80  # for each pair of centres: ten float64 matrices, between choosing them and solving in their basis


@saved_as("NystromFeatures")
class Nystrom(FeatureMap):
    """phi(x) = k(x, Z) L^-T, where L L^T = k(Z, Z) on up to m centres Z.

    Centres that the others span are dropped, and their features are 0.

    Args:
        kernel: any that is positive semi-definite on the rows.
        num_centers: m; default 1,000.
        centers: "uniform", which is the default, "weighted", "pivoted" (randomly pivoted Cholesky of the weighted
            rows), "target" (the same, of source and target rows together), or the rows (m, d) themselves.
        seed: of the centres; default 0.
        learn_kernel: whether the map follows the live kernel and passes it gradients; default False.
    """

    def __init__(
        self,
        kernel: nn.Module,
        num_centers: int = 1000,
        centers: str | Data = "uniform",
        seed: int = 0,
        learn_kernel: bool = False,
    ) -> None:
        super().__init__(kernel, learn_kernel)
        check_rule(centers)
        self.num_centers = positive_integer(num_centers, "num_centers") if isinstance(centers, str) else len(centers)
        self.centers, self.seed = centers, seed

    def forward(self, x: Data) -> Tensor:
        features = super().forward(x)
        return nn.functional.pad(features, (0, max(0, self.num_centers - features.shape[-1])))

    def draw(self, kernel: nn.Module, rows: Rows, target: Tensor | None) -> Basis:
        return draw_nystrom(kernel, rows, target, self.centers, self.num_centers, self.seed)

    def follow(self, kernel: nn.Module, drawn: Basis) -> Basis:
        centers = drawn.centers.double()
        matrix = Pairs(centers, centers).evaluate(kernel)
        # Training can make the centres nearly dependent, and then only this nugget keeps the factor defined.
        return _whitened(kernel, drawn.centers, torch.linalg.cholesky(matrix + torch.diag(_NUGGET * matrix.diagonal())))


class _FactoredBasis(Basis):
    """The features k(x, Z) L^-T, held as L. Its inverse takes m^3 work, which products with few columns do without."""

    lower: Tensor
    triangular = True

    def __init__(self, kernel: nn.Module, centers: Tensor, lower: Tensor) -> None:
        vars(self).update(kernel=kernel, centers=centers, lower=lower)

    @cached_property
    def mixing(self) -> Tensor:  # type: ignore[override]
        return lower_inverse(self.lower).T

    def leading(self, count: int) -> Basis:
        return _whitened(self.kernel, self.centers[:count], self.lower[:count, :count])

    def expand(self, weights: Tensor) -> Tensor:
        if weights.shape[1] > _MOST_SOLVED_COLUMNS:
            return super().expand(weights)
        return torch.linalg.solve_triangular(self.lower.T, weights, upper=True)

    def mix(self, sums: Tensor) -> Tensor:
        if sums.shape[1] > _MOST_SOLVED_COLUMNS:
            return super().mix(sums)
        return torch.linalg.solve_triangular(self.lower, sums.double(), upper=False).to(sums.dtype)


def draw_nystrom(
    kernel: nn.Module, rows: Rows, target: Tensor | None, rule: str | Data, count: int, seed: int, saved: bool = True
) -> Basis:
    """The features on `choose_centers`. A basis that will not be ``saved`` may put off inverting its factor."""
    size = min(count, rows.count + (0 if target is None else len(target))) if isinstance(rule, str) else len(rule)
    job = f"Nyström with {size:,} centres"
    with rows.team.together():
        require_memory(_PAIR_BYTES * size**2, rows.device, job, "use fewer, or ConjugateGradient")
    centers, lower = choose_centers(kernel, rows, target, rule, count, seed)
    factored = not saved and len(centers) >= _FEWEST_FACTORED and lower.device.type == "cpu"  # a GPU solves slowly
    return (_FactoredBasis if factored else _whitened)(kernel, centers, lower)


def nystrom_basis(kernel: nn.Module, centers: Tensor) -> Basis:
    """The features on ``centers`` (m, d), none of which the earlier ones span."""
    matrix = build_operator(kernel, centers, centers, torch.float64).block()
    return _whitened(kernel, centers, torch.linalg.cholesky(matrix))


def _whitened(kernel: nn.Module, centers: Tensor, lower: Tensor) -> Basis:
    """The features k(x, Z) L^-T, from the Cholesky factor L of k(Z, Z)."""
    return Basis(kernel, centers, lower_inverse(lower).T)
