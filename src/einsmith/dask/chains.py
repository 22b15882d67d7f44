"""Shares among tasks the products that add up to one chunk of a result.

A *link* is a task. It copies the total so far, and adds some products to the copy. A *chain* of
links therefore holds two totals at most, but runs in sequence. Chains run side by side, and a tree
adds their totals.

Only sizes decide all this, never the workers, so that any scheduler adds in the same order.
"""

from typing import NamedTuple

from einsmith.dask.grids import even_parts
from einsmith.integers import ceil_div

_ENOUGH_CHAINS = 32
_SMALL_TASK_BYTES = 4 << 20  # Reading less takes no longer than scheduling the task.
_LARGE_TASK_BYTES = 64 << 20
_CALL_BYTES = 32 << 10  # A core reads this much in the time that it takes to start a product.
_ARITHMETIC_PER_READ = 20  # A core multiplies this many elements while it reads one from memory.
_MOST_ADDED = 32

# These three are multiples of a total's size.
_LINK_READS = 4  # This repays the link's copy of the total.
_CHAIN_READS = 16  # This bounds the operands that pile up in front of a chain.
_LEAST_CHAIN_WORK = 8  # This repays adding the chain's total to the others.


class Sharing(NamedTuple):
    chains: list[list[int]]  # Each link is given as its number of products.
    added_at_once: int


def share_out(
    products: int, results: int, read_bytes: int, total_bytes: int, multiplied_bytes: int
) -> Sharing:
    """Chooses the chains for `results` chunks of `products` each. The bytes are one product's."""
    read_bytes += _CALL_BYTES
    link_bytes = min(max(_LINK_READS * total_bytes, _SMALL_TASK_BYTES), _LARGE_TASK_BYTES)
    link = max(1, link_bytes // read_bytes)

    longest = max(link, _CHAIN_READS * total_bytes // read_bytes)
    work = read_bytes + multiplied_bytes // _ARITHMETIC_PER_READ
    shortest = ceil_div(_LEAST_CHAIN_WORK * total_bytes, work)
    chain = min(longest, max(shortest, products * results // _ENOUGH_CHAINS))
    return Sharing(
        [even_parts(length, link) for length in even_parts(products, chain)],
        min(max(2, _SMALL_TASK_BYTES // total_bytes), _MOST_ADDED),
    )
