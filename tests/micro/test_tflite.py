"""int8 `.tflite` files: every route gives the bytes that TFLite Micro itself gives."""

import contextlib
import json
import subprocess

import numpy as np
import pytest
from firmware import hostile_inputs, needs_simulator, on_chip, on_host
from mlperf_samples import TFLITE_MICRO_ACTIVATIONS
from simulators import on_core
from support import invoke, seeds, shared_file
from tflite_models import FUNCTIONS, OTHERS, PRODUCTS, Model, random_model, reference

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.program.evaluate import Interpreter, run_in_turn
from einsmith.models.tflite.reader import read_tflite
from einsmith.toolchain.cross import cross_compilers

EVERY_LEVEL = np.arange(-128, 128, dtype=np.int8)[None]


def check(path, target, *routes, in_place=False):
    model, folder = es.quantize(path, target=target, in_place=in_place), path.parent / target
    inputs = hostile_inputs(model, np.random.default_rng(0), 2)
    expected = reference(path, inputs)
    model.export(folder)
    np.testing.assert_array_equal(model.run(inputs), expected)
    if "host" in routes:
        np.testing.assert_array_equal(on_host(model, folder, inputs), expected)
    if "chip" in routes:
        np.testing.assert_array_equal(on_chip(model, folder, inputs, target).outputs, expected)
    return model


def evaluated(path, rows):
    return run_in_turn(
        Interpreter(np.int64), schedule(read_tflite(path, []), CHIPS["avr"], []), rows
    )


def small_classifier(path):
    model = Model(1)
    first = model.levels([1, 6, 5, 3])
    x = model.reshape(x := model.convolution(first, 4), [1, 1, 1, np.prod(model.shape(x))])
    return model.save(path, first, model.function(model.dense(x, 5), "SOFTMAX"))


@seeds(1, 150)
def test_random_models_on_the_dsp_kernels(seed, tmp_path):
    # With the first, GCC 12 drops a call unless the layers are noipa.
    check(random_model(tmp_path / "m.tflite", 2 + seed), "cortex-m4", "host", "chip")


