"""Predictive variances beside GPyTorch's. Name parts to run only those: error, cost, approximate, certified.

A third of the queries are training rows, a third are new rows, and a third are new rows moved by a deviation in every
feature. An error is relative, against a dense float64 solve by SciPy; "99%" is its 99th percentile.
"""

import math
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import peers
import torch
from measure import header, row, run_parts, timed
from peers import Task
from scipy.linalg import cholesky, solve_triangular
from sklearn.gaussian_process.kernels import Matern

import torch_covshift as cs

CASES = [
    ("flights", "RBF", math.inf, 1.0),
    ("diamonds", "RBF", math.inf, 1.0),
    ("flights", "RBF", math.inf, 0.5),
    ("flights", "Matern 3/2", 1.5, 1.0),
    ("flights", "Matern 1/2", 0.5, 1.0),
]
QUERIES, CHECKED_QUERIES = 2000, 60
COPIES = 25
LOVE_RANK = 1000  # ten times GPyTorch's default


def queries(task: Task) -> torch.Tensor:
    """The three kinds in turn."""
    count = min(len(task.x), len(task.query), QUERIES // 3 + 1)
    moved = task.query[:count] + torch.randn(count, task.x.shape[1], generator=torch.Generator().manual_seed(0))
    return torch.stack([task.x[:count], task.query[-count:], moved], 1).flatten(0, 1)[:QUERIES]


def dense_variances(task: Task, z: torch.Tensor) -> np.ndarray:
    kernel, x = Matern(task.lengthscale, nu=task.nu), task.x.double().numpy()
    matrix = np.empty((len(x), len(x)))
    for rows in np.array_split(np.arange(len(x)), 100):
        matrix[rows] = kernel(x[rows], x)
    matrix[np.diag_indices(len(x))] += len(x) * task.penalty / task.weights.double().numpy()
    factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    half = solve_triangular(factor, kernel(x, z.double().numpy()), lower=True, check_finite=False)
    return 1 - np.square(half).sum(0)


def fitted(task: Task, solver=None) -> cs.KernelRidge:
    return cs.KernelRidge(task.kernel, task.penalty, solver, intercept=False).fit(task.x, task.y, task.weights)


@torch.no_grad()
def gpytorch_variances(task: Task, z: torch.Tensor) -> torch.Tensor:
    """LOVE, its fast method, on the dense float32 matrix. Its solve for the mean is cut short, as none is needed."""
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    noise = len(task.x) * task.penalty / task.weights
    model, settings = Model(task.x, task.y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)), gpytorch.settings
    model.kernel = peers._gpytorch_kernel(task, keops=False)
    with settings.fast_pred_var(), settings.max_root_decomposition_size(LOVE_RANK), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with settings.max_cg_iterations(20):
            return model.eval()(z).variance


def errors(found: torch.Tensor, expected: np.ndarray) -> tuple[float, float]:
    """The share within 5%, and the 99th percentile."""
    relative = np.abs(found[: len(expected)].numpy() / expected - 1)
    return float(np.mean(relative <= 0.05)), float(np.quantile(relative, 0.99))


def error(scale: float) -> None:
    header("table", "kernel, lengthscale", "seconds", "within 5%", "99%", "GPyTorch, seconds", "its share", "its 99%")
    for name, kernel, nu, reach in CASES:
        task = Task.from_table(name, int(12_000 * scale), nu=nu, reach=reach)
        z = queries(task)
        expected = dense_variances(task, z)
        seconds, found = timed(partial(fitted(task).variance, z), budget=0)
        peer_seconds, theirs = timed(partial(gpytorch_variances, task, z), budget=0)
        row(
            name,
            f"{kernel}, {task.lengthscale:.1f}",
            seconds,
            *errors(found, expected),
            peer_seconds,
            *errors(theirs, expected),
        )


def cost(scale: float) -> None:
    """The first queries are checked by exact solves, one for each."""
    header("table", "kernel, lengthscale", "fit, seconds", "variances, seconds", "in fits", "within 5%", "99%")
    for name, kernel, nu, reach in CASES:
        task = Task.from_table(name, int(30_000 * scale), nu=nu, reach=reach)
        z = queries(task)
        unit, model = timed(partial(fitted, task), budget=4, most_runs=3)
        seconds, found = timed(partial(model.variance, z), budget=0)
        row(
            name,
            f"{kernel}, {task.lengthscale:.1f}",
            unit,
            seconds,
            seconds / unit,
            *errors(found, solved_variances(task, z[:CHECKED_QUERIES])),
        )


@torch.no_grad()
def solved_variances(task: Task, z: torch.Tensor) -> np.ndarray:
    """k(z, z) less the prediction at z of the fit to the labels k(x, z)."""
    x, z = task.x.double(), z.double()
    model = cs.KernelRidge(task.kernel, task.penalty, cs.solvers.ConjugateGradient(tol=1e-8), intercept=False)
    return 1 - model.fit(x, task.kernel(x, z), task.weights)(z).diagonal().numpy()


def approximate(scale: float) -> None:
    """An iterative fit keeps a sample of its rows. The reference is the direct fit on the same features."""
    header("solver", "rows", "seconds", "within 5%", "99%")
    task = Task.from_table("flights", int(300_000 * scale), penalty=1e-6)
    z = queries(task)
    for make in (cs.solvers.Nystrom, cs.solvers.RandomFeatures):
        expected = fitted(task, make(int(1000 * scale**0.5), method="direct")).variance(z).numpy()
        model = fitted(task, make(int(1000 * scale**0.5), method="cg"))
        seconds, found = timed(partial(model.variance, z), budget=0)
        row(make.__name__, len(task.x), seconds, *errors(found, expected))


def certified(scale: float) -> None:
    """Each row is repeated, so that a dense solve can check the variances of a fit with very many."""
    header("rows", "method", "fit, seconds", "variances, seconds", "within 5%", "99%")
    task = Task.from_table("flights", int(12_000 * scale), penalty=1e-6)
    many = replace(task, x=task.x.repeat(COPIES, 1), y=task.y.repeat(COPIES), weights=task.weights.repeat(COPIES))
    z = queries(task)
    unit, model = timed(partial(fitted, many), budget=0)
    seconds, found = timed(partial(model.variance, z), budget=0)
    row(len(many.x), model.solution.method, unit, seconds, *errors(found, dense_variances(task, z)))


if __name__ == "__main__":
    run_parts(__doc__, error, cost, approximate, certified)
