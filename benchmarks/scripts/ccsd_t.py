"""Solves PySCF's default CCSD(T) for water in aug-cc-pVTZ, which has 92 orbitals."""

from pyscf import cc, gto

water = gto.M(atom="O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587", basis="aug-cc-pvtz", verbose=0)
solver = cc.CCSD(water.RHF().run(conv_tol=1e-11)).run()
print(f"{solver.e_tot + solver.ccsd_t():.9f}")
