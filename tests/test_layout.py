"""Imports run one way: a module uses only its own subpackage and the layers before it."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "torch_covshift"
LAYERS = [
    {"errors", "frames", "grouping"},
    {"inputs"},
    {"runtime"},
    {"state"},
    {"rows", "queries", "classes", "linalg"},
    {"kernels"},
    {"operators"},
    {"features"},
    {"solvers"},
    {"kernel_model", "head"},
    {"ridge", "logistic", "constrained"},
    {"preprocessing"},
    {"ratios"},
    {"selection", "intervals", "loss"},
    {"search"},
    {"report"},
    {"one_call"},
    {"regressor", "classifier"},
    {"theory", "interop", "plots"},
    {"__init__"},
    {"__main__"},
]
LAYER = {place: number for number, places in enumerate(LAYERS) for place in places}
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / PACKAGE).rglob("*.py")}


def imports(module):
    """The package's modules that this one imports: also inside functions and for types alone."""
    tree = ast.parse(FILES[module].read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names = [f"{origin}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            owner = name.rpartition(".")[0]
            yield from [found for found in (name, f"{name}.__init__", owner, f"{owner}.__init__") if found in FILES][:1]


def place(module):
    return module.split(".")[1]


def test_every_place_has_a_layer():
    assert set(map(place, FILES)) == set(LAYER)


@pytest.mark.parametrize("name", sorted(LAYER))
def test_imports_come_from_earlier_layers(name):
    pairs = [(module, used) for module in FILES if place(module) == name for used in imports(module)]
    assert [(module, used) for module, used in pairs if place(used) != name and LAYER[place(used)] >= LAYER[name]] == []


def test_no_modules_import_each_other():
    graph = {module: set(imports(module)) for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)
