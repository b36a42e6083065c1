"""GPyTorch's kernels in our models, and our operator in theirs, each against GPyTorch's own dense results."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as gk

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from torch_covshift.interop.gpytorch import MatrixFreeKernel, linear_operator
from torch_covshift.kernels.base import as_kernel
from torch_covshift.kernels.tree import takes_batches


class Doubled(gk.RBFKernel):
    def forward(self, x1, x2, **options):
        return 2 * super().forward(x1, x2, **options)


KERNELS = {  # with the backend that each must reach
    "rbf": (gk.RBFKernel, "fused"),
    "keops": (lambda: gk.keops.MaternKernel(2.5), "fused"),
    "ard": (lambda: gk.MaternKernel(1.5, ard_num_dims=3), "fused"),
    "bounded": (lambda: gk.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.5, 3)), "fused"),
    "active": (lambda: gk.ScaleKernel(gk.RBFKernel(ard_num_dims=2, active_dims=(2, 0))), "fused"),
    "sum": (lambda: gk.ScaleKernel(gk.RBFKernel() + gk.LinearKernel(active_dims=(1,))), "fused+linear"),
    "linear": (lambda: gk.LinearKernel(ard_num_dims=3), "linear"),
    "product": (lambda: gk.RQKernel() * gk.PolynomialKernel(2), "tiled"),
    "periodic": (lambda: gk.ScaleKernel(gk.PeriodicKernel(active_dims=(1,))) + gk.RBFKernel(), "fused"),
    "periodic ard": (lambda: gk.PeriodicKernel(ard_num_dims=3) * gk.RBFKernel(), "fused"),
    "keops periodic": (gk.keops.PeriodicKernel, "fused"),
    "waves": (lambda: gk.ScaleKernel(gk.SpectralMixtureKernel(2, active_dims=(2,))), "fused"),
    "mixture": (lambda: gk.SpectralMixtureKernel(2, ard_num_dims=3), "tiled"),
    "subclass": (Doubled, "tiled"),
}


def make(name, device="cpu"):
    kernel, generator = KERNELS[name][0]().double(), torch.Generator().manual_seed(0)
    for parameter in kernel.parameters():
        parameter.data += torch.rand(parameter.shape, generator=generator)
    return kernel.to(device)


def dense(kernel):
    return lambda x, z: reference.array(kernel(x, z).to_dense())


@pytest.mark.parametrize("name", KERNELS)
def test_products_and_gradients_are_those_of_gpytorch(name, device):
    kernel, (x, y, _, query) = make(name, device), problem(60, device=device)
    inputs = [query.requires_grad_(), *kernel.parameters()]
    found, expected = cs.kernel_operator(kernel, query, x) @ y, kernel(query, x).to_dense() @ y
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.square().sum(), inputs) for value in (found, expected)))


@pytest.mark.parametrize("name", KERNELS)
def test_recognised_kernels_take_the_fast_path(name):
    assert cs.kernel_operator(make(name), problem(800)[0]).backend == KERNELS[name][1]


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(80)], ids=repr)
@pytest.mark.parametrize("name", KERNELS)
def test_fits_match_the_reference_and_reload(name, solver, device):
    kernel, (x, y, weights, query) = make(name, device), problem(80, device=device)
    model = cs.KernelRidge(kernel, 1e-2, solver).fit(x, y, weights)
    assert relative_error(model(query), reference.ridge(dense(kernel), x, y, query, 1e-2, weights)) < 1e-3
    fresh = cs.KernelRidge(KERNELS[name][0]())
    fresh.load_state_dict(model.state_dict())
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(query), model(query))


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(tol=1e-9)], ids=repr)
@pytest.mark.parametrize("name", ["active", "product", "periodic"])
def test_the_head_trains_the_kernels_own_parameters(name, solver):
    kernel, (x, y, _, query) = make(name), problem(40)
    head, parameters = cs.RidgeHead(kernel, 0.05, solver, intercept=False), list(kernel.parameters())
    assert set(head.parameters()) == set(parameters)
    expected = kernel(query, x).to_dense() @ torch.linalg.solve(kernel(x).to_dense() + 2 * torch.eye(40), y)
    gradients = (torch.autograd.grad(value.square().sum(), parameters) for value in (head(x, y, query), expected))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


def test_a_model_follows_the_kernel_until_it_is_fitted():
    kernel, (x, y, _, query) = gk.ScaleKernel(gk.RBFKernel()), problem(80)
    solver = cs.solvers.RandomFeatures(40)
    model = cs.KernelRidge(kernel, solver=solver)
    kernel.outputscale, kernel.base_kernel.lengthscale = 3.0, 2.0
    model.fit(x, y)
    kernel.base_kernel.lengthscale = 9.0
    assert relative_error(model(query), cs.KernelRidge(3 * cs.kernels.RBF(2.0), solver=solver).fit(x, y)(query)) < 1e-5


@pytest.mark.filterwarnings("ignore::torch_covshift.OverlapWarning")
@pytest.mark.parametrize("name", ["ard", "bounded", "periodic"])
def test_the_regressor_learns_a_copy_of_the_kernel(name):
    kernel, (x, y, _, query) = make(name), problem(150)
    before, model = copy.deepcopy(kernel.state_dict()), cs.ShiftRegressor(kernel).fit(x, y, query)
    torch.testing.assert_close(kernel.state_dict(), before)
    fresh = cs.ShiftRegressor(KERNELS[name][0]())
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(query), model(query))
    assert relative_error(model(x), y) < 0.3
    if name == "ard":
        ours = cs.ShiftRegressor(cs.kernels.Matern(1.5)).fit(1e6 * x, y, 1e6 * query)
        assert relative_error(model.fit(1e6 * x, y, 1e6 * query)(1e6 * query), ours(1e6 * query)) < 1e-6


def test_feature_maps_pass_gradients_to_the_kernel():
    kernel, x = make("ard"), problem(30)[0]
    features = cs.features.Nystrom(kernel, 30, learn_kernel=True).fit(x)(x)
    blocks = features @ features.T, kernel(x).to_dense()
    torch.testing.assert_close(*(torch.autograd.grad(block.sum(), kernel.raw_lengthscale) for block in blocks))


def test_kernels_of_both_libraries_combine():
    theirs, ours, (x, _, _, query) = make("ard"), cs.kernels.RBF(), problem(20)
    for mixed in (ours + theirs, theirs + ours):
        torch.testing.assert_close(as_kernel(mixed)(query, x), ours(query, x) + theirs(query, x).to_dense())


@pytest.mark.parametrize("kind", [gk.RBFKernel, Doubled])
def test_float32_rows_far_from_the_origin(kind):
    kernel = kind().initialize(lengthscale=1.0)
    block = as_kernel(kernel)(torch.tensor([[0.0], [10000.0]]), torch.tensor([[10001.0]])).detach()
    assert float(block[1]) == pytest.approx(0.60653 * (2 if kind is Doubled else 1), abs=1e-5)


@pytest.mark.parametrize(
    ("make_kernel", "message"),
    [
        (lambda: gk.RBFKernel(batch_shape=torch.Size([2])), "batch_shape"),
        (lambda: gk.RBFKernel(ard_num_dims=2), "lengthscale has 2 values"),
        (lambda: gk.LinearKernel(ard_num_dims=2), "variance has 2 values"),
        (lambda: gk.RBFKernel(active_dims=(3,)), "active_dims"),
        (lambda: gk.RBFKernelGrad(), "one row per row"),
        (lambda: gk.RFFKernel(10), "num_dims"),
        (lambda: gk.GridInterpolationKernel(gk.RBFKernel(), 8, num_dims=3), "grid_bounds"),
    ],
)
def test_unsuitable_kernels_are_refused(make_kernel, message):
    with pytest.raises(ValueError, match=message):
        cs.KernelRidge(make_kernel()).fit(*problem(20)[:2])


@pytest.mark.parametrize("square", [True, False])
def test_the_linear_operator_is_the_dense_block(square, device):
    x, _, _, query = problem(50, device=device)
    kernel, z = cs.kernels.Matern(1.5, 2.0), x if square else query
    matrix, block = linear_operator(kernel, x, z), torch.from_numpy(reference.matern(1.5, 2.0)(x, z)).to(device)
    batch, index = query.T.reshape(3, 50, 1) * x, torch.tensor([4, 0, 4], device=device)
    for view in (
        lambda m: m @ x[:, 0],
        lambda m: m @ batch,
        lambda m: m.mT @ x,
        lambda m: m[3:9, 10:].to_dense(),
        lambda m: m[index, index.flip(0) + 1],
        lambda m: m[7],
        lambda m: m.diagonal(),
    ):
        torch.testing.assert_close(view(matrix), view(block))


@pytest.mark.parametrize("kernel", [2 * cs.kernels.RBF(), cs.kernels.RationalQuadratic()], ids=["slope", "tiles"])
def test_solves_with_the_linear_operator_pass_gradients(kernel, device):
    x, y, _, _ = problem(120, device=device)
    inputs, settings = [x.requires_grad_(), *kernel.to(device).parameters()], gpytorch.settings
    with settings.max_cholesky_size(0), settings.min_preconditioning_size(0), settings.cg_tolerance(2e-5):
        found = linear_operator(kernel, x).add_jitter(0.5).solve(y)
        gradients = torch.autograd.grad(found.square().sum(), inputs)
    expected = torch.linalg.solve(kernel(x) + 0.5 * torch.eye(120, device=device), y)
    assert relative_error(found, expected) < 1e-4
    assert max(map(relative_error, gradients, torch.autograd.grad(expected.square().sum(), inputs))) < 1e-3


class Process(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


@pytest.mark.parametrize("dense_rows", [0, 800])
def test_a_gaussian_process_runs_on_our_products(dense_rows):
    x, y, _, query = problem(100)

    def results(kernel):
        model = Process(x, y, kernel).double()
        torch.manual_seed(0)
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
        gradients = torch.autograd.grad(likelihood, list(model.parameters()))
        posterior = model.eval()(query)
        return likelihood, sum(part.sum() for part in gradients), posterior.mean, posterior.variance

    with gpytorch.settings.max_cholesky_size(dense_rows), gpytorch.settings.eval_cg_tolerance(2e-5):
        assert max(map(relative_error, results(MatrixFreeKernel(make("active"))), results(make("active")))) < 1e-3


@pytest.mark.parametrize("name", ["rbf", "periodic", "mixture"])
def test_the_head_takes_all_tasks_at_once_without_calling_gpytorch(name, monkeypatch):
    kernel, (x, y, _, _) = make(name), problem(24)
    x, y, head = x.view(3, 8, 3), y.view(3, 8), cs.RidgeHead(kernel, 0.05)
    expected = np.stack([reference.ridge(dense(kernel), rows, labels, x[0] + 0.1, 0.05) for rows, labels in zip(x, y)])
    monkeypatch.setattr(gk.Kernel, "__call__", None)
    assert takes_batches(head.kernel)
    for call in (head, torch.func.vmap(head, (0, 0, None)), torch.compile(head, fullgraph=True, backend="eager")):
        assert relative_error(call(x, y, x[0] + 0.1), expected) < 1e-9
