"""Times einsmith inside `jax.jit`, beside JAX's own functions. Run it with no arguments."""

from functools import partial
from timeit import repeat

import jax
import jax.numpy as jnp

import einsmith as es


def jax_conv(x, w):
    return jax.lax.conv(x, w, (1, 1), "SAME")


def gradients_of(function):
    return jax.grad(lambda *given: (function(*given) ** 2).sum(), (0, 1))


def einsums(text):
    return partial(es.einsum, text), partial(jnp.einsum, text)


CONVS = partial(es.conv, padding="same"), jax_conv
LAYER = [(8, 32, 32, 32), (64, 32, 3, 3)]
CASES = {
    "3 x 3 matrices": (einsums("ij,jk->ik"), [(3, 3)] * 2),
    "1,024 x 1,024 matrices": (einsums("ij,jk->ik"), [(1024, 1024)] * 2),
    "aebf,dfce->abcd, extents of 24": (einsums("aebf,dfce->abcd"), [(24,) * 4] * 2),
    "its gradients": (map(gradients_of, einsums("aebf,dfce->abcd")), [(24,) * 4] * 2),
    "a 3 x 3 layer": (CONVS, LAYER),
    "the layer's gradients": (map(gradients_of, CONVS), LAYER),
}


def seconds(function, operands):
    compiled = jax.jit(function).lower(*operands).compile()
    return min(repeat(lambda: jax.block_until_ready(compiled(*operands)), number=1, repeat=30))


if __name__ == "__main__":
    for name, (functions, shapes) in CASES.items():
        ours, theirs = (seconds(x, list(map(jnp.ones, shapes))) for x in functions)
        print(f"{name:32} {ours * 1e6:9.1f} us, JAX {theirs * 1e6:9.1f} us: {theirs / ours:.2f}x")
