"""What do remainder tiles gain on awkward sizes, and what would trying every tile size add?

python benchmarks/mapper_remainders.py --count 48 --seed 0
"""

import random
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import typer

import einsmith as es
from einsmith.mapper.accelerator import tables
from einsmith.mapper.accelerator.nest import divisors

ARCHITECTURES = ("eyeriss", "gemmini", "simba", "tpu")
UNCONSTRAINED = [
    {"name": "DRAM", "type": "memory", "read_pj": 64, "write_pj": 64, "read_bw": 4},
    {"name": "Buffer", "type": "memory", "size": 1024, "read_pj": 2, "write_pj": 2},
    {"name": "Array", "type": "fanout", "mesh": 16},
    {"name": "Registers", "type": "memory", "size": 64, "read_pj": 0.15, "write_pj": 0.15},
    {"name": "MAC", "type": "compute", "mac_pj": 0.25},
]
SECONDS = 2  # A search of every tile size may stop here, short of its proof.


def prime(draw: random.Random, least: int, most: int) -> int:
    return draw.choice([x for x in range(least, most) if len(divisors(x)) == 2])


def random_problem(draw: random.Random) -> tuple[str, dict[str, int]]:
    if draw.random() < 0.5:
        return "gemm", {name: prime(draw, 60, 600) for name in "mkn"}
    sizes = {name: prime(draw, 30, 200) for name in "cm"} | dict.fromkeys("pq", prime(draw, 13, 60))
    return "conv", sizes | {"r": 3, "s": 3}


def every_size(_task: Any, _alias: str, step_counts: list[int]) -> list[tuple[int, ...]]:
    return [tuple(range(1, steps + 1)) for steps in step_counts]


def main(count: int = 48, seed: int = 0) -> None:
    draw, rows = random.Random(seed), []
    for number in range(count):
        (preset, sizes), arch = random_problem(draw), ARCHITECTURES[number % 4]
        found = es.map(preset, sizes, arch)
        above = es.map(preset, {x: n + (n > 3) for x, n in sizes.items()}, arch)
        with patch.object(tables, "tile_sizes", every_size):
            widest = es.map(preset, sizes, arch, time_limit=SECONDS)
        rows.append(
            {
                "without remainders": es.map(preset, sizes, arch, remainders=False).edp / found.edp,
                "with --pad": es.map(preset, sizes, arch, pad=True).edp / found.edp,
                "with each prime one more": above.edp / found.edp,
                "with every tile size": widest.edp / found.edp if widest.optimal else None,
            }
        )
    for name in rows[0]:
        ratios = [ratio for row in rows if (ratio := row[name])]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}, in {len(ratios)} problems"
        print(f"EDP {name}, over the default's: {geometric_mean(ratios):.3f}, {spread}")
    for size in (32, 64, 128):
        problem = "gemm", dict.fromkeys("mkn", size), UNCONSTRAINED
        with patch.object(tables, "tile_sizes", every_size):
            widest = es.map(*problem)
        ratio = widest.edp / es.map(*problem).edp
        print(f"EDP with every tile size, for a cube of {size} with no constraints: {ratio:.3f}")


if __name__ == "__main__":
    typer.run(main)
