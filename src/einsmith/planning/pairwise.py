"""Breaks a product of many tensors into statements of one or two factors."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

from einsmith.ir import Access, Affine, Sizes, Statement, Term
from einsmith.ir.dtypes import DType
from einsmith.ir.layouts import Strides
from einsmith.planning.order import IndexSet, Network, Strategy, find_path
from einsmith.planning.ordering.trees import Path
from einsmith.planning.view import index_strides

Order = tuple[str, ...]  # It lists a tensor's indices, slowest first.


def plan_path(statement: Statement, sizes: Sizes, strategy: Strategy) -> tuple[Network, Path]:
    """Returns the path, and the network of operands once each has summed what it alone has."""
    own = [frozenset(factor.indices) for factor in statement.terms[0].factors]
    output = frozenset(statement.output.indices)
    whole = Network(own, output)
    shared = [whole.wanted_beyond([at]) for at in range(len(own))]
    return Network(shared, output), find_path(shared, output, sizes, strategy)


def split_into_pairs(
    statement: Statement,
    sizes: Sizes,
    strides: Mapping[str, Strides],
    strategy: Strategy,
    declare: Callable[[Order], Access],
) -> list[Statement]:
    """`declare` makes an intermediate whose indices nest in that order, which suits its reader."""
    factors, output = statement.terms[0].factors, statement.output
    if strategy.steps is None and is_one_step(statement):
        return [statement]
    network, path = plan_path(statement, sizes, strategy)
    if not path:
        return [statement]
    for pair in path:
        network.join(*pair)

    # An operand that first sums its own indices keeps its order, so that the sum streams.
    orders: dict[int, Order] = {
        at: _memory_order(factor, strides[factor.tensor], network.tensors[at])
        for at, factor in enumerate(factors)
    }
    last = len(network.tensors) - 1
    orders[last] = _memory_order(output, strides[output.tensor], network.tensors[last])
    for result, pair in reversed(list(enumerate(path, len(factors)))):
        for member, partner in (pair, pair[::-1]):
            if member not in orders:
                beside = orders.get(partner) or sorted(network.tensors[partner])
                orders[member] = _order_for_reader(network.tensors[member], beside, orders[result])

    statements: list[Statement] = []

    def write(number: int, operands: Sequence[Access]) -> Access:
        target = output if number == last else declare(orders[number])
        statements.append(Statement(target, (Term(tuple(operands)),)))
        return target

    accesses = dict(enumerate(factors))
    for result, pair in enumerate(path, len(factors)):
        for member in pair:
            if len(accesses[member].indices) > len(network.tensors[member]):
                accesses[member] = write(member, [accesses[member]])
        accesses[result] = write(result, [accesses.pop(member) for member in pair])
    return statements


def numbered(prefix: str, dtype: DType) -> Callable[[Order], Access]:
    """Returns a `declare` for a caller that keeps no layouts."""
    numbers = count()
    return lambda order: Access(f"{prefix}{next(numbers)}", tuple(map(Affine.of, order)), dtype)


def is_one_step(statement: Statement) -> bool:
    factors = statement.terms[0].factors
    if len(factors) != 2:
        return len(factors) == 1
    one_sided = set(factors[0].indices).symmetric_difference(factors[1].indices)
    return one_sided.issubset(statement.output.indices)


def _memory_order(access: Access, strides: Strides, kept: IndexSet) -> Order:
    by_index = index_strides(access, strides)
    return tuple(sorted(kept, key=lambda index: (-abs(by_index[index]), index)))


def _order_for_reader(indices: IndexSet, partner: Sequence[str], result: Order) -> Order:
    """Makes a tensor a stack of plain matrices whose axes merge with its neighbours' axes."""
    batch = [index for index in result if index in indices and index in partner]
    free = [index for index in result if index in indices and index not in partner]
    summed = [index for index in partner if index in indices and index not in result]
    if result and result[-1] in batch:
        return (*free, *summed, *batch)
    if result and result[-1] in free:
        return (*batch, *summed, *free)
    return (*batch, *free, *summed)
