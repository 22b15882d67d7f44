"""A contraction as one operator for each step of its path, which the backward pass retraces."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from einsmith.frontends.equation import Equation, bind, check_out_shape
from einsmith.frontends.subscripts import Labels, Subscripts, parse
from einsmith.ir.dtypes import FLOAT32, DType, as_dtype, common_type, summed_in
from einsmith.ir.layouts import Shape
from einsmith.planning.order import Strategy
from einsmith.planning.pairwise import plan_path
from einsmith.pytorch.product import product, spelled
from einsmith.pytorch.registration import as_argument
from einsmith.pytorch.scales import is_known_as, times_beta
from einsmith.pytorch.semirings import product_in_semiring
from einsmith.pytorch.tensors import (
    as_tensor,
    autocast,
    check_unrecorded,
    example_layout,
    example_of,
)
from einsmith.runtime import orders
from einsmith.runtime.options import Options
from einsmith.runtime.promotion import check_casting, integer_sum_type, resolve_types
from einsmith.runtime.tensors import torch_dtype
from einsmith.runtime.torch_state import torch_state


class _Step(NamedTuple):
    members: tuple[int, ...]  # the operands are numbered first, then each step's result
    subscripts: str


def run(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    check_casting(options.casting)
    options.check_beta()
    tensors = [as_tensor(x, f"operand {at}") for at, x in enumerate(given)]
    out, (alpha, beta) = options.out, options.scales
    if out is not None:
        check_unrecorded(out, tensors)
    equation = _bound(subscripts, tuple([example_of(x.shape) for x in tensors]))
    if out is None and options.dtype is None and torch_state().has_autocast():
        tensors = _autocast(equation, tensors)
    if options.allows_view and equation.only_rearranges and equation.output:
        return _arranged(*_distinct(tensors[0], equation.inputs[0], equation.shapes[0]), equation)

    dtypes = tuple([as_dtype(x.dtype) for x in tensors])
    types = resolve_types(
        dtypes,
        () if options.dtype is None else (as_dtype(options.dtype),),
        () if out is None else (as_dtype(out.dtype),),
        options.casting,
        options.scale_types,
        integer_sum_type(subscripts, equation.shapes, dtypes),
    )
    options.check_type(types.common)
    labels = _nesting(equation, tensors, orders.check_order(options.order), types.common)
    dtype, wide = torch_dtype(types.common), torch_dtype(summed_in(types.common))
    for at in types.converted:
        tensors[at] = tensors[at].to(dtype)
    for at, conjugates in enumerate(options.conjugates):
        tensors[at] = tensors[at].conj() if conjugates else tensors[at]

    nodes = [_distinct(*x)[0] for x in zip(tensors, equation.inputs, equation.shapes, strict=True)]
    *early, last = _steps(subscripts, equation.shapes, labels, options.policy.strategy)
    if options.semiring and options.semiring.times == "*" and torch_state().is_transforming():
        # Nothing has shown that no value is negative, so no pair may be reduced early.
        every = [_distinct_labels(*x) for x in zip(equation.inputs, equation.shapes, strict=True)]
        early, last = [], _Step(tuple(range(len(nodes))), spelled(every, labels))
    has_alpha, has_beta = not is_known_as(alpha, 1), not is_known_as(beta, 0)
    for step in early:
        nodes.append(_multiply(step, nodes, wide, options))
    result = _multiply(last, nodes, wide if has_alpha or has_beta else dtype, options)
    result = _arranged(result, labels, equation)
    if has_alpha:
        result = result * alpha
    if out is None:
        return result.to(dtype) if has_alpha else result
    check_out_shape(equation, example_of(out.shape))
    if has_beta:
        wide = torch_dtype(summed_in(common_type((types.common, as_dtype(out.dtype)))))
        result = result + times_beta(out.to(wide), beta)
    return out.copy_(result)


@lru_cache(maxsize=1024)
def _bound(subscripts: str | Subscripts, shapes: tuple[Shape, ...]) -> Equation:
    return bind(parse(subscripts) if isinstance(subscripts, str) else subscripts, shapes)


def _autocast(equation: Equation, tensors: list[Any]) -> list[Any]:
    """As `torch.einsum`, which on a CPU lowers only what it turns into a matrix product."""
    operands = zip(equation.inputs, equation.shapes, strict=True)
    uses = Counter(label for operand in operands for label in _distinct_labels(*operand))
    multiplies = any(count > 1 and x not in equation.output for x, count in uses.items())
    return [autocast(x) if multiplies or x.is_cuda else x for x in tensors]


def _nesting(equation: Equation, tensors: Sequence[Any], order: str, dtype: DType) -> Labels:
    """The result's labels from the outermost in memory, but for those of extent 1."""
    labels = [x for x in equation.output if equation.sizes[x] != 1]
    if order != "C":
        layout = orders.result_layout(equation, list(map(example_layout, tensors)), order, dtype)
        labels.sort(key=lambda label: -layout.strides[equation.output.index(label)])
    return tuple(labels)


