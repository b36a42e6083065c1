"""The terms of the default classifier: curves of single features, products, and a Gaussian kernel's features."""

import math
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
_CURVE_COLUMNS = 384  # of all features together, though each always has its value and its square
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
    """Rows in common units (n, d) to (n, columns): 1, then each curve for every feature, products, kernel features."""

    curves: int
    ranks: Ranks
    axes: Tensor  # (d, k): the leading principal axes, whose products show changes of correlation
    basis: Basis

    def __call__(self, u: Tensor) -> Tensor:
        along = u @ self.axes
        first, second = torch.triu_indices(along.shape[1], along.shape[1], device=u.device)
        products = along[:, first] * along[:, second]
        return torch.cat([torch.ones_like(u[:, :1]), *self._curves(u), products, self.basis(u)], 1)

    def _curves(self, u: Tensor) -> list[Tensor]:
        curves = [u, (u * u - 1) / 2]
        if self.curves > 2:
            rank = self.ranks(u)
            curves.append(torch.special.ndtri(rank))
            # Cosines that fall as 1 / k make a Brownian motion in the rank.
            curves += [torch.cos(rank * (math.pi * k)) / k for k in range(1, self.curves - 2)]
        return curves

    def families(self) -> Tensor:
        """(families, columns - 1), 1 where a column after the first takes a share of a family's prior variance.

        Each kind of term is a family, for shifts spread thinly over many features, and each feature has its own.
        """
        (width, axes), device = self.axes.shape, self.axes.device
        sizes = [width, width, width * (self.curves > 2), width * max(0, self.curves - 3)]
        sizes += [axes * (axes + 1) // 2, len(self.basis)]
        kind = torch.repeat_interleave(torch.tensor(sizes, device=device))
        feature = torch.arange(len(kind), device=device) % width
        own = torch.where(kind < 4, len(sizes) + kind * width + feature, -1)
        labels = torch.cat([kind, own[own >= 0] if width > 1 else own[:0]]).unique()[:, None]
        return ((labels == kind) | (labels == own)).double()


def build_terms(u: Tensor, seed: int) -> Terms:
    """The terms for the rows of both samples, in common units."""
    width = u.shape[1]
    variances, axes = torch.linalg.eigh(torch.atleast_2d(u.T.cov()))
    variances, axes = variances[-_PRODUCT_AXES:], axes[:, -_PRODUCT_AXES:]
    axes = axes / variances.sum().clamp_min(1).sqrt()
    curves = max(2, min(_MOST_CURVES, _CURVE_COLUMNS // width))
    kernel, centers = RBF(0.6 * math.sqrt(width)), subsample(u, _CENTERS, random_stream(seed, "centers"))
    basis = Nystrom(kernel, centers=centers).fit(centers).state.basis
    return Terms(curves, _fit_ranks(u), axes, basis)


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
