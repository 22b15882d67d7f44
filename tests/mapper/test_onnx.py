"""The ONNX reader, against ONNX Runtime's shapes and values."""

import sys
import tracemalloc

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

from onnx.helper import make_function, make_graph, make_node, make_opsetid  # noqa: E402
from onnx_models import external, make_model, resnet50  # noqa: E402
from support import run_python, seeds, shared_file, small_integers  # noqa: E402

from einsmith.ir import Program  # noqa: E402
from einsmith.ir.evaluate import evaluate  # noqa: E402
from einsmith.models.graph import Contraction, Opaque, walk  # noqa: E402
from einsmith.models.onnx import read_onnx  # noqa: E402

MS = "com.microsoft"
SQUARE = np.ones((4, 4), "f")


@pytest.fixture
def read(tmp_path):
    def read(model, **sizes):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return read_onnx(tmp_path / "model.onnx", sizes)

    return read


def run(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def multiply_adds(graph):
    found = ((node.operator, repeats) for node, repeats in walk(graph))
    return sum(x.multiply_adds * repeats for x, repeats in found if isinstance(x, Contraction))


def reasons(graph):
    opaque = (node.operator for node, _ in walk(graph) if isinstance(node.operator, Opaque))
    return [x.reason for x in opaque if x.reason]


def check_shapes(model, graph):
    """Every tensor that the file names has the shape and type that it gets in a run."""
    named = {name for node in model.graph.node for name in node.output}
    tensors = {x.name: x for node in graph.nodes for x in node.outputs if x.name in named}
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, tensors))
    results = run(model, {x.name: np.ones(x.shape, x.dtype) for x in graph.inputs})
    assert {k: (x.shape, x.dtype) for k, x in tensors.items()} == {
        k: (x.shape, x.dtype) for k, x in results.items()
    }
    assert not reasons(graph)


def value_of(node, arrays):
    product = node.operator
    output = product.statement.output
    seen = {output.tensor: np.zeros(product.shapes[output.tensor], output.dtype)}
    for name, tensor in zip(product.operands, node.inputs, strict=True):
        seen[name] = arrays.get(tensor.name, tensor.values).reshape(product.shapes[name])
    (result,) = evaluate(Program((product.statement,), (output.tensor,)), product.sizes, seen)
    return result.reshape(node.output.shape)


def check_values(read, kind, shapes, parameters="", dtype="f", **attributes):
    rng = np.random.default_rng(0)
    arrays = {name: small_integers(rng, x, dtype) for name, x in zip("ABC", shapes, strict=False)}
    feeds = {name: x for name, x in arrays.items() if name not in parameters}
    node = make_node(kind, list(arrays), ["Y"], **attributes)
    model = make_model([node], feeds, {name: arrays[name] for name in parameters})
    (node,) = read(model).nodes
    np.testing.assert_array_equal(value_of(node, arrays), run(model, feeds)["Y"], strict=True)
    return node


