"""The names under which classes are saved. They stay as they are when a class is moved or renamed."""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, type] = {}
_NAMES: dict[type, str] = {}


def saved_as(name: str) -> Callable[[Class], Class]:
    """Register a dataclass or a module under ``name``, which must never change once a file holds it."""

    def register(kind: Class) -> Class:
        earlier = _CLASSES.get(name, kind)
        # A module that is reloaded, as in a notebook, defines its classes again.
        if (earlier.__module__, earlier.__qualname__) != (kind.__module__, kind.__qualname__):
            raise ValueError(f"{earlier.__module__}.{earlier.__qualname__} is already saved as {name!r}")
        _CLASSES[name] = kind
        _NAMES[kind] = name
        return kind

    return register


def saved_name(kind: type) -> str | None:
    """None if the class itself is not registered, even if one of its bases is."""
    return _NAMES.get(kind)


def saved_class(name: str) -> Any:
    if name not in _CLASSES:
        raise ValueError(f"it names the unknown class {name}")
    return _CLASSES[name]
