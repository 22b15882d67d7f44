"""Exported CUDA, built without einsmith and called through its C interface."""

import ctypes

import numpy as np
import pytest
from arrays import upload, values
from exports import KINDS, Export, random_problem, run
from fusions import RandomFusion, fuse
from support import reference, seeds

import einsmith as es
from einsmith.frontends.formula import make_formula
from einsmith.frontends.problem import make_problem, parse_sizes
from einsmith.runtime.targets import gpu_named


@pytest.fixture
def built(tmp_path, emulator_if_any):
    def build(problem, dtype, dynamic=False):
        device = gpu_named("cuda")
        export = Export(tmp_path, problem, dtype, dynamic, device)
        if emulator_if_any:
            return export, ctypes.CDLL(emulator_if_any.build_export(tmp_path))
        target = f"-gencode=arch=compute_{device.architecture[3:]},code={device.architecture}"
        flags = ["-lineinfo", "-shared", "-Xcompiler=-fPIC", "-Dmain=self_test"]
        run(tmp_path, "nvcc", "-std=c++20", target, *flags, "f.cu", "f_test.c", "-o", "f.so")
        return export, ctypes.CDLL(tmp_path / "f.so")

    return build


@pytest.mark.parametrize(
    ("text", "sizes", "dtype"),
    [
        ("ik,kj->ij", "i=130 j=136 k=200", "bfloat16"),
        ("aged,cbg->edcba", "a=24 b=5 c=4 d=8 e=3 g=24", "float64"),
        ("ik,jk,j->i", "i=5 j=6 k=3000", "complex64"),
    ],
)
def test_contractions(text, sizes, dtype, built):
    problem = make_problem(text, parse_sizes(sizes))
    export, library = built(problem, dtype)
    check_at(problem.sizes, text, dtype, export, library)
    assert library.f(*[ctypes.c_void_p(4104)] * (len(problem.shapes) + 1), None) == 1


def check_at(sizes, text, dtype, export, library):
    rng = np.random.default_rng(0)
    operands = [values(rng, shape, dtype) for shape in make_problem(text, sizes).shapes]
    expected = reference(text, *operands)
    given = {f"x{at}": operand for at, operand in enumerate(operands)}
    (result,) = export.call(library.f, given, sizes, {"out": expected.shape}, upload)
    whole = expected.astype(int) if dtype == "int8" else expected
    assert np.array_equal(result, whole.astype(dtype)), sizes


def slowly(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("text", "sizes", "dtype", "feature"),
    [
        ("aged,cbg->edcba", "a=24 b=16 c=16 d=24 e=16 g=24", "float32", "Tiled"),
        ("ik,k->i", "i=2 k=30000", "int8", "splits"),
        slowly("ik,kj->ij", "i=512 j=512 k=512", "bfloat16", "encoded_map"),
        slowly("bki,kbj->jbi", "b=3 i=301 j=301 k=301", "float16", "Copy::SHIFTED"),
        slowly("ki,kj->ij", "i=64 j=32 k=40000", "float64", "splits"),
        slowly("aebf,dfce->abcd", "a=24 b=16 c=24 d=16 e=16 f=24", "bfloat16", "Instruction::"),
        slowly("abc,cb->cab", "a=40 b=64 c=3", "float32", "Stream"),
        slowly("ij,j,jk->ik", "i=2048 j=2048 k=2048", "bfloat16", "halves"),
    ],
)
def test_contractions_at_any_extents(text, sizes, dtype, feature, built):
    """Multiples of 8 take the kernels for typical sizes, and the others those for any."""
    rng, guides = np.random.default_rng(0), parse_sizes(sizes)
    export, library = built(make_problem(text, guides), dtype, dynamic=True)
    source = (export.folder / "f.cu").read_text()
    assert feature in source
    small = {x: int(rng.integers(1, 6)) for x in guides}
    trials = [small, dict.fromkeys(guides, 1), *(small | {index: 0} for index in guides)]
    aligned = {x: 8 if f"extent_{x} %" in source else 3 for x in guides}
    for index, guide in guides.items():
        long = min(guide, 3000 if guide > 10_000 else 150 if len(guides) < 5 else 40)
        trials += [aligned | {index: long // 8 * 8 + 8}, small | {index: long | 1}]
    for own in trials:
        check_at(own, text, dtype, export, library)


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_program_with_any_names(dynamic, built):
    text = "α[m,p] += relu(sum(int[c,2*p+r-1] * stream[m,c,r]) + NULL[m])  # */ oops"  # noqa: RUF001
    rng, sizes = np.random.default_rng(0), {"m": 24, "p": 30, "c": 9, "r": 3}
    export, library = built(make_formula(text, sizes), "float32", dynamic)
    x, w, b, y = (values(rng, shape, "f") for shape in ((9, 60), (24, 9, 3), 24, (24, 30)))
    given = dict(zip(["int", "stream", "NULL", text[0]], (x, w, b, y), strict=True))
    (result,) = export.call(library.f, given, sizes, {}, upload)
    assert np.array_equal(result, y + np.maximum(es.conv(x, w, b, 2, [(1, 0)]), 0))
    (result,) = export.call(
        library.f, given | {"int": None, "stream": w * np.nan}, sizes, {}, upload
    )
    assert np.array_equal(result, y + np.maximum(b, 0)[:, None])


@seeds(1, 12)
def test_fused_sums_skip_what_is_null(seed, built, monkeypatch):
    fuse(monkeypatch, always=seed % 3 < 2)
    case = RandomFusion(np.random.default_rng(seed), most_points=1500)
    problem = make_formula(case.text, case.sizes, outputs=case.outputs)
    export, library = built(problem, case.dtype, dynamic=seed % 2)
    for absent in ([], case.some_absent()):
        expected, given = case.expected(absent), case.arrays | dict.fromkeys(absent)
        shapes = {name: x.shape for name, x in zip(case.outputs, expected, strict=True)}
        results = export.call(library.f, given, case.sizes, shapes, upload)
        assert all(map(np.array_equal, results, expected))


@seeds(2, 64)
def test_self_tests_pass(seed, built):
    problem, dtype = random_problem(np.random.default_rng(seed), KINDS[(seed + 1) % 4])
    assert built(problem, dtype, dynamic=seed // 4 % 2 == 0)[1].self_test() == 0
