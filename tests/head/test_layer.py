"""RidgeHead's values, shapes and refusals, and its life inside a training loop."""

import copy
import gc
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, RandomFeatures
from torch_covshift.solvers.costs import MOST_DENSE_ROWS
from torch_covshift.solvers.dual.system import RowSystem

EXACT = [None, Cholesky(), ConjugateGradient(), Nystrom(300)]
APPROXIMATE = [Nystrom(40), Nystrom(40, "uniform", method="cg"), RandomFeatures(51), RandomFeatures(60, method="cg")]
EACH = [None, ConjugateGradient(), Nystrom(20), RandomFeatures(20)]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("solver", EXACT, ids=repr)
def test_matches_the_reference(solver, intercept, device):
    x, y, weights, query = problem(outputs=2, device=device)
    found = cs.RidgeHead(cs.kernels.Matern(1.5, 2.0), 1e-3, solver, intercept)(x, y + 3, query, weights)
    assert (found.shape, found.dtype, found.device) == ((50, 2), x.dtype, x.device)
    expected = reference.ridge(reference.matern(1.5, 2.0), x, y + 3, query, 1e-3, weights, intercept)
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("solver", APPROXIMATE, ids=repr)
def test_approximations_are_those_of_kernel_ridge(solver, device):
    x, y, weights, query = problem(device=device)
    expected = cs.KernelRidge(cs.kernels.RBF(1.5), 1e-3, solver).fit(x, y, weights)(query)
    assert relative_error(cs.RidgeHead(cs.kernels.RBF(1.5), 1e-3, solver)(x, y, query, weights), expected) < 1e-3


@pytest.mark.parametrize("extra", [0, 1])
def test_either_side_of_the_dense_limit(extra, monkeypatch):
    products, multiply = [], RowSystem.multiply
    monkeypatch.setattr(RowSystem, "multiply", lambda *arguments: products.append(1) or multiply(*arguments))
    x, y, weights, query = problem(MOST_DENSE_ROWS["cpu"] + extra)
    found = cs.RidgeHead(cs.kernels.RBF())(x, y, query, weights)
    assert bool(products) == bool(extra)
    assert relative_error(found, reference.ridge(reference.rbf(), x, y, query, 1e-3, weights)) < 1e-3


@given(st.integers(1, 12), st.integers(1, 6), st.integers(0, 4), st.sampled_from([None, 1, 3]), st.booleans())
def test_each_task_of_a_batch_is_its_own_fit(n, d, queries, outputs, intercept):
    tasks = [problem(n, d, outputs, seed=seed, queries=queries) for seed in range(6)]
    x, y, weights, query = (torch.stack(parts).unflatten(0, (2, 3)) for parts in zip(*tasks))
    penalties = torch.logspace(-4, 0, 6, dtype=torch.float64)
    head = cs.RidgeHead(cs.kernels.RBF(2.0), intercept=intercept)
    found = head(x, y, query, weights, penalty=penalties.view(2, 3))
    assert found.shape == (2, 3, queries, *y.shape[3:])
    for (x, y, weights, query), penalty, part in zip(tasks, penalties, found.flatten(0, 1)) if queries else ():
        expected = reference.ridge(reference.rbf(2.0), x, y, query, float(penalty), weights, intercept)
        np.testing.assert_allclose(part.detach(), expected, atol=1e-8)


class OneTaskKernel(nn.Module):
    def forward(self, x, z):
        return (1 + x @ z.T) ** 2


@pytest.mark.parametrize("solver", EXACT, ids=repr)
def test_batches_share_queries_under_a_kernel_that_knows_no_batches(solver):
    x, y, _, query = problem(60)
    found = cs.RidgeHead(OneTaskKernel(), solver=solver)(x.view(2, 30, 3), y.view(2, 30), query)
    expected = reference.ridge(reference.polynomial(2, 1), x[30:], y[30:], query, 1e-3)
    assert relative_error(found[1], expected) < 1e-4


