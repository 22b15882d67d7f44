"""A problem has one plan, which runs, is explained and is exported.

An export may take a shorter loop nest instead, which `library_kernels` turns off.
"""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import plan_for
from support import invoke, seeds, small_integers, with_random_strides

import einsmith as es
from einsmith.export.package import export
from einsmith.frontends.presets import read_problem
from einsmith.ir import Access, Affine, Statement, Term
from einsmith.ir.layouts import Layout
from einsmith.planning import planner
from einsmith.planning.buffers import with_buffers
from einsmith.planning.plan import Launch, Loop, Plan, Sequence
from einsmith.planning.target import Policy
from einsmith.reports.explanation.plans import explain
from einsmith.runtime import plan_cache

FLOAT = np.dtype(float)
CASES = [
    ("ik,kj->ij", "i=300 j=200 k=100"),
    ("ijk,j->i", "i=1500 j=400 k=3"),
    ("ijk,i->i", "i=50 j=300 k=70"),
    ("ij,jk,kl->il", "i=90 j=400 k=110 l=130"),
    ("abcd,ijcd->ijab", "a=20 b=1 c=40 d=50 i=9 j=9"),
    ("ik,jk->ij", "i=4 j=4 k=400000"),
]


def in_notation(text):
    inputs, output = text.split("->")
    factors = " * ".join(f"x{at}[{','.join(x)}]" for at, x in enumerate(inputs.split(",")))
    return f"out[{','.join(output)}] = sum({factors})"


def steps_of(data):
    """The planner numbers its own names, and the numbers mean nothing."""
    return re.sub(r"'\d+", "'", json.dumps(data["steps"]))


@pytest.mark.parametrize(("text", "sizes"), CASES)
def test_every_entry_gives_the_same_plan(text, sizes, set_threads, tmp_path, library_kernels):
    set_threads(2)
    extents = {x: int(n) for x, n in (size.split("=") for size in sizes.split())}
    es.einsum(
        text, *(np.ones([extents[x] for x in term]) for term in text.split("->")[0].split(","))
    )
    (eager,) = (x for x in plan_cache.entries.values() if isinstance(x, Plan))
    expected = explain(eager).data

    for problem in text, in_notation(text):
        kernel = es.compile(problem, extents)
        assert steps_of(kernel.explain().data) == steps_of(expected)
        printed = invoke("explain", problem, *sizes.split(), "--json")
        assert steps_of(json.loads(printed.stdout)) == steps_of(expected)
        kernel.export(tmp_path, "f")
        exported = re.findall(r"/\* Step \d+: (.*) \*/", (tmp_path / "f.c").read_text())
        assert [re.sub(r"tile_\w+|'\d+", "", x) for x in exported] == [
            re.sub(r"tile_\w+|'\d+", "", step["statement"]) for step in expected["steps"]
        ]


@pytest.mark.parametrize("which", ["forward", "input-grad", "filter-grad"])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_a_convolution_exports_the_steps_that_it_explains(which, target, library_kernels):
    sizes = {"n": 4, "c": 48, "m": 40, "h": 9, "w": 9, "r": 3, "s": 3, "stride": 2, "pad": 1}
    problem, policy = read_problem("conv", sizes, which), Policy(fixes_shape=True)
    plan = plan_for(problem, FLOAT, target, policy)
    files = export(problem, FLOAT, getattr(plan.target, "device", None), policy, 2, "f")
    numbers = re.findall(r"/\* Step (\d+): ", files["f.c" if target == "cpu" else "f.cu"])
    # What a guard falls back on comes after the steps that it guards.
    assert len(numbers) == len(plan.steps) or (plan.must_be_finite and target == "cpu")
    assert numbers[: len(plan.steps)] == [str(at + 1) for at in range(len(plan.steps))]


@pytest.mark.parametrize("problem", ["ik,kj->ij", "c[i,j] = sum(a[i,k] * b[k,j])"])
def test_a_compiled_kernel_is_not_planned_again(problem, monkeypatch):
    kernel, a = es.compile(problem, dict.fromkeys("ijk", 16)), np.ones((16, 16))
    monkeypatch.setattr(planner, "make_plan", None)
    assert (kernel(a=a, b=a) if "=" in problem else kernel(a, a))[0, 0] == 16


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@seeds(1, 10)
def test_the_pad_kernel_copies_any_box(dtype, seed, set_threads, library_kernels):
    rng = np.random.default_rng(seed)
    set_threads(3)
    for _ in range(25):
        rank = rng.integers(1, 5)
        shape, box = rng.choice([1, 2, 3, 7, 30, 70][: 8 - rank], (2, rank))
        starts = rng.integers(-3, 3, rank) * rng.integers(0, 2, rank)
        starts[rng.integers(rank)] = -1
        box = np.where(starts == 0, shape, box)
        indices = "ijkl"[:rank]
        places = ",".join(f"{x}{at:+}" for x, at in zip(indices, starts, strict=True))
        text, x = (
            f"y[{','.join(indices)}] = x[{places}]",
            small_integers(rng, shape, np.dtype(dtype)),
        )
        kernel = es.compile(
            text, dict(zip(indices, box, strict=True)), dtype=dtype, shapes={"x": tuple(shape)}
        )
        expected = np.pad(x, [(3, 75 if rank < 4 else 10)] * rank)[
            tuple(map(slice, starts + 3, starts + 3 + box))
        ]
        for given in x, with_random_strides(rng, x):
            assert_array_equal(kernel(x=given), expected, text)
        assert {step["route"] for step in kernel.explain().data["steps"]} == {"pad"}


def step(written, *read):
    output, *factors = (Access(name, (Affine.of("i"),), FLOAT) for name in (written, *read))
    return Launch(Statement(output, (Term(tuple(factors)),)), None)


def slots(root, **sizes):
    layouts = {name: Layout.contiguous((size,), FLOAT) for name, size in sizes.items()}
    return {frozenset(slot) for slot in with_buffers(root, sizes, layouts).slots}


def test_the_largest_temporaries_take_turns_in_one_slot():
    chain = Sequence(
        (step("a", "x"), step("b", "a"), step("c", "b"), step("d", "c"), step("y", "d"))
    )
    assert slots(chain, a=100, b=1, c=1, d=100) == set(map(frozenset, ["ad", "b", "c"]))


def test_what_a_loop_reads_or_writes_lasts_through_all_its_turns():
    body = Sequence((step("b", "a"), step("c", "b"), step("d", "c"), step("e", "d")))
    root = Sequence((step("a", "x"), Loop("turn", 2, body), step("y", "e")))
    assert slots(root, a=5, b=4, c=3, d=2, e=1) == set(map(frozenset, ["a", "bd", "c", "e"]))


def test_joined_launches_share_no_slot():
    joined = Sequence((step("y", "a"), step("b", "x")), is_independent=True)
    assert len(slots(Sequence((step("a", "x"), joined, step("y", "b"))), a=1, b=1)) == 2
