"""The four MLPerf Tiny models on a simulated Cortex-M4, beside CMSIS-NN and TFLite Micro.

    python benchmarks/mlperf_tiny.py FOLDER [NAME...]

FOLDER holds kws_int8.tflite, resnet8_int8.tflite, anomaly_int8.tflite and vww_int8.tflite.
They are built in place, so that RAM holds the input and the output, as TFLite Micro's does.
It needs: pip install tflite tflite-micro unicorn ziglang
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tflite_micro import runtime

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulators import on_cortex


class Recorded(NamedTuple):
    """docs/performance.md says how these were measured."""

    instructions: int  # of tuned CMSIS-NN
    flash_bytes: int  # its code and constants
    activation_bytes: int  # of TFLite Micro, with the input and the output


THEIRS = {
    "kws": Recorded(7_162_211, 54_160, 16_000),
    "resnet8": Recorded(28_257_853, 102_092, 49_152),
    "anomaly": Recorded(567_003, 276_492, 768),
    "vww": Recorded(22_585_436, 270_020, 73_728),
}


def reference(path: Path, row: np.ndarray) -> np.ndarray:
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=1 << 20)
    interpreter.set_input(row.reshape(interpreter.get_input_details(0)["shape"]), 0)
    interpreter.invoke()
    return interpreter.get_output(0).ravel()


def main(folder: str, *names: str) -> None:
    chip, gains = CHIPS["cortex-m4"], defaultdict(list)
    for name in names or THEIRS:
        path, theirs = Path(folder, f"{name}_int8.tflite"), THEIRS[name]
        with tempfile.TemporaryDirectory() as exported:
            start = time.perf_counter()
            model = es.quantize(path, target=chip.name, in_place=True)
            model.export(exported)
            seconds, report = time.perf_counter() - start, model.report
            usual = es.quantize(path, target=chip.name).report
            print(
                f"{name}: quantised in {seconds:.1f} s; RAM with the input and the output "
                f"{report['total_ram_bytes']:,} bytes, TFLite Micro's {theirs.activation_bytes:,}; "
                f"not in place {usual['total_ram_bytes']:,}, of which arena {usual['ram_bytes']:,}"
            )
            rows = np.random.default_rng(0).integers(-128, 128, (1, report["input"]["size"]), "i1")
            expected = reference(path, rows[0])
            for compiler in cross_compilers(chip.gcc, chip.zig):
                for level in ("-O2", "-O3"):
                    build = f"{'clang' if compiler.is_zig else 'gcc'} {level}"
                    run = on_cortex(Path(exported), rows, expected, compiler, optimisation=level)
                    if not np.array_equal(run.outputs[0], expected):
                        sys.exit(f"{name} with {build} differs from TFLite Micro")
                    gains[build].append(theirs.instructions / run.counts[0])
                    share = run.flash_bytes / theirs.flash_bytes
                    print(
                        f"  {build:<9} {run.counts[0]:>10,} instructions, {gains[build][-1]:.2f}x "
                        f"fewer; flash {run.flash_bytes:,}, {share:.1%} of theirs; "
                        f"static data {run.static_bytes:,}; stack {run.stack_bytes}"
                    )
    for build, ratios in gains.items():
        print(f"{build}: {statistics.geometric_mean(ratios):.2f}x fewer as a geometric mean")


if __name__ == "__main__":
    main(*sys.argv[1:])
