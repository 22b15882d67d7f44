"""Finds the ground state of a Heisenberg chain with quimb's two-site DMRG."""

import quimb.tensor as qtn

start = qtn.MPS_rand_state(24, 16, seed=0)
solver = qtn.DMRG2(qtn.MPO_ham_heis(24), bond_dims=[32, 96, 256], cutoffs=0.0, p0=start)
solver.solve(tol=0, max_sweeps=5)
print(f"{solver.energy:.6f}")
