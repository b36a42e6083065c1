"""From a kernel and its rows to the operator that applies it fastest."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, column_names, one_of
from ..kernels import Linear, Sobolev
from ..kernels.base import as_kernel, is_plain, terms
from ..kernels.bases import Waves
from ..kernels.pairs import Pairs
from ..kernels.stationary import Radial
from ..kernels.tree import Mapper
from ..runtime.memory import free_bytes
from ..runtime.precision import full_precision
from .base import KernelOperator
from .entries import Entries, KernelEntries, RadialEntries, WaveEntries
from .structured import InnerProductOperator, MinimumOperator, StoredOperator, SumOperator, stored_cost
from .tiled import TiledOperator

BACKENDS = ("auto", "fused", "tiled", "keops", "triton")
_SCOPES = {
    "fused": "RBF and Matern terms and random features",
    "keops": "terms whose formula lazy tensors can express",
    "triton": "RBF and Matern terms",
}

_FEWEST_FUSED_PAIRS = 2**19  # tiles do fewer in a millisecond or two, with nothing to load or compile
# Limits on CUDA, from counts of instructions and of passes over memory. scripts/benchmark_gpu.py times both sides.
_FEWEST_KEOPS_PAIRS = 2**24
_MOST_KEOPS_FEATURES = 48  # against tiles whose distances are one float32 matrix product
_MOST_KEOPS_FEATURES_FOR_SLOW_TILES = 96
_DEVICE_BLOCK_COST = 600  # a dense block on a GPU takes several passes over memory, however fast a product is


def kernel_operator(kernel: nn.Module, x: Data, z: Data = None, backend: str = "auto") -> KernelOperator:
    """k(x, z) as a matrix-free operator: ``kernel_operator(kernel, x, z) @ v``. Without z it is k(x, x).

    x is (n, d) and z is (m, d). A named ``backend`` takes each term of the kernel that it can, and tiles the rest;
    one that can take none, or cannot run here, is refused.
    """
    one_of(backend, "backend", BACKENDS)
    rows = as_features(x)
    others = rows if z is None or z is x else as_features(z, "z", columns=column_names(x), width=rows.shape[1])
    if others.device != rows.device:
        raise ValueError(f"x is on {rows.device}, but z is on {others.device}")
    with full_precision():
        return build_operator(as_kernel(kernel), rows, others, torch.promote_types(rows.dtype, others.dtype), backend)


def build_operator(
    kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype, backend: str = "auto"
) -> KernelOperator:
    """`kernel_operator` for checked rows, working in ``dtype``. It is symmetric if ``x is z``."""
    if fault := backend_fault(backend, x.device):
        raise ValueError(f"backend {backend!r} cannot run on {x.device}: {fault}. Use backend='auto' instead")
    operator = _build(kernel, x, z, dtype, backend)
    used = operator.backend.split("+")
    if backend != "auto" and backend not in used and "tiled" in used:
        raise ValueError(f"backend {backend!r} takes only {_SCOPES[backend]}, and this kernel has none: use 'auto'")
    return operator


def backend_fault(backend: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, and how to mend that. None if it can."""
    if backend == "fused" and device.type != "cpu":
        return "it runs only on the CPU"
    if backend == "triton" and find_spec("triton") is None:
        return "Triton is not installed (pip install triton; on Linux it comes with torch's CUDA builds)"
    if backend == "triton":
        from .triton import TritonOperator

        return TritonOperator.fault(device)
    if backend == "keops":
        from .keops import KeopsOperator

        return KeopsOperator.fault(device)
    return None


def _build(kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype, backend: str) -> KernelOperator:
    found = terms(kernel)
    mapper = Mapper(_widened(x, z, dtype)) if any(term.transforms for term in found) else None
    parts = []
    for term in found:
        pairs = mapper.through(term.transforms) if mapper and term.transforms else Pairs(x, z)
        parts.append((term.scale, _leaf_operator(term.leaf, pairs.x, pairs.z, dtype, backend)))
    return SumOperator(parts) if len(found) > 1 or found[0].scalings else parts[0][1]


def _widened(x: Tensor, z: Tensor, dtype: torch.dtype) -> Pairs:
    """The rows for a transform, in the widest of their dtypes and ``dtype``."""
    wide = torch.promote_types(dtype, torch.promote_types(x.dtype, z.dtype))
    rows = x.to(wide)
    return Pairs(rows, rows if z is x else z.to(wide))


def _leaf_operator(kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype, backend: str) -> KernelOperator:
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Linear):
        return InnerProductOperator(x, z, dtype)
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Sobolev) and x.shape[1] == 1:
        return MinimumOperator(x, z, dtype)
    entries = _entries(kernel, x, z, dtype)
    return _backend(entries, backend)(entries)


def for_repeated_use(operator: KernelOperator, outputs: int, products: int) -> KernelOperator:
    """The operator, or its matrix in memory where that fits and makes this many products faster."""
    building = operator.cost(1) * (1 + operator.symmetric) + 8 * stored_cost(operator, 0)
    if operator.device.type != "cpu":
        building += _DEVICE_BLOCK_COST * operator.shape.numel() * operator.dtype.itemsize / 4
    faster = building + products * stored_cost(operator, outputs) < 0.8 * products * operator.cost(outputs)
    fits = faster and 2 * operator.shape.numel() * operator.dtype.itemsize < free_bytes(operator.device) / 2
    return StoredOperator(operator.block()) if fits else operator


def _entries(kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype) -> Entries:
    if is_plain(kernel, Radial):
        return RadialEntries(*Pairs(x, z).scaled(kernel.scale(x.shape[1])), dtype, kernel.profile)
    if isinstance(kernel, Waves):
        return WaveEntries(kernel.lift(x), z, dtype)
    return KernelEntries(x, z, dtype, kernel)


def automatic_backend(entries: Entries, device: torch.device) -> str:
    """What "auto" prefers. Triton is not among the answers until it has been timed on a GPU."""
    pairs, width = len(entries.a) * len(entries.b), entries.a.shape[1]
    if device.type == "cpu":
        return "fused" if pairs >= _FEWEST_FUSED_PAIRS else "tiled"
    if device.type != "cuda" or pairs < _FEWEST_KEOPS_PAIRS or width > _MOST_KEOPS_FEATURES_FOR_SLOW_TILES:
        return "tiled"
    if width > _MOST_KEOPS_FEATURES and not (isinstance(entries, RadialEntries) and entries.factors is None):
        return "tiled"
    return "keops" if _keops_works(device) else "tiled"


@cache
def _keops_works(device: torch.device) -> bool:
    if fault := backend_fault("keops", device):
        message = f"KeOps cannot run on {device}: {fault}. Using tiles, which give the same results more slowly"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


def _backend(entries: Entries, name: str) -> type[TiledOperator]:
    if name == "auto":
        name = automatic_backend(entries, entries.a.device)
    if name == "fused" and isinstance(entries, RadialEntries | WaveEntries):
        from .fused import FusedOperator

        return FusedOperator
    if name == "triton" and isinstance(entries, RadialEntries):
        from .triton import TritonOperator

        return TritonOperator
    if name == "keops":
        from .keops import KeopsOperator

        return KeopsOperator if KeopsOperator.expresses(entries) else TiledOperator
    return TiledOperator
