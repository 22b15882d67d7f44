"""Works out the extents that a file leaves open, as TFLite does when it allocates its tensors.

Keras leaves the batch open by default. The converter then stores 1 for each extent that depends on
it, which is right for the inputs, but not once blocks or rows have been folded into the batch.
"""

import math
from contextlib import suppress

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph.graphs import MAX_RANK
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile, TfliteTensor


def _computed(operation: Operation, given: list[Array]) -> Array:
    """Runs an operator of the kinds that compute a shape. A scalar is a vector of one element."""
    match operation.kind, given:
        case "PACK" | "CONCATENATION", _:
            return np.concatenate(given)
        case "GATHER", [vector, places]:
            return np.take(vector, places)
        case "REDUCE_PROD", [vector, _]:
            return np.ravel(vector.prod())
        case "MUL", [a, b]:
            return np.asarray(a * b)
        case "STRIDED_SLICE", [vector, starts, ends, steps]:
            masks = (operation.options.get(f"{x}Mask") for x in ("Begin", "End", "ShrinkAxis"))
            from_first, to_last, is_single = masks
            start, end = None if from_first else starts[0], None if to_last else ends[0]
            return vector[start:][:1] if is_single else vector[start : end : steps[0]]
    raise LookupError(operation.kind)


def _open_extents(
    operation: Operation,
    inputs: list[TfliteTensor],
    output: TfliteTensor,
    vectors: dict[int, Array],
) -> list[int]:
    """Returns the open extents of an operator that regroups axes, or none for any other."""
    first, axes = inputs[0], output.open_axes
    known = math.prod(x for at, x in enumerate(output.shape) if at not in axes)
    match operation.kind, axes:
        case "SPACE_TO_BATCH_ND", [0]:
            return [first.shape[0] * int(vectors[operation.inputs[1]].prod())]
        case "BATCH_TO_SPACE_ND", [0]:
            return [first.shape[0] // int(vectors[operation.inputs[1]].prod())]
        case "FULLY_CONNECTED", [_]:
            filters, depth = inputs[1].shape
            return [first.size // depth * filters // known]
        case "RESHAPE", [_]:
            return [first.size // known]
        case "RESHAPE", _:
            wanted = vectors[operation.inputs[1]].tolist()
            rest = first.size // abs(math.prod(wanted))
            return [rest if wanted[at] < 0 else wanted[at] for at in axes]
        case "TRANSPOSE", _:
            return [first.shape[vectors[operation.inputs[1]][at]] for at in axes]
    return []


def _filled(tensor: TfliteTensor, extents: list[int]) -> Shape:
    if min(extents) < 1:
        raise ValueError(extents)
    found = dict(zip(tensor.open_axes, extents, strict=True))
    return tuple(found.get(at, x) for at, x in enumerate(tensor.shape))


def resolve_shapes(file: TfliteFile) -> bool:
    """Tells whether it changed any. One that is still wrong is refused with its operator."""
    tensors, changed = file.tensors, dict[int, list[int]]()  # Each has its new extents.
    vectors = {
        at: x.values.ravel().astype(np.int64)
        for at, x in enumerate(tensors)
        if x.values is not None and x.type in ("INT32", "INT64") and x.size <= MAX_RANK
    }
    for operation in file.operations:
        inputs = [tensors[x] for x in operation.inputs if x >= 0]
        for index in operation.outputs:
            with suppress(LookupError, ValueError, ZeroDivisionError):
                if (output := tensors[index]).open_axes and output.values is None:
                    # Most operators pass their open extents on, in order.
                    passed = (changed[x] for x in operation.inputs if x in changed)
                    extents = _open_extents(operation, inputs, output, vectors) or max(passed)
                    if (shape := _filled(output, extents)) != output.shape:
                        tensors[index], changed[index] = output._replace(shape=shape), extents
                elif operation.kind == "SHAPE":
                    vectors[index] = np.array(inputs[0].shape, np.int64)
                else:
                    given = [vectors[x] for x in operation.inputs]
                    vectors[index] = _computed(operation, given)[:MAX_RANK]
    return bool(changed)
