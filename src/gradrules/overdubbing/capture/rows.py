"""Lists that grow in a loop, or are indexed by what varies. Their items are the rows of cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.levels import Box
from gradrules.overdubbing.capture import containers
from gradrules.overdubbing.capture.cells import Cells, leaves_of
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import (
    Elements,
    Form,
    Joiner,
    Maybe,
    Number,
    Options,
    Parts,
    Same,
)
from gradrules.overdubbing.capture.memory import (
    Memory,
    entered,
    is_array,
    loaded,
    status_of,
)
from gradrules.overdubbing.capture.state import (
    Capture,
    ListKey,
    Lost,
    OneOf,
    Replan,
    Status,
    Unsettled,
)
from gradrules.overdubbing.capture.subscripts import position
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.program.region import Access, Affine, Cell
from gradrules.program.regions.tracer import NeedsConstant, varies

_FEW = 32  # items, which are stored one by one
_PLAIN = (float, int, np.float64, np.int64)


class Table:
    """Room for the items of one list."""

    def __init__(self, capture: Capture, form: Form, room: int) -> None:
        if type(form) is Lost:
            raise NeedsConstant(f"the items of a list differ: {form.reason}")
        self.form, self.room, self.storage = form, room, Cells(capture, max(room, 1))
        self.storage.provide(form, ())
        # It holds no array, but goes stale as one does that may be any of the items.
        self.memory = Memory(capture, Cell((), np.dtype(bool)), Status(np.empty(0), False))
        capture.merged.append(self.memory)
        self.grid: tuple[int, ...] | None = None  # its key in the plan, if it holds several lists
        self.key: ListKey | None = None  # its key there, if it grows
        self.is_written = True
        self.is_guessed = False  # a loop with no count fills it, so its room may not do


class Rows(NamedTuple):
    """The contents of a list that is in a table, with bounds on its length."""

    table: Table
    length: Any
    # Within a loop, these count from the bounds that it began with.
    least: int
    most: int
    start: Affine | None = None  # in the table, for a row of a grid


class HasRoom(NamedTuple):
    """The kind of the guard at an append."""

    key: ListKey | None
    room: int


class TooNarrow(NeedsConstant):
    """A table must be made again, for more items or for other ones."""

    def __init__(self, table: Table, form: Form, room: int) -> None:
        super().__init__("the items of a list differ in type or shape")
        self.table, self.form, self.room = table, form, room


def _are_plain(items: Sequence[Any]) -> bool:
    return set(map(type, items)).issubset(_PLAIN)


def common_form(capture: Capture, items: Sequence[Any], form: Form | None = None) -> Form:
    """No item stays itself in it, unless all are one."""
    joiner, seen = Joiner(capture, 0), set()
    if len(items) > _FEW and _are_plain(items):  # a long series: one of each type will do
        items = list(dict(zip(map(type, items), items, strict=True)).values())
        form = form or joiner.general(items[0])
    for item in items:
        if type(item) in _PLAIN and type(form) is Number:
            if type(item) in seen:
                continue
            seen.add(type(item))
        if type(item) is str and type(form) is Options and item in form.numbers:
            continue
        if is_array(item) and type(item) is np.ndarray and type(form) is Elements:
            if (item.shape, item.dtype) == (form.shape, form.dtype):
                continue
        form = joiner.first(item) if form is None else joiner.widened(form, item)
    return Lost("it is empty") if form is None else form


def as_rows(capture: Capture, items: Sequence[Any], form: Form, room: int) -> Rows:
    table = Table(capture, form, max(room, len(items)))
    if len(items) <= _FEW:
        for i, item in enumerate(items):
            _put(capture, table, Affine(i), item)
    else:
        _put_columns(capture, table, form, (), items)
    return Rows(table, len(items), len(items), len(items))


def _put_columns(
    capture: Capture, table: Table, form: Form, path: tuple[object, ...], items: Sequence[Any]
) -> None:
    if type(form) is Maybe:
        raise NeedsConstant("a long list has None among its items")
    if type(form) is Parts:
        if not issubclass(form.kind, tuple):
            table.storage.sources[path] = frozenset(map(id, items))
            capture.holders.update({id(item): item for item in items})
        parts = [list((containers.parts_of(capture, item) or {}).values()) for item in items]
        for i, each in enumerate(zip(*parts, strict=True)):
            _put_columns(capture, table, form.parts[i], (*path, i), each)
    elif type(form) is Options and OneOf in map(type, items):
        raise NeedsConstant(OneOf.reason)
    elif type(form) is Options:
        numbers = np.array([form.numbers[item] for item in items])
        capture.tracer.store(table.storage.cells[path], numbers, Access.of((len(items),)))
    elif type(form) is Number or type(form) is Elements:
        cell = table.storage.cells[path]
        column = _column(capture, table, items)
        if type(form) is Elements and list(form.order) != sorted(form.order):
            column = np.transpose(column, [0, *[axis + 1 for axis in form.order]])
        capture.tracer.store(cell, column, Access.of((len(items), *cell.shape[1:])))


def _column(capture: Capture, table: Table, items: Sequence[Any]) -> Any:
    """Values from outside are stacked there, so that the region has one input for them all."""
    tracer, is_inner = capture.tracer, capture.scope.outer is not None
    if _are_plain(items):
        return np.array(items)
    if is_inner or any(tracer.owns(x) or hasattr(x, "memory") for x in items):
        values = [entered(capture, item) for item in items]
        table.memory.sources = table.memory.sources.union(
            *[x.memory.sources for x in values if is_array(x)]
        )
        return np.stack([loaded(capture, x) if is_array(x) else x for x in values])
    capture.stacked += filter(is_array, items)
    items = list(map(twin_or_self, items))
    has_boxes = any(isinstance(item, Box) for item in items)
    return loaded(capture, entered(capture, np.stack(items) if has_boxes else np.array(items)))


def _check_not_stale(capture: Capture, table: Table) -> None:
    if status_of(capture, table.memory).is_stale:
        raise Unsettled("it writes to an array that it has put into a list")


def _put(capture: Capture, table: Table, row: Affine, value: object) -> None:
    _check_not_stale(capture, table)
    if (wider := common_form(capture, [value], table.form)) is not table.form:
        if table.grid is not None and type(wider) is Number:
            capture.plan.grids[table.grid] = capture.plan.grids[table.grid][0], wider
            raise Replan
        raise TooNarrow(table, wider, table.room)
    table.is_written = True
    leaves = dict(leaves_of(capture, table.form, value, ()))
    table.storage.put(leaves, True, row)
    arrays = [leaf.sources for leaf in leaves.values() if leaf.value is not None]
    table.memory.sources = table.memory.sources.union(*arrays)
    for leaf in leaves.values():
        if leaf.value is None:  # a container, which must now stay as it is
            capture.note_copy(table, [capture.holders[x] for x in leaf.sources])  # type: ignore[index]


def _place(capture: Capture, rows: Rows, index: Any) -> Affine:
    if rows.start is None:
        return position(capture, index, rows.length, rows.table.room)
    return rows.start + position(capture, index, rows.length, rows.length)


def item_at(capture: Capture, rows: Rows, index: Any) -> Any:
    _check_not_stale(capture, table := rows.table)
    row = _place(capture, rows, index)
    for path, form in table.storage.forms.items():
        if type(form) is Elements:
            table.storage.sources[path] = table.memory.sources
    return table.storage.get(table.form, (), row)


def set_at(capture: Capture, rows: Rows, index: Any, value: object) -> None:
    _put(capture, rows.table, _place(capture, rows, index), value)


def appended(capture: Capture, rows: Rows, value: object) -> Rows:
    table, length = rows.table, rows.length
    if rows.start is not None:
        raise NeedsConstant("it appends to a row of a table")
    if rows.most >= table.room:
        raise TooNarrow(table, table.form, rows.most + 1)
    if varies(length):
        reason = "a list outgrows the room that it was given"
        capture.tracer.require(length < table.room, reason, kind=HasRoom(table.key, table.room))
    _put(capture, table, position(capture, length, table.room, table.room), value)
    return Rows(table, length + 1, rows.least + 1, rows.most + 1)


def stacked(capture: Capture, rows: Rows) -> Any:
    """`np.array` of the list."""
    _check_not_stale(capture, rows.table)
    if type(rows.length) is not int or not rows.length:
        raise NeedsConstant("it makes an array of a list whose length varies")

    def column(form: Form, path: tuple[object, ...]) -> Any:
        if type(form) is Same and type(form.value) in _PLAIN:
            return np.full(rows.length, form.value)
        if type(form) is Parts and form.kind in (tuple, list):
            return np.stack([column(part, (*path, i)) for i, part in enumerate(form.parts)], 1)
        if type(form) is not Number and type(form) is not Elements:
            raise NeedsConstant("it makes an array of a list of objects")
        values = columns(capture, rows, rows.length)[path]
        if type(form) is Elements and list(form.order) != sorted(form.order):
            values = np.transpose(values, [0, *[1 + i for i in np.argsort(form.order).tolist()]])
        return values

    return column(rows.table.form, ())


def may_be_integers(form: Form) -> bool:
    """Whether an array of such items is one of integers on some path."""
    if type(form) is Parts:
        return all(map(may_be_integers, form.parts))
    if type(form) is Number or type(form) is Elements:
        return form.dtype.kind in "biu" or form.narrow not in (None, float)
    return type(form) is Same and isinstance(form.value, (int, np.integer))


def columns(capture: Capture, rows: Rows, length: int) -> dict[tuple[object, ...], Any]:
    """The first rows of each cell."""
    storage, found = rows.table.storage, {}
    for path, cell in storage.cells.items():
        form, shape = storage.forms[path], (length, *cell.shape[1:])
        example = np.asarray(storage.examples[path], cell.dtype)
        example = np.transpose(example, form.order) if type(form) is Elements else example
        found[path] = capture.tracer.load(
            cell, Access.of(shape, rows.start), np.broadcast_to(example, shape).copy()
        )
    return found


def for_reading(capture: Capture, contents: Any) -> Rows:
    """A list's or a tuple's items, where any of them can be picked."""
    if type(contents) is Rows:
        return contents
    return as_rows(capture, contents, common_form(capture, contents), 0)


def row_size(form: Form) -> int:
    if type(form) is Parts:
        return sum(map(row_size, form.parts))
    return math.prod(form.shape) if type(form) is Elements else 1


def is_list_contents(value: object) -> bool:
    return type(value) is Items or type(value) is Rows
