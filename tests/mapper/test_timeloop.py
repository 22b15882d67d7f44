"""Timeloop's problem, architecture, constraint and mapping files."""

import copy
import json
import re
from math import inf, prod

import numpy as np
import pytest
from support import seeds, shared_file

import einsmith as es
from einsmith.frontends.documents import parse_document, read_document
from einsmith.mapper.accelerator.architecture import Fanout
from einsmith.mapper.timeloop import (
    is_timeloop,
    read_timeloop_architecture,
    read_timeloop_mapping,
)
from einsmith.mapper.timeloop.problems import read_timeloop_problem

PROBLEM = """
problem:
  shape:
    dimensions: [M, C, P, R]
    coefficients: [{name: Stride, default: 1}, {name: Dilation, default: 3}]
    data-spaces:
    - {name: Taps, projection: [[[M]], [[C]], [[R]]]}
    - {name: Signal, projection: [[[C]], [[P, Stride], [R, Dilation]]]}
    - {name: Result, projection: [[[M]], [[P]]], read-write: true}
  instance: {M: 8, C: 4, P: 6, R: 3, Stride: 2, Pad: 1}
"""
NODES = """
variables: {BITS: 8, LINES: 512}
architecture:
  version: 0.4
  nodes:
  - !Container {name: Chip, attributes: {datawidth: BITS}}
  - !Component {name: DRAM, class: DRAM, attributes: {width: 64, bandwidth: 8}}
  - !Component {name: L3, class: SRAM, enabled: false}
  - !Component
    name: Buffer
    class: SRAM
    attributes: {depth: 2 * LINES, width: 4 * datawidth, multiple_buffering: 2, read_bandwidth: 16}
    constraints:
      dataspace: {bypass: [weights], keep: [Inputs, Outputs]}
      temporal: {factors: [R=1], permutation: [P, C, M]}
  - !Container
    name: PE
    spatial: {meshX: 4, meshY: 2}
    constraints:
      spatial: {factors: P=1 R=1, permutation: MCPR, split: 1}
  - !Parallel
    nodes:
    - !Component
      name: Taps
      class: regfile
      attributes: {depth: 16}
      constraints: {dataspace: {keep: [Weights]}, temporal: {factors: R=0}}
    - !Nothing {constraints: {dataspace: {keep: [Inputs, Outputs]}}}
  - !Component {name: MAC, class: intmac, spatial: {meshY: 3}}
"""
SUBTREE = """
architecture:
  version: 0.3
  subtree:
  - name: Chip
    attributes: {word-bits: 16}
    local:
    - {name: DRAM, class: DRAM}
    - {name: Buffer, class: SRAM, attributes: {sizeKB: 2}}
    - {name: "Dummy[1..2]", class: regfile}
    subtree:
    - name: PE[0..23]
      attributes: {meshX: 8}
      local:
      - {name: Registers, class: regfile, attributes: {entries: 10}}
      - {name: MAC, class: intmac}
constraints:
  targets:
  - {target: Dummy, type: bypass, bypass: [Inputs, Weights, Outputs]}
  - {target: Dummy, type: spatial, factors: R3, permutation: M R, split: 1}
"""
STORAGE = """
arch:
  arithmetic: {name: MAC, instances: 4, word-bits: 8, energy: 0.5}
  storage:
  - {name: Registers, entries: 10, instances: 4, block-size: 2, vector-access-energy: 3}
  - {name: DRAM, technology: DRAM, instances: 1}
mapspace:
  constraints:
  - {target: Registers, type: datatype, keep: [Outputs], bypass: [Inputs, Weights]}
"""
MAPPING = """
mapping:
- {target: dram, type: temporal, factors: M=2 C=1 P=3, permutation: MCP}
- {target: Buffer, type: temporal, factors: C2 P2}
- {target: inter_PE_spatial, type: temporal, factors: M1 C1}
- {target: inter_PE_spatial, type: datatype, keep: [], bypass: [Inputs, Weights, Outputs]}
- {target: inter_PE_spatial, type: spatial, factors: M4 C2, permutation: MC, split: 1}
- {target: MAC, type: spatial, factors: R=3}
- {target: Buffer, type: bypass, bypass: [Outputs]}
"""
ERT = """
ERT:
  tables:
  - name: Chip.Buffer[1..1]
    actions:
    - {name: read, arguments: {address_delta: 0}, energy: 1}
    - {name: read, arguments: {address_delta: 1}, energy: 8}
    - {name: write, energy: 12}
    - {name: leak, energy: 0.25}
  - {name: "Chip.PE[0..7].MAC", actions: [{name: mac_random, energy: 1.5}]}
"""


