"""The exact, finite features of linear and polynomial kernels."""

import functools
import itertools
import math
from collections import Counter

import torch
from numpy.polynomial import Polynomial as Series
from torch import Tensor, nn

from ..kernels import Linear, Polynomial, Product, Scaled, Sum, Warped
from ..kernels.base import is_plain
from ..kernels.bases import Monomials
from ..kernels.pairs import call_like_input
from .base import Basis


def _power_series(kernel: nn.Module) -> Series | None:
    """The kernel as a polynomial in x . z, if it is one."""
    if is_plain(kernel, Linear):
        return Series([0, 1])
    if is_plain(kernel, Polynomial):
        return math.prod([Series([float(kernel.offset), 1])] * kernel.degree, start=Series([1]))
    if is_plain(kernel, Scaled) or is_plain(kernel, Sum) or is_plain(kernel, Product):
        parts = [_power_series(part) for part in kernel.parts()]
        if any(part is None for part in parts):
            return None
        series = functools.reduce(Series.__add__ if isinstance(kernel, Sum) else Series.__mul__, parts)  # type: ignore[arg-type]
        return series * float(kernel.scale) if isinstance(kernel, Scaled) else series  # type: ignore[operator, return-value]
    return None


def polynomial_basis(kernel: nn.Module, example: Tensor, most_features: int) -> Basis | None:
    """The monomials of a polynomial in x . z or g(x) . g(z), if the kernel is one and has few enough of them.

    ``example`` is a row (1, d) of the data.
    """
    kernel, transform = _unwarped(kernel)
    series = _power_series(kernel)
    if series is None:
        return None
    width, degrees = call_like_input(transform, example).shape[1], series.coef.nonzero()[0].tolist()
    if sum(math.comb(width + degree - 1, degree) for degree in degrees) > most_features:
        return None
    numbers, squares = [], []
    for degree in degrees:
        for factors in itertools.combinations_with_replacement(range(1, width + 1), degree):
            orderings = math.factorial(degree) / math.prod(map(math.factorial, Counter(factors).values()))
            numbers.append([*factors, *[0] * (degrees[-1] - degree)])
            squares.append(series.coef[degree] * orderings)
    mixing = torch.tensor(squares, dtype=torch.float64, device=example.device).sqrt()
    return Basis(Monomials(transform), torch.tensor(numbers, dtype=torch.float32, device=example.device), mixing)


def _unwarped(kernel: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The kernel inside any outer warp, and that warp."""
    if is_plain(kernel, Scaled):
        inner, transform = _unwarped(kernel.kernel)
        return Scaled(inner, kernel.scale), transform
    return (kernel.kernel, kernel.transform) if is_plain(kernel, Warped) else (kernel, nn.Identity())
