"""Runs a plan through NumPy: tiny steps, types that have no kernel, and all if nothing compiles."""

import warnings
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Listed
from functools import cache, partial
from typing import Any

import numpy as np
from numpy._core.multiarray import c_einsum
from numpy.lib.stride_tricks import as_strided

from einsmith.frontends.subscripts import parse
from einsmith.ir import Access, Affine, Apply, Constant
from einsmith.ir.dtypes import BFLOAT16, Array, convert, is_all_finite, summed_in
from einsmith.ir.evaluate import value_of
from einsmith.ir.layouts import Layout, Layouts
from einsmith.ir.sizes import evaluated
from einsmith.ir.statements import TOTAL
from einsmith.planning.buffers import bytes_of
from einsmith.planning.pad_view import is_clearing
from einsmith.planning.plan import (
    Buffer,
    Deferred,
    Library,
    Loop,
    Plan,
    PlanNode,
    Sequence,
    When,
    children_of,
)
from einsmith.planning.target import LibraryReason, NumpyTarget
from einsmith.planning.view import index_strides
from einsmith.runtime.cpu.numpy_sums import (
    MAX_LABELS,
    Factor,
    IndexBox,
    SumOfProducts,
    in_letters,
    part_in,
    store_scaled,
)
from einsmith.runtime.executor import Executor
from einsmith.runtime.memory import check_fits, check_memory
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.runtime.tensors import ALL_MEMORY
from einsmith.runtime.work import Place
from einsmith.toolchain.errors import BuildError

_NEGATED = Apply("*", (Constant(-1), TOTAL))

_has_warned = False

Arrays = dict[str, Array]
Variables = Mapping[str, int]
NumpyRunner = Callable[[Arrays, Variables, Scales], None]


def warn_of_numpy(error: BuildError) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        message = f"einsmith answers through NumPy, which is slower: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def on_numpy(plan: Plan, error: BuildError | None = None) -> Executor:
    """After an `error` in building its kernels, the problem is planned again without any."""
    place = Place(plan.target.traits.threads)
    if error:
        from einsmith.planning.planner import make_plan

        warn_of_numpy(error)
        layouts = {name: plan.layouts[name] for name in plan.arguments}
        plan = make_plan(
            plan.workload, layouts, NumpyTarget(plan.target.traits.memory_bytes), plan.policy
        )
    return NumpyExecutor(plan, place)


def array_at(address: int, layout: Layout) -> Array:
    """Returns a view that must not outlive its call."""
    shape, strides, dtype = layout
    if not layout.bytes:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, ALL_MEMORY, address - 1, strides)


def _as_planned(handle: "Array | int", layout: Layout) -> Array:
    """A plan may see an array with other axes than its own, or bfloat16 under another name."""
    if isinstance(handle, int):
        return array_at(handle, layout)
    is_same = handle.shape == layout.shape and handle.dtype == layout.dtype
    return handle if is_same else array_at(handle.ctypes.data, layout)


def check_buffer(buffer: Buffer, layouts: Layouts) -> None:
    for name, *_ in buffer.slots:
        check_fits(layouts[name], "an intermediate result" if "'" in name else name)
    check_memory(bytes_of(buffer, layouts), "the room for intermediates")