def architecture_of(text, stats=None):
    return read_timeloop_architecture(parse_document(text), "test", stats)


def levels_of(text):
    return {level.name: level for level in architecture_of(text).levels}


def changed(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def read_all(document):
    read_timeloop_problem(document)
    return read_timeloop_mapping(document, read_timeloop_architecture(document, "test"))


@pytest.mark.parametrize("text", [PROBLEM, NODES, SUBTREE, STORAGE, MAPPING, ERT])
def test_timeloop_files_are_recognised(text):
    assert is_timeloop(parse_document(text))


@pytest.mark.parametrize("text", ["[a]", "DRAM: M4", "mapping: {DRAM: M4}", "architecture: [a]"])
def test_other_files_are_not(text):
    assert not is_timeloop(parse_document(text))


def test_problem():
    workload = read_timeloop_problem(parse_document(PROBLEM))
    assert workload.text == "Result[M,P] = sum(Signal[C,2*P+3*R] * Taps[M,C,R])"
    assert workload.sizes == {"M": 8, "C": 4, "P": 6, "R": 3}
    assert workload.shapes == {"Signal": (4, 17), "Taps": (8, 4, 3)}


def test_built_in_shapes():
    layer = "problem: {shape: cnn-layer, R: 3, S: 3, P: 8, Q: 8, C: 4, K: 5, N: 1, wstride: 2}"
    assert read_timeloop_problem(parse_document(layer)).text == (
        "Outputs[N,K,Q,P] = sum(Inputs[N,C,R+2*P,S+Q] * Weights[C,K,R,S])"
    )
    product = "{variables: {N: 6}, problem: {shape: gemm_ABZ, instance: {M: 2, N: N, K: 2 * N}}}"
    workload = read_timeloop_problem(parse_document(product))
    assert workload.text == "Z[M,N] = sum(B[N,K] * A[M,K])"
    assert workload.sizes == {"M": 2, "N": 6, "K": 12}


def test_of_two_unfamiliar_data_spaces_the_first_is_the_weights():
    workload = read_timeloop_problem(parse_document(changed(PROBLEM, ", [R, Dilation]", "")))
    assert workload.inputs == ("Signal", "Taps")


def test_a_window_in_the_output_scatters():
    workload = read_timeloop_problem(parse_document(changed(PROBLEM, "[[P]]]", "[[P], [R]]]")))
    assert workload.text.startswith("Result[M,P+R] += ")
    assert workload.shapes["Result"] == (8, 8)


def test_nodes():
    levels = levels_of(NODES)
    assert list(levels) == ["DRAM", "Buffer", "PE_X", "PE_Y", "Taps", "MAC_fanout"]
    dram, buffer, along_x, along_y, taps, lanes = levels.values()
    assert (dram.size, dram.read_bw, dram.write_bw) == (None, 4, 4)
    assert (buffer.size, buffer.buffering, buffer.read_bw, buffer.write_bw) == (4096, 2, 16, inf)
    assert (buffer.keeps, buffer.order, buffer.fixed) == (("in", "out"), (*"*MCP",), {"R": 1})
    assert (along_x.mesh, along_x.dims) == (4, ("M",))
    assert (along_y.mesh, along_y.dims, along_y.fixed) == (2, None, {"M": 1, "P": 1, "R": 1})
    assert (taps.size, taps.keeps, taps.fixed) == (16, ("w",), {"R": 1 << 62})
    assert lanes == Fanout("MAC_fanout", 3)


def test_subtrees():
    levels = levels_of(SUBTREE)
    assert {name: getattr(x, "mesh", None) or x.size for name, x in levels.items()} == {
        "DRAM": None,
        "Buffer": 1024,
        "Buffer_fanout": 2,
        "Dummy_fanout_X": 4,
        "Dummy_fanout_Y": 3,
        "Registers": 10,
    }
    assert levels["Dummy_fanout_X"].dims == ("M",)
    assert levels["Dummy_fanout_Y"].fixed == {"R": 3, "M": 1}


def test_multipliers_may_be_listed_before_their_registers():
    registers, mac = SUBTREE.splitlines(keepends=True)[14:16]
    assert "intmac" in mac
    assert levels_of(changed(SUBTREE, registers + mac, mac + registers)) == levels_of(SUBTREE)


def test_a_width_too_small_for_its_cluster_is_one_instances():
    architecture = architecture_of(
        changed(NODES, "depth: 16", "depth: 16, width: 8, cluster_size: 4")
    )
    assert architecture.levels[4].size == 16
    assert "Taps: cluster_size is ignored" in architecture.notes[0]


def test_storage_list():
    architecture = architecture_of(STORAGE)
    dram, fanout, registers = architecture.levels
    assert (dram.size, fanout.mesh, registers.size, registers.keeps) == (None, 4, 10, ("out",))
    assert (registers.read_pj, architecture.compute.mac_pj) == (1.5, 0.5)


def test_the_problem_gives_data_spaces_their_meaning():
    text = changed(NODES, "{bypass: [weights], keep: [Inputs, Outputs]}", "{keep_only: [Signal]}")
    text = changed(text, "{factors: R=0}", "{no_iteration_over_dataspaces: [Result]}")
    levels = levels_of(text + PROBLEM)
    assert (levels["Buffer"].keeps, levels["Taps"].fixed) == (("in",), {"M": 1, "P": 1})
    with pytest.raises(ValueError, match="no data space 'Signal'"):
        architecture_of(text)


def test_only_the_named_factors_and_no_reuse():
    text = changed(NODES, "{factors: R=0}", "{factors_only: R=3}")
    levels = levels_of(changed(text, "split: 1", "split: 1, no_reuse: ['*']") + PROBLEM)
    assert levels["Taps"].fixed == {"M": 1, "C": 1, "P": 1, "R": 3}
    assert not levels["PE_X"].multicast
    assert not levels["PE_Y"].reduction


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("split: 1", "split: 1, maximize_dims: [[M]]", "maximize_dims is not modelled"),
        ("read_bandwidth", "read_bandwith", "did you mean read_bandwidth?"),
        ("depth: 16", "depth: 16, min-utilization: 0.5", "Taps: min_utilization"),
        ("class: SRAM, enabled: false", "class: XY_NoC", "neither storage nor compute: L3"),
        ("variables:", "sparse_optimizations: {targets: [a]}\nvariables:", "counts as dense"),
    ],
)
def test_every_approximation_is_noted(old, new, note):
    assert len(architecture_of(NODES).notes) == 1  # It is on estimated energies.
    assert any(note in x for x in architecture_of(changed(NODES, old, new)).notes)


