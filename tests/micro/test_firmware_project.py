"""What a firmware project needs of a model: its sizes, a place for its RAM, and less of that."""

import re
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from firmware import STRICT, hostile_inputs, needs_simulator, on_chip, on_host, output_of
from seedot import save
from simulators import on_core
from support import seeds
from tflite_models import Model, random_model, reference, runtime

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

PROJECT = """
#include <stdio.h>
#include "large.h"
#include "small.h"

int main(void) {
    static small_input_t a[SMALL_INPUT_SIZE];
    static small_output_t b[SMALL_OUTPUT_SIZE];
    static large_input_t c[LARGE_INPUT_SIZE];
    static large_output_t d[LARGE_OUTPUT_SIZE];
    static const int shape[LARGE_INPUT_RANK] = LARGE_INPUT_SHAPE, other[] = SMALL_INPUT_SHAPE;
    printf("%d %d %d %d, %d", shape[0], shape[1], shape[2], shape[3], other[0]);
    return small_self_test(a, b) + large_self_test(c, d) + small_self_test(a, b);
}
"""


def convolution(model, x, filters, taps, stride=1, is_depthwise=False, is_valid=False):
    _, *extents, channels = model.shape(x)
    shape = [1, *taps, channels] if is_depthwise else [filters, *taps, channels]
    inputs, scale = model.parameters(x, shape, 3 * is_depthwise)
    outputs = -(-(np.array(extents) - is_valid * (np.array(taps) - 1)) // stride)
    options = {"padding": int(is_valid), "strideH": stride, "strideW": stride, "depthMultiplier": 1}
    kinds = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if is_depthwise else ("CONV_2D", "Conv2D")
    output = model.levels([1, *outputs, filters], scale)
    return model.node(kinds[0], inputs, output, kinds[1], **options)


def mobile_net(path, side=24):
    """Its first layers set the peak. They have a residual branch, and padding of their own."""
    model = Model(0)
    first = model.levels([1, side, side, 3])
    x = convolution(model, first, 8, (3, 3))
    y = convolution(model, x, 8, (3, 3), is_depthwise=True)
    x = model.node("ADD", [x, y], model.levels(model.shape(x), 0.1), "Add")
    widths = np.array([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = model.node("PAD", [x, model.indices(widths)], model.like(x, widths.sum(1) + model.shape(x)))
    x = convolution(model, x, 4, (3, 3), stride=3, is_valid=True)
    return model.save(path, first, convolution(model, x, 5, (1, 1)))


def bytes_needed(refusal):
    return int(re.search(r"needs ([\d,]+)", str(refusal))[1].replace(",", ""))


def agrees(model, path, route):
    inputs, folder = hostile_inputs(model, np.random.default_rng(0), 1), path.parent / "c"
    model.export(folder)
    target = model.report["target"]
    found = (
        on_host(model, folder, inputs)
        if route == "host"
        else on_chip(model, folder, inputs, target).outputs
    )
    np.testing.assert_array_equal(found, reference(path, inputs))


@pytest.mark.parametrize("flags", [["-O2", "-flto"], pytest.param(["-O1"], marks=pytest.mark.slow)])
def test_two_models_share_an_arena_under_the_project_s_own_main(flags, tmp_path):
    rng = np.random.default_rng(0)
    text = "let X = (8, 1) in [-1.0, 1.0] in let W = (8, 8) in [-1.0, 1.0] in W * relu(W * X)"
    program = save(tmp_path / "program", text, W=rng.uniform(-1, 1, (8, 8)))
    shared = {"arena": "shared_arena", "target": "avr"}
    small = es.quantize(program, calibrate=rng.uniform(-1, 1, (50, 8)), name="small", **shared)
    large = es.quantize(mobile_net(tmp_path / "m.tflite", 9), name="large", **shared)
    (tmp_path / "main.c").write_text(PROJECT)
    sources = [x for model in (small, large) for x in model.export(tmp_path / model.report["name"])]
    folders = [f"-I{tmp_path / x}" for x in ("small", "large")]
    sources = [x for x in sources if x.suffix == ".c"] + [tmp_path / "main.c"]
    output_of("cc", *STRICT, *flags, *folders, *sources, "-o", tmp_path / "run")
    assert output_of(tmp_path / "run") == b"1 9 9 3, 8"
    with (tmp_path / "run").open("rb") as image:
        symbols = ELFFile(image).get_section_by_name(".symtab")
        (arena,) = symbols.get_symbol_by_name("shared_arena")
    assert 0 <= arena["st_size"] - large.report["ram_bytes"] < 8 < small.report["ram_bytes"]


def test_the_arena_goes_in_a_section(tmp_path):
    path = mobile_net(tmp_path / "m.tflite", 9)
    model = es.quantize(path, section=".dtcm_bss", target="avr")
    model.export(tmp_path)
    subprocess.run(["cc", "-c", "model.c"], cwd=tmp_path, check=True)
    with (tmp_path / "model.o").open("rb") as image:
        assert (
            ELFFile(image).get_section_by_name(".dtcm_bss").data_size == model.report["ram_bytes"]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"section": 'a")))'}, "--section takes a name"),
        ({"arena": "state"}, "ends in _arena"),
        ({"arena": "one_arena", "section": ".ram"}, "define that array"),
    ],
)
def test_places_that_cannot_be(options, message):
    with pytest.raises(ValueError, match=message):
        es.quantize("m.tflite", **options)


