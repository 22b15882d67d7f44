"""Prepares and runs a call of `einsum` or `contract` that has a block-sparse tensor."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from einsmith.frontends.equation import RESULT, Equation, bind, labels_of, operand_name
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.blocks import BlockLayout
from einsmith.ir.dtypes import Array, DType, as_dtype, convert, summed_in
from einsmith.ir.layouts import Layout, Shape
from einsmith.planning.block_plans import block_plan
from einsmith.planning.blocks import (
    AnyLayout,
    BlockProducts,
    Cuts,
    LabelledBlocks,
    block_steps,
    cuts_of,
)
from einsmith.runtime import arrays, plan_cache, recording
from einsmith.runtime.contractions import request_for
from einsmith.runtime.cpu.executor import CpuExecutor
from einsmith.runtime.cpu.numpy_executor import warn_of_numpy
from einsmith.runtime.cpu.numpy_sums import in_letters, store_scaled
from einsmith.runtime.cpu.operands import array_allocator
from einsmith.runtime.memory import check_memory
from einsmith.runtime.options import Options
from einsmith.runtime.promotion import resolve_types
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.sparse.tensor import BlockSparse
from einsmith.runtime.targets import this_cpu
from einsmith.runtime.work import Place, Work, flops_of
from einsmith.toolchain.errors import BuildError


@recording.recorded
def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    call, memories = prepared(subscripts, given, options)
    if options.out is not None:
        *memories, out = memories
        call.into(out, memories, options.scales)
        arrays.mark_written(options.out)
        return options.out
    total = call.anew(memories, options.scales)
    if isinstance(call.result, BlockLayout):
        return BlockSparse._of(call.result, total)
    return arrays.like(None, total)


def prepared(
    subscripts: str | Subscripts, given: Sequence[Any], options: Options
) -> tuple["BlockCall", list[Array]]:
    """Returns the call, and the memory of each operand and of any `out`."""
    if options.out is not None:
        if not isinstance(options.out, BlockSparse):
            arrays.check_writable(options.out, "out")
        given = (*given, options.out)
    key: tuple[Any, ...] = (BlockSparse, request_for(subscripts, options))
    memories = []
    for at, x in enumerate(given):
        if isinstance(x, BlockSparse):
            memory = x._data
            key += (x._layout.fingerprint, memory.dtype)
        else:
            is_out = options.out is not None and at == len(given) - 1
            memory = _dense(x, "out" if is_out else f"operand {at}", is_out)
            key += (memory.shape, memory.strides, memory.dtype)
        memories.append(memory)
    if (call := plan_cache.entries.get(key)) is None:
        recording.planning_starts()
        pairs = zip(given, memories, strict=True)
        structures = [x._layout if isinstance(x, BlockSparse) else y.shape for x, y in pairs]
        call = BlockCall(subscripts, structures, memories, options)
        plan_cache.remember(key, call, call.bytes)
    return call, memories


def _dense(given: Any, name: str, is_out: bool) -> Array:
    array, *flags = arrays.adopt(given if is_out else arrays.resolved(given), name)
    if any(flags):
        raise ValueError("out cannot be a lazily conjugated or negated view")
    return array


class BlockCall:
    """All that the operands' structures and types settle. A dense operand is given by its shape."""

    def __init__(
        self,
        subscripts: str | Subscripts,
        structures: Sequence[BlockLayout | Shape],
        memories: Sequence[Array],
        options: Options,
    ) -> None:
        options.check_beta()
        if options.order is not None and str(options.order).upper() not in "CKA":
            raise ValueError("a block-sparse product's result is always in C's order")
        count = len(structures) - (options.out is not None)
        types = tuple([x.dtype for x in memories])
        requested = () if options.dtype is None else (as_dtype(options.dtype),)
        self.dtype, _ = resolve_types(
            types[:count], requested, types[count:], options.casting, options.scales.kinds
        )
        self._sum_type = dtype = summed_in(self.dtype)
        self.equation, cuts = _bound(subscripts, structures, count)

        conjugates = options.conjugates or (False,) * count
        self._copiers, layouts = [], list[AnyLayout]()
        for at, (own, memory) in enumerate(zip(structures[:count], memories, strict=False)):
            is_whole = not any(stride % memory.itemsize for stride in memory.strides)
            conjugate = conjugates[at] and memory.dtype.kind in "cO"
            is_copied = conjugate or not (is_whole and memory.dtype == dtype and dtype.kind in "fc")
            if is_copied:
                self._copiers.append((at, partial(_copy, self.dtype, dtype, conjugate)))
            if isinstance(own, BlockLayout):
                layouts.append(own)
            elif is_copied:
                layouts.append(Layout.contiguous(own, dtype))
            else:
                layouts.append(Layout(own, memory.strides, dtype))

        place = _place_of_result(self.equation, structures, cuts, dtype)
        strategy = options.policy.strategy
        self.steps = block_steps(self.equation, layouts, place, cuts, dtype, strategy)
        for step in self.steps:
            check_memory(step.c.layout.elements * dtype.itemsize, "a block-sparse product")
        written = self.steps[-1].c.layout
        self.result = written if place is None else place
        self._shape = self.result.shape if isinstance(place, Layout) else (written.elements,)
        self._writes_all = place is None or written.extents.prod(1).sum() == written.elements

        zeros = partial(np.zeros, self._shape, dtype)
        self._allocate = (
            array_allocator(Layout.contiguous(self._shape, dtype)) if self._writes_all else zeros
        )

        self._target, self.executor = this_cpu(), None
        if plan := block_plan(self.steps, self.equation, self._target, options.policy):
            try:
                self.executor = CpuExecutor(plan)
            except BuildError as error:
                warn_of_numpy(error)
        self.bytes = sum(step.bytes for step in self.steps)

    def anew(self, memories: list[Array], scales: Scales) -> Array:
        self._run(total := self._allocate(), memories, scales)
        return convert(total, self.dtype)

    def into(self, out: Array, memories: list[Array], scales: Scales) -> None:
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        is_direct = out.dtype == self.dtype == self._sum_type and out.flags.c_contiguous
        is_direct &= bool(self._writes_all or scales.beta == 1)
        if is_direct and not any(np.may_share_memory(x, out) for x in memories):
            self._run(out, memories, scales)
        else:
            total = np.zeros(self._shape, self._sum_type)
            self._run(total, memories, UNSCALED)
            store_scaled(total, out, scales)

    def _run(self, out: Array, memories: list[Array], scales: Scales) -> None:
        for at, copy in self._copiers:
            memories[at] = copy(memories[at])
        if recording.listeners:
            recording.running(lambda: self.work)
        if not self.executor:
            store_scaled(_on_numpy(self.steps, memories).reshape(out.shape), out, scales)
        elif scales is UNSCALED:
            self.executor.run(*memories, out)
        else:
            self.executor.run_scaled((*memories, out), scales)

    @cached_property
    def work(self) -> Work:
        (text, shapes, sizes), steps = self.equation.caption(), self.steps
        flops = sum(
            flops_of(int(x.multiply_adds.sum()), self.dtype, len(x.statement.factors) > 1)
            for x in steps
        )
        made = {x.statement.output.tensor for x in steps}
        elements = steps[-1].c.layout.elements + sum(
            blocks.layout.elements
            for x in steps
            for access, blocks in zip(x.statement.factors, (x.a, x.b), strict=False)
            if access.tensor not in made
        )
        route, place = "sparse" if self.executor else "numpy", Place(self._target.threads)
        size = elements * self.dtype.itemsize
        return Work(text, sizes, shapes, self.dtype, route, place, flops, size)


