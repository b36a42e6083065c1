"""The exact, finite features of linear and polynomial kernels."""

import itertools
import math
from collections import Counter
from typing import Any

import torch
from numpy.polynomial import Polynomial as Series
from torch import Tensor, nn

from ..kernels import Linear, Polynomial, Product
from ..kernels.base import is_plain, terms
from ..kernels.bases import Monomials
from ..kernels.pairs import call_like_input
from ..kernels.tree import leaves, shared_transforms
from .base import Basis


def _power_series(kernel: nn.Module) -> Series:
    """A kernel whose leaves are linear or polynomial, as a polynomial in the inner product of the rows they read."""
    total = Series([0])
    for term in terms(kernel):
        if is_plain(term.leaf, Product):
            factors = [_power_series(factor) for factor in term.leaf.kernels]
        elif is_plain(term.leaf, Polynomial):
            factors = [Series([float(term.leaf.offset), 1])] * term.leaf.degree
        else:
            factors = [Series([0, 1])]
        total += math.prod(factors, start=Series([float(term.scale)]))
    return total


def polynomial_basis(kernel: nn.Module, example: Tensor, most_features: int) -> Basis | None:
    """The monomials of a polynomial in x . z or g(x) . g(z), if the kernel is one and has few enough of them.

    ``example`` is a row (1, d) of the data.
    """
    if not all(is_plain(leaf, Linear) or is_plain(leaf, Polynomial) for leaf, _, _ in leaves(kernel)):
        return None
    series, transform = _power_series(kernel), _common_transform(kernel)
    if transform is None:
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


def _common_transform(kernel: nn.Module) -> nn.Module | None:
    """The one map through which every leaf reads the rows, if there is one."""
    found = leaves(kernel)
    shared: Any = shared_transforms(found)
    if any(len(leaf.transforms) > len(shared) for leaf in found):
        return None
    if len(shared) <= 1:
        return shared[0] if shared else nn.Identity()
    return nn.Sequential(*shared) if all(isinstance(transform, nn.Module) for transform in shared) else None
