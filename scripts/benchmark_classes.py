"""ShiftClassifier on raw tables beside CatBoost: the target's log loss, time, and 90% prediction sets."""

import argparse
import warnings

import numpy as np
import pandas as pd
from measure import header, row, timed
from raw_tables import CLASSES, Task, catboost, make_task
from scipy.stats import gmean

import torch_covshift as cs

LEAST_PROBABILITY = 1e-6  # in the log loss


def fit(task: Task) -> tuple[cs.ShiftClassifier, np.ndarray]:
    model = cs.ShiftClassifier().fit(task.x, task.y, task.x_target)
    return model, model.predict_proba(task.x_target)


def split_conformal_sets(task: Task) -> np.ndarray:
    """CatBoost's, fitted on three quarters of the source and calibrated on the rest with the same ratio as ours."""
    held = task.y.groupby(task.y).cumcount().to_numpy() % 4 == 3
    ratio = cs.ratios.Classifier().fit(source=task.x, target=task.x_target)
    misses = 1 - catboost(task.x[~held], task.y[~held], pd.concat([task.x[held], task.x_target]), classes=True)
    scores = misses[: held.sum()][task.y[held].to_numpy()[:, None] == np.unique(task.y)]
    return misses[held.sum() :] <= cs.conformal_radius(scores, ratio(task.x[held]), ratio(task.x_target))[:, None]


def compare(task: Task) -> list[float]:
    """Our log loss over CatBoost's, then for each of the two its seconds, its sets' size, and their coverage."""
    seconds, (model, ours) = timed(lambda: fit(task), budget=0)
    their_seconds, theirs = timed(lambda: catboost(task.x, task.y, task.x_target, classes=True), budget=0)
    truth = task.y_target.to_numpy()[:, None] == model.classes
    losses = [-np.log((found * truth).sum(1).clip(LEAST_PROBABILITY)).mean() for found in (ours, theirs)]
    sets = model.prediction_sets(task.x_target), split_conformal_sets(task)
    sizes, covered = ([float((each & mask).sum(1).mean()) for each in sets] for mask in (True, truth))
    return [float(losses[0] / losses[1]), seconds, their_seconds, *sizes, *covered]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(CLASSES))
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 5000], help="the most source rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore", cs.OverlapWarning)
    fit(make_task(CLASSES[options.tables[0]], min(1000, *options.rows)))  # loads the compiled code
    figures = (name for figure in ("seconds", "set size", "covered") for name in (figure, "CatBoost"))
    header("table", "rows", "classes", "log loss / CatBoost's", *figures)
    for rows in options.rows:
        results = []
        for name in options.tables:
            task = make_task(CLASSES[name], rows)
            results.append(compare(task))
            row(name, len(task.x), task.y.nunique(), *results[-1])
        row("mean", "", "", *gmean(results)[:-2], *np.mean(results, 0)[-2:])
