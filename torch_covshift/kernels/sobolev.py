"""The first-order Sobolev kernel."""

from torch import Tensor

from ..state import saved_as
from .base import Kernel
from .pairs import Block, Pairs


@saved_as("Sobolev")
class Sobolev(Kernel):
    """min(x, z) for x, z >= 0, multiplied over features. In one dimension |f|^2 is the integral of f'^2, f(0) = 0."""

    def formula(self, pairs: Pairs) -> Block:
        return pairs.minimum()

    def check(self, x: Tensor) -> None:
        if (x < 0).any():
            row = int((x < 0).nonzero()[0, 0])
            raise ValueError(f"the Sobolev kernel needs x >= 0, but row {row} of x is negative: shift x to start at 0")
