"""Arrays in interpreted code. Each is a view of a cell, so NumPy's aliasing holds by itself.

Where paths join, an array is copied, though it may *be* one of several others. Such memories share
a source, and a write to one makes the others stale: to use those again ends the capture.

An array that has integers on one path and floats on another is held as floats. All that is loaded
from it carries that doubt (see `program/doubts.py`), and a write to it is guarded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.arrays.views import ArrayBox
from gradrules.core.layout import memory_order
from gradrules.core.levels import Box, concrete
from gradrules.core.values import DType, Plain, Shape
from gradrules.overdubbing.capture.state import Capture, RegionScope, Status, Unsettled
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.program.doubts import REASON, cast_doubt, doubt_about, has_fraction
from gradrules.program.region import INT, Access, Affine, Cell
from gradrules.program.regions.tracer import Uncapturable, fitted, is_weak
from gradrules.tracked import TrackedArray, TrackedScalar


class Memory:
    """The elements of an array and of its views. What changes along a path is in its `Status`."""

    def __init__(self, capture: Capture, cell: Cell, status: Status) -> None:
        self.cell, self.first_status, self.scope = cell, status, capture.scope
        self.birth = capture.now()
        self.sources: frozenset[object] = frozenset([self])  # all that it may really be
        self.original: Any = None  # the array from outside that it holds
        self.whole: ArrayRef | None = None  # and the reference to that
        self.is_writable, self.is_written = True, False
        self.pool: Pool | None = None
        self.narrow: type | None = None  # of its elements, on the paths where they are integers
        self.is_of_floats: Any = True  # a condition that rules out those paths

    @property
    def members(self) -> list[Memory]:
        return [self]


class Pool(Memory):
    """Arrays that a loop swaps. They lie in one cell, so a variable need carry only an offset."""

    def __init__(self, capture: Capture, first: Memory) -> None:
        super().__init__(capture, Cell((0,), first.cell.dtype), first.first_status)
        self.offsets: dict[Memory, int] = {}
        self.birth, self.sources, self.pool = 0, frozenset(), self

    @property
    def members(self) -> list[Memory]:
        return list(self.offsets)

    def take_in(self, memory: Memory) -> None:
        if memory.pool is None:
            (size,) = self.cell.shape
            self.offsets[memory], memory.pool = size, self
            self.cell.shape = (size + math.prod(memory.cell.shape),)
            self.scope.moves[memory.cell] = self.cell, size
            self.sources |= memory.sources
            self.narrow = self.narrow or memory.narrow


@dataclass(frozen=True, eq=False)
class ArrayRef:
    memory: Memory
    access: Access

    @property
    def shape(self) -> Shape:
        return self.access.shape

    @property
    def dtype(self) -> DType:
        return self.memory.cell.dtype

    @property
    def order(self) -> Shape:
        """Its axes, from the slowest in memory."""
        strides = self.access.strides
        if sum(n > 1 for n in self.shape) < 2 or 0 in strides:
            return tuple(range(len(strides)))
        return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def is_array(value: object) -> bool:
    return type(value) in (ArrayRef, np.ndarray, TrackedArray)


def entered(capture: Capture, value: Any) -> Any:
    """A value that is about to be computed with. Those from outside become the region's."""
    kind = type(value := capture.present(value))
    if kind is TrackedScalar:
        return capture.scalar(value)
    if kind is ArrayRef and value.memory.scope is not capture.scope:
        return _of_outer_scope(capture, value)
    return _imported(capture, value) if kind is np.ndarray or kind is TrackedArray else value


