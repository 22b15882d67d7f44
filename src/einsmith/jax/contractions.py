"""`einsum` and `contract` on tracers, as the primitive `einsmith_contract`."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from einsmith.frontends.equation import Equation, bind
from einsmith.frontends.subscripts import Labels, Subscripts, parse
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import as_dtype, can_cast, name_of, summed_in
from einsmith.ir.layouts import Layout, Layouts
from einsmith.ir.semirings import Semiring
from einsmith.jax.custom_calls import lower_on_cpus
from einsmith.jax.varying import as_operands, result_type
from einsmith.planning.order import AUTOMATIC
from einsmith.planning.pairwise import plan_path
from einsmith.planning.target import Policy
from einsmith.runtime import contractions, orders
from einsmith.runtime.options import Options
from einsmith.runtime.promotion import check_casting, resolve_types

_contract = Primitive("einsmith_contract")


class _Product(NamedTuple):
    """No operand repeats a label, or is broadcast along one."""

    inputs: tuple[Labels, ...]
    output: Labels
    dtype: str
    policy: Policy
    semiring: Semiring | None

    def __call__(self, *operands: Any) -> Any:
        return _contract.bind(*operands, product=self)

    def bound(self, operands: Sequence[Any]) -> Equation:
        return bind(Subscripts(self.inputs, self.output), [x.shape for x in operands])


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    check_casting(options.casting)
    orders.check_order(options.order)
    if options.out is not None:
        raise TypeError("out cannot be written under a JAX transformation; use the result")
    options.check_beta()
    operands = as_operands(given)
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    equation = bind(parsed, [x.shape for x in operands])
    dtypes = tuple([as_dtype(x.dtype) for x in operands])
    requested = () if options.dtype is None else (as_dtype(options.dtype),)
    common = resolve_types(dtypes, requested, (), options.casting, options.scale_types).common
    options.check_type(common)
    dtype = jax.dtypes.canonicalize_dtype(name_of(common))

    inputs = []
    for at, (labels, x) in enumerate(zip(equation.inputs, operands, strict=True)):
        x = x if can_cast(dtypes[at], as_dtype(dtype), "safe") else x.astype(dtype)
        x = x.conj() if options.conjugates and options.conjugates[at] else x
        operands[at], distinct = _without_repeats(x, labels)
        inputs.append(distinct)
    output = tuple([x for x in equation.output if equation.sizes[x] != 1])
    alpha = options.scales.alpha
    own = as_dtype(dtype) if alpha == 1 else summed_in(as_dtype(dtype))
    product = _Product(tuple(inputs), output, name_of(own), options.policy, options.semiring)
    result = product(*operands).reshape(equation.output_shape)
    return result if alpha == 1 else (alpha * result).astype(dtype)


def _without_repeats(x: Any, labels: Labels) -> tuple[Any, Labels]:
    """Drops the axes of extent 1, and takes any diagonal."""
    own = [label for label, extent in zip(labels, x.shape, strict=True) if extent != 1]
    x, distinct = x.squeeze(), tuple(dict.fromkeys(own))
    if len(distinct) < len(own):
        extents = [x.shape[own.index(label)] for label in distinct]
        places = jnp.indices(extents, sparse=True)
        x = x[tuple([places[distinct.index(label)] for label in own])]
    return x, distinct


def _run(*operands: Any, product: _Product) -> Any:
    options = Options(dtype=product.dtype, policy=product.policy, semiring=product.semiring)
    given = list(map(jnp.asarray, operands))
    return contractions.contract(Subscripts(product.inputs, product.output), given, options)


def _result_type(*operands: Any, product: _Product) -> Any:
    return result_type(operands[0], product.bound(operands).output_shape, jnp.dtype(product.dtype))


def _described(layouts: list[Layout], product: _Product) -> tuple[Workload, Layouts, Policy]:
    dtypes, result = [x.dtype for x in layouts], as_dtype(product.dtype)
    workload = product.bound(layouts).workload(
        dtypes, [False] * len(dtypes), result, product.semiring
    )
    return workload, dict(zip(workload.inputs, layouts, strict=True)), product.policy


def _in_pairs(product: _Product, operands: Sequence[Any]) -> Any:
    """Multiplies a pair at a time, so that the gradients share the intermediates."""
    equation, wide = product.bound(operands), summed_in(as_dtype(product.dtype))
    statement = equation.statement([wide] * len(operands), [False] * len(operands), wide)
    network, path = plan_path(statement, equation.sizes, product.policy.strategy)
    nodes, labels = list(operands), list(product.inputs)
    step = product._replace(policy=product.policy._replace(strategy=AUTOMATIC))
    for left, (a, b) in enumerate(path, 1 - len(path)):
        kept = tuple(sorted(network.tensors[network.join(a, b)]))
        own = step._replace(output=kept, dtype=name_of(wide)) if left else step
        nodes.append(own._replace(inputs=(labels[a], labels[b]))(nodes[a], nodes[b]))
        labels.append(kept)
    return nodes[-1]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: _Product) -> Any:
    if product.semiring:
        raise TypeError("JAX cannot differentiate a product in a semiring")
    moving = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]

    def with_those(values: Sequence[Any], places: Sequence[int]) -> list[Any]:
        changed = dict(zip(places, values, strict=True))
        return [changed.get(at, x) for at, x in enumerate(primals)]

    if len(primals) > 2:
        return jax.jvp(
            lambda *values: _in_pairs(product, with_those(values, moving)),
            [primals[at] for at in moving],
            [tangents[at] for at in moving],
        )
    terms = [product(*with_those([tangents[at]], [at])) for at in moving]
    return product(*primals), reduce(add, terms)


def _transposed(cotangent: Any, *operands: Any, product: _Product) -> list[Any]:
    at = next(at for at, x in enumerate(operands) if ad.is_undefined_primal(x))
    wanted, labels = operands[at].aval, product.inputs[at]
    others, sources = (x[:at] + x[at + 1 :] for x in (operands, product.inputs))
    present = tuple([x for x in labels if any(x in y for y in (product.output, *sources))])
    policy = product.policy._replace(strategy=AUTOMATIC)
    back = product._replace(inputs=(product.output, *sources), output=present, policy=policy)
    gradient = back(ad.instantiate_zeros(cotangent), *others)
    gradient = gradient if jnp.iscomplexobj(wanted) else gradient.real
    axes = [labels.index(x) for x in present]
    gradient = jax.lax.broadcast_in_dim(gradient.astype(wanted.dtype), wanted.shape, axes)
    return [gradient if place == at else None for place in range(len(operands))]


def _mapped(operands: Sequence[Any], axes: Sequence[Any], *, product: _Product) -> tuple[Any, int]:
    # The new label is longer than any other.
    label = max((x for labels in product.inputs for x in labels), key=len, default="") + "'"
    inputs = [
        labels if axis is None else (*labels[:axis], label, *labels[axis:])
        for labels, axis in zip(product.inputs, axes, strict=True)
    ]
    return product._replace(inputs=tuple(inputs), output=(label, *product.output))(*operands), 0


_contract.def_impl(_run)
_contract.def_abstract_eval(_result_type)
lower_on_cpus(_contract, _described)
ad.primitive_jvps[_contract] = _jvp
ad.primitive_transposes[_contract] = _transposed
batching.primitive_batchers[_contract] = _mapped
