"""Classes by the regression search: Newton steps on the log loss, each from held-out probabilities.

Near scores s with probabilities p, the log loss is half the squared error for the labels s + (y - p) / c, weighted by
the curvature c. A pilot fit to the classes' indicators gives the first p. Kernels are learned on the first step's
labels, so they see the log odds, where effects add up. The search then fits them to those of a second step.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..preprocessing.copies import Source
from ..solvers import Exact
from ..state import saved_as
from .calibration import HeldOut
from .candidates import Candidate
from .ensemble import Ensemble
from .families import Family
from .learning import Learned
from .log_odds import Transferred, additive_family, pilot_family, rank_family
from .patchwork import Patches
from .regression import Findings, Search
from .shift import Shift
from .softmax import Softmax, fit_softmax
from .trials import Bench

_LEAST_CURVATURE = 0.02  # that of two classes at p = 0.01; a flatter row could get a wild label
_LEAST_SHARE = 0.05  # of a class's frequency: where the pilot's least-squares probabilities stop
_LEAST_STRETCH = 0.1  # keeps the penalty finite where the scores tell nothing
_FAR_SHARE = 0.5  # of the classes' frequencies in a far row's probabilities: these keep a lean, but are never sure
_PILOT_PRIOR, _SCORE_PRIOR = 5.0, 0.3  # standard deviations of the slopes


@saved_as("ClassProbabilities")
@dataclass(frozen=True)
class Probabilities:
    """softmax(slope * scores + biases), which far from the source is mixed with the classes' ``frequencies``."""

    softmax: Softmax
    frequencies: Tensor  # (classes,)

    def __call__(self, ensemble: Ensemble, rows: Tensor) -> Tensor:
        """(q, classes) at rows (q, p), for the ensemble that gives the scores."""
        near = self.softmax(class_scores(ensemble(rows))).exp()
        return near + _FAR_SHARE * ensemble.remoteness(rows)[:, None] * (self.frequencies - near)


def indicators(labels: Tensor) -> Tensor:
    """(n, classes) from the labels that the search is given, which for two classes are (n, 1): those of the second."""
    return torch.cat([1 - labels, labels], 1) if labels.shape[1] == 1 else labels


def class_scores(fitted: Tensor) -> Tensor:
    """(q, classes) from a fit's outputs, of which for two classes there is one."""
    return torch.cat([-fitted, fitted], 1) if fitted.shape[1] == 1 else fitted


def classify(pilot: Search, shift: Shift) -> tuple[Findings, Probabilities]:
    """From a search on indicator labels: findings whose predictions are probabilities, and the map to those."""
    source, settings, bench = pilot.first.source, pilot.settings, _bench(pilot, every_row=True)
    labels = indicators(source.y)

    stepped = newton_step(source, _pilot_logs(_left_out(pilot.first, bench), source))
    members = [Learned.likeliest(each, stepped, settings.flexible, settings.seed) for each in _rivals(pilot)]
    scores = class_scores(torch.stack([_left_out(each, bench) for each in members]).mean(0))
    softmax = _calibration(scores, labels, source.weights)
    stepped = newton_step(source, softmax(scores))
    # Scores that had to be stretched show that the kernels' amplitudes are too small by the square of that.
    stretch = max(_LEAST_STRETCH, float(softmax.slopes))
    found = pilot.with_members([each.with_labels(stepped, stretch**2) for each in members]).run(shift)

    held, rows = found.held, found.held.rows
    curvatures = (stepped.weights / source.weights)[rows]
    mass, ratios, labels = held.mass / curvatures, held.ratios / curvatures, labels[rows]
    # Learning a kernel draws each held-out score towards its own label, by more where the loss is more curved.
    pulls = (
        (_optimism(pilot, stepped) - 1)
        * (curvatures / curvatures.mean())[:, None]
        * (stepped.y[rows] - found.predictions)
    )
    scores = class_scores(found.predictions - pulls)
    # The root of the ratio gives up a little of the target for much less variance.
    softmax = _calibration(scores, labels, (mass * source.weights[rows]).sqrt())
    probabilities = softmax(scores).exp()
    misses = 1 - (probabilities * labels).sum(1, keepdim=True)
    held = HeldOut(rows, held.groups, mass, ratios, labels - probabilities, misses, held.one_at_a_time)
    return replace(found, held=held, predictions=probabilities), Probabilities(softmax, _frequencies(source))


