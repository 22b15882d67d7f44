"""Lowers the TFLite operators that only move elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.ir.layouts import Shape
from einsmith.models.graph import Tensor, integer
from einsmith.models.graph import operators as op
from einsmith.models.graph.graphs import Operator
from einsmith.models.graph.integer import CopyBlock, WindowAxis, steps_of
from einsmith.models.tflite.dequantized import quantizing
from einsmith.models.tflite.flatbuffer import Operation, TfliteFile
from einsmith.models.tflite.functions import nearest
from einsmith.models.tflite.uses import (
    BYTES,
    INTEGERS,
    Dequantized,
    OperatorUse,
    Spread,
    UnsupportedError,
    axes_of,
    require,
    require_type,
    shaped,
)


def view_of(shape: Shape, view: Callable[[Array], Array]) -> tuple[Operator, Shape]:
    """Returns the copy that gives what a NumPy view would show, and that view's shape."""
    whole = np.empty(shape, np.int8)
    try:
        part = view(whole)
    except (IndexError, ValueError, OverflowError):
        raise UnsupportedError(f"its arguments do not fit its input of {shape}") from None
    if part.size == whole.size and part.flags.c_contiguous:
        return op.Reshape(), part.shape
    start = part.ctypes.data - whole.ctypes.data
    block = CopyBlock(part.shape, start, part.strides, 0, steps_of(part.shape))
    return integer.Rearrange((block,)), part.shape


def viewed(use: OperatorUse, source: Tensor, view: Callable[[Array], Array]) -> Tensor:
    operator, shape = view_of(source.shape, view)
    return use.add(operator, [source], shaped(source, shape))


def _viewing(use: OperatorUse, view: Callable[[Array], Array]) -> Operator:
    operator, shape = view_of(use.read[0].shape, view)
    use.gives(shape)
    return operator


def _ending_in(use: OperatorUse, result: Tensor) -> Operator:
    require(result.size == use.output.size, f"its output is not the size of {result.shape}")
    use.read = [result]
    return op.Reshape()


def read_reshape(use: OperatorUse) -> Operator:
    require(use.stored(0).size == use.stored_output.size, "it changes the number of elements")
    return _ending_in(use, use.input(0, INTEGERS))


def read_fill(use: OperatorUse) -> Operator:
    is_given = use.kind == "FILL"  # TFLite Micro's ZEROS_LIKE also ignores the zero point.
    value = use.constant(1, use.output.dtype.name.upper()).flat[0] if is_given else 0
    values = np.full(use.output.shape, value, use.output.dtype)
    return _ending_in(use, replace(use.output, values=values))


def _widths(use: OperatorUse, at: int, rank: int) -> Array:
    widths = use.constant(at)
    is_sane = widths.shape == (rank, 2) and ((widths >= 0) & (widths < 1 << 24)).all()
    require(is_sane, "its widths are not a pair of counts for each axis")
    return widths


def _padded(use: OperatorUse, source: Tensor, widths: Array, fill: int) -> Tensor:
    result = shaped(source, widths.sum(axis=1) + source.shape)
    steps = steps_of(result.shape)
    block = CopyBlock(source.shape, 0, steps_of(source.shape), int(widths[:, 0] @ steps), steps)
    return use.add(integer.Rearrange((block,), fill), [source], result)


def read_pad(use: OperatorUse) -> Operator:
    source, fill = use.input(0, INTEGERS), use.output.zero_point
    if use.has(2):
        fill = int(use.constant(2, source.dtype.name.upper()).flat[0])
    result = _padded(use, source, widths := _widths(use, 1, len(source.shape)), fill)
    if fill == use.output.zero_point:
        use.reading.padded[use.output] = source, widths
    use.gives(result.shape)
    return _ending_in(use, result)


def _gathered(use: OperatorUse, source: Tensor, axis: int, places: Array) -> Tensor:
    if np.array_equal(places, np.arange(source.shape[axis])):
        return source
    indices = Tensor("places", places.shape, np.dtype(np.int32), places)
    result = shaped(source, (*source.shape[:axis], len(places), *source.shape[axis + 1 :]))
    return use.add(integer.Gather(axis), [source, indices], result)


def read_mirror_pad(use: OperatorUse) -> Operator:
    result, mode = use.input(), "symmetric" if use.options.get("Mode") else "reflect"
    widths = _widths(use, 1, len(result.shape))
    use.gives(tuple((widths.sum(axis=1) + result.shape).tolist()))
    for axis, extent in enumerate(result.shape):
        places = np.pad(np.arange(extent), widths[axis], mode)  # type: ignore[call-overload]
        result = _gathered(use, result, axis, places)
    return _ending_in(use, result)


