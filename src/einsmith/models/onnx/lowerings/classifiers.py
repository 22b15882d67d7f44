"""Lowers the operators that give labels, and the linear models of `ai.onnx.ml`."""

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.graph import Tensor
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import INT
from einsmith.models.onnx.calls import OnnxCall
from einsmith.models.onnx.lowerings.builder import GraphBuilder, Label
from einsmith.models.onnx.lowerings.reductions import probabilities
from einsmith.models.onnx.values import texts_of


def chosen(
    build: GraphBuilder, scores: Tensor, ranked: Tensor, sign: int = 1, is_mirrored: bool = False
) -> Tensor:
    """Builds the argmax of `ranked`, which ranks as the scores times `sign` do.

    A lone score decides between two classes, by its sign.
    """
    what = op.ArgMax() if ranked.size > 1 else op.Elementwise("positive")
    position = build.add(what, [ranked], (), INT)
    values = tuple(range(max(2, ranked.size)))
    build.labels[position] = Label(scores, position, values, sign=sign, is_mirrored=is_mirrored)
    return position


def labels_in(classes: Array) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Returns the classes' labels, and their names if they are text. Text keeps its position."""
    if classes.dtype.kind in "OSU":
        return tuple(range(len(classes))), texts_of(classes)
    if not ((classes == np.rint(values := classes.astype(float))) & (abs(values) < 2**30)).all():
        raise ValueError("its labels are not all whole numbers within 2^30 of zero")
    return tuple(map(int, values)), ()


def relabelled(build: GraphBuilder, earlier: Tensor, classes: Array) -> Tensor:
    """Looks up the class at the position that an earlier label gives."""
    label = build.labels[earlier]
    if classes.ndim != 1 or not 0 <= min(label.values) <= max(label.values) < len(classes):
        raise ValueError(
            f"its table of shape {classes.shape} does not hold one label for each class"
        )
    values, names = labels_in(classes)
    what = op.Relabel(tuple(values[at] for at in label.values))
    result = build.add(what, [label.position], (), INT)
    build.labels[result] = label._replace(values=what.labels, names=names)
    return result


def arg_max(call: OnnxCall, build: GraphBuilder, sign: int = 1) -> Tensor:
    x = build.real(call)
    extent = x.shape[call.attribute("axis", 0)]
    if extent != x.size:
        raise ValueError(f"it gives {x.size // extent} labels, where a model may end in one")
    if extent == 1:
        raise ValueError("it chooses from a single score")
    ranked = build.affine(build.logits.get(x, x), sign)
    if not call.attribute("select_last_index"):
        return chosen(build, x, ranked, sign)
    mirrored = build.add(op.Reverse(0), [build.reshaped(ranked, (extent,))], (extent,))
    position = chosen(build, x, mirrored, sign, is_mirrored=True)
    return relabelled(build, position, np.arange(extent)[::-1])


def comparison(
    call: OnnxCall, build: GraphBuilder, sign: int = 1, or_equal: bool = False
) -> Tensor:
    a, b = (build.real(call, at) for at in range(2)[::sign])
    if (margin := build.apply("-", a, b)).size > 1:
        mask = build.apply("positive", build.affine(margin, -1 if or_equal else 1))
        return build.opposite(mask) if or_equal else mask
    if not or_equal:
        return chosen(build, margin, margin)
    falls_short = chosen(build, margin, build.affine(margin, -1), sign=-1)
    return relabelled(build, falls_short, np.array([1, 0]))


def sign(call: OnnxCall, build: GraphBuilder) -> Tensor:
    """Lowers the Sign with which an outlier detector ends. A score of exactly zero gives -1."""
    if (x := build.real(call)).size > 1:
        raise ValueError(f"it gives {x.size} labels, where a model may end in one")
    return relabelled(build, chosen(build, x, x), np.array([-1, 1]))


def _linear(call: OnnxCall, build: GraphBuilder) -> Tensor:
    x = build.real(call)
    rows = build.reshaped(x, (x.size // x.shape[-1], x.shape[-1]))
    weights = np.reshape(call.attribute("coefficients", []), (-1, x.shape[-1]))
    sums = build.multiplied(rows, build.constant(weights))
    return build.affine(sums, 1, np.array(call.attribute("intercepts") or [0]))


def _transformed(call: OnnxCall, build: GraphBuilder, scores: Tensor) -> Tensor:
    match call.attribute("post_transform", "NONE"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return build.apply("sigmoid", scores)
        case "SOFTMAX":
            return probabilities(build, scores, [1])
        case other:
            raise ValueError(f"its post_transform is {other!r:.80}")


def linear_regressor(call: OnnxCall, build: GraphBuilder) -> Tensor:
    return _transformed(call, build, _linear(call, build))


def linear_classifier(call: OnnxCall, build: GraphBuilder) -> list[Tensor]:
    sums = _linear(call, build)
    if sums.shape[0] > 1:
        raise ValueError(f"it gives {sums.shape[0]} labels, where a model may end in one")
    both = sums if sums.size > 1 else build.affine(sums, np.array([-1, 1]))
    scores = _transformed(call, build, both)
    names = call.attribute("classlabels_strings")
    classes = np.array(names or call.attribute("classlabels_ints", range(both.size)))
    return [relabelled(build, chosen(build, scores, sums), classes), scores]
