"""Reads any problem that a command takes: subscripts, notation, a preset or MIOpen's line."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os.path import isfile
from pathlib import Path
from typing import TypeAlias

from einsmith.files import check_length, errors_in, read_text
from einsmith.frontends import miopen
from einsmith.frontends.convolution import (
    Convolution,
    Pass,
    convolution_of,
    pass_named,
    transposed_convolution_of,
)
from einsmith.frontends.formula import Formula, make_formula
from einsmith.frontends.notation import MAX_CHARACTERS, is_notation
from einsmith.frontends.problem import Problem, make_problem
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import DType

PRESETS = ("gemm", "conv", "transposed-conv")
LAYOUTS = ("channels-first", "channels-last")  # These are a convolution's.
_MAJORS = ("row-major", "column-major")  # These are any other problem's layouts.

# Each axis of the input has one name in the output, and one in the window.
_AXES = {"d": ("o", "t"), "h": ("p", "r"), "w": ("q", "s")}
_SETTINGS = {"stride": 1, "pad": 0, "dilation": 1, "output_pad": 0}
_FACTORFLOW_NAMES = {
    "pstride": "stride_h",
    "qstride": "stride_w",
    "rdilation": "dilation_h",
    "sdilation": "dilation_w",
}
_GEMM_PASSES = {
    Pass.FORWARD: "mk,kn->mn",
    Pass.INPUT_GRAD: "mn,kn->mk",
    Pass.FILTER_GRAD: "mk,mn->kn",
}


@dataclass(frozen=True)
class Layer:
    """One pass of a convolution, or of a transposed one."""

    text: str
    sizes: Mapping[str, int]
    convolution: Convolution
    asked: Pass = Pass.FORWARD
    channels_last: bool = False
    # It names the tensors of `convolution` for which `channels_last` is reversed.
    other_layout: str = ""
    command: miopen.Command | None = None  # The layer was read from this, if from any.

    @property
    def has_bias(self) -> bool:
        return bool(self.command and self.command.has_bias) and self.asked is Pass.FORWARD

    def has_channels_last(self, tensor: str) -> bool:
        return self.channels_last != (tensor in self.other_layout)

    @property
    def which(self) -> Pass:
        """Returns the pass of `convolution` that computes this layer."""
        if self.text == "conv" or self.asked is Pass.FILTER_GRAD:
            return self.asked
        return Pass.INPUT_GRAD if self.asked is Pass.FORWARD else Pass.FORWARD

    @property
    def index_names(self) -> dict[str, str]:
        """Maps the workload's indices to the names that their sizes have in the preset."""
        axes = _axes_in(_in_lower_case(self.sizes))
        own = [name for axis in list(_AXES)[3 - len(axes) :] for name in _AXES[axis]]
        names = dict(zip(own, (name for axis in axes for name in _AXES[axis]), strict=True))
        return names if self.text == "conv" else names | {"m": "c", "c": "m"}

    def each_pass(self, which: str | None) -> list["Layer"]:
        """Returns a layer for each pass that an MIOpenDriver line asks for, or only for `which`."""
        if not self.command:
            return [self]
        passes = self.command.passes if which is None else [pass_named(which)]
        return [replace(self, asked=asked) for asked in passes]

    def workload(self, dtype: DType) -> Workload:
        channels_last = list(filter(self.has_channels_last, "xwy"))
        return self.convolution.workload(self.which, dtype, self.has_bias, channels_last)


AnyProblem: TypeAlias = Problem | Formula | Layer


def read_problem(
    text: str, sizes: Mapping[str, int], which: str | None = None, layout: str | None = None
) -> AnyProblem:
    """Parses a problem of any kind.

    The pass and the layout default to an MIOpenDriver line's own, or else to the first of each.
    """
    preset = text.strip().lower().replace("_", "-")
    if miopen.has_command(text):
        return in_variant(_only_layer(text, sizes), which, layout)
    if miopen.names_the_driver(text):
        raise ValueError("this is no convolution of MIOpenDriver's, such as 'convfp16 -n 8 -c 64'")
    if preset == "gemm":
        asked = Pass.FORWARD if which is None else pass_named(which)
        return in_variant(_gemm(sizes, asked), None, layout)
    if preset in PRESETS:
        return in_variant(Layer(preset, sizes, _convolution(preset, sizes)), which, layout)
    make = make_formula if is_notation(text) else make_problem
    return in_variant(make(text, sizes), which, layout)


