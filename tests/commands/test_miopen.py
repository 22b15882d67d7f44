"""MIOpenDriver lines as problems."""

import json

import numpy as np
import pytest
from support import invoke, shared_file

import einsmith as es
from einsmith.bench.calls import call_for
from einsmith.bench.peers import Setting
from einsmith.bench.worker import make_operands
from einsmith.frontends.cases import read_cases
from einsmith.frontends.convolution import Convolution
from einsmith.frontends.formula import Formula
from einsmith.frontends.presets import problem_in, read_problem
from einsmith.frontends.problem import parse_sizes

FLAGS = "-n 2 -c 6 -H 9 -W 11 -k 4 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3 -m conv -g 2 -F 1 -t 1"
LINE = f"MIOpenDriver convfp16 {FLAGS}"
MEANT = Convolution(2, 6, 4, (9, 11), (3, 2), (2, 1), (1, 3), ((1, 1), (0, 0)), 2)
SIZES = "n=2 c=6 h=9 w=11 m=4 r=3 s=2 pad_h=1 stride_h=2 dilation_w=3 groups=2"
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{LINE}"


def explained(*arguments):
    return json.loads(invoke("explain", *arguments, "--json").stdout)


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        LOGGED,
        f"[rank0]: 12:00:01 \x1b[32m{LOGGED}\x1b[0m",
        f"root@box:/opt/rocm# MIOPEN_FIND_MODE=1 /opt/rocm/bin/{LINE} 2>&1 | tee out.log",
        f'"C:\\Program Files\\MIOpenDriver.exe" convfp16 {FLAGS}',
        f"`{LINE}`",
        f'"{LINE}",',
        f"convfp16 {FLAGS}  # from a list of tests",
        LINE.replace(" -", " \\\n  -"),
        LINE.replace(" -", " \\\r\n\t-"),
        LINE.replace(" -k", "\n-k").replace("-u ", "-u\n"),
        LINE.replace(" ", "\N{NO-BREAK SPACE}").replace("-", "\N{EN DASH}"),
        f"{LINE.replace('-n 2', '-n 7')} --batchsize=2 -S -1 -w 2 -V 0 -# 0 --dilation_d 0",
        f"MIOpen(HIP): Info [Find] conv\n{LOGGED}\nMIOpenDriver bnorm -n 2\n{LINE} -i 1\nDone.",
    ],
)
def test_a_line_as_it_is_pasted(text, tmp_path):
    (tmp_path / "log").write_bytes(f"\ufeff# A note\n\n{text}\n".encode())
    for layer in (problem_in(text, {}), problem_in(str(tmp_path / "log"), {})):
        assert (layer.convolution, layer.command.dtype) == (MEANT, "float16")


def test_every_reported_line():
    path = shared_file("workloads/miopen_commands.txt")
    lines = [x for x in path.read_text().splitlines() if x.startswith("MIOpenDriver")]
    cases = read_cases(path)
    assert [case.problem for case in cases] == [read_problem(line, {}) for line in lines]
    assert cases[0].problem.convolution.shape("y") == (128, 64, 55, 55)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("-t 1", (100, 32, 30, 30)),
        ("-_ 3 -! 8 -@ 2 -$ 1 -# 2 -^ 3", (100, 32, 4, 30, 30)),
        ("-z same -y 5 -p 9", (100, 32, 32, 32)),
        ("-z same -u 2 -W 33 -v 2", (100, 32, 15, 17)),
        ("-z valid -p 9", (100, 32, 30, 30)),
        ("-m trans -u 2 -p 1 -Y 1", (100, 32, 64, 34)),
    ],
)
def test_output_shapes(flags, shape):
    layer = read_problem(f"MIOpenDriver conv {flags}", {})
    assert layer.convolution.shape(layer.which.tensors[-1]) == shape


def test_notation_that_mentions_the_driver_is_notation():
    text = f"y[conv,n] = x[2 * conv -n + 3]  # as in {LINE}"
    assert isinstance(read_problem(text, {"conv": 2, "n": 2}), Formula)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["conv", "trans"])
@pytest.mark.parametrize("mask", ["1", "2", "4"])
def test_what_bench_runs_is_what_pytorch_computes(mode, mask):
    torch = pytest.importorskip("torch")
    line = f"conv {FLAGS} -m {mode} -F {mask} -b 1 -Y 1 -f NHWC -O NHWC"
    layer = read_problem(line, {})
    operands = make_operands(layer, "float64")
    given = dict(zip({"1": "xwb", "2": "yw", "4": "yx"}[mask], operands, strict=True))
    if (mode, mask) == ("trans", "4"):
        given["x"], given["y"] = operands

    function, w = torch.nn.functional.conv2d, (4, 3, 3, 2)
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 3), "groups": 2}
    if mode == "trans":
        function, w = torch.nn.functional.conv_transpose2d, (6, 2, 3, 2)
        options["output_padding"] = (1, 0)
    x, w, b = (
        torch.tensor(given.get(name, np.zeros(shape)), requires_grad=True)
        for name, shape in (("x", (2, 6, 9, 11)), ("w", w), ("b", 4))
    )
    wanted = function(x, w, b, **options)
    if mask != "1":
        (wanted,) = torch.autograd.grad(wanted, x if mask == "2" else w, torch.tensor(given["y"]))

    ours, theirs, plain = (
        np.asarray(call_for(peer, layer, operands, "float64", Setting("float64", 1))())
        for peer in ("einsmith", "torch", "numpy")
    )
    for result in (ours, theirs, plain.reshape(ours.shape)):
        np.testing.assert_allclose(result, wanted.detach().numpy(), atol=1e-12)
    for name, array in (*given.items(), ({"1": "y", "2": "x", "4": "w"}[mask], ours)):
        assert (np.moveaxis(array, 1, -1) if name in "wy" else array).flags.c_contiguous


