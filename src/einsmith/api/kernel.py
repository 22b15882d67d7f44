"""`compile`: a contraction or a program, planned and built ahead of its first call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from einsmith.backends import PlannedForGpu, gpu_named, plan_for
from einsmith.frontends.formula import Formula, make_formula, spelled_like
from einsmith.frontends.notation import is_notation
from einsmith.frontends.presets import in_variant
from einsmith.frontends.problem import Problem, make_problem
from einsmith.ir.dtypes import DType, as_dtype, can_cast, convert, is_all_finite, name_of
from einsmith.ir.layouts import Layout
from einsmith.pytorch import is_compiling, refuse_tracing, untraced
from einsmith.reports.explanation.report import Explanation
from einsmith.runtime import recording
from einsmith.runtime.arrays import is_on_gpu, place_of, shape_of
from einsmith.runtime.options import Options, allows_tf32
from einsmith.runtime.plans import ALWAYS_KERNELS, Policy
from einsmith.runtime.programs import constants as constant_arrays
from einsmith.runtime.programs.calls import Request, call
from einsmith.runtime.programs.plans import usual_layouts
from einsmith.runtime.scales import make_scales
from einsmith.runtime.tensor_shortcuts import contract_by_shortcut
from einsmith.runtime.threads import get_num_threads
from einsmith.targets.cpu.source import can_write

TUNING_SECONDS = 10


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
        self._given.workload(dtype).check_limits()
        self._plan()

    @recording.recorded
    def _plan(self) -> None:
        recording.planning_starts()
        self._planned = plan_for(
            self._target, self._given, self._dtype, self._policy, get_num_threads(), self._layouts
        )
        self._planned.build()
        recording.planning_ends()
        recording.running(self._planned.work, runs=0)

    @abstractmethod
    def __call__(self, /, *operands: Any, **named: Any) -> Any: ...

    def _check_place(self, name: str, array: Any) -> None:
        if isinstance(self._planned, PlannedForGpu) and self._planned.target.device.gfx:
            raise TypeError(f"a kernel for {self._target} cannot be called from Python: export it")
        if is_on_gpu(array) != isinstance(self._planned, PlannedForGpu):
            raise TypeError(
                f"{name} is on {place_of(array)}, but the kernel's target is {self._target}"
            )

    @property
    def source(self) -> str:
        """The C or CUDA of each kernel that the plan uses, one translation unit after another."""
        lines = "\n".join(str(step.statement) for step in self._planned.plan.steps).splitlines()
        statements = "".join(f" * {line}\n" for line in lines)
        return f"/* The steps:\n *\n{statements} */\n" + "\n".join(self._planned.sources())

    def explain(self) -> Explanation:
        """The view, the tiles, the predicted time and traffic, and what was rejected."""
        return self._planned.explain()

    def tune(self, seconds: float = TUNING_SECONDS) -> Explanation:
        """Times the model's best candidates, and stores the winner for later calls."""
        from einsmith.tuning.tune import tune

        report = tune(self._given, self._dtype, self._target, self._policy, seconds, self._layouts)
        self._plan()
        return report

    def export(
        self,
        folder: str | PathLike[str],
        name: str = "contraction",
        *,
        layout: str = "row-major",
        overwrite: bool = False,
    ) -> list[Path]:
        """Writes source that builds without einsmith. Constants become ordinary inputs.

        A file that einsmith did not write is replaced only with `overwrite`.
        """
        from einsmith.export.folder import Destination
        from einsmith.export.package import write_export

        problem, device = in_variant(self._given, "forward", layout), gpu_named(self._target)
        target = Destination(Path(folder), name, overwrite)
        return write_export(problem, self._dtype, device, self._policy, get_num_threads(), target)

    def __repr__(self) -> str:
        sizes = " ".join(f"{index}={extent}" for index, extent in self._sizes.items())
        return f"<einsmith.Kernel {' '.join(self._text.split())} {sizes} {name_of(self._dtype)}>"


