"""Classification under covariate shift in one call."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .classes import Classes, ClassReader
from .inputs import Data, like_input, require_same_length, require_same_order
from .intervals import check_coverage, conformal_radius
from .one_call import ShiftFit, ShiftModel
from .preprocessing.tables import Tables
from .queries import row_wise
from .ratios.reading import Ignore
from .runtime.precision import full_precision
from .search.classification import Probabilities, classify, indicators
from .search.shift import RatioFunction
from .solvers import Solver
from .state import saved_as

_LEAST_PROBABILITY = 1e-30  # keeps logarithms finite, also after a round trip through float32


@saved_as("ClassifierFit")
@dataclass(frozen=True)
class ClassifierFit(ShiftFit):
    classes: Classes = field(kw_only=True)
    probabilities: Probabilities = field(kw_only=True)


@saved_as("ShiftClassifier")
class ShiftClassifier(ShiftModel[ClassifierFit]):
    """Calibrated class probabilities for a target sample whose inputs are distributed unlike the labelled source's.

    Args:
        kernel: replaces the default kernels. Its parameters are learned too, unless they are frozen.
        ratio: an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
        weighting: "auto" (the default: weights only where held-out rows show a gain), "none", "truncated" or
            "doubly_robust".
        solver: by default chosen from the number of rows and the device.
        seed: one seed gives one fit; default 0.
        ignore: the names or positions of columns that the fit may use but the ratio may not; by default none.
    """

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: RatioFunction | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        ignore: Ignore = (),
    ) -> None:
        super().__init__(kernel, ratio, weighting, solver, seed, ignore)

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
            y: (n,) class labels of any type.
            x_target: (m, d) rows; by default the target is like the source.
            weights: (n,) survey weights on any scale; by default ones.
            groups: (n,) labels of units that are held out whole; by default they are inferred.
            target_weights: (m,) survey weights of the target's rows, on any scale; by default ones.
            target_groups: (m,) labels of the target's units; by default they are inferred.
        """
        require_same_order(x, y, weights, groups)
        tables = Tables.read(x, x_target, weights, groups).with_target_design(target_weights, target_groups)
        reader = ClassReader()
        codes = torch.from_numpy(reader.read(y)).to(tables.cells.device)
        require_same_length(tables.cells, codes, "y")
        classes, codes = reader.sorted(codes, tables.weights)
        labels = nn.functional.one_hot(codes, len(classes)).double()
        search, shift = self._begin(tables, labels[:, 1:] if len(classes) == 2 else labels, None, measurements=False)
        found, probabilities = classify(search, shift)
        labels = indicators(search.source.y)
        predict = partial(probabilities, found.ensemble)
        fields = self._shared_fields(tables, search, shift, found, labels, predict)
        fields["report"] = fields["report"].with_classes(classes, found, labels, search.source.weights)
        self.state = ClassifierFit(**fields, label_shape=(len(classes),), classes=classes, probabilities=probabilities)
        return self

    @property
    def classes(self) -> np.ndarray:
        """The distinct labels, sorted: the order of the columns of `predict_proba` and `prediction_sets`."""
        return self.state.classes.array()

    def forward(self, x: Data) -> Tensor:
        """Log probabilities (q, classes), on the model's device; differentiable in the numbers of x.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        return row_wise(self._log_probabilities, x, self.state.report.features)

    @torch.no_grad()
    def predict_proba(self, x: Data) -> Any:
        """(q, classes): a tensor for a tensor, and a NumPy array otherwise.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        return like_input(self(x).exp(), x)

    @torch.no_grad()
    def predict(self, x: Data) -> Any:
        """(q,): the likeliest label of each row. It is a tensor if x is one and the labels are numeric.

        Args:
            x: (q, d) rows with the columns of the source.
        """
        return self.state.classes.labels(self(x).argmax(-1), x)

    @torch.no_grad()
    @full_precision()
    def prediction_sets(self, x: Data, coverage: float = 0.9) -> Any:
        """(q, classes) bool: weighted conformal sets, which hold each class whose probability passes a threshold.

        A set is empty if no class does. A row with a level or gap that the source lacks is allowed half the misses,
        and a row far from the source gets every class.

        Args:
            x: (q, d) rows with the columns of the source.
            coverage: the share of labels that the sets are to hold; default 0.9.
        """
        state, queries, coverage = self.state, self._queries(x), check_coverage(coverage)
        usual, cautious = (
            conformal_radius(state.scores, state.held_ratios, queries.ratios, share)
            for share in (coverage, (1 + coverage) / 2)
        )
        misses = 1 - state.probabilities(state.ensemble, queries.rows)
        chosen = misses <= cautious.where(queries.has_new_levels[:, None], usual)
        return like_input(chosen | ~state.ensemble.is_in_range(queries.rows)[:, None], x)

    @full_precision()
    def _log_probabilities(self, x: Data) -> Tensor:
        state, rows = self.state, self._rows(self._cells(x))
        return state.probabilities(state.ensemble, rows).clamp_min(_LEAST_PROBABILITY).log().to(rows.dtype)
