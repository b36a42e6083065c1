"""The base class of everything that is fitted."""

import copy
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from ..errors import NotFittedError, StateError
from .layout import Reader, describe, map_tensors
from .logarithms import Logarithms
from .migration import FromFormatOne
from .registry import saved_as, saved_name

State = TypeVar("State")
Module = TypeVar("Module", bound=nn.Module)

FORMAT_VERSION = 3


@saved_as("Model")
class Model(nn.Module, Generic[State]):
    """A module whose fit is the single value ``state``, assigned last, so that a failed fit changes nothing.

    The state is a tree of registered dataclasses, tuples, lists, dicts with string keys, tensors, arrays, plain
    Python values and modules. It takes no part in training. ``.to()`` moves and widens it but never rounds it.
    """

    _moved_to: torch.device | None = None  # where loaded state goes; None leaves it where it is
    _derived: Any = None  # what was computed from the state and can be again, so is neither saved, copied nor moved

    def __init__(self) -> None:
        super().__init__()
        self._state: State | None = None

    @property
    def fitted(self) -> bool:
        """Whether it has been fitted, or has loaded a fit."""
        return self._state is not None

    @property
    def state(self) -> State:
        if self._state is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit or load_state_dict first")
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                state = copy.deepcopy(state)  # tensors made in that mode could never be used with gradients
        self._state = state
        self._derived = None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        # torch reports a fault only after loading all that it can, so rehearse on a copy.
        """Load a whole fit. Damaged state raises `StateError`, and changes nothing.

        Args:
            state_dict: that of a model of this kind, fitted on any shapes.
            strict: as in torch; default True.
            assign: as in torch; default False.
        """
        nn.Module.load_state_dict(copy.deepcopy(self, {id(self._state): None}), state_dict, strict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    def __getattr__(self, name: str) -> Any:
        # Python comes here when a property raises NotFittedError, an AttributeError, and torch would reword it.
        if isinstance(attribute := getattr(type(self), name, None), property):
            return attribute.__get__(self)
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format_version": FORMAT_VERSION, "_derived": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _readable(state.pop("_format_version"))
        super().__setstate__(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_rounding(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype.itemsize < tensor.dtype.itemsize else moved

        device = fn(torch.empty(0, device=self._moved_to or "cpu")).device
        if self._moved_to or device.type != "cpu":
            self._moved_to = None if device.type == "meta" else device
        self._state = map_tensors(self._state, without_rounding)
        self._derived = None
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        saved = _as_tensors({"model": _model_name(type(self)), "state": self._state})
        saved["checksum"] = torch.tensor(_checksum(saved), device="cpu")
        saved["format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        destination.update({prefix + key: tensor for key, tensor in saved.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        own = {
            key.removeprefix(prefix): state_dict.pop(key)
            for key in list(state_dict)
            if key.startswith(prefix)
            and key.removeprefix(prefix).partition(".")[0] in ("format_version", "checksum", "layout", "state")
        }
        if own:
            state = self._read(own)
            self._state = map_tensors(state, lambda tensor: tensor.to(self._moved_to)) if self._moved_to else state
            self._derived = None
        else:
            _, _, missing_keys, _, _ = rest
            missing_keys.append(prefix + "layout")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _read(self, saved: dict[str, Tensor]) -> Any:
        try:
            version = _readable(int(saved.pop("format_version")))
            if int(saved.pop("checksum")) != _checksum(saved):
                raise ValueError("it does not match its checksum, so tensors were dropped, changed or cast")
            layout = json.loads(saved["layout"].cpu().numpy().tobytes())
            model = FromFormatOne.model(layout["model"]) if version == 1 else layout["model"]
            if model not in map(_model_name, type(self).__mro__):
                raise StateError(f"the saved state is that of a {model}, not of a {type(self).__name__}")
            return Reader(saved, self, version).read(layout["state"], "state")
        except StateError:
            raise
        except KeyError as error:
            raise StateError(f"the saved state is damaged: {error} is missing") from error
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise StateError(f"the saved state is damaged: {error}") from error


def frozen_copy(module: Module, device: torch.device) -> Module:
    """A copy for a fit to keep, which neither training nor the caller can change."""
    # Under torch.func.functional_call the parameters are results of a graph, which deepcopy refuses.
    copies: dict[int, Any] = {id(value): nn.Parameter(value.detach().clone(), False) for value in module.parameters()}
    copies |= {id(value): value.detach().clone() for value in module.buffers()}
    frozen = copy.deepcopy(module, copies)
    for part in frozen.modules():
        if isinstance(part, Logarithms):
            part.make_float64()
    return frozen.to(device).eval()


def fingerprint(node: Any) -> int:
    """A number that differs between trees that would be saved differently."""
    return _checksum(_as_tensors({"state": node}))


def _as_tensors(nodes: dict[str, Any]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    layout = json.dumps({name: describe(node, name, tensors) for name, node in nodes.items()})
    return {"layout": torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8).clone(), **tensors}


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel() and not tensor.is_meta:
            total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total


def _model_name(kind: type) -> str:
    return saved_name(kind) or kind.__name__


def _readable(version: int) -> int:
    if not 1 <= version <= FORMAT_VERSION:
        raise StateError(
            f"the saved state has format version {version} and this torch_covshift reads up to version "
            f"{FORMAT_VERSION}: a newer version needs an upgrade of the package"
        )
    return version
