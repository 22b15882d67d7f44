"""MISA's tunables: against the golden lists of AMD's tools, and as a user runs the commands."""

import csv
import json
import os
import random
from math import ceil, prod

import pytest
from support import invoke, seeds, shared_file

from einsmith.files import write_file
from einsmith.frontends.convolution import convolution_of
from einsmith.igemm import resources
from einsmith.igemm.checking import read_config
from einsmith.igemm.config import config_text
from einsmith.igemm.enumeration import list_tunables, usual_tunables
from einsmith.igemm.mappings import mappings
from einsmith.igemm.selection import select
from einsmith.igemm.tunables import Tunable, malformations
from einsmith.igemm.validity import Gemm, why_invalid
from einsmith.targets.gpu.devices import AMD_DEVICES

MI100 = AMD_DEVICES["gfx908"]
each_precision = pytest.mark.parametrize("precision", ["fp32", "fp16"])
FIRST = list_tunables("fp32", MI100, True)[0]
CLEAN = config_text([FIRST], "gfx908")
RESNET = "MIOpenDriver conv -n 1 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1"
DEPTHWISE = "MIOpenDriver conv -n 32 -c 192 -H 14 -W 14 -k 192 -p 1 -q 1 -g 192 -F 1"


def table(name):
    return list(csv.DictReader(shared_file(f"amd/{name}.csv").read_text().splitlines()))


def golden(name):
    direction, layout, precision = name.split("_")[:3]
    fixed = {"direction": direction, "tensor_layout": layout, "precision": precision}

    def value(text):
        return tuple(map(int, text.split("x"))) if "x" in text else int(text)

    return [
        Tunable(**fixed, **{key: value(row[key]) for key in Tunable._fields if key not in fixed})
        for row in table(f"golden/{name}")
    ]


def saved(tmp_path, text):
    (tmp_path / "list.config").write_bytes(text.encode())
    return tmp_path / "list.config"


def facts_of(*arguments, status=0):
    return json.loads(invoke("igemm", *arguments, "--json", status=status).stdout)


