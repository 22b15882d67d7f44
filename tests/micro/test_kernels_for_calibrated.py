"""A calibrated model's 8-bit layers run on the kernels of a `.tflite` file, with the same bits."""

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, on_chip, on_host
from seedot import RandomProgram, save
from support import seeds

import einsmith as es
from einsmith.micro.builds import Calibrated, CalibratedBuild
from einsmith.micro.chips import CHIPS, CodeOptions
from einsmith.micro.host import HostModel
from einsmith.micro.layers import bands, extraction, fitting
from einsmith.micro.program.lowering import lower
from einsmith.micro.scales import scaling
from einsmith.micro.scales.precision import Thrift
from einsmith.micro.scales.quantization import adjustable
from einsmith.models.seedot.files import read_seedot

onnx = pytest.importorskip("onnx")
from onnx_models import make_model  # noqa: E402


class Network:
    """Random layers, on an image with its channels first."""

    def __init__(self, seed):
        self.rng, self.nodes, self.weights = np.random.default_rng(seed), [], {}
        self.shape = [1, self.pick(1, 3, 4), *self.rng.integers(6, 11, self.pick(1, 2, 2)).tolist()]
        self.first, self.last = list(self.shape), "x"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, kind, *inputs, **attributes):
        names = [self.last]
        for x in inputs:
            names.append(x if isinstance(x, str) else f"w{len(self.weights)}")
            self.weights |= {} if isinstance(x, str) else {names[-1]: np.float32(x)}
        self.last = f"y{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [self.last], **attributes))

    def convolution(self, keeps_shape=False):
        _, channels, *image = self.shape
        taps, gaps, strides = (
            np.array([self.pick(*x) for _ in image]) for x in ([1, 2, 3], [1, 1, 2], [1, 1, 1, 2])
        )
        reach, strides = (taps - 1) * gaps, strides ** (not keeps_shape)
        before = self.rng.integers(0, reach + 1)
        after = (reach - before) * (keeps_shape or min(image) < 6 or self.pick(False, True))
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        filters = channels if keeps_shape else groups * (self.pick(1, 2) if groups > 1 else 6)
        weights = self.rng.normal(size=(filters, channels // groups, *taps))
        weights *= self.rng.uniform(0.3, 2, (filters, *[1] * (weights.ndim - 1)))
        lists = {"pads": np.r_[before, after], "strides": strides, "dilations": gaps}
        bias, lists = self.rng.normal(size=filters) / 3, {x: y.tolist() for x, y in lists.items()}
        self.add("Conv", weights / np.sqrt(weights[0].size), bias, group=groups, **lists)
        self.shape = [1, filters, *((image + before + after - reach - 1) // strides + 1).tolist()]

    def block(self):
        skip, ending = self.last, self.pick("Add", "Relu", "Clip", "Tanh", "Identity")
        self.convolution(keeps_shape=ending == "Add")
        self.add(ending, *{"Add": [skip], "Clip": [-0.3, 1.1]}.get(ending, []))
        if min(self.shape[2:]) > 3 and (kind := self.pick("", "", "MaxPool", "AveragePool")):
            window = [2] * len(self.shape[2:])
            self.add(kind, kernel_shape=window, strides=window)
            self.shape[2:] = [x // 2 for x in self.shape[2:]]

    def saved(self, folder):
        for _ in range(4):
            self.block()
        if self.pick(False, True):
            self.add("Flatten")
            self.add("MatMul", self.rng.normal(size=(np.prod(self.shape), 5)))
        onnx.save(make_model(self.nodes, {"x": self.first}, self.weights), folder / "m.onnx")
        return folder / "m.onnx", self.rng.uniform(-1, 2, (60, np.prod(self.first)))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(extraction, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(scaling, "_LARGE_PRODUCTS", 1)


def kernels_in(model):
    return [x.node.operator for x in model._build.program.kernel_calls]


@seeds(1, 100)
def test_every_target_gives_the_bits_of_the_fused_loops(seed, any_size, tmp_path):
    path, rows = Network(1 + seed).saved(tmp_path)
    target = ("cortex-m4", "cortex-m0", "cortex-m55", "rv32", "cortex-m4")[seed % 5]
    options = {"calibrate": rows, "bits": 8, "max_loss": np.inf, "in_place": seed % 3 == 1}
    fused, model = (es.quantize(path, target=x, **options) for x in ("avr", target))
    assert not kernels_in(fused)
    # A few of these networks grow so fast that they are widened for room, whatever the limit.
    assert len(kernels_in(model)) >= (1 if seed else 3) or (seed and model.report["notes"])
    inputs = np.vstack(
        [levels_of(model, rows[:4]), hostile_inputs(model, np.random.default_rng(0), 1)]
    )
    expected = fused.run(inputs)
    model.export(tmp_path)
    np.testing.assert_array_equal(model.run(inputs), expected)
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs), expected)
    if seed % 4 == 2:
        np.testing.assert_array_equal(on_chip(model, tmp_path, inputs, target).outputs, expected)


POOLED = """
let X = (1, 12, 12, 1) in [-9.0, 9.0] in
let rescale = (1, 3, 3, 1, 8) in [-9.0, 9.0] in
let W = (200, 12) in [-9.0, 9.0] in
let A = relu(conv2d(X, rescale, {s 1 1}, {p 0 0 0 0}, {d 1 1}, {g 1})) in
let to_level = maxpool(A, {k 2 2}, {p 0 0 0 0}, {s 2 2}) in
reshape(to_level, (1, 200), (1, 2, 3, 4)) * W
"""


def test_a_limit_on_ram_keeps_a_pool_fused(tmp_path):
    rng = np.random.default_rng(0)
    path = save(tmp_path, POOLED, rescale=rng.normal(size=72), W=rng.normal(size=(200, 12)))
    options = {"calibrate": (rows := rng.uniform(0, 1, (50, 144))), "bits": 8}
    fast, small = (es.quantize(path, target="cortex-m0", ram=x, **options) for x in (None, 200))
    assert [x.weights.shape for x in kernels_in(fast)] == [(8, 3, 3, 1), (12, 1, 1, 200)]
    assert small.report["ram_bytes"] == 200 < fast.report["ram_bytes"]
    np.testing.assert_array_equal(small(rows), fast(rows))


def test_a_pooled_convolution_never_stores_its_whole_result(tmp_path):
    net = Network(0)
    net.first = [1, 1, 32, 32]
    net.add("Conv", net.rng.normal(size=(8, 1, 3, 3)), pads=[1] * 4)
    net.add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    net.add("Flatten")
    net.add("MatMul", net.rng.normal(size=(2048, 3)))
    onnx.save(make_model(net.nodes, {"x": net.first}, net.weights), path := tmp_path / "m.onnx")
    rows = net.rng.integers(0, 256, (30, 1024)) / 255
    model = es.quantize(path, calibrate=rows, bits=8, max_loss=np.inf)
    assert len(kernels_in(model)) == 2
    assert model.report["ram_bytes"] < (16 * 16 + 3 * 32) * 8
    assert not model.report["notes"]


@seeds(1, 30)
def test_bands_change_no_result(seed, any_size, monkeypatch, tmp_path):
    monkeypatch.setattr(bands, "_LEAST_PIXELS", 1 + seed % 7)
    monkeypatch.setattr(fitting, "_BAND_BYTES", -(10**6))
    monkeypatch.setattr(fitting, "_BAND_SHARE", -(10**6))
    path, rows = Network(1 + seed).saved(tmp_path)
    target = ("cortex-m4", "generic", "cortex-m55")[seed % 3]
    options = {"calibrate": rows, "bits": 8, "max_loss": np.inf, "in_place": seed % 2 == 0}
    model = es.quantize(path, target=target, **options)
    assert seed or any(x.offsets for x in model._build.unit.calls)
    model.export(tmp_path)
    inputs = levels_of(model, rows[:4])
    np.testing.assert_array_equal(on_host(model, tmp_path, inputs), model.run(inputs))


@seeds(1, 20)
def test_kernels_inside_loops_and_branches(seed, any_size, tmp_path):
    options, calls = CodeOptions(CHIPS["cortex-m4"], "model", in_place=seed % 2 == 1), 0
    for program in map(RandomProgram, range(9000 + 10 * seed, 9010 + 10 * seed)):
        graph = read_seedot(save(tmp_path, program.text, **program.parameters))
        model = Calibrated(graph, lower(graph), program.rows(30), {})
        widths = dict.fromkeys(adjustable(model.program), 8)
        fast, fused = (
            CalibratedBuild(model, widths, options, Thrift(np.inf, stays_fused=x))
            for x in (False, True)
        )
        inputs = fused.levels_of(model.rows)
        np.testing.assert_array_equal(
            fast.on_integers(inputs), expected := fused.on_integers(inputs)
        )
        if fast.program.kernel_calls and (seed or not calls):
            np.testing.assert_array_equal(HostModel(fast.unit, fast.files, ())(inputs), expected)
        calls += len(fast.program.kernel_calls)
    assert calls or seed
