"""`profile`: what it sees, how it groups and times that, and how it shows it."""

import json
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import page_text, run_python

import einsmith as es
from einsmith import einsum
from einsmith.planning import planner
from einsmith.reports.profiling import report as reports
from einsmith.reports.profiling import tallies
from einsmith.runtime import floor, plan_cache
from einsmith.runtime.cpu import native
from einsmith.runtime.work import Place

A, B, TINY = np.ones((20, 30)), np.ones((30, 40)), np.ones((3, 3))


@pytest.fixture(autouse=True)
def known_floor(monkeypatch):
    monkeypatch.setattr(reports, "floor_at", lambda place, dtype: floor.Floor(1e9, 2e9))


def rows(report):
    return report.data["contractions"]


def counts(report):
    return {row["contraction"]: row["calls"] for row in rows(report)}


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: einsum("ij,jk", A, B), "ij,jk->ik"),
        (lambda: einsum("ij,jk", A, B, out=np.empty((20, 40))), "ij,jk->ik"),
        (lambda: einsum("ij,jk", A, B, out=np.empty((20, 40), complex)), "ij,jk->ik"),
        (lambda: einsum("ij,jk", A, B, order="F"), "ij,jk->ik"),
        (lambda: einsum("ij,jk", A.astype(">f8"), B), "ij,jk->ik"),
        (lambda: einsum("ij,jk", A.tolist(), B), "ij,jk->ik"),
        (lambda: einsum("...a,ak", A, B), "ba,ak->bk"),
        (lambda: einsum("βγ,γδ", A, B), "βγ,γδ->βδ"),
        (lambda: einsum(A, [0, 70], B, [70, 2]), "ab,bc->ac"),
        (lambda: es.contract("ij,jk", A, B, alpha=2), "ij,jk->ik"),
        (lambda: es.tensordot(A, B, 1), "ab,bc->ac"),
    ],
)
def test_every_way_to_contract(call, text):
    expected = call()  # This leaves any shortcut in place.
    with es.profile() as report:
        assert np.array_equal(call(), expected)
        call()
    call()
    (row,) = rows(report)
    assert (row["contraction"], row["calls"], row["planning_seconds"]) == (text, 2, 0)
    assert (row["shapes"], row["device"]) == ([[20, 30], [30, 40]], "cpu")
    assert row["route"] in ("small", "gemm", "stream")


def test_a_rows_figures():
    with es.profile() as report:
        for _ in range(3):
            einsum("ij,jk", A, B)
            einsum("ij,ij->ij", A, np.broadcast_to(1.0, A.shape))
        einsum("ij,jk,k", A, B, B[0])
    by_text = {
        row["contraction"]: row for row in json.loads(json.dumps(report.data))["contractions"]
    }
    product, scaling = by_text["ij,jk->ik"], by_text["ij,ij->ij"]
    assert product["sizes"] == {"i": 20, "j": 30, "k": 40}
    assert (product["flops"], product["bytes"]) == (3 * 2 * 24_000, 3 * 8 * 2600)
    assert (product["bound"], product["floor_seconds"]) == ("arithmetic", pytest.approx(144e-6))
    assert product["over_floor"] == pytest.approx(product["seconds"] / 144e-6)
    assert (scaling["bound"], scaling["bytes"]) == ("memory", 3 * 8 * 1201)
    assert by_text["ij,jk,k->i"]["flops"] == 2 * (30 * 40 + 20 * 30)
    times = [row["seconds"] for row in rows(report)]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(report.data["seconds"])


def test_calls_differ_by_shape_and_type_and_views_are_not_listed():
    with es.profile() as report:
        for x in (TINY, TINY.T, TINY[:2, :2], TINY.astype("int8"), TINY[:0, :0]):
            einsum("ij,jk", x, x)
            einsum("ij->ji", x)
    seen = sorted((x["shapes"][0][0], x["dtype"], x["calls"], x["route"]) for x in rows(report))
    kinds = [(0, "float64", 1), (2, "float64", 1), (3, "float64", 2), (3, "int8", 1)]
    assert seen == [(*kind, "numpy") for kind in kinds]
    assert "0x0, 0x0" in str(report)


