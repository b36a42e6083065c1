"""The unpenalised intercept, taken out of a problem in one of two equivalent ways.

Centring: with the weighted mean taken off the labels and the features, the intercept is independent of the rest. Over
rows that is a projection, as the coefficients must sum to 0. It costs no further solve.

Bordering: a solver that knows no intercept also fits a column of ones, and the intercept is the multiple of that fit
which leaves the coefficients summing to 0.
"""

import torch
from torch import Tensor

from ..runtime.team import ALONE, Team


class Centring:
    """For rows with ``weights`` (n,). Without an intercept every mean is 0, and nothing changes."""

    def __init__(self, weights: Tensor, intercept: bool, team: Team = ALONE) -> None:
        self._team = team
        self.mean_variance = intercept / weights.sum()  # of the weighted mean, for noise of variance 1 / w
        self.shares = weights * self.mean_variance
        # The direction of sqrt(w), which is a constant function's; this process's share of it.
        self.unit = self.shares[team.share(len(weights)), None].sqrt() if intercept else None

    def mean(self, values: Tensor) -> Tensor:
        """(n, ., ...) to (., ...)."""
        return (self.shares @ values.flatten(1)).view(values.shape[1:])

    def project(self, scaled: Tensor) -> Tensor:
        """Centre this process's share (., k) of vectors that have been scaled by sqrt(w)."""
        return scaled if self.unit is None else scaled - self.unit * self._team.sum((self.unit * scaled).sum(0))


def with_ones(labels: Tensor) -> Tensor:
    """(..., k) to (..., k + 1), for bordering."""
    return torch.nn.functional.pad(labels, (0, 1), value=1.0)


def bordered(fits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The coefficients (..., k) and intercepts, from the coefficients for `with_ones`, whose rows lie along ``dim``."""
    sums = fits.sum(dim, keepdim=True)
    intercepts = sums[..., :-1] / sums[..., -1:]
    return fits[..., :-1] - fits[..., -1:] * intercepts, intercepts