@pytest.fixture
def search(tmp_path):
    def search(*changes, **options):
        text = NODES
        for old, new in changes:
            text = changed(text, old, new)
        (tmp_path / "arch.yaml").write_text(text)
        (tmp_path / "problem.yaml").write_text(PROBLEM)
        result = es.map(tmp_path / "problem.yaml", arch=tmp_path / "arch.yaml", **options)
        return result, {level["name"]: dict(level.get("loops", ())) for level in result.levels}

    return search


def test_a_shared_bandwidth_bounds_reads_and_writes_together(search):
    result, _ = search(("read_bandwidth: 16", "shared_bandwidth: 0.125"))
    assert result.latency_cycles == 8 * sum(result.counts["Buffer"])
    assert result.bound_by == "Buffer accesses"


def test_a_search_keeps_within_the_bounds_on_factors(search):
    free, loops = search()
    assert loops["Buffer"].get("P", 1) not in (2, 3)
    _, loops = search(("[R=1]", "[R=1, P>=2, P<=3]"), ("P=1 R=1", "P=1 R=1 M<=2"))
    assert (loops["Buffer"]["P"] in (2, 3), loops["PE_X"].get("M", 1) <= 2) == (True, True)
    given, _ = search(("[R=1]", "[R=1, P>=2, P<=3]"), mapping=free.mapping)
    assert (given.edp, "breaks its" in " ".join(given.notes)) == (free.edp, True)
    with pytest.raises(ValueError, match=r"Buffer.*: no tiles that fit also meet `least`"):
        search(("[R=1]", "[R=1, P>=7]"))


