"""Numbers that fit the data: masks, divisors, logarithms, unlike units, and rows far from usual.

Each model's compiled C is compared with ONNX Runtime, on rows that it was not calibrated on.
"""

import math

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, needs_simulator, on_chip, on_host
from support import seeds

import einsmith as es

for package in ("onnx", "onnxruntime", "onnxscript", "skl2onnx", "torch"):
    pytest.importorskip(package)

import exported_models as exported  # noqa: E402
import raw_models  # noqa: E402
import torch  # noqa: E402
from onnx.helper import make_node  # noqa: E402
from onnx_models import in_runtime, make_model  # noqa: E402
from raw_models import Formula, export  # noqa: E402
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # noqa: E402
from sklearn.feature_selection import SelectKBest  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402
from sklearn.naive_bayes import GaussianNB  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from torch import nn  # noqa: E402

slow = pytest.mark.slow
SANITISED = ["-fsanitize=undefined", "-fno-sanitize-recover=all"]


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def saved(folder, width, *nodes, **constants):
    """Each node is its kind, its inputs, and perhaps its attributes. Node `n` gives `tn`."""
    protos = [
        make_node(kind, inputs.split(), [f"t{at}"], **dict(*attributes))
        for at, (kind, inputs, *attributes) in enumerate(nodes)
    ]
    arrays = {name: np.asarray(x) for name, x in constants.items()}
    arrays = {name: x.astype("f") if x.dtype.kind == "f" else x for name, x in arrays.items()}
    shape = (1, *np.atleast_1d(width).tolist())
    (folder / "model.onnx").write_bytes(
        make_model(protos, {"x": shape}, arrays).SerializeToString()
    )
    return folder / "model.onnx"


def in_c(model, rows, folder):
    """Returns the C's outputs as reals. It must also equal its reference on the type's extremes."""
    model.export(folder)
    hostile = hostile_inputs(model, np.random.default_rng(0), 2)
    inputs = np.vstack([levels_of(model, rows.reshape(len(rows), -1).astype(float)), hostile])
    outputs, port = on_host(model, folder, inputs, flags=SANITISED), model.report["output"]
    np.testing.assert_array_equal(outputs, model.run(inputs))
    return (outputs[: len(rows)].astype(float) - port["zero_point"]) * port["scale"]


def loss(found, expected):
    """Returns the share of labels that differ, or the worst output's error over its spread."""
    if expected.dtype.kind == "i":
        return np.mean(found != expected)
    errors, spreads = np.sqrt(np.mean((found - expected) ** 2, axis=0)), expected.std(axis=0)
    return np.max(errors / np.where(spreads > 0, spreads, spreads.max()))