def random_window(rng):
    rank, mode = int(rng.integers(1, 4)), rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "", ""])

    def draw(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    attributes = {"strides": draw(1, 3), "group": int(rng.integers(1, 3))}
    attributes |= {"auto_pad": str(mode)} if mode else {"pads": draw(0, 1, 2 * rank)}
    if "SAME" not in mode:  # ONNX Runtime refuses the two together.
        attributes["dilations"] = draw(1, 2)
    return draw, attributes


@seeds(18, 400)
def test_convolution(read, seed):
    draw, attributes = random_window(np.random.default_rng(seed))
    groups = attributes["group"]
    shapes = [(2, 2 * groups, *draw(5, 7)), (3 * groups, 2, *draw(1, 3)), (3 * groups,)]
    check_values(read, "Conv", shapes[: 2 + seed % 2], **attributes)


@seeds(18, 400)
def test_transposed_convolution(read, seed):
    draw, attributes = random_window(np.random.default_rng(seed))
    groups, strides = attributes["group"], attributes["strides"]
    image, window = draw(3, 4), draw(1, 3)
    if seed % 3 == 0:
        attributes["output_padding"] = [draw(0, step - 1)[0] for step in strides]
    elif seed % 3 == 1 and "pads" in attributes:
        del attributes["pads"]
        axes = zip(image, strides, window, attributes["dilations"], draw(0, 2), strict=True)
        attributes["output_shape"] = [(i - 1) * s + (k - 1) * d + 1 - x for i, s, k, d, x in axes]
    shapes = [(2, 2 * groups, *image), (2 * groups, 3, *window)]
    check_values(read, "ConvTranspose", shapes, **attributes)


@seeds(12, 200)
def test_gemm(read, seed):
    rng = np.random.default_rng(seed)
    flip_a, flip_b = rng.integers(0, 2, 2).tolist()
    bias = [(), (1,), (4,), (2, 1), (1, 4), (2, 4)][seed % 6]
    shapes = [(3, 2) if flip_a else (2, 3), (4, 3) if flip_b else (3, 4), bias]
    alpha, beta = rng.choice([1.0, 0.5, -2.0, 0.0], 2).tolist()
    options = {"transA": flip_a, "transB": flip_b, "alpha": alpha, "beta": beta}
    check_values(read, "Gemm", shapes, rng.choice(["", "A", "BC"]), **options)


@pytest.mark.parametrize(
    ("a", "b", "parameters", "statement"),
    [
        ((2, 3), (3, 4), "", "y[n,m] = sum(x[n,k] * w[k,m])"),
        ((2, 3), (3, 4), "A", "y[m,n] = sum(x[k,n] * w[m,k])"),
        ((5, 2, 3), (3, 4), "B", "y[b,n,m] = sum(x[b,n,k] * w[k,m])"),
        ((5, 1, 3), (3, 1), "B", "y[b,n,m] = sum(x[b,n,k] * w[k,m])"),
        ((5, 1, 2, 3), (6, 3, 4), "", "y[b,h,n,m] = sum(x[b,n,k] * w[h,k,m])"),
        ((3,), (5, 3, 4), "", "y[b,n,m] = sum(x[n,k] * w[b,k,m])"),
        ((2, 3), (3,), "", "y[n,m] = sum(x[n,k] * w[k,m])"),
        ((3,), (3,), "", "y[n,m] = sum(x[n,k] * w[k,m])"),
    ],
)
def test_matmul(read, a, b, parameters, statement):
    assert str(check_values(read, "MatMul", [a, b], parameters).operator.statement) == statement


@pytest.mark.parametrize(
    ("kind", "shapes", "options"),
    [
        ("Einsum", [(2, 3, 4), (2, 5, 4)], {"equation": "bmd, bkd -> bmk"}),
        ("Einsum", [(2, 1, 3, 4), (1, 5, 4, 2)], {"equation": "...ij,...jk"}),
        ("Einsum", [(3, 3), (3, 4), (4, 2)], {"equation": "ii,ij,jk->k", "parameters": "A"}),
        ("MatMulInteger", [(2, 3), (3, 4)], {"dtype": "int8"}),
        ("ConvInteger", [(1, 2, 5, 5), (3, 2, 2, 2)], {"dtype": "uint8"}),
        ("FusedMatMul", [(2, 4, 3), (5, 4)], {"domain": MS, "transA": 1, "transB": 1}),
        (
            "LinearRegressor",
            [(2, 2)],
            {"domain": "ai.onnx.ml", "coefficients": [1.0, 2, 3, 4, 5, 6], "targets": 3},
        ),
    ],
)
def test_other_products(read, kind, shapes, options):
    assert isinstance(check_values(read, kind, shapes, **options).operator, Contraction)


def test_what_is_fused_with_a_product_is_listed(read):
    constants = {"s": np.float32(1), "z": np.uint8(0), "b": np.ones(4, "f")}
    constants |= {"w": np.ones((4, 4, 3, 3), "f"), "wq": np.ones((4, 4, 1, 1), "u1")}
    constants |= {"m": np.ones((4, 3), "u1")}
    nodes = [
        make_node("FusedConv", ["x", "w", "b"], ["a"], domain=MS, activation="Relu"),
        make_node("ConvTranspose", ["a", "w", "b"], ["c"]),
        make_node("QuantizeLinear", [*"csz"], ["d"]),
        make_node("QLinearConv", [*"dsz", "wq", *"szsz"], ["e"]),
        make_node("QLinearAdd", [*"dszeszsz"], ["f"], domain=MS),
        make_node("QLinearConcat", [*"szfszesz"], ["g"], domain=MS, axis=2),
        make_node("QLinearGlobalAveragePool", [*"gszsz"], ["h"], domain=MS, channels_last=0),
        make_node("Flatten", ["h"], ["i"]),
        make_node("QLinearMatMul", [*"iszmszsz"], ["j"]),
        make_node("QGemm", [*"jszmsz"], ["k"], domain=MS, transB=1),
        make_node(
            "LinearClassifier",
            ["k"],
            ["label", "scores"],
            domain="ai.onnx.ml",
            coefficients=[1.0] * 8,
            intercepts=[0.0] * 2,
            classlabels_ints=[3, 7],
        ),
    ]
    model = make_model(nodes, {"x": ("N", 4, 5, 5)}, constants)
    graph = read(model, n=2)
    check_shapes(model, graph)
    assert multiply_adds(graph) == 2 * (2 * 9 * 144 + 25 * 16 + 12 + 12 + 8)
    assert [node.name for node in graph.nodes[:4]] == [
        *("FusedConv_0", "FusedConv_0/epilogue", "ConvTranspose_1", "ConvTranspose_1/bias")
    ]


def test_packed_weights(read):
    node = make_node("MatMulNBits", [*"xws"], ["y"], domain=MS, K=32, N=5, bits=4, block_size=32)
    constants = {"w": np.ones((5, 1, 16), "u1"), "s": np.ones(5, "f")}
    model = make_model([node], {"x": (2, 3, 32)}, constants)
    check_shapes(model, graph := read(model))
    assert multiply_adds(graph) == 2 * 3 * 32 * 5


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(("direction", "ways"), [("forward", 1), ("bidirectional", 2)])
def test_recurrent(read, kind, gates, direction, ways):
    outputs = ["y", "h", "c"][: 2 + (kind == "LSTM")]
    node = make_node(kind, [*"xwr"], outputs, hidden_size=5, direction=direction)
    weights = {"w": np.ones((ways, gates * 5, 3), "f"), "r": np.ones((ways, gates * 5, 5), "f")}
    model = make_model([node], {"x": ("steps", "batch_size", 3)}, weights)
    check_shapes(model, graph := read(model, batch=2, steps=7))
    assert multiply_adds(graph) == 7 * 2 * sum(x.size for x in weights.values())


@pytest.mark.parametrize("is_flat", [False, True])
def test_attention(read, is_flat):
    shapes = {"q": (2, 6, 5, 8), "k": (2, 3, 7, 8), "v": (2, 3, 7, 4)}
    heads = {"q_num_heads": 6, "kv_num_heads": 3} if is_flat else {}
    if is_flat:
        shapes = {name: (b, n, h * d) for name, (b, h, n, d) in shapes.items()}
    shapes |= {"pk": (2, 3, 2, 8), "pv": (2, 3, 2, 4)}
    node = make_node("Attention", [*"qkv", "", "pk", "pv"], ["y", "nk", "nv"], **heads)
    model = make_model([node], shapes, opset=23)
    check_shapes(model, graph := read(model))
    assert multiply_adds(graph) == 2 * 6 * 5 * 9 * (8 + 4)


@pytest.mark.parametrize(
    ("kind", "more", "attributes"),
    [
        ("MaxPool", "", {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
        ("AveragePool", "", {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
        ("LayerNormalization", "s", {}),
        ("SkipLayerNormalization", "xs", {"domain": MS}),
    ],
)
def test_shapes_that_the_schemas_of_an_old_opset_do_not_give(read, kind, more, attributes):
    node = make_node(kind, ["x", *more], ["y"], **attributes)
    model = make_model([node], {"x": (2, 3, 5), "s": (5,)}, opset=13)
    check_shapes(model, read(model))


def test_resnet50(read):
    graph = read(resnet50(), batch=3)
    assert sum(isinstance(node.operator, Contraction) for node in graph.nodes) == 54
    assert round(multiply_adds(graph) / 3e9, 2) == 4.09  # torchvision lists this figure.
    assert graph.outputs[0].shape == (3, 1000)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("kws", 2_656_768), ("resnet8", 12_501_632), ("anomaly", 264_192), ("vww", 7_489_664)],
)
def test_mlperf_tiny(name, expected):
    path = shared_file(f"fixedpoint/mlperf_tiny/{name}.onnx")
    check_shapes(onnx.load(path), graph := read_onnx(path))
    assert multiply_adds(graph) == expected


def flattening():
    nodes = [
        make_node("Shape", ["x"], ["batch"], end=1),
        make_node("Concat", ["batch", "rest"], ["shape"], axis=0),
        make_node("Reshape", ["x", "shape"], ["flat"]),
        make_node("Transpose", ["w"], ["wt"]),
        make_node("MatMul", ["flat", "wt"], ["y"]),
    ]
    return make_model(nodes, {"x": (None, 2, 2)}, {"rest": [-1], "w": SQUARE})


def test_constants_fold_whatever_the_order_and_the_declared_shapes(read):
    model = flattening()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("flat", 1, (1, 4)))
    model.graph.node.reverse()
    graph = read(model, batch=6)
    assert [node.name for node in graph.nodes] == ["Reshape_2", "MatMul_0"]
    check_shapes(model, graph)


@pytest.mark.parametrize(("declared", "expected"), [(("N", 4), 48), ((1, 4), 0), (None, 0)])
def test_an_unknown_operator_has_the_declared_shape_unless_stale(read, declared, expected):
    nodes = [make_node("Mine", ["x"], ["a"], domain="local"), make_node("MatMul", [*"aw"], ["y"])]
    model = make_model(nodes, {"x": ("N", 4)}, {"w": SQUARE})
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, declared))
    graph = read(model, N=3)
    assert multiply_adds(graph) == expected
    why = "no shape is known after node 'Mine_0' (Mine): onnx does not define it"
    assert reasons(graph) == ([] if expected else [why])


