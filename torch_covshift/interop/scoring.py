"""A scikit-learn scorer that speaks for the target."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sklearn.base import is_classifier
from sklearn.metrics import get_scorer

from ..inputs import Data, as_weights
from ..ratios import Classifier, Ratio, truncate
from ..ratios.truncation import truncation_level


def target_scorer(
    *, source: Data, target: Data, scoring: Any = None, ratio: Ratio | None = None, **options: Any
) -> Callable[..., float]:
    """A scorer for any estimator that weighs held-out source rows by their truncated ratios q / p.

    The ratio is fitted once, so all candidates meet the same weights.

    Args:
        source: (n, d) rows, as the search will get them.
        target: (m, d) rows.
        scoring: a scikit-learn scorer that takes ``sample_weight``, or its name. By default it is
            "neg_log_loss" for a classifier and "neg_mean_squared_error" otherwise.
        ratio: an estimator from `ratios`, of which a copy is fitted; `ratios.Classifier` by default.
        **options: for the ratio's ``fit``, such as ``groups`` and ``ignore``.
    """
    scorer = None if scoring is None else get_scorer(scoring)
    fitted = (Classifier() if ratio is None else copy.deepcopy(ratio)).fit(source=source, target=target, **options)
    return _TargetScorer(scorer, fitted, truncation_level(len(source)))


@dataclass(frozen=True)
class _TargetScorer:
    scorer: Callable[..., float] | None
    ratio: Ratio
    threshold: float

    def __call__(self, estimator: Any, X: Data, y: Data, sample_weight: Data = None) -> float:
        scorer = self.scorer or get_scorer("neg_log_loss" if is_classifier(estimator) else "neg_mean_squared_error")
        ratios = truncate(self.ratio.at_cells(self.ratio.schema(X, "X")), self.threshold)
        weights = ratios * as_weights(sample_weight, ratios, "sample_weight")
        return scorer(estimator, X, y, sample_weight=weights.cpu().numpy())
