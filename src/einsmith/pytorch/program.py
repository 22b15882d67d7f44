"""The operator `einsmith::program`, which runs index notation.

Its derivatives and its batched form are other programs. Its rules take the tensors one by one,
after the operation and the sizes.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from einsmith.frontends.derivatives import Derivative, differentiate
from einsmith.frontends.programs import CheckedProgram
from einsmith.frontends.writing import with_index, written
from einsmith.ir import Sizes
from einsmith.ir.dtypes import DType, as_dtype, name_of
from einsmith.ir.layouts import Layout
from einsmith.planning.costs import multiplications_in
from einsmith.planning.target import ALWAYS_KERNELS
from einsmith.pytorch.operations import NotationOperation
from einsmith.pytorch.registration import check_one_device, primals, register
from einsmith.pytorch.tensors import as_tensor, check_unrecorded, example_layout, example_of
from einsmith.runtime import plan_cache
from einsmith.runtime.programs import Bind, Binding, run_program
from einsmith.runtime.tensors import torch_dtype


def run(
    request: Hashable,
    program: CheckedProgram,
    given: Mapping[str, Any],
    bind: Bind,
    usual: Sizes,
    dtype: DType,
) -> tuple[Any, ...]:
    """Stands for a kernel's call. `given` has the inputs that are present, and then any `out`."""
    tensors = {name: as_tensor(x, name) for name, x in given.items()}
    layouts = list(map(example_layout, tensors.values()))
    if (operation := plan_cache.entries.get(key := (run, request, *layouts))) is None:
        workload, _, policy, *_ = bind(layouts)
        operation = NotationOperation(
            program.notation.text,
            name_of(dtype),
            tuple(name for name in given if name in program.inputs),
            tuple(dict.fromkeys([*program.outputs, *workload.changed])),
            tuple(usual),
            (),
            policy.precision,
            policy.fixes_shape,
        )
        plan_cache.remember(key, operation, 0)
    own = {}
    for name, tensor in tensors.items():
        if name not in operation.inputs:
            check_unrecorded(given[name], list(tensors.values()))
        elif name not in operation.outputs:
            # The gradient of a narrower input comes back through its conversion.
            own[name] = tensor.to(torch_dtype(dtype)) if name not in program.tables else tensor
        elif tensor is given[name]:
            own[name] = tensor.clone()  # The backward pass may need its old values.
        else:
            raise TypeError(f"{name} is added to, so beside these tensors it must be one too")
    shapes = {name: x.shape for name, x in own.items()}
    sizes = usual if operation.fixes_shape else program.sizes_from(shapes, usual)
    results = apply(operation, sizes, own)
    results |= {name: x.copy_(results[name]) for name, x in tensors.items() if name in results}
    return tuple([results[name] for name in program.outputs])


