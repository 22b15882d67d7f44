"""Small stand-ins for the files that the manual's commands name, made in the current folder."""

from pathlib import Path

import numpy as np
import pytest
import seedot

_TEXTS = {
    "miopen.log": "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv "
    "-n 2 -c 8 -H 16 -W 16 -k 8 -y 3 -x 3 -F 1\n",
    "PROBLEM.yaml": "problem: {shape: gemm_ABZ, instance: {M: 4, N: 6, K: 8}}",
    "DESIGN.cfg": """
        arch = { arithmetic = { instances = 1; }; storage = ({ name = "DRAM"; }); };
        problem = { shape = "gemm_ABZ"; M = 4; N = 6; K = 8; };
    """,
    "ARCH.yaml": """
        architecture:
          version: 0.4
          nodes:
          - !Component {name: DRAM, class: DRAM, attributes: {datawidth: 8, width: 8}}
          - !Component {name: Buffer, class: SRAM, attributes: {datawidth: 8, depth: 64, width: 8}}
          - !Component {name: MAC, class: intmac, attributes: {datawidth: 8}}""",
    "CONSTRAINTS.yaml": "constraints: {targets: [{target: Buffer, type: temporal, factors: K=8}]}",
    "ERT.yaml": "ERT: {tables: [{name: MAC, actions: [{name: mac_random, energy: 1.5}]}]}",
    "X.stats.txt": "=== Buffer ===\nVector access energy : 2.00 pJ\n",
    "MAP.yaml": """
        mapping:
        - {target: DRAM, type: temporal, factors: M4 N6}
        - {target: Buffer, type: temporal, factors: K8}""",
}
PIXELS, CLASSES = 256, 10


def _weights(*shape):
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype("float32")


def _labelled_rows(name):
    rows = np.random.default_rng(len(name)).random((40, PIXELS))
    np.save(name, np.c_[(rows @ _weights(CLASSES, PIXELS).T).argmax(axis=1), rows])


def _seedot_model(name):
    text = f"""
        let X = ({PIXELS}, 1) in [0.0, 1.0] in
        let W = ({CLASSES}, {PIXELS}) in [-0.5, 0.5] in
        argmax(W * X)"""
    seedot.save(Path(name), text, W=_weights(CLASSES, PIXELS))


def _onnx_model(name, *leading_axes):
    onnx = pytest.importorskip("onnx")
    from onnx_models import make_model

    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    constants = {"w": _weights(CLASSES, PIXELS).T}
    onnx.save(make_model([node], {"x": (*leading_axes, PIXELS)}, constants), name)


def _tflite_model(name):
    from tflite_models import random_model

    random_model(Path(name), seed=0)


def _folder_of_layers(name):
    Path(name).mkdir()
    Path(name, "0.yaml").write_text(_TEXTS["PROBLEM.yaml"])


_MAKERS = {
    "LAYERS/": _folder_of_layers,
    "train.npy": _labelled_rows,
    "test.npy": _labelled_rows,
    "models/cnn": _seedot_model,
    "digits.onnx": lambda name: _onnx_model(name, "batch"),
    "model.onnx": lambda name: _onnx_model(name, "batch", "sequence_length"),
    "kws_int8.tflite": _tflite_model,
}


def make_files(words):
    for word in words:
        if word in _TEXTS:
            Path(word).write_text(_TEXTS[word])
        elif word in _MAKERS:
            _MAKERS[word](word)
