"""The search behind the one-call models: learn kernels, decide on weights, pick penalties, and average."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from ..kernels import Linear, Polynomial
from ..preprocessing.copies import Source
from ..preprocessing.labels import label_limits
from ..preprocessing.scaling import Scaling, keep_units, plausible_range, standardise
from ..ridge import ridge_path
from ..selection.sizes import sizes_for
from ..selection.validation import group_count, holdout_order
from ..solvers import Job, Solver, choose
from .calibration import HeldOut, allowance_for_few_groups
from .candidates import Candidate, Weighting
from .effects import hardly_used, swap_effects
from .ensemble import Ensemble, mean_level, stack
from .extrapolation import Slopes, source_range
from .families import (
    FEWEST_EMBEDDING_FEATURES,
    Family,
    Layout,
    embedding_families,
    has_units,
    holds_an_embedding,
    own_family,
    prominence,
    some_stand_out,
    table_families,
)
from .features import KernelFeatures
from .learning import Learned
from .matching import match_distances
from .patchwork import Patches
from .shift import Shift
from .trials import Bench, solver_for

WEIGHTINGS = ("auto", "none", "truncated", "doubly_robust")

_FEWEST_NESTED_GROUPS = 10
_SAMPLE_ROWS = 1000  # for comparing members, taking slopes and pilot fits
_LEVEL_ROWS = 2500
_FARTHEST = 1e4  # standard deviations
# A row is unsupported with twice the doubt of nearly all held-out rows, unless that is still less than its noise.
_UNUSUAL_DOUBT, _NEARLY_ALL = 2.0, 0.99


@dataclass(frozen=True)
class Settings:
    """The arguments of a one-call model that bear on the search."""

    kernel: nn.Module | None
    weighting: str
    penalty: float | None
    solver: Solver | None
    seed: int
    measurements: bool = True  # whether the labels may be skewed, capped and unevenly noisy; scores of classes are not

    @property
    def flexible(self) -> bool:
        """The published estimators have one kernel, plain labels and no weights but the ratio's."""
        return self.kernel is None and self.weighting in ("auto", "none")


@dataclass(frozen=True)
class Findings:
    ensemble: Ensemble
    held: HeldOut
    predictions: Tensor  # (h, k) at the held-out rows, each from fits without its group
    solver: Solver | Patches