def test_a_permutation_is_innermost(search):
    order = ("[R=1], permutation: [P, C, M]", "[R=1, M>=2, P>=2], permutation: [{}]")
    for inner in "MP":
        _, loops = search((order[0], order[1].format(inner)))
        assert list(loops["Buffer"])[-1] == inner


@pytest.mark.parametrize(
    ("constraint", "spread"),
    [("", 8), (" M<=4", 4), (" M<=7", 4), (" M>=2", 8), (" M>=5", 8), (", split: 1", 2)],
)
def test_a_free_dimension_may_cover_both_axes(search, constraint, spread):
    change = "P=1 R=1, permutation: MCPR, split: 1", "P=1 R=1 C=1" + constraint
    if "split" in constraint:
        change = change[0], change[1] + ", permutation: CM"
    fast = ("bandwidth: 8", "bandwidth: 800"), ("read_bandwidth: 16", "read_bandwidth: 800")
    _, loops = search(change, *fast, ("spatial: {meshY: 3}", ""), objective="latency")
    assert loops["PE_X"].get("M", 1) * loops["PE_Y"].get("M", 1) == spread


def test_a_given_mapping_is_told_of_a_bound_on_both_axes(search):
    mapping = {"DRAM": "C4 P6", "PE_X": "M4", "PE_Y": "M2", "Taps": "R3"}
    result, _ = search(("P=1 R=1, permutation: MCPR, split: 1", "M<=4"), mapping=mapping)
    assert "PE_Y: M8, on both axes, breaks its `most`, 4." in result.notes


def test_what_no_constraint_keeps_or_bypasses_is_free():
    levels = levels_of(changed(NODES, ", keep: [Inputs, Outputs]}", "}"))
    assert [x.may_keep for x in levels.values() if hasattr(x, "keeps")][:2] == [(), ("in", "out")]


def test_multicast_may_be_off_for_one_operand(search):
    free, loops = search(("P=1 R=1", "P=1 R=1 M=4"))
    off = [("P=1 R=1", "P=1 R=1 M=4"), ("split: 1", "split: 1, no_reuse: [Inputs]")]
    result, _ = search(*off, mapping=free.mapping)
    assert result.counts["Buffer"][0] == loops["PE_X"]["M"] * free.counts["Buffer"][0]
    assert result.counts["Buffer"][2] == free.counts["Buffer"][2]


def test_energies_come_from_attributes_then_the_table_then_statistics():
    stats = """
        === Buffer ===
        Vector access energy : 100.00 pJ
        === Taps ===
        Block size : 2
        Vector access energy : 7.00 pJ
    """
    text = changed(NODES, "read_bandwidth: 16", "write_pj: 5")
    architecture = architecture_of(text + ERT, stats)
    dram, buffer, taps = architecture.memories.values()
    assert (buffer.read_pj, buffer.write_pj, buffer.leak_pj) == (8 / 4, 5, 0.25)
    assert (taps.read_pj, architecture.compute.mac_pj, dram.read_pj) == (3.5, 1.5, 64)
    assert architecture.notes[-1].startswith("Energies are estimated for DRAM. ")
    with pytest.raises(ValueError, match="the statistics give no energies"):
        architecture_of(NODES, "Cycles: 5")


def test_mapping():
    mapped, loops = read_timeloop_mapping(parse_document(MAPPING), architecture_of(NODES))
    assert loops == {
        "DRAM": [("P", 3), ("M", 2)],
        "Buffer": [("C", 2), ("P", 2)],
        "PE_X": [("M", 4)],
        "PE_Y": [("C", 2)],
        "MAC_fanout": [("R", 3)],
    }
    assert [x.keeps for x in mapped.memories.values()] == [("in", "w", "out"), ("in",), ("w",)]


