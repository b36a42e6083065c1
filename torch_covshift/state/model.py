"""The base class of everything that is fitted."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from ..errors import NotFittedError, StateError
from .layout import Reader, describe, map_tensors

State = TypeVar("State")
Module = TypeVar("Module", bound=nn.Module)

FORMAT_VERSION = 1


class Model(nn.Module, Generic[State]):
    """A module whose fit is the single value ``state``, assigned last, so that a failed fit changes nothing.

    The state is a tree of this package's dataclasses, tuples, lists, dicts with string keys, tensors, plain Python
    values and modules. It takes no part in training. ``.to()`` moves and widens it but never rounds it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._state: State | None = None

    @property
    def fitted(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> State:
        if self._state is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit or load_state_dict first")
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        # torch reports a fault only after loading all that it can, so rehearse on a copy.
        nn.Module.load_state_dict(copy.deepcopy(self, {id(self._state): None}), state_dict, strict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_rounding(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype.itemsize < tensor.dtype.itemsize else moved

        self._state = map_tensors(self._state, without_rounding)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        tensors: dict[str, Tensor] = {}
        layout = json.dumps({"model": type(self).__name__, "state": describe(self._state, "state", tensors)})
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        destination[prefix + "layout"] = torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8).clone()
        destination.update({prefix + key: tensor for key, tensor in tensors.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        own = {
            key.removeprefix(prefix): state_dict.pop(key)
            for key in list(state_dict)
            if key in (prefix + "format_version", prefix + "layout") or key.startswith(prefix + "state.")
        }
        if own:
            self._state = self._read(own)
        else:
            _, _, missing_keys, _, _ = rest
            missing_keys.append(prefix + "layout")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _read(self, saved: dict[str, Tensor]) -> Any:
        try:
            version = int(saved["format_version"])
            if version != FORMAT_VERSION:
                raise StateError(
                    f"the saved state has format version {version} and this torch_covshift reads version "
                    f"{FORMAT_VERSION}: a newer version needs an upgrade of the package"
                )
            layout = json.loads(saved["layout"].cpu().numpy().tobytes())
            if layout["model"] not in [base.__name__ for base in type(self).__mro__]:
                raise StateError(f"the saved state is that of a {layout['model']}, not of a {type(self).__name__}")
            return Reader(saved, self).read(layout["state"], "state")
        except StateError:
            raise
        except KeyError as error:
            raise StateError(f"the saved state is damaged: {error} is missing") from error
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise StateError(f"the saved state is damaged: {error}") from error


def frozen_copy(module: Module, device: torch.device) -> Module:
    """A copy for a fit to keep, which neither training nor the caller can change."""
    return copy.deepcopy(module).to(device).requires_grad_(False).eval()
