"""Putting the kernels to work, with the Python calls between them.

The result is again a program, in which each run of kernels is one step. The NumPy engine compiles
that, so whatever has no kernel is handled once, there.
"""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.core.values import Function, Plain, Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import toolchain
from gradrules.program.engines.native.graph import Buffer, GraphNode, Group
from gradrules.program.engines.native.library import with_library
from gradrules.program.engines.native.regions import LoweringWithRegions
from gradrules.program.engines.native.schedule import schedule
from gradrules.program.engines.native.table import Call, CallTable, kernels_in
from gradrules.program.engines.native.tiling import kernels_of
from gradrules.program.engines.python import compile_python, describe_calls
from gradrules.program.ir import Block, Step, Var, map_vars

_MAX_LINES = 12_000  # of distinct C, which takes a few seconds to compile
_LONG_RUN = 20_000  # operations, from which releasing the GIL is worth its cost
_CALL_COST = 20  # operations, for each element of an inner loop
_MAX_KEPT_ARRAYS = 32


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


def _emit(groups: list[Group]) -> list[list[Call]] | None:
    """The calls of each run of groups between Python's steps, unless their C is too long."""
    runs = [list(run) for is_native, run in itertools.groupby(groups, _is_native) if is_native]
    found: list[list[Call]] = []
    texts, lines = set[str](), 0
    for calls in kernels_of(runs):
        found.append([])
        for call in calls:
            found[-1].append(call)
            for text in {kernel.text for kernel in kernels_in(call)} - texts:
                texts.add(text)
                lines += text.count("\n") + 20 * text.count("#pragma omp")
            if lines > _MAX_LINES:
                return None
    return found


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


class _Linker:
    """Writes the program that calls the segments of the table, and what stayed in Python."""

    def __init__(
        self,
        program: Block,
        lowering: LoweringWithRegions,
        groups: list[Group],
        kernels: list[list[Call]],
        runs_once: bool,
    ) -> None:
        self._program, self._lowering = program, lowering
        self._groups, self._runs = groups, kernels
        self._table = CallTable([call for run in kernels for call in run], runs_once)
        self._table.keep += [*lowering.calls.pointers, lowering.calls.handlers]
        self._table_address = Var((), np.dtype(object), False)
        self._steps: list[Step] = []
        self._kept_arrays: list[Var] = []
        self._results = {node.buffer for node in lowering.results}

    def finish(self) -> tuple[Callable[..., Any], list[str]]:
        in_python, runs = [], iter(self._runs)
        for is_native, run in itertools.groupby(self._groups, _is_native):
            if is_native:
                self._segment(next(runs), _releases_gil(list(run)))
                continue
            for group in run:
                (node,) = group.nodes
                assert isinstance(node, g.PythonNode)
                in_python.append(node.step)
                self._python(node.step)
        outputs = [self._in_python(ref) for ref in self._program.outputs]
        inputs = [self._table_address, *self._kept_arrays, *self._program.inputs]
        linked = Block(inputs, self._steps, outputs, self._program.structure)
        replay = compile_python(linked, quiet=bool(in_python))
        workspaces = self._table.workspaces(self._kept_arrays)
        return workspaces.around(replay), list(self._describe(in_python))

    def _describe(self, in_python: list[Step]) -> Iterator[str]:
        table, threads = self._table, self._table.threads
        count = sum(len(kernels_in(call)) for run in self._runs for call in run)
        yield "engine: native"
        yield (
            f"fused: {len(self._program.steps) - len(in_python)} steps into {count} calls of "
            f"{len(table.addresses)} distinct kernels, "
            f"with {table.arena_bytes:,} bytes of workspace"
        )
        if threads:
            tiled = sum(len(band.kernels) for band in threads)
            yield f"tiled: {tiled} of the calls, on up to {max(threads.values())} threads"
        yield from self._lowering.calls.describe()
        yield describe_calls([*in_python, *self._lowering.in_python])

    def _add(self, op: Function, args: Sequence[Any], output: Var, view: bool = False) -> Var:
        self._steps.append(Step(op, args, {}, (output,)))
        self._steps[-1].view = view
        return output

    def _segment(self, calls: list[Call], without_gil: bool) -> None:
        address, arrays = self._table.add_segment(calls, without_gil)
        args = [address, self._table_address, *map(self._variable, arrays)]
        self._steps.append(Step(self._table.run_segment, args, {}, ()))

    def _variable(self, buffer: Buffer) -> object:
        """The array that is a buffer's memory in Python. At its first use it is allocated."""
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
        if buffer in self._results or len(self._kept_arrays) >= _MAX_KEPT_ARRAYS:
            return False
        self._kept_arrays.append(array)
        return True

    def _python(self, step: Step) -> None:
        args = [map_vars(self._in_python, arg) for arg in step.args]
        kwargs = map_vars(self._in_python, step.kwargs)
        self._steps.append(step.replaced(args, kwargs))
        if step.view and type(step.args[0]) is Var and step.args[0] in self._lowering.node_of:
            # Kernels update their buffers in place, which a view made in Python must not see.
            view = copy.copy(step.outputs[0])
            self._steps[-1].outputs = (view,)
            self._add(operator.methodcaller("copy"), (view,), step.outputs[0])

    def _in_python(self, ref: Any) -> object:
        """What a Python step, or the caller, is given for a Var."""
        node: GraphNode | None = self._lowering.node_of.get(ref) if type(ref) is Var else None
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


def _as_complex(array: Plain, dtype: Any) -> Plain:
    """Kernels interleave the parts along a last axis. What Python made is complex already."""
    return array if array.dtype == dtype else array.view(dtype)[..., 0]


def _window(array: Plain, shape: Shape, offset: int, strides: Shape) -> Plain:
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), offset, strides)