def _imported(capture: Capture, original: Any) -> ArrayRef:
    array = twin_or_self(original)
    plain, scope = concrete(array), capture.scope
    if plain.dtype.kind not in "biufc" or not plain.dtype.isnative:
        raise Uncapturable(f"it uses an array of {plain.dtype}")
    if isinstance(array, Box) and array._trace.closed is not None:
        raise Uncapturable("it uses a value whose trace has ended")
    if scope.outer is not None and not _is_given_to(scope, array):
        with capture.within(scope.outer):
            ref = _imported(capture, original)
        return _of_outer_scope(capture, ref)
    root = array._root if isinstance(array, ArrayBox) else None
    key = id(root), plain.ctypes.data, plain.shape, plain.strides, plain.dtype
    if key not in scope.arrays:
        with capture.tracer.block(scope.prologue):
            ref = scope.arrays[key] = new_array(capture, capture.operand(array, plain))
        memory = ref.memory
        memory.original, memory.birth = original, 0
        memory.first_status = memory.first_status._replace(is_known=root is None)
        memory.is_writable = plain.flags.writeable and not getattr(array, "_locked", False)
        memory.is_writable &= scope.outer is None and 0 not in plain.strides
    return scope.arrays[key]


def _is_given_to(scope: RegionScope, array: object) -> bool:
    """Whether an array is an argument from the operator that a scope is for."""
    assert scope.outer is not None
    return isinstance(array, Box) and array._trace.level >= scope.outer.tracer.level


def _of_outer_scope(capture: Capture, ref: ArrayRef) -> ArrayRef:
    """It cannot change while the inner region is recorded, so it is loaded once."""
    scope = capture.scope
    if scope.outer is None:
        raise Uncapturable("an array leaves a function that is differentiated in it")
    if ref not in scope.arrays:
        with capture.within(scope.outer):
            value = loaded(capture, entered(capture, ref))
        with capture.tracer.block(scope.prologue):
            given = capture.operand(value, concrete(value)) if isinstance(value, Box) else value
            scope.arrays[ref] = new_array(capture, given)
        scope.arrays[ref].memory.is_writable, scope.arrays[ref].memory.birth = False, 0
    return scope.arrays[ref]


def new_array(capture: Capture, value: Any) -> ArrayRef:
    """New memory with the contents and the layout of a stand-in, or of a constant."""
    plain = concrete(value)
    if plain.dtype.kind not in "biufc":
        raise Uncapturable(f"it makes an array of {plain.dtype}")
    order = tuple(memory_order(plain)) if plain.ndim > 1 else tuple(range(plain.ndim))
    cell = Cell(tuple(plain.shape[axis] for axis in order), plain.dtype)
    capture.tracer.store(cell, in_order(value, order))
    ref = on_cell(capture, cell, order, plain, not isinstance(value, Box))
    if (doubt := doubt_about(value)) is not None:
        doubt_dtype(capture, ref, doubt.narrow)
    return ref


def in_order(value: Any, order: Shape) -> Any:
    return value if list(order) == sorted(order) else np.transpose(value, order)


def on_cell(capture: Capture, cell: Cell, order: Shape, example: Plain, is_known: bool) -> ArrayRef:
    """The array that a cell holds, with its axes in this order."""
    contents = np.ascontiguousarray(np.transpose(example, order)).reshape(-1)
    memory = Memory(capture, cell, Status(contents, is_known))
    strides = Access.of(cell.shape).strides
    back = [order.index(axis) for axis in range(len(order))]
    access = Access(Affine(), example.shape, tuple(strides[i] for i in back))
    memory.whole = ArrayRef(memory, access)
    return memory.whole


def may_be(capture: Capture, ref: ArrayRef, sources: frozenset[object]) -> ArrayRef:
    """Note that a new array is a copy of one with these sources."""
    ref.memory.sources |= sources
    capture.merged.append(ref.memory)
    return ref


def doubt_dtype(capture: Capture, ref: ArrayRef, narrow: type) -> None:
    """Note that on some path a new array is one of integers, which would truncate a write.

    The condition is computed here, and not at each write in a loop. With no write it is dead code.
    """
    ref.memory.is_of_floats = has_fraction(loaded(capture, ref))
    ref.memory.narrow = narrow


def as_integer(capture: Capture, place: Affine) -> Any:
    terms = [capture.tracer.boxed(var) * scale for var, scale in place.terms.items()]
    return sum(terms, np.int64(place.constant))


def status_of(capture: Capture, memory: Memory) -> Status:
    if type(memory) is not Pool:
        return capture.arrays.get(memory, memory.first_status)
    each = [status_of(capture, member) for member in memory.members]
    contents = np.concatenate([status.contents for status in each])
    return Status(contents, False, any(status.is_stale for status in each))


