"""Eigenvalues mu_1 >= mu_2 >= ... of a kernel under the target distribution."""

import math
import numbers
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from ..features.nystrom import draw_nystrom
from ..inputs import Data, as_features, positive_integer, positive_number
from ..kernels.base import as_kernel, check_kernel
from ..kernels.median import set_medians
from ..kernels.pairs import diagonal
from ..rows import as_rows
from ..runtime.precision import full_precision
from ..selection.rates import decay_power
from ..solvers import Problem
from ..solvers.primal.design import Design
from ..state import frozen_copy

_SUMMED_TERMS = (
    4096  # the midpoint rule is good to 1e-9 on the rest of a polynomial decay, and 1e-6 of an exponential one
)


class Spectrum(ABC):
    """The base of all spectra. Subclass it with its three members."""

    @abstractmethod
    def eigenvalues(self, count: int) -> np.ndarray:
        """(count,): the largest, which are 0 past the rank.

        Args:
            count: how many.
        """

    @abstractmethod
    def effective_dimension(self, level: float) -> float:
        """sum_j mu_j / (mu_j + level).

        Args:
            level: a positive number.
        """

    @property
    @abstractmethod
    def trace(self) -> float:
        """sum_j mu_j, which is the mean of k(x, x) under the target."""


class FiniteRank(Spectrum):
    """Finitely many eigenvalues.

    Args:
        eigenvalues: (D,), not negative and in any order. An integer D stands for D ones.
    """

    def __init__(self, eigenvalues: int | Data) -> None:
        if isinstance(eigenvalues, numbers.Integral):
            eigenvalues = np.ones(positive_integer(eigenvalues, "the rank"))
        values = as_features(eigenvalues, "eigenvalues", width=1).detach().double().cpu().numpy()[:, 0]
        if (values < 0).any() or not values.any():
            raise ValueError("eigenvalues must be non-negative, with at least one above 0")
        self._values = -np.sort(-values[values > 0])

    @property
    def rank(self) -> int:
        """The number of positive eigenvalues."""
        return len(self._values)

    def eigenvalues(self, count: int) -> np.ndarray:
        leading = self._values[: positive_integer(count, "count")]
        return np.pad(leading, (0, count - len(leading)))

    def effective_dimension(self, level: float) -> float:
        return _soft_count(self._values, level)

    @property
    def trace(self) -> float:
        return float(self._values.sum())

    def __repr__(self) -> str:
        return f"FiniteRank(rank={self.rank}, trace={self.trace:.3g})"


class PolynomialDecay(Spectrum):
    """mu_j = scale j^(-2a) for every j >= 1.

    Args:
        smoothness: a > 1/2; default 1.
        scale: positive; default 1.
    """

    def __init__(self, smoothness: float = 1.0, scale: float = 1.0) -> None:
        self.smoothness, self.scale = decay_power(smoothness) / 2, positive_number(scale, "scale")

    def eigenvalues(self, count: int) -> np.ndarray:
        return self.scale * np.arange(1.0, positive_integer(count, "count") + 1) ** (-2 * self.smoothness)

    def effective_dimension(self, level: float) -> float:
        from scipy.special import betainc, betaincc

        level, root = positive_number(level, "level"), 1 / (2 * self.smoothness)
        whole_integral = (self.scale / level) ** root * math.pi * root / math.sin(math.pi * root)
        edge = self.scale * (_SUMMED_TERMS + 0.5) ** (-2 * self.smoothness)
        if edge < level:  # the two forms are equal, but each loses digits as its argument nears 1
            tail = betainc(1 - root, root, edge / (edge + level))
        else:
            tail = betaincc(root, 1 - root, level / (edge + level))
        return _soft_count(self.eigenvalues(_SUMMED_TERMS), level) + whole_integral * float(tail)

    @property
    def trace(self) -> float:
        from scipy.special import zeta

        return self.scale * float(zeta(2 * self.smoothness))

    def __repr__(self) -> str:
        return f"PolynomialDecay(smoothness={self.smoothness:g}, scale={self.scale:g})"


class ExponentialDecay(Spectrum):
    """mu_j = scale exp(-rate j) for every j >= 1, as for an RBF kernel on one normal feature.

    Args:
        rate: positive; default 1.
        scale: positive; default 1.
    """

    def __init__(self, rate: float = 1.0, scale: float = 1.0) -> None:
        self.rate = positive_number(rate, "rate")
        self.scale = positive_number(scale, "scale")

    def eigenvalues(self, count: int) -> np.ndarray:
        return self.scale * np.exp(-self.rate * np.arange(1, positive_integer(count, "count") + 1))

    def effective_dimension(self, level: float) -> float:
        log_edge = math.log(self.scale) - math.log(positive_number(level, "level")) - self.rate * (_SUMMED_TERMS + 0.5)
        return _soft_count(self.eigenvalues(_SUMMED_TERMS), level) + float(np.logaddexp(0, log_edge)) / self.rate

    @property
    def trace(self) -> float:
        return self.scale * math.exp(-self.rate) / -math.expm1(-self.rate)

    def __repr__(self) -> str:
        return f"ExponentialDecay(rate={self.rate:g}, scale={self.scale:g})"


@torch.no_grad()
@full_precision()
def empirical_spectrum(kernel: nn.Module, x_target: Data, num_centers: int = 1000, seed: int = 0) -> FiniteRank:
    """The eigenvalues of k(x, x) / m on m target rows, from Nyström features, in O(m num_centers^2) time.

    They are exact if m <= ``num_centers``. Otherwise the trace that the features miss is spread evenly over the other
    eigenvalues, so that the effective dimension errs upwards and an upper bound stays one.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        x_target: (m, d) target rows.
        num_centers: of the features; default 1,000.
        seed: of the centres; default 0.
    """
    x = as_features(x_target, "x_target").detach().double()
    if len(x) == 0:
        raise ValueError("x_target has no rows")
    kernel, rows = frozen_copy(as_kernel(kernel), x.device), as_rows(x, x.new_zeros(len(x)))
    check_kernel(set_medians(kernel, rows), x)
    basis = draw_nystrom(kernel, rows, None, "pivoted", positive_integer(num_centers, "num_centers"), seed)
    gram = Design(Problem(kernel, rows, (), intercept=False), basis).sample_gram(x, x.new_ones(len(x)), x.dtype)
    leading = torch.linalg.eigvalsh(gram / len(x)).clamp_min(0)
    trace = sum(float(diagonal(kernel, part).sum()) for part in x.split(2**14)) / len(x)
    missed, others = trace - float(leading.sum()), len(x) - len(leading)
    if others == 0 or missed < 1e-11 * trace:  # what is left is rounding error
        return FiniteRank(leading)
    return FiniteRank(torch.cat([leading, leading.new_full((others,), missed / others)]))


def _soft_count(values: np.ndarray, level: float) -> float:
    return float((values / (values + positive_number(level, "level"))).sum())
