"""The default order of multiplication, against orders known to be good."""

import itertools
import os
import random
import subprocess
import sys
from collections import Counter
from functools import cache
from math import prod

import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose

import einsmith as es


def arguments(inputs, output, sizes, make=lambda shape: np.broadcast_to(0.0, shape)):
    operands = [make([sizes[index] for index in tensor]) for tensor in inputs]
    return [*itertools.chain(*zip(operands, inputs, strict=True)), output]


def default_path(inputs, output, sizes):
    return es.einsum_path(*arguments(inputs, output, sizes))[0][1:]


def measure(inputs, output, sizes, path=None):
    """Returns a path's multiply-adds and the sizes of its products."""
    live, work, products = [set(tensor) for tensor in inputs], 0, []
    uses = Counter(index for tensor in (*inputs, output) for index in tensor)
    for step in path or default_path(inputs, output, sizes):
        first, second = (live.pop(at) for at in sorted(step, reverse=True))
        uses.subtract(first & second)
        live.append({index for index in first | second if uses[index] > 1})
        work += prod(sizes[index] for index in first | second)
        products.append(prod(sizes[index] for index in live[-1]))
    assert live == [set(output)]
    return work, products


def cost(*network):
    work, products = measure(*network)
    return work + 32 * sum(products)


def as_listed(inputs):
    """The path that absorbs each operand in turn."""
    return [(0, 1), *((0, last) for last in range(len(inputs) - 2, 0, -1))]


def lattice(shape, extent):
    """`extent` takes an edge's axis and its first end."""
    inputs, sizes = {site: [] for site in np.ndindex(shape)}, []
    for site, axis in itertools.product(inputs, range(len(shape))):
        if (other := (*site[:axis], site[axis] + 1, *site[axis + 1 :])) in inputs:
            inputs[site].append(len(sizes))
            inputs[other].append(len(sizes))
            sizes.append(extent(axis, site))
    return list(inputs.values()), [], sizes


def sandwich(sites, state, operator, physical=2):
    bonds = (state, operator, state)
    return lattice((sites, 3), lambda axis, site: physical if axis else bonds[site[1]])


def shuffled(inputs, output, sizes, seed):
    rng = random.Random(seed)
    labels = rng.sample(range(len(sizes)), len(sizes))
    *inputs, output = (
        [labels[x] for x in own] for own in (*rng.sample(inputs, len(inputs)), output)
    )
    return inputs, output, dict(zip(labels, sizes, strict=True))


def random_network(rng, count, extents):
    """It has hyper-indices and open ones, and may be in several parts."""
    inputs, output, sizes = [[] for _ in range(count)], [], []
    while len(sizes) < 1.5 * count or not all(inputs):
        holders = rng.sample(inputs, rng.choice([1, 2, 2, 2, 2, 2, 2, 3]))
        if len(holders) == 1 and len(output) == 3:
            continue
        for own in holders + [output] * (len(holders) == 1 or rng.random() < 0.05):
            own.append(len(sizes))
        sizes.append(rng.choice(extents))
    return inputs, output, sizes


