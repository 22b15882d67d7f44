"""The public functions on CuPy arrays: meaning, the reported cases, streams, memory and errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import buffer_of, cupy, upload, values
from layers import RandomProgram
from numpy.testing import assert_allclose, assert_array_equal
from support import random_pair, reference, seeds, with_random_strides

import einsmith as es
from einsmith.runtime.gpu import driver

rng = np.random.default_rng(0)


def on_gpu(text, *operands, **options):
    return es.einsum(text, *map(upload, operands), **options).get()


@seeds(1, 20)
def test_random_pairs(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        text, shapes = random_pair(rng, most_work=30_000)
        operands = [with_random_strides(rng, values(rng, shape, "float32")) for shape in shapes]
        assert_array_equal(on_gpu(text, *operands), reference(text, *operands), err_msg=text)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("ac,abc->cb", [(50, 60), (50, 2, 60)]),
        ("qij,qjk->qik", [(5, 20, 20), (5, 20, 20)]),
        ("ij,jk,kl,jk->il", [(30, 30)] * 4),
        ("ijk,bj,bk->bi", [(8, 8, 8), (100, 8), (1, 8)]),
        ("t...i,ti->t...", [(10, 2), (1, 2)]),
        ("abx,bcy->ac", [(9, 10, 11), (10, 12, 3)]),
        ("ijij->", [(5, 5, 5, 5)]),
        ("ij->j", [(3000, 3)]),
        (",", [(), ()]),
        ("i,i", [(70_000,), (70_000,)]),
        ("ij,jk->ik", [(3, 0), (0, 4)]),
        ("ij,jk->ik", [(0, 3), (3, 4)]),
    ],
)
def test_kinds_of_contraction(text, shapes):
    operands = [values(rng, shape, "float32") for shape in shapes]
    assert_array_equal(on_gpu(text, *operands), reference(text, *operands), strict=False)


@pytest.mark.slow
def test_reported_case_14_rank_28():
    text = "abcdefghijklmnopqrstuvwx,egmpfybhdzAiqcBjaCrntoswxuDv->acijkluvwyzABCD"
    a, b = (rng.integers(-1, 2, (2,) * rank, np.int8).astype("f") for rank in (24, 28))
    assert_array_equal(on_gpu(text, a, b), es.einsum(text, a, b))


@pytest.mark.slow
def test_rank_28_with_broadcast_axes():
    text = "abcdefghijklmnopqrstuvwx,egmpfybhdzAiqcBjaCrntoswxuDv->acijkluvwyzABCD"
    a, b = (
        values(rng, [1 if x in "bdfhmoqsxzB" else 2 for x in labels], "float32")
        for labels in text[:53].split(",")
    )
    assert_array_equal(on_gpu(text, a, b), es.einsum(text, a, b))


@pytest.mark.parametrize("shape", [(1024, 3), (300, 64)])
def test_reported_case_20_no_silent_tf32(shape):
    x, identity = rng.normal(500, 20, shape).astype("f"), np.eye(shape[1], dtype="f")
    assert_array_equal(on_gpu("ij,nj->ni", identity, x), x)


def test_tf32_on_request():
    x, identity = rng.normal(500, 20, (600, 128)).astype("f"), np.eye(128, dtype="f")
    lowered = es.tensordot(upload(x), upload(identity), 1, precision="tf32").get()
    assert np.abs(lowered - x).max() <= 0.25
    with pytest.raises(ValueError, match="precision must be None, 'tf32' or 'fast'"):
        on_gpu("ij,jk", x, identity, precision="half")


@pytest.mark.slow
def test_sliding_windows_and_zero_strides():
    signal, weights = values(rng, 400, "float32"), values(rng, (16, 40), "float32")
    for strides in ((4, 4), (0, 4)):
        windows = np.ndarray((361, 40), "f", signal, 0, strides)
        assert_array_equal(on_gpu("pr,mr->mp", windows, weights), weights @ windows.T)


def test_offsets_past_32_bits():
    """Rows of a few elements, 2^30 elements apart."""
    a, b, pitch = values(rng, (3, 40), "float16"), values(rng, (40, 24), "float16"), 2 << 30
    memory = cupy().cuda.alloc(2 * pitch + 4096)
    far, out = (
        cupy().ndarray((3, n), "e", memory + at, (pitch, 2)) for n, at in ((40, 0), (24, 2048))
    )
    es.einsum("ij->ij", upload(a), out=far)
    product = es.einsum("ij,jk->ik", far, upload(b))
    es.einsum("ij->ij", product, out=out)
    assert_array_equal(es.einsum("ij->ij", out, order="C").get(), a @ b)


@pytest.mark.slow
def test_a_sum_longer_than_a_blocks_table(become):
    become(90, multiprocessors=1)
    a, b = values(rng, (2, 3_000_001), "float32")
    assert on_gpu("i,i", a, b) == a.astype(float) @ b


@seeds(0, 12)
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        program = RandomProgram(rng)
        arrays = {name: upload(with_random_strides(rng, x)) for name, x in program.arrays.items()}
        if arrays:
            shapes = {name: array.shape for name, array in arrays.items()}
            result = es.compile(program.text, program.sizes, target="cuda", shapes=shapes)(**arrays)
            assert_allclose(result.get(), program.expected, atol=1e-10, err_msg=program.text)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float16", (130, 136, 70)), ("complex64", (3, 4, 9000))]
)
def test_a_fused_epilogue(dtype, sizes):
    text, (i, j, k) = "y[i,j] += sum(a[i,k] * b[k,j]) * s[j] / 2 - e[j,i] + t[i]", sizes
    shapes = {"y": (i, j), "a": (i, k), "b": (k, j), "s": j, "e": (j, i), "t": (i, 1)}
    y, a, b, s, e, t = x = [values(rng, shape, dtype) for shape in shapes.values()]
    arrays = dict(zip(shapes, map(upload, [*x[:-1], t[:, 0]]), strict=True))
    kernel = es.compile(
        text,
        dict(zip("ijk", sizes, strict=True)),
        dtype=dtype,
        target="cuda",
        constants={"b": arrays.pop("b")},
    )
    assert_array_equal(kernel(**arrays).get(), y + a @ b * s / 2 - e.T + t)


def test_reported_case_24_reversed_input():
    a, b = values(rng, (2, 31), "float64")
    full = es.conv(upload(a[::-1][None]), upload(b[None, None]), padding=30, flip=True)
    assert_array_equal(full.get()[0], np.convolve(a[::-1], b))


@pytest.mark.slow
def test_a_convolution_past_32_bits():
    """Two channels, 2^31 elements apart."""
    x, w, apart = values(rng, (2, 9, 9), "float16"), values(rng, (2, 1, 3, 3), "float16"), 4 << 30
    far = cupy().ndarray(x.shape, "e", cupy().cuda.alloc(apart + 4096), (apart, 18, 2))
    es.einsum("cpq->cpq", upload(x), out=far)
    assert_array_equal(
        es.conv(far, upload(w), padding=1, groups=2).get(), es.conv(x, w, padding=1, groups=2)
    )


def test_types():
    full, mask = np.full((2, 2, 3, 3), 65535, np.uint16), np.ones((3, 3), bool)
    assert_array_equal(
        on_gpu("abij,ij->ab", full, mask, dtype="int64"), np.full((2, 2), 589815), strict=True
    )
    assert_array_equal(
        on_gpu("abij,ij->ab", full, mask), np.full((2, 2), 65527, np.uint16), strict=True
    )
    truths = rng.random((40, 256)) < 0.02
    assert_array_equal(on_gpu("ij,kj->ik", truths, truths), truths @ truths.T, strict=True)
    narrowed = on_gpu("i,i", np.full(9, -2.5), np.ones(9), dtype="int32", casting="unsafe")
    assert_array_equal(narrowed, np.int32(-18), strict=True)


def test_16_bit_floats_are_summed_in_float32():
    ones = np.ones(3000, np.float16)
    assert on_gpu("i,i", ones, ones) == 3000


def test_nan_spreads_only_where_it_should():
    a, b = values(rng, (37, 21), "float64"), values(rng, (21, 45), "float64")
    a[0, 0], b[0, 0], b[0, 1] = np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        assert_array_equal(on_gpu("ik,kj", a, b), reference("ik,kj", a, b))


def test_views_and_orders():
    x = upload(values(rng, (4, 5, 4), "float32"))
    view = es.einsum("iji->ji", x)
    assert (view.data.ptr, view.shape, view.strides) == (x.data.ptr, (5, 4), (16, 84))
    for order, strides in {"C": (80, 20, 4), "F": (4, 16, 64)}.items():
        copy = es.einsum("ijk->kij", x, order=order)
        assert copy.strides == strides
        assert_array_equal(copy.get(), x.get().transpose(2, 0, 1))


def test_out_may_overlap_an_input():
    x = np.arange(36.0).reshape(3, 4, 3).copy()
    part = upload(x[:, 1:])
    assert es.einsum("j,ijk->ijk", upload(np.arange(1.0, 4)), part, out=part) is part
    assert_array_equal(part.get(), x[:, 1:] * [[1], [2], [3]])
    square = upload(x[0, :3].copy())
    es.contract("ij,jk", square, square, alpha=2, beta=-1, out=square)
    assert_array_equal(square.get(), 2 * x[0, :3] @ x[0, :3] - x[0, :3])


def test_a_strided_out_of_a_wider_type():
    out, ones = np.zeros((2, 4))[:, ::2], upload(np.ones((2, 2), "f"))
    memory = cupy().asarray(buffer_of(out))
    es.einsum("ij,jk->ik", ones, ones, out=upload(out, memory))
    assert_array_equal(memory.get().view(float), [2, 0] * 4)


@pytest.mark.parametrize("inner", [0, 5, 2000])
def test_out_is_read_only_if_beta_is_not_zero(inner):
    a, out = upload(np.ones((3, inner))), upload(np.full((3, 3), np.nan))
    assert_array_equal(es.contract("ik,jk", a, a, alpha=2, out=out).get(), 2 * inner)
    assert_array_equal(es.contract("ik,jk", a, a, alpha=3, beta=0.5, out=out).get(), 4 * inner)
    assert_array_equal(es.einsum("ik,jk", a, a, out=out).get(), inner)


def test_a_plan_serves_other_arrays_and_other_alignments():
    kernel = es.compile("ik,kj", {"i": 128, "j": 128, "k": 256}, dtype="bfloat16", target="cuda")
    calls = []
    for offset in (0, 0, 1, 8):
        a = values(rng, 128 * 256 + 8, "bfloat16")[offset:][: 128 * 256].reshape(128, 256)
        b = values(rng, (256, 128), "bfloat16")
        calls.append((upload(a), upload(b), (a.astype("f") @ b.astype("f")).astype(a.dtype)))
    for a, b, expected in calls:
        assert_array_equal(kernel(a, b).get(), expected)
    with pytest.raises(TypeError, match="operand 0 is on cpu, but the kernel's target is cuda"):
        kernel(a.get(), b.get())


def test_results_repeat_bit_for_bit_from_any_thread():
    pairs = [[upload(rng.normal(size=(6, 3000)).astype("f")) for _ in "ab"] for _ in range(4)]
    first = [es.einsum("ik,jk", *pair).get() for pair in pairs]
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda pair: es.einsum("ik,jk", *pair), pairs * 3))
    assert_array_equal([result.get() for result in again], first * 3)


def test_the_callers_stream_and_device(emulator):
    with cupy().cuda.Device(1):
        x = upload(np.ones((9, 9)))
    with cupy().cuda.Stream(non_blocking=True) as stream:
        result = es.einsum("ij,jk", x, x)
    assert (emulator.counter("last_stream"), emulator.counter("last_context")) == (stream.ptr, 2)
    assert result.device.id == 1
    with pytest.raises(TypeError, match="operand 1 is on cuda:0, but operand 0 is on cuda:1"):
        es.einsum("ij,jk", x, upload(np.ones((9, 9))))


def test_only_the_arrays_gpu_gets_a_context(emulator, monkeypatch):
    used, retain = [], driver.api().cuDevicePrimaryCtxRetain
    monkeypatch.setattr(
        driver.api(), "cuDevicePrimaryCtxRetain", lambda gpu: used.append(int(gpu)) or retain(gpu)
    )
    with cupy().cuda.Device(1):
        x = upload(np.ones((9, 9)))
    es.compile("ij,jk", dict.fromkeys("ijk", 9), target="cuda", dynamic=True)(x, x)
    assert used == [1]


@pytest.mark.parametrize(
    ("version", "message"), [(12040, "driver runs CUDA 12, but NVRTC"), (13000, "INVALID_IMAGE")]
)
def test_a_kernel_that_the_driver_cannot_load(version, message, emulator, monkeypatch):
    monkeypatch.setattr(driver, "cubin_for", lambda *_: b"/no such module\0")
    monkeypatch.setattr(driver, "nvrtc_release", lambda: (13, 0))
    monkeypatch.setattr(driver.api(), "cuDriverGetVersion", lambda: (0, version))
    with pytest.raises(RuntimeError, match=message):
        on_gpu("i,i", np.ones(3), np.ones(3))


def test_no_memory_beyond_the_result_and_partial_sums(emulator):
    a, b, long = (upload(np.ones(shape)) for shape in ((24, 20, 16), (16, 8, 20), (4, 20_000)))
    allocated = cupy().allocated_bytes
    allocated.clear()
    es.einsum("abc,cdb->da", a, b)
    assert allocated == [8 * 24 * 8]
    es.einsum("ik,jk", long, long)
    assert allocated[1] == 128 <= allocated[2] / 2
    assert len(allocated) == 3


def test_errors():
    x = upload(np.ones((3, 3)))
    with pytest.raises(TypeError, match="operand 0 is on cpu, but operand 1 is on cuda:0"):
        es.einsum("ij,jk", np.ones((3, 3)), x)
    with pytest.raises(TypeError, match="out is on cpu, but operand 0 is on cuda:0"):
        es.einsum("ij,jk", x, x, out=np.ones((3, 3)))
    with pytest.raises(ValueError, match="index 'j'"):
        es.einsum("ij,jk", x, upload(np.ones((4, 3))))
    with pytest.raises(ValueError, match="out has shape"):
        es.einsum("ij,jk", x, x, out=upload(np.ones((3, 4))))
    with pytest.raises(ValueError, match="needs out="):
        es.contract("ij,jk", x, x, beta=1)
    with pytest.raises(TypeError, match="has no kernel"):
        es.einsum("ij,jk", x, x, dtype=object)
    with pytest.raises(ValueError, match="operand 0 is not aligned"):
        es.einsum("i->", cupy().ndarray((2,), "d", x.data + 4, (8,)))
