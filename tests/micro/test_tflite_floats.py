"""Float `.tflite` files are read as TFLite Micro runs them, and then calibrated like any other."""

import numpy as np
import pytest
from support import seeds, shared_file
from tflite_models import Model, reference

import einsmith as es
from einsmith.micro.program.evaluate import in_floats, with_state
from einsmith.micro.program.lowering import lower
from einsmith.models.onnx import read_runnable_onnx
from einsmith.models.onnx.ends import WantedEnds

pytest.importorskip("onnx")

IMAGE = [1, 7, 6, 4]


class FloatModel(Model):
    """Draws the same operators with real numbers. `stored` is the type of its weights."""

    stored = "FLOAT32"

    def tensor(self, shape, scale=None, zero_point=0, kind="INT8", values=None, axis=0):
        if scale is None and kind != "INT8":
            return super().tensor(shape, kind=kind, values=values)
        if values is not None:
            if self.stored == "INT8" and kind == "INT8" and len(shape) > 1:
                return super().tensor(shape, scale, 0, kind, values, axis)
            along = [-1 if at == axis else 1 for at in range(len(shape))]
            values = (np.clip(values, -4000, 4000) * np.reshape(scale, along)).astype("f2")
            if self.stored == "FLOAT16":
                halves = super().tensor(shape, kind="FLOAT16", values=values)
                return self.node("DEQUANTIZE", [halves], self.tensor(shape))
        return super().tensor(shape, kind="FLOAT32", values=values)

    def numbers(self, x):
        return 0.05, 0

    def matrix(self, shape, scale, kind="INT8"):
        return self.tensor(shape, scale / 50, values=self.rng.integers(-99, 99, shape))

    def op(self, kind, inputs, shape=IMAGE, table=None, **options):
        given = [x if isinstance(x, int) else self.indices(x) for x in inputs]
        return self.node(kind, given, self.tensor(shape), table, **options)

    def weights(self, *shape):
        return self.tensor(shape, 0.01, values=self.rng.integers(-99, 99, shape))


def as_read(path, rows):
    program = lower(read_runnable_onnx(path, False, []).graph)
    return in_floats(program, with_state(program, rows))


def rows_for(shape, count=3):
    return np.random.default_rng(0).normal(size=(count, np.prod(shape))).astype("f")


def resize(kind, table):
    def add(m, x):
        options = m.pick({}, {"alignCorners": True}, {"halfPixelCenters": kind.endswith("LINEAR")})
        return m.op(kind, [x, [14, 9]], [1, 14, 9, 4], table, **options)

    return add


def transposed(m, x):
    is_valid = m.pick(0, 1)
    shape = [1, 14 + is_valid, 12, 3]
    options = {"padding": is_valid, "strideH": 2, "strideW": 2}
    inputs = [shape, m.weights(3, 3, 2, 4), x, m.weights(3)]
    return m.op("TRANSPOSE_CONV", inputs, shape, "TransposeConv", **options)


def dilated(m, x):
    x = m.op("SPACE_TO_BATCH_ND", [x, [2, 2], [[2, 3], [2, 2]]], [4, 6, 5, 4])
    options = {"padding": 1, "strideH": 1, "strideW": 1}
    x = m.op("CONV_2D", [x, m.weights(2, 3, 3, 4), m.weights(2)], [4, 4, 3, 2], "Conv2D", **options)
    return m.op("BATCH_TO_SPACE_ND", [x, [2, 2], [[0, 1], [0, 0]]], [1, 7, 6, 2])


def halves(m, x):
    parts = [m.tensor([1, 7, 3, 4]) for _ in range(2)]
    m.node("SPLIT", [m.indices(2), x], parts[0], "Split", numSplits=2)
    m.operators[-1].outputs = parts
    return m.op("PACK", parts[::-1], [1, 2, 7, 3, 4], "Pack", valuesCount=2, axis=1)


def function(m, x):
    kinds = "LOGISTIC TANH RELU RELU6 LEAKY_RELU HARD_SWISH SOFTMAX ELU ABS NEG SQUARE EXP"
    for kind in m.rng.choice([*kinds.split(), "L2_NORMALIZATION"], 2):
        table = {"LEAKY_RELU": "LeakyRelu", "SOFTMAX": "Softmax", "L2_NORMALIZATION": "L2Norm"}
        x = m.op(str(kind), [x], IMAGE, table.get(kind), alpha=0.2, beta=0.7)
    return x


