"""Reductions that depend on each other run in one loop over tiles, with the formula's values."""

from dataclasses import replace

import numpy as np
import pytest
from cascades import PROGRAMS, SIZES, inputs_of, masked, workload_of
from exports import Export
from standalone import WIDE

import einsmith as es
from einsmith.frontends.derivatives import differentiate
from einsmith.frontends.formula import make_formula
from einsmith.frontends.writing import FreshNames
from einsmith.ir.evaluate import evaluate
from einsmith.planning.buffers import bytes_of
from einsmith.planning.cascades import regions, search
from einsmith.planning.plan import Buffer, Loop, When, nodes_in, steps_in
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.runtime import plan_cache, targets
from einsmith.runtime.targets import this_cpu
from einsmith.targets.cpu import machine

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def small_tiles(monkeypatch):
    """Small programs get several tiles and remainders, and one pass wherever it is possible."""
    monkeypatch.setattr(regions, "_LEAST_BYTES", 0)
    monkeypatch.setattr(search, "_MOST_OWN_BYTES", 6000)
    monkeypatch.setattr(search, "_LEAST_POINTS", 1)
    monkeypatch.setattr(search, "_TILES", dict.fromkeys((False, True), ((10, 8),)))
    monkeypatch.setattr(search, "_PACKED_TILES", ((10, 8),))
    monkeypatch.setattr(search, "_SHORT_ROW", 30)
    yield
    plan_cache.clear()


def check(kernel, workload, arrays, tolerance=1e-9):
    expected = evaluate(workload.program, workload.sizes, arrays)
    results = kernel(**{name: x.copy() for name, x in arrays.items()})
    for found, wanted in zip(
        results if type(results) is tuple else [results], expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance)


@pytest.mark.parametrize(
    "name", [x if x in ("window", "either") else pytest.param(x, marks=slow) for x in PROGRAMS]
)
def test_the_loop_is_derived_from_the_program(name, small_tiles):
    text, is_one_pass, skips = PROGRAMS[name]
    plan = make_plan(workload_of(text), {}, this_cpu(), ALWAYS_KERNELS._replace(fixes_shape=True))
    nodes = list(nodes_in(plan.root))
    assert any(isinstance(x, Loop) for x in nodes)
    assert any(getattr(x, "variable", "").startswith("tile_j") for x in nodes) == is_one_pass
    assert any(isinstance(x, When) and bool(x.nonnegative) for x in nodes) == skips


@pytest.mark.parametrize(
    "name", [x if x == "causal" else pytest.param(x, marks=slow) for x in PROGRAMS]
)
def test_values_agree_with_the_evaluator(name, small_tiles):
    workload = workload_of(text := PROGRAMS[name][0])
    kernel = es.compile(text, workload.sizes)
    check(kernel, workload, inputs_of(workload, float))
    for seed, special in enumerate([np.nan, np.inf, -np.inf, 1e306] * 3):
        arrays, rng = inputs_of(workload, float, seed), np.random.default_rng(seed)
        array = arrays[rng.choice([x for x in arrays if x != "label"])]
        array.flat[rng.integers(array.size)] = special
        check(kernel, workload, arrays)


@slow
def test_an_infinity_that_only_zeros_multiply_gives_nan(small_tiles):
    workload = workload_of(text := masked("j <= i"))
    arrays = inputs_of(workload, float)
    arrays["v"][0, -1, 0] = np.inf
    assert np.isnan(es.compile(text, workload.sizes)(**arrays)[0, :, 0]).all()


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-3)])
def test_narrow_types_and_several_outputs(dtype, tolerance, small_tiles):
    text, outputs = masked("j <= i") + "z[h,i] = top[h,i] + log(total[h,i])", ["out", "z"]
    workload = workload_of(text, dtype, outputs=outputs)
    kernel = es.compile(text, workload.sizes, dtype=dtype, outputs=outputs)
    check(kernel, workload, inputs_of(workload, dtype), tolerance)


@slow
@pytest.mark.parametrize("absent", ["q", "v"])
def test_an_absent_input_is_zeros(absent, small_tiles):
    workload = workload_of(text := masked("j <= i"))
    kernel, arrays = es.compile(text, workload.sizes), inputs_of(workload, float)
    expected = kernel(**arrays | {absent: 0 * arrays[absent]})
    np.testing.assert_allclose(kernel(**arrays | {absent: None}), expected)


