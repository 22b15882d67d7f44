"""Solves coupled cluster for water with PySCF's own einsum and with einsmith's, and times both.

    pip install pyscf
    python examples/pyscf_ccsd.py             # on all cores
    OMP_NUM_THREADS=1 python examples/pyscf_ccsd.py

The one line that a program needs is `einsmith.integrations.pyscf.install()`.
"""

import sys
from time import perf_counter

from pyscf import gto, lib, scf
from pyscf.cc import gccsd, rccsd

import einsmith.integrations.pyscf

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
REPEATS = 3


def prepare(method, basis):
    """A function that solves the amplitude equations; the integrals are transformed only once."""
    field = scf.RHF(gto.M(atom=WATER, basis=basis, verbose=0)).run(conv_tol=1e-11)
    if method is gccsd.GCCSD:
        field = scf.addons.convert_to_ghf(field)
    integrals = method(field).ao2mo()
    return lambda: method(field).set(conv_tol=1e-9, conv_tol_normt=1e-7).kernel(eris=integrals)[0]


def timed(solve):
    """The correlation energy, the seconds spent in `lib.einsum`, and the seconds in all."""
    original, spent = lib.einsum, 0.0

    def stopwatch(*arguments, **options):
        nonlocal spent
        start = perf_counter()
        result = original(*arguments, **options)
        spent += perf_counter() - start
        return result

    users = [
        module
        for name, module in sys.modules.items()
        if name.startswith("pyscf.") and vars(module).get("einsum") is original
    ]
    for module in users:
        module.einsum = stopwatch
    start = perf_counter()
    energy = solve()
    total = perf_counter() - start
    for module in users:
        module.einsum = original
    return energy, spent, total


def compare(method, basis):
    solve = prepare(method, basis)
    runs = {"built in": [], "einsmith": []}
    for _ in range(REPEATS):
        runs["built in"].append(timed(solve))
        einsmith.integrations.pyscf.install()
        runs["einsmith"].append(timed(solve))
        einsmith.integrations.pyscf.uninstall()

    print(f"{method.__name__}, {basis}, {lib.num_threads()} thread(s)")
    best = {name: min(results, key=lambda run: run[1]) for name, results in runs.items()}
    for name, (energy, spent, total) in best.items():
        print(f"  {name}: {energy:.10f} hartree; {spent:.3f} s in einsum, {total:.3f} s in all")
    theirs, ours = best.values()
    print(f"  einsum {theirs[1] / ours[1]:.2f}x faster, the solve {theirs[2] / ours[2]:.2f}x")
    if abs(theirs[0] - ours[0]) > 1e-9:
        sys.exit("the energies differ")


if __name__ == "__main__":
    lib.numpy_helper.EINSUM_BACKEND = "pyscf"  # its own, even where pytblis is installed
    compare(rccsd.RCCSD, "cc-pvtz")
    compare(gccsd.GCCSD, "cc-pvdz")