class NumpyExecutor(Executor):
    def __init__(self, plan: Plan, place: Place) -> None:
        super().__init__(plan, place)
        self._arguments = [(name, plan.layouts[name]) for name in plan.arguments]
        self._walk, self.loop = self._walker(plan.root), self._bare_loop()
        self.run = lambda *handles: self.run_scaled(handles, UNSCALED)

    def run_scaled(self, handles: Listed[Any], scales: Scales) -> None:
        named = zip(self._arguments, handles, strict=True)
        arrays = {name: _as_planned(x, layout) for (name, layout), x in named}
        if self.loop and scales is UNSCALED:  # A shortcut runs this loop, and must give our bits.
            *inputs, out = arrays.values()
            out[...] = self.loop(*inputs)
        else:
            self._walk(arrays, {}, scales)

    def for_plan(self, plan: Plan) -> Executor:
        return NumpyExecutor(plan, self.place)

    def _bare_loop(self) -> "partial[Any] | None":
        """Returns NumPy's own loop if that is all that the plan runs. No tiny call costs less."""
        step = self.plan.root
        if not isinstance(step, Library) or step.reason is not LibraryReason.TINY:
            return None
        (product,), layouts = self.plan.workload.program.statements, self.plan.layouts
        dtype, accesses = product.output.dtype, (*product.factors, product.output)
        # The loop would add a lone factor to zero, and lose the sign of -0.0.
        is_copy = len(product.factors) == 1 and set(product.terms[0].indices) <= set(product.kept)
        is_plain = not any(x.conjugate or x.dtype == BFLOAT16 for x in accesses)
        if is_copy or not is_plain or summed_in(dtype) != dtype or dtype.hasobject:
            return None
        caption, shape = self.plan.workload.caption, layouts[product.output.tensor].shape
        if not caption or len(caption.sizes) > MAX_LABELS:
            return None
        inputs, output = str(parse(caption.text)).split("->")
        options: dict[str, Any] = {"order": "C"} if len(output) > 1 else {}
        options |= {"dtype": dtype} if any(x.dtype != dtype for x in accesses) else {}
        is_usual = layouts[product.output.tensor] == Layout.contiguous(shape, dtype)
        return (
            partial(c_einsum, in_letters(inputs.split(","), output), **options)
            if is_usual
            else None
        )

    def _walker(self, node: PlanNode) -> NumpyRunner:
        """Returns a function that runs the node."""
        plan = self.plan
        if isinstance(node, Library):
            return NumpyStep(node, plan).run
        if isinstance(node, Buffer):
            check_buffer(node, plan.layouts)
        children = list(map(self._walker, children_of(node)))

        @cache
        def deferred() -> Executor:
            from einsmith.planning.planner import plan_deferred

            assert isinstance(node, Deferred)
            return self.for_plan(plan_deferred(plan, node, plan.target)).without(node.absent)

        def walk(arrays: Arrays, variables: Variables, scales: Scales) -> None:
            match node:
                case Sequence():
                    for child in children:
                        child(arrays, variables, scales)
                case Loop(variable, count):
                    whole = evaluated(count, variables)
                    for turn in range(evaluated(node.turns, variables)):
                        children[turn == whole](arrays, {**variables, variable: turn}, scales)
                case When(finite):
                    holds = all(is_all_finite(arrays[name]) for name in finite)
                    holds &= all(evaluated(x, variables) >= 0 for x in node.nonnegative)
                    children[not holds](arrays, variables, scales)
                case Buffer(slots):
                    own = {x: y for slot in slots for x, y in _sharing(slot, plan.layouts).items()}
                    children[0](arrays | own, variables, scales)
                case _:
                    deferred().run(*map(arrays.__getitem__, deferred().plan.arguments))

        return walk