def test_split_and_sliced_sums_are_one_call(set_threads):
    set_threads(2)
    long, wide = np.ones(1 << 20), np.broadcast_to(np.ones((1, 700, 2)), (700, 700, 2))
    with es.profile() as report:
        einsum("i,i", long, long)
        es.contract("abx,bc->ac", wide, np.ones((700, 2)))
    assert counts(report) == {"i,i->": 1, "abx,bc->ac": 1}
    assert sorted(x["flops"] for x in rows(report)) == pytest.approx([2 << 20, 700 * 700 * 6], 1e-3)


def test_convolutions_and_compiled_kernels():
    x, w = np.ones((2, 8, 30)), np.ones((16, 8, 3))
    program = "y[i,k] = sum(a[i,j] * b[j,k])"
    with es.profile() as report:
        y = es.conv(x, w, padding=[(1, 0)], stride=2)
        es.conv_transpose(y, w)
        es.compile("ij,jk->ki", {"i": 20, "j": 30, "k": 40})(A, B)
        es.compile("ij->i", {"i": 20, "j": 30})
        kernel = es.compile(program, {"i": 20, "j": 30, "k": 40})
        kernel(a=A, b=B)
        kernel(a=A, b=None)
    seen = {(x["contraction"], str(x["shapes"])): (x["calls"], x["flops"]) for x in rows(report)}
    assert seen == {
        ("conv forward stride=2 padding=(1,0)", "[[2, 8, 30], [16, 8, 3]]"): (1, 2 * y.size * 24),
        ("conv input-grad", "[[2, 16, 15], [16, 8, 3]]"): (1, 2 * y.size * 24),
        ("ij,jk->ki", "[[20, 30], [30, 40]]"): (1, 48_000),
        ("ij->i", "[[20, 30]]"): (0, 0),
        (program, "[[20, 30], [30, 40]]"): (1, 48_000),
        (program, "[[20, 30], None]"): (1, 0),
    }
    assert all(row["planning_seconds"] > 0 for row in rows(report))
    assert "20x30, None" in str(report)


def test_tensors_and_backward_passes():
    torch = pytest.importorskip("torch")
    a, b, x, w = (
        torch.ones(shape, dtype=torch.float64, requires_grad=True)
        for shape in (A.shape, B.shape, (2, 8, 30), (16, 8, 3))
    )
    with es.profile() as forward:
        loss = einsum("ij,jk", a, b).sum() + es.conv(x, w).sum()
    with es.profile() as backward:
        loss.backward()
    assert counts(forward) == {"ab,bc->ac": 1, "conv forward": 1}
    assert backward.data["calls"] == 4
    assert {"conv input-grad", "conv filter-grad"} < counts(backward).keys()


def test_pyscfs_hook():
    pyscf = pytest.importorskip("pyscf")
    es.integrations.pyscf.install()
    try:
        with es.profile() as report:
            pyscf.lib.einsum("ij, jk", A, B)
    finally:
        es.integrations.pyscf.uninstall()
    assert counts(report) == {"ij,jk->ik": 1}


def test_calls_from_other_threads():
    with ThreadPoolExecutor(4) as pool:
        pool.submit(einsum, "ij,jk", TINY, TINY).result()
        with es.profile() as report:
            list(pool.map(lambda _: [einsum("ij,jk", TINY, TINY) for _ in range(300)], range(8)))
    assert counts(report) == {"ij,jk->ik": 2400}


class Slow:
    """An operand that takes time to read, as an HDF5 dataset does."""

    def __array__(self, dtype=None, copy=None):
        time.sleep(0.02)
        return A


@pytest.mark.parametrize("operand", [A, Slow()])
def test_planning_is_told_apart_from_running(monkeypatch, operand):
    clock, prepare, run = [1.0], planner.make_plan, native.built_in

    def taking(seconds, function):
        return lambda *x: (clock.append(clock[-1] + seconds), function(*x))[1]

    monkeypatch.setattr("einsmith.runtime.recording.perf_counter", lambda: clock[-1])
    monkeypatch.setattr(planner, "make_plan", taking(100, prepare))
    monkeypatch.setattr(native, "built_in", lambda *x: taking(10, run(*x)))
    monkeypatch.setattr(time, "sleep", taking(1, bool))
    plan_cache.clear()
    with es.profile() as report:
        for _ in range(3):
            einsum("ij,jk", operand, B, order="C")
    plan_cache.clear()
    (row,) = rows(report)
    assert (row["planning_seconds"], row["seconds"]) == (100, 30 if operand is A else 33)