def check(path, rows, most, **options):
    """The first half calibrates. The formats must be right before any search for widths."""
    model = es.quantize(path, calibrate=rows[: len(rows) // 2], **options)
    assert not any("since at" in note for note in model.report["notes"])
    rows = rows[len(rows) // 2 :]
    assert loss(in_c(model, rows, path.parent), in_runtime(path, rows)) < most
    return model


def types_of(model):
    return model.report["input"]["type"], model.report["output"]["type"]


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("Add", -1e9),
        pytest.param("Sub", 1e9, marks=slow),
        *(pytest.param("Add", x, marks=slow) for x in (-np.inf, -1e4, -3.4e38)),
    ],
)
def test_a_mask_sets_no_scale(kind, size, rng, tmp_path):
    path = saved(tmp_path, 4, (kind, "x mask"), ("Softmax", "t0"), mask=[0, 0, 0, size])
    rows = rng.normal(size=(200, 4))
    assert "int64_t" not in check(path, rows, 0.005).source
    assert not es.quantize(path, calibrate=rows)([[-9, -9, -9, 9]])[0, 3]
    check(path, rows, 0.05, bits=8)


HIDDEN_ROWS = {
    "constant": [("Add", "x mask")],
    "scaled": [("Sub", "x lift"), ("Div", "t0 three"), ("Transpose", "t1", {"perm": [0, 1, 2]})],
    "two masks": [("Add", "x mask"), ("Add", "t0 last")],
    "product": [("Mul", "t1 huge"), ("Add", "x t2")],
    "least float": [("Mul", "t1 least"), ("Add", "t2 x")],
    "where": [("Where", "t0 huge zero"), ("Add", "x t2"), ("Reshape", "t3 shape")],
}


@pytest.mark.parametrize("kind", HIDDEN_ROWS)
def test_a_row_that_an_added_mask_hides_is_uniform(kind, rng, tmp_path):
    nodes = HIDDEN_ROWS[kind]
    if nodes[0][0] in ("Mul", "Where"):
        nodes = [("Less", "x one"), ("Cast", "t0", {"to": 1}), *nodes]
    mask = np.array([[0, 0, -1e9], [-1e9] * 3])
    numbers = {"zero": 0.0, "one": 1.0, "three": 3.0, "huge": -1e9, "least": -3.4e38}
    numbers |= {"mask": mask, "lift": -mask, "last": mask[0], "shape": [2, 3]}
    path = saved(tmp_path, (2, 3), *nodes, ("Softmax", f"t{len(nodes) - 1}"), **numbers)
    rows = rng.integers(-8, 8, (60, 2, 3)) / 4 + 0.125
    model = es.quantize(path, calibrate=rows)
    assert not any("differs" in note for note in model.report["notes"])
    assert abs(in_c(model, rows, tmp_path) - in_runtime(path, rows)).max() < 0.005


def test_the_report_shows_scores_that_a_mask_only_coarsens(rng, tmp_path):
    path = saved(tmp_path, 3, ("Add", "x mask"), ("Softmax", "t0"), mask=[-1e7] * 3)
    rows = rng.normal(size=(60, 3))
    model = es.quantize(path, calibrate=rows, max_loss=1000)
    expected = 100 * loss(model(rows), in_runtime(path, rows))
    assert model.report["accuracy"]["error"] == pytest.approx(expected, rel=0.05)


MASKINGS = {
    "fill": lambda scores, x: scores.masked_fill(torch.ones(6, 6).triu(1) > 0, -1e9),
    "infinite fill": lambda scores, x: scores.masked_fill(torch.ones(6, 6).triu(1) > 0, -math.inf),
    "from the data": lambda scores, x: scores.masked_fill(x[:, None, :, 0] > 90, -math.inf),
    "padding": lambda scores, x: scores.masked_fill(
        (x[:, None, :, 0] == 100) & (x[:, :, None, 0] == 0) | (torch.ones(6, 6).triu(1) > 0), -1e9
    ),
    "added": lambda scores, x: (scores + (x[:, None, :, 0] > 90) * -1e9) / 3,
}


@pytest.mark.parametrize(
    ("masking", "dynamo"),
    [
        pytest.param(x, dynamo, marks=[] if (x, dynamo) == ("causal", False) else slow)
        for x in (*MASKINGS, "causal", "boolean")
        for dynamo in (False, True)
    ],
)
def test_attention(masking, dynamo, rng, tmp_path):
    def attend(x, layer):
        query, key, value = layer(x[..., 1:])[:, None].chunk(3, -1)
        if masking == "boolean":
            return nn.functional.scaled_dot_product_attention(query, key, value, torch.eye(6) < 1)
        if masking == "causal":
            return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return MASKINGS[masking]((query @ key.transpose(-1, -2))[:, 0], x).softmax(-1) @ value[:, 0]

    rows = rng.normal(size=(200, 6, 5)) * 2
    rows[:, 1:, 0] = 100 * (rng.random((200, 5)) < 0.4)
    check(
        export(Formula(attend, nn.Linear(4, 12)), rows, tmp_path / "model.onnx", dynamo), rows, 0.01
    )


@pytest.mark.parametrize("fill", [-3.4e38, *(pytest.param(x, marks=slow) for x in (-np.inf, -1e9))])
def test_padding_for_a_max_pool(fill, rng, tmp_path):
    pool = ("MaxPool", "t0", {"kernel_shape": [3, 3], "strides": [2, 2]})
    pads = [0, 0, 1, 1, 0, 0, 1, 1]
    path = saved(tmp_path, (2, 6, 6), ("Pad", "x pads fill"), pool, pads=pads, fill=fill)
    rows = rng.normal(size=(200, 2, 6, 6)) - 2
    assert (check(path, rows, 0.005).report["ram_bytes"] == 0) == (fill < -1e9)
    check(path, rows, 0.1, bits=8)


@slow
def test_a_maximum_of_tensors_with_limits_that_are_left_out(rng, tmp_path):
    nodes = [
        ("Max", "x low"),
        ("Min", "t0 high"),
        ("Neg", "x"),
        ("Add", "t2 mask"),
        ("Max", "t1 t3"),
    ]
    limits = {"low": [0, -np.inf, -1], "high": [1, 0.5, np.inf], "mask": [-1e9, 0, -np.inf]}
    check(saved(tmp_path, 3, *nodes, **limits), rng.normal(size=(200, 3)), 0.005)


@slow
def test_a_huge_constant_that_is_no_mask_keeps_its_value(rng, tmp_path):
    rows = rng.normal(size=(200, 3))
    path = saved(tmp_path, 3, ("Add", "x c"), ("Relu", "t0"), c=[0, -1e9, 1e4])
    check(path, rows, 0.01)
    path = saved(tmp_path, 3, ("Add", "x c"), ("Tanh", "t0"), c=[0, -1e4, 1e4])
    check(path, rows + np.array([0, 1e4, -1e4]), 0.01)
    path = saved(tmp_path, 3, ("Add", "x c"), c=[0, -np.inf, 0])
    with pytest.raises(ValueError, match="infinite, but is no mask"):
        es.quantize(path, calibrate=rows)


def of_unlike_sizes(rng, shape, ratio=100):
    sizes = ratio ** rng.random((shape[0],) + (1,) * (len(shape) - 1))
    return (rng.normal(size=shape) + 1) * sizes


def spelt_out(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred**2).mean(-1, keepdim=True) + 1e-5)


