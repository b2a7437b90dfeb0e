"""The end of a capture: the region's outputs, and the real objects that they go into."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from gradrules.arrays.methods import as_python
from gradrules.core.levels import Box, Recorder, concrete, decide
from gradrules.core.operands import is_inexact
from gradrules.core.operation import NO_KEYWORDS
from gradrules.core.reachable import MISSING, Reachable
from gradrules.core.telling import suspects
from gradrules.overdubbing import reading
from gradrules.overdubbing.capture import containers, rows
from gradrules.overdubbing.capture.aliases import watch_aliases
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import Elements, Form, Maybe, Number, Options, Parts, Same
from gradrules.overdubbing.capture.memory import (
    ArrayRef,
    Pool,
    as_integer,
    entered,
    loaded,
    status_of,
)
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import (
    Capture,
    Either,
    Lost,
    OneOf,
    Spot,
    Stretch,
    Unsettled,
)
from gradrules.overdubbing.promotion import twin_or_self, writable
from gradrules.overdubbing.syntax import runtime
from gradrules.program.copying import renamed
from gradrules.program.doubts import cast_doubt, doubt_about
from gradrules.program.ir import Step, identity
from gradrules.program.region import (
    INT,
    Cell,
    Compound,
    Load,
    Ref,
    Region,
    Steps,
    Store,
    free_vars,
)
from gradrules.program.regions.merging import with_only
from gradrules.program.regions.tidying import tidied
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable, fitted, is_weak, varies
from gradrules.program.regions.widening import widen

Maker = Callable[[], Any]  # of a real value, once the region has run


class Outputs:
    """Before the region runs, this finds its outputs, and a maker for each real value.

    Once `results` is set, the makers can be called, and the `effects` change the real objects.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.refs: list[Ref] = []
        self.results: list[Any] = []
        self.effects: list[Maker] = []
        self.aliases: list[tuple[Maker, frozenset[object]]] = []  # arrays, with their sources
        self.copied: list[object] = []  # containers that may be others, and those
        self._makers: dict[object, Maker] = {}

    def output(self, value: Any) -> Maker:
        value = fitted(value, value.shape, np.asarray(concrete(value)).dtype)
        self.refs.append(self.capture.tracer.ref(value))
        return functools.partial(lambda i: self.results[i], len(self.refs) - 1)

    def maker_of(self, value: Any) -> Maker:
        """What the value will be. One object stays one."""
        key = (value.memory, value.access) if type(value) is ArrayRef else id(value)
        if key not in self._makers:
            self.capture.holders[id(value)] = value
            self._makers[key] = lambda: value  # for a container that holds itself
            self._makers[key] = functools.cache(self._new_maker(value))
        return self._makers[key]

    def _new_maker(self, value: Any) -> Maker:
        capture, kind = self.capture, type(value)
        if kind is Lost:
            raise Unsettled(value.reason)
        if kind is OneOf:
            index = self.output(capture.scalar(value.index))
            return lambda: value.options[int(decide(index()))]
        if kind is Stretch:
            if value.padded is None:
                raise NeedsConstant(Stretch.reason)
            count, padded = self.maker_of(value.count), self.maker_of(value.padded)
            return lambda: padded()[: int(decide(count()))]
        if kind is Either:
            flag, present = self.output(capture.scalar(value.flag)), self.maker_of(value.value)
            holds = suspects if value.absent is MISSING else decide  # only None is a decision
            return lambda: present() if holds(flag()) else value.absent
        if isinstance(value, Box) and (capture.tracer.owns(value) or capture.scope.outer):
            return (
                self._array(entered(capture, value))
                if value.shape
                else self._number(capture.scalar(value))
            )
        if kind is ArrayRef:
            return self._array(entered(capture, value))
        if kind is slice:
            bounds = list(map(self.maker_of, (value.start, value.stop, value.step)))
            return lambda: slice(*[bound() for bound in bounds])
        if issubclass(kind, tuple) and containers.parts_of(capture, value) is not None:
            parts = list(map(self.maker_of, tuple.__iter__(value)))
            return functools.partial(_tuple, value, parts)
        if capture.birth(id(value)) > capture.scope.start or kind.__module__.startswith(
            __package__
        ):
            return self._filled(value)
        if kind is list:
            self.change_list(value)
        return lambda: value

    def _number(self, value: Any) -> Maker:
        result, doubt = self.output(value), doubt_about(value)

        def number() -> object:
            new = _as_python(result()) if is_weak(value) else result()
            cast_doubt(new, doubt and doubt.narrow, self.capture.origin)
            return new

        return number

    def _array(self, ref: ArrayRef) -> Maker:
        memory = ref.memory
        if type(memory) is Pool:
            return self._swapped(ref, memory)
        is_whole = memory.whole is not None and ref.access == memory.whole.access
        if is_whole and memory.original is not None:
            return lambda: memory.original
        value, order = loaded(self.capture, ref, traced=True), ref.order
        result: Maker
        if not varies(value):
            result = functools.cache(value.copy)
        elif list(order) != sorted(order):  # it keeps its layout
            lying = self.output(np.copy(np.transpose(value, order), "C"))
            result = functools.cache(lambda: np.transpose(lying(), np.argsort(order).tolist()))
        elif not value.shape:
            scalar = self.output(value)
            result = functools.cache(lambda: np.copy(scalar()))
        else:
            result = self.output(value)
        self.aliases.append((result, memory.sources))
        if memory.narrow is not None:
            self.effects.append(lambda: cast_doubt(result(), memory.narrow, self.capture.origin))
        return result

    def _swapped(self, ref: ArrayRef, pool: Pool) -> Maker:
        """One of the arrays of a pool: the original itself, by a guard, or else a copy."""
        offset = self.output(as_integer(self.capture, ref.access.start))
        wholes = {at: member.whole for member, at in pool.offsets.items()}
        arrays = {
            at: self.maker_of(x)
            for at, x in wholes.items()
            if x and x.access[1:] == ref.access[1:] and x.memory.original is not None
        }
        if len(arrays) < len(wholes):
            result = self.output(loaded(self.capture, ref))
            self.aliases.append((result, pool.sources))
            self.effects.append(lambda: cast_doubt(result(), pool.narrow, self.capture.origin))
            return result
        return lambda: arrays[int(decide(offset()))]()

    def _filled(self, value: Any) -> Maker:
        """A container that interpreted code has made."""
        capture = self.capture
        if id(value) in capture.copies:
            self.copied += [
                value,
                *[x for x in capture.copies[id(value)] if not capture.birth(id(x))],
            ]
        if type(value) is list:
            if getattr(found := containers.contents_of(capture, value), "start", None) is not None:
                raise Unsettled("a row that it picks from a table is used after it")
            items = self._items(found)
            self.effects.append(lambda: value.extend(items()))
        elif (parts := containers.parts_of(capture, value)) is not None:
            makers = {key: self.maker_of(part) for key, part in parts.items()}
            self.effects.append(lambda: containers.filled(value, _present(makers)))
        else:
            raise Uncapturable("a function or an iterator that it makes is used after it")
        return lambda: value

    def _items(self, contents: Any) -> Maker:
        if type(contents := self.capture.present(contents)) is Items:
            parts = list(map(self.maker_of, contents))
            return lambda: [part() for part in parts]
        table, length = contents.table, contents.length
        if status_of(self.capture, table.memory).is_stale:
            raise Unsettled("it writes to an array that it has put into a list")
        found = rows.columns(
            self.capture, contents, max(1, length if type(length) is int else table.room)
        )
        columns = {path: self.output(column) for path, column in found.items()}
        count = self.maker_of(length)
        for path, column in columns.items():
            if type(table.storage.forms[path]) is Elements:
                self.aliases += [(column, table.memory.sources)] * 2  # its rows may be one array
        self.copied += [
            x for x in self.capture.copies.get(id(table), ()) if not self.capture.birth(id(x))
        ]

        def items() -> list[Any]:
            n = int(decide(count()))
            return [self._row(table.form, (), columns, i) for i in range(n)]

        return items

    def _row(self, form: Form, path: tuple[object, ...], columns: dict[Any, Maker], i: int) -> Any:
        """An item of a list. The containers in it may be others, and are noted as copied."""
        if type(form) is Same:
            return form.value
        if type(form) is Maybe:
            is_there = decide(columns[*path, Maybe]()[i])
            return self._row(form.form, (*path, 0), columns, i) if is_there else form.absent
        if type(form) is Parts:
            parts = [self._row(part, (*path, k), columns, i) for k, part in enumerate(form.parts)]
            if issubclass(form.kind, tuple):
                return tuple.__new__(form.kind, parts)
            self.copied.append(new := form.kind.__new__(form.kind))
            return containers.filled(new, dict(zip(form.keys, parts, strict=True)))
        row = columns[path]()[i]
        if type(form) is Options:
            return form.options[int(decide(row))]
        if type(form) is Number:
            number = _as_python(row) if form.is_weak else row
            cast_doubt(number, form.narrow, self.capture.origin)
            return number
        assert type(form) is Elements
        cast_doubt(row, form.narrow, self.capture.origin)
        is_in_order = list(form.order) == sorted(form.order)
        return row if is_in_order else np.transpose(row, np.argsort(form.order).tolist())

    def change_list(self, items: list[Any]) -> None:
        spot = self.capture.spot(items, "items")
        contents = self.capture.values.get(spot)
        is_as_it_was = contents is None or (
            type(contents) is Rows and not contents.table.is_written
        )
        if not is_as_it_was and spot not in self._makers:
            self._makers[spot] = list
            new = self._items(contents)
            self.effects.append(lambda: _replace_items(items, self.capture.originals[spot], new()))

    def change(self, spot: Spot) -> None:
        """Have a real object get what interpreted code has assigned to it."""
        capture = self.capture
        holder, value = capture.holders[spot.holder], capture.values[spot]
        if spot.kind == "items":
            self.change_list(holder)
        elif spot.kind == "assigned":
            self.effects.append(self.maker_of(value))  # for its guard
        elif spot.counts:
            if (
                spot._replace(counts=False) in capture.originals
                or Spot(spot.holder, "items") in capture.originals
            ):
                raise Uncapturable(f"it both counts in {spot.key} and reads that")
            added = self.maker_of(value)
            self.effects.append(lambda: reading.count(spot.kind, holder, spot.key, added()))
        elif value is not capture.originals.get(spot, MISSING) or spot in capture.unread:
            new = self.maker_of(value)
            self.effects.append(lambda: _assign(holder, spot, new()))

    def write_back(self) -> None:
        """Have the arrays from outside get what has been written to them."""
        capture = self.capture
        memories = [ref.memory for ref in capture.scope.arrays.values()]
        if any(status_of(capture, memory).is_stale for memory in memories):
            raise Unsettled("it writes to an array that may or may not be one from before it")
        written = [memory for memory in memories if memory.is_written]
        unseen = Reachable(capture.unseen, watching=True) if capture.unseen else None
        for memory in written:
            others = [m.original for m in memories if m is not memory]
            others += [*capture.stacked, *(unseen.arrays if unseen else ())]
            if any(_overlap(memory.original, other) for other in others):
                raise Uncapturable("it writes to an array that it also reaches in another way")
            assert memory.whole is not None
            new = self.output(loaded(capture, memory.whole, traced=True))
            self.effects.append(functools.partial(self._write, memory.original, new))
        if unseen is not None:
            read = {id(x) for owner, place, _, _ in unseen.references for x in (owner, place)}
            read.update(map(id, (*unseen.containers, *capture.unseen)))
            keys = {key for _, _, key, _ in unseen.references}
            for spot in capture.values:
                is_read = spot.kind != "attribute" or spot.key in keys
                if spot.holder in read and is_read and not capture.birth(spot.holder):
                    raise Uncapturable("it changes something that a primitive or a rule reads")

    def _write(self, array: Any, new: Maker) -> None:
        """Integers and truths get a twin too, or a guard would fix all of them."""
        outside = self.capture.outside
        if not is_inexact(new()) and twin_or_self(array) is array and not outside.is_older(array):
            outside.ledger.integer_twins.append(self.capture.origin)
            writable(array, new(), kinds="biu")
        runtime.set_item(array, ..., new())

    def region(self) -> tuple[Region, list[Any]]:
        """With its operands."""
        scope = self.capture.scope
        body = _moved([*scope.prologue, *scope.tracer.steps], scope.moves)
        inputs = scope.tracer.inputs
        use_of_outputs = Step(identity, self.refs, NO_KEYWORDS, ())
        if not set(inputs).issuperset(free_vars([*body, use_of_outputs])):
            raise Uncapturable("a value leaves the block that it was computed in")
        region = tidied(Region(inputs, body, self.refs, self.capture.origin))
        region, takes = with_only(region, [True] * len(self.refs))
        operands = zip(itertools.compress(scope.operands, takes), widen(region), strict=True)
        return region, [x.astype(INT) if is_widened else x for x, is_widened in operands]

    def finish(self) -> None:
        """Once the real objects have their values."""
        arrays = [(result(), sources) for result, sources in self.aliases]
        watch_aliases(self.capture, arrays, self.copied)


