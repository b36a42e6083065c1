"""The terms of the default classifier: curves of single features, products, and a Gaussian kernel's features."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..features import Nystrom
from ..features.base import Basis
from ..kernels import RBF
from ..runtime.randomness import random_stream
from ..state import saved_as
from .samples import subsample

_CELLS = 512
_STRETCH = 300.0  # cells are even in log(1 + 300 |u|), which resolves the bulk of a feature with a very long tail
_MOST_CURVES = 9  # of one feature
_CURVE_COLUMNS = 384  # of all features together; a number has at least its value and its square
_PRODUCT_AXES = 10
_CENTERS = 96


@saved_as("Ranks")
@dataclass(frozen=True)
class Ranks:
    """Each feature's distribution function, interpolated so that it is continuous even at tied values."""

    start: Tensor  # (d,)
    step: Tensor  # (d,)
    table: Tensor  # (cells + 1, d)

    def __call__(self, u: Tensor) -> Tensor:
        cell, part = _locate(u, self.start, self.step)
        return torch.lerp(self.table.gather(0, cell), self.table.gather(0, cell + 1), part)


@saved_as("ClassifierTerms")
@dataclass(frozen=True)
class Terms:
    """Rows in common units (n, p) to (n, columns).

    Those are 1, each curve for every number, products, kernel features, and the indicators and waves as they are.
    """

    curves: int
    ranks: Ranks  # of the numbers, which come first among the features
    axes: Tensor  # (p, k): the leading principal axes, whose products show changes of correlation
    basis: Basis

    def __call__(self, u: Tensor, kept: Tensor | None = None) -> Tensor:
        """All the columns, or those whose rising numbers are ``kept``. No others are computed."""
        numbers = len(self.ranks.start)
        rank = functools.cache(lambda: self.ranks(u[:, :numbers]))

        def curve(k: int, index: Tensor | slice) -> Tensor:
            if k < 2:
                values = u[:, :numbers][:, index]
                return values if k == 0 else (values * values - 1) / 2
            # Cosines that fall as 1 / k make a Brownian motion in the rank.
            values = rank()[:, index]
            return torch.special.ndtri(values) if k == 2 else torch.cos(values * (math.pi * (k - 2))) / (k - 2)

        def products(index: Tensor | slice) -> Tensor:
            along = u @ self.axes
            first, second = torch.triu_indices(along.shape[1], along.shape[1], device=u.device)[:, index]
            return along[:, first] * along[:, second]

        runs: list[tuple[int, Callable[[Tensor | slice], Tensor]]] = [
            (1, lambda _: torch.ones_like(u[:, :1])),
            *((numbers, functools.partial(curve, k)) for k in range(self.curves)),
            (self._product_count, products),
            (len(self.basis), lambda index: self.basis(u)[:, index]),
            (u.shape[1] - numbers, lambda index: u[:, numbers:][:, index]),
        ]
        parts, start = [], 0
        for size, compute in runs:
            index = slice(None) if kept is None else kept[(kept >= start) & (kept < start + size)] - start
            if isinstance(index, slice) or len(index):
                parts.append(compute(index))
            start += size
        return torch.cat(parts, 1)

    @property
    def _product_count(self) -> int:
        return self.axes.shape[1] * (self.axes.shape[1] + 1) // 2

    def families(self, owners: Tensor) -> Tensor:
        """(families, columns - 1), 1 where a column after the first takes a share of a family's prior variance.

        Each kind of term is a family, for shifts spread thinly over many features. Within a kind, so are the terms
        of each of the user's columns, which ``owners`` (p,) gives for each feature.
        """
        numbers, device = len(self.ranks.start), self.axes.device
        sizes = [numbers, numbers, numbers * (self.curves > 2), numbers * max(0, self.curves - 3)]
        sizes += [self._product_count, len(self.basis), len(owners) - numbers]
        kind = torch.repeat_interleave(torch.tensor(sizes, device=device))
        shared = owners.new_full((sizes[4] + sizes[5],), -1)
        owner = torch.cat([owners[:numbers].repeat(self.curves), shared, owners[numbers:]])
        own = torch.where(owner >= 0, len(sizes) + kind * (1 + owners.max()) + owner, -1)
        labels = torch.cat([kind, own[own >= 0] if len(owners) > 1 else own[:0]]).unique()[:, None]
        return ((labels == kind) | (labels == own)).double()


def is_wide(roles: tuple[str, ...]) -> bool:
    """Whether features with these roles would have too many terms, whose cost is cubic in their number."""
    return len(roles) + roles.count("number") > _CURVE_COLUMNS


def build_terms(u: Tensor, numbers: int, seed: int) -> Terms:
    """The terms for the rows of both samples, in common units, whose first features are so many ``numbers``."""
    covariance = torch.atleast_2d(u.T.cov())
    variances, axes = torch.linalg.eigh(covariance)
    variances, axes = variances[-_PRODUCT_AXES:], axes[:, -_PRODUCT_AXES:]
    axes = axes / variances.sum().clamp_min(1).sqrt()
    curves = max(2, min(_MOST_CURVES, (_CURVE_COLUMNS - (u.shape[1] - numbers)) // max(1, numbers)))
    width = max(1, numbers + float(covariance.diagonal()[numbers:].sum()))
    kernel, centers = RBF(0.6 * math.sqrt(width)), subsample(u, _CENTERS, random_stream(seed, "centers"))
    basis = Nystrom(kernel, centers=centers).fit(centers).state.basis
    return Terms(curves, _fit_ranks(u[:, :numbers]), axes, basis)


def _fit_ranks(u: Tensor) -> Ranks:
    low, high = _stretched(u.amin(0)), _stretched(u.amax(0))
    step = ((high - low) / _CELLS).where(high > low, 1)
    cell, part = _locate(u, low, step)
    feature = torch.arange(u.shape[1], device=u.device).expand_as(cell)
    mass = u.new_zeros(_CELLS + 1, u.shape[1])
    mass.index_put_((cell, feature), 1 - part, accumulate=True).index_put_((cell + 1, feature), part, accumulate=True)
    return Ranks(low, step, (mass.cumsum(0) - mass / 2) / len(u))


def _stretched(u: Tensor) -> Tensor:
    return (u.abs() * _STRETCH + 1).log().copysign(u)


def _locate(u: Tensor, start: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The cell of each value, and how far through it the value lies."""
    place = ((_stretched(u) - start) / step).clamp(0, _CELLS)
    cell = place.long().clamp_max(_CELLS - 1)
    return cell, place - cell
