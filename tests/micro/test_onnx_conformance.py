"""ONNX's own tests of its operators: whichever `quantize` accepts, it must answer rightly."""

import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

import einsmith as es
from einsmith.micro.program.evaluate import Interpreter, run
from einsmith.micro.program.lowering import lower
from einsmith.models.onnx import read_runnable_onnx

onnx = pytest.importorskip("onnx")
node_tests = pytest.importorskip("onnx.backend.test.case.node")
pytest.importorskip("onnxruntime")

from onnx_models import in_runtime  # noqa: E402

# Importing a module adds its cases to one list.
MODULES = [
    x.name.removeprefix(f"{node_tests.__name__}.")
    for x in pkgutil.walk_packages(node_tests.__path__, f"{node_tests.__name__}.")
    if not x.ispkg
]
QUICK = ("cast", "clip", "hardswish", "pad", "resize")
# This counts as padding what `ceil_mode` adds. ONNX Runtime and PyTorch do not, and nor do we.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@functools.cache
def cases_in(module):
    before = len(node_tests._NodeTestCases)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        importlib.import_module(f"{node_tests.__name__}.{module}")
    return node_tests._NodeTestCases[before:]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def models_of(case, path):
    """Yields a row and its answer, for each input as the data and each output as the result."""
    graph = case.model.graph
    inputs, outputs = ([as_array(x) for x in each] for each in case.data_sets[0])
    if not all(isinstance(x, np.ndarray | np.generic) for x in inputs + outputs):
        return
    for given, row in zip(graph.input, inputs, strict=False):
        for result, expected in zip(graph.output, outputs, strict=True):
            model = onnx.ModelProto()
            model.CopyFrom(case.model)
            del model.graph.input[:], model.graph.output[:]
            model.graph.input.append(given)
            model.graph.output.append(result)
            for other, x in zip(graph.input, inputs, strict=False):
                if other.name != given.name:
                    constant = onnx.numpy_helper.from_array(np.asarray(x), other.name)
                    model.graph.initializer.append(constant)
            path.write_bytes(model.SerializeToString())
            yield row, expected


def quantized(path, row):
    """Returns None if it is refused for its loss, or for an infinity that it cannot leave out."""
    try:
        return es.quantize(path, calibrate=row)
    except ValueError as error:
        if not re.search("Most is lost in|is no mask", str(error)):
            raise
        return None


def check_module(module, folder, in_integers):
    """Returns how many models were accepted."""
    path, accepted, wrong = folder / "model.onnx", 0, []
    for case in cases_in(module):
        for given, answer in models_of(case, path):
            try:
                program = lower(read_runnable_onnx(path, False, []).graph)
            except ValueError:
                continue
            row, expected = (np.asarray(x).astype(float).reshape(1, -1) for x in (given, answer))
            is_finite = np.isfinite(row).all() and np.isfinite(expected).all()
            if not is_finite:  # Such rows are refused.
                continue
            accepted += 1
            expected = in_runtime(path, row) if case.name in DISPUTED else expected
            is_narrow = min(given.dtype.itemsize, answer.dtype.itemsize) == 2
            tolerance = (0.01 if is_narrow else 1e-3) * max(abs(expected).max(), 1e-3)
            found = run(Interpreter(np.float64), program, row)
            if found.shape != expected.shape or not abs(found - expected).max() <= tolerance:
                wrong.append(f"{case.name} in floating point")
            elif in_integers and (model := quantized(path, row)):
                error = np.sqrt(np.mean((model(row) - expected) ** 2))
                is_doubted = "einsmith's" in str(model) and not is_narrow
                if error > 0.01 * np.sqrt(np.mean(expected**2)) or is_doubted:
                    wrong.append(f"{case.name} in integers")
    assert not wrong
    return accepted


@pytest.mark.parametrize("module", QUICK)
def test_a_sample(module, tmp_path):
    assert check_module(module, tmp_path, in_integers=False)


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_all(module, tmp_path):
    check_module(module, tmp_path, in_integers=True)
