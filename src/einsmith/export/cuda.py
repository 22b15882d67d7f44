"""A plan for a GPU as `NAME.h` and `NAME.cu`, with its extents compiled in."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from einsmith.export.files import check_name, identifiers
from einsmith.ir import Access
from einsmith.ir.dtypes import name_of
from einsmith.planning.view import origin_of
from einsmith.runtime.layout import Layout
from einsmith.runtime.plans import Plan, Step
from einsmith.targets.gpu.devices import Device
from einsmith.targets.gpu.digits import round_up
from einsmith.targets.gpu.schedule import Schedule
from einsmith.targets.gpu.source import common_source, own_source

_WORKSPACE_ALIGNMENT = 256

# As CUDA's own headers name them; the structs are declared, so that C can include the header.
_STRUCTS = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "complex64": "float2",
    "complex128": "double2",
}
_FLOATS = {"float32": "float", "float64": "double"}


def export_cuda(problem: str, plan: Plan[Schedule], device: Device, name: str) -> dict[str, str]:
    """Each file's text, by its name."""
    check_name(name)
    if empty := [index for index, extent in plan.own_sizes.items() if extent == 0]:
        raise ValueError(f"index {empty[0]!r} has size 0, so there is nothing to export")
    names = identifiers(plan.layouts)
    arrays = [x for x in plan.inputs if x not in plan.outputs] + list(plan.outputs)
    written = dict.fromkeys(step.statement.output.tensor for step in plan.steps)
    offsets, workspace_bytes = {}, 0
    for tensor in (x for x in written if x not in arrays):
        offsets[names[tensor]] = workspace_bytes
        workspace_bytes += round_up(plan.layouts[tensor].bytes, _WORKSPACE_ALIGNMENT)
    steps = [_step(step, plan, names) for step in plan.steps]
    dtype = name_of(plan.layouts[plan.outputs[0]].dtype)
    needs_hopper = any(step["kernel"] == "hopper" for step in steps)
    values = {
        "name": name,
        "problem": _as_comment(problem),
        "dtype": dtype,
        "struct": _STRUCTS.get(dtype),
        "type": f"struct {_STRUCTS[dtype]}"
        if dtype in _STRUCTS
        else _FLOATS.get(dtype, f"{dtype}_t"),
        "sizes": " ".join(f"{index}={extent}" for index, extent in plan.own_sizes.items()),
        "arrays": {names[x]: _dimensions(plan.layouts[x]) for x in arrays},
        "written": [names[x] for x in written],
        "device": device,
        "common": common_source(needs_hopper).strip(),
        "needs_hopper": needs_hopper,
        "steps": steps,
        "offsets": offsets,
        "workspace_bytes": workspace_bytes,
    }
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    files = {
        f"{name}.{x}": templates.get_template(f"cuda.{x}.jinja").render(values) for x in ("h", "cu")
    }
    if re.search(rf"^(#define|namespace) {name}\b", files[f"{name}.cu"], re.MULTILINE):
        raise ValueError(f"{name!r} cannot name the function: the kernels use it")
    return files


def _as_comment(text: str) -> str:
    """Without its own comments, a program has nothing that could end one of C's."""
    lines = [line.partition("#")[0].rstrip() for line in text.replace("\r", "\n").split("\n")]
    return "\n * ".join(filter(None, lines)).replace("*/", "* /").replace("/*", "/ *")


def _dimensions(layout: Layout) -> str:
    """In the order of memory."""
    axes = sorted(
        zip(layout.shape, layout.strides, strict=True), key=lambda axis: (-axis[1], -axis[0])
    )
    return "".join(f"[{extent}]" for extent, _ in axes) or "[1]"


def _step(step: Step[Schedule], plan: Plan[Schedule], names: dict[str, str]) -> dict[str, Any]:
    schedule, statement = step.schedule, step.statement
    assert schedule
    operands = [statement.factors[0], statement.factors[-1]]

    def pointer(access: Access) -> str:
        origin = origin_of(access, plan.layouts[access.tensor].strides)
        name = names[access.tensor]
        return f"(char *){name} {'-' if origin < 0 else '+'} {abs(origin)}" if origin else name

    one = "{1, 0}" if schedule.product.sum_type.kind == "c" else "1"
    accesses = [*(operands[::-1] if schedule.product.swapped else operands), statement.output]
    return {
        "statement": str(statement),
        "kernel": schedule.family,
        "source": own_source(schedule, fixes_shape=True).strip(),
        "arguments": [*map(pointer, (*accesses, *statement.extras))],
        "extras": [f"extra{at}" for at in range(len(statement.extras))],
        "scale": one if statement.accumulates else "{}",
        "blocks": schedule.blocks,
        "shared_bytes": schedule.shared_bytes,
        "maps": schedule.tensor_maps,
    }
