"""A calibrated model's sums, on a Cortex-M4's DSP instructions."""

import re

import numpy as np
import pytest
from firmware import hostile_inputs, on_chip
from seedot import save

import einsmith as es

PADDED = """
let X = (1, 5, 5, 3) in [-9.0, 9.0] in
let K = (1, 3, 3, 3, 7) in [-9.0, 9.0] in
let W = (175, 3) in [-9.0, 9.0] in
let A = relu(conv2d(X, K, {s 1 1}, {p 1 1 1 1}, {d 1 1}, {g 1})) in
reshape(A, (1, 175), (1, 2, 3, 4)) * W
"""


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 8},
        pytest.param({"bits": 16}, marks=pytest.mark.slow),
        pytest.param({"bits": "mixed", "max_loss": 0.5}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_chip_equals_the_reference(options, tmp_path):
    rng = np.random.default_rng(0)
    path = save(tmp_path / "p", PADDED, K=rng.normal(size=189), W=rng.normal(size=(175, 3)))
    model = es.quantize(
        path, calibrate=rng.uniform(-1, 3, (200, 75)), target="cortex-m4", **options
    )
    model.export(tmp_path)
    assert re.search(r"sum = mac[24]x", model.source)
    inputs = hostile_inputs(model, rng, 3)
    found = on_chip(model, tmp_path, inputs, "cortex-m4").outputs
    np.testing.assert_array_equal(found, model.run(inputs))
