"""HIP exports through AMD's compilers. None of this needs a GPU."""

import numpy as np
import pytest
from amd_code import compile_code_object, prove
from exports import KINDS, Export, random_problem, run
from support import seeds

import einsmith as es
from einsmith.bench.suites import suite
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import read_problem
from einsmith.ir.dtypes import as_dtype
from einsmith.targets.gpu.devices import AMD_DEVICES

pytest.importorskip("ziglang")

FORMS = [
    (chip, dtype) for dtype in ("float32", "float16", "bfloat16", "float64") for chip in AMD_DEVICES
]
LAYER = "y[m,p] = gelu(sum(x[c,2*p+r-1] * w[m,c,r]) + b[m])", {"m": 64, "p": 300, "c": 32, "r": 3}


def check(problem, at):
    chip, dtype = FORMS[at * 5 % len(FORMS)]
    proof = prove(problem, as_dtype(dtype), AMD_DEVICES[chip])
    assert (proof.faults, proof.is_tiled) == ([], True)
    assert bool(proof.count("v_mfma")) == ((chip, dtype) != ("gfx908", "float64"))
    assert all(0 < kernel.lds_bytes <= 65536 for kernel in proof.kernels)
    return proof


@pytest.mark.parametrize(
    "at", [at if at % 7 == 0 else pytest.param(at, marks=pytest.mark.slow) for at in range(48)]
)
def test_a_contraction_of_tccg(at):
    assert check(suite("tccg-all", 0)[at].problem, at).count("global_load_dwordx4")


@pytest.mark.parametrize(
    ("at", "line"),
    list(
        enumerate(
            [
                "conv -n 256 -c 192 -H 28 -W 28 -k 192 -I NHWC -O NHWC -f NHWC -F 1",
                "convfp16 -n 120 -c 128 -H 38 -W 38 -k 128 -p 1 -q 1 -F 2",
                "convbfp16 -n 400 -c 256 -H 7 -W 7 -k 1024 -y 7 -x 7 -F 4",
                "convfp16 -n 128 -c 3 -H 227 -W 227 -k 64 -y 11 -x 11 -u 4 -v 4 -F 1 -b 1",
                "convbfp16 -n 64 -c 256 -k 256 -g 32 -H 56 -W 56 -p 1 -q 1 -u 2 -v 2 -F 1",
                "convfp16 -n 64 -c 3 -k 64 -H 224 -W 224 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2 -F 1",
            ]
        )
    ),
)
def test_a_convolution_of_miopen(at, line):
    layer, device = read_problem(f"MIOpenDriver {line}", {}), [*AMD_DEVICES.values()][at % 3]
    proof = prove(layer, as_dtype(layer.command.dtype), device)
    assert (proof.faults, bool(proof.count("v_mfma"))) == ([], True)


@pytest.mark.parametrize(
    ("chip", "text"),
    [
        ("gfx942", "ik,kj->ij"),
        pytest.param("gfx90a", "ki,jk->ij", marks=pytest.mark.slow),
        pytest.param("gfx908", "ik,jk->ij", marks=pytest.mark.slow),
    ],
)
def test_bytes_go_through_the_matrix_cores(chip, text):
    problem = read_problem(text, dict.fromkeys("ijk", 4096))
    proof = prove(problem, as_dtype("int8"), AMD_DEVICES[chip])
    assert (proof.faults, bool(proof.count("v_mfma_i32"))) == ([], True)


def test_a_filter_is_loaded_in_vectors_across_its_taps():
    sizes = {"n": 32, "c": 64, "m": 128, "h": 56, "w": 56, "r": 3, "s": 3, "pad": 1}
    assert check(read_problem("conv", sizes), 0).count("global_load_dwordx4")


@seeds(1, 48)
def test_any_export_compiles(seed, tmp_path):
    problem, dtype = random_problem(np.random.default_rng(seed), KINDS[(seed + 2) % 4])
    chip = list(AMD_DEVICES)[seed % 3]
    Export(tmp_path, problem, dtype, seed // 4 % 2 == 0, AMD_DEVICES[chip])
    if "ENTRY void" in (source := (tmp_path / "f.hip").read_text()):
        assert compile_code_object(source, chip).binary.startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_rocm_builds_the_launcher(dynamic, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    Export(tmp_path, make_formula(*LAYER), "float16", dynamic, AMD_DEVICES["gfx90a"])
    flags = ["-std=c++17", "-O3", "--offload-arch=gfx90a", "-Wall", "-Werror", "-x", "hip"]
    run(tmp_path, "hipcc", *flags, "f_launch.hip", "f_test.c", "-o", "f_test")
    assert b"hipGetErrorString" in (tmp_path / "f_test").read_bytes()
    run(tmp_path, "cmake", "-S", ".", "-B", "build")
    run(tmp_path, "cmake", "--build", "build")
    assert (tmp_path / "build/f_test").exists()


def test_python_explains_and_exports_but_does_not_call(tmp_path):
    kernel = es.compile(*LAYER, dtype="bfloat16", target="HIP:gfx908")
    assert kernel.explain().data["target"] == "hip:gfx908"
    assert "bfloat16 MFMA" in kernel.explain()
    assert "has not run on a GPU" in kernel.explain()
    assert "__builtin_amdgcn_mfma" in kernel.source
    assert {"f.h", "f.hip", "f_launch.hip", "f_test.c"} < {
        x.name for x in kernel.export(tmp_path, "f")
    }
    with pytest.raises(ValueError, match="belongs to the export 'f'"):
        kernel.export(tmp_path, "f_launch")
    for name in ("int4", "dim3", "DEVICE"):
        with pytest.raises(ValueError, match="code for a GPU already has"):
            kernel.export(tmp_path, name)
    with pytest.raises(TypeError, match="export it"):
        kernel(x=np.ones((32, 600)), w=np.ones((64, 32, 3)), b=np.ones(64))
    with pytest.raises(ValueError, match="cannot be tuned"):
        kernel.tune()
    with pytest.raises(ValueError, match="hip:gfx908, hip:gfx90a, hip:gfx942"):
        es.compile(*LAYER, target="hip:gfx1100")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gfx90a_flushes_subnormal_numbers_only_if_allowed(dtype):
    def explained(**options):
        sizes = dict.fromkeys("ijk", 1024)
        return str(
            es.compile("ik,kj", sizes, dtype=dtype, target="hip:gfx90a", **options).explain()
        )

    assert "float32 MFMA" in explained()
    assert f"{dtype} MFMA" in explained(precision="tf32")


@pytest.mark.slow
@pytest.mark.parametrize("at", [8, 11, 20])
def test_gfx90a_widens_16_bit_operands_within_its_registers(at):
    problem, device = suite("tccg-all", 0)[at].problem, AMD_DEVICES["gfx90a"]
    proof = prove(problem, as_dtype("float16"), device, allows_tf32=False)
    # Four elements fill a vector of LDS once they are widened, so their load has only 8 bytes.
    assert set(proof.faults) <= {"no 16-byte load"}
    assert proof.count("v_mfma")