@pytest.mark.parametrize("solver", EXACT, ids=repr)
def test_hard_inputs(solver):
    def head(lengthscale, penalty, intercept=True):
        return cs.RidgeHead(cs.kernels.RBF(lengthscale), penalty, solver, intercept).requires_grad_(False)

    found = head(1.0, 0.5, False)([0, 1], [0, 1], [0, 0.5, 1], [1, 3])
    np.testing.assert_allclose(found, [0.26385, 0.53495, 0.70999], atol=1e-5)
    steps = 60 * torch.arange(50.0, dtype=torch.float64)
    y, weights = (steps / 500).sin(), 1 + steps / 100
    expected = reference.ridge(reference.rbf(600.0), steps, y, steps + 7, 1e-3, weights)
    assert (
        relative_error(head(600.0, 1e-3)(steps + 1.7e9, y + 1000, steps + 1.7e9 + 7, weights) - 1000, expected) < 1e-3
    )
    np.testing.assert_allclose(head(600.0, 1e-3)(steps, y * 0 + 100, steps, weights), 100)
    x = torch.linspace(0, 1, 300)
    expected = reference.ridge(reference.rbf(10.0), x, (3 * x).sin(), x, 1e-10)
    assert relative_error(head(10.0, 1e-10)(x, (3 * x).sin(), x), expected) < 1e-3


def test_frames_are_aligned_by_name():
    x, y, _, query = problem(40)
    frame, other = (pd.DataFrame(rows.numpy(), columns=list("abc")) for rows in (x, query))
    head = cs.RidgeHead(cs.kernels.RBF([1.0, 2.0, 3.0]))
    torch.testing.assert_close(head(frame, pd.Series(y), other[list("cab")]), head(x, y, query))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.full((2, 5, 3), torch.nan)}, "x has NaN"),
        ({"x": torch.ones(2, 0, 3), "y": torch.ones(2, 0)}, "x has no rows"),
        ({"y": torch.ones(5, 2)}, "shape of y must start with"),
        ({"x_query": torch.ones(2, 4, 2)}, "x_query has 2 features"),
        ({"x_query": torch.ones(3, 4, 3)}, "shape of x_query"),
        ({"weights": -torch.ones(2, 5)}, "weights is negative"),
        ({"weights": torch.tensor([[1.0] * 5, [0.0] * 5])}, "all zero in one of the tasks"),
        ({"penalty": torch.tensor([1.0, 0.0])}, "penalty must be positive"),
        ({"penalty": torch.ones(3)}, "one per task"),
    ],
)
def test_refusals(change, message):
    arguments = {"x": torch.ones(2, 5, 3), "y": torch.ones(2, 5), "x_query": torch.ones(2, 4, 3)}
    with pytest.raises(ValueError, match=message):
        cs.RidgeHead(cs.kernels.RBF())(**arguments | change)


def test_impossible_solves_are_refused():
    x = torch.zeros(300_000, 1)
    with pytest.raises(ValueError, match=r"GiB.*ConjugateGradient"):
        cs.RidgeHead(cs.kernels.RBF(), solver=Cholesky())(x, x, x[:1])
    with pytest.raises(cs.ConvergenceError, match="penalty is too small"):
        cs.RidgeHead(cs.kernels.RBF(), 1e-20)(x[:9], x[:9], x[:1])
    with pytest.raises(TypeError, match="solver"):
        cs.RidgeHead(cs.kernels.RBF(), solver="cg")


def loss_and_gradient(model, x, y, query):
    x = x.clone().requires_grad_()
    loss = model(x, y, query).square().sum()
    return loss, torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("solver", EACH, ids=repr)
def test_autocast_half_input_and_default_device_change_nothing(solver, device):
    x, y, _, query = (part.bfloat16() for part in problem(80, device=device))
    head = cs.RidgeHead(cs.kernels.Matern(2.5), solver=solver).to(device)
    expected, generator = loss_and_gradient(head, x.float(), y, query.float()), torch.get_rng_state()
    with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        torch.testing.assert_close(loss_and_gradient(head, x.float(), y, query.float()), expected)
        torch.testing.assert_close(head(x, y, query).square().sum(), expected[0])
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("solver", EACH, ids=repr)
def test_no_step_leaves_a_simulated_card(solver):
    x, y, _, query = problem(80)
    expected = loss_and_gradient(cs.RidgeHead(cs.kernels.RBF(), solver=solver), x, y, query)[0]
    with simulated_cuda():
        found = cs.RidgeHead(cs.kernels.RBF(), solver=solver)(x.to(CUDA), y.to(CUDA), query.to(CUDA))
        assert found.device == CUDA
        found = found.cpu()
    assert relative_error(found.square().sum(), expected) < 1e-3


