"""`precision="fast"`: Winograd's method, the FFT, and three real products for a complex one."""

import gc
import tracemalloc
from math import inf

import numpy as np
import pytest
from layers import all_passes, channels_last

import einsmith as es
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.presets import read_problem
from einsmith.planning import fast, fft_tiles
from einsmith.planning.planner import make_plan
from einsmith.planning.target import DEFAULT
from einsmith.reports.explanation.plans import explain
from einsmith.runtime import plan_cache
from einsmith.runtime.convolutions import run_pass
from einsmith.runtime.cpu.fft import FftStep
from einsmith.runtime.targets import this_cpu
from einsmith.targets.cpu.target import CpuTarget
from einsmith.targets.cpu.winograd import choose

FAST = DEFAULT.with_precision("FAST")
LAYER = "y[n,m,p,q] = sum(x[n,c,p+r-1,q+s-1] * w[m,c,r,s])"
FIR = "y[g,t] = sum(x[g,t-k] * w[g,k])"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def force(monkeypatch):
    """Makes small problems take a method, with any of its candidates. Lists the choices made."""
    rng, taken = np.random.default_rng(0), []

    def any_of(candidates):
        listed = list(candidates)
        taken.extend(listed[:1])
        return listed[rng.integers(len(listed))] if listed else None

    def use(method):
        def winograd(self, view, constants):
            found = choose.candidates(view, self.machine, self.threads, constants)
            wanted = (x for x in found if x.constant_bytes or not any(constants))
            return any_of(wanted) if method == "winograd" else None

        options = fft_tiles._Model.options
        monkeypatch.setattr(fast, "_WORTH_ROUNDING", inf)
        monkeypatch.setattr(fast, "_FEWEST_PRODUCTS", 0)
        monkeypatch.setattr(CpuTarget, "winograd", winograd)
        monkeypatch.setattr(choose, "_TILINGS_TRIED", None)
        monkeypatch.setattr(choose, "_ROW_BLOCKS", (5, 48))
        monkeypatch.setattr(choose, "_K_BLOCKS", (9, 64))
        monkeypatch.setattr(
            fft_tiles._Model,
            "options",
            lambda self: filter(None, [any_of(options(self))] if method == "fft" else []),
        )
        plan_cache.clear()
        return taken

    yield use
    plan_cache.clear()


def draw(rng, shape, dtype):
    real, imaginary = rng.standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_close(got, expected, note=""):
    """Infinities and NaNs must be where the formula has them, and nowhere else."""
    is_finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(got), is_finite), note
    if got.dtype.kind != "c":
        assert np.array_equal(got[~is_finite], expected[~is_finite], equal_nan=True), note
    epsilon = np.finfo(got.dtype).eps
    allowed = (epsilon if got.dtype == "float16" else 400 * epsilon) * abs(expected[is_finite])
    error = abs(got[is_finite] - expected[is_finite])
    assert error.max(initial=0) <= allowed.max(initial=100 * epsilon), note


