"""Trades speed for RAM: bands, kernels with less scratch memory, and then patches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from einsmith.micro.chips import CodeOptions
from einsmith.micro.layers.bands import band_plans, in_bands
from einsmith.micro.layers.kernels import LayerKernel
from einsmith.micro.layers.patches import in_patches, patch_plans
from einsmith.micro.layers.selection import kernels_for
from einsmith.micro.program.arena import plan_arena, tensor_bytes
from einsmith.micro.program.placement import WORD
from einsmith.micro.program.steps import Conditional, KernelCall, LoopProgram, LoopStep, Repeat
from einsmith.micro.program.values import FlatArray
from einsmith.models.graph.integer import Int8Convolution

_AIMS = (1, 0.97, 0.9, 0.75, 0.5, 0)  # Packing leaves gaps, so it tries these shares of a limit.
_PATCH_PLANS, _BAND_PLANS = 12, 8
# By default a layer runs in bands only if that saves this share of the arena, and so many bytes.
_BAND_SHARE, _BAND_BYTES = 1 / 16, 128
# Beside its activations, TFLite Micro needs at least this much for itself, a layer and a filter.
_INTERPRETER_BYTES, _LAYER_BYTES, _FILTER_BYTES = 384, 96, 8


def _with_kernels(
    steps: Sequence[LoopStep], chosen: dict[KernelCall, LayerKernel]
) -> list[LoopStep]:
    def changed(step: LoopStep) -> LoopStep:
        if isinstance(step, Repeat):
            return Repeat(step.counter, _with_kernels(step.steps, chosen))
        if isinstance(step, Conditional):
            branches = (_with_kernels(x, chosen) for x in (step.then, step.otherwise))
            return Conditional(step.condition, *branches)
        if isinstance(step, KernelCall) and (kernel := chosen.get(step)):
            words = kernel.scratch_words
            scratch = FlatArray("scratch", words, bits=32) if words else None
            return replace(step, kernel=kernel, scratch=scratch)
        return step

    return list(map(changed, steps))


def _arena_bytes(program: LoopProgram, options: CodeOptions) -> int:
    return plan_arena(program, options.in_place).bytes


def _narrowed(
    program: LoopProgram, options: CodeOptions, most: int, may_be_plain: bool
) -> LoopProgram:
    """Gives each call its fastest kernel whose scratch fits beside the tensors, or its smallest."""

    @cache
    def choices(call: KernelCall) -> list[LayerKernel]:
        *fast, plain = kernels_for(call.node, options.chip, [])
        return fast + [plain] * may_be_plain

    tries, last = {program: _arena_bytes(program, options)}, dict[KernelCall, int]()
    in_use = tensor_bytes(program, options.in_place, overlaps=True)
    for share in _AIMS:
        if min(tries.values()) <= most:
            break
        chosen = {}
        for call in program.kernel_calls:
            if call.scratch and call.scratch.bytes > (room := share * most - in_use[call]):
                chosen[call] = min(choices(call), key=lambda x: max(x.scratch_words * WORD, room))
        if (picks := {call: id(kernel) for call, kernel in chosen.items()}) != last:
            narrower, last = replace(program, steps=_with_kernels(program.steps, chosen)), picks
            tries[narrower] = _arena_bytes(narrower, options)
    return min(tries, key=tries.__getitem__)


def _banded(program: LoopProgram, options: CodeOptions) -> LoopProgram:
    """Runs in bands the layers that set the arena's size, as far as that pays for their code."""
    if not (plans := list(band_plans(program, options.chip))):
        return program
    in_use, tries = tensor_bytes(program, options.in_place, overlaps=True), [program]
    plans.sort(key=lambda x: -max(in_use[x.call], in_use[x.reader]))
    for plan in plans[:_BAND_PLANS]:
        tries.append(in_bands(tries[-1], plan))
    if options.ram is not None:  # Scratch memory is left out, since it can still shrink.
        return min(tries, key=lambda x: max(tensor_bytes(x, options.in_place, True).values()))
    sizes = [_arena_bytes(x, options) for x in tries]
    price = max(_BAND_BYTES, _BAND_SHARE * min(sizes))
    return tries[min(range(len(tries)), key=lambda at: sizes[at] + at * price)]


