"""Names in generated code: the author's own, wherever C, C++ and Fortran allow them."""

import re
from collections.abc import Iterable

# Fortran's names have up to 63 characters, and the longest suffix is _workspace_bytes.
MAX_NAME_LENGTH = 47

KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long main mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast std struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq
complex errno i386 imaginary linux stderr stdin stdout unix einsmith
""".split()  # noqa: SIM905

TYPE_NAME = re.compile(r".*_t|NULL|FILE|(float|double)2|(?i:c_(int|float|double)(_complex)?)")
_MACRO_OR_TYPE = re.compile(
    rf"I|[A-Z][A-Z_].*|(es|c|omp)_.*|cuda.*|hip[A-Z_].*|[0-9_].*|{TYPE_NAME.pattern}"
)


def _spelled(text: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", lambda x: f"u{ord(x[0]):04x}", text.replace("'", "_"))
    return re.sub("__+", "_", plain)[:MAX_NAME_LENGTH]


class Names:
    """Hands out the identifiers of one scope, each of them once."""

    def __init__(self, taken: Iterable[str], ignores_case: bool = False) -> None:
        self._fold = str.lower if ignores_case else str
        self._taken = set(map(self._fold, taken))
        self._given: dict[tuple[str, str], str] = {}

    def fresh(self, wanted: str) -> str:
        name, number = _spelled(wanted), 1
        while self._fold(name) in self._taken:
            number += 1
            name = f"{_spelled(wanted)}_{number}"
        self._taken.add(self._fold(name))
        return name

    def of(self, kind: str, own: str) -> str:
        """A tensor's or an index's. It gets its kind as a prefix if it could be misread."""
        if (kind, own) not in self._given:
            self._given[kind, own] = self.another(kind, own)
        return self._given[kind, own]

    def another(self, kind: str, own: str) -> str:
        """Returns a new name each time, as `of` does the first time."""
        name = _spelled(own)
        is_unsafe = name in KEYWORDS or _MACRO_OR_TYPE.fullmatch(name)
        return self.fresh(f"{kind}_{name}" if is_unsafe else name)
