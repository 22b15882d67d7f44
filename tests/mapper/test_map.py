"""`es.map` and `einsmith map`, as users meet them."""

import csv
import json
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest
import yaml
from support import shared_file

import einsmith as es

TINY = """\
- {name: Main, type: memory, read_pj: 50, write_pj: 50, read_bw: 4, write_bw: 4}
- {name: Rows, type: fanout, mesh: 8, dims: [M, K]}
- {name: Buffer, type: memory, size: 64, read_pj: 1, write_pj: 1}
- {name: MAC, type: compute, mac_pj: 0.5}
"""
GEMM = "gemm", {"m": 48, "k": 60, "n": 20}
CONV = {"c": 8, "m": 12, "p": 14, "q": 14, "r": 3, "s": 3}


def command(*arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "einsmith", "map", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done


def tiny(at=0, **changes):
    levels = yaml.safe_load(TINY)
    levels[at] |= changes
    return levels


def test_the_command_prints_what_the_function_returns(tmp_path):
    sizes = {"C": 128, "M": 256, "P": 56, "Q": 56, "R": 3, "S": 3, "Pstride": 2, "Qstride": 2}
    problem = ["conv", *(f"{name}={size}" for name, size in sizes.items()), "--arch", "eyeriss"]
    printed, result = (
        json.loads(command(*problem, "--json").stdout),
        es.map("conv", sizes, "eyeriss"),
    )
    assert printed | {"seconds": 0} == result.to_dict() | {"seconds": 0}
    assert (printed["optimal"], printed["architecture"]) == (True, "eyeriss_conv")
    assert printed["edp"] == pytest.approx(printed["energy_pj"] * 1e-12 * printed["latency_cycles"])

    (tmp_path / "found.json").write_text(json.dumps(printed))
    text = command(*problem, "--mapping", tmp_path / "found.json").stdout
    assert f"{printed['edp']:.6g} J*cycles" in text
    assert "bound by compute" in text
    assert "parallel for S in range(3):" in text


@pytest.mark.parametrize("arch", ["eyeriss", "gemmini", "simba", "tpu"])
def test_a_contraction_maps_as_its_matrix_product(arch):
    sizes = {"a": 6, "b": 8, "c": 10, "d": 6, "i": 4, "j": 5}
    result, product = es.map("abcd,ijcd->ijab", sizes, arch), es.map(*GEMM, arch)
    assert result.binding == {"M": ["a", "b"], "K": ["c", "d"], "N": ["i", "j"]}
    assert (result.edp, result.mapping) == (product.edp, product.mapping)


@pytest.mark.parametrize(
    ("problem", "sizes", "arch", "binding"),
    [
        ("nk,km->nm", "nkm", "eyeriss", "M=m K=k N=n"),
        ("mn,nk->mk", "mnk", "eyeriss", "M=m K=n N=k"),
        ("y[i,j] = sum(x[i,l] * w[l,j])", "ijl", "eyeriss", "M=j K=l N=i"),
        ("k,kj->j", "kj", "eyeriss", "M=j K=k"),
        ("cp,ck->pk", "cpk", "gemmini", "M=p K=c N=k"),
        ("ij->i", "ij", "eyeriss", "M=i K=j"),
        ("bik,bkj->bij", "bikj", "eyeriss", "G=b M=i K=k N=j"),
        ("ik,kj->ij", "ikj", "eyeriss_conv", "M=i C=k Q=j"),
        ("y[f,i,j] = sum(x[e,i+u,j+v] * h[f,e,u,v])", "fijeuv", "simba", "M=f C=e P=i Q=j R=u S=v"),
        ("y[f,i] = sum(h[f,u] * x[f,2*i-u])", "fiu", "eyeriss", "M=f Q=i S=u"),
        ("y[f,i+u] += sum(h[f,e,u] * x[e,i])", "fieu", "eyeriss", "M=f C=e Q=i S=u"),
    ],
)
def test_indices_bind_by_name_or_by_role(problem, sizes, arch, binding):
    result = es.map(problem, dict.fromkeys(sizes, 4), arch)
    assert " ".join(f"{x}={''.join(y)}" for x, y in result.binding.items()) == binding


def test_bind_overrides_and_may_share_a_name():
    sizes = {"i": 3, "k": 5, "j": 56}
    swapped = es.map("ik,kj->ij", sizes, bind={"j": "M"})
    assert swapped.edp == es.map("gemm", {"m": 56, "k": 5, "n": 3}).edp
    batched = ("bik,bkj->bij", sizes | {"b": 4}, "eyeriss")
    shared = es.map(*batched, bind={"b": "m"})
    assert shared.dimensions == {"B": 4, "I": 3, "K": 5, "N": 56}
    assert shared.edp < es.map(*batched).edp


def test_a_mistyped_dimension_is_noted():
    assert "constrains KK" in es.map(*GEMM, tiny(1, dims=["M", "KK"])).notes[0]


def test_a_convolution_on_an_architecture_for_matrices():
    mapping = {"Main": "P14 Q14", "Rows": "R3 S3"}  # Both are summed, and so answer to K.
    result = es.map("conv", CONV | {"c": 1, "m": 1}, tiny(1, mesh=9), mapping=mapping)
    assert result.utilisation == 1


def test_a_preset_keeps_the_names_of_its_sizes():
    sizes = {"c": 2, "m": 3, "p": 16, "r": 5}
    for preset in ("conv", "transposed-conv"):
        assert es.map(preset, sizes).dimensions == {x.upper(): n for x, n in sizes.items()}
    gradient = es.map("conv", CONV, which="filter-grad")
    assert (gradient.macs, gradient.counts["DRAM"][5]) == (prod(CONV.values()), 8 * 12 * 9)


def test_terms_and_pairs_of_factors_are_layers():
    sizes = {"i": 8, "j": 6, "k": 4, "l": 2}
    chain = es.map("ik,kl,lj->ij", sizes)
    assert [x.macs for x in chain.layers] == [8 * 4 * 2, 8 * 2 * 6]
    text = "y[i,j] = relu(sum(a[i,k] * b[k,j]) + sum(c[i,l] * d[l,j]) + e[j])"
    first, second = es.map(text, sizes).layers
    assert (first.counts["DRAM"][2], second.counts["DRAM"][2]) == (0, 8 * 6)
    assert "relu" in es.map(text, sizes).notes[0]


@pytest.mark.parametrize(
    "text", ["ii->i", "i,j->ij", "ij,ij->", "y[i,j] = relu(x[i,j])", "y[i] = sum(x[i+j,i] * w[j])"]
)
def test_odd_statements_map(text):
    sizes = {x: 6 for x in "ij" if x in text}
    result = es.map(text, sizes)
    assert (result.optimal, result.macs) == (True, prod(sizes.values()))


def test_a_single_multiply_add():
    assert es.map("gemm", dict.fromkeys("mnk", 1), tiny()).counts["Main"] == [1, 1, 0, 0, 0, 1]


def test_bert():
    result = es.map("bert", {"embedding": 64, "sequence": 32, "heads": 4, "feed-forward": 64})
    assert (len(result.layers), result.searches) == (6, 4)
    assert result.macs == 32 * (6 * 64 * 64 + 2 * 32 * 64)
    assert result.energy_pj == pytest.approx(sum(x.count * x.energy_pj for x in result.layers))
    assert 0.5 * result.edp < result.lower_bound <= result.edp
    for layer in es.map("BERT-large", arch="tpu").layers:
        assert es.map(f"bert_large_{layer.name}", arch="tpu").edp == layer.edp


def test_shipped_layers_by_name():
    assert es.map("vgg16:L4").edp == es.map("i").edp
    assert es.map("ResNet18").layers[0].edp == es.map("III").edp


def test_the_shipped_networks_are_the_published_ones():
    """The weights are torchvision's parameters, less biases and batch normalisation."""
    for name, layers, macs, weights in (
        ("resnet18", 21, 1_814_073_344, 11_689_512 - 1_000 - 9_600),
        ("vgg16", 16, 15_470_264_320, 138_357_544 - 13_416),
    ):
        result = es.map(name)
        assert (len(result.layers), result.macs) == (layers, macs)
        sizes = [[x.dimensions.get(y, 1) for y in "MCKRS"] for x in result.layers]
        assert sum(map(prod, sizes)) == weights
    assert es.map("resnet18:layer3.0.conv1").dimensions["M"] == 256
    with pytest.raises(ValueError, match="did you mean 'resnet18:layer"):
        es.map("resnet18:layer5.0.conv1")


@pytest.mark.parametrize("name", ["resnet18_L10", "vgg16_L3+"])
def test_a_mapping_that_the_first_release_saved(name):
    path = Path(__file__).parents[1] / "released" / f"map_{name}.json"
    saved = json.loads(path.read_text())
    result = es.map(saved["problem"], mapping=path)
    assert (result.counts, result.edp) == (saved["counts"], saved["edp"])
    assert "FactorFlow's layers" in result.notes[0]


def test_an_onnx_model_maps_layer_by_layer(tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx_models import resnet50

    onnx.save(resnet50(), tmp_path / "net.onnx")
    result = es.map(tmp_path / "net.onnx", {"batch": 2})
    assert (len(result.layers), result.searches, result.optimal) == (54, 24, True)
    assert result.macs == 2 * 4_089_184_256
    assert {"Relu", "Add", "MaxPool"} <= {x["operator"] for x in result.skipped}
    assert "49 Relu" in str(result)


def test_padding_fills_the_array():
    sizes = {"m": 167, "k": 61, "n": 31}
    plain, padded = es.map("gemm", sizes, remainders=False), es.map("gemm", sizes, pad=True)
    assert padded.padded["M"] == 168
    assert padded.edp < plain.edp / 50
    assert padded.tried[0] == plain.dimensions
    assert padded.edp == es.map("gemm", plain.dimensions | padded.padded, remainders=False).edp
    assert es.map("gemm", sizes, pad=True, mapping=padded.mapping).edp == padded.edp
    assert "M: 167, 168" in str(padded)


def test_the_front_has_the_best_of_each_objective():
    front = es.map("harsh2", pareto=True).front
    assert len(front) > 1
    assert front[0]["latency_cycles"] == es.map("harsh2", objective="latency").latency_cycles
    assert front[-1]["energy_pj"] == pytest.approx(es.map("harsh2", objective="energy").energy_pj)
    assert min(x["edp"] for x in front) == pytest.approx(es.map("harsh2").edp)


def test_a_sweep_as_a_table_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "arch.yaml").write_text(TINY.replace("Main", "=Main"))
    sweeps = ["--sweep", "buffer.size=2,16,64", "--sweep", "=Main.read_bw=1,4"]
    outputs = ["--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"]
    done = command(
        "gemm", "m=48", "k=60", "n=20", "--arch", tmp_path / "arch.yaml", *sweeps, *outputs
    )
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["'=Main.read_bw"] for row in rows] == ["1", "4"] * 3
    assert "Buffer: the tiles of in and w and out take 3 values" in rows[0]["error"] in done.stdout
    assert float(rows[3]["edp"]) == es.map(*GEMM, tiny(2, size=16)).edp
    assert rows[3]["mapping"].startswith("'=Main: ")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [{}, {"pareto": True}, {"problem": "bert"}])
