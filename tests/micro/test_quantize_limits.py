"""What `quantize` says that it loses, and what it does when that is too much."""

import re

import numpy as np
import pytest
from support import invoke

import einsmith as es
from einsmith.micro import widths
from einsmith.micro.baseline import Loss
from einsmith.micro.host import HostModel
from einsmith.micro.widths import BuildLimits

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx.helper import make_node  # noqa: E402
from onnx_models import in_runtime, make_model  # noqa: E402

from einsmith.models.onnx.lowerings import LOWERINGS  # noqa: E402

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(200, 8)).astype("f").astype(float)


def node(kind, inputs, name, **attributes):
    return make_node(kind, inputs.split(), [name], name, **attributes)


def saved(folder, nodes, **constants):
    constants = {name: np.asarray(x, "f") for name, x in constants.items()}
    onnx.save(make_model(nodes, {"x": (1, 8)}, constants), folder / "net.onnx")
    return folder / "net.onnx"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape) / np.sqrt(shape[0])


def errors(model, path, rows=ROWS):
    expected = in_runtime(path, rows)
    return 100 * np.sqrt(np.mean((model(rows) - expected) ** 2, axis=0)) / expected.std(axis=0)


def chain(folder, layers, label=False, gain=1):
    """Saves a chain of residual layers, whose roundings add up."""
    nodes, constants, x = [], {}, "x"
    for at in range(layers):
        constants[f"w{at}"] = np.random.default_rng(at).normal(size=(8, 8)) * gain / 8
        nodes += [node("MatMul", f"{x} w{at}", f"sum{at}"), node("Tanh", f"sum{at}", f"step{at}")]
        nodes.append(node("Add", f"{x} step{at}", x := f"layer{at}"))
    return saved(folder, nodes + [node("ArgMax", x, "label", axis=1)] * label, **constants)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_figure_is_that_of_the_worst_output_against_its_own_spread(bits, tmp_path):
    weights = normal(8, 3) * [5, 1, 5]
    path = saved(tmp_path, [node("Gemm", "x w b", "y")], w=weights, b=[0, 8, 0])
    model = es.quantize(path, calibrate=ROWS, bits=bits)
    facts = model.report["accuracy"]
    assert facts["error"] == pytest.approx(errors(model, path).max(), rel=0.01)
    assert facts["worst_output"] == errors(model, path).argmax()
    assert model.report["format"] == 2


def test_an_output_far_from_zero_keeps_its_variation(tmp_path):
    path = saved(tmp_path, [node("Gemm", "x w b", "y")], w=normal(8, 1), b=[1013])
    model = es.quantize(path, calibrate=ROWS, bits=8)
    assert errors(model, path).max() < 4
    assert re.match("widened to (16|32) bits for output", model.report["notes"][0])


@pytest.mark.parametrize("count", [2, 4])
def test_a_few_calibration_rows_are_measured_against_their_spread(count, tmp_path):
    path = saved(tmp_path, [node("Gemm", "x w b", "y")], w=normal(8, 1), b=[1013])
    model = es.quantize(path, calibrate=ROWS[:count], bits=8)
    expected = errors(model, path, ROWS[:count]).max()
    assert model.report["accuracy"]["error"] == pytest.approx(expected, abs=0.05)
    assert "of their own spread" in str(model)
    assert "of their size" in str(es.quantize(path, calibrate=ROWS[[0] * (count - 1)]))


def test_small_outputs_survive_beside_large_ones(tmp_path):
    nodes = [node("Gemm", "x w b", "boxes"), node("MatMul", "x v", "logits")]
    nodes += [node("Sigmoid", "logits", "scores"), node("Concat", "boxes scores", "y", axis=1)]
    path = saved(tmp_path, nodes, w=80 * normal(8, 4), b=[320] * 4, v=2 * normal(8, 3))
    assert errors(es.quantize(path, calibrate=ROWS, bits=8), path).max() <= 10
    assert errors(es.quantize(path, calibrate=ROWS, bits="mixed", max_loss=5), path).max() <= 5


@pytest.mark.parametrize("kind", ["Softmax", "Sigmoid", "Relu", "Gelu", "Softplus"])
def test_an_output_that_is_always_saturated_needs_no_more_bits(kind, tmp_path):
    nodes = [node("Gemm", "x w b", "sums"), node(kind, "sums", "y")]
    weights = normal(8, 4)
    rare = 1e-4 - (ROWS @ weights)[:, 3].max() if kind in ("Relu", "Gelu") else -12
    path = saved(tmp_path, nodes, w=weights, b=[0, 0, 0, rare])
    report = es.quantize(path, calibrate=ROWS).report
    assert report["accuracy"]["error"] < 1


def test_an_output_that_is_only_rounding_noise_counts_as_zero(tmp_path):
    """A PCA leaves such weights for a pixel that is always blank."""
    path = saved(tmp_path, [node("MatMul", "x w", "y")], w=normal(8, 4) * [1, 1, 1e-16, 1])
    report = es.quantize(path, calibrate=ROWS, bits=8).report
    assert (report["output"]["type"], report["notes"]) == ("int8_t", [])


