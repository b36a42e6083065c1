"""ShiftRegressor on raw tables beside CatBoost: the target's mean squared error, time, and interval coverage."""

import argparse
import warnings

import numpy as np
from measure import header, row, timed
from raw_tables import NUMBERS, Task, catboost, make_task
from scipy.stats import gmean

import torch_covshift as cs


def fit(task: Task) -> tuple[cs.ShiftRegressor, np.ndarray]:
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        model = cs.ShiftRegressor().fit(task.x, task.y, task.x_target)
    return model, model.predict(task.x_target)


def compare(task: Task) -> list[float]:
    """Our error over CatBoost's, the seconds of each, the share of finite 90% intervals that cover, and of finite."""
    seconds, (model, ours) = timed(lambda: fit(task), budget=0)
    their_seconds, theirs = timed(lambda: catboost(task.x, task.y, task.x_target), budget=0)
    errors = [float(np.mean((found - task.y_target) ** 2)) for found in (ours, theirs)]
    low, high = model.interval(task.x_target)
    covered = task.y_target.between(low, high)[np.isfinite(high)].mean()
    return [errors[0] / errors[1], seconds, their_seconds, float(covered), float(np.isfinite(high).mean())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(NUMBERS))
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 50_000], help="the most source rows")
    options = parser.parse_args()
    fit(make_task(NUMBERS[options.tables[0]], min(1000, *options.rows)))  # loads the compiled code
    header("table", "rows", "error / CatBoost's", "seconds", "CatBoost, seconds", "covered", "finite")
    for rows in options.rows:
        results = []
        for name in options.tables:
            task = make_task(NUMBERS[name], rows)
            results.append(compare(task))
            row(name, len(task.x), *results[-1])
        row("mean", "", *gmean(results)[:3], *np.mean(results, 0)[3:])
