"""Launches one schedule's kernel, with as little work on the host as can be."""

import struct
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from einsmith.runtime.cpu.native import aligned_memory
from einsmith.runtime.gpu.driver import Card, api, check
from einsmith.runtime.gpu.tensor_maps import encode_map
from einsmith.runtime.scales import UNSCALED, Scales
from einsmith.targets.gpu.constants import AnyGpuSchedule
from einsmith.targets.gpu.schedule import GpuSchedule, flatten
from einsmith.targets.gpu.source import kernel_source

# The parameters lie in one buffer: `Call` (kernels/digits.cuh), two tensor maps, and the shape.
_POINTERS, _CONJUGATES = struct.Struct("QQQ"), struct.Struct("24xii")
_ALPHA, _BETA, _MAPS, _SHAPE = 32, 48, (128, 256), 384
_EXTRAS, _ABSENT = 64, 112


def _grid(schedule: AnyGpuSchedule, card: Card, fixes_shape: bool) -> tuple[Any, ...]:
    """The first arguments of cuLaunchKernel."""
    function = card.function(kernel_source(schedule, fixes_shape), schedule.family)
    return function, schedule.blocks, 1, 1, schedule.threads, 1, 1, schedule.shared_bytes


class ProductLauncher:
    def __init__(self, schedule: GpuSchedule, card: Card, fixes_shape: bool) -> None:
        self._cuda, self._schedule = api(), schedule
        self._grid = _grid(schedule, card, fixes_shape)

        digit_fields = 8 + len(schedule.product.extras) + len(schedule.product.bounds)
        unused = (schedule.digit_capacity - len(schedule.shape["digits"])) * digit_fields
        shape = array("q" if schedule.is_wide else "i", [*flatten(schedule.shape), *[0] * unused])
        memory, offset = aligned_memory(_SHAPE + len(shape) * shape.itemsize)
        self._buffer = memory.data[offset:]
        self._buffer[_SHAPE : _SHAPE + len(shape) * shape.itemsize] = shape.tobytes()
        _CONJUGATES.pack_into(self._buffer, 0, *schedule.product.conjugates)
        self._start = start = memory.ctypes.data + offset
        self._parameters = array("Q", [start, start + _SHAPE, *(start + at for at in _MAPS)])
        self._parameters_address = self._parameters.buffer_info()[0]

        self._swapped, self._has_maps = schedule.product.swapped, any(schedule.tensor_maps)
        self._mapped: dict[int, tuple[int, Any]] = {}  # each tensor map, after its array's address
        self._set_scales(UNSCALED)
        self._lock = threading.Lock()  # the driver reads the buffer with the GIL released

    def run(
        self,
        a: int,
        b: int,
        c: int,
        scales: Scales,
        stream: int,
        extras: Sequence[int] = (),
        absent: int = 0,
    ) -> None:
        """Takes addresses. The card's context must be current."""
        if self._swapped:
            a, b = b, a
        with self._lock:
            _POINTERS.pack_into(self._buffer, 0, a, b, c)
            if extras:
                struct.pack_into(f"{len(extras)}Q", self._buffer, _EXTRAS, *extras)
            self._buffer[_ABSENT] = absent
            if scales is not self._scales:
                self._set_scales(scales)
            if self._has_maps:
                self._point_maps_at(a, b)
            answer = self._cuda.cuLaunchKernel(*self._grid, stream, self._parameters_address, 0)
        if answer[0]:
            check(answer, "launch a kernel")

    def _set_scales(self, scales: Scales) -> None:
        with np.errstate(over="ignore"):
            values = scales.as_array(self._schedule.product.sum_type)
        for at, value in zip((_ALPHA, _BETA), values, strict=True):
            self._buffer[at : at + values.itemsize] = value.tobytes()
        self._scales = scales

    def _point_maps_at(self, *addresses: int) -> None:
        for at, layout, address in zip(_MAPS, self._schedule.tensor_maps, addresses, strict=True):
            if layout is None:
                continue
            if at not in self._mapped:
                self._mapped[at] = address, encode_map(self._start + at, layout, address)
            last_address, tensor_map = self._mapped[at]
            if address != last_address:
                check(
                    self._cuda.cuTensorMapReplaceAddress(tensor_map, address), "move a tensor map"
                )
                self._mapped[at] = address, tensor_map


class ListLauncher:
    """The call of a fused kernel or a loop nest is a list of addresses and numbers."""

    def __init__(self, schedule: AnyGpuSchedule, card: Card, fixes_shape: bool) -> None:
        self._grid = _grid(schedule, card, fixes_shape)
        self._shape = array("q" if schedule.is_wide else "i", flatten(schedule.shape))

    def run(self, words: list[int], stream: int) -> None:
        call = array("q", words)
        parameters = array("Q", [call.buffer_info()[0], self._shape.buffer_info()[0]])
        answer = api().cuLaunchKernel(*self._grid, stream, parameters.buffer_info()[0], 0)
        check(answer, "launch a kernel")
