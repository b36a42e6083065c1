"""Nyström features."""

import torch
from torch import Tensor, nn

from ..inputs import Data, positive_integer
from ..kernels.pairs import Pairs
from ..operators import build_operator
from ..rows import Rows
from ..runtime.memory import require_memory
from ..state import saved_as
from .base import Basis, FeatureMap
from .centers import check_rule, choose_centers


@saved_as("NystromFeatures")
class Nystrom(FeatureMap):
    """phi(x) = k(x, Z) L^-T, where L L^T = k(Z, Z) on up to ``num_centers`` centres Z.

    ``centers`` is "uniform", "weighted", "pivoted" (randomly pivoted Cholesky of the weighted rows), "target" (the
    same, of source and target rows together), or the rows themselves. Centres that the others span are dropped,
    and their features are 0.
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
        return _whitened(kernel, drawn.centers, matrix + torch.diag(1e-12 * matrix.diagonal()))


def draw_nystrom(
    kernel: nn.Module, rows: Rows, target: Tensor | None, rule: str | Data, count: int, seed: int
) -> Basis:
    size = min(count, rows.count + (0 if target is None else len(target))) if isinstance(rule, str) else len(rule)
    with rows.team.together():
        require_memory(80 * size**2, rows.device, f"Nyström with {size:,} centres", "use fewer, or ConjugateGradient")
    return nystrom_basis(kernel, choose_centers(kernel, rows, target, rule, count, seed))


def nystrom_basis(kernel: nn.Module, centers: Tensor) -> Basis:
    """The features on ``centers`` (m, d), none of which the earlier ones span."""
    return _whitened(kernel, centers, build_operator(kernel, centers, centers, torch.float64).block())


def _whitened(kernel: nn.Module, centers: Tensor, matrix: Tensor) -> Basis:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return Basis(kernel, centers, torch.linalg.solve_triangular(torch.linalg.cholesky(matrix), identity, upper=False).T)
