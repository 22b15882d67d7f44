"""How much padding do the original enumerator's choice and ours multiply? Nothing is timed.

python benchmarks/igemm_waste.py TABLE --arch gfx908

TABLE is a CSV file of convolutions, with the columns n, c, h, w, k, r, s, pad_h, pad_w, stride_h,
stride_w, dilation_h, dilation_w and groups.
"""

import csv
from pathlib import Path
from statistics import geometric_mean, mean, median

import typer

from einsmith.frontends.convolution import Convolution, convolution_of
from einsmith.igemm.cost import TunableCost
from einsmith.igemm.enumeration import usual_tunables
from einsmith.igemm.mappings import PRECISIONS
from einsmith.igemm.selection import select
from einsmith.igemm.validity import Gemm
from einsmith.targets.gpu.devices import AMD_DEVICES

# Whether the list is the original's, and whether the first valid tunable is taken.
CHOICES = {
    "original list, first valid": (True, True),
    "original list, cost model": (True, False),
    "repaired list, cost model": (False, False),
}


def convolution_in(row: dict[str, str]) -> Convolution:
    n, c, h, w, k, r, s, groups = (int(row[name]) for name in (*"nchwkrs", "groups"))
    settings = ([int(row[f"{x}_{axis}"]) for axis in "hw"] for x in ("stride", "pad", "dilation"))
    return convolution_of((n, c, h, w), (k, c // groups, r, s), *settings, groups)


def main(table: Path, arch: str = "gfx908") -> None:
    device = AMD_DEVICES[arch]
    convolutions = list(map(convolution_in, csv.DictReader(table.read_text().splitlines())))
    for precision in PRECISIONS:
        chosen: dict[str, dict[int, TunableCost]] = {}
        for name, (is_original, takes_first) in CHOICES.items():
            tunables = usual_tunables(precision, device, is_original)
            found = (
                select(tunables, Gemm(x, precision), device, takes_first) for x in convolutions
            )
            chosen[name] = {at: x.valid[0].cost for at, x in enumerate(found) if x.valid}
        original = next(iter(chosen.values()))
        common = [at for at in original if all(at in costs for costs in chosen.values())]
        print(
            f"{precision}, over the {len(common)} of {len(convolutions)} that each choice serves:"
        )
        for name, costs in chosen.items():
            wastes = [costs[at].waste for at in common]
            time = geometric_mean(
                costs[at].estimate.seconds / original[at].estimate.seconds for at in common
            )
            print(
                f"  {name}: serves {len(costs)}; waste {mean(wastes):.1%} on average, "
                f"median {median(wastes):.1%}, over half in {sum(x > 0.5 for x in wastes)}; "
                f"modelled time {time:.2f}x"
            )


if __name__ == "__main__":
    typer.run(main)
