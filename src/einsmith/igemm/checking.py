"""Reads the tunables of a `.config` file, with everything that is wrong with them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from einsmith.files import read_text
from einsmith.frontends.documents import unknown
from einsmith.igemm.config import MAX_CHARACTERS, ConfigSection, Entry, Finding, parse_sections
from einsmith.igemm.mappings import PRECISIONS, has_known_mapping
from einsmith.igemm.resources import certain_excesses, likely_excesses
from einsmith.igemm.tunables import ELEMENT_BITS, Fault, Tunable, malformations
from einsmith.targets.gpu.devices import AMD_DEVICES, Device, amd_device_named

USUAL_ARCHITECTURE = "gfx908"
MAX_FAULTS_OF_SYNTAX = 10_000

_DIRECTIONS = {f"igemm_{direction}_gtc": direction for direction in ("fwd", "bwd", "wrw")}
_WORDS = {
    "direction": tuple(_DIRECTIONS.values()),
    "precision": tuple(ELEMENT_BITS),
    "tensor_layout": ("nchw", "nhwc", "nchwc", "nchwc_cyxkc", "nchwc_kcyxc"),
}
_DEFAULTS = {"tensor_layout": "nchw", "wave_tile_k": 1}
_MISA_NXBS = {"nchw": (1, 4, 8, 16, 32, 64, 128, 256), "nhwc": (0,)}
# Tunables for instructions other than MFMA have one of these in the place of wave_tile_m.
_OTHER_KINDS = ("gemm_m_per_thread", "lanegroup_tile_m", "wmma_tile_m")


@dataclass
class Config:
    """A checked file. An error makes a tunable malformed, and a warning does not."""

    device: Device
    sections: int = 0  # This counts the sections that hold tunables.
    # The well-formed ones are kept, by their first line.
    tunables: dict[int, Tunable] = field(default_factory=dict)
    errors: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def device_for(architecture: str | None) -> Device:
    if not (device := amd_device_named(architecture or USUAL_ARCHITECTURE)):
        raise ValueError(
            f"there is no chip {architecture!r:.80}; choose from: {', '.join(AMD_DEVICES)}"
        )
    return device


def read_config(path: Path, architecture: str | None = None) -> Config:
    """Checks a file against the limits of `architecture`, or else of the chip that it names."""
    sections, faults = parse_sections(read_text(path, MAX_CHARACTERS))
    if not any("gemm" in x.name.lower() for x in sections) or faults[MAX_FAULTS_OF_SYNTAX:]:
        cause = (
            f"line {faults[0].line}: {faults[0].message}" if faults else "it has no such section"
        )
        raise ValueError(f"{path} is no list of tunables, such as [igemm_fwd_gtc]; {cause}")
    config = Config(device_for(architecture), errors=faults)
    codegen = next((x.entries for x in sections if x.name == "codegen"), {})
    if not (named := codegen.get("arch")):
        config.warnings.append(Finding(1, "MISA needs a [codegen] section that names the arch"))
    elif not architecture and (device := amd_device_named(named.word)):
        config.device = device
    elif not architecture:
        message = f"the limits of {named.word:.80} are not known; {config.device.gfx}'s are used"
        config.warnings.append(Finding(named.line, message))

    is_template = "mode" in codegen and codegen["mode"].word == "seq"
    for section in (x for x in sections if x.name != "codegen"):
        config.sections += 1
        if section.name not in _DIRECTIONS:
            message = unknown("section", section.name, ("codegen", *_DIRECTIONS))
            config.errors.append(Finding(section.line, message))
        elif is_template or any(key in section.entries for key in _OTHER_KINDS):
            cause = "in the mode 'seq' MISA enumerates" if is_template else "it does not use MFMA"
            config.warnings.append(Finding(section.line, f"not checked: {cause}"))
        else:
            _add(section, config)
    config.errors.sort()
    config.warnings.sort()
    return config


def _add(section: ConfigSection, config: Config) -> None:
    def placed(fault: Fault) -> Finding:
        return Finding(section.entries.get(fault.key, section).line, fault.text)

    values: dict[str, Any] = dict(_DEFAULTS)
    missing = [x for x in Tunable._fields if x not in section.entries and x not in _DEFAULTS]
    faults = [Fault("", f"this tunable lacks {', '.join(missing)}")] if missing else []
    for key, entry in section.entries.items():
        try:
            if key in Tunable._fields:
                values[key] = _value(key, entry)
            elif meant := _misspelled(key, section):
                config.warnings.append(Finding(entry.line, f"is {key} meant to be {meant}?"))
        except ValueError as error:
            faults.append(Fault(key, f"{key} must be {error}, not {entry.text or 'empty':.80}"))
    if not faults:
        tunable = Tunable(**values)
        if tunable.tensor_layout not in _MISA_NXBS:
            config.warnings.append(Finding(section.line, "not checked: its layout is vectorised"))
            return
        faults = [*malformations(tunable), *_misfits(tunable, section, config)]
        faults = faults or list(certain_excesses(tunable, config.device))
    config.errors += map(placed, faults)
    if not faults:
        config.tunables[section.line] = tunable
        config.warnings += map(placed, _doubts(tunable, config.device))


def _misspelled(key: str, section: ConfigSection) -> str | None:
    """Returns the missing key that an unknown one resembles. MISA ignores unknown keys."""
    return next((x for x in _fields_like(key[:80]) if x not in section.entries), None)


@lru_cache(maxsize=256)
def _fields_like(key: str) -> list[str]:
    return get_close_matches(key.lower(), Tunable._fields, cutoff=0.85)


def _value(key: str, entry: Entry) -> Any:
    """Parses an entry's value, or raises an error that says what was wanted."""
    if key in _WORDS:
        if entry.word not in _WORDS[key]:
            raise ValueError(f"one of {', '.join(_WORDS[key])}")
        return entry.word
    if key.endswith("_lengths"):
        numbers = entry.numbers
        if numbers is None or len(numbers) != 4 or not all(x and x > 0 for x in numbers):
            raise ValueError("a list of four positive whole numbers")
        return tuple(numbers)
    if key == "nxe" and entry.number not in (0, 1):
        raise ValueError("0 or 1")
    least = 0 if key in ("nxb", "nxe") else 1
    if entry.number is None or entry.number < least:
        raise ValueError(f"a whole number from {least} to 999,999,999")
    return entry.number


def _misfits(tunable: Tunable, section: ConfigSection, config: Config) -> Iterator[Fault]:
    if tunable.direction != _DIRECTIONS[section.name]:
        yield Fault("direction", f"direction is {tunable.direction} under [{section.name}]")
        return
    line, first = next(iter(config.tunables.items()), (section.line, tunable))
    for key in ("direction", "tensor_layout"):
        if (own := getattr(tunable, key)) != (usual := getattr(first, key)):
            yield Fault(
                key, f"a file has one {key}, but this is {own} and line {line}'s is {usual}"
            )


def _doubts(tunable: Tunable, device: Device) -> Iterator[Fault]:
    if tunable.nxb not in (taken := _MISA_NXBS[tunable.tensor_layout]):
        listed = ", ".join(map(str, taken))
        yield Fault(
            "nxb",
            f"MISA refuses nxb = {tunable.nxb}: for {tunable.tensor_layout} it takes {listed}",
        )
    if tunable.precision in PRECISIONS and not has_known_mapping(tunable):
        yield Fault("wave_tile_m", "MISA may lack this mapping of waves to the macro tile")
    if tunable.is_forward_nchw:
        yield from likely_excesses(tunable, device)
