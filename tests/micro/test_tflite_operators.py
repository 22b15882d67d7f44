"""State, int16 and the rarer operators of `.tflite` files, against TFLite Micro itself."""

import contextlib

import numpy as np
import pytest
from firmware import on_chip, on_host
from support import seeds, shared_file
from tflite_models import OTHERS, PRODUCTS, Model, flatbuffers, inputs_for, reference, schema

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.program.evaluate import Interpreter, run_in_turn
from einsmith.models.tflite.flatbuffer import read_file
from einsmith.models.tflite.reader import read_tflite

RARER = ["transposed_convolution", "matrix_product", "comparison", "resize", "split", "stream"]
ONLY_INT8 = ["extreme", "mirror", "blocks", "svdf"]
KINDS = [(x, "INT8") for x in [*RARER, *ONLY_INT8, "lstm"]]
KINDS += [(x, "INT16") for x in [*PRODUCTS, *OTHERS, *RARER, "lstm"]]
SHAPES = {"lstm": [2, 3, 7], "svdf": [2, 9]}


def evaluated(path, rows):
    program = schedule(read_tflite(path, []), CHIPS["generic"], [])
    return run_in_turn(Interpreter(np.int64), program, rows)


def check(path, rows=None):
    rows = inputs_for(path) if rows is None else rows
    expected = reference(path, rows)
    np.testing.assert_array_equal(evaluated(path, rows), expected)
    return expected


def check_c(path, rows=None, **options):
    rows, model = inputs_for(path) if rows is None else rows, es.quantize(path, **options)
    model.export(path.parent)
    np.testing.assert_array_equal(on_host(model, path.parent, rows), check(path, rows))
    return model


def one_operator(path, name, kind, seed):
    model = Model(seed, kind)
    first = model.first(SHAPES.get(name, [1, 4, 6, 5]))
    return model.save(path, first, getattr(model, name)(first))


@pytest.mark.parametrize(("name", "kind"), KINDS)
@seeds(1, 12)
def test_each_operator(name, kind, seed, tmp_path):
    for variant in range(4):
        check(one_operator(tmp_path / "m.tflite", name, kind, 100 * seed + variant))


@pytest.mark.parametrize("kind", ["INT8", "INT16"])
@seeds(1, 24)
def test_all_operators_in_c(kind, seed, tmp_path):
    model, names = Model(seed, kind), [x for x, own in KINDS if own == kind]
    names = names if seed else ["lstm", "stream", "resize", "function"]
    inputs = [model.first(shape) for shape in ([1, 4, 6, 5], *SHAPES.values())]
    sources = dict(zip(SHAPES, inputs[1:], strict=True))
    outputs = [getattr(model, x)(sources.get(x, inputs[0])) for x in names]
    path = model.save(tmp_path / "m.tflite", inputs[: 2 + ("svdf" in names)], outputs)
    target = ("cortex-m4", "generic", "avr")[seed % 3]
    assert check_c(path, target=target, in_place=seed % 2 == 0).report["bits"] == int(kind[3:])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avr", "cortex-m4"])
@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_each_operator_on_a_chip(name, kind, target, tmp_path):
    model = Model(7, kind)
    first = model.first(SHAPES.get(name, [1, 2, 4, 3]))
    path = model.save(tmp_path / "m.tflite", first, getattr(model, name)(first))
    compiled = es.quantize(path, target=target)
    compiled.export(tmp_path)
    rows = inputs_for(path).astype(kind.lower())
    np.testing.assert_array_equal(
        on_chip(compiled, tmp_path, rows, target).outputs, check(path, rows)
    )


