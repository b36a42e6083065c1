"""No compiled variant is trusted before it has matched float64 tiles."""

import pytest
import torch

from tests import reference
from tests.reference import array, relative_error
from torch_covshift import kernel_operator
from torch_covshift.kernels import RBF
from torch_covshift.kernels.bases import Waves
from torch_covshift.operators import build_operator, compiled
from torch_covshift.operators.fused import FusedOperator


@pytest.fixture(autouse=True)
def nothing_checked(monkeypatch):
    monkeypatch.setattr(compiled, "_FAULTS", {})


@pytest.fixture
def rows(backend, normal):
    if backend == "tiled":
        pytest.skip("tiles compile nothing")
    return normal(60, 3, dtype=torch.float32)


def spoil(monkeypatch, kind, name, change):
    original = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: change(original(*arguments)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda product: 1.02 * product, "differ"), (lambda product: product * torch.nan, "differ"), (float, "Error")],
    ids=["wrong", "nan", "raises"],
)
def test_tiles_stand_in_for_a_variant_that_fails(change, cause, rows, operator, monkeypatch, recwarn):
    matrix, expected = operator(RBF(), rows), reference.rbf()(rows, rows) @ array(rows[:, 0])
    spoil(monkeypatch, type(matrix), "launch", change)
    for each in (matrix, matrix, operator(RBF(), rows)):
        assert relative_error(each @ rows[:, 0], expected) < 2e-6
    (warning,) = [str(caught.message) for caught in recwarn if "failed its check" in str(caught.message)]
    assert cause in warning


def test_each_variant_is_checked_once(rows, operator, monkeypatch):
    checks = []
    spoil(monkeypatch, compiled.CompiledOperator, "trial", lambda excess: checks.append(excess) or excess)
    spoil(monkeypatch, FusedOperator, "trial", lambda excess: checks.append(excess) or excess)
    for x in (rows, rows.flip(0), rows.double(), rows):
        operator(RBF(), x) @ x[:, 0]
    assert len(checks) == 2 and all(0 <= excess < 0.01 for excess in checks)


def test_a_vector_of_zeros_earns_no_trust(rows, operator, monkeypatch):
    matrix = operator(RBF(), rows)
    spoil(monkeypatch, type(matrix), "launch", lambda product: 2 * product)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        matrix @ torch.zeros_like(rows[:, 0])
        found = matrix @ rows[:, 0]
    assert relative_error(found, reference.rbf()(rows, rows) @ array(rows[:, 0])) < 2e-6


@pytest.mark.parametrize("loop", ["_block", "_multiply_twice"])
@torch.no_grad()
def test_the_other_fused_loops_are_checked_too(loop, monkeypatch):
    x, _, weights, z = reference.problem(150)
    matrix, expected = kernel_operator(RBF(), x, z, backend="fused"), reference.rbf()(x, z)
    spoil(monkeypatch, FusedOperator, loop, lambda r: 1.02 * r if loop == "_block" else r._replace(sums=1.02 * r.sums))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        block, twice = matrix.block(), matrix.multiply_twice(z, weights, x).sums
    assert relative_error(block, expected) < 1e-12
    assert relative_error(twice, expected.T @ (array(weights)[:, None] * (expected @ array(z) - array(x)))) < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("place", "far"), [(0, 1e30), (-1, 1e3), (slice(100), 30.0), (slice(100, None), 1e12)])
@pytest.mark.parametrize("waves", [False, True])
@torch.no_grad()
def test_wild_rows_raise_no_false_alarm(waves, place, far, dtype):
    """The check reads the first rows, which may need another precision than the rest. Its warning is an error here."""
    x, _, weights, _ = reference.problem(400, dtype=dtype)
    x[place] *= far
    kernel, z = (Waves(torch.zeros(3)), reference.problem(300, 4)[0]) if waves else (RBF(), x)
    matrix = build_operator(kernel, x, z, dtype, "fused")
    v = z.double().cos()
    results = matrix.block(), matrix.multiply(v), *matrix.multiply_twice(v, weights.double(), v[:1])
    assert all(result.isfinite().all() for result in results) and not any(compiled._FAULTS.values())
    assert results[0].abs().max() < 1.001