def random_layer(rng, method):
    rank = int(rng.choice([1, 2, 2, 3]))
    if method == "winograd":
        window = rng.choice([1, 2, 3, 3, 3, 3, 5], rank)
        stride, channels = np.ones(rank, int), [1, 3, 8, 17, 40][: 7 - rank]
    else:
        window = rng.choice([[9, 31, 200], [3, 8, 17], [2, 3, 6]][rank - 1], rank)
        stride, channels = rng.choice([1, 1, 1, 2, 3], rank), [1, 1, 2, 5]
    dilation, padding = rng.choice([1, 1, 1, 2, 3], rank), rng.choice([0, 1, 1, 2, 7], (rank, 2))
    padding *= window[:, None] if method == "fft" and rng.random() < 0.3 and rank < 3 else 1
    least = np.maximum(1, (window - 1) * dilation + 1 - padding.sum(1))
    image = least + rng.integers([0, 3000, 40, 10][rank] // (1 + 9 * (rank == 1)) + 1, size=rank)
    if method == "fft" and rank == 1:
        image *= rng.choice([1, 20])
    (c, m), groups = rng.choice(channels, 2).tolist(), int(rng.choice([1, 1, 3]))
    x = (int(rng.choice([1, 3])), c * groups, *image.tolist())
    lists = {"stride": stride, "padding": padding, "dilation": dilation}
    options = {name: x.tolist() for name, x in lists.items()}
    return x, (m * groups, c, *window.tolist()), options | {"groups": groups, "flip": m == 3}


def any_layout(rng, array):
    choice = rng.integers(4)
    if choice == 0 and array.ndim > 1:
        return channels_last(array)
    return np.flip(np.flip(array).copy()) if choice == 1 else array


@pytest.mark.parametrize("method", ["winograd", "fft"])
@pytest.mark.parametrize(
    ("dtype", "count"),
    [("float32", 2), *(slow(x, 60) for x in ("float32", "float64", "complex64", "float16"))],
)
def test_all_passes_of_random_layers(force, set_threads, method, dtype, count):
    rng, taken = np.random.default_rng(count), force(method)
    set_threads(3)
    for number in range(count):
        x_shape, w_shape, options = case = random_layer(rng, method)
        convolution = convolution_of(x_shape, w_shape, **options)
        x, w, y = (draw(rng, convolution.shape(name), dtype) for name in "xwy")
        for spoilt in [(x, w, y)[rng.integers(3)]] * (number % 3 == 2):
            spoilt.flat[rng.integers(spoilt.size)] = rng.choice([np.nan, np.inf])
        with np.errstate(invalid="ignore"):
            expected = all_passes(x, w, y, **options)
        x, w, y = (any_layout(rng, array) for array in (x, w, y))
        for which, pair, wanted in zip(Pass, [(x, w), (y, w), (y, x)], expected, strict=True):
            got = run_pass(which, convolution, *pair, precision="fast")
            assert_close(got, wanted, (number, which, case))
    assert len(taken) >= 2 * count


@pytest.mark.parametrize("dtype", ["complex64", slow("complex128")])
def test_three_real_products(force, dtype):
    rng, taken = np.random.default_rng(1), force("winograd")
    sizes = dict(zip("abcdef", (3, 19, 5, 33, 2, 11), strict=True))
    for number, text in enumerate(
        ["bd,df->bf", "db,fd->fb", "abcd,dfca->fab", "ebdc,afde->cafb"] * 3
    ):
        a, b, old = (
            any_layout(rng, draw(rng, [sizes[x] for x in labels], dtype))
            for labels in text.replace("->", ",").split(",")
        )
        a.flat[7] = [1, 1, np.inf][number % 3]
        conjugates = rng.random(2) < 0.5
        pair = [
            (x.conj() if y else x).astype(complex) for x, y in zip((a, b), conjugates, strict=True)
        ]
        with np.errstate(invalid="ignore"):
            expected = (2 - 1j) * np.einsum(text, *pair) + 0.5j * old
        scales = {"alpha": 2 - 1j, "beta": 0.5j, "conj": conjugates.tolist()}
        assert_close(es.contract(text, a, b, out=old, precision="fast", **scales), expected, text)
    assert len(taken) >= 12


@pytest.mark.parametrize("method", ["winograd", "fft"])
def test_a_transform_that_overflows_is_redone(force, method):
    force(method)
    x, w = np.full((1, 8, 20, 20), 2e38, "float32"), np.full((8, 8, 3, 3), 1e-3, "float32")
    assert_close(es.conv(x, w, precision="fast"), np.full((1, 8, 18, 18), 2e38 * 72e-3))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["winograd", "fft"])
def test_epilogues_constants_and_absent_inputs(force, library_kernels, method):
    force(method)
    rng, sizes = (
        np.random.default_rng(2),
        {"n": 2, "c": 11, "m": 19, "p": 13, "q": 10, "r": 3, "s": 3},
    )
    text = LAYER.replace("sum(", "relu(b[m] + z[n,m,p,q] + sum(") + ")"
    shapes = (2, 11, 13, 10), (19,), (2, 19, 13, 10)
    x, b, z = (draw(rng, shape, "float32") for shape in shapes)
    weights = draw(rng, (2, 19, 11, 3, 3), "float32")
    options = {"dtype": "float32", "shapes": {"x": x.shape}, "precision": "fast"}
    kernels = [es.compile(text, sizes, constants={"w": w}, **options) for w in weights]
    assert "Set-up, once" in kernels[0].explain()
    for kernel, w in [*zip(kernels, weights, strict=True)] * 2:
        total, *_ = all_passes(x, w, z, [1, 1], [(1, 1)] * 2, [1, 1], 1, False)
        bias = b[:, None, None]
        assert_close(kernel(x=x, b=b, z=z), np.maximum(total + bias + z, 0))
        assert_close(kernel(x=channels_last(x), b=None, z=z), np.maximum(total + z, 0))
        assert_close(kernel(x=None, b=b, z=z), np.maximum(bias + z, 0))


