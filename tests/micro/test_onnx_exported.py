"""`quantize` on what PyTorch and scikit-learn export, against ONNX Runtime."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, needs_simulator, on_chip, on_host
from mlperf_samples import TFLITE_MICRO_ACTIVATIONS, samples
from support import shared_file

import einsmith as es

for package in ("onnx", "onnxruntime", "onnxscript", "skl2onnx", "torch"):
    pytest.importorskip(package)

import exported_models as exported  # noqa: E402
from onnx_models import in_runtime  # noqa: E402

RNG = np.random.default_rng(0)
trained = cache(exported.trained)


def sampled(names, cases, quick):
    marked = [pytest.param(*x, marks=[] if x in quick else pytest.mark.slow) for x in cases]
    return pytest.mark.parametrize(names, marked)


def classes_of(outputs):
    outputs = outputs.reshape(len(outputs), -1)
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0]


def check_accuracy(path, calibration, rows, labels, expected):
    """Gives the model at each width."""
    models = {x: es.quantize(path, calibrate=calibration, bits=x) for x in (16, 8)}
    wide, narrow = (classes_of(model(rows)) for model in models.values())
    assert np.mean(wide == expected) >= 0.995
    assert np.mean(narrow == labels) >= np.mean(expected == labels) - 0.01
    return models


def check_c(model, rows, folder, target=None):
    model.export(folder)
    inputs = np.vstack([levels_of(model, rows[:3].reshape(3, -1)), hostile_inputs(model, RNG, 1)])
    found = (
        on_chip(model, folder, inputs, target).outputs if target else on_host(model, folder, inputs)
    )
    assert np.array_equal(found, model.run(inputs))


@sampled(
    ("name", "dynamo", "open_batch"),
    [(x, dynamo, batch) for x in exported.NETS for dynamo in (0, 1) for batch in (0, 1)],
    [("gru", 0, 1)],
)
def test_pytorch(name, dynamo, open_batch, tmp_path):
    (calibration, _), (rows, labels) = exported.halves()
    path = exported.export_net(trained(name, 50), tmp_path / "net.onnx", dynamo, open_batch)
    assert (tmp_path / "net.onnx.data").exists() == dynamo
    expected = classes_of(in_runtime(path, rows))
    assert np.mean(expected == labels) > 0.7
    models = check_accuracy(path, calibration[:300], rows, labels, expected)
    if name in ("gru", "lstm"):  # Eight steps of its 24 outputs are not kept.
        assert models[8].report["ram_bytes"] <= 8 * 24
    assert str(Path(__file__).parent) not in models[8].source


@sampled(
    ("name", "dtype"),
    [(x, "float32") for x in exported.PIPELINES]
    + [(x, "float64") for x in exported.PIPELINES if "svm" not in x],  # skl2onnx refuses the SVM.
    [(x, "float32") for x in ("binary mlp", "cancer logistic")],
)
def test_scikit_learn(name, dtype, tmp_path):
    data, steps, relabelled = exported.PIPELINES[name]
    (x, y), (rows, labels) = exported.halves(data)
    path = tmp_path / "model.onnx"
    fitted = exported.export_pipeline(steps(), x.astype(dtype), relabelled(y), path)
    expected = fitted.predict(rows)
    if dtype == "float32":  # ONNX Runtime refuses the other.
        assert np.array_equal(in_runtime(path, rows)[:, 0], expected)
    models = check_accuracy(path, x, rows, relabelled(labels), expected)
    assert models[8].report["input"]["type"] == ("int8_t" if data == "digits" else "int32_t")
    if data != "digits":
        check_c(models[8], rows, tmp_path)
    # In float64, a linear model's ArgMax reads its sums, which are then the scores.
    if "mlp" in name or ("logistic" in name and dtype == "float32"):
        scores = es.quantize(path, calibrate=x, scores=True)(rows)
        assert abs(scores - fitted.predict_proba(rows)).mean() < 0.001


def test_labels_that_are_text_give_their_position(tmp_path):
    (x, y), _ = exported.halves("iris")
    names, path = np.array(["setosa", "*/ versicolor", "virginica"]), tmp_path / "iris.onnx"
    for name in ("scaled mlp", "binary logistic"):
        fitted = exported.export_pipeline(exported.PIPELINES[name][1](), x, names[y], path)
        model = es.quantize(path, calibrate=x)
        assert np.array_equal(fitted.classes_[model(x)], fitted.predict(x))
        assert "0 for '*/ versicolor', 1 for 'setosa', 2 for 'virginica'" in str(model)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avr", "cortex-m0", "cortex-m4"])
@pytest.mark.parametrize("name", ["cnn", "branches", "lstm", "scaled mlp", "wine mlp"])
def test_on_simulated_chips(name, target, tmp_path):
    needs_simulator(target)
    data, steps, relabelled = exported.PIPELINES.get(name, ("digits", None, None))
    (x, y), _ = exported.halves(data)
    if steps:
        exported.export_pipeline(steps(), x, relabelled(y), tmp_path / "model.onnx")
    else:
        exported.export_net(trained(name, 50), tmp_path / "model.onnx", dynamo=False)
    for bits, scores in ((8, False), (16, True)):
        model = es.quantize(
            tmp_path / "model.onnx", calibrate=x, bits=bits, target=target, scores=scores
        )
        check_c(model, x, tmp_path, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", TFLITE_MICRO_ACTIVATIONS)
def test_mlperf_tiny(name, tmp_path):
    path = shared_file(f"fixedpoint/mlperf_tiny/{name}.onnx")
    calibration, rows, _ = samples(path.parent, name)
    rows = rows[:40]
    expected = in_runtime(path, rows)
    for bits, most in ((16, 0.003), (8, 0.08)):
        model = es.quantize(path, calibrate=calibration[:50], bits=bits, in_place=True)
        assert np.linalg.norm(model(rows) - expected) < most * np.linalg.norm(expected)
    if (
        name == "anomaly"
    ):  # Its features vary so little that it takes a looser limit to keep 8 bits.
        model = es.quantize(path, calibrate=calibration, bits=8, in_place=True, max_loss=np.inf)
    assert model.report["total_ram_bytes"] <= TFLITE_MICRO_ACTIVATIONS[name]
    check_c(model, rows, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kws", "resnet8"])
def test_a_calibrated_network_is_as_fast_as_its_tflite_file(name):
    path = shared_file(f"fixedpoint/mlperf_tiny/{name}.onnx")
    ours = es.quantize(path, calibrate=samples(path.parent, name)[0], bits=8, target="cortex-m4")
    theirs = es.quantize(path.with_name(f"{name}_int8.tflite"), target="cortex-m4")
    assert ours.report["estimated_cycles"] < 1.1 * theirs.report["estimated_cycles"]


def test_the_example(tmp_path, capsys):
    needs_simulator("cortex-m0")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/digits_on_a_chip.py"))
    example["main"](tmp_path)
    written, read = (line.split()[1:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert len(read) == 20
    assert np.mean(np.array(written) == read) >= 0.9
