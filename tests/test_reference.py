"""The generated reference has every public name, and describes each of its arguments."""

import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import pytest

import torch_covshift as cs

PAGE = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
# By the dotted name of each entry, the patterns of the members that it leaves out.
ENTRIES = {
    name: ["^_", *re.findall(r'"!(.+?)"', options)]
    for name, options in re.findall(r"(?m)^::: (\S+)\n((?: .*\n)*)", PAGE)
}


def shown(names, entry):
    return [name for name in names if not re.search("|".join(ENTRIES[entry]), name)]


def is_ours(item):
    return getattr(item, "__module__", "").startswith(cs.__name__)


def names_in(entry):
    """The classes and functions that an entry of the page stands for."""
    found = pkgutil.resolve_name(entry)
    if not inspect.ismodule(found):
        return [found]
    own = [name for name, item in vars(found).items() if getattr(item, "__module__", "") == found.__name__]
    return [item for name in shown(getattr(found, "__all__", own), entry) if callable(item := getattr(found, name))]


def members(kind, entry):
    """By name, the class's public methods and properties that are ours, as functions."""
    for name in shown(dir(kind), entry):
        member = inspect.getattr_static(kind, name)
        member = member.func if isinstance(member, cached_property) else member
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if inspect.isfunction(member) and is_ours(member):
            yield name, member


def gaps(label, docstring, function):
    if not docstring:
        return [f"{label} has no docstring"]
    arguments = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    sections = "".join(re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", docstring, re.MULTILINE))
    missing = [name for name in arguments if not re.search(rf"^    \**{name}: \S", sections, re.MULTILINE)]
    return [f"{label} does not describe {', '.join(missing)}"] if missing else []


def gaps_of(item, entry):
    if not inspect.isclass(item):
        return gaps(item.__name__, inspect.getdoc(item), item)
    constructor = item.__init__ if is_ours(item.__init__) else lambda: None
    found = gaps(item.__name__, inspect.cleandoc(item.__doc__ or ""), constructor)
    for name, function in members(item, entry):
        # An override with no docstring is left out of the reference, and the one that it overrides says it all.
        found += gaps(function.__qualname__, inspect.getdoc(getattr(item, name)), function)
    return found


def test_every_public_subpackage_is_on_the_page():
    subpackages = {item.__name__ for name in cs.__all__ if inspect.ismodule(item := getattr(cs, name))}
    assert {cs.__name__, *subpackages} <= set(ENTRIES)


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_argument_is_described(entry):
    assert sorted({gap for item in names_in(entry) for gap in gaps_of(item, entry)}) == []
