"""How honest ShiftRegressor's intervals and error are for new units of real panels and clustered tables.

    python scripts/benchmark_panels.py [--tables unseen|tuning] [--splits 3]

Each table is fitted with its units as groups, and without. "covered" is the share of the finite 90% intervals that
hold their label, and "error" is the reported target error over the real one.
"""

import argparse
import warnings

import numpy as np
from measure import header, row
from panels import TUNING, UNSEEN, Split, split

import torch_covshift as cs


def honesty(task: Split, with_groups: bool) -> tuple[float, float, float]:
    """The share of finite intervals that cover, the share that are finite, and reported over real error."""
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        model = cs.ShiftRegressor().fit(task.x, task.y, task.x_target, groups=task.groups if with_groups else None)
    low, high = model.interval(task.x_target)
    finite = np.isfinite(high)
    covered = (low <= task.y_target) & (task.y_target <= high)
    error = np.sqrt(np.mean((model.predict(task.x_target) - task.y_target) ** 2))
    return covered[finite].mean() if finite.any() else np.nan, finite.mean(), model.report.target_error / error


def summary(results: np.ndarray) -> list[float]:
    """Means of (fits, 2, 3) results; geometric for the error. An error that is reported as unknown is left out."""
    means = np.nanmean(results, 0)
    means[:, 2] = np.exp(np.nanmean(np.log(results[..., 2]), 0))
    return means.ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", choices=["unseen", "tuning"], default="unseen")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    header("table", "rows", "units", "with groups: covered", "finite", "error", "without: covered", "finite", "error")
    results = []
    for name in UNSEEN if options.tables == "unseen" else TUNING:
        tasks = [split(name, seed) for seed in range(options.splits)]
        results += [[honesty(task, with_groups) for with_groups in (True, False)] for task in tasks]
        row(name, len(tasks[0].x), len(set(tasks[0].groups)), *summary(np.array(results[-len(tasks) :])))
    row("mean", "", "", *summary(np.array(results)))
    print(f"\nThe error was reported as unknown in {np.isnan(results)[..., 2].sum()} of {2 * len(results)} fits.")


if __name__ == "__main__":
    main()
