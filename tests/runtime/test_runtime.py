import io
import subprocess
import sys

import pytest
import torch

import torch_covshift as cs
from tests import reference
from torch_covshift.runtime import progress, threads


@pytest.fixture(params=["openmp", "python"])
def two_threads(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(threads, "has_torch_threads", lambda: False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_parallel_work_keeps_its_order_and_its_errors(two_threads):
    assert threads.in_parallel(abs, [-3, 1, -2]) == [3, 1, 2]
    with pytest.raises(ZeroDivisionError):
        threads.in_parallel(lambda task: 1 / task, [1, 0])


def test_threaded_fits_match_the_reference(two_threads):
    x, y, weights, query = reference.problem(2500)
    expected = reference.ridge(reference.rbf(), x, y, query, 1e-4, weights)
    for solver in (cs.solvers.ConjugateGradient(), cs.solvers.Nystrom(600, "pivoted", method="cg")):
        assert (
            reference.relative_error(cs.KernelRidge(cs.kernels.RBF(), 1e-4, solver).fit(x, y, weights)(query), expected)
            < 1e-3
        )


def test_thread_count_follows_torch(two_threads):
    assert (threads.thread_count(1e12), threads.thread_count(10)) == (2, 1)


@pytest.mark.parametrize("terminal", [True, False])
def test_long_fits_show_progress_only_at_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    cs.KernelRidge(cs.kernels.RBF(), solver=cs.solvers.ConjugateGradient()).fit(*reference.problem()[:3])
    assert ("conjugate gradients" in stream.getvalue()) == terminal


def test_import_and_a_small_fit_are_silent_and_load_nothing_heavy():
    code = (
        "import sys, torch, torch_covshift as cs\n"
        "cs.KernelRidge(cs.kernels.RBF()).fit(torch.rand(200, 3), torch.rand(200)).predict(torch.rand(9, 3))\n"
        "assert not {'gpytorch', 'pykeops', 'numba', 'triton', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
