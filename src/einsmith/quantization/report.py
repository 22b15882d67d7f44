"""What a build scores and what it occupies: as plain data, and as text."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.export.micro.package import header_notes
from einsmith.frontends.datasets import Classes, Dataset
from einsmith.ir.dtypes import Array
from einsmith.quantization.builds import Build
from einsmith.quantization.host import Compiled
from einsmith.quantization.losses import losses_of
from einsmith.quantization.widths import loss_between
from einsmith.targets.micro.fixing import to_integers, to_reals
from einsmith.targets.micro.values import Bounds, Buffer
from einsmith.toolchain.compilers import find_compilers
from einsmith.toolchain.errors import C_REMEDY, BuildError

FORMAT = 1
_LAYERS_SHOWN = 5
_NEGLIGIBLE = 0.001  # per cent
_NOTABLE = 2  # per cent
_UNO_FLASH, _UNO_RAM = 32_256, 2048


def as_classes(
    scored: Dataset, others: Sequence[Dataset], classes: Bounds, notes: list[str]
) -> Array:
    """Labels such as 1 to 10, or -1 and 1, are matched to classes that count from zero."""
    assert scored.answers is not None
    labels = scored.answers[:, 0]
    if not (is_whole := labels == np.rint(labels)).all():
        row = int(is_whole.argmin())
        raise ValueError(
            f"{scored.source}: row {row + 1} has the label {labels[row]:g}, which is not whole"
        )
    given = [x.answers[:, 0] for x in others if x.answers is not None]
    distinct, (low, high) = np.unique(np.concatenate([labels, *given])), classes
    span = f"the labels run from {distinct[0]:g} to {distinct[-1]:g}"
    if low <= distinct[0] and distinct[-1] <= high:
        return labels
    if len(distinct) == high - low + 1:
        notes.append(f"{span}, so they are scored in order as the classes {low} to {high}")
        return np.asarray(low + np.searchsorted(distinct, labels))
    if distinct[-1] - distinct[0] <= high - low:
        notes.append(f"{span}, so the least of them is scored as the class {low}")
        return np.asarray(labels - distinct[0] + low)
    notes.append(f"{span}, but the model's classes run from {low} to {high}")
    return labels


def runner_of(
    build: Build, linked: Sequence[Path], notes: list[str]
) -> tuple[Callable[[Array], Array], str]:
    """What runs the build on this machine, and the report's name for that."""
    if not find_compilers():
        notes.append(f"there is no C compiler, so the C's Python twin was scored; {C_REMEDY}")
        return build.on_integers, "Python twin"
    try:
        return Compiled(build.name, build.files, build.program, linked), "compiled C"
    except BuildError as error:
        raise ValueError(f"cannot build the model for this machine: {error}") from None


def _input_notes(build: Build, scored: Dataset, expected: Array, loss: float) -> list[str]:
    """Says so if most of the loss comes before the model's first step."""
    given, output = build.program.input, build.program.output
    rounded = to_reals(to_integers(scored.inputs, given), given)
    alone = loss_between(expected, build.model.in_floats(rounded), output.is_whole)
    if not alone > loss / 2:
        return []
    cause = f"its elements share one scale, in steps of {given.scale:.3g}"
    if (saturated := np.mean((abs(rounded - scored.inputs) > given.scale).any(axis=1))) > 0.1:
        cause = f"{saturated:.0%} of the rows leave the calibrated range, and saturate"
    return [f"converting the input alone loses {alone:.3g}%: {cause}"]


def accuracy_of(
    build: Build,
    linked: Sequence[Path],
    datasets: Sequence[Dataset],
    gives_scores: bool,
    classes: Classes | None,
    notes: list[str],
) -> dict[str, Any]:
    """On the last of the datasets."""
    run, measured_on = runner_of(build, linked, notes)
    *others, scored = datasets
    output = build.program.output
    expected = build.model.in_floats(scored.inputs) if others else build.model.outputs
    if not (is_usable := (abs(expected) < 1e60).all(axis=1)).all():
        row = int(is_usable.argmin()) + 1
        raise ValueError(f"{scored.source}: on row {row}, the model overflows in floating point")
    found = to_reals(run(to_integers(scored.inputs, build.program.input)), output)
    if (loss := loss_between(expected, found, output.is_whole)) > _NOTABLE:
        notes += _input_notes(build, scored, expected, loss)
    facts: dict[str, Any] = {"data": "test" if others else "calibration", "rows": len(found)}
    facts |= dict.fromkeys(
        ("float", "quantized", "agreement", "error", "float_rmse", "quantized_rmse")
    )
    if not output.is_whole:
        facts["error"] = loss_between(expected, found, is_label=False)
    answers = scored.answers
    are_labels = answers is not None and answers.shape[1] == 1 and output.size > 1
    if output.is_whole or gives_scores or are_labels:
        classes = classes or Classes(tuple(range(max(2, output.size))))
        labels = {
            key: outputs[:, 0] if output.is_whole else classes.chosen(outputs)
            for key, outputs in (("float", expected), ("quantized", found))
        }
        facts["agreement"] = 100 * float(np.mean(labels["float"] == labels["quantized"]))
        if answers is not None and answers.shape[1] == 1:
            span = output.bounds if output.is_whole else (min(classes.labels), max(classes.labels))
            right = as_classes(scored, others, span, notes)
            facts |= {key: 100 * float(np.mean(x == right)) for key, x in labels.items()}
    elif answers is not None:
        for key, outputs in (("float_rmse", expected), ("quantized_rmse", found)):
            facts[key] = float(np.sqrt(np.mean((outputs - answers) ** 2)))
    return facts | {"measured_on": measured_on}