def _copy(dtype: DType, sum_type: DType, conjugate: bool, memory: Array) -> Array:
    copy = np.asarray(convert(convert(memory, dtype), sum_type), order="C")
    return np.asarray(copy.conj()) if conjugate else copy


def _bound(
    subscripts: str | Subscripts, structures: Sequence[BlockLayout | Shape], count: int
) -> tuple[Equation, Cuts]:
    """The blocks are compared before the extents, since they say more of what is wrong."""
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    shapes = [x.shape if isinstance(x, BlockLayout) else x for x in structures]
    labels = labels_of(parsed, shapes[:count])
    if len(shapes) > count and len(shapes[-1]) != len(labels[-1]):
        raise ValueError(f"out has {len(shapes[-1])} axes, but the result has {len(labels[-1])}")
    names = [*(f"operand {at}" for at in range(count)), "out"]
    cuts = cuts_of(zip(names, labels, structures, strict=False))
    equation = bind(parsed, shapes[:count])
    for label, sizes in cuts.items():
        if sum(sizes) != equation.sizes[label]:
            raise ValueError(
                f"index {label!r} has extent {equation.sizes[label]}, but blocks of sizes "
                f"{list(sizes)!r:.80} along it; a block-sparse axis is never broadcast"
            )
    if len(shapes) > count and shapes[-1] != equation.output_shape:
        raise ValueError(f"out has shape {shapes[-1]}, but the result has {equation.output_shape}")
    return equation, cuts


def _place_of_result(
    equation: Equation, structures: Sequence[BlockLayout | Shape], cuts: Cuts, dtype: DType
) -> AnyLayout | None:
    """Returns None for a new block-sparse result."""
    if len(structures) > len(equation.inputs):
        if isinstance(out := structures[-1], BlockLayout):
            return out
        is_dense = True
    else:
        has_dense = any(not isinstance(x, BlockLayout) and x for x in structures)
        is_dense = len(equation.output) <= has_dense or not cuts.keys() >= set(equation.output)
    return Layout.contiguous(equation.output_shape, dtype) if is_dense else None


def _on_numpy(steps: Sequence[BlockProducts], memories: Sequence[Array]) -> Array:
    """Runs a product at a time, where there is no kernel."""
    tensors = {operand_name(at): memory for at, memory in enumerate(memories)}
    for step in steps:
        output, factors = step.statement.output, step.statement.factors
        text = in_letters([x.indices for x in factors], output.indices)
        tensors[output.tensor] = total = np.zeros(step.c.layout.elements, output.dtype)
        a, b = (partial(_block, tensors[x.tensor]) for x in (factors[0], factors[-1]))
        blocks = np.arange(len(step.c.layout)).repeat(np.diff(step.starts))
        for in_a, in_b, in_c in zip(step.in_a, step.in_b, blocks, strict=True):
            read = [a(step.a, in_a), *[b(step.b, in_b) for _ in factors[1:]]]
            with np.errstate(all="ignore"):
                _block(total, step.c, in_c)[...] += np.einsum(text, *read)
    return tensors[RESULT]


def _block(memory: Array, blocks: LabelledBlocks, number: Any) -> Array:
    """The offset may be negative, in a reversed view."""
    own, size = blocks.layout, memory.itemsize
    shape, strides = own.extents[number].tolist(), (own.strides[number] * size).tolist()
    return as_strided(memory, (2, *shape), (int(own.offsets[number]) * size, *strides))[1, ...]
