"""Judges the default order of multiplication against cotengra's hyper-optimiser.

python benchmarks/contraction_order.py --seed 7 --references found.json

It needs cotengra, kahypar, cmaes and networkx; cotengrust makes it quicker. Nothing is contracted.
cotengra counts the cost of both orders, as multiply-adds plus 32 for each element written.
"""

import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from time import process_time
from typing import NamedTuple

import cotengra
import networkx
import numpy as np
import typer

import einsmith as es

ELEMENT_COST = 32


class Network(NamedTuple):
    inputs: list[list]
    output: list
    sizes: dict


def on_graph(graph: networkx.Graph, extent: Callable[[], int]) -> Network:
    """A tensor for each vertex, and an index for each edge."""
    inputs = [[frozenset(edge) for edge in graph.edges(vertex)] for vertex in graph]
    return Network(inputs, [], {frozenset(edge): extent() for edge in graph.edges})


def sandwich(rng: random.Random) -> Network:
    """One or two matrix product operators between two states."""
    sites, layers = rng.randint(20, 70), rng.randint(3, 4)
    state, operator, physical = rng.choice([16, 32, 64]), rng.randint(3, 8), rng.randint(2, 4)
    network = on_graph(networkx.grid_2d_graph(sites, layers), lambda: physical)
    for layer, site in itertools.product(range(layers), range(sites - 1)):
        bond = frozenset([(site, layer), (site + 1, layer)])
        network.sizes[bond] = state if layer in (0, layers - 1) else operator
    return network


def square_lattice(rng: random.Random) -> Network:
    bond, side = rng.choice([(2, 16), (3, 12), (4, 9), (6, 7), (8, 6)])
    return on_graph(networkx.grid_2d_graph(side + rng.randint(0, 6), side), lambda: bond)


def cubic_lattice(rng: random.Random) -> Network:
    bond, *sides = rng.choice([(2, 4, 5, 6), (2, 5, 5, 5), (3, 3, 4, 6), (4, 3, 3, 8)])
    return on_graph(networkx.grid_graph(sides), lambda: bond)


def peps_norm(rng: random.Random) -> Network:
    bond, side = rng.choice([(2, 8), (2, 10), (3, 6), (4, 5), (5, 4)])
    network = on_graph(networkx.grid_graph([2, side, side + rng.randint(0, 2)]), lambda: bond)
    network.sizes.update({x: 2 for x in network.sizes if len({end[2] for end in x}) == 2})
    return network


def regular_graph(rng: random.Random) -> Network:
    degree, count, bond = rng.choice([(3, 150, 2), (3, 90, 3), (4, 70, 2), (5, 46, 2), (3, 50, 6)])
    graph = networkx.random_regular_graph(degree, count, rng.randrange(2**32))
    return on_graph(graph, lambda: bond)


def circuit(rng: random.Random) -> Network:
    """One amplitude, with qubits on a grid and with every one-qubit gate as a tensor."""
    rows, columns, cycles = rng.choice([(4, 5, 14), (5, 5, 12), (5, 6, 10), (4, 6, 12)])
    fresh = itertools.count()
    wires = {qubit: next(fresh) for qubit in itertools.product(range(rows), range(columns))}
    inputs = [[wire] for wire in wires.values()]

    def apply(*qubits: tuple[int, int]) -> None:
        before = [wires[qubit] for qubit in qubits]
        wires.update({qubit: next(fresh) for qubit in qubits})
        inputs.append(before + [wires[qubit] for qubit in qubits])

    patterns = rng.sample(list(itertools.product((0, 1), repeat=2)), 4)
    for down, parity in itertools.islice(itertools.cycle(patterns), cycles):
        for qubit in wires:
            apply(qubit)
        for row, column in wires:
            other = (row + down, column + 1 - down)
            if (row + column) % 2 == parity and other in wires:
                apply((row, column), other)
    inputs += [[wire] for wire in wires.values()]
    return Network(inputs, [], dict.fromkeys(range(next(fresh)), 2))


def hyper_indices(rng: random.Random) -> Network:
    """A graphical model: factors of two or three variables, each of which is in several."""
    variables, factors, rank, extent = rng.choice([(70, 80, 3, 2), (45, 50, 3, 3), (50, 105, 2, 5)])
    inputs = [rng.sample(range(variables), rank) for _ in range(factors)]
    return Network(inputs, inputs[0][:1], dict.fromkeys(range(variables), extent))


