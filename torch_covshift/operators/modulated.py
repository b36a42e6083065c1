"""An operator times a matrix of low rank, entry by entry, as a wave is times its envelope in a spectral mixture."""

from torch import Tensor

from ..runtime.team import ALONE, Team
from .base import EVERYTHING, Index, KernelOperator


class ModulatedOperator(KernelOperator):
    """K * (left @ right.T) for float64 factors (n, r) and (m, r). A product is one of K with r times the columns."""

    def __init__(self, envelope: KernelOperator, left: Tensor, right: Tensor) -> None:
        super().__init__(left, right, envelope.dtype)
        self.envelope = envelope
        self.left = left
        self.right = right
        self.backend = envelope.backend

    @property
    def T(self) -> KernelOperator:
        return ModulatedOperator(self.envelope.T, self.right, self.left)

    def apply(self, v: Tensor) -> Tensor:
        return self._combined(self.envelope.apply(self._spread(v)))

    def multiply(self, v: Tensor, team: Team = ALONE) -> Tensor:
        return self._combined(self.envelope.multiply(self._spread(v), team))

    def block(self, rows: Index = EVERYTHING, columns: Index = EVERYTHING) -> Tensor:
        left, right = (part.detach().to(self.dtype) for part in (self.left[rows], self.right[columns]))
        return self.envelope.block(rows, columns).mul_(left @ right.T)

    def cost(self, outputs: int) -> float:
        return self.envelope.cost(outputs * self.left.shape[1])

    def _spread(self, v: Tensor) -> Tensor:
        return (v[:, :, None] * self.right[:, None]).flatten(1)

    def _combined(self, products: Tensor) -> Tensor:
        return (products.unflatten(1, (-1, self.left.shape[1])) * self.left[:, None]).sum(2)
