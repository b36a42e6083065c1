"""Kernels of r, the Euclidean distance over the lengthscale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import one_of
from ..state import saved_as
from ..state.logarithms import EXACT, LOG
from .base import Kernel, is_plain
from .pairs import LARGEST_EXPONENT, Block, Pairs

Lengthscale = float | Sequence[float] | np.ndarray | Tensor


@dataclass(frozen=True)
class Profile:
    """polynomial(s) * exp(-s), where s is the squared distance, or with ``root`` the distance.

    These few numbers describe RBF and the Materns, so a compiled backend implements the family once.
    """

    coefficients: tuple[float, ...]  # of the polynomial, from the constant upwards
    root: bool
    over_s: bool = False  # also divide by s, giving 0 at s = 0; only the slope of Matern 1/2 does

    def __call__(self, squared: Block, pairs: Pairs) -> Block:
        s = pairs.sqrt(squared) if self.root else squared
        if len(self.coefficients) > 1:  # the polynomial of a huge s would outweigh the floor under its exponential
            s = pairs.at_most(s, LARGEST_EXPONENT[s.dtype if isinstance(s, Tensor) else pairs.x.dtype])
            value = (-s).exp()
        else:
            value = pairs.exp_minus(s)
        if self.coefficients != (1.0,):
            polynomial: Block = self.coefficients[-1]
            for coefficient in self.coefficients[-2::-1]:
                polynomial = s * polynomial
                polynomial += coefficient
            value = value * polynomial
        return value * squared.sign() / s if self.over_s else value

    @property
    def slope(self) -> "Profile":
        """The derivative with respect to the squared distance."""
        polynomial = np.polynomial.Polynomial(self.coefficients)
        coefficients = [float(term) / (2 if self.root else 1) for term in (polynomial.deriv() - polynomial).coef]
        if self.root and coefficients[0] == 0:
            return Profile(tuple(coefficients[1:]), root=True)
        return Profile(tuple(coefficients), self.root, over_s=self.root)

    @property
    def smooth(self) -> bool:
        """Whether an error in a small squared distance moves the value no more than in proportion."""
        return not self.over_s and (not self.root or len(self.coefficients) > 1)


class Stationary(Kernel):
    """A kernel with one learnable lengthscale, or one per feature."""

    awaits_median = False  # whether a fit has yet to set the lengthscale from its rows

    def __init__(self, lengthscale: Lengthscale | str = 1.0) -> None:
        super().__init__()
        if isinstance(lengthscale, str):
            if lengthscale != "median":
                raise ValueError(f"lengthscale must be a number, one for each feature or 'median', not {lengthscale!r}")
            self.awaits_median = True
        self.add_positive("lengthscale", 1.0 if self.awaits_median else lengthscale, most_dimensions=1)

    @property
    def lengthscale(self) -> Tensor:
        """() or (d,), in float64."""
        return self._log_lengthscale().exp()

    def inverse_lengthscale(self, width: int) -> Tensor:
        logarithm = self._log_lengthscale()
        if logarithm.numel() not in (1, width):
            raise ValueError(f"lengthscale has {logarithm.numel()} values, but x has {width} features")
        return (-logarithm).exp()

    def spectral_scales(self, count: int, random: np.random.Generator) -> np.ndarray | Tensor:
        """Draws of t such that t times a standard normal vector is a frequency of the kernel at lengthscale 1."""
        raise NotImplementedError

    def _log_lengthscale(self) -> Tensor:
        if self.awaits_median:
            raise ValueError(
                'a fit sets the lengthscale "median" in its own copy of the kernel, model.solution.kernel. '
                "For any other use, give the kernel the number kernels.median_distance(x)"
            )
        return self.logarithm("lengthscale")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Takes any number of lengthscales."""
        log_key, exact_key = LOG + "lengthscale", EXACT + "lengthscale"
        saved, own = state_dict.get(prefix + log_key), self._parameters.get(log_key)
        if isinstance(saved, Tensor) and own is not None and saved.numel() != own.numel():
            shape = state_dict.get(prefix + exact_key, saved).shape
            if exact_key in self._buffers:
                self._buffers[exact_key] = own.new_zeros(shape, dtype=torch.float64)
            own.data = own.new_zeros(saved.numel() if exact_key in self._buffers else shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        if self.awaits_median:
            return "lengthscale='median'"
        return f"lengthscale={np.array2string(self.lengthscale.detach().cpu().numpy(), precision=3)}"


class Radial(Stationary):
    """profile(|rate * (x - z) / lengthscale|^2)."""

    profile: Profile
    rate: float

    def scale(self, width: int) -> Tensor:
        """() or (d,): the factor on x - z under which the profile takes the squared distance.

        Args:
            width: d, the number of features.
        """
        return self.rate * self.inverse_lengthscale(width)

    def formula(self, pairs: Pairs) -> Block:
        return pairs.radial(self.profile, self.scale(pairs.x.shape[-1]))

    def is_surely_finite(self, width: int) -> bool:
        return is_plain(self, Radial) and math.isfinite(self.inverse_lengthscale(width).detach().sum())


@saved_as("RBF")
class RBF(Radial):
    """exp(-r^2 / 2), where r is the distance over the lengthscale.

    Args:
        lengthscale: positive and learnable: one number, one for each feature (d,), or "median" for each fit to take the
            `median_distance` of its rows; default 1.
    """

    profile = Profile((1.0,), root=False)
    rate = math.sqrt(0.5)

    def spectral_scales(self, count: int, random: np.random.Generator) -> np.ndarray:
        return np.ones(count)


@saved_as("Matern")
class Matern(Radial):
    """exp(-s), (1 + s) exp(-s) or (1 + s + s^2 / 3) exp(-s) for nu = 1/2, 3/2 or 5/2, with s = sqrt(2 nu) r.

    Args:
        nu: the smoothness: 0.5, 1.5 or 2.5; default 1.5.
        lengthscale: as in `RBF`; default 1.
    """

    def __init__(self, nu: float = 1.5, lengthscale: Lengthscale | str = 1.0) -> None:
        super().__init__(lengthscale)
        one_of(nu, "nu", (0.5, 1.5, 2.5))
        self.nu = float(nu)

    @property
    def profile(self) -> Profile:  # type: ignore[override]
        return Profile((1.0, 1.0, 1 / 3)[: math.ceil(self.nu)], root=True)

    @property
    def rate(self) -> float:  # type: ignore[override]
        return math.sqrt(2 * self.nu)

    def spectral_scales(self, count: int, random: np.random.Generator) -> np.ndarray:
        return random.gamma(self.nu, 1 / self.nu, count) ** -0.5

    def extra_repr(self) -> str:
        return f"nu={self.nu}, {super().extra_repr()}"


@saved_as("RationalQuadratic")
class RationalQuadratic(Stationary):
    """(1 + r^2 / (2 alpha))^-alpha.

    Args:
        lengthscale: as in `RBF`; default 1.
        alpha: one positive, learnable number; default 1. A large one gives `RBF`.
    """

    def __init__(self, lengthscale: Lengthscale | str = 1.0, alpha: float | Tensor = 1.0) -> None:
        super().__init__(lengthscale)
        self.add_positive("alpha", alpha)

    @property
    def alpha(self) -> Tensor:
        """One number, in float64."""
        return self.logarithm("alpha").exp()

    def formula(self, pairs: Pairs) -> Block:
        scale = self.inverse_lengthscale(pairs.x.shape[-1]) * (2 * self.alpha).rsqrt()
        squared = pairs.squared_distance(scale)
        if isinstance(squared, Tensor):  # an overflow would make the gradient in alpha NaN
            squared = pairs.at_most(squared, torch.finfo(squared.dtype).max)
        # Not a power, which KeOps takes in single precision.
        return pairs.exp_minus((squared + 1).log() * pairs.constant(self.alpha))

    def spectral_scales(self, count: int, random: np.random.Generator) -> Tensor:
        from scipy.special import gammaincinv

        # Quantiles of the gamma distribution, which unlike its usual draws are smooth in alpha.
        alphas = float(self.alpha.detach()) * np.exp([[-1e-5], [0.0], [1e-5]])
        scales = np.sqrt(gammaincinv(alphas, random.random(count)) / alphas)
        logarithm = self.logarithm("alpha")
        below, middle, above = torch.from_numpy(scales).to(logarithm.device)
        return middle + (above - below) / 2e-5 * (logarithm - logarithm.detach())
