"""No kernel reads outside an array, though rows of narrow elements are read in aligned vectors."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest
from arrays import cupy, values
from exports import Export
from test_candidates import skip_without_instruction

import einsmith as es
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.problem import make_problem
from einsmith.runtime.convolutions import run_pass
from einsmith.runtime.targets import gpu_named
from einsmith.targets.gpu import schedule
from einsmith.targets.gpu.target import GpuTarget

# The bytes from a multiple of 16 to an array's start. AddressSanitizer guards 8 at a time there.
STARTS = (0, 2, 8, 14)


@pytest.fixture
def guarded(emulator_if_any):
    """Uploads a contiguous array into memory that ends with it, and poisons what comes before."""

    @contextmanager
    def upload(array, start):
        memory = cupy().asarray(np.frombuffer(b"\xff" * start + array.tobytes(), np.uint8))
        before = ctypes.c_void_p(memory.data.ptr), ctypes.c_size_t(start)
        if emulator_if_any:
            ctypes.CDLL(None)["__asan_poison_memory_region"](*before)
        yield cupy().ndarray(array.shape, array.dtype, memory.data + start, array.strides)
        if emulator_if_any:
            ctypes.CDLL(None)["__asan_unpoison_memory_region"](*before)

    return upload


def always_shift(monkeypatch, family, operands=2):
    """Makes the planner take the best candidate of that family that shifts so many operands."""

    def pick(target, *step, **options):
        for candidate in target.rank(*step, **options)[0]:
            if candidate.family == family and candidate.estimate.k_splits == 1:
                chosen = candidate.schedule()
                copies = [chosen.constants[f"Operand{x}"]["COPY"].member for x in "AB"]
                if copies.count("SHIFTED") >= operands:
                    return chosen
        raise AssertionError("no candidate shifts its operands")

    monkeypatch.setattr(GpuTarget, "schedule", pick)
    monkeypatch.setattr("einsmith.targets.gpu.choose._MOST_GENERIC_BYTES", 0)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "text", "shapes", "is_wide"),
    [
        ("tiled", "ik,kj->ij", [(67, 75), (75, 69)], False),
        slow("tiled", "ik,kj->ij", [(67, 75), (75, 69)], True),
        slow("tiled", "bki,bjk->bij", [(3, 45, 39), (3, 31, 45)], False),
        slow("hopper", "ik,kj->ij", [(67, 75), (75, 69)], False),
        slow("hopper", "bki,bjk->bij", [(2, 135, 71), (2, 63, 135)], False),
    ],
)
def test_a_product(family, text, shapes, is_wide, guarded, become, monkeypatch):
    become(90)
    skip_without_instruction("bfloat16-wgmma" if family == "hopper" else "bfloat16-mma")
    always_shift(monkeypatch, family)
    if is_wide:
        monkeypatch.setattr(schedule, "NARROW_LIMIT", 1)
    a, b = (values(np.random.default_rng(0), shape, "bfloat16") for shape in shapes)
    expected = np.einsum(text, a.astype(float), b.astype(float)).astype(a.dtype)
    for starts in zip(STARTS, reversed(STARTS), strict=True):
        with guarded(a, starts[0]) as x, guarded(b, starts[1]) as y:
            assert np.array_equal(es.einsum(text, x, y).get(), expected)


@pytest.mark.slow
def test_a_product_of_bytes(guarded, become, monkeypatch):
    become(80)
    skip_without_instruction("int8-mma")
    always_shift(monkeypatch, "tiled")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((67, 125), (125, 61)))
    for starts in ((0, 15), (1, 8), (8, 3)):
        with guarded(a, starts[0]) as x, guarded(b, starts[1]) as y:
            assert np.array_equal(es.einsum("ik,kj", x, y, dtype="i").get(), a.astype("i") @ b)


@pytest.mark.slow
def test_a_padded_convolution(guarded, become, monkeypatch):
    """Its first vector starts in the padding, which is before the array."""
    become(80)
    skip_without_instruction("bfloat16-mma")
    always_shift(monkeypatch, "tiled", operands=1)
    rng = np.random.default_rng(0)
    x, w = (values(rng, shape, "bfloat16") for shape in ((1, 7, 5, 23), (24, 7, 3, 3)))
    expected = es.conv(x.astype(float), w.astype(float), padding=1).astype(x.dtype)
    for start in STARTS:
        with guarded(x, start) as image, guarded(w, start) as weights:
            assert np.array_equal(es.conv(image, weights, padding=1).get(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hopper", "tiled"])
def test_a_window_that_slides_along_k(family, guarded, become, monkeypatch):
    """A filter's gradient sums over the positions, whose vectors start and end in the padding."""
    become(90)
    skip_without_instruction("bfloat16-wgmma" if family == "hopper" else "bfloat16-mma")
    always_shift(monkeypatch, family)
    rng, layer = np.random.default_rng(0), convolution_of((2, 7, 5, 23), (40, 7, 3, 3), padding=1)
    x, y = (values(rng, layer.shape(name), "bfloat16") for name in "xy")
    expected = run_pass(Pass.FILTER_GRAD, layer, y.astype(float), x.astype(float)).astype(x.dtype)
    for start in STARTS[1::2]:
        with guarded(x, start) as image, guarded(y, start) as gradient:
            got = run_pass(Pass.FILTER_GRAD, layer, gradient, image).get()
            assert np.array_equal(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", "hip:gfx942"])
def test_an_export(target, emulator, tmp_path, monkeypatch):
    """Its self-test allocates exactly what each array needs."""
    always_shift(monkeypatch, "tiled")
    problem = make_problem("ik,jk->ij", {"i": 131, "j": 133, "k": 139})
    Export(tmp_path, problem, "float16", False, gpu_named(target))
    assert "= Copy::SHIFTED" in (tmp_path / ("f.hip" if "hip" in target else "f.cu")).read_text()
    assert ctypes.CDLL(emulator.build_export(tmp_path)).self_test() == 0
