"""Fixed basis functions, written as k(x, z) with z describing the function, so that operators can apply them."""

import math

import torch
from torch import Tensor, nn

from ..state import saved_as


@saved_as("Waves")
class Waves(nn.Module):
    """cos(2 pi (w . (x - origin) + phase)), for rows z = (w, phase)."""

    origin: Tensor

    def __init__(self, origin: Tensor) -> None:
        super().__init__()
        self.register_buffer("origin", origin.double())

    def lift(self, x: Tensor) -> Tensor:
        """Rows, in float64, whose inner product with z is the angle in turns."""
        return nn.functional.pad(x.double() - self.origin, (0, 1), value=1.0)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return cosine(self.lift(x) @ z.double().mT).to(x.dtype)


def cosine(turns: Tensor) -> Tensor:
    return (turns * math.tau).cos()


@saved_as("Monomials")
class Monomials(nn.Module):
    """The product of the features of transform(x) numbered in each row of z, from 1, with 0 for the constant."""

    def __init__(self, transform: nn.Module) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        padded = nn.functional.pad(self.transform(x).mT, (0, 0, 1, 0), value=1.0)  # whole rows are quick to pick
        first, *others = (padded.index_select(-2, index) for index in z.to(torch.long).T)
        return math.prod(others, start=first).mT  # type: ignore[return-value]
