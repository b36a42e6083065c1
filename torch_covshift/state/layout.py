"""A tree of state as JSON beside named tensors, and back. Reading runs no code from the file."""

import copy
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import StateError
from .migration import FromFormatOne
from .registry import saved_class, saved_name

_PLAIN = (type(None), bool, int, float, str)
_BOOKKEEPING = {*vars(nn.Module()), "_moved_to", "_derived"} - {"training"}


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
        return {key: describe(value, _below(path, key), tensors) for key, value in items.items()}

    if isinstance(node, _PLAIN):
        return node
    if isinstance(node, np.generic):
        return node.item()
    if isinstance(node, Tensor):
        tensors[path] = node.detach().clone(memory_format=torch.contiguous_format)
        return {"kind": "tensor"}
    if isinstance(node, np.ndarray):
        tensors[path] = torch.from_numpy(np.array(node, order="C"))
        return {"kind": "array"}
    if isinstance(node, torch.dtype):
        return {"kind": "dtype", "name": str(node).removeprefix("torch.")}
    if isinstance(node, nn.Module):
        data, objects = _attributes(node)
        return {
            "kind": "module",
            "class": _module_name(node),
            "attributes": each(data),
            "objects": {key: _object_name(value) for key, value in objects.items()},
            "parameters": each(node._parameters),
            "buffers": each(node._buffers),
            "modules": each(node._modules),
        }
    if dataclasses.is_dataclass(node) and (name := saved_name(type(node))):
        return {"kind": "dataclass", "class": name, "items": each(_fields(node))}
    if isinstance(node, dict) and all(isinstance(key, str) for key in node):
        return {"kind": "dict", "items": each(node)}
    if isinstance(node, tuple | list):
        return {"kind": "tuple" if isinstance(node, tuple) else "list", "items": each(dict(enumerate(node)))}
    raise TypeError(f"{path} is a {type(node).__name__}, which cannot be saved (a dataclass needs saved_as)")


class Reader:
    """Rebuilds a tree. Code is not saved: a user's module or function is copied from its namesake inside ``owner``."""

    def __init__(self, tensors: Mapping[str, Tensor], owner: nn.Module, version: int) -> None:
        self.tensors = tensors
        self.migrates = version == 1
        self.taken = Counter[str]()
        self.namesakes: defaultdict[str, list[Any]] = defaultdict(list)
        for _, module in owner.named_modules(remove_duplicate=False):
            self.namesakes[_module_name(module)].append(module)
            for value in _attributes(module)[1].values():
                self.namesakes[_object_name(value)].append(value)

    def read(self, node: Any, path: str) -> Any:
        match node:
            case {"kind": "tensor"}:
                return self.tensors[path].detach().clone()
            case {"kind": "array"}:
                return self.tensors[path].cpu().numpy().copy()
            case {"kind": "dtype", "name": name} if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case {"kind": "module"}:
                return self._module(node, path)
            case {"kind": "dataclass", "class": name, "items": items}:
                return self._dataclass(name, self._each(items, path))
            case {"kind": "dict", "items": items}:
                return self._each(items, path)
            case {"kind": "tuple" | "list" as kind, "items": items}:
                return (tuple if kind == "tuple" else list)(self._each(items, path).values())
        if not isinstance(node, _PLAIN):
            raise ValueError(f"{path} is of no known kind")
        return node

    def _each(self, items: dict[str, Any], path: str) -> dict[str, Any]:
        return {key: self.read(value, _below(path, key)) for key, value in items.items()}

    def _dataclass(self, name: str, fields: dict[str, Any]) -> Any:
        if self.migrates:
            name, fields = FromFormatOne.name(name), FromFormatOne.fields(name, fields)
        if not dataclasses.is_dataclass(saved_class(name)):
            raise ValueError(f"{name} is no dataclass")
        return saved_class(name)(**fields)

    def _module(self, node: dict[str, Any], path: str) -> nn.Module:
        module = self._blank(FromFormatOne.name(node["class"]) if self.migrates else node["class"])
        vars(module).update(self._each(node["attributes"], path))
        vars(module).update({key: self._copy(name) for key, name in node["objects"].items()})
        module._buffers = self._each(node["buffers"], path)
        module._modules = self._each(node["modules"], path)
        module._parameters = {
            name: None if value is None else nn.Parameter(value, requires_grad=False)
            for name, value in self._each(node["parameters"], path).items()
        }
        return module

    def _blank(self, name: str) -> nn.Module:
        origin, _, short_name = name.partition(":")
        if origin == "user":
            return self._copy(name)
        kind = getattr(nn, short_name) if origin == "torch" else saved_class(name)
        if not issubclass(kind, nn.Module):
            raise ValueError(f"{name} is no module")
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        return module

    def _copy(self, name: str) -> Any:
        """Several of one name are taken in turn."""
        if not (found := self.namesakes[name]):
            raise StateError(f"the saved state holds a {name.partition(':')[2]}: construct the model with one first")
        self.taken[name] += 1
        return copy.deepcopy(found[(self.taken[name] - 1) % len(found)])


def _below(path: str, key: Any) -> str:
    return f"{path}.{str(key).replace('%', '%25').replace('.', '%2E')}"


def _fields(node: Any) -> dict[str, Any]:
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _attributes(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's attributes that are data, and the others. A user's module is copied whole, so it lists no others."""
    attributes = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
    data = {key: value for key, value in attributes.items() if key == "_state" or _is_data(value)}
    if _module_name(module).startswith("user:"):
        return {key: value for key, value in data.items() if key == "_state" or not key.startswith("_")}, {}
    return data, {key: value for key, value in attributes.items() if key not in data}


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if dataclasses.is_dataclass(value) and saved_name(type(value)):
        return _is_data(_fields(value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, (*_PLAIN, np.generic, Tensor, torch.dtype))


def _object_name(value: Any) -> str:
    return f"object:{getattr(value, '__name__', type(value).__name__)}"


def _module_name(module: nn.Module) -> str:
    """One of torch's modules counts as the user's if a hook changes what it does."""
    name = _class_name(type(module))
    return name.replace("torch:", "user:") if module._forward_hooks or module._forward_pre_hooks else name


def _class_name(kind: type) -> str:
    """A registered name, or for other classes where to find them: in torch.nn, or in the model that loads."""
    if name := saved_name(kind):
        return name
    return f"{'torch' if getattr(nn, kind.__name__, None) is kind else 'user'}:{kind.__name__}"
