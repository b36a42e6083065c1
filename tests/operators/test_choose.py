"""Which backend "auto" takes. The CUDA rules are checked on CPU rows, with the answer of KeOps's own check given."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from tests import reference
from tests.reference import array, relative_error
from tests.simulated_cuda import CONSUMER, CUDA, simulated_cuda
from torch_covshift import KernelRidge, kernel_operator
from torch_covshift.kernels import RBF, Linear, Matern, Polynomial, Sobolev
from torch_covshift.operators import choose, compiled, structured
from torch_covshift.operators.entries import RadialEntries
from torch_covshift.solvers import ConjugateGradient


def entries(rows, width, profile=RBF.profile):
    a = torch.zeros(rows, width, dtype=torch.float64)
    return RadialEntries(a, a, torch.float32, profile)


@pytest.fixture
def keops_fault(monkeypatch):
    def set_fault(fault, triton_compiles=False):
        monkeypatch.setattr(choose, "backend_fault", lambda backend, device: fault if backend == "keops" else None)
        monkeypatch.setattr(choose, "_triton_compiles", lambda device: triton_compiles)

    choose._keops_works.cache_clear()
    yield set_fault
    choose._keops_works.cache_clear()


@pytest.mark.parametrize(
    ("rows", "width", "nu", "expected"),
    [
        (4095, 3, 1.5, "tiled"),
        (4096, 3, 1.5, "keops"),
        (4096, 48, 1.5, "keops"),
        (4096, 49, 1.5, "tiled"),
        (4096, 96, 0.5, "keops"),
        (4096, 97, 0.5, "tiled"),
    ],
)
def test_cuda_takes_keops_for_large_narrow_products(rows, width, nu, expected, keops_fault):
    keops_fault(None, triton_compiles=True)
    assert choose.automatic_backend(entries(rows, width, Matern(nu).profile), CUDA) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "width", "nu", "expected"),
    [(4095, 3, 1.5, "tiled"), (4096, 3, 0.5, "triton"), (4096, 768, 1.5, "triton"), (4096, 97, 0.5, "tiled")],
)
def test_cuda_takes_triton_in_silence_where_keops_cannot_compile(rows, width, nu, expected, keops_fault):
    keops_fault("it finds no CUDA libraries", triton_compiles=True)
    assert choose.automatic_backend(entries(rows, width, Matern(nu).profile), CUDA) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for Triton's compiler")
def test_a_fit_without_the_cuda_toolkit_runs_on_checked_triton_programs(keops_fault, monkeypatch):
    keops_fault("it finds no CUDA libraries", triton_compiles=True)
    monkeypatch.setattr(choose, "_FEWEST_KEOPS_PAIRS", 200**2)
    monkeypatch.setattr(compiled, "_FAULTS", {})
    x, y, weights, query = reference.problem(200, dtype=torch.float32)
    with simulated_cuda(card=CONSUMER):
        model = KernelRidge(RBF(), 1e-3, ConjugateGradient()).fit(x, y, weights, device=CUDA)
        assert relative_error(model.predict(query), reference.ridge(reference.rbf(), x, y, query, 1e-3, weights)) < 1e-3
    assert {(backend, device, fault) for (backend, device, _), fault in compiled._FAULTS.items()} == {
        ("triton", CUDA, None)
    }


def test_cuda_takes_tiles_with_one_warning_where_nothing_compiles(keops_fault):
    keops_fault("there is no C++ compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [choose.automatic_backend(entries(5000, 3), CUDA) for _ in range(3)] == ["tiled"] * 3
    assert len(caught) == 1 and "there is no C++ compiler. Using tiles" in str(caught[0].message)


@pytest.mark.skipif(torch.cuda.is_available(), reason="KeOps may well find CUDA here")
def test_keops_without_the_cuda_toolkit():
    choose._keops_works.cache_clear()
    with simulated_cuda():
        x = torch.zeros(4096, 3, device=CUDA)
        with pytest.warns(RuntimeWarning, match="finds no CUDA libraries .install the CUDA toolkit"):
            assert kernel_operator(RBF(), x).backend == "tiled"
        with pytest.raises(ValueError, match="'keops' cannot run on cuda:0: it finds no CUDA libraries"):
            kernel_operator(RBF(), x, backend="keops")


@pytest.mark.parametrize("short", [0, 1])
def test_either_side_of_the_switch_from_tiles(short, normal, device):
    pairs, fast = (
        (choose._FEWEST_KEOPS_PAIRS, "keops") if device.type == "cuda" else (choose._FEWEST_FUSED_PAIRS, "fused")
    )
    x, z = normal(pairs // 512 - short, 3, dtype=torch.float32), normal(512, 3, seed=1, dtype=torch.float32)
    operator, v = kernel_operator(RBF(), x, z), normal(512, seed=2)
    assert operator.backend == ("tiled" if short else fast)
    assert relative_error(operator @ v, reference.rbf()(x, z) @ array(v)) < 2e-6


def test_each_term_of_a_sum_keeps_its_fast_path():
    kernel = 2 * RBF() + Linear() + Sobolev() + Polynomial()
    assert kernel_operator(kernel, torch.zeros(2000, 1)).backend == "fused+linear+sorted+tiled"


def test_the_sorted_product_handles_ties_and_gradients(normal):
    x, z, v = normal(30, 1).abs(), normal(20, 1, seed=1).abs(), normal(20, seed=2)
    x[:3], z[5] = z[:3], z[6]
    operator = kernel_operator(Sobolev(), x.requires_grad_(), z)
    assert operator.backend == "sorted" and relative_error(operator @ v, reference.sobolev(x, z) @ array(v)) < 1e-14
    found, expected = (torch.autograd.grad((matrix @ v).sum(), x)[0] for matrix in (operator, x.minimum(z.T)))
    assert relative_error(found, expected) < 1e-14


@torch.no_grad()
def test_a_costly_matrix_is_stored_only_if_it_is_reused_and_fits(normal, monkeypatch):
    x, v = normal(300, 200), normal(300, 1, seed=1)
    operator = kernel_operator(Matern(0.5, 14.0), x, backend="tiled")
    stored = choose.for_repeated_use(operator, outputs=1, products=20)
    assert stored.backend == "stored"
    assert relative_error(stored.multiply(v), reference.matern(0.5, 14)(x, x) @ array(v)) < 1e-12
    assert choose.for_repeated_use(operator, outputs=1, products=1) is operator
    monkeypatch.setattr(choose, "free_bytes", lambda device: 300 * 300 * 8)
    assert choose.for_repeated_use(operator, outputs=1, products=20) is operator


@torch.no_grad()
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_stored_matrix_comes_from_one_triangle_and_sums_closely(outputs, monkeypatch):
    monkeypatch.setitem(structured._STORED_TILE_SIDE, "cpu", 300)
    x, v = reference.problem(1100, 400, dtype=torch.float32)[0], reference.problem(1100, outputs, seed=1)[0]
    sizes, tile = [], RadialEntries.tile
    monkeypatch.setattr(RadialEntries, "tile", lambda *a: (sizes.append((block := tile(*a)).numel()), block)[1])
    stored, expected = choose.for_repeated_use(kernel_operator(2 * RBF(20.0), x), 1, 50), 2 * reference.rbf(20)(x, x)
    assert len(x) ** 2 / 2 < sum(sizes) < 0.7 * len(x) ** 2
    assert relative_error(stored.multiply(v), expected @ array(v)) < 1e-6
    rows = torch.tensor([1099, 0, 500])
    assert relative_error(stored.block(rows, rows), expected[rows][:, rows]) < 1e-6
    assert relative_error(stored.block(rows), expected[rows]) < 1e-6


@torch.no_grad()
def test_a_matrix_that_does_not_fit_after_all_is_not_stored(monkeypatch):
    x = reference.problem(1000, 200)[0] / 14
    with simulated_cuda(9 * 10**6):
        operator = kernel_operator(Matern(0.5), x.to(CUDA))
        monkeypatch.setattr(choose, "free_bytes", lambda device: 2**33)  # before another program took the rest
        monkeypatch.setattr(choose.StoredOperator, "__init__", lambda *_, **__: pytest.fail("the matrix fits"))
        assert choose.for_repeated_use(operator, outputs=1, products=100) is operator


def test_unknown_and_misplaced_backends_are_refused():
    with pytest.raises(ValueError, match="backend"):
        kernel_operator(RBF(), torch.zeros(3, 2), backend="cuda")
    assert choose.backend_fault("fused", CUDA) == "it runs only on the CPU"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_multiply_after_the_parent_has(backend, operator, normal, device):
    if device.type == "cuda":
        pytest.skip("CUDA itself does not survive a fork")
    x, v = normal(600, 3, dtype=torch.float32), normal(600, seed=1, dtype=torch.float32)
    multiply = torch.no_grad()(lambda _: operator(RBF(), x) @ v)
    expected = multiply(None)
    (found,) = DataLoader([0], num_workers=1, collate_fn=multiply, multiprocessing_context="fork", timeout=300)
    assert relative_error(found, expected) < 1e-6
