"""Kernels given by their eigenvalues and eigenfunctions."""

from collections.abc import Callable

from torch import Tensor, nn

from ..inputs import Data
from ..state import saved_as
from .base import Warped
from .dot_product import Linear
from .positive import PositiveArguments


@saved_as("Mercer")
class Mercer(Warped):
    """sum_j mu_j phi_j(x) phi_j(z).

    The mu_j are the kernel's eigenvalues under any distribution for which the phi_j are orthonormal.

    Args:
        eigenvalues: (D,), the mu_j, which are positive and learnable.
        features: a module or function from rows (..., d) to phi (..., D); by default phi_j(x) = x_j.
    """

    def __init__(self, eigenvalues: Data, features: Callable[[Tensor], Tensor] | None = None) -> None:
        if not (features is None or callable(features)):
            raise TypeError(f"features must be a module or a function of the rows, not {features!r}")
        super().__init__(Linear(), ScaledFeatures(eigenvalues, nn.Identity() if features is None else features))

    @property
    def eigenvalues(self) -> Tensor:
        """(D,), in float64."""
        return self.transform.logarithm("eigenvalues").exp()  # type: ignore[operator]


@saved_as("ScaledFeatures")
class ScaledFeatures(PositiveArguments):
    """sqrt(mu_j) phi_j(x)."""

    def __init__(self, eigenvalues: Data, features: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.add_positive("eigenvalues", eigenvalues, most_dimensions=1)
        self.features = features

    def forward(self, x: Tensor) -> Tensor:
        values, expected = self.features(x), (*x.shape[:-1], self.log_eigenvalues.numel())
        if values.shape != expected:
            raise ValueError(
                f"there are {expected[-1]} eigenvalues, so the features of x must have shape {expected}, "
                f"not {tuple(values.shape)}"
            )
        return values * (self.logarithm("eigenvalues") / 2).exp().to(self.log_eigenvalues.dtype)
