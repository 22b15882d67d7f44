"""The four MLPerf Tiny models on simulated chips, beside CMSIS-NN and TFLite Micro.

    python benchmarks/mlperf_tiny.py FOLDER [TARGET...]

FOLDER holds kws_int8.tflite, resnet8_int8.tflite, anomaly_int8.tflite and vww_int8.tflite.
They are built in place, so that RAM holds the input and the output, as TFLite Micro's does.
It needs qemu-system-arm, and: pip install tflite tflite-micro unicorn ziglang
"""

import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from mlperf_samples import TFLITE_MICRO_ACTIVATIONS
from simulators import on_core
from tflite_models import reference

CORES = {"generic": "cortex-m4"} | {x: x for x in ("cortex-m4", "cortex-m55", "rv32", "cortex-m0")}


class Recorded(NamedTuple):
    """CMSIS-NN's figures. docs/performance.md says how they were measured."""

    instructions: int
    cycles: int  # The model of a Cortex-M55 is too rough for a comparison, so there it is 0.
    flash_bytes: int


THEIRS = {
    "cortex-m4": {
        "kws": Recorded(7_303_442, 9_012_429, 53_964),
        "resnet8": Recorded(28_545_190, 35_517_017, 101_900),
        "anomaly": Recorded(570_382, 708_045, 283_176),
        "vww": Recorded(23_070_436, 28_848_801, 269_348),
    },
    "cortex-m55": {
        "kws": Recorded(1_726_188, 0, 45_124),
        "resnet8": Recorded(4_600_405, 0, 93_400),
        "anomaly": Recorded(60_136, 0, 281_124),
        "vww": Recorded(6_233_125, 0, 260_480),
    },
}


def measure(
    path: Path, target: str, theirs: Recorded | None, gains: dict[str, list[float]]
) -> None:
    core, model = CHIPS[CORES[target]], es.quantize(path, target=target, in_place=True)
    rows = np.random.default_rng(0).integers(-128, 128, (1, model.report["input"]["size"]), "i1")
    (expected,) = reference(path, rows)
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder)
        for compiler in cross_compilers(core.gcc, core.zig):
            name = "clang" if compiler.is_zig else "gcc"
            run = on_core(core.name, Path(folder), rows, expected, compiler)
            if not np.array_equal(run.outputs[0], expected):
                sys.exit(f"{path.name} for {target} with {name} differs from TFLite Micro")
            figures = []
            for unit in ("cycles", "instructions"):
                figures.append(f"{getattr(run, unit):,.0f} {unit}")
                if theirs and getattr(theirs, unit):
                    gains[f"{unit} with {name}"].append(getattr(theirs, unit) / getattr(run, unit))
                    figures[-1] += f" ({gains[f'{unit} with {name}'][-1]:.2f}x fewer)"
            flash = f"{run.flash_bytes:,}" + (f" (theirs {theirs.flash_bytes:,})" if theirs else "")
            sizes = f"flash {flash}; RAM {model.report['ram_bytes']:,}; stack {run.stack_bytes}"
            print(f"  {name:<5} {', '.join(figures)}; {sizes}")


def main(folder: str, *targets: str) -> None:
    for target in targets or CORES:
        gains: dict[str, list[float]] = defaultdict(list)
        for name, activations in TFLITE_MICRO_ACTIVATIONS.items():
            print(f"{name} for {target}; TFLite Micro's activations take {activations:,} bytes")
            theirs = THEIRS.get(target, {}).get(name)
            measure(Path(folder, f"{name}_int8.tflite"), target, theirs, gains)
        for what, ratios in gains.items():
            print(
                f"{target}: {statistics.geometric_mean(ratios):.2f}x fewer {what} (geometric mean)"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
