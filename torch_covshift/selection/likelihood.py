"""Kernel parameters, the penalty and the noise level, by maximising a Gaussian process's marginal likelihood."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..grouping import first_rows
from ..inputs import Data, as_features, as_groups, as_labels, as_weights, positive_integer, require_same_order
from ..kernels.base import as_kernel, own_copy
from ..kernels.median import set_medians
from ..kernels.pairs import Pairs, diagonal
from ..kernels.stationary import Stationary
from ..preprocessing.copies import groups_with_copies
from ..preprocessing.labels import label_link
from ..ratios.samples import totals
from ..runtime.precision import full_precision
from ..runtime.randomness import random_stream, shuffled
from ..runtime.rates import throughput
from ..state import frozen_copy
from .gaussian_process import PRIOR_WIDTH, Level, Observations, Process
from .gaussian_process import NoiseModel as NoiseModel

_BLOCK_ROWS = 340  # on a CPU: three such blocks learn as well as one of 1,000 rows, at a third of the cost
_BLOCKS = 3  # in each step
_STEPS_PER_DRAW = 10  # whose blocks come from one evaluation of the kernel
_MOST_ROWS = 50_000
_FEWEST_STEPS = 30  # and as many again for each tenfold of the rows that a step sees
_LEARNING_RATE = 0.2
_MEAN_MEMORY, _SQUARE_MEMORY = 0.7, 0.9  # Adam's betas, short because there are few steps
_WEAK_GRADIENT = 2.0  # nats per unit: parameters with less evidence than this move slowly, which curbs overfitting
_NUDGE = 1e-3  # of the parameters, to measure the likelihood's curvature

_NOISE_TO_SIGNAL = [1e-3, 1e-2, 0.1, 1.0]  # tried for a kernel that has not been through the descent
_SHRINKINGS = (1 / 4, 1 / 16, 1 / 64)  # of lengthscales: the descent covers a factor of 2 with ease
_STRETCHINGS = (16.0, 256.0)
_FINE_STRUCTURE = 5.0  # standard errors of the correlation between neighbouring residuals
_UNEXPLAINED = 0.5  # of the labels' variance, above which other lengthscales are tried in any case
_WORTH_A_DESCENT = 5.0  # nats
_SAMPLING_ERROR = 0.05  # nats a row, allowed for where the likelihood is that of some of the rows only


@dataclass(frozen=True)
class LearnedKernel:
    """``KernelRidge(kernel, penalty).fit(x, y, weights=weights / noise(x))`` is the process's posterior mean.

    Attributes:
        kernel: a frozen copy with the learned parameters.
        penalty: from all the noise, that of the groups included.
        noise: a function from a tensor of rows (q, d) to their noise variance (q,), relative to the typical one.
        log_likelihood: of the standardised labels, for each row and output.
        group_share: of the noise variance, that the rows of a group have in common; 0 without groups.
    """

    kernel: nn.Module
    penalty: float
    noise: NoiseModel
    log_likelihood: float
    group_share: float


@full_precision()
@torch.inference_mode(False)
@torch.no_grad()
def learn_kernel(
    kernel: nn.Module,
    x: Data,
    y: Data,
    weights: Data = None,
    groups: Data = None,
    *,
    uneven_noise: bool = False,
    variances: Data = None,
    steps: int | None = None,
    seed: int = 0,
) -> LearnedKernel:
    """Minimise y' C^-1 y / 2 + log det C / 2 + a Gaussian prior around the start, for C = a K + 1 + noise.

    Each step sees a few blocks of nearby rows, taken as independent, so its cost does not grow with n. The result is
    never less likely than the kernel as given, and much shorter or longer lengthscales are tried if it fits badly.

    Args:
        kernel: the start. Every parameter that requires a gradient is learned, on a copy.
        x: (n, d) rows. Those repeated with their labels count once, unless chance explains that.
        y: (n,) or (n, k) labels.
        weights: (n,) survey weights; ones by default. A row below their upper quartile counts as that much
            noisier, and none counts for more than one observation.
        groups: (n,) labels of any type. The rows of a group share a random effect, so the kernel gains nothing from
            telling groups apart. By default there is none.
        uneven_noise: whether the log noise variance is linear in x, and not constant.
        variances: (n,) positive noise variances in the labels' units, if they are known; by default the noise is
            learned. A fit must divide its weights by them.
        steps: of Adam; by default 30, and up to about 80 for many rows.
        seed: of the blocks.
    """
    require_same_order(x, y, weights, groups, variances)
    x = as_features(x).detach()
    labels, mass = as_labels(y, x).detach(), as_weights(weights, x).detach()
    codes = None if groups is None else as_groups(groups, x)
    if mass.count_nonzero() < 2:
        raise ValueError(f"x needs at least 2 rows with a positive weight, not {int(mass.count_nonzero())}")
    known = None if variances is None else _as_variances(variances, x)
    random = random_stream(seed, "kernel learning")
    rows, weight_per_precision = _observations(x, labels.reshape(len(x), -1), mass, codes, known, random)
    learner = _Learner(rows, None if steps is None else positive_integer(steps, "steps"), random)
    kernel = set_medians(own_copy(as_kernel(kernel)).to(x.device).eval(), x, mass)
    process, level = learner.learn(Process(kernel, rows.x, uneven_noise, codes is not None, known is not None))
    return LearnedKernel(
        kernel=frozen_copy(process.kernel, x.device),
        penalty=float(process.noise_level() / process.amplitude()) * weight_per_precision / len(x),
        noise=process.noise(),
        log_likelihood=level.log_likelihood / learner.checked.precisions.numel(),
        group_share=0.0 if codes is None else float(process.group_share()),
    )


def _as_variances(variances: Data, x: Tensor) -> Tensor:
    values = as_features(variances, "variances").detach().to(x.device, torch.float64)
    if values.shape != (len(x), 1) or not (values > 0).all():
        raise ValueError(f"variances must hold one positive number for each of {len(x)} rows")
    return values[:, 0]


def _observations(
    x: Tensor, y: Tensor, weights: Tensor, groups: Tensor | None, variances: Tensor | None, random: np.random.Generator
) -> tuple[Observations, float]:
    """The rows to learn from, in random order, and how much weight in a fit stands for a precision of 1."""
    kept = weights.nonzero()[:, 0]
    copies = groups_with_copies(x[kept], y[kept], kept)  # they would pass for proof that there is no noise
    count = int(copies.max()) + 1
    mass = totals(weights[kept], copies, count)
    precisions = (mass / mass.sort().values[count * 3 // 4]).clamp(1e-12, 1)
    order = shuffled(count, random, x.device)[:_MOST_ROWS]
    rows = kept[first_rows(copies, count)[order]]
    labels = label_link(y[rows])(y[rows])
    found = Observations(x[rows].double(), labels, precisions[order], None if groups is None else groups[rows])
    weight_per_precision = float(mass.sum() / precisions.sum())
    if variances is None:
        return found, weight_per_precision
    # The labels' own spread would be set by the noisiest, so their unit is the typical noise.
    shares = found.precisions / variances[rows]
    typical = float(found.precisions.sum() / shares.sum())
    labels = (y[rows] - shares @ y[rows].double() / shares.sum()) / typical**0.5
    return found._replace(y=labels, variances=variances[rows] / typical), weight_per_precision / typical


class _Learner:
    """Descents from the start, and from another if that proves likelier than where the first one ends."""

    checked: Observations  # the blocks on which all are compared

    def __init__(self, rows: Observations, steps: int | None, random: np.random.Generator) -> None:
        self.rows = rows
        self.random = random
        self.count = len(rows.x)
        # A factorisation takes time rows^3. Every CPU counts alike, so that a fit does not depend on the threads.
        speed = 1.0 if rows.x.is_cpu else max(1.0, throughput(rows.x.device))
        self.block_rows = round(_BLOCK_ROWS * speed ** (1 / 3))
        self.step_rows = min(self.count, _BLOCKS * self.block_rows)
        self.steps = steps or round(_FEWEST_STEPS * (1 + math.log10(self.count / self.step_rows)))

    def learn(self, start: Process) -> tuple[Process, Level]:
        self.checked = self._blocks(start.kernel, [self.step_rows])[0]
        if self.rows.variances is not None:
            return self._with_known_noise(start)
        learned = self._descended(start)
        level = learned.level(self.checked)
        margin = _SAMPLING_ERROR * self.step_rows * (self.count > self.step_rows)
        # Only the kernel starts afresh.
        rival = copy.deepcopy(learned, {id(learned.kernel): start.kernel})
        ratios = [*_NOISE_TO_SIGNAL, float(learned.noise_to_signal())]
        rivals = [rival, *self._rescaled(rival, learned)]
        rival_level, rival = max(((each.best_level(self.checked, ratios), each) for each in rivals), key=_score)
        if rival_level.score <= level.score + margin:
            return learned, level
        rival.set_level(rival_level)
        results = [(rival_level, rival)]
        if rival_level.score > level.score + _WORTH_A_DESCENT:
            learned = self._descended(rival)
            results.append((learned.level(self.checked), learned))
        return max(results, key=_score)[::-1]

    def _with_known_noise(self, start: Process) -> tuple[Process, Level]:
        """One descent from the best amplitude, if anything else is left to learn."""
        level = start.best_amplitude(self.checked)
        start.set_level(level)
        if not any(each.requires_grad for each in start.parameters() if each is not start.log_amplitude):
            return start, level
        learned = self._descended(start)
        return learned, learned.level(self.checked)

    def _rescaled(self, start: Process, learned: Process) -> list[Process]:
        """The start at its likeliest other scale, if the learned process fits badly and that does better."""
        if not _lengthscales(start):
            return []
        block = self.checked.take(slice(1))
        residuals = learned.residuals(block)[0]
        rough = _rough_features(block.x[0], residuals)
        if not (rough.any() or residuals.square().mean() > _UNEXPLAINED):
            return []
        tried = ((each.best_level(block, _NOISE_TO_SIGNAL[1:3]), each) for each in _at_other_scales(start, rough))
        level, best = max(tried, key=_score)
        return [best] if level.score > learned.level(block).score else []

    def _descended(self, start: Process) -> Process:
        """A copy after Adam. It is written out because loading torch.optim takes as long as a small fit."""
        process = copy.deepcopy(start)
        parameters = [parameter for parameter in process.parameters() if parameter.requires_grad]
        dtypes = [parameter.dtype for parameter in parameters]
        values = parameters_to_vector(parameters)
        vector_to_parameters(values, parameters)  # which makes them views, so that one update moves them all

        def gradient(blocks: Observations) -> Tensor:
            with torch.enable_grad():
                parts = torch.autograd.grad(process.surrogate(blocks), parameters, materialize_grads=True)
            return torch.cat([part.reshape(-1) for part in parts])

        # A period must be right to a small part of a cycle over all the rows, and a usual step would lose it.
        origin, block = values.clone(), self.checked.take(slice(1))
        before = gradient(block)
        values += _NUDGE
        widths = (block.x.shape[1] * _NUDGE / (gradient(block) - before).abs()).sqrt()  # that cost about a nat a row
        paces = widths.where(widths < _LEARNING_RATE, 1)
        values.copy_(origin)

        mean, square = torch.zeros_like(values), torch.zeros_like(values)
        for step, blocks in zip(range(1, self.steps + 1), self._draws(process.kernel)):
            slope = gradient(blocks)
            slope.add_(values - origin, alpha=self.step_rows / self.count / PRIOR_WIDTH**2)
            mean.lerp_(slope, 1 - _MEAN_MEMORY)
            square.lerp_(slope.square(), 1 - _SQUARE_MEMORY)
            rate = _LEARNING_RATE * min(1, 2 * (self.steps + 1 - step) / self.steps)
            rate *= math.sqrt(1 - _SQUARE_MEMORY**step) / (1 - _MEAN_MEMORY**step)
            values.addcdiv_(mean * paces, square.sqrt() + _WEAK_GRADIENT, value=-rate)
        for parameter, dtype in zip(parameters, dtypes):
            parameter.data = parameter.data.to(dtype, copy=True)
        return process

    def _draws(self, kernel: nn.Module) -> Iterator[Observations]:
        """Blocks for step after step, from patches of every density between that of one step's rows and of all."""
        while True:
            sizes = self.step_rows * (self.count / self.step_rows) ** self.random.random(_STEPS_PER_DRAW)
            yield from self._blocks(kernel, sizes.round().astype(int).tolist())

    def _blocks(self, kernel: nn.Module, sizes: list[int]) -> list[Observations]:
        """For each size: equal slabs of rows that the kernel finds alike, from the closest patch of so many rows."""
        parts = math.ceil(self.step_rows / self.block_rows)
        if parts == 1:
            return [self.rows.take(None)] * len(sizes)  # type: ignore[arg-type]
        # The rows are in random order, so any run of them is a random sample.
        first = int(self.random.integers(self.count))
        index = torch.arange(first, first + max(sizes), device=self.rows.x.device) % self.count
        pool = self.rows.x[index]
        anchors = pool[:: len(pool) // (2 * len(sizes))][: 2 * len(sizes)]
        likeness, own = Pairs(pool, anchors).evaluate(kernel).unflatten(1, (-1, 2)), diagonal(kernel, pool)
        kept, found = self.step_rows - self.step_rows % parts, []
        for size, pair in zip(sizes, likeness.unbind(1)):
            rows = (torch.arange(size, device=pool.device) + int(self.random.integers(len(pool)))) % len(pool)
            rows = rows[_order((own - 2 * pair[:, 0])[rows])[:kept] if size > self.step_rows else slice(kept)]
            found.append(self.rows.take(index[rows[_order((pair[:, 0] - pair[:, 1])[rows])]].view(parts, -1)))
        return found


def _score(result: tuple[Level, Process]) -> float:
    return result[0].score


def _order(values: Tensor) -> Tensor:
    """A coarse sort, so that ties are not broken by rounding, which differs with the data's units."""
    return (values * (1024 / values.abs().max().clamp_min(1e-300))).round().argsort(stable=True)


def _lengthscales(process: Process) -> list[Tensor]:
    """The logarithms of those that are learned."""
    found = [part.log_lengthscale for part in process.kernel.modules() if isinstance(part, Stationary)]
    return [parameter for parameter in found if parameter.requires_grad]


def _rough_features(x: Tensor, residuals: Tensor) -> Tensor:
    """(d,): along which features of x (n, d) neighbouring residuals (n, k) are alike, which shows missed detail."""
    ordered = residuals[x.argsort(dim=0, stable=True)]
    products = (ordered[1:] * ordered[:-1]).sum(2)
    return products.sum(0) > _FINE_STRUCTURE * products.square().sum(0).sqrt()


def _at_other_scales(start: Process, rough: Tensor) -> Iterator[Process]:
    """Copies with all lengthscales shorter or longer, and with only those of the ``rough`` (d,) features shorter."""
    changes = [(factor, False) for factor in (*_SHRINKINGS, *_STRETCHINGS)]
    if rough.any() and not rough.all():
        changes += [(factor, True) for factor in _SHRINKINGS]
    for factor, only_rough in changes:
        process = copy.deepcopy(start)
        for logarithm in _lengthscales(process):
            logarithm += math.log(factor) * (rough if only_rough and logarithm.shape == rough.shape else 1)
        yield process
