"""The kernels that the planner chooses, through NVIDIA's compilers. None of this needs a GPU."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from exports import Export, run
from fusions import TRIPLES
from plans import plan_for
from support import run_python

import einsmith as es
from einsmith.bench.suites import suite
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import LAYOUTS, in_variant, read_problem
from einsmith.frontends.problem import parse_sizes
from einsmith.planning.target import Policy
from einsmith.runtime.targets import gpu_named
from einsmith.targets.gpu.source import kernel_source
from einsmith.toolchain import nvrtc

pytest.importorskip("cuda.core")

SAMPLE = ["tccg01", "tccg12", "tccg28", "tccg31", "primes", "MB3", "lm12_batchdot_6"]
SPILLED_BYTES = 16  # releases of the assembler differ by a register or two


def planned(problem, dtype, target, fixes_shape=False):
    policy = Policy(allows_tf32=dtype == "tf32", fixes_shape=fixes_shape)
    return plan_for(problem, dtype.replace("tf32", "float32"), target, policy)


def check_compiles_without_spills(source, schedule):
    log = io.StringIO()
    nvrtc.compile_cubin(source, schedule.device.architecture, log)
    report = f"{getattr(schedule, 'facts', schedule.family)}\n{log.getvalue()}"
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= SPILLED_BYTES, report
    assert not re.search("warning|Performance Loss", report), report
    if schedule.family == "hopper" and schedule.constants.get("PRODUCER_REGISTERS"):
        # With fewer registers at launch than the warpgroups then ask for, they would wait for ever.
        first = "TILE_COLUMNS" if schedule.constants["GIVES_B_FIRST"] else "TILE_ROWS"
        consumers = schedule.constants[first] // 64 * 128
        asked = consumers * schedule.constants["CONSUMER_REGISTERS"]
        asked += (schedule.threads - consumers) * schedule.constants["PRODUCER_REGISTERS"]
        assert int(re.search(r"Used (\d+) registers", report)[1]) * schedule.threads >= asked


def parameters():
    for target in ("cuda:sm_80", "cuda:sm_90"):
        for dtype in ("float32", "tf32") if target == "cuda:sm_80" else ("float64", "bfloat16"):
            yield target, dtype, False, SAMPLE
        for dtype in ("float64", "float32", "tf32", "bfloat16", "int8", "complex64", "complex128"):
            for fixes_shape in (False, True):
                yield pytest.param(target, dtype, fixes_shape, None, marks=pytest.mark.slow)
    yield "cuda:sm_90", "float16", True, SAMPLE
    yield "cuda:sm_75", "bfloat16", False, SAMPLE[:3]
    for target in ("cuda:sm_75", "cuda:sm_86", "cuda:sm_120"):
        for dtype in ("float64", "float32", "float16"):
            yield pytest.param(target, dtype, False, None, marks=pytest.mark.slow)


@pytest.mark.parametrize(("target", "dtype", "fixes_shape", "names"), list(parameters()))
def test_chosen_kernels_compile_without_spills(target, dtype, fixes_shape, names):
    cases = [case for name in ("tccg-all", "gemms", "irregular") for case in suite(name, 0)]
    chosen = [case.problem for case in cases if names is None or case.name in names]
    check_all_compile(chosen, dtype, target, fixes_shape)


LAYERS = [
    "c=64 m=64 h=56 w=56 r=3 s=3 pad=1 n=32",
    "c=96 m=96 groups=96 h=56 w=56 r=3 s=3 pad=1 stride=2 n=8",
    "c=3 m=64 h=224 w=224 r=7 s=7 pad=3 stride=2 n=8",
    "c=256 m=256 h=14 w=14 r=3 s=3 pad=1 n=64",
]
FUSED = "y[i,j] = gelu(sum(a[i,k] * b[k,j]) * s[j] + bias[j]) + residual[i,j]"


@pytest.mark.parametrize(
    ("target", "dtype", "is_whole"),
    [
        ("cuda:sm_90", "bfloat16", False),
        *(
            pytest.param(target, dtype, True, marks=pytest.mark.slow)
            for target in ("cuda:sm_80", "cuda:sm_90")
            for dtype in ("float64", "float32", "tf32", "bfloat16")
        ),
    ],
)
def test_convolutions_and_epilogues_compile_without_spills(target, dtype, is_whole):
    layers = [read_problem("conv", parse_sizes(sizes)) for sizes in LAYERS[: 4 if is_whole else 2]]
    layers += [case.problem for case in suite("convs", 0) if is_whole]
    passes = ["forward", "input-grad", "filter-grad"][: 3 if is_whole else 1]
    problems = [in_variant(*variant) for variant in product(layers, passes, LAYOUTS)]
    problems.append(read_problem(FUSED, dict.fromkeys("ijk", 4096)))
    check_all_compile(problems, dtype, target, fixes_shape=False)


def test_hoppers_narrow_copies_compile_without_spills():
    """Rows of 4100 elements allow copies of only 8 bytes, so a thread has twice as many."""
    problem = read_problem("ki,kj->ij", {"i": 4100, "j": 4100, "k": 4096})
    check_all_compile([problem], "float16", "cuda:sm_90", fixes_shape=False)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
@pytest.mark.parametrize("fixes_shape", [False, True])
def test_the_triples_compile_without_spills(target, fixes_shape):
    task = make_formula(TRIPLES, dict.fromkeys("abcdijkl", 16), outputs=["bracket", "energy"])
    schedule = planned(task, "float64", target, fixes_shape).steps[0].schedule
    assert schedule.family == "fused"
    check_compiles_without_spills(kernel_source(schedule, fixes_shape), schedule)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_86", "cuda:sm_90"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "tf32", "float32", "float64"])
def test_attention_compiles_without_spills(dtype, target):
    launches = [
        y for x in suite("attention", 0)[:9] for y in planned(x.problem, dtype, target).launches
    ]
    sources = {
        kernel_source(x.schedule, False): x.schedule for x in launches if x.route == "cascade"
    }
    assert sources
    for source, schedule in sources.items():
        check_compiles_without_spills(source, schedule)


def check_all_compile(problems, dtype, target, fixes_shape):
    schedules = [
        step.schedule for x in problems for step in planned(x, dtype, target, fixes_shape).steps
    ]
    by_structure = {kernel_source(schedule, False): schedule for schedule in schedules}
    sources = [kernel_source(schedule, fixes_shape) for schedule in by_structure.values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check_compiles_without_spills, sources, by_structure.values()))


def test_cubins_are_cached_and_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path))
    built, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *x: built.append(x) or compile_cubin(*x))
    for extent in (5, 7):
        kernel = es.compile("ij,ij->ij", {"i": extent, "j": 3}, target="cuda:sm_80", dynamic=True)
    assert len(built) == 1
    assert "__global__" in kernel.source
    (entry,) = tmp_path.glob("*/*.cubin")
    entry.write_bytes(entry.read_bytes()[:-99])
    assert nvrtc.cubin_for(*built[0]).startswith(b"\x7fELF")
    assert len(built) == 2


def test_a_card_too_old_for_nvrtc_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: "13.0")
    with pytest.raises(RuntimeError, match=r"NVRTC 13.0 has dropped sm_70; install .*cu12"):
        es.compile("i,i", {"i": 9}, target="cuda:sm_70")


def test_no_driver_gives_a_clear_error():
    """Only the library that owns the arrays is a stand-in."""
    done = run_python(
        """
        import sys
        sys.path.insert(0, "TESTS/gpu/emulator")
        import cupy, numpy, einsmith
        try:
            einsmith.einsum("i,i", *[cupy.asarray(numpy.ones(3))] * 2)
        except RuntimeError as error:
            print(error)
        """.replace("TESTS", os.path.dirname(os.path.dirname(__file__))),
        CUDA_VISIBLE_DEVICES="",
    )
    assert "there is no working NVIDIA driver and GPU" in done.stdout


@pytest.mark.parametrize(
    ("target", "text", "sizes", "dtype", "dynamic"),
    [
        ("sm_90", "mk,kn->mn", "m=512 n=512 k=16384", "bfloat16", False),
        ("sm_80", "conv", "c=8 m=16 h=9 r=3 pad=1", "float32", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sm_80", "ik,jk,jl", "i=99 j=80 k=70 l=3", "complex128", False),
                ("sm_90", "mk,kn->mn", "m=512 n=512 k=16384", "bfloat16", True),
                ("sm_90", "bij,bjk,bkl->bil", "b=9000 i=24 j=24 k=24 l=24", "bfloat16", False),
                ("sm_80", "ik,k->i", "i=2 k=70000", "int16", True),
                ("sm_90", "transposed-conv", "c=8 m=16 h=9 r=3 stride=2", "float16", True),
                ("sm_90", TRIPLES, "a=16 b=16 c=16 d=16 i=16 j=16 k=16 l=16", "float64", False),
                ("sm_90", TRIPLES, "a=16 b=16 c=16 d=16 i=16 j=16 k=16 l=16", "float64", True),
            ]
        ),
    ],
    ids=lambda value: str(value)[:16],
)
def test_exports_build_cleanly_with_nvcc(target, text, sizes, dtype, dynamic, tmp_path):
    problem = read_problem(text, parse_sizes(sizes))
    Export(tmp_path, problem, dtype, dynamic, gpu_named(f"cuda:{target}"), "add")
    command = re.search(r"nvcc .*", (tmp_path / "add.cu").read_text())[0].split()
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
    assert not run(tmp_path, *command, *strict)
    assert not run(tmp_path, "nvcc", *strict, "add_test.c", "add.o", "-o", "test")
