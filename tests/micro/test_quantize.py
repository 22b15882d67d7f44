"""`quantize`, from Python and from the command line, and the C that it writes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from firmware import STRICT, hostile_inputs, levels_of, on_chip, on_host, output_of
from seedot import save
from support import invoke, shared_file

import einsmith as es
from einsmith.toolchain.compilers import find_compilers

RNG = np.random.default_rng(0)
W1, B1, W2 = RNG.normal(size=(24, 10)), RNG.normal(size=(24, 1)), RNG.normal(size=(4, 24))
ROWS = RNG.uniform(-1, 1, (600, 10))
SCORES = (W2 @ np.maximum(W1 @ ROWS.T + B1, 0)).T
LABELLED = np.c_[SCORES.argmax(axis=1), ROWS]
PERCEPTRON = "let hidden = relu(W1 * X + B1) in argmax(W2 * hidden)"
ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")
SLOW = pytest.mark.slow


def program(folder, text, features=10, **parameters):
    shapes = {"X": (features, 1)} | {name: np.shape(x) for name, x in parameters.items()}
    lines = [f"let {x} = ({str(y).strip('(,)')}) in [-1e9, 1e9] in\n" for x, y in shapes.items()]
    return save(folder / "program", "".join(lines) + text, **parameters)


@pytest.fixture
def perceptron(tmp_path):
    np.save(tmp_path / "rows.npy", LABELLED)
    return program(tmp_path, PERCEPTRON, W1=W1, B1=B1, W2=W2)


def command(model, *options, status=0):
    files = ["--calibrate", model.parent / "rows.npy", "-o", model.parent / "out"]
    return invoke("quantize", model, *files, *options, status=status)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_the_command_and_its_files(perceptron, tmp_path):
    np.savetxt(tmp_path / "test.csv", LABELLED[:100], delimiter=",")
    options = ["--test", tmp_path / "test.csv", "--bits", "8", "--name", "net", "--ram", "1K"]
    report = json.loads(command(perceptron, *options, "--json").stdout)
    out, accuracy = tmp_path / "out", report["accuracy"]
    assert report["files"] == [str(out / x) for x in ("net.h", "net.c", "net_test.c")]
    assert (accuracy["measured_on"], accuracy["rows"], accuracy["float"]) == (
        "compiled C",
        100,
        100,
    )
    assert accuracy["quantized"] == accuracy["agreement"] >= 97
    assert report["constant_bytes"] < report["flash_bytes"]
    assert report["layers"][0]["name"] == "hidden"

    output_of("gcc", *STRICT, "-c", "net.c", cwd=out)
    output_of("gcc", *STRICT, "net.o", "net_test.c", "-o", "test", cwd=out)
    assert output_of(out / "test") == b"net: passed\n"
    (out / "user.cpp").write_text("""
        #include "net.h"
        static_assert(NET_INPUT_SIZE == 10 && NET_OUTPUT_SIZE == 1 && NET_RAM_BYTES == 24, "");
        static_assert(NET_OUTPUT_SCALE == 1 && NET_OUTPUT_ZERO_POINT == 0, "");
        static_assert(NET_INPUT_SCALE * (127 - NET_INPUT_ZERO_POINT) > 0.99, "");
        int main() { net_input_t x[NET_INPUT_SIZE] = {}; net_output_t y; net_run(x, &y); }""")
    output_of("g++", "-Wall", "-Wextra", "-Werror", "user.cpp", "net.o", "-o", "user", cwd=out)
    assert output_of("nm", "--undefined-only", "net.o", cwd=out) == b""
    code = re.sub(r"/\*.*?\*/", "", (out / "net.c").read_text(), flags=re.DOTALL)
    assert not re.search(r"float|double|\d\.\d", code)

    (out / "net.c").write_text(code.replace("output[0] =", "output[0] = 1 +"))
    output_of("gcc", "net.c", "net_test.c", "-o", "test", cwd=out)
    assert subprocess.run([out / "test"], capture_output=True, check=False).returncode == 1


def test_bad_input_exits_with_one_message_and_writes_nothing(perceptron, tmp_path):
    done = command(perceptron, "--bits", "mixed", "--ram", "10", "--json", status=2)
    assert done.stderr.startswith("einsmith: --ram 10 cannot be met: the model needs 24 bytes")
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "8, 16 or 'mixed'"),
        ({"target": "z80"}, "one of generic, avr"),
        ({"name": "a b"}, "cannot name a function"),
        ({"ram": -1}, "whole number of bytes"),
        ({"max_loss": np.nan}, "a number from 0 up"),
        ({"test": ROWS[:, :5]}, "test has 5 columns"),
        ({"test": LABELLED + 0.5}, "not whole"),
        ({"link": "absent.c"}, "cannot link"),
        ({"bits": 16, "ram": 47}, "--ram 47 cannot be met: the model needs 48 bytes of RAM at 16"),
        ({"bits": "mixed", "flash": 300}, "--flash 300 cannot be met"),
        ({"bits": 8, "scores": True, "max_loss": 0}, "--max-loss 0 cannot be met"),
        ({"bits": "mixed", "scores": True, "max_loss": 0}, "even at 16 bits"),
        ({"bits": "mixed", "scores": True, "max_loss": 0.1, "ram": 30}, "within --ram 30"),
    ],
)
def test_refusals(options, message, perceptron):
    with pytest.raises(ValueError, match=message):
        es.quantize(perceptron, calibrate=LABELLED, **options)


def test_a_name_that_could_hide_a_header_of_the_users_is_noted(perceptron):
    (note,) = es.quantize(perceptron, calibrate=ROWS, name="stdint").report["notes"]
    assert note.startswith("stdint.h is also a system header")


def test_scores(perceptron):
    model = es.quantize(perceptron, calibrate=LABELLED, scores=True)
    assert relative_error(model(ROWS), SCORES) < 0.001
    assert "100.00% in floating point" in str(model)
    with pytest.raises(ValueError, match="integers that fit"):
        model.run(ROWS)
    with pytest.raises(ValueError, match="rows of 10 inputs"):
        model(LABELLED[:10])


@pytest.mark.parametrize("function", ["sigmoid", "tanh", "exp"])
def test_the_greatest_of_saturated_scores(function, tmp_path):
    path = program(tmp_path, f"argmax({function}(W * X))", W=2 * W1)
    labels = es.quantize(path, calibrate=ROWS)(ROWS)
    assert np.mean(labels == (ROWS @ W1.T).argmax(axis=1)) >= 0.995


def test_the_report_says_when_the_input_is_what_loses(perceptron):
    assert es.quantize(perceptron, calibrate=ROWS).report["notes"] == []
    cause, loss = es.quantize(perceptron, calibrate=ROWS, test=255 * ROWS).report["notes"]
    assert "100% of the rows leave the calibrated range" in cause
    assert loss.startswith("the default limit of 5% holds on the calibration rows, but on the test")


def test_a_test_row_that_overflows_the_float_model(tmp_path):
    with pytest.raises(ValueError, match="test: on row 2, the model overflows"):
        es.quantize(program(tmp_path, "exp(X)"), calibrate=ROWS, test=[[0] * 10, [900] * 10])


def test_labels_that_count_from_one(perceptron):
    model = es.quantize(perceptron, calibrate=(ROWS, LABELLED[:, 0] + 1))
    assert model.report["accuracy"]["float"] == 100
    assert "from 1 to 4" in model.report["notes"][0]
    model = es.quantize(perceptron, calibrate=(ROWS, np.arange(600) % 9))
    assert "but the model's classes run from 0 to 3" in str(model)


def test_mixed_widens_only_what_needs_it(tmp_path):
    """The difference of two large, nearly equal numbers needs their low bits."""
    text = "let big = W1 * X + B1 in reverse(big, 0) + W3 * big"
    weights = RNG.normal(size=(24, 24))
    weights -= weights.mean(axis=1, keepdims=True) + np.eye(24)[::-1]
    path = program(tmp_path, text, W1=W1, B1=np.full((24, 1), 300), W3=weights)
    report = es.quantize(path, calibrate=ROWS, bits="mixed", max_loss=3).report
    assert report["accuracy"]["error"] <= 3
    widths = {x["name"]: x["bits"] for x in report["tensors"]}
    assert (widths["big"], widths["input"], widths["output"]) == (16, 8, 8)


def test_without_a_compiler_it_says_what_was_scored(perceptron, monkeypatch):
    monkeypatch.setenv("EINSMITH_CC", "no-such-compiler")
    find_compilers.cache_clear()
    try:
        report = es.quantize(perceptron, calibrate=LABELLED).report
    finally:
        find_compilers.cache_clear()
    assert report["accuracy"]["measured_on"] == "NumPy reference"
    assert (report["flash_measured_by"], len(report["notes"])) == (None, 2)


def test_calls_to_the_users_c(tmp_path):
    path = program(
        tmp_path, "W1 * larger(X, reverse(0.5 * X, 0)) * X[twice(argmax(X[0:+5][0:+1]))][0]", W1=W1
    )
    (tmp_path / "mine.c").write_text("""
        #include <stdint.h>
        void larger(const int16_t *a, const int16_t *b, int16_t *out, int rows, int columns) {
            for (int i = 0; i < rows * columns; i++) out[i] = a[i] > b[i] ? a[i] : b[i];
        }
        void twice(const int16_t *a, int16_t *out) { *out = 2 * *a; }""")
    model = es.quantize(path, calibrate=ROWS, bits=8, link=tmp_path / "mine.c")
    factors = np.take_along_axis(ROWS, 2 * ROWS[:, :5].argmax(axis=1, keepdims=True), 1)
    errors = model(ROWS) - np.maximum(ROWS, ROWS[:, ::-1] / 2) @ W1.T * factors
    assert np.median(abs(errors)) < 0.03
    model.export(tmp_path)
    inputs = hostile_inputs(model, RNG, 5)
    found = on_host(model, tmp_path, inputs, flags=[tmp_path / "mine.c"])
    np.testing.assert_array_equal(found, model.run(inputs))

    unlinked = es.quantize(path, calibrate=ROWS)
    assert unlinked.report["accuracy"] is None
    assert "--link" in str(unlinked)
    assert [x.name for x in unlinked.export(tmp_path / "out")] == ["model.h", "model.c"]


def test_a_function_that_is_not_linked_has_room_for_its_result(tmp_path):
    """Its argument's elements cancel in the sum, and their magnitudes do not."""
    rows = np.random.default_rng(5).uniform(-1, 1, (200, 100))
    path = program(tmp_path, "W * magnitude(X)", 100, W=np.ones((2, 100)))
    (tmp_path / "mine.c").write_text("""
        #include <stdint.h>
        void magnitude(const int16_t *a, int16_t *out, int rows, int columns) {
            for (int i = 0; i < rows * columns; i++) out[i] = a[i] < 0 ? -a[i] : a[i];
        }""")
    model = es.quantize(path, calibrate=rows, bits=8)
    model.export(tmp_path)
    found = on_host(model, tmp_path, levels_of(model, rows), flags=[tmp_path / "mine.c"])[:, 0]
    output = model.report["output"]
    sums = (found.astype(int) - output["zero_point"]) * output["scale"]
    assert relative_error(sums, abs(rows).sum(axis=1)) < 0.02


