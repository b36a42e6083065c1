"""The search behind `ShiftRegressor`: learn kernels, decide on weights, pick penalties, and average."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..kernels import Linear, Matern, Polynomial
from ..preprocessing.copies import Source
from ..preprocessing.labels import label_limits
from ..preprocessing.scaling import Scaling, keep_units, plausible_range, standardise
from ..ridge import ridge_path
from ..selection.sizes import sizes_for
from ..selection.validation import group_count, holdout_order
from ..solvers import Job, Solver, choose
from .calibration import HeldOut, allowance_for_few_groups
from .candidates import Candidate, Weighting
from .ensemble import Ensemble, mean_level, stack
from .extrapolation import Slopes, hardly_used, source_range
from .families import default_families, has_units, own_family
from .learning import Learned
from .matching import match_distances
from .shift import Shift
from .trials import Bench, solver_for

WEIGHTINGS = ("auto", "none", "truncated", "doubly_robust")

_FEWEST_NESTED_GROUPS = 10
_SAMPLE_ROWS = 1000  # for comparing members, taking slopes and pilot fits
_LEVEL_ROWS = 4000
_FARTHEST = 1e4  # standard deviations
# A row is unsupported with twice the doubt of nearly all held-out rows, unless that is still less than its noise.
_UNUSUAL_DOUBT, _NEARLY_ALL = 2.0, 0.99


@dataclass(frozen=True)
class Settings:
    """The arguments of `ShiftRegressor` that bear on the search."""

    kernel: nn.Module | None
    weighting: str
    penalty: float | None
    solver: Solver | None
    seed: int


@dataclass(frozen=True)
class Findings:
    ensemble: Ensemble
    held: HeldOut
    predictions: Tensor  # (h, k) at the held-out rows, each from fits without its group
    solver: Solver


class Search:
    """Making it scales the rows and learns the first kernel, which needs no ratio. `run` does the rest."""

    def __init__(self, source: Source, target: Tensor | None, settings: Settings) -> None:
        if settings.weighting == "doubly_robust" and group_count(source.groups) < _FEWEST_NESTED_GROUPS:
            raise ValueError(
                f"weighting='doubly_robust' needs at least {_FEWEST_NESTED_GROUPS} rows or groups, for folds in folds"
            )
        self.source = source
        self.target = target
        self.settings = settings
        self.sizes = sizes_for(source.x.device)
        kernel = settings.kernel
        self.solver = solver_for(source.x, settings.solver, self.sizes, settings.seed, default_kernels=kernel is None)
        if kernel is None and not self.solver.takes(default_families(source.x[:2].double())[0].kernel):
            kernel = Matern()
        self.clamps = kernel is None
        # The published estimators have one kernel, plain labels and no weights but the ratio's.
        self.flexible = kernel is None and settings.weighting in ("auto", "none")
        limits = plausible_range(source.x, target, source.y)
        self.box = source_range(source.x, limits)
        self.scaling = _scaling(kernel, source.x, limits)
        x = self.scaling(source.x)
        if self.solver.given_rows is not None:
            self.solver = self.solver.with_rows(self.scaling(self.solver.given_rows.to(x.device)))
        families = default_families(x) if kernel is None else [own_family(kernel, x)]
        choose(self.solver, Job(families[0].kernel, x[:1], len(x), source.y.shape[1]))  # refuses before any learning
        self.other_families = families[1:] if self.flexible else []
        self.first = Learned(families[0], replace(source, x=x), self.flexible, settings.seed)
        self.shuffled = holdout_order(len(x), settings.seed, x.device)

    def idle_columns(self, columns: list[int]) -> list[int]:
        """Those of ``columns`` that vary in the source but that a pilot fit hardly uses."""
        first, rows = self.first, self.shuffled[:_SAMPLE_ROWS]
        penalty = first.penalty * len(self.shuffled) / len(rows)
        x, labels, precisions = first.source.x[rows], first.labels[rows], first.precisions[rows]
        path = ridge_path(first.kernel, x, labels, [penalty], precisions, leave_one_out=True)
        pilot, errors = path.select(0), path.loo_residuals[0].square().mean(0).sqrt()

        def is_idle(column: int) -> bool:
            return hardly_used(lambda x: pilot(self.scaling(x)), self.source.x[rows], column, errors, len(rows))

        return [column for column in columns if self.box.gain[column] > 0 and is_idle(column)]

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
        scaling = _held_in_range(self.scaling, self.box, shift.idle)
        ratios = shift.truncated[source.rows]
        first = self.first
        target = None if self.target is None else scaling(self.target)
        closed_form = settings.weighting != "doubly_robust"
        bench = Bench(first.source.x, first.source.groups, target, self.solver, self.sizes, settings.seed, closed_form)
        method = settings.weighting
        if shift.ratio is None or not bench.can_weigh(source.weights * ratios):
            ratios, method = torch.ones_like(ratios), "none"
        others = [Learned(family, first.source, self.flexible, settings.seed) for family in self.other_families]
        candidates = [Candidate(each, ratios, bench, settings.penalty) for each in (first, *others)]
        decision = candidates[0].weigh() if method == "auto" else Weighting(settings.weighting, float(method != "none"))
        members, residuals = zip(*(each.fit(decision.exponent, method == "doubly_robust") for each in candidates))
        mass = candidates[0].held_mass
        members, averaged = stack(members, torch.stack(residuals), source.y, mass, bench.target_sample(_SAMPLE_ROWS))

        ensemble = Ensemble(scaling, members, first.noise, decision)
        labels, noise = source.y[bench.held], first.noise(bench.x[bench.held])
        predictions = labels - averaged
        if self.flexible:
            ensemble = replace(
                ensemble, limits=label_limits(source.x, source.y), label_range=(*source.y.aminmax(dim=0),)
            )
            weights = source.weights * ratios**decision.exponent
            level = mean_level(ensemble, source.x, source.y, weights, self.shuffled[:_LEVEL_ROWS])
            ensemble = replace(ensemble, level=level)
            predictions = ensemble.limited(predictions + level * noise.sqrt()[:, None])
        errors = (labels - predictions) * candidates[0].optimism()

        ensemble = self._extrapolating(ensemble, errors.square().mean(0).sqrt(), group_count(bench.groups), shift)
        gauge, doubts = bench.gauge(first.kernel, first.penalty, first.precisions)
        most_doubt = max(1.0, _UNUSUAL_DOUBT * float((doubts / noise).quantile(_NEARLY_ALL)))
        ensemble = replace(ensemble, gauge=gauge, most_doubt=most_doubt)
        scores = errors / (noise + doubts).sqrt()[:, None]
        if bench.grouped:
            scores = scores * allowance_for_few_groups(first.design_effects[bench.held])
        untruncated = (source.weights * shift.ratios[source.rows])[bench.held]
        held = HeldOut(bench.held, bench.groups, mass, untruncated, errors, scores, not bench.splits)
        return Findings(ensemble, held, predictions, self.solver)

    def _extrapolating(self, ensemble: Ensemble, errors: Tensor, count: int, shift: Shift) -> Ensemble:
        x, box = self.source.x, self.box
        slopes = Slopes(ensemble, x[self.shuffled[:_SAMPLE_ROWS]], box, errors, count)
        ensemble = replace(ensemble, reach=slopes.reach(shift.idle, shift.ignored))
        if not self.clamps:
            return ensemble
        # Along a straight feature, the line carries on better than the kernels do.
        scaling = _held_in_range(ensemble.scaling, box, slopes.straight)
        wild = (x.amin(0) < box.low, x.amax(0) > box.high)
        return replace(ensemble, scaling=scaling, trend=slopes.trend(scaling, wild))


def _held_in_range(scaling: Scaling, box: Scaling, columns: Tensor) -> Scaling:
    """With the features in the mask ``columns`` (d,) clamped to the limits of ``box``."""
    return replace(scaling, low=box.low.where(columns, scaling.low), high=box.high.where(columns, scaling.high))


def _scaling(kernel: nn.Module | None, x: Tensor, limits: tuple[Tensor, Tensor]) -> Scaling:
    if kernel is None:
        return standardise(x, limits)
    if has_units(kernel):
        return keep_units(x)
    if any(isinstance(part, Linear | Polynomial) for part in kernel.modules()):
        return standardise(x)
    # Wild values must not set the unit. Stationary kernels cannot tell very far rows from rows further still.
    scaling = standardise(x, limits)
    reach = _FARTHEST / scaling.gain
    return replace(scaling, low=scaling.centre - reach, high=scaling.centre + reach)
