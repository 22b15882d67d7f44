"""Builds an exported model as a user would, and runs it."""

import subprocess

import numpy as np
import pytest
import simulators

from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITISED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DRIVER = """
#include <stdio.h>
#include <string.h>
#include "model.h"

int main(void) {
    model_input_t input[MODEL_INPUT_SIZE];
    model_output_t output[MODEL_OUTPUT_SIZE];
    while (fread(input, sizeof input, 1, stdin)) {
        model_run(input, output);
#ifdef MODEL_IN_PLACE /* the other entry must agree, from what this one left of the input */
        memcpy(model_input(), input, sizeof input);
        model_run_in_place();
        if (memcmp(model_output(), output, sizeof output)) return 1;
#endif
        fwrite(output, sizeof output, 1, stdout);
    }
    return 0;
}
"""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def type_of(model, port):
    return np.dtype(model.report[port]["type"].removesuffix("_t"))


def levels_of(model, rows):
    facts, limits = model.report["input"], np.iinfo(type_of(model, "input"))
    levels = np.rint(rows / facts["scale"]) + facts["zero_point"]
    return levels.clip(limits.min, limits.max).astype(limits.dtype)


def hostile_inputs(model, rng, count):
    """Returns the type's extremes, alone and mixed, and then anything that it holds."""
    limits, size = np.iinfo(type_of(model, "input")), model.report["input"]["size"]
    ends = [limits.min, limits.max]
    anything = rng.integers(*ends, (count, size), endpoint=True)
    rows = [np.repeat([[0], *zip(ends)], size, 1), rng.choice(ends, (count, size)), anything]
    return np.vstack(rows).astype(limits.dtype)


def on_host(model, folder, inputs, compiler="gcc", flags=SANITISED):
    (folder / "driver.c").write_text(DRIVER)
    output_of(
        compiler, *STRICT, *flags, folder / "driver.c", folder / "model.c", "-o", folder / "run"
    )
    outputs = output_of(folder / "run", input=inputs.tobytes())
    return np.frombuffer(outputs, type_of(model, "output")).reshape(len(inputs), -1)


def needs_simulator(target):
    if remedy := simulators.lacking(target):
        pytest.skip(f"{target} cannot be simulated: {remedy}")


def on_chip(model, folder, inputs, target, **options):
    """A 32-bit core is built with each compiler that there is, and they must agree."""
    needs_simulator(target)
    if target == "avr":
        return simulators.on_avr(folder, inputs, type_of(model, "output"), **options)
    like = np.zeros(model.report["output"]["size"], type_of(model, "output"))
    compilers = cross_compilers(CHIPS[target].gcc, CHIPS[target].zig)
    first, *others = (simulators.on_core(target, folder, inputs, like, x, False) for x in compilers)
    assert all(np.array_equal(x.outputs, first.outputs) for x in others)
    return first
