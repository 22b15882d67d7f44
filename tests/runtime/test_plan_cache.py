"""The cache keeps plans, and nothing of the calls that made them."""

import gc
import weakref

import numpy as np

import einsmith as es


def test_no_array_and_no_kernel_outlives_its_owner():
    a, out, w = np.ones((70, 70)), np.ones((70, 70)), np.ones((70, 70))
    kernel = es.compile(
        "y[i,j] += sum(a[i,k] * w[k,j])", dict.fromkeys("ijk", 70), constants={"w": w}
    )
    kernel(a=a, y=out), kernel(a=out, y=out), kernel(a=a.astype(">f8"), y=out)
    es.contract("ik,kj", a, w, out=out, beta=2), es.contract("ik,kj", a, out, out=out)
    es.einsum("ij->ji", a), es.einsum("ik,kj", a, w), es.conv(a[None], w[None])
    references = [weakref.ref(x) for x in (a, out, w, kernel)]
    del a, out, w, kernel
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 4
