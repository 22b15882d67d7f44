"""`conv`, `conv_transpose`, their three passes, and `einsmith.shapes`."""

import csv
import tracemalloc

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from layers import all_passes, channels_last, check_all_passes, random_layer
from numpy.testing import assert_allclose, assert_array_equal
from plans import plan_for
from support import run_python, seeds, shared_file, small_integers, with_random_strides

import einsmith as es
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.presets import read_problem
from einsmith.runtime import plan_cache
from einsmith.runtime.convolutions import run_pass
from einsmith.shapes import ConvShape, GemmShape
from einsmith.targets.cpu import target

rng = np.random.default_rng(0)


def parameters():
    for seed in range(8):
        for dtype in ("float32", "float64", "bfloat16", "complex64"):
            yield pytest.param(
                dtype, seed, marks=() if (seed, dtype) == (0, "float32") else pytest.mark.slow
            )


@pytest.mark.parametrize(("dtype", "seed"), list(parameters()))
def test_random_layers(dtype, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    arrangements = [
        np.copy,
        lambda x: channels_last(x) if x.ndim > 1 else x,
        lambda x: with_random_strides(rng, x),
    ]
    for number in range(120):
        monkeypatch.setattr(target, "SLAB_BYTES_PER_THREAD", int(rng.choice([1 << 22, 2000, 500])))
        plan_cache.clear()
        check_all_passes(rng, *random_layer(rng), dtype, arrangements[number % 3])


def cutlass_rows():
    with shared_file("workloads/cutlass_conv.csv").open() as file:
        for row in csv.DictReader(file):
            numbers = {name: int(value) for name, value in row.items() if value.isdigit()}
            per_axis = {
                x: [numbers[f"{x[:3] if x == 'padding' else x}_{axis}"] for axis in "dhw"]
                for x in ("stride", "padding", "dilation")
            }
            w = (numbers["k"], numbers["c"] // numbers["groups"], *(numbers[x] for x in "trs"))
            yield tuple(numbers[x] for x in "ncdhw"), w, per_axis | {"groups": numbers["groups"]}


@pytest.mark.parametrize("every", [27, pytest.param(1, marks=pytest.mark.slow)])
def test_cutlass_sizes_against_pytorch(every):
    torch = pytest.importorskip("torch")
    for x_shape, w_shape, options in list(cutlass_rows())[::every]:
        if every > 1 and convolution_of(x_shape, w_shape, **options).multiply_adds > 2e8:
            continue
        x, w = (
            torch.from_numpy(small_integers(rng, s, float)).requires_grad_()
            for s in (x_shape, w_shape)
        )
        outputs = [conv(x, w, **options) for conv in (es.conv, torch.nn.functional.conv3d)]
        y = torch.from_numpy(small_integers(rng, outputs[0].shape, float))
        ours, theirs = ([output, *torch.autograd.grad(output, (x, w), y)] for output in outputs)
        assert all(map(torch.equal, ours, theirs)), (x_shape, w_shape, options)


@seeds(1, 6)
def test_transposed_against_pytorch(seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    for _ in range(80):
        (batch, _, *image), w_shape, options = random_layer(rng, 30_000)
        options["padding"] = [min(before, 2) for before, _ in options["padding"]]
        limits = np.maximum(options["stride"], options["dilation"])
        options["output_padding"], flip = rng.integers(limits).tolist(), options.pop("flip")
        shapes = [
            (batch, w_shape[0], *image)[rng.random() < 0.2 :],
            w_shape,
            (w_shape[1] * options["groups"],),
        ]
        x, w, bias = (torch.from_numpy(small_integers(rng, shape, "f")) for shape in shapes)
        try:
            theirs = getattr(torch.nn.functional, f"conv_transpose{len(image)}d")
            expected = theirs(x, w.flip(list(range(2, w.ndim))) if flip else w, bias, **options)
        except RuntimeError:
            continue
        if expected.numel():
            assert torch.equal(es.conv_transpose(x, w, bias, **options, flip=flip), expected), (
                shapes,
                options,
            )


@pytest.mark.parametrize(("stride", "window"), [(1, 4), (2, 3), (3, 2)])
def test_same_padding(stride, window):
    x, w = small_integers(rng, (1, 1, 10), "f"), small_integers(rng, (1, 1, window), "f")
    size = -(-10 // stride)
    total = max(0, (size - 1) * stride + window - 10)
    whole = np.correlate(np.pad(x[0, 0], (total // 2, total - total // 2)), w[0, 0])
    assert_array_equal(es.conv(x, w, stride=stride, padding="same")[0, 0], whole[::stride])
    assert_array_equal(es.conv(x, w, padding="valid")[0, 0], np.correlate(x[0, 0], w[0, 0]))
    assert es.conv_transpose(x, w, stride=stride, padding="same").shape == (1, 1, 10 * stride)


def test_the_result_keeps_the_inputs_memory_format():
    x, w = np.ones((2, 6, 5, 5), "f"), np.ones((6, 3, 3, 3), "f")
    for conv in (es.conv, es.conv_transpose):
        assert conv(x, w, groups=2).flags.c_contiguous
        assert np.moveaxis(conv(channels_last(x), w, groups=2), 1, -1).flags.c_contiguous
        assert np.moveaxis(conv(channels_last(x)[0], w, groups=2), 0, -1).flags.c_contiguous


def test_empty_batches_and_channels():
    assert es.conv(np.ones((0, 2, 5), "f"), np.ones((4, 2, 3), "f")).shape == (0, 4, 3)
    result = es.conv(np.ones((1, 0, 5), "f"), np.ones((2, 0, 3), "f"), np.float32([7, 8]))
    assert_array_equal(result, [[[7] * 3, [8] * 3]])


@pytest.mark.parametrize(("stride", "window"), [(2, 4), (256, 1024), (3, 2)])
def test_a_strided_input_gradient_multiplies_no_inserted_zeros(stride, window):
    layer = read_problem(
        "conv", {"c": 8, "m": 8, "p": 500, "r": window, "stride": stride}, "input-grad"
    )
    steps = [x for x in plan_for(layer, "f", threads=1).steps if x.route != "pad"]
    work = sum(step.schedule.view.multiply_adds for step in steps if step.schedule.view.has_b)
    assert work < 1.01 * layer.convolution.multiply_adds
    assert len(steps) <= 3


def test_reported_case_22_depthwise():
    options = {
        "stride": [1, 1],
        "padding": [(1, 1)] * 2,
        "dilation": [1, 1],
        "groups": 4,
        "flip": False,
    }
    check_all_passes(rng, (2, 4, 512, 512), (4, 1, 3, 3), options, "float32", np.copy)


def test_reported_case_24_reversed_input():
    a, b = rng.normal(size=(2, 31))
    full = es.conv(a[::-1][None], b[None, None], padding=30, flip=True)
    assert_allclose(full[0], np.convolve(a[::-1], b), atol=1e-13)


def test_reported_case_25_four_spatial_axes():
    options = {
        "stride": [1] * 4,
        "padding": [(0, 0)] * 4,
        "dilation": [1] * 4,
        "groups": 1,
        "flip": False,
    }
    check_all_passes(rng, (1, 4, 8, 8, 8, 8), (4, 4, 3, 3, 3, 3), options, "float32", np.copy)


def test_no_im2col_buffer():
    done = run_python(
        """
        import tracemalloc, numpy as np, einsmith as es
        x, w = np.ones((2, 16, 600, 600), "f"), np.ones((2, 16, 3, 3), "f")
        es.conv(x, w, padding=1)
        tracemalloc.start()
        result = es.conv(x, w, padding=1)
        print(tracemalloc.get_traced_memory()[1] - result.nbytes)
        """,
        EINSMITH_NUM_THREADS=1,
    )
    assert int(done.stdout) < 4 << 20


def test_without_a_compiler_numpy_answers():
    x, w = small_integers(rng, (2, 4, 9), "f"), small_integers(rng, (6, 2, 3), "f")
    options = {"stride": [2], "padding": [(1, 2)], "dilation": [1], "groups": 2, "flip": False}
    y = es.conv(x, w, **options)
    done = run_python(
        f"""
        import numpy as np, einsmith as es
        x, w = np.float32({x.tolist()}), np.float32({w.tolist()})
        y = es.conv(x, w, **{options})
        back = es.conv_transpose(y, w, x[0, :, 0], **{options}, output_padding=1)
        print([y.tolist(), back.tolist()])
        """,
        EINSMITH_CC="no-such-compiler",
    )
    output, dx, _ = all_passes(x, w, y, **options)
    assert done.stdout.strip() == str([output.tolist(), (dx + x[0, :, :1]).tolist()]).replace(
        "-0.0", "0.0"
    )
    assert done.stderr.count("answers through NumPy") == 1
    assert_array_equal(
        run_pass(Pass.INPUT_GRAD, convolution_of(x.shape, w.shape, **options), y, w), dx
    )


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 6, 9), (4, 2, 3), {"groups": 4}, "groups=4 does not divide the 6 input channels"),
        ((1, 6, 9), (4, 2, 3), {"groups": 3}, "groups=3 does not divide the 4 output channels"),
        ((1, 6, 9), (4, 2, 3), {}, "x has 6 channels, but w .* takes 2"),
        ((1, 2, 4), (4, 2, 3), {"dilation": 3, "padding": 1}, r"spans 7 .* only 6 \(1 \+ 4 \+ 1\)"),
        ((1, 2, 4, 4, 4), (4, 2, 3), {}, "it needs 3 axes"),
        ((1, 2, 9), (4, 2, 3), {"stride": 0}, "stride must be at least 1"),
        ((1, 2, 9), (4, 2, 3), {"stride": 1.0}, "stride must be a whole number"),
        ((1, 2, 9), (4, 2, 3), {"padding": (1, 2)}, "2 entries, for 1 spatial axes"),
        ((1, 2, 9), (4, 2, 3), {"padding": "full"}, "'same' or 'valid'"),
        ((1, 2, 9), (4, 2, 3), {"bias": np.ones(3)}, "result has 4 channels"),
        (
            (1, 2, 9),
            (4, 2, 3),
            {"bias": np.ones(4, "f")},
            "x has dtype float64, but bias has float32",
        ),
    ],
)
def test_errors_give_the_numbers(x, w, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        es.conv(np.ones(x), np.ones(w), **options)


@pytest.mark.parametrize(
    ("h", "r", "pad", "stride", "dilation", "size"),
    [
        (8, 3, 0, 1, 2, 4),
        (33, 3, 2, 1, 2, 33),
        (17, 3, 1, 2, 2, 8),
        (16, 3, 1, 2, 2, 7),
        (1, 1, 0, 1, 3, 1),
    ],
)
def test_output_sizes_with_dilation(h, r, pad, stride, dilation, size):
    assert ConvShape((1, 1, h), (1, 1, r), stride, pad, dilation).output_size == (size,)


def test_shapes():
    shape = ConvShape(
        (1, 8, 8, 32),
        (64, 3, 3, 8),
        padding="same",
        groups=4,
        layout="channels-last",
        mode="convolution",
    )
    assert (shape.output_shape, shape.padding) == ((1, 8, 8, 64), ((1, 1), (1, 1)))
    products = [shape.implicit_gemm(which.value) for which in Pass]
    assert products == [
        GemmShape(64, 16, 72, 4),
        GemmShape(64, 8, 144, 4),
        GemmShape(16, 72, 64, 4),
    ]
    assert {x.multiply_adds for x in (shape, *products)} == {294_912}
    product = GemmShape(2, 3, 10, split_k_slices=3)
    assert product.k_slices() == [range(3), range(3, 6), range(6, 10)]
    assert (product.a.leading_dimension(), product.b.leading_dimension("column-major")) == (10, 10)
    assert (product.c.leading_dimension(), product.c.size) == (3, 6)
    with pytest.raises(ValueError, match="cannot be split into 11"):
        GemmShape(2, 3, 10, split_k_slices=11)


@pytest.mark.parametrize(("channels", "dilation"), [(2048, 18), (2048, 36), (8, 1000), (1, 10**6)])
def test_a_wide_window_with_a_bias_keeps_the_bound_on_memory(channels, dilation, set_threads):
    set_threads(1)
    x, w = np.ones((1, channels, 33, 33), "f"), np.ones((8, channels, 3, 3), "f")
    es.conv(x[:, :1], w[:, :1], np.ones(8, "f"))
    tracemalloc.start()
    y = es.conv(x, w, np.ones(8, "f"), padding=dilation, dilation=dilation)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    taps = np.array([sum(0 <= p + r * dilation < 33 for r in (-1, 0, 1)) for p in range(33)])
    assert (y == 1 + channels * np.outer(taps, taps)).all()
    assert peak < 8 << 20


def test_a_huge_stride():
    y = es.conv_transpose(np.ones((1, 2), "f"), np.ones((1, 1, 3), "f"), stride=10**7)
    assert np.flatnonzero(y).tolist() == [0, 1, 2, 10**7, 10**7 + 1, 10**7 + 2]
    with pytest.raises(MemoryError, match="the result"):
        es.conv_transpose(np.ones((1, 2, 2)), np.ones((1, 1, 3, 3)), stride=10**7)


def test_one_element_whose_only_window_is_in_the_padding():
    one = np.ones((1, 1, 1), "f")
    assert es.conv(one, one, stride=5, padding=1).tolist() == [[[0]]]


def test_a_repeated_call_reads_its_own_arrays():
    rng = np.random.default_rng(0)
    options = {"stride": [1], "padding": [(1, 1)], "dilation": [1], "groups": 1, "flip": False}
    results, expected = [], []
    for arrange, has_bias in [(np.copy, False), (np.copy, True), (channels_last, False)] * 3:
        x, w, bias = (rng.normal(size=shape) for shape in ((2, 3, 9), (4, 3, 3), (4,)))
        results.append(es.conv(arrange(x), w, bias if has_bias else None, **options))
        expected.append(
            all_passes(x, w, np.zeros((2, 4, 9)), **options)[0] + has_bias * bias[:, None]
        )
    assert np.allclose(results, expected)
    with es.profile() as profile:
        es.conv(x, w, **options)
    assert profile.data["calls"] == 1


def test_the_gaps_of_a_stride_are_cleared_in_long_runs_and_not_read():
    sizes = {"c": 8, "m": 8, "h": 9, "w": 9, "r": 1, "s": 1, "stride": 2}
    plan = plan_for(read_problem("conv", sizes, "input-grad"), "float32", threads=1)
    product, rows, columns = plan.steps
    assert [x.tensor for x in product.statement.reads] == ["y", "w"]
    assert (rows.route, columns.route) == ("pad", "pad")
    assert plan.sizes[rows.statement.output.subscripts[-1].index] == 9