class _Contraction(Kernel):
    """Takes its operands by position."""

    def __init__(self, problem: Problem, dtype: DType, target: str, policy: Policy) -> None:
        self._problem, self._shapes = problem, problem.shapes if policy.fixes_shape else None
        super().__init__(problem, dtype, target, policy, {})

    def __call__(self, *operands: Any, out: Any = None, alpha: Any = 1, beta: Any = 0) -> Any:
        """`alpha * product + beta * out`. Operands may have any strides, and narrower types."""
        if is_compiling():
            return untraced(self, *operands, out=out, alpha=alpha, beta=beta)
        refuse_tracing(operands)
        if len(operands) != len(self._problem.subscripts.inputs):
            count = len(self._problem.subscripts.inputs)
            raise TypeError(f"{self._text!r} takes {count} operand(s), not {len(operands)}")
        for at, expected in enumerate(self._shapes or ()):
            if (shape := shape_of(operands[at], at)) != expected:
                if operands[at] is None:
                    raise TypeError(f"operand {at} is None, which only index notation takes")
                raise ValueError(self._wrong_shape(at, shape, expected))
        self._check_place("operand 0", operands[0])
        options = Options(out, self._dtype, policy=self._policy, scales=make_scales(alpha, beta))
        return contract_by_shortcut(self._text, operands, options)

    def _wrong_shape(self, at: int, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
        labels = self._problem.subscripts.inputs[at]
        sizes = ", ".join(
            f"{label}={extent}" for label, extent in zip(labels, expected, strict=True)
        )
        return (
            f"operand {at} has shape {shape}, but was compiled for ({sizes}); "
            "compile with dynamic=True to take any extents"
        )


class _Program(Kernel):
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
        self._dtype, self._key, threads = dtype, object(), get_num_threads()
        constants = spelled_like(constants, self._program.inputs)
        self._constants = {
            name: constant_arrays.snapshot(self._as_array(x), name) for name, x in constants.items()
        }
        shapes = {name: tuple(array.shape) for name, array in self._constants.items()}
        formula = replace(formula, shapes={**formula.shapes, **shapes})
        workload, self._shapes = formula.workload(dtype), formula.shapes
        if changed := [name for name in workload.changed if name in constants]:
            raise ValueError(f"{changed[0]} is added to, so it cannot be a constant")
        layouts, self._finite = usual_layouts(workload), frozenset[str]()
        for name, array in self._constants.items() if gpu_named(target) is None else ():
            if is_on_gpu(array):
                raise TypeError(f"{name} is on {place_of(array)}, but the kernel's target is cpu")
            self._check_type(name, array.dtype)
            layouts[name] = constant_arrays.best_layout(workload, layouts, name, threads)
            self._constants[name] = constant_arrays.laid_out(convert(array, dtype), layouts[name])
            if is_all_finite(self._constants[name]):
                self._finite |= {name}
        self._names = {name: None for name in workload.inputs if name not in constants}
        super().__init__(formula, dtype, target, policy, layouts)

    def __call__(self, /, *operands: Any, **named: Any) -> Any:
        """Arrays may have any strides, and narrower types. None stands for zeros."""
        if is_compiling():
            return untraced(self, *operands, **named)
        refuse_tracing(named.values())
        if named.keys() != self._names.keys():
            named = spelled_like(named, self._names)
        if operands or named.keys() != self._names.keys():
            given = ", ".join([*named, *["one by position"] * bool(operands)]) or "none"
            raise TypeError(f"the kernel takes, by name: {', '.join(self._names)}; it got: {given}")
        every = {
            x: self._as_array(named[x]) if x in named else self._constants[x]
            for x in self._program.inputs
            if named.get(x, True) is not None
        }
        present = tuple(every)
        for name in present[:1]:
            self._check_place(name, every[name])
        if not present and isinstance(self._planned, PlannedForGpu):
            raise TypeError("on a GPU at least one input must be an array, to say which device")
        results = call((self._key, present), every, partial(self._request, present), self._policy)
        return tuple(results) if self._returns_tuple else results[0]

    def _as_array(self, given: Any) -> Any:
        """A Python number takes the kernel's type, as it would take an array's."""
        is_plain = type(given) in (int, float) or (
            type(given) is complex and self._dtype.kind == "c"
        )
        return convert(np.asarray(given), self._dtype) if is_plain else given

    def _check_type(self, name: str, dtype: DType) -> None:
        if not can_cast(dtype, self._dtype, "safe"):
            raise TypeError(
                f"{name} has dtype {name_of(dtype)}, "
                f"which the kernel's {name_of(self._dtype)} cannot hold"
            )

    def _request(self, present: Sequence[str], layouts: list[Layout]) -> Request:
        seen = dict(zip(present, layouts, strict=True))
        shapes, sizes = {name: layout.shape for name, layout in seen.items()}, self._sizes
        if not self._policy.fixes_shape:
            sizes = self._program.sizes_from(shapes, sizes)
        declared = self._shapes if self._policy.fixes_shape else {}
        workload = replace(self._program.bind(sizes, {**declared, **shapes}), finite=self._finite)
        for name in workload.changed:
            if name not in seen:
                raise TypeError(f"{name} is added to, so it cannot be None")
        for name, (_, _, dtype) in seen.items():
            self._check_type(name, dtype)
            if name in workload.changed and dtype != self._dtype:
                raise TypeError(
                    f"{name} is added to, so it must be {name_of(self._dtype)}, "
                    f"not {name_of(dtype)}"
                )
        return Request(workload, seen, identity=(self._key, *sizes.values()))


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
    policy = ALWAYS_KERNELS._replace(allows_tf32=allows_tf32(precision), fixes_shape=not dynamic)
    if is_notation(problem):
        if not isinstance(constants or {}, Mapping):
            raise TypeError(
                f"constants must map names to arrays, not be {type(constants).__name__}"
            )
        return _Program(
            make_formula(problem, sizes, shapes, outputs),
            kernel_dtype(dtype),
            target,
            policy,
            constants or {},
        )
    if any(option is not None for option in (constants, outputs, shapes)):
        raise ValueError("constants, outputs and shapes name tensors, so they need index notation")
    return _Contraction(make_problem(problem, sizes), kernel_dtype(dtype), target, policy)