def test_nesting_and_reading_early():
    with es.profile() as outer:
        einsum("ij,jk", TINY, TINY)
        with es.profile() as inner:
            einsum("ij,jk", TINY, TINY)
        assert outer.data["calls"] == 2
        einsum("ij,jk", TINY, TINY)
    assert (outer.data["calls"], inner.data["calls"]) == (3, 1)
    assert inner.data["elapsed_seconds"] == inner.data["elapsed_seconds"]


def test_an_error_ends_the_profile_and_keeps_its_report():
    profiled = []

    def program():
        with es.profile() as report:
            profiled.append(report)
            einsum("ij,jk", A, B)
            einsum("ij,jk", A, A)

    with pytest.raises(ValueError, match="index 'j'"):
        program()
    einsum("ij,jk", A, B)
    assert counts(profiled[0]) == {"ij,jk->ik": 1}
    assert plan_cache.shortcuts  # Calls take their shortcuts again.


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_block():
    with es.profile() as report:
        if not (child := os.fork()):
            einsum("ij,jk", TINY, TINY)
    if not child:
        os._exit(report._tallies.read()[0] != [])
    assert os.waitpid(child, 0)[1] == 0


def test_memory_does_not_grow_with_the_calls():
    with es.profile():
        einsum("ij,jk", TINY, TINY)
        tracemalloc.start()
        for _ in range(2000):
            einsum("ij,jk", TINY, TINY)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 10_000


def test_nor_with_their_shapes(monkeypatch):
    monkeypatch.setattr(tallies, "MAX_KINDS", 50)
    with es.profile() as report:
        es.contract("ij,jk", Slow(), B)
        for length in range(1, 121):
            einsum("i,i", np.ones(length), np.ones(length))
    assert (report.data["calls"], len(rows(report)) <= 50) == (121, True)
    assert counts(report)["ij,jk->ik"] == 1
    (rest,) = (line for line in str(report).splitlines() if "(the rest)" in line)
    assert rest.split()[3] == "101"


def test_as_text_and_in_a_notebook():
    program = "# <script>alert(1)</script>\ny[i] = sum(a[i,j])"
    with es.profile() as report:
        es.compile(program, {"i": 20, "j": 30})(a=A)
        einsum("abcdefg,g", np.ones((2,) * 6 + (3,)), np.ones(3))
    lines = str(report).splitlines()
    assert lines[0].startswith("2 call(s) ran for")
    assert lines[2].split()[:3] == ["time", "share", "calls"]
    assert "2^6x3, 3" in str(report)
    assert "1 GFLOP/s, 2.0 GB/s" in lines[-1]
    tags, text = page_text(report._repr_html_())
    assert ("table" in tags, "script" in tags, program in text) == (True, False, True)
    with es.profile() as empty:
        pass
    assert str(empty).startswith("0 call(s)")
    assert "table" not in page_text(empty._repr_html_())[0]


def test_the_rates_are_measured_once_and_unseen(monkeypatch):
    monkeypatch.setattr(reports, "floor_at", floor.floor_at)
    with es.profile() as outer:
        with es.profile() as report:
            einsum("ij,jk", A, B)
        (rates,) = report.data["floors"]
    assert 0.1 < rates["gflops"] < 1e5
    assert 0.1 < rates["gigabytes_per_second"] < 1e4
    assert (outer.data["calls"], outer.data["floors"]) == (1, [rates])
    assert (
        floor.floor_at(Place(es.get_num_threads()), np.dtype("int8")).facts().items()
        <= rates.items()
    )


@pytest.mark.slow
def test_without_a_compiler():
    code = """
        import numpy as np, einsmith as es
        with es.profile() as report:
            es.einsum("ij,jk", np.ones((30, 30)), np.ones((30, 30)))
            es.conv(np.ones((2, 8, 30)), np.ones((16, 8, 3)))
        print([(x["route"], x["calls"]) for x in report.data["contractions"]])
    """
    assert run_python(code, EINSMITH_CC="no-such-compiler").stdout == f"{[('numpy', 1)] * 2}\n"
