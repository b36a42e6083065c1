"""The ratio from a classifier that tells target rows from source rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..inputs import positive_number
from ..preprocessing.scaling import Scaling
from ..state import saved_as
from .base import Function, Ratio
from .design import Design, build_design
from .logistic import Block, calibrate, learn, refit
from .network import cross_fit
from .samples import Samples, blocks

_TUNING_ROWS = 8_000  # of each sample
_STEEPEST = 1.2  # a steeper calibration would undo the shrinkage that keeps noise out of the scores
_LARGEST_LOG = 30.0  # sums and squares of ratios stay finite in float32


@saved_as("DesignScore")
@dataclass(frozen=True)
class DesignScore:
    design: Design
    kept: Tensor
    coefficients: Tensor

    def __call__(self, u: Tensor) -> Tensor:
        return self.design(u)[:, self.kept] @ self.coefficients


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
    the terms that the data support. A ``network`` maps standardised rows (b, d) to logits (b,) or (b, 1) instead;
    five copies of it are trained, by AdamW at ``learning_rate``, each without a fifth of the rows.
    """

    def __init__(self, network: nn.Module | None = None, *, learning_rate: float = 3e-3, seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(network, nn.Module | None):
            raise TypeError(f"network must be a torch.nn.Module or None, not {network!r}")
        if network is not None and not any(parameter.requires_grad for parameter in network.parameters()):
            raise ValueError("network has no parameters to train")
        self.network, self.learning_rate = network, positive_number(learning_rate, "learning_rate")

    def estimate(self, samples: Samples, units: Scaling) -> tuple[Function, Tensor]:
        score: Callable[[Tensor], Tensor]
        if self.network is None:
            score, held_out = _fit_design(samples, units, self.seed)
        else:
            score, held_out = cross_fit(self.network, samples, units, self.learning_rate, self.seed)
        source, target = held_out.split([len(samples.source), len(samples.target)])
        function = Calibrated(score, *calibrate(source, target, _STEEPEST))
        return function, function.ratios(source)


def _fit_design(samples: Samples, units: Scaling, seed: int) -> tuple[DesignScore, Tensor]:
    """The terms and their prior come from some of the rows, and the coefficients from all."""
    few = samples.at_most(_TUNING_ROWS, seed)
    u = units(torch.cat([few.source, few.target]))
    design = build_design(u, seed)
    columns, labels = design(u), (torch.arange(len(u), device=u.device) >= len(few.source)).double()
    posterior = learn(columns, labels, design.groups(), _log_odds(few))
    kept, width = posterior.kept, columns.shape[1]
    columns = columns[:, kept]

    def read() -> Iterator[Block]:
        if len(u) == len(samples.source) + len(samples.target):
            yield columns, labels
            return
        for label, rows in enumerate((samples.source, samples.target)):
            for part in blocks(rows, width):
                yield design(units(part))[:, kept], labels.new_full((len(part),), label)

    posterior = refit(read, posterior, _log_odds(samples))
    return DesignScore(design, kept, posterior.mean), torch.cat([posterior.left_out(*block) for block in read()])


def _log_odds(samples: Samples) -> float:
    return math.log(len(samples.target) / len(samples.source))