@pytest.mark.parametrize("name", ["interpolate", "max32", "dot16x16", "input", "model_run"])
def test_a_call_cannot_take_a_name_that_the_c_uses(name, tmp_path):
    with pytest.raises(ValueError, match=f"line 2, .*: '{name}' cannot name a function"):
        es.quantize(program(tmp_path, f"{name}(tanh(X))"), calibrate=ROWS)


@pytest.mark.parametrize(
    ("text", "function", "tolerance"),
    [
        ("tanh(8.0 * X)", lambda x: np.tanh(8 * x), 7e-4),
        ("tanh(0.001 * X)", lambda x: np.tanh(x / 1000), 7e-7),
        ("sigmoid(12.0 * X)", lambda x: 1 / (1 + np.exp(-12 * x)), 4e-4),
        ("exp(-15.0 * relu(X))", lambda x: np.exp(-15 * np.maximum(x, 0)), 9e-4),
        ("exp(3.0 * X + 20.0)", lambda x: np.exp(3 * x + 20), 1.5e-3 * np.exp(23)),
    ],
)
def test_tables(text, function, tolerance, tmp_path):
    rows = np.linspace(-1, 1, 2000).reshape(-1, 10)
    model = es.quantize(program(tmp_path, text), calibrate=rows)
    assert abs(model(rows) - function(rows)).max() < tolerance
    assert model.report["constant_bytes"] < 400