def apply(
    operation: NotationOperation, sizes: Mapping[str, Any], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    own = [sizes[index] for index in operation.indices]
    results = _operator(operation.as_json, own, *[tensors[name] for name in operation.inputs])
    return dict(zip(operation.outputs, results, strict=True))


class _Call(NamedTuple):
    """All that a call is but for its tensors' values. Sizes and extents may be symbols."""

    operation: NotationOperation
    sizes: dict[str, Any]
    shapes: dict[str, Sequence[Any]]

    @staticmethod
    def of(text: str, sizes: Sequence[Any], tensors: Sequence[Any]) -> "_Call":
        operation = NotationOperation.from_json(text)
        named = dict(zip(operation.indices, sizes, strict=True))
        shapes = {name: x.shape for name, x in zip(operation.inputs, tensors, strict=True)}
        for target, accumulates, _ in operation.program.notation.assignments:
            if not accumulates:
                shapes[target.tensor] = [named[x.terms[0][0]] for x in target.subscripts]
        return _Call(operation, named, shapes)

    def reversed(
        self, outputs: Collection[str], inputs: Collection[str]
    ) -> tuple["_Call", Derivative]:
        """Returns the call that takes those outputs' gradients and gives those inputs'."""
        operation, derivative = _reversed(self.operation, tuple(outputs), tuple(inputs))
        extents = {x: self.shapes[name][axis] for x, (name, axis) in derivative.extents.items()}
        named = (*derivative.seeds.items(), *derivative.gradients.items())
        shapes = {new: self.shapes[old] for old, new in named}
        return _Call(operation, self.sizes | extents, self.shapes | shapes), derivative


@lru_cache(maxsize=256)
def _reversed(
    operation: NotationOperation, outputs: tuple[str, ...], inputs: tuple[str, ...]
) -> tuple[NotationOperation, Derivative]:
    derivative = differentiate(operation.program, outputs, inputs, operation.names())
    backward = replace(
        operation,
        text=derivative.text,
        outputs=tuple(derivative.gradients.values()),
        indices=(*operation.indices, *derivative.extents),
        shifted=tuple(sorted(derivative.shifted)),
    )
    present = (*operation.inputs, *derivative.seeds.values())
    read = backward.program.inputs if derivative.gradients else ()
    return replace(backward, inputs=tuple(x for x in read if x in present)), derivative


@lru_cache(maxsize=256)
def _batched(operation: NotationOperation, mapped: frozenset[str]) -> NotationOperation:
    """Every tensor that is written has the new index too."""
    assignments = operation.program.notation.assignments
    index = operation.names().fresh("mapped")
    mapped = mapped.union(x.target.tensor for x in assignments)
    return replace(
        operation,
        text=written(with_index(x, index, mapped) for x in assignments),
        indices=(*operation.indices, index),
        shifted=tuple((name, axis + (name in mapped)) for name, axis in operation.shifted),
    )


class _ProgramRules:
    @staticmethod
    def run(text: str, sizes: Sequence[int], *tensors: Any) -> tuple[Any, ...]:
        operation = NotationOperation.from_json(text)
        names = operation.inputs

        def bind(layouts: list[Layout]) -> Binding:
            seen = dict(zip(names, layouts, strict=True))
            named = dict(zip(operation.indices, map(int, sizes), strict=True))
            workload = operation.program.bind(named, {name: x.shape for name, x in seen.items()})
            policy = ALWAYS_KERNELS.with_precision(operation.precision)
            return Binding(workload, seen, policy._replace(fixes_shape=operation.fixes_shape))

        given = [
            x.clone(memory_format=torch.contiguous_format) if name in operation.outputs else x
            for name, x in zip(names, tensors, strict=True)
        ]
        results = run_program((text, *sizes), given, names, bind)
        return results if type(results) is tuple else (results,)

    @staticmethod
    def fake(text: str, sizes: Sequence[Any], *tensors: Any) -> tuple[Any, ...]:
        check_one_device(*tensors)
        operation, _, shapes = _Call.of(text, sizes, tensors)
        dtype = torch_dtype(as_dtype(operation.dtype))
        return tuple(tensors[0].new_empty(shapes[name], dtype=dtype) for name in operation.outputs)

    @staticmethod
    def flops(text: str, sizes: Sequence[Any], *tensors: Any) -> int:
        """Only the sums of products count, as they are written."""
        operation, _, shapes = _Call.of(text, sizes, tensors)
        named = dict(zip(operation.indices, example_of(sizes), strict=True))
        known = {name: example_of(shapes[name]) for name in operation.inputs}
        products = [
            x
            for x in operation.program.bind(named, known).program.statements
            if len(x.factors) > 1 and not set(x.terms[0].indices) <= set(x.kept)
        ]
        return 2 * multiplications_in(products, named)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        text, sizes, *tensors = inputs
        ctx.call = call = _Call.of(text, sizes, tensors)
        named = dict(zip(call.operation.inputs, tensors, strict=True))
        ctx.wanted = [name for name, x in named.items() if x.requires_grad]
        read = call.reversed(call.operation.outputs, ctx.wanted)[0].operation.inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*[x if name in read else None for name, x in named.items()])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        names, outputs = ctx.call.operation.inputs, ctx.call.operation.outputs
        given = {name: x for name, x in zip(outputs, gradients, strict=True) if x is not None}
        found = _gradients(
            ctx.call, ctx.wanted, given, dict(zip(names, ctx.saved_tensors, strict=True))
        )
        return None, None, *map(found.get, names)

    @staticmethod
    def jvp(ctx: Any, _text: None, _sizes: None, *tangents: Any) -> tuple[Any, ...]:
        """The backward program is linear in the outputs' gradients, and this is its transpose."""
        names, outputs = ctx.call.operation.inputs, ctx.call.operation.outputs
        given = {name: x for name, x in zip(names, tangents, strict=True) if x is not None}
        backward, first = ctx.call.reversed(outputs, given)
        given = {new: given[name] for name, new in first.gradients.items()}
        seeds = [x for x in first.seeds.values() if x in backward.operation.inputs]
        with primals(ctx) as tensors:
            named = dict(zip(names, tensors, strict=True))
            found = _gradients(backward, seeds, given, named) if given else {}
            dtype = torch_dtype(as_dtype(backward.operation.dtype))
            return tuple(
                found[seed]
                if seed in found
                else tensors[0].new_zeros(ctx.call.shapes[x], dtype=dtype)
                for x, seed in first.seeds.items()
            )

    @staticmethod
    def mapped(
        call: Any, info: Any, axes: Sequence[Any], text: str, sizes: Sequence[Any], *tensors: Any
    ) -> tuple[Any, tuple[int, ...]]:
        operation, count = NotationOperation.from_json(text), info.batch_size
        named, mapped = dict(zip(operation.inputs, tensors, strict=True)), set()
        for (name, tensor), axis in zip(named.items(), axes[2:], strict=True):
            if axis is not None or name in operation.outputs:
                named[name] = (
                    tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
                )
                mapped.add(name)
        batched = _batched(operation, frozenset(mapped))
        results = call(batched.as_json, [*sizes, count], *named.values())
        return results, (0,) * len(results)


def _gradients(
    forward: _Call, wanted: Collection[str], given: Mapping[str, Any], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the gradients of the inputs that are wanted, from those `given` for outputs."""
    call, derivative = forward.reversed(given, wanted)
    if not derivative.gradients:
        return {}
    seeds = {derivative.seeds[name]: x for name, x in given.items()}
    results = apply(call.operation, call.sizes, {**tensors, **seeds})
    return {name: results[new] for name, new in derivative.gradients.items()}


_operator = register(
    "program", "(str operation, SymInt[] sizes, Tensor[] inputs) -> Tensor[]", _ProgramRules
)
