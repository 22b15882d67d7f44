"""Imports follow the layers in docs/architecture.md."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "einsmith"
LAYERS = [
    "extras files imports integers units version",
    "ir",
    "frontends",
    "toolchain",
    "planning",
    "targets",
    "runtime",
    "reports",
    "export tuning",
    "dask jax pytorch",
    "api shapes",
    "models",
    "igemm mapper micro",
    "integrations",
    "__init__",
    "bench",
    "cli __main__",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports_in(text, package):
    """Returns the path of each import below `einsmith`, whatever its spelling and its place."""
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
    """Returns pairs of the importer's path and the imported one's."""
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
    assert [(own, path) for own, path in all_imports() if DEPTHS[path[0]] > DEPTHS[own[0]]] == []


def test_no_modules_import_each_other():
    def module(path):
        """An imported name may be a module, or something inside one."""
        is_module = SOURCE.joinpath(*path).with_suffix(".py").exists()
        is_package = SOURCE.joinpath(*path).is_dir()
        return (
            (*path, "__init__") if is_package else tuple(path) if is_module else module(path[:-1])
        )

    order = TopologicalSorter()
    for own, path in all_imports():
        if module(path) != own:
            order.add(own, module(path))
    order.prepare()  # Its error lists a cycle.


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for file in SOURCE.rglob("*.py"):
        for name in re.findall(r"^class ([A-Z]\w*)", file.read_text(), re.MULTILINE):
            homes[name].append(file.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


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
