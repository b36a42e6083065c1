"""Backends, variances, the head, the one call, and large fits beside GPyTorch, within eight minutes on one GPU.

    python scripts/benchmark_gpu.py | tee results.md

It needs no download, and no installation of the package. Without a GPU it runs at small sizes on the CPU, which checks
the script and measures nothing of use. Each job has its own process and time limit, and prints its rows as they come.
"""

import argparse
import math
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from measure import header, row, timed
from peers import TOLERANCE, Task, gpytorch_solve

import torch_covshift as cs

SECONDS = 465
PENALTY = 1e-6
WIDTH = 8
LENGTHSCALE = WIDTH**0.5
CHECKED_ROWS = 4096
Job = Callable[[], Iterator[tuple]]


@dataclass(frozen=True)
class Plan:
    device: str
    products: tuple[tuple[int, int, int], ...]  # rows, features and outputs
    fit_rows: tuple[int, ...]
    features: int  # of the approximate solvers
    peer_ranks: tuple[int, ...]
    head_sizes: tuple[tuple[int, int], ...]  # tasks, and the rows of each
    one_call_rows: tuple[int, ...]


ON_GPU = Plan(
    "cuda",
    (*((100_000, width, 1) for width in (3, 10, 50, 100, 500)), (100_000, 10, 32), (100_000, 10, 200), (4096, 10, 1)),
    (100_000, 1_000_000),
    4000,
    (2000, 3000, 500),
    ((64, 256), (1, 20_000)),
    (1000, 20_000),
)
ON_CPU = Plan("cpu", ((300, 3, 1), (300, 200, 1), (300, 3, 32)), (300,), 100, (100,), ((4, 50),), (100,))


def normal(*shape: int, seed: int, device: str) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def dense_product(x: torch.Tensor, z: torch.Tensor, v: torch.Tensor, lengthscale: float) -> torch.Tensor:
    """The RBF product in float64, with no code of the library."""
    z, v = z.double(), v.double()
    blocks = (torch.cdist(rows, z).square_().div_(-2 * lengthscale**2).exp_() for rows in x.double().split(128))
    return torch.cat([block @ v for block in blocks])


def measured(job: Callable[[], torch.Tensor], device: str, budget: float = 2.0) -> tuple[float, float, torch.Tensor]:
    """Seconds, peak GiB and the result."""

    def finished() -> torch.Tensor:
        result = job()
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    if device == "cpu":
        seconds, result = timed(finished, budget=0)
        return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, result
    torch.cuda.reset_peak_memory_stats()
    seconds, result = timed(finished, budget)
    return seconds, torch.cuda.max_memory_allocated() / 2**30, result