def _within_tflite_micro(program: LoopProgram, options: CodeOptions) -> LoopProgram:
    """Keeps to the RAM that TFLite Micro would need, with the caller's arrays if that can be."""
    theirs = max(tensor_bytes(program, in_place=True, overlaps=False).values()) + _INTERPRETER_BYTES
    for call in program.kernel_calls:
        layer = call.node.operator
        has_scales = isinstance(layer, Int8Convolution) and layer.x.extent > 1
        theirs += _LAYER_BYTES + _FILTER_BYTES * call.node.output.shape[-1] * has_scales
    ports = sum(x.bytes for x in program.inputs + program.outputs) * (not options.in_place)
    program = _banded(program, options)
    least = max(tensor_bytes(program, options.in_place, overlaps=True).values())
    aims = (theirs - ports, False), (theirs, False), (theirs, True)
    for most, may_be_plain in (x for x in aims if x[0] >= least):
        found = _narrowed(program, options, most, may_be_plain)
        if _arena_bytes(found, options) <= most:
            return found
    return program


def _within(program: LoopProgram, options: CodeOptions, most: int) -> LoopProgram:
    """Returns the fastest program that it finds within the limit, or else the smallest."""
    if _arena_bytes(program, options) <= most:
        return program
    banded = _banded(program, options)
    tries = [_narrowed(banded, options, most, False)]
    if _arena_bytes(tries[0], options) <= most:
        return tries[0]
    in_use = tensor_bytes(program, options.in_place, overlaps=True)
    bounds = []
    for plan in patch_plans(program):
        held = {x for call in plan.calls for x in call.inputs} - {x.output for x in plan.calls}
        given = sum(x.bytes for x in held if x.role == "arena" or x.is_port * options.in_place)
        others = [size for step, size in in_use.items() if step not in plan.calls]
        bounds.append((max([plan.least_bytes + given, *others]), plan))
    ceiling = most
    for bound, plan in sorted(bounds, key=lambda x: (x[1].extra_work, len(x[1].patches))):
        if bound <= ceiling and len(tries) <= _PATCH_PLANS:
            tries.append(_narrowed(in_patches(program, plan, options.chip), options, most, False))
            if (excess := _arena_bytes(tries[-1], options) - most) <= 0:
                return tries[-1]
            ceiling = bound - 1 - excess // 2
    # These do not depend on the limit, so a refusal names a size that can be had.
    resorts = [banded]
    if bounds:
        _, plan = min(bounds, key=lambda x: (x[0], x[1].least_bytes))
        resorts.append(in_patches(program, plan, options.chip))
    for may_be_plain, resort in product((False, True), resorts):
        if _arena_bytes(found := _narrowed(resort, options, most, may_be_plain), options) <= most:
            return found
    least = (_narrowed(x, options, 0, y) for x, y in product(resorts, (False, True)))
    return min(least, key=lambda x: _arena_bytes(x, options))


def fitted(program: LoopProgram, options: CodeOptions) -> LoopProgram:
    """Returns a program with the same results, within `--ram` or else TFLite Micro's RAM."""
    if options.ram is not None and program.kernel_calls:
        return _within(program, options, options.ram - program.state_bytes)
    if any(x.scratch for x in program.kernel_calls):
        return _within_tflite_micro(program, options)
    return _banded(program, options)


def notes_on_fitting(before: LoopProgram, after: LoopProgram) -> list[str]:
    """Says what speed was given up, beyond a narrower tile."""
    notes = []
    whole = {x.place for x in before.kernel_calls}
    if pieces := [x for x in after.kernel_calls if x.place not in whole]:
        layers = len(before.kernel_calls) - len(after.kernel_calls) + len(pieces)
        notes.append(
            f"to save RAM, the first {layers} layers run in {len(pieces) // layers} patches"
        )
    was_plain = {x.place for x in before.kernel_calls if x.kernel.template == "convolution"}
    plain = (
        x.place.partition(", patch")[0]
        for x in after.kernel_calls
        if x.kernel.template == "convolution"
    )
    if places := [x for x in dict.fromkeys(plain) if x not in was_plain]:
        notes.append(f"to save RAM, {', '.join(places):.200} must run in slower plain loops")
    return notes
