"""Kernel parameters, the penalty and the noise level, by maximising a Gaussian process's marginal likelihood."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, as_labels, positive_integer
from ..kernels.base import as_kernel, check_kernel, is_plain
from ..kernels.pairs import Block, Pairs, diagonal, distance_factors
from ..kernels.stationary import Profile, Radial
from ..preprocessing.labels import label_link
from ..preprocessing.scaling import standardise
from ..runtime.precision import full_precision
from ..runtime.randomness import random_stream, shuffled
from ..state import frozen_copy, saved_as

_BLOCK_ROWS = 340  # three such blocks learn as well as one of 1,000 rows, at a third of the cost
_STEP_ROWS = 3 * _BLOCK_ROWS
_MOST_ROWS = 50_000
_PRIOR_WIDTH = 1.25  # the standard deviation of every parameter around its start
_LEARNING_RATE = 0.2
_WEAK_GRADIENT = 2.0  # nats per unit: parameters with less evidence than this move slowly, which curbs overfitting
_LEAST_NOISE = 1e-4  # of the labels' variance


@saved_as("NoiseModel")
@dataclass(frozen=True)
class NoiseModel:
    """The noise variance relative to its typical value: exp(slopes . clamp((x - centre) * gain, -3, 3))."""

    centre: Tensor
    gain: Tensor
    slopes: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (((x - self.centre) * self.gain).clamp(-3, 3) @ self.slopes).clamp(-4, 4).exp()


@dataclass(frozen=True)
class LearnedKernel:
    """``KernelRidge(kernel, penalty).fit(x, y, weights=1 / noise(x))`` is the process's posterior mean."""

    kernel: nn.Module
    penalty: float
    noise: NoiseModel


@full_precision()
@torch.inference_mode(False)
def learn_kernel(
    kernel: nn.Module, x: Data, y: Data, *, uneven_noise: bool = False, steps: int | None = None, seed: int = 0
) -> LearnedKernel:
    """Minimise y' C^-1 y / 2 + log det C / 2 + a Gaussian prior around the start, for C = a K + noise + 1.

    x is (n, d) and y is (n,) or (n, k). Every parameter that requires a gradient is learned, on a copy. Each step
    sees a few blocks of nearby rows, taken as independent, so its cost does not grow with n.
    """
    x = as_features(x).detach()
    y = as_labels(y, x).detach()
    if len(x) < 2:
        raise ValueError(f"x needs at least 2 rows, not {len(x)}")
    if steps is None:
        steps = round(30 * (1 + max(0, math.log10(min(len(x), _MOST_ROWS) / _STEP_ROWS))))
    random, count = random_stream(seed, "kernel learning"), len(x)
    kept = shuffled(count, random, x.device)[:_MOST_ROWS]
    x, y = x[kept].double(), y.reshape(count, -1)[kept]
    x, y = _without_copies(x, y)
    process = _Process(copy.deepcopy(as_kernel(kernel)).to(x.device).eval(), x, uneven_noise)
    _descend(process, x, label_link(y)(y), positive_integer(steps, "steps"), random)
    with torch.no_grad():
        penalty = float(process.noise_level() / process.amplitude()) / count
        return LearnedKernel(frozen_copy(process.kernel, x.device), penalty, process.noise())


def _without_copies(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Rows repeated with their labels would pass for proof that there is no noise."""
    rows = torch.cat([x, y], 1).unique(dim=0)
    return rows[:, : x.shape[1]], rows[:, x.shape[1] :]


class _Process(nn.Module):
    """The covariance of standardised labels."""

    def __init__(self, kernel: nn.Module, x: Tensor, uneven_noise: bool) -> None:
        super().__init__()
        check_kernel(kernel, x)
        with torch.no_grad():
            self.size = float(diagonal(kernel, x[:_STEP_ROWS]).mean()) or 1.0
        self.kernel, self.scaling = kernel, standardise(x)
        self.log_amplitude, self.log_noise = nn.Parameter(x.new_zeros(())), nn.Parameter(x.new_zeros(()))
        self.slopes = nn.Parameter(x.new_zeros(x.shape[1]), requires_grad=uneven_noise)

    def amplitude(self) -> Tensor:
        return self.log_amplitude.exp() / self.size

    def noise_level(self) -> Tensor:
        return 0.1 * (1.5 * self.log_noise).exp() + _LEAST_NOISE

    def noise(self) -> NoiseModel:
        return NoiseModel(self.scaling.centre, self.scaling.gain, self.slopes * (1.2 / len(self.slopes) ** 0.5))

    def surrogate(self, x: Tensor, y: Tensor) -> Tensor:
        """A number with the gradient of the negative log likelihood, which is <C^-1 - a a', dC> / 2 for a = C^-1 y."""
        signal, amplitude = _LearningPairs(x, x).evaluate(self.kernel), self.amplitude()
        noise = self.noise_level() * self.noise()(x)
        with torch.no_grad():
            covariance = (signal * amplitude).add_(1)
            covariance.diagonal().add_(noise)
            inverse = _inverse(covariance)
            dual = inverse @ y.float()
            slope = inverse.addmm_(dual, dual.T, beta=0.5, alpha=-0.5 / y.shape[1])
        return amplitude * (slope.flatten() @ signal.flatten()) + slope.diagonal().double() @ noise


def _inverse(covariance: Tensor) -> Tensor:
    """With the least jitter that outweighs the rounding of float32, which is ample for a gradient."""
    for jitter in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2):
        covariance.diagonal().mul_(1 + jitter)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        if not failed:
            return torch.cholesky_inverse(factor).T
    raise ValueError("kernel is not finite and positive semi-definite on x")


