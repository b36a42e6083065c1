"""From a kernel and its rows to the operator that applies it fastest."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from ..inputs import Data, as_features, column_names, one_of
from ..kernels import RBF, Linear, Product, Sobolev, SpectralMixture
from ..kernels.base import Term, as_kernel, is_plain, terms
from ..kernels.bases import Waves
from ..kernels.levels import SameLevel
from ..kernels.pairs import Pairs
from ..kernels.periodic import wave
from ..kernels.positive import learnable_tensors
from ..kernels.stationary import Radial
from ..kernels.tree import Mapper, leaves, without_transforms
from ..runtime.memory import free_bytes, unless_out_of_memory
from ..runtime.precision import full_precision
from ..runtime.rates import slowdown
from ..runtime.team import ALONE, Team
from .base import KernelOperator
from .entries import Entries, KernelEntries, RadialEntries, WaveEntries
from .modulated import ModulatedOperator
from .stationary import StationaryEntries, multiplied_out, stationary_groups
from .structured import InnerProductOperator, LevelOperator, MinimumOperator, StoredOperator, SumOperator, stored_cost
from .tiled import TiledOperator

BACKENDS = ("auto", "fused", "tiled", "keops", "triton")
_SCOPES = {
    "fused": "RBF, Matern and rational quadratic kernels, their products, and random features",
    "keops": "terms whose formula lazy tensors can express",
    "triton": "RBF and Matern terms",
}

_FEWEST_FUSED_PAIRS = 2**19  # tiles do fewer in a millisecond or two, with nothing to load or compile
# Limits on CUDA, from counts of instructions and of passes over memory. scripts/benchmark_gpu.py times both sides.
_FEWEST_KEOPS_PAIRS = 2**24
_MOST_KEOPS_FEATURES = 48  # against tiles whose distances are one float32 matrix product
_MOST_KEOPS_FEATURES_FOR_SLOW_TILES = 96
_DEVICE_BLOCK_COST = 600  # a dense block on a GPU takes several passes over memory, however fast a product is
_WRITES_PER_READ = 8  # filling fresh memory, page faults included, takes this many times as long as reading it
_FEWEST_BLAS_FEATURES = 384  # from here, the passes that follow a matrix product add little to its time
_STORED_GAIN = 0.8  # costs are rough, so a matrix is stored only for a clear gain


def kernel_operator(kernel: nn.Module, x: Data, z: Data = None, backend: str = "auto") -> KernelOperator:
    """k(x, z) as a matrix-free `KernelOperator`: ``kernel_operator(kernel, x, z) @ v``.

    A named backend takes each term of the kernel that it can, and tiles the rest. One that can take none, or cannot run
    here, is refused.

    Args:
        kernel: one from `kernels`, or any module with ``forward(x, z)``.
        x: (n, d) rows.
        z: (m, d) rows; by default x, whose symmetry is then used.
        backend: "auto", which is the default, "fused", "tiled", "keops" or "triton".
    """
    one_of(backend, "backend", BACKENDS)
    rows = as_features(x)
    others = rows if z is None or z is x else as_features(z, "z", columns=column_names(x), width=rows.shape[1])
    if others.device != rows.device:
        raise ValueError(f"x is on {rows.device}, but z is on {others.device}")
    with full_precision():
        return build_operator(as_kernel(kernel), rows, others, torch.promote_types(rows.dtype, others.dtype), backend)


def build_operator(
    kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype, backend: str = "auto", team: Team = ALONE
) -> KernelOperator:
    """`kernel_operator` for checked rows, working in ``dtype``. It is symmetric if ``x is z``.

    An operator whose products ``team`` is to share must be built with it, by all its processes at once.
    """
    with team.together():
        if fault := backend_fault(backend, x.device):
            raise ValueError(f"backend {backend!r} cannot run on {x.device}: {fault}. Use backend='auto' instead")
        parts = _term_operators(kernel, x, z, dtype, backend)
        used = [part.backend for _, part in parts]
        if backend != "auto" and backend not in used and "tiled" in used:
            raise ValueError(f"backend {backend!r} takes only {_SCOPES[backend]}, and this kernel has none: use 'auto'")
    if team.size > 1:
        plain = [part.envelope if isinstance(part, ModulatedOperator) else part for _, part in parts]
        _divide_alike([part for part in plain if isinstance(part, TiledOperator)], team)
    (scale, first), *others = parts
    return SumOperator(parts) if others or isinstance(scale, Tensor) else first


def _divide_alike(operators: list[TiledOperator], team: Team) -> None:
    """Each backend deals out the work in its own way, so processes whose backends differ must all go by rows."""
    plans = team.collect([(part.backend, part.device.type, str(part.entries.working_dtype)) for part in operators])
    if any(plan != plans[0] for plan in plans):
        for operator in operators:
            operator.divides_by_rows = operator.T.divides_by_rows = True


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


def _term_operators(
    kernel: nn.Module, x: Tensor, z: Tensor, dtype: torch.dtype, backend: str
) -> list[tuple[Tensor | float, KernelOperator]]:
    """Scales and operators that add up to the kernel. Each transform runs once, however many terms it serves."""
    found = terms(kernel)
    warped = any(leaf.transforms for leaf in leaves(kernel))
    mapper = Mapper(_widened(x, z, dtype) if warped else Pairs(x, z))
    fused = backend == "fused" or (backend == "auto" and _fused_pays(len(x) * len(z), x.device))
    # Apart, RBF and Matern terms have a much faster gradient.
    apart = not fused or len(found) == 1 or _records_gradients(kernel, x, z)
    parts: list[tuple[Tensor | float, KernelOperator]] = []
    for group in [[term] for term in found] if apart else stationary_groups(found):
        if len(group) > 1:
            entries = _entries(*without_transforms(group, mapper), dtype, fused)
            if isinstance(entries, StationaryEntries) and entries.beats_separate_loops:
                parts.append((1.0, _backend(entries, backend)(entries)))
                continue
        for term in group:
            leaf, pairs = term.leaf, mapper.through(term.transforms)
            if warped and is_plain(leaf, Product):
                leaf, pairs = without_transforms([Term(leaf, transforms=term.transforms)], mapper)
            if is_plain(leaf, SpectralMixture) and pairs.x.shape[1] == 1:
                parts += [(term.scale, part) for part in _wave_operators(leaf, pairs, dtype, backend)]
            else:
                parts.append((term.scale, _leaf_operator(leaf, pairs, dtype, backend, fused)))
    return parts


def _wave_operators(kernel: SpectralMixture, pairs: Pairs, dtype: torch.dtype, backend: str) -> list[KernelOperator]:
    """For a mixture on one feature: each component is an RBF kernel times a cosine, which has rank 2."""
    weights, (means,), (rates,) = kernel.components(1)
    operators: list[KernelOperator] = []
    for weight, mean, rate in zip(weights, means, rates):
        entries = RadialEntries(*pairs.scaled(rate), dtype, RBF.profile)
        left = wave(weight, mean, pairs.x.double())
        right = left if pairs.x is pairs.z else wave(weight, mean, pairs.z.double())
        operators.append(ModulatedOperator(_backend(entries, backend)(entries), left, right))
    return operators


def _records_gradients(kernel: nn.Module, x: Tensor, z: Tensor) -> bool:
    return torch.is_grad_enabled() and any(part.requires_grad for part in (x, z, *learnable_tensors(kernel).values()))


def _widened(x: Tensor, z: Tensor, dtype: torch.dtype) -> Pairs:
    """The rows for a transform, in the widest of their dtypes and ``dtype``."""
    wide = torch.promote_types(dtype, torch.promote_types(x.dtype, z.dtype))
    rows = x.to(wide)
    return Pairs(rows, rows if z is x else z.to(wide))


def _leaf_operator(kernel: nn.Module, pairs: Pairs, dtype: torch.dtype, backend: str, fused: bool) -> KernelOperator:
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Linear):
        return InnerProductOperator(pairs.x, pairs.z, dtype)
    if backend in ("auto", "fused", "triton") and is_plain(kernel, Sobolev) and pairs.x.shape[1] == 1:
        return MinimumOperator(pairs.x, pairs.z, dtype)
    if is_plain(kernel, SameLevel):
        return LevelOperator(pairs.x, pairs.z, dtype)
    entries = _entries(kernel, pairs, dtype, fused)
    return _backend(entries, backend)(entries)


def _entries(kernel: nn.Module, pairs: Pairs, dtype: torch.dtype, fused: bool) -> Entries:
    if is_plain(kernel, Radial):
        return RadialEntries(*pairs.scaled(kernel.scale(pairs.x.shape[1])), dtype, kernel.profile)
    if isinstance(kernel, Waves):
        return WaveEntries(kernel.lift(pairs.x), pairs.z, dtype)
    if fused and (products := multiplied_out(terms(kernel))):
        return StationaryEntries(pairs.x, pairs.z, dtype, kernel, products=products)
    return KernelEntries(pairs.x, pairs.z, dtype, kernel)


def for_repeated_use(operator: KernelOperator, outputs: int, products: int) -> KernelOperator:
    """The operator, or its matrix in memory where that fits and makes this many products faster."""
    building = operator.cost(1) + _WRITES_PER_READ * stored_cost(operator, 0)
    if operator.device.type != "cpu":
        building += _DEVICE_BLOCK_COST * operator.shape.numel() * slowdown(operator.dtype, operator.device)
    stored = building + products * stored_cost(operator, outputs)
    needed = operator.shape.numel() * operator.dtype.itemsize
    if stored < _STORED_GAIN * products * operator.cost(outputs) and needed < free_bytes(operator.device) / 4:
        with unless_out_of_memory():
            return StoredOperator.of(_with_close_entries(operator))
    return operator


def _with_close_entries(operator: KernelOperator) -> KernelOperator:
    """The same matrix, with long inner products left to the BLAS: it is as fast as a loop, with half the rounding."""
    if isinstance(operator, SumOperator):
        return SumOperator([(scale, _with_close_entries(term)) for scale, term in operator.terms])
    entries = operator.entries if isinstance(operator, TiledOperator) else None
    if isinstance(entries, RadialEntries) and entries.by_products and entries.a.shape[1] >= _FEWEST_BLAS_FEATURES:
        return TiledOperator(entries)
    return operator


def automatic_backend(entries: Entries, device: torch.device) -> str:
    """What "auto" prefers. Until Triton has been timed on a GPU, it only stands in where KeOps cannot compile."""
    pairs, width = len(entries.a) * len(entries.b), entries.a.shape[1]
    if device.type != "cuda" or pairs < _FEWEST_KEOPS_PAIRS:
        return "fused" if _fused_pays(pairs, device) else "tiled"
    radial = entries if isinstance(entries, RadialEntries) else None
    narrow = width <= _MOST_KEOPS_FEATURES
    slow_tiles = not narrow and radial is not None and not radial.by_products
    suits_keops = narrow or (slow_tiles and width <= _MOST_KEOPS_FEATURES_FOR_SLOW_TILES)
    on_tensor_cores = radial is not None and not slow_tiles and radial.working_dtype == torch.float32
    if radial and (suits_keops or on_tensor_cores) and _triton_compiles(device) and backend_fault("keops", device):
        return "triton"
    return "keops" if suits_keops and _keops_works(device) else "tiled"


def _fused_pays(pairs: int, device: torch.device) -> bool:
    return device.type == "cpu" and pairs >= _FEWEST_FUSED_PAIRS


@cache
def _keops_works(device: torch.device) -> bool:
    if fault := backend_fault("keops", device):
        message = f"KeOps cannot run on {device}: {fault}. Using tiles, which give the same results more slowly"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


@cache
def _triton_compiles(device: torch.device) -> bool:
    """Its interpreter, which is for checks, is far slower than tiles."""
    return not backend_fault("triton", device) and not import_module("triton").knobs.runtime.interpret


def _backend(entries: Entries, name: str) -> type[TiledOperator]:
    if name == "auto":
        name = automatic_backend(entries, entries.a.device)
    if name == "fused" and isinstance(entries, RadialEntries | StationaryEntries | WaveEntries):
        from .fused import FusedOperator

        return FusedOperator
    if name == "triton" and isinstance(entries, RadialEntries):
        from .triton import TritonOperator

        return TritonOperator
    if name == "keops":
        from .keops import KeopsOperator

        return KeopsOperator if KeopsOperator.expresses(entries) else TiledOperator
    return TiledOperator
