"""What only the Triton backend has: pieces, launches over one triangle, and compilation for real GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.reference import array, relative_error
from torch_covshift import kernel_operator
from torch_covshift.kernels import RBF, Matern
from torch_covshift.operators import occupancy

pytest.importorskip("triton")

from torch_covshift.operators.triton import operator as launches
from torch_covshift.operators.triton.pieces import split_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # the interpreter's sign of an overflow or a NaN


@pytest.fixture(scope="module")
def backend(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU instead")
    return "triton"


@given(width=st.integers(1, 300), seed=st.integers(0, 99))
def test_whole_pieces_multiply_without_rounding(width, seed, normal):
    rows = normal(20, width, seed=seed)
    rows *= 2048 / rows.norm(dim=1, keepdim=True)
    pieces, norms = split_rows(rows, 3)
    whole = pieces[:, 0].double()
    assert torch.equal(norms[:, 0].double(), -whole.square().sum(1) / 2)
    assert torch.equal((whole.float() @ whole.float().T).double(), whole @ whole.T)
    assert (pieces.double().sum(1)[:, :width] - rows).abs().max() <= 2**-24


@pytest.mark.parametrize("width", [3, 100])
@pytest.mark.parametrize("radius", [2.5, 14, 30])
@pytest.mark.parametrize("outlier", [False, True])
def test_nearby_rows_are_as_accurate_as_by_float32_subtraction(width, radius, outlier, backend, normal):
    x = normal(100, width)
    x *= (1 if outlier else radius) / x.norm(dim=1, keepdim=True)
    x[0] *= radius if outlier else 1
    x = torch.cat([x, x + 0.5 * normal(100, width, seed=1) / width**0.5]).float()
    v, expected = normal(200, seed=2, dtype=torch.float32), reference.rbf(0.5**0.5)(x, x)
    scaled = (x.double() - x.double().mean(0)).float()
    subtracted = (-(scaled[:, None] - scaled).square().sum(-1)).exp() @ v
    found = kernel_operator(RBF(0.5**0.5), x, backend=backend) @ v
    assert relative_error(found, expected @ array(v)) < 2 * relative_error(subtracted, expected @ array(v))


@pytest.mark.parametrize(("size", "threads"), [(1023, 0), (1024, 10**6), (1025, 0)])
def test_one_triangle_gives_the_whole_product(size, threads, backend, normal, monkeypatch):
    monkeypatch.setattr(occupancy, "_threads", lambda device: threads)
    monkeypatch.setattr(launches, "_TRIANGLE_SPANS", 2)
    monkeypatch.setattr(launches, "_STRIP", 512)
    monkeypatch.setattr(launches, "_FEWEST_STRIPS", 2)
    x, v = normal(size, 3, dtype=torch.float32), normal(size, 1, seed=1)
    operator = kernel_operator(Matern(1.5), x, backend=backend)
    assert operator._mirrors(1) == (size >= 1024)
    assert relative_error(operator.multiply(v), reference.matern(1.5)(x, x) @ array(v)) < 1e-6


@pytest.mark.parametrize(("nu", "outputs"), [(0.5, 1), (1.5, 1), (1.5, 3)])
@pytest.mark.parametrize("threads", [1000, 10**6])
def test_few_rows_against_slices_of_the_columns(nu, outputs, threads, backend, normal, monkeypatch):
    monkeypatch.setattr(occupancy, "_threads", lambda device: threads)
    x, z = normal(5, 3, dtype=torch.float32), normal(2100, 3, seed=1, dtype=torch.float32)
    v = normal(2100, outputs, seed=2)
    found = kernel_operator(Matern(nu), x, z, backend=backend) @ v
    assert relative_error(found, reference.matern(nu)(x, z) @ array(v)) < 1e-6


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("width", [10, 100])
def test_a_large_symmetric_product_is_right_and_repeats(width):
    generator = torch.Generator("cuda").manual_seed(0)
    x, v = (torch.randn(50_000, k, device="cuda", generator=generator) for k in (width, 1))
    operator = kernel_operator(RBF(width**0.5), x, backend="triton")
    assert relative_error((operator @ v)[::100], reference.rbf(width**0.5)(x[::100], x) @ array(v)) < 2e-6
    assert torch.equal(operator @ v, operator @ v)


def test_the_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match=r"'triton' cannot run on cpu: it needs a CUDA device.*backend='auto'"):
        kernel_operator(RBF(), torch.zeros(3, 2), backend="triton")


@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 1e30), (torch.float64, 1e160)])
@np.errstate(over="ignore")  # in the interpreter
def test_very_far_rows_give_entries_near_zero(dtype, far, backend, device):
    x = torch.tensor([[0.0], [1], [2], [far]], dtype=dtype, device=device)
    found = kernel_operator(Matern(2.5), x, backend=backend) @ torch.ones_like(x[:, 0])
    np.testing.assert_allclose(array(found), [*reference.matern(2.5)(x[:3], x[:3]).sum(1), 1], rtol=1e-6)


def compiler_output(script, *arguments):
    # In a process of its own, because Triton chooses between its interpreter and its compiler when it is imported.
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_variant_compiles(capability):
    assert int(compiler_output("compile_triton.py", capability)) >= 50


def test_an_entry_of_the_triangle_takes_at_most_14_instructions():
    counts = dict(line.split(": ") for line in compiler_output("count_triton.py").splitlines())
    assert float(counts["RBF, one triangle"]) <= 14
