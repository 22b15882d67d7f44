"""ONNX files that are already quantised: each layer is within a level of ONNX Runtime's."""

import numpy as np
import pytest
from firmware import hostile_inputs, on_chip, on_host
from support import invoke, seeds, shared_file

import einsmith as es

onnx = pytest.importorskip("onnx")
quantization = pytest.importorskip("onnxruntime.quantization")

from onnx_models import in_runtime, make_model  # noqa: E402

IMAGE = (1, 4, 7, 6)


class Net:
    def __init__(self, seed):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}

    def __call__(self, kind, *inputs, **attributes):
        """An input is a name, an array, or a tuple, which is the shape of random weights."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, x):
        x = self.rng.normal(0.1, 0.4, x) if isinstance(x, tuple) else np.asarray(x)
        self.constants[name := f"c{len(self.constants)}"] = x.astype("f") if x.dtype == float else x
        return name

    def save(self, path, given=IMAGE):
        model = make_model(self.nodes, {self.nodes[0].input[0]: given}, self.constants)
        path.write_bytes(onnx.shape_inference.infer_shapes(model).SerializeToString())
        return path

    def rounded(self, x, scale, zero_point):
        return self(
            "DequantizeLinear", self("QuantizeLinear", x, scale, zero_point), scale, zero_point
        )


def pool(kind, **more):
    return lambda n: n(kind, "x", kernel_shape=[3, 2], strides=[2, 2], **more)


LAYERS = {
    "conv": lambda n: n("Conv", "x", (5, 4, 3, 2), (5,), pads=[1, 0, 2, 1], strides=[2, 1]),
    "relu conv": lambda n: n("Relu", n("Conv", "x", (8, 4, 3, 3), auto_pad="SAME_LOWER")),
    "depthwise": lambda n: n("Conv", "x", (8, 1, 3, 3), (8,), group=4, dilations=[2, 1]),
    "groups": lambda n: n("Conv", "x", (6, 2, 1, 1), (6,), group=2),
    "conv1d": lambda n: n("Conv", n("Reshape", "x", [1, 8, 21]), (3, 8, 5), (3,), pads=[2, 2]),
    "gemm": lambda n: n("Gemm", n("Flatten", "x"), (9, 168), (9,), transB=1),
    "rows": lambda n: n("MatMul", n("Transpose", "x", perm=[0, 2, 3, 1]), (4, 5)),
    "max": pool("MaxPool", pads=[1, 0, 1, 1], ceil_mode=1),
    "average": pool("AveragePool"),
    "padded average": pool("AveragePool", pads=[1, 1, 1, 0]),
    "counted average": pool("AveragePool", pads=[1, 1, 1, 0], count_include_pad=1),
    "global": lambda n: n("GlobalAveragePool", "x"),
    "mean": lambda n: n("ReduceMean", "x", [2], keepdims=0),
    "add": lambda n: n("Add", "x", n("Slice", "x", [0], [1], [2])),
    "constant add": lambda n: n("Add", (4, 1, 1), "x"),
    "mul": lambda n: n("Mul", "x", (6,)),
    "sub": lambda n: n("Sub", (7, 1), "x"),
    "sigmoid": lambda n: n("Sigmoid", "x"),
    "leaky": lambda n: n("LeakyRelu", "x", alpha=0.2),
    "softmax": lambda n: n("Softmax", "x", axis=1),
    "concat": lambda n: n("Concat", "x", n("Sigmoid", "x"), axis=2),
    "pad": lambda n: n("Pad", "x", [0, 0, 1, 2, 0, 1, 0, 1]),
    "resize": lambda n: n("Resize", "x", "", [1.0, 1, 2, 2]),
}


def residual_net(n):
    a = n("Relu", n("Conv", "x", (8, 4, 3, 3), (8,), pads=[1] * 4))
    b = n("Clip", n("Conv", a, (8, 1, 3, 3), (8,), pads=[1] * 4, group=8), 0.0, 6.0)
    gate = n("Sigmoid", n("Conv", n("GlobalAveragePool", b), (8, 8, 1, 1)))
    x = n("MaxPool", n("Add", a, n("Mul", b, gate)), kernel_shape=[2, 2], strides=[2, 2])
    return n("Gemm", n("Flatten", x), (5, 72), (5,), transB=1)


def quantized(folder, make, seed):
    """Quantises in ONNX Runtime. The seed's bits choose the form, the types and the scales."""
    net = Net(seed)
    net("Add", "input", "input")  # A lone pool would be left in floating point.
    net.nodes[0].output[0] = "x"
    make(net)
    rows = net.rng.normal(0.5, 1.5, (40, *IMAGE)).astype("f")
    feeds = iter({"input": x} for x in rows[:10])

    class Feeder(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    types = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    quantization.quantize_static(
        net.save(folder / "float.onnx"),
        path := folder / "m.onnx",
        Feeder(),
        (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator)[seed % 2],
        per_channel=seed // 2 % 2 == 1,
        activation_type=types[seed // 4 > 0],
        weight_type=types[seed // 4 == 2],
        # Without VNNI, ONNX Runtime's products of uint8 and full int8 saturate.
        reduce_range=seed // 4 == 1 or seed == 11,
    )
    return path, rows.reshape(len(rows), -1)


def levels_apart(model, path, rows):
    return np.rint(abs(model(rows) - in_runtime(path, rows)) / model.report["output"]["scale"])


@pytest.mark.parametrize("kind", LAYERS)
@seeds(1, 12)
def test_each_layer(kind, seed, tmp_path):
    path, rows = quantized(tmp_path, LAYERS[kind], (seed + 5 * list(LAYERS).index(kind)) % 12)
    assert levels_apart(es.quantize(path), path, rows).max() <= 1


@seeds(1, 12)
def test_a_network_on_the_host_and_on_a_chip(seed, tmp_path):
    path, rows = quantized(tmp_path, residual_net, (seed + 7) % 12)
    model = es.quantize(path, target="cortex-m4")
    assert levels_apart(model, path, rows).max() <= 1
    assert not [x for x in model.report["notes"] if "scale" in x]
    model.export(tmp_path / "c")
    inputs = hostile_inputs(model, np.random.default_rng(seed), 2)
    expected = model.run(inputs)
    np.testing.assert_array_equal(on_host(model, tmp_path / "c", inputs), expected)
    np.testing.assert_array_equal(
        on_chip(model, tmp_path / "c", inputs, "cortex-m4").outputs, expected
    )


def test_training_exports_leave_more_in_floating_point(tmp_path):
    """Weights are rounded in the graph, and a batch norm, a ReLU and a pool come before the Q."""
    n, zero = Net(0), np.int8(0)
    x = n("Conv", n.rounded("x", 0.04, zero), n.rounded((6, 4, 3, 3), 0.01, zero), (6,))
    x = n("BatchNormalization", x, (6,), (6,), (6,), np.full(6, 0.7))
    x = n.rounded(n("MaxPool", n("Relu", x), kernel_shape=[2, 2]), 0.03, zero)
    n("Mul", x, n("Sigmoid", x))
    path, rows = n.save(tmp_path / "m.onnx"), n.rng.normal(size=(30, 168))
    apart = levels_apart(es.quantize(path), path, rows)
    assert apart.max() <= 3  # The output's own scale is finer than the last Q's.
    assert apart.mean() < 0.01


@pytest.mark.parametrize("last", ["gemm", pytest.param("relu conv", marks=pytest.mark.slow)])
def test_a_last_product_in_floating_point_gets_16_bits(last, tmp_path):
    n, zero = Net(0), np.int8(0)
    x = n.rounded("x", 0.04, zero)
    if last == "gemm":
        n("Gemm", n("Flatten", x), n.rounded((168, 5), 0.01, zero), (5,))
    else:
        n("Relu", n("Conv", x, n.rounded((6, 4, 3, 3), 0.01, zero), (6,)))
    path, rows = n.save(tmp_path / "m.onnx"), n.rng.normal(size=(30, 168))
    model = es.quantize(path, target="cortex-m4")
    assert model.report["output"]["type"] == "int16_t"
    assert levels_apart(model, path, rows).max() <= 1
    model.export(tmp_path / "c")
    inputs = hostile_inputs(model, n.rng, 2)
    np.testing.assert_array_equal(on_host(model, tmp_path / "c", inputs), model.run(inputs))


@pytest.mark.parametrize("target", ["generic", pytest.param("cortex-m55", marks=pytest.mark.slow)])
def test_an_average_that_ties_goes_to_the_even_level(target, tmp_path):
    net, numbers = Net(0), (np.float32(1), np.int8(0))
    net.rounded(net("AveragePool", net.rounded("x", *numbers), kernel_shape=[2, 2]), *numbers)
    path = net.save(tmp_path / "m.onnx")
    model = es.quantize(path, target=target)
    levels = net.rng.integers(-128, 128, (3, np.prod(IMAGE)), "i1")
    expected = in_runtime(path, levels.astype("f"))
    np.testing.assert_array_equal(model.run(levels), expected)
    model.export(tmp_path)
    if target == "generic":
        np.testing.assert_array_equal(on_host(model, tmp_path, levels), expected)
    else:
        np.testing.assert_array_equal(on_chip(model, tmp_path, levels, target).outputs, expected)


def test_ends_of_integers(tmp_path):
    n, given = Net(0), np.zeros((1, 6), np.uint8)
    weights = n.rng.integers(-60, 60, (6, 3), np.int8)
    n("QLinearMatMul", "x", 0.1, np.uint8(7), weights, 0.01, np.int8(0), 0.2, np.uint8(99))
    path, rows = n.save(tmp_path / "m.onnx", given=given), n.rng.integers(0, 256, (50, 6))
    model = es.quantize(path)
    assert abs(model.run(rows - 128).astype(int) + 128 - in_runtime(path, rows)).max() <= 1
    assert [model.report[x]["zero_point"] for x in ("input", "output")] == [7 - 128, 99 - 128]
    assert sum("uint8" in x for x in model.report["notes"]) == 2


def test_every_obstacle_is_listed(tmp_path):
    n, zero = Net(0), np.int8(0)
    x = n.rounded("x", 0.1, zero)
    n.rounded(n("Add", n("Sin", x), n("Conv", x, (4, 4, 1, 1))), 0.1, zero)
    with pytest.raises(ValueError, match=r"(?s)2 nodes.*Sin.*weights in floating point"):
        es.quantize(n.save(tmp_path / "m.onnx"))


def test_its_scales_are_its_own(tmp_path):
    path, _ = quantized(tmp_path, LAYERS["sigmoid"], 0)
    done = invoke("quantize", path, "--bits", 16, "-o", tmp_path / "c", status=2)
    assert "has its own scales" in done.stderr


@pytest.mark.parametrize(("form", "most"), [("qoperator", 1), ("qdq", 4)])
@pytest.mark.slow
def test_public_keyword_models(form, most):
    """The second has averages that tie, which ONNX Runtime settles by float32's rounding."""
    path = shared_file(f"fixedpoint/zoo/kws_{form}.onnx")
    model = es.quantize(path)
    levels = np.random.default_rng(0).normal(0, 6, (50, 1960)).cumsum(axis=1).round() % 256 - 128
    given = model.report["input"]
    apart = levels_apart(model, path, (levels - given["zero_point"]) * given["scale"])
    assert apart.max() <= most
    assert np.mean(apart <= 1) > 0.95
