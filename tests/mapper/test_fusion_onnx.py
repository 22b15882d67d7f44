"""What fusion reads from a model: how tiles pass through its nodes, and the loops it shares."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.helper import make_node  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import make_model  # noqa: E402

import einsmith as es  # noqa: E402
from einsmith.mapper.fusion.dataflow import RESIDUAL  # noqa: E402
from einsmith.mapper.fusion.wiring import dataflow_of  # noqa: E402
from einsmith.mapper.workloads import read_network  # noqa: E402

SHAPE = (2, 4, 6, 6)


def ints(*values):
    return np.array(values, np.int64)


def flow_of(tmp_path, model):
    onnx.save(model, tmp_path / "model.onnx")
    return dataflow_of(read_network(tmp_path / "model.onnx", {}))


# Each has its steps, as a kind, other inputs and attributes; and how many digits pass through.
PASSAGES = {
    "relu": ([("Relu", [], {})], 4),
    "heads": (
        [("Reshape", [ints(2, 4, 6, 2, 3)], {}), ("Transpose", [], {"perm": [0, 3, 1, 2, 4]})],
        5,
    ),
    "flatten": ([("Flatten", [], {"axis": 2})], 4),
    "uneven": ([("Reshape", [ints(2, 6, 4, 6)], {})], 2),
    "pool": (
        [("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 0]})],
        4,
    ),
    "two pools": ([("AveragePool", [], {"kernel_shape": [1, 2], "strides": [2, 1]})] * 2, 4),
    "pad": ([("Pad", [ints(0, 0, 2, 0, 0, 0, 1, 0)], {})], 4),
    "norm": ([("LayerNormalization", [np.ones((6, 6), "float32")], {"axis": 2})], 2),
    "softmax": ([("Softmax", [], {"axis": 1}), ("Sqrt", [], {})], 3),
    "mean": ([("ReduceMean", [ints(1)], {"keepdims": 0})], 3),
    "slice": ([("Slice", [ints(1), ints(4), ints(2)], {})], 3),
    "reverse": ([("Slice", [ints(-1), ints(-9), ints(2), ints(-1)], {})], 0),
    "gather": ([("Gather", [np.array(1)], {"axis": 1})], 3),
    "split": ([("Split", [], {"axis": 2, "num_outputs": 2})], 4),
    "unknown": ([("CumSum", [np.array(2)], {})], 0),
}


@pytest.mark.parametrize("name", PASSAGES)
def test_a_value_depends_only_on_what_its_digits_say(tmp_path, name):
    steps, count = PASSAGES[name]
    constants, nodes = (
        {"eye": np.eye(6, dtype="float32")},
        [make_node("MatMul", ["x", "eye"], ["t0"])],
    )
    for at, (kind, others, attributes) in enumerate(steps):
        names = [f"c{at}{number}" for number in range(len(others))]
        constants |= zip(names, others, strict=True)
        outputs = ["spare"] * (kind == "Split") + [f"t{at + 1}"]
        nodes.append(make_node(kind, [f"t{at}", *names], outputs, **attributes))
    nodes += [make_node("Einsum", [f"t{len(steps)}", "one"], ["y"], equation="...,->...")]
    model = make_model(nodes, {"x": SHAPE}, constants | {"one": np.array(1, "float32")})
    flow = flow_of(tmp_path, model)
    links, axes = flow.uses[1][0].links, flow.layers[1].statement.output.indices
    assert sum(x.extent > 1 for _, x in links) == count

    rng, run = np.random.default_rng(0), ReferenceEvaluator(model).run
    x = rng.random(SHAPE, "float32")
    (before,), checked = run(None, {"x": x}), 0
    for place in rng.integers(SHAPE, size=(12, 4)):
        changed = x.copy()
        changed[tuple(place)] += 9
        for moved in np.argwhere(run(None, {"x": changed})[0] != before):
            checked += 1
            for index, digit in links:
                position, stored = moved[axes.index(index)], place[digit.axis]
                if digit.reach:
                    assert (
                        digit.reach.low <= stored - digit.reach.scale * position <= digit.reach.high
                    )
                else:
                    assert (
                        position // digit.place % digit.extent
                        == stored // digit.unit % digit.extent
                    )
    assert checked


def weights(**shapes):
    return {name: np.zeros(shape, "float32") for name, shape in shapes.items()}


def test_a_residual_is_read_by_the_last_branch_and_a_bias_is_not(tmp_path):
    nodes = [
        make_node("Conv", ["x", "a", "bias"], ["h"]),
        make_node("Conv", ["h", "b", "bias"], ["g"], pads=[1] * 4),
        make_node("Add", ["g", "h"], ["y"]),
    ]
    constants = weights(a=(4, 4, 1, 1), b=(4, 4, 3, 3), bias=(4,))
    flow = flow_of(tmp_path, make_model(nodes, {"x": SHAPE}, constants))
    assert [[x.tensor.name for x in own if x.kind == RESIDUAL] for own in flow.uses] == [[], ["h"]]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_cache_of_keys_is_read_from_dram(tmp_path, is_stored):
    nodes = [
        make_node("MatMul", ["x", "w"], ["k"]),
        make_node("Concat", ["past", "k"], ["keys"], axis=0),
        make_node("MatMul", ["keys", "q"], ["y"]),
    ]
    past = {"past": (255, 8)}
    inputs = {"x": (1, 8), "q": (8, 1)} | ({} if is_stored else past)
    onnx.save(
        make_model(nodes, inputs, weights(w=(8, 8), **past if is_stored else {})),
        tmp_path / "m.onnx",
    )
    assert es.map(tmp_path / "m.onnx", fuse=True).dram_values > 256 * 8


@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_fuses_over_heads_and_queries(tmp_path, is_causal):
    node = make_node("Attention", [*"qkv"], ["y"], is_causal=is_causal)
    shapes = {"q": (1, 4, 16, 2)} | dict.fromkeys("kv", (1, 2, 16, 2))
    onnx.save(make_model([node], shapes, opset=25), tmp_path / "model.onnx")
    levels = [
        {"name": "DRAM", "type": "memory", "read_pj": 64, "write_pj": 64},
        {"name": "Buffer", "type": "memory", "size": 160, "read_pj": 1, "write_pj": 1},
        {"name": "MAC", "type": "compute", "mac_pj": 1},
    ]
    options = {"arch": levels, "objective": "energy"}
    plain, fused = (es.map(tmp_path / "model.onnx", fuse=x, **options) for x in (False, True))
    assert fused.unfused["energy_pj"] == pytest.approx(plain.energy_pj)
    assert fused.macs == plain.macs
    assert fused.dram_values <= 1.5 * (2 * 4 * 16 * 2 + 2 * 2 * 16 * 2)  # No score leaves the chip.
    assert fused.optimal
    for result, bands in ((plain, "chosen"), (fused, "tried")):
        assert (f"cut into the bands {bands}" in " ".join(str(result).split())) == bool(is_causal)


@pytest.mark.parametrize("name", ["vgg16", "resnet18"])
def test_the_shipped_networks_are_connected(name):
    flow = dataflow_of(read_network(name, {}))
    produced = [
        [x for x in own if x.tensor.ready < at and x.tensor.is_produced]
        for at, own in enumerate(flow.uses)
    ]
    assert all(produced[1:])
    assert sum(x.kind == RESIDUAL for own in produced for x in own) == 8 * (name == "resnet18")
    convolutions = (x for x, y in zip(produced[1:], flow.layers[1:], strict=True) if "q" in y.sizes)
    assert all({"p", "q"} <= {index for index, _ in x[0].links} for x in convolutions)
