"""The kernel c min(x, z) as Brownian motion, whose past and future are independent given the present."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels import Sobolev
from ...kernels.base import is_plain, terms
from ..variances import Variances
from .matrix import WeightedKernel

FEWEST_SORTED_ROWS = 256  # the dense solver does fewer in a millisecond or two, with nothing to compile


def brownian_rate(kernel: nn.Module, count: int, width: int) -> float:
    """c if the kernel is c min(x, z) and there are enough rows of one feature to sort, and otherwise 0."""
    if width > 1 or count < FEWEST_SORTED_ROWS:
        return 0.0
    found = terms(kernel)
    plain = all(is_plain(term.leaf, Sobolev) and not term.transforms for term in found)
    return sum(float(term.scale) for term in found) if plain else 0.0


class SortedRows(NamedTuple):
    rate: float
    order: np.ndarray  # (n,)
    gaps: np.ndarray  # (n,): the variance of the motion's step to each row, from the one before or from 0
    weights: np.ndarray  # (n,), in that order

    @classmethod
    def of(cls, matrix: WeightedKernel) -> Self:
        rate, x = brownian_rate(matrix.kernel, *matrix.x.shape), matrix.x[:, 0].double().cpu().numpy()
        order = np.argsort(x)
        return cls(rate, order, np.diff(x[order], prepend=0) * rate, matrix.weights.cpu().numpy()[order])


class BrownianVariances(Variances):
    """The variance given the rows to the left and that given the rows to the right combine as parallel resistances."""

    def __init__(self, matrix: WeightedKernel) -> None:
        from ...linalg.brownian import filter_variances

        super().__init__(len(matrix.dampings))
        rows, dampings = SortedRows.of(matrix), np.array(matrix.dampings)
        left, right = np.full((2, len(matrix) + 1, len(dampings)), np.inf)
        left[0] = np.inf if matrix.intercept else 0  # f(0) is 0, but f(0) + b is unknown
        filter_variances(rows.gaps, rows.weights, dampings, left)
        filter_variances(np.append(0, rows.gaps[:0:-1]), rows.weights[::-1].copy(), dampings, right)
        self._rate = rows.rate
        self._knots = torch.nn.functional.pad(matrix.x[:, 0].double().sort().values, (1, 0))
        self._left = torch.from_numpy(left).to(matrix.x.device)
        self._right = torch.from_numpy(right[::-1].copy()).to(matrix.x.device)

    def block(self, x: Tensor) -> Tensor:
        x = x.clamp_min(0)  # the kernel gives no variance below 0
        before = torch.searchsorted(self._knots, x.detach()[:, 0].contiguous(), right=True) - 1
        after = (before + 1).clamp_max(len(self._knots) - 1)
        left = self._left[before] + self._rate * (x - self._knots[before, None])
        right = self._right[before] + self._rate * (self._knots[after, None] - x)
        low, high = left.minimum(right), left.maximum(right)  # so that one side may be 0 or infinite
        return low / (1 + low / high)
