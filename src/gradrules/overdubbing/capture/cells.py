"""The cells in which a value of some form crosses from one block, or turn, to another."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradrules.core.levels import Box, concrete
from gradrules.overdubbing.capture import containers
from gradrules.overdubbing.capture.forms import (
    Elements,
    Form,
    Joiner,
    Maybe,
    Number,
    Offset,
    Options,
    Packed,
    Parts,
    Same,
    narrowest,
)
from gradrules.overdubbing.capture.memory import (
    ArrayRef,
    as_integer,
    doubt_dtype,
    entered,
    in_order,
    loaded,
    may_be,
    on_cell,
)
from gradrules.overdubbing.capture.state import Capture, Either, OneOf, Stretch
from gradrules.program.doubts import cast_doubt
from gradrules.program.region import BOOL, INT, Access, Affine, Cell
from gradrules.program.regions.integers import LARGEST, Bounds
from gradrules.program.regions.tracer import fitted

Path: TypeAlias = tuple[object, ...]  # from a form down to one of its leaves


class Leaf(NamedTuple):
    """What is to go into one cell."""

    value: Any
    sources: frozenset[object] = frozenset()  # the memories, or the containers, that it may be


def leaves_of(capture: Capture, form: Form, value: Any, path: Path) -> Iterator[tuple[Path, Leaf]]:
    """The parts of a value that vary, loaded. A container among them is only a source."""
    if type(form) is Maybe:
        is_like = type(value) is Either and value.absent is form.absent
        yield (
            (*path, Maybe),
            Leaf(capture.scalar(value.flag) if is_like else value is not form.absent),
        )
        if value is not form.absent:
            yield from leaves_of(capture, form.form, value.value if is_like else value, (*path, 0))
    elif type(form) is Number:
        yield path, Leaf(entered(capture, value))
    elif type(form) is Options:
        yield path, Leaf(_number_among(capture, form, value))
    elif type(form) is Elements:
        ref = entered(capture, value)
        yield path, Leaf(loaded(capture, ref), ref.memory.sources)
    elif type(form) is Offset:
        ref = entered(capture, value)
        start = ref.access.start + form.pool.offsets.get(ref.memory, 0)
        yield path, Leaf(as_integer(capture, start))
    elif isinstance(form, Packed):
        if type(value) is list:
            yield path, _as_source(capture, value)
        yield from leaves_of(capture, form.inner, form.pack(capture, value), (*path, 0))
    elif type(form) is Parts:
        if not issubclass(form.kind, tuple):
            yield path, _as_source(capture, value)
        parts = containers.parts_of(capture, value) or {}
        for i, (part, each) in enumerate(zip(form.parts, parts.values(), strict=True)):
            yield from leaves_of(capture, part, each, (*path, i))


def _as_source(capture: Capture, container: object) -> Leaf:
    capture.holders[id(container)] = container
    return Leaf(None, frozenset(map(id, [container, *capture.copies.get(id(container), [])])))


def _number_among(capture: Capture, form: Options, value: object) -> Any:
    if type(value) is not OneOf:
        return np.int64(form.numbers[value])
    index, numbers = capture.scalar(value.index), [form.numbers[x] for x in value.options]
    if numbers == list(range(len(numbers))):
        return index
    access = Access.of((), capture.tracer.integers.affine(index._node))
    return capture.tracer.load(np.array(numbers), access, np.int64(numbers[0]))


class Cells:
    """A cell for each leaf of some forms. With `room`, each holds that many in rows."""

    def __init__(self, capture: Capture, room: int | None = None) -> None:
        self.capture, self.room = capture, room
        self.cells: dict[Path, Cell] = {}
        self.forms: dict[Path, Number | Elements] = {}
        self.examples: dict[Path, Any] = {}
        self.sources: dict[Path, frozenset[object]] = {}
        self.narrow: dict[Path, type | None] = {}  # where more is known than a form says

    def surely_hold(self, leaves: dict[Path, Leaf]) -> None:
        """No earlier contents are left in their cells."""
        for path, leaf in leaves.items():
            self.sources[path] = leaf.sources
            if type(form := self.forms.get(path)) is Number:
                own: Any = Joiner(self.capture, 0).general(leaf.value)
                self.narrow[path] = narrowest(form, own) if type(own) is Number else form.narrow

    def provide(self, form: Form, path: Path) -> None:
        """Make the cells for a form."""
        if type(form) is Maybe:
            self.provide(Number(BOOL, False, np.True_), (*path, Maybe))
            self.provide(form.form, (*path, 0))
        elif type(form) is Offset or type(form) is Options:
            self.provide(Number(INT, False, np.int64(0)), path)
        elif isinstance(form, Packed):
            self.provide(form.inner, (*path, 0))
        elif type(form) is Parts:
            for i, part in enumerate(form.parts):
                self.provide(part, (*path, i))
        elif type(form) is Number or type(form) is Elements:
            shape = tuple(form.shape[axis] for axis in form.order) if type(form) is Elements else ()
            self.cells[path] = Cell(shape if self.room is None else (self.room, *shape), form.dtype)
            self.forms[path], self.examples[path] = form, form.example

    def access(self, path: Path, row: Affine | None) -> Access:
        shape = self.cells[path].shape[row is not None :]
        return Access.of(shape, row and row * int(np.prod(shape, dtype=int)))

    def put(self, leaves: dict[Path, Leaf], is_example: bool, row: Affine | None = None) -> None:
        """With `is_example`, later loads take these values as their examples."""
        for path, (value, sources) in leaves.items():
            self.sources[path] = self.sources.get(path, frozenset()) | sources
            if value is not None:
                form = self.forms[path]
                if is_example:
                    self.examples[path] = concrete(value)
                if type(value) is int and abs(value) > LARGEST:
                    value = float(value)
                value = in_order(value, form.order) if type(form) is Elements else value
                self.capture.tracer.store(self.cells[path], value, self.access(path, row))

    def get(self, form: Form, path: Path, row: Affine | None = None) -> Any:
        capture = self.capture
        if type(form) is Same:
            return form.value
        if type(form) is Maybe:
            flag = self._number((*path, Maybe), row)
            return Either(flag, form.absent, self.get(form.form, (*path, 0), row))
        if type(form) is Number:
            cast_doubt(number := self._number(path, row), self.narrow.get(path, form.narrow))
            return capture.tracer.as_python_number(number) if form.is_weak else number
        if type(form) is Options:
            index = self._number(path, row)
            capture.tracer.integers.bound(index._node, Bounds(0, len(form.options) - 1))
            return OneOf(index, form.options)
        if type(form) is Offset:
            start = Affine(0, [(self._number(path, row)._node, 1)])
            return ArrayRef(form.pool, Access(start, form.shape, form.strides))
        if type(form) is Elements:
            return may_be(
                capture, self._array(form, path, row), self.sources.get(path, frozenset())
            )
        if isinstance(form, Packed):
            built = form.unpack(capture, self.get(form.inner, (*path, 0), row))
        elif type(form) is Parts:
            parts = [self.get(part, (*path, i), row) for i, part in enumerate(form.parts)]
            built = containers.built(capture, form.kind, dict(zip(form.keys, parts, strict=True)))
        else:
            return form
        if not issubclass(type(built), (tuple, Stretch)):
            capture.note_copy(built, [capture.holders[x] for x in self.sources.get(path, ())])  # type: ignore[index]
        return built

    def _number(self, path: Path, row: Affine | None) -> Box:
        cell = self.cells[path]
        example = fitted(self.examples[path], (), cell.dtype)
        return self.capture.tracer.load(cell, self.access(path, row), example)  # type: ignore[no-any-return]

    def _array(self, form: Elements, path: Path, row: Affine | None) -> ArrayRef:
        tracer, cell, example = self.capture.tracer, self.cells[path], self.examples[path]
        if row is not None:
            access, rows, cell = self.access(path, row), cell, copy.copy(cell)
            cell.shape = access.shape
            tracer.store(cell, tracer.load(rows, access, np.transpose(example, form.order)))
        ref = on_cell(self.capture, cell, form.order, example, False)
        if form.narrow is not None:
            doubt_dtype(self.capture, ref, form.narrow)
        ref.memory.is_writable = row is None and all(
            getattr(source, "is_writable", True) for source in self.sources.get(path, ())
        )
        return ref
