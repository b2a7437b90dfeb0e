"""Putting the kernels to work: memory, the table of calls, and the Python between them.

The result is again a program, in which each run of kernels is one step. The NumPy engine compiles
that, so whatever has no kernel is handled once, there.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from gradrules.core.containers import map_leaves
from gradrules.core.pointers.c_functions import address_of
from gradrules.core.pointers.numba_functions import raise_reported
from gradrules.core.values import Function, Operand, Plain, Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import services, toolchain
from gradrules.program.engines.native.arena import ALIGNMENT, plan_arena
from gradrules.program.engines.native.emit import Kernel
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group
from gradrules.program.engines.native.library import with_library
from gradrules.program.engines.native.regions import LoweringWithRegions
from gradrules.program.engines.native.schedule import schedule
from gradrules.program.engines.native.tiling import Tiled, kernels_of
from gradrules.program.engines.python import compile_python, describe_calls
from gradrules.program.ir import Block, GuardMiss, Step, Var

_MAX_LINES = 12_000  # of distinct C, which takes a few seconds to compile
_LONG_RUN = 20_000  # operations, from which releasing the GIL is worth its cost
_CALL_COST = 20  # operations, for each element of an inner loop
_MAX_KEPT_ARRAYS = 32
Call = Kernel | Tiled
_TILE = ", int64_t lo, int64_t hi, int64_t chunk, char *local"
_API = (
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyLong_AsVoidPtr", "PyLong_FromLong"),
    *("PyObject_CallFunctionObjArgs", "Py_DecRef", "PyErr_Clear", "PyErr_SetNone"),
    *("PyErr_Occurred", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread"),
    "PyCFunction_NewEx",
)


def compile_native(program: Block, runs_once: bool = False) -> tuple[Callable[..., Any], list[str]]:
    """The replay function, and some lines that describe it."""
    for fuse in (True, False):
        lowering = LoweringWithRegions(program)
        groups = schedule(lowering.nodes, lowering.results, fuse)
        if (kernels := _emit(groups)) is not None:
            result = _Linker(program, lowering, groups, kernels, runs_once).finish()
            for group in groups:
                group.nodes.clear()  # without these cycles, the collector has nothing to scan
            return result
    toolchain.load(with_library(""))  # a missing compiler is an error whatever the program
    reason = "engine: numpy, since too few loops repeat for their C to compile quickly"
    return compile_python(program), [reason, describe_calls(program.steps)]


def _is_native(group: Group) -> bool:
    return not isinstance(group.nodes[0], g.PythonNode)


def _parts(call: Call) -> list[Kernel]:
    return call.kernels if isinstance(call, Tiled) else [call]


def _emit(groups: list[Group]) -> list[list[Call]] | None:
    """The calls of each run of groups between Python's steps, unless their C is too long."""
    runs = [list(run) for is_native, run in itertools.groupby(groups, _is_native) if is_native]
    found: list[list[Call]] = []
    texts, lines = set[str](), 0
    for calls in kernels_of(runs):
        found.append([])
        for call in calls:
            found[-1].append(call)
            for text in {kernel.text for kernel in _parts(call)} - texts:
                texts.add(text)
                lines += text.count("\n") + 20 * text.count("#pragma omp")
            if lines > _MAX_LINES:
                return None
    return found


