"""Estimators for scikit-learn's pipelines and searches. The fitted torch model is ``model_``."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .. import classifier, regressor, ridge
from ..frames import as_array
from ..inputs import Data, as_features, as_weights, column_names, positive_number, require_same_order, usable_weights
from ..kernels import RBF, Matern
from ..ratios.reading import Ignore
from ..report import Report
from ..search.means import TargetMean
from ..solvers import Solver
from .parameters import kernel_parameters, with_parameters
from .scoring import target_scorer

__all__ = ["KernelRidge", "ShiftClassifier", "ShiftRegressor", "target_scorer"]

_FLOATS = [np.float64, np.float32]
_KERNEL = "kernel__"


class _Estimator(BaseEstimator):
    _searched_kernel: ClassVar[type[nn.Module]] = RBF  # whose parameters are set if there is no kernel

    kernel: nn.Module | None
    model_: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments by name.

        Args:
            deep: whether to add the kernel's own, such as ``kernel__lengthscale``; default True.
        """
        nested = kernel_parameters(self.kernel) if deep else {}
        return super().get_params(deep) | {_KERNEL + name: value for name, value in nested.items()}

    def set_params(self, **params: Any) -> Self:
        """Change some of `get_params`. A kernel is replaced by a new one, and never changed.

        Args:
            **params: the new values by name.
        """
        nested = {name.removeprefix(_KERNEL): params.pop(name) for name in list(params) if name.startswith(_KERNEL)}
        if nested:
            kernel = params.get("kernel", self.kernel)
            params["kernel"] = with_parameters(self._searched_kernel() if kernel is None else kernel, nested)
        return super().set_params(**params)

    def predict(self, X: Data) -> np.ndarray:
        """A prediction for each row.

        Args:
            X: (q, d) rows. Unlike in scikit-learn, a table's columns are aligned by name.
        """
        return self._fitted.predict(self._rows(X))

    @property
    def _fitted(self) -> Any:
        check_is_fitted(self)
        return self.model_

    def _rows(self, X: Data) -> Data:
        raise NotImplementedError

    def _adopt(self, trial: "_Estimator") -> Self:
        """Validation records the columns as it goes, so a fit runs on a clone: a failed one changes nothing."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update({name: value for name, value in vars(trial).items() if name.endswith("_")})
        return self


class KernelRidge(MultiOutputMixin, RegressorMixin, _Estimator):
    """Minimises sum_i w_i (f(x_i) + b - y_i)^2 + alpha |f|^2.

    Args:
        kernel: by default an RBF whose lengthscale is the root mean square distance of the rows from their mean.
        alpha: scikit-learn's own, which is n * penalty; default 1.
        solver: by default chosen from the number of rows.
        fit_intercept: whether there is a b; default True.
    """

    def __init__(
        self,
        kernel: nn.Module | None = None,
        alpha: float = 1.0,
        solver: Solver | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.solver = solver
        self.fit_intercept = fit_intercept

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit f and b.

        Args:
            X: (n, d) finite numbers.
            y: (n,) or (n, k) labels.
            sample_weight: (n,); ones by default.
        """
        require_same_order(X, y, sample_weight)
        trial = clone(self)
        trial._columns_ = column_names(X)  # scikit-learn records only names that are text
        X, y = validate_data(trial, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        rows = as_features(X)
        weights = as_weights(sample_weight, rows, "sample_weight")
        kernel = RBF(_spread(rows.double(), weights)) if trial.kernel is None else trial.kernel
        penalty = positive_number(self.alpha, "alpha") / len(X)
        trial.model_ = ridge.KernelRidge(kernel, penalty, self.solver, self.fit_intercept).fit(rows, y, weights)
        return self._adopt(trial)

    def _rows(self, X: Data) -> Data:
        if self._columns_ and column_names(X):
            return as_features(X, "X", columns=self._columns_).numpy()
        return validate_data(self, X, reset=False, dtype=_FLOATS)


class _ShiftEstimator(_Estimator):
    """A one-call model, which takes raw tables and NaN, with the target rows as the fit parameter ``X_target``."""

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"X_target": True}
    _searched_kernel = Matern
    _model: ClassVar[type]

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: Callable[[Data], Data] | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        ignore: Ignore = (),
    ) -> None:
        self.kernel = kernel
        self.ratio = ratio
        self.weighting = weighting
        self.solver = solver
        self.seed = seed
        self.ignore = ignore

    def fit(self, X: Data, y: Data, X_target: Data = None, sample_weight: Data = None, groups: Data = None) -> Self:
        """Fit the labelled source for the unlabelled target.

        Args:
            X: (n, d) source rows: an array, or a table that may hold categories, dates and gaps.
            y: a label for each.
            X_target: (m, d) rows; by default the target is like the source.
            sample_weight: (n,) survey weights; ones by default.
            groups: (n,) labels of units that are held out whole; by default they are inferred.
        """
        require_same_order(X, y, sample_weight, groups)
        trial = clone(self)
        y = trial._labels(y)
        X = trial._rows(X, reset=True)
        target = None if X_target is None else trial._rows(X_target)
        weights = usable_weights(sample_weight, as_features(np.zeros(len(X))), "sample_weight")
        trial.model_ = self._model(**trial.get_params(deep=False)).fit(X, y, target, weights, groups)
        return self._adopt(trial)

    def supported(self, X: Data) -> np.ndarray:
        """(q,) bool: whether the source can vouch for each row.

        Args:
            X: (q, d) rows.
        """
        return self._fitted.supported(self._rows(X))

    def target_mean(self) -> TargetMean:
        """The mean label of the target's population, or each class's share of it, with a standard error."""
        return self._fitted.target_mean()

    @property
    def report_(self) -> Report:
        """What was chosen and why. Print it, or read its fields."""
        return self._fitted.report

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        return tags

    def _labels(self, y: Data) -> np.ndarray:
        raise NotImplementedError

    def _rows(self, X: Data, reset: bool = False) -> Data:
        """A table is left to the model, which needs its types and aligns it by name."""
        if column_names(X) is not None:
            return validate_data(self, X, skip_check_array=True) if reset else X
        array = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False, ensure_min_samples=1 + reset)
        return X if array.dtype.kind == "U" else array  # in lists, the numbers beside text would have become text


