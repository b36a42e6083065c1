"""Kernels with truths of unit norm.

Under a decaying spectrum the truth spreads its norm evenly over octaves, so that its bias follows the bound at every
penalty. A smoother truth would converge faster than the minimax rate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_covshift import kernels, theory

from .sweeps import Function


class Instance(NamedTuple):
    kernel: nn.Module
    truth: Function
    spectrum: dict[str, float]  # the rank or the smoothness, as the rates take it

    @property
    def power(self) -> float:
        """The error is predicted to follow (B / n)^power."""
        return math.log2(theory.minimax_rate(1, 2, **self.spectrum) / theory.minimax_rate(1, **self.spectrum))


def finite_rank(rank: int) -> Instance:
    return Instance(kernels.Mercer([1.0] * rank), lambda x: x.sum(1) / rank**0.5, {"rank": rank})


def decaying(smoothness: float, terms: int) -> Instance:
    eigenvalues = torch.from_numpy(theory.PolynomialDecay(smoothness).eigenvalues(terms))
    shares = 1 / torch.arange(1.0, terms + 1, dtype=torch.float64)
    coefficients = (eigenvalues * shares / shares.sum()).sqrt()
    return Instance(kernels.Mercer(eigenvalues), lambda x: x @ coefficients.to(x), {"smoothness": smoothness})


def rough_wave(x: Tensor) -> Tensor:
    """Sines over eight octaves. The integral of its squared slope over [0, 1] is 1."""
    frequencies = math.pi * 2 ** torch.arange(8, dtype=x.dtype, device=x.device)
    return torch.sin(x * frequencies) @ (0.5 / frequencies)


SOBOLEV = Instance(kernels.Sobolev(), rough_wave, {"smoothness": 1})
