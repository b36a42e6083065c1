"""The head under torch.func, torch.compile and torch.export; padded tasks; and kernel parameters for each task."""

import pytest
import torch
from torch import func, nn

import torch_covshift as cs
from tests import reference
from tests.reference import problem, relative_error
from torch_covshift.kernels import RBF, Linear, Matern, Warped
from torch_covshift.solvers import Cholesky, ConjugateGradient, Nystrom, costs

KERNELS = {
    "rbf": lambda: RBF(2.0),
    "sum": lambda: 2 * Matern(1.5, [2.0] * 6) + Linear(),
    "warped": lambda: 2 * Warped(RBF(), nn.Linear(6, 2)) + RBF(3.0),
}
COUNTS = [9, 4, 1]


def tasks(n=9, size=3):
    parts = zip(*(problem(n, 6, seed=seed, queries=4) for seed in range(size)))
    x, y, weights, query = map(torch.stack, parts)
    weights[0, 1] = 0
    return x, y, query, weights


def padded():
    """Tasks whose last rows are real, and whose others hold what no check would pass."""
    x, y, query, weights = tasks()
    mask = torch.arange(9).flip(0) < torch.tensor(COUNTS)[:, None]
    x[~mask], y[~mask], weights[~mask] = torch.nan, torch.inf, -1
    return x, y, query, weights, mask


def with_gradients(function, arguments, parameters=()):
    arguments = [part.clone().requires_grad_() for part in arguments]
    result = function(*arguments)
    return result, torch.autograd.grad(result.square().sum(), [*arguments, *parameters])


@pytest.mark.parametrize("kernel", KERNELS)
def test_vmap_grad_and_jvp(kernel):
    head, arguments = cs.RidgeHead(KERNELS[kernel](), 0.02, learn_penalty=True), tasks()
    values, gradients = with_gradients(head, arguments, head.parameters())
    torch.testing.assert_close(func.vmap(head)(*arguments), values)

    def loss(parameters, *task):
        return func.functional_call(head, parameters, task).square().sum()

    each = func.vmap(func.grad(loss, (0, 1, 2, 3, 4)), (None, 0, 0, 0, 0))(dict(head.named_parameters()), *arguments)
    torch.testing.assert_close((*each[1:], *(part.sum(0) for part in each[0].values())), gradients)
    tangents = tuple(part.cos() for part in arguments)
    _, slope = func.jvp(lambda *task: head(*task).square().sum(), arguments, tangents)
    torch.testing.assert_close(slope, sum((gradient * tangent).sum() for gradient, tangent in zip(gradients, tangents)))


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_hessians_in_every_order_of_modes(inner, outer):
    head, (x, y, query, weights) = cs.RidgeHead(RBF(2.0), 0.02), tasks(4, 1)

    def loss(weights):
        return head(x, y, query, weights).square().sum() + head.variance(x, query, weights).sum()

    torch.testing.assert_close(outer(inner(loss))(weights), torch.autograd.functional.hessian(loss, weights))


@pytest.mark.parametrize("kernel", KERNELS)
def test_compiles_to_one_graph(kernel):
    torch.compiler.reset()
    head, (*arguments, mask) = cs.RidgeHead(KERNELS[kernel](), 0.02, learn_penalty=True), padded()

    def model(x, y, query, weights):
        own = {"log_lengthscale": head.kernel.log_lengthscale + query[:, 0, 0]} if kernel == "rbf" else None
        variances = head.variance(x, query, weights, mask=mask) if kernel == "sum" else 0
        return head(x, y, query, weights, mask=mask, kernel_parameters=own) + variances

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(function, arguments, head.parameters()) for function in (compiled, model))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("kernel", "strict"), [("rbf", True), ("rbf", False), ("warped", False)])
def test_exports_for_any_number_of_tasks_and_rows(kernel, strict):
    head, free = cs.RidgeHead(KERNELS[kernel](), 0.02), torch.export.Dim.DYNAMIC
    program = torch.export.export(head, tasks(), dynamic_shapes=[{0: free, 1: free}] * 4, strict=strict)
    for arguments in (tasks(20, 5), tasks(200, 2)):
        torch.testing.assert_close(program.module()(*arguments), head(*arguments))


def test_bad_values_give_nan_where_they_cannot_be_refused():
    x, y, query, weights = tasks(size=5)
    weights[1, 0], weights[2], x[4, 2, 0] = -1, 0, torch.nan
    found = func.vmap(cs.RidgeHead(RBF()))(x, y, query, weights, torch.tensor([1e-3, 1e-3, 1e-3, -1, 1e-3]))
    assert found[0].isfinite().all() and found[1:].isnan().all()


@pytest.mark.parametrize("solver", [ConjugateGradient(), Nystrom(5)], ids=repr)
def test_other_solvers_name_the_one_that_can(solver):
    torch.compiler.reset()
    head, arguments = cs.RidgeHead(RBF(), solver=solver), tasks()
    for attempt in (
        func.vmap(head),
        func.grad(lambda *task: head(*task).sum()),
        lambda *task: torch.export.export(head, task),
        torch.compile(head, fullgraph=True, backend="eager"),
    ):
        with pytest.raises(RuntimeError, match=r"solvers\.Cholesky"):
            attempt(*arguments)


