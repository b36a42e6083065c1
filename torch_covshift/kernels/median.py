"""The median distance between rows, which is a lengthscale that suits data in any units."""

import math

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features
from ..rows import Rows, as_rows
from .pairs import Pairs
from .stationary import Stationary
from .tree import Mapper, leaves

MOST_MEDIAN_ROWS = 512  # their median is within a few percent of that of all rows, and takes milliseconds
_HALF = 0.5 - 1e-9  # so that rounding in the weights cannot choose between the two middle distances


@torch.no_grad()
def median_distance(x: Data, weights: Data = None) -> float:
    """The median of |x_i - x_j| over the pairs of rows that differ, or 1.0 if all rows are equal.

    Many rows are represented by a sample of `MOST_MEDIAN_ROWS`, which is the same in every call.

    Args:
        x: (n, d) rows.
        weights: (n,). A pair counts by the product of its two weights; default ones.
    """
    return _median(*_sample(x, weights))


def awaits_median(kernel: nn.Module) -> bool:
    return any(isinstance(part, Stationary) and part.awaits_median for part in kernel.modules())


@torch.no_grad()
def set_medians(kernel: nn.Module, x: Rows | Tensor, weights: Tensor | None = None) -> nn.Module:
    """Set each lengthscale "median" from the rows as its own kernel sees them, after any transforms.

    ``kernel`` is changed in place and returned, so it must be a `frozen_copy` or an `own_copy`.
    """
    if not awaits_median(kernel):
        return kernel
    sample, shares = _sample(x, weights)
    mapper = Mapper(Pairs(sample, sample))
    for leaf, _, transforms in leaves(kernel):
        if isinstance(leaf, Stationary) and leaf.awaits_median:
            leaf.log_lengthscale.fill_(math.log(_median(mapper.through(transforms).x, shares)))
            leaf.awaits_median = False
    return kernel


def _sample(x: Rows | Data, weights: Data) -> tuple[Tensor, Tensor]:
    rows = x if isinstance(x, Rows) else as_rows(x, torch.zeros(len(as_features(x)), device="cpu"), weights)
    x, weights = rows.sample(MOST_MEDIAN_ROWS, seed=0)
    return x.double(), weights / weights.max()


def _median(x: Tensor, weights: Tensor) -> float:
    x = x - x[0]
    unit = float(x.abs().max())  # divided out, so that squares neither overflow nor vanish
    if not 0 < unit < math.inf:  # what a transform has made infinite is for the fit to refuse
        return 1.0
    distances, order = torch.pdist(x / unit).sort()
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    mass = ((weights[first] * weights[second])[order] * (distances > 0)).cpu().cumsum(0)
    return unit * float(distances[int((mass < _HALF * mass[-1]).sum())])
