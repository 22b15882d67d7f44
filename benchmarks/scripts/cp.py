"""Fits a CP decomposition with TensorLy."""

import numpy as np
from tensorly.decomposition import parafac

tensor = np.random.default_rng(0).random((256, 160, 200))
_, errors = parafac(
    tensor, 16, n_iter_max=50, init="random", random_state=0, tol=1e-14, return_errors=True
)
print(f"{errors[-1]:.8f}")