def least_cost(inputs, output, sizes):
    """Tries every way to part every set of operands."""

    @cache
    def kept(members):
        outside = set(output).union(*(x for at, x in enumerate(inputs) if at not in members))
        return outside & {index for at in members for index in inputs[at]}

    @cache
    def least(members):
        if len(members) == 1:
            return 0
        parts = (
            frozenset(part)
            for count in range(1, len(members) // 2 + 1)
            for part in itertools.combinations(members, count)
        )
        return 32 * prod(sizes[index] for index in kept(members)) + min(
            least(x) + least(members - x) + prod(sizes[i] for i in kept(x) | kept(members - x))
            for x in parts
        )

    return least(frozenset(range(len(inputs))))


@pytest.mark.parametrize("listing", ["by site", "by layer", *range(6)])
def test_an_operator_between_two_states_is_swept(listing):
    inputs, output, sizes = network = sandwich(30, 32, 5)
    swept, products = measure(*network, as_listed(inputs))
    if listing == "by layer":
        network = inputs[::3] + inputs[1::3] + inputs[2::3], output, sizes
    elif listing != "by site":
        network = shuffled(*network, listing)
    work, own_products = measure(*network)
    assert work <= 1.5 * swept
    assert max(own_products) <= 4 * max(products)


def test_an_operator_between_two_states_has_the_right_value():
    inputs, output, sizes = sandwich(30, 32, 5)
    rng = np.random.default_rng(0)
    given = arguments(inputs[::3] + inputs[1::3] + inputs[2::3], output, sizes, rng.random)
    assert_allclose(es.einsum(*given), opt_einsum.contract(*given, optimize=by_layers(30)))


def by_layers(sites):
    """The sweep, where one whole layer is listed after another."""
    live, path = list(range(3 * sites)), []
    front, *rest = (layer * sites + site for site in range(sites) for layer in range(3))
    for operand in rest:
        path.append((live.index(front), live.index(operand)))
        live = [x for x in live if x not in (front, operand)] + [front := -1]
    return path


def test_seven_matrices_with_unlike_extents():
    inputs = [
        ["abmnxy".index(x) for x in own] for own in ("ax", "mx", "xy", "by", "ny", "na", "mb")
    ]
    network = inputs, [], [120, 120, 24, 24, 900, 900]
    assert cost(*network) == least_cost(*network)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_networks_are_near_their_optimum(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        network = random_network(rng, rng.randint(3, 10), [2, 3, 7, 12, 30])
        if max(measure(*network)[1]) < 2**27:
            # An order that takes under a tenth of a millisecond is not worth improving.
            assert cost(*network) <= max(2 * least_cost(*network), 2e6), seed


@pytest.mark.parametrize(("shape", "bond"), [((20, 6), 6), ((12, 12), 3), ((8, 3, 3), 3)])
def test_a_shuffled_lattice_is_as_cheap_as_its_sweep(shape, bond):
    network = lattice(shape, lambda *_: bond)
    assert cost(*shuffled(*network, 0)) <= 1.5 * cost(*network, as_listed(network[0]))


def test_a_ring_of_hyper_indices_is_as_cheap_as_its_sweep():
    inputs = [[at, (at + 1) % 60, (at + 4) % 60] for at in range(60)]
    network = inputs, [0], [5] * 60
    assert cost(*shuffled(*network, 0)) <= 1.5 * cost(*network, as_listed(inputs))


def test_a_batch_index_does_not_hide_the_sweep():
    inputs, _, sizes = sandwich(30, 32, 5)
    network = [[*own, len(sizes)] for own in inputs], [len(sizes)], [*sizes, 3]
    assert cost(*shuffled(*network, 0)) <= 1.5 * cost(*network, as_listed(inputs))


def test_a_huge_intermediate_is_avoided_at_some_cost_in_work():
    """The other order saves a quarter of the work, but holds 2**32 elements."""
    a, b, c, d = 2**16, 2**13, 2**16, 2**14
    network = [[0, 1], [1, 2], [2, 3], [3, 0]], [], [a, b, c, d]
    assert max(measure(*network)[1]) == b * d


@pytest.mark.parametrize("sites", [200, pytest.param(3333, marks=pytest.mark.slow)])
def test_a_long_sandwich(sites):
    network = sandwich(sites, 24, 5)
    assert cost(*shuffled(*network, 0)) <= 1.5 * cost(*network, as_listed(network[0]))


def test_a_network_that_no_order_can_contract_is_refused():
    network = lattice((5, 5), lambda *_: 2000)
    with pytest.raises(MemoryError):
        es.einsum(*arguments(*network))


def test_the_order_is_the_same_in_every_process():
    script = "from test_default_order import *; print(default_path(*lattice((7, 7), lambda *_: 5)))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
    )
    assert printed.strip() == str(default_path(*lattice((7, 7), lambda *_: 5)))
