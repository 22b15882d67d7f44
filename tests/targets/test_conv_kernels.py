"""Every candidate for a convolution with an epilogue, on every vector width, outside Python."""

import ctypes
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from layers import all_passes, channels_last, random_layer
from standalone import BUILDS, Case, check, instruction_set
from support import small_integers, with_random_strides

from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.ir import Access, Affine, Apply, Term
from einsmith.ir.statements import TOTAL
from einsmith.planning.view import make_view, origin_of
from einsmith.runtime.scales import Scales
from einsmith.targets.cpu.choose import all_schedules
from einsmith.targets.cpu.machine import AVX512, PORTABLE, Machine
from einsmith.targets.cpu.schedule import encode
from einsmith.targets.cpu.source import kernel_source

QUICK = {("avx512", "float32"), ("avx2", "float64")}


PLAIN = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 1, "flip": False}
# Rows that interleave three at a time: by the stride, and by the channels where they come last.
THIRDS = [
    ((1, 2, 5, 131), (3, 2, 2, 4), PLAIN | {"stride": [3, 3]}),
    ((2, 3, 4, 37), (2, 3, 3, 3), PLAIN),
]


def draw_layer(rng):
    x, w, options = random_layer(rng, 40_000)
    if rng.random() < 0.6:
        groups = int(rng.choice([3, 9, 16, 37, 80]))
        x, w = (x[0], groups, *x[2:]), (groups * int(rng.choice([1, 1, 2])), 1, *w[2:])
        options["groups"] = groups
    elif rng.random() < 0.4:  # a row of several vectors, whatever the stride
        x = (*x[:-1], x[-1] + 70)
    return x, w, options


def draw_cases(isa, dtype, count):
    """`relu(convolution + e)`, where e is a bias or a residual."""
    rng = np.random.default_rng(0)
    for number in range(count):
        *shapes, options = THIRDS[number] if number < len(THIRDS) else draw_layer(rng)
        convolution = convolution_of(*shapes, **options)
        x, w, y, e = (small_integers(rng, convolution.shape(name), dtype) for name in "xwyy")
        arrange = [np.copy, channels_last, lambda v: with_random_strides(rng, v)][number % 3]
        scales = Scales(2, -1) if number % 4 == 0 else Scales(1, 0)
        e = e if number % 2 else e[:1, :, *[slice(1)] * (x.ndim - 2)]
        total = all_passes(x, w, y, **options)[0]
        expected = scales.alpha * np.maximum(total + e, 0) + scales.beta * y

        workload = convolution.workload(Pass.FORWARD, np.dtype(dtype))
        (statement,) = workload.program.statements
        extra = replace(statement.output, tensor="e")
        if number % 2 == 0:
            places = [
                at if axis in (1, 2) else Affine() for axis, at in enumerate(extra.subscripts)
            ]
            extra = replace(extra, subscripts=tuple(places))
        statement = replace(statement, epilogue=Apply("relu", (Apply("+", (TOTAL, extra)),)))
        w, y, e = (grouped(arrange(v), v is not w, convolution) for v in (w, y, e))
        window, weights = statement.factors

        padded = np.pad(x, [(0, 0), (0, 0), *convolution.padding])
        moved = [
            Affine(at.terms, at.offset + before)
            for at, before in zip(
                window.subscripts,
                [0, 0, 0, *(pads[0] for pads in convolution.padding)],
                strict=True,
            )
        ]
        for image, access in ((x, window), (padded, Access("x", tuple(moved), window.dtype))):
            image = grouped(arrange(image), True, convolution)
            own = replace(statement, terms=(Term((access, weights)),))
            view = make_view(own, workload.sizes, {"x": image, "w": w, "y": y, "e": e})
            caches = [(2 << 10, 16 << 10, 32 << 10), (32 << 10, 512 << 10, 8 << 20)][
                rng.integers(2)
            ]
            for schedule in all_schedules(view, Machine("test", isa, *caches), threads=3):
                origin = origin_of(access, image.strides)
                yield Case(schedule, (image, w, y, e), expected.reshape(y.shape), scales, origin)