def log_spectrum(x):
    angles = torch.outer(torch.arange(32.0), torch.arange(1.0, 16)) * 2 * math.pi / 32
    return torch.log((x @ angles.cos()) ** 2 + (x @ angles.sin()) ** 2 + 1e-10)


def tones(rng):
    phases = np.arange(32) * rng.integers(1, 16, (400, 1)) * 2 * np.pi / 32
    return (np.sin(phases) + 0.01 * rng.normal(size=(400, 32))) * 30 ** rng.random((400, 1))


def standardising_cnn():
    layers = [nn.Conv1d(3, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(28, 3)]
    scaling = Formula(lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6))
    return nn.Sequential(scaling, *layers)


def mel_spectrum(x):
    angles = torch.outer(torch.arange(32.0), torch.arange(1.0, 16)) * 2 * math.pi / 32
    bands = (1 - (torch.arange(15.0)[:, None] - torch.arange(1.0, 15, 2)).abs() / 2).clamp(min=0)
    return torch.log(((x @ angles.cos()) ** 2 + (x @ angles.sin()) ** 2) @ bands + 1e-10)


WIDE_RANGES = {
    "layer norm": (lambda: Formula(spelt_out), lambda rng: of_unlike_sizes(rng, (400, 16))),
    "windows": (standardising_cnn, lambda rng: of_unlike_sizes(rng, (400, 3, 16))),
    "spectrum": (lambda: Formula(log_spectrum), tones),
    "mel bands": (lambda: Formula(mel_spectrum), tones),
    "LayerNorm": (lambda: nn.LayerNorm(16), lambda rng: of_unlike_sizes(rng, (400, 16), 1e4)),
    "ratio": (
        lambda: Formula(lambda x: x[:, :4] / x[:, 4:].abs().sum(1, keepdim=True)),
        lambda rng: of_unlike_sizes(rng, (400, 12), 1e5),
    ),
    "log of 1013": (lambda: Formula(torch.log), lambda rng: rng.normal(1013, 1, (400, 3))),
    "exp": (
        lambda: Formula(lambda x: torch.exp(x - torch.tensor([0.0, 10, 20]))),
        lambda rng: rng.uniform(0, 1, (400, 3)),
    ),
    "tail of a GELU": (nn.GELU, lambda rng: rng.uniform(-4, -3, (400, 2))),
    "tail of a softplus": (nn.Softplus, lambda rng: rng.uniform(-9, -8, (400, 2))),
    "tail of a tanh": (nn.Tanh, lambda rng: rng.uniform(3.5, 4.5, (400, 2))),
    "log of a sum of exps": (
        lambda: Formula(lambda x: x.logsumexp(1)),
        lambda rng: rng.normal(-5000, 2, (400, 4)),
    ),
    "softmax far from zero": (lambda: nn.Softmax(1), lambda rng: rng.normal(5e4, 2, (400, 4))),
    "deviation far from zero": (
        lambda: Formula(lambda x: x.std(1)),
        lambda rng: rng.normal(101325, 2, (400, 8)),
    ),
    "rare event": (
        lambda: Formula(lambda x: torch.sigmoid(x - 9)),
        lambda rng: rng.uniform(-1, 1, (400, 2)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow if at > 2 else []) for at, x in enumerate(WIDE_RANGES)]
)
def test_divisors_and_logarithms(name, rng, tmp_path):
    net, rows = WIDE_RANGES[name]
    check(export(net(), rows := rows(rng), tmp_path / "model.onnx"), rows, 0.02)


