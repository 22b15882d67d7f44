"""A plan for a GPU as `NAME.h` and `NAME.cu`, with its extents compiled in."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from einsmith.export.files import check_name
from einsmith.frontends.equation import RESULT, operand_name
from einsmith.ir.dtypes import name_of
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
    if not all(step.schedule for step in plan.steps):
        empty = next(index for index, extent in plan.sizes.items() if extent == 0)
        raise ValueError(f"index {empty!r} has size 0, so there is nothing to export")
    offsets, workspace_bytes = {}, 0
    for step in plan.steps[:-1]:
        offsets[step.statement.output.tensor] = workspace_bytes
        size = plan.layouts[step.statement.output.tensor].bytes
        workspace_bytes += round_up(size, _WORKSPACE_ALIGNMENT)
    steps = [_step(step) for step in plan.steps]
    dtype, equation = name_of(plan.layouts[RESULT].dtype), plan.equation
    labels = {operand_name(at): x for at, x in enumerate(equation.inputs)} | {
        RESULT: equation.output
    }
    needs_hopper = any(step["kernel"] == "hopper" for step in steps)
    values = {
        "name": name,
        "problem": problem,
        "dtype": dtype,
        "struct": _STRUCTS.get(dtype),
        "type": f"struct {_STRUCTS[dtype]}"
        if dtype in _STRUCTS
        else _FLOATS.get(dtype, f"{dtype}_t"),
        "sizes": " ".join(f"{index}={extent}" for index, extent in equation.sizes.items()),
        "arrays": {x: "".join(f"[{label}]" for label in labels[x]) or "[1]" for x in labels},
        "inputs": list(labels)[:-1],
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


def _step(step: Step[Schedule]) -> dict[str, Any]:
    schedule, statement = step.schedule, step.statement
    assert schedule
    operands = [statement.reads[0].tensor, statement.reads[-1].tensor]
    return {
        "statement": str(statement),
        "kernel": schedule.family,
        "source": own_source(schedule, fixes_shape=True).strip(),
        "operands": operands[::-1] if schedule.product.swapped else operands,
        "result": statement.output.tensor,
        "blocks": schedule.blocks,
        "shared_bytes": schedule.shared_bytes,
        "maps": schedule.tensor_maps,
    }
