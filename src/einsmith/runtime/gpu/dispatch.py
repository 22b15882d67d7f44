"""One call on GPU arrays. All that shapes and types settle is done once, and remembered."""

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any

from einsmith.frontends.equation import RESULT, bind, operand_name
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.ir.dtypes import DType, as_dtype, common_type, name_of, summed_in
from einsmith.runtime import arrays, layouts, outputs, plan_cache
from einsmith.runtime.gpu.driver import card
from einsmith.runtime.gpu.execution import Executable
from einsmith.runtime.gpu.frameworks import Described, Framework, framework_of
from einsmith.runtime.gpu.plans import OnGpu
from einsmith.runtime.options import PLAIN, Options
from einsmith.runtime.plans import Layout, make_plan
from einsmith.runtime.promotion import Types, check_casting, resolve_types
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.gpu.devices import VECTOR_BYTES
from einsmith.targets.gpu.product import Epilogue
from einsmith.targets.gpu.source import has_type

# Takes the operands, their addresses followed by that of any `out`, and the options.
Call = Callable[[Sequence[Any], list[int], Options], Any]

_PLAN_BYTES = 16 << 10  # about what one step's schedule and launch take on the host
_frameworks: dict[type, Framework] = {}


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    every = given if options.out is None else (*given, options.out)
    key: list[Any] = [subscripts]
    if options is not PLAIN:
        check_casting(options.casting)
        key.append(_settled_by(options))
    addresses = []
    try:
        for array in every:
            framework = _frameworks[type(array)]
            addresses.append(framework.address(array))
            key += framework.traits(array), addresses[-1] % VECTOR_BYTES
    except (KeyError, RuntimeError):
        _check_arrays(given, options.out)
        return contract(subscripts, given, options)
    call = plan_cache.entries.get(tuple(key))
    if call is None:
        call = _prepare(subscripts, given, addresses, options)
        plan_cache.remember(tuple(key), call, _PLAN_BYTES * len(given))
    return call(given, addresses, options)


def _settled_by(options: Options) -> tuple[Any, ...]:
    out, dtype, order, casting, policy, scales, conjugates = options
    return (
        out is None,
        None if dtype is None else name_of(as_dtype(dtype)),
        None if order is None else layouts.check_order(order),
        casting,
        policy,
        scales is UNSCALED or (scales.kinds, scales.beta == 0),
        conjugates,
    )


def _named(given: Sequence[Any], out: Any) -> dict[str, Any]:
    named = {f"operand {at}": array for at, array in enumerate(given)}
    return named if out is None else named | {"out": out}


def _check_arrays(given: Sequence[Any], out: Any) -> tuple[Framework, int]:
    """The one library and the one GPU that all the arrays belong to."""
    named = _named(given, out)
    first = next(name for name, array in named.items() if arrays.is_on_gpu(array))
    framework, place = framework_of(named[first]), arrays.place_of(named[first])
    for name, array in named.items():
        if not arrays.is_on_gpu(array) and hasattr(array, "__cuda_array_interface__"):
            arrays.adopt(array, name)  # refuses it
        if (own := arrays.place_of(array)) != place:
            raise TypeError(
                f"{name} is on {own}, but {first} is on {place}; move them to one device"
            )
        if (other := framework_of(array)) is not framework:
            raise TypeError(f"{name} belongs to {other.name}, but {first} to {framework.name}")
        try:
            framework.traits(array), framework.address(array)
        except RuntimeError as error:
            raise TypeError(f"{name} cannot be read in place: {error}") from None
        _frameworks[type(array)] = framework
    return framework, int(place.partition(":")[2])


def _describe(framework: Framework, name: str, array: Any, address: int) -> Described:
    described = framework.describe(array, name)
    shape, strides, dtype = described.layout
    if not has_type(dtype):
        raise TypeError(f"{name} has dtype {name_of(dtype)}, which has no kernel")
    moving = [stride for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    if gcd(address, *moving) % dtype.itemsize:
        raise ValueError(f"{name} is not aligned to its elements, as a GPU needs")
    return described


def _prepare(
    subscripts: str | Subscripts, given: Sequence[Any], addresses: list[int], options: Options
) -> Call:
    out, dtype, order, casting, _, scales, conjugates = options
    framework, device = _check_arrays(given, out)
    named = zip(_named(given, out).items(), addresses, strict=True)
    described = [_describe(framework, name, array, address) for (name, array), address in named]
    target = None if out is None else described.pop()
    operands = [operand.layout for operand in described]
    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    equation = bind(parsed, [operand.shape for operand in operands])
    if options.allows_view and equation.only_rearranges and equation.output:
        view = layouts.rearranged_layout(equation, operands[0])
        return lambda given, addresses, options: framework.view(given[0], view)

    options.check_beta()
    types = resolve_types(
        tuple([operand.dtype for operand in operands]),
        () if dtype is None else (as_dtype(dtype),),
        () if target is None else (target.layout.dtype,),
        casting,
        scales.kinds,
    )
    if not has_type(types.common):
        raise TypeError(f"dtype {name_of(types.common)} has no kernel on a GPU")
    if types.converted:
        return _after_converting(subscripts, framework, types)

    indirect = _through_temporary(subscripts, framework, types.common)
    if target is None:
        result = layouts.result_layout(equation, operands, layouts.check_order(order), types.common)
    else:
        outputs.check_out_shape(equation, target.layout.shape)
        result = Layout(equation.output_shape, target.layout.strides, types.common)
        if target != Described(result) or layouts.overlaps_itself(result):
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
    executable = Executable(plan, framework, device, options.policy.fixes_shape)
    if target is None:
        return _into_new_array(executable, framework, negates)
    return _into_out(executable, [*operands, result], indirect, negates)


def _target(device: int, addresses: Sequence[int], options: Options, negates: bool) -> OnGpu:
    names = [*map(operand_name, range(len(addresses) - (options.out is not None))), RESULT]
    alignments = {name: gcd(x, VECTOR_BYTES) for name, x in zip(names, addresses, strict=False)}
    epilogue = Epilogue.SCALES if negates or options.scales is not UNSCALED else Epilogue.NONE
    if options.scales.beta != 0:
        epilogue = Epilogue.ADDS
    return OnGpu(card(device).device, options.policy, epilogue, alignments)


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
    *reaches, (out_low, out_high) = map(layouts.byte_range, every)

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
            result = old + framework.convert(result, wide)
        framework.assign(out, result)
        return out

    return call
