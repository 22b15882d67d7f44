"""`compile`: a contraction or a program, planned and built ahead of its first call."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from einsmith.frontends.equation import bind
from einsmith.frontends.formula import Formula, make_formula, spelled_like
from einsmith.frontends.notation import is_notation
from einsmith.frontends.presets import in_variant
from einsmith.frontends.problem import Problem, make_problem
from einsmith.frontends.workload import Workload
from einsmith.ir.dtypes import DType, as_dtype, can_cast, convert, is_all_finite, name_of
from einsmith.ir.layouts import Layout
from einsmith.planning.target import ALWAYS_KERNELS, Policy
from einsmith.pytorch import adapter, is_compiling, is_intercepted, traced
from einsmith.pytorch.public import name_for
from einsmith.reports.explanation.report import Explanation
from einsmith.runtime import constants as constant_arrays
from einsmith.runtime import contractions, dispatch, recording
from einsmith.runtime.arrays import NeedsAdapter, is_on_gpu, place_of, shape_of
from einsmith.runtime.cpu import small_calls
from einsmith.runtime.cpu.operands import HostOperands
from einsmith.runtime.dispatch import shortcut
from einsmith.runtime.options import Options
from einsmith.runtime.programs import Binding, run_program
from einsmith.runtime.scales import UNSCALED, make_scales
from einsmith.runtime.set_ups import SetUps
from einsmith.runtime.targets import gpu_named, target_named, this_cpu
from einsmith.runtime.threads import get_num_threads
from einsmith.runtime.torch_state import DYNAMO
from einsmith.runtime.work import Place, work_of
from einsmith.targets.cpu.source import can_write, kernel_source

TUNING_SECONDS = 10

_ONE, _ZERO = 1, 0


def kernel_dtype(given: Any) -> DType:
    try:
        dtype = as_dtype(given)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{given!r} is not a dtype; try 'float32' or 'complex128'") from None
    if not can_write(dtype):
        raise TypeError(f"kernels take floats, complex numbers and integers, not {name_of(dtype)}")
    return dtype


class Kernel(ABC):
    """What `compile` returns."""

    def __init__(
        self,
        problem: Problem | Formula,
        dtype: DType,
        target: str,
        policy: Policy,
        layouts: Mapping[str, Layout],
    ) -> None:
        self._given, self._text, self._sizes = problem, problem.text, problem.sizes
        self._dtype, self._target, self._policy, self._layouts = dtype, target, policy, layouts
        self._device, self._request = gpu_named(target), object()
        self._name = name_for(self)
        self._given.workload(dtype).check_limits()
        self._prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may outlive its original, so it needs a name of its own."""
        vars(self).update(state, _name=name_for(self))

    @abstractmethod
    def _workload(self) -> Workload:
        """Returns the very workload that a call on the usual arrays will ask for."""

    @recording.recorded
    def _prepare(self) -> None:
        recording.planning_starts()
        target = target_named(self._target, self._policy)
        self._plan = dispatch.plan_for(self._workload(), self._layouts, target, self._policy)
        self._plan_that_runs = self._plan
        if self._device:
            from einsmith.targets.gpu.build import build_kernels

            build_kernels(self._plan, self._device)
            place = Place(gpu=0, allows_tf32=self._policy.allows_tf32)
        else:
            executor = dispatch.executor_for(self._plan, HostOperands((), ()))
            self._plan_that_runs, place = executor.plan, executor.place
        recording.planning_ends()
        recording.running(partial(work_of, self._plan_that_runs, place), runs=0)

    def _sources(self) -> list[str]:
        if self._device:
            from einsmith.targets.gpu.build import sources_of

            return sources_of(self._plan)
        keys = {x.schedule.key: None for x in self._plan.launches if x.route != "pad"}
        return list(map(kernel_source, keys))

    @abstractmethod
    def __call__(self, /, *operands: Any, **named: Any) -> Any: ...

    def _check_place(self, name: str, array: Any) -> None:
        if self._device and self._device.gfx:
            raise TypeError(f"a kernel for {self._target} cannot be called from Python: export it")
        if is_on_gpu(array) != bool(self._device):
            raise TypeError(
                f"{name} is on {place_of(array)}, but the kernel's target is {self._target}"
            )

    @property
    def source(self) -> str:
        """The C or CUDA of each kernel that the plan uses, one translation unit after another."""
        lines = "\n".join(str(step.statement) for step in self._plan.steps).splitlines()
        statements = "".join(f" * {line}\n" for line in lines)
        return f"/* The steps:\n *\n{statements} */\n" + "\n".join(self._sources())

    def explain(self) -> Explanation:
        """The view, the tiles, the predicted time and traffic, and what was rejected."""
        from einsmith.reports.explanation.plans import explain

        return explain(self._plan_that_runs)

    def tune(self, seconds: float = TUNING_SECONDS) -> Explanation:
        """Times the model's best candidates, and stores the winner for later calls."""
        from einsmith.tuning.tune import tune

        report = tune(self._given, self._dtype, self._target, self._policy, seconds, self._layouts)
        self._prepare()
        return report

    def export(
        self,
        folder: str | PathLike[str],
        name: str = "contraction",
        *,
        layout: str = "row-major",
        overwrite: bool = False,
        blas: bool = False,
    ) -> list[Path]:
        """Writes source that builds without einsmith. Constants become ordinary inputs.

        A file that einsmith did not write is replaced only with `overwrite`. With `blas`, a
        contraction's function takes alpha, beta and strides.
        """
        from einsmith.export.folder import Destination
        from einsmith.export.package import write_export

        problem, device = in_variant(self._given, "forward", layout), self._device
        target = Destination(Path(folder), name, overwrite)
        return write_export(
            problem, self._dtype, device, self._policy, get_num_threads(), target, blas
        )

    def __repr__(self) -> str:
        sizes = " ".join(f"{index}={extent}" for index, extent in self._sizes.items())
        return f"<einsmith.Kernel {' '.join(self._text.split())} {sizes} {name_of(self._dtype)}>"


