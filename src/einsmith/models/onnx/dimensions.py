"""Binds the dimensions that a model's inputs leave open."""

import math
import re
from collections.abc import Mapping, Sequence

import onnx

from einsmith.frontends.convolution import whole_number
from einsmith.frontends.documents import unknown
from einsmith.frontends.problem import check_sizes

BATCH_NAMES = ("batch", "n")
# A leading axis with such a name is no batch.
_LENGTH_WORDS = ("seq", "length", "time", "steps", "tokens")

SymbolicShape = list[int | str]  # Each is an extent, or the name of one.


class OpenDimensions(ValueError):
    def __init__(self, missing: Mapping[str, str]) -> None:
        self.listed = ", ".join(missing.values())
        super().__init__(
            f"no size is given for {self.listed}; after the file's name, write "
            f"for example {' '.join(f'{name}=128' for name in missing)}"
        )


def axes_of(info: onnx.ValueInfoProto) -> SymbolicShape:
    """Returns a tensor's axes. One with no name is called after its tensor, as in `image_2`."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else "".join(str(dim.dim_param).split()).lower().strip("?") or f"{info.name}_{at}".lower()
        for at, dim in enumerate(info.type.tensor_type.shape.dim)
    ]


def extent_of(axis: int | str, bound: Mapping[str, int]) -> int | None:
    """Evaluates an axis, which may be a sum of products such as `past_length+1`."""
    if isinstance(axis, int):
        return axis
    if axis in bound:
        return bound[axis]
    terms = [term.split("*") for term in axis.split("+")]
    if not all(x in bound or _is_number(x) for term in terms for x in term):
        return None
    return sum(math.prod(bound[x] if x in bound else int(x) for x in term) for term in terms)


def bind_dimensions(
    inputs: Sequence[onnx.ValueInfoProto], sizes: Mapping[str, int]
) -> dict[str, int]:
    """Returns extents by lower-case name, enough for every axis of every input."""
    check_sizes(sizes)
    for info in inputs:
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
            raise ValueError(f"input {info.name!r} has no shape; export the model with one")
    shapes = {info.name: axes for info in inputs if (axes := axes_of(info))}
    symbols = [x for axes in shapes.values() for x in axes if isinstance(x, str)]
    names = dict.fromkeys(name for x in symbols for name in (*_parts_of(x), x))
    batches = _batch_axes(list(shapes.values()))

    bound: dict[str, int] = {}
    batch: dict[str, int] = {}
    for given, size in sizes.items():
        name = "".join(str(given).split()).lower()
        if name not in names and name not in BATCH_NAMES:
            raise ValueError(unknown("dimension", given, ["batch", *names]))
        is_batch = name in BATCH_NAMES and (name in batches or name not in names)
        # A decoder's first step has a past of length 0.
        extent = whole_number(given, size, least=int(is_batch or name in batches))
        if name in names and bound.setdefault(name, extent) != extent:
            raise ValueError(f"{given} is given two sizes, {bound[name]} and {extent}")
        if is_batch and batch.setdefault("batch", extent) != extent:
            raise ValueError(f"the batch is given two sizes, {batch['batch']} and {extent}")
    if batch and not batches:
        _check_fixed_batch(shapes, batch["batch"])
    if batch and batches and all(bound.get(x, batch["batch"]) != batch["batch"] for x in batches):
        raise ValueError(f"the batch is given two sizes, {batch['batch']} and {bound[batches[0]]}")
    bound = dict.fromkeys(batches, batch.get("batch", 1)) | bound

    missing: dict[str, str] = {}
    for tensor, axes in shapes.items():
        for at, axis in enumerate(axes):
            if extent_of(axis, bound) is None:
                for name in (x for x in _parts_of(str(axis)) if x not in bound):
                    missing.setdefault(name, f"{name!r} (axis {at} of input {tensor!r})")
    if missing:
        raise OpenDimensions(missing)
    return bound


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def _parts_of(symbol: str) -> list[str]:
    parts = re.split(r"[+*]", symbol)
    return [x for x in parts if not _is_number(x)] if all(parts) else [symbol]


def _batch_axes(shapes: Sequence[SymbolicShape]) -> list[str]:
    """Names the batch: the leading axes, unless another is called that, as in time-major data."""
    inner = {x for axes in shapes for x in axes[1:]}
    found: list[str] = []
    for axes in shapes:
        called = [x for axis in axes for x in _parts_of(str(axis)) if "batch" in x]
        is_open = isinstance(axes[0], str) and _parts_of(axes[0]) == [axes[0]]
        is_length = not str(axes[0]).endswith("_0") and any(
            x in str(axes[0]) for x in _LENGTH_WORDS
        )
        found += called or [str(axes[0])] * (is_open and not is_length and axes[0] not in inner)
    return list(dict.fromkeys(found))


def _check_fixed_batch(shapes: Mapping[str, SymbolicShape], batch: int) -> None:
    """Checks a given batch against the first input, since later ones may be weights or states."""
    if not shapes:
        raise ValueError("a batch is given, but no input has an axis")
    name, (first, *_) = next(iter(shapes.items()))
    if first != batch:
        raise ValueError(
            f"the batch cannot be {batch}: input {name!r} fixes its leading axis at {first}; "
            "export the model with that batch, or with a dynamic one"
        )
