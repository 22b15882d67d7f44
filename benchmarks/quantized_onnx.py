"""Quantises ONNX models with the whole command, and scores their compiled C.

    python benchmarks/quantized_onnx.py [MLPERF]

It trains and exports the tests' models. MLPERF holds the MLPerf Tiny models and their samples,
which then also run on a simulated Cortex-M4, beside their int8 `.tflite` files.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import exported_models as exported
from firmware import levels_of
from mlperf_samples import TFLITE_MICRO_ACTIVATIONS, samples
from onnx_models import in_runtime
from simulators import on_core

TRAINING_STEPS = 150
COLUMNS = (
    "Model | Bits | Float | Compiled C | Same class | Output error | Flash | Arena "
    "| With input and output | In place | TFLite Micro's | CPU seconds"
)


def models(folder, mlperf):
    """Each one's name and file, rows to calibrate on, rows to score, and their labels."""
    for name in exported.NETS:
        (x, _), (rows, labels) = exported.halves()
        net = exported.trained(name, TRAINING_STEPS)
        yield name, exported.export_net(net, folder / "net.onnx", dynamo=True), x, rows, labels
    for name, (data, steps, relabelled) in exported.PIPELINES.items():
        (x, y), (rows, labels) = exported.halves(data)
        exported.export_pipeline(steps(), x, relabelled(y), folder / "pipeline.onnx")
        yield name, folder / "pipeline.onnx", x, rows, relabelled(labels)
    for name in TFLITE_MICRO_ACTIVATIONS if mlperf else ():
        yield name, mlperf / f"{name}.onnx", *samples(mlperf, name)


def child_seconds():
    return os.times().children_user + os.times().children_system


def measure(path, bits, theirs, folder):
    command = [sys.executable, "-m", "einsmith", "quantize", path, "--json", "-o", folder]
    command += ["--calibrate", folder / "calibrate.npy", "--test", folder / "test.npy"]
    start = child_seconds()
    text = subprocess.check_output([*command, "--bits", bits, "--target", "cortex-m4"])
    seconds, report = child_seconds() - start, json.loads(text)
    shares = (report["accuracy"][x] for x in ("float", "quantized", "agreement", "error"))
    sizes = [f"{report[f'{x}_bytes']:,}" for x in ("flash", "ram", "total_ram", "in_place_ram")]
    sizes.append(f"{theirs:,}" if theirs and bits == "8" else "")
    return [*("" if x is None else f"{x:.2f}%" for x in shares), *sizes, f"{seconds:.1f}"]


def on_a_cortex_m4(model, rows, floats, folder):
    """Returns its instructions, and its worst output's error as a share of that one's spread."""
    chip, rows = CHIPS["cortex-m4"], rows.reshape(len(rows), -1)
    inputs, gcc = levels_of(model, rows[:1]), cross_compilers(chip.gcc, chip.zig)[0]
    model.export(folder)
    run = on_core(chip.name, folder, inputs, (expected := model.run(inputs))[0], gcc)
    assert np.array_equal(run.outputs, expected)
    errors = np.sqrt(np.mean((model(rows) - floats) ** 2, axis=0)) / floats.std(axis=0)
    return f"{run.instructions:,} | {errors.max():.1%}"


def beside_tflite(folder, mlperf):
    print("| Model | `.tflite` | Error | ONNX, no limit | Error | ONNX, default limit | Error |")
    print(f"{'|---' * 7}|")
    for name in TFLITE_MICRO_ACTIVATIONS:
        path, (calibration, rows, _) = mlperf / f"{name}.onnx", samples(mlperf, name)
        floats = in_runtime(path, rows := rows[:200])
        theirs = es.quantize(mlperf / f"{name}_int8.tflite", target="cortex-m4")
        channels_last = np.moveaxis(rows, 1, -1) if rows.ndim == 4 else rows
        cells = [name, on_a_cortex_m4(theirs, channels_last, floats, folder)]
        for limit in (np.inf, None):
            ours = es.quantize(
                path, calibrate=calibration, bits=8, target="cortex-m4", max_loss=limit
            )
            cells.append(on_a_cortex_m4(ours, rows, floats, folder))
        print(f"| {' | '.join(cells)} |", flush=True)


def main(folder, mlperf=None):
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for name, path, calibration, rows, labels in models(folder, mlperf):
        rows = rows.reshape(len(rows), -1)
        np.save(folder / "calibrate.npy", calibration.reshape(len(calibration), -1))
        np.save(folder / "test.npy", rows if labels is None else np.c_[labels, rows])
        for bits in ("16", "8"):
            cells = measure(path, bits, TFLITE_MICRO_ACTIVATIONS.get(name), folder)
            print(f"| {' | '.join([name, bits, *cells])} |", flush=True)
    if mlperf:
        print()
        beside_tflite(folder, mlperf)


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(Path, sys.argv[1:]))