def is_file(problem: str) -> bool:
    """Tells whether the text is a path. Subscripts have no slash, and no dot but in an ellipsis."""
    is_like_path = "[" not in problem and bool(re.search(r"/|\w\.\w", problem))
    return isfile(problem) or (is_like_path and not is_driver_line(problem))


def is_driver_line(problem: str) -> bool:
    return not isfile(problem) and (miopen.has_command(problem) or miopen.names_the_driver(problem))


def problem_in(
    text: str, sizes: Mapping[str, int], which: str | None = None, layout: str | None = None
) -> AnyProblem:
    """Parses the problem in the text, or in the file that the text names."""
    if not is_file(text) or text.lower() in PRESETS:
        return read_problem(text, sizes, which, layout)
    program = read_text(Path(text), miopen.MAX_LOG_CHARACTERS)
    if not (is_log := miopen.has_command(program)):
        check_length(Path(text), program, MAX_CHARACTERS)
    with errors_in(text):
        if not is_log and not is_notation(program):
            program = " ".join(line.partition("#")[0] for line in program.splitlines())
        if not program.strip():
            raise ValueError("it holds no problem")
        return read_problem(program, sizes, which, layout)


def logged_layers(text: str) -> list[tuple[int, Layer]]:
    """Returns the distinct convolutions of MIOpenDriver lines, each after its first line number."""
    first_lines: dict[str, int] = {}
    for number, words in miopen.commands_in(text):
        first_lines.setdefault(words, number)
    layers: dict[miopen.Command, tuple[int, Layer]] = {}
    for words, number in first_lines.items():
        with errors_in(f"line {number}" if "\n" in text else ""):
            command = miopen.parse_command(words)
            layers.setdefault(command, (number, _layer_of(command)))
    return list(layers.values())


def _only_layer(text: str, sizes: Mapping[str, int]) -> Layer:
    if sizes:
        raise ValueError("an MIOpenDriver line has sizes of its own, so it takes none")
    layers = logged_layers(text)
    if len(layers) > 1:
        raise ValueError(
            f"it has {len(layers)} convolutions, the second on line {layers[1][0]}; "
            "only bench and map take several"
        )
    return layers[0][1]


def _layer_of(command: miopen.Command) -> Layer:
    preset, tensors = ("transposed-conv", "ywx") if command.is_transposed else ("conv", "xwy")
    sizes, is_last = dict(command.sizes), command.channels_last[0]
    others = (x for x, own in zip(tensors, command.channels_last, strict=True) if own != is_last)
    convolution = _convolution(preset, sizes)
    return Layer(preset, sizes, convolution, command.passes[0], is_last, "".join(others), command)


def command_of(problem: AnyProblem) -> miopen.Command | None:
    return problem.command if isinstance(problem, Layer) else None


def in_variant(problem: AnyProblem, which: str | None, layout: str | None) -> AnyProblem:
    """Returns the problem with another pass or layout. None leaves either as it is."""
    if which is not None and isinstance(problem, Layer):
        problem = replace(problem, asked=pass_named(which))
    elif which is not None and pass_named(which) is not Pass.FORWARD:
        raise ValueError(f"--pass is for the presets {', '.join(PRESETS)}")
    if layout is None:
        return problem
    spelled = str(layout).lower().replace("_", "-")
    if spelled not in LAYOUTS + _MAJORS:
        known = ", ".join(LAYOUTS if isinstance(problem, Layer) else _MAJORS)
        raise ValueError(f"there is no layout {layout!r:.80}; the layouts are: {known}")
    if isinstance(problem, Layer):
        if spelled == _MAJORS[1]:
            raise ValueError(f"the layouts of {problem.text} are: {', '.join(LAYOUTS)}")
        return replace(problem, channels_last=spelled == LAYOUTS[1], other_layout="")
    if spelled == LAYOUTS[1]:
        raise ValueError(f"the layout {spelled} is for the presets conv and transposed-conv")
    return replace(problem, is_column_major=spelled == _MAJORS[1])


