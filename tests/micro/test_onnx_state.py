"""ONNX models with several inputs or outputs, and with state passed in and out."""

import json

import numpy as np
import pytest
from firmware import on_host
from support import invoke, shared_file

import einsmith as es

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
from onnx.helper import make_node  # noqa: E402
from onnx_models import make_model  # noqa: E402


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


def saved(folder, nodes, inputs, outputs, **weights):
    onnx.save(make_model(nodes, inputs, weights, outputs=outputs), folder / "m.onnx")
    return folder / "m.onnx"


def streamed(path, rows, state):
    """Returns ONNX Runtime's first output, with the rows as consecutive calls."""
    session = runtime.InferenceSession(path)
    (data, *others), names = session.get_inputs(), [x.name for x in session.get_outputs()]
    feeds, found = {x.name: np.zeros(x.shape, "f") for x in others}, []
    for row in rows.astype("f"):
        results = session.run(None, feeds | {data.name: row.reshape(data.shape)})
        feeds = {x: results[names.index(y)] for x, y in state.items()}
        found.append(results[0].ravel())
    return np.array(found)


def error(found, expected):
    return (np.sqrt(np.mean((found - expected) ** 2, axis=0)) / expected.std(axis=0)).max()


def lstm(folder, h="h0", c="c0"):
    """Its outputs list the cell before the hidden state, and its inputs after."""
    nodes = [
        make_node("LSTM", ["x", "w", "r", "", "", h, c], ["", "hn", "cn"], hidden_size=4),
        make_node("MatMul", ["hn", "v"], ["y"]),
    ]
    inputs = {"x": (1, 1, 3), h: (1, 1, 4), c: (1, 1, 4)}
    weights = {"w": normal(1, 16, 3), "r": normal(1, 16, 4) / 2, "v": normal(4, 2)}
    return saved(folder, nodes, inputs, ["y", "cn", "hn"], **weights)


@pytest.mark.parametrize(
    ("bits", "bound"), [(16, 0.005), pytest.param(8, 0.08, marks=pytest.mark.slow)]
)
def test_state_is_found_by_its_names_and_kept(bits, bound, tmp_path):
    path, rows = lstm(tmp_path), normal(40, 3)
    model = es.quantize(path, calibrate=normal(100, 3), test=rows, bits=bits)
    found, expected = model(rows), streamed(path, rows, {"h0": "hn", "c0": "cn"})
    assert error(found, expected) < bound
    assert model.report["accuracy"]["error"] == pytest.approx(100 * error(found, expected), 0.01)
    assert "passes on 'hn' as 'h0', 'cn' as 'c0'" in str(model)
    model.reset()
    model.export(tmp_path)
    levels = np.random.default_rng(0).integers(-128, 128, (9, 3)) << bits - 8
    np.testing.assert_array_equal(on_host(model, tmp_path, levels), model.run(levels))


