"""Random functions whose covariance is about the kernel. What centres miss of them, they miss of the kernel."""

import math

import torch
from torch import Tensor, nn

from ...features.fourier import draw_fourier
from ...kernels import Linear, Polynomial, Product, RationalQuadratic
from ...kernels.base import is_plain, terms
from ...kernels.pairs import Pairs
from ...kernels.stationary import Radial
from ...kernels.tree import Mapper, leaves
from ...operators import build_operator
from ...runtime.randomness import normal, random_stream

DRAWS = 8  # their mean square gives a variance to about a half, which is ample for drawing rows
_WAVES = 2048  # enough to hold some of the rare high frequencies, which are what centres miss
_KNOWN = Radial, RationalQuadratic, Linear, Polynomial


def has_draws(kernel: nn.Module) -> bool:
    return all(any(is_plain(term.leaf, kind) for kind in _KNOWN) for term in leaves(kernel))


def prior_draws(kernel: nn.Module, x: Tensor, origin: Tensor, dtype: torch.dtype) -> Tensor:
    """(n, DRAWS): at rows x (n, d), the same functions for the same ``origin`` (1, d), a row near the others."""
    return _Draws(dtype).of(kernel, Pairs(x.double(), origin.double()))


class _Draws:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._random = random_stream(0, "prior")

    def of(self, kernel: nn.Module, pairs: Pairs) -> Tensor:
        """Sums and products of independent draws have the sums and products of their covariances."""
        mapper = Mapper(pairs)
        parts = (self._of_leaf(term.leaf, mapper.through(term.transforms)) * term.scale**0.5 for term in terms(kernel))
        return sum(parts, start=pairs.x.new_zeros(()))

    def _of_leaf(self, leaf: nn.Module, pairs: Pairs) -> Tensor:
        x, one = pairs.x, pairs.x.new_ones(())
        if is_plain(leaf, Product):
            return math.prod((self.of(factor, pairs) for factor in leaf.kernels), start=one)
        if is_plain(leaf, Linear):
            return x @ self._normal(x.shape[1], x)
        if is_plain(leaf, Polynomial):
            lines = (
                x @ self._normal(x.shape[1], x) + self._normal(1, x) * float(leaf.offset) ** 0.5
                for _ in range(leaf.degree)
            )
            return math.prod(lines, start=one)
        waves = draw_fourier(leaf, pairs.z[0], _WAVES, False, int(self._random.integers(2**31)))
        return build_operator(waves.kernel, x, waves.centers, self._dtype).multiply(
            waves.expand(self._normal(_WAVES, x))
        )

    def _normal(self, count: int, like: Tensor) -> Tensor:
        return normal((count, DRAWS), self._random, like.device)