def test_explain_takes_the_lines_settings_unless_told():
    preset = ["conv", SIZES]
    line = f"{LINE} -F 4 -I NHWC -f NHWC -O NHWC"
    own = ["--dtype", "float16", "--pass", "filter-grad", "--layout", "channels-last"]
    usual = ["--dtype", "float64", "--pass", "forward", "--layout", "channels-first"]
    assert explained(line) == explained(*preset, *own)
    assert explained(line, *usual) == explained(*preset)


def test_a_line_with_no_quotes(tmp_path):
    assert explained(*f"./bin/{LINE} -S -1".split()) == explained(LINE)
    assert explained("conv", *FLAGS.split(), "--dtype", "float16") == explained(LINE)
    invoke("emit", *LINE.split(), "--bias", "1", "-O", "NHWC", "-o", tmp_path, "--name", "layer")
    header = (tmp_path / "layer.h").read_text()
    for array in ("x[2][2][3][9][11]", "b[2][2]", "y[2][5][8][2][2]"):
        assert array in header


@pytest.mark.parametrize(("short", "name"), [("fp16", "float16"), ("BF16", "bfloat16")])
def test_a_type_and_a_chip_as_rocm_spells_them(short, name):
    line, target = "MIOpenDriver conv -n 1 -F 1", "hip:gfx90a:sramecc+:xnack-"
    facts = json.loads(
        invoke("explain", line, "--dtype", short, "--target", target, "--json").stdout
    )
    assert (facts["dtype"], facts["target"]) == (name, "hip:gfx90a")


def test_several_passes():
    assert "also asks for filter-grad" in invoke("explain", f"{LINE} -F 6").stderr
    assert invoke("explain", f"{LINE} -F 6", "--pass", "forward").stderr == ""
    names = [layer.name for layer in es.map(f"{LINE} -F 5").layers]
    assert names == ["line1:forward", "line1:filter-grad"]


def test_an_int8_convolution_has_a_result_that_holds_its_sums(tmp_path):
    assert "int32" in invoke("emit", f"convint8 {FLAGS}", "-o", tmp_path).stderr
    assert "int32_t *y" in (tmp_path / "contraction.h").read_text()
    assert "see --dtype" in invoke("bench", f"convint8 {FLAGS}", status=2).stderr


def test_map():
    sizes = parse_sizes(SIZES)
    assert es.map(LOGGED).edp == es.map("conv", sizes).edp
    assert es.map(f"{LINE} -b 1 -m trans").edp == es.map("transposed-conv", sizes, bias=True).edp
    assert es.map(LINE, which="input-grad").edp == es.map("conv", sizes, which="input-grad").edp


def test_lines_in_a_table(tmp_path):
    path = tmp_path / "problems.csv"
    path.write_text(f'name,subscripts,sizes\nlayer,{LINE} -F 3,\nproduct,"ik,kj",i=2 j=2 k=2\n')
    assert [x.name for x in es.map(path).layers] == ["layer:forward", "layer:input-grad", "product"]
    path.write_text(f'model,command,calls\nfirst,"{LINE}",3\nsecond,{LINE} -n 4,yes\n')
    assert [x.problem.convolution.batch for x in read_cases(path)] == [2, 4]
    assert "the second on line 3" in invoke("explain", path, status=2).stderr
    path.write_text(f"{LINE}\n\n{LINE} -n two\n")
    assert "problems.csv, line 3: -n" in invoke("bench", path, status=2).stderr


@pytest.mark.slow
def test_bench_makes_a_run_for_each_type(tmp_path):
    (tmp_path / "log").write_text(f"{LOGGED} -F 3 -b 1\nMIOpenDriver conv {FLAGS} -O NHWC\n")
    runs = json.loads(invoke("bench", tmp_path / "log", "--json").stdout)["runs"]
    assert [(run["dtype"], [x["correct"] for x in run["cases"]]) for run in runs] == [
        ("float16", [True, True]),
        ("float32", [True]),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./bin/MIOpenDriver pool -n 2"], "no convolution of MIOpenDriver's"),
        (["MIOpenDriver convfp8 -n 2"], "convfp8 is not one of"),
        ([f"{LINE} --in_hh 3"], "'--in_hh' is not a flag"),
        ([f"{LINE} -n"], "-n (--batchsize) has no value"),
        ([f"{LINE} -n -c 3"], "-n (--batchsize) has no value"),
        ([f"{LINE} -n 1,024 -c 8"], "not '1,024'"),
        ([f"{LINE} -u 0"], "-u (--conv_stride_h) must be at least 1"),
        ([f"{LINE} -H 99999999999"], "less than 2^31"),
        ([f"{LINE} -F 8"], "-F (--forw) must be one of"),
        ([f"{LINE} -I CHWN"], "NHWC"),
        ([f"{LINE} -g 4"], "-g 4 does not divide -c 6"),
        ([f"{LINE} -y 30"], "the window spans 30"),
        ([f"{LINE} --pad_val 1"], "has only 0"),
        ([LINE, "n=3"], "sizes of its own"),
    ],
)
@pytest.mark.parametrize("command", ["explain", "bench", "map"])
def test_bad_lines(command, arguments, message):
    done = invoke(command, *arguments, "--json", status=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
