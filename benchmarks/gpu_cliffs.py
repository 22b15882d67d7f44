"""Finds problems whose GPU plans are slow by einsmith's own cost model. No card is used.

python benchmarks/gpu_cliffs.py
python benchmarks/gpu_cliffs.py --suites random,chains --dtypes bfloat16 --seed 7 --steps

Every time here is modelled, not measured. Where cuTENSOR's or cuDNN's time on an H200 is
recorded, a plan for that card may take 1.25 times as long. Any other may take 3 times its floor:
its arithmetic at the card's peak, one pass over its tensors, or one launch, whichever is longest.
The exit status is 1 if a plan is over its limit.
"""

import csv
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import typer

from einsmith.bench.peers import Setting
from einsmith.bench.problems import gpu_plan
from einsmith.bench.recorded import recorded_seconds
from einsmith.bench.suites import suite
from einsmith.frontends.cases import Case
from einsmith.ir.expressions import is_redo
from einsmith.planning.plan import Launch, Plan, steps_in
from einsmith.planning.planner import make_plan
from einsmith.planning.target import ALWAYS_KERNELS, NumpyTarget
from einsmith.runtime.floor import nominal_floor
from einsmith.runtime.work import Place, work_of
from einsmith.targets.gpu.cost import LEAST_SECONDS
from einsmith.targets.gpu.devices import typical_device
from einsmith.targets.gpu.nest.schedule import least_seconds

SUITES = "tccg-all,gemms,irregular,convs,shuffled,near-gemm,random,chains,attention"
DTYPES = "float64,float32,tf32,bfloat16,float16,complex64,complex128,int8"
NOT_TAKEN = {"convs": ("int8",), "attention": ("int8", "complex64", "complex128")}
LIMITS = {"cuTENSOR": 1.25, "cuDNN": 1.25, "floor": 3}

# It is an H100 with faster memory.
H200 = replace(typical_device(90), name="H200", gigabytes_per_second=4300)

_CUDNN_LINES = Path(__file__).with_name("cudnn_h200.csv").read_text().splitlines()
CUDNN = {row["name"]: row for row in csv.DictReader(_CUDNN_LINES[1:])}


class Verdict(NamedTuple):
    plan: Plan
    seconds: float
    against: str
    ratio: float

    @property
    def is_cliff(self) -> bool:
        return self.ratio > LIMITS[self.against]


def seconds_of(launch: Launch, plan: Plan) -> float:
    """A redo ends at once, and the parts of a split sum are added by a launch of their own."""
    if launch.route == "nest":
        return least_seconds(launch.accesses, plan.layouts, H200)
    estimate = launch.schedule.estimate
    if launch.is_product and is_redo(launch.statement.epilogue):
        return LEAST_SECONDS
    return estimate.seconds - estimate.adding_seconds


def judged(case: Case, setting: Setting) -> Verdict:
    plan = gpu_plan(case.problem, setting, H200, fixes_shape=False)
    seconds = sum(seconds_of(launch, plan) * repeats for launch, repeats in steps_in(plan.root))
    if recorded := recorded_seconds(case, setting):
        return Verdict(plan, seconds, "cuTENSOR", seconds / recorded)
    if microseconds := CUDNN.get(case.name, {}).get(setting.precision or setting.dtype_name):
        return Verdict(plan, seconds, "cuDNN", seconds * 1e6 / float(microseconds))
    work = work_of(make_plan(plan.workload, {}, NumpyTarget(), ALWAYS_KERNELS), Place())
    floor = nominal_floor(H200, setting.dtype, bool(setting.precision))
    least = max(floor.seconds(work.flops, work.bytes), LEAST_SECONDS)
    return Verdict(plan, seconds, "floor", seconds / least)


def main(
    suites: str = SUITES, dtypes: str = DTYPES, seed: int = 0, every: int = 1, steps: bool = False
) -> None:
    """Takes one case in `every`. With `steps`, it prints the launches of each slow plan."""
    cliffs = total = 0
    for name in suites.split(","):
        cases = suite(name, seed)[seed % every :: every]
        for dtype in dtypes.split(","):
            if dtype in NOT_TAKEN.get(name, ()):
                continue
            precision = "tf32" if dtype == "tf32" else None
            setting = Setting(dtype.replace("tf32", "float32"), 1, True, precision)
            verdicts = {case.name: judged(case, setting) for case in cases}
            over = {case: x for case, x in verdicts.items() if x.is_cliff}
            mean = geometric_mean(x.ratio for x in verdicts.values())
            against = " or ".join(sorted({x.against for x in verdicts.values()}))
            print(f"{name}, {dtype}: {mean:.2f} x {against}; {len(over)} of {len(cases)} over")
            for case, x in over.items():
                print(f"  {case:12} {x.seconds * 1e6:9.1f} µs {x.ratio:6.2f} x {x.against}")
                for launch in x.plan.launches * steps:
                    own = f"{launch.route}, {seconds_of(launch, x.plan) * 1e6:.1f} µs"
                    print(f"    {own}: {launch.statement}")
            cliffs, total = cliffs + len(over), total + len(cases)
    print(f"{cliffs} of {total} modelled times are over their limits")
    raise typer.Exit(bool(cliffs))


if __name__ == "__main__":
    typer.run(main)
