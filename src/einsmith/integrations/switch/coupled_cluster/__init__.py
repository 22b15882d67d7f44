"""The parts of PySCF's CCSD and (T) that run whole on our kernels."""
