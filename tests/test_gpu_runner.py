"""`./test-gpu`, rehearsed on the emulator with tests and kernels that go wrong in each way."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from time import monotonic, sleep

import pytest
from gpu.runner.emulation import emulator_environment

from einsmith.targets.gpu import cost, devices
from einsmith.toolchain import nvrtc

ROOT = Path(__file__).parents[1]

# It blocks every signal and holds the GIL, as a wait for a hung kernel may.
HANG = """
    import ctypes, signal

    def hang():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(600)
"""


class Rehearsal:
    def __init__(self, folder):
        self.folder, self.archive = folder, folder / "out" / "gpu-report.jsonl.gz"
        for name in ("out", "temporary"):
            (folder / name).mkdir()
        self.environment = os.environ | {"PYTHON": sys.executable, "TMPDIR": f"{folder}/temporary"}

    def write(self, name, *texts):
        (self.folder / name).write_text("".join(map(dedent, texts)))
        return self.folder / name

    def start(self, *arguments):
        return subprocess.Popen(
            [ROOT / "test-gpu", "--emulate", *map(str, arguments)],
            cwd=self.archive.parent,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, status):
        with self.start(*arguments) as process:
            printed = process.stdout.read()
        assert process.returncode == status, printed
        assert list(self.archive.parent.iterdir()) == [self.archive]
        assert not list((self.folder / "temporary").iterdir())
        return printed

    def records(self, kind):
        header, *records = map(json.loads, gzip.decompress(self.archive.read_bytes()).splitlines())
        assert header == {"kind": "einsmith GPU report", "format": 1}
        return [x for x in records if x["kind"] == kind]

    def results(self, lane="tests"):
        return {x["test"].split("::")[-1]: x for x in self.records("test") if x["lane"] == lane}

    def outcomes(self, lane="tests"):
        return {name: x["outcome"] for name, x in self.results(lane).items()}


@pytest.fixture
def rehearsal(tmp_path):
    for package in ("cuda.core", "torch"):
        pytest.importorskip(package)
    try:
        emulator_environment()
    except ValueError as lack:
        pytest.skip(str(lack))
    return Rehearsal(tmp_path)


def test_a_hung_test_takes_no_other_with_it(rehearsal):
    tests = """
    def test_hangs(): hang()
    def test_fails(): assert 1 + 1 == 3
    def test_passes(): pass
    """
    path = rehearsal.write("test_own.py", HANG, tests)
    printed = rehearsal.run("check", "--tests", path, "--timeout", 10, status=1)
    expected = {"test_hangs": "timed out", "test_fails": "failed", "test_passes": "passed"}
    assert rehearsal.outcomes() == expected
    assert "in hang" in rehearsal.results()["test_hangs"]["output"]
    assert "assert (1 + 1) == 3" in printed
    assert rehearsal.records("end")[0]["passed"] is False


def test_a_cubin_names_its_saved_source(tmp_path, monkeypatch):
    pytest.importorskip("cuda.core")
    source = 'extern "C" __global__ void f(int *x) { *x = 1; }'
    assert b".debug_line" not in nvrtc.cubin_for(source, "sm_80")
    monkeypatch.setenv("EINSMITH_CUDA_SOURCES", str(tmp_path))
    cubin = nvrtc.cubin_for(source, "sm_80")
    (saved,) = tmp_path.iterdir()
    assert saved.read_text() == source
    assert b".debug_line" in cubin
    assert saved.name.encode() in cubin


@pytest.mark.slow
def test_an_overrun_and_a_kill_lose_nothing(rehearsal):
    tests = """
    def test_first(): pass
    def test_hangs(): hang()
    """
    path, start = rehearsal.write("test_own.py", HANG, tests), monotonic()
    rehearsal.run("check", "--tests", path, "--seconds", 25, status=1)
    assert monotonic() - start < 45
    assert rehearsal.outcomes() == {"test_first": "passed", "test_hangs": "interrupted"}
    (end,) = rehearsal.records("end")
    assert end["ending"] == "out of time"
    assert [x.split("::")[1] for x in end["lanes"]["tests"]["not_run"]] == ["test_hangs"]

    with rehearsal.start("check", "--tests", path, "--timeout", 5) as process:
        assert any("passed" in line for line in process.stdout)
        process.kill()
    assert [x["outcome"] for x in rehearsal.records("test")] == ["passed", "interrupted", "passed"]
    sleep(6)  # The hung test's own watchdog ends it.
    assert subprocess.run(["pgrep", "-f", str(path)]).returncode == 1


@pytest.mark.slow
def test_a_file_that_is_no_report_is_left_alone(rehearsal):
    rehearsal.archive.write_text("mine")
    assert "is not a report of format 1" in rehearsal.run("check", status=1)
    assert rehearsal.archive.read_text() == "mine"


@pytest.mark.slow
def test_a_read_past_an_array_names_its_test_and_line(rehearsal):
    tests = """
    import numpy as np
    import einsmith as es
    from emulator import Emulator, cupy

    def test_reads_too_far():
        Emulator().become(90)
        x = cupy.asarray(np.ones(1000, "f"))
        x.shape = (1004,)
        es.einsum("i,i", x, x)

    def test_later(): pass
    """
    printed = rehearsal.run("check", "--tests", rehearsal.write("test_own.py", tests), status=1)
    assert rehearsal.outcomes() == {"test_reads_too_far": "sanitizer error", "test_later": "passed"}
    line = rehearsal.results()["test_reads_too_far"]["lines"][0]
    name, number = line["origin"].split(":")
    own = (ROOT / "src/einsmith/targets/gpu" / name).read_text()
    kept = {x["file"]: x["text"] for x in rehearsal.records("source")}[line["file"]]
    assert own.splitlines()[int(number) - 1] == kept.splitlines()[line["line"] - 1]
    assert "from" in line["text"]
    assert f"at {line['origin']}" in printed


@pytest.mark.slow
def test_a_sanitizers_report_goes_to_its_test(rehearsal):
    """The stand-in prints as compute-sanitizer does, and the test that it reports on passes."""
    sanitizer = """\
    #!/bin/bash
    export TOOL=$2
    echo "========= COMPUTE-SANITIZER"
    while [[ $1 == --* ]]; do shift 2; done
    "$@"
    echo "========= Target application returned an error"
    echo "========= ERROR SUMMARY: 0 errors"
    """
    tests = """
    import os, pathlib

    def test_before(): pass
    def test_races():
        if os.environ.get("TOOL") == "racecheck":
            place = f"f+0x70 in {pathlib.Path(__file__).with_name('f.cu')}:2"
            os.write(1, f"========= Error: Race reported at {place}\\n".encode())
    def test_after(): pass
    """
    rehearsal.write("f.cu", "int x;\nx++;\n")
    (program := rehearsal.write("sanitizer", sanitizer)).chmod(0o700)
    path = rehearsal.write("test_own.py", tests)
    rehearsal.run("check", "--tests", path, "--sanitizer", program, status=1)
    passed = dict.fromkeys(["test_before", "test_races", "test_after"], "passed")
    assert [rehearsal.outcomes(x) for x in ("tests", "memcheck", "synccheck")] == [passed] * 3
    assert rehearsal.outcomes("racecheck") == passed | {"test_races": "sanitizer error"}
    assert rehearsal.results("racecheck")["test_races"]["lines"][0]["text"] == "x++;"


@pytest.mark.slow
def test_both_stages_bring_back_what_a_fit_needs(rehearsal):
    test = ROOT / "tests/gpu/test_array_ends.py::test_a_padded_convolution"
    rehearsal.run("--tests", test, "--timeout", 200, status=0)
    assert [x["passed"] for x in rehearsal.records("end")] == [True, True]
    assert [x["correct"] for x in rehearsal.records("case")] == [True] * 4

    (card,) = rehearsal.records("device")
    card = {name: card[name] for name in devices.Device.__slots__}
    device = devices.Device(**card | {"rates": devices.Rates(**card["rates"])})
    for record in rehearsal.records("candidates"):
        assert len({json.dumps(x["schedule"]) for x in record["trials"]}) >= 2
        for trial in record["trials"]:
            assert trial["correct"]
            assert trial["seconds"] > 0
            predicted, terms = trial["predicted"], trial["predicted"]["terms"]
            again = cost.estimate_launch(
                device, **terms | {"work": cost.BlockWork(**terms["work"])}
            )
            assert again.seconds + predicted["adding_seconds"] == pytest.approx(
                predicted["seconds"]
            )
    assert len(rehearsal.records("candidates")) == 4


@pytest.mark.slow
def test_bench_outlives_a_hung_candidate_and_names_a_wrong_one(rehearsal):
    """In its trials, the streaming kernel hangs on one case and writes nothing on the other."""
    faults = """
    import sys

    if "emulator.worker" in sys.orig_argv:
        from einsmith.planning import tuned
        from einsmith.runtime.gpu.launch import ProductLauncher

        def faulty(self, *arguments, run=ProductLauncher.run):
            if self._schedule.family != "stream" or not tuned._watch.get():
                run(self, *arguments)
            elif self._schedule.product.k[0].extent == 24:
                hang()

        ProductLauncher.run = faulty
    """
    rehearsal.write("sitecustomize.py", HANG, faults)
    rehearsal.environment["PYTHONPATH"] = str(rehearsal.folder)
    rehearsal.run("bench", "--cases", "bfloat16/*", "--timeout", 60, status=1)
    assert [x["correct"] for x in rehearsal.records("case")] == [True, True]
    hung, wrong = (record["trials"] for record in rehearsal.records("candidates"))
    assert hung[0]["correct"]
    assert "no answer in 60 s" in hung[-1]["error"]
    assert [x["correct"] for x in wrong] == [x["schedule"]["family"] != "stream" for x in wrong]
    assert len(rehearsal.records("failure")) == 2

    start = monotonic()
    printed = rehearsal.run("bench", "--seconds", 15, "--cases", "float32/layer", status=1)
    assert monotonic() - start < 35
    assert rehearsal.records("end")[-1]["not_run"] == ["float32/layer"], printed
