"""RidgeHead's gradients against finite differences and against autograd through a dense solve."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call

import torch_covshift as cs
from tests.reference import problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, RationalQuadratic, Warped
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures

TIGHT = {"tol": 1e-13}
SOLVERS = [
    None,
    Cholesky(),
    *(ConjugateGradient(backend=backend, max_rank=4, **TIGHT) for backend in ("auto", "fused", "tiled")),
    *(ConjugateGradient(backend=backend, tol=1e-12) for backend in ("keops", "triton")),
    *(Nystrom(5, rule) for rule in ("pivoted", "uniform", "weighted", "target")),
    Nystrom(50),
    Nystrom(5, backend="fused", method="cg", **TIGHT),
    RandomFeatures(7),
    RandomFeatures(8, backend="fused", method="cg", **TIGHT),
]


def hard_problem(device, n=12):
    """With a repeated row, a query on a training row and a zero weight."""
    x, y, weights, query = problem(n, 2, outputs=2, queries=3, device=device)
    x[1], query[0], weights[2] = x[0], x[3], 0
    return x, y, weights, query


def as_function(head, x, y, weights, query):
    """The head as a function of everything, with weights varied by a factor so that none turns negative."""
    names, values = zip(*head.named_parameters())

    def function(x, y, query, factors, *values):
        return functional_call(
            head, dict(zip(names, (value * 1 for value in values))), (x, y, query, weights * factors)
        )

    inputs = (x, y, query, torch.ones_like(weights), *values)
    return function, [value.detach().to(x).requires_grad_() for value in inputs]


def skip_unless_runnable(solver, device):
    if getattr(solver, "backend", None) == "fused" and device.type != "cpu":
        pytest.skip("the fused backend runs on the CPU")


# Backends know nothing of the intercept, so the slow ones run only with it.
WITHOUT_INTERCEPT = [solver for solver in SOLVERS if getattr(solver, "backend", None) not in ("keops", "triton")]


@pytest.mark.parametrize(
    ("solver", "intercept"),
    [(each, True) for each in SOLVERS] + [(each, False) for each in WITHOUT_INTERCEPT],
    ids=repr,
)
def test_gradcheck(solver, intercept, device):
    skip_unless_runnable(solver, device)
    head = cs.RidgeHead(1.5 * RBF([0.8, 1.3]), 0.02, solver, intercept, learn_penalty=True)
    function, inputs = as_function(head, *hard_problem(device))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("solver", [None, ConjugateGradient(**TIGHT), Nystrom(4)], ids=repr)
@pytest.mark.parametrize(
    "make_kernel",
    [
        lambda: Matern(0.5),
        lambda: Matern(1.5) + 0.3 * Linear(),
        lambda: RationalQuadratic() * Polynomial(2),
        lambda: Warped(Matern(2.5), nn.Sequential(nn.Linear(2, 3), nn.Tanh())),
    ],
)
def test_gradcheck_for_other_kernels(make_kernel, solver, device):
    torch.manual_seed(0)
    head = cs.RidgeHead(make_kernel(), 0.02, solver, learn_penalty=True)
    x, y, weights, query = problem(12, 2, queries=3, device=device)
    function, inputs = as_function(head, x, y, weights, query)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(
    "solver", [None, ConjugateGradient(**TIGHT), Nystrom(5, "uniform"), RandomFeatures(8)], ids=repr
)
def test_a_zero_weight_has_its_one_sided_derivative(solver, device):
    x, y, weights, query = hard_problem(device)
    if isinstance(solver, Nystrom):
        solver = Nystrom(centers=x[4:9])  # a row of weight 0 cannot be drawn, and one of weight 1e-7 can
    head, step = cs.RidgeHead(Matern(0.5), 0.02, solver), torch.eye(12, device=device)[2] * 1e-7
    (found,) = torch.autograd.grad(head(x, y, query, weights.requires_grad_()).sum(), weights)
    expected = (head(x, y, query, weights + step) - head(x, y, query, weights)).sum() / 1e-7
    assert relative_error(found[2], expected) < 1e-3


def test_small_float64_problems_pass_gradcheck_at_the_default_tolerance(device):
    head = cs.RidgeHead(RBF(), 0.02, ConjugateGradient())
    assert torch.autograd.gradcheck(*as_function(head, *hard_problem(device)))


def test_batches_have_first_and_second_derivatives(device):
    x, y, weights, query = hard_problem(device)
    head = cs.RidgeHead(RBF(), 0.02, learn_penalty=True)
    function, inputs = as_function(head, x.view(2, 6, 2), y.view(2, 6, 2), weights.view(2, 6), query)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_second_derivatives_of_an_iterative_solve_are_refused():
    x, y, _, query = problem(20)
    found = cs.RidgeHead(RBF(), solver=ConjugateGradient())(x.requires_grad_(), y, query)
    with pytest.raises(RuntimeError, match="Cholesky"):
        torch.autograd.grad(found.sum(), x, create_graph=True)


def test_a_tensor_penalty_and_given_centres_get_gradients():
    x, y, _, query = problem(20)

    def function(penalty, centers):
        return cs.RidgeHead(RBF(), penalty, Nystrom(centers=centers))(x, y, query)

    inputs = x.new_tensor(0.1).requires_grad_(), (x[:4] + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert "given_penalty" in dict(cs.RidgeHead(RBF(), nn.Parameter(inputs[0])).named_parameters())


@pytest.mark.parametrize("solver", [ConjugateGradient(), Nystrom(10, method="cg")], ids=repr)
@pytest.mark.parametrize("scale", [0.0, 1e-20, 1e20, torch.inf])
def test_gradients_follow_the_scale_of_the_loss(solver, scale):
    x, y, _, query = problem(60)
    found = cs.RidgeHead(RBF(), solver=solver)(x.requires_grad_(), y, query).sum()
    unit, scaled = (torch.autograd.grad(found * factor, x, retain_graph=True)[0] for factor in (1, scale))
    if scale == torch.inf:
        assert not scaled.isfinite().any()
    else:
        assert (scaled - unit * scale).norm() <= 1e-3 * scale * unit.norm()


def by_dense_autograd(x, y, query, weights, penalty, log_lengthscale):
    def kernel(a, b):
        return (-((a[:, None] - b) / log_lengthscale.exp()).square().sum(2) / 2).exp()

    n, ones = len(x), torch.ones_like(x[:, :1])
    top = torch.cat([weights[:, None] * kernel(x, x) + n * penalty * torch.diag(ones[:, 0]), weights[:, None]], 1)
    system = torch.cat([top, nn.functional.pad(ones.T, (0, 1))])
    solution = torch.linalg.solve(system, nn.functional.pad(weights * y, (0, 1)))
    return kernel(query, x) @ solution[:-1] + solution[-1]


@pytest.mark.parametrize(("penalty", "max_rank"), [(1e-2, None), (1e-4, None), (1e-6, None), (1e-4, 50)])
def test_float32_gradients_are_accurate_at_the_default_tolerance(penalty, max_rank, device):
    x, y, weights, query = problem(900, 4, queries=200, dtype=torch.float32, device=device)
    weights[:50] = 0
    head = cs.RidgeHead(RBF(2.0), solver=ConjugateGradient(max_rank=max_rank)).to(device)
    inputs = [part.requires_grad_() for part in (x, y, query, weights, x.new_tensor(penalty))]
    wide = [part.detach().double().requires_grad_() for part in (*inputs, head.kernel.log_lengthscale)]
    found = torch.autograd.grad(head(*inputs).square().sum(), [*inputs, head.kernel.log_lengthscale])
    expected = torch.autograd.grad(by_dense_autograd(*wide).square().sum(), wide)
    assert max(map(relative_error, found, expected)) < 1e-3


@pytest.mark.parametrize(
    "make",
    [partial(Nystrom, 60), partial(Nystrom, 400, "pivoted"), partial(Nystrom, 400), partial(RandomFeatures, 200)],
    ids=["few", "dependent", "uniform", "waves"],
)
def test_iterative_feature_solvers_have_the_gradients_of_direct_ones(make, device):
    x, y, weights, query = problem(2500, dtype=torch.float32, device=device)
    kernel, inputs = RBF(1.5).to(device), [part.requires_grad_() for part in (x, y, query, weights)]
    found, expected = (
        torch.autograd.grad(
            cs.RidgeHead(kernel, 1e-4, make(method=method))(*inputs).square().sum(), [*inputs, kernel.log_lengthscale]
        )
        for method in ("cg", "direct")
    )
    assert max(map(relative_error, found, expected)) < 1e-3


@pytest.mark.parametrize("penalty", [1e-3, 1e-5, 1e-6])
def test_the_default_above_the_dense_limit_has_the_dense_gradients(penalty):
    x, y, weights, query = problem(1600, 4, queries=200, dtype=torch.float32)
    kernel, inputs = RBF(2.0), [part.requires_grad_() for part in (x, y, query, weights, x.new_tensor(penalty))]
    losses = ((cs.RidgeHead(kernel, solver=solver)(*inputs) - 1).square().sum() for solver in (None, Cholesky()))
    found, expected = (torch.autograd.grad(loss, [*inputs, kernel.log_lengthscale]) for loss in losses)
    assert 0 < max(map(relative_error, found, expected)) < 1e-3
