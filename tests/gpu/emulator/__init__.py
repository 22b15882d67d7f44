"""Runs the GPU path on the CPU: its kernels on emulated primitives, its runtime on a mock driver.

The process must have AddressSanitizer's runtime preloaded; tests/test_gpu_emulated.py starts it.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from einsmith.runtime import plan_cache
from einsmith.runtime.gpu import driver
from einsmith.targets.gpu.devices import typical_device
from einsmith.toolchain import nvrtc
from emulator import mfma

HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=vptr"]
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", *SANITIZERS]
WARNINGS = ["-Wall", "-Werror", "-Wno-sign-compare", "-Wno-unused"]


def build(name, text, arguments):
    """A shared library, kept under the hash of all that went into it."""
    own_files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])
    ingredients = repr([text, arguments, [path.read_text() for path in own_files]])
    folder = Path(os.environ["EINSMITH_CACHE_DIR"], "emulated")
    library = folder / f"{name}-{hashlib.sha256(ingredients.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            command = [*COMPILER, *WARNINGS, f"-I{HERE}", *arguments, "-o", f"{draft}/built.so"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            done = subprocess.run(
                command, input=text, text=True, capture_output=True, env=environment
            )
            assert done.returncode == 0, done.stderr[:6000]
            os.replace(f"{draft}/built.so", library)
    return library


def with_emulated_primitives(source):
    """The same kernels, with the headers of primitives replaced and the lines' numbers kept."""
    start, end = source.index("/* The hardware's primitives"), source.index("/* Elements and short")
    assert not re.search(r"\basm\b|__builtin_amdgcn_(?!mfma)", source[:start] + source[end:])
    line = source.count("\n", 0, end) + 1
    return f'{source[:start]}#include "primitives.h"\n#line {line}\n{source[end:]}'


def build_kernel(source, architecture):
    """Stands in for NVRTC."""
    if int(re.search(r"\d+", architecture)[0]) < 80:
        assert not re.search(r" = (Copy::ASYNC|Instruction::MMA\w+);", source)
    name = re.search(r"^ENTRY void[^;{]*?(\w+)\(const ", source, re.MULTILINE)[1]
    caller = (
        f'extern "C" void call_kernel(void **parameters) {{ emulated::call({name}, parameters); }}'
    )
    # Without -Bsymbolic, kernels would share one another's inline functions.
    arguments = ["-O0", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-xc++", "-"]
    text = with_emulated_primitives(source) + caller
    if saved := nvrtc.saved_source(source):
        text, arguments = f'#line 1 "{saved}"\n{text}', ["-g1", *arguments]
    return bytes(build("kernel", text, arguments)) + b"\0"


class Emulator:
    def __init__(self):
        files = [str(HERE / name) for name in ("block.cpp", "primitives.cpp", "driver.cpp")]
        arguments = ["-O2", "-fno-sanitize=undefined", "-Wl,-soname,libcuda.so.1", *files]
        self._library = ctypes.CDLL(build("driver", "", arguments), ctypes.RTLD_GLOBAL)
        driver.cubin_for = nvrtc.cubin_for = build_kernel
        from emulator import cupy

        sys.modules["cupy"] = cupy

    def become(self, capability, multiprocessors=3):
        settings = {
            "capability": capability,
            "multiprocessors": multiprocessors,
            "block_shared_bytes": typical_device(capability).block_shared_bytes,
        }
        for name, value in settings.items():
            ctypes.c_int.in_dll(self._library, name).value = value
        for name in ("bank_conflicts", "may_wait", "lags", "captures"):
            self.set(name, 0)
        driver.card.cache_clear()
        plan_cache.clear()

    def build_export(self, folder):
        """The export, and its self-test as the function `self_test`."""
        test = (folder / "f_test.c").read_text().replace("int main(", 'extern "C" int self_test(')
        (folder / "test.cpp").write_text(test.replace("exit(1)", "abort()"))
        options = ["-O0", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-Wno-unknown-pragmas", "-Wno-psabi"]
        files = [f"-I{HERE}/runtime", f"-I{folder}", str(folder / "test.cpp"), "-xc++", "-"]
        if (folder / "f.cu").exists():
            source = (folder / "f.cu").read_text()
        else:
            (folder / "amd_builtins.h").write_text(mfma.header())
            kernels = (folder / "f.hip").read_text()
            source = (folder / "f_launch.hip").read_text().replace('#include "f.hip"', kernels)
        return build("export", with_emulated_primitives(source), [*options, *files])

    def set(self, name, value):
        ctypes.c_long.in_dll(self._library, name).value = value

    def counter(self, name):
        """`launches`, `last_stream`, `last_context`, `allocations`, `events`, `bank_conflicts`."""
        return ctypes.c_long.in_dll(self._library, name).value
