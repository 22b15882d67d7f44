"""Huge extents are planned in little memory, or refused before any planning."""

import tracemalloc

import pytest
from support import invoke

import einsmith as es

IMAGE = "conv c=1 m=1 h=100000000 w=100000000 r=3 s=3 pad=1".split()  # noqa: SIM905


@pytest.mark.parametrize("command", ["explain", "emit"])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90", "hip:gfx942"])
def test_an_array_past_the_limit_is_refused(command, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = invoke(command, *IMAGE, "--target", target, "--dtype", "int8", status=2)
    assert "the limit is 256 TiB" in done.stderr


@pytest.mark.parametrize("text", ["i,j->ij", "y[i,j] = a[i] + b[j]"])
def test_compile_refuses_a_result_past_the_limit(text):
    with pytest.raises(ValueError, match="the limit is 256 TiB"):
        es.compile(text, dict.fromkeys("ij", 10**8))


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_what_would_run_must_fit_in_memory(command):
    assert "needs" in invoke(command, *IMAGE, status=2).stderr


def test_a_scatter_with_a_huge_stride_and_window_is_refused():
    layer = "conv", "c=1 m=1 w=1000000000000 s=100000007 stride=99999989 pad=1000"
    done = invoke("explain", *layer, "--pass", "input-grad", status=2)
    assert "over 4,194,304, which is the limit" in done.stderr


def test_planning_below_the_limit_makes_no_list_of_chunks():
    tracemalloc.start()
    try:
        invoke("explain", "conv", "c=1 m=1 w=100000000000 s=3 pad=1", "--threads", "1")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
