"""Generated loop nests, against the evaluator that defines what a program means."""

import random
import re
import subprocess
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from exports import Export
from numpy.testing import assert_allclose, assert_array_equal
from standalone import WIDE
from support import seeds, with_random_strides

import einsmith as es
from einsmith.bench.generators import elements, pairs, stencils
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import read_problem
from einsmith.ir.evaluate import evaluate
from einsmith.planning import nests
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.runtime import plan_cache, targets
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.nest import boxes
from einsmith.targets.cpu.source import kernel_source

slow = pytest.mark.slow

# Each has something that the benchmarks' programs lack: its text, and the outputs.
AWKWARD = [
    ("t[i,j] = x[i-1,j+2] * x[i,j]\ny[p,q] = t[p+1,q] - t[p,2*q-1]", ["y"]),
    ("t[i,j] = exp(x[i,j])\ns[i] = sum(t[i,j])\ny[i,j] = t[i,j] / s[i]", ["y", "s"]),
    ("e[i,j] += h[i,j] - h[i-1,j]\nh[i,j] += e[i+1,j] - e[i,j+1]", ["e", "h"]),
    ("y[2*i+d-1, j] += x[i,j] * w[d]\nz[] = sqrt(sum(x[i,j] * x[i,j]))", ["y", "z"]),
    ("m[j] = max(x[i,j])\ny[i,d] = sum(x[i,j] * w[j,d] / (2 + m[j] * m[j]))", ["y"]),
    ("y[i,j,d] = x[i-1,j,d] + x[i,j+1,d] - sum(z[i,j,p] * w[p,d])", ["y"]),
    ("t[i,j,d] = x[i-1,j+1,d] * w[i]\ny[i,j,d] = t[i,j-2,d] - z[i,(j+1) % 7,d]", ["y"]),
    ("t[j,i] = x[i,j] + 1\nu[i,j] += t[j,i] * u[i,j]\nv[i] += v[i-1] + sum(u[i,j])", ["u", "v"]),
]


def random_program(rng):
    draw, kind = random.Random(int(rng.integers(1 << 30))), rng.integers(4)
    if kind == 0:
        rank = draw.randint(1, 3)
        stencil = draw.choice(stencils._KINDS)(rank, draw)
        extents = [draw.randint(5, (300, 60, 22)[rank - 1]) for _ in range(rank)]
        boundary = draw.choice(("zero", "periodic", *["halo"] * (len(stencil) == 1)))
        return stencils._program(stencil, extents, boundary, "float64")
    if kind == 1:
        own = draw.choice(list(elements._KINDS.values()))
        drawn = {key: draw.randint(low, min(high, 6)) for key, (low, high) in own.extents.items()}
        sizes = {index: size for key, size in drawn.items() for index in key}
        return elements._program(own, sizes | {"e": draw.randint(1, 70)}, "float64")
    if kind == 2:
        sizes = {"i": draw.randint(1, 90), "j": draw.randint(1, 90), "d": draw.randint(1, 11)}
        return pairs._program(draw.choice(list(pairs._KINDS.values())), sizes, "float64")
    text, outputs = draw.choice(AWKWARD)
    indices = sorted(set(re.findall(r"\b[ijpqd]\b", text)))
    sizes = {x: draw.randint(1, 4 if x == "d" else 50) for x in indices}
    return make_formula(text, sizes, outputs=outputs)


@pytest.fixture
def any_schedule(monkeypatch, set_threads):
    """Makes everything a nest, with small caches, eager threads, and a schedule drawn at random."""

    def choose(rng, isa=None):
        host, candidates = machine.this_machine(), boxes.nest_candidates
        costs = host.costs._replace(threads=host.costs.threads._replace(least_cycles=10))
        caches = {
            "l1_bytes": 1 << int(rng.integers(9, 16)),
            "l2_bytes": 1 << int(rng.integers(12, 20)),
        }
        small, rank = replace(host, isa=isa or host.isa, costs=costs, **caches), rng.integers(4)

        def drawn(*arguments):
            found = candidates(*arguments)
            return found[rank % len(found) :] if found else found

        monkeypatch.setattr(targets, "this_machine", lambda: small)
        monkeypatch.setattr(boxes, "nest_candidates", drawn)
        monkeypatch.setattr(nests, "_WORTH_GENERATING", 0)
        monkeypatch.setattr(nests.NestSearch, "_by_library", lambda *_: nests._Priced(np.inf, []))
        set_threads(int(rng.integers(1, 5)))
        plan_cache.clear()

    yield choose
    plan_cache.clear()


