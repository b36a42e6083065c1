"""ShiftRegressor on real tables under shift: error beside three peers, interval coverage, time and memory.

    python scripts/benchmark_shift.py [--quick] [--only accuracy|speed|scale]

Each row of a table goes to the target with probability sigmoid(slope * s), where s is the normal score of the first
principal component. No label takes part, so y given x is the same on both sides.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from measure import header, in_new_process, row, timed
from scipy.special import expit, ndtri
from scipy.stats import gmean, rankdata
from tables import table

import torch_covshift as cs

SLOPES = {"moderate": 1.0, "strong": 2.5}
UNSEEN = ["wages", "health", "baseball", "census"]  # the other tables had a part in choosing the defaults


class Task(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_target: np.ndarray
    y_target: np.ndarray

    def error(self, predictions: np.ndarray) -> float:
        return float(np.mean((predictions - self.y_target) ** 2))


def standardise(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return (values - like.mean(0)) / np.where(np.ptp(like, 0) > 0, like.std(0), np.inf)


def make_task(name: str, slope: float, rows: int, target_rows: int = 2000, lead: float = 0.0) -> Task:
    """``lead`` raises the log odds of the source, for a source larger than half the table."""
    random = np.random.default_rng(1)
    values = random.permutation(table(name).to_numpy())
    features = standardise(values[:, :-1], values[:, :-1])
    axis = np.linalg.eigh(features.T @ features)[1][:, -1]
    score = ndtri(rankdata(features @ axis * np.sign(axis[np.abs(axis).argmax()])) / (len(values) + 1))
    in_target = random.random(len(values)) < expit(slope * score - lead)
    source, target = values[~in_target][:rows], values[in_target][:target_rows]
    return Task(source[:, :-1], source[:, -1], target[:, :-1], target[:, -1])


def tuned_rbf(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Unweighted ridge regression, with one lengthscale and the penalty chosen by leave-one-out."""
    kernels = (cs.kernels.RBF(x.shape[1] ** 0.5 * 2.0**power) for power in range(-2, 3))
    paths = [cs.ridge_path(kernel, x, y, np.logspace(-8, 0, 17), leave_one_out=True) for kernel in kernels]
    best = min(paths, key=lambda path: path.loo_residuals.square().mean(1).min())
    return best.select(int(best.loo_residuals.square().mean(1).argmin())).predict(z)


def boosting(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    from sklearn.ensemble import HistGradientBoostingRegressor

    return HistGradientBoostingRegressor(random_state=0).fit(x, y).predict(z)


def gaussian_process(x: np.ndarray, y: np.ndarray, z: np.ndarray, steps: int = 100) -> np.ndarray:
    """GPyTorch's exact GP with a Matern 3/2 kernel and per-feature lengthscales, trained by Adam."""
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def forward(self, rows: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(self.level(rows), self.covariance(rows))

    rows, labels = torch.from_numpy(x), torch.from_numpy(y)
    process = Process(rows, labels, gpytorch.likelihoods.GaussianLikelihood())
    process.level = gpytorch.means.ConstantMean()
    process.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=x.shape[1]))
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process.double())
    adam = torch.optim.Adam(process.parameters(), lr=0.1, maximize=True)
    with gpytorch.settings.max_cholesky_size(len(x)), gpytorch.settings.skip_posterior_variances():
        for _ in range(steps):
            adam.zero_grad()
            evidence(process(rows), labels).backward()
            adam.step()
        return process.eval()(torch.from_numpy(z)).mean.detach().numpy()


def peer_error(peer: Callable[..., np.ndarray], task: Task, **options: int) -> float:
    x, y, z = standardise(task.x, task.x), standardise(task.y, task.y), standardise(task.x_target, task.x)
    return task.error(peer(x, y, z, **options) * task.y.std() + task.y.mean())


def fit(task: Task) -> cs.ShiftRegressor:
    with warnings.catch_warnings(action="ignore", category=cs.OverlapWarning):
        return cs.ShiftRegressor().fit(task.x, task.y, task.x_target)


def interval_shares(model: cs.ShiftRegressor, task: Task) -> tuple[float, float]:
    """The share of the finite 90% intervals that cover their label, and the share that are finite."""
    low, high = model.interval(task.x_target)
    finite = np.isfinite(high)
    return float(((low <= task.y_target) & (task.y_target <= high))[finite].mean()), float(finite.mean())


def warm_up() -> None:
    """Imports are neither timed nor allowed to print inside a table."""
    peer_error(gaussian_process, make_task("concrete", 1.0, 50), steps=1)


def accuracy(quick: bool) -> None:
    """Target mean squared errors as multiples of the tuned RBF's. 500 rows keep the GP's time in bounds."""
    warm_up()
    header("table", "shift", "boosting", "GPyTorch GP", "ShiftRegressor", "covered", "finite")
    results = []
    names = ["baseball"] if quick else UNSEEN
    for name in names:
        for shift, slope in SLOPES.items():
            task = make_task(name, slope, 100 if quick else 500)
            model = fit(task)
            errors = [peer_error(boosting, task), peer_error(gaussian_process, task, steps=3 if quick else 100)]
            errors = np.array([*errors, task.error(model.predict(task.x_target))]) / peer_error(tuned_rbf, task)
            results.append([*errors, *interval_shares(model, task)])
            row(name, shift, *results[-1])
    for shift, part in zip(SLOPES, np.reshape(results, (-1, len(SLOPES), 5)).swapaxes(0, 1)):
        row("mean", shift, *gmean(part[:, :3]), *part[:, 3:].mean(0))


def speed(quick: bool) -> None:
    warm_up()
    header("table", "rows", "ShiftRegressor, s", "GPyTorch GP, s", "share of the GP's time")
    for name in ["concrete"] if quick else ["flights", "diamonds"]:
        task = make_task(name, 1.0, 100 if quick else 1000)
        ours, _ = timed(lambda task=task: fit(task).predict(task.x_target), budget=0 if quick else 4)
        theirs, _ = timed(lambda task=task: peer_error(gaussian_process, task, steps=3 if quick else 100), budget=0)
        row(name, len(task.x), ours, theirs, ours / theirs)


def large_fit(rows: int) -> list[object]:
    task = make_task("flights", 1.0, rows, rows // 5, lead=1.0)
    seconds, model = timed(lambda: fit(task), budget=0)
    errors = task.error(model.predict(task.x_target)), peer_error(boosting, task)
    return [len(task.x), seconds, model.report.solver, errors[0] / errors[1], interval_shares(model, task)[0]]


def scale(quick: bool) -> None:
    header("flights, rows", "fit, s", "solver", "error / boosting's", "covered", "peak GiB")
    for rows in [200] if quick else [20_000, 200_000]:
        cells, peak = in_new_process(large_fit, rows)
        row(*cells, peak)


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, speed, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.quick)


if __name__ == "__main__":
    main()
