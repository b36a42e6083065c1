"""Kernels for signals that repeat."""

import functools
import math
import operator

import torch
from torch import Tensor

from ..state import saved_as
from .base import Kernel, Warped
from .pairs import Block, OwnPrecision, Pairs
from .positive import PositiveArguments
from .stationary import RBF, Lengthscale


def on_circle(turns: Tensor) -> Tensor:
    """(..., d) to (..., 2 d): the cosines and then the sines of 2 pi turns."""
    angles = math.tau * turns.frac()
    return torch.cat([angles.cos(), angles.sin()], -1)


@saved_as("Circle")
class Circle(PositiveArguments, OwnPrecision):
    """Wraps each feature around a circle of radius 1 / lengthscale, once in each period."""

    def __init__(self, period: Lengthscale, lengthscale: Lengthscale) -> None:
        super().__init__()
        self.add_positive("period", period, most_dimensions=1)
        self.add_positive("lengthscale", lengthscale, most_dimensions=1)

    def forward(self, x: Tensor) -> Tensor:
        period, lengthscale = (self.logarithm(name).to(x.device).exp() for name in ("period", "lengthscale"))
        for name, value in (("period", period), ("lengthscale", lengthscale)):
            if value.numel() not in (1, x.shape[-1]):
                raise ValueError(f"{name} has {value.numel()} values, but x has {x.shape[-1]} features")
        return (on_circle(x.double() / period) / lengthscale.expand(x.shape[-1]).repeat(2)).to(x.dtype)


@saved_as("UnitRBF")
class UnitRBF(RBF):
    """An `RBF` whose lengthscale stays 1."""

    def __init__(self) -> None:
        Kernel.__init__(self)
        self.register_buffer("log_lengthscale", torch.zeros((), dtype=torch.float64, device="cpu"))


@saved_as("Periodic")
class Periodic(Warped):
    """exp(-2 sum_j sin^2(pi (x_j - z_j) / period_j) / lengthscale_j^2).

    That is an `RBF` on features wrapped around circles, so it has all of that kernel's backends.

    Args:
        period: in the units of x; one number or one per feature, default 1.
        lengthscale: without units, where a smaller one allows more detail within a period; likewise, default 1.
    """

    def __init__(self, period: Lengthscale = 1.0, lengthscale: Lengthscale = 1.0) -> None:
        super().__init__(UnitRBF(), Circle(period, lengthscale))

    @property
    def period(self) -> Tensor:
        """() or (d,), in float64."""
        return self.transform.logarithm("period").exp()  # type: ignore[operator]

    @property
    def lengthscale(self) -> Tensor:
        """() or (d,), in float64."""
        return self.transform.logarithm("lengthscale").exp()  # type: ignore[operator]


@saved_as("SpectralMixture")
class SpectralMixture(Kernel):
    """prod_j sum_q weight_q exp(-2 pi^2 scale_qj^2 t_j^2) cos(2 pi mean_qj t_j), with t = x - z, as in GPyTorch.

    Each feature's spectrum is a mixture of Q normal densities. All three arguments are positive and learnable.

    Args:
        weights: (Q,), one for each density.
        means: their frequencies, in cycles per unit of x; (Q,), or (Q, d) for one per feature.
        scales: their standard deviations, in the same units and shape.
    """

    def __init__(self, weights: Lengthscale, means: Lengthscale, scales: Lengthscale) -> None:
        super().__init__()
        self.add_positive("weights", weights, most_dimensions=1)
        for name, value in (("means", means), ("scales", scales)):
            self.add_positive(name, value, most_dimensions=2)
            shape, count = getattr(self, f"log_{name}").shape, self.log_weights.numel()
            if count > 1 and shape[:1] != (count,):
                raise ValueError(f"{name} must have a row for each of the {count} weights, not shape {tuple(shape)}")

    def components(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights (Q,), the means (d, Q), and the factors (d, Q) on t under which each envelope is exp(-t^2)."""
        weights = self.logarithm("weights").exp().reshape(-1)
        means, scales = (self.logarithm(name).exp().reshape(len(weights), -1).T for name in ("means", "scales"))
        if len(means) not in (1, width) or len(scales) not in (1, width):
            raise ValueError(f"means and scales are for {max(len(means), len(scales))} features, but x has {width}")
        return weights, means.expand(width, -1), math.sqrt(2) * math.pi * scales.expand(width, -1)

    def formula(self, pairs: Pairs) -> Block:
        weights, means, rates = self.components(pairs.x.shape[-1])

        def mixture(feature: int) -> Block:
            column = pairs.mapped(lambda rows: rows[:, feature : feature + 1])
            parts = [
                column.radial(RBF.profile, rate) * column.mapped(functools.partial(wave, weight, mean)).inner_product()
                for weight, mean, rate in zip(weights, means[feature], rates[feature])
            ]
            return functools.reduce(operator.add, parts)

        return functools.reduce(operator.mul, [mixture(feature) for feature in range(len(means))])


def wave(weight: Tensor, frequency: Tensor, x: Tensor) -> Tensor:
    """(n, 1) to (n, 2): rows whose inner products are weight cos(2 pi frequency (x - z))."""
    return (weight.to(x.device).sqrt() * on_circle(x.double() * frequency.to(x.device))).to(x.dtype)
