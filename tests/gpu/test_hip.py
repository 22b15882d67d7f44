"""HIP exports, run lane by lane on the emulator through their own launchers."""

import ctypes
import json
from contextlib import suppress
from dataclasses import replace
from math import erfc

import numpy as np
import pytest
from arrays import upload, values
from emulator import mfma
from exports import KINDS, Export, random_problem
from layers import random_layer
from support import reference, seeds, shared_file
from test_candidates import NoSuchCandidate, draw_problem, pick_from

from einsmith.frontends.convolution import Pass, convolution_of
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import Layer
from einsmith.frontends.problem import make_problem
from einsmith.targets.gpu import instructions
from einsmith.targets.gpu.devices import AMD_DEVICES
from einsmith.targets.gpu.target import GpuTarget

# A chip, a type, and the instruction that a candidate must use.
FORMS = [
    ("gfx942", "float16", "32x32x8"),
    ("gfx90a", "float64", "16x16x4"),
    ("gfx908", "float32", "16x16x4"),
    ("gfx908", "bfloat16", "32x32x4"),
    ("gfx942", "float32", "32x32x2"),
    ("gfx90a", "float16", "16x16x16"),
    ("gfx90a", "bfloat16", "32x32x8"),
    ("gfx942", "bfloat16", "16x16x16"),
    ("gfx908", "bfloat16", "16x16x8"),
    ("gfx908", "float64", "multiply-adds"),
    ("gfx90a", "float16", "32x32x2"),
    ("gfx90a", "bfloat16", "16x16x4"),
    ("gfx942", "int8", "32x32x16"),
    ("gfx942", "uint8", "16x16x32"),
    ("gfx908", "int8", "32x32x8"),
    ("gfx90a", "int8", "16x16x16"),
]


@pytest.fixture
def built(tmp_path, emulator, monkeypatch):
    def build(problem, dtype, chip, dynamic=False, rng=None, word=None):
        """With a word, the first step takes any of the best candidates whose idea has it."""
        with monkeypatch.context() as patch:
            if word:
                patch.setattr(GpuTarget, "schedule", pick_from(rng, "tiled", word, []))
            device = replace(AMD_DEVICES[chip], multiprocessors=3)
            may_flush = chip == "gfx90a" and word in ("16x16x16", "32x32x8") and "int" not in dtype
            export = Export(tmp_path, problem, dtype, dynamic, device, tf32=may_flush)
        return export, ctypes.CDLL(emulator.build_export(tmp_path))

    return build


def is_right(built, rng, problem, dtype, chip, word):
    export, library = built(problem, dtype, chip, rng=rng, word=word)
    operands = [values(rng, shape, dtype) for shape in problem.shapes]
    expected = reference(problem.text, *operands)
    given = {f"x{at}": operand for at, operand in enumerate(operands)}
    (result,) = export.call(library.f, given, problem.sizes, {"out": expected.shape}, upload)
    return np.array_equal(result, expected.astype(dtype))


