"""Unconstrained least-squares importance fitting (Kanamori, Hido and Sugiyama, 2009), and its relative form."""

from collections.abc import Sequence
from numbers import Real

from torch import Tensor

from ..state import saved_as
from .expansion import Folded, KernelRatio, ridge_coefficients, squared_losses


@saved_as("ULSIF")
class ULSIF(KernelRatio):
    """r = max(0, c . b), where c = (H + penalty I)^-1 h and b holds an unpenalised 1 and Gaussians on target rows.

    h is the target's mean of b, and H the mean of b b' under (1 - alpha) p + alpha q, so that r estimates
    q / ((1 - alpha) p + alpha q): uLSIF for alpha = 0 and RuLSIF above it.

    Args:
        alpha: at least 0 and below 1; default 0.
        lengthscale: in standard deviations of the features; by default chosen by cross-validation.
        penalty: by default chosen likewise.
        num_centers: the number of Gaussians; default 100.
        seed: one seed gives one fit; default 0.
    """

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        lengthscale: float | None = None,
        penalty: float | None = None,
        num_centers: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__(lengthscale, penalty, num_centers, seed)
        if not isinstance(alpha, Real) or not 0 <= alpha < 1:
            raise ValueError(f"alpha must be at least 0 and below 1, not {alpha!r}")
        self.alpha: float = float(alpha)
        if self.alpha:
            self.bound = 1 / self.alpha

    def solve(self, source: Folded, target: Folded, penalties: Sequence[float]) -> Tensor:
        second = source.moments(second=True)
        if self.alpha:
            second = second.lerp(target.moments(second=True), self.alpha)
        return ridge_coefficients(second, target.moments(), penalties)

    def losses(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return squared_losses(source, target, self.alpha)
