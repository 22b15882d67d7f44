"""A file whose batch is left open, as Keras leaves it, gives what one with a batch of 1 does."""

import numpy as np
import pytest
from test_tflite_floats import FloatModel, as_read, rows_for
from test_tflite_operators import evaluated
from tflite_models import Model, inputs_for, reference

from einsmith.models.tflite.reader import read_tflite


def dilated(model):
    """Returns the input, the output, and the open axes of the tensors between them."""
    first, block = model.tensor([1, 8, 6, 4], 0.05), model.indices([2, 3])
    none = model.indices(np.zeros([2, 2]))
    x = model.node("SPACE_TO_BATCH_ND", [first, block, none], model.like(first, [6, 4, 2, 4]))
    inputs, scale = model.parameters(x, [5, 3, 1, 4], 0)
    options = {"padding": 1, "strideH": 1, "strideW": 1}
    y = model.node("CONV_2D", inputs, model.levels([6, 2, 2, 5], scale), "Conv2D", **options)
    last = model.node("BATCH_TO_SPACE_ND", [y, block, none], model.like(y, [1, 4, 6, 5]))
    return first, last, {x: [0], y: [0]}


def dense_over_steps(model):
    """Keras flattens the steps to rows, by a shape that it computes from the input's."""

    def computed(kind, inputs, shape, table=None, **options):
        return model.node(kind, inputs, model.tensor(shape, kind="INT32"), table, **options)

    first = model.levels([1, 3, 4])
    shape = computed("SHAPE", [first], [3], "Shape")
    outer = computed("GATHER", [shape, model.indices([0, 1])], [2], "Gather")
    count = computed("REDUCE_PROD", [outer, model.indices([0])], [], "Reducer")
    ends = map(model.indices, ([2], [3], [1]))
    depth = computed("STRIDED_SLICE", [shape, *ends], [], "StridedSlice", shrinkAxisMask=1)
    wanted = computed("PACK", [count, depth], [2], "Pack", valuesCount=2)
    x = model.node("RESHAPE", [first, wanted], model.like(first, [3, 4]))
    y = model.node("TRANSPOSE", [x, model.indices([1, 0])], model.like(x, [4, 3]))
    inputs, scale = model.parameters(y, [5, 3], 0)
    z = model.node("FULLY_CONNECTED", inputs, model.levels([4, 5], scale), "FullyConnected")
    return first, model.reshape(z, [1, 4, 5]), {x: [0, 1], y: [0, 1], z: [0]}


def fixed_and_open(model, build, folder):
    first, last, between = build(model)
    fixed = model.save(folder / "fixed.tflite", first, last)
    for x, axes in ({first: [0], last: [0]} | between).items():
        model.leave_open(x, *axes)
    return fixed, model.save(folder / "open.tflite", first, last)


@pytest.mark.parametrize("build", [dilated, dense_over_steps])
def test_a_quantised_file(build, tmp_path):
    fixed, path = fixed_and_open(Model(), build, tmp_path)
    rows = inputs_for(fixed)
    expected = reference(fixed, rows) if build is dilated else evaluated(fixed, rows)
    np.testing.assert_array_equal(evaluated(path, rows), expected)
    read_tflite(path, notes := [])
    assert "leaves shapes open" in notes[0]


def test_a_float_file(tmp_path):
    fixed, path = fixed_and_open(FloatModel(), dilated, tmp_path)
    rows = rows_for([8, 6, 4])
    np.testing.assert_allclose(as_read(path, rows), reference(fixed, rows), atol=1e-5)


def test_open_extents_that_are_stored_right_are_kept(tmp_path):
    model = Model()
    first = model.levels([1, 4, 4, 2])
    options = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 4)
    last = model.node("MAX_POOL_2D", [first], model.like(first, [1, 1, 1, 2]), "Pool2D", **options)
    for x in (first, last):
        model.tensors[x].shapeSignature = [-1, -1, -1, 2]
    graph = read_tflite(model.save(tmp_path / "m.tflite", first, last), notes := [])
    assert (graph.outputs[0].shape, notes) == ((1, 1, 1, 2), [])
