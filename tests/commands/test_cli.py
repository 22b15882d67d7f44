"""The commands, run as a user runs them, and the reader of `bench`'s files."""

import json
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest
from support import invoke, shared_file

import einsmith
from einsmith.bench.harness import Harness
from einsmith.bench.peers import OURS, Setting
from einsmith.bench.processes import PeerFailure
from einsmith.bench.suites import suite
from einsmith.frontends.cases import read_cases

CLEAN = 'name,subscripts,sizes\nfirst,"ik,kj->ij",i=30 j=40 k=50\nsecond,"ab,ab->b",a=300 b=20\n'


def command(*arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "einsmith", *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stderr
    return done


def test_version():
    assert command("--version").stdout == f"einsmith {einsmith.__version__}\n"


def test_doctor():
    assert "works" in command("doctor").stdout
    assert json.loads(command("doctor", "--json").stdout)["targets"]["cpu"]["works"] is True


def test_doctor_gives_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("EINSMITH_CC", "no-such-compiler")
    cpu = json.loads(command("doctor", "--json").stdout)["targets"]["cpu"]
    assert cpu["works"] is False
    assert "no-such-compiler" in cpu["problem"]
    assert cpu["remedy"] == "correct or unset it"


def test_bench_does_not_time_numpy_as_ours(monkeypatch, tmp_path):
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("EINSMITH_CC", "no-such-compiler")
    assert "no-such-compiler" in command("bench", "ij,jk", "i=9", "j=9", "k=9", status=1).stderr


def test_explain():
    problem = ["abcd,ijcd->ijab", "a=53", "b=53", "c=53,d=53", "i = 5", "j=5"]
    text = command("explain", *problem, "--dtype", "bfloat16").stdout
    assert "M = 2809 (ab), N = 25 (ij), K = 2809 (cd)" in text
    step = json.loads(command("explain", *problem, "--json").stdout)["steps"][0]
    assert (step["route"], step["flops"]) == ("gemm", 2 * 53**4 * 25)
    assert "stream" in [other["kernel"] for other in step["rejected"]]
    assert "NumPy" in command("explain", "ij,j", "i=3", "j=3").stdout


def test_explain_for_a_gpu_needs_none():
    problem = ["explain", "mk,kn->mn", "m=4096", "n=4096", "k=4096", "--dtype", "bfloat16"]
    text = command(*problem, "--target", "cuda:sm_90").stdout
    assert all(
        x in text for x in ("copied by TMA", "has not run on a GPU", "rejected", "registers")
    )
    step = json.loads(command(*problem, "--target", "CUDA:sm_80", "--json").stdout)["steps"][0]
    assert step["kernel"] == "tiled"
    assert min(x["predicted_seconds"] for x in step["rejected"]) >= step["predicted_seconds"]
    small = command("explain", "pi->i", "p=4", "i=262144", "--dtype=fp32", "--target=cuda:sm_90")
    assert "x the time, but needs a compile of its own" in small.stdout


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize(
    ("problem", "multiply_adds"),
    [
        ("gemm m=30 n=40 k=50 batch=2 --pass input-grad", 120_000),
        ("conv n=2 c=16 m=32 p=9 q=9 r=3 s=3 stride=2 --pass filter-grad", 2 * 16 * 32 * 81 * 9),
        ("Conv C=32 M=32 groups=32 H=40 W=40 R=3 S=3 pad=1 --layout channels-last", 32 * 1600 * 9),
        ("transposed-conv c=16 m=8 h=10 w=10 r=2 s=2 stride=2", 16 * 8 * 100 * 4),
    ],
)
def test_explain_of_a_preset(problem, multiply_adds, target):
    report = json.loads(invoke("explain", *problem.split(), "--target", target, "--json").stdout)
    assert report["steps"][0]["flops"] == 2 * multiply_adds


def test_explain_of_a_stencil_shows_what_compile_runs():
    text = "y[i,j] = x[i+1,j+1] * c[i,j] - x[i,j+1] - x[i+2,j+1] - x[i+1,j] - x[i+1,j+2]"
    report = json.loads(invoke("explain", text, "i=500", "j=500", "--json").stdout)
    assert [step["route"] for step in report["steps"]] == ["nest"]


@pytest.mark.slow
def test_index_notation_from_a_file(tmp_path):
    path = tmp_path / "layer.txt"
    path.write_bytes(
        "\ufeff# a layer\r\nint[m,λ] = relu(sum(w[m,r] * x[λ+r-1])\r\n + b[m])\r\n".encode()
    )
    problem = [path, "m=20", "λ=300", "r=3"]
    assert "relu(" in command("explain", *problem).stdout
    assert json.loads(command("bench", *problem, "--quick", "--json").stdout)["cases"][0]["correct"]
    command("emit", *problem, "--target", "cuda:sm_80", "--name", "layer", "-o", tmp_path)
    assert "const double *b, double *tensor_int," in " ".join(
        (tmp_path / "layer.h").read_text().split()
    )

    path.write_text("\ny[i] = x[i] * z[j]")
    assert command("explain", path, "i=2", "j=2", status=2).stderr.endswith(
        "line 2, column 17: index 'j' is neither on the left nor inside sum(...)\n"
        "    y[i] = x[i] * z[j]\n"
        "                    ^\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "conv --constant-weights",
        "transposed-conv --constant-weights",
        "conv --pass input-grad --layout channels-last",
        "transposed-conv --pass filter-grad",
    ],
)
def test_bench_of_a_convolution(options):
    pytest.importorskip("torch")
    problem = f"{options} c=8 m=12 h=9 w=11 r=3 s=2 stride=2 pad=1 --dtype float32 --quick --json"
    (case,) = json.loads(command("bench", *problem.split()).stdout)["cases"]
    assert (case["correct"], case["skipped"]) == (True, {})
    assert "torch" in case["peers"]


