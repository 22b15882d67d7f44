"""Profiles of calls on a GPU, which are timed by events."""

from time import perf_counter

import numpy as np
import pytest
from arrays import cupy, upload

import einsmith as es


@pytest.fixture
def matrices():
    return upload(np.ones((9, 9))), upload(np.ones((9, 9)))


def read(report, emulator_if_any):
    if emulator_if_any:
        emulator_if_any.set("may_wait", 1)
    return report.data


def test_calls_are_listed_with_their_device(matrices, emulator_if_any):
    start = perf_counter()
    with es.profile() as outer, es.profile() as report, cupy().cuda.Stream():
        for _ in range(3):
            assert es.einsum("ij,jk", *matrices).shape == (9, 9)
        es.contract("ij,jk", *matrices)
        es.einsum("ij,jk", np.ones((3, 3)), np.ones((3, 3)))
    data = read(report, emulator_if_any)
    rows = {row["device"]: row for row in data["contractions"]}
    on_gpu = rows["cuda:0"]
    assert (on_gpu["calls"], rows["cpu"]["calls"]) == (4, 1)
    assert on_gpu["route"] in ("stream", "tiled")
    assert 0 < on_gpu["floor_seconds"] < on_gpu["seconds"] < perf_counter() - start
    assert (on_gpu["planning_seconds"] > 0, on_gpu["bound"]) == (True, "memory")
    assert outer.data["contractions"] == data["contractions"]
    assert " on cuda:0" in str(report)


def test_nothing_waits_until_the_report_is_read(matrices, emulator):
    emulator.set("lags", 1)
    with es.profile() as report:  # a wait would fail here
        for _ in range(70):
            es.einsum("ij,jk", *matrices)
    assert emulator.counter("events") == 140
    data = read(report, emulator)
    assert (data["calls"], data["seconds"] > 0, emulator.counter("events")) == (70, True, 0)


def test_events_do_not_pile_up(matrices, emulator):
    with es.profile() as report:
        for _ in range(130):
            es.einsum("ij,jk", *matrices)
            assert emulator.counter("events") <= 128
    del report
    assert emulator.counter("events") == 0


def test_no_events_outside_a_profile_or_in_a_captured_graph(matrices, emulator):
    es.einsum("ij,jk", *matrices)
    emulator.set("captures", 1)
    with es.profile() as report:
        es.einsum("ij,jk", *matrices)
    assert (emulator.counter("events"), report.data["calls"]) == (0, 0)


def test_another_card(emulator):
    with cupy().cuda.Device(1):
        x = upload(np.ones((9, 9)))
    with es.profile() as report:
        es.einsum("ij,jk", x, x)
    assert [row["device"] for row in read(report, emulator)["contractions"]] == ["cuda:1"]


@pytest.mark.slow
def test_convolutions_programs_and_backward_passes(torch, emulator_if_any):
    x, w = (torch.ones(2, 4, n).cuda().requires_grad_() for n in (20, 3))
    with es.profile() as report:
        es.conv(x, w).sum().backward()
        kernel = es.compile("y[i] = relu(v[i])", {"i": 50}, dtype="float32", target="cuda")
        kernel(v=torch.ones(50).cuda())
    rows = read(report, emulator_if_any)["contractions"]
    names = ["conv filter-grad", "conv forward", "conv input-grad", "y[i] = relu(v[i])"]
    assert sorted(row["contraction"] for row in rows) == names
    assert {(x["device"], x["calls"], x["seconds"] > 0) for x in rows} == {("cuda:0", 1, True)}
