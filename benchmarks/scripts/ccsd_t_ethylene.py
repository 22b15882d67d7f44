"""Solves PySCF's default CCSD(T) for ethylene in aug-cc-pVDZ, which has 82 orbitals."""

from pyscf import cc, gto

atoms = [("C", (0, 0, z)) for z in (0.667, -0.667)]
atoms += [("H", (0, y, z)) for y in (0.923, -0.923) for z in (1.238, -1.238)]
ethylene = gto.M(atom=atoms, basis="aug-cc-pvdz", verbose=0)
solver = cc.CCSD(ethylene.RHF().run(conv_tol=1e-11)).run()
print(f"{solver.e_tot + solver.ccsd_t():.9f}")