def test_a_branch_is_followed_only_if_its_condition_is_constant(read):
    def body(kind):
        output = onnx.helper.make_empty_tensor_value_info("z")
        return make_graph([make_node(kind, [*"xw"], ["z"])], kind, [], [output])

    nodes = [
        make_node("If", ["c"], ["a"], then_branch=body("MatMul"), else_branch=body("Add")),
        make_node("MatMul", [*"aw"], ["y"]),
    ]
    assert multiply_adds(read(make_model(nodes, {"x": (4, 4)}, {"w": SQUARE, "c": True}))) == 128
    graph = read(make_model(nodes, {"x": (4, 4), "c": np.array(True)}, {"w": SQUARE}))
    assert multiply_adds(graph) == 64
    assert reasons(graph) == ["its body holds products, which are left out: 1 MatMul"]


def doubling(depth, innermost="MatMul"):
    def twice(kind):
        domain = "" if kind == "MatMul" else "local"
        return [make_node(kind, [x, "w"], [y], domain=domain) for x, y in ("xa", "ay")]

    kinds = [innermost, *(f"F{at}" for at in range(depth))]
    imports = [make_opsetid("", 20), make_opsetid("local", 1)]
    functions = [
        make_function("local", f"F{at}", [*"xw"], ["y"], twice(kinds[at]), imports)
        for at in range(depth)
    ]
    return make_model(twice(kinds[-1]), {"x": (1, 4)}, {"w": SQUARE}, functions=functions)


