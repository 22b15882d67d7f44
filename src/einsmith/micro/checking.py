"""Checks the reader's float model against what `onnx.reference` makes of the file."""

import numpy as np
from numpy.typing import ArrayLike

from einsmith.integers import ceil_div
from einsmith.ir.dtypes import Array
from einsmith.micro.program.evaluate import in_floats
from einsmith.micro.program.lowering import lower
from einsmith.micro.program.steps import LoopProgram
from einsmith.micro.program.values import split_rows
from einsmith.micro.scales.spreads import spreads_of
from einsmith.models.graph import Graph
from einsmith.models.onnx.reference import OnnxReference
from einsmith.models.onnx.runnable import Runnable
from einsmith.models.onnx.values import OnnxValue, texts_of

# `onnx.reference` is slow, so it first runs on as many rows as these allow.
_CHECKED_ROWS, _CHECKED_ELEMENTS = 32, 1 << 17
_TOLERANCE = 1e-3  # It is a share of an output's spread.
_FLOAT32_ROUNDING = 1e-6  # It is a share of an output's size.


def _in_floats(graph: Graph, rows: Array) -> Array:
    return in_floats(lower(graph), rows)


class FileCheck:
    """Lets the float model stand in for the file only while they agree on a sample of rows."""

    def __init__(self, runnable: Runnable, notes: list[str]) -> None:
        self._runnable, self._reference = runnable, OnnxReference(runnable, _in_floats)
        self._names, self._notes = runnable.classes.names if runnable.classes else (), notes
        self.fault = ""  # It says where they part, if they do.

    def outputs(self, program: LoopProgram, rows: Array, own: Array) -> Array:
        """Takes the float model's outputs for the rows, and returns the file's."""
        try:
            with np.errstate(all="ignore"):
                return self._outputs(program, rows, own)
        except ValueError as error:
            note = f"the figures rest on einsmith's own reading, unchecked, since {error!s:.200}"
            self._notes += [note] * (note not in self._notes)
            return own

    def _outputs(self, program: LoopProgram, rows: Array, own: Array) -> Array:
        results = list(filter(None, self._runnable.results))
        count = np.clip(_CHECKED_ELEMENTS // max(1, self._reference.elements), 1, _CHECKED_ROWS)
        sample = slice(None, None, ceil_div(len(rows), int(count)))
        if len(results) < len(program.outputs):
            return own
        spreads = np.nan_to_num(spreads_of(program, own)[None], posinf=0)
        parts = (split_rows(x, program.outputs).values() for x in (own[sample], spreads))
        checks = list(zip(results, *parts, strict=True))
        for value, graph in self._runnable.inner:  # They show a fault that changes few outputs.
            found = _in_floats(graph, rows[sample])
            checks.append((value, found, np.median(abs(found))))
        wrong = next((x for x, *found in checks if not self._agrees(x, rows[sample], *found)), None)
        if wrong is None:
            return own
        call = self._reference.first_misread(wrong, rows[sample])
        where = f"{call.place:.200} ({call.proto.op_type:.80})" if call else "the model"
        fault = f"einsmith's version of {where} differs from the file's, even in floating point"
        if call and call.kind in ("Cast", "CastLike"):
            fault += ": it does not round to a float of 16 bits, so export the model in float32"
        self.fault = fault
        return np.hstack([self._values(x, rows) for x in results])

    def _values(self, wanted: OnnxValue, rows: Array) -> Array:
        values = self._reference.values(wanted, rows)
        if values.dtype.kind in "OSU":
            positions = {name: at for at, name in enumerate(self._names)}
            values = np.array([[positions.get(x, -1)] for x in texts_of(values)])
        return values.astype(np.float64)

    def _agrees(self, wanted: OnnxValue, rows: Array, own: Array, spreads: ArrayLike) -> bool:
        allowed = np.multiply(_TOLERANCE, spreads) + _FLOAT32_ROUNDING * abs(own)
        values = self._values(wanted, rows)
        return bool(((abs(values - own) <= allowed) | (values == own)).all())
