"""The manual's examples run, and the layers are as it says."""

import ast
import re
from pathlib import Path

import pytest

import einsmith
from einsmith.runtime import tuned

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["units", "ir"],
    ["graph"],
    ["frontends"],
    ["planning"],
    ["toolchain"],
    ["targets"],
    ["runtime"],
    [
        "pytorch",
        "convolutions",
        "shapes",
        "backends",
        "contractions",
        "export",
        "explanation",
        "kernel",
        "mapper",
        "profiling",
        "tuning",
        "quantization",
        "integrations",
        "__init__",
    ],
    ["bench"],
    ["cli", "__main__"],
]


PAGES = [
    "python",
    "convolutions",
    "notation",
    "export",
    "tuning",
    "profiling",
    "accelerators",
    "microcontrollers",
    "dask",
]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuned, "store_folder", lambda: tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for package in ("torch", "dask"):
        if f"import {package}" in "".join(examples):
            pytest.importorskip(package)
    exec("\n".join(examples), {})


@pytest.mark.slow
def test_tensor_network_recipes(tmp_path, monkeypatch):
    pytest.importorskip("quimb.tensor")  # which compiles for many seconds on its first import
    test_python_examples("docs/tensor-networks.md", tmp_path, monkeypatch)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_framework_recipes(backend, tmp_path, monkeypatch):
    pytest.importorskip("jax")
    with pytest.importorskip("torch").compiler.set_stance(force_backend=backend):
        test_python_examples("docs/frameworks.md", tmp_path, monkeypatch)


def test_every_public_name_is_documented():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in PAGES)
    headings = "".join(re.findall(r"^## .*", pages, re.MULTILINE))
    assert [
        x for x in einsmith.__all__ if f"`{x}`" not in headings or not getattr(einsmith, x)
    ] == []


def test_scripts_import_names_that_exist():
    """Most take too long to run here, and benchmarks use private names, which move."""
    for path in (*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("einsmith"):
                try:
                    exec(ast.unparse(node), {})
                except ImportError as error:
                    if error.name.startswith("einsmith"):  # a missing extra is no fault
                        pytest.fail(f"{path}: {error}")


def test_imports_point_only_up_the_layers():
    depth = {name: at for at, names in enumerate(LAYERS) for name in names}
    source = ROOT / "src" / "einsmith"
    for path in source.rglob("*.py"):
        own = depth[path.relative_to(source).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("einsmith."):
                assert depth[node.module.split(".")[1]] <= own, f"{path} imports {node.module}"
