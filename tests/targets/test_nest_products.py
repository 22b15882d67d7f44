"""Products as loop nests, with blocks and packed operands, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from exports import Export
from layers import random_layer
from numpy.testing import assert_allclose
from support import random_pair, seeds, with_random_strides

from einsmith.export import cpu as cpu_export
from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import Layer, read_problem
from einsmith.frontends.problem import parse_sizes
from einsmith.ir.evaluate import evaluate
from einsmith.ir.layouts import Layout
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.targets.cpu import machine
from einsmith.targets.cpu.nest import boxes

ENDINGS = ["{c} = sum({ab})", "{c} += sum({ab})", "{c} = relu(sum({ab}) / 4 + z[{first}])"]


def random_product(rng):
    if rng.random() < 0.4:
        x, w, options = random_layer(rng)
        which = [*Pass, Pass.INPUT_GRAD][rng.integers(4)]
        return Layer("conv", {}, convolution_of(x, w, **options), which, rng.random() < 0.3)
    text, shapes = random_pair(rng)
    a, b, c = text.replace("->", ",").split(",")
    sizes = dict(zip(a + b, shapes[0] + shapes[1], strict=True))
    x, y, out = (f"{name}[{','.join(own)}]" for name, own in (("x", a), ("y", b), ("out", c)))
    ending = ENDINGS[rng.integers(3)].format(c=out, ab=f"{x} * {y}", first=c[:1])
    return make_formula(ending if set(a + b) - set(c) else f"{out} = {x} * {y}", sizes)


def blocked_plan(rng, dtype, monkeypatch):
    """Draws problems until one has a blocked nest, on a processor with small caches."""
    candidates, found = boxes.nest_candidates, []

    def drawn(*arguments):
        every = candidates(*arguments)
        found[:] = [x for x in every if any(stage.summed for stage in x.tiling.stages)]
        return [found[int(share * len(found))]] if found else every

    monkeypatch.setattr(boxes, "nest_candidates", drawn)
    while not found:
        problem, share = random_product(rng), rng.random()
        if dtype.kind == "c" and "relu" in problem.text:
            continue
        host, workload = machine.this_machine(), problem.workload(dtype)
        costs = host.costs._replace(threads=host.costs.threads._replace(least_cycles=10))
        l1, l2 = (1 << int(rng.integers(*bits)) for bits in ((9, 13), (11, 17)))
        small = replace(host, costs=costs, l1_bytes=l1, l2_bytes=l2)
        target = cpu_export._ExportedCpu(small, int(rng.integers(1, 5)), 1 << 32, only_nests=True)
        arrays = {}
        for name in workload.arguments:
            real, imaginary = rng.integers(-2, 3, (2, *workload.shape_of(name)))
            array = np.array(real + 1j * imaginary if dtype.kind == "c" else real, dtype)
            is_scrambled = name not in workload.program.outputs and rng.random() < 0.2
            arrays[name] = with_random_strides(rng, array) if is_scrambled else array
        layouts = {name: Layout(x.shape, x.strides, x.dtype) for name, x in arrays.items()}
        plan = make_plan(workload, layouts, target, ALWAYS_KERNELS._replace(fixes_shape=True))
    return plan, arrays


@seeds(4, 400)
def test_random_products(seed, monkeypatch):
    dtype = np.dtype(("float64", "float32", "complex128", "float16")[seed % 4])
    plan, arrays = blocked_plan(np.random.default_rng([seed, 31]), dtype, monkeypatch)
    workload = plan.workload
    given = {name: x * (name in workload.inputs) for name, x in arrays.items()}
    (expected,) = evaluate(workload.program, workload.sizes, given)
    CpuExecutor(plan).run(*map(arrays.__getitem__, plan.arguments))
    assert_allclose(arrays[workload.program.outputs[0]], expected, 2 * np.finfo(dtype).eps)


def test_an_absent_factor_gives_zeros(tmp_path):
    sizes = {"i": 130, "j": 200, "k": 900}
    export = Export(tmp_path, make_formula("out[i,j] = sum(x[i,k] * y[j,k])", sizes))
    given = {"x": np.full((130, 900), np.nan), "y": None}
    (out,) = export.call(export.library().f, given, sizes, {"out": (130, 200)})
    assert not out.any()


@pytest.mark.parametrize(
    ("text", "sizes", "most_lines"),
    [
        ("ik,kj->ij", "i=300 j=500 k=900", 600),
        pytest.param("bik,bjk->bij", "b=5 i=301 j=299 k=200", 600, marks=pytest.mark.slow),
        ("transposed-conv", "n=2 c=64 m=32 h=24 w=24 r=4 s=4 stride=2 pad=1", 1200),
    ],
)
def test_exports_are_short(text, sizes, most_lines, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_export, "this_machine", lambda: machine.Machine("any", machine.AVX2))
    export = Export(tmp_path, read_problem(text, parse_sizes(sizes)), "float32")
    assert (tmp_path / "f.c").read_text().count("\n") < most_lines
    export.self_test()
