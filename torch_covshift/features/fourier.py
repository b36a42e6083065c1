"""Random Fourier features."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import positive_integer
from ..kernels import RationalQuadratic
from ..kernels.base import is_plain, terms
from ..kernels.bases import Waves
from ..kernels.stationary import Radial, Stationary
from ..rows import Rows
from ..runtime.memory import require_memory
from ..runtime.randomness import random_stream
from ..runtime.threads import split
from ..state import saved_as
from .base import Basis, FeatureMap


@saved_as("RandomFourier")
class RandomFourier(FeatureMap):
    """phi(x) = sqrt(2 / m) (cos(w . x), sin(w . x)), for m / 2 frequencies w drawn from the kernel's spectrum.

    Args:
        kernel: RBF, Matern or rational quadratic, or a scaling or sum of these.
        num_features: m; default 1,000.
        orthogonal: whether frequencies are drawn in orthogonal sets, which keeps the mean and lowers the variance;
            default True.
        seed: of the frequencies; default 0.
        learn_kernel: whether the map follows the live kernel and passes it gradients; default False.
    """

    def __init__(
        self,
        kernel: nn.Module,
        num_features: int = 1000,
        orthogonal: bool = True,
        seed: int = 0,
        learn_kernel: bool = False,
    ) -> None:
        super().__init__(kernel, learn_kernel)
        stationary_terms(self.kernel)
        self.num_features, self.orthogonal, self.seed = positive_integer(num_features, "num_features"), orthogonal, seed

    def draw(self, kernel: nn.Module, rows: Rows, target: Tensor | None) -> Basis:
        return draw_fourier(kernel, rows.typical[0], self.num_features, self.orthogonal, self.seed)

    def follow(self, kernel: nn.Module, drawn: Basis) -> Basis:
        origin = drawn.kernel.get_buffer("origin")
        return draw_fourier(kernel, origin, self.num_features, self.orthogonal, self.seed)


def stationary_terms(kernel: nn.Module) -> list[tuple[Tensor | float, Stationary]]:
    """The kernel as a sum of scaled stationary kernels."""
    found: list[tuple[Tensor | float, Stationary]] = []
    for term in terms(kernel):
        if term.transforms or not (is_plain(term.leaf, Radial) or is_plain(term.leaf, RationalQuadratic)):
            name = "Warped" if term.transforms else type(term.leaf).__name__
            raise ValueError(
                f"the kernel {name} has no random features (RBF, Matern and RationalQuadratic do): "
                "use Nystrom, which takes any kernel"
            )
        found.append((term.scale, term.leaf))
    return found


def draw_fourier(kernel: nn.Module, origin: Tensor, count: int, orthogonal: bool, seed: int) -> Basis:
    """``count`` waves around ``origin`` (d,), differentiable in the kernel's scales and lengthscales."""
    parts = stationary_terms(kernel)
    random = random_stream(seed, "frequencies")
    width = len(origin)
    require_memory(40 * count * width, origin.device, f"{count:,} random features", "use fewer")
    if count < len(parts):
        raise ValueError(f"num_features must be at least {len(parts)}, one for each term of the kernel")
    waves, amplitudes = [], []
    for (scale, term), part in zip(parts, split(count, len(parts))):
        size = part.stop - part.start
        pairs = (size + 1) // 2
        draws = _normal_rows(pairs, width, orthogonal, random), term.spectral_scales(pairs, random)[:, None]
        directions, lengths = (torch.as_tensor(draw, device=origin.device) for draw in draws)
        # A random phase for each pair changes nothing in it, and keeps an odd feature out unbiased.
        phases = random.random((pairs, 1)).repeat(2, 0) + np.tile([[0.0], [0.25]], (pairs, 1))
        unit = (directions * lengths).repeat_interleave(2, 0)[:size]
        phase = torch.from_numpy(phases[:size]).to(origin.device)
        waves.append(torch.cat([unit * term.inverse_lengthscale(width).to(unit) / math.tau, phase], 1))
        amplitudes.append((torch.as_tensor(scale, device=unit.device).double() * 2 / size).sqrt().expand(size))
    return Basis(Waves(origin.detach().clone()), torch.cat(waves), torch.cat(amplitudes))


def _normal_rows(count: int, width: int, orthogonal: bool, random: np.random.Generator) -> np.ndarray:
    """Standard normal rows; if ``orthogonal``, each run of ``width`` of them is."""
    if not orthogonal:
        return random.standard_normal((count, width))
    run = min(count, width)
    q, r = np.linalg.qr(random.standard_normal((-(-count // run), width, run)))
    directions = (q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]).transpose(0, 2, 1).reshape(-1, width)
    return directions[:count] * np.sqrt(random.chisquare(width, (count, 1)))
