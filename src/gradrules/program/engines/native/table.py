"""The table that runtime.c runs: for each call, the address of its kernel and of each operand.

Each replay that runs at the same time has a *workspace*: an arena, and a copy of the table that
points into it. The addresses of Python's arrays are *patched* into that copy at each call.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from gradrules.core.pointers.c_functions import address_of
from gradrules.core.pointers.numba_functions import raise_reported
from gradrules.core.values import Operand, Plain
from gradrules.program.engines.native import services, toolchain
from gradrules.program.engines.native.arena import ALIGNMENT, plan_arena, rounded_up
from gradrules.program.engines.native.emit import Kernel
from gradrules.program.engines.native.graph import Buffer
from gradrules.program.engines.native.library import with_library
from gradrules.program.engines.native.tiling import Tiled
from gradrules.program.ir import GuardMiss, Var

Call = Kernel | Tiled
_TILE = ", int64_t lo, int64_t hi, int64_t chunk, char *local"
_API = (
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyLong_AsVoidPtr", "PyLong_FromLong"),
    *("PyObject_CallFunctionObjArgs", "Py_DecRef", "PyErr_Clear", "PyErr_SetNone"),
    *("PyErr_Occurred", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread"),
    "PyCFunction_NewEx",
)


def kernels_in(call: Call) -> list[Kernel]:
    return call.kernels if isinstance(call, Tiled) else [call]


def thread_count() -> int:
    """The first number of $OMP_NUM_THREADS, or else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CallTable:
    """Compiles the kernels and plans the arena. The calls are then entered, segment by segment."""

    def __init__(self, calls: Sequence[Call], runs_once: bool) -> None:
        texts = {kernel.text: kernel.is_tiled for call in calls for kernel in kernels_in(call)}
        functions = [
            f"void **k{i}(void **p{_TILE * is_tiled}) {{\n{text}\n}}\n"
            for i, (text, is_tiled) in enumerate(texts.items())
        ]
        library = toolchain.load(with_library("".join([services.ASK, *functions])), runs_once)
        self.addresses = {text: address_of(library[f"k{i}"]) for i, text in enumerate(texts)}
        self.run_segment = _runner(_compiled("runtime.c"))
        self.threads = {
            call: min(thread_count(), call.chunks) for call in calls if isinstance(call, Tiled)
        }
        room = max((band.local_bytes * n for band, n in self.threads.items()), default=0)
        self._local = Buffer((room,), np.dtype(bool))  # for the tiles of each band in turn
        used = [[x for k in kernels_in(call) for x in k.private_buffers()] for call in calls]
        self._local.offset = rounded_up(plan_arena(used), ALIGNMENT)
        self.arena_bytes = self._local.offset + room
        self.keep: list[object] = []  # whatever an entry points to, and must outlive the replay
        self._entries: list[int] = []
        self._in_arena: list[int] = []  # the places of the entries that are offsets there
        self._constants: dict[Buffer, int] = {}  # with their addresses

    @functools.cached_property
    def _run_band(self) -> int:
        return address_of(_compiled("pool.c").run_band)

    def add_segment(self, calls: Sequence[Call], without_gil: bool) -> tuple[int, list[Buffer]]:
        """Enter calls that run in one go. Returns their `segment`'s address, and its arrays."""
        entries, start = self._entries, len(self._entries)
        arrays: dict[Buffer, int] = {}
        patches: list[int] = []

        def enter(buffer: Buffer, offset: int) -> None:
            offset *= buffer.dtype.itemsize
            if buffer.constant is not None:
                if buffer not in self._constants:
                    self.keep.append(constant := _aligned(buffer.constant))
                    self._constants[buffer] = constant.ctypes.data
                offset += self._constants[buffer]
            elif buffer.offset >= 0:
                self._in_arena += [] if buffer.is_local else [len(entries)]
                offset += buffer.offset
            else:
                patches.extend((len(entries), arrays.setdefault(buffer, len(arrays)), offset))
            entries.append(offset)

        for call in calls:
            if isinstance(call, Tiled):  # see `band` in pool.c
                count = sum(1 + len(kernel.operands) for kernel in call.kernels)
                entries += self._run_band, count, call.length, call.tile
                entries += call.chunks, self.threads[call], call.local_bytes
                enter(self._local, 0)
            for kernel in kernels_in(call):
                entries.append(self.addresses[kernel.text])
                for operand in kernel.operands:
                    enter(*operand)
        header = [start, len(entries), without_gil, len(patches) // 3]
        segment = np.array([*header, *[buffer.nbytes for buffer in arrays], *patches], np.int64)
        self.keep.append(segment)
        return segment.ctypes.data, list(arrays)

    def workspaces(self, arrays: list[Var]) -> Workspaces:
        return Workspaces(self._entries, self._in_arena, self.arena_bytes, self.keep, arrays)


class Workspaces:
    """All that a replay keeps of the table. A call takes a free workspace, or makes another."""

    def __init__(
        self, table: list[int], in_arena: list[int], size: int, keep: object, arrays: list[Var]
    ) -> None:
        self._arrays = arrays  # that kernels and NumPy pass to each other
        self._table, self._in_arena = np.array(table, np.int64), np.array(in_arena, np.intp)
        self._size, self._keep = size, keep

    def _new(self) -> tuple[tuple[object, ...], Plain, Plain]:
        """The first arguments of a replay, and the memory that they point to."""
        arena, table = np.empty(self._size + ALIGNMENT, np.uint8), self._table.copy()
        table[self._in_arena] += rounded_up(arena.ctypes.data, ALIGNMENT)
        arrays = [np.empty(var.shape, var.dtype) for var in self._arrays]
        return (table.ctypes.data, *arrays), table, arena

    def around(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        """`replay` takes the table's address and the arrays before the program's inputs."""
        free: list[tuple[tuple[object, ...], Plain, Plain]] = []

        def run(*inputs: object) -> Any:
            try:
                workspace = free.pop()
            except IndexError:
                workspace = self._new()
            try:
                return replay(*workspace[0], *inputs)
            except GuardMiss:
                raise_reported()
                raise
            finally:
                free.append(workspace)

        return run


def _contiguous_copy(array: Operand) -> Plain:
    return np.array(array, order="C")


def _compiled(name: str) -> ctypes.PyDLL:
    return toolchain.load(resources.files(__package__).joinpath(name).read_text())


@functools.cache
def _runner(library: ctypes.PyDLL) -> Callable[..., Any]:
    pointers = [address_of(getattr(ctypes.pythonapi, name)) for name in _API]
    pointers += [id(GuardMiss), id(_contiguous_copy)]
    library.gradrules_runner.restype = ctypes.py_object
    return library.gradrules_runner((ctypes.c_void_p * len(pointers))(*pointers))  # type: ignore[no-any-return]


def _aligned(array: Plain) -> Plain:
    """A vector that straddles two lines of the cache takes twice as long to read."""
    if array.nbytes < 4 * ALIGNMENT or not array.ctypes.data % ALIGNMENT:
        return array
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % ALIGNMENT)
    moved[...] = array
    return moved