def test_functions_are_inlined(read):
    assert multiply_adds(read(doubling(2))) == 8 * 16
    with pytest.raises(ValueError, match="over 1,000,000 nodes"):
        read(doubling(40))
    with pytest.raises(ValueError, match="calls itself"):
        read(doubling(2, "F1"))


def with_inputs(*shapes):
    return make_model([make_node("Relu", ["a"], ["y"])], dict(zip("abc", shapes, strict=False)))


@pytest.mark.parametrize(
    ("shapes", "sizes", "expected"),
    [
        ([("N", 3)], {}, [(1, 3)]),
        ([("s77", 3), (None, 2), (5, 5)], {"Batch": 4}, [(4, 3), (4, 2), (5, 5)]),
        ([(-1, None)], {"n": 2, "a_1": 7}, [(2, 7)]),
        ([(2, 3)], {"batch": 2}, [(2, 3)]),
        ([("M", "K"), ("K", "N")], {"m": 2, "k": 3, "n": 4}, [(2, 3), (3, 4)]),
        ([("B", "past"), ("B", "past + 2*New")], {"past": 0, "new": 3}, [(1, 0), (1, 6)]),
    ],
)
def test_sizes(read, shapes, sizes, expected):
    assert [x.shape for x in read(with_inputs(*shapes), **sizes).inputs] == expected


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        (("N", "length"), {}, r"'length' \(axis 1 of input 'a'\).* length=128"),
        (("N", "length"), {"lenght": 3}, "did you mean 'length'"),
        ((1, 3), {"batch": 2}, "input 'a' fixes its leading axis at 1"),
        (("N", 3), {"batch": 0}, "at least 1"),
        (("N", 3), {"batch": 2, "n": 3}, "two sizes"),
        (("B", 3), {"batch": 2, "b": 3}, "two sizes"),
        (None, {}, "input 'a' has no shape"),
    ],
)
def test_bad_sizes(read, shape, sizes, message):
    with pytest.raises(ValueError, match=f"model.onnx: .*{message}"):
        read(with_inputs(shape), **sizes)


