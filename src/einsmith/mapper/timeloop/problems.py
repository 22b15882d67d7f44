"""Reads Timeloop's problem files, whose data spaces project the dimensions of a shape."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from einsmith.frontends.documents import check_known, plain, unknown
from einsmith.frontends.workload import Workload
from einsmith.ir import Access, Affine, Program, Statement, Term
from einsmith.ir.dtypes import FLOAT32
from einsmith.mapper.timeloop.values import AttributeScope, as_list, as_name, as_table, as_written

MAX_DIMENSIONS = 64
MAX_INSTANCE_KEYS = 256

# In Z[M,N] = A[M,K] * B[N,K], A has the dimensions of a layer's weights.
_USUAL_NAMES = {
    "in": "in input ifmap iact activation i x b",
    "w": "w weight filter kernel a",
    "out": "out output ofmap oact psum o y z c",
}


def _shape(dimensions: str, steps: list[str], **projections: str) -> dict[str, Any]:
    """Builds a shape from projections such as `N C R*Wdilation+P*Wstride`, the output's last."""
    spaces: list[dict[str, Any]] = [
        {"name": name, "projection": [[x.split("*") for x in a.split("+")] for a in axes.split()]}
        for name, axes in projections.items()
    ]
    spaces[-1]["read_write"] = True
    coefficients = [{"name": name, "default": 1} for name in steps]
    return {"dimensions": list(dimensions), "coefficients": coefficients, "data_spaces": spaces}


# Timeloop knows these shapes by name.
_SHAPES = {
    "cnn_layer": _shape(
        "RSPQCKN",
        ["Wstride", "Hstride", "Wdilation", "Hdilation"],
        Weights="C K R S",
        Inputs="N C R*Wdilation+P*Wstride S*Hdilation+Q*Hstride",
        Outputs="N K Q P",
    ),
    "gemm_abz": _shape("MNK", [], A="M K", B="N K", Z="M N"),
}


def usual_operand(data_space: str) -> str | None:
    """Returns which of `in`, `w` and `out` a data space of this name usually is."""
    singular = plain(data_space).removesuffix("s")
    return next((x for x, names in _USUAL_NAMES.items() if singular in names.split()), None)


def read_timeloop_problem(document: Any, notes: list[str] | None = None) -> Workload:
    """Returns one statement, whose first factor is the operand `in` and whose second is `w`."""
    top = as_table(document, "the file")
    if "problem" not in top:
        raise ValueError("there is no 'problem' key")
    problem, variables = as_table(top["problem"], "problem"), AttributeScope.of_variables(top)
    shape = _shape_in(problem.get("shape", "cnn_layer"))  # That is Timeloop's default.
    given = as_written(problem.get("instance", top["problem"]), "problem: instance")
    if len(given) > MAX_INSTANCE_KEYS:
        raise ValueError(f"problem: it has over {MAX_INSTANCE_KEYS} keys, which is the limit")
    sizes, steps = _sizes_and_steps(shape, given, variables)
    if notes is not None:
        notes += [
            f"{key} is read as {name}. Timeloop heeds case, and would ignore it."
            for name in steps
            for key in given
            if name not in given and plain(key) == plain(name)
        ]
    output, factors = _data_spaces(shape, sizes, steps, variables)
    used = {index for x in (output, *factors) for index in x.indices}
    for name, size in sizes.items():
        if name not in used and size > 1:
            raise ValueError(f"problem: no data space uses the dimension {name!r}")
    indices = [subscript.index for subscript in output.subscripts]
    scatters = None in indices or len(set(indices)) < len(indices)
    statement = Statement(output, (Term(factors),), accumulates=scatters)
    shapes = {
        x.tensor: tuple(subscript.range(sizes)[1] + 1 for subscript in x.subscripts)
        for x in ((output, *factors) if scatters else factors)
    }
    program = Program((statement,), (output.tensor,))
    sizes = {name: size for name, size in sizes.items() if name in used}
    return Workload(str(statement), program, sizes, tuple(shapes), shapes)


def _shape_in(given: Any) -> dict[str, Any]:
    if not isinstance(given, str):
        return as_table(given, "problem: shape")
    if (name := plain(given).removesuffix(".yaml")) not in _SHAPES:
        raise ValueError(f"problem: {unknown('built-in shape', given, _SHAPES)}")
    return _SHAPES[name]


