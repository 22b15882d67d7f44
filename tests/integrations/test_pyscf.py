"""PySCF's coupled-cluster solvers on our kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import einsmith
from einsmith.runtime import plan_cache
from einsmith.runtime.cpu import native

pyscf = pytest.importorskip("pyscf")
WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"


@pytest.fixture
def installed():
    einsmith.integrations.pyscf.install()
    yield
    einsmith.integrations.pyscf.uninstall()


@pytest.mark.parametrize(
    ("method", "basis", "energy"),
    [("gccsd", "cc-pvdz", -0.2133432351), ("rccsd", "cc-pvtz", -0.2808795551)],
)
def test_correlation_energy(installed, monkeypatch, method, basis, energy):
    from pyscf.cc import gccsd, rccsd

    launches, built_in = [], native.built_in

    def counting(*arguments):
        run = built_in(*arguments)

        def counted(*handles):
            result = run(*handles)
            if arguments[0] == "run_plan" or result is not None:  # The small route may decline.
                launches.append(1)
            return result

        return counted

    plan_cache.clear()
    monkeypatch.setattr(native, "built_in", counting)
    field = pyscf.M(atom=WATER, basis=basis, verbose=0).RHF().run(conv_tol=1e-11)
    if method == "gccsd":
        solver = gccsd.GCCSD(pyscf.scf.addons.convert_to_ghf(field))
    else:
        solver = rccsd.RCCSD(field)
    assert solver.run(conv_tol=1e-9, conv_tol_normt=1e-7).e_corr == pytest.approx(energy, abs=1e-9)
    plan_cache.clear()
    assert len(launches) > 400


def test_what_pyscf_passes(installed):
    a = np.arange(900).reshape(30, 30)
    with pyscf.lib.H5TmpFile() as file:
        file["a"] = a
        assert np.array_equal(pyscf.lib.einsum("ij, jk", file["a"], 1j * a), 1j * a @ a)
    path = ["einsum_path", (1, 2), (0, 1)]
    assert np.array_equal(pyscf.lib.einsum("ij,jk,kl->il", a, a, a, optimize=path), a @ a @ a)
    out = np.ones((30, 30))
    pyscf.lib.numpy_helper.contract("ij,jk->ik", a * 1.0, a * 1.0, alpha=2, beta=3, out=out)
    pyscf.lib.einsum("ij,jk->ik", a, a, alpha=-1, beta=1, out=out)
    assert np.array_equal(out, a @ a + 3)


def test_uninstall_restores_the_backend():
    helper = pyscf.lib.numpy_helper
    before = helper.EINSUM_BACKEND, getattr(helper, "pytblis", None)
    for _ in range(2):
        einsmith.integrations.pyscf.install()
    einsmith.integrations.pyscf.uninstall()
    assert before == (helper.EINSUM_BACKEND, helper.pytblis)


@pytest.mark.slow
def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "pyscf_ccsd.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "einsmith: -0.28087955" in output
