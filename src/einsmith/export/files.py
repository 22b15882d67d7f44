"""Names for exported code, and writing it out."""

import re
import tempfile
from collections.abc import Mapping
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


def check_name(name: str) -> None:
    if not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}", name):
        raise ValueError(
            f"{name!r:.120} cannot name a function: use a letter, and then up to "
            f"{MAX_NAME_LENGTH - 1} letters, digits and underscores"
        )
    if name in _RESERVED.split():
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
