"""How fast a device does arithmetic, from its properties. Nothing is timed, so the same job gets the same plan."""

import torch

# By compute capability: the float32 units of a multiprocessor, and how many of them there are to each float64 unit.
# They follow the table of arithmetic throughput in NVIDIA's CUDA C++ Programming Guide.
_UNITS = {
    (6, 0): (64, 2),  # P100
    (6, 1): (128, 32),  # GTX 10
    (7, 0): (64, 2),  # V100
    (7, 5): (64, 32),  # T4, RTX 20
    (8, 0): (64, 2),  # A100
    (9, 0): (128, 2),  # H100
    (10, 0): (128, 2),  # B200
}
_CONSUMER_UNITS = (128, 64)  # RTX 30 to 50, A10, L4 and L40, and the cautious guess for a card that is not listed
_CARD_CLOCK = 1.5e9  # cycles a second, typical under load
_CORE_FLOPS = 1e11  # of a CPU core: two fused multiply-adds of eight float32 numbers a cycle, at about 3 GHz


def slowdown(dtype: torch.dtype, device: torch.device) -> float:
    """How many times as long arithmetic takes in ``dtype`` as in float32, on ``device``.

    For float64 it is 2 on a CPU, an A100 or an H100, and 32 or 64 on consumer cards. Reading memory is another
    matter: that takes twice as long everywhere.
    """
    if dtype != torch.float64:
        return 1.0
    return float(_units(device)[1]) if device.type == "cuda" else 2.0


def throughput(device: torch.device) -> float:
    """The float32 arithmetic that ``device`` does in a second, roughly, in units of two CPU cores.

    A CPU counts ``torch.get_num_threads()`` cores. An RTX 4090 or an H100 comes to about 250.
    """
    if device.type != "cuda":
        return torch.get_num_threads() / 2
    units = torch.cuda.get_device_properties(device).multi_processor_count * _units(device)[0]
    return 2 * units * _CARD_CLOCK / (2 * _CORE_FLOPS)  # a fused multiply-add is two flops


def _units(device: torch.device) -> tuple[int, int]:
    card = torch.cuda.get_device_properties(device)
    return _UNITS.get((card.major, card.minor), _CONSUMER_UNITS)
