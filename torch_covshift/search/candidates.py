"""The choices for one kernel: its parameters, whether to weight, and the penalty."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..preprocessing.labels import Link, label_link
from ..selection.likelihood import LearnedKernel, learn_kernel
from ..selection.validation import gain_over, holdout_order, target_risk
from ..state import saved_as
from .families import Family
from .trials import Bench, Trial

_EXPONENTS = (0.5, 1.0)
# Standard errors by which the evidence must favour a change. A flexible kernel seldom gains from weights.
_PROOF_FOR_PENALTY, _PROOF_FOR_OWN_KERNEL, _PROOF_FOR_FLEXIBLE_KERNEL = 2.0, 1.0, 2.5
# From these sizes on, a kernel learns too little from any one row to flatter its residual.
_PLENTY_OF_ROWS, _PLENTY_PER_FEATURE = 800, 20
_OPTIMISM_FOLDS = 3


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
    offset: Tensor  # (k,): what squaring a fitted root loses of the mean
    choice: Choice

    def __call__(self, x: Tensor) -> Tensor:
        return self.link.inverse(self.model(x).reshape(len(x), len(self.offset))) + self.offset


class Candidate:
    """One family, learned, and then tried on the bench."""

    def __init__(
        self, family: Family, y: Tensor, weights: Tensor, bench: Bench, penalty: float | None, flexible: bool
    ) -> None:
        self.family, self.bench, self.forced_penalty, self.flexible = family, bench, penalty, flexible
        self.y, self.link = y, label_link(y, family.root)
        self.labels, self.weights, self.held_weights = self.link(y), weights, weights[bench.held]
        self.learned = self._learn(slice(None))

    def weigh(self) -> Weighting:
        """Weights win if they lower the estimated target risk by enough standard errors."""
        proof = _PROOF_FOR_FLEXIBLE_KERNEL if self.flexible else _PROOF_FOR_OWN_KERNEL
        plain, *weighted = (self._try(exponent, [1.0]).residuals[0] for exponent in (0.0, *_EXPONENTS))
        gains, errors = gain_over(torch.stack(weighted), plain, self.held_weights)
        proven, best = bool((gains > proof * errors).any()), int(gains.argmax())
        risk = float(target_risk(plain, self.held_weights)) or 1.0
        return Weighting("auto", _EXPONENTS[best] * proven, float(gains[best]) / risk, float(errors[best]) / risk)

    def fit(self, exponent: float, doubly_robust: bool) -> tuple[Member, Tensor]:
        """The member at its best penalty, and its held-out residuals in the labels' units."""
        # Leave-one-out gives every penalty for the price of one, while small ones make iterative solvers slow.
        halves = range(-2, 13) if doubly_robust else range(-1, 2) if self.bench.splits else range(-8, 7)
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
        choice = Choice(self.family.name, 1.0, penalties[best], penalties[start], risks[best], penalties, risks)
        return Member(trial.fit(best), self.link, offset, choice), residuals - offset

    def optimism(self) -> float:
        """How much larger held-out residuals are when the kernel, too, is learned without their rows."""
        (count, width), bench = self.bench.x.shape, self.bench
        learns = any(parameter.requires_grad for parameter in self.family.kernel.parameters())
        if not (learns and _OPTIMISM_FOLDS <= count < max(_PLENTY_OF_ROWS, _PLENTY_PER_FEATURE * width)):
            return 1.0
        folds = holdout_order(count, bench.seed + 1, bench.x.device) % _OPTIMISM_FOLDS
        unseen = 0.0
        for fold in range(_OPTIMISM_FOLDS):
            losses = self._losses(self._learn((folds != fold).nonzero()[:, 0]))
            unseen += float(losses[folds[bench.held] == fold].sum())
        seen = float(self._losses(self.learned).sum())
        # Learning lowers seen losses and raises unseen ones by one amount, which is larger for a fold's fewer rows.
        power = 1 / (1 + _OPTIMISM_FOLDS / (_OPTIMISM_FOLDS - 1))
        return (unseen / seen) ** power if unseen > seen > 0 else 1.0

    def _learn(self, rows: Tensor | slice) -> LearnedKernel:
        x, seed = self.bench.x[rows], self.bench.seed
        learned = learn_kernel(self.family.kernel, x, self.labels[rows], uneven_noise=self.flexible, seed=seed)
        return replace(learned, penalty=learned.penalty * len(x) / len(self.labels))

    def _losses(self, learned: LearnedKernel) -> Tensor:
        noise = learned.noise(self.bench.x)
        trial = self.bench.ridge(learned.kernel, self.labels, [learned.penalty], 1 / noise)
        return trial.residuals[0].square().mean(1) / noise[self.bench.held]

    def _try(self, exponent: float, factors: list[float], doubly_robust: bool = False) -> Trial:
        kernel, weights = self.learned.kernel, self.weights**exponent
        middle = self.forced_penalty or self.learned.penalty * float(weights.mean())
        penalties = [middle * factor for factor in factors]
        if doubly_robust:
            return self.bench.doubly_robust(kernel, self.labels, penalties, weights, self.learned.penalty)
        return self.bench.ridge(kernel, self.labels, penalties, weights / self.learned.noise(self.bench.x))
