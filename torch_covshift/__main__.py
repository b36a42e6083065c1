"""``python -m torch_covshift``: versions, devices, which backends work, and how to mend one that does not."""

import platform
import warnings
from importlib.metadata import PackageNotFoundError, version

import torch

from . import __version__
from .kernels import RBF
from .operators import BACKENDS, kernel_operator
from .operators.choose import backend_fault
from .runtime.memory import free_bytes

_PACKAGES = ("torch", "numpy", "scipy", "numba", "pykeops", "triton", "gpytorch")
_LARGEST_ERROR = 1e-5


def main() -> None:
    print(f"torch_covshift {__version__} on Python {platform.python_version()}, {platform.system()}")
    for package in _PACKAGES:
        print(f"  {package:9}{_version(package)}")
    for device in [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"threads: {torch.get_num_threads()}"
        print(f"\n{device} ({name}, {free_bytes(device) / 2**30:.1f} GiB free)")
        for backend in BACKENDS[1:]:
            print(f"  {backend:9}{verdict(backend, device)}", flush=True)
    if not torch.cuda.is_available():
        cause = "check the driver with nvidia-smi" if torch.version.cuda else "this build of torch has no CUDA"
        print(f"\nNo CUDA device: {cause}.")


def verdict(backend: str, device: torch.device) -> str:
    """The outcome of a small product on the backend, checked against the dense block."""
    x, kernel = torch.arange(300.0, dtype=torch.float32, device=device).cos().view(100, 3), RBF()
    try:
        if fault := backend_fault(backend, device):
            return f"unavailable: {fault}"
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "backend .* failed its check")  # or tiles would stand in for it
            found, expected = (
                kernel_operator(kernel, x, backend=backend) @ x[:, 0],
                kernel(x.double()) @ x[:, 0].double(),
            )
        error = float((found - expected).norm() / expected.norm())
    except Exception as failure:  # whatever is broken, the other backends must still be reported
        return f"broken: {type(failure).__name__}: {failure} (reinstall it for this version of torch)"
    return f"{'works' if error < _LARGEST_ERROR else 'gives wrong results'} (error {error:.0e})"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    main()