def _sizes_and_steps(
    shape: Mapping[str, Any], given: Mapping[str, Any], variables: AttributeScope
) -> tuple[dict[str, int], dict[str, int]]:
    listed = as_list(shape.get("dimensions"), "problem: dimensions")
    coefficients = as_list(shape.get("coefficients"), "problem: coefficients")
    if not 0 < len(listed) <= MAX_DIMENSIONS or len(coefficients) > MAX_DIMENSIONS:
        raise ValueError(
            f"problem: a shape has 1 to {MAX_DIMENSIONS} dimensions, and no more coefficients"
        )
    dimensions = [as_name(x, "problem: a dimension") for x in listed]
    tables = [as_table(x, "problem: a coefficient") for x in coefficients]
    names = dimensions + [as_name(x.get("name"), "problem: a coefficient's name") for x in tables]
    defaults = [None] * len(dimensions) + [x.get("default") for x in tables]
    # Timeloop's instances carry other keys, such as padding and densities, that it may not read.
    others = {plain(key): key for key in given if key not in names}
    instance, values = AttributeScope("problem", given, variables), {}
    for name, default in zip(names, defaults, strict=True):
        if name in values or not name.isidentifier():
            raise ValueError(f"problem: {name!r} is declared twice, or is not a plain name")
        key = name if name in given else others.get(plain(name))
        if key is None and (typed := get_close_matches(plain(name), others, 1, 0.9)):
            raise ValueError(f"problem: {unknown('size', others[typed[0]], [name])}")
        if key is None and default is None:
            raise ValueError(f"problem: the instance gives no value for {name!r}")
        what = f"problem: {name}"
        value = default if key is None else given[key]
        values[name] = instance.as_count(instance.evaluate(value, what, defining=key or ""), what)
    return {name: values.pop(name) for name in dimensions}, values


def _data_spaces(
    shape: Mapping[str, Any],
    sizes: Mapping[str, int],
    steps: Mapping[str, int],
    variables: AttributeScope,
) -> tuple[Access, tuple[Access, ...]]:
    written: list[Access] = []
    read: list[Access] = []
    for entry in as_list(shape.get("data_spaces", shape.get("dataspaces")), "problem: data_spaces"):
        space = as_table(entry, "problem: a data space")
        name = as_name(space.get("name"), "problem: a data space's name")
        what = f"problem: the projection of {name}"
        if "projection" not in space:
            raise ValueError(f"{what} is missing")
        axes = tuple(_axis(x, sizes, steps, what) for x in as_list(space["projection"], what))
        is_written = variables.evaluate(space.get("read_write", False), f"{name}: read_write")
        (written if is_written else read).append(Access(name, axes, FLOAT32))
    if (len(read), len(written)) != (2, 1):
        raise ValueError(
            "problem: the mapper needs two data spaces that are read and one that is read_write, "
            f"and there are {len(read)} and {len(written)}"
        )
    if len({plain(x.tensor) for x in read + written}) < 3:
        raise ValueError("problem: two data spaces have one name")
    # Where nothing tells them apart, the file lists the weights first, as Timeloop's own do.
    weights, inputs = sorted(read, key=_likeness_to_weights, reverse=True)
    return written[0], (inputs, weights)


def _likeness_to_weights(access: Access) -> tuple[int, bool]:
    operand = usual_operand(access.tensor)
    has_no_window = all(len(subscript.terms) < 2 for subscript in access.subscripts)
    return (operand == "w") - (operand == "in"), has_no_window


def _axis(given: Any, sizes: Mapping[str, int], steps: Mapping[str, int], what: str) -> Affine:
    terms: dict[str, int] = {}
    for term in as_list(given, f"{what}: an axis"):
        if not isinstance(term, list) or len(term) not in (1, 2):
            raise ValueError(
                f"{what}: a term is [dimension] or [dimension, coefficient], not {term!r:.80}"
            )
        dimension, *coefficient = (as_name(x, f"{what}: a name") for x in term)
        check_known(what, "dimension", dimension, sizes)
        if coefficient and coefficient[0] not in steps:
            raise ValueError(f"{what}: the shape declares no coefficient {coefficient[0]!r}")
        terms[dimension] = terms.get(dimension, 0) + (steps[coefficient[0]] if coefficient else 1)
    if not terms:
        raise ValueError(f"{what}: an axis has no terms")
    return Affine(tuple(terms.items()))
