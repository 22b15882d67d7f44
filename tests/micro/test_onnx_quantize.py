"""What `quantize` makes of an ONNX file as a whole: its inputs, its outputs, and its faults."""

import numpy as np
import pytest
from firmware import levels_of, on_host
from support import invoke

import einsmith as es

onnx = pytest.importorskip("onnx")

from onnx.helper import make_node  # noqa: E402
from onnx_models import external, make_model  # noqa: E402

RNG = np.random.default_rng(0)
W, ROWS = RNG.normal(size=(6, 3)).astype("f"), RNG.normal(size=(50, 6))
PRODUCT = make_node("MatMul", ["x", "w"], ["y"], "product")


@pytest.fixture
def saved(tmp_path):
    def save(nodes=(PRODUCT,), inputs=None, outputs=None, **constants):
        path = tmp_path / "model" / "net.onnx"
        path.parent.mkdir(exist_ok=True)
        model = make_model(nodes, inputs or {"x": ("batch", 6)}, {"w": W} | constants, outputs)
        path.write_bytes(model.SerializeToString())
        return path

    return save


def refusal(path, **options):
    with pytest.raises(ValueError, match=path.name) as caught:
        es.quantize(path, calibrate=ROWS, **options)
    return str(caught.value)


def test_the_command_lists_every_unsupported_node_that_is_needed(saved, tmp_path):
    nodes = [
        make_node("Sin", ["x"], ["a"], "wave"),
        make_node("Pow", ["x", "a"], ["b"], "power"),
        make_node("Cos", ["x"], ["unused"], "spare"),
        make_node("Mystery", ["b"], ["c"], "custom", domain="local"),
        make_node("Relu", ["c"], ["d"], "innocent"),
        make_node("Floor", ["d"], ["e"], "last"),
    ]
    np.save(tmp_path / "rows.npy", ROWS)
    command = ["quantize", saved(nodes), "-o", tmp_path / "out"]
    done = invoke(*command, "--calibrate", tmp_path / "rows.npy", status=2)
    first, *lines = done.stderr.splitlines()
    assert (done.stdout, (tmp_path / "out").exists()) == ("", False)
    assert first.endswith("4 nodes cannot be quantised:")
    assert lines == [
        "  node 'wave' (Sin): einsmith does not have this operator",
        "  node 'power' (Pow): its input 'a' is not a constant",
        "  node 'custom' (Mystery): einsmith does not have this operator",
        "  node 'last' (Floor): einsmith does not have this operator",
    ]


def test_a_file_that_is_cut_anywhere(saved):
    path = saved()
    whole = path.read_bytes()
    # Beyond the graph there are only opsets, of which this model needs the first.
    for length in range(1, whole.index(b"ai.onnx.ml") - 4):
        path.write_bytes(whole[:length])
        assert "is not an ONNX model, or is cut short" in refusal(path)


def test_external_data(saved, tmp_path):
    path = saved(w=external("w", W.shape, "weights.data"))
    data, outside = path.with_name("weights.data"), tmp_path / "outside.data"
    assert "tensor 'w' cannot be read: its external data 'weights.data' is missing" in refusal(path)
    data.write_bytes(W.tobytes()[:-1])
    assert "is cut short: it has 71 bytes, and needs 72" in refusal(path)
    data.write_bytes(W.tobytes())
    assert abs(es.quantize(path, calibrate=ROWS)(ROWS) - ROWS @ W).max() < 0.01

    data.rename(kept := path.with_name("kept.data"))
    for link in (data.symlink_to, data.hardlink_to):
        link(kept)
        assert abs(es.quantize(path, calibrate=ROWS)(ROWS) - ROWS @ W).max() < 0.01
        data.unlink()

    kept.rename(outside)
    data.symlink_to(outside)
    for location in ("weights.data", "../outside.data", str(outside)):
        assert "outside the model's folder" in refusal(saved(w=external("w", W.shape, location)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": {"x": ("batch", "time", 6)}}, "export the model with a size for 'time'"),
        ({"w": np.full((6, 3), np.nan, "f")}, "its constant w is not finite"),
        ({"w": W[:5]}, "node 'product' (MatMul): "),
        ({"w": external("w", (1 << 20, 1 << 20))}, "which is the limit"),
        ({"w": onnx.TensorProto(name="w", dims=(6, 3), data_type=1)}, "'w' cannot be read"),
        ({"nodes": [make_node("Relu", ["w"], ["y"])]}, "does not depend on any input"),
        ({"nodes": [make_node("Cast", ["x"], ["y"], to=6)]}, "a cast to int32 changes its values"),
        ({"nodes": [make_node("ArgMax", ["x"], ["y"])]}, "it gives 6 labels"),
    ],
)
def test_refusals(changes, message, saved):
    assert message in refusal(saved(**changes))


