"""Tensors that overlap in the arena, and models that keep their input and output there."""

import itertools
import re

import numpy as np
import pytest
from firmware import STRICT, hostile_inputs, levels_of, on_chip, on_host, output_of
from seedot import save
from support import seeds
from typer.testing import CliRunner

import einsmith as es
from einsmith.cli.main import app
from einsmith.micro.program.arena import lead_over
from einsmith.micro.program.placement import ArenaBlock, packed
from einsmith.micro.program.steps import ArrayStore
from einsmith.micro.program.values import ArrayLoad, FlatArray, Linear, MaxReduction, Variable

RNG = np.random.default_rng(0)
ROWS = RNG.uniform(-1, 1, (50, 40))


def program(folder, text, **parameters):
    shapes = {"X": (40, 1)} | {name: x.shape for name, x in parameters.items()}
    lines = [f"let {x} = {y} in [-9.0, 9.0] in\n" for x, y in shapes.items()]
    return save(folder / "program", "".join(lines) + text, **parameters)


@pytest.fixture
def autoencoder(tmp_path):
    return program(tmp_path, "V * relu(W * X)", W=ROWS[:8] / 4, V=ROWS[8:16].T)


def test_a_lead_is_the_least_that_spares_every_later_read():
    def at(address, point):
        return address.offset + sum(step * point[x] for x, step in address.terms.items())

    def points(variables):
        values = itertools.product(*(range(x.low, x.high + 1) for x in variables))
        return [dict(zip(variables, x, strict=True)) for x in values]

    rng, source = np.random.default_rng(1), FlatArray("source", 1)
    for _ in range(150):
        outer, tap = Variable("round", 1, 2), Variable("tap", 0, 2)
        over = tuple(Variable("i", 0, int(x)) for x in rng.integers(0, 4, rng.integers(3)))
        write, read = (
            Linear({x: int(rng.integers(-4, 9)) for x in indices}, int(rng.integers(9)))
            for indices in ((outer, *over), (outer, *over, tap))
        )
        step = ArrayStore(
            FlatArray("result", 1), over, write, MaxReduction((tap,), ArrayLoad(source, read))
        )
        needs = [
            1 + at(write, now | shared) - at(read, later | shared)
            for now, later in itertools.combinations(points(over), 2)
            for shared in points((outer, tap))
        ]
        assert lead_over(step, source) == max([0, *needs])


def test_blocks_overlap_only_as_their_leads_allow():
    rng, overlaps = np.random.default_rng(2), 0
    for _ in range(60):
        blocks = [
            ArenaBlock(
                [FlatArray("x", int(rng.integers(1, 60)), bits=8 * size)], at, at + span, size
            )
            for at, (size, span) in enumerate(rng.choice([1, 1, 2, 4], (7, 2)).tolist())
        ]
        leads = {
            (result, source): range(least, least + int(rng.choice([1, 300])))
            for (source, result), least in zip(
                itertools.pairwise(blocks), rng.integers(0, 40, 6).tolist(), strict=True
            )
        }
        arena = packed(blocks, leads)
        starts = {x: arena.offsets[x.buffers[0]] for x in blocks}
        assert all(x % y.alignment == 0 <= x <= arena.bytes - y.bytes for y, x in starts.items())
        for source, result in itertools.combinations(blocks, 2):
            distance = starts[source] - starts[result]
            if result.first <= source.last and -source.bytes < distance < result.bytes:
                assert distance in leads[result, source]
                overlaps += 1
    assert overlaps > 30


def convolutions(folder, rng, shape, layers):
    """Saves a chain of convolutions, each given by its filters, groups, taps and attributes."""
    onnx = pytest.importorskip("onnx")
    from onnx_models import make_model

    nodes, weights, channels = [], {}, shape[1]
    for at, (filters, groups, taps, attributes) in enumerate(layers):
        values = rng.normal(size=(filters, channels // groups, taps, taps))
        weights[f"w{at}"], channels = (values / np.sqrt(values[0].size)).astype("f"), filters
        inputs, outputs = [f"x{at}", f"w{at}"], [f"x{at + 1}"]
        nodes.append(onnx.helper.make_node("Conv", inputs, outputs, group=groups, **attributes))
    onnx.save(make_model(nodes, {"x0": shape}, weights), folder / "model.onnx")
    return folder / "model.onnx", rng.uniform(-1, 1, (8, np.prod(shape)))


@seeds(1, 48)
def test_random_chains_of_convolutions(seed, tmp_path):
    rng, layers = np.random.default_rng(seed), []
    shape = [1, channels := int(rng.choice([1, 3, 4])), *rng.integers(7, 11, 2).tolist()]
    for _ in range(rng.integers(2, 6)):
        taps, dilation, stride = (int(rng.choice(x)) for x in ([1, 2, 3], [1, 1, 2], [1, 1, 1, 2]))
        before = rng.integers(0, (reach := (taps - 1) * dilation) + 1, 2)
        pads = [*before.tolist(), *(reach - before).tolist()]
        attributes = {"pads": pads, "strides": [stride] * 2, "dilations": [dilation] * 2}
        groups = int(rng.choice([1, channels]))
        channels = channels if groups > 1 else int(rng.integers(2, 6))
        layers.append((channels, groups, taps, attributes))
    path, rows = convolutions(tmp_path, rng, shape, layers)
    target, bits = ("cortex-m4", "cortex-m0", "avr")[seed % 3], (8, 8, 16, 8)[seed % 4]
    bits = 8 if target == "avr" else bits  # An Uno's RAM is small.
    model = es.quantize(path, calibrate=rows, bits=bits, target=target, in_place=seed % 5 != 1)
    model.export(tmp_path)
    inputs = np.vstack([levels_of(model, rows[:2]), hostile_inputs(model, rng, 1)])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs), model.run(inputs))
    if seed > 1:
        found = on_chip(model, tmp_path, inputs, target).outputs
        np.testing.assert_array_equal(found, model.run(inputs))