@seeds(1, 60)
def test_random_models_in_place(seed, tmp_path):
    path = random_model(tmp_path / "m.tflite", 2000 + seed)
    check(path, ("cortex-m4", "cortex-m0")[seed % 3 // 2], "host", "chip", in_place=True)


@seeds(1, 60)
def test_random_models_in_portable_c(seed, tmp_path):
    check(random_model(tmp_path / "m.tflite", 1000 + seed), "generic", "host")


@pytest.mark.parametrize("kind", PRODUCTS + OTHERS)
@seeds(1, 10)
def test_each_operator(kind, seed, tmp_path):
    for variant in range(12):
        model = Model(100 * seed + variant)
        first = model.levels([1, 7, 6, 5])
        path = model.save(tmp_path / "m.tflite", first, getattr(model, kind)(first))
        rows = model.rng.integers(-128, 128, (8, 210), np.int8)
        np.testing.assert_array_equal(evaluated(path, rows), reference(path, rows))


@pytest.mark.parametrize("kind", PRODUCTS + OTHERS)
@seeds(0, 4)
def test_each_operator_from_the_input_to_the_output_in_place(kind, seed, tmp_path):
    model = Model(seed)
    first = model.levels([1, 7, 6, 4 + seed // 2])
    path = model.save(tmp_path / "m.tflite", first, getattr(model, kind)(first))
    check(path, ("cortex-m4", "cortex-m0")[seed % 2], "host", "chip", in_place=True)


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_on_every_level(kind, tmp_path):
    for seed, scale in enumerate(np.geomspace(0.002, 0.8, 16)):
        model = Model(seed)
        first = model.levels([16, 16], scale)
        path = model.save(tmp_path / "m.tflite", first, model.function(first, kind))
        rows = np.vstack([EVERY_LEVEL, model.rng.permuted(EVERY_LEVEL, axis=1)])
        np.testing.assert_array_equal(evaluated(path, rows), reference(path, rows))


@pytest.mark.slow
@pytest.mark.parametrize("optimisation", ["-O0", "-Os", "-O3"])
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55", "cortex-m0", "rv32"])
def test_the_kernels_hold_at_any_optimisation(target, optimisation, tmp_path):
    path, chip = random_model(tmp_path / "m.tflite", 0), CHIPS[target]
    needs_simulator(chip.name)
    inputs = hostile_inputs(check(path, chip.name), np.random.default_rng(1), 1)
    expected = reference(path, inputs)
    for compiler in cross_compilers(chip.gcc, chip.zig):
        folder = tmp_path / chip.name
        run = on_core(chip.name, folder, inputs, expected[0], compiler, False, [optimisation])
        np.testing.assert_array_equal(run.outputs, expected)


@pytest.mark.parametrize("target", ["avr", pytest.param("cortex-m0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_other_chips(in_place, target, tmp_path):
    check(small_classifier(tmp_path / "m.tflite"), target, "chip", in_place=in_place)


def test_a_layer_without_a_fast_kernel_is_noted(tmp_path):
    model = Model(3)
    first = model.levels([1, 5, 5, 4])
    path = model.save(tmp_path / "m.tflite", first, model.convolution(first, 6, gain=5000))
    (note,) = check(path, "cortex-m4", "host").report["notes"]
    assert "node 0, CONV_2D, runs in slower plain loops" in note
    assert "scale" in note


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activation_bytes"), TFLITE_MICRO_ACTIVATIONS.items())
@pytest.mark.parametrize("in_place", [False, True])
def test_mlperf_tiny(in_place, name, activation_bytes, tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(shared_file(f"fixedpoint/mlperf_tiny/{name}_int8.tflite").read_bytes())
    report = check(path, "cortex-m4", "chip", in_place=in_place).report
    assert report["in_place_ram_bytes"] <= activation_bytes


@pytest.mark.parametrize("kind", ["FLOAT32", "UINT8"])
def test_conversions_at_the_ends(kind, tmp_path):
    model, is_float = Model(2), kind == "FLOAT32"
    numbers = (None, 0) if is_float else (0.04, 120)
    first = model.tensor([1, 4, 4, 2], *numbers, kind)
    x = model.convolution(model.node("QUANTIZE", [first], model.tensor([1, 4, 4, 2], 1 / 16, 3)))
    last = model.tensor(model.shape(x), *numbers, kind)
    model.node("DEQUANTIZE" if is_float else "QUANTIZE", [x], last)
    path = model.save(tmp_path / "m.tflite", first, last)
    compiled, levels = es.quantize(path), model.rng.integers(-128, 128, (20, 32))
    if is_float:
        rows = (levels / 32).astype(np.float32)  # Half of them lie between two levels.
        np.testing.assert_allclose(compiled(rows), reference(path, rows), rtol=1e-6)
    else:
        expected = reference(path, (levels + 128).astype(np.uint8))
        np.testing.assert_array_equal(compiled.run(levels).astype(int) + 128, expected)
    assert f"input is {kind.lower()}" in compiled.report["notes"][0]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reshape_whose_target_is_computed(in_place, tmp_path):
    model = Model()
    first = model.levels([1, 16, 16])
    shape = model.node("SHAPE", [first], model.tensor([3], kind="INT32"))
    last = model.node("RESHAPE", [first, shape], model.like(first, [1, 256]))
    compiled = es.quantize(model.save(tmp_path / "m.tflite", first, last), in_place=in_place)
    compiled.export(tmp_path)
    np.testing.assert_array_equal(on_host(compiled, tmp_path, EVERY_LEVEL), EVERY_LEVEL)


def test_the_command(tmp_path):
    path, rng = small_classifier(tmp_path / "m.tflite"), np.random.default_rng(0)
    numbers, levels = es.quantize(path).report["input"], rng.integers(-128, 128, (40, 90), np.int8)
    labels = reference(path, levels).argmax(axis=1)
    labels[:10] = (labels[:10] + 1) % 5
    rows = (levels.astype(int) - numbers["zero_point"]) * numbers["scale"]
    np.save(tmp_path / "rows.npy", np.c_[labels, rows])
    options = [path, "--test", tmp_path / "rows.npy", "--name", "net", "-o", tmp_path, "--json"]
    assert json.loads(invoke("quantize", *options).stdout)["accuracy"]["quantized"] == 75
    subprocess.run(["cc", "net.c", "net_test.c", "-o", "net"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "net"]) == b"net: passed\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": np.zeros((1, 90))}, "takes no --calibrate"),
        ({"bits": 16}, "takes no --bits 16"),
        ({"ram": 1}, "--ram 1 cannot be met"),
    ],
)
def test_options_that_cannot_be_met(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        es.quantize(small_classifier(tmp_path / "m.tflite"), **options)


def test_truncated_files(tmp_path):
    path = small_classifier(tmp_path / "m.tflite")
    content = path.read_bytes()
    for length in range(0, len(content) - 16, 41):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"m\.tflite is (truncated|not a TFLite model)"):
            es.quantize(path)


@seeds(1, 40)
def test_a_damaged_file_runs_or_is_refused(seed, tmp_path):
    path, rng = random_model(tmp_path / "m.tflite", seed), np.random.default_rng(seed)
    content, outcomes = path.read_bytes(), set()
    for _ in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(content) // 4, size=3) * 4] = rng.choice([0, 1, 2, 3, 9, 255], 3)
        path.write_bytes(damaged.tobytes())
        graph = None
        with contextlib.suppress(ValueError):
            graph = read_tflite(path, [])
        if graph:
            outputs = evaluated(path, np.zeros((1, graph.inputs[0].size)))
            assert outputs.shape == (1, graph.outputs[0].size)
        outcomes.add(graph is None)
    assert True in outcomes


@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
@pytest.mark.parametrize("kind", ["MUL", "SUB"])
def test_an_operator_whose_code_is_in_only_one_of_its_fields(kind, unset, tmp_path):
    model = Model(4)
    first = model.levels([1, 40])
    inputs = [first, model.function(first, "TANH")]
    last = model.node(kind, inputs, model.levels([1, 40]), kind.title())
    for code in model.codes:
        setattr(code, unset, 0)
    path = model.save(tmp_path / "m.tflite", first, last)
    rows = model.rng.integers(-128, 128, (8, 40), np.int8)
    np.testing.assert_array_equal(evaluated(path, rows), reference(path, rows))