def _check_names(preset: str, sizes: Mapping[str, int], known: list[str], needed: str) -> None:
    for name in sizes:
        if name not in known:
            raise ValueError(f"{preset} has no size {name!r}; its sizes are: {' '.join(known)}")
    for name in needed:
        if name not in sizes:
            raise ValueError(f"{preset} needs the size {name!r}")


def _in_lower_case(sizes: Mapping[str, int]) -> dict[str, int]:
    lowered: dict[str, int] = {}
    for name, size in sizes.items():
        name = _FACTORFLOW_NAMES.get(name.lower(), name.lower())
        if (first := lowered.setdefault(name, size)) != size:
            raise ValueError(f"{name!r} is given two sizes, {first} and {size}")
    return lowered


def _axes_in(sizes: Mapping[str, int]) -> list[str]:
    return [axis for axis, (place, _) in _AXES.items() if axis in sizes or place in sizes]


def _gemm(sizes: Mapping[str, int], which: Pass) -> Problem:
    sizes = _in_lower_case(sizes)
    _check_names("gemm", sizes, ["m", "n", "k", "batch"], "mnk")
    text = _GEMM_PASSES[which]
    if "batch" in sizes:
        text, sizes["b"] = "b" + text.replace(",", ",b").replace(">", ">b"), sizes.pop("batch")
    return make_problem(text, sizes)


def _convolution(preset: str, sizes: Mapping[str, int]) -> Convolution:
    """Builds a preset's convolution.

    For `transposed-conv`, both sets of names for the image's size mean its input's.
    """
    sizes = _in_lower_case(sizes)
    settings = [x for x in _SETTINGS if preset != "conv" or x != "output_pad"]
    per_axis = [f"{name}_{axis}" for name in settings for axis in _AXES]
    _check_names(preset, sizes, [*"ncmdhwopqtrs", "groups", *settings, *per_axis], "cm")
    axes = _axes_in(sizes)
    if not axes:
        raise ValueError(f"{preset} needs the size of its input (h, w) or of its output (p, q)")
    for axis, (place, tap) in _AXES.items():
        if axis in sizes and place in sizes:
            raise ValueError(f"give {axis} or {place}, not both")
        for name in sizes if axis not in axes else ():
            if name == tap or name.endswith(f"_{axis}"):
                raise ValueError(
                    f"{name} is given, but its axis has no size: give {axis} or {place}"
                )
    stride, pad, dilation, output_pad = (
        [sizes.get(f"{name}_{axis}", sizes.get(name, usual)) for axis in axes]
        for name, usual in _SETTINGS.items()
    )
    window, groups = [sizes.get(_AXES[axis][1], 1) for axis in axes], max(sizes.get("groups", 1), 1)
    image = [sizes.get(axis, sizes.get(_AXES[axis][0], 0)) for axis in axes]
    n, c, m = sizes.get("n", 1), sizes["c"], sizes["m"]
    for name in "cm":
        if sizes[name] % groups:
            raise ValueError(f"groups={groups} does not divide {name}={sizes[name]}")
    if preset != "conv":
        shapes = (n, c, *image), (c, m // groups, *window)
        return transposed_convolution_of(
            *shapes, stride, pad, output_pad, sizes.get("groups", 1), dilation, False
        )
    for at, axis in enumerate(axes):
        if axis not in sizes:
            reach = (window[at] - 1) * dilation[at] + 1
            outputs, image[at] = image[at], (image[at] - 1) * stride[at] + reach - 2 * pad[at]
            if min(outputs, image[at]) < 1:
                raise ValueError(f"no input gives {_AXES[axis][0]}={outputs} with pad={pad[at]}")
    return convolution_of(
        (n, c, *image), (m, c // groups, *window), stride, pad, dilation, sizes.get("groups", 1)
    )