def test_ram_is_never_above_tflite_micro_s(tmp_path):
    model = Model(0)
    first = model.levels([1, 25, 8, 1])
    x = convolution(model, first, 16, (5, 2), is_valid=True)
    last = convolution(model, x, 16, (8, 4), is_valid=True)
    path = model.save(tmp_path / "m.tflite", first, last)
    compiled = es.quantize(path, target="cortex-m4", in_place=True)
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(str(path), arena_size=compiled.report["total_ram_bytes"])
    assert not compiled.report["notes"]
    agrees(compiled, path, "chip")


@pytest.mark.parametrize(
    "target",
    ["generic", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cortex-m4", "cortex-m55"))],
)
def test_plain_loops_meet_a_limit_on_flash(target, tmp_path):
    model = Model(0)
    first = model.levels([1, 6, 6, 3])
    last = convolution(model, convolution(model, first, 6, (3, 3)), 5, (2, 1), stride=2)
    path = model.save(tmp_path / "m.tflite", first, last)
    limit = es.quantize(path, target=target).report["flash_bytes"] - 100
    small = es.quantize(path, target=target, flash=limit)
    assert small.report["flash_bytes"] <= limit
    assert small.report["notes"] == ["to save flash, slower plain loops run 1 of 2 layers"]
    agrees(small, path, "host" if target == "generic" else "chip")


@pytest.mark.slow
def test_the_least_flash_has_one_copy_of_the_rescaling(tmp_path):
    needs_simulator("cortex-m0")
    path = mobile_net(tmp_path / "m.tflite", 9)
    with pytest.raises(ValueError, match="cannot be met") as caught:
        es.quantize(path, target="cortex-m0", flash=1)
    small = es.quantize(path, target="cortex-m0", flash=bytes_needed(caught.value))
    assert "OUT_OF_LINE int32_t rescale" in small.source
    agrees(small, path, "chip")


@pytest.mark.slow
def test_a_looser_limit_on_ram_is_never_slower(tmp_path):
    path = mobile_net(tmp_path / "m.tflite")
    reports = {x: es.quantize(path, target="cortex-m4", ram=x).report for x in (20_000, 6000, 3000)}
    assert all(x["ram_bytes"] <= limit for limit, x in reports.items())
    cycles = [x["estimated_cycles"] for x in reports.values()]
    assert cycles == sorted(cycles)
    assert len({x["constant_bytes"] for x in reports.values()}) == 1


@pytest.mark.parametrize(
    ("target", "in_place"),
    [
        ("cortex-m4", False),
        *(
            pytest.param(x, True, marks=pytest.mark.slow)
            for x in ("cortex-m4", "cortex-m55", "rv32")
        ),
    ],
)
def test_the_first_layers_run_in_patches(target, in_place, tmp_path):
    path, limit = mobile_net(tmp_path / "m.tflite"), 4500 + 24 * 24 * 3 * in_place
    model = es.quantize(path, target=target, ram=limit, in_place=in_place)
    assert model.report["ram_bytes"] <= limit < 2 * 24 * 24 * 8
    assert "patch 1" in model.source
    agrees(model, path, "chip")


@seeds(0, 60)
def test_random_chains_in_the_least_ram(seed, tmp_path):
    model = Model(seed)
    x = first = model.levels([1, model.pick(20, 33), model.pick(1, 9), model.pick(1, 3, 8)])
    for _ in range(4):
        x = getattr(model, model.pick("convolution", "depthwise", "pool", "pad", "arithmetic"))(x)
    path = model.save(tmp_path / "m.tflite", first, model.convolution(x, 1))
    options = {"target": [*CHIPS][seed % len(CHIPS)], "in_place": model.pick(0, 0, 1)}
    with pytest.raises(ValueError, match="cannot be met") as caught:
        es.quantize(path, ram=1, **options)
    agrees(es.quantize(path, ram=bytes_needed(caught.value), **options), path, "host")


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55", "cortex-m0", "rv32"])
@seeds(0, 6)
def test_the_report_s_stack_and_cycles_fit_the_simulator_s(target, seed, tmp_path):
    needs_simulator(target)
    model = es.quantize(random_model(tmp_path / "m.tflite", 4000 + seed), target=target)
    model.export(tmp_path)
    inputs = hostile_inputs(model, np.random.default_rng(0), 1)[-1:]
    compiler = cross_compilers(CHIPS[target].gcc, CHIPS[target].zig)[0]
    run = on_core(target, tmp_path, inputs, model.run(inputs)[0], compiler)
    assert 0 <= model.report["stack_bytes"] - run.stack_bytes <= CHIPS[target].unseen_stack + 16
    assert 0.5 < model.report["estimated_cycles"] / run.cycles < 2