def test_of_several_outputs_the_label_or_else_the_first_is_given(saved):
    nodes = [PRODUCT, make_node("Sin", ["y"], ["z"]), make_node("ArgMax", ["y"], ["label"], axis=1)]
    model = es.quantize(saved(nodes, outputs=["y", "z"]), calibrate=ROWS)
    assert model.report["notes"] == ["the C gives the output 'y'; --all-outputs adds 'z'"]
    model = es.quantize(saved(nodes, outputs=["z", "label"]), calibrate=ROWS)
    assert np.array_equal(model(ROWS), (ROWS @ W).argmax(axis=1))


@pytest.mark.parametrize(("step", "low", "high"), [(1, 0, 255), (0.37, -200, 50), (1 / 16, 0, 16)])
def test_inputs_with_few_levels_lose_nothing_at_8_bits(step, low, high, saved):
    rows = RNG.integers(low, high, (500, 6), endpoint=True) * step
    model = es.quantize(saved(), calibrate=rows, bits=8)
    given = model.report["input"]
    levels = levels_of(model, rows).astype(int) - given["zero_point"]
    np.testing.assert_allclose(levels * given["scale"], rows, atol=1e-9)


def test_an_input_of_bytes_and_names_that_look_like_c(saved, tmp_path):
    names = ["*/ #error\n", "int", "65", "INT8_MAX", "größe??/", "model_run", "arena", "dot8x8"]
    nodes = [make_node("Cast", ["x"], ["0"], to=1)]
    for at, name in enumerate(names):
        nodes.append(make_node("MatMul", [str(at), name], [str(at + 1)], name))
    weights = {name: np.linalg.qr(RNG.normal(size=(6, 6)))[0].astype("f") for name in names}
    path = saved(nodes, {"x": np.zeros((1, 6), np.uint8)}, **weights)
    rows = RNG.integers(0, 256, (50, 6))
    model = es.quantize(path, calibrate=rows, bits=8)
    expected = np.linalg.multi_dot([rows, *weights.values()])
    assert np.linalg.norm(model(rows) - expected) < 0.05 * np.linalg.norm(expected)
    model.export(tmp_path)
    inputs = levels_of(model, rows)
    assert np.array_equal(on_host(model, tmp_path, inputs, flags=[]), model.run(inputs))


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize(
    ("kind", "last", "classes"),
    [("ArgMin", 0, [0, 1, 2]), ("ArgMax", 0, [2, 0, 1]), ("ArgMax", 1, [5, 15, 25])],
)
def test_accuracy_follows_the_models_own_choice(kind, last, classes, scores, saved):
    choice = make_node(kind, ["y"], ["at"], axis=1, select_last_index=last)
    path = saved([PRODUCT, choice, make_node("Gather", ["c", "at"], ["z"])], c=np.array(classes))
    labels = np.take(classes, getattr(np, kind.lower())(ROWS @ W, axis=1))
    kept = labels != min(classes)
    model = es.quantize(path, calibrate=ROWS, test=(ROWS[kept], labels[kept]), scores=scores)
    assert model.report["accuracy"]["float"] == model.report["accuracy"]["quantized"] == 100


@pytest.mark.parametrize("column", [0, 6])
def test_data_may_name_the_classes(column, saved, tmp_path):
    names = ["walk", "run", "sit down"]
    attributes = {"coefficients": W.T.ravel().tolist(), "classlabels_strings": names}
    attributes["intercepts"] = [0.0] * 3
    node = make_node("LinearClassifier", ["x"], ["y", "z"], domain="ai.onnx.ml", **attributes)
    path, data = saved([node], outputs=["y"]), tmp_path / "rows.csv"
    labels = np.take(names, (ROWS @ W).argmax(axis=1))
    np.savetxt(data, np.insert(ROWS.astype(str), column, labels, axis=1), "%s", ",")
    for given in (data, (ROWS, labels)):
        assert es.quantize(path, calibrate=given).report["accuracy"]["quantized"] == 100
    data.write_text(data.read_text().replace("run", "swim"))
    for given in (data, (ROWS, np.char.replace(labels, "run", "swim"))):
        with pytest.raises(ValueError, match="'swim' is not one of the model's classes"):
            es.quantize(path, calibrate=given)


def test_what_is_wrong_with_the_model_is_said_before_data_is_asked_for(saved, tmp_path):
    with pytest.raises(ValueError, match="1 node cannot be quantised"):
        es.quantize(saved([make_node("Sin", ["x"], ["y"])]))
    with pytest.raises(ValueError, match=r"is no model: give an \.onnx or \.tflite file"):
        es.quantize(saved().rename(tmp_path / "net.pt"))
    with pytest.raises(ValueError, match="--link is for SeeDot programs"):
        es.quantize(saved(), calibrate=ROWS, link="own.c")


def test_weights_beyond_an_avr_array(saved):
    path = saved(w=np.random.default_rng(1).normal(size=(6, 3000)).astype("f"))
    with pytest.raises(ValueError, match="would take 36,000 bytes, but an array on an 8-bit AVR"):
        es.quantize(path, calibrate=ROWS, target="avr")
