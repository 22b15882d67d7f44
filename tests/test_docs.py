"""Every example in the manual runs, or is listed here with the reason why it cannot."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import seedot
import typer
from manual import PAGES, ROOT
from manual_files import PIXELS, make_files
from support import invoke

import einsmith as es
from einsmith.cli.main import app
from einsmith.frontends.miopen import with_command_quoted
from einsmith.planning import tuned

# Such a shell line has only its arguments checked, and such a Python block only its syntax.
NOT_RUN = {
    r"^pip install": "it changes the environment; .ci/installed.py installs in a new one",
    r"^\./test": "it is this suite",
    r"^python benchmarks/": "it takes minutes, and most need data that is not shipped",
    r"^hipcc ": "its program needs an AMD card; test_hip_compiled.py builds it",
    r"--target cuda( |$)": "it needs a GPU",
    r"tcp://": "it needs a cluster; test_dask_cluster.py starts its own",
    r'device="cuda"': "tests/gpu/test_tensors.py runs it, on the emulator or on a card",
}
# What is added to a command that has the word, so that it takes seconds.
SHORTER = {"--quick": ("--only", "tccg01"), "tune": ("--seconds", "1")}
QUICK_COMMANDS = ("emit", "explain", "igemm", "map")
SLOW_PYTHON = ("tensor-networks",)  # quimb compiles for many seconds on its first import
OPTIONAL_MODULES = ("cotengra", "dask", "jax", "quimb", "symmray", "torch")
MODULES_FOR = {"--plot": "matplotlib", "examples/digits_on_a_chip.py": "skl2onnx"}
STRICT = ("-Wall", "-Wextra", "-Werror")


def pages_with(language, slow=()):
    return [
        pytest.param(page, id=name, marks=[pytest.mark.slow] * (name in slow))
        for name, page in PAGES.items()
        if page.blocks(language)
    ]


def can_run(example):
    return not any(re.search(pattern, example) for pattern in NOT_RUN)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuned, "store_folder", lambda: tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")


def run_python(page):
    blocks = page.blocks("python")
    for block in blocks:
        ast.parse(block)
    program = "\n".join(filter(can_run, blocks))
    for module in OPTIONAL_MODULES:
        if f"import {module}" in program:
            pytest.importorskip(module)
    exec(compile(program, page.path.name, "exec"), {})


@pytest.mark.parametrize("page", pages_with("python", slow=SLOW_PYTHON))
def test_python(page, empty_folder):
    if any("torch.compile" in block for block in page.blocks("python")):
        with pytest.importorskip("torch").compiler.set_stance(force_backend="eager"):
            run_python(page)
    else:
        run_python(page)


@pytest.mark.slow
def test_python_under_inductor(empty_folder):
    run_python(PAGES["frameworks"])


def run_program(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"


def run_shell(page, commands=None):
    """With `commands`, only those of einsmith's own."""
    for table in page.blocks("csv"):
        Path("problems.csv").write_text(table)
    for line in filter(can_run, page.shell_lines):
        program, *words = shlex.split(line, comments=True)
        is_ours = program in ("einsmith", "./run")
        if commands and not (is_ours and words[0] in commands):
            continue
        make_files(words)
        for word in MODULES_FOR.keys() & words:
            pytest.importorskip(MODULES_FOR[word])
        if is_ours:
            invoke(*words, *(x for word in words for x in SHORTER.get(word, ())))
        elif shutil.which(program):
            run_program("bash", "-c", line)
        else:
            pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("page", pages_with("sh"))
def test_quick_commands(page, empty_folder):
    run_shell(page, QUICK_COMMANDS)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("sh"))
def test_all_commands(page, empty_folder):
    run_shell(page)


def check_arguments(line):
    program, *words = shlex.split(line, comments=True)
    if program in ("einsmith", "./run"):
        command, words = typer.main.get_command(app), with_command_quoted(words)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(program, words)
    elif program == "python":
        script = ast.parse((ROOT / words[0]).read_text())
        names = {node.arg for node in ast.walk(script) if isinstance(node, ast.arg)}
        texts = {node.value for node in ast.walk(script) if isinstance(node, ast.Constant)}
        for option in (word for word in words if word.startswith("--")):
            assert option in texts or option[2:].replace("-", "_") in names, line
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for extras in re.findall(r"(?:\.|einsmith)\[(.*?)\]", line):
            assert set(extras.split(",")) <= set(project["optional-dependencies"]), line


def test_arguments():
    """Also of commands within a sentence, unless it only names them."""
    whole = re.compile(r"(einsmith|\./run) \w+ (?!\.\.\.)|python \S+\.py|pip install")
    for page in PAGES.values():
        for line in (*page.shell_lines, *filter(whole.match, page.inline_code)):
            check_arguments(line)


def declares_the_export(page, block):
    run_shell(page, ["emit"])
    Path("example.c").write_text(f'#include "ladder.h"\n{block}')
    run_program("cc", *STRICT, "-Iout", "-c", "example.c")
    assert all(line in Path("out/ladder.h").read_text() for line in re.findall(r" \w+\(", block))


def calls_the_export(page, block):
    run_shell(page, ["emit"])
    Path("example.f90").write_text(f"{block}end\n")
    run_program("gfortran", "out/times.c", "out/times_mod.f90", "example.f90", "-lm")
    run_program("./a.out")


