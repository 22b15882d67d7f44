"""A CPU export holds only what its steps run, and runs them rightly on any machine."""

import itertools
import re

import numpy as np
import pytest
from exports import KINDS, STRICT, Export, random_problem, run
from support import ADDRESS_SANITIZER, seeds

from einsmith.export import cpu as cpu_export
from einsmith.export.trimming.folding import Assumptions
from einsmith.export.trimming.linking import KernelUnit, link
from einsmith.frontends.presets import read_problem
from einsmith.frontends.problem import parse_sizes
from einsmith.targets.cpu.machine import AVX2, AVX512, NEON, Machine

TINY_CACHES = (2 << 10, 8 << 10, 32 << 10)  # These send small problems down every path.
LAYER = "n=1 c=64 m=64 h=56 w=56 r=3 s=3 pad=1"


@pytest.fixture
def plan_on(library_kernels, monkeypatch):
    def choose(isa, caches=()):
        monkeypatch.setattr(cpu_export, "this_machine", lambda: Machine("any", isa, *caches))

    return choose


def trimmed(*texts, root="f", **assumed):
    units = [
        KernelUnit(f"k{at}", [text], {f"{root}{at}"}, Assumptions(**assumed))
        for at, text in enumerate(texts)
    ]
    return " ".join(" ".join(link(units, set(), set())).split())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (OFF) g(); else if (ON && x) h(); else g();", "if (x) h(); else g();"),
        ("if (OFF || ON) { g(); return; } h();", "g();"),
        ("if (x) { if (OFF) g(); } else h();", "if (!x) h();"),
        ("for (int i = 0; i < OFF; i++) g(); h(x * ON + OFF);", "h(x);"),
        ("int y = x, z = 2; if (OFF) g(y); y = 3; h(z);", "int z = 2; h(z);"),
        ("\n#if ON\nint y = x;\n#else\nint y = 2;\n#endif\nh(y);", "int y = x; h(y);"),
        ("int y = x++; h(x);", "x++; h(x);"),
        ("int *y = g(); y[0] = x;", "int *y = g(); y[0] = x;"),
        ('__asm__ volatile("" : "+v"(x));', '__asm__ volatile("" : "+v"(x));'),
        ("h(p->known ? 1 : x, p->other);", "h(x, p->other);"),
        ("if (x == NEVER) g(); h();", "h();"),
        (
            "while (x < p->known) g(); do { h(); } while (x * ON);",
            "while (x < 0) g(); do { h(); } while (x);",
        ),
    ],
)
def test_folding(body, expected):
    start = "enum { SOMETIMES, OFTEN, NEVER };\n#define ON 1\n#define OFF 0\n"
    assumed = {"members": {"known": "0"}, "never": frozenset({"NEVER"})}
    text = trimmed(f"{start}void f0(int x) {{ {body} }}", **assumed)
    assert text == f"void f0(int x) {{ {expected} }}"


def test_unused_parameters_and_members_go_unless_places_matter():
    start = "typedef struct { int x, y; } pair;\nstatic int g(int unused, pair p) { return p.x; }\n"
    assert trimmed(start + "int f0(void) { return g(1, (pair){.x = 2, .y = 3}); }") == (
        "typedef struct { int x; } pair; static int g(pair p) { return p.x; } "
        "int f0(void) { return g((pair){.x = 2}); }"
    )
    assert "int x, y;" in trimmed(start + "int f0(void) { return g(1, (pair){2, 3}); }")


def test_kernels_share_a_helper_only_if_all_that_it_uses_is_the_same():
    text = "typedef {} real;\nint same(int x) {{ return -x; }}\n"
    text += "int own(real x) {{ return same(x); }}\nint f{}(void) {{ return own(1); }}"
    joined = trimmed(text.format("float", 0), text.format("double", 1))
    assert re.findall(r"int (\w+)\([a-z]", joined) == ["same", "k0_own", "f0", "k1_own", "f1"]
    assert "k1_own(k1_real x)" in joined


