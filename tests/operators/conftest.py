from importlib.util import find_spec

import pytest
import torch

from torch_covshift import kernel_operator


@pytest.fixture(scope="session", params=["tiled", "fused", "keops", "triton"])
def backend(request, device):
    """Each backend on each device that it serves. Without a GPU, Triton runs on its interpreter."""
    name = request.param
    if name == "fused" and device.type != "cpu":
        pytest.skip("the fused loop is for the CPU")
    if name == "triton" and device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU instead")
    if name in ("keops", "triton") and device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("compiled code does not run on the simulated card")
    if find_spec({"keops": "pykeops", "triton": "triton"}.get(name, "torch")) is None:
        pytest.skip(f"{name} has no build for this system")
    return name


@pytest.fixture(scope="session")
def normal(device):
    """Seeded normal draws on the device."""

    def draw(*shape, seed=0, dtype=torch.float64):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)

    return draw


@pytest.fixture(scope="session")
def operator(backend):
    """`kernel_operator` on the backend, which must not have been passed over."""

    def build(kernel, x, z=None):
        built = kernel_operator(kernel, x, z, backend=backend)
        assert backend in built.backend.split("+")
        return built

    return build