def accuracy_lost(facts: dict[str, Any]) -> float:
    """In points, or for outputs that are not labels, in per cent."""
    if facts["error"] is not None:
        return float(facts["error"])
    return float(
        100 - facts["agreement"] if facts["float"] is None else facts["float"] - facts["quantized"]
    )


def _port(buffer: Buffer) -> dict[str, Any]:
    numbers = {"scale": buffer.scale, "zero_point": buffer.zero_point, "is_label": buffer.is_whole}
    return {"size": buffer.size, "type": f"int{buffer.bits}_t", "bytes": buffer.bytes, **numbers}


def report_on(
    build: Build, bits: int | str, accuracy: dict[str, Any] | None, notes: list[str]
) -> dict[str, Any]:
    program, (flash, compiler, problem) = build.program, build.flash
    ram = build.unit.arena.bytes
    total = ram if build.in_place else ram + program.input.bytes + program.output.bytes
    notes += header_notes(build.name)
    if not compiler:
        notes.append(f"flash counts no code, since {problem}")
    if build.is_calibrated and build.model.exceeds_declared:
        notes.append(
            "the calibration rows leave the input's declared range, so its scale follows the rows"
        )
    if build.chip.is_avr and (flash > _UNO_FLASH or total > _UNO_RAM):
        notes.append("the model and its input do not fit an Arduino Uno")
    layers = [
        {"name": x.name, "place": str(x.place), "bits": x.bits, "error": 100 * x.error}
        for x in (losses_of(build) if build.is_calibrated else ())
    ]
    sized = build.fixing.sized if build.is_calibrated else ()
    return {
        "format": FORMAT,
        "name": build.name,
        "target": build.chip.name,
        "bits": bits,
        "input": _port(program.input),
        "output": _port(program.output),
        "accuracy": accuracy,
        "flash_bytes": flash,
        "flash_measured_by": compiler,
        "constant_bytes": build.unit.constant_bytes,
        "ram_bytes": ram,
        "in_place": build.in_place,
        "total_ram_bytes": total,
        "in_place_ram_bytes": ram if build.in_place else build.unit.planned(in_place=True).bytes,
        "tensors": [{"name": x.name, "size": x.size, "bits": build.widths[x]} for x in sized],
        "layers": layers,
        "notes": notes,
    }


def _accuracy_lines(facts: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not facts:
        return [("accuracy", "not measured")]
    ours = facts["measured_on"]
    lines = [("scored on", f"{facts['rows']:,} {facts['data']} row{'s' * (facts['rows'] > 1)}")]
    for key, label, text in (
        ("float", "accuracy", "{quantized:.2f}% in {ours}, {float:.2f}% in floating point"),
        (
            "float_rmse",
            "RMS error",
            "{quantized_rmse:.4g} in {ours}, {float_rmse:.4g} in floating point",
        ),
        ("agreement", "agreement", "{agreement:.2f}% of classes equal the float model's"),
        ("error", "outputs", "{error:.3g}% from the float model's (root mean square)"),
    ):
        if facts[key] is not None:
            lines.append((label, text.format(ours=f"the {ours}", **facts)))
    if facts["float"] is None and facts["quantized"] is not None:
        lines.append(("accuracy", f"{facts['quantized']:.2f}% in the {ours}"))
    if facts["float_rmse"] is None and facts["quantized_rmse"] is not None:
        lines.append(("RMS error", f"{facts['quantized_rmse']:.4g} in the {ours}"))
    return lines


def _ram_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    own, total, least = (report[f"{x}ram_bytes"] for x in ("", "total_", "in_place_"))
    if report["in_place"]:
        return [("RAM", f"{own:,} bytes with the input and the output, beside the stack")]
    saving = f"; --in-place would make that {least:,}" * (least < total)
    return [
        ("RAM", f"{own:,} bytes, beside the stack and the input's {report['input']['bytes']:,}"),
        ("", f"{total:,} with the input and the output{saving}"),
    ]


def report_text(report: dict[str, Any]) -> str:
    def port(facts: dict[str, Any]) -> str:
        meaning = f"scale {facts['scale']:.6g}, zero point {facts['zero_point']}"
        return f"{facts['size']} x {facts['type']}, {'a label' if facts['is_label'] else meaning}"

    bits, compiler = report["bits"], report["flash_measured_by"]
    widths = f"{bits} bits"
    if bits == "mixed":
        wide = dict.fromkeys(x["name"] for x in report["tensors"] if x["bits"] > 8)
        widths = f"16 bits for {', '.join(wide)}, and 8 for the rest" if wide else "8 bits suffice"
    flash = f"{report['constant_bytes']:,} bytes of constants"
    if compiler:
        flash = f"{report['flash_bytes']:,} bytes with {compiler}, including {flash}"
    lines = [
        (report["name"], f"for {report['target']}, {widths}"),
        ("input", port(report["input"])),
        ("output", port(report["output"])),
        *_accuracy_lines(report["accuracy"]),
        ("flash", flash),
        *_ram_lines(report),
    ]
    for at, layer in enumerate(
        x for x in report["layers"][:_LAYERS_SHOWN] if x["error"] > _NEGLIGIBLE
    ):
        where = ", ".join(filter(None, (layer["place"], f"{layer['bits']} bits")))
        lines.append(
            ("" if at else "loses most", f"{layer['error']:.2g}% in {layer['name']} ({where})")
        )
    lines += [("note", note) for note in report["notes"]]
    return "\n".join(f"{label:<11} {text}" for label, text in lines)
