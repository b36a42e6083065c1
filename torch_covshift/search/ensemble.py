"""The search behind `ShiftRegressor`: learn kernels, decide on weights, pick penalties, and average."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..features.fourier import stationary_terms
from ..kernels import Linear, Matern, Polynomial
from ..preprocessing.labels import label_limits, label_link
from ..preprocessing.scaling import Scaling, keep_units, plausible_range, standardise
from ..selection.likelihood import NoiseModel
from ..selection.stacking import stacking_shares
from ..selection.validation import target_risk
from ..solvers import Nystrom, RandomFeatures, Solver
from ..state import saved_as
from .candidates import Candidate, Member, Weighting
from .families import default_families, has_units, own_family
from .trials import Bench

WEIGHTINGS = ("auto", "none", "truncated", "doubly_robust")

_FEWEST_NESTED_ROWS = 10
_QUERY_ROWS = 2**15  # at a time, as the kernels' transforms widen each row
_COMPARED_TARGET_ROWS = 1000
_FARTHEST = 1e4  # standard deviations


@saved_as("Ensemble")
@dataclass(frozen=True)
class Ensemble:
    scaling: Scaling
    members: tuple[Member, ...]
    noise: NoiseModel
    weighting: Weighting
    limits: tuple[Tensor, Tensor] | None = None  # of the predictions, (k,) each

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) in the user's units to (q, k) in float64."""
        mean = torch.cat([self._mean(self.scaling(part)) for part in x.split(_QUERY_ROWS)])
        return mean.clamp(*self.limits) if self.limits else mean

    def _mean(self, rows: Tensor) -> Tensor:
        return torch.stack([each.choice.share * each(rows) for each in self.members if each.choice.share]).sum(0)

    def noise_scale(self, x: Tensor) -> Tensor:
        """(q, 1): the noise's standard deviation, relative to its typical value."""
        return self.noise(self.scaling(x)).sqrt()[:, None]


@dataclass(frozen=True)
class Outcome:
    ensemble: Ensemble
    held: Tensor | slice  # the source rows with residuals
    residuals: Tensor  # (h, k), each from fits without its row, and raised by what the kernel learned from it
    target_error: float  # root mean squares of the residuals, with and without the weights
    source_error: float


def fit_ensemble(
    x: Tensor,
    y: Tensor,
    x_target: Tensor | None,
    weights: Tensor | None,
    *,
    kernel: nn.Module | None,
    weighting: str,
    penalty: float | None,
    solver: Solver,
    seed: int,
) -> Outcome:
    """Fit x (n, d) and y (n, k) for x_target (m, d), given the truncated ratios ``weights`` (n,)."""
    if weighting == "doubly_robust" and len(x) < _FEWEST_NESTED_ROWS:
        raise ValueError(
            f"weighting='doubly_robust' needs at least {_FEWEST_NESTED_ROWS} rows of x, for folds in folds"
        )
    if isinstance(solver, RandomFeatures):
        kernel = Matern() if kernel is None else kernel  # the default kernels have no random features
        stationary_terms(kernel)
    # The published estimators have one kernel, plain labels and no weights but the ratio's.
    flexible = kernel is None and weighting in ("auto", "none")
    scaling = _scaling(kernel, x, x_target)
    x, x_target = scaling(x), None if x_target is None else scaling(x_target)
    if isinstance(solver, Nystrom) and isinstance(solver.centers, Tensor):
        solver = replace(solver, centers=scaling(solver.centers.to(x.device)))
    families = default_families(x)[: None if flexible else 1] if kernel is None else [own_family(kernel, x)]
    bench = Bench(x, x_target, solver, seed, closed_form=weighting != "doubly_robust")
    method = weighting
    if weights is None or not bench.can_weigh(weights):
        weights, method = torch.ones_like(y[:, 0]), "none"
    candidates = [Candidate(family, y, weights, bench, penalty, flexible) for family in families]
    decision = Weighting(weighting, float(method != "none"))
    if method == "auto":
        decision = candidates[0].weigh()
    members, residuals = zip(*(each.fit(decision.exponent, method == "doubly_robust") for each in candidates))
    members, averaged = _stack(members, torch.stack(residuals), y, weights[bench.held], bench)
    ensemble = Ensemble(scaling, members, candidates[0].learned.noise, decision, label_limits(y) if flexible else None)
    if ensemble.limits:
        averaged = y[bench.held] - (y[bench.held] - averaged).clamp(*ensemble.limits)
    averaged = averaged * candidates[0].optimism()
    target_error = float(target_risk(averaged, weights[bench.held]).sqrt())
    return Outcome(ensemble, bench.held, averaged, target_error, float(averaged.square().mean().sqrt()))


def _stack(
    members: Sequence[Member], residuals: Tensor, y: Tensor, weights: Tensor, bench: Bench
) -> tuple[tuple[Member, ...], Tensor]:
    """The members with their shares, and the residuals of their average. Every output counts alike."""
    standard, target = label_link(y), bench.target_sample(_COMPARED_TARGET_ROWS)
    on_target = torch.stack([standard(member(target)) for member in members])
    # The root of the weights gives up a little of the target for much less variance.
    shares = stacking_shares(standard(residuals + standard.origin), weights.sqrt(), on_target)
    shared = (replace(each, choice=replace(each.choice, share=share)) for each, share in zip(members, shares.tolist()))
    return tuple(shared), torch.tensordot(shares, residuals, 1)


def _scaling(kernel: nn.Module | None, x: Tensor, x_target: Tensor | None) -> Scaling:
    if kernel is None:
        return standardise(x, plausible_range(x, x_target))
    if has_units(kernel):
        return keep_units(x)
    if any(isinstance(part, Linear | Polynomial) for part in kernel.modules()):
        return standardise(x)
    # Wild values must not set the unit. Stationary kernels cannot tell very far rows from rows further still.
    scaling = standardise(x, plausible_range(x, x_target))
    reach = _FARTHEST / scaling.gain
    return replace(scaling, low=scaling.centre - reach, high=scaling.centre + reach)
