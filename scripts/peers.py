"""Weighted kernel ridge regression by other libraries, each set up for speed. None has an intercept."""

import math
import os
from dataclasses import dataclass

import numpy as np
import torch

import torch_covshift as cs

os.environ.update(KEOPS_VERBOSE="0", PYKEOPS_VERBOSE="0")

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Task:
    x: torch.Tensor
    y: torch.Tensor
    weights: torch.Tensor
    query: torch.Tensor
    query_y: torch.Tensor
    nu: float  # infinite for RBF
    lengthscale: float
    penalty: float

    @classmethod
    def of(cls, x, y, rows, nu=math.inf, reach=1.0, penalty=1e-5, tilt=0.8, dtype=torch.float32) -> "Task":
        """The first ``rows`` rows train, with log-normal weights along a feature; the lengthscale is reach sqrt(d)."""
        x, y = torch.as_tensor(x, dtype=dtype), torch.as_tensor(y, dtype=dtype)
        ratios = (tilt * x[:rows, 0].clamp(-3, 3)).exp()
        weights = cs.truncate(ratios / ratios.mean())
        return cls(x[:rows], y[:rows], weights, x[rows:], y[rows:], nu, reach * x.shape[1] ** 0.5, penalty)

    @classmethod
    def from_table(cls, name: str, rows: int, **options) -> "Task":
        from tables import standardised  # which needs pandas, unlike the GPU benchmark

        return cls.of(*standardised(name, rows + 5000), rows, **options)

    @property
    def kernel(self) -> cs.kernels.Kernel:
        return cs.kernels.RBF(self.lengthscale) if math.isinf(self.nu) else cs.kernels.Matern(self.nu, self.lengthscale)

    @property
    def damping(self) -> float:
        return len(self.x) * self.penalty

    @torch.no_grad()
    def residual(self, coefficients) -> float:
        """The true relative residual, in float64."""
        alpha, y = (torch.as_tensor(part).double().reshape(len(self.x), -1) for part in (coefficients, self.y))
        root = self.weights.double().sqrt()[:, None]
        errors = y - cs.kernel_operator(self.kernel, self.x.double()) @ alpha
        return float(((root * errors - self.damping * alpha / root).norm(dim=0) / (root * y).norm(dim=0)).max())

    def error(self, predictions) -> float:
        return float((torch.as_tensor(predictions).view_as(self.query_y) - self.query_y).square().mean())


def ours(task: Task, solver=None, intercept: bool = False):
    """Like each function below: the coefficients, and the predictions."""
    model = cs.KernelRidge(task.kernel, task.penalty, solver, intercept).fit(task.x, task.y, task.weights)
    return model.coefficients, model.predict(task.query)


def scikit_learn(task: Task):
    from sklearn.gaussian_process.kernels import Matern
    from sklearn.kernel_ridge import KernelRidge

    x, query = task.x.numpy(), task.query.numpy()
    if math.isinf(task.nu):
        model = KernelRidge(task.damping, kernel="rbf", gamma=0.5 / task.lengthscale**2)
    else:  # a callable kernel would be called once a pair
        model, matern = KernelRidge(task.damping, kernel="precomputed"), Matern(task.lengthscale, nu=task.nu)
        x, query = (matern(rows, x).astype(x.dtype) for rows in (x, query))
    model.fit(x, task.y.numpy(), task.weights.numpy())
    return model.dual_coef_, model.predict(query)


def scikit_learn_features(task: Task, kind: str, size: int):
    """Nystroem or RBFSampler, and then Ridge with an intercept."""
    from sklearn import kernel_approximation
    from sklearn.linear_model import Ridge

    features = getattr(kernel_approximation, kind)(gamma=0.5 / task.lengthscale**2, n_components=size, random_state=0)
    model = Ridge(task.damping, copy_X=False)
    model.fit(features.fit_transform(task.x.numpy()), task.y.numpy(), task.weights.numpy())
    return np.asarray(model.coef_), model.predict(features.transform(task.query.numpy()))


@torch.no_grad()
def gpytorch_cg(task: Task, rank: int, keops: bool = False, tolerance: float = TOLERANCE):
    coefficients = gpytorch_solve(task, rank, keops, tolerance)
    return coefficients, _gpytorch_kernel(task, keops)(task.query, task.x) @ coefficients


@torch.no_grad()
def gpytorch_solve(task: Task, rank: int, keops: bool, tolerance: float, pivot_tolerance: float = 1e-9):
    """The (n, k) coefficients by conjugate gradients, under a pivoted Cholesky preconditioner of at most this rank."""
    from gpytorch import settings

    with (
        settings.cg_tolerance(tolerance),
        settings.max_preconditioner_size(rank),
        settings.max_cg_iterations(2000),
        settings.min_preconditioning_size(0),
        settings.max_cholesky_size(100),
        settings.preconditioner_tolerance(pivot_tolerance),
    ):
        matrix = _gpytorch_kernel(task, keops)(task.x).evaluate_kernel().add_diagonal(task.damping / task.weights)
        return matrix.solve(task.y.reshape(len(task.x), -1))


@torch.no_grad()
def rlaopt_pcg(task: Task, rank: int):
    """Nyström-preconditioned CG on the dense matrix, which GPyTorch's kernel builds."""
    from rlaopt.linalg import LinSys, NystromConfig
    from rlaopt.solvers import PCG, PCGConfig, PCGStoppingCriteria

    kernel, root = _gpytorch_kernel(task, False), task.weights.sqrt()[:, None]
    matrix = kernel(task.x).to_dense().mul_(root).mul_(root.T)
    system = LinSys(matrix, root * task.y.reshape(len(root), -1), task.damping)
    config = PCGConfig(preconditioner_config=NystromConfig(rank_init=rank, base_damping=task.damping))
    torch.set_default_dtype(task.x.dtype)  # it makes some of its vectors in the default dtype
    result = PCG(system, config).solve(stopping_criteria=PCGStoppingCriteria(tol=TOLERANCE, max_iters=300))
    torch.set_default_dtype(torch.float32)
    coefficients = root * result.solution
    return coefficients, kernel(task.query, task.x) @ coefficients


def _gpytorch_kernel(task: Task, keops: bool):
    import gpytorch

    family = gpytorch.kernels.keops if keops else gpytorch.kernels
    kernel = (family.RBFKernel() if math.isinf(task.nu) else family.MaternKernel(task.nu)).to(task.x)
    kernel.lengthscale = task.lengthscale
    return kernel
