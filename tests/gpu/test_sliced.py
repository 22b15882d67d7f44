"""A plan's loops and buffers on a GPU."""

import numpy as np
from arrays import upload
from numpy.testing import assert_array_equal

import einsmith as es


def test_a_limit_on_intermediates_changes_no_result():
    a, b, c = np.random.default_rng(0).integers(-2, 3, (3, 21, 21)).astype(np.float32)
    out, operands = upload(c), map(upload, (a, b, c))
    es.contract("ij,jk,kl->il", *operands, alpha=2, beta=-1, out=out, optimize=("greedy", 110))
    assert_array_equal(out.get(), 2 * a @ b @ c - c)
