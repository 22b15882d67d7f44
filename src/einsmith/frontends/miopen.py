"""Parses MIOpenDriver's command lines, in which ROCm's users and logs report convolutions.

The flags, their defaults and the rule for `--pad_mode` are those of MIOpen's convolution driver.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from einsmith.frontends.convolution import Pass, whole_number

MAX_LOG_CHARACTERS = 128 << 20

_DTYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}
_CHANNELS_LAST = {"nchw": False, "ncdhw": False, "nhwc": True, "ndhwc": True}

# These flags describe the convolution. Each long name has its letter and its default.
_DESCRIBING = {
    "batchsize": ("n", "100"), "in_channels": ("c", "3"), "out_channels": ("k", "32"),
    "in_d": ("!", "32"), "in_h": ("H", "32"), "in_w": ("W", "32"),
    "fil_d": ("@", "3"), "fil_h": ("y", "3"), "fil_w": ("x", "3"),
    "pad_d": ("$", "0"), "pad_h": ("p", "0"), "pad_w": ("q", "0"),
    "conv_stride_d": ("#", "1"), "conv_stride_h": ("u", "1"), "conv_stride_w": ("v", "1"),
    "dilation_d": ("^", "1"), "dilation_h": ("l", "1"), "dilation_w": ("j", "1"),
    "trans_output_pad_d": ("%", "0"), "trans_output_pad_h": ("Y", "0"),
    "trans_output_pad_w": ("X", "0"),
    "group_count": ("g", "1"), "spatial_dim": ("_", "2"), "forw": ("F", "0"), "bias": ("b", "0"),
    "mode": ("m", "conv"), "pad_mode": ("z", "default"),
    "in_layout": ("I", "NCHW"), "fil_layout": ("f", "NCHW"), "out_layout": ("O", "NCHW"),
}  # fmt: skip
# These describe problems that einsmith does not have, unless they keep their defaults.
_FIXED = {
    "pad_val": ("r", "0"), "tensor_vect": ("Z", "0"), "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"), "wei_cast_type": ("R", "-1"), "out_cast_type": ("T", "-1"),
}  # fmt: skip
# These only say how to run it.
_IGNORED = {
    "time": "t", "wall": "w", "iter": "i", "verify": "V", "search": "s", "solution": "S",
    "printconv": "P", "dump_output": "o", "verification_cache": "C", "gpualloc": "G",
    "in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D", "init_output_nan": "N",
}  # fmt: skip
_LETTERS = {name: letter for name, (letter, _) in (_DESCRIBING | _FIXED).items()} | _IGNORED
_NAMES = {flag: name for name, x in _LETTERS.items() for flag in (f"--{name}", f"-{x}")}

_FLAG = r"--?[A-Za-z!@$#^_%]"
_PROGRAM = r"(?i:MIOpenDriver(?:\.exe)?)"
# Lists of tests leave the program out, and MISA's driver has another name.
_START = re.compile(
    rf"""{_PROGRAM}["':]*\s+(conv\w*)(?=\s+{_FLAG}|\s*$)"""
    rf"|^(?:\S*conv_driver(?:\.exe)?\s+)?[`'\"]?(conv(?:b?fp\d+|int\d+)?)(?=\s+{_FLAG}\w*[\s=]+\w)"
)
_COMMENT = re.compile(r"(?<!\S)#")
# A command ends at a colour code, a shell operator, or a table's next cell.
_END = re.compile(r"""\x1b|\s\d>|[|&<>]|["'`][,;\t]|[,;](?!\s*[-\d])""")
_DASHES = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}", "-"))


@dataclass(frozen=True)
class Command:
    text: str = field(compare=False)
    dtype: str
    is_transposed: bool
    sizes: tuple[tuple[str, int], ...]  # They have the presets' names.
    passes: tuple[Pass, ...]
    channels_last: tuple[bool, ...]  # It has a flag each for the input, the filter and the output.
    has_bias: bool


def commands_in(text: str) -> Iterator[tuple[int, str]]:
    """Yields each convolution's line number, and its words from the data type on."""
    for number, line in _joined_lines(text):
        if "conv" not in line:
            continue
        _, *pieces = _START.split(_COMMENT.split(line, maxsplit=1)[0])
        for named, bare, rest in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            yield number, (named or bare) + _END.split(rest, maxsplit=1)[0]


def has_command(text: str) -> bool:
    return any(commands_in(text))


