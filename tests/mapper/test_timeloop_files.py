"""Timeloop's files as people have them: includes, merges, libconfig and folders of layers."""

import re

import pytest
import yaml
from support import shared_file

import einsmith as es
from einsmith.frontends.documents import parse_document
from einsmith.mapper.timeloop import read_file

BASE = """\
base: &base
  instance: {M: 1, C: 1, P: 1, R: 1, Wstride: 1}
  shape:
    dimensions: [M, C, P, R]
    coefficients: [{name: Wstride, default: 1}]
    data_spaces:
    - {name: Taps, projection: [[[M]], [[C]], [[R]]]}
    - {name: Signal, projection: [[[C]], [[P, Wstride], [R]]]}
    - {name: Result, projection: [[[M]], [[P]]], read_write: true}
"""
LAYER = "{{include_text('../base.yaml')}}\nproblem:\n  <<<: *base\n  instance: {%s}\n"
ARCH = """\
# The multipliers come first here.
arch : {
  arithmetic = { instances = 0x4; word_bits = 8L; };
  storage = (
    { name = "Regis" "ters"; entries = 8; instances = 4 /* one each */ },
    { name = "DRAM", technology = "DRAM", instances = 1, bandwidth = 1e1 }  // The last.
  );
};
"""
PROBLEM = "problem = { R = 1; S = 1; P = 6; Q = 1; C = 2; K = 8; N = 1; };\n"
BYPASS = """
mapspace = { constraints = ({ target = 0; type = "datatype"; keep = ["Outputs"];
                              bypass = ["Inputs", "Weights"]; }); };
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return name

    write("base.yaml", BASE)
    return write


def test_a_layer_includes_its_base(write):
    result = es.map(write("net/0.yaml", LAYER % "M: 8, P: 6, R: 3, WStride: 2"))
    assert result.statement == "Result[M,P] = sum(Signal[C,2*P+R] * Taps[M,C,R])"
    assert result.dimensions == {"M": 8, "P": 6, "R": 3}
    assert (
        result.notes[0] == "WStride is read as Wstride. Timeloop heeds case, and would ignore it."
    )


def test_a_deep_merge_joins_tables_and_lists_and_leaves_its_base_alone():
    document = parse_document("""
        a: &a {table: {x: 1, y: 2}, list: [1], own: {x: 1}, m: 1, M: 2}
        b: &b {<<<: *a, table: {Y: 3}, list: [2], own: !nomerge {z: 1}, m: 3}
        c: !Tag {<<<: [{m: 4}, *b], list: !nomerge [5]}
    """)
    assert document["a"] == {
        "table": {"x": 1, "y": 2},
        "list": [1],
        "own": {"x": 1},
        "m": 1,
        "M": 2,
    }
    merged = {"table": {"x": 1, "Y": 3}, "list": [2, 1], "own": {"z": 1}, "m": 3, "M": 2}
    assert document["b"] == merged
    assert document["c"] == merged | {"!": "Tag", "m": 4, "list": [5]}


@pytest.mark.parametrize(
    ("text", "other", "message"),
    [
        ("a: 1\nb: {{ setenv('A', 'b') }}", "", "line 2: \"b: {{ setenv('A', 'b') }}\" is a Jinja"),
        ("{{include_text('o.yaml')}}", "\n{% if a %}\n", "o.yaml, line 2: '{% if a %}' is a Jinja"),
        (
            "{{include_text('o.yaml')}}\nb: *c",
            "a: 1\n\n\n",
            "f.yaml: line 2: found undefined alias",
        ),
        ("{{include_text('o.yaml')}}", "{{include_text('f.yaml')}}", "f.yaml includes itself"),
        ("\n{{include_text('none.yaml')}}", "", "line 2: cannot read"),
        ("{{include_text('notes.txt')}}", "", "notes.txt: it is not a YAML file"),
        ("{{include_text('o.yaml')}}\n" * 65, "", "it includes over 64 files"),
        ("a: {<<<: 5}", "", "line 1: <<< takes keys and values"),
        ("a: {<<<: {x: 1}, x: 2, x: 3}", "", "'x' is given twice"),
    ],
)
def test_errors_name_the_file_and_the_line(write, text, other, message):
    write("o.yaml", other)
    with pytest.raises(ValueError, match=re.escape(message)):
        es.map(write("f.yaml", text))


def test_libconfig(write, tmp_path):
    more = 'more = { on = True; none = (); one = ({}); text = "a # \\"b\\""; list = [-1, .5]; };'
    assert read_file(tmp_path / write("a.cfg", ARCH + more)) == yaml.safe_load("""
        arch:
          arithmetic: {instances: 4, word_bits: 8}
          storage:
          - {name: Registers, entries: 8, instances: 4}
          - {name: DRAM, technology: DRAM, instances: 1, bandwidth: 10.0}
        more: {"on": true, none: [], one: [{}], text: 'a # "b"', list: [-1, 0.5]}
    """)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("entries = 8", "entries = eight", "line 5: expected a value"),
        ("entries = 8", "entries 8", "line 5: expected '='"),
        ("entries = 8", "entries = 8; entries = 9", "line 5: 'entries' is given twice"),
        ("  );\n", "", "line 7: expected ')'"),
        ("# The", '@include "b.cfg" #', "line 1: expected a setting"),
        ("= 8L", "= " + "(" * 5000, "it nests too deep"),
    ],
)
def test_errors_in_libconfig(write, old, new, message):
    with pytest.raises(ValueError, match=re.escape(f"a.cfg: {message}")):
        es.map(write("a.cfg", ARCH.replace(old, new) + PROBLEM))


def test_constraints_beside_a_problem_count_unless_it_has_its_own_architecture(write):
    def kept(problem):
        return es.map(write("p.cfg", problem), arch=write("a.cfg", ARCH)).levels[2]["keeps"]

    assert kept(PROBLEM + BYPASS) == ["out"] != kept(PROBLEM) == kept(ARCH + PROBLEM + BYPASS)


def test_a_problem_runs_on_the_architecture_in_its_file(write):
    path = write("all.cfg", ARCH + PROBLEM + BYPASS)
    assert es.map(path).mapping["Registers"] == es.map(path, arch=path).mapping["Registers"]
    assert es.map(path, arch="simba").architecture == "simba_conv"
    assert es.map(write("p.cfg", PROBLEM)).architecture == "eyeriss_conv"


def test_a_folder_is_a_network(write):
    for name, sizes in (("l10", "M: 4"), ("l2", "M: 8, P: 6"), ("L1", "M: 4")):
        write(f"vgg16/{name}.yaml", LAYER % f"{sizes}, C: 2")
    write("vgg16/base.yaml", BASE), write("vgg16/README", "A"), write("vgg16/old/0.yaml", "")
    arch = write("a.cfg", ARCH + BYPASS.replace("Outputs", "Result"))
    result = es.map("./vgg16", {"c": 3}, arch)
    assert [(x.name, x.macs) for x in result.layers] == [("L1", 12), ("l2", 144), ("l10", 12)]
    assert result.layers[1].edp == es.map("vgg16/l2.yaml", {"c": 3}, arch).edp
    assert (result.searches, [x["name"] for x in result.skipped]) == (2, ["base.yaml"])
    assert "The folders in it are not read: old." in result.notes
    assert "write ./vgg16" in es.map("vgg16", model="factorflow").notes[0]
    with pytest.raises(ValueError, match="name one of the folders in it: vgg16"):
        es.map(".")
    write("vgg16/l3.yaml", LAYER % "M: many")
    with pytest.raises(ValueError, match=r"l3\.yaml: problem: M refers to 'many'"):
        es.map("vgg16/")


def test_the_published_layers():
    folder = shared_file("mapper/timeloop/public/layers")
    result = es.map(folder / "resnet18", model="factorflow")
    assert (len(result.layers), result.macs) == (21, es.map("resnet18", model="factorflow").macs)
    assert "R+2*P" in result.layers[0].statement


@pytest.mark.parametrize(
    "name",
    ["sample.cfg", "simba-chip.cfg", "chen-asplos2014.yaml", "eyeriss-256.cfg"],
)
def test_the_published_configurations(name):
    path = shared_file("mapper/timeloop/public/configs") / name
    result = es.map(path, remainders=False)
    assert result.optimal
    if (twin := path.with_suffix(".yaml")).exists():
        assert es.map(twin, mapping=result.mapping).edp == result.edp