def grouped(array, has_batch, convolution):
    at = int(has_batch)
    return array.reshape(*array.shape[:at], convolution.groups, -1, *array.shape[at + 1 :])


def parameters():
    for build in BUILDS:
        for dtype in ("float32", "float64", "float16"):
            if (build, dtype) in QUICK:
                yield build, dtype, 36
            yield pytest.param(build, dtype, 600, marks=pytest.mark.slow)


@pytest.mark.parametrize(("build", "dtype", "count"), list(parameters()))
def test_every_candidate(build, dtype, count, tmp_path):
    cases = draw_cases(instruction_set(build), dtype, count)
    assert check(build, cases, tmp_path) == {"gemm", "stream", "direct"}


def test_the_cases_reach_the_direct_kernels_prefetching_and_thirds():
    schedules = [case.schedule for case in draw_cases(AVX512, "float32", 36)]
    directs = [x for x in schedules if x.halo]
    assert any(x.prefetches[0] and x.prefetches[2] for x in directs)
    long_rows = [x.halo for x in directs if x.halo.dimensions[0].length > 32]
    assert {(3, 4), (1, 12)} <= {(x.phases, x.dimensions[0].stride) for x in long_rows}


# In this build a prefetch sets a flag for its cache line, if that lies in the tensors' one buffer.
NOTE_PREFETCHES = """
#include <stdlib.h>
static char *memory, *is_fetched;
static size_t memory_bytes;
#define __builtin_prefetch(at, ...) note(at)
static void note(const char *at) {
    if ((size_t)(at - memory) < memory_bytes) is_fetched[(at - memory) / 64] = 1;
}
"""
RUN_ONE_TASK = """
static bool claim_once(worker *self, int64_t *task) {
    static int64_t next;
    return !(*task = next++);
}
static bool never(worker *self) { return false; }
void run(const plan *p, char *all, size_t bytes, char *flags, char *a, char *b, char *c) {
    memory = all, memory_bytes = bytes, is_fetched = flags;
    char *prepared = aligned_alloc(64, table_bytes(p));
    prepare(p, prepared);
    worker self = {aligned_alloc(64, ((needs *)prepared)->scratch_bytes), claim_once, never, 0};
    work((tables *)prepared, &(arrays){a, b, c, (char *)(float[]){1, 0}}, &self);
    free(self.scratch), free(prepared);
}
"""


def test_the_direct_kernel_prefetches_an_image_and_a_result_that_are_beyond_l3(tmp_path):
    convolution = convolution_of((1, 64, 64, 64), (64, 1, 3, 3), **PLAIN | {"groups": 64})
    workload = convolution.workload(Pass.FORWARD, np.dtype("float32"))
    (statement,) = workload.program.statements
    memory, w = np.zeros((2, 1, 64, 1, 64, 64), "float32"), np.ones((64, 1, 1, 3, 3), "float32")
    x, y = memory
    x[...] = 1
    view = make_view(statement, workload.sizes, {"x": x, "w": w, "y": y})
    schedule = all_schedules(view, Machine("test", PORTABLE, 8 << 10, 64 << 10, 1 << 20), 1)[0]
    assert (schedule.family, schedule.groups[0].parts) == ("direct", 1)

    source = NOTE_PREFETCHES + kernel_source(schedule.key) + RUN_ONE_TASK
    command = ["cc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "kernel.so"]
    subprocess.run(command, input=source, text=True, check=True)
    plan, is_fetched = encode(schedule.fields()), np.zeros((2, x.nbytes // 64), bool)
    image = x.ctypes.data + origin_of(statement.factors[0], x.strides)
    arguments = [plan.buffer_info()[0], memory.ctypes.data, memory.nbytes, is_fetched.ctypes.data]
    arguments += [image, w.ctypes.data, y.ctypes.data]
    ctypes.CDLL(tmp_path / "kernel.so").run(*map(ctypes.c_void_p, arguments))
    assert (y[..., 1:-1, 1:-1] == 9).all()
    assert (is_fetched.mean(axis=1) > 0.9).all()
