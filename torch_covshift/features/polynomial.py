"""The exact, finite features of linear and polynomial kernels."""

import functools
import itertools
import math
from collections import Counter

import torch
from numpy.polynomial import Polynomial as Series
from torch import nn

from ..kernels import Linear, Polynomial, Product, Scaled, Sum
from ..kernels.base import is_plain
from ..kernels.bases import Monomials
from .base import Basis


def power_series(kernel: nn.Module) -> Series | None:
    """The kernel as a polynomial in x . z, if it is one."""
    if is_plain(kernel, Linear):
        return Series([0, 1])
    if is_plain(kernel, Polynomial):
        return math.prod([Series([float(kernel.offset), 1])] * kernel.degree, start=Series([1]))
    if is_plain(kernel, Scaled) or is_plain(kernel, Sum) or is_plain(kernel, Product):
        parts = [power_series(part) for part in kernel.parts()]
        if any(part is None for part in parts):
            return None
        series = functools.reduce(Series.__add__ if isinstance(kernel, Sum) else Series.__mul__, parts)  # type: ignore[arg-type]
        return series * float(kernel.scale) if isinstance(kernel, Scaled) else series  # type: ignore[operator]
    return None


def feature_count(series: Series, width: int) -> int:
    return sum(math.comb(width + degree - 1, degree) for degree, weight in enumerate(series.coef) if weight)


def polynomial_basis(series: Series, width: int, device: torch.device) -> Basis:
    """All monomials of the series' degrees, each scaled by the root of its multinomial coefficient."""
    numbers, squares = [], []
    for degree, weight in enumerate(series.coef):
        for factors in itertools.combinations_with_replacement(range(1, width + 1), degree) if weight else ():
            numbers.append([*factors, *[0] * (series.degree() - degree)])
            squares.append(weight * math.factorial(degree) / math.prod(map(math.factorial, Counter(factors).values())))
    centers = torch.tensor(numbers, dtype=torch.float32, device=device)
    return Basis(Monomials(), centers, torch.tensor(squares, dtype=torch.float64, device=device).sqrt())