def random_gemm(draw, precision):
    groups, window = draw.choice([1, 1, 3, 32]), draw.choice([1, 1, 3, 7])
    c, k, n = (draw.choice([1, 2, 3, 6, 16, 20, 64, 256]) for _ in range(3))
    image, stride = draw.choice([7, 8, 28, 33]), draw.choice([1, 1, 2])
    shapes = (n, c * groups, image, image), (k * groups, c, window, window)
    return Gemm(convolution_of(*shapes, stride, window // 2, 1, groups), precision)


@each_precision
def test_the_mappings_are_amds(precision):
    rows = [row for row in table("xdlops_mappings") if row["precision"] == precision]
    for every in (False, True):
        listed = [row for row in rows if every or row["default"] == "1"]
        for mapping, row in zip(mappings(precision, every), listed, strict=True):
            keys = ("macro_tile_m", "macro_tile_n", *mapping._fields[2:])
            assert mapping == tuple(int(row[key]) for key in keys)
            assert mapping.threads == 64 * int(row["waves"])


@each_precision
@pytest.mark.parametrize("order", ["generated", "sorted"])
def test_original_lists_row_for_row(precision, order, tmp_path):
    wanted, path = golden(f"fwd_nchw_{precision}_{order}"), tmp_path / "list.config"
    options = ["--precision", precision, *["--sorted"] * (order == "sorted")]
    invoke("igemm", "configs", "--original", *options, "-o", path)
    config = read_config(path)
    assert list(config.tunables.values()) == wanted
    assert (config.errors, len(config.warnings)) == ([], 56 if precision == "fp32" else 0)


def test_counts_and_names():
    counts = [
        len(list_tunables(x, MI100, True, every))
        for every in (False, True)
        for x in ("fp32", "fp16")
    ]
    assert counts == [840, 536, 946, 904]
    assert FIRST.name == (
        "igemm_fwd_gtcx_nchw_fp32_bx1_ex0_bt256x128x4_wt64x32x1_ws1x1_wr2x2_"
        "ta1x2x2x1_1x2x1x128_tb1x2x1x1_1x2x1x128"
    )


def test_the_format_is_the_originals():
    sample = shared_file("amd/sample_fwd_nchw_fp16.config").read_text()
    assert config_text(list_tunables("fp16", MI100, True)[:2], "gfx908") == sample


@each_precision
def test_resources_bound_misas(precision):
    name = f"fwd_nchw_{precision}_generated"
    for tunable, row in zip(golden(name), table(f"golden/{name}"), strict=True):
        assert resources.operand_bytes(tunable) <= int(row["lds_bytes"])
        assert int(row["lds_bytes"]) <= max(resources.lds_bytes(tunable), 32768)
        assert resources.accumulators(tunable) == int(row["agprs"])
        assert resources.vector_registers(tunable) >= int(row["vgprs"])
        assert resources.scalar_registers(tunable) >= int(row["sgprs"])
        assert (resources.excess_of(tunable, MI100) is None) == (row["assembles"] == "1")


@each_precision
def test_validity_is_misas(precision):
    tunables = usual_tunables(precision, MI100, is_original=True)
    for row in table("golden/fwd_nchw_validity"):
        n, c, h, w, k, r, s, groups = (int(row[x]) for x in (*"nchwkrs", "groups"))
        steps = ([int(row[f"{x}_{axis}"]) for axis in "hw"] for x in ("stride", "pad", "dilation"))
        gemm = Gemm(convolution_of((n, c, h, w), (k, c // groups, r, s), *steps, groups), precision)
        valid = [at for at, x in enumerate(tunables) if not why_invalid(x, gemm)]
        assert [len(valid), valid[0]] == [int(row[f"{precision}_{x}"]) for x in ("valid", "first")]


@each_precision
def test_repaired_lists(precision):
    tunables, size = list_tunables(precision, MI100, False, True), 4 if precision == "fp32" else 2
    assert len(set(tunables)) == len(tunables)
    assert len({x.gemm_k_per_block // x.wave_tile_k for x in tunables}) == 3
    for tunable in tunables:
        rows, columns, depth = tunable.tile
        _, vector, repeats, _ = tunable.tensor_a_thread_lengths
        assert list(malformations(tunable)) == []
        assert vector * size <= 16
        is_widest = repeats == 1 or vector in (depth, 16 // size)
        assert is_widest or (vector, tunable.nxe) == (1, 1)
        assert tunable.nxe or tunable.tensor_b_cluster_lengths[3] == min(tunable.threads, columns)
        assert size * depth * (rows + columns) <= 65536


def test_what_exceeds_the_chip_is_left_out():
    depths = {
        x.gemm_k_per_block
        for x in list_tunables("fp16", MI100, False, all_mappings=True)
        if x.tile[:2] == (256, 128) and x.wave_tile_k == 8
    }
    assert depths == {16, 32}


@each_precision
@seeds(2, 20)
def test_selection(precision, seed):
    draw = random.Random(seed)
    original, repaired = (usual_tunables(precision, MI100, x) for x in (True, False))
    for gemm in (random_gemm(draw, precision) for _ in range(8)):
        found = select(repaired, gemm, MI100, is_original=False)
        assert len(found.valid) + len(found.invalid) == len(repaired)
        assert found.valid or all(why_invalid(x, gemm) for x in original)
        assert min(found.valid).tunable.nxe == min(x.tunable.nxe for x in found.valid)
        best, layer = found.valid[0], gemm.convolution
        assert best.cost.estimate.seconds == min(x.cost.estimate.seconds for x in found.valid)
        positions = ceil(prod(layer.output) / best.tunable.nxb) * best.tunable.nxb
        extents = (
            layer.filters / layer.groups,
            layer.batch * positions,
            prod(layer.shape("w")[1:]),
        )
        padded = prod(ceil(x / y) * y for x, y in zip(extents, best.tunable.tile, strict=True))
        assert best.cost.waste == pytest.approx(1 - layer.multiply_adds / layer.groups / padded)


def test_an_odd_depth_at_batch_one_keeps_a_tunable():
    assert facts_of("select", "convfp16 -n 1 -c 3 -k 64 -y 7 -x 7 -F 1")["selected"]


def test_select_wastes_less_on_a_depthwise_layer():
    first, ours = (facts_of("select", DEPTHWISE, *x)["selected"] for x in (["--original"], []))
    assert (first["gemm_m_per_block"], first["gemm_n_per_block"]) == (128, 256)
    assert ours["gemm_m_per_block"] <= 16
    assert ours["waste"] < first["waste"]


def test_select_gives_reasons(tmp_path):
    facts = facts_of("select", RESNET, "--original")
    assert (facts["valid_count"], len(facts["invalid"])) == (7, 833)
    assert facts["selected"]["row"] == facts["first_valid"]["row"]
    assert "7 of 840" in invoke("igemm", "select", RESNET, "--original").stdout

    path = saved(tmp_path, CLEAN.replace("gfx908", "gfx942"))
    facts = facts_of("select", RESNET, "--configs", path)
    assert (facts["selected"], facts["arch"], facts["invalid"][0]["line"]) == (None, "gfx942", 8)
    assert "128 images" in invoke("igemm", "select", RESNET, "--configs", path, "--all").stdout
    facts = facts_of("select", RESNET, "--configs", path, "--dtype", "float16")
    assert facts["invalid"][0]["reason"] == "it is for fwd nchw fp32"


def test_offsets_have_32_bits():
    split = facts_of("select", "conv -n 4096 -c 1 -H 512 -W 1024 -k 1 -y 1 -x 1")
    assert split["gemm"]["launches"] == 4
    huge = facts_of("select", "convfp16 -n 1 -c 1 -k 640 -H 3200 -W 3200 -y 1 -x 1")
    assert huge["valid"] == []
    assert "4 GiB" in huge["invalid"][0]["reason"]


@pytest.mark.parametrize(
    "name", ["bwd_nchw_fp32", "bwd_nchw_fp16", "bwd_nhwc_fp32", "bwd_nhwc_fp16"]
)
def test_backward_lists_are_well_formed(name, tmp_path):
    tunables = golden(name)
    config = read_config(saved(tmp_path, config_text(tunables, "gfx908")))
    assert (list(config.tunables.values()), config.errors) == (tunables, [])
    refused = sum("MISA refuses nxb = 1" in x.message for x in config.warnings)
    assert refused == len(tunables) * ("nhwc" in name)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "").replace("#", ";").rstrip(),
        CLEAN.replace("'", '"')
        .replace("\n", " \n\t")
        .replace("[igemm_fwd_gtc]", "[ igemm_fwd_gtc ]"),
        CLEAN.replace("'", "").replace("2, 2, 1]", "2, 2, 1,]"),
        CLEAN.replace("wave_tile_k", "#").replace("tensor_layout", "#"),
        CLEAN + "gemm_k_global_split = 1\nx = {'a' = 1}\ny = (1, 9, 2)\nz = 0.5",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    config = read_config(saved(tmp_path, text))
    assert (list(config.tunables.values()), config.errors, config.warnings) == ([FIRST], [], [])


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("= 64", "= 48", 9, "no multiple of wave_tile_m"),
        ("= 64", "= 6.4", 12, "must be a whole number"),
        ("= 64", "= 0", 12, "must be a whole number"),
        ("= 64", "64", 12, "neither [section] nor key = value"),
        ("[1, 2, 2, 1]", "[1, 2, 4, 1]", 19, "covers 512 along axes 2 and 3"),
        ("[1, 2, 2, 1]", "[1, 2, 2]", 19, "four positive"),
        ("[1, 2, 2, 1]", "(1, 5)", 19, "covers 1536"),
        ("[1, 2, 2, 1]", "__import__('os')", 19, "four positive"),
        ("[1, 2, 1, 128]", "[1, 2, 1, 64]", 20, "arranges 128 threads"),
        ("nxb                      = 1", "nxb = 3", 26, "does not divide"),
        ("nxb                      = 1", "nxb = 1\nnxb = 4", 27, "already given on line 26"),
        ("nxe                      = 0", "nxe = 2", 27, "0 or 1"),
        ("nxe", "# nxe", 8, "lacks nxe"),
        ("'fwd'", "'bwd'", 24, "under [igemm_fwd_gtc]"),
        ("'fp32'", "'fp33'", 25, "one of fp32"),
        ("fwd_gtc]", "fwd_gct]", 8, "did you mean 'igemm_fwd_gtc'"),
        ("[codegen]", "", 2, "before any [section]"),
    ],
)
def test_check_names_the_line(old, new, line, message, tmp_path):
    errors = facts_of("check", saved(tmp_path, CLEAN.replace(old, new, 1)), status=1)["errors"]
    assert any(x["line"] == line and message in x["message"] for x in errors), errors


def test_a_chip_as_rocm_names_it(tmp_path):
    for name in ("gfx90a:sramecc+:xnack-", "hip:gfx90a", "GFX90A"):
        assert facts_of("check", saved(tmp_path, CLEAN), "--arch", name)["arch"] == "gfx90a"
    facts = facts_of("check", saved(tmp_path, CLEAN.replace("gfx908", "gfx942:xnack-")))
    assert (facts["arch"], facts["warnings"]) == ("gfx942", [])


def test_a_dash_for_the_file_prints_the_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke("igemm", "configs", "--original", "-o", "-").stdout.startswith(CLEAN)
    assert not list(tmp_path.iterdir())


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    link, pipe, file = tmp_path / "link", tmp_path / "pipe", saved(tmp_path, "")
    link.symlink_to(file)
    write_file(link, b"new")
    assert (link.is_symlink(), file.read_bytes()) == (True, b"new")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"new")
        assert (pipe.is_fifo(), reader.read()) == (True, b"new")


def test_check_goes_on_after_an_error(tmp_path):
    deep = FIRST._replace(
        gemm_k_per_block=64,
        tensor_a_thread_lengths=(1, 32, 2, 1),
        tensor_b_thread_lengths=(1, 32, 1, 1),
    )
    tunables = [FIRST, deep, FIRST._replace(direction="bwd"), FIRST._replace(nxb=2)]
    path = saved(tmp_path, config_text(tunables, "gfx90a"))
    assert invoke("igemm", "check", path, status=1).stdout.splitlines() == [
        f"{path}:33: error: it needs 131,072 bytes of LDS, and gfx90a allows 65,536",
        f"{path}:68: error: a file has one direction, but this is bwd and line 8's is fwd",
        f"{path}:92: warning: MISA refuses nxb = 2: for nchw it takes "
        "1, 4, 8, 16, 32, 64, 128, 256",
        "2 of 4 tunables are well formed for gfx90a; 2 error(s), 1 warning(s)",
    ]
    assert "line 33" in invoke("igemm", "select", RESNET, "--configs", path, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["configs", "--precision", "bf16"], "no precision 'bf16'; choose from: fp32, fp16"),
        (["configs", "--arch", "gfx1100"], "gfx908, gfx90a, gfx942"),
        (["configs", "-o", "no/such/folder"], "cannot write no/such/folder"),
        (["check", "missing.config"], "cannot read missing.config"),
        (["check", __file__], "is no list of tunables"),
        (["select", "conv -F 2"], "see --pass forward"),
        (["select", "conv -F 1 -m trans"], "see --pass input-grad"),
        (["select", "conv -O NHWC"], "only for NCHW"),
        (["select", "conv -_ 3"], "two spatial axes"),
        (["select", "convbfp16 -n 1"], "not bfloat16"),
        (["select", "i", "i=2"], "for convolutions"),
    ],
)
def test_bad_input(arguments, message):
    done = invoke("igemm", *arguments, "--json", status=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