@pytest.mark.parametrize("solver", [None, ConjugateGradient()], ids=repr)
def test_inside_a_compiled_model(solver, device):
    x, y, _, query = problem(80, device=device)
    head = cs.RidgeHead(cs.kernels.RBF(), solver=solver)

    def model(x, y, query):
        return head(x.tanh(), y, query.tanh()) * 2

    compiled = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(loss_and_gradient(compiled, x, y, query), loss_and_gradient(model, x, y, query))


def test_a_learned_penalty_is_saved_and_copied():
    x, y, _, query = problem(40)
    head, fresh = (cs.RidgeHead(cs.kernels.RBF(), penalty, learn_penalty=True) for penalty in (0.3, 1e-3))
    fresh.load_state_dict(head.state_dict())
    assert set(dict(head.named_parameters())) == {"log_penalty", "kernel.log_lengthscale"}
    for other in (fresh, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert relative_error(other(x, y, query), reference.ridge(reference.rbf(), x, y, query, 0.3)) < 1e-10


def test_the_graph_is_linear_in_the_rows_and_lets_go_of_the_solver():
    def saved_values(n, tol):
        (x, y, weights, query), sizes = problem(n), []
        head = cs.RidgeHead(cs.kernels.RBF(), solver=ConjugateGradient(tol=tol, max_rank=20))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            return head(x.requires_grad_(), y, query, weights).sum(), sum(sizes)

    def systems():
        gc.collect()
        return sum(issubclass(type(item), RowSystem) for item in gc.get_objects())

    assert saved_values(400, 1e-2)[1] == saved_values(400, 1e-8)[1] >= saved_values(800, 1e-2)[1] / 2
    loss, _ = saved_values(400, 1e-2)
    before = systems()
    loss.backward()
    assert systems() == before - 1


@pytest.mark.parametrize("solver", EXACT, ids=repr)
@pytest.mark.parametrize("layer", [nn.Dropout(0.3), nn.BatchNorm1d(4)], ids=["dropout", "batch norm"])
def test_a_network_in_training_mode_runs_once_on_all_rows(layer, solver):
    x, y, weights, query = problem(120)
    network, outputs = nn.Sequential(nn.Linear(3, 4), copy.deepcopy(layer)), []
    network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    head = cs.RidgeHead(2 * cs.kernels.Warped(cs.kernels.RBF(), network), 2e-3, solver)
    found = head(x.view(2, 60, 3), y.view(2, 60), query, weights.view(2, 60))
    found.sum().backward()
    (mapped,) = outputs
    assert len(mapped) == 170 and network[0].weight.grad.abs().min() > 0
    expected = reference.ridge(reference.rbf(), mapped[60:120], y[60:], mapped[120:], 1e-3, weights[60:])
    assert relative_error(found[1], expected) < 1e-3


def test_given_centres_pass_through_the_network_too():
    x, y, _, query = problem(60)
    kernel, solver = cs.kernels.Warped(cs.kernels.RBF(), nn.Linear(3, 2)), Nystrom(centers=x[:7].numpy() + 0.1)
    expected = cs.KernelRidge(kernel, solver=solver).fit(x, y)(query)
    assert relative_error(cs.RidgeHead(kernel, solver=solver)(x, y, query), expected) < 1e-8


def test_masked_tasks_and_shuffled_indexes_are_refused():
    x, y, _, query = (part.numpy() for part in problem(40))
    head = cs.RidgeHead(cs.kernels.RBF())
    with pytest.raises(ValueError, match=r"y has NaN|masked"):
        head(x.reshape(2, 20, 3), np.ma.masked_greater(y.reshape(2, 20), 0.5), query)
    with pytest.raises(ValueError, match="index"):
        head(pd.DataFrame(x).sort_values(0), pd.Series(y), query)