def _overlap(a: Any, b: Any) -> bool:
    a, b = (concrete(twin_or_self(x)) for x in (a, b))
    return bool(np.may_share_memory(a, b) and np.shares_memory(a, b))


def _as_python(number: Any) -> object:
    if not varies(number):
        return number.item()
    if is_inexact(number) or not isinstance(number._trace, Recorder):
        return as_python(number)
    return number._trace.as_python_number(number.astype(number.dtype))


def _tuple(old: tuple[object, ...], parts: list[Maker]) -> object:
    new = [part() for part in parts]
    is_same = all(a is b for a, b in zip(new, tuple.__iter__(old), strict=True))
    return old if is_same else tuple.__new__(type(old), new)


def _present(makers: dict[object, Maker]) -> dict[object, object]:
    return {key: value for key, make in makers.items() if (value := make()) is not MISSING}


def _replace_items(items: list[Any], old: Items, new: list[Any]) -> None:
    if len(new) < len(old):
        del items[len(new) :]
    for i, (before, now) in enumerate(zip(old, new, strict=False)):
        if now is not before:
            runtime.set_item(items, i, now)
    if new[len(old) :]:
        runtime.resolve(items.extend)(new[len(old) :])


def _assign(holder: Any, spot: Spot, value: object) -> None:
    if value is MISSING:  # it had none before, either
        return
    if type(holder) is CellType:
        holder.cell_contents = value
    elif spot.kind == "item":
        runtime.set_item(holder, spot.key, value)
    else:
        setattr(runtime.changed_owner(holder), spot.key, value)


def _moved(steps: Steps, moves: dict[Cell, tuple[Cell, int]]) -> Steps:
    """With the cells that are in pools exchanged for their places there."""
    result: Steps = []
    for step in steps:
        cell = step.cell if type(step) is Store else step.source if type(step) is Load else None
        if isinstance(step, Compound):
            step = step.with_blocks([_moved(block, moves) for block in step.blocks])
        elif type(cell) is Cell and cell in moves:
            new: Any = renamed(step, lambda ref: ref)
            pool, offset = moves[cell]
            new.access = new.access._replace(start=new.access.start + offset)
            if type(new) is Store:
                new.cell = pool
            else:
                new.args = (pool,)
            step = new
        result.append(step)
    return result
