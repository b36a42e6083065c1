"""A kernel's arguments under scikit-learn's nested names, such as ``k1__lengthscale``, for searches to set."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..kernels import Kernel, Product, Sum
from ..state.logarithms import LOG

_DIGITS = 14  # a value comes back through its logarithm, which can change the later ones


def kernel_parameters(kernel: Any) -> dict[str, Any]:
    """The arguments of the kernel's constructor, and those of the kernels among them."""
    found = {}
    for name, value in _arguments(kernel).items():
        found[name] = value
        found |= {f"{name}__{inner}": item for inner, item in kernel_parameters(value).items()}
    return found


def with_parameters(kernel: nn.Module, changes: dict[str, Any]) -> nn.Module:
    """A new kernel with these of its `kernel_parameters` changed. What was frozen stays frozen."""
    arguments = _arguments(kernel)
    nested: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        name, _, inner = key.partition("__")
        if name not in arguments:
            known = sorted(kernel_parameters(kernel))
            raise ValueError(f"Invalid parameter {key!r} for the kernel {type(kernel).__name__}, which has {known}")
        if inner:
            nested.setdefault(name, {})[inner] = value
        else:
            arguments[name] = value
    arguments |= {name: with_parameters(arguments[name], inner) for name, inner in nested.items()}
    changed = type(kernel)(*arguments.values()) if type(kernel) in (Sum, Product) else type(kernel)(**arguments)
    given = {id(value) for part in arguments.values() if isinstance(part, nn.Module) for value in part.parameters()}
    frozen = {name for name, value in kernel.named_parameters() if not value.requires_grad}
    for name, value in changed.named_parameters():
        if name in frozen and id(value) not in given:
            value.requires_grad_(False)
    return changed


def _arguments(kernel: Any) -> dict[str, Any]:
    """What would construct the kernel again; nothing if it does not show all of that."""
    if type(kernel) in (Sum, Product):
        return {f"k{number}": part for number, part in enumerate(kernel.kernels, 1)}
    if not isinstance(kernel, Kernel):
        return {}
    arguments: dict[str, Any] = {}
    for name in inspect.signature(type(kernel)).parameters:
        if name == "lengthscale" and getattr(kernel, "awaits_median", False):
            arguments[name] = "median"
        elif hasattr(kernel, name):
            arguments[name] = _plain(getattr(kernel, name))
        elif LOG + name in kernel.state_dict():
            arguments[name] = _plain(kernel.logarithm(name).exp())
        else:
            return {}
    return arguments


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return np.strings.mod(f"%.{_DIGITS}g", value.detach().cpu().numpy()).astype(float).tolist()
