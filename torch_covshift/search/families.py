"""The kernels to learn: three that err in different ways on tables, or the user's own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels import RBF, Linear, Matern, Polynomial, Product, RationalQuadratic, Scaled, Sum, Warped
from ..kernels.base import own_copy
from ..kernels.stationary import Stationary
from ..kernels.transforms import Metric, MonotoneWarp, Ramps, Rescale

_MOST_RAMPS = 256  # each is a column that is held for every row
_MOST_MIXED_FEATURES = 64  # a full metric has the square of this many parameters
_UNITLESS = (RBF, Matern, RationalQuadratic, Linear, Polynomial, Scaled, Sum, Product, nn.ModuleList)


@dataclass(frozen=True)
class Family:
    name: str
    kernel: nn.Module
    root: bool = False  # whether it is fitted to the square root of the labels


def default_families(x: Tensor) -> list[Family]:
    """Starting kernels for standardised rows (n, d). Each warps the features and adds a linear trend."""
    width = x.shape[1]
    reach, gain = 1.35 * math.sqrt(width), math.exp(-1) / math.sqrt(width)

    def with_trend(kernel: nn.Module, *transforms: nn.Module, trend: float = 0.35) -> nn.Module:
        warped = Warped(kernel, nn.Sequential(MonotoneWarp(x), *transforms))
        return (warped + Warped(Linear(), Rescale(x, trend * gain))).to(x.device)

    def matern(nu: float, lengthscale: float) -> Matern:
        return Matern(nu, [lengthscale] * width)

    def two_scales(lengthscale: float) -> nn.Module:
        return 0.6 * matern(1.5, lengthscale) + 0.08 * matern(1.5, lengthscale / math.e)

    def metric() -> nn.Module:
        return Metric(x, reach) if width <= _MOST_MIXED_FEATURES else Rescale(x, 1 / reach)

    curves = Warped(Linear(), Ramps(x, max(1, min(12, _MOST_RAMPS // width)), 2.5 * gain))
    return [
        Family("two-scale Matern 3/2, learned metric", with_trend(two_scales(1.0), metric())),
        Family("Matern 1/2, learned metric", with_trend(0.6 * matern(0.5, 1.0), metric(), trend=1.0)),
        Family(
            "two-scale Matern 3/2 and additive curves, on root labels", with_trend(two_scales(reach)) + curves, True
        ),
    ]


def has_units(kernel: nn.Module) -> bool:
    """Whether the kernel may depend on the features' own units and origin, which scaling would then falsify."""
    frozen = any(not parameter.requires_grad for parameter in kernel.parameters())
    return frozen or any(type(module) not in _UNITLESS for module in kernel.modules())


def own_family(kernel: nn.Module, x: Tensor) -> Family:
    """A copy of the user's kernel. On standardised rows its lengthscales start afresh, one per feature."""
    name = type(kernel).__name__
    kernel = own_copy(kernel).to(x.device)
    if not has_units(kernel):
        stationary = [module for module in kernel.modules() if isinstance(module, Stationary)]
        longest = max((float(module.log_lengthscale.detach().mean()) for module in stationary), default=0.0)
        for module in stationary:
            given = module.log_lengthscale.detach().mean() - longest  # terms keep the ratios between them
            start = given + math.log(x.shape[1]) / 2 + x.new_zeros(x.shape[1], dtype=torch.float64)
            module.log_lengthscale = nn.Parameter(start)
    return Family(name, kernel)
