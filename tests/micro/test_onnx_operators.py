"""Each ONNX operator that `quantize` takes, against ONNX Runtime, and its C against NumPy."""

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, on_host
from support import seeds

import einsmith as es
from einsmith.micro.program.evaluate import Interpreter, run
from einsmith.micro.program.lowering import lower
from einsmith.models.onnx import read_runnable_onnx

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx_models import in_runtime, make_model  # noqa: E402

from einsmith.micro.checking import FileCheck  # noqa: E402

RNG = np.random.default_rng(0)
LAST = 2**63 - 1


def normal(*shape):
    return (RNG.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype("f")


def step(kind, *inputs, outputs=1, take=0, **attributes):
    """`x` is what the last step gave, `x0` the model's input, and `x1` what the first step gave."""
    return kind, inputs or ("x",), outputs, take, attributes


def saved(folder, shape, steps, opset=20):
    nodes, constants = [], {}
    for at, (kind, inputs, outputs, take, attributes) in enumerate(steps):
        names = []
        for position, x in enumerate(inputs):
            if not isinstance(x, str):
                constants[f"c{at}.{position}"] = np.float32(x) if isinstance(x, float) else x
                x = f"c{at}.{position}"
            names.append(f"x{at}" if x == "x" else x)
        written = [f"x{at + 1}" if n == take else f"unused{at}.{n}" for n in range(outputs)]
        domain, _, kind = kind.rpartition(".")
        domain = domain and "ai.onnx.ml"
        nodes.append(onnx.helper.make_node(kind, names, written, domain=domain, **attributes))
    model = make_model(nodes, {"x0": shape}, constants, [f"x{len(steps)}"], opset)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def recurrent(kind, directions=1, bias=True, state=False, peepholes=False, take=0, **attributes):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * 5
    weights = [normal(directions * gates, n).reshape(directions, gates, n) for n in (3, 5)]
    inputs = ["x", *weights, normal(directions, 2 * gates) if bias else "", ""]
    inputs += [normal(directions, 2, 5) if state else ""] * (2 if kind == "LSTM" else 1)
    inputs += [normal(directions, 15)] * peepholes
    return step(kind, *inputs, outputs=2 + (kind == "LSTM"), take=take, hidden_size=5, **attributes)


IMAGE, ROWS, STEPS = (1, 4, 6, 5), (3, 7), (4, 2, 3)
MIX = step("Conv", "x", normal(4, 4, 1, 1), normal(4))  # After it, the channels are last.
UNARY = "Abs Celu Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid"
REDUCTIONS = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
CASES = {
    **{x: (ROWS, [step(x)]) for x in [*UNARY.split(), "Softplus", "Softsign", "Tanh", "Dropout"]},
    **{x: (IMAGE, [MIX, step(x, "x", [-1, 1], keepdims=0)]) for x in REDUCTIONS.split()},
    **{x: (IMAGE, [MIX, step(x, "x0", "x")]) for x in ("Add", "Sub", "Mul", "Max", "Min", "Mean")},
    **{x: (IMAGE, [MIX, step(x)]) for x in ("GlobalAveragePool", "GlobalMaxPool", "Flatten")},
    **{
        f"Pad {x}": (IMAGE, [MIX, step("Pad", "x", [0, 0, 2, 0, 0, 0, 1, 3], mode=x)])
        for x in ("constant", "edge", "reflect", "wrap")
    },
    "Pad that crops": (ROWS, [step("Pad", "x", [-2, 1], 1.5, [-1])]),
    "Pad into Conv": (
        IMAGE,
        [
            step("Pad", "x", [0, 0, 2, 0, 0, 0, 1, 1]),
            step("Conv", "x", normal(3, 4, 3, 3), pads=[0, 1, 1, 0]),
        ],
    ),
    "Gelu by tanh": (ROWS, [step("Gelu", approximate="tanh")]),
    "PRelu": (IMAGE, [MIX, step("PRelu", "x", normal(4, 1, 1))]),
    "Clip above": (ROWS, [step("Clip", "x", "", 0.5)]),
    "Max of a number": (ROWS, [step("Max", 0.25, "x")]),
    "Div and Pow": (ROWS, [step("Div", "x", 3 + normal(7) / 2), step("Pow", "x", 3.0)]),
    **{
        x: (ROWS, [step("Abs"), step("Add", "x", 0.5), step(x)])
        for x in ("Log", "Reciprocal", "Sqrt")
    },
    "RMS norm": (
        ROWS,
        [
            step("Pow", "x", 2.0),
            step("ReduceMean", "x", [1]),
            step("Pow", "x", -0.5),
            step("Mul", "x0", "x"),
        ],
    ),
    "Div of either sign": (
        ROWS,
        [
            step("Abs"),
            step("Add", "x", 1.0),
            step("Mul", "x", np.float32([[1], [-2], [1]])),
            step("Div", "x0", "x"),
        ],
    ),
    "weight norm": (
        IMAGE,
        [
            step("ReduceL2", FILTERS := normal(2, 4, 2, 2), [1, 2, 3]),
            step("Div", FILTERS, "x"),
            step("Conv", "x0", "x"),
        ],
    ),
    "ReduceProd": (STEPS, [step("ReduceProd", "x", [1])]),
    "Where": (IMAGE, [MIX, step("Less", "x", "x0"), step("Where", "x", "x1", "x0")]),
    "a mask": (
        ROWS,
        [step("Relu"), step("LessOrEqual", "x", 0.0), step("Not"), step("Where", "x", "x0", 0.0)],
    ),
    "Binarizer": (ROWS, [step("ml.Binarizer", threshold=0.0), step("Mul", "x", "x0")]),
    "Tile": (IMAGE, [MIX, step("Tile", "x", [1, 2, 1, 3])]),
    **{
        f"DepthToSpace {x}": ((1, 8, 2, 3), [step("DepthToSpace", blocksize=2, mode=x)])
        for x in ("CRD", "DCR")
    },
    "Resize by repeats": (IMAGE, [MIX, step("Resize", "x", "", np.float32([1, 1, 2, 3]))]),
    "Resize to a size": (IMAGE, [MIX, step("Resize", "x", "", "", [1, 4, 4, 9], mode="linear")]),
    "ConvTranspose": (
        IMAGE,
        [step("ConvTranspose", "x", normal(4, 3, 3, 4), normal(3), strides=[2, 2], pads=[1] * 4)],
    ),
    "broadcast up": (ROWS, [step("Sub", normal(2, 1, 1), "x"), step("Expand", "x", [2, 1, 1, 1])]),
    "batch norm": (
        IMAGE,
        [MIX, step("BatchNormalization", "x", *normal(3, 4), 1 + abs(normal(4)), epsilon=0.1)],
    ),
    "old batch norm": (IMAGE, [step("BatchNormalization", "x", *abs(normal(4, 4)) + 1)], 11),
    "layer norm": (STEPS, [step("LayerNormalization", "x", *normal(2, 2, 3), axis=1, epsilon=0.5)]),
    "instance norm": (IMAGE, [MIX, step("InstanceNormalization", "x", *normal(2, 4))]),
    "softmax of channels": (IMAGE, [MIX, step("Softmax", axis=1)]),
    "long softmax": ((1, 300), [step("Softmax")]),
    "long log softmax": ((1, 300), [step("LogSoftmax")]),
    "log softmax": (ROWS, [step("LogSoftmax", axis=0)]),
    "old softmax": (STEPS, [step("Softmax")], 11),
    "old attributes": (
        STEPS,
        [
            step("Clip", min=-1.0),
            step("Pad", pads=[0, 1, 0, 0, 0, 1], value=2.0),
            step("Slice", starts=[1], ends=[3], axes=[2]),
            step("ReduceMean", axes=[0]),
        ],
        9,
    ),
    "Gemm": (ROWS, [step("Gemm", "x", normal(4, 3), normal(7, 1), transA=1, transB=1, alpha=-2.0)]),
    "Gemm of weights": (ROWS, [step("Gemm", normal(5, 3), "x", normal(7), beta=0.5)]),
    "MatMul of data": (STEPS, [step("Transpose", perm=[0, 2, 1]), step("MatMul", "x0", "x")]),
    "MatMul by a vector": (STEPS, [step("MatMul", "x", normal(3))]),
    "Einsum": (STEPS, [step("Einsum", "x", normal(5, 4, 3), equation="abc,dac->db")]),
    "Conv in 3D": ((1, 2, 3, 4, 3), [step("Conv", "x", normal(3, 2, 2, 2, 2), pads=[1] * 6)]),
    "Conv same": (IMAGE, [step("Conv", "x", normal(2, 4, 2, 4), auto_pad="SAME_LOWER")]),
    "Concat": (IMAGE, [MIX, step("Concat", "x", normal(1, 2, 6, 5), "x0", axis=-3)]),
    "Split": (IMAGE, [MIX, step("Split", "x", [1, 3], outputs=2, take=1, axis=1)]),
    "Slice": (IMAGE, [MIX, step("Slice", "x", [1, -1], [LAST, -LAST], [2, -1], [2, -3])]),
    "Gather": (IMAGE, [MIX, step("Gather", "x", [[5, 3, 1], [1, -1, 0]], axis=2)]),
    "shuffle": (
        IMAGE,
        [
            MIX,
            step("Reshape", "x", [0, 2, -1, 6, 5]),
            step("Transpose", perm=[0, 2, 1, 3, 4]),
            step("Reshape", "x", [1, 4, 6, 5]),
            MIX,
        ],
    ),
    "scaler": (ROWS, [step("ml.Scaler", offset=normal(7), scale=[0.01, 1.0, 30.0, 2, 3, 4, 5])]),
    "L1 norm": (ROWS, [step("ml.Normalizer", norm="L1")]),
    "max norm": (ROWS, [step("Abs"), step("ml.Normalizer", norm="MAX")]),
    "L2 norm": (ROWS, [step("ml.Normalizer", norm="L2")]),
    "regressor": (
        ROWS,
        [step("ml.LinearRegressor", coefficients=normal(14), intercepts=normal(2), targets=2)],
    ),
    "RNN": (STEPS, [recurrent("RNN", activations=["Relu"], state=True)]),
    "GRU": (STEPS, [recurrent("GRU", linear_before_reset=1, take=1)]),
    "GRU reset first": (STEPS, [recurrent("GRU", bias=False, direction="reverse", clip=1.0)]),
    "GRU both ways": (
        STEPS,
        [recurrent("GRU", 2, state=True, direction="bidirectional"), step("Gather", "x", -1)],
    ),
    "LSTM's last step": (STEPS, [recurrent("LSTM"), step("Gather", "x", -1)]),
    "LSTM's first step": (STEPS, [recurrent("LSTM", direction="reverse"), step("Gather", "x", 0)]),
    "LSTM's cells": (STEPS, [recurrent("LSTM", 2, state=True, take=2, direction="bidirectional")]),
    "LSTM with peepholes": (STEPS, [recurrent("LSTM", peepholes=True)]),
    "LSTM coupled": (STEPS, [recurrent("LSTM", input_forget=1)]),
}


def rows_and_answers(path, shape):
    rows = np.random.default_rng(1).normal(size=(40, np.prod(shape))).astype("f")
    return rows, in_runtime(path, rows)


def check_in_floats(path, shape):
    rows, expected = rows_and_answers(path, shape)
    runnable = read_runnable_onnx(path, False, [])
    found = run(Interpreter(np.float64), program := lower(runnable.graph), rows)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    # `onnx.reference` must not find a fault where ONNX Runtime finds none.
    check = FileCheck(runnable, notes := [])
    check.outputs(program, rows[:2].astype(float), found[:2])
    assert (check.fault, notes) == ("", [])


def check_in_c(path, shape, bits, target="generic"):
    rows, expected = rows_and_answers(path, shape)
    model = es.quantize(path, calibrate=rows, bits=bits, target=target)
    error = np.linalg.norm(model(rows) - expected) / np.linalg.norm(expected)
    assert error < {8: 0.08, 16: 0.004}[bits]
    model.export(path.parent)
    inputs = np.vstack([levels_of(model, rows), hostile_inputs(model, RNG, 4)])
    assert np.array_equal(on_host(model, path.parent, inputs), model.run(inputs))


@pytest.mark.parametrize("name", CASES)
def test_its_meaning(name, tmp_path):
    check_in_floats(saved(tmp_path, *CASES[name]), CASES[name][0])


QUICK = {("long log softmax", 16), ("Div of either sign", 8)}


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        pytest.param(x, bits, marks=[] if (x, bits) in QUICK else pytest.mark.slow)
        for x in CASES
        for bits in (8, 16)
    ],
)
def test_its_c(name, bits, tmp_path):
    target = "avr" if bits == 8 else "generic"
    check_in_c(saved(tmp_path, *CASES[name]), CASES[name][0], bits, target)