def test_a_batch_fixed_inside_the_model_is_refused(read):
    model = make_model([make_node("Reshape", [*"xs"], ["y"])], {"x": ("N", 2, 2)}, {"s": [1, 4]})
    with pytest.raises(ValueError, match=r"'Reshape_0' reshapes \(3, 2, 2\) to \(1, 4\)"):
        read(model, batch=3)


def test_bad_files(tmp_path):
    path, whole = tmp_path / "bad.onnx", with_inputs((1, 2)).SerializeToString()
    with pytest.raises(ValueError, match=r"cannot read .*bad\.onnx"):
        read_onnx(path)
    cuts = [whole[:length] for length in range(1, whole.index(b"ai.onnx.ml") - 10)]
    for content in [b"", b"version https://git-lfs", bytes(1000), b"\xff" * 99, *cuts]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.onnx is (empty|not an ONNX model)"):
            read_onnx(path)


@pytest.mark.parametrize("location", ["inside", "absent", "../outside", "link"])
def test_external_data_is_read_only_inside_the_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    for path in (folder / "inside", tmp_path / "outside"):
        np.int64(-1).tofile(path)
    (folder / "link").symlink_to(tmp_path / "outside")
    model = flattening()
    model.graph.initializer[0].CopyFrom(external("rest", [1], location, onnx.TensorProto.INT64))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    graph = read_onnx(folder / "model.onnx")
    if location == "inside":
        assert multiply_adds(graph) == 16
    else:
        assert "the elements of 'shape' are not available" in reasons(graph)[0]


def test_weights_in_the_file_are_not_loaded(read, tmp_path):
    weights = {"w": np.ones((1024, 2048), "f")}
    read(make_model([make_node("MatMul", [*"xw"], ["y"])], {"x": (1, 1024)}, weights))
    tracemalloc.start()
    graph = read_onnx(tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert multiply_adds(graph) == 1024 * 2048
    assert peak < 1 << 20


def test_onnx_is_optional(monkeypatch, tmp_path):
    run_python("import sys, einsmith.models.onnx; assert 'onnx' not in sys.modules")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ValueError, match=r"einsmith\[onnx\]"):
        read_onnx(tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorch_exports(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    nn, functional = torch.nn, torch.nn.functional

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 8, 3, stride=2)
            self.up = nn.ConvTranspose2d(8, 16, 2, stride=2)
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.lstm = nn.LSTM(16, 4, batch_first=True, bidirectional=True)
            self.head = nn.Linear(8, 10)

        def forward(self, x):
            x = self.conv(functional.pad(x, (0, 1, 0, 1), mode="reflect"))
            x = functional.max_pool2d(self.up(functional.interpolate(x, scale_factor=2)), 4)
            x = x.view(x.size(0), 16, -1).transpose(1, 2)
            x = self.encoder(x + torch.arange(x.size(1))[None, :, None].expand_as(x))
            return self.head(self.lstm(x)[0][:, -1:].squeeze(1))

    path = tmp_path / "model.onnx"
    axes = {"dynamic_axes": {"x": {0: "rows"}}}
    axes = {"dynamic_shapes": [{0: "rows"}]} if dynamo else axes
    example = (torch.ones(2, 3, 8, 8),)
    torch.onnx.export(Model().eval(), example, path, input_names=["x"], dynamo=dynamo, **axes)
    check_shapes(onnx.load(path), graph := read_onnx(path, {"batch": 5}))
    convolutions = 16 * 8 * 27 + 64 * 8 * 16 * 4
    encoder = 16 * (4 * 16 * 16 + 2 * 16 * 16 + 2 * 16 * 32)
    assert multiply_adds(graph) == 5 * (convolutions + encoder + 16 * 2 * 16 * (16 + 4) + 80)
