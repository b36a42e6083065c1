"""Exact fits on real tables beside other libraries. Name parts to run only those: product, fit, large."""

import math
from functools import partial

import peers
import torch
from measure import header, in_new_process, row, run_parts, timed
from peers import Task
from tables import standardised

import torch_covshift as cs

KERNELS = {"RBF": math.inf, "Matern 3/2": 1.5, "Matern 1/2": 0.5}


@torch.no_grad()
def product(scale: float) -> None:
    from pykeops.torch import LazyTensor

    def keops(x: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scaled = x / (2 * x.shape[1]) ** 0.5
        return (-LazyTensor(scaled[:, None]).sqdist(LazyTensor(scaled[None]))).exp() @ v

    def ours(x: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return cs.kernel_operator(cs.kernels.RBF(x.shape[1] ** 0.5), x) @ v

    header("table", "d", "ours, 10^9 pairs/s", "KeOps", "ratio", "our error", "KeOps's error")
    count = int(20_000 * scale)
    for name, width in (("flights", 3), ("flights", 8), ("diamonds", 12), ("ames", 100)):
        x, y = (torch.tensor(part, dtype=torch.float32) for part in standardised(name, count))
        again = torch.arange(count) % len(x)  # a short table is repeated
        x, v = x[again, :width].contiguous(), y[again, None]
        exact = (-torch.cdist(x[:200].double(), x.double()).square() / (2 * width)).exp() @ v.double()
        speeds, errors = [], []
        for method in (ours, keops):
            method(x[:1000], v[:1000])  # compiles
            seconds, found = timed(partial(method, x, v))
            speeds.append(count**2 / seconds / 1e9)
            errors.append(float((found[:200] - exact).norm() / exact.norm()))
        row(name, width, *speeds, speeds[0] / speeds[1], *errors)


def fit(scale: float) -> None:
    rivals = {
        "scikit-learn": (peers.scikit_learn, [None]),
        "GPyTorch, KeOps": (partial(peers.gpytorch_cg, keops=True), [200, 400]),
        "GPyTorch, dense": (peers.gpytorch_cg, [200, 400]),
        "rlaopt": (peers.rlaopt_pcg, [200, 400, 800]),
    }
    header("table", "kernel, lengthscale", "library", "rank", "seconds", "times ours", "residual", "test error")
    cases = ("flights", "RBF", 1), ("flights", "RBF", 0.5), ("diamonds", "RBF", 1), ("flights", "Matern 3/2", 1)
    for name, kernel, reach in cases:
        task, small = (
            Task.from_table(name, rows, nu=KERNELS[kernel], reach=reach) for rows in (int(15_000 * scale), 900)
        )
        peers.ours(task)
        base, (coefficients, predictions) = timed(partial(peers.ours, task))
        row(
            name,
            f"{kernel}, {task.lengthscale:.1f}",
            "ours",
            "",
            base,
            1,
            task.residual(coefficients),
            task.error(predictions),
        )
        for rival, (method, ranks) in rivals.items():
            runs = [partial(method, **({"rank": rank} if rank else {})) for rank in ranks]
            runs[0](small)  # imports and compiles
            results = [(*timed(partial(run, task), budget=0), rank) for run, rank in zip(runs, ranks)]
            seconds, (coefficients, predictions), rank = min(results, key=lambda result: result[0])
            row(
                "", "", rival, rank or "", seconds, seconds / base, task.residual(coefficients), task.error(predictions)
            )


def large_fit(rows: int, nu: float) -> tuple[float, int, float]:
    task = Task.from_table("flights", rows, nu=nu, penalty=1e-6)
    model = cs.KernelRidge(task.kernel, task.penalty, cs.solvers.Exact(low_rank=False))
    model.fit(task.x[:3000], task.y[:3000])  # loads the compiled code
    seconds, _ = timed(lambda: model.fit(task.x, task.y, task.weights).predict(task.query), budget=0)
    return seconds, model.solution.iterations, model.solution.residual


def large(scale: float) -> None:
    header("rows", "kernel", "seconds", "iterations", "residual", "peak GiB")
    for rows, kernel in [(10_000, "RBF"), *((100_000, kernel) for kernel in KERNELS)]:
        result, peak = in_new_process(large_fit, int(rows * scale), KERNELS[kernel])
        row(int(rows * scale), kernel, *result, peak)


if __name__ == "__main__":
    run_parts(__doc__, product, fit, large)
