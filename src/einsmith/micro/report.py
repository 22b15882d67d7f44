"""Makes a build's report, as plain data and as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from einsmith.micro.builds import Build, CalibratedBuild
from einsmith.micro.cycles import estimated_cycles
from einsmith.micro.layers.fitting import notes_on_fitting
from einsmith.micro.losses import LayerLoss
from einsmith.micro.printing.package import header_notes
from einsmith.micro.program.values import FlatArray

FORMAT = 2
_LAYERS_SHOWN, _NAMES_SHOWN = 5, 8
_NEGLIGIBLE = 0.001  # This is in per cent.
_UNO_FLASH, _UNO_RAM = 32_256, 2048


def _port(buffer: FlatArray) -> dict[str, Any]:
    numbers = {"scale": buffer.scale, "zero_point": buffer.zero_point, "is_label": buffer.is_whole}
    sizes = {
        "size": buffer.size,
        "shape": [*buffer.shape] or [buffer.size],
        "type": f"int{buffer.bits}_t",
        "bytes": buffer.bytes,
    }
    return {"name": buffer.name, **sizes, **numbers}


def widths_text(tensors: Iterable[tuple[str, int]]) -> str:
    """Returns words such as "32 bits for a; 16 bits for b, c", given names and widths."""
    groups: dict[int, dict[str, None]] = {}
    for name, bits in sorted(tensors, key=lambda x: -x[1]):
        groups.setdefault(bits, {})[name] = None
    parts = []
    for bits, names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        parts.append(f"{bits} bits for {', '.join(list(names)[:_NAMES_SHOWN])}{more}")
    return "; ".join(parts)


def report_on(
    build: Build,
    bits: int | str,
    accuracy: dict[str, Any] | None,
    losses: Sequence[LayerLoss],
    notes: list[str],
) -> dict[str, Any]:
    unit, ram, (flash, compiler, problem, stack) = build.unit, build.unit.ram_bytes, build.flash
    total = ram if unit.in_place else ram + sum(x.bytes for x in unit.ports.values())
    in_place = build.options._replace(in_place=True, ram=None)
    least = ram if unit.in_place else Build(build.program, in_place).unit.ram_bytes
    notes += notes_on_fitting(build.program, unit.program)
    inputs, outputs = (list(map(_port, x.values())) for x in (unit.inputs, unit.outputs))
    notes += header_notes(unit.name)
    if not compiler:
        notes.append(f"flash counts no code, since {problem}")
    calibrated = build if isinstance(build, CalibratedBuild) else None
    if calibrated and calibrated.model.exceeds_declared:
        notes.append(
            "the calibration rows leave the input's declared range, so its scale follows the rows"
        )
    if unit.chip.is_avr and (flash > _UNO_FLASH or total > _UNO_RAM):
        notes.append("the model and its input do not fit an Arduino Uno")
    layers = [x._asdict() | {"place": str(x.place)} for x in losses]
    widths = {x: calibrated.widths[x] for x in calibrated.quantization.sized} if calibrated else {}
    return {
        "format": FORMAT,
        "name": unit.name,
        "target": unit.chip.name,
        "bits": bits,
        "input": inputs[0],
        "output": outputs[0],
        "inputs": inputs,
        "outputs": outputs,
        "accuracy": accuracy,
        "flash_bytes": flash,
        "flash_measured_by": compiler,
        "constant_bytes": unit.constant_bytes,
        "ram_bytes": ram,
        "stack_bytes": stack,
        "estimated_cycles": estimated_cycles(unit.program, unit.chip),
        "cycles_estimated_for": unit.chip.cycles.core,
        "in_place": unit.in_place,
        "total_ram_bytes": total,
        "in_place_ram_bytes": least,
        "state_bytes": unit.state_bytes,
        "tensors": [{"name": x.name, "size": x.size, "bits": n} for x, n in widths.items()],
        "layers": layers,
        "notes": notes,
    }


def _accuracy_lines(facts: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not facts:
        return [("accuracy", "not measured")]
    lines = [("scored on", f"{facts['rows']:,} {facts['data']} row{'s' * (facts['rows'] > 1)}")]
    for label, suffix, style in (("accuracy", "", "{:.2f}%"), ("RMS error", "_rmse", "{:.4g}")):
        results = {f"the {facts['measured_on']}": "quantized", "floating point": "float"}
        figures = {where: facts[key + suffix] for where, key in results.items()}
        if parts := [f"{style.format(x)} in {at}" for at, x in figures.items() if x is not None]:
            lines.append((label, ", ".join(parts)))
    if (agreement := facts["agreement"]) is not None:
        lines.append(("agreement", f"{agreement:.2f}% of classes equal the float model's"))
    if (error := facts["error"]) is not None:
        is_flat = facts["error_against"] == "size"
        against = "size (these rows give them no spread)" if is_flat else "own spread"
        worst = f"at worst, in output {facts['worst_output']}"
        lines.append(("outputs", f"off by {error:.3g}% of their {against} {worst}"))
    return lines


def _ram_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    own, total, least = (report[f"{x}ram_bytes"] for x in ("", "total_", "in_place_"))
    given, made = (x + "s" * (len(report[f"{x}s"]) > 1) for x in ("input", "output"))
    if report["in_place"]:
        return [("RAM", f"{own:,} bytes with the {given} and the {made}, beside the stack")]
    saving = f"; --in-place would make that {least:,}" * (least < total)
    owner, size = f"{given}'s".replace("s's", "s'"), sum(x["bytes"] for x in report["inputs"])
    return [
        ("RAM", f"{own:,} bytes, beside the stack and the {owner} {size:,}"),
        ("", f"{total:,} with the {given} and the {made}{saving}"),
    ]


def _port_lines(role: str, ports: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for at, facts in enumerate(ports):
        meaning = f"scale {facts['scale']:.6g}, zero point {facts['zero_point']}"
        if facts["is_label"]:
            meaning = "whole numbers" if role == "input" else "a label"
        text = f"{facts['size']} x {facts['type']}, {meaning}"
        name = f", named {facts['name']!r:.60}" * bool(facts["name"])
        yield (f"{role}{at}", text + name) if ports[1:] else (role, text)


def report_text(report: dict[str, Any]) -> str:
    bits, compiler = report["bits"], report["flash_measured_by"]
    widths = f"{bits} bits"
    if bits == "mixed":
        wide = widths_text((x["name"], x["bits"]) for x in report["tensors"] if x["bits"] > 8)
        widths = f"{wide}, and 8 for the rest" if wide else "8 bits suffice"
    flash = f"{report['constant_bytes']:,} bytes of constants"
    if compiler:
        flash = f"{report['flash_bytes']:,} bytes with {compiler}, including {flash}"
    lines = [
        (report["name"], f"for {report['target']}, {widths}"),
        *_port_lines("input", report["inputs"]),
        *_port_lines("output", report["outputs"]),
        *_accuracy_lines(report["accuracy"]),
        ("flash", flash),
        *_ram_lines(report),
        *([("stack", f"at most {report['stack_bytes']:,} bytes")] if compiler else []),
        (
            "cycles",
            "about {estimated_cycles:,} on {cycles_estimated_for}, by estimate".format(**report),
        ),
    ]
    if kept := report["state_bytes"]:
        lines.append(("state", f"{kept:,} of those bytes last until {report['name']}_reset()"))
    worst = [x for x in report["layers"][:_LAYERS_SHOWN] if x["error"] > _NEGLIGIBLE]
    for at, layer in enumerate(worst):
        where = ", ".join(filter(None, (layer["place"], f"{layer['bits']} bits")))
        loss = f"{layer['error']:.2g}% in {layer['name']} ({where})"
        lines.append(("" if at else "loses most", loss))
    lines += [("note", note) for note in report["notes"]]
    return "\n".join(f"{label:<11} {text}" for label, text in lines)
