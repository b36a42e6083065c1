"""The ratio from a classifier that tells target rows from source rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..inputs import positive_number
from ..runtime.randomness import random_stream
from ..state import saved_as
from .base import Function, Ratio
from .logistic import Block, calibrate, learn, refit
from .network import cross_fit
from .projection import Projection, project
from .samples import FOLDS, Samples, blocks
from .terms import Terms, build_terms, is_wide

_TUNING_ROWS = 8_000  # of each sample
_TUNING_ODDS = 3  # times the smaller sample's rows: the larger one then gives 3/4 of all that it could
_FEW_ROWS = 1_000  # so many are always tuned on
_KEPT_VALUES = 2**24  # of the terms in use at all rows; more are computed anew in each pass
_STEEPEST = 1.2  # a steeper calibration would undo the shrinkage that keeps noise out of the scores
_LARGEST_LOG = 30.0  # sums and squares of ratios stay finite in float32


@saved_as("DesignScore")
@dataclass(frozen=True)
class TermScore:
    design: Terms
    kept: Tensor
    coefficients: Tensor

    def __call__(self, u: Tensor) -> Tensor:
        return self.design(u, self.kept) @ self.coefficients


@saved_as("ProjectedScore")
@dataclass(frozen=True)
class ProjectedScore:
    projection: Projection
    score: TermScore

    def __call__(self, u: Tensor) -> Tensor:
        return self.score(self.projection(u))


@saved_as("Calibrated")
@dataclass(frozen=True)
class Calibrated:
    """exp(slope * score(u) + intercept)."""

    score: Callable[[Tensor], Tensor]
    slope: float
    intercept: float

    def __call__(self, u: Tensor) -> Tensor:
        return self.ratios(self.score(u))

    def ratios(self, scores: Tensor) -> Tensor:
        return (scores * self.slope + self.intercept).clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()


@saved_as("Classifier")
class Classifier(Ratio):
    """q / p = (n / m) P(target | x) / P(source | x), from a classifier that is calibrated on held-out rows.

    The default is logistic regression on curves of each feature, products and Gaussian kernel features, which keeps
    the terms that the data support. Hundreds of features are first projected on a few dozen that show their shift.

    Args:
        network: a module that maps standardised rows (b, p) to logits (b,) or (b, 1), in place of the default. Five
            copies of it are trained, each without a fifth of the rows.
        learning_rate: of AdamW, for the network; 0.003 by default.
        seed: one seed gives one fit.
    """

    def __init__(self, network: nn.Module | None = None, *, learning_rate: float = 3e-3, seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(network, nn.Module | None):
            raise TypeError(f"network must be a torch.nn.Module or None, not {network!r}")
        if network is not None and not any(parameter.requires_grad for parameter in network.parameters()):
            raise ValueError("network has no parameters to train")
        self.network, self.learning_rate = network, positive_number(learning_rate, "learning_rate")

    def estimate(self, samples: Samples) -> tuple[Function, Tensor]:
        score: Callable[[Tensor], Tensor]
        if self.network is not None:
            score, held_out = cross_fit(self.network, samples, self.learning_rate, self.seed)
        elif is_wide(samples.roles):
            projection, projected = project(samples, self.seed)
            on_projected, held_out = _fit_terms(projected, self.seed)
            score = ProjectedScore(projection, on_projected)
        else:
            score, held_out = _fit_terms(samples, self.seed)
        steepest = _STEEPEST * _share_of_signal(samples, held_out)
        function = Calibrated(score, *calibrate(held_out, samples.source.weights, samples.target.weights, steepest))
        # The ratio's mean over the source is at most 1, so no row can have more than all the weight.
        weights = samples.source.weights
        return function, function.ratios(held_out[: len(weights)]).minimum(weights.sum() / weights)


def _fit_terms(samples: Samples, seed: int) -> tuple[TermScore, Tensor]:
    """The score, and its held-out values at the source and then the target.

    The terms and their prior come from some of the rows, and the coefficients from all.
    """
    few = samples.at_most(min(_TUNING_ROWS, max(_FEW_ROWS, _TUNING_ODDS * min(map(len, samples)))), seed)
    u = samples.units(torch.cat([sample.rows for sample in few]))
    terms = build_terms(u, samples.roles.count("number"), seed)
    tuning = Block(terms(u), *few.labels_and_weights())
    inflation = _design_effects(few, tuning.columns) * few.caution
    posterior = learn(tuning, terms.families(samples.owners), few.log_odds, inflation)
    kept, width = posterior.kept, tuning.columns.shape[1]
    labels, weights = samples.labels_and_weights()

    def computed() -> Iterator[Tensor]:
        return (terms(samples.units(part), kept) for sample in samples for part in blocks(sample.rows, width))

    stored = None
    if len(u) == len(labels):
        stored = [tuning.columns[:, kept]]
    elif len(labels) * len(kept) <= _KEPT_VALUES:
        stored = list(computed())
    del tuning

    def read(weights: Tensor) -> Iterator[Block]:
        start = 0
        for columns in stored or computed():
            span = slice(start, start + len(columns))
            yield Block(columns, labels[span], weights[span])
            start = span.stop

    posterior = refit(partial(read, weights), posterior, samples.log_odds)
    score = TermScore(terms, kept, posterior.mean)
    if not samples.grouped:
        return score, torch.cat([posterior.left_out(block) for block in read(weights)])
    random = random_stream(seed, "folds")
    folds = torch.cat([sample.places(random) for sample in samples]) % FOLDS
    means = []
    for fold in range(FOLDS):
        mass = weights * (folds != fold)
        offset = float((mass @ labels / mass.sum()).clamp(1e-9, 1 - 1e-9).logit())
        means.append(refit(partial(read, mass), posterior, offset).mean)
    by_fold = torch.cat([block.columns @ torch.stack(means, 1) for block in read(weights)])
    return score, by_fold.gather(1, folds[:, None])[:, 0]


def _share_of_signal(samples: Samples, scores: Tensor) -> float:
    """max(0, 1 - caution^2 / z^2), where the samples' mean held-out scores (n + m,) are z standard errors apart."""
    source, target = scores[:, None].split([len(sample) for sample in samples])
    gap = samples.target.mean(target) - samples.source.mean(source)
    variance = samples.source.variance_of_mean(source) + samples.target.variance_of_mean(target)
    return float((1 - samples.caution**2 * variance / gap**2).nan_to_num(0).clamp_min(0))


def _design_effects(samples: Samples, columns: Tensor) -> Tensor:
    """(k,): how many times groups raise the variance of the difference between the samples' means of each column."""
    source, target = (
        sample.design_effects(part) for sample, part in zip(samples, columns.split([len(each) for each in samples]))
    )
    return target.lerp(source, 1 / (1 + math.exp(-samples.log_odds)))
