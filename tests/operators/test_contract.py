"""What every backend promises. KeOps compiles each kernel, width, dtype and count of outputs, so these share few."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests import reference
from tests.reference import array, relative_error
from torch_covshift import kernel_operator
from torch_covshift.kernels import RBF, Kernel, Linear, Matern, Polynomial, RationalQuadratic, Sobolev, Warped
from torch_covshift.kernels.bases import Waves
from torch_covshift.operators import build_operator
from torch_covshift.runtime.team import Team

TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-12}
SCALES = [0.7, 1.0, 2.5]
RADIAL, FORMULA = ("tiled", "fused", "keops", "triton"), ("tiled", "keops")


class Cauchy(nn.Module):
    def forward(self, x, z):
        return 1 / (1 + (x[:, None] - z).square().sum(-1))


class ClampedFormula(Kernel):
    def formula(self, pairs):
        return pairs.inner_product().clamp_min(0)


class FirstTwo(nn.Module):
    def forward(self, x):
        return x[:, :2]


class OneOfSeven:
    """Stands for a `Team`, of which operators use no collective."""

    size = 7
    share = Team.share

    def __init__(self, process):
        self.process = process


def rational(alpha, lengthscale):
    return lambda x, z: (1 + reference.distances(x, z, lengthscale) ** 2 / (2 * alpha)) ** -alpha


def cauchy(x, z):
    return 1 / (1 + reference.distances(x, z) ** 2)


rbf, linear = reference.rbf(), reference.polynomial(1, 0)
KERNELS = {  # the kernel, its reference, and the backends that take a term of it
    "rbf": (RBF(1.3), reference.rbf(1.3), RADIAL),
    "rbf per feature": (RBF(SCALES), reference.rbf(SCALES), RADIAL),
    "matern 1/2": (Matern(0.5, 1.3), reference.matern(0.5, 1.3), RADIAL),
    "matern 3/2": (Matern(1.5, SCALES), reference.matern(1.5, SCALES), RADIAL),
    "matern 5/2": (Matern(2.5, 1.3), reference.matern(2.5, 1.3), RADIAL),
    "rational quadratic": (RationalQuadratic(SCALES, 0.7), rational(0.7, SCALES), (*FORMULA, "fused")),
    "stationary product": (
        RBF(SCALES) * (Matern(0.5, 2.0) + 2 * Matern(2.5)),
        lambda x, z: reference.rbf(SCALES)(x, z) * (reference.matern(0.5, 2)(x, z) + 2 * reference.matern(2.5)(x, z)),
        (*FORMULA, "fused"),
    ),
    "linear": (Linear(), linear, RADIAL),
    "polynomial": (Polynomial(3, 0.5), reference.polynomial(3, 0.5), FORMULA),
    "sobolev": (Sobolev(), reference.sobolev, FORMULA),
    "scaled sum": (2.5 * RBF() + Linear(), lambda x, z: 2.5 * rbf(x, z) + linear(x, z), RADIAL),
    "warped": (Warped(RBF(), nn.Tanh()), lambda x, z: rbf(np.tanh(array(x)), np.tanh(array(z))), RADIAL),
    "product": (
        Warped(RBF(), FirstTwo()) * (2 * Linear()),
        lambda x, z: rbf(x[:, :2], z[:, :2]) * 2 * linear(x, z),
        FORMULA,
    ),
    "only forward": (Cauchy(), cauchy, ("tiled",)),
    "tensor formula": (ClampedFormula(), lambda x, z: linear(x, z).clip(0), ("tiled",)),
    "sum with only forward": (RBF() + Cauchy(), lambda x, z: rbf(x, z) + cauchy(x, z), RADIAL),
}
FLOAT64_ONLY_ON_KEOPS = {"matern 3/2", "matern 5/2", "linear", "polynomial", "sobolev", "scaled sum", "product"}
FLOAT64_ONLY_ON_KEOPS |= {"stationary product"}


def assert_product(operator, matrix, v):
    product = operator @ v
    assert (product.shape, product.dtype, product.device) == ((len(matrix), *v.shape[1:]), v.dtype, v.device)
    # Relative to the size of the terms, as a single sum of random signs may be near 0.
    size = np.sqrt((matrix**2 @ array(v) ** 2).sum())
    assert np.linalg.norm(array(product) - matrix @ array(v)) <= TOLERANCE[v.dtype] * size


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_is_right_or_refused(name, dtype, backend, normal):
    kernel, expected, backends = KERNELS[name]
    x, z = normal(70, 3, dtype=dtype).abs(), normal(45, 3, seed=1, dtype=dtype).abs()
    z[:5] = x[:5]
    if backend not in backends:
        with pytest.raises(ValueError, match=f"backend '{backend}' takes only .*use 'auto'"):
            kernel_operator(kernel, x, z, backend=backend)
        return
    if (backend, dtype, x.is_cuda) == ("keops", torch.float32, False) and name in FLOAT64_ONLY_ON_KEOPS:
        pytest.skip("the same formula is compiled in float64")
    operator = kernel_operator(kernel, x, z, backend=backend)
    assert backend in operator.backend.split("+") or operator.backend == "linear"
    assert_product(operator, expected(x, z), normal(45, seed=2, dtype=dtype))
    assert_product(kernel_operator(kernel, x, backend=backend), expected(x, x), normal(70, seed=2, dtype=dtype))
    with torch.no_grad():
        assert relative_error(operator.block(), expected(x, z)) < TOLERANCE[dtype]


@pytest.mark.parametrize("outputs", [1, 2, 4, 5, 16, 17, 24, 25, 32, 33, 70])
@pytest.mark.parametrize("symmetric", [False, True])
def test_many_outputs(outputs, symmetric, operator, normal):
    x = normal(530 if symmetric else 40, 3, dtype=torch.float32)
    z = x if symmetric else normal(90, 3, seed=1, dtype=torch.float32)
    assert_product(operator(RBF(), x, z), rbf(x, z), normal(len(z), outputs, seed=2, dtype=torch.float32))


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513, 1025])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_sizes_either_side_of_each_tile(size, dtype, operator, normal):
    x, few = normal(size, 3, dtype=dtype), normal(3, 3, seed=1, dtype=dtype)
    assert_product(operator(RBF(), few, x), rbf(few, x), normal(size, seed=2, dtype=dtype))
    assert_product(operator(RBF(), x, few), rbf(x, few), normal(3, seed=2, dtype=dtype))
    if dtype == torch.float32:
        assert_product(operator(RBF(), x), rbf(x, x), normal(size, seed=2, dtype=dtype))


@pytest.mark.parametrize("width", [1, 4, 5, 16, 17, 32, 33, 47, 48, 49, 200, 768])
def test_widths_either_side_of_each_threshold(width, backend, operator, normal, device):
    if (backend, device.type) == ("keops", "cpu") and width != 200:
        pytest.skip("each width is another compilation")
    x, z = normal(70, width, dtype=torch.float32), normal(90, width, seed=1, dtype=torch.float32)
    scale = np.sqrt(width) * np.linspace(0.7, 1.4, width)
    assert_product(operator(RBF(scale), x, z), reference.rbf(scale)(x, z), normal(90, seed=2, dtype=torch.float32))


@pytest.mark.parametrize("radius", [2.9, 3.1, 4.9, 5.1, 15.9, 16.1, 99, 101, 990, 1010, 1e5])
@pytest.mark.parametrize("nu", [None, 0.5])
def test_nearby_rows_far_from_the_centre(radius, nu, operator, normal):
    """Two tight clusters, either side of each distance at which a backend changes its arithmetic."""
    kernel, expected = (Matern(nu), reference.matern(nu)) if nu else (RBF(), rbf)
    x = 0.01 * normal(60, 3, dtype=torch.float32)
    x[::2] += radius / kernel.rate / 3**0.5
    x[1::2] -= radius / kernel.rate / 3**0.5
    v = normal(60, seed=1, dtype=torch.float32)
    error = array(operator(kernel, x) @ v) - expected(x, x) @ array(v)
    # Float32 holds a scaled coordinate to 6e-8 of its size, up to the size of 100 where float64 takes over.
    assert np.linalg.norm(error) < (2e-6 + 6e-8 * radius * (radius < 100)) * np.sqrt(30) * float(v.norm())


@given(n=st.integers(1, 150), m=st.integers(1, 150), scale=st.floats(0.3, 30), seed=st.integers(0, 99))
def test_the_transpose_is_the_adjoint(n, m, scale, seed, operator, normal):
    x, z, u, v = (normal(*shape, seed=seed + i) for i, shape in enumerate([(n, 3), (m, 3), (n,), (m,)]))
    matrix, expected = operator(Matern(1.5, scale), x, z), array(u) @ reference.matern(1.5, scale)(x, z) @ array(v)
    with torch.no_grad():
        assert [float(u @ (matrix @ v)), float(v @ (matrix.T @ u))] == pytest.approx([expected] * 2, abs=1e-11)


@pytest.mark.parametrize(("n", "m", "outputs"), [(0, 5, 1), (5, 0, 1), (0, 0, 1), (5, 5, 0)])
def test_empty_inputs(n, m, outputs, backend, normal):
    matrix = build_operator(RBF(), normal(n, 3), normal(m, 3), torch.float64, backend)
    v = normal(m, outputs).requires_grad_()
    product = matrix @ v
    assert product.shape == (n, outputs) and not product.any()
    assert not torch.autograd.grad(product.sum(), v)[0].any()
    with torch.no_grad():
        assert matrix.block().shape == (n, m)


@torch.no_grad()
def test_blocks_by_index_and_slice(operator, normal, device):
    x, z = normal(600, 3), normal(70, 3, seed=1)
    matrix, expected = operator(2 * Matern(2.5), x, z), 2 * reference.matern(2.5)(x, z)
    picks = [69, 0, 7, 7]
    index = torch.tensor(picks, device=device)
    np.testing.assert_allclose(array(matrix.block(index, index)), expected[picks][:, picks], atol=1e-13)
    np.testing.assert_allclose(array(matrix.block(slice(5, 590), index)), expected[5:590, picks], atol=1e-13)
    np.testing.assert_allclose(array(matrix.T.block(index)), expected.T[picks], atol=1e-13)
    matrix.block().zero_()
    np.testing.assert_allclose(array(matrix.block()), expected, atol=1e-13)


@pytest.mark.parametrize("outputs", [1, 8, 9])
@pytest.mark.parametrize("whole_offset", [False, True])
@torch.no_grad()
def test_multiply_twice(outputs, whole_offset, operator, normal):
    x, z = normal(301, 3, dtype=torch.float32), normal(37, 3, seed=1, dtype=torch.float32)
    v, weights = normal(37, outputs, seed=2), normal(301, seed=3).abs()
    offset, matrix = normal(301 if whole_offset else 1, outputs, seed=4), 3 * rbf(x, z)
    expected = matrix.T @ (array(weights)[:, None] * (matrix @ array(v) - array(offset)))
    misfits, found = operator(3 * RBF(), x, z).multiply_twice(v, weights, offset)
    assert misfits.dtype == torch.float64 and relative_error(misfits, matrix @ array(v) - array(offset)) < 3e-6
    assert found.dtype == torch.float64 and relative_error(found, expected) < 3e-6


@pytest.mark.parametrize("size", [5, 600])
@pytest.mark.parametrize("symmetric", [False, True])
@torch.no_grad()
def test_the_summands_of_processes_add_up(size, symmetric, operator, normal):
    x = normal(size, 3, dtype=torch.float32)
    z = x if symmetric else normal(40, 3, seed=1, dtype=torch.float32)
    matrix, v = operator(RBF(), x, z), normal(len(z), 1, seed=2)
    teams = [OneOfSeven(number) for number in range(7)]
    assert relative_error(sum(matrix.multiply(v, team) for team in teams), rbf(x, z) @ array(v)) < 2e-6


def test_random_features(backend, normal):
    x, z, origin = normal(50, 2), normal(30, 3, seed=1), normal(2, seed=2)
    if backend == "triton":
        with pytest.raises(ValueError, match="takes only RBF and Matern"):
            build_operator(Waves(origin), x, z, torch.float64, backend)
        return
    matrix = build_operator(Waves(origin), x, z, torch.float64, backend)
    expected = np.cos(2 * np.pi * (array(x - origin) @ array(z[:, :2]).T + array(z[:, 2])))
    assert matrix.backend == backend
    assert_product(matrix, expected, normal(30, seed=3))
    assert_product(matrix.T, expected.T, normal(50, seed=3))


def test_neighbours_at_ten_thousand(operator, device):
    x = torch.tensor([[10000.0, 0, 0], [10001.0, 0, 0]], device=device)
    product = operator(RBF(), x) @ torch.tensor([0.0, 1.0], device=device)
    assert product.tolist() == pytest.approx([np.exp(-0.5), 1], abs=3e-7)


@torch.no_grad()
def test_timestamps_are_centred_before_any_cast(backend, normal, device):
    minutes = nn.functional.pad(60 * torch.arange(100.0, dtype=torch.float64, device=device)[:, None], (0, 2))
    stamps, v = minutes + 1.7e9, normal(100, 1)
    found = build_operator(RBF(600.0), stamps, stamps, torch.float32, backend).multiply(v)
    assert relative_error(found, reference.rbf(600)(minutes, minutes) @ array(v)) < 3e-6


def test_copies_are_exactly_no_distance_apart(operator, normal):
    """Matern 1/2 takes a square root, which would turn a rounding error of 1e-7 into one of 3e-4."""
    x = 20 * normal(40, 3, dtype=torch.float32)
    product = operator(Matern(0.5), x, x.clone()) @ torch.eye(40, device=x.device)[7]
    assert product[7].item() == pytest.approx(1, abs=1.2e-7)


def test_near_copies_keep_their_distance_in_float64(operator, normal):
    x = 100 * normal(40, 3)
    z = x + 1e-6 * normal(40, 3, seed=1)
    assert_product(operator(Matern(0.5), x, z), reference.matern(0.5)(x, z), normal(40, seed=2))


@pytest.mark.parametrize("far", [1e30, 1e100, 1e160, 1e200])
@pytest.mark.parametrize("name", ["rbf", "matern 1/2", "matern 3/2", "matern 5/2", "rational quadratic"])
def test_rows_whose_squares_overflow_are_just_far_away(name, far, backend, normal):
    kernel, expected, backends = KERNELS[name]
    if backend not in backends:
        pytest.skip("refused")
    near, v = normal(20, 3), normal(23, seed=1)
    x = torch.cat([near, far * normal(3, 3, seed=2)]).requires_grad_()
    product = kernel_operator(kernel, x, backend=backend) @ v
    assert relative_error(product, np.append(expected(near, near) @ array(v[:20]), array(v[20:]))) < 1e-12
    gradients = torch.autograd.grad(product.square().sum(), [x, *kernel.parameters()])
    assert all(gradient.abs().max() < 1e3 for gradient in gradients)


def test_long_sums_of_one_sign(operator, normal):
    x, z = normal(2, 3, dtype=torch.float32), normal(30_000, 3, seed=1, dtype=torch.float32)
    v = torch.full((len(z),), 0.1, device=z.device)
    assert relative_error(operator(RBF(9.0), x, z) @ v, reference.rbf(9)(x, z) @ array(v)) < 1e-6


def test_ambient_precision_changes_nothing(operator, normal, device):
    x, v = normal(200, 3, dtype=torch.float32).requires_grad_(), normal(200, 4, seed=1, dtype=torch.float32)

    def results():
        product = operator(RBF(), x) @ v
        return product, *torch.autograd.grad(product.square().sum(), x)

    expected = results()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            found = results()
            assert torch.is_autocast_enabled(device.type)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(map(torch.equal, found, expected))


def test_strided_and_half_precision_inputs(operator, normal):
    x, v = normal(3, 120, dtype=torch.float16).T[::2], normal(8, 60, seed=1, dtype=torch.float32).T[:, ::2]
    before = x.clone(), v.clone()
    assert_product(operator(RBF(), x), rbf(x, x), v)
    assert torch.equal(x, before[0]) and torch.equal(v, before[1])


def test_the_default_device_is_not_used(operator, normal):
    x, v, kernel = normal(30, 3), normal(30, seed=1), Matern(2.5)
    with torch.device("meta"):
        product = operator(kernel, x) @ v
    assert relative_error(product, reference.matern(2.5)(x, x) @ array(v)) < 1e-12


def test_a_vector_of_the_wrong_length_is_refused(operator, normal):
    with pytest.raises(ValueError, match=r"v must have shape \(5,\)"):
        operator(RBF(), normal(5, 3)) @ normal(4)
