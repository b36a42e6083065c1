"""The median distance between rows, which is a lengthscale that suits data in any units."""

import torch
from torch import Tensor

from ..inputs import Data, as_features
from ..rows import Rows, as_rows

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
    labels = torch.zeros(len(as_features(x)), device="cpu")
    return _median(*_sample(as_rows(x, labels, weights)))


def _sample(rows: Rows) -> tuple[Tensor, Tensor]:
    x, weights = rows.sample(MOST_MEDIAN_ROWS, seed=0)
    return x.double(), weights / weights.max()


def _median(x: Tensor, weights: Tensor) -> float:
    x = x - x[0]
    unit = float(x.abs().max())  # divided out, so that squares neither overflow nor vanish
    if unit == 0:
        return 1.0
    distances, order = torch.pdist(x / unit).sort()
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    mass = ((weights[first] * weights[second])[order] * (distances > 0)).cpu().cumsum(0)
    return unit * float(distances[int((mass < _HALF * mass[-1]).sum())])
