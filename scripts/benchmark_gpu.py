"""Every backend's accuracy and speed, then large fits beside GPyTorch with KeOps, within eight minutes on one GPU.

    python scripts/benchmark_gpu.py | tee results.md

It needs no download, and no installation of the package. Without a GPU it runs at small sizes on the CPU, which checks
the script and measures nothing of use. Each job has its own process and time limit, and prints its rows as they come.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from measure import header, row, timed

import torch_covshift as cs

SECONDS = 465
PENALTY, TOLERANCE, WIDTH, LENGTHSCALE = 1e-6, 1e-4, 8, 8**0.5
CHECKED_ROWS = 4096
Job = Callable[[], Iterator[tuple]]


@dataclass(frozen=True)
class Plan:
    device: str
    products: tuple[tuple[int, int, int], ...]  # rows, features and outputs
    fit_rows: tuple[int, ...]
    features: int  # of the approximate solvers
    peer_ranks: tuple[int, ...]


ON_GPU = Plan(
    "cuda",
    (*((100_000, width, 1) for width in (3, 10, 50, 100, 500)), (100_000, 10, 32), (100_000, 10, 200), (4096, 10, 1)),
    (100_000, 1_000_000),
    4000,
    (2000, 3000, 500),
)
ON_CPU = Plan("cpu", ((300, 3, 1), (300, 200, 1), (300, 3, 32)), (300,), 100, (100,))


def normal(*shape: int, seed: int, device: str) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def dense_product(x: torch.Tensor, z: torch.Tensor, v: torch.Tensor, lengthscale: float) -> torch.Tensor:
    """The RBF product in float64, with no code of the library."""
    z, v = z.double(), v.double()
    blocks = (torch.cdist(rows, z).square_().div_(-2 * lengthscale**2).exp_() for rows in x.double().split(128))
    return torch.cat([block @ v for block in blocks])


def measured(job: Callable[[], torch.Tensor], device: str) -> tuple[float, float, torch.Tensor]:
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
    seconds, result = timed(finished)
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


class Task:
    """Source N(0, I), target N(1/4, I), a smooth truth with noise 0.1, and truncated true ratios as weights."""

    def __init__(self, rows: int, device: str) -> None:
        self.x = normal(rows, WIDTH, seed=0, device=device)
        self.target = normal(CHECKED_ROWS, WIDTH, seed=1, device=device) + 0.25
        self.y = self.truth(self.x) + 0.1 * normal(rows, seed=2, device=device)
        self.weights = cs.truncate((0.25 * self.x.sum(1) - WIDTH / 32).exp())
        self.ridges = rows * PENALTY / self.weights

    @staticmethod
    def truth(x: torch.Tensor) -> torch.Tensor:
        return (x.sum(1) / WIDTH**0.5).sin() + 0.5 * x[:, 0].tanh() * x[:, 1].cos()

    def residual(self, coefficients: torch.Tensor) -> float:
        """The relative residual of the weighted system, from its first rows, which are a random sample."""
        x, y, weights, ridges, own = (
            part[:CHECKED_ROWS].double() for part in (self.x, self.y, self.weights, self.ridges, coefficients)
        )
        errors = dense_product(x, self.x, coefficients, LENGTHSCALE) + ridges * own - y
        return float(((weights * errors**2).mean() / (self.weights * self.y**2).mean()).sqrt())

    def error(self, predictions: torch.Tensor) -> float:
        return float((predictions - self.truth(self.target)).square().mean())


def fits(plan: Plan, solver: cs.solvers.Solver) -> Iterator[tuple]:
    model = cs.KernelRidge(cs.kernels.RBF(LENGTHSCALE), PENALTY, solver, intercept=False)
    for rows in plan.fit_rows:
        task = Task(rows, plan.device)
        fit = partial(model.fit, task.x, task.y, task.weights)
        if rows == plan.fit_rows[0] and plan.device == "cuda":
            fit()  # compiles
        seconds, peak, _ = measured(fit, plan.device)
        residual = task.residual(model.coefficients) if isinstance(solver, cs.solvers.ConjugateGradient) else ""
        yield rows, f"{model.solution.iterations} iterations", seconds, residual, task.error(model(task.target)), peak


def gpytorch_solve(task: Task, rank: int, tolerance: float) -> torch.Tensor:
    os.environ.update(KEOPS_VERBOSE="0", PYKEOPS_VERBOSE="0")
    from gpytorch import kernels, settings

    kernel = kernels.keops.RBFKernel().to(task.x.device)
    kernel.lengthscale = LENGTHSCALE
    with (
        warnings.catch_warnings(action="ignore"),
        settings.max_preconditioner_size(rank),
        settings.preconditioner_tolerance(1e-5),
        settings.cg_tolerance(tolerance),
        settings.max_cg_iterations(500),
        settings.max_cholesky_size(100),
        settings.min_preconditioning_size(0),
    ):
        return kernel(task.x).evaluate_kernel().add_diagonal(task.ridges).solve(task.y)


def gpytorch_fits(plan: Plan) -> Iterator[tuple]:
    """Each rank at the tolerance asked, and at a lower one if that left the true residual short."""
    gpytorch_solve(Task(300, plan.device), 10, 0.1)  # compiles
    for rows in plan.fit_rows:
        task = Task(rows, plan.device)
        for rank in plan.peer_ranks:
            for tolerance in (TOLERANCE, TOLERANCE / 3):
                seconds, peak, solution = measured(partial(gpytorch_solve, task, rank, tolerance), plan.device)
                residual, error = (
                    task.residual(solution),
                    task.error(dense_product(task.target, task.x, solution, LENGTHSCALE)),
                )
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
    for backend, seconds in {"keops": 90, "triton": 50, "tiled": 30}.items():
        run(backend, partial(products, plan, backend), limit(seconds))
    header("solver", "rows", "settings", "seconds", "residual", "target MSE", "peak GiB")
    solvers = {
        "exact, auto": (cs.solvers.ConjugateGradient(tol=TOLERANCE), 80),
        "exact, triton": (cs.solvers.ConjugateGradient(tol=TOLERANCE, backend="triton"), 60),
        f"Nystrom({plan.features})": (cs.solvers.Nystrom(plan.features), 30),
        f"RandomFeatures({plan.features})": (cs.solvers.RandomFeatures(plan.features), 30),
    }
    for name, (solver, seconds) in solvers.items():
        run(name, partial(fits, plan, solver), limit(seconds))
    run("GPyTorch with KeOps", partial(gpytorch_fits, plan), limit(SECONDS))


if __name__ == "__main__":
    main()
