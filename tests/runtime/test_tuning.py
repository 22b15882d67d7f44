"""Tuning. Where a test needs a certain winner, it rigs the clock."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from exports import KINDS, random_problem
from support import reference, run_python, seeds, small_integers

import einsmith as es
from einsmith.frontends.presets import read_problem
from einsmith.ir.dtypes import as_dtype, convert
from einsmith.planning import tuned
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu import native, numpy_executor
from einsmith.toolchain.errors import BuildError
from einsmith.tuning import harness
from einsmith.tuning.search import TuningSearch

TEXT, SIZES = "ik,jk->ij", {"i": 60, "j": 70, "k": 80}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "store_folder", lambda: tmp_path / "tuned")
    yield tmp_path / "tuned"
    plan_cache.clear()


@pytest.fixture
def second_wins(monkeypatch):
    """The first challenger seems twice as fast as any other."""
    calls = {}

    def seconds(self, call, repeats):
        return 1e-3 if calls.setdefault(call, len(calls)) == 1 else 2e-3

    monkeypatch.setattr(harness.TimingHarness, "seconds", seconds)


def plan_of(text, sizes):
    data = es.compile(text, sizes).explain().data
    return data["tuned_steps"], data["steps"][0]["kernel"], data["steps"][0].get("operands")


def test_later_calls_use_the_winner_whatever_their_names(second_wins, store):
    before, kernel = plan_of(TEXT, SIZES), es.compile(TEXT, SIZES)
    report = kernel.tune(60)
    (entry,) = [json.loads(path.read_text()) for path in store.iterdir()]
    assert (entry["format"], entry["speedup"], report.data["speedup"]) == (2, 2, 2)
    assert entry["recipe"]["candidate"] == report.data["steps"][0]["trials"][0]["candidate"]
    assert "Tuning overruled" in kernel.explain()
    assert (before[0], plan_of("ax,bx->ab", {"a": 60, "b": 70, "x": 80})[0]) == (0, 1)
    assert plan_of(TEXT, SIZES | {"k": 81})[0] == 0

    a, b = (small_integers(np.random.default_rng(0), (n, 80), float) for n in (60, 70))
    with tuned.watching() as watch:
        assert np.array_equal(es.einsum(TEXT, a, b), reference(TEXT, a, b))
    assert watch.tuned


def test_a_wrong_candidate_never_wins(second_wins, monkeypatch):
    build, built = harness.TimingHarness.build, []

    def faulty(self):
        built.append(call := build(self))
        return call if len(built) != 2 else lambda: (call(), self.arrays["out"][-1:].fill(1e3))

    monkeypatch.setattr(harness.TimingHarness, "build", faulty)
    report = es.compile(TEXT, SIZES).tune(60)
    assert [x["correct"] for x in report.data["steps"][0]["trials"]][:2] == [False, True]
    assert "its result differs" in report


def check_every_candidate(problem, dtype, monkeypatch):
    monkeypatch.setattr(
        harness.TimingHarness, "seconds", lambda self, call, repeats: 1 / next(faster)
    )
    faster = iter(range(1, 1 << 30))
    search = TuningSearch(
        harness.TimingHarness(problem, as_dtype(dtype), ALWAYS_KERNELS, {}), lambda text: None
    )
    search.run(float("inf"))
    assert all(speedup for x in search.outcomes for _, speedup in x.trials)
    assert all(x.is_finished for x in search.outcomes)


@seeds(4, 80)
def test_every_candidate_is_right(seed, monkeypatch):
    problem, dtype = random_problem(np.random.default_rng(seed), KINDS[seed % 4])
    check_every_candidate(problem, dtype, monkeypatch)


def test_flipped_prefetching_leaves_the_direct_kernels_weights_alone(monkeypatch):
    prepare, flags = native.AddressTables.__init__, set()

    def recording(self, schedule):
        if schedule.family == "direct":
            flags.add(tuple(map(bool, schedule.fields()["prefetches"])))
        prepare(self, schedule)

    monkeypatch.setattr(native.AddressTables, "__init__", recording)
    sizes = {"c": 80, "m": 5, "groups": 5, "h": 40, "w": 7, "stride_w": 2, "pad_w": 1}
    problem = read_problem("conv", sizes, "filter-grad", "channels-last")
    check_every_candidate(problem, "float64", monkeypatch)
    assert flags <= {(False, False, False), (True, False, True)}


FORMAT_1 = """{
  "format": 1,
  "recipe": {"candidate": "stream, swapped, vectors along axis 2",
    "cache": 2, "flips_prefetch": true},
  "speedup": 1.5,
  "problem": {"device": "DEVICE", "threads": 1, "batch": [], "m": [[60, 640, 0, 560]],
    "n": [[70, 0, 640, 8]], "k": [[80, 8, 8, 0]], "types": ["float64", "float64", "float64"],
    "factors": 2, "epilogue": "total", "bounds": []}
}"""


@pytest.mark.parametrize(
    ("old", "new", "kernel"),
    [
        ("", "", "stream"),
        ('"cache": 2', '"cache": [1e99]', "stream"),
        ('"format": 1', '"format": 3', "small"),
        ("stream, swa", "quantum, swa", "gemm"),
        ('"speedup"', '"recipe": 3, "speedup"', "small"),
        ('"recipe"', '"recipe": {"candidate": "quantum"}, "other"', "gemm"),
        ("\n}", "", "small"),
    ],
)
def test_a_stored_entry_opens_or_is_passed_over(old, new, kernel, store, set_threads):
    set_threads(1)
    device = es.compile("i,i", {"i": 9}).explain().data["steps"][0]["machine"]
    text = FORMAT_1.replace("DEVICE", device)
    key = hashlib.sha256(json.dumps(json.loads(text)["problem"], sort_keys=True).encode())
    store.mkdir()
    (store / f"{key.hexdigest()[:40]}.json").write_text(text.replace(old, new))
    tuned._keys_in.cache_clear()
    count, family, _ = plan_of(TEXT, SIZES)
    assert (family, count) == (kernel, kernel == "stream" or "quantum" in new)
    trials = es.compile(TEXT, SIZES).tune(60).data["steps"][0]["trials"]
    assert kernel != "stream" or trials[0]["candidate"].startswith("stream, swapped")


def test_a_quotient_of_sums_is_the_same_for_every_candidate(store, library_kernels):
    text = "y[i,j] = sum(a[i,k] * b[k,j]) / sum(c[i,k] * d[k,j])"
    report = es.compile(text, {"i": 100, "j": 100, "k": 64}, dtype="float32").tune(60).data
    assert {trial["correct"] for step in report["steps"] for trial in step["trials"]} == {True}


def test_readers_never_see_half_an_entry(store):
    with tuned.watching({}) as watch:
        es.compile(TEXT, SIZES)
    ((_, choice),) = watch.choices.values()
    path = tuned.save(choice, {"candidate": "first"}, 2)

    def write(number):
        for _ in range(100):
            tuned.save(choice, {"candidate": str(number) * 9000}, 2)

    writers = [threading.Thread(target=write, args=[number]) for number in range(4)]
    list(map(threading.Thread.start, writers))
    while any(map(threading.Thread.is_alive, writers)):
        assert json.loads(path.read_text())["recipe"]
    assert list(store.iterdir()) == [path]


@pytest.mark.slow
def test_the_command_and_ctrl_c(tmp_path):
    command = [
        sys.executable,
        "-m",
        "einsmith",
        "tune",
        "conv",
        "c=8",
        "m=16",
        "h=20",
        "r=3",
        "--json",
    ]
    variables = os.environ | {"EINSMITH_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [*command, "--seconds", "60"], env=variables, capture_output=True, check=True
    )
    report = json.loads(done.stdout)
    assert report["speedup"] >= 1
    entries = {x: x.read_text() for x in (tmp_path / "cache").glob("tuned-*/*")}
    assert len(entries) == len(report["steps"]) > 0

    script = """
        import os, signal, sys
        from einsmith.cli.main import main
        from einsmith.planning import tuned

        tuned.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGINT)
        sys.argv = ARGUMENTS
        try:
            main()
        except SystemExit as end:
            print(end.code)
    """
    stopped = run_python(script.replace("ARGUMENTS", repr(command[2:])), **variables)
    assert (stopped.stdout, stopped.stderr) == (f"{128 + signal.SIGINT}\n", "")
    assert {x: x.read_text() for x in (tmp_path / "cache").glob("tuned-*/*")} == entries


def test_what_cannot_be_tuned_is_refused_at_once(store):
    kernel = es.compile(TEXT, SIZES)
    for seconds in (0, float("nan"), "5"):
        with pytest.raises(ValueError, match="positive number of seconds"):
            kernel.tune(seconds)
    store.write_text("a file in the folder's place")
    with pytest.raises(ValueError, match="cannot store tuning in"):
        kernel.tune()


def test_results_with_no_finite_element_can_agree():
    """Drawn values may make a denominator zero, as in the CCSD(T) energy."""
    nan, infinity = np.array([np.nan]), np.array([np.inf])
    assert harness._is_close(nan, nan.copy(), 1e-9)
    assert not harness._is_close(nan, infinity, 1e-9)
    assert not harness._is_close(np.zeros(1), nan, 1e-9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("text", ["ik,jk->ij", "y[i,j] = relu(sum(a[i,k] * b[j,k]))"])
def test_a_candidate_that_lacks_one_term_of_many_is_dropped(text, dtype):
    problem = read_problem(text, {"i": 8, "j": 8, "k": 8192})
    rig = harness.TimingHarness(problem, as_dtype(dtype), ALWAYS_KERNELS, {})
    a, b, out = (rig.arrays[x] for x in (*rig._workload.inputs, *rig._outputs))
    a, b = (convert(x, np.dtype(float)).reshape(8, -1) for x in (a, b))

    def sum_from(first):
        out[:] = convert(np.maximum(a[:, first:] @ b[:, first:].T, 0).ravel(), out.dtype)

    assert [rig.agrees(partial(sum_from, first)) for first in (0, 0, 1)] == [True, True, False]


def test_numpy_is_never_timed_in_the_place_of_a_kernel(store, monkeypatch):
    """On a node with no compiler, the cache may have the pool but not every candidate."""

    def load_only_the_pool(keys):
        if list(keys):
            raise BuildError("no C compiler was found")

    kernel = es.compile(TEXT, SIZES)
    monkeypatch.setattr(native, "load_kernels", load_only_the_pool)
    monkeypatch.setattr(numpy_executor, "_has_warned", True)
    with pytest.raises(BuildError, match="no C compiler"):
        kernel.tune(1)
    assert not list(store.iterdir())