@slow
@pytest.mark.parametrize("target", ["avr", "cortex-m0", "cortex-m4"])
@pytest.mark.parametrize("name", WIDE_RANGES)
def test_wide_arithmetic_on_simulated_chips(name, target, rng, tmp_path):
    needs_simulator(target)
    net, rows = WIDE_RANGES[name]
    path = export(net(), rows := rows(rng), tmp_path / "model.onnx")
    model = es.quantize(path, calibrate=rows, target=target)
    model.export(tmp_path)
    inputs = np.vstack([levels_of(model, rows[:2].reshape(2, -1)), hostile_inputs(model, rng, 1)])
    assert np.array_equal(on_chip(model, tmp_path, inputs, target).outputs, model.run(inputs))


@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=slow)])
@pytest.mark.parametrize(
    ("data", "steps"),
    [
        ("wine", [GaussianNB()]),
        ("breast_cancer", [LinearDiscriminantAnalysis()]),
        ("breast_cancer", [SelectKBest(k=10), StandardScaler(), LogisticRegression()]),
    ],
)
def test_scikit_learn_on_raw_features(data, steps, bits, tmp_path):
    (x, y), (rows, _) = exported.halves(data)
    exported.export_pipeline(steps, x.astype("f"), y, tmp_path / "model.onnx")
    check(tmp_path / "model.onnx", np.vstack([x, rows]), {16: 0.005, 8: 0.02}[bits], bits=bits)


def test_an_output_far_from_zero(rng, tmp_path):
    weights = np.linalg.qr(rng.normal(size=(8, 2)))[0]
    path = saved(tmp_path, 8, ("Gemm", "x w b"), w=weights, b=[1013.0, 1013.0])
    model = check(path, rng.normal(size=(400, 8)), 0.015, bits=8)
    assert types_of(model) == ("int8_t", "int32_t")


def test_a_looser_limit_or_short_memory_widens_less(rng, tmp_path):
    nodes = [("Gemm", "x w b"), ("Relu", "t0"), ("Gemm", "t1 back c")]
    w = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    path = saved(tmp_path, 8, *nodes, w=w, b=[52.0] * 8, back=w.T, c=-52 * w.sum(axis=1))
    rows = rng.normal(size=(400, 8))
    choices = [{}, {"ram": 8}, {"max_loss": 20}]
    models = [es.quantize(path, calibrate=rows, bits=8, **x) for x in choices]
    assert [x.report["ram_bytes"] for x in models] == [16, 8, 8]


@pytest.mark.parametrize("bits", ["mixed", *(pytest.param(x, marks=slow) for x in (8, 16))])
def test_boxes_joined_to_scores(bits, rng, tmp_path):
    nodes = [("MatMul", "x a"), ("Sigmoid", "t0"), ("Mul", "t1 side"), ("MatMul", "x b")]
    nodes += [("Sigmoid", "t3"), ("Concat", "t2 t4", {"axis": 1})]
    a, b = rng.normal(size=(8, 4)) / 2, rng.normal(size=(8, 3)) / 2
    path = saved(tmp_path, 8, *nodes, a=a, b=b, side=640.0)
    check(path, rng.normal(size=(400, 8)), 0.01 if bits == 16 else 0.05, bits=bits)