def makes_a_library(page, block):
    run_shell(page, ["emit"])
    assert all(
        f" {x.partition(',')[0]}(" in Path("out/terms.h").read_text()
        for x in block.splitlines()[1:]
    )


def calls_the_model(page, block):
    model, rows = "examples/tilt.sd", "examples/tilt.csv"
    if second := "state" * ("model_reset" in block) or "level" * ("input1" in block):
        onnx = pytest.importorskip("onnx")
        from onnx_models import make_model

        nodes = [onnx.helper.make_node("Max", ["x", second], [y]) for y in ("y", "new_state")]
        graph = make_model(nodes, {"x": (1, 2), second: (1, 2)}, {}, outputs=["y", "new_state"])
        onnx.save(graph, model := "model.onnx")
        rows = np.random.default_rng(0).normal(size=(20, 2 if second == "state" else 4))
    es.quantize(model, calibrate=rows, in_place="in_place" in block).export(".")
    body = block.replace('#include "model.h"', "")
    Path("example.c").write_text(f'#include "model.h"\nint main(void) {{\n{body}}}\n')
    run_program("cc", *STRICT, "-Wno-unused", "-Wno-maybe-uninitialized", "example.c", "model.c")
    run_program("./a.out")


def links_to_a_model(page, block):
    Path("mine.c").write_text(block)
    folder = seedot.save(Path("model"), "let X = (2, 2) in [-1.0, 1.0] in larger(X, -X)")
    rows = np.random.default_rng(0).uniform(-1, 1, (20, 4))
    model = es.quantize(folder, calibrate=rows, link=["mine.c"])
    assert np.allclose(model(rows).reshape(rows.shape), abs(rows), atol=1e-3)


def quantises(page, block):
    rng, declared = np.random.default_rng(0), re.findall(r"let (\w+) = \((.*?)\) in \[", block)
    values = {name: rng.uniform(0, 0.1, ast.literal_eval(shape)) for name, shape in declared}
    folder = seedot.save(Path("model"), block, **values)
    assert es.quantize(folder, calibrate=rng.random((20, PIXELS))).report["output"]["size"] == 1


def maps_a_product(page, block):
    Path("architecture.yaml").write_text(block)
    assert es.map("gemm", {"m": 64, "k": 32, "n": 48}, arch="architecture.yaml").optimal


def lists_problems(page, block):
    Path("problems.csv").write_text(block)
    assert es.map("problems.csv").optimal


# What a block in any other language is put to, by its page.
USES = {
    ("accelerators", "yaml"): maps_a_product,
    ("command-line", "csv"): lists_problems,
    ("export", "c"): declares_the_export,
    ("export", "csv"): makes_a_library,
    ("export", "fortran"): calls_the_export,
    ("firmware", "c"): calls_the_model,
    ("seedot", "c"): links_to_a_model,
    ("seedot", "seedot"): quantises,
}


@pytest.mark.parametrize(
    ("name", "language"),
    [
        pytest.param(*key, marks=[pytest.mark.slow] * (key[0] == "export" and key[1] != "c"))
        for key in USES
    ],
)
def test_other_languages(name, language, empty_folder):
    for block in PAGES[name].blocks(language):
        USES[name, language](PAGES[name], block)


def test_no_example_is_left_out():
    """A block of `text` shows output. Any other needs a label that one of the tests above takes."""
    found = {(name, language) for name, page in PAGES.items() for language in page.languages}
    assert {key for key in found if key[1] not in ("python", "sh", "text")} == set(USES)
    examples = [x for page in PAGES.values() for x in (*page.shell_lines, *page.blocks("python"))]
    assert [x for x in NOT_RUN if not any(re.search(x, example) for example in examples)] == []


def test_links_resolve():
    by_path, broken = {page.path: page for page in PAGES.values()}, []
    for page in PAGES.values():
        for link in (x for x in page.links if not x.startswith("https://")):
            file, _, anchor = link.partition("#")
            path = Path(os.path.normpath(page.path.parent / file)) if file else page.path
            if not path.exists() or (anchor and anchor not in by_path[path].anchors):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_every_page():
    linked = {Path(link.partition("#")[0]).stem for link in PAGES["README"].links}
    assert set(PAGES) - linked == {"README"}


@pytest.mark.parametrize("name", ["adding-a-target", "architecture", "quantizing"])
def test_named_source_files_exist(name):
    paths = [x for top in ("src", "tests", ".ci", "benchmarks") for x in (ROOT / top).rglob("*")]
    listing = "".join(f"{path}{'/' * path.is_dir()}\n" for path in paths)
    named = filter(
        re.compile(r"[\w./]+(/|\.(py|c|h|cu|cuh|yaml))").fullmatch, PAGES[name].inline_code
    )
    assert [x for x in named if f"/{x}\n" not in listing] == []


def test_every_public_name_is_documented():
    headings = "".join(heading for page in PAGES.values() for heading in page.headings)
    assert [x for x in es.__all__ if f"`{x}`" not in headings or not getattr(es, x)] == []


def test_every_option_is_documented():
    text = "".join(page.path.read_text() for page in PAGES.values())
    commands, missing = [typer.main.get_command(app)], []
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for names in (x.opts for x in command.params if x.opts[0].startswith("-")):
            if not any(re.search(rf"[ `]{name}\b", text) for name in names):
                missing.append((command.name, *names))
    assert missing == []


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