def test_an_output_in_a_far_smaller_unit_is_kept(tmp_path):
    path = saved(tmp_path, [node("MatMul", "x w", "y")], w=normal(8, 3) * [1e3, 10, 1e-6])
    assert errors(es.quantize(path, calibrate=ROWS), path).max() < 2


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_few_test_rows_take_the_calibration_rows_spreads(count, tmp_path):
    path = saved(tmp_path, [node("MatMul", "x w", "y")], w=normal(8, 50))
    report = es.quantize(path, calibrate=ROWS, test=ROWS[:count], bits=8).report
    assert 0.5 < report["accuracy"]["error"] < 8


@pytest.mark.parametrize("label", [False, True])
def test_loses_most_names_the_tensor_whose_low_bits_matter(label, tmp_path):
    """`raised` is as exact as any other, as a share of its size. What follows it is innocent."""
    nodes = [node("Gemm", "x w b", "raised"), node("Gemm", "raised v c", "lowered")]
    nodes += [node("MatMul", "lowered u", "y")] + [node("ArgMax", "y", "z", axis=1)] * label
    v, b = np.linalg.qr(normal(8, 8))[0], 12 if label else 20
    path = saved(tmp_path, nodes, w=v.T, b=[b] * 8, v=v, c=-b * v.sum(axis=0), u=normal(8, 4))
    worst, second, *_ = es.quantize(path, calibrate=ROWS, bits=8).report["layers"]
    assert (worst["name"], worst["place"]) == ("raised", "node 'raised'")
    assert worst["error"] > second["error"]


@pytest.mark.parametrize(
    ("limit", "labels", "error", "is_over"),
    [
        (None, 5, None, False),
        (None, 5.1, None, True),
        (None, None, 10, False),
        (None, None, 10.1, True),
        (None, 6, 1, True),
        (None, None, np.nan, True),
        (20, 19, None, False),
        (20, 21, None, True),
        (20, 30, 19, False),
        (1, None, 2, True),
    ],
)
def test_which_limit_applies(limit, labels, error, is_over):
    assert bool(BuildLimits(limit, None, None).excess_in(Loss(labels, error))) == is_over


def test_a_model_over_the_default_limit_is_widened(tmp_path):
    path = chain(tmp_path, 16, gain=4)
    assert errors(es.quantize(path, calibrate=ROWS, bits=8, max_loss=np.inf), path).max() > 10
    model = es.quantize(path, calibrate=ROWS, bits=8)
    assert errors(model, path, RNG.normal(size=(200, 8))).max() <= 10
    assert re.match("widened to 16 bits for .*, since at 8 bits output", model.report["notes"][0])
    assert np.mean([x["bits"] == 8 for x in model.report["tensors"]]) > 0.2


def test_labels_that_differ_are_cured_by_widening(tmp_path):
    path = chain(tmp_path, 6, label=True, gain=2)
    labels = in_runtime(path, ROWS)[:, 0]
    assert (es.quantize(path, calibrate=ROWS, bits=8)(ROWS) != labels).any()
    assert (es.quantize(path, calibrate=ROWS, bits=8, max_loss=0)(ROWS) == labels).all()


def test_max_loss_widens_at_any_bits(tmp_path):
    path = chain(tmp_path, 3)
    model = es.quantize(path, calibrate=ROWS, bits=8, max_loss=1)
    assert errors(model, path).max() <= 1
    assert {x["bits"] for x in model.report["tensors"]} == {8, 16}
    assert errors(es.quantize(path, calibrate=ROWS, bits="mixed"), path).max() <= 0.5


@pytest.mark.slow
def test_what_cannot_be_widened_enough_is_refused_and_nothing_is_written(tmp_path):
    """Each squaring doubles the error, so no width can follow the logistic map."""
    nodes, x = [node("Sigmoid", "x", "start")], "start"
    for at in range(40):
        nodes += [node("Sub", f"one {x}", f"rest{at}"), node("Mul", f"{x} rest{at}", f"both{at}")]
        nodes.append(node("Mul", f"both{at} rate", x := f"next{at}"))
    path = saved(tmp_path, nodes, one=1, rate=3.99)
    np.save(tmp_path / "rows.npy", ROWS[:30])
    command = ["quantize", path, "--calibrate", tmp_path / "rows.npy", "-o", tmp_path / "out"]
    done = invoke(*command, status=2)
    message = r"the default limit of 10% cannot be met, even at 16 bits or 32: output \d is off by"
    assert re.search(message + r".* Most is lost in \w+", done.stderr)
    assert (done.stdout, (tmp_path / "out").exists()) == ("", False)


def test_widening_keeps_to_the_memory_that_is_allowed(tmp_path):
    path = chain(tmp_path, 3)
    ram = es.quantize(path, calibrate=ROWS, bits=8).report["ram_bytes"]
    np.save(tmp_path / "rows.npy", ROWS)
    command = ["quantize", path, "--calibrate", tmp_path / "rows.npy", "-o", tmp_path / "out"]
    done = invoke(*command, "--bits", "8", "--max-loss", "0.2", "--ram", ram, status=2)
    assert re.search(rf"within --ram {ram}: .* Most is lost in layer\d \(node", done.stderr)
    assert (done.stdout, (tmp_path / "out").exists()) == ("", False)


