"""Sorting many short columns."""

import numpy as np
import torch
from torch import Tensor

from ..runtime.process import is_traced


def sorted_columns(values: Tensor) -> Tensor:
    """(..., n, d) with each column in rising order, and no gradient. NumPy's vectorised sort is the faster on a CPU."""
    if is_traced() or not values.is_cpu:
        return values.detach().sort(-2).values
    return torch.from_numpy(np.sort(values.detach().numpy(), -2))
