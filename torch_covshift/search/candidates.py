"""The choices for one kernel: its parameters, whether to weight, and the penalty."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..preprocessing.labels import Link
from ..selection.validation import deal_folds, gain_over, group_count, target_risk
from ..state import saved_as
from .learning import Learned
from .trials import Bench, Trial

_EXPONENTS = (0.5, 1.0)
# Standard errors by which the evidence must favour a change. A flexible kernel seldom gains from weights.
_PROOF_FOR_PENALTY, _PROOF_FOR_OWN_KERNEL, _PROOF_FOR_FLEXIBLE_KERNEL = 2.0, 1.0, 2.5
# From this many groups on, a kernel learns too little from any one of them to flatter its residuals.
_PLENTY_OF_GROUPS, _PLENTY_PER_COLUMN = 800, 20
_OPTIMISM_FOLDS = 3
_MOST_PATH_ROWS = 800


@saved_as("Weighting")
@dataclass(frozen=True)
class Weighting:
    """The fits have weights truncated_ratio^exponent. Under "auto", ``gain`` and ``error`` are the evidence."""

    asked: str
    exponent: float
    gain: float | None = None  # by how much weights lower the estimated target risk, as a share of it
    error: float | None = None  # the standard error of that


@saved_as("Choice")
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


@saved_as("Member")
@dataclass(frozen=True)
class Member:
    model: nn.Module
    link: Link
    offset: Tensor  # (k,): E[r^2] exceeds (E r)^2, so the square of a fitted root is low by this much
    choice: Choice

    def __call__(self, x: Tensor) -> Tensor:
        return self.link.inverse(self.model(x).reshape(-1, len(self.offset))) + self.offset


class Candidate:
    """One learned kernel, tried on the bench. ``ratios`` (n,) are truncated, and ``penalty`` is the user's, if any."""

    def __init__(self, learned: Learned, ratios: Tensor, bench: Bench, penalty: float | None) -> None:
        self.learned = learned
        self.ratios = ratios
        self.bench = bench
        self.forced_penalty = penalty
        self.held_mass = (learned.source.weights * ratios)[bench.held]
        self._trials: dict[tuple[float, tuple[float, ...]], Trial] = {}

    def weigh(self) -> Weighting:
        """Weights win if they lower the estimated target risk by enough standard errors."""
        proof = _PROOF_FOR_FLEXIBLE_KERNEL if self.learned.flexible else _PROOF_FOR_OWN_KERNEL
        factors = self._factors(False)
        plain = self._try(0.0, factors).residuals[factors.index(1.0)]
        costly = self.bench.in_patches or self.learned.family.isotropic  # each trial is much of the whole time
        exponents = _EXPONENTS[:1] if costly else _EXPONENTS
        weighted = [self._try(exponent, [1.0]).residuals[0] for exponent in exponents]
        gains, errors = self._gains(torch.stack(weighted), plain)
        proven, best = bool((gains > proof * errors).any()), int(gains.argmax())
        risk = float(target_risk(plain, self.held_mass)) or 1.0
        return Weighting("auto", exponents[best] * proven, float(gains[best]) / risk, float(errors[best]) / risk)

    def fit(self, exponent: float, doubly_robust: bool, leader: Member | None = None) -> tuple[Member, Tensor]:
        """The member at its best penalty, and its held-out residuals in the labels' units.

        What misleads one kernel's likelihood misleads all. So others are tried only if the ``leader``'s penalty moved.
        """
        learned, held = self.learned, self.bench.held
        factors = self._factors(doubly_robust)
        if leader is not None and leader.choice.penalty == leader.choice.likeliest_penalty:
            factors = [1.0]
        trial = self._try(exponent, factors, doubly_robust)
        self._trials.clear()
        start = factors.index(1.0)
        gains, errors = self._gains(trial.residuals, trial.residuals[start])
        evidence = gains - (0 if doubly_robust else _PROOF_FOR_PENALTY) * errors
        best = int(gains.where(evidence > 0, 0).argmax()) if (evidence > 0).any() else start
        residuals = learned.source.y[held] - learned.link.inverse(learned.labels[held] - trial.residuals[best])
        weights = learned.source.weights[held]
        offset = weights @ residuals / weights.sum() * learned.link.root
        risks = tuple(target_risk(trial.residuals, self.held_mass).tolist())
        penalties = tuple(trial.penalties)
        name = learned.family.name + ", on root labels" * learned.family.root
        choice = Choice(name, 1.0, penalties[best], penalties[start], risks[best], penalties, risks)
        return Member(trial.fit(best), learned.link, offset, choice), residuals - offset

    def optimism(self, columns: int, worth: float = 1.0) -> float:
        """How much larger held-out errors are when the kernel, too, is learned without their groups.

        It is a geometric mean over the plain errors, and the errors over the noise level, which is also learned.
        ``worth`` is how much a label tells, beside a measurement.
        """
        bench = self.bench
        plenty = max(_PLENTY_OF_GROUPS, 0 if self.learned.family.isotropic else _PLENTY_PER_COLUMN * columns) / worth
        learns = any(parameter.requires_grad for parameter in self.learned.family.kernel.parameters())
        if not (learns and _OPTIMISM_FOLDS <= group_count(bench.groups) < plenty):
            return 1.0
        folds = deal_folds(bench.groups, _OPTIMISM_FOLDS, bench.seed + 1)
        seen = self._losses(self.learned).sum(1)
        unseen = torch.zeros_like(seen)
        for fold in range(_OPTIMISM_FOLDS):
            unseen += self._losses(self.learned.from_rows(folds != fold))[:, folds[bench.held] == fold].sum(1)
        # Learning lowers seen losses and raises unseen ones by one amount, which is larger for a fold's fewer rows.
        power = 1 / (1 + _OPTIMISM_FOLDS / (_OPTIMISM_FOLDS - 1))
        return float((unseen / seen).nan_to_num(1, 1).clamp_min(1).prod()) ** (power / 2)

    def _factors(self, doubly_robust: bool) -> list[float]:
        """The multiples of the likeliest penalty to try."""
        if self.forced_penalty is not None or self.bench.in_patches:
            return [1.0]
        if self.learned.source.variances is not None and not doubly_robust:
            return [1.0]  # the labels of a Newton step hold an earlier fit, which a small penalty would merely recall
        if doubly_robust:
            halves = range(-2, 13)
        elif self.bench.splits:
            halves = range(-1, 2)  # small penalties make iterative solvers slow
        elif self.learned.flexible and len(self.bench.x) > _MOST_PATH_ROWS:
            halves = range(-1, 2)  # three inverses cost less than the spectrum, and the likelihood is seldom far off
        elif self.bench.grouped:
            halves = range(-4, 5, 2)  # each costs an inverse
        else:
            halves = range(-8, 7)  # leave-one-out gives every penalty for the price of one
        return [10 ** (half / 2) for half in halves]

    def _gains(self, residuals: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        return gain_over(residuals, reference, self.held_mass, self.bench.groups[self.bench.held])

    def _losses(self, learned: Learned) -> Tensor:
        """(2, h): the weighted squares of the held-out errors, as they are and over the noise variance."""
        bench = self.bench
        trial = bench.ridge(learned.kernel, learned.labels, [learned.penalty], learned.precisions)
        losses = trial.residuals[0].square().mean(1) * learned.source.weights[bench.held]
        return torch.stack([losses, losses / learned.noise(bench.x[bench.held])])

    def _try(self, exponent: float, factors: list[float], doubly_robust: bool = False) -> Trial:
        learned, ratios = self.learned, self.ratios**exponent
        weights = learned.source.weights * ratios
        middle = self.forced_penalty or learned.penalty * float(weights.mean())
        penalties = [middle * factor for factor in factors]
        if doubly_robust:
            return self.bench.doubly_robust(learned.kernel, learned.labels, penalties, weights, learned.penalty)
        # With a given penalty the fit is KernelRidge's, so the rows of a group are not discounted.
        precisions = learned.precisions * (learned.design_effects if self.forced_penalty else 1)
        key = exponent, tuple(factors)
        if key not in self._trials:
            self._trials[key] = self.bench.ridge(learned.kernel, learned.labels, penalties, ratios * precisions)
        return self._trials[key]
