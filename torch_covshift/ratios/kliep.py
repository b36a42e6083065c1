"""The Kullback-Leibler importance estimation procedure (Sugiyama et al., 2007)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..linalg.blas import gram
from ..runtime.process import serial_blas
from ..state import saved_as
from .expansion import Folded, KernelRatio
from .samples import FOLDS

_GAP = 1e-4  # to the largest mean log likelihood
_MOST_STEPS = 100


@saved_as("KLIEP")
class KLIEP(KernelRatio):
    """r = c . b, where c >= 0 maximises the target's mean of log r, given that the source's mean of r is 1.

    b holds 1 and Gaussians on target rows.

    Args:
        lengthscale: in standard deviations of the features; by default chosen by cross-validation.
        num_centers: the number of Gaussians; default 100.
        seed: one seed gives one fit; default 0.
    """

    penalties = (math.inf, 0.0)  # the constant 1, or the plain maximum
    tuning_rows = 4_000

    def __init__(self, *, lengthscale: float | None = None, num_centers: int = 100, seed: int = 0) -> None:
        super().__init__(lengthscale, None, num_centers, seed)
        self.penalty = None if lengthscale is None else 0.0

    def solve(self, source: Folded, target: Folded, penalties: Sequence[float]) -> Tensor:
        # A function that misses every source row could otherwise take any coefficient for free.
        masses = source.moments().clamp_min(1 / len(source.fold))
        shares = torch.full_like(masses, 1 / masses.shape[1])
        for number in reversed(range(FOLDS + 1)):
            kept = slice(None) if number == FOLDS else (target.fold != number).nonzero()[:, 0]
            shares[number] = mixture_shares(target.columns[kept] / masses[number], target.weights[kept], shares[-1])
        constant = torch.zeros_like(shares)
        constant[:, 0] = 1
        return torch.stack([constant if penalty else shares / masses for penalty in penalties], 2)

    def losses(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return source, -target.log()


def mixture_shares(densities: Tensor, weights: Tensor, start: Tensor) -> Tensor:
    """The shares s (k,) that maximise the weighted mean of log(densities @ s), by Newton steps that keep s >= 0.

    Adding sum(s) to the loss makes the best s sum to 1 by itself (Kim, Carbonetto, Stephens and Anitescu, 2020).
    """
    shares = start
    mass = weights / weights.sum()
    lengths = 0.999 * 0.5 ** torch.arange(8, dtype=start.dtype, device=start.device)
    for _ in range(_MOST_STEPS):
        shares = shares * ((mass / (densities @ shares)) @ densities)  # EM, which cannot lose
        relative = densities / (densities @ shares)[:, None]
        pull = mass @ relative
        if pull.max() < 1 + _GAP:  # by concavity this bounds what is left to gain
            break
        goal = _nonnegative_minimum(gram(relative.mul_(mass.sqrt()[:, None]).T), 2 * pull - 1)
        trials = torch.lerp(shares, goal, lengths[:, None])
        shares = trials[(trials.sum(1) - (trials @ densities.T).log() @ mass).argmin()]
    return shares / shares.sum()


def _nonnegative_minimum(hessian: Tensor, linear: Tensor) -> Tensor:
    """The s >= 0 that minimises s' hessian s / 2 - linear' s."""
    from scipy.optimize import nnls

    scale = hessian.diagonal().clamp_min(1e-12).rsqrt()
    matrix = hessian * scale * scale[:, None]
    matrix.diagonal().add_(1e-9)
    lower = torch.linalg.cholesky(matrix)
    rhs = torch.linalg.solve_triangular(lower, (linear * scale)[:, None], upper=False)[:, 0]
    with serial_blas():
        solution, _ = nnls(lower.T.cpu().numpy(), rhs.cpu().numpy(), maxiter=100 * len(rhs))
    return torch.from_numpy(solution).to(scale.device) * scale
