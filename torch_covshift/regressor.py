"""The whole job in one call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import (
    Columns,
    Data,
    as_features,
    as_groups,
    as_labels,
    column_names,
    like_input,
    one_of,
    positive_number,
    require_same_order,
)
from .intervals import check_coverage, conformal_radius
from .kernels.base import as_kernel, own_copy
from .preprocessing.copies import Source
from .queries import as_queries, row_wise
from .ratios import Ratio
from .ratios.reading import Ignore
from .report import Report
from .runtime.precision import full_precision
from .runtime.randomness import check_seed
from .search.calibration import outweighed, share_infinite
from .search.ensemble import Ensemble
from .search.regression import WEIGHTINGS, Search, Settings
from .search.shift import RatioFunction, ShiftEstimator, ratios_at
from .selection.validation import labelled_rows, require_groups, target_rows, usable_weights
from .solvers import Solver
from .solvers.base import check_solver
from .solvers.precision import label_dtype
from .state import Model, saved_as


@saved_as("ShiftFit")
@dataclass(frozen=True)
class ShiftFit:
    ensemble: Ensemble
    ratio: Ratio | None  # an estimated one; a known one stays with the regressor, as it may not be savable
    ratios: Tensor  # (n,) at the source rows, untruncated; ones without a ratio
    held_ratios: Tensor  # (h,) at the rows of the scores, times their survey weights
    scores: Tensor  # (h, k): held-out residuals over their expected size
    label_shape: tuple[int, ...]
    columns: Columns
    report: Report
    held_predictions: Tensor | None = None  # (n, k)
    dtype: torch.dtype = torch.float32  # the least precision that keeps the digits of the predictions


@saved_as("ShiftRegressor")
class ShiftRegressor(Model[ShiftFit]):
    """Regression for a target sample whose inputs are distributed unlike the labelled source's.

    Args:
        kernel: replaces the three learned Matern kernels. Its parameters are learned too, unless they are frozen.
        ratio: an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
        weighting: "auto" (weights only where held-out rows show a gain), "none", "truncated" or "doubly_robust".
        solver: by default chosen from the number of rows and the device.
        seed: one seed gives one fit.
        penalty: as in `KernelRidge`; by default chosen from held-out rows.
        ignore: the names or positions of columns that the fit may use but the ratio may not, such as a year.
    """

    kernel: nn.Module | None
    ratio: RatioFunction | None
    weighting: str
    solver: Solver | None
    seed: int
    penalty: float | None
    ignore: Ignore = ()

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: RatioFunction | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        penalty: float | None = None,
        ignore: Ignore = (),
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
        self.penalty = None if penalty is None else positive_number(penalty, "penalty")
        self.ignore = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else ignore

    @full_precision()
    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(self, x: Data, y: Data, x_target: Data = None, weights: Data = None, groups: Data = None) -> Self:
        """Fit the labelled source for the unlabelled target.

        Args:
            x, y: source rows (n, d), and labels (n,) or (n, k).
            x_target: (m, d) rows; by default the target is like the source.
            weights: (n,) survey weights on any scale, for the fit, the ratio and the intervals; by default ones.
            groups: (n,) labels of any type for units such as persons, which are then held out whole. By default
                they are inferred, if source rows lie nearer to each other than target rows lie to them.
        """
        require_same_order(x, y, weights, groups)
        rows, labels = labelled_rows(x, y)
        columns = column_names(x)
        target = None if x_target is None else target_rows(x_target, rows, columns)
        weights = usable_weights(weights, rows, "weights")
        codes = as_groups(groups, rows)
        source = Source.of(rows, labels, weights, codes)
        if len(source.x) < 2:
            raise ValueError("x needs at least 2 rows whose weights are not 0")
        require_groups(source.groups)
        given_groups = None if groups is None else codes
        estimator = ShiftEstimator(x, x_target, rows, weights, given_groups, self.ratio, self.ignore, self.seed)
        needs = {"doubly_robust": estimator.has_target, "truncated": estimator.has_ratio}
        if not needs.get(self.weighting, True):
            raise ValueError(f"weighting={self.weighting!r} needs x_target")

        search = Search(source, target, self._settings(columns, rows.shape[1]))
        shift = estimator.estimate(search.idle_columns)
        shift = estimator.with_groups(shift, search.match_groups(shift))
        shift.warn()
        found = search.run(shift)

        held_ratios = found.held.ratios
        infinite = None if target is None else share_infinite(target, shift.ratio, held_ratios, found.ensemble.reach)
        predictions = torch.full_like(source.y, torch.nan).index_copy_(0, found.held.rows, found.predictions)
        self.state = ShiftFit(
            ensemble=found.ensemble,
            ratio=shift.ratio if isinstance(shift.ratio, Ratio) else None,
            ratios=shift.ratios,
            held_ratios=held_ratios,
            scores=found.held.scores,
            label_shape=tuple(as_labels(y, rows).shape[1:]),
            columns=columns,
            report=Report.of(source, shift, found, infinite, self.penalty is not None),
            held_predictions=source.as_given(predictions),
            dtype=label_dtype(source.y),
        )
        return self

    def forward(self, x: Data) -> Tensor:
        """Predictions (q,) or (q, k), on the model's device; differentiable in x.

        They have the dtype of x, or float64 where float32 would lose the labels' digits.
        """
        return row_wise(self._predictions, x, self.state.report.features)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise."""
        return like_input(self(x), x)

    @torch.no_grad()
    @full_precision()
    def interval(self, x: Data, coverage: float = 0.9) -> tuple[Any, Any]:
        """The ends of weighted conformal intervals for the labels at target rows x, for each output on its own.

        They widen away from the source, and stop at a floor or a cap of the labels. Both ends are infinite at rows
        that the source has too little weight to vouch for.
        """
        state, rows, coverage = self.state, self._rows(x), check_coverage(coverage)
        quantiles = conformal_radius(state.scores, state.held_ratios, self._ratios_at(rows), coverage)
        low, high = state.ensemble.interval(rows, quantiles)
        return like_input(self._shaped(low, rows), x), like_input(self._shaped(high, rows), x)

    @torch.no_grad()
    @full_precision()
    def supported(self, x: Data) -> Any:
        """(q,) bool: whether the source can vouch for each row.

        It cannot if the 90% interval is infinite, or if the row is farther from the source than held-out rows were.
        """
        state, rows = self.state, self._rows(x)
        return like_input(state.ensemble.is_near(rows) & ~outweighed(state.held_ratios, self._ratios_at(rows)), x)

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
        """(n,) or (n, k) in float64: each source row as fits without its group predict it; NaN if never held out."""
        state = self.state
        if state.held_predictions is None:
            raise ValueError("this model was saved without held-out predictions: fit it again")
        return state.held_predictions.reshape(-1, *state.label_shape).clone()

    def _settings(self, columns: Columns, width: int) -> Settings:
        solver = self.solver
        if solver is not None and solver.given_rows is not None:
            solver = solver.with_rows(as_features(solver.given_rows, "centers", columns=columns, width=width))
        kernel = None if self.kernel is None else own_copy(self.kernel)
        return Settings(kernel, self.weighting, self.penalty, solver, self.seed)

    def _ratios_at(self, rows: Tensor) -> Tensor:
        state = self.state
        if state.ratio is not None or state.report.ratio is None:
            return ratios_at(state.ratio, rows)
        if self.ratio is None or isinstance(self.ratio, Ratio):
            raise ValueError(f"this model was fitted with a {state.report.ratio} ratio: construct it with that ratio")
        return ratios_at(self.ratio, rows)

    @full_precision()
    def _predictions(self, x: Data) -> Tensor:
        rows = self._rows(x)
        return self._shaped(self.state.ensemble(rows), rows)

    def _rows(self, x: Data) -> Tensor:
        state = self.state
        return as_queries(x, columns=state.columns, width=state.report.features).to(state.scores.device)

    def _shaped(self, values: Tensor, rows: Tensor) -> Tensor:
        state = self.state
        return (values if state.label_shape else values[:, 0]).to(torch.promote_types(rows.dtype, state.dtype))
