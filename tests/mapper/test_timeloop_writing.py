"""The file that `map` writes for timeloop-model."""

import re
import shutil
import subprocess
from math import prod

import pytest
import yaml

import einsmith as es

MESH = """
architecture:
  version: 0.4
  nodes:
  - !Component {name: DRAM, class: DRAM, attributes: {datawidth: 8}}
  - !Container
    name: PE
    spatial: {meshX: 4, meshY: 4}
    constraints: {spatial: {factors: [K=1], no_reuse: [Weights]}}
  - !Component {name: RF, class: regfile, attributes: {depth: 16, width: 8, datawidth: 8}}
  - !Component {name: mac, class: intmac}
"""
GEMM = "gemm", {"m": 48, "k": 6, "n": 4}
CASES = [
    ("gemm", {"m": 64, "k": 48, "n": 32}, "tpu", {}),
    ("gemm", {"m": 64, "k": 48, "n": 32}, "gemmini", {"bits": 16}),
    ("gemm", {"m": 23, "k": 13, "n": 7}, "eyeriss", {"pad": True}),
    ("conv", {"c": 4, "m": 8, "p": 14, "q": 6, "r": 3, "s": 3, "pstride": 2}, "simba", {}),
    ("k,k->", {"k": 64}, "eyeriss", {}),
]


@pytest.fixture
def mesh(tmp_path):
    (path := tmp_path / "mesh.yaml").write_text(MESH)
    return path


def entries(path, kind):
    return {
        x["target"]: x for x in yaml.safe_load(path.read_text())["mapping"] if x["type"] == kind
    }


@pytest.mark.parametrize(("problem", "sizes", "arch", "options"), CASES)
def test_it_reads_back_alone_and_on_its_design(problem, sizes, arch, options, tmp_path):
    result = es.map(problem, sizes, arch, timeloop=(path := tmp_path / "out.yaml"), **options)
    for again in (
        es.map(path, mapping=path),
        es.map(problem, sizes, arch, mapping=path, **options),
    ):
        assert (again.counts, again.edp) == (result.counts, pytest.approx(result.edp))


@pytest.mark.skipif(not shutil.which("timeloop-model"), reason="Timeloop is not installed")
@pytest.mark.parametrize(("problem", "sizes", "arch", "options"), CASES)
def test_timeloop_finds_the_same_energy(problem, sizes, arch, options, tmp_path):
    exact = {"free_drains": True, "remainders": False, "timeloop": tmp_path / "out.yaml"}
    result = es.map(problem, sizes, arch, **options, **exact)
    subprocess.run(["timeloop-model", "out.yaml"], cwd=tmp_path, check=True, capture_output=True)
    stats = (tmp_path / "timeloop-model.stats.txt").read_text()
    each_fj = float(re.findall(r"Total += +(\S+)", stats)[-1])
    computes = prod((result.dimensions | result.padded).values())
    assert each_fj * computes / 1000 == pytest.approx(result.energy_pj, rel=1e-4)


@pytest.mark.parametrize(("dilation", "noted"), [(1, []), (2, ["RF"])])
def test_a_tile_with_gaps_gets_a_note(dilation, noted, mesh, tmp_path):
    sizes = {"c": 1, "m": 1, "p": 8, "q": 1, "r": 3, "s": 1, "rdilation": dilation}
    mapping = {"DRAM": "N8", "RF": "K3"}
    result = es.map("conv", sizes, mesh, mapping=mapping, timeloop=tmp_path / "out.yaml")
    assert [x.partition(":")[0] for x in result.notes if "skips" in x] == noted


def test_short_tiles_have_residual_factors(mesh, tmp_path):
    mapping = {"DRAM": "M3 K2", "PE_Y": "M4", "RF": "M2 K3"}
    path = tmp_path / "out.yaml"
    result = es.map("gemm", {"m": 19, "k": 6, "n": 1}, mesh, mapping=mapping, timeloop=path)
    # The last row, 18, is 2 * 8 + 1 * 2 + 0. Permutations begin with the innermost loop.
    temporal, spatial = entries(path, "temporal"), entries(path, "spatial")["inter_PE_spatial"]
    assert [(x["factors"], x["permutation"]) for x in temporal.values()] == [
        ("K=2 M=3", "KM"),
        ("M=1 K=1", "MK"),
        ("K=3 M=2,1", "KM"),
    ]
    assert (spatial["factors"], spatial["split"], spatial["no_reuse"]) == (
        "M=4,2 K=1",
        0,
        ["Weights"],
    )
    assert es.map(path, mapping=path).counts == result.counts
    assert any("short tiles" in x for x in result.notes)


@pytest.mark.parametrize(
    ("along_x", "along_y", "rest", "written"),
    [
        ("M4", "M4", "M3 N4", {"inter_PE_spatial": ("M=4", 1), "inter_PE_Y_spatial": ("M=4", 0)}),
        ("M2 N2", "M2 N2", "M12", {"inter_PE_spatial": ("M=4 N=4", 1)}),
    ],
)
def test_no_mesh_has_a_dimension_on_both_axes(along_x, along_y, rest, written, mesh, tmp_path):
    mapping, path = {"DRAM": f"{rest} K6", "PE_X": along_x, "PE_Y": along_y}, tmp_path / "out.yaml"
    result = es.map(*GEMM, mesh, mapping=mapping, timeloop=path)
    assert written == {
        name: (re.sub(r" \w=1\b", "", x["factors"]), x["split"])
        for name, x in entries(path, "spatial").items()
    }
    assert any("covers both" in x for x in result.notes) == (len(written) == 2)
    assert es.map(*GEMM, mesh, mapping=path).counts == result.counts
    assert es.map(path, mapping=path).counts == result.counts


def test_a_network_fills_a_folder_with_the_problems_own_names(mesh, tmp_path):
    (layers := tmp_path / "layers").mkdir()
    for name, rows in (("a b", 8), ("c", 12)):
        (layers / f"{name}.yaml").write_text(f"problem: {{shape: gemm_ABZ, M: {rows}, N: 4, K: 2}}")
    for _ in range(2):
        result = es.map(layers, arch=mesh, timeloop=tmp_path / "out")
    paths = sorted((tmp_path / "out").iterdir())
    assert [x.name for x in paths] == ["0-a_b.yaml", "1-c.yaml"]
    assert [es.map(x, mapping=x).counts for x in paths] == [x.counts for x in result.layers]
    assert entries(paths[0], "datatype")["DRAM"]["keep"] == ["B", "A", "Z"]
    with pytest.raises(ValueError, match="einsmith did not write"):
        es.map(layers, arch=mesh, timeloop=layers)


@pytest.mark.parametrize(
    ("problem", "name", "options", "message"),
    [
        ("MB6", "mesh.yaml", {}, "einsmith did not write"),
        ("MB6", "none/out.yaml", {}, "there is no folder"),
        ("MB6", "out.cfg", {}, "name a folder, or a file that ends in .yaml"),
        ("bert", "out.yaml", {}, "each layer takes a file, so name a folder"),
        ("MB6", "out.yaml", {"sweep": {"DRAM.read_bw": [1]}}, "no fusion, and no sweep"),
        ("MB6", "out.yaml", {"bits": "out=32"}, "DRAM keeps operands of unlike widths"),
    ],
)
def test_nothing_is_written_where_it_cannot_be(problem, name, options, message, mesh, tmp_path):
    with pytest.raises(ValueError, match=message):
        es.map(problem, timeloop=tmp_path / name, **options)
    assert (list(tmp_path.iterdir()), mesh.read_text()) == ([mesh], MESH)
