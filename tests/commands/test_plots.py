"""Explanations in a notebook, and the pictures of `explain` and `bench`."""

import json
import os
import sys
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import invoke, page_text

import einsmith as es
from einsmith.bench.peers import GPU_PEERS, PEERS
from einsmith.bench.plot import save_plot
from einsmith.cli import bench
from einsmith.reports import roofline

TRIPLES = [Path(__file__).parents[2] / "examples" / "triples.txt", *(f"{x}=8" for x in "abcijkld")]
CONV = ["conv", "n=8", "c=32", "m=64", "h=28", "w=28", "r=3", "s=3", "stride=2", "pad=1"]
GEMM = ["gemm", "m=300", "n=300", "k=300"]


@pytest.fixture
def matplotlib():
    return pytest.importorskip("matplotlib")


@pytest.fixture
def texts_in(matplotlib):
    """Returns a function that reads the texts in an SVG file."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        yield lambda path: [x.strip() for x in ElementTree.parse(path).getroot().itertext()]


def test_an_explanation_in_a_notebook(matplotlib, monkeypatch):
    program = "# <b>$x^$</b> & co\ny[i,k] = sum(a[i,j] * b[j,k])"
    explanation = es.compile(program, {"i": 20, "j": 30, "k": 40}).explain()
    page = explanation._repr_html_()
    tags, text = page_text(page)
    assert ({"table", "img"} <= tags, "b" in tags, program in text) == (True, False, True)
    assert "".join(explanation.split()) == "".join(text.split())
    assert b64decode(page.partition("base64,")[2].partition('"')[0]).startswith(b"\x89PNG")

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    tags, text = page_text(explanation._repr_html_())
    assert ("table" in tags, "img" in tags, "`plots` extra" in text) == (True, False, True)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_70", "cuda:sm_90", "hip:gfx942"])
@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "complex128", "int32")),
    ],
)
def test_no_step_is_predicted_above_its_roof(target, dtype):
    problem = ["gemm", "m=4096", "n=4096", "k=4096", "--target", target, "--dtype", dtype]
    data = json.loads(invoke("explain", *problem, "--json").stdout)
    (step,) = roofline.placed_steps(data).values()
    assert 0.2 < step["flops"] / step["predicted_seconds"] / 1e9 / data["roofline"]["gflops"] < 1


@pytest.mark.parametrize(
    ("problem", "label"),
    [
        ([*CONV, "--pass", "input-grad", "--target", "cuda:sm_90"], "step 4: "),
        pytest.param(["ij,j", "i=3", "j=3"], "No step has a kernel", marks=pytest.mark.slow),
        pytest.param(TRIPLES, "step 1: fused", marks=pytest.mark.slow),
        pytest.param([*TRIPLES, "--target", "cuda:sm_80"], "step 1: fused", marks=pytest.mark.slow),
        pytest.param(CONV, "step 1: ", marks=pytest.mark.slow),
        pytest.param([*GEMM, "--target", "hip:gfx90a"], "step 1: tiled", marks=pytest.mark.slow),
        pytest.param(["ij,j", "i=0", "j=3"], "No step has a kernel", marks=pytest.mark.slow),
    ],
)
def test_explain_plots(problem, label, tmp_path, texts_in):
    done = invoke("explain", *problem, "--json", "--plot", tmp_path / "out.SVG")
    assert json.loads(done.stdout)["steps"]
    assert any(text.startswith(label) for text in texts_in(tmp_path / "out.SVG"))


def test_steps_at_one_place_share_a_label(tmp_path, texts_in):
    invoke("explain", "ij,jk,kl", *(f"{x}=300" for x in "ijkl"), "--plot", tmp_path / "out.svg")
    assert "1, 2" in texts_in(tmp_path / "out.svg")


def case(name, seconds, **more):
    peers = {"numpy": {"seconds": 4e-3}, "torch": {"seconds": 2e-3}}
    problem = {"subscripts": "ik,kj->ij", "sizes": dict.fromkeys("ijk", 300)}
    times = {"seconds": seconds, "floor_seconds": 5e-4, "peers": peers}
    return {"name": name, "correct": True} | problem | times | more


def result(*cases):
    return {
        "machine": "Abacus",
        "threads": 2,
        "dtype": "float64",
        "floor": {"gflops": 108, "gigabytes_per_second": 20},
        "libraries": {"einsmith": {}, "numpy": {}, "torch": {}, "tblis": {}},
        "cases": list(cases),
    }


def test_a_saved_result_is_drawn_without_its_bad_cases(tmp_path, texts_in):
    good = case("$a^$ <b>", 1e-3), case("second", 0.25e-3, flops=10**9, bytes=10**6)
    bad = case("wrong", 1e-9, correct=False), {"name": "failed", "error": "crashed"}
    run = result(*good, *bad, case("empty", 1e-6, flops=0, bytes=0))
    save_plot(run | {"left_out": ["late"]}, tmp_path / "out.svg")
    texts = texts_in(tmp_path / "out.svg")
    assert {"$a^$ <b>", "second", "NumPy", "PyTorch", "108 GFLOP/s", "memory, 20 GB/s"} <= {*texts}
    assert not {"wrong", "failed", "empty", "TBLIS"} & {*texts}
    assert "einsmith runs at 4.00x the speed of the best peer (geometric mean of 2 cases)" in texts
    assert any("not shown: 3 " in text and "1 case(s) left out" in text for text in texts)


@pytest.mark.slow
def test_every_peer_has_a_look(tmp_path, texts_in):
    peers = {name: {"seconds": 1e-2} for name in (PEERS | GPU_PEERS) if name != "einsmith"}
    save_plot(result(case("all", 1e-3, peers=peers)), tmp_path / "out.svg")
    assert texts_in(tmp_path / "out.svg").count("10 ms") == len(peers)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 48, 500])
def test_any_number_of_cases_and_runs(count, tmp_path, texts_in):
    run = result(*(case(f"case{at}", 1e-3 * (at + 1)) for at in range(count)))
    alone = result(case("alone", 1e-3, peers={})) | {"dtype": "float32", "target": "cuda"}
    save_plot({"runs": [run, alone]}, tmp_path / "out.svg")
    texts = texts_in(tmp_path / "out.svg")
    assert (texts.count("108 GFLOP/s"), "1 case(s) in float32" in texts) == (2, True)
    assert ("case47" in texts) == (count == 48)


@pytest.mark.slow
def test_bench_plots(tmp_path, texts_in):
    done = invoke("bench", *GEMM, "--peers", "numpy", "--json", "--plot", tmp_path / "out.svg")
    (row,) = json.loads(done.stdout)["cases"]
    assert (row["flops"], row["bytes"]) == (2 * 300**3, 3 * 8 * 300**2)
    assert {"einsmith", "NumPy"} <= {*texts_in(tmp_path / "out.svg")}


@pytest.mark.parametrize("command", ["bench", "explain", "map"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.bmp", "a plot's name ends in .png, .svg, .pdf"),
        ("missing/out.png", "there is no folder"),
        ("folder.png", "it is a folder"),
        ("problem.svg", "it is one of the inputs"),
        ("x" * 300 + ".png", "File name too long"),
        ("nowhere.png", "No such file"),
    ],
    ids=lambda x: x[:16],
)
def test_a_bad_path_is_refused_first(matplotlib, command, name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "run_benchmark", None)
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "problem.svg").write_text("ij,jk")
    (tmp_path / "nowhere.png").symlink_to(tmp_path / "missing" / "out.png")
    problem = [tmp_path / "problem.svg", "i=9", "j=9", "k=9"]
    done = invoke(command, *problem, "--plot", tmp_path / name, status=2)
    assert (message in done.stderr, done.stderr.count("\n"), done.stdout) == (True, 1, "")
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("command", ["bench", "explain", "map"])
def test_the_extra_is_named_first(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(bench, "run_benchmark", None)
    done = invoke(command, *GEMM, "--plot", tmp_path / "out.png", status=2)
    assert ("`plots` extra" in done.stderr, done.stdout) == (True, "")


def test_overheads_has_no_plot(matplotlib, tmp_path):
    done = invoke("bench", "overheads", "--plot", tmp_path / "out.png", status=2)
    assert "overheads has none" in done.stderr


def test_a_failed_drawing_leaves_the_old_file(matplotlib, tmp_path, monkeypatch):
    (tmp_path / "out.png").write_text("old")
    monkeypatch.setattr(roofline, "draw_roofs", None)
    invoke("explain", *GEMM, "--plot", tmp_path / "out.png", status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
