"""Products of small integers and of booleans, through the public functions."""

import contextlib

import numpy as np
import pytest
from support import random_pair, with_random_strides

import einsmith as es
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu import self_check
from einsmith.targets.cpu import machine


def instructions(*operands):
    return {x.get("instruction") for x in es.explain(*operands).data["steps"]}


def test_booleans_are_as_numpys():
    rng = np.random.default_rng(0)
    chosen = [("ik,kj->ij", [(70, 2500), (2500, 90)]), ("ab,bc,cd->ad", [(40, 40)] * 3)]
    chosen += [("ij,ij->", [(3000, 900)] * 2)]
    for text, shapes in chosen + [random_pair(rng) for _ in range(60)]:
        density = rng.choice([0.001, 0.02, 0.3])
        operands = [with_random_strides(rng, np.array(rng.random(x) < density)) for x in shapes]
        result = es.einsum(text, *operands)
        assert result.dtype == bool
        assert np.array_equal(result.view(np.uint8), np.einsum(text, *operands))
    assert instructions("ik,kj->ij", np.ones((70, 900), bool), np.ones((900, 90), bool)) == {"bits"}


@pytest.mark.slow
def test_a_count_of_booleans_does_not_wrap_around():
    every = np.broadcast_to(True, (1 << 16, 1 << 16))
    assert es.einsum("ij,ij->", every, every)


@pytest.fixture
def with_microkernel(monkeypatch):
    """Gives this CPU an altered `vpmaddwd` that has never run."""
    if "vpmaddwd" not in {x.name for x in machine.this_machine().microkernels}:
        pytest.skip("this CPU lacks vpmaddwd")
    own = [x for x in machine.this_machine().microkernels if x.name == "vpmaddwd"][-1]

    def install(assembly):
        altered = own._replace(assembly=assembly, has_run=False)
        monkeypatch.setattr(machine, "MICROKERNELS", (altered,))
        monkeypatch.setattr(machine, "_failed", set())
        monkeypatch.setattr(self_check, "_verdicts", {})
        machine.this_machine.cache_clear()
        plan_cache.clear()

    yield install
    monkeypatch.undo()
    machine.this_machine.cache_clear()
    plan_cache.clear()


@pytest.mark.parametrize(
    ("assembly", "fault"),
    [
        pytest.param("vpmaddwd %[a], %[b], %[sum]", None, marks=pytest.mark.slow),
        ("vpmullw %[a], %[b], %[sum]", "differs from the plain loop"),
        pytest.param("vpnothing %[a], %[b], %[sum]", "C compiler", marks=pytest.mark.slow),
    ],
)
def test_an_instruction_that_fails_its_check_steps_aside(assembly, fault, with_microkernel):
    with_microkernel(assembly)
    a, b = np.random.default_rng(1).integers(-128, 128, (2, 150, 150), np.int8)
    with pytest.warns(RuntimeWarning, match=fault) if fault else contextlib.nullcontext():
        assert np.array_equal(es.einsum("ik,kj->ij", a, b), a @ b)
    assert instructions("ik,kj->ij", a, b) == {None if fault else "vpmaddwd"}
