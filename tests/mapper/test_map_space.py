"""Bypasses, remainders, bits, area and progress, as users meet them."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import einsmith as es
from einsmith.mapper import progress, solving
from einsmith.mapper.accelerator import spatial

LEVELS = """\
- {name: Main, type: memory, read_pj: 50, write_pj: 50, read_bw: 4, write_bw: 4}
- {name: Buffer, type: memory, size: 512, read_pj: 4, write_pj: 4}
- {name: Rows, type: fanout, mesh: 8, dims: [M, K]}
- {name: Local, type: memory, size: 12, read_pj: 1, write_pj: 1}
- {name: MAC, type: compute, mac_pj: 0.5}
"""
GEMM = "gemm", {"m": 48, "k": 60, "n": 20}
MESH = """
architecture:
  version: 0.4
  nodes:
  - !Component {name: DRAM, class: DRAM, attributes: {datawidth: 8}}
  - !Container
    name: PE
    spatial: {meshX: 4, meshY: 4}
    constraints: {spatial: {factors: [M=16]}}
  - !Component {name: RF, class: regfile, attributes: {depth: 16, width: 8, datawidth: 8}}
  - !Component {name: mac, class: intmac}
"""


def levels(**changes):
    return [x | changes.get(x["name"], {}) for x in yaml.safe_load(LEVELS)]


def words(result):
    return " ".join(str(result).split())


def test_the_best_bypasses_are_found_and_can_be_given_back():
    arch = levels(Local={"may_keep": "in w out"})
    result = es.map(*GEMM, arch)
    subsets = (x for n in range(4) for x in itertools.combinations(("in", "w", "out"), n))
    by_hand = {x: es.map(*GEMM, levels(Local={"keeps": x})).edp for x in subsets}
    kept = tuple(result.levels[3]["keeps"])
    assert result.edp == pytest.approx(min(by_hand.values())) == by_hand[kept]
    assert result.edp < by_hand["in", "w", "out"]
    assert es.map(*GEMM, arch, mapping=result.mapping).counts == result.counts
    assert result.space == {"remainders": True, "bypasses": ["Local"]}
    assert "the remainder sizes tried, any bypass allowed at Local, and no" in words(result)


@pytest.mark.parametrize("local", ["K5 Keeps W, out", {"keeps": ["w", "out"], "K": 5}])
def test_a_mapping_says_what_is_kept_as_people_write_it(local):
    mapping = {"Main": "M48 K12 N20", "Buffer": "keeps nothing", "Local": local}
    result = es.map(*GEMM, levels(Local={"may_keep": ["in"]}), mapping=mapping)
    assert (result.counts["Buffer"], result.levels[3]["keeps"]) == ([0] * 6, ["w", "out"])
    assert result.notes == ["Buffer: the mapping overrides its `keeps`."]


@pytest.mark.parametrize("arch", ["eyeriss", "gemmini", "simba", "tpu"])
def test_a_prime_costs_about_what_its_neighbours_do(arch):
    def mapped(size, **options):
        return es.map("gemm", {"m": size, "k": 64, "n": size}, arch, **options)

    result = mapped(197)
    assert mapped(196).edp * 0.98 < result.edp < mapped(200).edp * 1.02
    assert result.edp <= mapped(197, pad=True).edp
    assert mapped(197, mapping=result.mapping).counts == result.counts
    assert result.counts["DRAM"][5] == 197 * 197


def test_the_proof_names_its_space():
    assert "with dividing tiles, the bypasses as written" in words(
        es.map(*GEMM, model="factorflow")
    )
    assert "divide the extents tried" in words(es.map(*GEMM, pad=True))
    assert not es.map(*GEMM, remainders=False).space["remainders"]
    assert "proved best for its layer" in words(es.map("bert", sweep={"DRAM.read_bw": [4]}))


@pytest.mark.parametrize(("limit", "rows"), [(3, 1), (16, 6)])
def test_too_many_remainders_narrow_the_proof(limit, rows, monkeypatch):
    monkeypatch.setattr(spatial, "MAX_CHOICES", limit)
    result = es.map("gemm", {"m": 97, "k": 89, "n": 4}, levels())
    assert result.utilisation >= rows / 8
    assert (result.optimal, result.space["remainders"]) == (True, False)
    assert "too many ways" in result.notes[0]


def test_bits_scale_energy_bandwidth_and_room():
    mapping = {"Main": "M6 K15 N5", "Buffer": "M8 K4 N4"}
    arch = levels(Buffer={"size": "0.5 KiB"})
    plain, mixed = (
        es.map(*GEMM, arch, mapping=mapping, bits=x) for x in (None, "In=8, w=4; out=32")
    )
    reads, writes = np.reshape(plain.counts["Main"], (2, 3)) @ [1, 0.5, 4]
    assert mixed.counts == plain.counts
    assert mixed.levels[0]["energy_pj"] == 50 * (reads + writes)
    assert mixed.levels[0]["write_cycles"] == writes / 4
    assert [x.levels[1]["footprint"] for x in (plain, mixed)] == [16 + 32 + 32, 16 + 16 + 128]
    assert mixed.levels[3]["footprint"] == 3  # A plain size counts values.
    assert es.map(*GEMM, arch, bits=8).edp == es.map(*GEMM, arch).edp == es.map(*GEMM, levels()).edp
    assert (
        es.map(*GEMM, levels(Buffer={"size": "1kb", "word_bits": 16})).edp
        == es.map(*GEMM, arch).edp
    )


def test_a_models_own_bits(tmp_path):
    onnx = pytest.importorskip("onnx")
    make, types = onnx.helper, onnx.TensorProto
    nodes = [
        make.make_node("DequantizeLinear", ["narrow", "scale"], ["wide"]),
        make.make_node("Transpose", ["wide"], ["w"]),
        make.make_node("MatMul", ["x", "w"], ["y"], "first"),
        make.make_node("MatMulInteger", ["a", "b"], ["z"], "second"),
        make.make_node(
            "MatMulNBits", ["x", "b", "scale"], ["v"], domain="com.microsoft", K=8, N=8, bits=2
        ),
    ]
    shapes = {"x": types.FLOAT16, "a": types.UINT8, "b": types.INT8}
    inputs = [make.make_tensor_value_info(x, kind, (8, 8)) for x, kind in shapes.items()]
    constants = [
        make.make_tensor("narrow", types.INT4, (8, 8), [1] * 64),
        make.make_tensor("scale", types.FLOAT16, (), [0.5]),
    ]
    outputs = [make.make_empty_tensor_value_info(x) for x in "yzv"]
    graph = make.make_graph(nodes, "net", inputs, outputs, constants)
    onnx.save(
        make.make_model(
            graph, opset_imports=[make.make_opsetid(*x) for x in (("", 21), ("com.microsoft", 1))]
        ),
        tmp_path / "net.onnx",
    )

    def widths(arch, **options):
        layers = es.map(tmp_path / "net.onnx", arch=arch, **options).layers
        return [x.bits and list(x.bits.values()) for x in layers]

    assert widths("eyeriss") == [None] * 3
    assert widths("eyeriss", bits="model") == [[16, 4, 16], [8, 8, 32], [16, 2, 16]]
    assert widths(levels(Buffer={"size": "1KiB"})) == widths("eyeriss", bits="model")
    assert widths("eyeriss", bits={"out": 24}) == [[16, 4, 24], [8, 8, 24], [16, 2, 24]]
    swept = es.map(tmp_path / "net.onnx", sweep={"GlobalBuffer.size": [131072, "128KiB"]})
    assert len({x.result.edp for x in swept.designs}) == 1
    assert "the model's own widths" in words(swept)


def test_energy_and_area_follow_a_size():
    arch = levels(Buffer={"class": "SRAM", "area_um2": 1000}, MAC={"area_um2": 100})
    sweep, mapping = {"Buffer.size": [512, "2KiB", "1MiB"]}, {"Main": "M48 K60 N20"}
    result = es.map(*GEMM, arch, sweep=sweep, max_area=1, mapping=mapping)
    small, large, huge = result.designs
    assert [x.area_mm2 for x in result.designs] == pytest.approx([0.0018, 0.0048, 2.0488])
    energies = [x.result.levels[1]["energy_pj"] for x in (small, large)]
    assert energies[1] / energies[0] == pytest.approx((0.1 + 0.00344 * 128) / (0.1 + 0.00344 * 64))
    assert (huge.result, huge.error) == (None, "its area, 2.049 mm^2, is over 1")
    assert result.notes == ["The area leaves out Local; give each a `class` or `area_um2`."]
    given = es.map(
        *GEMM, arch, sweep={"Buffer.read_pj": [4], "Buffer.write_pj": [4]} | sweep, mapping=mapping
    )
    assert len({x.result.energy_pj for x in given.designs}) == 1


def test_a_class_stands_for_the_energies():
    arch = levels()
    arch[3] = {"name": "Local", "type": "memory", "class": "regfile", "size": "25B"}
    result = es.map(*GEMM, arch)
    assert result.levels[3]["energy_pj"] == pytest.approx(sum(result.counts["Local"]) * 0.21)


def test_hops_have_a_row_of_their_own():
    mapping = {"Main": "M6 K60 N20", "Rows": "M8"}
    plain, wired = (es.map(*GEMM, levels(Rows={"hop_pj": x}), mapping=mapping) for x in (0, 2))
    # An input is multicast as far as the eighth row. Others go to one row, 4.5 hops on average.
    inputs, weights, sums = 6 * 60 * 20, 48 * 60 * 20, 48 * 20 * (60 + 59)
    assert wired.energy_pj - plain.energy_pj == 2 * (8 * inputs + 4.5 * (weights + sums))
    assert str(wired).count("Rows") == 2


def test_one_dimension_covers_both_axes_of_a_mesh(tmp_path):
    (path := tmp_path / "mesh.yaml").write_text(MESH)
    result = es.map(*GEMM, path)
    assert (result.mapping["PE_X"], result.mapping["PE_Y"], result.utilisation) == ("M4", "M4", 1)
    loops = [("DRAM", "temporal", "M=3 K=60 N=20"), ("PE", "spatial", "M=16")]
    mapping = {"mapping": [dict(zip(("target", "type", "factors"), x, strict=True)) for x in loops]}
    given = es.map(*GEMM, path, mapping=mapping)
    assert (given.mapping["PE_X"], given.mapping["PE_Y"]) == ("M4", "M4")
    assert "exclusive" not in str(given.notes)


@pytest.mark.parametrize("name", ["lowered", "padded", "timeloop"])
def test_the_json_of_the_last_release_is_priced_as_it_was(name, tmp_path):
    path = Path(__file__).parents[1] / "released" / f"map_{name}.json"
    saved = json.loads(path.read_text())
    (tmp_path / "mesh.yaml").write_text(MESH.replace("M=16", "M=4"))
    arch = tmp_path / "mesh.yaml" if name == "timeloop" else saved["architecture"]
    result = es.map("gemm", saved["dimensions"], arch, mapping=path, pad=name == "padded")
    assert ("format" in saved, result.format) == (False, 2)
    assert (result.counts, result.edp) == (saved["counts"], pytest.approx(saved["edp"]))


def test_a_long_search_logs_its_progress(monkeypatch, capsys):
    seconds = itertools.count(step=6)
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))
    monkeypatch.setattr(solving, "_PROGRESS_SECONDS", 1e-4)
    es.map("bert")
    assert not capsys.readouterr().err
    es.map("bert", log_progress=True)
    assert " of 6 searches, 12 s. Ctrl-C gives" in capsys.readouterr().err
    es.map(*GEMM, levels(), sweep={"Buffer.size": [64, 512]}, fuse=True, log_progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert "design 2 of 2" in lines[-1]
    assert f" tiles, {12 * len(lines)} s." in lines[-1]  # One clock runs through all the searches.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": levels(Main={"may_keep": ["w"]})}, "Main: `may_keep` has 'w', which no memory"),
        (
            {"arch": levels(Buffer={"size": "4Kb"})},
            "`size` must be .* bytes as in 256KiB, not '4Kb'",
        ),
        ({"arch": levels(Buffer={"class": "flash"})}, "`class` must be one of dram, sram"),
        (
            {"arch": levels(Main={"class": "sram"})},
            "Main: with the class sram it needs the key `size`",
        ),
        ({"arch": levels(Local={"size": "3B"}), "bits": 16}, "Local: .* take 6 words of 8 bits"),
        ({"arch": levels(), "max_area": 1}, "no level has an area"),
        ({"max_area": 0.1}, "its area, 1.4.* is over 0.1"),
        ({"bits": {"weights": 4}}, "there is no operand 'weights'"),
        ({"bits": "w=0"}, "w must be a whole number from 1"),
        ({"bits": "w=4,w=8"}, "w is given both 4 and 8"),
        ({"bits": "8,4,32"}, "cannot read the bits"),
        ({"bits": "model"}, "only an ONNX model"),
        ({"mapping": {"DRAM": "M64 K60 N20"}}, "multiply to 64, .* so a whole round is idle"),
        (
            {"mapping": {"DRAM": "M48 K60 N20 keeps x"}},
            "DRAM: there is no operand to keep named 'x'",
        ),
        ({"mapping": {"format": 3, "mapping": {}}}, "it has format 3"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        es.map(*GEMM, **options)
