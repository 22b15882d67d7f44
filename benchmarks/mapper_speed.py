"""Times the mapper on a table of FactorFlow's results, and compares it with their best known EDP.

python benchmarks/mapper_speed.py baseline.csv --model factorflow

The table's columns are `arch`, `workload` and `best_known_edp`. Without one, every shipped
matrix product and benchmark convolution runs on every shipped architecture.
"""

import csv
import resource
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

import einsmith as es
from einsmith.frontends.cases import published


def main(
    table: Annotated[Path | None, typer.Argument()] = None,
    model: str = "default",
    objective: str = "edp",
) -> None:
    names = [case.name for case in (*published("gemms"), *published("convs"))]
    architectures = ("eyeriss", "gemmini", "simba", "tpu")
    rows = [{"arch": arch, "workload": name} for name in names for arch in architectures]
    if table:
        rows = list(csv.DictReader(table.read_text().splitlines()))
    es.map("MB3")  # compiles the search
    results = [
        es.map(row["workload"], arch=row["arch"], model=model, objective=objective) for row in rows
    ]
    seconds, slowest = [x.seconds for x in results], max(results, key=lambda x: x.seconds)
    print(f"{sum(x.optimal for x in results)} of {len(rows)} proved in {sum(seconds):.2f} s")
    print(
        f"Median {1e3 * median(seconds):.0f} ms; slowest {1e3 * slowest.seconds:.0f} ms,", end=" "
    )
    print(f"{slowest.problem} on {slowest.architecture}")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    if table:
        ratios = [x.edp / float(y["best_known_edp"]) for x, y in zip(results, rows, strict=True)]
        print(f"EDP over the best known: {min(ratios):.9f} to {max(ratios):.9f}")


if __name__ == "__main__":
    typer.run(main)
