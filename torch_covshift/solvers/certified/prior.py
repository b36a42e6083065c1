"""Random functions whose covariance is about the kernel. What centres miss of them, they miss of the kernel."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ...features.base import Basis
from ...kernels import Linear, Polynomial, Product, RationalQuadratic
from ...kernels.base import is_plain, terms
from ...kernels.bases import Waves
from ...kernels.pairs import Pairs
from ...kernels.stationary import Radial, Stationary
from ...kernels.tree import Mapper, leaves
from ...operators import build_operator
from ...runtime.randomness import normal, random_stream

DRAWS = 8  # their mean square gives a variance to about a half, which is ample for drawing rows
_WAVES = 2048
_STRETCHES = 1.0, 1.4, 1.9, 2.6  # of the frequencies: what centres miss lies beyond the highest of so many plain draws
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
        waves = self._waves(cast(Stationary, leaf), pairs.z[0])
        return build_operator(waves.kernel, x, waves.centers, self._dtype).multiply(
            waves.expand(self._normal(_WAVES, x))
        )

    def _waves(self, leaf: Stationary, origin: Tensor) -> Basis:
        """Random features, of which many have a rare high frequency, and an amplitude that makes up for that."""
        random, width, stretches = self._random, len(origin), np.array(_STRETCHES)
        normals = random.standard_normal((_WAVES, width)) * np.resize(stretches, (_WAVES, 1))
        squares = np.square(normals).sum(1, keepdims=True)
        log_densities = torch.from_numpy(-width * np.log(stretches) - squares / (2 * stretches**2))
        weights = len(stretches) * log_densities.softmax(1)[:, 0]  # the normal density over that of the mixture
        draws = normals, leaf.spectral_scales(_WAVES, random)[:, None], random.random((_WAVES, 1)), weights
        directions, lengths, phases, weights = (torch.as_tensor(draw, device=origin.device) for draw in draws)
        turns = directions * lengths * leaf.inverse_lengthscale(width).to(origin) / math.tau
        return Basis(Waves(origin), torch.cat([turns, phases], 1), (2 * weights / _WAVES).sqrt())

    def _normal(self, count: int, like: Tensor) -> Tensor:
        return normal((count, DRAWS), self._random, like.device)
