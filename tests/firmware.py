"""Builds an exported model as a user would, and runs it."""

import subprocess

import jinja2
import numpy as np
import pytest
import simulators
from numpy.lib.recfunctions import unstructured_to_structured

from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITISED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DRIVER = jinja2.Template("""
#include <stdio.h>
#include <string.h>
#include "model.h"

{% for x in inputs + outputs %}
static model_{{ x }}_t {{ x }}[MODEL_{{ x | upper }}_SIZE];
/* A macro is compiled only where it is used. */
const double {{ x }}_format[] = {MODEL_{{ x | upper }}_SCALE, MODEL_{{ x | upper }}_ZERO_POINT};
const long {{ x }}_shape[MODEL_{{ x | upper }}_RANK] = MODEL_{{ x | upper }}_SHAPE;
{% endfor %}

int main(void) {
    while (1 {% for x in inputs %} && fread({{ x }}, sizeof {{ x }}, 1, stdin) {% endfor %}) {
        model_run({{ (inputs + outputs) | join(", ") }});
#if defined(MODEL_IN_PLACE) && !defined(MODEL_STATE_BYTES)
        /* The other entry must agree, from what this one left of the input. */
        {% for x in inputs %} memcpy(model_{{ x }}(), {{ x }}, sizeof {{ x }}); {% endfor %}
        model_run_in_place();
        {% for x in outputs %}
        if (memcmp(model_{{ x }}(), {{ x }}, sizeof {{ x }})) return 1;
        {% endfor %}
#endif
        {% for x in outputs %} fwrite({{ x }}, sizeof {{ x }}, 1, stdout); {% endfor %}
    }
    return 0;
}
""")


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


def row_type(model, role):
    """Returns a record that holds each input, or each output, under its name in the C."""
    ports = model.report[f"{role}s"]
    names = [f"{role}{at}" for at in range(len(ports))] if ports[1:] else [role]
    return np.dtype([(x, y["type"][:-2], (y["size"],)) for x, y in zip(names, ports, strict=True)])


def on_host(model, folder, inputs, compiler="gcc", flags=SANITISED):
    """A row holds all the inputs end to end, or all the outputs."""
    given, made = row_type(model, "input"), row_type(model, "output")
    (folder / "driver.c").write_text(DRIVER.render(inputs=given.names, outputs=made.names))
    output_of(
        compiler, *STRICT, *flags, folder / "driver.c", folder / "model.c", "-o", folder / "run"
    )
    rows = unstructured_to_structured(inputs.reshape(len(inputs), -1), given)
    outputs = np.frombuffer(output_of(folder / "run", input=rows.tobytes()), made)
    return np.hstack([outputs[x] for x in made.names])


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