def newton_step(source: Source, logs: Tensor) -> Source:
    """``source``, whose labels are indicators, as least squares like the log loss near ``logs`` (n, classes)."""
    probabilities, count = logs.exp(), logs.shape[1]
    curvatures = _curvatures(probabilities).clamp_min(_LEAST_CURVATURE)
    labels = logs - logs.mean(1, keepdim=True) + (indicators(source.y) - probabilities) / curvatures[:, None]
    weights = source.weights * curvatures
    # y - p has the variance tr H, which lies in only so many directions, as most classes are ruled out in most rows.
    directions = (source.weights @ (1 - probabilities.square().sum(1)) / weights.sum()).clamp_min(1)
    variances = directions / count / curvatures
    return replace(source, y=labels[:, -source.y.shape[1] :], weights=weights / weights.mean(), variances=variances)


def _curvatures(probabilities: Tensor) -> Tensor:
    """(n,): tr H^2 / tr H for the log loss's Hessian H = diag(p) - p p', which for two classes is its eigenvalue."""
    second, third = probabilities.square().sum(1), probabilities.pow(3).sum(1)
    return ((second - 2 * third + second.square()) / (1 - second).clamp_min(1e-9)).clamp_max(0.5)


def _rivals(pilot: Search) -> list[list[Family]]:
    """For each member of the average, the families of which the likeliest becomes that member."""
    first = [pilot_family(pilot.first)]
    if not pilot.settings.flexible or pilot.first.family.isotropic:
        return [first]
    x, layout = pilot.first.source.x, pilot.layout
    return [first, [rank_family(x, layout)], [additive_family(x, layout)], *pilot.other_rivals]


def _bench(pilot: Search, every_row: bool) -> Bench:
    """One that is quick whatever the user's solver. To hold out ``every_row`` of very many, it ignores groups."""
    source, sizes, seed = pilot.first.source, pilot.sizes, pilot.settings.seed
    if len(source.x) <= sizes.leave_one_out_rows:
        return Bench(source.x, source.groups, None, Exact(), sizes, seed)
    groups = torch.arange(len(source.x), device=source.x.device) if every_row else source.groups
    return Bench(source.x, groups, None, Patches.for_rows(source.x, pilot.layout.width, sizes, seed), sizes, seed)


def _left_out(learned: Learned, bench: Bench) -> Tensor:
    """(n, k): the labels as the likeliest fits without them predict them."""
    trial = bench.ridge(learned.kernel, learned.labels, [learned.penalty], learned.precisions)
    return learned.link.inverse(learned.labels - trial.residuals[0])


def _optimism(pilot: Search, stepped: Source) -> float:
    """`Candidate.optimism` for the pilot's kernel on log odds. It learns most from the labels, so it stands for all."""
    worth = 1 - float(indicators(pilot.source.y).mean(0).max())  # only rows of the rarer classes tell much
    learned, bench = Transferred(pilot.first, stepped), _bench(pilot, every_row=False)
    return Candidate(learned, torch.ones_like(stepped.weights), bench, None).optimism(pilot.layout.units, worth)


def _pilot_logs(fitted: Tensor, source: Source) -> Tensor:
    """(n, classes) log probabilities from least-squares fits (n, k) of the indicators, which may leave [0, 1]."""
    labels, frequencies = indicators(source.y), _frequencies(source)
    relative = indicators(fitted) / frequencies
    guesses = [(relative - 1) * frequencies.sqrt(), relative.clamp_min(_LEAST_SHARE).log()]
    start = Softmax(frequencies.new_zeros(2), frequencies.log())
    return fit_softmax(guesses, labels, source.weights, start, _PILOT_PRIOR)(*guesses)


def _frequencies(source: Source) -> Tensor:
    return source.weights @ indicators(source.y) / source.weights.sum()


def _calibration(scores: Tensor, labels: Tensor, weights: Tensor) -> Softmax:
    """For scores (h, classes) that are meant to be log probabilities."""
    return fit_softmax(
        [scores], labels, weights, Softmax(scores.new_ones(1), torch.zeros_like(scores[0])), _SCORE_PRIOR
    )