@pytest.mark.slow
def test_emit(tmp_path):
    problem = ["emit", "ik,kj->ij", "i=64", "j=64", "k=64", "--target", "cuda:sm_80"]
    done = command(*problem, "--name", "product", "-o", tmp_path / "new", "--json")
    header, source, *others = map(Path, json.loads(done.stdout)["files"])
    assert {*header.parent.iterdir()} == {source, header, *others}
    entry = "int product(const double *x0, const double *x1, double *out, cudaStream_t stream)"
    assert all(entry in path.read_text() for path in (header, source))
    for name in ("int", "../up", "a b", "exp", "size_t", "c_int", "es_run", "einsmith", "int4"):
        assert "cannot name" in command(*problem, "--name", name, "-o", tmp_path, status=2).stderr
    assert "cannot write" in command(*problem, "-o", header, status=2).stderr
    assert list(tmp_path.iterdir()) == [header.parent]


@pytest.mark.slow
def test_a_program_of_many_terms_on_the_command_line(tmp_path):
    text = "d[i,j] = sum(a[i,k] * b[k,j]) - 2 * c[j,i]\ne[] = sum(max(d[i,j], 0.5))\nf[i] = x[2*i]"
    command(
        "emit", text, "i=9", "j=8", "k=7", "--results", "e,f", "--shape", "x=30", "-o", tmp_path
    )
    header = " ".join((tmp_path / "contraction.h").read_text().split())
    assert "x[30]" in header
    assert "double *e, double *f);" in header

    pytest.importorskip("torch")
    problem = [text.rpartition("\n")[0], "i=90", "j=80", "k=7", "--quick", "--json"]
    (case,) = json.loads(command("bench", *problem).stdout)["cases"]
    assert (case["correct"], case["skipped"], set(case["peers"])) == (True, {}, {"numpy", "torch"})


def test_bench_of_a_file(tmp_path):
    path = tmp_path / "problems.csv"
    path.write_text(CLEAN)
    report = json.loads(command("bench", path, "--quick", "--peers", "blas", "--json").stdout)
    first, second = report["cases"]
    assert [(x["name"], x["route"], x["correct"]) for x in (first, second)] == [
        ("first", "small", True),
        ("second", "small", True),
    ]
    assert (set(first["peers"]), set(second["peers"])) == ({"numpy", "blas"}, {"numpy"})
    assert first["speedup"] == first["peers"][first["best_peer"]]["seconds"] / first["seconds"]
    assert first["over_floor"] == first["into_out_seconds"] / first["floor_seconds"]


def test_calibration_outlasts_a_short_deadline():
    class Slow:
        is_running = True

        def ask(self, method, *arguments, timeout):
            if timeout is not None:
                raise PeerFailure("no answer")
            return {"time": {"any_layout_seconds": 1}, "copy_bandwidth": 5e9}.get(method, "")

        def close(self):
            pass

    processes = {name: Slow() for name in (OURS, "numpy", "torch")}
    floor, peers = Harness(processes, Setting("float64", 1, False, None), 1).calibrate()
    assert floor == pytest.approx((2 * 1536**3, 5e9))
    assert peers["torch"] == {"library": "left out: no answer"}


@pytest.mark.slow
def test_bench_skips_a_hopeless_peer_and_keeps_names_as_text(tmp_path):
    path = tmp_path / "problems.csv"
    path.write_text('name,subscripts,sizes\n[bold]x[/b],"ij,jk,kl",i=900 j=900 k=900 l=900\n')
    table = command("bench", path, "--peers", "numpy-plain", "--dtype", "float32").stdout
    assert "[bold]x[/b]" in table
    assert "over each peer, where it ran: numpy " in table
    assert "numpy-plain" not in table.partition("speed-up")[2]


