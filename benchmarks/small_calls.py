"""Times passes over many distinct small products, beside NumPy, as a tensor network sends them.

python benchmarks/small_calls.py [--seed N] [--shapes N] [--multiplications N]
"""

import secrets
from math import prod
from time import thread_time

import numpy as np
import typer
from threadpoolctl import threadpool_limits

import einsmith as es

TYPES = ("float32", "float64", "complex64", "complex128")
PAIRED = [(0, 1), (0, 2), (1, 2)]  # These say which of A, B and the result have an index.
CHUNK = 50  # The two libraries take turns after so many calls, so that noise meets both.


def random_product(rng, form, most):
    """Returns each tensor's labels, and their extents. Operands have ranks of 1 to 5."""
    if form == "matrices":
        return [[0, 1], [1, 2], [0, 2]], rng.integers(1, 32, 3).tolist()
    roles = PAIRED if form == "tensordot" else [*PAIRED * 3, (0, 1, 2)]
    while True:
        sizes = np.exp(rng.uniform(np.log(2), np.log(32), rng.integers(1, 8))).astype(int).tolist()
        owners = [roles[rng.integers(len(roles))] for _ in sizes]
        labels = [
            [x for x in rng.permutation(len(sizes)).tolist() if at in owners[x]] for at in range(3)
        ]
        if prod(sizes) <= most and all(1 <= len(x) <= 5 for x in labels[:2]):
            return labels, sizes


def random_view(rng, memory, shape):
    """A third of the operands are transposed, and a sixth are slices."""
    kind, order = rng.integers(6), rng.permutation(len(shape))
    if kind < 2:
        return memory[: prod(shape)].reshape(np.take(shape, order)).transpose(np.argsort(order))
    wider = [*shape[:-1], shape[-1] + (kind == 2)]
    return memory[: prod(wider)].reshape(wider)[..., : shape[-1]]


def calls_of(rng, form, count, most):
    memories = {x: rng.random((2, 2 * max(most, 1000))).astype(x) for x in TYPES}
    calls = {}
    while len(calls) < count:
        (x, y, z), sizes = random_product(rng, form, most)
        memory = memories[TYPES[rng.integers(len(TYPES))]]
        a, b = (random_view(rng, memory[at], [sizes[i] for i in w]) for at, w in enumerate((x, y)))
        text = "{},{}->{}".format(*("".join(chr(97 + i) for i in w) for w in (x, y, z)))
        axes = [x.index(i) for i in x if i in y], [y.index(i) for i in x if i in y]
        spelled = {"sublists": (a, x, b, y, z), "tensordot": (a, b, axes)}
        calls[text, a.shape, b.shape] = spelled.get(form, (text, a, b))
    return list(calls.values())


def one_pass(functions, calls):
    """Returns each function's microseconds for a call."""
    seconds = [0.0] * len(functions)
    for number, start in enumerate(range(0, len(calls), CHUNK)):
        for at in (0, 1) if number % 2 else (1, 0):
            function, before = functions[at], thread_time()
            for arguments in calls[start : start + CHUNK]:
                function(*arguments)
            seconds[at] += thread_time() - before
    return np.array(seconds) * 1e6 / len(calls)


def main(seed: int = secrets.randbelow(10_000), shapes: int = 10_000, multiplications: int = 2**15):
    """No call has more than so many multiplications."""
    rng = np.random.default_rng(seed)
    print(f"Seed {seed}. Microseconds for a call on one thread: ours, NumPy's, the ratio.")
    for dtype in TYPES:  # A kernel is compiled once for a machine, which is not timed.
        es.einsum("ij,jk", *np.ones((2, 9, 9), dtype))
    for form in ("matrices", "strings", "sublists", "tensordot"):
        calls = calls_of(rng, form, shapes, multiplications)
        name = "tensordot" if form == "tensordot" else "einsum"
        with threadpool_limits(1):
            first, *later = (
                one_pass([getattr(x, name) for x in (es, np)], calls) for _ in range(4)
            )
        passes = {"first pass": first, "later": np.min(later, axis=0)}
        cells = [
            f"{x} {ours:6.1f} {numpy:6.1f} {ours / numpy:5.2f}"
            for x, (ours, numpy) in passes.items()
        ]
        print(f"{form:10}", "    ".join(cells), flush=True)


if __name__ == "__main__":
    typer.run(main)