@seeds(2, 120)
def test_a_contraction_on_a_candidate(seed, built):
    rng, (chip, dtype, word) = np.random.default_rng(seed), FORMS[seed % len(FORMS)]
    while True:
        text, shapes = draw_problem(rng, "tiled")
        labels = zip(text.replace("->", ",").split(","), shapes, strict=True)
        sizes = {x: n for own, shape in labels for x, n in zip(own, shape, strict=True)}
        with suppress(NoSuchCandidate):
            assert is_right(built, rng, make_problem(text, sizes), dtype, chip, word), (text, sizes)
            return


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("ki,kj->ij", {"i": 124, "j": 251, "k": 21}),
        pytest.param(
            "akb,dkc->cadb", {"a": 8, "b": 16, "c": 16, "d": 15, "k": 40}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_tile_that_leaves_in_parts(text, sizes, built, tmp_path):
    problem, rng = make_problem(text, sizes), np.random.default_rng(0)
    assert is_right(built, rng, problem, "float32", "gfx942", "128 x 128")
    assert "STAGED_COLUMNS = 64" in (tmp_path / "f.hip").read_text()


@seeds(1, 60)
def test_a_convolution_on_a_candidate(seed, built):
    rng, (chip, dtype, word) = np.random.default_rng(seed), FORMS[(seed + 3) % len(FORMS)]
    while True:
        x, w, options = random_layer(rng, 400_000)
        layer = Layer(
            "conv", {}, convolution_of(x, w, **options), list(Pass)[seed % 3], seed % 4 > 1
        )
        with suppress(NoSuchCandidate):
            assert built(layer, dtype, chip, rng=rng, word=word)[1].self_test() == 0
            return


@seeds(1, 48)
def test_self_tests_pass(seed, built):
    problem, dtype = random_problem(np.random.default_rng(seed), KINDS[(seed + 3) % 4])
    chip = list(AMD_DEVICES)[seed % 3]
    assert built(problem, dtype, chip, dynamic=seed // 4 % 2 == 1)[1].self_test() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("text", "chip"), [("ik,kj->ij", "gfx942"), ("ki,jk->ij", "gfx90a")])
def test_bytes_over_their_whole_range(text, chip, built):
    rng, problem = np.random.default_rng(0), make_problem(text, {"i": 48, "j": 80, "k": 208})
    export, library = built(problem, "int8", chip, rng=rng, word="int8 MFMA")
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in problem.shapes)
    (result,) = export.call(library.f, {"x0": a, "x1": b}, problem.sizes, {"out": (48, 80)}, upload)
    assert np.array_equal(result, np.einsum(text, a, b))


def test_a_wrong_lane_layout_is_caught(built, monkeypatch):
    """Here the float64 instruction is taken to lay out its sums as the float32 one does."""
    wrong = [x._replace(rows_together=4) for x in instructions.MFMAS]
    monkeypatch.setattr(instructions, "MFMAS", wrong)
    problem = make_problem("ik,kj->ij", {"i": 21, "j": 35, "k": 19})
    assert not is_right(built, np.random.default_rng(0), problem, "float64", "gfx90a", "MFMA")


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_functions_of_an_epilogue(dtype, built):
    text = "e[i] = exp(x[i])\nt[i] = tanh(x[i])\ng[i] = gelu(x[i])"
    x = np.geomspace(1e-9, 800, 400)
    x = np.array([*x, *-x, *np.linspace(-6, 6, 97), np.inf, -np.inf, np.nan], dtype)
    export, library = built(make_formula(text, {"i": len(x)}, outputs=list("etg")), dtype, "gfx942")
    results = export.call(library.f, {"x": x}, {}, dict.fromkeys("etg", x.shape), upload)
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        expected = np.exp(wide), np.tanh(wide), wide * np.vectorize(erfc)(-wide / 2**0.5) / 2
        expected = [each.astype(dtype) for each in expected]
    tiny, step = np.finfo(dtype).tiny, np.finfo(dtype).eps
    np.testing.assert_allclose(results[:2], expected[:2], 4 * step, tiny)
    np.testing.assert_allclose(
        results[2], expected[2], *((1e-12, tiny) if dtype == "float64" else (1e-6, 1e-6))
    )


def test_the_emulator_has_amds_layouts():
    published = json.loads(shared_file("amd/mfma_layouts.json").read_text())["instructions"]
    ours = {x.builtin: x for x in instructions.MFMAS}
    assert ours.keys() == mfma.BUILTINS.keys()
    assert len(published) == sum(x.element.kind != "i" for x in ours.values())
    for each in published:
        builtin = each["builtin"].removeprefix("__builtin_amdgcn_mfma_")
        cycles = tuple(each["targets"].get(chip, {}).get("cycles", 0) for chip in AMD_DEVICES)
        assert ours[builtin].cycles == cycles
        for (name, table), axes in zip(
            mfma.cells(builtin).items(), ("ik", "kj", "ij"), strict=True
        ):
            indices = dict(zip(axes, np.indices(table.shape[:2]), strict=True))
            for at, key in enumerate(("lane", "item")):
                assert np.all(
                    table[..., at] == eval(each[name][key], {"__builtins__": {}}, indices)
                )
