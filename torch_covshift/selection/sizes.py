"""How many rows and centres a search can afford on a device."""

from dataclasses import dataclass, replace

import torch

from ..runtime.memory import free_bytes
from ..runtime.rates import slowdown, throughput

_CPU_SLOWDOWN = 2  # of float64
_BYTES_PER_ENTRY = 64  # the dense solvers hold up to eight float64 matrices
_LEAST_MEMORY = 2**26


@dataclass(frozen=True)
class Sizes:
    """The defaults suit two CPU cores."""

    leave_one_out_rows: int = 2500
    stored_rows: int = 8000  # above this, the default kernels' matrices are gigabytes, for few iterations
    exact_rows: int = 25_000
    centres: int = 2000
    dense_target_rows: int = 4000
    patch_rows: int = 1000
    patch_centres: int = 500


def sizes_for(device: torch.device) -> Sizes:
    """Sizes that take about as long on ``device`` as the defaults do on two cores, and that fit in its memory.

    Every CPU counts as two cores, so that a fit does not depend on the number of threads.
    """
    speed = 1.0 if device.type == "cpu" else max(1.0, throughput(device))
    float64_speed = max(1.0, speed * _CPU_SLOWDOWN / slowdown(torch.float64, device))
    # A power of 2, so that the sizes do not follow every change in the free memory.
    memory = 2 ** (max(free_bytes(device), _LEAST_MEMORY).bit_length() - 1)

    def dense(rows: int) -> int:
        """A factorisation takes time rows^3, in float64."""
        return int(min(rows * float64_speed ** (1 / 3), (memory / _BYTES_PER_ENTRY) ** 0.5))

    usual = Sizes()
    return replace(
        usual,
        leave_one_out_rows=dense(usual.leave_one_out_rows),
        exact_rows=int(usual.exact_rows * speed**0.5),  # a product with the kernel matrix takes time rows^2
        centres=dense(usual.centres),
        dense_target_rows=dense(usual.dense_target_rows),
        patch_rows=dense(usual.patch_rows),
        patch_centres=dense(usual.patch_centres),
    )
