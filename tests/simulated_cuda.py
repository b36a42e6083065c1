"""A stand-in for a GPU: CPU tensors that say they are on CUDA, and are as strict about it.

It runs the library's branches for CUDA, refuses mixed devices and NumPy views, and counts the calls that would wait
for the card. It says nothing about speed, or about what CUDA's own routines support.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose", "nonzero", "unique"}
_WAITS |= {"tensor", "new_tensor", "linalg_cholesky", "linalg_eigh", "linalg_solve", "masked_select", "bincount"}
_ENTRY_FUNCTIONS = {"exp", "exp_", "cos", "cos_"}


def _properties(major, minor, processors, threads, gibibytes):
    return SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=processors,
        max_threads_per_multi_processor=threads,
        total_memory=gibibytes * 2**30,
    )


DATA_CENTRE = _properties(9, 0, 132, 2048, 8)  # an H100, with no more memory than the host that stands in for it
CONSUMER = _properties(8, 9, 128, 1536, 24)  # an RTX 4090


def _on_card(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "on_card", False)


def _tensors(node):
    if isinstance(node, dict):
        node = tuple(node.values())
    if isinstance(node, tuple | list):
        return [tensor for item in node for tensor in ((item,) if isinstance(item, Tensor) else _tensors(item))]
    return [node] if isinstance(node, Tensor) else []


def _reduce(tensor, protocol, plainly=Tensor.__reduce_ex__):
    """A tensor that was pickled on the card comes back there."""
    return (_to_card, (tensor.detach().cpu(),)) if _on_card(tensor) else plainly(tensor, protocol)


def _to_card(tensor):
    return tensor.to(CUDA)


class _Card(TorchFunctionMode):
    waits = largest = allocated = peak = moved = 0

    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.entries = Counter()

    def _placed(self, result, on_card):
        for leaf in _tensors(result):
            if on_card and not _on_card(leaf):
                self._allocate(leaf.untyped_storage())
            leaf.untyped_storage().on_card = on_card
        return result

    def _allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.allocated += size
        self.largest, self.peak = max(self.largest, size), max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.allocated -= size

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = _tensors((args, kwargs))
        on_card = any(map(_on_card, tensors))
        if name == "__get__" and on_card and function.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return self._move(*args, *([] if name == "to" else [name]), **kwargs)
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._move(*args, **kwargs)
        if name == "__deepcopy__":  # its memo holds unrelated tensors
            return self._placed(function(*args), _on_card(args[0]))
        if name in ("grad", "backward"):
            return self._differentiate(function, args, kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and on_card:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):  # indices and assigned values may come from the host
            if on_card and not _on_card(args[0]) and any(map(_on_card, _tensors(args[1]))):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            on_card = _on_card(args[0])
            self.waits += on_card and any(part.dtype == torch.bool or not _on_card(part) for part in tensors[1:])
        elif name in _MAY_MIX:
            return function(*args, **kwargs)
        elif on_card and any(part.ndim and not _on_card(part) for part in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            on_card, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        if on_card and kwargs.get("generator") is not None:
            raise RuntimeError("expected a 'cuda' device type for generator but found 'cpu'")
        self.waits += on_card and (name in _WAITS or name == "as_tensor")
        result = function(*args, **kwargs)
        if name == "as_tensor" and on_card:
            result = result.clone()
        if on_card and name in _ENTRY_FUNCTIONS and result.ndim >= 2:
            self.entries[result.dtype] += result.numel()
        return self._placed(result, True) if on_card else result

    def _differentiate(self, function, args, kwargs):
        """torch's own derivatives run outside this mode. Those written in Python come back into it."""
        node = torch.autograd.function.BackwardCFunction
        apply, on_card = node.apply, any(map(_on_card, _tensors(args[0])))

        def apply_on_card(context, *cotangents):
            with mock.patch.object(node, "apply", apply):
                self._placed(cotangents, True)
                with self:
                    return apply(context, *cotangents)

        with mock.patch.object(node, "apply", apply_on_card if on_card else apply):
            gradients = function(*args, **kwargs)
        return gradients and tuple(self._placed(each, _on_card(source)) for each, source in zip(gradients, args[1]))

    def _move(self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        options = [*args, *kwargs.values()]
        dtype, on_card = tensor.dtype, _on_card(tensor)
        for option in options:
            if isinstance(option, Tensor):
                dtype, on_card = option.dtype, _on_card(option)
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, str | torch.device):
                if torch.device(option).type == "meta":
                    return tensor.to(*args, **kwargs)
                on_card = torch.device(option).type == "cuda"
        crosses = on_card != _on_card(tensor)
        self.waits += crosses
        self.moved += crosses * tensor.numel() * tensor.element_size()
        return self._placed(tensor.to(dtype, copy=copy or crosses, memory_format=memory_format), on_card)


@contextmanager
def simulated_cuda(free_bytes=None, card=DATA_CENTRE):
    """Lets tensors move to `CUDA`, a ``card`` that has ``free_bytes`` of memory if that is given.

    The value counts ``waits`` for the card, the bytes of the ``largest`` tensor, the ``peak`` of the bytes in use, the
    bytes ``moved`` between host and card, and the kernel ``entries`` computed there by dtype: exponentials and cosines.
    An allocation past the card's memory raises ``torch.OutOfMemoryError``.
    """
    mode = _Card(free_bytes or card.total_memory)
    queries = {
        "mem_get_info": lambda device: (mode.capacity - mode.allocated, mode.capacity),
        "get_per_process_memory_fraction": lambda device: 1.0,
        "memory_reserved": lambda device: mode.allocated,
        "memory_allocated": lambda device: mode.allocated,
        "get_device_properties": lambda device: card,
        "get_device_capability": lambda device: (card.major, card.minor),
        "is_bf16_supported": lambda: True,
    }
    with (
        mock.patch.multiple(torch.cuda, **queries),
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        mock.patch.object(Tensor, "__reduce_ex__", _reduce),
        torch.serialization.safe_globals([_to_card]),
        mode,
    ):
        yield mode
