"""The C is right wherever tensors share bytes: in place, and where state is written over."""

import math

import numpy as np
import pytest
from support import seeds
from tflite_models import OTHERS, PRODUCTS, Model, inputs_for, reference

from einsmith.micro.builds import Build
from einsmith.micro.chips import CHIPS, CodeOptions
from einsmith.micro.host import HostModel
from einsmith.micro.layers.schedule import schedule
from einsmith.models.tflite.reader import read_tflite


def check(path, target="generic", in_place=True, ram=None):
    """With a `ram` of 0, each layer gets its smallest kernel."""
    options, rows = CodeOptions(CHIPS[target], "model", in_place, ram), inputs_for(path, 8)
    build = Build(schedule(read_tflite(path, []), options.chip, []), options)
    compiled, expected = HostModel(build.unit, build.files, []), reference(path, rows)
    for _ in range(2):  # Each starts with a reset.
        np.testing.assert_array_equal(compiled(rows), expected)


def recurrence(model, x, layer):
    """Adds a variable to `x`. Its next value is a layer's result from its last."""
    name, shape = f"v{len(model.tensors)}", model.shape(x)
    model.initialise(name, shape, model.numbers(x), model.kind)
    handle = model.handle(name)
    past = model.node("READ_VARIABLE", [handle], model.like(x, shape))
    total = model.node("ADD", [past, x], model.like(x, shape), "Add")
    source = model.pick(past, total) if layer is None else past
    if (layer or model.pick("ADD", "CONV_2D", "DEPTHWISE_CONV_2D")) == "ADD":
        after = model.node("ADD", [source, x], model.like(x, shape), "Add")
    else:
        after = model.same_convolution(source, layer or model.pick("CONV_2D", "DEPTHWISE_CONV_2D"))
    model.node("ASSIGN_VARIABLE", [handle, after], [])
    return total


@seeds(1, 12)
def test_an_lstm_that_writes_an_output_spares_its_input(seed, tmp_path):
    """Each step's result is longer than its input, so it would run over those of later steps."""
    model = Model(seed, ("INT8", "INT16")[seed % 2])
    first = model.first([model.pick(4, 5), model.pick(2, 3), 2])
    last = model.lstm(model.function(first, "RELU") if seed % 3 == 2 else first)
    check(model.save(tmp_path / "m.tflite", first, last))


@pytest.mark.parametrize("layer", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_a_smaller_kernel_does_not_write_over_the_state_that_it_reads(layer, tmp_path):
    model = Model(1)
    first = model.first([1, 2, 2, 8])
    path = model.save(tmp_path / "m.tflite", first, recurrence(model, first, layer))
    check(path, "cortex-m4", ram=0)


def recurrent(model, x, name):
    _, height, width, channels = model.shape(x)
    if name == "svdf":
        return model.svdf(model.reshape(x, [height, width * channels]))
    return model.lstm(model.reshape(x, [height, width, channels]))


@seeds(1, 120)
def test_random_graphs(seed, tmp_path):
    """Any tensor may be an output, an input too, whatever else reads it."""
    model = Model(seed, "INT16" if seed % 5 == 4 else "INT8")
    shapes = model.rng.integers(1, 6, (model.pick(1, 2), 3)) * [1, 1, model.pick(1, 4)]
    inputs = [model.first([1, *shape]) for shape in shapes]
    images = list(inputs)
    for _ in range(model.pick(2, 4, 6)):
        x = model.pick(*images, images[-1], images[-1])
        name = model.pick("lstm", "svdf", "stream", "recurrence", *[None] * 3)
        if name == "lstm" or (name == "svdf" and model.kind == "INT8"):
            shape = model.shape(x := recurrent(model, x, name))
            x = model.reshape(x, [1, shape[0], math.prod(shape[1:-1]), shape[-1]])
        elif name == "recurrence":
            x = recurrence(model, x, None)
        else:
            x = getattr(model, name if name == "stream" else model.pick(*PRODUCTS, *OTHERS))(x)
        images.append(x)
    outputs = [x for x in images[:-1] if model.pick(0, 0, 1)] + images[-1:]
    path = model.save(tmp_path / "m.tflite", inputs, model.rng.permutation(outputs))
    check(path, model.pick(*CHIPS), seed % 4 < 3, model.pick(None, 0))