def thread_count() -> int:
    """The first number of $OMP_NUM_THREADS, or else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _releases_gil(groups: list[Group]) -> bool:
    work = sum(math.prod(group.shape) * len(group.nodes) for group in groups)
    calls = [node for group in groups for node in group.nodes if isinstance(node, g.CallNode)]
    pointers = [call.pointer for call in calls if call.pointer is not None]
    if any(call.holds_gil for call in calls):
        return False
    work += sum(call.work for call in calls)
    work += _CALL_COST * sum(
        math.prod(call.results[0].shape) for call in calls if call.pointer and call.results
    )
    # Who knows how long a C function or one with nogil=True takes, or what it waits for.
    return work > _LONG_RUN or any(pointer.convention != "loop" for pointer in pointers)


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


class _Workspaces:
    """An arena with a table that points into it, for each call that runs at the same time."""

    def __init__(
        self, table: list[int], in_arena: list[int], size: int, keep: list[Any], arrays: list[Var]
    ) -> None:
        self._arrays = arrays  # that kernels and NumPy pass to each other
        self._table, self._in_arena = np.array(table, np.int64), np.array(in_arena, np.intp)
        self._size, self._keep = size, keep  # the table holds the addresses of what is kept
        self.free: list[tuple[Any, ...]] = []

    def new(self) -> tuple[Any, ...]:
        arena, table = np.empty(self._size + ALIGNMENT, np.uint8), self._table.copy()
        table[self._in_arena] += -(-arena.ctypes.data // ALIGNMENT) * ALIGNMENT
        arrays = [np.empty(var.shape, var.dtype) for var in self._arrays]
        return (table.ctypes.data, *arrays), table, arena

    def around(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        free = self.free

        def run(*inputs: object) -> Any:
            try:
                workspace = free.pop()
            except IndexError:
                workspace = self.new()
            try:
                return replay(*workspace[0], *inputs)
            except GuardMiss:
                raise_reported()
                raise
            finally:
                free.append(workspace)

        return run


class _Linker:
    def __init__(
        self,
        program: Block,
        lowering: LoweringWithRegions,
        groups: list[Group],
        kernels: list[list[Call]],
        runs_once: bool,
    ) -> None:
        self.program, self.node_of = program, lowering.node_of
        self.groups, self.runs = groups, kernels
        self.calls = [call for run in kernels for call in run]
        self.texts = {k.text: k.is_tiled for call in self.calls for k in _parts(call)}
        functions = [
            f"void **k{i}(void **p{_TILE * is_tiled}) {{\n{text}\n}}\n"
            for i, (text, is_tiled) in enumerate(self.texts.items())
        ]
        library = toolchain.load(with_library("".join([services.ASK, *functions])), runs_once)
        self.addresses = {t: address_of(library[f"k{i}"]) for i, t in enumerate(self.texts)}
        self.run = _runner(_compiled("runtime.c"))
        self.threads = {
            call: min(thread_count(), call.chunks) for call in self.calls if isinstance(call, Tiled)
        }
        room = max((call.local_bytes * n for call, n in self.threads.items()), default=0)
        self.local = Buffer((room,), np.dtype(bool))  # for the tiles of each band in turn
        self.table_address = Var((), np.dtype(object), False)
        self.steps: list[Step] = []
        self.table: list[int] = []
        self.in_arena: list[int] = []
        self.constants: dict[Buffer, int] = {}
        self.by_pointer = lowering.calls
        self.keep: list[Any] = [*lowering.calls.pointers, lowering.calls.handlers]
        self.asked = lowering.in_python
        self.kept_arrays: list[Var] = []
        self.results = {node.buffer for node in lowering.results}

    def finish(self) -> tuple[Callable[..., Any], list[str]]:
        used = [[x for k in _parts(call) for x in k.private_buffers()] for call in self.calls]
        self.local.offset = -(-plan_arena(used) // ALIGNMENT) * ALIGNMENT
        size = self.local.offset + self.local.nbytes
        calls, runs = [], iter(self.runs)
        for is_native, run in itertools.groupby(self.groups, _is_native):
            if is_native:
                self._segment(next(runs), _releases_gil(list(run)))
                continue
            for group in run:
                (node,) = group.nodes
                assert isinstance(node, g.PythonNode)
                calls.append(node.step)
                self._python(node.step)
        outputs = [self._in_python(ref) for ref in self.program.outputs]
        inputs = [self.table_address, *self.kept_arrays, *self.program.inputs]
        replay = compile_python(
            Block(inputs, self.steps, outputs, self.program.structure), quiet=bool(calls)
        )
        count = sum(len(_parts(call)) for call in self.calls)
        summary = [
            "engine: native",
            f"fused: {len(self.program.steps) - len(calls)} steps into {count} calls "
            f"of {len(self.texts)} distinct kernels, with {size:,} bytes of workspace",
            *self._describe_bands(),
            *self.by_pointer.describe(),
            describe_calls([*calls, *self.asked]),
        ]
        return _Workspaces(self.table, self.in_arena, size, self.keep, self.kept_arrays).around(
            replay
        ), summary

    def _add(self, op: Function, args: Sequence[Any], output: Var, view: bool = False) -> Var:
        self.steps.append(Step(op, args, {}, (output,)))
        self.steps[-1].view = view
        return output

    @functools.cached_property
    def _run_band(self) -> int:
        return address_of(_compiled("pool.c").run_band)

    def _describe_bands(self) -> Iterator[str]:
        if self.threads:
            kernels = sum(len(band.kernels) for band in self.threads)
            yield f"tiled: {kernels} of the calls, on up to {max(self.threads.values())} threads"

    def _segment(self, calls: list[Call], without_gil: bool) -> None:
        table, start = self.table, len(self.table)
        arrays: dict[Buffer, int] = {}
        patches: list[int] = []

        def enter(buffer: Buffer, offset: int) -> None:
            offset *= buffer.dtype.itemsize
            if buffer.constant is not None:
                if buffer not in self.constants:
                    self.keep.append(constant := _aligned(buffer.constant))
                    self.constants[buffer] = constant.ctypes.data
                offset += self.constants[buffer]
            elif buffer.offset >= 0:
                self.in_arena += [] if buffer.is_local else [len(table)]
                offset += buffer.offset
            else:
                patches.extend((len(table), arrays.setdefault(buffer, len(arrays)), offset))
            table.append(offset)

        for call in calls:
            if isinstance(call, Tiled):  # see `band` in pool.c
                entries = sum(1 + len(kernel.operands) for kernel in call.kernels)
                table += self._run_band, entries, call.length, call.tile
                table += call.chunks, self.threads[call], call.local_bytes
                enter(self.local, 0)
            for kernel in _parts(call):
                table.append(self.addresses[kernel.text])
                for operand in kernel.operands:
                    enter(*operand)
        header = [start, len(table), without_gil, len(patches) // 3]
        segment = np.array([*header, *[buffer.nbytes for buffer in arrays], *patches], np.int64)
        self.keep.append(segment)
        args = [segment.ctypes.data, self.table_address, *map(self._variable, arrays)]
        self.steps.append(Step(self.run, args, {}, ()))

    def _variable(self, buffer: Buffer) -> object:
        if buffer.constant is not None:
            return buffer.constant.reshape(buffer.shape)
        if buffer.var is None:
            array = Var(buffer.shape, buffer.dtype, True)
            if not self._keeps_in_workspace(buffer, array):
                self._add(np.empty, (buffer.shape, buffer.dtype), array)
            buffer.var = array
        return buffer.var

    def _keeps_in_workspace(self, buffer: Buffer, array: Var) -> bool:
        """Keep an intermediate array in the workspace, so that a replay need not allocate it."""
        if buffer in self.results or len(self.kept_arrays) >= _MAX_KEPT_ARRAYS:
            return False
        self.kept_arrays.append(array)
        return True

    def _python(self, step: Step) -> None:
        def translate(value: object) -> Any:
            has_vars = Step(step.op, (value,), {}, ()).inputs()
            return map_leaves(self._in_python, value) if has_vars else value

        args, kwargs = list(map(translate, step.args)), translate(step.kwargs)
        self.steps.append(step.replaced(args, kwargs))
        if step.view and type(step.args[0]) is Var and step.args[0] in self.node_of:
            # Kernels update their buffers in place, which a view made in Python must not see.
            view = copy.copy(step.outputs[0])
            self.steps[-1].outputs = (view,)
            self._add(operator.methodcaller("copy"), (view,), step.outputs[0])

    def _in_python(self, ref: Any) -> object:
        """What a Python step, or the caller, is given for a Var."""
        node: GraphNode | None = self.node_of.get(ref) if type(ref) is Var else None
        if node is None or (isinstance(node, g.SourceNode) and node.buffer.var is ref):
            return ref
        base, offset, strides = g.as_window(node)
        array = self._variable(base.buffer)
        like = Var(ref.shape, ref.dtype, True)
        if base is not node:
            size = node.dtype.itemsize
            layout = (node.shape, offset * size, tuple(stride * size for stride in strides))
            array = self._add(_window, (array, *layout), like, view=True)
        elif isinstance(base, g.SourceNode):
            array = self._add(np.asarray, (array,), like, view=True)
        if ref.dtype.kind == "c":
            array = self._add(_as_complex, (array, ref.dtype), copy.copy(like), view=True)
        if ref.is_array:
            return array
        return self._add(operator.getitem, (array, ()), Var((), ref.dtype, False, ref.weak))


def _aligned(array: Plain) -> Plain:
    """A vector that straddles two lines of the cache takes twice as long to read."""
    if array.nbytes < 4 * ALIGNMENT or not array.ctypes.data % ALIGNMENT:
        return array
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % ALIGNMENT)
    moved[...] = array
    return moved


def _as_complex(array: Plain, dtype: Any) -> Plain:
    """Kernels interleave the parts along a last axis. What Python made is complex already."""
    return array if array.dtype == dtype else array.view(dtype)[..., 0]


def _window(array: Plain, shape: Shape, offset: int, strides: Shape) -> Plain:
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), offset, strides)
