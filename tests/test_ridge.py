import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge as ScikitKernelRidge

import torch_covshift as cs
from tests import reference
from torch_covshift.kernels import RBF


def test_matches_scikit_learn():
    x, y, weights, query = (part.numpy() for part in reference.problem())
    peer = ScikitKernelRidge(300 * 1e-3, kernel="rbf", gamma=0.125).fit(x, y, weights)
    found = cs.KernelRidge(RBF(2), 1e-3, intercept=False).fit(x, y, weights).predict(query)
    assert isinstance(found, np.ndarray)
    np.testing.assert_allclose(found, peer.predict(query), rtol=1e-8)


@pytest.mark.parametrize("outputs", [None, 1, 12])
@pytest.mark.parametrize("queries", [0, 1, 5])
def test_predictions_have_the_rank_of_the_labels(outputs, queries, device):
    x, y, weights, query = reference.problem(12, 1, outputs, device)
    found = cs.KernelRidge(RBF()).fit(x[:, 0], y, weights[:, None])(query[:queries, 0])
    expected = reference.ridge(reference.rbf(), x, y, query, 1e-3, weights)[:queries]
    np.testing.assert_allclose(reference.array(found), expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(20)])
def test_a_fit_neither_changes_nor_follows_the_callers_objects(solver):
    *data, query = reference.problem()
    originals, kernel = [part.clone() for part in data], RBF()
    model = cs.KernelRidge(kernel, solver=solver).fit(*data)
    before = model(query)
    assert all(map(torch.equal, data, originals))
    for part in (*data, kernel.log_lengthscale.data):
        part.add_(1)
    assert torch.equal(model(query), before)


class Laplacian(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(3, 3, bias=False)
        torch.nn.init.eye_(self.mix.weight)

    def forward(self, x, z):
        return (-(self.mix(x)[:, None] - self.mix(z)).abs().sum(-1)).exp()


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(300)])
def test_a_module_with_only_forward_is_a_kernel(solver, device):
    x, y, weights, query = reference.problem(dtype=torch.float32, device=device)
    kernel = lambda a, b: np.exp(-np.abs(reference.array(a)[:, None] - reference.array(b)).sum(-1))  # noqa: E731
    model = cs.KernelRidge(Laplacian(), solver=solver).fit(x, y, weights)
    assert reference.relative_error(model(query), reference.ridge(kernel, x, y, query, 1e-3, weights)) < 1e-3


@pytest.mark.parametrize("solver", [None, cs.solvers.Nystrom(20), cs.solvers.RandomFeatures(20)])
def test_predictions_are_differentiable_even_on_a_training_row(solver, device):
    x, y, weights, query = reference.problem(40, device=device)
    model = cs.KernelRidge(cs.kernels.Matern(2.5), solver=solver).fit(x, y, weights)
    points = torch.cat([x[:1], query[:2]]).requires_grad_()
    assert torch.autograd.gradcheck(model, points)
    assert not model.predict(points).requires_grad


def test_refits_keep_nothing_of_earlier_fits():
    def live_bytes():
        gc.collect()
        return sum(
            item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor and item.layout == torch.strided
        )

    model, data = cs.KernelRidge(RBF(), solver=cs.solvers.ConjugateGradient()), reference.problem()[:3]
    model.fit(*data)
    before = live_bytes()
    for _ in range(20):
        model.fit(*data)
    assert live_bytes() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_queries_with_gradients_need_no_kernel_block():
    code = (
        "import torch, torch_covshift as cs\n"
        "model = cs.KernelRidge(cs.kernels.RBF()).fit(torch.randn(2000, 3), torch.randn(2000))\n"
        "model(torch.randn(500_000, 3, requires_grad=True))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak_kib = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert peak_kib < 2 * 2**20  # the block alone is 3.7 GiB


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cs.KernelRidge(RBF(), penalty=0), "penalty must be positive"),
        (lambda: cs.KernelRidge("rbf"), "kernel must be"),
        (lambda: cs.KernelRidge(RBF(), solver=cs.solvers.Cholesky), "solver must be"),
        (lambda: cs.KernelRidge(RBF()).predict([1.0]), "not fitted"),
        (lambda: cs.KernelRidge(RBF()).fit([1, 2], [1, 2]).predict([[1, 2]]), "2 features"),
        (lambda: cs.ridge_path(RBF(), [1, 2], [1, 2], []), "penalties is empty"),
        (lambda: cs.ridge_path(RBF(), [1, 2], [1, 2], [1]).loo_residuals, "leave_one_out=True"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError, cs.NotFittedError), match=message):
        call()


@pytest.mark.parametrize("solver", [None, cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(300)])
def test_float64_labels_keep_their_digits_beside_float32_rows(solver):
    x, y, weights, query = reference.problem(dtype=torch.float32)
    labels = 412_345 + y.double() / 20
    expected = reference.ridge(reference.rbf(), x, y / 20, query, 1e-3, weights)
    model = cs.KernelRidge(RBF(), solver=solver).fit(x, labels, weights)
    path = cs.ridge_path(RBF(), x, labels, [1e-3], weights, solver)
    for found in (model(query), path(query)[0], cs.RidgeHead(RBF(), solver=solver)(x, labels, query, weights)):
        assert reference.relative_error(found - 412_345, expected) < 1e-3
    assert model.fit(x, y.double() / 3, weights)(query).dtype == torch.float32
