"""Imports follow the layers in docs/architecture.md."""

import ast
import re
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "einsmith"
LAYERS = [
    "extras files integers units version",
    "ir",
    "frontends",
    "toolchain",
    "planning",
    "targets",
    "runtime",
    "__init__ api dask export pytorch reports shapes tuning",
    "models",
    "igemm mapper micro",
    "integrations",
    "bench",
    "cli __main__",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports_in(text, package):
    """Each as its path below `einsmith`, however it is spelled and wherever it stands."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [path for top, *path in (name.split(".") for name in names) if top == "einsmith"]
    return [path if path and path[0] in DEPTHS else ["__init__", *path] for path in paths]


@cache
def all_imports():
    """Pairs of the importer's path and the imported one's."""
    pairs = []
    for file in SOURCE.rglob("*.py"):
        own = file.relative_to(SOURCE).with_suffix("").parts
        package = ".".join(("einsmith", *own[:-1]))
        pairs += [(own, path) for path in imports_in(file.read_text(), package)]
    return pairs


@pytest.mark.parametrize(
    ("line", "layer"),
    [
        ("import einsmith.cli.main as main", "cli"),
        ("from einsmith import cli", "cli"),
        ("def late(): from einsmith.cli import main", "cli"),
        ("from ..cli import main", "cli"),
        ("from .. import cli", "cli"),
        ("from . import dtypes", "ir"),
        ("from einsmith import einsum", "__init__"),
        ("import numpy, einsmith", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(line, layer):
    assert [path[0] for path in imports_in(line, "einsmith.ir")] == [layer]


def test_every_module_has_a_layer():
    tops = {file.relative_to(SOURCE).parts[0] for file in SOURCE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in tops} == set(DEPTHS)


def test_imports_point_only_up_the_layers():
    """The root gathers the public names of every layer, each on its first use."""
    imports = [(own, path) for own, path in all_imports() if own != ("__init__",)]
    assert [(own, path) for own, path in imports if DEPTHS[path[0]] > DEPTHS[own[0]]] == []


def test_targets_do_not_import_each_other():
    """What they share is in the modules beside them."""
    crossings = {}
    for own, path in all_imports():
        is_other = own[0] == path[0] == "targets" and own[1] != path[1]
        if is_other and (SOURCE / "targets" / path[1]).is_dir():
            crossings.setdefault(own[1], set()).add(".".join(path[1:3]))
    assert not crossings


def test_the_mapper_and_the_microcontrollers_keep_to_their_own_folders():
    tools = {"igemm", "mapper", "micro"}
    assert not [x for x in all_imports() if x[0][0] != x[1][0] and {x[0][0], x[1][0]} <= tools]


def test_no_private_name_is_imported():
    assert [(own, path) for own, path in all_imports() if re.match("_[^_]", path[-1])] == []