class Search:
    """Making it scales the rows and learns the first kernel, which needs no ratio. `run` does the rest.

    The rows of ``source`` and ``target`` (m, p) are those that ``features`` gives.
    """

    def __init__(self, source: Source, target: Tensor | None, features: KernelFeatures, settings: Settings) -> None:
        if settings.weighting == "doubly_robust" and group_count(source.groups) < _FEWEST_NESTED_GROUPS:
            raise ValueError(
                f"weighting='doubly_robust' needs at least {_FEWEST_NESTED_GROUPS} rows or groups, for folds in folds"
            )
        self.source = source
        self.target = target
        self.features = features
        self.settings = settings
        self.sizes = sizes_for(source.x.device)
        self.shuffled = holdout_order(len(source.x), settings.seed, source.x.device)
        self.shapes_labels = settings.flexible and settings.measurements
        limits = plausible_range(source.x, target, source.y)
        self.box = source_range(source.x, limits, features.have_role("number"))
        self.scaling = _scaling(settings.kernel, source.x, limits, features)
        scaled = replace(source, x=self.scaling(source.x))
        self.layout = Layout.of(features, self.scaling)
        first, *others = self._rivals(scaled)
        self.other_rivals = others if settings.flexible else []
        self.solver = self._solver(scaled.x, first[0])
        self.first = Learned.likeliest(first, scaled, settings.flexible, settings.seed)

    @cached_property
    def others(self) -> list[Learned]:
        """The other members. They are learned late, as `match_groups` may change the groups."""
        settings = self.settings
        return [
            Learned.likeliest(each, self.first.source, settings.flexible, settings.seed) for each in self.other_rivals
        ]

    def with_members(self, members: Sequence[Learned]) -> Self:
        """A search of the same rows with these members, and with their labels and weights."""
        search = copy.copy(self)
        search.first, *search.others = members
        search.source = replace(search.first.source, x=self.source.x)
        return search

    def idle_columns(self, cells: Tensor, columns: list[int]) -> list[int]:
        """Those of ``columns`` that vary in the source's cells (N, d) but that a pilot fit hardly uses."""
        first, rows = self.first, self.shuffled[:_SAMPLE_ROWS]
        penalty = first.penalty * len(self.shuffled) / len(rows)
        x, labels, precisions = first.source.x[rows], first.labels[rows], first.precisions[rows]
        path = ridge_path(first.kernel, x, labels, [penalty], precisions, leave_one_out=True)
        pilot, errors = path.select(0), path.loo_residuals[0].square().mean(0).sqrt()
        varying = self.features.owners[self.source.x.amin(0) < self.source.x.amax(0)].tolist()
        columns = [column for column in columns if column in varying]
        sample = cells[self.source.rows[rows[: max(_SAMPLE_ROWS // 10, _SAMPLE_ROWS * 4 // max(1, len(columns)))]]]
        effects = swap_effects(lambda part: pilot(self.scaling(self.features(part))), sample, columns)
        return [column for column, idle in zip(columns, hardly_used(effects, errors, len(rows)).tolist()) if idle]

    def match_groups(self, shift: Shift) -> Tensor | None:
        """If rows have twins that the target's rows lack, group them from now on, and give the codes of all rows."""
        first, source = self.first, self.first.source
        if self.target is None:
            return None
        # How far a row passes the source's range is `Reach`'s concern.
        target = self.scaling(self.target.double().clamp(self.box.low, self.box.high))
        mass = source.weights * shift.truncated[source.rows]
        groups = match_distances(first.kernel, source.x, source.groups, mass, target, first.seed)
        if group_count(groups) == group_count(source.groups):
            return None
        self.first = first.with_groups(groups)
        return groups[source.places]

    def run(self, shift: Shift) -> Findings:
        """The fit for the target that ``shift`` describes."""
        source, settings = self.source, self.settings
        idle, ignored = (mask[self.features.owners] for mask in (shift.idle, shift.ignored))
        scaling = _held_in_range(self.scaling, self.box, idle)
        ratios = shift.truncated[source.rows]
        first = self.first
        target = None if self.target is None else scaling(self.target)
        closed_form = settings.weighting != "doubly_robust"
        bench = Bench(first.source.x, first.source.groups, target, self.solver, self.sizes, settings.seed, closed_form)
        method = settings.weighting
        if shift.ratio is None or not bench.can_weigh(source.weights * ratios):
            ratios, method = torch.ones_like(ratios), "none"
        candidates = [Candidate(each, ratios, bench, settings.penalty) for each in (first, *self.others)]
        decision = candidates[0].weigh() if method == "auto" else Weighting(settings.weighting, float(method != "none"))
        leader = candidates[0].fit(decision.exponent, method == "doubly_robust")
        members, residuals = zip(leader, *(each.fit(decision.exponent, False, leader[0]) for each in candidates[1:]))
        mass = candidates[0].held_mass
        members, averaged = stack(members, torch.stack(residuals), source.y, mass, bench.target_sample(_SAMPLE_ROWS))

        ensemble = Ensemble(scaling, members, first.noise, decision, self._limits())
        labels, noise = source.y[bench.held], first.noise(bench.x[bench.held])
        predictions = labels - averaged
        if self.shapes_labels:
            weights = source.weights * ratios**decision.exponent
            ensemble = replace(ensemble, label_range=(*source.y.aminmax(dim=0),))
            level = mean_level(ensemble, source.x, source.y, weights, self.shuffled[:_LEVEL_ROWS])
            ensemble = replace(ensemble, level=level)
            predictions = predictions + level * noise.sqrt()[:, None]
        predictions = ensemble.limited(predictions)
        errors = (labels - predictions) * candidates[0].optimism(self.layout.units)

        typical = errors.square().mean(0).sqrt()
        ensemble = self._extrapolating(ensemble, typical, group_count(bench.groups), idle, ignored)
        gauge, doubts = bench.gauge(first.kernel, first.penalty, first.precisions)
        most_doubt = max(1.0, _UNUSUAL_DOUBT * float((doubts / noise).quantile(_NEARLY_ALL)))
        ensemble = replace(ensemble, gauge=gauge, most_doubt=most_doubt)
        scores = errors / (noise + doubts).sqrt()[:, None]
        if bench.grouped:
            scores = scores * allowance_for_few_groups(first.design_effects[bench.held])
        untruncated = (source.weights * shift.ratios[source.rows])[bench.held]
        held = HeldOut(bench.held, bench.groups, mass, untruncated, errors, scores, not bench.splits)
        return Findings(ensemble, held, predictions, self.solver)

    def _rivals(self, source: Source) -> list[list[Family]]:
        """For each member of the average, the families of which the likeliest becomes that member."""
        settings, layout = self.settings, self.layout
        if settings.kernel is not None:
            return [[own_family(settings.kernel, source.x)]]
        rivals = []
        numbers = source.x[:, : layout.numbers]
        if holds_an_embedding(numbers):
            rivals = [embedding_families(source.x, layout)]
            if not some_stand_out(prominence(numbers, source.y)):
                return rivals
        shaped = self.shapes_labels
        tables = table_families(source.x, layout)
        *plain, last = ([replace(each, root=each.root and shaped, uneven_noise=shaped)] for each in tables)
        if not settings.measurements:
            return [last, *rivals]  # a pilot, for which a full metric would learn too much from labels of one bit
        return [*plain, *rivals, last]  # `Ensemble` looks for the root last

    def _solver(self, x: Tensor, family: Family) -> Solver | Patches:
        settings = self.settings
        # Far rows of an embedding count almost as much as near ones, so patches would lose more than they save.
        most_rows = self.sizes.exact_rows if family.isotropic else self.sizes.leave_one_out_rows
        if len(x) > most_rows and settings.flexible and settings.solver is None and settings.penalty is None:
            return Patches.for_rows(x, self.layout.width, self.sizes, settings.seed)
        solver = solver_for(x, settings.solver, self.sizes, settings.seed, settings.kernel is None)
        if solver.given_rows is not None:
            solver = solver.with_rows(self.scaling(solver.given_rows.to(x.device)))
        choose(solver, Job(family.kernel, x[:1], len(x), self.source.y.shape[1]))  # refuses before any learning
        return solver

    def _limits(self) -> tuple[Tensor, Tensor] | None:
        """The labels' floor and cap. Those of labels that are all 0 or 1 hold whatever the kernel."""
        y = self.source.y
        binary = ((y == 0) | (y == 1)).all(0)
        if not (self.shapes_labels or binary.any()):
            return None
        floor, cap = label_limits(self.source.x[:, self.features.have_role("number")], y)
        if not self.shapes_labels:
            floor, cap = torch.full_like(floor, -torch.inf), torch.full_like(cap, torch.inf)
        return floor.masked_fill(binary, 0), cap.masked_fill(binary, 1)

    def _extrapolating(self, ensemble: Ensemble, errors: Tensor, count: int, idle: Tensor, ignored: Tensor) -> Ensemble:
        x, box, isotropic = self.source.x, self.box, self.first.family.isotropic
        columns = box.gain.nonzero()[: 0 if isotropic else None, 0]
        if len(columns) > FEWEST_EMBEDDING_FEATURES:  # following all would take time quadratic in their number
            columns = columns[prominence(box(x)[:, columns], self.source.y).topk(FEWEST_EMBEDDING_FEATURES).indices]
        slopes = Slopes(ensemble, x[self.shuffled[:_SAMPLE_ROWS]], box, columns, errors, count)
        ensemble = replace(ensemble, reach=slopes.reach(idle, ignored | ~self.features.have_role("number")))
        if self.settings.kernel is not None or not len(columns):
            return ensemble
        # Along a straight feature, the line carries on better than the kernels do.
        scaling = _held_in_range(ensemble.scaling, box, slopes.straight)
        wild = (x.amin(0) < box.low, x.amax(0) > box.high)
        return replace(ensemble, scaling=scaling, trend=slopes.trend(scaling, wild))


def _held_in_range(scaling: Scaling, box: Scaling, columns: Tensor) -> Scaling:
    """With the features in the mask ``columns`` (p,) clamped to the limits of ``box``."""
    return replace(scaling, low=box.low.where(columns, scaling.low), high=box.high.where(columns, scaling.high))


def _scaling(kernel: nn.Module | None, x: Tensor, limits: tuple[Tensor, Tensor], features: KernelFeatures) -> Scaling:
    if kernel is None:
        return features.for_numbers_only(standardise(x, limits))
    if has_units(kernel):
        return keep_units(x)
    if any(isinstance(part, Linear | Polynomial) for part in kernel.modules()):
        return features.for_numbers_only(standardise(x))
    # Wild values must not set the unit. Stationary kernels cannot tell very far rows from rows further still.
    scaling = standardise(x, limits)
    reach = _FARTHEST / scaling.gain
    return features.for_numbers_only(replace(scaling, low=scaling.centre - reach, high=scaling.centre + reach))
