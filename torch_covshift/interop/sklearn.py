"""Estimators for scikit-learn's pipelines and searches. The fitted torch model is ``model_``."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .. import regressor, ridge
from ..inputs import Data, as_features, as_weights, column_names, positive_number, require_same_order
from ..kernels import RBF
from ..ratios.reading import Ignore
from ..selection.validation import usable_weights
from ..solvers import Solver

_FLOATS = [np.float64, np.float32]


class _Estimator(MultiOutputMixin, RegressorMixin, BaseEstimator):
    model_: Any

    def predict(self, X: Data) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(self._rows(X))

    def _rows(self, X: Data) -> np.ndarray:
        """As in the rest of this package, and unlike in scikit-learn, a DataFrame's columns are aligned by name."""
        names = column_names(X)
        if names and self._columns_ and names != self._columns_ and sorted(names) == sorted(self._columns_):
            labels = dict(zip(names, X.columns))
            X = X[[labels[name] for name in self._columns_]]
        return validate_data(self, X, reset=False, dtype=_FLOATS)

    def _labelled(self, X: Data, y: Data, fewest: int = 1) -> tuple[np.ndarray, np.ndarray]:
        self._columns_ = column_names(X)  # scikit-learn records only names that are text
        return validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True, ensure_min_samples=fewest)

    def _adopt(self, trial: "_Estimator") -> Self:
        """Validation records the columns as it goes, so a fit runs on a clone: a failed one changes nothing."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update({name: value for name, value in vars(trial).items() if name.endswith("_")})
        return self


class KernelRidge(_Estimator):
    """Minimises sum_i w_i (f(x_i) + b - y_i)^2 + alpha |f|^2, so ``alpha`` is scikit-learn's own: n * penalty.

    ``kernel=None`` is an RBF whose lengthscale is the root mean square distance of the rows from their mean.
    """

    def __init__(
        self,
        kernel: nn.Module | None = None,
        alpha: float = 1.0,
        solver: Solver | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.kernel, self.alpha, self.solver, self.fit_intercept = kernel, alpha, solver, fit_intercept

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        require_same_order(X, y, sample_weight)
        trial = clone(self)
        X, y = trial._labelled(X, y)
        rows = as_features(X)
        weights = as_weights(sample_weight, rows, "sample_weight")
        kernel = RBF(_spread(rows.double(), weights)) if trial.kernel is None else trial.kernel
        penalty = positive_number(self.alpha, "alpha") / len(X)
        trial.model_ = ridge.KernelRidge(kernel, penalty, self.solver, self.fit_intercept).fit(rows, y, weights)
        return self._adopt(trial)


class ShiftRegressor(_Estimator):
    """`torch_covshift.ShiftRegressor`, with the unlabelled target rows as the fit parameter ``X_target``."""

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"X_target": True}

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: Callable[[Tensor], Data] | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        penalty: float | None = None,
        ignore: Ignore = (),
    ) -> None:
        self.kernel = kernel
        self.ratio = ratio
        self.weighting = weighting
        self.solver = solver
        self.seed = seed
        self.penalty = penalty
        self.ignore = ignore

    def fit(self, X: Data, y: Data, X_target: Data = None, sample_weight: Data = None, groups: Data = None) -> Self:
        """``sample_weight`` holds survey weights, and ``groups`` the units that are held out whole; (n,) each."""
        require_same_order(X, y, sample_weight, groups)
        trial = clone(self)
        X, y = trial._labelled(X, y, fewest=2)
        target = None if X_target is None else trial._named(trial._rows(X_target))
        weights = usable_weights(sample_weight, as_features(X), "sample_weight")
        model = regressor.ShiftRegressor(**trial.get_params(deep=False))
        trial.model_ = model.fit(trial._named(X), y, target, weights, groups)
        return self._adopt(trial)

    def predict_interval(self, X: Data, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of weighted conformal intervals."""
        check_is_fitted(self)
        return self.model_.interval(self._rows(X), coverage)

    def supported(self, X: Data) -> np.ndarray:
        """Whether the source can vouch for each row."""
        check_is_fitted(self)
        return self.model_.supported(self._rows(X))

    def _named(self, X: np.ndarray) -> Data:
        """With its column names again, for the report."""
        if not hasattr(self, "feature_names_in_"):
            return X
        import pandas

        return pandas.DataFrame(X, columns=self.feature_names_in_)


def _spread(x: Tensor, weights: Tensor) -> float:
    shares, x = weights / weights.sum(), x - x[weights.argmax()]
    spread = float((shares @ (x - shares @ x).square()).sum().sqrt())
    return spread if spread > 0 else 1.0
