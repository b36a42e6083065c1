"""The cost of gradients through RidgeHead, against a forward fit and against GPyTorch.

The loss is the squared error on held-out flights. Its gradient is taken in the features, labels, queries, penalty and
lengthscale. GPyTorch gets a larger preconditioner and a tighter tolerance than its defaults, so that its gradient is
about as accurate as ours. Errors are against a float64 solve to 1e-8. Every row runs in a new process;
GPyTorch's dense one needs about 7 GiB.
"""

import argparse
import time
import warnings

import numpy as np
import tables
import torch
from measure import header, in_new_process, row, timed

import torch_covshift as cs

LENGTHSCALE, PENALTY, QUERIES = 2.0, 1e-4, 1000
GPYTORCH_RANK, GPYTORCH_TOLERANCE = 400, 1e-3


def problem(count, dtype=torch.float32):
    x, y = (torch.tensor(part, dtype=dtype) for part in tables.standardised("flights", count + QUERIES))
    return x[:count].requires_grad_(), y[:count].requires_grad_(), x[count:].requires_grad_(), y[count:]


def forward_fit(count):
    x, y, _, _ = problem(count)
    model = cs.KernelRidge(cs.kernels.RBF(LENGTHSCALE), PENALTY, intercept=False)
    return timed(lambda: model.fit(x, y), budget=6)[0], None


def head_gradient(count, tol=None):
    x, y, query, truth = problem(count, torch.float64 if tol else torch.float32)
    solver = cs.solvers.ConjugateGradient(tol=tol) if tol else None
    head = cs.RidgeHead(cs.kernels.RBF(LENGTHSCALE), PENALTY, solver, intercept=False, learn_penalty=True)

    def step():
        return torch.autograd.grad((head(x, y, query) - truth).square().mean(), [x, y, query, *head.parameters()])

    seconds, gradients = timed(step, budget=0 if tol else 10)
    return seconds, gradients[0].numpy()


def gpytorch_gradient(count, keops, rank=GPYTORCH_RANK, tolerance=GPYTORCH_TOLERANCE):
    import gpytorch

    kernel = (gpytorch.kernels.keops if keops else gpytorch.kernels).RBFKernel().initialize(lengthscale=LENGTHSCALE)
    penalty, settings = torch.tensor(PENALTY, requires_grad=True), gpytorch.settings

    def step(x, y, query, truth):
        coefficients = kernel(x).add_diagonal(len(x) * penalty).solve(y)
        loss = (kernel(query, x) @ coefficients - truth).square().mean()
        return torch.autograd.grad(loss, [x, y, query, penalty, *kernel.parameters()])

    with settings.max_preconditioner_size(rank), settings.cg_tolerance(tolerance), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(*problem(1000))  # KeOps compiles here
        data, start = problem(count), time.perf_counter()
        gradients = step(*data)
    return time.perf_counter() - start, gradients[0].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 rows, to check that it runs")
    parser.add_argument("--keops", action="store_true", help="also time GPyTorch's KeOps kernel, which takes minutes")
    options = parser.parse_args()
    count = 2000 if options.quick else 20_000
    jobs = {
        "KernelRidge.fit": (forward_fit, count),
        "RidgeHead, forward and backward": (head_gradient, count),
        "GPyTorch, dense": (gpytorch_gradient, count, False),
    } | ({"GPyTorch, KeOps": (gpytorch_gradient, count, True)} if options.keops else {})
    _, exact = head_gradient(count, tol=1e-8)
    header(f"n = {count:,}", "seconds", "in forward fits", "peak GiB", "error of the feature gradient")
    unit = None
    for name, job in jobs.items():
        (seconds, gradient), peak = in_new_process(*job)
        unit = unit or seconds
        error = "" if gradient is None else float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))
        row(name, seconds, seconds / unit, peak, error)


if __name__ == "__main__":
    main()