def read_gather(use: OperatorUse) -> Operator:
    is_lookup = use.kind == "EMBEDDING_LOOKUP"  # It takes the indices first.
    table, indices = use.input(int(is_lookup), INTEGERS), use.input(1 - is_lookup, ("INT32",))
    (axis,) = axes_of(use.options.get("Axis", 0), len(table.shape))
    require(not use.options.get("BatchDims"), "it has batch dimensions")
    use.gives((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))
    return integer.Gather(axis, "CountsBack" in use.options)


def fold_negative_indices(file: TfliteFile) -> None:
    """Has a GATHER itself do the `i + n if i < 0 else i` that Keras 3 puts before an embedding."""
    writers = {x: operation for operation in file.operations for x in operation.outputs}

    def operands(index: int, *kinds: str) -> tuple[int, ...]:
        return writers[index].inputs if index in writers and writers[index].kind in kinds else ()

    def is_applied(result: int, kind: str, given: int, number: int) -> bool:
        match operands(result, kind):
            case [first, second] if (values := file.tensors[second].values) is not None:
                is_plain = not writers[result].options.get("FusedActivationFunction")
                return is_plain and first == given and values.ravel().tolist() == [number]
        return False

    for at, (kind, inputs, outputs, options) in enumerate(file.operations):
        if (kind, len(inputs)) != ("GATHER", 2):
            continue
        axis = options.get("Axis", 0)
        extents = file.tensors[inputs[0]].shape[axis : axis + 1 or None]
        match operands(inputs[1], "SELECT", "SELECT_V2"), extents:
            case [test, raised, given], [extent]:
                if is_applied(test, "LESS", given, 0) and is_applied(raised, "ADD", given, extent):
                    folded = options | {"CountsBack": True}
                    file.operations[at] = Operation(kind, (inputs[0], given), outputs, folded)


def joined(parts: Sequence[Shape], axis: int, shape: Shape) -> Operator:
    blocks, reached, steps = [], 0, steps_of(shape)
    for part in parts:
        wanted = (*shape[:axis], *part[axis : axis + 1], *shape[axis + 1 :])
        require(part == wanted and len(part) == len(shape), f"{part} does not fit {shape}")
        blocks.append(CopyBlock(part, 0, steps_of(part), reached * steps[axis], steps))
        reached += part[axis]
    require(reached == shape[axis], "its inputs do not add up to its output")
    return integer.Rearrange(tuple(blocks)) if parts[1:] else op.Reshape()


def read_concatenation(use: OperatorUse) -> Operator:
    use.input(0, INTEGERS)
    output, types = use.output, (use.output.dtype.name.upper(),)
    parts = [use.read[0], *(use.input(at, types) for at in range(1, len(use.inputs)))]
    (axis,) = axes_of(use.options.get("Axis", 0), len(output.shape))
    require(not use.options.get("FusedActivationFunction"), "it has a fused activation")
    for at, part in enumerate(parts):
        if (part.scale, part.zero_point) != (output.scale, output.zero_point):
            is_unsigned = use.outputs[0] in use.reading.unsigned  # TFLite rescales only those.
            require(is_unsigned, "its inputs differ from its output in scale or zero point")
            rescaling = quantizing(Dequantized(part), output)
            use.read[at] = use.add(rescaling, [part], shaped(output, part.shape))
    added = (1,) * (use.kind == "PACK")
    return joined([(*x.shape[:axis], *added, *x.shape[axis:]) for x in parts], axis, output.shape)


