"""A plain NumPy script, which projects a tensor onto three bases.

python examples/tucker_core.py
einsmith accelerate examples/tucker_core.py
"""

from time import perf_counter

import numpy as np

random = np.random.default_rng(0)
tensor, basis = random.random((200, 200, 200)), random.random((200, 24))

start = perf_counter()
for _ in range(20):
    core = np.einsum("ijk,ia->ajk", tensor, basis)
    core = np.einsum("ajk,jb->abk", core, basis)
    core = np.einsum("abk,kc->abc", core, basis)
print(f"The core's norm is {np.linalg.norm(core):.6g}. It took {perf_counter() - start:.2f} s.")
