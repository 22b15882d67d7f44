"""Times what `accelerate` adds to a call that stays with its library.

    python benchmarks/switch_overhead.py

Each round times a call outside the switch and inside it. The median difference counts.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median
from timeit import repeat

import numpy as np

import einsmith as es

ROUNDS, CALLS = 100, 200


def microseconds(call: Callable[[], object]) -> float:
    return 1e6 * min(repeat(call, number=CALLS, repeat=3)) / CALLS


def compare(name: str, call: Callable[[], object]) -> None:
    alone, added = [], []
    for _ in range(ROUNDS):
        alone.append(microseconds(call))
        with es.accelerate():
            added.append(microseconds(call) - alone[-1])
    print(f"{name:<28} {median(alone):8.2f} {median(added):8.2f}")


if __name__ == "__main__":
    print("Call                         Alone µs Added µs")
    tiny, short = np.ones((3, 3)), np.ones((40, 40))
    compare("numpy.einsum, 3 x 3", partial(np.einsum, "ij,jk", tiny, tiny))
    compare("numpy.einsum, 40 x 40", partial(np.einsum, "ij,ij", short, short))
    compare("numpy.tensordot, 3 x 3", partial(np.tensordot, tiny, tiny, 1))
    compare("numpy.tensordot, 40 x 40", partial(np.tensordot, short, short, 1))
    if find_spec("torch"):
        import torch

        compare("torch.einsum, 4 x 4", partial(torch.einsum, "ij,jk", *torch.ones(2, 4, 4)))
        compare("torch.conv2d, 2 x 2", partial(torch.conv2d, *torch.ones(2, 1, 1, 2, 2)))