@pytest.mark.parametrize("bits", [8, 16])
def test_a_clip_finer_than_its_inputs_levels(bits, tmp_path):
    rows = np.resize([-1, 0, 1], (3, 10))
    path = program(tmp_path, "relu6(1e6 * X) + tanh(90.0 * X) + (0.0 * X + 1e-200 * (1e-200 * X))")
    found = es.quantize(path, calibrate=rows, bits=bits, clip_tanh=True)(rows)
    np.testing.assert_allclose(found, np.where(rows > 0, 7, rows), atol=0.03)


def test_channels_of_very_different_sizes_each_keep_their_bits(tmp_path):
    sizes = np.geomspace(1, 0.02, 24)[:, None]
    path = program(tmp_path, "tanh(W * X) <*> boost", W=W1 * sizes / 9, boost=1 / sizes)
    found = es.quantize(path, calibrate=ROWS, bits=8)(ROWS)
    assert relative_error(found, np.tanh(ROWS @ (W1 * sizes / 9).T) / sizes.T) < 0.025


def test_a_standardiser_folded_into_8_bit_weights(tmp_path):
    """Features that hardly vary get huge weights, which must not starve the rest."""
    rng = np.random.default_rng(1)
    spreads = np.where(np.arange(100) % 30, 1, 0.002)
    rows, weights = rng.uniform(-1, 1, (500, 100)) * spreads, rng.normal(size=(8, 100))
    weights /= spreads
    rows[:, ::30] = (rng.random((500, 4)) < 0.005) * 0.0135
    model = es.quantize(program(tmp_path, "W * X", 100, W=weights), calibrate=rows, bits=8)
    facts = model.report["input"]
    rounded = (levels_of(model, rows) - float(facts["zero_point"])) * facts["scale"]
    assert relative_error(model(rows), rounded @ weights.T) < 0.025


