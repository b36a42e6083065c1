"""Regression under covariate shift in one call."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from .inputs import Data, as_labels, like_input, positive_number, require_same_order
from .intervals import check_coverage, conformal_radius
from .one_call import ShiftFit, ShiftModel
from .preprocessing.tables import Tables
from .queries import row_wise
from .ratios.reading import Ignore
from .runtime.precision import full_precision
from .search.shift import RatioFunction
from .solvers import Solver
from .solvers.precision import label_dtype
from .state import saved_as


@saved_as("ShiftRegressor")
class ShiftRegressor(ShiftModel[ShiftFit]):
    """Regression for a target sample whose inputs are distributed unlike the labelled source's.

    Args:
        kernel: replaces the default kernels. Its parameters are learned too, unless they are frozen.
        ratio: an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
        weighting: "auto" (the default: weights only where held-out rows show a gain), "none", "truncated" or
            "doubly_robust".
        solver: by default chosen from the number of rows and the device.
        seed: one seed gives one fit; default 0.
        penalty: as in `KernelRidge`; by default chosen from held-out rows.
        ignore: the names or positions of columns that the fit may use but the ratio may not, such as a year; by
            default none.
    """

    penalty: float | None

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
        super().__init__(kernel, ratio, weighting, solver, seed, ignore)
        self.penalty = None if penalty is None else positive_number(penalty, "penalty")

    @full_precision()
    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(
        self,
        x: Data,
        y: Data,
        x_target: Data = None,
        weights: Data = None,
        groups: Data = None,
        *,
        target_weights: Data = None,
        target_groups: Data = None,
    ) -> Self:
        """Fit the labelled source for the unlabelled target.

        Args:
            x: (n, d) source rows: a tensor, an array, or a table that may hold categories, dates and gaps.
            y: (n,) or (n, k) labels.
            x_target: (m, d) rows; by default the target is like the source.
            weights: (n,) survey weights on any scale, for the fit, the ratio and the intervals; by default ones.
            groups: (n,) labels of any type for units such as persons, which are then held out whole. By default
                they are inferred, if source rows lie nearer to each other than target rows lie to them.
            target_weights: (m,) survey weights of the target's rows, on any scale; by default ones.
            target_groups: (m,) labels of the target's units; by default they are inferred.
        """
        require_same_order(x, y, weights, groups)
        tables = Tables.read(x, x_target, weights, groups).with_target_design(target_weights, target_groups)
        labels = as_labels(y, tables.cells).detach()
        search, shift = self._begin(tables, labels.reshape(len(labels), -1), self.penalty, measurements=True)
        found = search.run(shift)
        fields = self._shared_fields(tables, search, shift, found, search.source.y, found.ensemble)
        self.state = ShiftFit(**fields, label_shape=tuple(labels.shape[1:]), dtype=label_dtype(search.source.y))
        return self

    def forward(self, x: Data) -> Tensor:
        """Predictions (q,) or (q, k), on the model's device; differentiable in the numbers of x.

        They have the dtype of x, or float64 where float32 would lose the labels' digits.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        return row_wise(self._predictions, x, self.state.report.features)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """Predictions without gradients: a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        return like_input(self(x), x)

    @torch.no_grad()
    @full_precision()
    def interval(self, x: Data, coverage: float = 0.9) -> tuple[Any, Any]:
        """The ends of weighted conformal intervals for the labels at target rows, for each output on its own.

        They widen away from the source and at a level or gap that it lacks, and stop at a floor or a cap of the labels.
        Both ends are infinite at rows that the source has too little weight to vouch for.

        Args:
            x: (q, d) rows with the columns of the source.
            coverage: the share of labels that they are to hold; default 0.9.
        """
        state, queries, coverage = self.state, self._queries(x), check_coverage(coverage)
        quantiles = conformal_radius(state.scores, state.held_ratios, queries.ratios, coverage)
        low, high = state.ensemble.interval(queries.rows, quantiles, queries.new_level_doubts)
        return like_input(self._shaped(low, queries.rows), x), like_input(self._shaped(high, queries.rows), x)

    @full_precision()
    def _predictions(self, x: Data) -> Tensor:
        rows = self._rows(self._cells(x))
        return self._shaped(self.state.ensemble(rows), rows)

    def _shaped(self, values: Tensor, rows: Tensor) -> Tensor:
        state = self.state
        return (values if state.label_shape else values[:, 0]).to(torch.promote_types(rows.dtype, state.dtype))
