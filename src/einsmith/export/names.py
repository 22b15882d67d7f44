"""Checks the name of an exported function."""

import re

from einsmith.targets.names import KEYWORDS, MAX_NAME_LENGTH, TYPE_NAME, Names

__all__ = ["Names", "check_name"]

# C's and CUDA's own headers declare these, some of them also with the suffix f or l.
_LIBRARY_FUNCTIONS = """
abort abs acos acosh asin asinh atan atan2 atanh cbrt ceil clock conj cos cosh div erf erfc exit
exp exp2 fabs floor fma fmax fmin fmod free frexp gamma hypot index j0 j1 jn ldexp log log10 log2
malloc max memcmp memcpy memset min modf nan norm pow print puts rand random remainder remove rint
rnorm round rsqrt saturate scan select sin sinh sqrt system tan tanh time trunc y0 y1 yn
alloca atof atoi bcmp bcopy bzero calloc ffs getenv memchr memmove qsort realloc rename rewind
rindex srand strcat strchr strcmp strcpy strdup strlen strsep strstr strtok
close open read write
""".split()  # noqa: SIM905
# The Fortran modules have these from iso_c_binding, in any letter case.
_C_BINDING = re.compile(r"(?i)c_(associated|bool|char|f_pointer|(fun)?(loc|ptr)|long|short|sizeof)")
_KERNEL_CONTRACT = ("arrays", "needs", "should_stop", "worker")  # kernels/call.h declares these.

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
    if name in (*KEYWORDS, *functions) or TYPE_NAME.fullmatch(name) or _C_BINDING.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a function: C, C++ or Fortran reserves it")
    if name in _KERNEL_CONTRACT or name.lower().startswith("es_"):
        raise ValueError(f"{name!r} cannot name a function: the exported code uses it")
    if (runtime and _ON_GPU.fullmatch(name)) or (runtime == "hip" and name in _IN_HIP):
        raise ValueError(f"{name!r} cannot name a function: code for a GPU already has that name")
