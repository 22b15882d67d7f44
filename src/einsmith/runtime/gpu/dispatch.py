"""One call on GPU arrays. All that shapes and types settle is done once, and remembered."""

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any

from einsmith.frontends.equation import RESULT, bind, operand_name
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import DType, as_dtype, common_type, name_of, summed_in
from einsmith.ir.layouts import Layout, byte_range, overlaps_itself
from einsmith.runtime import arrays, orders, outputs, plan_cache, recording
from einsmith.runtime.gpu.driver import card
from einsmith.runtime.gpu.execution import Executable
from einsmith.runtime.gpu.frameworks import Described, Framework, check_arrays, describe, traits_of
from einsmith.runtime.gpu.launch import LAUNCH_BYTES
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.options import PLAIN, Options
from einsmith.runtime.plans import make_plan
from einsmith.runtime.promotion import Types, check_casting, integer_sum_type, resolve_types
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.product import Scaling
from einsmith.targets.gpu.types import has_type

# Takes the operands, their addresses followed by that of any `out`, and the options.
Call = Callable[[Sequence[Any], list[int], Options], Any]


@recording.recorded
def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    every = given if options.out is None else (*given, options.out)
    key, addresses = traits_of(every, lambda: _named(given, options.out))
    key.append(subscripts)
    if options is not PLAIN:
        check_casting(options.casting)
        key.append(_settled_by(options))
    call = plan_cache.entries.get(tuple(key))
    if call is None:
        recording.planning_starts()
        call = _prepare(subscripts, given, addresses, options)
        plan_cache.remember(tuple(key), call, LAUNCH_BYTES * len(given))
    return call(given, addresses, options)


def _settled_by(options: Options) -> tuple[Any, ...]:
    out, dtype, order, casting, policy, scales, conjugates = options
    return (
        out is None,
        None if dtype is None else name_of(as_dtype(dtype)),
        None if order is None else orders.check_order(order),
        casting,
        policy,
        scales is UNSCALED or (scales.kinds, scales.beta == 0),
        conjugates,
    )


def _named(given: Sequence[Any], out: Any) -> dict[str, Any]:
    named = {f"operand {at}": array for at, array in enumerate(given)}
    return named if out is None else named | {"out": out}


def _prepare(
    subscripts: str | Subscripts, given: Sequence[Any], addresses: list[int], options: Options
) -> Call:
    out, dtype, order, casting, _, scales, conjugates = options
    framework, device = check_arrays(_named(given, out))
    named = zip(_named(given, out).items(), addresses, strict=True)
    described = [describe(framework, name, array, address) for (name, array), address in named]
    target = None if out is None else described.pop()
    operands = [operand.layout for operand in described]
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    equation = bind(parsed, [operand.shape for operand in operands])
    if options.allows_view and equation.only_rearranges and equation.output:
        view = orders.rearranged_layout(equation, operands[0])
        return lambda given, addresses, options: framework.view(given[0], view)

    options.check_beta()
    dtypes = tuple([operand.dtype for operand in operands])
    types = resolve_types(
        dtypes,
        () if dtype is None else (as_dtype(dtype),),
        () if target is None else (target.layout.dtype,),
        casting,
        scales.kinds,
        integer_sum_type(parsed, equation.shapes, dtypes) if arrays.is_tensor(given[0]) else (),
    )
    if not has_type(types.common):
        raise TypeError(f"dtype {name_of(types.common)} has no kernel on a GPU")
    if types.converted:
        return _after_converting(subscripts, framework, types)

    indirect = _through_temporary(subscripts, framework, types.common)
    if target is None:
        result = orders.result_layout(equation, operands, orders.check_order(order), types.common)
    else:
        outputs.check_out_shape(equation, target.layout.shape)
        result = Layout(equation.output_shape, target.layout.strides, types.common)
        if target != Described(result) or overlaps_itself(result):
            return indirect
    if 0 in equation.sizes.values():
        allocate = framework.allocator(result, device)
        return indirect if target else _zeros(framework, allocate)

    flags = [x.conjugate for x in described]
    for at, is_asked in enumerate(conjugates):
        flags[at] ^= is_asked and operands[at].dtype.kind == "c"
    negates = sum(operand.negative for operand in described) % 2 == 1
    on_gpu = _target(device, addresses, options, negates)
    plan = make_plan(equation, operands, flags, result, options.policy._replace(tiny=0), on_gpu)
    executable = Executable(plan, framework, device, options.policy)
    if target is None:
        return _into_new_array(executable, framework, negates)
    return _into_out(executable, [*operands, result], indirect, negates)


def _target(device: int, addresses: Sequence[int], options: Options, negates: bool) -> OnGpu:
    names = [*map(operand_name, range(len(addresses) - (options.out is not None))), RESULT]
    alignments = {name: gcd(x, VECTOR_BYTES) for name, x in zip(names, addresses, strict=False)}
    scaling = Scaling.SCALES if negates or options.scales is not UNSCALED else Scaling.NONE
    if options.scales.beta != 0:
        scaling = Scaling.ADDS
    return OnGpu(card(device).device, options.policy, scaling, alignments)


def _negated(scales: Scales) -> Scales:
    return Scales(-scales.alpha, scales.beta)


def _into_new_array(executable: Executable, framework: Framework, negates: bool) -> Call:
    allocate, run, address = executable.allocate_result, executable.run, framework.address

    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        result = allocate()
        run(addresses, address(result), _negated(options.scales) if negates else options.scales)
        return result

    return call


def _into_out(
    executable: Executable, every: Sequence[Layout], indirect: Call, negates: bool
) -> Call:
    *reaches, (out_low, out_high) = map(byte_range, every)

    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        *operands, out = addresses
        for start, (low, high) in zip(operands, reaches, strict=True):
            if start + low < out + out_high and out + out_low < start + high:
                return indirect(given, addresses, options)
        executable.run(operands, out, _negated(options.scales) if negates else options.scales)
        arrays.mark_written(options.out)
        return options.out

    return call


def _zeros(framework: Framework, allocate: Callable[[], Any]) -> Call:
    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        result = allocate()
        if prod(result.shape):
            framework.assign(result, 0)
        return result

    return call


def _after_converting(subscripts: str | Subscripts, framework: Framework, types: Types) -> Call:
    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        converted = list(given)
        for at in types.converted:
            converted[at] = framework.convert(given[at], types.common)
        return contract(subscripts, converted, options._replace(dtype=types.common))

    return call


def _through_temporary(subscripts: str | Subscripts, framework: Framework, dtype: DType) -> Call:
    """For an `out` that a kernel may not write: the library's own operators finish the job."""

    def call(given: Sequence[Any], addresses: list[int], options: Options) -> Any:
        out, (alpha, beta) = options.out, options.scales
        # What is added to keeps the precision of the sums until the end.
        own = summed_in(dtype) if beta else dtype
        scales = UNSCALED if alpha == 1 else Scales(alpha, 0)
        result = contract(
            subscripts,
            given,
            Options(None, own, "C", "unsafe", options.policy, scales, options.conjugates),
        )
        if beta:
            wide = summed_in(common_type((own, as_dtype(out.dtype))))
            old = contract("...->...", (out,), Options(dtype=wide, scales=Scales(beta, 0)))
            result = framework.add(old, framework.convert(result, wide))
        framework.assign(out, result)
        return out

    return call