DRAWN = "convolution depthwise dense pool reduce pad concatenation slice transpose"
OPERATORS = {x: getattr(FloatModel, x) for x in DRAWN.split()} | {
    "function": function,
    "sub": lambda m, x: m.op("SUB", [m.weights(4), x], IMAGE, "Sub", **m.activation()),
    "prelu": lambda m, x: m.op("PRELU", [x, m.weights(1, 1, 4)]),
    "squared": lambda m, x: m.op("SQUARED_DIFFERENCE", [x, m.weights(6, 1)]),
    "nearest": resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "bilinear": resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "transposed": transposed,
    "dilated": dilated,
    "halves": halves,
    "blocks": lambda m, x: m.op("DEPTH_TO_SPACE", [x], [1, 14, 12, 1], "DepthToSpace", blockSize=2),
    "mirror": lambda m, x: m.op(
        "MIRROR_PAD",
        [x, [[0, 0], [1, 0], [1, 1], [0, 0]]],
        [1, 8, 8, 4],
        "MirrorPad",
        mode=m.pick(0, 1),
    ),
    "matmul": lambda m, x: m.op("BATCH_MATMUL", [x, x], [1, 7, 6, 6], "BatchMatMul", adjY=True),
}


@pytest.mark.parametrize("kind", OPERATORS)
@seeds(1, 8)
def test_each_operator(kind, seed, tmp_path):
    model = FloatModel(seed)
    first, rows = model.tensor(IMAGE), rows_for(IMAGE)
    path = model.save(tmp_path / "m.tflite", first, OPERATORS[kind](model, first))
    np.testing.assert_allclose(as_read(path, rows), reference(path, rows), rtol=1e-4, atol=1e-5)


def with_memory(path, name, seed):
    model, shape = FloatModel(seed), {"lstm": [2, 3, 7], "svdf": [2, 9]}.get(name, IMAGE)
    first = model.tensor(shape)
    return model.save(path, first, getattr(model, name)(first)), rows_for(shape, 12)


@pytest.mark.parametrize("name", ["lstm", "svdf", "stream"])
@seeds(2, 16)
def test_state_lasts_between_calls(name, seed, tmp_path):
    path, rows = with_memory(tmp_path / "m.tflite", name, seed)
    np.testing.assert_allclose(as_read(path, rows), reference(path, rows), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "svdf", "stream"])
@pytest.mark.parametrize("seed", range(4))
def test_state_is_calibrated(name, seed, tmp_path):
    path, rows = with_memory(tmp_path / "m.tflite", name, seed)
    model = es.quantize(path, calibrate=rows, in_place=seed % 2)
    expected = reference(path, rows)
    assert abs(model(rows) - expected).max() < 0.01 * abs(expected).max()
    assert "model_reset" in model.source
    assert not any("unchecked" in x or "differs" in x for x in model.report["notes"])


def test_inputs_and_outputs_keep_their_names(tmp_path):
    model = FloatModel()
    x, total = model.tensor([1, 3]), model.tensor([1, 3])
    results = [model.op(kind, [x, total], [1, 3]) for kind in ("MAXIMUM", "ADD")]
    for index, name in zip([x, total, *results], ["x", "total", "y", "sum"], strict=True):
        model.tensors[index].name = name
    path = model.save(tmp_path / "m.tflite", [x, total], results)
    found = read_runnable_onnx(path, False, [], WantedEnds(state={"total": "sum"}))
    assert ([x.name for x in found.graph.inputs], found.output_names) == (["x"], ["y"])


def classifier(path, stored):
    model = FloatModel(3)
    model.stored, first = stored, model.tensor(IMAGE)
    x = model.dense(model.depthwise(model.convolution(first, 8)), 5)
    return model.save(path, first, x)


@pytest.mark.parametrize("stored", ["INT8", pytest.param("FLOAT16", marks=pytest.mark.slow)])
def test_narrow_weights_are_calibrated_as_floats(stored, tmp_path):
    rows = rows_for(IMAGE, 60)
    expected = reference(classifier(tmp_path / "float.tflite", "FLOAT32"), rows)
    with pytest.raises(ValueError, match="pass --calibrate"):
        es.quantize(path := classifier(tmp_path / "m.tflite", stored))
    model = es.quantize(path, calibrate=rows)
    assert abs(model(rows) - expected).max() < 0.01 * expected.std()
    assert not model.report["notes"]


def test_every_obstacle_is_listed(tmp_path):
    model = FloatModel()
    first = model.tensor(IMAGE)
    path = model.save(tmp_path / "m.tflite", first, model.op("SIN", [model.op("FLOOR", [first])]))
    with pytest.raises(ValueError, match=r"(?s)2 nodes.*node 0, FLOOR.*node 1, SIN"):
        es.quantize(path, calibrate=rows_for(IMAGE))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("magic_wand", 384), ("mnist_resnet", 784)])
def test_public_models(name, size):
    path, rows = shared_file(f"fixedpoint/zoo/{name}_float.tflite"), rows_for([size], 100)
    rows = rows.cumsum(axis=1) * 30 if name == "magic_wand" else (rows > 1).astype("f")
    expected, model = reference(path, rows), es.quantize(path, calibrate=rows)
    assert abs(model(rows) - expected).max() < 0.01
