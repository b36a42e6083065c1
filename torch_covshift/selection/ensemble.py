"""The search behind `ShiftRegressor`: learn kernels, decide on weights, pick penalties, and average."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..solvers import Solver
from .families import Family, default_families, has_units, own_family
from .likelihood import NoiseModel, learn_kernel
from .scaling import Link, Scaling, keep_units, label_limits, label_link, plausible_range, standardise
from .stacking import stacking_shares
from .trials import Bench, Trial
from .validation import gain_over, target_risk

WEIGHTINGS = ("auto", "none", "truncated", "doubly_robust")

_EXPONENTS = (0.5, 1.0)
# Standard errors by which the evidence must favour a change. A flexible kernel seldom gains from weights.
_PROOF_FOR_PENALTY, _PROOF_FOR_OWN_KERNEL, _PROOF_FOR_FLEXIBLE_KERNEL = 2.0, 1.0, 2.5
_FEWEST_EFFECTIVE_ROWS = 2.0
_FEWEST_NESTED_ROWS = 10
_COMPARED_TARGET_ROWS = 1000


@dataclass(frozen=True)
class Weighting:
    """The fits have weights truncated_ratio^exponent. Under "auto", ``gain`` and ``error`` are the evidence."""

    asked: str
    exponent: float
    gain: float | None = None  # by how much weights lower the estimated target risk, as a share of it
    error: float | None = None  # the standard error of that


@dataclass(frozen=True)
class Choice:
    """What was chosen for one kernel. Risks are estimated target risks, as shares of the labels' variance."""

    name: str
    share: float
    penalty: float
    likeliest_penalty: float
    risk: float
    penalties: tuple[float, ...]
    risks: tuple[float, ...]


@dataclass(frozen=True)
class Member:
    model: nn.Module
    link: Link
    offset: Tensor  # (k,): what squaring a fitted root loses of the mean
    choice: Choice

    def __call__(self, x: Tensor) -> Tensor:
        return self.link.inverse(self.model(x).reshape(len(x), len(self.offset))) + self.offset


@dataclass(frozen=True)
class Ensemble:
    scaling: Scaling
    members: tuple[Member, ...]
    noise: NoiseModel
    weighting: Weighting
    limits: tuple[Tensor, Tensor] | None = None  # of the predictions, (k,) each

    def __call__(self, x: Tensor) -> Tensor:
        """(q, d) in the user's units to (q, k) in float64."""
        rows = self.scaling(x)
        mean = torch.stack([each.choice.share * each(rows) for each in self.members if each.choice.share]).sum(0)
        return mean.clamp(*self.limits) if self.limits else mean

    def noise_scale(self, x: Tensor) -> Tensor:
        """(q, 1): the noise's standard deviation, relative to its typical value."""
        return self.noise(self.scaling(x)).sqrt()[:, None]


@dataclass(frozen=True)
class Outcome:
    ensemble: Ensemble
    held: Tensor | slice  # the source rows with residuals
    residuals: Tensor  # (h, k), each from fits without its row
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
    if weights is None or not _effective_rows(weights) >= _FEWEST_EFFECTIVE_ROWS:
        weights, method = torch.ones_like(y[:, 0]), "none"
    else:
        method = weighting
    # The published estimators have one kernel, plain labels and no weights but the ratio's.
    flexible = kernel is None and weighting in ("auto", "none")
    scaling = _scaling(kernel, x, x_target)
    x, x_target = scaling(x), None if x_target is None else scaling(x_target)
    families = default_families(x)[: None if flexible else 1] if kernel is None else [own_family(kernel, x)]
    bench = Bench(x, x_target, solver, seed, closed_form=method != "doubly_robust")
    candidates = [_Candidate(family, y, weights, bench, penalty, flexible) for family in families]
    decision = Weighting(weighting, float(method != "none"))
    if method == "auto":
        decision = candidates[0].weigh(_PROOF_FOR_FLEXIBLE_KERNEL if flexible else _PROOF_FOR_OWN_KERNEL)
    members, residuals = zip(*(each.fit(decision.exponent, method == "doubly_robust") for each in candidates))
    unit, held_weights = label_link(y), weights[bench.held]
    on_target = torch.stack([unit(member(bench.target_sample(_COMPARED_TARGET_ROWS))) for member in members])
    shares = stacking_shares(unit(torch.stack(residuals) + unit.origin), held_weights.sqrt(), on_target)
    members = tuple(replace(m, choice=replace(m.choice, share=share)) for m, share in zip(members, shares.tolist()))
    averaged = torch.tensordot(shares, torch.stack(residuals), 1)
    ensemble = Ensemble(scaling, members, candidates[0].learned.noise, decision, label_limits(y) if flexible else None)
    if ensemble.limits:
        averaged = y[bench.held] - (y[bench.held] - averaged).clamp(*ensemble.limits)
    errors = (float(target_risk(averaged, by).sqrt()) for by in (held_weights, torch.ones_like(held_weights)))
    return Outcome(ensemble, bench.held, averaged, *errors)