def tree(rng: random.Random) -> Network:
    """The overlap of two tree tensor networks with unlike bonds."""
    depth, graph = rng.randint(4, 7), networkx.Graph()
    for side, node in itertools.product((1, -1), range(2, 2**depth)):
        graph.add_edge(side * node, side * (node // 2))
    graph.add_edges_from((leaf, -leaf) for leaf in range(2 ** (depth - 1), 2**depth))
    return on_graph(graph, lambda: rng.randint(8, 96))


def unlike_extents(rng: random.Random) -> Network:
    """A few tensors with small, middling and large indices, as in quantum chemistry."""
    count, extents = rng.randint(5, 18), [rng.randint(4, 24), rng.randint(30, 120), 400]
    graph = networkx.random_labeled_tree(count, seed=rng.randrange(2**32))
    for _ in range(count):
        pair = rng.sample(range(count), 2)
        if max(graph.degree[x] for x in pair) < 4:
            graph.add_edge(*pair)
    network = on_graph(graph, lambda: rng.choices(extents, [4, 2, 1])[0])
    for index in range(rng.randint(0, 2)):
        for tensor in rng.sample(network.inputs, rng.randint(1, 2)):
            tensor.append(index)
        network.output.append(index)
        network.sizes[index] = extents[0]
    return network


FAMILIES: dict[str, Callable[[random.Random], Network]] = {
    "sandwich": sandwich,
    "shuffled sandwich": sandwich,
    "square lattice": square_lattice,
    "cubic lattice": cubic_lattice,
    "PEPS norm": peps_norm,
    "regular graph": regular_graph,
    "circuit": circuit,
    "hyper-indices": hyper_indices,
    "tree": tree,
    "unlike extents": unlike_extents,
}


def shuffled(network: Network, rng: random.Random) -> Network:
    return numbered(network._replace(inputs=rng.sample(network.inputs, len(network.inputs))))


def numbered(network: Network) -> Network:
    number = {x: at for at, x in enumerate(dict.fromkeys(itertools.chain(*network.inputs)))}
    return Network(
        [[number[x] for x in tensor] for tensor in network.inputs],
        [number[x] for x in network.output],
        {at: network.sizes[x] for x, at in number.items()},
    )


def in_symbols(network: Network) -> Network:
    *inputs, output = ([*map(cotengra.get_symbol, x)] for x in (*network.inputs, network.output))
    return Network(inputs, output, {cotengra.get_symbol(x): n for x, n in network.sizes.items()})


def figures(found: cotengra.ContractionTree, seconds: float) -> dict[str, float]:
    work = found.total_flops()
    cost = work + ELEMENT_COST * found.total_write()
    return {"cost": cost, "work": work, "largest": found.max_size(), "seconds": seconds}


def ours(network: Network) -> dict[str, float]:
    shapes = [[network.sizes[x] for x in tensor] for tensor in network.inputs]
    operands = [np.broadcast_to(0.0, shape) for shape in shapes]
    start = process_time()
    pairs = itertools.chain(*zip(operands, network.inputs, strict=True))
    (_, *path), _ = es.einsum_path(*pairs, network.output)
    seconds = process_time() - start
    return figures(cotengra.ContractionTree.from_path(*in_symbols(network), path=path), seconds)


def theirs(network: Network, trials: int) -> dict[str, float]:
    """The best of three orders after reconfiguring subtrees; for a few tensors, the optimum."""
    start, objective = process_time(), f"combo-{ELEMENT_COST}"
    if len(network.inputs) <= 18:
        search = cotengra.OptimalOptimizer(minimize=objective, search_outer=True)
        return figures(search.search(*in_symbols(network)), process_time() - start)
    problem, count = in_symbols(network), len(network.inputs)
    searches = [
        cotengra.HyperOptimizer(
            ["greedy", "kahypar"],
            objective,
            trials,
            parallel=False,
            optlib="cmaes",
            reconf_opts=None,
        ),
        cotengra.RandomGreedyOptimizer(8 * trials, parallel=False, seed=0),
    ]
    trees = [search.search(*problem) for search in searches]
    # Chains and lattices are made in the order of a sweep, which cotengra often fails to find.
    sweep = [(0, 1), *((count + at - 2, at) for at in range(2, count))]
    trees.append(cotengra.ContractionTree.from_path(*problem, ssa_path=sweep))
    least = min(found.total_flops() for found in trees)
    results = [
        figures(found.subtree_reconfigure(8, minimize=objective), 0)
        for found in trees
        if found.total_flops() < 100 * least
    ]
    return min(results, key=lambda x: x["cost"]) | {"seconds": process_time() - start}


def main(
    seed: int = 0,
    cases: int = 3,
    trials: int = 32,
    family: str = "",
    references: Path | None = None,
) -> None:
    """`--references` names a file that keeps cotengra's results between runs."""
    known = json.loads(references.read_text()) if references and references.exists() else {}
    table = [
        "| Family | Cost | Worst | Multiply-adds | Largest tensor | Our time | cotengra's |",
        "|---|---|---|---|---|---|---|",
    ]
    for name in (x for x in FAMILIES if family in x):
        results = []
        for case in range(cases):
            rng = random.Random(f"{name} {seed} {case}")
            network = numbered(FAMILIES[name](rng))
            key = f"{name} {seed} {case} {trials}"
            if key not in known:
                known[key] = theirs(network, trials)
                if references:
                    references.write_text(json.dumps(known))
            own = ours(network if name in ("sandwich", "circuit") else shuffled(network, rng))
            best = known[key]
            results.append((own, best))
            print(
                f"{name:<18} {len(network.inputs):>4} tensors: {own['cost'] / best['cost']:8.3g}x "
                f"of {best['cost']:.1e}, in {own['seconds']:.3f} s against {best['seconds']:.3f} s",
                flush=True,
            )
        ratios = [[x[key] / y[key] for x, y in results] for key in ("cost", "work", "largest")]
        cost, work, largest = map(geometric_mean, ratios)
        times = [median(x["seconds"] for x in side) for side in zip(*results, strict=True)]
        cells = [f"{x:.2f}" for x in (cost, max(ratios[0]), work, largest)]
        table.append(f"| {' | '.join([name, *cells, *(f'{x:.2g} s' for x in times)])} |")
    print("\nOurs over cotengra's, as geometric means; times are medians of CPU time.\n")
    print("\n".join(table))


if __name__ == "__main__":
    typer.run(main)
