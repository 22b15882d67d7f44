"""Times the export and the build of a library of 300 contractions like coupled cluster's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def table(count):
    draw, rows = random.Random(0), ["name,subscripts,sizes"]
    for number in range(count):
        letters = draw.sample("abcdefijklmn", 8)
        m, n, k = draw.randint(0, 3), draw.randint(1, 2), draw.randint(1, 3)
        rows_of, columns, summed = letters[:m], letters[3 : 3 + n], letters[5 : 5 + k]
        tensors = rows_of + summed, columns + summed, rows_of + columns
        a, b, c = ("".join(draw.sample(x, len(x))) for x in tensors)
        sizes = " ".join(f"{x}={24 if x < 'i' else 6}" for x in sorted({*a, *b}))
        rows.append(f'term{number},"{a},{b}->{c}",{sizes}')
    return "\n".join(rows)


if __name__ == "__main__":
    steps = {
        "emit": [
            sys.executable,
            "-m",
            "einsmith",
            "emit",
            "terms.csv",
            "--name",
            "cc",
            "--dynamic",
            "--blas",
        ],
        "C": ["cc", "-O2", "-march=native", "-fopenmp", "-c", "cc.c"],
        "Fortran": ["gfortran", "-O2", "-c", "cc_mod.f90"],
        "the self-test": ["cc", "-O2", "-fopenmp", "cc_test.c", "cc.o", "-o", "test", "-lm"],
        "running it": ["./test"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "terms.csv").write_text(table(300))
        for name, command in steps.items():
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
