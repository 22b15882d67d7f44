"""Computes one amplitude of a random quantum circuit with NumPy and with einsmith, and times both.

    pip install quimb cotengra
    python examples/quantum_circuit.py
    python examples/quantum_circuit.py --rows 5 --columns 6 --cycles 16 --profile

quimb builds the network and cotengra finds the path, which both libraries then follow. The only
difference between the two runs is `backend=`.
"""

import argparse
import cmath
import math
import random
import sys
from time import perf_counter

import cotengra
import quimb.tensor

import einsmith

REPEATS = 3
LARGEST_TENSOR = 2**24  # elements; cotengra slices the network until every tensor fits
BACKENDS = ("numpy", "einsmith")


def random_circuit(rows, columns, cycles, seed):
    """After Google's Sycamore: each cycle is a random gate on every qubit, then fSim on pairs."""
    chance, circuit = random.Random(seed), quimb.tensor.Circuit(rows * columns)
    couplers = {name: [] for name in "ABCD"}
    for qubit in range(circuit.N):
        row, column = divmod(qubit, columns)
        if column + 1 < columns:
            couplers["AB"[(row + column) % 2]].append((qubit, qubit + 1))
        if row + 1 < rows:
            couplers["CD"[(row + column) % 2]].append((qubit, qubit + columns))
    for cycle in range(cycles):
        for qubit in range(circuit.N):
            circuit.apply_gate("U3", *(chance.uniform(0, math.tau) for _ in range(3)), qubit)
        for pair in couplers["ACBDBDAC"[cycle % 8]]:
            circuit.apply_gate("FSIM", math.pi / 2, math.pi / 6, *pair, contract=False)
    return circuit


def find_path(network, seed):
    search = cotengra.RandomGreedyOptimizer(max_repeats=64, seed=seed, parallel=False)
    tree = network.contraction_tree(search, output_inds=())
    # "combo" counts memory traffic beside arithmetic, which suits both libraries.
    tree = tree.subtree_reconfigure(minimize="combo", seed=seed)
    return tree.slice(target_size=LARGEST_TENSOR, minimize="combo", seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"rows": 6, "columns": 6, "cycles": 12, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["complex64", "complex128"], default="complex64")
    parser.add_argument("--profile", action="store_true", help="list einsmith's slowest steps")
    given = parser.parse_args()

    circuit = random_circuit(given.rows, given.columns, given.cycles, given.seed)
    network = circuit.amplitude_tn("0" * circuit.N, simplify_sequence="R", dtype=given.dtype)
    tree = find_path(network, given.seed)
    print(
        f"{circuit.N} qubits, {given.cycles} cycles: {tree.N} tensors, {tree.nslices} slice(s), "
        f"{tree.contraction_cost():.2g} multiply-adds, "
        f"at most 2^{tree.contraction_width():.0f} elements in a tensor"
    )

    def amplitude(backend):
        return complex(network.contract(all, output_inds=(), optimize=tree, backend=backend))

    amplitudes, seconds = {}, {name: [] for name in BACKENDS}
    for name in BACKENDS * REPEATS:
        start = perf_counter()
        amplitudes[name] = amplitude(name)
        seconds[name].append(perf_counter() - start)
    for name, times in seconds.items():
        print(f"  {name:>8}: {amplitudes[name]:.5e} in {min(times):.3f} s; first {times[0]:.3f} s")
    print(f"  einsmith is {min(seconds['numpy']) / min(seconds['einsmith']):.2f}x as fast")

    if given.profile:
        with einsmith.profile() as report:
            amplitude("einsmith")
        print(report)
    tolerance, typical = 1e-4 if given.dtype == "complex64" else 1e-11, 2 ** (-circuit.N / 2)
    if not cmath.isclose(*amplitudes.values(), rel_tol=tolerance, abs_tol=tolerance * typical):
        sys.exit("the amplitudes differ")


if __name__ == "__main__":
    main()