def test_every_result_saves(options, tmp_path):
    pytest.importorskip("matplotlib")
    from einsmith.mapper import saving

    result = es.map(**{"problem": "MB6"} | options).to_dict()
    saving.save_csv(result, tmp_path / "out.csv")
    saving.save_plot(result, tmp_path / "out.svg")
    rows = result.get("layers") or result["front"] or result["levels"]
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + len(rows)
    assert "energy (pJ)" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "mine:\n" + TINY,
        "\ufeff# A title\r\n\r\n" + TINY.replace("\n", "\r\n"),
        TINY.replace("read_pj", "Read-PJ").replace("[M, K]", "m k").replace("memory", "Memory"),
        TINY.replace("size: 64", "size: 6.4e1, keeps: [IN, W, Out]"),
        TINY.replace("size: 64", "size: 064, read_bw: inf"),
        json.dumps(yaml.safe_load(TINY), indent=2),
    ],
)
def test_an_architecture_as_people_write_it(text, tmp_path):
    (tmp_path / "arch.yaml").write_bytes(text.encode())
    assert es.map(*GEMM, tmp_path / "arch.yaml").counts == es.map(*GEMM, tiny()).counts


def test_one_of_several_architectures_in_a_file(tmp_path):
    path = tmp_path / "all.yaml"
    path.write_text(f"small:\n{TINY}large:\n{TINY.replace('64', '640')}")
    assert es.map(*GEMM, f"{path}:large").edp == es.map(*GEMM, tiny(2, size=640)).edp
    with pytest.raises(ValueError, match="name one, as in FILE:NAME, of: small, large"):
        es.map(*GEMM, path)


