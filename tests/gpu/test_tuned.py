"""Tuning on a GPU. The clock is rigged, so that the first challenger wins."""

import gc

import numpy as np
import pytest
from arrays import upload, values
from fusions import fuse

import einsmith as es
from einsmith.planning import tuned
from einsmith.runtime import plan_cache
from einsmith.targets.gpu import choices
from einsmith.tuning import harness


@pytest.fixture(autouse=True)
def rigged(tmp_path, monkeypatch, emulator_if_any, become):
    calls, timed = {}, harness.TimingHarness.seconds

    def seconds(self, call, repeats):
        number = calls.setdefault(id(call), len(calls))
        assert number or len(calls) > 1 or timed(self, call, 1) > 0
        return 1e-3 if number == 1 else 2e-3

    monkeypatch.setattr(harness.TimingHarness, "seconds", seconds)
    monkeypatch.setattr(tuned, "store_folder", lambda: tmp_path)
    monkeypatch.setattr(choices, "_MOST_CANDIDATES", 3)
    if emulator_if_any:
        emulator_if_any.set("may_wait", 1)
    yield
    plan_cache.clear()
    gc.collect()
    assert not emulator_if_any or emulator_if_any.counter("allocations") == 0


def check(report):
    steps = report.data["steps"]
    assert all(trial["correct"] for step in steps for trial in step["trials"])
    assert steps[0]["winner"] == steps[0]["trials"][0]["candidate"]


def test_an_eager_call_uses_the_winner():
    check(es.compile("ik,kj->ij", {"i": 40, "j": 48, "k": 24}, target="cuda").tune(600))
    a, b = (values(np.random.default_rng(0), shape, "float64") for shape in ((40, 24), (24, 48)))
    with tuned.watching() as watch:
        assert np.array_equal(es.einsum("ab,bc->ac", upload(a), upload(b)).get(), a @ b)
    assert watch.tuned


@pytest.mark.slow
def test_a_fused_program(monkeypatch):
    fuse(monkeypatch, always=True)
    text = "d[i,j] = sum(a[i,k] * b[k,j]) - sum(b[k,j] * a[i,k]) * 2\ne[] = sum(d[i,j] * d[i,j])"
    kernel = es.compile(text, {"i": 40, "j": 48, "k": 8}, target="cuda")
    check(kernel.tune(600))
    a, b = (values(np.random.default_rng(0), shape, "float64") for shape in ((40, 8), (8, 48)))
    assert kernel.explain().data["tuned_steps"] == 1
    assert kernel(a=upload(a), b=upload(b)).get() == ((a @ b) ** 2).sum()
