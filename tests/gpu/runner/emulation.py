"""What a process needs in order to run the emulator."""

import shutil
import subprocess
from pathlib import Path


def _ask_compiler(option: str) -> str:
    return subprocess.check_output(["g++", option], text=True).strip()


def emulator_environment() -> dict[str, str]:
    version = int(_ask_compiler("-dumpversion").partition(".")[0]) if shutil.which("g++") else 0
    names = ("libasan.so", "libstdc++.so") if version >= 12 else ()
    libraries = [_ask_compiler(f"-print-file-name={name}") for name in names]
    if not libraries or not Path(libraries[0]).exists():
        raise ValueError("the emulator needs g++ 12 or later, with AddressSanitizer")
    return {
        "EINSMITH_TEST_GPU": "emulated",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