def test_a_chain_of_convolutions_needs_little_more_than_one_tensor(tmp_path):
    layers = [(8, 1, 3, {"pads": [1] * 4})] * 4
    path, rows = convolutions(tmp_path, RNG, [1, 1, 40, 6], [*layers, (1, 1, 1, {})])
    report = es.quantize(path, calibrate=rows, bits=8).report
    assert report["ram_bytes"] <= report["in_place_ram_bytes"] < 1.25 * 8 * 40 * 6


def test_the_report_counts_the_input_and_the_output(autoencoder):
    usual = es.quantize(autoencoder, calibrate=ROWS, bits=8)
    sizes = [usual.report[f"{x}ram_bytes"] for x in ("", "total_", "in_place_")]
    assert (usual.report["in_place"], sizes) == (False, [8, 88, 48])
    assert "88 with the input and the output; --in-place would make that 48" in str(usual)
    with pytest.raises(ValueError, match="--ram 47 cannot be met: the model needs 48 bytes"):
        es.quantize(autoencoder, calibrate=ROWS, bits=8, ram=47, in_place=True)


def test_the_command_and_its_interface(autoencoder, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    options = ["--calibrate", tmp_path / "rows.npy", "--bits", "8", "--name", "net", "-o", tmp_path]
    done = CliRunner().invoke(app, ["quantize", *map(str, [autoencoder, *options]), "--in-place"])
    assert "48 bytes with the input and the output" in done.stdout
    output_of("gcc", *STRICT, "-c", "net.c", cwd=tmp_path)
    output_of("gcc", *STRICT, "net.o", "net_test.c", "-o", "test", cwd=tmp_path)
    assert output_of(tmp_path / "test") == b"net: passed\n"
    symbols = output_of("nm", "-S", "-td", "net.o", cwd=tmp_path)
    assert list(map(int, re.findall(rb"(\d+) [bBdD] ", symbols))) == [48]
    (tmp_path / "user.cpp").write_text("""
        #include <string.h>
        #include "net.h"
        static_assert(NET_IN_PLACE && NET_RAM_BYTES == 48, "");
        static const net_input_t read_only[NET_INPUT_SIZE] = {90, -70, 50};
        int main() {
            net_output_t expected[NET_OUTPUT_SIZE];
            net_run(read_only, expected);
            memcpy(net_input(), read_only, sizeof read_only);
            net_run_in_place();
            return memcmp(net_output(), expected, sizeof expected) != 0;
        }""")
    output_of("g++", "-Wall", "-Werror", "user.cpp", "net.o", "-o", "user", cwd=tmp_path)
    output_of(tmp_path / "user")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("X", marks=pytest.mark.slow),
        "reverse(X, 0)",
        pytest.param("let a = X[0][0] in 3", marks=pytest.mark.slow),
        "$(i = [0:3]) tanh(W * relu(W * X))",
        "let model_input = relu(W * X) in let model_output = W * model_input in W * model_output",
    ],
)
def test_inputs_that_are_copied_unused_or_read_again(text, tmp_path):
    path = program(tmp_path, text, W=ROWS[:40] / 4)
    model = es.quantize(path, calibrate=ROWS, in_place=True)
    model.export(tmp_path)
    inputs = levels_of(model, ROWS[:3])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs, flags=[]), model.run(inputs))


def test_a_call_may_take_an_accessors_name_unless_in_place(tmp_path):
    path = program(tmp_path, "model_input(X)")
    assert "void model_input(" in es.quantize(path, calibrate=ROWS).source
    with pytest.raises(ValueError, match="'model_input' cannot name a function"):
        es.quantize(path, calibrate=ROWS, in_place=True)