class ShiftRegressor(MultiOutputMixin, RegressorMixin, _ShiftEstimator):
    """`torch_covshift.ShiftRegressor`, with the unlabelled target rows as the fit parameter ``X_target``.

    Args:
        kernel: replaces the default kernels. Its parameters are learned too, unless they are frozen.
        ratio: an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
        weighting: "auto" (the default), "none", "truncated" or "doubly_robust".
        solver: by default chosen from the number of rows.
        seed: one seed gives one fit; default 0.
        penalty: as in `torch_covshift.KernelRidge`; by default chosen from held-out rows.
        ignore: the names or positions of columns that the fit may use but the ratio may not; by default none.
    """

    _model = regressor.ShiftRegressor

    def __init__(
        self,
        kernel: nn.Module | None = None,
        ratio: Callable[[Data], Data] | None = None,
        weighting: str = "auto",
        solver: Solver | None = None,
        seed: int = 0,
        penalty: float | None = None,
        ignore: Ignore = (),
    ) -> None:
        super().__init__(kernel, ratio, weighting, solver, seed, ignore)
        self.penalty = penalty

    def predict_interval(self, X: Data, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of weighted conformal intervals.

        Args:
            X: (q, d) rows.
            coverage: the share of labels that they are to hold; default 0.9.
        """
        return self._fitted.interval(self._rows(X), coverage)

    def _labels(self, y: Data) -> np.ndarray:
        return validate_data(self, y=y, multi_output=True, y_numeric=True)


class ShiftClassifier(ClassifierMixin, _ShiftEstimator):
    """`torch_covshift.ShiftClassifier`, with the unlabelled target rows as the fit parameter ``X_target``.

    Args:
        kernel: replaces the default kernels. Its parameters are learned too, unless they are frozen.
        ratio: an estimator from `ratios`, by default `ratios.Classifier`, or any function from rows to q / p.
        weighting: "auto" (the default), "none", "truncated" or "doubly_robust".
        solver: by default chosen from the number of rows.
        seed: one seed gives one fit; default 0.
        ignore: the names or positions of columns that the fit may use but the ratio may not; by default none.
    """

    _model = classifier.ShiftClassifier

    @property
    def classes_(self) -> np.ndarray:
        """The distinct labels, sorted."""
        return self._fitted.classes

    def predict_proba(self, X: Data) -> np.ndarray:
        """(q, classes) calibrated probabilities.

        Args:
            X: (q, d) rows.
        """
        return self._fitted.predict_proba(self._rows(X))

    def prediction_sets(self, X: Data, coverage: float = 0.9) -> np.ndarray:
        """(q, classes) bool: weighted conformal sets.

        Args:
            X: (q, d) rows.
            coverage: the share of labels that they are to hold; default 0.9.
        """
        return self._fitted.prediction_sets(self._rows(X), coverage)

    def _labels(self, y: Data) -> np.ndarray:
        y = validate_data(self, y=None if y is None else as_array(y))
        check_classification_targets(y)
        return y


def _spread(x: Tensor, weights: Tensor) -> float:
    shares, x = weights / weights.sum(), x - x[weights.argmax()]
    spread = float((shares @ (x - shares @ x).square()).sum().sqrt())
    return spread if spread > 0 else 1.0