def _window(contents: Plain, access: Access) -> Plain:
    """Examples need not agree with each other, so the start is moved to where it fits."""
    start = access.start.constant
    start += sum(scale * int(var.example) for var, scale in access.start.terms.items())
    if 0 in access.shape:
        return np.empty(access.shape, contents.dtype)
    reaches = [stride * (n - 1) for stride, n in zip(access.strides, access.shape, strict=True)]
    lowest, highest = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    start, size = min(max(start, lowest), contents.size - 1 - highest), contents.itemsize
    strides = [stride * size for stride in access.strides]
    return np.ndarray(access.shape, contents.dtype, contents, start * size, strides)


def _current(capture: Capture, memory: Memory) -> Status:
    if (status := status_of(capture, memory)).is_stale:
        raise Unsettled("it writes to an array that may or may not be another that it uses")
    return status


def example_of(capture: Capture, ref: ArrayRef) -> Plain:
    (example := _window(status_of(capture, ref.memory).contents, ref.access)).setflags(write=False)
    return example


def loaded(capture: Capture, ref: ArrayRef, as_scalar: bool = False, traced: bool = False) -> Any:
    """The present contents: a read-only stand-in, or a plain array if they never vary."""
    status, example = _current(capture, ref.memory), example_of(capture, ref)
    example = example[()] if as_scalar else example
    if not example.size or (status.is_known and not ref.access.start.terms and not traced):
        return example
    value = capture.tracer.load(ref.memory.cell, ref.access, example)
    cast_doubt(value, ref.memory.narrow)
    return value


def store(capture: Capture, ref: ArrayRef, value: Any) -> None:
    """`ref[...] = value`, for a number, a stand-in or a plain array."""
    memory = ref.memory
    capture.writes += 1
    for member in memory.members:
        if not member.is_writable:
            raise Uncapturable("it writes to an array that is read-only, or is in a list")
        capture.tracer.require(member.is_of_floats, REASON)
    given = np.asarray(concrete(value))
    if given.dtype.kind == "c" != ref.dtype.kind or given.dtype.kind not in "biufc":
        raise Uncapturable(f"it writes values of {given.dtype} into an array of {ref.dtype}")
    if is_weak(value) and ref.dtype.kind in "iu" and ref.dtype != INT:
        raise Uncapturable(f"it writes a number that may not fit into an array of {ref.dtype}")
    contents = _current(capture, memory).contents.copy()
    _window(contents, ref.access)[...] = concrete(value)
    if 0 in ref.shape:
        return
    capture.tracer.store(memory.cell, fitted(value, ref.shape, ref.dtype), ref.access)
    for member in memory.members:
        start = memory.offsets[member] if type(memory) is Pool else 0
        part = contents[start : start + math.prod(member.cell.shape)]
        capture.arrays[member], member.is_written = Status(part, False), True
    others = [*capture.merged, *[x for x in memory.sources if type(x) is Memory]]
    for other in others:
        is_apart = other is not memory and (other.pool is None or other.pool is not memory.pool)
        if is_apart and not other.sources.isdisjoint(memory.sources):
            capture.arrays[other] = status_of(capture, other)._replace(is_stale=True)


def as_view(capture: Capture, ref: ArrayRef, given: Plain, result: Any) -> ArrayRef:
    """A function's result, whose example shares memory with the one that `ref` gave it."""
    plain, size = concrete(result), given.itemsize
    strides = tuple(stride // size for stride in plain.strides)
    moving = sorted((abs(s), n) for s, n in zip(strides, plain.shape, strict=True) if n > 1)
    reach, repeats = 0, plain.dtype != given.dtype
    for stride, n in moving:
        repeats, reach = repeats or stride <= reach, reach + stride * (n - 1)
    if repeats:  # as a broadcast does, or a part of a complex array
        copy = may_be(capture, new_array(capture, result), ref.memory.sources)
        copy.memory.is_writable = False
        return copy
    start = ref.access.start + (plain.ctypes.data - given.ctypes.data) // size
    access = Access(start, plain.shape, strides)
    return ref if access == ref.access else ArrayRef(ref.memory, access)