def _effective_rows(weights: Tensor) -> float:
    return float(weights.sum() ** 2 / weights.square().sum())


def _scaling(kernel: nn.Module | None, x: Tensor, x_target: Tensor | None) -> Scaling:
    if kernel is None:
        return standardise(x, plausible_range(x, x_target))
    return keep_units(x) if has_units(kernel) else standardise(x)


class _Candidate:
    """One family, learned, and then tried on the bench."""

    def __init__(
        self, family: Family, y: Tensor, weights: Tensor, bench: Bench, penalty: float | None, uneven_noise: bool
    ) -> None:
        self.name, self.bench, self.forced_penalty = family.name, bench, penalty
        self.y, self.link = y, label_link(y, family.root)
        self.labels, self.weights, self.held_weights = self.link(y), weights, weights[bench.held]
        self.learned = learn_kernel(family.kernel, bench.x, self.labels, uneven_noise=uneven_noise, seed=bench.seed)

    def weigh(self, proof: float) -> Weighting:
        """Weights win if they lower the estimated target risk by more than ``proof`` standard errors."""
        plain, *weighted = (self._try(exponent, [1.0]).residuals[0] for exponent in (0.0, *_EXPONENTS))
        gains, errors = gain_over(torch.stack(weighted), plain, self.held_weights)
        proven, best = bool((gains > proof * errors).any()), int(gains.argmax())
        risk = float(target_risk(plain, self.held_weights)) or 1.0
        return Weighting("auto", _EXPONENTS[best] * proven, float(gains[best]) / risk, float(errors[best]) / risk)

    def fit(self, exponent: float, doubly_robust: bool) -> tuple[Member, Tensor]:
        """The member at its best penalty, and its held-out residuals in the labels' units."""
        # Leave-one-out gives every penalty for the price of one, while small ones make iterative solvers slow.
        halves = range(-2, 13) if doubly_robust else range(-2, 3) if self.bench.splits else range(-8, 7)
        factors = [10 ** (half / 2) for half in halves] if self.forced_penalty is None else [1.0]
        trial, start = self._try(exponent, factors, doubly_robust), factors.index(1.0)
        gains, errors = gain_over(trial.residuals, trial.residuals[start], self.held_weights)
        evidence = gains - (0 if doubly_robust else _PROOF_FOR_PENALTY) * errors
        best = int(gains.where(evidence > 0, 0).argmax()) if (evidence > 0).any() else start
        held = self.bench.held
        residuals = self.y[held] - self.link.inverse(self.labels[held] - trial.residuals[best])
        offset = residuals.mean(0) * self.link.root
        risks = tuple(target_risk(trial.residuals, self.held_weights).tolist())
        penalties = tuple(trial.penalties)
        choice = Choice(self.name, 1.0, penalties[best], penalties[start], risks[best], penalties, risks)
        return Member(trial.fit(best), self.link, offset, choice), residuals - offset

    def _try(self, exponent: float, factors: list[float], doubly_robust: bool = False) -> Trial:
        kernel, weights = self.learned.kernel, self.weights**exponent
        middle = self.forced_penalty or self.learned.penalty * float(weights.mean())
        penalties = [middle * factor for factor in factors]
        if doubly_robust:
            return self.bench.doubly_robust(kernel, self.labels, penalties, weights, self.learned.penalty)
        return self.bench.ridge(kernel, self.labels, penalties, weights / self.learned.noise(self.bench.x))
