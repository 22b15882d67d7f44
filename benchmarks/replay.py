"""Prints the plans of a few hundred problems, so that two commits can be compared with `diff`.

    python benchmarks/replay.py > after.txt
    PYTHONPATH=OTHER_CHECKOUT/src python benchmarks/replay.py > before.txt

It builds and runs nothing. A CPU's plans depend on its caches, so run both on one machine.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

from einsmith.bench.suites import suite
from einsmith.frontends.formula import make_formula
from einsmith.frontends.presets import LAYOUTS, in_variant
from einsmith.ir.dtypes import as_dtype
from einsmith.planning.planner import make_plan
from einsmith.planning.target import Policy
from einsmith.reports.explanation.plans import explain
from einsmith.runtime.targets import target_named

PASSES = ("forward", "input-grad", "filter-grad")
THREADS = 2
PROGRAMS = {
    "triples": (Path(__file__).parents[1] / "examples" / "triples.txt").read_text(),
    "layer": "y[a,b,i] = relu(sum(x[a,c,2*i+k-1] * w[b,c,k]) + bias[b])",
    "network": "h[a,b] = gelu(sum(x[a,i] * u[i,b]))\ny[a,j] = sum(h[a,b] * v[b,j])",
    "residual": "r[a,b,i,j] = v[a,b,i,j] + 0.5 * sum(t[c,d,i,j] * w[a,b,c,d])"
    " - sum(t[a,c,i,k] * u[k,b,c,j]) + 2 * sum(t[a,b,k,l] * o[k,l,i,j])",
}
# The parts of a step's explanation that say how it was chosen, and not what runs.
REASONS = {"rejected", "machine", "flops", "view"}


def problems(seed):
    """Yields each problem with a name and a type."""
    for name in ("tccg-all", "irregular", "gemms", "random"):
        for case in suite(name, seed):
            yield case.name, case.problem, "float64"
    for case in suite("convs", seed):
        for which in PASSES:
            for layout in LAYOUTS:
                problem = in_variant(case.problem, which, layout)
                yield f"{case.name} {which} {layout}", problem, "float32"
    for case in suite("mixed", seed)[:150]:
        yield case.name, case.problem, case.problem.drawn.dtype
    for name, text in PROGRAMS.items():
        indices = set(re.findall(r"\b[a-l]\b(?!\[)", re.sub("#.*", "", text)))
        yield name, make_formula(text, dict.fromkeys(sorted(indices), 16)), "float64"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["EINSMITH_CACHE_DIR"] = empty  # Stored tuning would overrule the model.
        for name, problem, dtype in problems(arguments.seed):
            target = target_named(arguments.target, Policy(), THREADS)
            plan = make_plan(problem.workload(as_dtype(dtype)), {}, target, Policy())
            print(f"{name}, {dtype}")
            for step in explain(plan).data["steps"]:
                for fact, value in step.items():
                    if fact not in REASONS:
                        # The planner numbers its own names, and the numbers mean nothing.
                        print(re.sub(r"'\d+", "'", f"    {fact}: {value}"))


if __name__ == "__main__":
    main()