@pytest.mark.parametrize("target", [pytest.param("generic", marks=SLOW), "avr"])
@pytest.mark.parametrize("bits", [8, pytest.param(16, marks=SLOW)])
def test_sparse_weights_with_empty_rows_and_long_gaps(bits, target, tmp_path):
    weights = np.zeros((6, 600))
    weights[0, [0, 599]], weights[2, [255, 511]], weights[3, [256, 513]] = 1, -1, 0.5
    weights[4, 40:340] = np.linspace(-0.1, 0.1, 300)
    rows = np.random.default_rng(2).uniform(-1, 1, (30, 600)).clip(0)
    path = program(tmp_path, "W |*| X", 600, W=weights)
    model = es.quantize(path, calibrate=rows, bits=bits, target=target)
    assert model.report["constant_bytes"] < 1100
    model.export(tmp_path)
    inputs = np.vstack([levels_of(model, rows[:3]), hostile_inputs(model, RNG, 1)])
    np.testing.assert_array_equal(
        on_chip(model, tmp_path, inputs, "avr").outputs, model.run(inputs)
    )


@pytest.mark.parametrize("terms", [40, 5000])
def test_the_input_that_maximises_a_sum_overflows_nothing(terms, tmp_path):
    weights = np.random.default_rng(3).choice([-1, 1, 0.9], (2, terms))
    rows = np.random.default_rng(4).normal(size=(50, terms))
    model = es.quantize(program(tmp_path, "W * X", terms, W=weights), calibrate=rows)
    assert relative_error(model(rows), rows @ weights.T) < 0.001
    model.export(tmp_path)
    inputs = np.where(np.r_[weights, -weights] > 0, 32767, -32768).astype(np.int16)
    found = on_host(model, tmp_path, inputs)
    np.testing.assert_array_equal(found, model.run(inputs))
    assert np.sign([*found[:2].diagonal(), *found[2:].diagonal()]).tolist() == [1, 1, -1, -1]


@pytest.mark.parametrize(
    "step",
    ["sigmoid(3.0 * a) - X", pytest.param("exp(-a <*> a) - X", marks=SLOW), "reverse(a, 0)^T^T"],
)
def test_long_chains(step, tmp_path):
    path = program(tmp_path, "let a = X in " + f"let a = {step} in " * 100 + "a")
    assert es.quantize(path, calibrate=ROWS[:9], target="avr").report["accuracy"]["error"] < 1


def test_the_arena_is_reused(tmp_path):
    text = "let a = X in " + "let a = relu(W * a + X) in " * 6 + "argmax(V * a)"
    path = program(tmp_path, text, W=W1[:10] / 3, V=W1[:4])
    assert es.quantize(path, calibrate=ROWS).report["ram_bytes"] == 2 * 10 * 2