def random_windows(rng):
    """Convolutions and pools in one or two dimensions, with every option."""
    rank, steps = rng.integers(1, 3), []
    shape = (1, channels := int(rng.choice([1, 2, 4])), *rng.integers(9, 13, rank).tolist())
    image = np.array(shape[2:])
    for kind in rng.choice(["Conv", "Conv", "MaxPool", "AveragePool"], 3):
        window = rng.integers(1, np.minimum(4, (image + 3) // 2))
        strides, dilations = rng.integers(1, 3, (2, rank))
        pads = rng.integers(0, window, (2, rank))
        options = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
        if kind == "Conv":
            groups = int(rng.choice([x for x in (1, 2, channels) if channels % x == 0]))
            inputs, channels = channels // groups, groups * int(rng.integers(1, 4))
            w = rng.normal(size=(channels, inputs, *window)) / np.sqrt(inputs * window.prod())
            bias = rng.uniform(0, 1, channels)
            steps.append(step(kind, "x", w.astype("f"), bias.astype("f"), group=groups, **options))
            steps += [step("Relu")] * rng.integers(2)
        else:
            options |= {"count_include_pad": rng.integers(2)} if kind == "AveragePool" else {}
            steps.append(step(kind, kernel_shape=window, ceil_mode=rng.integers(2), **options))
        image = (image + pads.sum(axis=0) - (window - 1) * dilations - 1) // strides + 1
    return shape, steps


@seeds(10, 300)
def test_random_windows(seed, tmp_path):
    shape, steps = random_windows(np.random.default_rng(seed))
    check_in_floats(saved(tmp_path, shape, steps), shape)


@seeds(0, 60)
def test_the_c_of_random_windows(seed, tmp_path):
    shape, steps = random_windows(np.random.default_rng(seed))
    check_in_c(saved(tmp_path, shape, steps), shape, (8, 16)[seed % 2])


@seeds(6, 150)
def test_random_transposed_convolutions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    rank, groups, inputs, filters = rng.integers(1, [4, 3, 3, 3]).tolist()
    window, strides, dilations = rng.integers(1, [[5], [4], [3]], (3, rank))
    options = {"strides": strides, "dilations": dilations, "group": groups}
    options |= {"pads": rng.integers(0, 2, 2 * rank), "output_padding": rng.integers(strides)}
    w, bias = normal(groups * inputs, filters, *window), normal(groups * filters)
    shape = (1, groups * inputs, *rng.integers(3, 5, rank).tolist())
    check_in_floats(saved(tmp_path, shape, [step("ConvTranspose", "x", w, bias, **options)]), shape)


ORIGINS = [
    "half_pixel",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "half_pixel_symmetric",
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@seeds(8, 600)
def test_random_resizes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    options = {
        "mode": rng.choice(["nearest", "nearest", "linear"]),
        "nearest_mode": rng.choice(ROUNDINGS),
        "coordinate_transformation_mode": rng.choice(ORIGINS),
    }
    shape, sizes = (1, 2, *rng.integers(3, [40, 12]).tolist()), rng.integers(5, 40, 2)
    scales = np.float32([1, 1, *(sizes / 10 if seed % 8 else sizes // 5)])
    ratio = {"keep_aspect_ratio_policy": rng.choice(["not_larger", "not_smaller"]), "axes": [2, 3]}
    resize, opset = [
        (step("Resize", "x", "", scales, **options), 20),
        (step("Resize", "x", "", "", [1, 2, *sizes - 4], **options), 20),
        (step("Resize", "x", "", "", sizes + 8, **options, **ratio), 20),
        (step("Resize", "x", scales, mode=options["mode"]), 10),
    ][seed % 4]
    check_in_floats(saved(tmp_path, shape, [resize], opset), shape)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("origin", [*ORIGINS, "tf_half_pixel_for_nn"])
def test_the_nearest_pixel_where_rounding_decides(origin, rounding, tmp_path):
    options = {"coordinate_transformation_mode": origin, "nearest_mode": rounding}
    opset = 11 if origin.startswith("tf") else 20
    unused = np.float32([])
    steps = [
        step("Resize", "x", unused, unused, [18, 10, 10, 10], **options),
        step("Resize", "x", unused, np.float32([1, 1.2, 0.6, 0.7]), **options),
    ]
    path = saved(tmp_path, (14, 10, 10, 10), steps, opset)
    row = np.arange(14_000.0)[None]
    found = run(Interpreter(np.float64), lower(read_runnable_onnx(path, False, []).graph), row)
    assert np.array_equal(found, in_runtime(path, row))


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize("name", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT4E2M1"])
def test_a_cast_that_would_change_the_values_is_refused(name, like, tmp_path):
    to = getattr(onnx.TensorProto, name)
    example = np.zeros(1, onnx.helper.tensor_dtype_to_np_dtype(to))
    narrowing = step("CastLike", "x", example) if like else step("Cast", to=to)
    path = saved(tmp_path, ROWS, [narrowing, step("Cast", to=onnx.TensorProto.FLOAT)], 23)
    with pytest.raises(ValueError, match=f"a cast to {name.lower()} changes its values"):
        es.quantize(path, calibrate=normal(5, 21))


def test_calibration_rows_outside_a_functions_domain(tmp_path):
    with pytest.raises(ValueError, match=r"calibration rows, \w+ is not a number"):
        es.quantize(saved(tmp_path, ROWS, [step("Sqrt")]), calibrate=normal(5, 21))


LINEAR = {"coefficients": normal(21), "intercepts": normal(3), "classlabels_ints": [9, -4, 700]}
LONE = {"coefficients": normal(7), "intercepts": [0.1], "classlabels_ints": [3, 8]}
LABELS = {
    "ArgMin": [step("ArgMin", axis=1)],
    "the last of equals": [
        step("Clip", "x", -9.0, 0.5),
        step("ArgMax", axis=1, select_last_index=1),
    ],
    "a table": [step("Softmax"), step("ArgMax", axis=-1), step("Gather", np.arange(7) ** 3, "x")],
    "a threshold": [step("MatMul", "x", normal(7, 1)), step("Sigmoid"), step("Less", "x", 0.4)],
    **{
        x: [step("MatMul", "x", normal(7, 1)), step("Relu"), step(x, *operands)]
        for x, operands in (("GreaterOrEqual", (0.0, "x")), ("LessOrEqual", ("x", 0.0)))
    },
    "sigmoids that saturate, as SGDClassifier writes them": [
        step("Mul", "x", -7.0),
        step("Exp"),
        step("Add", "x", 1.0),
        step("Reciprocal"),
        step("ReduceSum", "x", [1]),
        step("Cast", to=onnx.TensorProto.BOOL),
        step("Not"),
        step("Cast", to=onnx.TensorProto.FLOAT),
        step("Add", "x4", "x"),
        step("Add", "x5", "x8"),
        step("Div", "x9", "x"),
        step("ArgMax", axis=1),
    ],
    "three classes": [step("ml.LinearClassifier", outputs=2, post_transform="SOFTMAX", **LINEAR)],
    "one row for two classes": [step("ml.LinearClassifier", outputs=2, **LONE)],
}


@pytest.mark.parametrize("name", LABELS)
def test_labels(name, tmp_path):
    path = saved(tmp_path, (1, 7), LABELS[name])
    rows, expected = rows_and_answers(path, (1, 7))
    model = es.quantize(path, calibrate=rows)
    assert model(rows).tolist() == expected[:, 0].tolist()
    assert model.report["accuracy"]["agreement"] == 100


@pytest.mark.parametrize("take", [0, 1])
def test_a_batch_that_comes_first(take, tmp_path):
    """ONNX Runtime refuses this layout, so it runs the other one between transposes."""
    kind, inputs, outputs, _, options = recurrent("GRU", 2, direction="bidirectional")
    back = step("Transpose", perm=[1, 0, 2] if take else [2, 0, 1, 3])
    steps = [step("Transpose", perm=[1, 0, 2]), (kind, inputs, outputs, take, options), back]
    rows, expected = rows_and_answers(saved(tmp_path, STEPS, steps), STEPS)
    path = saved(tmp_path, STEPS, [(kind, inputs, outputs, take, options | {"layout": 1})])
    found = run(Interpreter(np.float64), lower(read_runnable_onnx(path, False, [])[0]), rows)
    np.testing.assert_allclose(found, expected, atol=1e-4)