@pytest.mark.parametrize("label", [False, True])
def test_a_fault_in_the_reader_shows(label, tmp_path, monkeypatch):
    nodes = [node("MatMul", "x w", "sums"), node("Transpose", "sums", "turned")]
    nodes += [node("Abs", "turned", "y")] + [node("ArgMax", "y", "z")] * label
    path = saved(tmp_path, nodes, w=normal(8, 4))
    monkeypatch.setitem(LOWERINGS, "Abs", LOWERINGS["Identity"])
    with pytest.raises(ValueError, match=r"version of node 'y' \(Abs\) differs from the file's"):
        es.quantize(path, calibrate=ROWS)
    facts = es.quantize(path, calibrate=ROWS, max_loss=1000).report["accuracy"]
    assert facts["agreement"] < 70 if label else facts["error"] > 100


@pytest.mark.parametrize(("kind", "most", "far"), [("FLOAT16", 0.1, 2000), ("BFLOAT16", 0.5, 200)])
def test_a_cast_to_half_precision_counts_where_it_matters(kind, most, far, tmp_path):
    nodes = [
        node("Add", "x b", "raised"),
        node("Cast", "raised", "y", to=getattr(onnx.TensorProto, kind)),
    ]
    nodes.append(node("Cast", "y", "z", to=onnx.TensorProto.FLOAT))
    assert (
        es.quantize(saved(tmp_path, nodes, b=0), calibrate=ROWS).report["accuracy"]["error"] < most
    )
    with pytest.raises(ValueError, match=r"node 'y' \(Cast\) differs.* in float32"):
        es.quantize(saved(tmp_path, nodes, b=far), calibrate=ROWS)


def test_c_that_differs_from_the_reference_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(HostModel, "__call__", lambda self, inputs: np.zeros((len(inputs), 8), int))
    with pytest.raises(ValueError, match="differs from its NumPy reference"):
        es.quantize(chain(tmp_path, 1), calibrate=ROWS)


@pytest.mark.slow
def test_the_search_tries_about_as_many_builds_for_a_deep_model(tmp_path, monkeypatch):
    builds, build = [], widths.CalibratedBuild
    monkeypatch.setattr(
        widths, "CalibratedBuild", lambda *x, **y: builds.append(1) or build(*x, **y)
    )
    es.quantize(chain(tmp_path, 100), calibrate=ROWS, bits="mixed", max_loss=5)
    assert len(builds) < 20


@pytest.mark.slow
@pytest.mark.parametrize("max_loss", [0.5, 1, 1.5, 2, 2.5])
def test_a_mixture_needs_no_more_ram_than_16_bits(max_loss, tmp_path):
    nodes = [node("Conv", f"c{at} w{at}", f"c{at + 1}") for at in range(5)]
    weights = {f"w{at}": normal(4, 4, 1 + at % 2, 1).astype("f") for at in range(5)}
    onnx.save(make_model(nodes, {"c0": (1, 4, 20, 3)}, weights), path := tmp_path / "net.onnx")
    options = {"calibrate": np.random.default_rng(2).normal(size=(60, 240)), "in_place": True}
    mixed = es.quantize(path, bits="mixed", max_loss=max_loss, **options).report
    assert mixed["ram_bytes"] <= es.quantize(path, **options).report["ram_bytes"]


def test_a_model_is_called_on_a_data_frame_that_also_has_text(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(ROWS, columns=list("abcdefgh"))
    model = es.quantize(chain(tmp_path, 1), calibrate=frame)
    assert np.array_equal(model(frame.assign(remark="ok").iloc[:, ::-1]), model(ROWS))


@pytest.mark.parametrize("outputs", [1, 3])
def test_an_8_bit_regression_does_not_saturate_just_past_its_rows(outputs, tmp_path):
    rng = np.random.default_rng(0)
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "r"), node("MatMul", "r v", "y")]
    w, v = (abs(rng.normal(size=x)).astype("f") for x in ((8, 12), (12, outputs)))
    path, rows = saved(tmp_path, nodes, w=w, v=v), rng.uniform(0, 1, (2000, 1)).repeat(8, axis=1)
    model = es.quantize(path, calibrate=rows, bits=8)
    assert model.report["input"]["type"] == "int8_t"
    np.testing.assert_allclose(model(np.full((1, 8), 1.4))[0], 1.4 * (w @ v).sum(axis=0), 0.02)
    # This limit leaves 8 bits nothing to spare, so the room costs wider tensors.
    mixed = es.quantize(path, calibrate=rows, bits="mixed", max_loss=0.45)
    np.testing.assert_allclose(mixed(np.full((1, 8), 1.2))[0], 1.2 * (w @ v).sum(axis=0), 0.02)