def test_the_authors_names_cannot_break_the_c(tmp_path):
    names = [
        "int",
        "input",
        "arena",
        "i",
        "k",
        "sum",
        "SP",
        "U2X0",
        "max32",
        "é'",
        "_",
        "compute_i",
        "FLASH",
    ]
    text = "let a = X in " + "".join(
        f"let {x} = relu(for * a) in let a = for * {x} in " for x in names
    )
    path = program(tmp_path, text + "$(output = [0:2]) a[output]", **{"for": W1[:10] / 2.5})
    model = es.quantize(path, calibrate=ROWS, target="avr")
    model.export(tmp_path)
    inputs = levels_of(model, ROWS[:3])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs, flags=[]), model.run(inputs))
    np.testing.assert_array_equal(
        on_chip(model, tmp_path, inputs, "avr").outputs, model.run(inputs)
    )


def test_the_sketch_builds_against_arduinos_headers(perceptron, tmp_path):
    if not (ARDUINO.exists() and shutil.which("avr-g++")):
        pytest.skip("Arduino's core is missing: apt install arduino-core-avr")
    paths = es.quantize(perceptron, calibrate=ROWS, target="avr", scores=True).export(
        tmp_path / "Blink"
    )
    assert paths[-1].name == "Blink.ino"
    flags = [
        "-mmcu=atmega328p",
        "-Os",
        "-Wall",
        "-Werror",
        "-DF_CPU=16000000L",
        "-DARDUINO=10819",
        "-c",
    ]
    headers = [f"-I{ARDUINO / x}" for x in ("cores/arduino", "variants/standard")]
    sketch = ["-x", "c++", "-include", "Arduino.h", "Blink.ino"]
    output_of("avr-gcc", *flags, *headers, "model_test.c", *sketch, cwd=paths[0].parent)
    assert b" T main" not in output_of("avr-nm", "model_test.o", cwd=paths[0].parent)


@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=SLOW)])
def test_the_sketch_reads_numbers_as_numpy_prints_them(in_place, perceptron, tmp_path):
    model = es.quantize(perceptron, calibrate=ROWS, target="avr", in_place=in_place)
    out = model.export(tmp_path / "Blink")[0].parent
    (out / "board.cpp").write_text("""
        #include <cmath>
        #include <cstring>
        #include <iostream>
        #define F(text) text
        #define constrain(x, low, high) fmin(fmax(x, low), high)
        long micros() { return 0; }
        struct {
            void begin(long) {}
            int readBytes(char *to, int count) { return std::cin.read(to, count).gcount(); }
            void print(auto x) { std::cout << x; }
            void println(auto x) { std::cout << x << std::endl; }
        } Serial;
        #include "Blink.ino"
        int main() { for (setup(); std::cin;) loop(); }""")
    output_of("gcc", "-DARDUINO", "-c", "model.c", "model_test.c", cwd=out)
    output_of("g++", "-std=c++20", "board.cpp", "model.o", "model_test.o", "-o", "board", cwd=out)
    np.savetxt(out / "sent", ROWS[:20], delimiter=", ", newline="\r\n")
    printed = subprocess.check_output(out / "board", input=(out / "sent").read_bytes().strip())
    answers = [f"{label} in 0 us" for label in SCORES[:20].argmax(axis=1)]
    assert printed.decode().splitlines() == ["self-test passed", *answers]


def test_the_users_own_files_are_not_overwritten(perceptron, tmp_path):
    model = es.quantize(perceptron, calibrate=ROWS, target="avr")
    sketch = model.export(tmp_path / "Blink")[-1]
    assert sketch in model.export(sketch.parent)
    sketch.write_text(edited := sketch.read_text().partition("\n")[2])
    assert sketch not in model.export(sketch.parent)
    assert sketch.read_text() == edited

    (mine := tmp_path / "model.c").write_text("int mine;")
    with pytest.raises(ValueError, match="one of the inputs"):
        es.quantize(perceptron, calibrate=ROWS, link=mine).export(tmp_path)
    assert mine.read_text() == "int mine;"


