"""The Gaussian process behind `learn_kernel`: its likelihood, and that likelihood's gradient, on blocks of rows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.base import check_kernel
from ..kernels.pairs import diagonal
from ..linalg.cholesky import factor_with_jitter
from ..preprocessing.scaling import standardise
from ..state import saved_as
from .block_kernel import BlockKernel

PRIOR_WIDTH = 1.25  # the standard deviation of every parameter around its start

_FIRST_NOISE = 0.1  # of the labels' variance
_LEAST_NOISE = 1e-4
# A step in the noise's or the groups' parameter goes this many times as far as one in a lengthscale's logarithm.
_NOISE_PACE, _GROUP_PACE = 1.5, 2.0
_SLOPE_PACE = 1.2  # the same for all the noise's slopes together
_JITTERS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)  # the least that outweighs the rounding of float32 is used
_TYPICAL_ROWS = 1000  # for the size of the kernel's values
_LOG_AMPLITUDES = (-8, 8, 161)  # the ends and the size of the grid on which the best is found
_COARSE_LOG_AMPLITUDES = (-5.25, 4.5, 14)  # likewise, where each point costs a factorisation


@saved_as("NoiseModel")
@dataclass(frozen=True)
class NoiseModel:
    """The noise variance relative to its typical value: exp(slopes . clamp((x - centre) * gain, -3, 3))."""

    centre: Tensor
    gain: Tensor
    slopes: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (((x - self.centre) * self.gain).clamp(-3, 3) @ self.slopes).clamp(-4, 4).exp()


class Observations(NamedTuple):
    """Rows (n, ...), or blocks of them (blocks, rows, ...) that are taken as independent."""

    x: Tensor
    y: Tensor  # standardised, with the outputs last
    precisions: Tensor  # at most 1; they divide the noise variance
    groups: Tensor | None
    variances: Tensor | None = None  # of the noise, if they are known; y is then in units of the typical noise

    def take(self, index: Tensor | slice) -> "Observations":
        return Observations(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]


class Level(NamedTuple):
    """An amplitude and a noise level, as the process's parameters, and how well they explain some blocks."""

    log_amplitude: float
    log_noise: float
    log_likelihood: float  # summed over the rows, and averaged over the outputs

    @property
    def score(self) -> float:
        return self.log_likelihood + _log_prior(self.log_amplitude, self.log_noise)


