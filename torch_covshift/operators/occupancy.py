"""How to keep a GPU busy when a product has few rows."""

import torch

_WAVES = 4  # more work than fits at once, so that little of the card idles while the last of it ends


def column_slices(rows: int, most: int, device: torch.device) -> int:
    """Into how many slices, up to ``most``, to cut the columns, when a thread takes one row of one slice."""
    return max(1, min(most, _threads(device) // max(1, rows)))


def _threads(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return _WAVES * card.multi_processor_count * card.max_threads_per_multi_processor
