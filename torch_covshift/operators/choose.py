"""From a kernel and its rows to the operator that applies it fastest."""

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, column_names, one_of
from ..kernels import Linear, Scaled, Sobolev, Sum, Warped
from ..kernels.base import as_kernel, is_plain
from ..kernels.bases import Waves
from ..kernels.pairs import Pairs
from ..kernels.stationary import Radial
from ..runtime.memory import free_bytes
from ..runtime.precision import full_precision
from .base import KernelOperator
from .entries import Entries, KernelEntries, RadialEntries, WaveEntries
from .structured import InnerProductOperator, MinimumOperator, StoredOperator, SumOperator, stored_cost
from .tiled import TiledOperator

BACKENDS = ("auto", "fused", "tiled", "keops", "triton")

_FEWEST_FUSED_PAIRS = 2**19  # tiles do fewer in a millisecond or two, with nothing to load or compile


def kernel_operator(kernel: nn.Module, x: Data, z: Data = None, backend: str = "auto") -> KernelOperator:
    """k(x, z) as a matrix-free operator: ``kernel_operator(kernel, x, z) @ v``. Without z it is k(x, x).

    x is (n, d) and z is (m, d). A named ``backend`` takes each term of the kernel that it can, and tiles the rest.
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
    one = torch.ones((), dtype=torch.float64, device=x.device)
    if is_plain(kernel, Sum):
        return SumOperator([(one, build_operator(term, x, z, dtype, backend)) for term in kernel.kernels])
    if is_plain(kernel, Scaled):
        return SumOperator([(kernel.scale, build_operator(kernel.kernel, x, z, dtype, backend))])
    if is_plain(kernel, Warped):
        wide = torch.promote_types(dtype, torch.promote_types(x.dtype, z.dtype))
        rows = x.to(wide)
        pairs = Pairs(rows, rows if z is x else z.to(wide)).mapped(kernel.transform)
        return build_operator(kernel.kernel, pairs.x, pairs.z, dtype, backend)
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Linear):
        return InnerProductOperator(x, z, dtype)
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Sobolev) and x.shape[1] == 1:
        return MinimumOperator(x, z, dtype)
    entries = _entries(kernel, x, z, dtype)
    return _backend(entries, backend)(entries)


def for_repeated_use(operator: KernelOperator, outputs: int, products: int) -> KernelOperator:
    """The operator, or its matrix in memory where that fits and makes this many products faster."""
    building = operator.cost(1) * (1 + operator.symmetric) + 3 * stored_cost(operator, 0)
    faster = building + products * stored_cost(operator, outputs) < 0.8 * products * operator.cost(outputs)
    fits = faster and 2 * operator.shape.numel() * operator.dtype.itemsize < free_bytes(operator.device) / 2
    return StoredOperator(operator.block()) if fits else operator


def _entries(kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype) -> Entries:
    if is_plain(kernel, Radial):
        return RadialEntries(*Pairs(x, z).scaled(kernel.scale(x.shape[1])), dtype, kernel.profile)
    if isinstance(kernel, Waves):
        return WaveEntries(kernel.lift(x), z, dtype)
    return KernelEntries(x, z, dtype, kernel)


def _backend(entries: Entries, name: str) -> type[TiledOperator]:
    on_cpu, compiled = entries.a.device.type == "cpu", isinstance(entries, RadialEntries | WaveEntries)
    if name == "auto":
        name = "fused" if on_cpu and len(entries.a) * len(entries.b) >= _FEWEST_FUSED_PAIRS else "tiled"
    if name == "fused" and not on_cpu:
        raise ValueError(f"backend 'fused' runs on the CPU, but x is on {entries.a.device}: use 'auto'")
    if name == "fused" and compiled:
        from .fused import FusedOperator

        return FusedOperator
    if name == "keops":
        from .keops import KeopsOperator

        return KeopsOperator
    return TiledOperator
