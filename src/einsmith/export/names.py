"""Names in exported code: the author's own, wherever C, C++ and Fortran allow them."""

import re
from collections.abc import Iterable

# Fortran's names have up to 63 characters, and the longest suffix is _workspace_bytes.
MAX_NAME_LENGTH = 47

_KEYWORDS = """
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

# C's and CUDA's own headers declare these, some of them also with the suffix f or l.
_LIBRARY_FUNCTIONS = """
abort abs acos acosh asin asinh atan atan2 atanh cbrt ceil clock conj cos cosh div erf erfc exit
exp exp2 fabs floor fma fmax fmin fmod free frexp gamma hypot index j0 j1 jn ldexp log log10 log2
malloc max memcmp memcpy memset min modf nan norm pow print puts rand random remainder remove rint
rnorm round rsqrt saturate scan select sin sinh sqrt system tan tanh time trunc y0 y1 yn
alloca atof atoi bcmp bcopy bzero calloc ffs getenv memchr memmove qsort realloc rename rewind
rindex srand strcat strchr strcmp strcpy strdup strlen strsep strstr strtok
""".split()  # noqa: SIM905
_KERNEL_CONTRACT = ("arrays", "needs", "should_stop", "worker")  # in kernels/call.h

_TYPE = re.compile(r".*_t|NULL|FILE|(float|double)2|(?i:c_(int|float|double)(_complex)?)")
_MACRO_OR_TYPE = re.compile(
    rf"I|[A-Z][A-Z_].*|(es|c|omp)_.*|cuda.*|hip[A-Z_].*|[0-9_].*|{_TYPE.pattern}"
)

# What CUDA's and HIP's headers declare, and the macros of the GPU kernels.
_ON_GPU = re.compile(
    r"(u?(char|short|int|long|longlong)|float|double)[1-4]|u(short|int|long)|dim3"
    r"|(block|grid)Dim|(block|thread)Idx|warpSize"
    r"|DEVICE|ENTRY|KEEP_LOOP|LAUNCH_BOUNDS|PRAGMA|UNROLL(_BY)?"
)
_IN_HIP = ("clone", "texture", "uchar")


def check_name(name: str, runtime: str = "") -> None:
    form = rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}"
    if not (isinstance(name, str) and re.fullmatch(form, name)):
        raise ValueError(
            f"{name!r:.120} cannot name a function: use a letter, and then up to "
            f"{MAX_NAME_LENGTH - 1} letters, digits and underscores"
        )
    functions = [function + suffix for function in _LIBRARY_FUNCTIONS for suffix in ("", "f", "l")]
    if name in (*_KEYWORDS, *functions) or _TYPE.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a function: C, C++ or Fortran reserves it")
    if name in _KERNEL_CONTRACT or name.lower().startswith("es_"):
        raise ValueError(f"{name!r} cannot name a function: the exported code uses it")
    if (runtime and _ON_GPU.fullmatch(name)) or (runtime == "hip" and name in _IN_HIP):
        raise ValueError(f"{name!r} cannot name a function: code for a GPU already has that name")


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
        is_unsafe = name in _KEYWORDS or _MACRO_OR_TYPE.fullmatch(name)
        return self.fresh(f"{kind}_{name}" if is_unsafe else name)
