"""Random programs: the float model means what NumPy means, and every build gives the same bits."""

import itertools

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, on_chip, on_host
from seedot import RandomProgram, save
from support import seeds
from threadpoolctl import threadpool_limits

import einsmith as es
from einsmith.micro.baseline import Baseline
from einsmith.micro.builds import Calibrated, CalibratedBuild
from einsmith.micro.chips import CHIPS, CodeOptions
from einsmith.micro.host import HostModel
from einsmith.micro.losses import losses_of
from einsmith.micro.program.evaluate import Interpreter, run
from einsmith.micro.program.lowering import lower
from einsmith.micro.program.values import Linear
from einsmith.micro.scales.precision import Thrift
from einsmith.micro.scales.quantization import adjustable
from einsmith.models.data.datasets import Dataset
from einsmith.models.seedot.files import read_seedot

GENERIC = CodeOptions(CHIPS["generic"], "model", in_place=False)
QUICK_CHIPS = {(False, "avr"), (True, "cortex-m0"), (False, "cortex-m55")}


class Auditor(Interpreter):
    """Fails if a value leaves the bounds from which its C type was chosen."""

    def compute(self, expression, scope):
        values = super().compute(expression, scope)
        if self.active.all() and not isinstance(expression, Linear):
            low, high = expression.bounds
            assert low <= np.min(values) <= np.max(values) <= high
        return values


def calibrated(program, folder, rows):
    graph = read_seedot(save(folder, program.text, **program.parameters))
    return Calibrated(graph, lower(graph), rows, {})


def typical_error(found, expected):
    """Returns the median row's error, since a row near a branch's edge may take the other arm."""
    errors = np.linalg.norm(found - expected, axis=1)
    return np.median(errors) / (np.sqrt(np.mean(expected**2) * expected.shape[1]) or 1)


@seeds(1, 40)
@threadpool_limits.wrap(1, "blas")
def test_floats_and_integers_follow_numpy(seed, tmp_path):
    errors = {8: [], 16: []}
    for program in map(RandomProgram, range(20 * seed, 20 * seed + 20)):
        rows = program.rows(30)
        model, expected = calibrated(program, tmp_path, rows), program(rows)
        np.testing.assert_allclose(model.outputs, expected, 1e-9, 1e-11, err_msg=program.text)
        for bits in errors:
            widths = dict.fromkeys(adjustable(model.program), bits)
            build = CalibratedBuild(model, widths, GENERIC, Thrift())
            errors[bits].append(typical_error(build.on_reals(rows), expected))
            ends = program.rng.choice(build.program.inputs[0].bounds, rows.shape)
            run(Auditor(np.int64), build.program, ends)
        # A few programs are ill-conditioned, and then some layer must own up to it.
        if errors[16][-1] >= 0.01:
            baseline = Baseline.of(model.program, Dataset("", rows, None, None), expected, None)
            assert 100 * errors[16][-1] < 10 * losses_of(build, baseline)[0].error, program.text
    assert np.percentile(errors[16], 80) < 0.002
    assert np.percentile(errors[8], 80) < 0.05


@seeds(1, 40)
@threadpool_limits.wrap(1, "blas")
def test_any_tensor_may_have_32_bits(seed, tmp_path):
    errors = []
    for program in map(RandomProgram, range(5000 + 5 * seed, 5005 + 5 * seed)):
        rows = program.rows(30)
        model = calibrated(program, tmp_path, rows)
        tensors = adjustable(model.program)
        for bits in ([32] * len(tensors), program.rng.choice([8, 16, 32], len(tensors)).tolist()):
            build = CalibratedBuild(model, dict(zip(tensors, bits, strict=True)), GENERIC, Thrift())
            ends = program.rng.choice(build.program.inputs[0].bounds, rows.shape)
            run(Auditor(np.int64), build.program, ends)
            errors.append(typical_error(build.on_reals(rows), program(rows)))
    assert np.percentile(errors[::2], 80) < 2e-4
    assert np.percentile(errors[1::2], 50) < 0.03
    inputs = np.vstack([build.levels_of(rows), ends])
    compiled = HostModel(build.unit, build.files, ())
    np.testing.assert_array_equal(compiled(inputs), build.on_integers(inputs))


def exported(seed, folder, target, in_place=False):
    """Returns a model, inputs both usual and hostile, and its NumPy reference's outputs."""
    programs = map(RandomProgram, itertools.count(10_000 + 10 * seed))
    program = next(x for x in programs if sum(y.size for y in x.parameters.values()) < 8000)
    rows = program.rows(20)
    path = save(folder / "program", program.text, **program.parameters)
    bits = (8, 16)[seed % 2]
    model = es.quantize(
        path, calibrate=rows, bits=bits, target=target, in_place=in_place, max_loss=np.inf
    )
    model.export(folder)
    inputs = np.vstack([levels_of(model, rows[:3]), hostile_inputs(model, program.rng, 3)])
    return model, inputs, model.run(inputs)


@seeds(2, 120)
def test_c_equals_the_reference_and_nothing_overflows(seed, tmp_path):
    model, inputs, expected = exported(seed, tmp_path, ("generic", "cortex-m0", "avr")[seed % 3])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs), expected)


@seeds(1, 80)
def test_in_place_equals_the_usual_entry(seed, tmp_path):
    usual, inputs, _ = exported(500 + seed, tmp_path / "usual", "generic")
    model, _, _ = exported(500 + seed, tmp_path, "generic", in_place=True)
    expected = on_host(usual, tmp_path / "usual", inputs, flags=[])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs), expected)
    ram, total = model.report["ram_bytes"], usual.report["total_ram_bytes"]
    assert usual.report["in_place_ram_bytes"] == ram <= total + -total % 4


@pytest.mark.parametrize(
    ("in_place", "target"),
    [
        pytest.param(*x, marks=[] if x in QUICK_CHIPS else pytest.mark.slow)
        for x in itertools.product((False, True), [x for x in CHIPS if x != "generic"])
    ],
)
@seeds(1, 30)
def test_chips_equal_the_reference(seed, in_place, target, tmp_path):
    model, inputs, expected = exported(1000 + seed + 31 * in_place, tmp_path, target, in_place)
    result = on_chip(model, tmp_path, inputs, target)
    np.testing.assert_array_equal(result.outputs, expected)
    padding = 6 * (target == "cortex-m55")  # Its start-up code aligns two arrays of its own.
    assert result.static_bytes <= model.report["ram_bytes"] + padding
