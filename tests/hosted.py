"""Runs an exported model with any inputs and outputs on this machine."""

import jinja2
import numpy as np
from firmware import SANITISED, STRICT, output_of
from numpy.lib.recfunctions import unstructured_to_structured

DRIVER = jinja2.Template("""
#include <stdio.h>
#include <string.h>
#include "model.h"

{% for x in inputs + outputs %}
static model_{{ x }}_t {{ x }}[MODEL_{{ x | upper }}_SIZE];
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
