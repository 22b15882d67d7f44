"""PySCF's coupled-cluster solvers on our kernels."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from switching import taking_all

import einsmith
from einsmith.integrations.switch import for_pyscf
from einsmith.integrations.switch.coupled_cluster import amplitudes, integrals, ladder, triples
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
    [
        ("gccsd", "cc-pvdz", -0.2133432351),
        pytest.param("rccsd", "cc-pvtz", -0.2808795551, marks=pytest.mark.slow),
    ],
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
    assert before == (helper.EINSUM_BACKEND, getattr(helper, "pytblis", None))


def test_installing_outlasts_a_block(installed):
    with einsmith.accelerate():
        pass
    assert pyscf.lib.numpy_helper.EINSUM_BACKEND == "pytblis"


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_matrix_products(monkeypatch, unit):
    monkeypatch.setattr(for_pyscf, "_LEAST_PRODUCTS", 0)
    a, b = np.arange(30).reshape(5, 6) * unit, np.arange(42).reshape(7, 6).T * unit
    c = np.ones((5, 7)) * unit
    with taking_all() as report:
        assert np.array_equal(pyscf.lib.dot(a, b), a @ b)
        assert pyscf.lib.dot(a, b, 2, c, -1) is c
    assert np.array_equal(c, 2 * a @ b - unit)
    assert report.taken == {"pyscf.lib.dot": 2}


@pytest.fixture
def any_size(monkeypatch):
    for module in (for_pyscf, triples, ladder, amplitudes):
        monkeypatch.setattr(module, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(integrals, "_LEAST_ORBITALS", 0)
    import_module("pyscf.cc")


def unconverged(**options):
    """Its Fock matrix is not diagonal, so every term has its part."""
    return pyscf.M(atom=WATER, basis="6-31g", verbose=0, **options).HF().run(max_cycle=2)


@pytest.mark.parametrize(
    "method", ["ccsd_t", *(pytest.param(x, marks=pytest.mark.slow) for x in ("uccsd_t", "gccsd_t"))]
)
def test_the_default_solver_and_its_triples(any_size, method):
    spin = int(method != "ccsd_t")
    field = unconverged(spin=spin, charge=spin)

    def energies():
        solver = pyscf.cc.CCSD(field.to_ghf() if method == "gccsd_t" else field)
        solver.run(max_cycle=2, level_shift=0.1)
        assert "update_amps" not in vars(solver)
        return float(solver.e_corr), solver.ccsd_t()

    theirs = energies()
    with taking_all() as report:
        assert energies() == pytest.approx(theirs, abs=1e-12)
    taken = {"ccsd_t": {"pyscf.cc.ccsd", "pyscf.cc ao2mo"}, "uccsd_t": {"pyscf.cc vvvv"}}
    assert report.taken.keys() >= {f"pyscf.cc.{method}", *taken.get(method, ())}


@pytest.mark.parametrize("frozen", [None, [0, 11, 12]])
def test_the_transform_gives_every_block(any_size, monkeypatch, frozen):
    monkeypatch.setattr(integrals, "_ROWS", 5)
    monkeypatch.setattr(integrals, "_STRIP_MULTIPLE", 1)
    solver = pyscf.cc.CCSD(unconverged(), frozen)
    theirs = solver.ao2mo()
    with einsmith.accelerate() as report:
        ours = solver.ao2mo()
    assert report.taken["pyscf.cc ao2mo"] == 1
    assert type(ours) is type(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    for name in ("oooo", "ovoo", "oovv", "ovov", "ovvo", "ovvv", "vvvv", "fock"):
        np.testing.assert_allclose(vars(ours)[name], vars(theirs)[name], 0, 1e-12, strict=True)


def test_a_solver_that_differs_keeps_its_own_iterations(any_size):
    from pyscf.cc import ccd

    field = unconverged()

    def halve(variables):
        variables["eris"].ovvv /= 2

    def energies():
        watched = pyscf.cc.CCSD(field).set(callback=halve)
        return [x.run(max_cycle=2).e_corr for x in (watched, ccd.CCD(field))]

    theirs = energies()
    with einsmith.accelerate() as report:
        assert energies() == pytest.approx(theirs, abs=1e-12)
    assert "pyscf.cc.ccsd" not in report.taken
    assert report.taken["pyscf.cc vvvv"] == 4


def test_a_subclass_may_change_its_solver_between_iterations(any_size):
    class Shifting(pyscf.cc.ccsd.CCSD):
        def run_diis(self, *arguments):
            self.level_shift += 0.5
            return super().run_diis(*arguments)

    field = unconverged()
    theirs = Shifting(field).run(max_cycle=2).e_corr
    with einsmith.accelerate():
        assert Shifting(field).run(max_cycle=2).e_corr == pytest.approx(theirs, abs=1e-12)


def with_complex_orbitals(field):
    field.mo_coeff = field.mo_coeff * np.exp(1j * np.arange(13))
    field._eri = field.mol.intor("int2e") + 0j
    return pyscf.cc.CCSD(field)


def with_four_fold_integrals(field):
    field._eri = pyscf.ao2mo.restore(4, field._eri, 13)
    return pyscf.cc.CCSD(field)


CATION = {"spin": 1, "charge": 1}
SOLVERS = {
    "frozen": lambda: pyscf.cc.CCSD(unconverged(), [0, 12]),
    "point group": lambda: pyscf.cc.CCSD(unconverged(symmetry=True)),
    "density fitting": lambda: pyscf.cc.CCSD(unconverged().density_fit().run(max_cycle=2)),
    "little memory": lambda: pyscf.cc.CCSD(unconverged()).set(max_memory=1),
    "integrals on disk": lambda: pyscf.cc.CCSD(unconverged().set(_eri=None, max_memory=1)).set(
        max_memory=1e5
    ),
    "direct": lambda: pyscf.cc.CCSD(unconverged()).set(direct=True),
    "damped": lambda: pyscf.cc.CCSD(unconverged()).set(iterative_damping=0.7, diis=False),
    "four-fold": lambda: with_four_fold_integrals(unconverged()),
    "complex": lambda: with_complex_orbitals(unconverged()),
    "open, point group": lambda: pyscf.cc.CCSD(unconverged(symmetry=True, **CATION)),
    "restricted open": lambda: pyscf.cc.CCSD(
        pyscf.scf.ROHF(unconverged(symmetry=True, **CATION).mol).run()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_every_kind_of_solver_keeps_its_energies(any_size, name):
    unsolved = SOLVERS[name]()

    def energies():
        solver = unsolved.copy().run(max_cycle=3)
        return solver.e_corr, solver.ccsd_t()

    theirs = energies()
    with einsmith.accelerate():
        assert energies() == pytest.approx(theirs, abs=1e-11)


def test_triples_with_a_point_group_stay_with_pyscf(any_size):
    """PySCF's energy then depends on `symmetry`, unless the Fock matrix is diagonal."""
    solver = pyscf.cc.CCSD(unconverged(symmetry=True)).run(max_cycle=2)
    theirs = solver.ccsd_t()
    with einsmith.accelerate() as report:
        assert solver.ccsd_t() == pytest.approx(theirs, abs=1e-12)
        assert "pyscf.cc.ccsd_t" not in report.taken
    solver.mol.symmetry = False
    eris = solver.ao2mo()
    plain = solver.ccsd_t(eris=eris)
    assert triples._closed_shell(eris, solver.t1, solver.t2) == pytest.approx(plain, abs=1e-12)


@pytest.mark.slow
def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "pyscf_ccsd.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "einsmith: -0.28087955" in output