@pytest.mark.slow
def test_bench_overheads():
    figures = json.loads(command("bench", "overheads", "--json").stdout)
    assert figures["first_call_seconds"] > figures["planning_median_seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "ij,jk", "i=2", "j=3"], "index 'k' of operand 1 has no size"),
        (["explain", "i", "i=two"], "'i=two' is not a size"),
        (["explain", "i", "i=2", "i=3"], "two sizes"),
        (["explain", "i", "i=2", "--dtype", "float7"], "'float7' is not a dtype"),
        (["explain", "i", "i=2", "--target", "abacus"], "no target"),
        (["explain", "i,j", "i=99999999999", "j=99999999999"], "larger than any array"),
        (["explain", "i", "i=2", "--target", "cuda:sm_35"], "cuda:sm_90"),
        (["explain", "i", "i=2", "--precision", "low"], "precision must be"),
        (["explain", "conv", "c=6", "m=4", "p=3", "groups=4"], "groups=4 does not divide c=6"),
        (["explain", "conv", "c=1", "m=1", "h=3", "r=5"], "the window spans 5"),
        (["explain", "conv", "c=1", "m=1", "h=3", "k=5"], "conv has no size 'k'"),
        (["explain", "i", "i=2", "--pass", "input-grad"], "--pass is for the presets"),
        (["explain", "gemm", "m=1", "n=1", "k=1", "--pass", "back"], "there is no pass 'back'"),
        (["explain", "conv", "c=4", "m=4", "p=1", "r=3", "pad=5"], "no input gives p=1 with pad=5"),
        (["explain", "gemm", "m=2", "M=3", "n=2", "k=2"], "'m' is given two sizes"),
        (["explain", "missing.txt", "i=2"], "cannot read missing.txt"),
        (["emit", "i", "i=2", "--layout", "channels-last"], "is for the presets"),
        (["emit", "i", "i=0", "--target", "cuda:sm_90"], "'i' has size 0"),
        (["emit", "i", "i=2", "--results", "u"], "need index notation"),
        (["emit", "y[i] = x[i+1]", "i=2", "--shape", "x=big"], "cannot read the shape 'x=big'"),
        (["tune", "i", "i=2", "--seconds", "0"], "positive number of seconds"),
        (["bench", "ij", "i=2", "j=2", "--layout", "column-major"], "takes row-major arrays"),
        (["bench", "tccg", "--target", "cuda:sm_90"], "give --target cuda"),
        (["bench", "missing.csv"], "cannot read missing.csv"),
        (["bench", "tcgg"], "one of: tccg"),
        (["bench", "tccg", "--only", "none"], "matches no case"),
        (["bench", "tccg", "--peers", "abacus"], "no peer 'abacus'"),
        (["bench", "i,j", "i=9999999", "j=9999999"], "this machine has"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, message):
    done = invoke(*arguments, "--json", status=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My problems\n,,\n\n" + CLEAN.replace("\ns", "\n,,\n# a note\ns"),
        CLEAN.replace("name,subscripts,sizes", " Name , SUBSCRIPTS,Sizes,comment"),
        CLEAN.replace(',"', ', "').replace("i=30 j=40 k=50", '"i = 30, j=40; k=50"'),
        "sizes;name;subscripts\ni=30 j=40 k=50;first;ik,kj->ij\na=300 b=20;second;ab,ab->b",
        "name\tsubscripts\tsizes\nfirst\tik,kj\ti=30 j=40 k=50\nsecond\tab,ab->b\ta=300 b=20\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    path = tmp_path / "problems.csv"
    path.write_bytes(text.encode())
    assert [(x.name, str(x.problem.subscripts), x.problem.sizes) for x in read_cases(path)] == [
        ("first", "ik,kj->ij", {"i": 30, "j": 40, "k": 50}),
        ("second", "ab,ab->b", {"a": 300, "b": 20}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace('"', "").encode(), "line 2: 4 cells .* quotes"),
        (CLEAN.replace(" b=20", "").encode(), "line 3: index 'b' of operand 0 has no size"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"name,subscripts,sizes\n", "no problem"),
        (b"", "no header"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, content, message):
    path = tmp_path / "problems.csv"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_cases(path)


def test_generated_suites_depend_on_the_seed_alone():
    assert suite("random", 1) == suite("random", 1) != suite("random", 2)
    sizes = [case.problem.sizes.values() for case in suite("shuffled", 0)]
    assert len(sizes) == 41
    assert all(prod(extents) % 2 for extents in sizes)


@pytest.mark.parametrize("name", ["tccg-all", "gemms", "irregular"])
def test_published_suites_match_their_sources(name):
    original = read_cases(shared_file(f"workloads/{name.removesuffix('-all')}.csv"))
    assert all(case in original for case in suite(name, 0))
