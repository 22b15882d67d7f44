"""Computes the (T) correction for water from PySCF's amplitudes, with one fused kernel a task.

    pip install pyscf
    python examples/pyscf_triples.py

A task is three tiles of virtual orbitals and three of occupied ones; triples.txt is its program.
"""

import re
import sys
from itertools import combinations_with_replacement, product
from math import factorial
from pathlib import Path

import numpy as np
from pyscf import cc, gto, scf

import einsmith as es

WATER = "O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587"
PROGRAM = Path(__file__).with_name("triples.txt").read_text()
TILE = 16


def solve(basis):
    field = scf.RHF(gto.M(atom=WATER, basis=basis, verbose=0)).run(conv_tol=1e-11)
    solver = cc.GCCSD(scf.addons.convert_to_ghf(field)).set(conv_tol=1e-9, conv_tol_normt=1e-7)
    integrals = solver.ao2mo()
    solver.kernel(eris=integrals)
    return solver, integrals


def tiles_of(spins):
    """Each has one spin, so that many blocks of the amplitudes and integrals are zero."""
    for spin in (0, 1):
        orbitals = np.flatnonzero(spins == spin)
        yield from np.array_split(orbitals, -(-len(orbitals) // TILE))


def triples_of(tiles):
    """Each choice of three tiles, and the share of its elements that are distinct."""
    for numbers in combinations_with_replacement(range(len(tiles)), 3):
        yield [tiles[n] for n in numbers], 1 / factorial(4 - len(set(numbers)))


def correction(solver, integrals):
    """E[T] and E(T)."""
    count, (t1, t2) = solver.nocc, (solver.t1, solver.t2)
    wholes = {
        "ts": t1,
        "vs": np.transpose(integrals.oovv, (2, 3, 0, 1)),
        "th": t2.transpose(0, 3, 2, 1),
        "vh": np.transpose(integrals.ooov, (2, 3, 0, 1)),
        "tp": t2.transpose(1, 0, 2, 3),
        "vp": np.transpose(integrals.ovvv, (2, 3, 0, 1)),
    }
    operands = re.findall(r"\b(([tv][shp])\d)\[(.*?)]", PROGRAM)
    energies, spins = np.split(integrals.mo_energy, [count]), np.split(integrals.orbspin, [count])
    summed = {"l": np.arange(len(energies[0])), "d": np.arange(len(energies[1]))}
    sizes = dict.fromkeys("abcijk", TILE) | {index: len(x) for index, x in summed.items()}
    kernel = es.compile(PROGRAM, sizes, outputs=["bracket", "energy"], dynamic=True)

    total = np.zeros(2)
    occupied, virtual = (triples_of(list(tiles_of(each))) for each in spins)
    for (holes, hole_share), (particles, particle_share) in product(occupied, virtual):
        orbitals = dict(zip("ijkabc", holes + particles, strict=True)) | summed
        arrays = {f"e{index}": energies[index in "abc"][orbitals[index]] for index in "ijkabc"}
        for name, whole, indices in operands:
            block = wholes[whole][np.ix_(*(orbitals[index] for index in indices.split(",")))]
            arrays[name] = block if block.any() else None  # None skips its term
        total += hole_share * particle_share * np.array(kernel(**arrays))
    return total


if __name__ == "__main__":
    solver, integrals = solve("cc-pvdz")
    bracket, energy = correction(solver, integrals)
    reference = solver.ccsd_t(eris=integrals)
    print(
        f"E[T] = {bracket:.12f} hartree\nE(T) = {energy:.12f} hartree; PySCF has {reference:.12f}"
    )
    if abs(energy - reference) > 1e-9:
        sys.exit("the energies differ")
