"""Products whose operands are first copied into other layouts, whether or not that pays."""

import ctypes
import math

import numpy as np
import pytest
from arrays import upload, values
from exports import Export
from layers import check_all_passes, random_layer
from support import seeds
from test_candidates import draw_problem, laid_out

import einsmith as es
from einsmith.frontends.problem import make_problem
from einsmith.planning import layout_copies
from einsmith.planning.view import C
from einsmith.runtime.targets import gpu_named
from einsmith.targets.gpu import loads, target


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """Makes every copy pay, and lists those that are made."""
    made, choose = [], layout_copies.with_layout_copies

    def noting(*arguments):
        statements = choose(*arguments)
        made.extend(statements[:-1])
        return statements

    monkeypatch.setattr(target, "_LEAST_TO_COPY", 0)
    monkeypatch.setattr(loads, "_LEAST_USES", 2)
    monkeypatch.setattr(layout_copies, "_WORTH_MEMORY", math.inf)
    monkeypatch.setattr(layout_copies, "with_layout_copies", noting)
    return made


@seeds(0, 24)
def test_a_contraction(seed, copies):
    rng, dtype = np.random.default_rng(seed), ("bfloat16", "int8", "float32")[seed % 3]
    while not copies:
        text, shapes = draw_problem(rng, "tiled")
        a, b, out = (laid_out(rng, values(rng, shape, dtype)) for shape in shapes)
        result = upload(out)
        es.contract(text, upload(a), upload(b), alpha=2, beta=3, out=result, precision="tf32")
        expected = 2 * np.einsum(text, a.astype(int), b.astype(int)) + 3 * out.astype(int)
        assert np.array_equal(result.get(), expected.astype(dtype)), (text, shapes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_result_with_its_batch_innermost(dtype, copies, monkeypatch):
    monkeypatch.setattr(target, "awkward_tensors", lambda *_: [C])
    rng = np.random.default_rng(0)
    a, b, out = (values(rng, shape, dtype) for shape in ((5, 33, 40), (5, 40, 35), (33, 35, 5)))
    result = upload(out)
    es.contract("bik,bkj->ijb", upload(a), upload(b), alpha=2, beta=3, out=result)
    expected = 2 * np.einsum("bik,bkj->ijb", a.astype(int), b.astype(int)) + 3 * out.astype(int)
    assert np.array_equal(result.get(), expected.astype(dtype))
    assert copies


@seeds(0, 12)
def test_a_convolution(seed, copies):
    rng = np.random.default_rng(seed)
    while True:
        x, w, options = random_layer(rng, 400_000)
        if min(w[0] // options["groups"], w[1]) >= 8 and math.prod(w[2:]) > 1:
            break
    check_all_passes(rng, x, w, options, "bfloat16", upload, lambda v: v.get())
    assert copies


@pytest.mark.slow
def test_a_call_does_without_copies_that_do_not_fit(copies, monkeypatch):
    import cupy

    def refuse(*arguments):
        raise MemoryError("out of memory")

    rng = np.random.default_rng(0)
    a, b, out = (values(rng, x, "bfloat16") for x in ((33, 35), (35, 37), (33, 37)))
    on_card, result = [upload(a), upload(b)], upload(out)
    monkeypatch.setattr(cupy, "empty", refuse)
    for _ in range(2):
        es.contract("ik,kj->ij", *on_card, beta=1, out=result)
        out = (a.astype(float) @ b.astype(float) + out.astype(float)).astype("bfloat16")
        assert np.array_equal(result.get(), out)
    assert copies
    with pytest.raises(MemoryError, match="out of memory"):
        es.einsum("ik,lj->ij", *on_card, out=result)  # Its two sums cannot be done without.


@pytest.mark.slow
def test_an_export_has_room_for_padded_rows(copies, emulator, tmp_path):
    problem = make_problem("ik,kj->ij", {"i": 67, "j": 69, "k": 75})
    Export(tmp_path, problem, "float16", False, gpu_named("cuda:sm_80"))
    assert copies
    assert ctypes.CDLL(emulator.build_export(tmp_path)).self_test() == 0