def products(plan: Plan, backend: str) -> Iterator[tuple]:
    for rows, width, outputs in plan.products:
        x, v = normal(rows, width, seed=0, device=plan.device), normal(rows, outputs, seed=1, device=plan.device)
        kernel, some = cs.kernels.RBF(width**0.5), slice(None, None, 1 + rows // 512)
        multiply = partial(cs.kernel_operator(kernel, x, backend=backend).__matmul__, v)
        expected = dense_product(x[some], x, v, width**0.5)
        error = float((multiply()[some] - expected).norm() / expected.norm())
        seconds, peak, _ = measured(multiply, plan.device)
        yield rows, width, outputs, rows**2 / seconds / 1e9, error, peak, cs.kernel_operator(kernel, x).backend


def truth(x: torch.Tensor) -> torch.Tensor:
    return (x.sum(-1) / WIDTH**0.5).sin() + 0.5 * x[..., 0].tanh() * x[..., 1].cos()


def make_task(rows: int, device: str, nu: float = math.inf, dtype: torch.dtype = torch.float32) -> Task:
    """Source N(0, I), target N(1/4, I), a smooth truth with noise 0.1, and truncated true ratios as weights."""
    x = normal(rows, WIDTH, seed=0, device=device).to(dtype)
    target = normal(CHECKED_ROWS, WIDTH, seed=1, device=device).to(dtype) + 0.25
    y = truth(x) + 0.1 * normal(rows, seed=2, device=device)
    weights = cs.truncate((0.25 * x.sum(1) - WIDTH / 32).exp())
    return Task(x, y, weights, target, truth(target), nu, LENGTHSCALE, PENALTY)


def sampled_residual(task: Task, coefficients: torch.Tensor) -> float:
    """The relative residual of the weighted RBF system, from its first rows, which are a random sample."""
    x, y, weights, own = (part[:CHECKED_ROWS].double() for part in (task.x, task.y, task.weights, coefficients))
    errors = dense_product(x, task.x, coefficients, LENGTHSCALE) + task.damping / weights * own - y
    return float(((weights * errors**2).mean() / (task.weights * task.y**2).mean()).sqrt())


def fits(
    plan: Plan, solver: cs.solvers.Solver, nu: float = math.inf, dtype: torch.dtype = torch.float32
) -> Iterator[tuple]:
    for rows in plan.fit_rows:
        task = make_task(rows, plan.device, nu, dtype)
        model = cs.KernelRidge(task.kernel, PENALTY, solver, intercept=False)
        fit = partial(model.fit, task.x, task.y, task.weights)
        if rows == plan.fit_rows[0] and plan.device == "cuda":
            fit()  # compiles
        seconds, peak, _ = measured(fit, plan.device)
        checked = isinstance(solver, cs.solvers.ConjugateGradient) and math.isinf(nu)
        residual = sampled_residual(task, model.coefficients) if checked else ""
        yield rows, f"{model.solution.iterations} iterations", seconds, residual, task.error(model(task.query)), peak


def variances(plan: Plan) -> Iterator[tuple]:
    task = make_task(plan.fit_rows[0], plan.device)
    model = cs.KernelRidge(task.kernel, PENALTY)
    model.fit(task.x, task.y, task.weights).variance(task.query)  # compiles
    model.fit(task.x, task.y, task.weights)
    for call, budget in (("first", 0), ("later", 2)):  # the first call after a fit prepares what later ones reuse
        seconds, peak, found = measured(partial(model.variance, task.query), plan.device, budget)
        yield len(task.x), f"{call} call, {len(task.query):,} queries", seconds, f"mean {found.mean():.3g}", peak


def head_steps(plan: Plan) -> Iterator[tuple]:
    """Forward and backward, to the rows, the lengthscale and the penalty."""
    head = cs.RidgeHead(cs.kernels.RBF(LENGTHSCALE), 1e-3).to(plan.device)

    @torch.enable_grad()
    def step(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        loss = (head(x, truth(x.detach()), query) - truth(query)).square().mean()
        loss.backward()
        return loss.detach()

    for tasks, rows in plan.head_sizes:
        x, query = (normal(tasks, rows, WIDTH, seed=seed, device=plan.device) for seed in (0, 1))
        step(x.requires_grad_(), query)  # compiles
        seconds, peak, loss = measured(partial(step, x, query), plan.device)
        yield rows, f"{tasks} tasks", seconds, f"MSE {loss:.3g}", peak


def one_calls(plan: Plan) -> Iterator[tuple]:
    def predictions(task: Task) -> torch.Tensor:
        return cs.ShiftRegressor().fit(task.x, task.y, task.query).predict(task.query)

    if plan.device == "cuda":
        predictions(make_task(plan.one_call_rows[0], plan.device))  # loads the card's libraries
    for rows in plan.one_call_rows:
        task = make_task(rows, plan.device)
        seconds, peak, found = measured(partial(predictions, task), plan.device)
        yield rows, "fit and predict", seconds, f"target MSE {task.error(found):.3g}", peak


def gpytorch_fits(plan: Plan) -> Iterator[tuple]:
    """Each rank at the tolerance asked, and at a lower one if that left the true residual short."""

    def solve(task: Task, rank: int, tolerance: float) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):
            return gpytorch_solve(task, rank, True, tolerance, pivot_tolerance=1e-5)[:, 0]

    solve(make_task(300, plan.device), 10, 0.1)  # compiles
    for rows in plan.fit_rows:
        task = make_task(rows, plan.device)
        for rank in plan.peer_ranks:
            for tolerance in (TOLERANCE, TOLERANCE / 3):
                seconds, peak, solution = measured(partial(solve, task, rank, tolerance), plan.device)
                residual = sampled_residual(task, solution)
                error = task.error(dense_product(task.query, task.x, solution, LENGTHSCALE))
                yield rows, f"rank {rank}, tolerance {tolerance:.0e}", seconds, residual, error, peak
                if not TOLERANCE < residual < 3 * TOLERANCE:
                    break


def send_rows(job: Job, pipe: Connection) -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        with torch.no_grad():
            for cells in job():
                pipe.send(cells)
    except Exception as error:
        pipe.send((f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}",))


def run(name: str, job: Job, seconds: float) -> None:
    """Print the job's rows from a process of its own, so that neither a CUDA fault nor a hang stops later jobs."""
    context, deadline = multiprocessing.get_context("forkserver"), time.monotonic() + seconds
    context.set_forkserver_preload(["torch"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=send_rows, args=(job, theirs))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            row(name, *ours.recv())
        row(name, f"stopped after {max(0, seconds):.0f} s")
    except EOFError:
        process.join(10)
        if process.exitcode:
            row(name, f"failed: exit code {process.exitcode}")
    process.kill()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="run at small sizes on the CPU, even if there is a GPU")
    plan = ON_GPU if not parser.parse_args().small and torch.cuda.is_available() else ON_CPU
    start, on_gpu = time.monotonic(), plan is ON_GPU
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def limit(seconds: float) -> float:
        return min(seconds, start + SECONDS - time.monotonic()) if on_gpu else SECONDS

    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU, small sizes'}; torch {torch.__version__}")
    header("backend", "rows", "features", "outputs", "10^9 pairs/s", "error", "peak GiB", "auto takes")
    for backend, seconds in {"keops": 70, "triton": 45, "tiled": 20}.items():
        run(backend, partial(products, plan, backend), limit(seconds))
    header("job", "rows", "settings", "seconds", "result", "peak GiB")
    for name, job, seconds in (("variances", variances, 20), ("head", head_steps, 25), ("one call", one_calls, 35)):
        run(name, partial(job, plan), limit(seconds))
    header("solver", "rows", "settings", "seconds", "residual", "target MSE", "peak GiB")
    exact, smaller = cs.solvers.ConjugateGradient(tol=TOLERANCE), replace(plan, fit_rows=plan.fit_rows[:1])
    jobs = {
        "exact, auto": (partial(fits, plan, exact), 45),
        "exact, triton": (partial(fits, plan, replace(exact, backend="triton")), 35),
        "exact, Matern 3/2": (partial(fits, smaller, exact, nu=1.5), 20),
        "exact, float64": (partial(fits, smaller, exact, dtype=torch.float64), 20),
        f"Nystrom({plan.features})": (partial(fits, plan, cs.solvers.Nystrom(plan.features)), 15),
        f"RandomFeatures({plan.features})": (partial(fits, plan, cs.solvers.RandomFeatures(plan.features)), 15),
        "GPyTorch with KeOps": (partial(gpytorch_fits, plan), SECONDS),  # whatever is left: at least 100 s
    }
    for name, (job, seconds) in jobs.items():
        run(name, job, limit(seconds))


if __name__ == "__main__":
    main()