@pytest.mark.parametrize(
    "mapping",
    [
        "{main: 'm6, K=60 N 20 P1', ROWS: M8, MAC: }",
        {"Main": {"M": 6, "K": 60, "N": 20}, "Rows": ["M8"]},
    ],
)
def test_a_mapping_as_people_write_it(mapping):
    assert es.map(*GEMM, tiny(), mapping=mapping).mapping == {"Main": "M6 K60 N20", "Rows": "M8"}


def test_timeloops_files():
    folder = shared_file("mapper/timeloop/v0.4/conv1d-oc-3level")
    files = folder / "prob/conv1d+oc.prob.yaml", None, folder / "arch/3level.arch.yaml"
    given = es.map(
        *files, mapping=folder / "map/conv1d+oc-3level-bypass.map.yaml", free_drains=True
    )
    assert given.counts == {
        "MainMemory": [18, 96, 0, 0, 0, 512],
        "GlobalBuffer": [1536, 1536, 0, 18, 96, 0],
        "RegisterFile": [0, 0, 1024, 0, 0, 1536],
    }
    folder = folder.with_name("eyeriss")
    run = folder / "ref-output/timeloop-mapper"
    arch = [folder / "arch/eyeriss_like.yaml", f"{run}.stats.txt"]
    files = folder / "prob/VGG02_layer5.yaml", None, arch
    theirs = es.map(*files, mapping=f"{run}.map.yaml", free_drains=True)
    assert theirs.latency_cycles == 5505024
    assert es.map(*files, free_drains=True).edp < theirs.edp


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "eyeris"}, "did you mean 'eyeriss'"),
        (
            {"arch": tiny(2, szie=3)},
            "level Buffer: there is no memory key 'szie'; did you mean 'size'",
        ),
        ({"arch": tiny(2, size=-1)}, "level Buffer: `size` must be a whole number"),
        ({"arch": tiny(2, read_pj=float("nan"))}, "level Buffer: `read_pj` must be a number"),
        ({"arch": tiny(1, type="fan")}, "level Rows: there is no type 'fan'"),
        ({"arch": tiny()[:-1]}, "the last level"),
        ({"arch": tiny(1, name="Main")}, "two levels are named 'Main'"),
        ({"arch": tiny(0, size=100)}, "Main: the tiles .* take 5,040 values, but `size` 100"),
        ({"arch": tiny(2, fixed={"N": 20, "M": 4})}, "Buffer: the tiles .* `size` 64"),
        ({"arch": tiny(1, fixed={"M": 16})}, "Rows: its loops take 16 instances, but `mesh` is 8"),
        ({"arch": tiny(1, fixed={"N": 2})}, "Rows: .* over N, which is not among its `dims`"),
        ({"mapping": {"DRAM": "M48 K60 N10"}}, "over N multiply to 10, but its size is 20"),
        ({"mapping": {"DRAN": "M48"}}, "did you mean 'DRAM'"),
        ({"mapping": {"DRAM": "M4 M12"}}, "DRAM has two loops over M"),
        ({"mapping": {"DRAM": "M4.5"}}, "DRAM: cannot read"),
        ({"objective": "enrgy"}, "did you mean 'energy'"),
        ({"bind": {"z": "M"}}, "there is no index 'z'"),
        ({"bind": {"m": "Z"}}, "there is no dimension 'Z'"),
        ({"sweep": {"GlobalBufer.size": [1]}}, "did you mean 'GlobalBuffer'"),
        ({"sweep": {"DRAM.mesh": [1]}}, "there is no memory key 'mesh'"),
        ({"sweep": {"SARows.fixed.Z": [1]}}, "cannot sweep SARows.fixed.Z"),
        ({"sweep": {"DRAM.read_bw": [1], "dram.read-bw": [2]}}, "swept twice"),
        ({"time_limit": -1}, "0 or more seconds"),
        ({"sizes": {"m": 0, "n": 1, "k": 1}}, "'m' .* has size 0"),
        ({"sizes": dict.fromkeys("mnk", 1 << 30)}, "the limit is 2\\^62"),
        ({"problem": "resnet81", "sizes": None}, "did you mean 'resnet18'"),
        ({"problem": "bert", "sizes": {"heads": 7}}, "heads=7 does not divide embedding=768"),
        ({"problem": "bert", "sizes": None, "pareto": True}, "for one layer"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        es.map(**{"problem": GEMM[0], "sizes": GEMM[1]} | options)


def test_an_onnx_model_at_sizes_that_it_cannot_take(tmp_path):
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    output = make.make_tensor_value_info("y", 1, None)

    def mapped(node, shapes, sizes):
        inputs = [
            make.make_tensor_value_info(x, 1, shape) for x, shape in zip("xw", shapes, strict=True)
        ]
        graph = make.make_graph([make.make_node(node, ["x", "w"], ["y"])], "g", inputs, [output])
        onnx.save(make.make_model(graph), tmp_path / "net.onnx")
        return es.map(tmp_path / "net.onnx", sizes)

    with pytest.raises(ValueError, match="cannot run at these sizes"):
        mapped("Conv", [(1, 3, "h"), (4, 3, 5)], {"h": 2})
    with pytest.raises(ValueError, match="no size is given for 'sequence_length'"):
        mapped("MatMul", [("sequence_length", 8), (8, 4)], {})
    assert "x[1, 8]" in mapped("MatMul", [("s0", 8), (8, 4)], {}).notes[0]


def test_an_input_is_not_overwritten_and_a_range_is_no_number(tmp_path):
    path = tmp_path / "arch.yaml"
    path.write_text(TINY)
    assert "one of the inputs" in command("MB6", "--arch", path, "--csv", path, status=2).stderr
    path.write_text(TINY.replace("mesh: 8", "mesh: 4:16"))
    with pytest.raises(ValueError, match="`mesh` must be a whole number, 1 or more, not '4:16'"):
        es.map("MB6", arch=path)


def test_bad_input_exits_2_with_one_line(tmp_path):
    (tmp_path / "arch.yaml").write_text(TINY.replace("size: 64,", "size: 64, size: 65,"))
    done = command("MB6", "--arch", tmp_path / "arch.yaml", "--json", status=2)
    assert (done.stdout, done.stderr) == (
        "",
        f"einsmith: {tmp_path}/arch.yaml: line 3: 'size' is given twice\n",
    )