class _ContractionKernel(Kernel):
    """Takes its operands by position."""

    def __init__(self, problem: Problem, dtype: DType, target: str, policy: Policy) -> None:
        self._problem, self._shapes = problem, problem.shapes if policy.fixes_shape else None
        super().__init__(problem, dtype, target, policy, {})
        self._small_type = None if self._device else dtype
        self._extents = np.array([x for shape in self._shapes or () for x in shape], np.intp)

    def _workload(self) -> Workload:
        count = len(self._problem.shapes)
        equation = bind(self._problem.subscripts, self._problem.shapes)
        return equation.workload([self._dtype] * count, [False] * count, self._dtype)

    def __call__(
        self, *operands: Any, out: Any = None, alpha: Any = _ONE, beta: Any = _ZERO
    ) -> Any:
        """`alpha * product + beta * out`. Operands may have any strides, and narrower types."""
        if DYNAMO in sys.modules and is_compiling():
            return traced(self._name, *operands, out=out, alpha=alpha, beta=beta)
        # As in `einsum`, the commonest call's look-up is written out. It has passed the checks.
        if out is None and alpha is _ONE and beta is _ZERO and len(operands) == 2:
            a, b = operands
            if type(a) is type(b) is ndarray:
                small = (own := a.dtype) is b.dtype is self._small_type and shortcut(own)
                if small and (result := small(self._text, a, b, self._extents)) is not None:
                    return result
                key = (self._request, a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype)
                if call := shortcut(key):
                    return call(a, b)
        is_operator = is_intercepted(operands, out)
        scales = (adapter().traced_scales if is_operator else make_scales)(alpha, beta)
        request = self._request if out is None and scales is UNSCALED and not is_operator else None
        if request and (result := dispatch.by_shortcut(request, operands)) is not None:
            return result
        if len(operands) != len(self._problem.subscripts.inputs):
            count = len(self._problem.subscripts.inputs)
            raise TypeError(f"{self._text!r} takes {count} operand(s), not {len(operands)}")
        for at, expected in enumerate(self._shapes or ()):
            if (shape := shape_of(operands[at], at)) != expected:
                if operands[at] is None:
                    raise TypeError(f"operand {at} is None, which only index notation takes")
                raise ValueError(self._wrong_shape(at, shape, expected))
        self._check_place("operand 0", operands[0])
        if request and not self._device:
            small_calls.entry_for(self._dtype)  # The next call may then skip all this.
        options = Options(out, self._dtype, policy=self._policy, scales=scales)
        if not is_operator:
            with suppress(NeedsAdapter):
                return contractions.contract(self._text, operands, options, request)
        return adapter().contract(self._text, operands, options)

    def _wrong_shape(self, at: int, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
        labels = self._problem.subscripts.inputs[at]
        sizes = ", ".join(
            f"{label}={extent}" for label, extent in zip(labels, expected, strict=True)
        )
        return (
            f"operand {at} has shape {shape}, but was compiled for ({sizes}); "
            "compile with dynamic=True to take any extents"
        )


class _ProgramKernel(Kernel):
    """Takes its arrays by name."""

    def __init__(
        self,
        formula: Formula,
        dtype: DType,
        target: str,
        policy: Policy,
        constants: Mapping[str, Any],
    ) -> None:
        self._program, self._returns_tuple = formula.checked(dtype), formula.outputs is not None
        self._dtype = dtype
        constants = spelled_like(constants, self._program.inputs)
        self._constants = {
            name: constant_arrays.snapshot(self._as_array(name, x), name)
            for name, x in constants.items()
        }
        shapes = {name: tuple(array.shape) for name, array in self._constants.items()}
        formula = replace(formula, shapes={**formula.shapes, **shapes})
        workload, self._shapes = formula.workload(dtype), formula.shapes
        if changed := [name for name in workload.changed if name in constants]:
            raise ValueError(f"{changed[0]} is added to, so it cannot be a constant")
        layouts, self._finite = workload.layouts({}), self._program.tables.intersection(constants)
        for name, array in self._constants.items() if gpu_named(target) is None else ():
            if is_on_gpu(array):
                raise TypeError(f"{name} is on {place_of(array)}, but the kernel's target is cpu")
            self._check_type(name, array.dtype)
            layouts[name] = constant_arrays.best_layout(workload, layouts, name, this_cpu())
            own = convert(array, layouts[name].dtype)
            self._constants[name] = constant_arrays.laid_out(own, layouts[name])
            if is_all_finite(self._constants[name]):
                self._finite |= {name}
        self._names = {name: None for name in workload.inputs if name not in constants}
        self._own_workload, self._set_ups = self._with_constants(workload), SetUps()
        super().__init__(formula, dtype, target, policy, layouts)

    def _workload(self) -> Workload:
        return self._own_workload

    def _with_constants(self, workload: Workload) -> Workload:
        return replace(workload, finite=self._finite, constants=frozenset(self._constants))

    def __call__(self, /, *operands: Any, **named: Any) -> Any:
        """Arrays may have any strides, and narrower types. None stands for zeros.

        `out` takes the array to write, or a tuple with an array or None for each output.
        """
        if is_compiling():
            return traced(self._name, *operands, **named)
        outs = {} if "out" in self._names else self._outs(named.pop("out", None), named)
        if named.keys() != self._names.keys():
            named = spelled_like(named, self._names)
        if operands or named.keys() != self._names.keys():
            given = ", ".join([*named, *["one by position"] * bool(operands)]) or "none"
            raise TypeError(f"the kernel takes, by name: {', '.join(self._names)}; it got: {given}")
        every = {
            x: self._as_array(x, named[x]) if x in named else self._constants[x]
            for x in self._program.inputs
            if named.get(x, True) is not None
        }
        every |= outs
        present = tuple(every)
        for name in present[:1]:
            self._check_place(name, every[name])
        if not present and self._device:
            raise TypeError("on a GPU at least one input must be an array, to say which device")
        request, arrays = (self._request, present), list(every.values())
        bind = partial(self._bind, present)
        if not is_intercepted(arrays):
            try:
                result = run_program(request, arrays, present, bind)
                return (result,) if self._returns_tuple and type(result) is not tuple else result
            except NeedsAdapter:
                pass
        results = adapter().run_program(
            request, self._program, every, bind, self._sizes, self._dtype
        )
        return results if self._returns_tuple else results[0]

    def _outs(self, out: Any, named: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arrays that the caller gave for outputs that are not inputs too."""
        if out is None:
            return {}
        names, given = self._program.outputs, out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(names):
            raise TypeError(f"out needs an array or None for each of: {', '.join(names)}")
        outs = {x: array for x, array in zip(names, given, strict=True) if array is not None}
        for name, array in list(outs.items()):
            if name in self._names and outs.pop(name) is not named.get(name):
                raise TypeError(f"{name} is added to in place, so it cannot have another out")
            if not hasattr(array, "shape") or isinstance(array, np.generic):
                raise TypeError(f"the out for {name} must be an array, not {type(array).__name__}")
        return outs

    def _as_array(self, name: str, given: Any) -> Any:
        """A Python number takes the kernel's type, as it would take an array's."""
        if name in self._program.tables:
            return np.asarray(given) if type(given) in (int, list) else given
        is_plain = type(given) in (int, float) or (
            type(given) is complex and self._dtype.kind == "c"
        )
        return convert(np.asarray(given), self._dtype) if is_plain else given

    def _check_type(self, name: str, dtype: DType) -> None:
        if name in self._program.tables:
            if dtype.kind not in "iu":
                raise TypeError(f"{name} is an index array, so it cannot be {name_of(dtype)}")
        elif not can_cast(dtype, self._dtype, "safe"):
            raise TypeError(
                f"{name} has dtype {name_of(dtype)}, "
                f"which the kernel's {name_of(self._dtype)} cannot hold"
            )

    def _bind(self, present: Sequence[str], layouts: list[Layout]) -> Binding:
        seen = dict(zip(present, layouts, strict=True))
        outs = {name: x for name, x in seen.items() if name not in self._program.inputs}
        shapes, sizes = {name: x.shape for name, x in seen.items() if name not in outs}, self._sizes
        if not self._policy.fixes_shape:
            sizes = self._program.sizes_from(shapes, sizes)
        declared = self._shapes if self._policy.fixes_shape else {}
        workload = self._with_constants(self._program.bind(sizes, {**declared, **shapes}))
        for name in workload.changed:
            if name not in seen:
                raise TypeError(f"{name} is added to, so it cannot be None")
        for name in workload.tables - seen.keys():
            raise TypeError(f"{name} is an index array, so it cannot be None")
        for name, (shape, _, dtype) in outs.items():
            if dtype != self._dtype:
                raise TypeError(
                    f"the out for {name} must be {name_of(self._dtype)}, not {name_of(dtype)}"
                )
            if shape != (wanted := workload.shape_of(name)):
                raise ValueError(f"the out for {name} must have shape {wanted}, not {shape}")
        for name, (_, _, dtype) in seen.items():
            self._check_type(name, dtype)
            if name in workload.changed and dtype != self._dtype:
                raise TypeError(
                    f"{name} is added to, so it must be {name_of(self._dtype)}, "
                    f"not {name_of(dtype)}"
                )
        return Binding(workload, seen, self._policy, set_ups=self._set_ups)


def compile(
    problem: str,
    sizes: Mapping[str, int],
    *,
    dtype: Any = "float64",
    target: str = "cpu",
    dynamic: bool = False,
    precision: str | None = None,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Kernel:
    """Plans and builds `problem`, which is einsum subscripts or a program in index notation.

    `sizes` gives each index's extent. With `dynamic=True` each call takes its extents from its
    arrays instead. `target` is "cpu", "cuda", or an architecture: "cuda:sm_90", or, to export only,
    "hip:gfx942". The last three are for index notation: arrays that never change, what to return,
    and the inputs' shapes.
    """
    policy = ALWAYS_KERNELS.with_precision(precision)._replace(fixes_shape=not dynamic)
    if is_notation(problem):
        if not isinstance(constants or {}, Mapping):
            raise TypeError(
                f"constants must map names to arrays, not be {type(constants).__name__}"
            )
        return _ProgramKernel(
            make_formula(problem, sizes, shapes, outputs),
            kernel_dtype(dtype),
            target,
            policy,
            constants or {},
        )
    if any(option is not None for option in (constants, outputs, shapes)):
        raise ValueError("constants, outputs and shapes name tensors, so they need index notation")
    return _ContractionKernel(make_problem(problem, sizes), kernel_dtype(dtype), target, policy)