@pytest.mark.parametrize("kernel", [RBF([1.0, 2.0] * 3), RBF([2.0]), Matern(1.5, 2.0), Matern(2.5, 0.01)], ids=repr)
def test_radial_blocks_have_first_and_second_derivatives(kernel):
    x, y, query, _ = tasks(5, 2)
    x[:, 1], query[:, 0] = x[:, 0], x[:, 2] + 0.01

    def predict(x, query, logarithm):
        return func.functional_call(cs.RidgeHead(kernel), {"kernel.log_lengthscale": logarithm}, (x, y, query))

    inputs = [part.detach().requires_grad_() for part in (x, query, kernel.log_lengthscale.double())]
    assert torch.autograd.gradcheck(predict, inputs, eps=1e-8, atol=1e-4, fast_mode=True)
    x = (x + torch.arange(5)[:, None] / 100).detach().requires_grad_()  # a Matern's root has no second derivative at 0
    assert torch.autograd.gradgradcheck(predict, [x, *inputs[1:]], fast_mode=True)


def test_the_default_solver_has_second_derivatives_past_the_dense_limit(monkeypatch):
    monkeypatch.setitem(costs.MOST_DENSE_ROWS, "cpu", 30)
    x, y, query, weights = tasks(31, 2)
    kernel = 2 * RBF(2.0)

    def derivatives(solver):
        head, rows = cs.RidgeHead(kernel, 0.02, solver, learn_penalty=True), x.clone().requires_grad_()
        loss = head(rows, y + rows[..., 0], query * kernel.scale, weights).square().sum()
        sources = [rows, *head.parameters()]
        plain = torch.autograd.grad(loss, sources, retain_graph=True)
        first = torch.autograd.grad(loss, sources, create_graph=True)
        return *plain, *first, *torch.autograd.grad(sum(part.square().sum() for part in first), sources)

    assert max(map(relative_error, derivatives(None), derivatives(Cholesky()))) < 1e-3
    head = cs.RidgeHead(kernel)
    assert relative_error(func.vmap(head)(x, y, query), head(x, y, query)) < 1e-3


@pytest.mark.parametrize("solver", [None, ConjugateGradient(tol=1e-10), Nystrom(9)], ids=repr)
def test_padded_rows_count_neither_in_the_fit_nor_in_n(solver, device):
    *arguments, mask = (part.to(device) for part in padded())
    head = cs.RidgeHead(RBF(2.0), 0.02, solver).to(device)
    found, gradients = with_gradients(lambda *task: head(*task, mask=mask), arguments)
    variances = cs.RidgeHead(RBF(2.0), 0.02).variance(arguments[0], *arguments[2:], mask=mask)
    for x, y, query, weights, real, values, spread in zip(*arguments, mask, found, variances):
        rows, rest = x[real], (query, 0.02, weights[real])
        assert relative_error(values, reference.ridge(reference.rbf(2.0), rows, y[real], *rest)) < 1e-6
        assert relative_error(spread, reference.variance(reference.rbf(2.0), rows, *rest)) < 1e-6
    assert all(part.isfinite().all() for part in gradients)
    assert not any(gradients[number][~mask].any() for number in (0, 1, 3))


def test_padding_stays_out_of_batch_statistics_and_bad_masks_are_refused():
    x, y, query, _, mask = (part[1] for part in padded())
    head = cs.RidgeHead(Warped(RBF(), nn.BatchNorm1d(6)))
    torch.testing.assert_close(head(x, y, query, mask=mask), head(x[mask], y[mask], query))
    for bad, message in ((mask.double(), "boolean"), (mask[1:], "boolean"), (mask & False, "no rows"), (~mask, "NaN")):
        with pytest.raises(ValueError, match=message):
            head(x, y, query, mask=bad)


@pytest.mark.parametrize("solver", [None, ConjugateGradient(tol=1e-12)], ids=repr)
def test_each_task_may_have_its_own_kernel_parameters(solver):
    x, y, query, weights, mask = padded()
    head = cs.RidgeHead(2 * RBF([1.0] * 6), 0.02, solver)
    logarithms = torch.linspace(0, 1, 18, dtype=torch.float64).view(3, 6).requires_grad_()

    def predict(values, name="kernel.log_lengthscale"):
        return head(x, y, query, weights, mask=mask, kernel_parameters={name: values})

    for number, (real, found) in enumerate(zip(mask, predict(logarithms))):
        rows, labels, mass = (part[number][real] for part in (x, y, weights))
        kernel = reference.rbf(logarithms[number].exp())
        assert relative_error(found, reference.ridge(kernel, rows, labels, query[number], 0.01, mass)) < 1e-6
    assert torch.autograd.gradcheck(predict, logarithms, fast_mode=True)
    with pytest.raises(ValueError, match=r"parameters are .*log_scale"):
        predict(logarithms, "lengthscale")
    with pytest.raises(ValueError, match=r"shape \(3, 6\)"):
        predict(logarithms[0])
    with pytest.raises(ValueError, match="not finite"):
        predict(logarithms * torch.nan)
