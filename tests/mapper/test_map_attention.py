"""`map` reads a repeated operand once, and skips what attention's mask hides."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.helper import make_node  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import external, make_model  # noqa: E402
from support import seeds, small_integers  # noqa: E402

import einsmith as es  # noqa: E402
from einsmith.mapper.redundancy import without_copies  # noqa: E402
from einsmith.models.onnx import read_onnx  # noqa: E402

HEADS, WIDTH = 8, 16


@pytest.fixture
def mapped(tmp_path):
    def mapped(model, **options):
        onnx.save(model, tmp_path / "model.onnx")
        return es.map(tmp_path / "model.onnx", **options)

    return mapped


def shapes(queries, keys, shared):
    return {"q": (2, HEADS, queries, WIDTH)} | dict.fromkeys("kv", (2, shared, keys, WIDTH))


def fused(queries=64, keys=64, shared=2, past=0, **attributes):
    cache = dict.fromkeys(("pk", "pv") if past else (), (2, shared, past, WIDTH))
    node = make_node("Attention", [*"qkv", *[""] * bool(past), *cache], ["y"], **attributes)
    return make_model([node], shapes(queries, keys, shared) | cache, opset=25)


def repeated(x, way):
    if way == "broadcast":
        return [make_node("Identity", [x], [f"{x}r"])]
    if way in ("tile", "gather"):
        kind, axis = ("Tile", {}) if way == "tile" else ("Gather", {"axis": 1})
        return [make_node(kind, [x, way], [f"{x}r"], **axis)]
    if way == "concat":
        return [make_node("Concat", [x] * 4, [f"{x}r"], axis=1)]
    return [
        make_node("Unsqueeze", [x, "two"], [f"{x}1"]),
        make_node("Expand" if way == "expand" else "Tile", [f"{x}1", way], [f"{x}2"]),
        make_node("Reshape", [f"{x}2", "heads"], [f"{x}r"]),
    ]


def spelled_out(way="expand", queries=64, keys=64, shared=2, masking=(), outputs=None, **more):
    """`masking` makes `masked` of `scores`."""
    group = HEADS // shared
    constants = {
        "two": [2],
        "expand": [1, 1, group, 1, 1],
        "interleave": [1, 1, group, 1, 1],
        "tile": [1, group, 1, 1],
        "gather": np.arange(HEADS) // group,
        "heads": [2, HEADS, keys, WIDTH],
        "scale": np.float32(0.25),
    }
    nodes = [
        *repeated("k", way),
        *repeated("v", way),
        make_node("Transpose", ["kr"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("Mul", ["scale", "kt"], ["ks"]),
        make_node("MatMul", ["q", "ks"], ["scores"]),
        *(masking or [make_node("Identity", ["scores"], ["masked"])]),
        make_node("Softmax", ["masked"], ["weights"]),
        make_node("MatMul", ["weights", "vr"], ["y"]),
    ]
    given = more.pop("given", {})
    return make_model(nodes, shapes(queries, keys, shared) | given, constants | more, outputs)


def costs(result):
    return result.macs, result.counts, result.energy_pj, result.latency_cycles


@pytest.mark.parametrize(
    ("way", "shared"),
    [
        *((x, 2) for x in ("expand", "interleave", "tile", "gather", "concat")),
        *((x, 1) for x in ("expand", "broadcast")),
    ],
)
def test_every_spelling_costs_what_the_attention_node_does(mapped, way, shared):
    result = mapped(spelled_out(way, queries=1, shared=shared))
    assert costs(result) == costs(mapped(fused(queries=1, shared=shared)))
    assert result.counts["DRAM"][1] == 2 * (2 * shared * 64 * WIDTH)


def test_an_attention_node_reads_repeated_heads_once(mapped):
    model = spelled_out()
    del model.graph.node[6:]
    model.graph.node.append(make_node("Attention", ["q", "kr", "vr"], ["y"]))
    model.opset_import[0].version = 23
    assert costs(mapped(model)) == costs(mapped(fused()))


def test_copies_that_were_changed_apart_are_all_read(mapped):
    result = mapped(spelled_out(queries=1, scale=np.arange(8, dtype="f").reshape(8, 1, 1)))
    assert [x.counts["DRAM"][1] for x in result.layers] == [2 * x * 64 * WIDTH for x in (8, 2)]


def random_step(rng, shape):
    """Returns an operator, its further inputs and its attributes."""
    axis, factors = rng.integers(3), rng.integers(1, 3, 3)
    sizes = [x for x in range(1, 9) if np.prod(shape) % x == 0]
    first = rng.choice(sizes)
    second = rng.choice([x for x in sizes if np.prod(shape) // first % x == 0])
    picked = rng.integers(shape[axis], size=rng.integers(1, 4))
    steps = [
        ("Tile", [factors], {}),
        ("Expand", [np.where(np.equal(shape, 1), 3, 1)], {}),
        ("Reshape", [[first, second, -1]], {}),
        ("Transpose", [], {"perm": rng.permutation(3).tolist()}),
        ("Gather", [np.tile(picked.repeat(factors[0]), factors[1])], {"axis": axis}),
        ("Add", [small_integers(rng, np.where(factors > 1, shape, 1), "f")], {}),
        ("Slice", [[0], [rng.integers(shape[axis]) + 1], [axis]], {}),
        ("Concat", [small_integers(rng, shape, "f")], {"axis": axis}),
    ]
    return steps[rng.integers(len(steps))]


@seeds(3, 60)
def test_a_product_without_its_copies_has_the_same_value(seed, tmp_path):
    rng, shared = np.random.default_rng(seed), 0
    for _ in range(25):
        given = now = small_integers(rng, rng.integers(1, 4, 3), "f")
        nodes, constants = [], {}
        for at in range(4):
            kind, more, attributes = random_step(rng, now.shape)
            constants |= (own := {f"c{at}_{x}": y for x, y in enumerate(more)})
            nodes.append(make_node(kind, [f"t{at}", *own], [f"t{at + 1}"], **attributes))
            model = make_model(nodes, {"t0": given}, constants)
            (now,) = ReferenceEvaluator(model).run(None, {"t0": given})
        nodes.append(make_node("Einsum", ["x", "t4"], ["y"], equation="abc,abc->ab"))
        onnx.save(make_model(nodes, {"t0": given, "x": now}, constants), tmp_path / "m.onnx")
        statement, sizes = without_copies(read_onnx(tmp_path / "m.onnx").nodes[-1].operator)
        x, w = statement.factors
        whole = now.reshape([sizes[index] for index in x.indices])
        first = tuple(slice(None if index in w.indices else 1) for index in x.indices)
        np.testing.assert_array_equal(whole, np.broadcast_to(whole[first], whole.shape))
        shared += w.indices != x.indices
    assert shared


@pytest.mark.parametrize(
    ("queries", "keys", "past", "left", "right"),
    [
        (64, 64, 0, -1, 0),
        (16, 16, 48, -1, 0),
        (1, 1, 63, -1, 0),
        (16, 64, 0, -1, 0),
        (50, 50, 7, 5, 2),
    ],
)
def test_a_mask_leaves_only_the_pairs_that_are_seen(mapped, queries, keys, past, left, right):
    reach = {"left_window_size": left, "right_window_size": right} if right else {"is_causal": 1}
    model = fused(queries, keys, past=past, qk_matmul_output_mode=3, **reach)
    model.graph.node[0].output.extend(["", "", "weights"])
    feeds = {x.name: np.ones([y.dim_value for y in x.type.tensor_type.shape.dim], "f")
             for x in model.graph.input}  # fmt: skip
    (weights,) = ReferenceEvaluator(model).run(["weights"], feeds)
    result = mapped(model, objective="energy")
    assert result.macs == 2 * WIDTH * np.count_nonzero(weights)
    assert sum(x.count * np.prod([*x.dimensions.values()]) for x in result.layers) >= result.macs
    whole = mapped(fused(queries, keys, past=past), objective="energy")
    assert result.energy_pj <= whole.energy_pj * (0.75 if result.macs < 0.6 * whole.macs else 1)


SEEN = np.tri(256, dtype=bool)
HIDDEN = np.where(SEEN, 0, -np.inf).astype("f")
ADDED = make_node("Add", ["mask", "scores"], ["masked"])
MASKS = {
    "stored": {"masking": [ADDED], "mask": HIDDEN},
    "triangle": {
        "masking": [
            make_node("Trilu", ["ones", "one"], ["hidden"]),
            make_node("Where", ["hidden", "low", "scores"], ["masked"]),
        ],
        "ones": np.ones_like(SEEN),
        "one": 1,
        "low": np.float32(-1e9),
    },
    "compared, and with padding": {
        "masking": [
            make_node("LessOrEqual", ["across", "down"], ["before"]),
            make_node("And", ["before", "attention_mask"], ["seen"]),
            make_node("Where", ["seen", "scores", "low"], ["masked"]),
        ],
        "across": np.arange(256),
        "down": np.arange(256)[:, None],
        "low": np.float32(-np.inf),
        "given": {"attention_mask": np.ones((2, 1, 1, 256), bool)},
    },
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_before_a_softmax_costs_what_is_causal_does(mapped, mask):
    result = mapped(spelled_out(queries=256, keys=256, **MASKS[mask]))
    assert costs(result) == costs(mapped(fused(256, 256, is_causal=1)))
    assert result.layers[0].name.endswith("[0:32]")


def test_work_is_counted_unless_it_is_known_to_be_hidden(mapped):
    def macs(**options):
        result = mapped(spelled_out(queries=256, keys=256, masking=[ADDED], **options))
        return result.macs // (2 * HEADS * WIDTH), " ".join(result.notes)

    assert macs(given={"mask": HIDDEN})[0] == 2 * SEEN.size
    assert macs(mask=HIDDEN, outputs=["y", "scores"])[0] == SEEN.size + SEEN.sum()
    pairs, notes = macs(mask=external("mask", SEEN.shape))
    assert (pairs, "is counted too" in notes) == (2 * SEEN.size, True)


def one_product():
    model = spelled_out()
    del model.graph.node[9:]
    model.graph.output[0].name = "scores"
    return model


def test_a_saved_mapping_that_loops_over_the_copies_is_still_priced(mapped):
    path = Path(__file__).parents[1] / "released" / "map_repeated_keys.json"
    saved, best = json.loads(path.read_text()), mapped(one_product())
    assert mapped(one_product(), mapping=path).counts == saved["counts"] != best.counts
    assert mapped(one_product(), mapping=best.layers[0].mapping).counts == best.counts


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["expand", "interleave", "repeat"])
def test_attention_as_pytorch_exports_it(mapped, way, dtype, dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    repeat = {
        "expand": lambda x: x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2),
        "interleave": lambda x: x.repeat_interleave(4, 1),
        "repeat": lambda x: x.repeat(1, 4, 1, 1),
    }[way]

    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, repeat(k), repeat(v), is_causal=True)

    given = [torch.zeros(x, dtype=getattr(torch, dtype)) for x in shapes(512, 512, 2).values()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Attention().eval(), tuple(given), tmp_path / "own.onnx", dynamo=dynamo)
    assert costs(es.map(tmp_path / "own.onnx")) == costs(mapped(fused(512, 512, is_causal=1)))
