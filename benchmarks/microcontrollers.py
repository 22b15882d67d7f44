"""Quantises SeeDot models, and measures them on a simulated Arduino Uno and Cortex-M0.

    python benchmarks/microcontrollers.py MODELS DATA

MODELS holds a folder for each model, and DATA holds train.npy and test.npy.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulators import lacking, on_avr, on_core

AVR_ROWS, CORTEX_ROWS = 10, 3
COLUMNS = (
    "Model | Bits | Float | Compiled C | Same class | Uno cycles | Flash | RAM | M0 instructions "
    "| CPU seconds"
)


def child_seconds():
    return os.times().children_user + os.times().children_system


def quantise(model, data, bits, target, folder):
    """Runs the whole command. Gives its report, the test rows as integers, and its CPU time."""
    command = [sys.executable, "-m", "einsmith", "quantize", model, "--json", "-o", folder]
    command += ["--calibrate", data / "train.npy", "--test", data / "test.npy"]
    start = child_seconds()
    done = subprocess.run([*command, "--bits", bits, "--target", target], stdout=subprocess.PIPE)
    seconds = child_seconds() - start
    done.check_returncode()
    report = json.loads(done.stdout)
    given, rows = report["input"], np.load(data / "test.npy").astype(float)
    limits = np.iinfo(given["type"].removesuffix("_t"))
    levels = np.rint(rows[:, -given["size"] :] / given["scale"]) + given["zero_point"]
    return report, levels.clip(limits.min, limits.max).astype(limits.dtype), seconds


def measure(model, data, bits, folder):
    report, inputs, seconds = quantise(model, data, bits, "avr", folder)
    uno = on_avr(folder, inputs[:AVR_ROWS], np.dtype(report["output"]["type"].removesuffix("_t")))
    _, _, more_seconds = quantise(model, data, bits, "cortex-m0", folder)
    compiler = cross_compilers(CHIPS["cortex-m0"].gcc, CHIPS["cortex-m0"].zig)[0]
    cortex = on_core("cortex-m0", folder, inputs[:CORTEX_ROWS], uno.outputs[0], compiler)
    assert np.array_equal(cortex.outputs, uno.outputs[:CORTEX_ROWS])
    percentages = (f"{report['accuracy'][x]:.2f}" for x in ("float", "quantized", "agreement"))
    ram = uno.static_bytes + uno.stack_bytes
    counts = (uno.cycles, uno.flash_bytes, ram, cortex.instructions)
    slower = f"{max(seconds, more_seconds):.1f}"
    return [model.name, bits, *percentages, *(f"{x:,.0f}" for x in counts), slower]


def main(models, data):
    if remedy := lacking("avr") or lacking("cortex-m0"):
        sys.exit(f"a simulator is missing: {remedy}")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for model in sorted(x for x in models.iterdir() if x.is_dir()):
        for bits in ("16", "8"):
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {' | '.join(measure(model, data, bits, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