@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=slow)])
def test_an_autoencoders_error_grows_on_faults(bits, rng, tmp_path):
    basis = np.linalg.qr(rng.normal(size=(12, 3)))[0]
    nodes = [("MatMul", "x w"), ("MatMul", "t0 back"), ("Sub", "t1 x"), ("Mul", "t2 t2")]
    path = saved(tmp_path, 12, *nodes, ("ReduceMean", "t3"), w=basis, back=basis.T)
    healthy = rng.normal(size=(400, 3)) @ basis.T * 2 + rng.normal(size=(400, 12)) * 0.1
    model = check(path, healthy, 0.01 if bits == 16 else 0.1, bits=bits)
    faults = [healthy[:20] + rng.normal(size=(20, 12)) * x for x in (0.7, 1.4, 20)]
    faults = np.vstack([*faults, healthy[:20] + 8 * np.eye(12)[0]])
    np.testing.assert_allclose(in_c(model, faults, tmp_path), in_runtime(path, faults), rtol=0.03)


@pytest.mark.parametrize("bits", [pytest.param(16, marks=slow), 8])
@pytest.mark.parametrize("limit", [pytest.param(0.02, marks=slow), 0.3])
def test_an_alarm_that_no_healthy_row_raises_still_fires(limit, bits, rng, tmp_path):
    basis = np.linalg.qr(rng.normal(size=(12, 3)))[0]
    nodes = [("MatMul", "x w"), ("MatMul", "t0 back"), ("Sub", "t1 x"), ("Mul", "t2 t2")]
    nodes += [("ReduceMean", "t3"), ("Greater", "t4 limit")]
    path = saved(tmp_path, 12, *nodes, w=basis, back=basis.T, limit=limit)
    healthy = rng.normal(size=(200, 3)) @ basis.T * 2 + rng.normal(size=(200, 12)) * 0.1
    rows = healthy + np.eye(12)[rng.integers(12, size=200)] * rng.uniform(0, 5, (200, 1))
    expected, model = in_runtime(path, rows), es.quantize(path, calibrate=healthy, bits=bits)
    assert 0.3 < expected.mean() < 0.95
    assert np.mean(in_c(model, rows, tmp_path) != expected) <= (0.005 if bits == 16 else 0.03)


def test_a_regression_goes_on_past_its_calibrated_range(rng, tmp_path):
    nodes = [("MatMul", "x a"), ("Relu", "t0"), ("MatMul", "t1 b")]
    path = saved(tmp_path, 4, *nodes, a=rng.normal(size=(4, 8)), b=rng.normal(size=(8, 2)))
    rows = rng.uniform(-1, 1, (200, 4))
    model = check(path, rows, 0.002)
    assert types_of(model) == ("int16_t", "int16_t")
    assert loss(in_c(model, 4 * rows, tmp_path), in_runtime(path, 4 * rows)) < 0.002


@pytest.mark.parametrize(
    ("decades", "bits"),
    [
        pytest.param((0, 0), (16, 16), marks=slow),
        pytest.param((4, 4), (32, 32), marks=slow),
        ((10, 0), (64, 16)),
        ((0, 10), (16, 64)),
    ],
)
def test_ports_are_as_wide_as_their_units_need(decades, bits, rng, tmp_path):
    given, taken = (np.logspace(-x / 2, x / 2, 5) for x in decades)
    path = saved(tmp_path, 5, ("MatMul", "x w"), w=rng.normal(size=(5, 5)) * taken / given[:, None])
    model = check(path, rng.normal(size=(200, 5)) * given, 0.01)
    assert types_of(model) == tuple(f"int{x}_t" for x in bits)


@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=slow)])
@pytest.mark.parametrize("make", [raw_models.pipeline, raw_models.network])
@seeds(1, 150)
def test_models_on_raw_features(seed, make, bits, tmp_path):
    name, rows = make(seed, path := tmp_path / "model.onnx")
    model = es.quantize(path, calibrate=rows[: len(rows) // 2], bits=bits)
    # Eight bits leave little room for an outlier beyond the rows that they were calibrated on.
    rows = rows[len(rows) // 2 :] if bits == 16 else rows[: len(rows) // 2]
    expected = in_runtime(path, rows)
    most = 0.05 if model.report["output"]["is_label"] else 0.1
    assert loss(in_c(model, rows, tmp_path), expected) < most, name
