"""Integer graphs with state and with several inputs and outputs, whichever file they come from."""

import numpy as np
import pytest
from firmware import STRICT, on_host, output_of

from einsmith.micro.builds import Build
from einsmith.micro.chips import CHIPS, CodeOptions
from einsmith.micro.layers.schedule import schedule
from einsmith.micro.model import QuantizedModel
from einsmith.micro.report import report_on
from einsmith.models.graph import Graph, Node, State, Tensor, integer

ARDUINO = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#define F(x) x
#define constrain(x, low, high) fmin(fmax(x, low), high)
unsigned long micros();
struct {
    template <class... T> void print(T...) {}
    template <class... T> void println(T...) {}
    void begin(long) {}
    int readBytes(char *, int) { return 0; }
} Serial;
"""


def levels(name, kind="int8"):
    return Tensor(name, (3,), np.dtype(kind), scale=0.5)


def compiled(target="generic", in_place=False):
    """Gives a running total, twice; an input from two calls ago; and two states that swap."""
    x, total, next_total = levels("x */ ??/"), levels("total"), levels("next total")
    y, newer, older, a, b = (levels(name, "int16") for name in ("y", "newer", "older", "a", "b"))
    half, whole = (integer.QuantizedMultiplier(1 << 30, at) for at in (0, -18))
    adding = integer.Arithmetic("+", (half, half), integer.Requantize(whole, 0))
    state = (
        State(total, next_total, np.full(3, 1)),
        State(newer, y, np.full(3, 7)),
        State(older, newer, np.array([1000, 2000, 3000])),
        State(a, b, np.full(3, 1)),
        State(b, a, np.full(3, 2)),
    )
    nodes = (Node("ADD", adding, (total, x), (next_total,), "node 0"),)
    graph = Graph((x, y), nodes, (next_total, next_total, older, a), state)
    build = Build(schedule(graph, CHIPS[target], []), CodeOptions(CHIPS[target], "model", in_place))
    return QuantizedModel(build, report_on(build, 8, None, [], []), [], [])


X, Y = np.arange(15).reshape(5, 3), 2000 * np.arange(15).reshape(5, 3)
TOTALS, DELAYED = 1 + X.cumsum(axis=0), np.vstack([[1000, 2000, 3000], [7] * 3, Y[:3]])
EXPECTED = np.hstack([TOTALS, TOTALS, DELAYED, np.repeat([[1], [2], [1], [2], [1]], 3, axis=1)])


@pytest.mark.parametrize("in_place", [False, True])
def test_the_c_keeps_state_and_passes_its_self_test(in_place, tmp_path):
    model = compiled("avr", in_place)
    model.export(tmp_path)
    np.testing.assert_array_equal(on_host(model, tmp_path, np.hstack([X, Y])), EXPECTED)
    output_of("cc", *STRICT, "model.c", "model_test.c", "-o", "test", cwd=tmp_path)
    assert output_of(tmp_path / "test") == b"model: passed\n"
    (sketch,) = tmp_path.glob("*.ino")
    text = (ARDUINO + sketch.read_text()).encode()
    output_of("c++", "-Wall", "-Werror", "-fsyntax-only", "-I", tmp_path, "-xc++", "-", input=text)


def test_the_python_model_keeps_state_until_it_is_reset():
    model = compiled()
    found = [np.hstack(model.run(X[rows], Y[rows])) for rows in (slice(2), slice(2, None))]
    np.testing.assert_array_equal(np.vstack(found), EXPECTED)
    model.reset()
    np.testing.assert_array_equal(np.hstack(model(X / 2, Y / 2)), EXPECTED / 2)
    with pytest.raises(ValueError, match="unlike numbers of rows"):
        model.run(X, Y[1:])
    with pytest.raises(ValueError, match="input1 takes rows of 3"):
        model.run(X, Y[:, 1:])


def test_the_report_counts_the_state():
    model = compiled()
    assert model.report["state_bytes"] == 3 + 4 * 6 + 1
    assert [x["type"] for x in model.report["inputs"]] == ["int8_t", "int16_t"]
    assert "28 of those bytes last until model_reset()" in str(model)
