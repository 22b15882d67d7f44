"""The worst case: short contractions whose shapes come only a few times each."""

import numpy as np

random, total = np.random.default_rng(0), 0.0
for _ in range(2500):
    i, j, k, n = random.integers(20, 60, 4)
    a, b = np.ones((i, k, j)), np.ones((k, n))
    for _ in range(random.integers(1, 12)):
        total += np.tensordot(a, b, (1, 0))[0, 0, 0]
print(total)