def names_the_driver(text: str) -> bool:
    return bool(re.search(rf"""{_PROGRAM}["':]*\s""", text.partition("#")[0]))


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, joined after a backslash and where a terminal has wrapped them."""
    first, is_open = 1, False
    parts: list[str] = []
    for number, whole in enumerate(text.split("\n"), 1):
        if not (line := whole.strip().translate(_DASHES)):
            continue
        if not is_open and not re.match(_FLAG, line):
            yield first, " ".join(parts)
            first, parts = number, []
        parts.append(line.removesuffix("\\"))
        is_open = line.endswith("\\") or line.rsplit(None, 1)[-1] in _NAMES
    yield first, " ".join(parts)


def parse_command(text: str) -> Command:
    """Parses the words of one command, as `commands_in` yields them."""
    kind, *words = filter(None, (word.strip("\"'`\\,;") for word in text.split()))
    if kind not in _DTYPES:
        raise ValueError(f"MIOpenDriver {kind:.80} is not one of: {', '.join(_DTYPES)}")
    flags = _flags(words)
    is_transposed = _choice(flags, "mode", ("conv", "trans")) == "trans"
    mask = int(_choice(flags, "forw", "01234567")) or 7
    layouts = (_choice(flags, f"{x}_layout", [*_CHANNELS_LAST]) for x in ("in", "fil", "out"))
    return Command(
        " ".join(["MIOpenDriver", kind, *words]),
        _DTYPES[kind],
        is_transposed,
        tuple(_sizes(flags, is_transposed).items()),
        tuple(which for bit, which in enumerate(Pass) if mask >> bit & 1),
        tuple(_CHANNELS_LAST[layout] for layout in layouts),
        _number(flags, "bias", 0) > 0,
    )


def _flags(words: Sequence[str]) -> dict[str, str]:
    """Returns every flag's value, or its default. If a flag is repeated, the last counts."""
    flags = {name: usual for name, (_, usual) in (_DESCRIBING | _FIXED).items()}
    remaining = iter(words)
    for word in remaining:
        flag, _, value = word.partition("=")
        if flag not in _NAMES:
            raise ValueError(f"{word!r:.80} is not a flag of MIOpenDriver's convolutions")
        name, value = _NAMES[flag], value or next(remaining, "")
        if not value or value in _NAMES:
            raise ValueError(f"{_spelled(name)} has no value")
        flags[name] = value
    for name, (_, usual) in _FIXED.items():
        if flags[name] != usual:
            raise ValueError(
                f"{_spelled(name)} is {flags[name]:.80}, and einsmith has only {usual}"
            )
    return flags


def _spelled(name: str) -> str:
    return f"-{_LETTERS[name]} (--{name})"


def _choice(flags: Mapping[str, str], name: str, known: Sequence[str]) -> str:
    if (given := flags[name].lower()) not in tuple(known):
        listed = ", ".join(x.upper() if name.endswith("layout") else x for x in known)
        raise ValueError(f"{_spelled(name)} must be one of {listed}, not {flags[name]!r:.80}")
    return given


def _number(flags: Mapping[str, str], name: str, least: int) -> int:
    given = flags[name]
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", given):
        raise ValueError(f"{_spelled(name)} must be a whole number, not {given!r:.80}")
    return whole_number(_spelled(name), int(given), least, limit_bits=31)


def _sizes(flags: Mapping[str, str], is_transposed: bool) -> dict[str, int]:
    names = {"n": "batchsize", "c": "in_channels", "m": "out_channels"}
    sizes = {size: _number(flags, name, 1) for size, name in names.items()}
    sizes["groups"] = max(_number(flags, "group_count", 0), 1)
    for size in "cm":
        if sizes[size] % sizes["groups"]:
            raise ValueError(
                f"-g {sizes['groups']} does not divide -{_LETTERS[names[size]]} {sizes[size]}"
            )
    # A line for two dimensions may carry flags for the depth, even impossible ones.
    axes = list(zip("dhw", "trs", strict=True))[-int(_choice(flags, "spatial_dim", "23")) :]
    for axis, tap in axes:
        sizes[axis] = _number(flags, f"in_{axis}", 1)
        sizes[tap] = _number(flags, f"fil_{axis}", 1)
        sizes[f"stride_{axis}"] = _number(flags, f"conv_stride_{axis}", 1)
        sizes[f"dilation_{axis}"] = _number(flags, f"dilation_{axis}", 1)
        sizes[f"pad_{axis}"] = _number(flags, f"pad_{axis}", 0)
        if is_transposed:
            sizes[f"output_pad_{axis}"] = _number(flags, f"trans_output_pad_{axis}", 0)

    pad_mode = _choice(flags, "pad_mode", ("default", "same", "valid"))
    is_dense = all(sizes[f"dilation_{axis}"] == 1 for axis, _ in axes)
    is_pointwise = all(sizes[tap] == 1 for _, tap in axes)
    if pad_mode != "default" and not is_transposed and (is_dense or is_pointwise):
        for axis, tap in axes:
            overhang = sizes[tap] - 1 - (sizes[axis] - 1) % sizes[f"stride_{axis}"]
            sizes[f"pad_{axis}"] = max(overhang, 0) // 2 if pad_mode == "same" else 0
    return sizes


def with_command_quoted(arguments: Sequence[str]) -> list[str]:
    """Makes one argument of a command that was pasted among einsmith's with no quotes.

    Two flags are both programs'. `-o` stays einsmith's, and so does a `--bias` with no number.
    """
    for start, word in enumerate(arguments):
        has_program = re.fullmatch(rf"(?:\S*[/\\])?{_PROGRAM}", word)
        end = first = start + 1 + bool(has_program)
        if not re.fullmatch(r"conv\w*", "".join(arguments[first - 1 : first])):
            continue
        while length := _flag_length(arguments[end : end + 2]):
            end += length
        if has_program or end > first:
            return [*arguments[:start], " ".join(arguments[start:end]), *arguments[end:]]
    return list(arguments)


def _flag_length(words: Sequence[str]) -> int:
    flag, value = [*words, "", ""][:2]
    if flag == "-o" or (flag == "--bias" and not value.isdigit()):
        return 0
    if flag.partition("=")[0] not in _NAMES:
        return 0
    return 1 if "=" in flag or not value or value.startswith("--") else 2
