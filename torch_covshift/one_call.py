"""What `ShiftRegressor` and `ShiftClassifier` share: reading tables, the shift, the saved fit and the target's mean."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .errors import OverlapWarning
from .inputs import Columns, Data, as_groups, like_input, one_of
from .kernels import Matern
from .kernels.base import as_kernel, own_copy
from .preprocessing.copies import Source
from .preprocessing.schema import Schema
from .preprocessing.tables import Tables
from .queries import as_queries
from .ratios import Ratio
from .ratios.reading import Ignore
from .ratios.samples import Sample
from .report import Report
from .runtime.precision import full_precision
from .runtime.randomness import check_seed
from .search.calibration import outweighed
from .search.columns import column_reports
from .search.effects import column_effects, doubt_of_new_levels
from .search.ensemble import Ensemble
from .search.families import example_kernel, has_units, treats_features_alike
from .search.features import KernelFeatures
from .search.means import TargetMean, target_mean
from .search.regression import WEIGHTINGS, Findings, Search, Settings
from .search.shift import RatioFunction, Shift, ShiftEstimator, ratios_at
from .selection.validation import holdout_order, require_groups
from .solvers import Solver
from .solvers.base import check_solver
from .state import Model, saved_as

MOST_MEAN_ROWS = 20_000  # of the target, for its mean and its share of infinite intervals


@saved_as("TableFit")
@dataclass(frozen=True)
class TableFit:
    """How a fit reads a table, and what it makes of a level or a gap that the source lacks."""

    schema: Schema
    features: KernelFeatures
    new_level_doubts: Tensor  # (d,) in squared typical errors
    watched: Tensor  # (d,) bool: the columns in which such a row is unsupported


@saved_as("ShiftFit")
@dataclass(frozen=True)
class ShiftFit:
    ensemble: Ensemble
    ratio: Ratio | None  # an estimated one; a known one stays with the model, as it may not be savable
    ratios: Tensor  # (n,) at the source rows, untruncated; ones without a ratio
    held_ratios: Tensor  # (h,) at the rows of the scores, times their survey weights
    scores: Tensor  # (h, k): held-out residuals over their expected size; for classes, 1 - p(true class)
    label_shape: tuple[int, ...]
    columns: Columns
    report: Report
    held_predictions: Tensor | None = None  # (n, k)
    dtype: torch.dtype = torch.float32  # the least precision that keeps the digits of the predictions
    table: TableFit | None = None  # None in a fit that was saved without one, which takes only finite numbers
    mean: TargetMean | None = None


Fit = TypeVar("Fit", bound=ShiftFit)


class Queries(NamedTuple):
    rows: Tensor  # (q, p), as the ensemble takes them
    ratios: Tensor  # (q,)
    new_level_doubts: Tensor  # (q,)
    has_new_levels: Tensor  # (q,) bool, in a watched column


class ShiftModel(Model[Fit]):
    """The base of the one-call models."""

    kernel: nn.Module | None
    ratio: RatioFunction | None
    weighting: str
    solver: Solver | None
    seed: int
    ignore: Ignore = ()

    def __init__(
        self,
        kernel: nn.Module | None,
        ratio: RatioFunction | None,
        weighting: str,
        solver: Solver | None,
        seed: int,
        ignore: Ignore,
    ) -> None:
        super().__init__()
        one_of(weighting, "weighting", WEIGHTINGS)
        if ratio is not None and (isinstance(ratio, type) or not callable(ratio)):
            raise TypeError(f"ratio must be None, an instance such as ratios.ULSIF() or a function, not {ratio!r}")
        self.kernel = None if kernel is None else as_kernel(kernel)
        self.ratio = ratio
        self.weighting = weighting
        self.solver = check_solver(solver)
        self.seed = check_seed(seed)
        self.ignore = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else ignore

    @torch.no_grad()
    @full_precision()
    def supported(self, x: Data) -> Any:
        """(q,) bool: whether the source can vouch for each row.

        It cannot if a 90% interval is infinite, if the row is farther from the source than held-out rows were, or if
        it has a level or a gap that the source lacks.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        state, queries = self.state, self._queries(x)
        near = state.ensemble.is_near(queries.rows) & ~queries.has_new_levels
        return like_input(near & ~outweighed(state.held_ratios, queries.ratios), x)

    def target_mean(self) -> TargetMean:
        """The mean label of the population behind ``x_target``, or each class's share of it, with a standard error.

        Where the overlap is poor the standard error is infinite, and there is an `OverlapWarning`.
        """
        state = self.state
        if state.report.shift is None:
            raise ValueError("target_mean needs a fit with x_target")
        if state.mean is None:
            raise ValueError("this model was saved without the target's mean: fit it again")
        if not state.mean.known:
            message = "the source does not cover the target, so the target's mean is unknown: see model.report"
            warnings.warn(message, OverlapWarning, stacklevel=2)
        mean = copy.deepcopy(state.mean)
        if state.label_shape:
            return mean
        return replace(mean, value=mean.value.item(), standard_error=mean.standard_error.item())

    @property
    def report(self) -> Report:
        """What was chosen and why. Print it, or read its fields."""
        return self.state.report

    @property
    def ratios(self) -> Tensor:
        """(n,): q / p at the source rows, before truncation."""
        return self.state.ratios.clone()

    @property
    def held_out_predictions(self) -> Tensor:
        """Each source row as fits without its group predict it, in float64; NaN if it was never held out.

        They are (n,) or (n, k) like the labels, or for a classifier the probabilities (n, classes).
        """
        state = self.state
        if state.held_predictions is None:
            raise ValueError("this model was saved without held-out predictions: fit it again")
        return state.held_predictions.reshape(-1, *state.label_shape).clone()

    def _begin(self, tables: Tables, labels: Tensor, penalty: float | None, measurements: bool) -> tuple[Search, Shift]:
        """Check the rest of the input, learn the first kernel for labels (N, k), and estimate the shift."""
        kernel, solver = self.kernel, self.solver
        if kernel is None and solver is not None and not solver.takes(example_kernel()):
            kernel = Matern()
        features = KernelFeatures.of(tables.schema, tables.cells, tables.weights, kernel is None, self.seed)
        groups = as_groups(None, labels) if tables.groups is None else tables.groups
        source = Source.of(features(tables.cells), labels, tables.weights, groups)
        if len(source.x) < 2:
            raise ValueError("x needs at least 2 rows whose weights are not 0")
        require_groups(source.groups)
        moved = features.moved_columns(tables.schema)
        if kernel is not None and moved and has_units(kernel) and not treats_features_alike(kernel, source.x):
            raise ValueError(
                f"kernel goes by the features' positions, but the kind or the gaps of the column {moved[0]!r} change "
                "those: pass only numbers without gaps or ids, or a kernel that treats all features alike"
            )
        estimator = ShiftEstimator(tables, self.ratio, self.ignore, self.seed)
        needs = {"doubly_robust": estimator.has_target, "truncated": estimator.has_ratio}
        if not needs.get(self.weighting, True):
            raise ValueError(f"weighting={self.weighting!r} needs x_target")
        if solver is not None and solver.given_rows is not None:
            solver = solver.with_rows(features(tables.schema(solver.given_rows, "centers").to(labels.device)))
        kernel = None if kernel is None else own_copy(kernel)

        target = None if tables.target_cells is None else features(tables.present_cells())
        search = Search(
            source, target, features, Settings(kernel, self.weighting, penalty, solver, self.seed, measurements)
        )
        shift = estimator.estimate(partial(search.idle_columns, tables.cells))
        shift = estimator.with_groups(shift, search.match_groups(shift))
        shift.warn()
        return search, shift

    def _shared_fields(
        self,
        tables: Tables,
        search: Search,
        shift: Shift,
        found: Findings,
        labels: Tensor,
        predict: Callable[[Tensor], Tensor],
    ) -> dict[str, Any]:
        """Of a `ShiftFit`. ``labels`` (n, k) are those of the search's rows, and ``predict`` estimates them."""
        source, features, schema, held = search.source, search.features, tables.schema, found.held
        sample = tables.cells[source.rows[search.shuffled[: 2**10]]]
        effects = column_effects(lambda cells: predict(features(cells)), sample, schema)
        doubts = doubt_of_new_levels(effects, held.errors.square().mean(0).sqrt(), schema)
        mean, share_infinite, unseen = None, None, None
        if tables.target_cells is not None and search.target is not None and shift.target_groups is not None:
            present, weights = tables.present_target()
            order = holdout_order(len(present), self.seed, labels.device)[:MOST_MEAN_ROWS]
            some = present[order]
            rows, ratios = (
                search.target[order],
                ratios_at(shift.ratio, tables.x_target, tables.target_cells, schema),
            )
            infinite = outweighed(held.ratios, ratios[some]) | found.ensemble.is_unbounded(rows)
            target = Sample.of(rows, weights[order], shift.target_groups[order])
            share_infinite = float(target.mean(infinite.double()))
            unseen = target.mean(features.encoding.unseen(tables.target_cells[some]).double())
            mean = target_mean(search, shift, found, labels, target, predict(rows))
        predictions = torch.full_like(labels, torch.nan).index_copy_(0, held.rows, found.predictions)
        return {
            "ensemble": found.ensemble,
            "ratio": shift.ratio if isinstance(shift.ratio, Ratio) else None,
            "ratios": shift.ratios,
            "held_ratios": held.ratios,
            "scores": held.scores,
            "columns": schema.names,
            "report": Report.of(search, shift, found, share_infinite, column_reports(schema, effects, unseen, shift)),
            "held_predictions": source.as_given(predictions),
            "table": TableFit(schema, features, doubts, ~(shift.idle | shift.ignored)),
            "mean": mean,
        }

    def _cells(self, x: Data) -> Tensor:
        state = self.state
        if state.table is None:
            return as_queries(x, columns=state.columns, width=state.report.features).to(state.scores.device)
        return state.table.schema(x).to(state.scores.device)

    def _rows(self, cells: Tensor) -> Tensor:
        return cells if self.state.table is None else self.state.table.features(cells)

    def _queries(self, x: Data) -> Queries:
        table, cells = self.state.table, self._cells(x)
        ratios = ratios_at(self._ratio(), x, cells, None if table is None else table.schema)
        if table is None:
            return Queries(cells, ratios, torch.zeros_like(ratios), torch.zeros_like(ratios, dtype=torch.bool))
        new = table.features.encoding.unseen(cells)
        return Queries(self._rows(cells), ratios, new.double() @ table.new_level_doubts, (new & table.watched).any(1))

    def _ratio(self) -> RatioFunction | None:
        state = self.state
        if state.ratio is not None or state.report.ratio is None:
            return state.ratio
        if self.ratio is None or isinstance(self.ratio, Ratio):
            raise ValueError(f"this model was fitted with a {state.report.ratio} ratio: construct it with that ratio")
        return self.ratio