@pytest.mark.parametrize(
    ("problem", "most_lines", "lacking"),
    [
        (("ik,kj->ij", "i=64 j=64 k=64"), 1300, ["FLOAT16", "prefetch(", "gather", "staging"]),
        (("conv", LAYER, "input-grad"), 2400, ["exponential", "COMPLEX"]),
    ],
)
def test_an_export_lacks_what_it_never_runs(problem, most_lines, lacking, tmp_path, plan_on):
    plan_on(AVX2)
    Export(tmp_path, read_problem(problem[0], parse_sizes(problem[1]), *problem[2:]), "float32")
    source = (tmp_path / "f.c").read_text()
    assert source.count("\n") <= most_lines
    assert [word for word in [*lacking, "#undef"] if word in source] == []
    assert source.count("grid make_grid(") == 1
    assert max(map(len, source.partition("/* Kernel 1")[2].splitlines())) <= 100


def test_a_wide_direct_kernel_runs_on_narrower_registers(tmp_path, plan_on):
    plan_on(AVX2)
    Export(tmp_path, read_problem("conv", parse_sizes("c=2 m=8 h=48 w=48 r=3 s=3 pad=1")))
    assert "wide_microkernels" in (tmp_path / "f.c").read_text()
    run(tmp_path, "gcc", *STRICT, "-O1", "f.c", "f_test.c", "-o", "test", "-lm")
    assert "passed" in run(tmp_path, "./test")


def draw_export(seed, folder, plan_on):
    rng = np.random.default_rng(seed + 1000)
    plan_on([AVX2, AVX512, AVX2, NEON][rng.integers(4)], TINY_CACHES * int(rng.random() < 0.6))
    problem, dtype = random_problem(rng, KINDS[seed % 4])
    return Export(folder, problem, dtype, dynamic=rng.random() < 0.25)


COMPILERS = ["gcc -fopenmp -march=haswell", "gcc", "gcc -march=skylake-avx512"]
COMPILERS += ["clang -fopenmp -march=haswell", "clang", "aarch64-linux-gnu-gcc"]


@seeds(1, 200)
def test_what_is_left_has_nothing_unused(seed, tmp_path, plan_on):
    draw_export(seed, tmp_path, plan_on)
    for compiler in COMPILERS:
        assert not run(tmp_path, *compiler.split(), *STRICT, "-fsyntax-only", "f.c")


@seeds(0, 200)
def test_what_is_left_is_right_with_any_vectors(seed, tmp_path, plan_on):
    flags = [["-march=native", "-fopenmp"], []][seed // 4 % 3 == 0]
    draw_export(seed, tmp_path, plan_on).self_test(["gcc", "-O1", *flags, *ADDRESS_SANITIZER])


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("y[i,j] = sum(a[i,k] * b[k,j]) + c[i,j]", "i=24 j=32 k=16"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("y[i,j] = a[i,j] * b[i,j] + c[i,j]", "i=3 j=9000"),
                ("y[i] = sum(a[i,j] * b[j]) + c[i]", "i=8 j=90000"),
                ("y[i,j] = sum(a[i+r-1,j+s-1] * b[r,s]) + c[i,j]", "i=40 j=40 r=3 s=3"),
            ]
        ),
    ],
)
def test_an_absent_input_needs_no_path_that_went(text, sizes, tmp_path):
    problem = read_problem(text, parse_sizes(sizes))
    export, workload = Export(tmp_path, problem), problem.workload(np.dtype(float))
    function, shapes = export.library().f, {x: workload.shape_of(x) for x in "abcy"}
    given = {name: np.full(shapes[name], 2.0) for name in "abc"}
    (whole,) = export.call(function, given, {}, shapes)
    for lacks_a, lacks_c in itertools.product([False, True], repeat=2):
        absent = dict.fromkeys("a" * lacks_a + "c" * lacks_c)
        (result,) = export.call(function, given | absent, {}, shapes)
        assert np.array_equal(result, (whole - 2) * (not lacks_a) + 2 * (not lacks_c))
