"""A kernel on the codes of a category."""

import torch

from ..state import saved_as
from .base import Kernel
from .pairs import Block, Pairs


@saved_as("SameLevel")
class SameLevel(Kernel):
    """On one column of whole numbers, 1 for equal ones and 0 for all others: an independent effect for each level."""

    def formula(self, pairs: Pairs) -> Block:
        return 1 - pairs.at_most(pairs.squared_distance(torch.ones((), device=pairs.x.device)), 1.0)
