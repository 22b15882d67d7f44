"""Helpers that most tests share: seeds, random operands, a reference, and ways to run einsmith."""

import io
import math
import os
import string
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

# Checks that are calls, not inline code, compile four times as fast. Clang ignores the parameter.
ADDRESS_SANITIZER = [
    "-fsanitize=address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-Wno-unused-command-line-argument",
]
NO_COMPILER = "no-such-compiler"
FLOATS = ["float32", "float64", "complex64", "complex128"]
EXTENTS = [2, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 24, 33, 64, 70, 129, 300, 1100]
# Which of A, B and the result have an index.
PAIR_ROLES = [(0, 1), (0, 2), (1, 2)] * 2 + [(0, 1, 2)]


def seeds(quick, exhaustive):
    """Parametrises `seed`; those beyond the quick ones are marked slow."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, exhaustive)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def small_integers(rng, shape, dtype):
    """Sums of their products are exact in every type, so results can be compared exactly."""
    values = rng.integers(-2, 3, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values).astype(dtype)


def with_random_strides(rng, array, gap=99):
    """Returns the same values, as a permuted, stepped or reversed view of a buffer of `gap`."""
    nesting = rng.permutation(array.ndim)
    steps = [int(rng.choice([1, 1, 1, 1, 2, -1])) for _ in nesting]
    padded = [array.shape[axis] * abs(step) for axis, step in zip(nesting, steps, strict=True)]
    buffer = np.full(padded, gap).astype(array.dtype)
    view = buffer[(*(slice(None, None, step) for step in steps), ...)].transpose(
        np.argsort(nesting)
    )
    view[...] = array
    return view


def random_pair(rng, most_work=400_000, roles=PAIR_ROLES):
    """Returns the subscripts of two operands, and each operand's shape."""
    while True:
        labels = string.ascii_lowercase[: rng.integers(1, 8)]
        sizes = {label: int(rng.choice(EXTENTS)) for label in labels}
        if math.prod(sizes.values()) <= most_work:
            break
    tensors = [[], [], []]
    for label in labels:
        for tensor in roles[rng.integers(len(roles))]:
            tensors[tensor].append(label)
    a, b, c = ("".join(rng.permutation(tensor)) for tensor in tensors)
    return f"{a},{b}->{c}", [tuple(sizes[label] for label in x) for x in (a, b)]


def reference(subscripts, *operands):
    """Runs NumPy's plain loop, in the widest type."""
    wide = complex if any(np.iscomplexobj(x) for x in operands) else float
    return np.einsum(subscripts, *(np.asarray(x).astype(wide) for x in operands))


def run_python(code, timeout=120, **variables):
    """Runs a script in a new process; a variable set to None is removed."""
    if variables.get("EINSMITH_CC") == NO_COMPILER:  # Kernels must not come from the suite's cache.
        variables.setdefault("EINSMITH_CACHE_DIR", os.devnull)
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


def shared_file(name):
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference material {name} is not beside this checkout")
    return path


def invoke(*arguments, status=0):
    """Runs the command in this process, which spares its start."""
    from einsmith.cli.main import main

    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["einsmith", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    stdout, stderr = (stream.buffer.getvalue().decode() for stream in (out, errors))
    assert ending.value.code == status, stderr
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def page_text(page):
    """Returns the tags of an HTML page, and its text as a reader sees it."""
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page)
    return tags, "\n".join(texts)
