"""Lowers each ONNX operator to the graph's own few operators.

A lowering gets a node whose inputs all have shapes. It returns the node's outputs, or raises a
ValueError that says why it cannot.
"""

from collections.abc import Callable, Sequence
from functools import partial

from einsmith.models.graph import Tensor
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings import (
    arithmetic,
    classifiers,
    enlarging,
    kernel_machines,
    layers,
    movement,
    recurrence,
    reductions,
)
from einsmith.models.onnx.lowerings.builder import GraphBuilder

OperatorLowering = Callable[[OnnxCall, GraphBuilder], Tensor | Sequence[Tensor]]

# These also take or give whole numbers: a label, a mask, or an input that is yet to be cast.
INTEGER_LOWERINGS: dict[str, OperatorLowering] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), movement.reshape),
    **dict.fromkeys(("And", "Or"), arithmetic.combination),
    "ArgMax": classifiers.arg_max,
    "ArgMin": partial(classifiers.arg_max, sign=-1),
    "Cast": movement.cast,
    "CastLike": movement.cast,
    "Concat": movement.concat,
    "Equal": arithmetic.equal,
    "Expand": movement.expand,
    "Gather": movement.gather,
    "Greater": classifiers.comparison,
    "GreaterOrEqual": partial(classifiers.comparison, or_equal=True),
    "Identity": movement.identity,
    "IsNaN": arithmetic.is_nan,
    "Less": partial(classifiers.comparison, sign=-1),
    "LessOrEqual": partial(classifiers.comparison, sign=-1, or_equal=True),
    "Not": arithmetic.activation,
    "Slice": movement.slice_,
    "Split": movement.split,
    "Transpose": movement.transpose,
    "ai.onnx.ml.ArrayFeatureExtractor": movement.extract_features,
    "ai.onnx.ml.LinearClassifier": classifiers.linear_classifier,
    "ai.onnx.ml.SVMClassifier": kernel_machines.classifier,
}

LOWERINGS: dict[str, OperatorLowering] = {
    **INTEGER_LOWERINGS,
    **dict.fromkeys(arithmetic.ACTIVATIONS, arithmetic.activation),
    **dict.fromkeys(arithmetic.COMBINATIONS, arithmetic.combination),
    **dict.fromkeys(reductions.REDUCTIONS, reductions.reduction),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrence.recurrent),
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), layers.product),
    **dict.fromkeys(("AveragePool", "MaxPool"), layers.pool),
    **dict.fromkeys(("LogSoftmax", "Softmax"), reductions.softmax),
    "BatchNormalization": arithmetic.batch_norm,
    "Clip": arithmetic.clip,
    "Conv": layers.convolution,
    "ConvTranspose": layers.transposed_convolution,
    "DepthToSpace": enlarging.depth_to_space,
    "Div": arithmetic.divide,
    "Dropout": movement.dropout,
    "InstanceNormalization": reductions.instance_norm,
    "LayerNormalization": reductions.layer_norm,
    "Pad": movement.pad,
    "Pow": arithmetic.power,
    "Resize": enlarging.resize,
    "Sign": classifiers.sign,
    "Tile": enlarging.tile,
    "Where": arithmetic.where,
    "ai.onnx.ml.Binarizer": arithmetic.binarizer,
    "ai.onnx.ml.LinearRegressor": classifiers.linear_regressor,
    "ai.onnx.ml.Normalizer": reductions.normalizer,
    "ai.onnx.ml.SVMRegressor": kernel_machines.regressor,
    "ai.onnx.ml.Scaler": arithmetic.scaler,
}
