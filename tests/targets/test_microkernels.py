"""Each microkernel's record, against NumPy: on this CPU, under qemu, or by its plain loop."""

import ml_dtypes
import numpy as np
import pytest
from manual import PAGES
from standalone import Case, check, instruction_set
from support import random_pair, with_random_strides

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import parse
from einsmith.ir.dtypes import as_dtype
from einsmith.ir.layouts import Layout
from einsmith.planning.view import make_view
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.choose import all_schedules, choose
from einsmith.targets.cpu.microkernels import MICROKERNELS

# K is adjacent in both operands, in neither, and in short odd runs; and matrices are interleaved.
CHOSEN = [
    ("ik,jk->ij", [(37, 131), (70, 131)]),
    ("ki,kj->ij", [(203, 41), (203, 67)]),
    ("ik,kj->ji", [(50, 640), (640, 33)]),
    ("ikl,lkj->ij", [(29, 15, 7), (7, 15, 53)]),
    ("ikb,kjb->ijb", [(19, 23, 5), (23, 21, 5)]),
    ("bik,bkj->bij", [(9, 5, 12), (9, 12, 18)]),
    ("kac,bdk->dabc", [(13, 10, 11), (3, 9, 13)]),
]
CACHES = [(2 << 10, 8 << 10, 32 << 10), (32 << 10, 512 << 10, 8 << 20)]
QUICK = {
    "neon-smmla-uint8-int8",
    "neon-bfdot-bfloat16-bfloat16",
    "avx512-tdpbf16ps-bfloat16-bfloat16",
}


def values(rng, shape, name):
    """Integers take their extremes often, where an instruction that saturated would show."""
    if name == "bool":
        return (rng.random(shape) < 0.07) * rng.integers(1, 256, shape).astype(np.uint8)
    if "int" not in name:
        parts = rng.integers(-4, 5, (2, *shape))
        whole = parts[0] + 1j * parts[1] if "complex" in name else parts[0]
        return np.array(whole).astype(getattr(ml_dtypes, name, name))
    limits = np.iinfo(name)
    drawn = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(
        rng.random(shape) < 0.5, rng.choice([limits.min, limits.max], shape), drawn
    ).astype(name)


def exact(text, a, b, result):
    wide = {"b": np.int64, "i": np.int64, "c": np.complex128}.get(result.kind, np.float64)
    a, b = (x.view(np.uint8) != 0 if x.dtype == bool else x for x in (a, b))
    return np.einsum(text, a.astype(wide), b.astype(wide)).astype(result)


def cases_for(microkernel, isa, names, count):
    rng, first = np.random.default_rng(1), names[0]
    result = np.dtype({"bfloat16": "float32"}.get(first, "int32" if "int" in first else first))
    for number, (text, shapes) in enumerate(
        CHOSEN + [random_pair(rng, 150_000) for _ in range(count)]
    ):
        a, b = (np.array(values(rng, *x)) for x in zip(shapes, names, strict=True))
        if first == "bool":
            a, b = (x.view(bool).copy() for x in (a, b))
        if first == "bfloat16" and number % 3 == 2:  # Some products are subnormal, or all of A is.
            scales = (2.0**-130, 2.0**20) if number % 2 else (2.0**-70, 2.0**-70)
            a, b = (
                np.array(x * scale).astype(x.dtype) for x, scale in zip((a, b), scales, strict=True)
            )
        expected = exact(text, a, b, result)
        out = np.ones(expected.shape, result)
        if number == 1:  # Every other element is read, as a stride of 2 does, up to the very last.
            a, b = (np.repeat(x, 2, axis=1)[:, :-1].copy()[:, ::2] for x in (a, b))
        if number >= len(CHOSEN) and number % 2:
            a, b, out = (with_random_strides(rng, x) for x in (a, b, out))
        equation = bind(parse(text), [a.shape, b.shape])
        statement = equation.statement(list(map(as_dtype, names)), [False] * 2, result)
        view = make_view(statement, equation.sizes, {"x0": a, "x1": b, "out": out})
        for caches in CACHES:
            host = machine.Machine("test", isa, *caches, microkernels=(microkernel,))
            for schedule in all_schedules(view, host, threads=3):
                if schedule.microkernel:
                    yield Case(schedule, (a, b, out), expected)


def parameters():
    for microkernel in MICROKERNELS:
        names = microkernel.operands or microkernel.sums
        pairs = [(a, b) for a in names for b in names if a == b or microkernel.operands]
        for pair in pairs:
            if microkernel.takes(*pair, microkernel.sums[0] if microkernel.operands else pair[0]):
                name = f"{microkernel.isa}-{microkernel.name}-{'-'.join(pair)}"
                marks = () if name in QUICK else pytest.mark.slow
                yield pytest.param(
                    microkernel, pair, 20 if name in QUICK else 60, id=name, marks=marks
                )


@pytest.mark.parametrize(("microkernel", "names", "count"), list(parameters()))
def test_every_candidate(microkernel, names, count, tmp_path):
    """Where this CPU lacks an instruction of x86, the plain loop takes its place."""
    is_real = (
        microkernel.isa in ("neon", "portable")
        or microkernel in machine.this_machine().microkernels
    )
    build = microkernel.isa if is_real or microkernel.isa != "avx512" else "wide"
    cases = list(cases_for(microkernel, instruction_set(build), names, count))
    assert len(cases) > 2 * len(CHOSEN)
    assert check(build, cases, tmp_path, emulates=not is_real) == {"gemm"}


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_blocks_of_rows_fill_amxs_registers(threads):
    amx = tuple(x for x in MICROKERNELS if x.tile == "amx")
    host = machine.Machine("test", machine.AVX512, 48 << 10, 2 << 20, microkernels=amx)
    dtype = as_dtype("bfloat16")
    for m, k, n in [(512, 512, 512), (4096, 4096, 4096), (2000, 768, 3072)]:
        shapes = {"x0": (m, k), "x1": (k, n), "out": (m, n)}
        equation = bind(parse("ik,kj->ij"), [(m, k), (k, n)])
        statement = equation.statement([dtype] * 2, [False] * 2, dtype)
        layouts = {name: Layout.contiguous(shape, dtype) for name, shape in shapes.items()}
        schedule = choose(make_view(statement, equation.sizes, layouts), host, threads)
        assert schedule.microkernel.name == "tdpbf16ps"
        assert schedule.groups[1].blocks[0] % 16 == 0


@pytest.mark.slow
def test_the_manuals_new_instruction_works(tmp_path):
    names = {}
    exec(PAGES["adding-a-target"].blocks("python")[0], names)
    cases = cases_for(names["USDOT"], instruction_set("neon"), ("int8", "uint8"), 10)
    assert check("neon", cases, tmp_path) == {"gemm"}