def test_a_constant_filter_is_transformed_once_and_freed_with_its_kernel(monkeypatch):
    rng, names, run = np.random.default_rng(3), [], FftStep.run
    x, w = draw(rng, (2, 60_000), "float32"), draw(rng, (2, 20_000), "float32")
    monkeypatch.setattr(FftStep, "run", lambda *given: names.extend(given[1]) or run(*given))
    options = {"dtype": "float32", "shapes": {"x": x.shape}, "precision": "fast"}
    kernel = es.compile(FIR, {"g": 2, "t": 60_000, "k": 20_000}, constants={"w": w}, **options)
    tracemalloc.start()
    try:
        first = kernel(x=x)[:, 59_999].copy()
        assert any(name.startswith("w") for name in names)
        names.clear()
        assert (kernel(x=x)[:, 59_999] == first).all()
        assert names
        assert not any(name.startswith("w") for name in names)
        held = tracemalloc.get_traced_memory()[0]
        del kernel
        gc.collect()
        assert held - tracemalloc.get_traced_memory()[0] > w.nbytes
    finally:
        tracemalloc.stop()
    assert np.allclose(first, (x[:, :39_999:-1].astype(float) * w).sum(1), atol=1e-3)


def test_an_error_on_any_thread_reaches_the_caller(monkeypatch, set_threads):
    set_threads(3)
    x, w = np.ones((1, 2_000_000), "float32"), np.ones((1, 1, 1001), "float32")
    run = FftStep.run

    def failing(self, addresses, variables):
        if any(variables.values()):
            raise MemoryError("on purpose")
        run(self, addresses, variables)

    monkeypatch.setattr(FftStep, "run", failing)
    with pytest.raises(MemoryError, match="on purpose"):
        es.conv(x, w, precision="fast")
    monkeypatch.undo()
    assert np.allclose(es.conv(x, w, precision="fast"), 1001)


@pytest.mark.parametrize(
    ("text", "sizes", "dtype", "words"),
    [
        (
            LAYER,
            {"n": 1, "c": 128, "m": 128, "p": 56, "q": 56, "r": 3, "s": 3},
            "float32",
            "Winograd's F(",
        ),
        (LAYER, {"n": 1, "c": 1, "m": 1, "p": 56, "q": 56, "r": 3, "s": 3}, "float32", None),
        (FIR, {"g": 1, "t": 10**6, "k": 4001}, "float32", "irfft("),
        (FIR, {"g": 1, "t": 10**6, "k": 9}, "float32", None),
        ("ik,kj->ij", {"i": 1500, "j": 1500, "k": 1500}, "complex64", "three real products"),
        ("ik,kj->ij", {"i": 1500, "j": 4, "k": 1500}, "complex64", None),
    ],
)
def test_a_method_is_taken_only_on_request_and_where_it_pays(text, sizes, dtype, words):
    workload = read_problem(text, sizes).workload(np.dtype(dtype))
    exact, quick = (make_plan(workload, {}, this_cpu(2), x) for x in (DEFAULT, FAST))
    assert "winograd" not in exact.route
    assert "fft" not in exact.route
    assert words in explain(quick) if words else explain(quick) == explain(exact)


@pytest.mark.slow
def test_an_export_takes_the_direct_method(tmp_path):
    sizes = {"n": 1, "c": 64, "m": 64, "p": 56, "q": 56, "r": 3, "s": 3}
    kernel = es.compile(LAYER, sizes, dtype="float32", precision="fast")
    assert "Winograd" in kernel.explain()
    assert not any("inograd" in path.read_text() for path in kernel.export(tmp_path))


def test_a_hermitian_result_keeps_its_greater_saving():
    a = np.ones((600, 600), "complex64")
    explained = es.explain("ik,jk->ij", a, a, conj=[False, True], precision="fast")
    assert explained.data["steps"][0]["route"] == "symmetric"


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "route"),
    [((9, 16, 60, 60), (16, 16, 3, 3), "winograd"), ((1, 1, 900_001), (1, 1, 1001), "fft")],
)
def test_a_filters_gradient_is_summed_in_parts(set_threads, x_shape, w_shape, route):
    rng, convolution = np.random.default_rng(4), convolution_of(x_shape, w_shape)
    x, y = (draw(rng, convolution.shape(name), "float32") for name in "xy")
    set_threads(8)
    plan = make_plan(convolution.workload(Pass.FILTER_GRAD, x.dtype), {}, this_cpu(), FAST)
    assert route in plan.route
    assert "parts" in str(plan.steps[-1].statement)
    got = run_pass(Pass.FILTER_GRAD, convolution, y, x, precision="fast")
    assert_close(got, run_pass(Pass.FILTER_GRAD, convolution, y, x))