class Process(nn.Module):
    """Labels with covariance amplitude K + 1 + noise, where rows of one group have a share of their noise in common."""

    def __init__(
        self, kernel: nn.Module, x: Tensor, uneven_noise: bool, grouped: bool, known_noise: bool = False
    ) -> None:
        super().__init__()
        check_kernel(kernel, x)
        with torch.no_grad():
            self.size = float(diagonal(kernel, x[:_TYPICAL_ROWS]).mean()) or 1.0
        self.kernel = kernel
        self.scaling = standardise(x)
        self.log_amplitude = nn.Parameter(x.new_zeros(()))
        self.first_noise = 1.0 if known_noise else _FIRST_NOISE
        self.log_noise = nn.Parameter(x.new_zeros(()), requires_grad=not known_noise)
        self.slopes = nn.Parameter(x.new_zeros(x.shape[1]), requires_grad=uneven_noise)
        self.group_odds = nn.Parameter(x.new_zeros(()), requires_grad=grouped)

    def amplitude(self) -> Tensor:
        return self.log_amplitude.exp() / self.size

    def noise_level(self) -> Tensor:
        return self.first_noise * (_NOISE_PACE * self.log_noise).exp() + _LEAST_NOISE

    def group_share(self) -> Tensor:
        return (_GROUP_PACE * self.group_odds).sigmoid()

    def noise(self) -> NoiseModel:
        slopes = self.slopes * (_SLOPE_PACE / math.sqrt(len(self.slopes)))
        return NoiseModel(self.scaling.centre, self.scaling.gain, slopes)

    def surrogate(self, blocks: Observations) -> Tensor:
        """A number with the gradient of the negative log likelihood: <C^-1 - a a', dC> / 2, for a = C^-1 y."""
        signal, amplitude = BlockKernel(self.kernel, blocks.x), self.amplitude()
        own, common = self._noise_parts(blocks, self.noise_level())
        with torch.no_grad():
            inverse = self._inverse(blocks, signal.total(amplitude), own, common)
            dual = inverse @ blocks.y.float()
            slope = inverse.baddbmm_(dual, dual.mT, beta=0.5, alpha=-0.5 / blocks.y.shape[-1])
        total = amplitude * signal.inner_product(slope) + (slope.diagonal(0, 1, 2) * own).sum()
        if common is not None:
            total = total + (common.mT @ (slope * _same_group(blocks)) @ common).sum()
        return total

    @torch.no_grad()
    def residuals(self, blocks: Observations) -> Tensor:
        """(blocks, rows, k): each label less its prediction from the other rows of its block."""
        parts = self._noise_parts(blocks, self.noise_level())
        inverse = self._inverse(blocks, BlockKernel(self.kernel, blocks.x).total(self.amplitude()), *parts)
        return inverse @ blocks.y.float() / inverse.diagonal(0, 1, 2)[..., None]

    @torch.no_grad()
    def level(self, blocks: Observations) -> Level:
        """The present amplitude and noise level."""
        likelihood = self._log_likelihoods(blocks, self.noise_to_signal()[None], self.log_amplitude[None])
        return Level(*torch.stack([self.log_amplitude, self.log_noise, likelihood[0, 0]]).tolist())

    @torch.no_grad()
    def best_level(self, blocks: Observations, ratios: list[float]) -> Level:
        """The best amplitude and noise level for the kernel as it is, among these ratios of noise to signal."""
        tried = blocks.x.new_tensor(ratios)
        log_amplitudes = torch.linspace(*_LOG_AMPLITUDES, dtype=tried.dtype, device=tried.device)
        likelihoods = self._log_likelihoods(blocks, tried, log_amplitudes)
        log_noises = ((tried[:, None] * log_amplitudes.exp() - _LEAST_NOISE) / _FIRST_NOISE).log() / _NOISE_PACE
        best = (likelihoods + _log_prior(log_amplitudes, log_noises)).nan_to_num(-math.inf).flatten().argmax(0, True)
        table = torch.stack([log_amplitudes.expand_as(log_noises), log_noises, likelihoods])
        return Level(*table.flatten(1)[:, best].flatten().tolist())

    @torch.no_grad()
    def best_amplitude(self, blocks: Observations) -> Level:
        """The best amplitude, on a coarse grid, for the kernel and the noise as they are."""
        logs = torch.linspace(*_COARSE_LOG_AMPLITUDES, dtype=blocks.x.dtype, device=blocks.x.device)
        likelihoods = self._log_likelihoods(blocks, self.noise_level() / logs.exp(), logs).diagonal()
        best = (likelihoods + _log_prior(logs, 0.0)).nan_to_num(-math.inf).argmax()
        return Level(*torch.stack([logs[best], self.log_noise, likelihoods[best]]).tolist())

    @torch.no_grad()
    def set_level(self, level: Level) -> None:
        self.log_amplitude.fill_(level.log_amplitude)
        self.log_noise.fill_(level.log_noise)

    def noise_to_signal(self) -> Tensor:
        return self.noise_level() / self.log_amplitude.exp()

    def _noise_parts(self, blocks: Observations, level: Tensor | float) -> tuple[Tensor, Tensor | None]:
        """The variance (blocks, rows) of each row's own noise, and the deviation (blocks, rows, 1) of its group's."""
        variances = level * self.noise()(blocks.x) * (1.0 if blocks.variances is None else blocks.variances)
        if blocks.groups is None:
            return variances / blocks.precisions, None
        common = variances * self.group_share()
        return (variances - common) / blocks.precisions, common.sqrt().float()[..., None]

    def _inverse(self, blocks: Observations, signal: Tensor, own: Tensor, common: Tensor | None) -> Tensor:
        covariance = _with_noise(signal.add_(1), blocks, own, common)
        return torch.cholesky_inverse(factor_with_jitter(covariance, _JITTERS)).mT

    def _log_likelihoods(self, blocks: Observations, ratios: Tensor, log_amplitudes: Tensor) -> Tensor:
        """(r, a) for C = amplitude (K + ratio N) + 1: one factor for each ratio serves all amplitudes."""
        signal = BlockKernel(self.kernel, blocks.x).total(1.0).double() / self.size
        noise = _with_noise(torch.zeros_like(signal), blocks, *self._noise_parts(blocks, 1.0))
        factors = factor_with_jitter(torch.addcmul(signal, ratios[:, None, None, None], noise), (0.0, *_JITTERS))
        sides = torch.cat([torch.ones_like(blocks.y[..., :1]), blocks.y], -1)
        solved = torch.linalg.solve_triangular(factors, sides, upper=False)
        ones, labels = solved[..., :1], solved[..., 1:]
        # The constant term enters by the Sherman-Morrison formula. Each of these is (r, blocks, 1).
        mass = ones.square().sum(2)
        square = labels.square().sum(2).mean(2, keepdim=True)
        along = (ones * labels).sum(2).square().mean(2, keepdim=True)
        amplitudes, count = log_amplitudes.exp(), signal.shape[-1]
        log_determinant = 2 * factors.diagonal(0, 2, 3).log().sum(2, keepdim=True) + (mass / amplitudes).log1p()
        misfit = (square - along / (amplitudes + mass)) / amplitudes
        return -(misfit + log_determinant + count * (log_amplitudes + math.log(2 * math.pi))).sum(1) / 2


def _log_prior(log_amplitude: Any, log_noise: Any) -> Any:
    return -(log_amplitude**2 + log_noise**2) / (2 * PRIOR_WIDTH**2)


def _same_group(blocks: Observations) -> Tensor:
    assert blocks.groups is not None
    return blocks.groups[..., None] == blocks.groups[:, None]


def _with_noise(covariance: Tensor, blocks: Observations, own: Tensor, common: Tensor | None) -> Tensor:
    covariance.diagonal(0, 1, 2).add_(own)
    return covariance if common is None else covariance.addcmul_(common * _same_group(blocks), common.mT)