@pytest.mark.parametrize("is_gradient", [False, pytest.param(True, marks=slow)])
def test_long_attention_holds_no_square_matrix(is_gradient):
    sizes, outputs = {"h": 1, "i": 16384, "j": 16384, "d": 64, "c": 64}, None
    text = masked("j <= i")
    if is_gradient:
        program = make_formula(text, sizes).checked(np.dtype("float32"))
        text, _, gradients, *_ = differentiate(program, ["out"], "qkv", FreshNames([text]))
        outputs = list(gradients.values())
    plan = make_plan(workload_of(text, "float32", sizes, outputs), {}, this_cpu(2), ALWAYS_KERNELS)
    buffers = [x for x in nodes_in(plan.root) if isinstance(x, Buffer)]
    assert sum(bytes_of(x, plan.layouts) for x in buffers) < (28 if is_gradient else 1) << 20


DISTANCES = "r[i,j] = sum((x[i,d] - x[j,d]) ** 2)\n"
OVER_PAIRS = {
    "kernel matrix": (f"{DISTANCES}y[i,c] = sum(exp(-r[i,j]) * w[j,c])", True),
    "no maximum": (
        "e[i,j] = exp(sum(q[i,d] * k[j,d]) / 99)\ny[i,c] = sum(e[i,j] * v[j,c]) / sum(e[i,j])",
        True,
    ),
    "dynamic forces": (
        f"{DISTANCES}y[i,d] = sum(where(i != j, (x[j,d] - x[i,d]) * r[i,j] ** -1.5, 0))",
        False,
    ),
    "rows and columns": (
        """s[i,j] = sum(q[i,d] * k[j,d])
        y[] = sum[i](logsumexp[j](s[i,j])) + sum[j](logsumexp[i](s[i,j]))""",
        True,
    ),
}


@pytest.mark.parametrize(
    "name", [x if x == "kernel matrix" else pytest.param(x, marks=slow) for x in OVER_PAIRS]
)
def test_sums_over_pairs_hold_no_square_matrix(name):
    (text, fixes_shape), sizes = OVER_PAIRS[name], {"i": 16384, "j": 16384, "d": 16, "c": 16}
    policy = ALWAYS_KERNELS._replace(fixes_shape=fixes_shape)
    plan = make_plan(workload_of(text, "float32", sizes), {}, this_cpu(2), policy)
    buffers = [x for x in nodes_in(plan.root) if isinstance(x, Buffer)]
    assert sum(bytes_of(x, plan.layouts) for x in buffers) < 32 << 20
    assert sum(repeats for _, repeats in steps_in(plan.root)) < 200_000


@slow
@pytest.mark.parametrize("name", OVER_PAIRS)
def test_sums_over_pairs_agree_with_the_evaluator(name, small_tiles, monkeypatch):
    monkeypatch.setattr(regions, "_VAST_BYTES", 0)
    monkeypatch.setattr(regions, "_VAST_RATIO", 0)
    text, fixes_shape = OVER_PAIRS[name]
    workload = workload_of(text, sizes=SIZES | {"i": 37})
    kernel = es.compile(text, workload.sizes, dynamic=not fixes_shape)
    check(kernel, workload, inputs_of(workload, float))


@slow
def test_an_export_passes_its_own_test(small_tiles, tmp_path):
    workload = workload_of(text := PROGRAMS["window"][0])
    Export(tmp_path, make_formula(text, workload.sizes)).self_test()
    assert "is_unmasked" in (tmp_path / "f.c").read_text()


@slow
def test_the_gradient_agrees_with_pytorchs():
    torch = pytest.importorskip("torch")
    sizes = {"h": 1, "i": 1200, "j": 1200, "d": 16, "c": 16}
    kernel = es.compile(masked("j <= i"), sizes, dtype="float32")
    q, k, v = given = [torch.randn(1, 1200, 16, requires_grad=True) for _ in range(3)]
    theirs = torch.nn.functional.scaled_dot_product_attention(
        q[None], k[None], v[None], is_causal=True, scale=0.5
    )
    expected = torch.autograd.grad(theirs.square().sum(), given)
    found = torch.autograd.grad(kernel(q=q, k=k, v=v).square().sum(), given)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@slow
@pytest.mark.parametrize("isa", [WIDE, machine.PORTABLE], ids=["wide", "portable"])
def test_other_widths_of_vectors(isa, monkeypatch):
    other = replace(machine.this_machine(), isa=isa)
    monkeypatch.setattr(targets, "this_machine", lambda: other)
    sizes = {"h": 2, "i": 75, "j": 6000, "d": 8, "c": 8}
    workload = workload_of(text := masked("j <= 80 * i"), "float32", sizes)
    kernel = es.compile(text, workload.sizes, dtype="float32")
    assert "in a loop over tiles" in kernel.explain()
    check(kernel, workload, inputs_of(workload, "float32"), 1e-3)