@pytest.mark.parametrize(
    ("function", "kind"),
    [(x, "INT8") for x in ("ABS", "ELU", "LOG_SOFTMAX", "L2_NORMALIZATION")]
    + [(x, "INT16") for x in ("ABS", "LOGISTIC", "TANH", "SOFTMAX", "LEAKY_RELU", "RELU6")],
)
@seeds(1, 8)
def test_functions_on_many_levels(function, kind, seed, tmp_path):
    for scale in (2**-4, 2**-3, *np.geomspace(0.002, 0.8, 4) * (1 + seed / 7)):
        model = Model(seed, kind)
        first = model.tensor([64, model.pick(1, 3, 16)], scale / model.gain)
        path = model.save(tmp_path / "m.tflite", first, model.function(first, function))
        rows = inputs_for(path, 4 + 60 * bool(seed))
        check(path, np.vstack([rows, rows // 64]))
    if seed:
        check_c(path, rows)


def test_inverse_roots(tmp_path):
    for scale in np.geomspace(1e-4, 1, 6):
        model = Model()
        first, last = model.tensor([256], scale, -128), model.tensor([256], scale**-0.5 / 300, -128)
        path = model.save(tmp_path / "m.tflite", first, model.node("RSQRT", [first], last))
        check(path, np.arange(-128, 128)[None])


@pytest.mark.parametrize("name", ["convolution", "depthwise", "pool"])
def test_a_batch_of_images(name, tmp_path):
    model = Model(1)
    first = model.first([3, 5, 4, 2])
    check(model.save(tmp_path / "m.tflite", first, getattr(model, name)(first)))


@pytest.mark.parametrize("zero_point", [-128, -7, 127])
def test_dense_weights_with_a_zero_point(zero_point, tmp_path):
    model = Model()
    first = model.first([3, 40])
    weights = model.tensor(
        [50, 40], 2e-4, zero_point, values=model.rng.integers(-128, 128, (50, 40))
    )
    last = model.node(
        "FULLY_CONNECTED", [first, weights, -1], model.first([3, 50]), "FullyConnected"
    )
    path = model.save(tmp_path / "m.tflite", first, last)
    assert len(np.unique(check(path))) > 15
    if zero_point == -7:
        assert check_c(path).report["constant_bytes"] < 50 * (40 + 5)


def test_sums_at_the_edge_of_a_level(tmp_path):
    """They show any rounding of the scales' product."""
    model = Model()
    first, last = model.tensor([1, 1], 0.0053), model.tensor([1, 999], 0.47)
    edges = model.rng.integers(60, 126, 999) + 0.5 + model.rng.uniform(-5e-5, 5e-5, 999)
    bias = model.tensor([999], 0.0053e-5, 0, "INT32", edges * 0.47 / 0.0053e-5)
    inputs = [first, model.tensor([999, 1], 1e-5, values=np.zeros(999)), bias]
    model.node("FULLY_CONNECTED", inputs, last, "FullyConnected")
    check(model.save(tmp_path / "m.tflite", first, last))


def test_weights_of_four_bits_stored_by_offset(tmp_path):
    model = Model()
    first, values = model.first([1, 7]), model.rng.integers(-8, 8, 36)
    weights = model.tensor([5, 7], 0.02, values=values[::2] & 15 | values[1::2] << 4)
    model.tensors[weights].type = schema.TensorType.INT4
    last = model.node(
        "FULLY_CONNECTED", [first, weights, -1], model.first([1, 5]), "FullyConnected"
    )
    expected = check(path := model.save(tmp_path / "m.tflite", first, last))
    buffer = model.buffers[-1]
    content, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 4096, 18
    path.write_bytes(model.save(path, first, last).read_bytes().ljust(4096, b"\0") + content)
    np.testing.assert_array_equal(evaluated(path, inputs_for(path)), expected)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        es.quantize(path)


@pytest.mark.parametrize("name", ["convolution", "depthwise"])
def test_a_model_in_uint8_gives_what_it_would_in_int8(name, tmp_path):
    model = Model(2)
    first = model.first([1, 5, 5, 3])
    last, weights = getattr(model, name)(first), model.tensors[1]
    stored = model.buffers[weights.buffer]
    stored.data = (stored.data.view("i1") // 2).view("u1")
    for each in model.tensors[1:3]:
        each.quantization.scale, each.quantization.zeroPoint = [max(each.quantization.scale)], [0]
    expected = check(path := model.save(tmp_path / "m.tflite", first, last))
    stored.data = stored.data + 100
    for index, shift in ((first, 128), (last, 128), (1, 100)):
        model.tensors[index].type = schema.TensorType.UINT8
        model.tensors[index].quantization.zeroPoint[0] += shift
    found = evaluated(model.save(path, first, last), inputs_for(path))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", ["GATHER", "EMBEDDING_LOOKUP"])
def test_embeddings_stay_in_flash_and_take_any_index(kind, tmp_path):
    model = Model()
    first, table = model.tensor([5], kind="INT32"), model.constant([300, 8])
    inputs = [table, first] if kind == "GATHER" else [first, table]
    last = model.node(kind, inputs, model.like(table, [5, 8]), "Gather" * (kind == "GATHER"))
    path, rows = model.save(tmp_path / "m.tflite", first, last), np.array([[0, 299, 7, 299, 0]])
    compiled = check_c(path, rows)
    assert compiled.report["ram_bytes"] == 0
    assert "5 x int32_t, whole numbers" in str(compiled)
    wild = np.array([[-1, 300, 7, 2**31 - 1, -(2**31)]])
    np.testing.assert_array_equal(on_host(compiled, tmp_path, wild), compiled.run(rows))


def test_an_embedding_of_keras_3_counts_negative_indices_from_the_end(tmp_path):
    model = Model()
    first, table = model.tensor([6], kind="INT32"), model.constant([300, 8])
    test = model.node("LESS", [first, model.indices(0)], model.tensor([6], kind="BOOL"))
    raised = model.node("ADD", [first, model.indices(300)], model.tensor([6], kind="INT32"), "Add")
    chosen = model.node("SELECT_V2", [test, raised, first], model.tensor([6], kind="INT32"))
    last = model.node("GATHER", [table, chosen], model.like(table, [6, 8]), "Gather")
    compiled = es.quantize(model.save(tmp_path / "m.tflite", first, last))
    compiled.export(tmp_path)
    rows = np.array([[0, 299, -1, -300, 2**31 - 1, -(2**31)]])
    stored = model.buffers[model.tensors[table].buffer].data.view(np.int8).reshape(300, 8)
    expected = stored[[0, 299, 299, 0, 299, 0]].reshape(1, -1)
    np.testing.assert_array_equal(compiled.run(rows), expected)
    np.testing.assert_array_equal(on_host(compiled, tmp_path, rows), expected)


def test_moves_in_float32_between_integers(tmp_path):
    """The converter leaves such a SPLIT in the first step of an unrolled LSTM."""
    model = Model()

    def reals(*shape):
        return model.tensor(shape, kind="FLOAT32")

    first = model.levels([2, 6])
    x = model.node("SIN", [model.node("DEQUANTIZE", [first], reals(2, 6))], reals(2, 6))
    x = model.node("TRANSPOSE", [x, model.indices([1, 0])], reals(6, 2))
    parts = [reals(3, 2), reals(3, 2)]
    model.node("SPLIT", [model.indices(0), x], parts, "Split", numSplits=2)
    parts[1] = model.node("RESHAPE", [parts[1], model.indices([6])], reals(6))
    ends = [model.node("QUANTIZE", [x], model.levels(model.shape(x), 0.01)) for x in parts]
    path = model.save(tmp_path / "m.tflite", first, ends)
    rows = inputs_for(path)
    np.testing.assert_array_equal(evaluated(path, rows), reference(path, rows))


def test_the_quantize_after_a_float_obstacle_is_not_listed(tmp_path):
    model = Model()
    first, x, y = model.levels([8]), *(model.tensor([8], kind="FLOAT32") for _ in "xy")
    model.node("CUMSUM", [model.node("DEQUANTIZE", [first], x)], y)
    path = model.save(tmp_path / "m.tflite", first, model.node("QUANTIZE", [y], model.levels([8])))
    with pytest.raises(ValueError, match=r"compiled:\n  node 1, CUMSUM: it works in float32\nconv"):
        es.quantize(path)


def dilated(path, block, is_padded, is_spelt, between=None):
    """Saves a convolution that has a dilation, or that lies between the two moves."""
    model, block = Model(5), np.array(block)
    extents = np.array([9, 11][-len(block) :])
    first = model.tensor([1, *extents, 4], 0.05, 20 * is_padded)
    inputs, scale = model.parameters(first, [6, *[1, 3, 3][len(block) - 1 :][:2], 4], 0)
    outputs = extents - 2 * block * (not is_padded)
    last, options = model.tensor([1, *outputs, 6], scale, 3), {"strideH": 1, "strideW": 1}
    x, shape = first, [1, *outputs]
    if is_spelt:
        spare = -(extents + 2 * block * is_padded) % block
        widths = np.column_stack([block * is_padded, block * is_padded + spare])
        inner = (extents + widths.sum(axis=1)) // block
        x = model.like(first, [block.prod(), *inner, 4])
        model.node("SPACE_TO_BATCH_ND", [first, model.indices(block), model.indices(widths)], x)
        shape, options["padding"] = [block.prod(), *inner - 2], 1
    else:
        options |= {
            "padding": int(not is_padded),
            "dilationHFactor": block[0],
            "dilationWFactor": block[-1],
        }
    lifted = [1] * (2 - len(block))
    inputs[0] = model.reshape(x, [shape[0], *lifted, *model.shape(x)[1:]])
    x = model.node(
        "CONV_2D", inputs, model.like(last, [shape[0], *lifted, *shape[1:], 6]), "Conv2D", **options
    )
    x = model.reshape(x, [*shape, 6])
    x = model.node(between, [x], model.like(x, [*shape, 6])) if between else x
    if not is_spelt:
        return model.save(path, first, x)
    crops = model.indices(np.column_stack([0 * spare, spare]))
    return model.save(
        path, first, model.node("BATCH_TO_SPACE_ND", [x, model.indices(block), crops], last)
    )


@pytest.mark.parametrize("block", [[2, 3], [4]])
@pytest.mark.parametrize("between", [None, "RELU"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_dilation_spelt_as_moves(block, between, is_padded, tmp_path):
    spelt, plain = (dilated(tmp_path / f"{x}.tflite", block, is_padded, x, between) for x in (1, 0))
    np.testing.assert_array_equal(evaluated(spelt, inputs_for(plain)), check(plain))
    nodes = read_tflite(spelt, notes := []).nodes
    assert between or [x.name for x in nodes] == ["CONV_2D"]
    assert len(notes) == is_padded


@pytest.mark.parametrize("name", ["convolution", "depthwise"])
@seeds(1, 12)
def test_a_convolution_reads_past_a_pad(name, seed, tmp_path):
    model = Model(seed)
    first, widths = (
        model.first([1, 6, 5, 4]),
        np.pad(model.rng.integers(0, 2, (2, 2)), [(1, 1), (0, 0)]),
    )
    padded = model.like(first, widths.sum(axis=1) + model.shape(first))
    model.node("PAD", [first, model.indices(widths)], padded)
    path = model.save(
        tmp_path / "m.tflite", first, [getattr(model, name)(padded) for _ in range(4)]
    )
    graph = read_tflite(path, [])
    assert seed or any(x.inputs == graph.inputs for x in graph.nodes if x.name != "PAD")
    check_c(path, target=("cortex-m4", "generic")[seed % 2]) if seed else check(path)


def test_floating_point_between_integers(tmp_path):
    model = Model()
    first, last = model.tensor([256], 0.02, 5), model.tensor([256], 0.01, -3)
    x = model.node("DEQUANTIZE", [first], model.tensor([256], kind="FLOAT32"))
    for kind in ("SIN", "EXP", "NEG"):
        x = model.node(kind, [x], model.tensor([256], kind="FLOAT32"))
    inputs = [model.tensor([1], kind="FLOAT32", values=[1.5]), x]
    x = model.node("ADD", inputs, model.tensor([256], kind="FLOAT32"), "Add")
    path = model.save(tmp_path / "m.tflite", first, model.node("QUANTIZE", [x], last))
    assert len(np.unique(check(path, np.arange(-128, 128)[None]))) > 100


def test_a_float_log_softmax_at_the_end(tmp_path):
    model = Model()
    first = model.tensor([2, 10], 0.5, 21)
    x = model.node("DEQUANTIZE", [first], model.tensor([2, 10], kind="FLOAT32"))
    last = model.node("LOG_SOFTMAX", [x], model.tensor([2, 10], kind="FLOAT32"))
    rows = inputs_for(path := model.save(tmp_path / "m.tflite", first, last))
    np.testing.assert_allclose(evaluated(path, rows) / 2**16, reference(path, rows), atol=3e-5)


def test_conversions_between_widths(tmp_path):
    model = Model()
    first = model.tensor([4, 9], 6e-4, 0, "INT16")
    x = model.node("QUANTIZE", [first], model.tensor([4, 9], 0.06, -9))
    shares = model.node(
        "SOFTMAX", [x], model.tensor([4, 9], 2**-16, -32768, "INT16"), "Softmax", beta=1
    )
    last = model.node("QUANTIZE", [shares], model.tensor([4, 9], 2**-15, 0, "INT32"))
    check_c(model.save(tmp_path / "m.tflite", first, [x, shares, last]))


def test_a_refusal_lists_every_obstacle(tmp_path):
    model = Model()
    first, flags = model.levels([8]), model.tensor([8], kind="BOOL")
    x = model.node("CUMSUM", [model.node("CUMSUM", [first], model.levels([8]))], model.levels([8]))
    last = model.node("TANH", [x], model.tensor([8], 1.0, kind="INT16"))
    with pytest.raises(ValueError, match="cannot be compiled") as caught:
        es.quantize(model.save(tmp_path / "m.tflite", [first, flags], [last, model.levels([1])]))
    assert str(caught.value).splitlines()[1:] == [
        "  input 1: 't1 */' is bool, not int8 or int16",
        "  nodes 0, 1, CUMSUM: this operator is not supported",
        "  node 2, TANH: 't4 */' is int16, not int8",
        "  output 1: nothing writes it",
    ]


@seeds(1, 60)
def test_a_damaged_file_runs_or_is_refused(seed, tmp_path):
    rng, refusals = np.random.default_rng(seed), 0
    for name, kind in rng.permutation(KINDS)[:6]:
        path = one_operator(tmp_path / "m.tflite", name, kind, seed)
        content = np.frombuffer(path.read_bytes(), np.uint8)
        for _ in range(15):
            damaged = content.copy()
            damaged[rng.integers(len(content) // 4, size=2) * 4] = rng.choice(
                [0, 1, 2, 3, 9, 255], 2
            )
            path.write_bytes(damaged.tobytes())
            graph = None
            with contextlib.suppress(ValueError):
                graph = read_tflite(path, [])
            if graph:
                outputs = evaluated(path, inputs_for(path, 2))
                assert outputs.shape[1] == sum(x.size for x in graph.outputs)
            refusals += graph is None
    assert refusals


def test_scores_of_a_model_with_state(tmp_path):
    path = one_operator(tmp_path / "m.tflite", "svdf", "INT8", 1)
    given, levels = read_tflite(path, []).inputs[0], inputs_for(path, 20)
    rows = (levels - given.zero_point) * given.scale
    report = es.quantize(path, test=(rows, reference(path, levels).argmax(axis=1))).report
    apart = np.mean(
        [
            reference(path, [x]).argmax() == y.argmax()
            for x, y in zip(levels, reference(path, levels), strict=True)
        ]
    )
    assert report["accuracy"]["quantized"] == 100
    assert f"with a reset before each, the accuracy is {apart:.2%}" in report["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "wake_word",
        "voice_activity",
        "mnist_lstm",
        "dtln",
        "keyword_svdf",
        "rnnoise",
        "detection",
        "lenet_log_softmax",
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_public_models(name, in_place, tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(shared_file(f"fixedpoint/zoo/{name}.tflite").read_bytes())
    model, rows = (
        es.quantize(path, target="cortex-m4", in_place=in_place),
        inputs_for(path, 3 if name == "detection" else 40),
    )
    model.export(tmp_path)
    found, graph = on_host(model, tmp_path, rows).astype(int), read_tflite(path, [])
    if "float32" in str(model):
        scales, zeros = np.repeat(
            [(x.scale, x.zero_point) for x in graph.outputs], [x.size for x in graph.outputs], 0
        ).T
        found, rows = (
            (found - zeros) * scales,
            (rows - graph.inputs[0].zero_point) * graph.inputs[0].scale,
        )
    np.testing.assert_allclose(
        found + 128 * ("uint8" in str(model)), reference(path, rows), atol=3e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wake_word", "voice_activity"])
def test_the_features_of_public_detectors(name, tmp_path):
    """Their verdict on noise hardly varies, so what each dense layer reads is an output here."""
    stored = shared_file(f"fixedpoint/zoo/{name}.tflite")
    model, builder = schema.ModelT.InitFromPackedBuf(stored.read_bytes()), flatbuffers.Builder()
    dense = (x for x in read_file(stored).operations if x.kind == "FULLY_CONNECTED")
    model.subgraphs[0].outputs = [x.inputs[0] for x in dense]
    builder.Finish(model.Pack(builder), b"TFL3")
    (path := tmp_path / "m.tflite").write_bytes(builder.Output())
    rows = inputs_for(path, 40)
    check_c(path, rows, in_place=True)
    assert len(np.unique(reference(path, rows), axis=0)) > 20
