"""Fits a Tucker decomposition with TensorLy."""

import numpy as np
from tensorly.decomposition import tucker

tensor = np.random.default_rng(0).random((192, 192, 192))
_, errors = tucker(
    tensor,
    [16, 16, 16],
    n_iter_max=40,
    init="random",
    random_state=0,
    tol=1e-14,
    return_errors=True,
)
print(f"{errors[-1]:.8f}")