@pytest.mark.parametrize(
    "name",
    ["bonsai", *(pytest.param(x, marks=SLOW) for x in ("protonn", "fastgrnn", "cnn", "cnn_core"))],
)
@pytest.mark.parametrize("bits", [8, pytest.param(16, marks=SLOW)])
def test_trained_models_keep_their_accuracy_on_every_chip(name, bits, tmp_path):
    train, test = (shared_file(f"fixedpoint/datasets/mnist16/{x}.npy") for x in ("train", "test"))
    path = shared_file(f"fixedpoint/models/{name}")
    model = es.quantize(path, calibrate=train, test=test, bits=bits, target="avr")
    accuracy = model.report["accuracy"]
    assert (
        accuracy["agreement"] >= 99.5
        if bits == 16
        else accuracy["quantized"] >= accuracy["float"] - 1
    )
    model.export(tmp_path)
    inputs = levels_of(model, np.load(test)[:4, 1:].astype(float))
    uno = on_chip(model, tmp_path, inputs, "avr")
    assert uno.static_bytes + uno.stack_bytes + inputs[0].nbytes < 2048
    np.testing.assert_array_equal(uno.outputs, model.run(inputs))
    np.testing.assert_array_equal(
        on_chip(model, tmp_path, inputs, "cortex-m0").outputs, uno.outputs
    )


@SLOW
@pytest.mark.parametrize("optimisation", ["-O0", "-O1", "-O2", "-O3"])
@pytest.mark.parametrize("bits", [8, 16])
def test_avr_assembly_at_every_optimisation_level(bits, optimisation, perceptron, tmp_path):
    model = es.quantize(perceptron, calibrate=ROWS, bits=bits, target="avr", scores=True)
    model.export(tmp_path)
    inputs = hostile_inputs(model, RNG, 5)
    found = on_chip(model, tmp_path, inputs, "avr", optimisation=optimisation).outputs
    np.testing.assert_array_equal(found, model.run(inputs))


@pytest.mark.parametrize(("width", "has_two_passes"), [(0.05, False), (4.0, True), (10.0, True)])
def test_narrow_kernels_keep_their_labels(width, has_two_passes, tmp_path):
    rng = np.random.default_rng(0)
    centres, votes = rng.uniform(-1, 1, (12, 6)), rng.uniform(0, 1, (12, 4))
    rows = rng.uniform(-1, 1, (1000, 6))
    np.save(tmp_path / "B.npy", centres)
    np.save(tmp_path / "Z.npy", votes)
    (tmp_path / "input.sd").write_text(f"""
        let X = (6, 1) in [-1.0, 1.0] in
        let B = (12, 6, 1) in [-1.0, 1.0] in
        let Z = (12, 4, 1) in [0.0, 1.0] in
        argmax($(k = [0:12]) (let d = X - B[k] in Z[k] * exp(-{width} * (d^T * d))))""")
    model = es.quantize(tmp_path, calibrate=rows[:500], test=rows[500:])
    labels = (np.exp(-width * ((rows[:, None] - centres) ** 2).sum(axis=2)) @ votes).argmax(axis=1)
    assert np.mean(model(rows) == labels) >= 0.995
    assert ("peak" in model.source) == has_two_passes


def test_the_command_takes_the_labels_column_and_matches_the_rest_by_name(perceptron, tmp_path):
    names, order = np.array([*"abcdefghij", "kind"]), RNG.permutation(11)
    rows = np.roll(LABELLED[:100], -1, axis=1)
    for file, at in (("a.csv", slice(None)), ("b.csv", order)):
        np.savetxt(tmp_path / file, rows[:, at], delimiter=",", header=",".join(names[at]))
    options = ["--calibrate", tmp_path / "a.csv", "--test", tmp_path / "b.csv", "--label", "Kind"]
    report = json.loads(command(perceptron, *options, "--json").stdout)
    assert (report["accuracy"]["float"], report["notes"]) == (100, [])


def test_a_model_calibrated_on_a_data_frame_reads_others_by_name(perceptron):
    frame = pytest.importorskip("pandas").DataFrame(LABELLED, columns=["kind", *"abcdefghij"])
    model = es.quantize(perceptron, calibrate=frame)
    assert np.array_equal(model(frame.iloc[:, ::-1]), model(ROWS))
    with pytest.raises(ValueError, match=r"another order .* column 'a'"):
        model(frame.iloc[:, :0:-1].rename(columns={"a": "other"}))