def _distinct_labels(labels: Labels, shape: Shape) -> Labels:
    """Those that `_distinct` leaves: a diagonal's axis goes last."""
    kept = [label for label, extent in zip(labels, shape, strict=True) if extent != 1]
    return tuple(sorted(dict.fromkeys(kept), key=lambda label: kept.count(label) > 1))


def _distinct(tensor: Any, labels: Labels, shape: Shape) -> tuple[Any, Labels]:
    """A view with no axis of extent 1, and no label twice."""
    if 1 not in shape and len(set(labels)) == len(labels):
        return tensor, labels
    if 1 in shape:
        tensor = tensor.squeeze([axis for axis, extent in enumerate(shape) if extent == 1])
    kept = [label for label, extent in zip(labels, shape, strict=True) if extent != 1]
    for label in dict.fromkeys(kept):
        while kept.count(label) > 1:
            first = kept.index(label)
            second = kept.index(label, first + 1)
            torch._check(tensor.shape[first] == tensor.shape[second])
            tensor = tensor.diagonal(0, first, second)
            del kept[second], kept[first]
            kept.append(label)
    return tensor, tuple(kept)


@lru_cache(maxsize=1024)
def _steps(
    subscripts: str | Subscripts, shapes: tuple[Shape, ...], output: Labels, strategy: Strategy
) -> list[_Step]:
    equation, count = _bound(subscripts, shapes), len(shapes)
    statement = equation.statement([FLOAT32] * count, [False] * count, FLOAT32)
    network, path = plan_path(statement, equation.sizes, strategy)
    labels = [_distinct_labels(*x) for x in zip(equation.inputs, shapes, strict=True)]
    labels += [tuple(sorted(network.tensors[network.join(*pair)])) for pair in path[:-1]]
    labels.append(output)
    every: Sequence[tuple[int, ...]] = path or [(0,)]
    return [
        _Step(members, spelled([labels[x] for x in members], labels[result]))
        for result, members in enumerate(every, count)
    ]


def _multiply(step: _Step, nodes: list[Any], dtype: Any, options: Options) -> Any:
    members = [nodes[x] for x in step.members]
    for member in step.members:
        nodes[member] = None  # each is read once
    if options.semiring:
        return product_in_semiring(options.semiring, step.subscripts, members, dtype)
    first, second = (*members, None)[:2]
    return product(first, second, step.subscripts, dtype, as_argument(options.policy.precision))


def _arranged(tensor: Any, labels: Labels, equation: Equation) -> Any:
    """A view with the output's axes."""
    if labels == equation.output:
        return tensor
    tensor = tensor.permute([labels.index(x) for x in equation.output if x in labels])
    return tensor[tuple(slice(None) if x in labels else None for x in equation.output)]
