"""Each chip's kernels give TFLite Micro's bytes, on its simulator and in the C beside them."""

import numpy as np
import pytest
from firmware import hostile_inputs, on_chip, on_host
from support import seeds
from tflite_models import Model, random_model, reference

import einsmith as es

TARGETS = ["cortex-m55", "cortex-m0", "rv32", "cortex-m4"]


def check(path, target, *routes, **options):
    model, folder = es.quantize(path, target=target, **options), path.parent / target
    inputs = hostile_inputs(model, np.random.default_rng(0), 1)
    expected = reference(path, inputs)
    model.export(folder)
    if "host" in routes:
        np.testing.assert_array_equal(on_host(model, folder, inputs), expected)
    if "chip" in routes:
        np.testing.assert_array_equal(on_chip(model, folder, inputs, target).outputs, expected)
    return model


@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_product(target, tmp_path):
    model = Model(5)
    first = model.levels([1, 9, 7, 3])
    x = model.depthwise(model.convolution(first, 10))
    x = model.concatenation(model.dense(model.arithmetic(x), 7))
    check(model.save(tmp_path / "m.tflite", first, x), target, "chip")


@pytest.mark.parametrize("target", TARGETS[:3])
@seeds(0, 60)
def test_random_models(target, seed, tmp_path):
    path = random_model(tmp_path / "m.tflite", 3000 + seed)
    check(path, target, "host", "chip", in_place=seed % 2)


@pytest.mark.parametrize("target", TARGETS)
@seeds(0, 12)
def test_groups_of_several_channels(target, seed, tmp_path):
    model = Model(seed)
    groups = model.pick(2, 3)
    first = model.levels([1, 7, 6, groups * model.pick(2, 4, 19)])
    last = model.convolution(first, groups * model.pick(1, 4, 7), groups)
    path = model.save(tmp_path / "m.tflite", first, last)
    assert not check(path, target, "host", "chip", in_place=seed % 2).report["notes"]


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize("kind", ["pool", "reduce", "arithmetic"])
@seeds(0, 8)
def test_whole_vectors_and_parts_of_them(target, kind, seed, tmp_path):
    model = Model(seed)
    first = model.levels([1, 7, 6, (16, 37, 3, 32)[seed % 4]])
    path = model.save(tmp_path / "m.tflite", first, getattr(model, kind)(first))
    check(path, target, "chip", in_place=seed % 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("convolution", [5, 3, 300], {"filters": 5}),
        ("convolution", [3, 3, 7], {"filters": 1365}),
        ("convolution", [3, 3, 7], {"filters": 4100}),
        ("depthwise", [6, 9, 1030], {}),
        ("depthwise", [2, 3, 4100], {}),
        ("depthwise", [70, 90, 8], {}),
        ("depthwise", [4, 2100, 4], {}),
        ("dense", [1, 1, 5003], {"filters": 6}),
        ("dense", [1, 3, 33_003], {"filters": 5}),
        ("pool", [9, 9, 14], {}),
    ],
)
@seeds(0, 2)
def test_layers_beyond_an_instruction_s_reach(target, kind, shape, options, seed, tmp_path):
    model = Model(seed)
    first = model.levels([1, *shape])
    last = getattr(model, kind)(model.function(first, "QUANTIZE"), **options)
    check(model.save(tmp_path / "m.tflite", first, model.function(last, "TANH")), target, "chip")