def test_mapping_that_targets_the_memory_above_a_fanout():
    text = """
    mapping:
    - {target: Buffer, type: spatial, factors: C=2}
    - {target: Dummy, type: spatial, factors: M=0 R=3}
    - {target: Registers, type: bypass, bypass: [Inputs, Weights, Outputs]}
    """
    document = parse_document(text) | parse_document(changed(PROBLEM, "M: 8", "M: 4"))
    mapped, loops = read_timeloop_mapping(document, architecture_of(SUBTREE))
    assert loops == {
        "Buffer_fanout": [("C", 2)],
        "Dummy_fanout_X": [("M", 4)],
        "Dummy_fanout_Y": [("R", 3)],
    }
    assert [x.name for x in mapped.memories.values()] == ["DRAM", "Buffer"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("P: 6, ", "", "no value for 'P'"),
        ("Stride: 2", "Strid: 2", "no size 'Strid'; did you mean 'Stride'?"),
        ("M: 8", "M: -8", "problem: M must be a whole number"),
        (", read-write: true", "", "there are 3 and 0"),
        ("[R, Dilation]", "[S, Dilation]", "Signal: there is no dimension 'S'"),
        ("2 * LINES", "2 * LINE", "Buffer: depth refers to 'LINE'"),
        ("2 * LINES", "'exit(1)'", "Buffer: depth: exit(1) is not supported"),
        ("2 * LINES", "'{{ depth }}'", "Buffer: depth is a Jinja template"),
        ("2 * LINES", "9 ** 9 ** 9", "has no value"),
        ("2 * LINES", "1e30", "Buffer: depth is over"),
        ("BITS: 8, LINES: 512", "BITS: LINES, LINES: BITS", "refers to itself"),
        ("depth: 16", "dept: 16", "Taps: it has no size"),
        ("class: regfile", "class: regfil", "Taps: there is no class 'regfil'; did you mean"),
        ("variables:", "constraint: []\nvariables:", "did you mean 'constraints'?"),
        ("meshX: 4", "mesh: 4", "PE: spatial: there is no key 'mesh'"),
        ("factors: [R=1]", "factor: [R=1]", "Buffer: temporal: there is no key 'factor'"),
        ("[R=1]", "[R=1, R=3]", "R is given two different factors"),
        ("[weights]", "[Inputs]", "'in' is both kept and bypassed"),
        ("dataspace: {keep: [Weights]}, ", "", "Taps: in a !Parallel it must say what it keeps"),
        ("class: intmac", "class: regfile", "must end in its only compute component"),
        ("target: dram", "target: dran", "'dran'; did you mean 'DRAM'?"),
        ("factors: M1 C1", "factors: M2 C1", "no memory that keeps data named 'inter_PE_spatial'"),
        ("target: MAC", "target: DRAM", "there is no fanout at 'DRAM'"),
        ("C2 P2", "'C2 P=3,5'", "Buffer: temporal: factors: in P=3,5, the residual must be 1 to 3"),
        ("target: dram", "target: 9", "entry 1: target must be a name, or 0 to 4"),
        ("C2 P2", "C2 P<=2", "P<=2 is a constraint"),
        ("type: bypass", "type: bypas", "did you mean 'bypass'?"),
        ("energy: 12", "energy: -12", "ERT: Buffer: write: energy must be a number, 0 or more"),
    ],
)
def test_errors_name_the_cause(old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_all(parse_document(changed(PROBLEM + NODES + MAPPING + ERT, old, new)))


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@seeds(3, 90)
def test_malformed_documents_raise_only_value_errors(seed):
    rng = np.random.default_rng(seed)
    wrong = [None, True, -1, 0, 0.5, 10**400, inf, float("nan"), "", "a b", [], [[1]], {1: [2]}]
    text = [NODES + MAPPING, SUBTREE + "mapping: []", STORAGE + "mapping: []"][seed % 3]
    sound, refusals = parse_document(PROBLEM + ERT + text), 0
    read_all(sound)
    for _ in range(100):
        document = copy.deepcopy(sound)
        places = list(places_in(document))
        owner, key = places[rng.integers(len(places))]
        owner[key] = wrong[rng.integers(len(wrong))]
        try:
            read_all(document)
        except ValueError:
            refusals += 1
    assert refusals > 50


# Each published run's statistics, and its mapping file.
PUBLISHED = {
    "v0.2/conv1d-spatial/ref-output/cp": "map/*-cp-ws.map.yaml",
    "v0.2/conv1d-spatial/ref-output/kp": "map/*-kp-ws.map.yaml",
    "v0.3/eyeriss/ref-output": None,
    "v0.4/conv1d-2level/ref-output/os": "map/*-os.map.yaml",
    "v0.4/conv1d-2level/ref-output/ws": "map/*-ws.map.yaml",
    "v0.4/conv1d-oc-2level/ref-output/no-tiling": "map/*-os.map.yaml",
    "v0.4/conv1d-oc-2level/ref-output/tiling": "map/*-os-tiled.map.yaml",
    "v0.4/conv1d-oc-3level/ref-output/bypass": "map/*-bypass.map.yaml",
    "v0.4/conv1d-oc-3level/ref-output/no-bypass": "map/*-3level.map.yaml",
    "v0.4/eyeriss/ref-output": "ref-output/*.map.yaml",
    "v0.4/simba/ref-output": "ref-output/*.map.yaml",
}
# What that run's map.txt says; it has no mapping file.
EYERISS_MAPPING = """
mapping:
- {target: DRAM, type: temporal, factors: Q4 M4 C8, permutation: CMQ}
- {target: shared_glb, type: temporal, factors: M4 P56, permutation: PM}
- {target: shared_glb, type: spatial, factors: Q14, permutation: Q, split: 1}
- {target: DummyBuffer, type: temporal, factors: Q1}
- {target: DummyBuffer, type: spatial, factors: C4 S3, permutation: SC, split: 0}
- {target: weights_spad, type: temporal, factors: R3 C4, permutation: CR}
- {target: psum_spad, type: temporal, factors: M16}
"""


@pytest.mark.parametrize(("run", "mapping"), PUBLISHED.items())
def test_published_files(run, mapping):
    root = shared_file("mapper/timeloop")
    cases = json.loads((root / "cases.json").read_text())
    (case,) = (x for x in cases if x["stats"].rpartition("/")[0] == run)
    folder, stats = root / run.partition("/ref-output")[0], (root / case["stats"]).read_text()
    document = {} if mapping else parse_document(EYERISS_MAPPING)
    for pattern in filter(None, ["arch/*.yaml", "constraints/*.yaml", "prob/*.yaml", mapping]):
        for path in folder.glob(pattern):
            document |= read_document(path)

    if "problem" in document:
        sizes = read_timeloop_problem(document).sizes
        assert {x.replace("K", "M"): n for x, n in sizes.items() if n > 1} == {
            x: n for x, n in case["shape"].items() if n > 1
        }
    architecture = read_timeloop_architecture(document, "published", stats)
    mapped, loops = read_timeloop_mapping(document, architecture)
    assert mapped.notes == ()
    used = [x for x in mapped.levels if x.name in loops or not isinstance(x, Fanout)]
    for level, expected in zip(used, case["levels"], strict=True):
        nest = " ".join(f"{x.replace('K', 'M')}{n}" for x, n in loops.get(level.name, []))
        assert nest == case["mapping"].get(expected["name"], "")
        if isinstance(level, Fanout):
            assert expected["mesh"] <= level.mesh
        else:
            assert (level.name, list(level.keeps)) == (expected["name"], expected["keeps"])

    def printed(name, label):
        return re.search(rf"=== {name} ===.*?{label} +: (\S+)", stats, re.DOTALL)[1]

    instances = prod(x.mesh for x in architecture.fanouts.values())
    assert instances == int(printed(architecture.compute.name, "Instances"))
    energy_pj = prod(n for nest in loops.values() for _, n in nest) * mapped.compute.mac_pj
    for at, memory in mapped.memories.items():
        assert str(memory.size or "-") == printed(memory.name, "Size")
        accesses = sum(map(sum, case["reads_fills_updates"][memory.name].values()))
        copies = prod(x.mesh for place, x in mapped.fanouts.items() if place < at)
        energy_pj += accesses * memory.read_pj + memory.leak_pj * copies * case["cycles"]
    totals = re.findall(r"^ *(?:Energy|Leakage energy) \(total\) +: (\S+)", stats, re.MULTILINE)
    assert energy_pj == pytest.approx(sum(map(float, totals)), rel=1e-5)

    estimated = read_timeloop_architecture(document, "published")
    pairs = zip(estimated.memories.values(), architecture.memories.values(), strict=True)
    ratios = [x.read_pj / y.read_pj for x, y in pairs]
    ratios.append(estimated.compute.mac_pj / architecture.compute.mac_pj)
    assert 1 / 3.5 < min(ratios) <= max(ratios) < 3.5