def check(rng, program, dtype, scrambles=False, absent=0):
    workload = program.workload(np.dtype(dtype))
    parts = {x: rng.uniform(-1, 1, (2, *workload.shapes[x])) for x in workload.inputs}
    arrays = {
        name: np.array(x[0] + 1j * x[1] if "complex" in dtype else x[0], dtype)
        for name, x in parts.items()
    }
    optional = [x for x in arrays if x not in workload.changed]
    lacking = [str(x) for x in rng.permutation(optional)[:absent]]
    zeros = {name: np.zeros_like(arrays[name]) for name in lacking}
    expected = evaluate(workload.program, workload.sizes, arrays | zeros)
    options = {"dtype": dtype, "shapes": program.shapes, "outputs": workload.program.outputs}
    kernel = es.compile(program.text, program.sizes, **options)
    given = {x: with_random_strides(rng, y) if scrambles else y for x, y in arrays.items()}
    for got, wanted in zip(kernel(**given | dict.fromkeys(lacking)), expected, strict=True):
        tolerance = max(3000 * np.finfo(dtype).eps * (dtype != "float16"), 4 * np.finfo(dtype).eps)
        scale = max(1, float(abs(wanted).max()))
        assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=str(program))
    return kernel


@seeds(6, 300)
def test_random_programs(seed, any_schedule):
    any_schedule(rng := np.random.default_rng([seed, 23]))
    program, dtype = random_program(rng), ("float64", "float32", "complex128", "float16")[seed % 4]
    if seed % 4 > 1 and re.search("where|sqrt|min|max|logsumexp", program.text):
        dtype = "float64"
    kernel = check(rng, program, dtype, scrambles=seed % 6 == 5, absent=seed % 7 == 4)
    assert "nest" in kernel._plan.route


@pytest.mark.parametrize(
    "isa", [pytest.param(WIDE, marks=slow), machine.PORTABLE], ids=["wide", "portable"]
)
@seeds(1, 30)
def test_other_widths_of_vectors(seed, isa, any_schedule):
    any_schedule(rng := np.random.default_rng([seed, 24]), isa)
    check(rng, random_program(rng), ("float32", "float64")[seed % 2])


@slow
@pytest.mark.parametrize(
    ("compiler", "isa"),
    [("gcc", machine.AVX512), ("clang", machine.AVX512), ("aarch64-linux-gnu-gcc", machine.NEON)],
)
@seeds(0, 4)
def test_they_compile_cleanly_for_other_processors(seed, compiler, isa, any_schedule, tmp_path):
    any_schedule(rng := np.random.default_rng([seed, 25]), isa)
    workload = random_program(rng).workload(np.dtype("float32"))
    plan = make_plan(workload, {}, targets.this_cpu(), Policy(fixes_shape=True))
    for launch in plan.launches:
        (tmp_path / "k.c").write_text(kernel_source(launch.schedule.key))
        strict = ["-O2", "-Wall", "-Wno-unused-function", "-Werror", "-c", "k.c"]
        subprocess.run([compiler, *isa.flags, *strict], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@seeds(1, 30)
def test_their_exports(seed, dynamic, any_schedule, tmp_path):
    any_schedule(rng := np.random.default_rng([seed, 26]))
    Export(tmp_path, random_program(rng), "float64", dynamic).self_test()


def test_a_small_product_exports_as_loops(tmp_path):
    export = Export(
        tmp_path, read_problem("bik,bkj->bij", {"b": 50, "i": 13, "j": 11, "k": 9}), "float64"
    )
    assert (tmp_path / "f.c").read_text().count("\n") < 600
    export.self_test()


def test_a_sum_over_pairs_holds_no_matrix_and_explains_itself():
    text = "r[i,j] = sum((x[i,d] - y[j,d]) ** 2)\np[i] = sum(q[j] * exp(-r[i,j]))"
    kernel, rng = es.compile(text, {"i": 1500, "j": 1500, "d": 3}), np.random.default_rng(0)
    x, y, q = rng.random((1500, 3)), rng.random((1500, 3)), rng.random(1500)
    tracemalloc.start()
    p = kernel(x=x, y=y, q=q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert_allclose(p[:9], np.exp(-((x[:9, None] - y) ** 2).sum(2)) @ q)
    assert_array_equal(p, kernel(x=x, y=y, q=q))
    (step,) = kernel.explain().data["steps"]
    assert (step["route"], step["in_registers"]) == ("nest", ["r"])
    assert "for (int64_t j = " in kernel.source


def test_shared_divisions_and_roots_keep_their_special_values():
    values = np.array([0, -0.0, 5e-324, 1e-310, 2, -3, 1e308, np.inf, -np.inf, np.nan])
    text = "y[i,d] = sum(x[d] / z[i,j])\nroot[i] = z[i,0] ** -1.5"
    kernel = es.compile(text, {"i": 10, "j": 2, "d": 4}, outputs=["y", "root"])
    x, z = np.array([0, 1e-300, -2, np.inf]), np.stack([values, np.full(10, 1e300)], 1)
    with np.errstate(all="ignore"):
        expected = (x[:, None] / z[:, None]).sum(2), np.power(values, -1.5)
    for got, wanted in zip(kernel(x=x, z=z), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-14, atol=1e-320)


def test_names_that_c_has_stay_the_users_own():
    text = "add[int,run] = load[int-1,run] + lane[int,run+1] * task[run] + é[int]"
    kernel = es.compile(text, {"int": 5, "run": 9})
    ones = {"load": np.ones((5, 9)), "lane": np.ones((5, 9)), "task": np.ones(9), "é": np.ones(5)}
    assert kernel._plan_that_runs.route == "nest"
    assert kernel(**ones)[:2, -2:].tolist() == [[2, 1], [3, 2]]
