"""Many features brought down to a few that show their shift, in time that is linear in the rows and the features."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..linalg.blas import matmul
from ..preprocessing.scaling import keep_units
from ..runtime.randomness import normal, random_stream
from ..state import saved_as
from .marginals import FALSE_ALARMS
from .samples import FOLDS, Samples, blocks, subsample

_SCREENED_ROWS = 4_000  # of each sample
_MOST_CHOSEN = 24
_COMPONENTS = 32
_COMPONENT_ROWS = 4_000  # of both samples together
_POWER_STEPS = 2  # of the randomised range finder (Halko, Martinsson and Tropp, 2011)
_DEVIATIONS = 3.5  # for the remaining mean difference: 2.5 true ones, as cross-fitting doubles its variance


@saved_as("Projection")
@dataclass(frozen=True)
class Projection:
    """Rows in common units (n, p) to the chosen features, their size, and their components along some axes."""

    chosen: Tensor
    centre: Tensor  # (p,)
    axes: Tensor  # (p, k)
    size: tuple[float, float]  # the mean and the deviation of a row's root mean square

    def __call__(self, u: Tensor) -> Tensor:
        centred = u - self.centre
        size = (_sizes(centred) - self.size[0]) / self.size[1]
        return torch.cat([u[:, self.chosen], size[:, None], matmul(centred, self.axes)], 1)


def project(samples: Samples, seed: int) -> tuple[Projection, Samples]:
    """The projection, and the samples in its features. Each part of it sees another kind of shift.

    Features that have shifted on their own are kept as they are. A row's size shows a change of spread in all of
    them. The principal components show what correlated features share. The last axis, if there is a sign of it, is
    the mean difference that those leave, and each row's own value on it comes from the other folds.
    """
    random, device = random_stream(seed, "centers"), samples.source.rows.device
    # The same share of each sample: components are larger on the rows that they were fitted to.
    share = min(1, _COMPONENT_ROWS / sum(map(len, samples)))
    u = samples.units(torch.cat([subsample(each.rows, round(share * len(each)), random) for each in samples]))
    centre = u.mean(0)
    u -= centre
    axes = normal((u.shape[1], min(_COMPONENTS, len(u))), random, device)
    for _ in range(1 + _POWER_STEPS):
        axes = torch.linalg.qr(matmul(u.T, matmul(u, axes))).Q
    along = matmul(u, axes)
    variances, turn = torch.linalg.eigh(along.T @ along / len(u))
    axes, deviations = axes @ turn, variances.clamp_min(1e-6).sqrt()
    # Half whitened, so that the largest components still lead the products and the distances.
    gains = (deviations * deviations.mean()).rsqrt()
    sizes = _sizes(u)
    size = float(sizes.mean()), float(sizes.std(correction=0)) + 1e-6
    projection = Projection(_shifted_features(samples.surveyed(_SCREENED_ROWS)), centre, axes * gains, size)
    rows = [torch.cat([projection(samples.units(part)) for part in blocks(each.rows, len(centre))]) for each in samples]
    if found := _remaining_difference(samples, projection, axes, seed):
        direction, values = found
        projection = replace(projection, axes=torch.cat([projection.axes, direction[:, None]], 1))
        rows = [torch.cat([part, last[:, None]], 1) for part, last in zip(rows, values)]
    source, target = (replace(each, rows=part) for each, part in zip(samples, rows))
    return projection, Samples.of_numbers(source, target, keep_units(rows[0]))


def _sizes(centred: Tensor) -> Tensor:
    return centred.norm(dim=1) / math.sqrt(centred.shape[1])


def _shifted_features(samples: Samples) -> Tensor:
    """Those whose mean, or mean distance from the centre, differs by more than the most extreme of so many would."""
    parts = [samples.units(sample.rows) for sample in samples]
    share = 1 / (1 + math.exp(-samples.log_odds))
    scores = []
    for _ in ("values", "distances"):
        means = [sample.mean(part) for sample, part in zip(samples, parts)]
        squares = [sample.mean(part.square()) for sample, part in zip(samples, parts)]
        # Pooled, since a small sample may show no spread at all in a feature that is mostly 0.
        variance = squares[0].lerp(squares[1], share) - means[0].lerp(means[1], share).square()
        noise = sum(sample.design_effects(part) / sample.weights.sum() for sample, part in zip(samples, parts))
        scores.append((means[1] - means[0]).abs() / (noise * variance.clamp_min(1e-12)).sqrt())
        parts = [part.abs_() for part in parts]
    best = scores[0].maximum(scores[1]).topk(_MOST_CHOSEN)
    level = -torch.special.ndtri(best.values.new_tensor(FALSE_ALARMS / (4 * len(scores[0]))))
    return best.indices[best.values > level * math.sqrt(samples.caution)].sort().values


def _remaining_difference(
    samples: Samples, projection: Projection, axes: Tensor, seed: int
) -> tuple[Tensor, list[Tensor]] | None:
    """The mean difference (p,) beside the orthonormal ``axes``, and each sample's cross-fitted values along it."""
    random, width = random_stream(seed, "folds"), len(axes)
    folds = [sample.places(random) % FOLDS for sample in samples]
    means = []
    for sample, fold in zip(samples, folds):
        # Without each fold in turn, and lastly with all rows.
        mass = sample.weights[:, None] * (fold[:, None] != torch.arange(FOLDS + 1, device=fold.device))
        pairs = zip(blocks(sample.rows, width), blocks(mass, width))
        means.append(sum(matmul(samples.units(part).T, each) for part, each in pairs) / mass.sum(0).clamp_min(1e-300))
    directions = (means[1] - means[0]).index_fill(0, projection.chosen, 0)
    directions -= axes @ (axes.T @ directions)
    values = []
    for sample, fold in zip(samples, folds):
        along = torch.cat([matmul(samples.units(part), directions) for part in blocks(sample.rows, width)])
        values.append((along - projection.centre @ directions).gather(1, fold[:, None]))
    gap = samples.target.mean(values[1]) - samples.source.mean(values[0])
    variance = samples.source.variance_of_mean(values[0]) + samples.target.variance_of_mean(values[1])
    if not gap > _DEVIATIONS * (samples.caution * variance + 1e-12).sqrt():
        return None
    deviation = torch.cat(values).std()
    return directions[:, -1] / deviation, [part[:, 0] / deviation for part in values]
