"""How much memory there is."""

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = min(
            free + torch.cuda.memory_reserved(device), torch.cuda.get_per_process_memory_fraction(device) * total
        )
        return int(allowed) - torch.cuda.memory_allocated(device)
    return int(psutil.virtual_memory().available)


def require_memory(needed: float, device: torch.device, job: str, alternative: str) -> None:
    """Refuse a job that needs more bytes than are free."""
    free = free_bytes(device)
    if needed > free:
        sizes = f"{needed / 2**30:,.1f} GiB of memory and {device} has {free / 2**30:,.1f} GiB free"
        raise ValueError(f"{job} needs {sizes}: {alternative}")