def _descend(process: _Process, x: Tensor, y: Tensor, steps: int, random: np.random.Generator) -> None:
    """Adam with a short memory. It is written out because loading torch.optim takes as long as a small fit."""
    parameters = [parameter for parameter in process.parameters() if parameter.requires_grad]
    starts = [parameter.detach().clone() for parameter in parameters]
    means, squares = ([torch.zeros_like(start) for start in starts] for _ in range(2))
    for step in range(1, steps + 1):
        blocks = _blocks(process.kernel, x, random)
        with torch.enable_grad():
            loss = torch.stack([process.surrogate(x[rows], y[rows]) for rows in blocks]).sum()
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        prior = sum(map(len, blocks)) / len(x) / _PRIOR_WIDTH**2
        rate = _LEARNING_RATE * min(1, 2 * (steps + 1 - step) / steps) * math.sqrt(1 - 0.9**step) / (1 - 0.7**step)
        for parameter, start, gradient, mean, square in zip(parameters, starts, gradients, means, squares):
            gradient = gradient + prior * (parameter.detach() - start)
            mean.lerp_(gradient, 0.3)
            square.lerp_(gradient.square(), 0.1)
            parameter.detach().addcdiv_(mean, square.sqrt() + _WEAK_GRADIENT, value=-rate)


@torch.no_grad()
def _blocks(kernel: nn.Module, x: Tensor, random: np.random.Generator) -> tuple[Tensor, ...]:
    """Slabs of rows that are alike under the kernel. From many rows, they are cut from a patch of random size."""
    count = min(len(x), round(_STEP_ROWS * (len(x) / _STEP_ROWS) ** random.random()))
    rows = torch.from_numpy(random.choice(len(x), max(count, min(len(x), _STEP_ROWS)), replace=False)).to(x.device)
    if len(rows) <= _BLOCK_ROWS:
        return (rows,)
    pool = x[rows]
    likeness = Pairs(pool, pool[:2]).evaluate(kernel)
    side = likeness[:, 0] - likeness[:, 1]
    if len(rows) > _STEP_ROWS:
        nearest = _order(diagonal(kernel, pool) - 2 * likeness[:, 0])[:_STEP_ROWS]
        rows, side = rows[nearest], side[nearest]
    return rows[_order(side)].chunk(math.ceil(len(rows) / _BLOCK_ROWS))


def _order(values: Tensor) -> Tensor:
    """A coarse sort, so that ties are not broken by rounding, which differs with the data's units."""
    return (values * (1024 / values.abs().max().clamp_min(1e-300))).round().argsort(stable=True)


class _LearningPairs(Pairs):
    """Rows against themselves as float32 blocks, with the faster closed form for the gradient of radial kernels."""

    def evaluate(self, kernel: Any) -> Block:
        if is_plain(kernel, Radial):
            return _RadialBlock.apply(self.scaled(kernel.scale(self.x.shape[1]))[0], kernel.profile)
        return super().evaluate(kernel).float()


class _RadialBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, profile: Profile) -> Tensor:
        left, right = distance_factors(rows, rows)
        squared = (left @ right.T).float().clamp_min_(0).fill_diagonal_(0)
        context.save_for_backward(rows.float(), profile.slope(squared, Pairs(rows, rows)))
        return profile(squared, Pairs(rows, rows))

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        rows, slopes = context.saved_tensors
        pulls = outer * slopes  # symmetric, as the likelihood's gradient is
        return 4 * (pulls.sum(1, keepdim=True) * rows - pulls @ rows).double(), None