def _sharing(tensors: tuple[str, ...], layouts: Layouts) -> Arrays:
    """Returns views of one new block. No plan for NumPy has strides that are negative."""
    dtype, size = layouts[tensors[0]].dtype, max(layouts[name].bytes for name in tensors)
    memory = np.empty(size // dtype.itemsize, dtype)
    if dtype.hasobject:
        return {name: as_strided(memory, *layouts[name][:2]) for name in tensors}
    return {
        x: np.ndarray(layouts[x].shape, layouts[x].dtype, memory, 0, layouts[x].strides)
        for x in tensors
    }


class NumpyStep:
    def __init__(self, step: Library, plan: Plan) -> None:
        self._statement, self._sizes, self._layouts = step.statement, plan.sizes, plan.layouts
        statement, output = step.statement, step.statement.output
        self._kept, self._dtype = output.indices, summed_in(output.dtype)
        self._is_result = output.tensor == plan.workload.program.outputs[0]
        self._only_clears = is_clearing(statement)
        if not statement.terms:
            return
        if self._only_clears:
            self._read = {output: self._reader(output, self._kept)}
            return
        self._factors = [self._reader(x, x.indices) for x in statement.factors]
        self._read = {x: self._reader(x, self._kept) for x in (output, *statement.extras)}
        factors = [Factor(x.indices, x.conjugate) for x in statement.factors]
        through_blas = step.reason is LibraryReason.NO_COMPILER
        self._sum = SumOfProducts(factors, self._kept, plan.sizes, self._dtype, through_blas)
        self._multiplied = statement.terms[0].indices
        is_bare = statement.epilogue == TOTAL and not statement.accumulates
        self._writes_sum = (
            is_bare and output.dtype == self._dtype and set(self._kept) <= set(self._multiplied)
        )

    def _reader(
        self, access: Access, indices: tuple[str, ...]
    ) -> Callable[[Arrays, Variables], Array]:
        """Returns a function that gives a view of the tensor with an axis for each index."""
        name, sizes, shape = access.tensor, self._sizes, self._layouts[access.tensor].shape
        moving = [
            (x, extent)
            for x, extent in zip(access.subscripts, shape, strict=True)
            if extent != 1 or x != Affine()
        ]
        if moving == [(Affine.of(x), sizes[x]) for x in indices] and 1 not in map(
            sizes.__getitem__, indices
        ):
            return lambda arrays, variables: arrays[name].squeeze()

        def windows(arrays: Arrays, variables: Variables) -> Array:
            subscripts = [
                Affine(x.terms, evaluated(x.offset, variables)) for x in access.subscripts
            ]
            ranges = [subscript.range(sizes) for subscript in subscripts]
            pads = [
                (max(0, -low), max(0, high + 1 - n))
                for (low, high), n in zip(ranges, shape, strict=True)
            ]
            array = np.pad(arrays[name], pads) if access.bounded else arrays[name]
            first: list[Any] = [
                slice(x.offset + before, None)
                for x, (before, _) in zip(subscripts, pads, strict=True)
            ]
            steps = index_strides(access, array.strides)
            extents, strides = [sizes[x] for x in indices], [steps.get(x, 0) for x in indices]
            return as_strided(array[(*first, ...)], extents, strides)

        return windows

    def run(self, arrays: Arrays, variables: Variables, scales: Scales = UNSCALED) -> None:
        statement, kept, dtype = self._statement, self._kept, self._dtype
        if not statement.terms:
            from einsmith.runtime.cpu.numpy_nests import run_nest

            run_nest(statement, self._sizes, arrays, variables)
            return
        scales = scales if self._is_result else UNSCALED
        whole = self._read[statement.output](arrays, variables)
        if self._only_clears and not scales.beta:
            whole[...] = np.zeros((), whole.dtype)
            return
        if self._only_clears:
            store_scaled(np.zeros(whole.shape, dtype), whole, Scales(1, scales.beta))
            return
        factors = [read(arrays, variables) for read in self._factors]
        if self._writes_sum and scales is UNSCALED:
            for box in self._sum.boxes():
                self._sum.write(box, factors, part_in(box, whole, kept))
            return
        extras = {x: self._read[x](arrays, variables) for x in statement.extras}

        def read(box: IndexBox, access: Access) -> Array:
            part = convert(part_in(box, extras[access], kept), dtype)
            return np.asarray(part.conj()) if access.conjugate else part

        with np.errstate(all="ignore"):
            for box in self._sum.boxes():
                out = part_in(box, whole, kept)
                extents = dict(zip(kept, out.shape, strict=True))
                total = np.empty([extents[x] for x in kept if x in self._multiplied], dtype)
                self._sum.write(box, factors, total)
                total = total.reshape([extents[x] if x in self._multiplied else 1 for x in kept])
                self._store(total, out, partial(read, box), scales)

    def _store(
        self, total: Array, out: Array, read: Callable[[Any], Array], scales: Scales
    ) -> None:
        statement = self._statement
        is_in_place = statement.accumulates and out.dtype == self._dtype
        if is_in_place and statement.epilogue == _NEGATED:
            out -= total
            return
        values = (
            total
            if statement.epilogue == TOTAL
            else np.asarray(value_of(statement.epilogue, total, read, self._dtype))
        )
        if is_in_place:
            out += values
        else:
            store_scaled(
                np.asarray(values + convert(out, self._dtype)) if statement.accumulates else values,
                out,
                scales,
            )
