"""The whole job in one call."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import Columns, Data, as_features, as_labels, as_ratios, column_names, like_input, one_of, positive_number
from .intervals import check_coverage, conformal_radius
from .kernels.base import as_kernel, own_copy
from .ratios import Classifier, Ratio, diagnose, truncate
from .report import Report
from .runtime.precision import full_precision
from .runtime.randomness import check_seed
from .search.ensemble import WEIGHTINGS, Ensemble, fit_ensemble
from .search.trials import solver_for
from .selection.validation import labelled_rows, target_rows
from .solvers import Nystrom, Solver
from .state import Model, saved_as


@saved_as("ShiftFit")
@dataclass(frozen=True)
class ShiftFit:
    ensemble: Ensemble
    ratio: Ratio | None  # an estimated one; a known one stays with the regressor, as it may not be savable
    ratios: Tensor  # (n,) at the source rows, untruncated; ones without a ratio
    held_ratios: Tensor  # (h,) at the rows of the scores
    scores: Tensor  # (h, k): held-out residuals over the noise scale
    label_shape: tuple[int, ...]
    columns: Columns
    report: Report


@saved_as("ShiftRegressor")
class ShiftRegressor(Model[ShiftFit]):
    """Regression for a target sample whose inputs are distributed unlike the labelled source's.

    ``kernel`` replaces the three learned Matern kernels. Its parameters are learned too, unless they are frozen.
    ``ratio`` is an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
    ``weighting`` is "auto" (weights only where held-out rows show a gain), "none", "truncated" or "doubly_robust".
    ``solver`` and ``penalty`` are otherwise chosen from the size and from held-out rows.
    """

    kernel: nn.Module | None
    ratio: Callable[[Tensor], Data] | None
    weighting: str
    solver: Solver | None
    seed: int
    penalty: float | None

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: Callable[[Tensor], Data] | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        penalty: float | None = None,
    ) -> None:
        super().__init__()
        one_of(weighting, "weighting", WEIGHTINGS)
        if ratio is not None and (isinstance(ratio, type) or not callable(ratio)):
            raise TypeError(f"ratio must be None, an instance such as ratios.ULSIF() or a function, not {ratio!r}")
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be None or an instance such as solvers.Nystrom(), not {solver!r}")
        self.kernel = None if kernel is None else as_kernel(kernel)
        self.ratio, self.weighting, self.solver, self.seed = ratio, weighting, solver, check_seed(seed)
        self.penalty = None if penalty is None else positive_number(penalty, "penalty")

    @full_precision()
    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(self, x: Data, y: Data, x_target: Data = None) -> Self:
        """Fit source rows x (n, d) and labels y (n,) or (n, k), for the unlabelled rows x_target (m, d) if given."""
        (rows, labels), columns = labelled_rows(x, y), column_names(x)
        target = None if x_target is None else target_rows(x_target, rows, columns)
        solver = solver_for(rows, self.solver, self.seed, default_kernels=self.kernel is None)
        if isinstance(solver, Nystrom) and not isinstance(solver.centers, str):
            solver = replace(
                solver, centers=as_features(solver.centers, "centers", columns=columns, width=rows.shape[1])
            )
        estimated = self._estimated_ratio(rows, target, columns)
        ratio = estimated or self._known_ratio()
        if target is None and (self.weighting == "doubly_robust" or (self.weighting == "truncated" and ratio is None)):
            raise ValueError(f"weighting={self.weighting!r} needs x_target")
        ratios = _ratios_at(ratio, rows)
        if ratios.isinf().any():
            raise ValueError(f"ratio is infinite at row {int(ratios.isinf().nonzero()[0])} of x")
        shift = None if target is None else diagnose(source=x, target=x_target, weights=ratios)
        if shift is not None:
            shift.warn()
        options: dict[str, Any] = {name: getattr(self, name) for name in ("weighting", "penalty", "seed")}
        options["kernel"] = None if self.kernel is None else own_copy(self.kernel)
        outcome = fit_ensemble(
            rows, labels, target, None if ratio is None else truncate(ratios), solver=solver, **options
        )
        report = Report.of(outcome, rows, shift, ratio, solver, forced_penalty=self.penalty is not None)
        scores = outcome.residuals / outcome.ensemble.noise_scale(rows[outcome.held])
        label_shape = tuple(as_labels(y, rows).shape[1:])
        self.state = ShiftFit(
            outcome.ensemble, estimated, ratios, ratios[outcome.held], scores, label_shape, columns, report
        )
        return self

    @full_precision()
    def forward(self, x: Data) -> Tensor:
        """Predictions (q,) or (q, k), on the model's device and in the dtype of x; differentiable in x."""
        rows = self._rows(x)
        return self._shaped(self.state.ensemble(rows), rows)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise."""
        return like_input(self(x), x)

    @torch.no_grad()
    @full_precision()
    def interval(self, x: Data, coverage: float = 0.9) -> tuple[Any, Any]:
        """The ends of weighted conformal intervals for the labels at target rows x, for each output on its own.

        They are infinite at rows that the source has too little weight to vouch for.
        """
        state, rows, coverage = self.state, self._rows(x), check_coverage(coverage)
        ratio = state.ratio or (self._known_ratio() if state.report.ratio else None)
        if ratio is None and state.report.ratio:
            raise ValueError(f"this model was fitted with a {state.report.ratio} ratio: construct it with that ratio")
        radius = conformal_radius(state.scores, state.held_ratios, _ratios_at(ratio, rows), coverage)
        middle, radius = state.ensemble(rows), radius * state.ensemble.noise_scale(rows)
        return like_input(self._shaped(middle - radius, rows), x), like_input(self._shaped(middle + radius, rows), x)

    @property
    def report(self) -> Report:
        """What was chosen and why. Print it, or read its fields."""
        return self.state.report

    @property
    def ratios(self) -> Tensor:
        """(n,): q / p at the source rows, before truncation."""
        return self.state.ratios.clone()

    def _estimated_ratio(self, rows: Tensor, target: Tensor | None, columns: Columns) -> Ratio | None:
        if isinstance(self.ratio, Ratio) and self.ratio.fitted:
            if columns and self.ratio.state.columns not in (None, columns):
                raise ValueError(f"ratio was fitted on the columns {self.ratio.state.columns}, but x has {columns}")
            return copy.deepcopy(self.ratio).to(rows.device)
        if target is None or self._known_ratio() is not None:
            return None
        ratio = copy.deepcopy(self.ratio) if isinstance(self.ratio, Ratio) else Classifier(seed=self.seed)
        return ratio.fit(source=rows, target=target, check_overlap=False)

    def _known_ratio(self) -> Callable[[Tensor], Data] | None:
        return None if isinstance(self.ratio, Ratio) else self.ratio

    def _rows(self, x: Data) -> Tensor:
        state = self.state
        return as_features(x, columns=state.columns, width=state.report.features).to(state.scores.device)

    def _shaped(self, values: Tensor, rows: Tensor) -> Tensor:
        return (values if self.state.label_shape else values[:, 0]).to(rows.dtype)


def _ratios_at(ratio: Callable[[Tensor], Data] | None, rows: Tensor) -> Tensor:
    if ratio is None:
        return rows.new_ones(len(rows), dtype=torch.float64)
    values = as_ratios(ratio(rows), "ratio").detach().to(rows.device, torch.float64, copy=True).reshape(-1)
    if len(values) != len(rows):
        raise ValueError(f"ratio must give one value for each of {len(rows)} rows, not {len(values)}")
    return values
