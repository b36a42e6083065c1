"""A tree of state as JSON beside named tensors, and back. Reading runs no code from the file."""

import copy
import dataclasses
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import StateError

_PACKAGE = __name__.partition(".")[0]
_PLAIN = (type(None), bool, int, float, str)


def map_tensors(node: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, Tensor):
        return function(node)
    if isinstance(node, nn.Module):
        return node._apply(function)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return dataclasses.replace(node, **map_tensors(_fields(node), function))
    if isinstance(node, dict):
        return {key: map_tensors(value, function) for key, value in node.items()}
    if isinstance(node, tuple | list):
        return type(node)(map_tensors(item, function) for item in node)
    return node


def describe(node: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """The JSON form of ``node``. Its tensors are added to ``tensors`` under their paths."""

    def each(items: Mapping[Any, Any]) -> dict[str, Any]:
        return {key: describe(value, f"{path}.{key}", tensors) for key, value in items.items()}

    if isinstance(node, _PLAIN):
        return node
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Tensor):
        tensors[path] = node.detach().clone(memory_format=torch.contiguous_format)
        return {"kind": "tensor", "shape": list(node.shape), "finite": node.is_meta or bool(node.isfinite().all())}
    if isinstance(node, torch.dtype):
        return {"kind": "dtype", "name": str(node).removeprefix("torch.")}
    if isinstance(node, nn.Module):
        return {"kind": "module", "class": _class_name(type(node))} | {
            group: each(items) for group, items in _members(node).items()
        }
    if dataclasses.is_dataclass(node):
        return {"kind": "dataclass", "class": _class_name(type(node)), "items": each(_fields(node))}
    if isinstance(node, dict):
        return {"kind": "dict", "items": each(node)}
    if isinstance(node, tuple | list):
        return {"kind": "tuple" if isinstance(node, tuple) else "list", "items": each(dict(enumerate(node)))}
    raise TypeError(f"{path} is a {type(node).__name__}, which cannot be saved")


class Reader:
    """Rebuilds a tree. A module of the user's own class starts from a copy of its match inside ``owner``."""

    def __init__(self, tensors: Mapping[str, Tensor], owner: nn.Module) -> None:
        self.tensors, self.owner = tensors, owner
        self.copies: Counter[str] = Counter()

    def read(self, node: Any, path: str) -> Any:
        match node:
            case {"kind": "tensor", "shape": shape, "finite": finite}:
                return self._tensor(path, shape, finite)
            case {"kind": "dtype", "name": name} if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case {"kind": "module"}:
                return self._module(node, path)
            case {"kind": "dataclass", "class": name, "items": items} if dataclasses.is_dataclass(_own_class(name)):
                return _own_class(name)(**self._each(items, path))
            case {"kind": "dict", "items": items}:
                return self._each(items, path)
            case {"kind": "tuple" | "list" as kind, "items": items}:
                return (tuple if kind == "tuple" else list)(self._each(items, path).values())
        if not isinstance(node, _PLAIN):
            raise ValueError(f"{path} is of no known kind")
        return node

    def _each(self, items: dict[str, Any], path: str) -> dict[str, Any]:
        return {key: self.read(value, f"{path}.{key}") for key, value in items.items()}

    def _tensor(self, path: str, shape: list[int], finite: bool) -> Tensor:
        tensor = self.tensors[path]
        if list(tensor.shape) != shape:
            raise ValueError(f"{path} has shape {list(tensor.shape)}, not {shape}")
        if finite and not tensor.isfinite().all():
            raise ValueError(f"{path} has values that are not finite")
        return tensor.detach().clone()

    def _module(self, node: dict[str, Any], path: str) -> nn.Module:
        module = self._blank(node["class"])
        vars(module).update(self._each(node["attributes"], path))
        module._buffers.update(self._each(node["buffers"], path))
        module._modules.update(self._each(node["modules"], path))
        for name, value in self._each(node["parameters"], path).items():
            module._parameters[name] = None if value is None else nn.Parameter(value, requires_grad=False)
        return module

    def _blank(self, name: str) -> nn.Module:
        origin, _, short_name = name.partition(":")
        if origin == "user":
            matches = [module for module in self.owner.modules() if _class_name(type(module)) == name]
            if not matches:
                raise StateError(f"the saved state holds a {short_name}: construct the model with one, then load")
            self.copies[name] += 1
            return copy.deepcopy(matches[(self.copies[name] - 1) % len(matches)])
        kind = getattr(nn, short_name) if origin == "torch" else _own_class(name)
        if not issubclass(kind, nn.Module):
            raise ValueError(f"{name} is no module")
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        return module


def _fields(node: Any) -> dict[str, Any]:
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _members(module: nn.Module) -> dict[str, Mapping[str, Any]]:
    attributes = {key: value for key, value in vars(module).items() if key == "_state" or not key.startswith("_")}
    return {
        "attributes": {key: value for key, value in attributes.items() if key == "_state" or _is_data(value)},
        "parameters": module._parameters,
        "buffers": module._buffers,
        "modules": module._modules,
    }


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    own_dataclass = dataclasses.is_dataclass(value) and type(value).__module__.startswith(_PACKAGE + ".")
    return own_dataclass or isinstance(value, (*_PLAIN, np.generic, Tensor, torch.dtype))


def _class_name(kind: type) -> str:
    """Names this package's classes by subpackage, not by file, so that files can be split and renamed."""
    package, _, rest = kind.__module__.partition(".")
    if package == _PACKAGE:
        return f"{rest.partition('.')[0]}:{kind.__name__}"
    return f"{'torch' if getattr(nn, kind.__name__, None) is kind else 'user'}:{kind.__name__}"


def _own_class(name: str) -> Any:
    place, _, short_name = name.partition(":")
    if place.isidentifier() and not place.startswith("_"):
        prefix = importlib.import_module(f"{_PACKAGE}.{place}").__name__
        for module in [module for key, module in list(sys.modules.items()) if key.startswith(prefix)]:
            kind = vars(module).get(short_name)
            if isinstance(kind, type) and _class_name(kind) == name:
                return kind
    raise ValueError(f"it names the unknown class {name}")
