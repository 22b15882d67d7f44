"""The formula's arithmetic is what runs on a GPU too."""

import numpy as np
import pytest
from arrays import upload
from formulas import cases
from fusions import fuse
from layers import check_all_passes, random_layer
from support import seeds
from test_exported import built  # noqa: F401

import einsmith as es
from einsmith.frontends.formula import make_formula


@cases(quick=["an absent factor", "an infinite tap of a scatter"])
@pytest.mark.parametrize("always", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_program(case, always, monkeypatch):
    fuse(monkeypatch, always)
    options = {"dtype": case.dtype, "shapes": case.shapes(), "dynamic": False}
    kernel = es.compile(case.text, case.sizes, target="cuda", **options)
    arrays = {name: x if x is None else upload(x) for name, x in case.arrays().items()}
    case.check(kernel(**arrays).get())


@cases(quick=[])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_export(case, dynamic, built):  # noqa: F811
    export, library = built(make_formula(case.text, case.sizes, case.shapes()), case.dtype, dynamic)
    shapes = dict.fromkeys("dey", np.shape(case.expected))
    (result,) = export.call(library.f, case.arrays(), case.sizes, shapes, upload)
    case.check(result)


def test_a_copy_keeps_the_sign_of_zero():
    assert np.signbit(es.einsum("ij->ji", upload(-np.zeros((40, 50))), order="C").get()).all()


@seeds(0, 8)
def test_convolutions_of_numbers_that_are_not_finite(seed):
    rng = np.random.default_rng(seed)
    layer = random_layer(rng, 20_000)
    check_all_passes(rng, *layer, "float32", upload, lambda x: x.get(), is_spoilt=True)
