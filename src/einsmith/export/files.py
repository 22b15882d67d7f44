"""Names for exported code, and writing it out."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

MAX_NAME_LENGTH = 100

_RESERVED = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long main mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast std struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq
"""


# C's and CUDA's own headers declare these, some of them also with the suffix f or l.
_LIBRARY_FUNCTIONS = """
abs acos acosh asin asinh atan atan2 atanh cbrt ceil clock cos cosh div erf erfc exit exp exp2 fabs
floor fma fmax fmin fmod free gamma hypot index j0 j1 jn log log10 log2 malloc max memcpy min
modf nan norm pow printf rand remainder rint rnorm round rsqrt saturate select sin sinh sqrt
tan tanh time trunc y0 y1 yn
"""
_OWN_NAMES = ("stream", "workspace", "error", "freeing_error", "array", "arrays", "einsmith")


def identifiers(tensors: Iterable[str]) -> dict[str, str]:
    """A distinct C name for each: its own, unless that could be a keyword, a type or a macro."""
    names: dict[str, str] = {}
    for tensor in tensors:
        name = re.sub(r"[^A-Za-z0-9_]", lambda x: f"_u{ord(x[0]):04x}", tensor.replace("'", ""))
        is_plain = re.fullmatch(
            r"[A-HJ-Z][0-9]*|[a-z][a-z0-9_]*(?<!_t)", name
        ) and not name.startswith("cuda")
        if not is_plain or name in (
            *_RESERVED.split(),
            *_OWN_NAMES,
            "errno",
            "linux",
            "unix",
            "stdin",
            "stdout",
            "stderr",
        ):
            name = "tensor_" + name.strip("_")
        while name in names.values():
            name += "x"
        names[tensor] = name
    return names


def check_name(name: str) -> None:
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}", name):
        raise ValueError(
            f"{name!r:.120} cannot name a function: use a letter, and then up to "
            f"{MAX_NAME_LENGTH - 1} letters, digits and underscores"
        )
    functions = [
        function + suffix for function in _LIBRARY_FUNCTIONS.split() for suffix in ("", "f", "l")
    ]
    if name in (*_RESERVED.split(), *functions):
        raise ValueError(f"{name!r} cannot name a function: C or C++ reserves it")


def write_files(files: Mapping[str, str], folder: Path) -> list[Path]:
    """Nothing in the folder changes until every file has been written beside it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            if (folder / name).is_dir():
                raise ValueError(f"cannot write {folder / name}: it is a folder")
        with tempfile.TemporaryDirectory(prefix=".einsmith-", dir=folder) as drafts:
            for name, text in files.items():
                Path(drafts, name).write_text(text, encoding="utf-8")
            return [Path(drafts, name).replace(folder / name) for name in files]
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
