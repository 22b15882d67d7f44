"""The fused kernel, with tiles of every size."""

import numpy as np
import pytest
from arrays import upload
from fusions import TRIPLES, RandomFusion, fuse, triples_task
from numpy.testing import assert_allclose, assert_array_equal
from support import seeds, with_random_strides

import einsmith as es
from einsmith.targets.gpu import schedule
from einsmith.targets.gpu.fused.choose import fused_candidates
from einsmith.targets.gpu.fused.schedule import GpuFusedSchedule
from einsmith.targets.gpu.target import GpuTarget


@pytest.mark.parametrize(
    ("dtype", "capability"),
    [
        ("float64", 90),
        ("float32", 80),
        pytest.param("float32", 86, marks=pytest.mark.slow),
        ("float16", 75),
        pytest.param("complex128", 90, marks=pytest.mark.slow),
    ],
)
@seeds(1, 16)
def test_random_sums(seed, dtype, capability, become, monkeypatch, emulator_if_any):
    become(capability)
    rng = np.random.default_rng([seed, capability, *dtype.encode()])

    def any_large_tile(target, _, view):
        options = sorted(fused_candidates(view, target.device), key=lambda x: x.blocks)[:4]
        return GpuFusedSchedule(options[seed % len(options)])

    fuse(monkeypatch, always=seed % 8 != 7)
    monkeypatch.setattr(GpuTarget, "fuse", any_large_tile)
    if seed % 4 == 3:
        monkeypatch.setattr(schedule, "NARROW_LIMIT", 1)
    program = RandomFusion(rng, dtype)
    options = {"outputs": program.outputs, "dtype": dtype, "dynamic": seed % 2 == 0}
    kernel = es.compile(program.text, program.sizes, target="cuda", **options)
    for absent in ((), program.some_absent()):
        arrays = {name: upload(with_random_strides(rng, x)) for name, x in program.arrays.items()}
        with np.errstate(over="ignore"):
            expected = program.expected(absent)
        for got, wanted in zip(kernel(**arrays | dict.fromkeys(absent)), expected, strict=True):
            assert_array_equal(got.get(), wanted, err_msg=f"{program.text}\n{program.sizes}")
    assert not emulator_if_any or emulator_if_any.counter("bank_conflicts") == 0


def test_an_absent_factor_skips_a_reduction(monkeypatch):
    fuse(monkeypatch, always=True)
    text = "t[i,j] = sum(a[i,k] * b[k,j])\ne[i] = sum(t[i,j] * c[i,j])"
    kernel, nans = (
        es.compile(text, dict.fromkeys("ijk", 20), target="cuda"),
        np.full((20, 20), np.nan),
    )
    assert kernel(a=upload(nans), b=upload(nans), c=None).get().tolist() == [0] * 20


@pytest.mark.slow
def test_the_triples():
    sizes = dict(zip("abcijkld", (9, 4, 6, 4, 5, 4, 5, 19), strict=True))
    host, energies = triples_task(np.random.default_rng(0), sizes)
    arrays = {name: upload(x) for name, x in host.items()}
    kernel = es.compile(TRIPLES, sizes, outputs=["bracket", "energy"], target="cuda")
    assert kernel.explain().data["steps"][0]["route"] == "fused"
    for absent in ((), ("th1", "vp8", "ts4", "tp7", "vh9")):
        results = kernel(**arrays | dict.fromkeys(absent))
        assert_allclose([x.get() for x in results], energies(absent), rtol=1e-11)
