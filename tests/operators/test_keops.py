"""What only the KeOps backend has: slices of the columns, and a compiler with a cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from tests import reference
from tests.reference import array, relative_error
from tests.simulated_cuda import CUDA, simulated_cuda
from torch_covshift import kernel_operator
from torch_covshift.kernels import RBF, RationalQuadratic
from torch_covshift.operators import occupancy
from torch_covshift.operators.entries import KernelEntries, RadialEntries
from torch_covshift.operators.keops import KeopsOperator
from torch_covshift.operators.keops import operator as keops_operator
from torch_covshift.operators.keops.pairs import Layout
from torch_covshift.operators.keops.toolchain import column_sums

pytestmark = pytest.mark.skipif(find_spec("pykeops") is None, reason="pykeops has no build for this system")

PRODUCT = """
import torch, torch_covshift as cs
product = cs.kernel_operator(cs.kernels.RBF(), torch.zeros(4, 3), backend="keops") @ torch.ones(4)
assert product.tolist() == [4] * 4
"""


def start(code, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, text=True, **pipes)


@pytest.mark.parametrize(("rows", "columns"), [(1, 767), (1, 768), (5, 769), (200, 5000)])
def test_few_rows_against_slices_of_the_columns(rows, columns, normal, monkeypatch):
    monkeypatch.setattr(occupancy, "_threads", lambda device: 10**6)
    x, z, v = normal(rows, 3), normal(columns, 3, seed=1), normal(columns, 3, seed=2)
    expected = (1 + reference.distances(x, z) ** 2 / 2) ** -1 @ array(v)
    found = kernel_operator(RationalQuadratic(), z, x, backend="keops").T @ v
    assert relative_error(found, expected) < 1e-12


def test_many_outputs_of_costly_entries_go_to_tiles_on_cuda():
    x, v, _, _ = reference.problem(n=50, d=40, outputs=200)
    with simulated_cuda():  # on which KeOps itself cannot run
        rows = x.to(CUDA) / 8
        found = KeopsOperator(RadialEntries(rows, rows, torch.float64, RBF.profile)).multiply(v.to(CUDA)).cpu()
    assert relative_error(found, reference.rbf(32**0.5)(x, x) @ array(v)) < 1e-12


def test_chunk_mode_is_off(normal):
    """On a GPU it would overwrite the lengthscales of this formula."""
    x = normal(5, 100).cpu()
    entries = KernelEntries(x, x, x.dtype, RationalQuadratic([10.0] * 100))
    reduction = column_sums(Layout(1).matrix(entries, slice(None), slice(None)))
    assert reduction.callfun.optional_flags["enable_chunks"] == 0


def test_sums_are_compensated_where_float64_is_slow(normal, monkeypatch):
    x, v = torch.zeros(100_000, 3), normal(100_000, 1, dtype=torch.float32).cpu().abs()
    v[len(v) // 2 :] *= -1  # so that partial sums are far larger than the total

    def error(slowdown):
        monkeypatch.setattr(keops_operator, "slowdown", lambda dtype, device: slowdown)
        return float((kernel_operator(RBF(), x[:2], x, backend="keops").multiply(v)[0] - v.double().sum()).abs())

    with torch.no_grad():
        assert error(64) < 1e-4 and error(64) < error(2) / 3


def test_threads_share_a_formula(normal):
    x, vectors = normal(300, 3, dtype=torch.float32), normal(40, 300, seed=1, dtype=torch.float32)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack(list(pool.map(kernel_operator(RBF(), x, backend="keops").__matmul__, vectors)))
    assert relative_error(found, array(vectors) @ reference.rbf()(x, x)) < 1e-6


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_side_stream_is_waited_for():
    x = torch.zeros(100, 3, device="cuda")
    operator = kernel_operator(RBF(), x, backend="keops")
    operator @ x[:, 0]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert (operator @ torch.ones(100, device="cuda")).tolist() == [100] * 100


def test_two_first_compilations_at_once_work_in_silence(tmp_path):
    for process in [start(PRODUCT, KEOPS_CACHE_FOLDER=str(tmp_path)) for _ in range(2)]:
        assert (process.communicate()[0], process.returncode) == ("", 0)
    assert len(list(tmp_path.glob("*/pykeops_cpp_*.so"))) == 1


def test_a_cache_that_cannot_be_written_is_replaced(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, a file in the way stops root too
    process = start(PRODUCT, KEOPS_CACHE_FOLDER=str(tmp_path / "file" / "cache"))
    assert (process.communicate()[0], process.returncode) == ("", 0)


def test_without_a_compiler_fits_work_and_keops_says_what_is_missing(tmp_path):
    fit = """
import torch, torch_covshift as cs
x = torch.linspace(0, 1, 1500)
model = cs.KernelRidge(cs.kernels.RBF(0.2), 1e-5, cs.solvers.ConjugateGradient()).fit(x, x.sin())
print("fitted", bool((model(x) - x.sin()).abs().max() < 0.02), flush=True)
"""
    output = start(fit + PRODUCT, PATH=str(tmp_path), CXX="").communicate()[0]
    assert output.startswith("fitted True")
    assert "ValueError: backend 'keops' cannot run on cpu: there is no C++ compiler (install g++" in output


def test_the_compiler_s_own_error_is_reported(tmp_path):
    # Importing the benchmarks, as other tests do, silences KeOps in the environment that a child inherits.
    broken = {"CXXFLAGS": "-include absent_header.h", "KEOPS_VERBOSE": "1"}
    output = start(PRODUCT, KEOPS_CACHE_FOLDER=str(tmp_path), **broken).communicate()[0]
    message = output.splitlines()[-1]
    assert message.startswith("ValueError: backend 'keops' cannot run on cpu") and "absent_header.h" in message