def test_a_delay_line_and_a_slow_average_by_the_command(tmp_path):
    """Neither state reaches the output in the call that writes it."""
    nodes = [
        make_node("Concat", ["a", "x"], ["joined"], axis=1),
        make_node("Slice", ["joined", "one", "four", "one"], ["next_a"]),
        make_node("Gemm", ["a", "w", "b"], ["y"]),
        make_node("Gemm", ["b", "decay", "x"], ["next_b"]),
    ]
    weights = {"w": normal(3, 1), "decay": np.full((1, 1), 0.99, "f")}
    weights |= {"one": np.array([1]), "four": np.array([4])}
    inputs = {"x": (1, 1), "a": (1, 3), "b": (1, 1)}
    path = saved(tmp_path, nodes, inputs, ["y", "next_a", "next_b"], **weights)
    np.save(tmp_path / "rows.npy", normal(200, 1))
    options = ["quantize", path, "--calibrate", tmp_path / "rows.npy", "-o", tmp_path, "--json"]
    assert "--state a=next_a" in invoke(*options, status=2).stderr
    done = invoke(*options, "--state", "a=next_a", "--state", "b=next_b", "--bits", "8")
    report = json.loads(done.stdout)
    assert report["accuracy"]["error"] < 8
    assert len(report["inputs"]) == len(report["outputs"]) == 1


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h": "hn"}, "--state: .*'h'.*h0"),
        ({"h0": "y"}, r"'h0' is \(1, 1, 4\), but 'y' is \(1, 1, 2\)"),
        ({}, r"a row holds 'x' \(3\), 'h0' \(4\), 'c0' \(4\)"),
        ("h0", "state must map"),
    ],
)
def test_state_that_does_not_fit(state, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        es.quantize(lstm(tmp_path), calibrate=normal(9, 3), state=state)


def test_two_inputs_in_unlike_units_and_every_output(tmp_path):
    nodes = [
        make_node("MatMul", ["b", "w"], ["scaled"]),
        make_node("Add", ["a", "scaled"], ["sum"]),
        make_node("Mul", ["b", "b"], ["square"]),
        make_node("ArgMax", ["sum"], ["label"], axis=1),
    ]
    inputs, w = {"a": (1, 3), "b": (1, 3)}, normal(3, 3) / 1000
    path = saved(tmp_path, nodes, inputs, ["sum", "label", "w", "square"], w=w)
    a, b = normal(100, 3), 1000 * normal(100, 3, seed=1)
    model = es.quantize(path, calibrate=np.c_[a, b], all_outputs=True, in_place=True)
    total, label, square = model(a, b)
    assert max(error(total, a + b @ w), error(square, b * b)) < 0.01
    np.testing.assert_array_equal(label, (a + b @ w).argmax(axis=1))
    names = [x["name"] for x in model.report["inputs"] + model.report["outputs"]]
    assert names == ["a", "b", "sum", "label", "square"]
    assert model.report["accuracy"]["agreement"] == 100
    model.export(tmp_path)
    levels = np.random.default_rng(0).integers(-3000, 3000, (4, 6))
    np.testing.assert_array_equal(on_host(model, tmp_path, levels), np.hstack(model.run(levels)))


def speech_like(rng, frames):
    """Returns Silero's frames of 64 old samples and 512 new: vowels by turns with faint noise."""
    time = np.arange(512 * frames + 64) / 16_000
    pitch = rng.uniform(110, 150) + 25 * np.sin(2 * np.pi * rng.uniform(1, 3) * time)
    phase, voice = 2 * np.pi * np.cumsum(pitch) / 16_000, 0
    formants = [x * (1 + 0.3 * np.sin(2 * np.pi * y * time)) for x, y in ((600, 3), (1500, 2.2))]
    for k in range(1, 26):
        voice += np.sin(k * phase) * sum(1 / (1 + ((k * pitch - x) / 90) ** 2) for x in formants)
    loudness = 0.2 * np.maximum(np.sin(2 * np.pi * time / 1.6 + rng.uniform(0, 6)), 0)
    samples = voice * loudness + rng.normal(0, 0.003, len(time))
    return np.lib.stride_tricks.sliding_window_view(samples, 576)[::512]


@pytest.mark.slow
def test_silero_s_voice_detector():
    path, rng = shared_file("fixedpoint/zoo/silero_vad.onnx"), np.random.default_rng(0)
    calibration, rows = np.vstack([speech_like(rng, 60) for _ in range(3)]), speech_like(rng, 100)
    expected = streamed(path, rows, {"state": "stateN"})
    assert expected.min() < 0.2 < 0.8 < expected.max()
    assert error(es.quantize(path, calibrate=calibration)(rows), expected) < 0.03


def test_a_quantised_file_keeps_a_running_total(tmp_path):
    def rounded(name, result):
        inputs = ["scale", "zero"]
        quantising = make_node("QuantizeLinear", [name, *inputs], [f"{name}_q"])
        return [quantising, make_node("DequantizeLinear", [f"{name}_q", *inputs], [result])]

    nodes = [*rounded("x", "a"), *rounded("state", "b"), make_node("Add", ["a", "b"], ["sum"])]
    nodes += [*rounded("sum", "new_state"), *rounded("b", "y")]
    numbers = {"scale": np.float32(0.5), "zero": np.int8(-9)}
    path = saved(tmp_path, nodes, {"x": (1, 2), "state": (1, 2)}, ["y", "new_state"], **numbers)
    rows = np.arange(10).reshape(5, 2) / 2
    np.testing.assert_array_equal(es.quantize(path)(rows), rows.cumsum(axis=0) - rows)


def test_a_classifier_s_probabilities_beside_its_label(tmp_path):
    w, classes = normal(3, 4), [7, 8, 9]
    fields = {"coefficients": w.ravel().tolist(), "intercepts": [0.0] * 3, "domain": "ai.onnx.ml"}
    nodes = [
        make_node("LinearClassifier", ["x"], ["label", "p"], classlabels_ints=classes, **fields),
        make_node("ZipMap", ["p"], ["pairs"], classlabels_int64s=classes, domain="ai.onnx.ml"),
    ]
    path, rows = saved(tmp_path, nodes, {"x": (1, 4)}, ["label", "pairs"]), normal(50, 4)
    labels = 7 + (rows @ w.T).argmax(axis=1)
    model = es.quantize(path, calibrate=(rows, labels), all_outputs=True)
    np.testing.assert_array_equal(model(rows)[0], labels)
    assert error(model(rows)[1], rows @ w.T) < 0.001
    assert model.report["accuracy"]["quantized"] == 100
