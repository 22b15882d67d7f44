"""How far from the simulation do the cost models lie, on small problems and shipped accelerators?

python benchmarks/mapper_accuracy.py --count 400
"""

import random
import sys
from dataclasses import replace
from math import prod
from pathlib import Path
from statistics import geometric_mean, median

import typer

from einsmith.mapper.accelerator import binding
from einsmith.mapper.accelerator.model import access_energies, evaluate
from einsmith.mapper.accelerator.nest import prime_powers
from einsmith.mapper.accelerator.search import MappingSearch
from einsmith.mapper.accelerator.task import MappedLoops, Task
from einsmith.mapper.descriptions import shipped
from einsmith.mapper.workloads import read_network

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulation import simulate


def random_task(draw: random.Random) -> Task:
    architecture, preset, sizes = draw.choice(list(shipped().values())), "gemm", {}
    while not 500 < prod(sizes.values()) < 5000:
        sizes = {name: draw.choice([2, 3, 4, 6, 8, 12, 16, 24, 32]) for name in "mnk"}
        if architecture.name.endswith("_conv"):
            preset = draw.choice(["conv", "conv", "transposed-conv"])
            sizes = {name: draw.choice([1, 2, 3, 4, 6, 8]) for name in "cmpqrs"}
    if preset != "gemm":
        sizes |= {name: draw.choice([1, 1, 2]) for name in ("stride", "dilation")}
    (layer,) = read_network(preset, sizes).layers
    return Task(architecture, binding.bind(layer.statement, layer.sizes, architecture))


def random_mapping(task: Task, draw: random.Random) -> MappedLoops:
    while True:
        levels = [{x.alias: x.least for x in own if x.least > 1} for own in task.fixed]
        for name, size in task.nest.sizes.items():
            free = [x for at, x in enumerate(levels) if name in task.allowed(at) and name not in x]
            for prime, power in prime_powers(size // prod(x.get(name, 1) for x in levels)).items():
                for level in draw.choices(free, k=power):
                    level[name] = level.get(name, 1) * prime
        loops = tuple(tuple(draw.sample(list(x.items()), len(x))) for x in levels)
        if not any(task.faults(loops)):
            return loops


def best_mapping(task: Task) -> MappedLoops:
    with MappingSearch() as search:
        search.add(task)
        return search.results()[0].loops


def report(title: str, mapped: list[tuple[Task, MappedLoops]]) -> None:
    ratios, equal, under = [], 0, 0
    for task, loops in mapped:
        counts, exact = evaluate(task, loops).counts, simulate(task, loops).counts
        equal += counts == exact
        under += any(x < y for at in counts for x, y in zip(counts[at], exact[at], strict=True))
        modelled, simulated = (sum(access_energies(task, x).values()) for x in (counts, exact))
        ratios.append(modelled / simulated)
    print(f"{title}: {equal} of {len(mapped)} equal in every count, {under} with a count too low")
    print(
        f"  energy of accesses over the simulation's: median {median(ratios):.3f}, "
        f"geometric mean {geometric_mean(ratios):.3f}, {min(ratios):.2f} to {max(ratios):.2f}"
    )


def main(count: int = 400, seed: int = 0) -> None:
    draw = random.Random(seed)
    tasks = [random_task(draw) for _ in range(count)]
    mappings = [random_mapping(task, draw) for task in tasks]
    for model, is_factorflow in (("default", False), ("factorflow", True)):
        own = [replace(x, is_factorflow=is_factorflow, remainders=not is_factorflow) for x in tasks]
        report(f"{model}, random mappings", list(zip(own, mappings, strict=True)))
        report(f"{model}, its best mappings", [(task, best_mapping(task)) for task in own])


if __name__ == "__main__":
    typer.run(main)