def read_split(use: OperatorUse) -> None:
    source, count = use.input(int(use.kind == "SPLIT"), INTEGERS), len(use.outputs)
    at = {"SPLIT": 0, "SPLIT_V": 2}.get(use.kind)
    given = use.options.get("Axis", 0) if at is None else use.constant(at).flat[0]
    (axis,), start = axes_of(given, len(source.shape)), 0
    extent = source.shape[axis]
    sizes = use.constant(1).ravel().tolist() if at == 2 else [extent // max(1, count)] * count
    sizes = [extent - sum(sizes) - 1 if x == -1 else x for x in sizes]
    fits = len(sizes) == count and sum(sizes) == extent and min(sizes) > 0
    require(fits, "its outputs do not add up to its input")
    for index, size in zip(use.outputs, sizes, strict=True):
        require_type(use.reading.file.tensors[index], (source.dtype.name.upper(),))
        chosen = (*[slice(None)] * axis, slice(start, start := start + size))
        operator, shape = view_of(source.shape, itemgetter(chosen))
        use.gives(shape, use.add(operator, [source], use.reading.levels(index)))


def read_transpose(use: OperatorUse) -> Operator:
    order = axes_of(use.constant(1), len(use.input(0, INTEGERS).shape))
    return _viewing(use, lambda x: x.transpose(order))


def read_reverse(use: OperatorUse) -> Operator:
    axes = axes_of(use.constant(1), len(use.input(0, INTEGERS).shape))
    return _viewing(use, lambda x: np.flip(x, tuple(axes)))


def read_broadcast(use: OperatorUse) -> Operator:
    use.input(0, INTEGERS)
    return _viewing(use, lambda x: np.broadcast_to(x, use.output.shape))


def _repeated(x: Array, counts: Sequence[int], repeats_elements: bool) -> Array:
    """Gives each axis a neighbour along which it repeats."""
    order = 1 if repeats_elements else -1
    pairs = list(zip(x.shape, counts, strict=True))
    single = x.reshape([y for extent, _ in pairs for y in (extent, 1)[::order]])
    return np.broadcast_to(single, [y for pair in pairs for y in pair[::order]])


def read_tile(use: OperatorUse) -> Operator:
    source, counts = use.input(0, INTEGERS), use.constant(1).ravel().tolist()
    return _ending_in(use, viewed(use, source, lambda x: _repeated(x, counts, False)))


def read_slice(use: OperatorUse) -> Operator:
    use.input(0, INTEGERS)
    given = [use.constant(at).ravel().tolist() for at in range(1, 3 + (use.kind != "SLICE"))]
    require(len({*map(len, given)}) == 1, "it has not as many ends as starts")
    chosen: list[Any] = []
    for at, (start, end, *step) in enumerate(zip(*given, strict=True)):
        masks = ("Begin", "End", "ShrinkAxis", "Ellipsis", "NewAxis")
        from_first, to_last, *kinds = (use.options.get(f"{x}Mask", 0) >> at & 1 for x in masks)
        if use.kind == "SLICE" or use.options.get("Offset"):
            end, to_last = start + end, to_last or (use.kind == "SLICE" and end < 0)
        span = slice(None if from_first else start, None if to_last else end, *step)
        is_single, is_ellipsis, is_new = kinds
        if is_single:
            span = slice(0, 1) if from_first else slice(start, start + 1 or None)
        chosen.append(... if is_ellipsis else None if is_new else span)
    return _viewing(use, itemgetter(tuple(chosen) or ...))


def read_depth_to_space(use: OperatorUse) -> Operator:
    source, block = use.images(), use.options.get("BlockSize", 0)
    count, height, width, _ = source.shape
    require(block > 0, f"its block size is {block}")
    if use.kind == "DEPTH_TO_SPACE":
        shape = count, height, width, block, block, -1
    else:
        shape = count, height // block, block, width // block, block, source.shape[3]
    return _ending_in(use, viewed(use, source, lambda x: x.reshape(shape).swapaxes(2, 3)))


def _resizing(use: OperatorUse, source: Tensor) -> tuple[list[tuple[int, int]], bool, bool]:
    """Returns each axis's extent before and after, and whether corners or centres are aligned."""
    sizes = use.constant(1).ravel().tolist()
    require(len(sizes) == 2, "it has not a height and a width")
    use.gives((source.shape[0], *sizes, source.shape[3]))
    corners, centres = (bool(use.options.get(x)) for x in ("AlignCorners", "HalfPixelCenters"))
    return list(zip(source.shape[1:3], sizes, strict=True)), corners, centres


def read_nearest(use: OperatorUse) -> Operator:
    result = use.images()
    (extents, corners, centres), repeats = _resizing(use, result), [1] * 4
    for axis, (old, new) in enumerate(extents, 1):
        less = corners and new > 1
        ratio = np.float32(old - less) / np.float32(new - less)
        reals = (np.arange(new, dtype=np.float32) + np.float32(centres / 2)) * ratio
        places = np.minimum(nearest(reals) if corners else reals.astype(np.int64), old - 1)
        if np.array_equal(places, np.arange(old).repeat(new // old)):
            repeats[axis] = new // old
        else:
            result = _gathered(use, result, axis, places)
    return _ending_in(use, viewed(use, result, lambda x: _repeated(x, repeats, True)))


def read_bilinear(use: OperatorUse) -> Operator:
    (extents, corners, centres), axes = _resizing(use, use.images(0, BYTES)), []
    for old, new in extents:
        less = corners and new > 1
        step = (1024 * (old - less) + (new - less) // 2) // (new - less)
        places = (np.arange(new) * step + (step // 2 - 512) * centres).clip(0, 1024 * (old - 1))
        axes.append((places >> 10, places + 1023 >> 10, places & 1023))
    return integer.Bilinear(*axes)


def _blocks(use: OperatorUse) -> tuple[Tensor, list[int], Array]:
    source, block = use.input(), use.constant(1).ravel().tolist()
    is_sane = len(source.shape) == len(block) + 2 and 0 < min(block, default=0) <= max(block) < 1024
    require(is_sane and len(block) < 3, f"its block {block!s:.40} does not fit {source.shape}")
    return source, block, _widths(use, 2, len(block))


def read_space_to_batch(use: OperatorUse) -> Operator:
    source, block, widths = _blocks(use)
    padded = _padded(use, source, np.pad(widths, [(1, 1), (0, 0)]), use.output.zero_point)
    if source.zero_point and (widths >= np.column_stack([np.ones_like(block), block])).any():
        note = f"{use.kind} pads with the zero point; TFLite Micro's unset padding may differ"
        use.reading.notes.extend({note} - {*use.reading.notes})
    count, *extents, channels = padded.shape
    shape = count, *(x for n, k in zip(extents, block, strict=True) for x in (n // k, k)), channels
    order = [2, 4, 0, 1, 3, 5] if block[1:] else [2, 0, 1, 3]
    result = viewed(use, padded, lambda x: x.reshape(shape).transpose(order))
    use.reading.spread[use.reading.origin(result)] = Spread(source, block, widths[:, 0].tolist())
    return _ending_in(use, result)


def _as_dilation(use: OperatorUse, block: list[int], crops: list[int]) -> Operator | None:
    """Returns one dilated convolution, if that is what a plain one between the two moves spells."""
    reading, batches, output = use.reading, use.read[0], use.output
    node = reading.writers.get(reading.origin(batches))
    if not (node and isinstance(layer := node.operator, integer.Int8Convolution)):
        return None
    spread = reading.spread.get(reading.origin(node.inputs[0]))
    if not spread or spread.block != block or len(output.shape) != len(block) + 2:
        return None
    source, axes = spread.source, {"y": layer.y, "x": layer.x}
    names = list(axes) if block[1:] else ["x" if layer.y.extent == 1 else "y"]
    is_plain = all(a.stride == a.dilation == 1 and not a.is_padded for a in axes.values())
    is_alike = (layer.input_zero_point, layer.channels) == (source.zero_point, source.shape[-1])
    is_whole = batches.shape[1:] == (*(axes[x].outputs for x in names), layer.filters)
    is_whole &= node.inputs[0].size == batches.shape[0] * layer.channels * math.prod(
        axes[x].extent for x in names
    )
    if not (is_plain and is_alike and is_whole) or any(map(int.__lt__, spread.padding, crops)):
        return None
    for at, name in enumerate(names):
        extent, outputs, padding = source.shape[at + 1], output.shape[at + 1], spread.padding[at]
        axes[name] = WindowAxis(extent, outputs, axes[name].taps, 1, block[at], padding - crops[at])
    use.read, use.kind, use.place = [source], node.name, node.place
    return replace(layer, y=axes["y"], x=axes["x"])


def read_batch_to_space(use: OperatorUse) -> Operator:
    source, block, crops = _blocks(use)
    count, *extents, channels = source.shape
    full = [x * y for x, y in zip(extents, block, strict=True)]
    kept = [slice(first, n - last) for n, (first, last) in zip(full, crops.tolist(), strict=True)]
    shape = (*block, count // math.prod(block), *extents, channels)
    order = [2, 3, 0, 4, 1, 5] if block[1:] else [1, 2, 0, 3]
    whole = viewed(use, source, lambda x: x.reshape(shape).transpose(order))
    result = viewed(use, whole, lambda x: x.reshape(-1, *full, channels)[(slice(None), *kept)])
    require(result.shape == use.output.shape, f"its output is not {result.shape}")
    return _as_dilation(use, block, crops[:, 0].tolist()) or _ending_in(use, result)
