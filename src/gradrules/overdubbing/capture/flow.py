"""Branches and loops whose way is not known: running each path, and joining what they assign."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from gradrules.callstack import user_line
from gradrules.core.levels import Box, concrete
from gradrules.core.reachable import MISSING
from gradrules.overdubbing.capture import rows
from gradrules.overdubbing.capture.cells import Cells, Leaf, Path, leaves_of
from gradrules.overdubbing.capture.containers import UNORDERED, Items, is_outside
from gradrules.overdubbing.capture.forms import Form, Joiner, Same, is_same
from gradrules.overdubbing.capture.memory import Memory
from gradrules.overdubbing.capture.rows import Rows, TooNarrow
from gradrules.overdubbing.capture.state import (
    Capture,
    ListKey,
    Raised,
    Snapshot,
    Spot,
    Status,
    Unsettled,
)
from gradrules.program.region import BOOL, INT, UNCAPTURED_ARM, Cell, If, Loop, Steps
from gradrules.program.regions.integers import LARGEST, Bounds
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable, fitted

_MOST_PASSES = 24
_SHORT_LIST = 32  # items, each of which is carried as a variable is
_ROOM = 1 << 15  # elements, for a list that a loop with no count appends to
_MOST_ROOM = 1 << 20  # and for one that is in other loops
_ENDLESS = 2**48  # turns, which no loop lives to make
_VALUE = Spot(0, "variable")  # that of a conditional expression


class Again(Exception):
    """The construct must be interpreted anew, now that more is known."""


class _Join:
    """What the paths of one construct have in common."""

    def __init__(self, capture: Capture, pools: bool = False) -> None:
        self.capture, self.start = capture, capture.now()
        self.joiner = Joiner(capture, self.start, pools)
        self.forms: dict[Spot, Form] = {}
        self._lists: dict[Spot, tuple[Form, int]] = {}  # that must be rows from the start
        self._tables: dict[rows.Table, Spot] = {}

    @functools.cached_property
    def _line(self) -> str:
        return user_line()

    def attempts(self) -> Iterator[Snapshot]:
        """The state from which to try, until one try ends the construct."""
        capture, before, steps = self.capture, self.capture.snapshot(), self.capture.tracer.steps
        length = len(steps)
        for _ in range(_MOST_PASSES):
            capture.restore(before)
            del steps[length:]
            for spot, (form, room) in self._lists.items():
                key = ListKey(self._line, rows.row_size(form))
                room = max(room, capture.plan.rooms.get(key, 0))
                new = rows.as_rows(capture, capture.earlier(spot, before.values), form, room)
                new.table.key = key
                capture.values[spot], self._tables[new.table] = new, spot
            self.start = self.joiner.start = capture.now()
            yield capture.snapshot()
        raise Unsettled("the types of its variables keep changing")

    def widen(self, narrow: TooNarrow) -> None:
        """For the next try. A table that another construct has made is that one's to widen."""
        if (spot := self._tables.get(narrow.table)) is None:
            raise narrow
        self._lists[spot] = narrow.form, narrow.room

    def changed(self, entry: Snapshot) -> list[Spot]:
        """The spots of older holders that the present path has assigned. Lists are made ready."""
        capture, found = self.capture, []
        for spot, value in capture.values.items():
            if capture.birth(spot.holder) < self.start:
                old = capture.earlier(spot, entry.values)
                if value is not old:
                    found.append(spot)
        for spot in found:
            old, new = capture.earlier(spot, entry.values), capture.values[spot]
            if type(old) is Rows and (type(new) is not Rows or new.table is not old.table):
                raise NeedsConstant("it replaces the items of a list that a loop has filled")
            if type(old) is Items and rows.is_list_contents(new):
                if type(new) is Rows or len(new) != len(old) or len(old) > _SHORT_LIST:
                    self._to_rows(spot, old, new)
        return found

    def _to_rows(self, spot: Spot, old: Items, new: Any) -> None:
        capture = self.capture
        if type(new) is Rows:
            self._lists[spot] = rows.common_form(capture, old, new.table.form), new.table.room
        else:
            self._lists[spot] = rows.common_form(capture, (*old, *new)), max(len(old), len(new))
        raise Again

    def leaves(self, values: dict[Spot, Any]) -> dict[Path, Leaf]:
        found: dict[Path, Leaf] = {}
        for spot, form in self.forms.items():
            value = _carried(self.capture.earlier(spot, values))
            found.update(leaves_of(self.capture, form, value, (spot,)))
        return found

    def storage(self) -> Cells:
        storage = Cells(self.capture)
        for spot, form in self.forms.items():
            storage.provide(form, (spot,))
        return storage

    def take(self, storage: Cells) -> None:
        """Give each spot what the cells hold."""
        capture = self.capture
        for spot, form in self.forms.items():
            value, old = storage.get(form, (spot,)), capture.earlier(spot, capture.values)
            capture.values[spot] = old._replace(length=value) if type(old) is Rows else value


def _carried(value: Any) -> Any:
    """The items of rows are in cells already."""
    return value.length if type(value) is Rows else value


class _Arm(NamedTuple):
    steps: Steps
    end: Snapshot
    changed: list[Spot]


def branch(capture: Capture, condition: Any, *arms: Callable[[], object]) -> Any:
    """The value of the first arm where a condition holds, and else that of the second."""
    if not isinstance(condition, Box):
        return arms[0]() if condition else arms[1]()
    condition, join = fitted(capture.scalar(condition), (), BOOL), _Join(capture)
    for entry in join.attempts():
        try:
            found = [_arm(join, entry, condition, i, arm) for i, arm in enumerate(arms)]
        except TooNarrow as narrow:
            join.widen(narrow)
        except Again:
            continue
        else:
            break
    failed = [i for i, arm in enumerate(found) if isinstance(arm, Uncapturable)]
    if len(failed) == 2:
        raise Raised(found[0].reason, None) if Raised in map(type, found) else found[0]
    if failed:
        (i,), error = failed, found[failed[0]]
        holds = condition if i else np.logical_not(condition)
        reason = f"an arm runs in which {error.reason}"
        capture.tracer.require(holds, reason, getattr(error, "error", None), UNCAPTURED_ARM)
        capture.tracer.steps += found[1 - i].steps
        capture.restore(found[1 - i].end)
    else:
        _merge(join, entry, condition, found)
    return capture.values.pop(_VALUE)


def _arm(join: _Join, entry: Snapshot, condition: Box, i: int, run: Callable[[], object]) -> Any:
    """An arm that cannot be captured is a guard, unless it is sure to fail."""
    capture = join.capture
    capture.restore(entry)
    is_taken = capture.is_real = entry.is_real and bool(concrete(condition)) != bool(i)
    try:
        with capture.tracer.block() as steps:
            capture.values[_VALUE] = run()
            return _Arm(steps, capture.snapshot(), join.changed(entry))
    except Uncapturable as error:
        if isinstance(error, NeedsConstant) or is_taken:
            raise
        return error


def _merge(join: _Join, entry: Snapshot, condition: Any, arms: Sequence[_Arm]) -> None:
    """Write the `If`. Each arm ends by storing what either has assigned, which is then loaded."""
    capture, tracer, joiner = join.capture, join.capture.tracer, join.joiner
    taken, flags = int(not concrete(condition)), {}
    _check_order_of_keys(capture, entry, arms)
    for spot in dict.fromkeys([_VALUE, *arms[0].changed, *arms[1].changed]):
        a, b = (_carried(capture.earlier(spot, arm.end.values)) for arm in arms)
        if type(a) is type(b) is bool and a != b:  # it is the condition itself, and needs no cell
            flags[spot] = condition if a else np.logical_not(condition)
            continue
        old = _carried(capture.earlier(spot, entry.values))
        form: Form | None = Same(old) if is_same(a, old) or is_same(b, old) else None
        form = Same(a) if is_same(a, b) else form
        for arm, value in zip(arms, (a, b), strict=True):
            capture.restore(arm.end)
            with tracer.block(arm.steps):
                form = joiner.first(value) if form is None else joiner.widened(form, value)
        join.forms[spot] = form  # type: ignore[assignment]
    storage = join.storage()
    for i, arm in enumerate(arms):
        capture.restore(arm.end)
        with tracer.block(arm.steps):
            storage.put(join.leaves(arm.end.values), i == taken)
    tracer.add(If(condition._node, arms[0].steps, arms[1].steps))
    capture.restore(arms[taken].end)
    _join_statuses(capture, arms[1 - taken].end, join.start)
    for spot in join.forms:
        a, b = (capture.earlier(spot, arm.end.values) for arm in arms)
        if type(a) is Rows:
            capture.values[spot] = a._replace(least=min(a.least, b.least), most=max(a.most, b.most))
    join.take(storage)
    capture.values.update({spot: tracer.as_python_number(flag) for spot, flag in flags.items()})


def _check_order_of_keys(capture: Capture, entry: Snapshot, arms: Sequence[_Arm]) -> None:
    new = [
        [x for x in arm.changed if x.kind == "item" and capture.earlier(x, entry.values) is MISSING]
        for arm in arms
    ]
    for holder in {spot.holder for spot in new[0]}:
        a, b = ([spot for spot in each if spot.holder == holder] for each in new)
        if b and a != b and not is_outside(capture, capture.holders[holder]):
            raise Unsettled(UNORDERED)


def _join_statuses(capture: Capture, other: Snapshot, start: int) -> bool:
    """Whether the other path has written to, or made stale, any more of the older arrays."""
    has_changed = False
    for memory, theirs in other.arrays.items():
        mine = capture.arrays.get(memory, memory.first_status)
        both = mine.is_known and theirs.is_known, mine.is_stale or theirs.is_stale
        if memory.birth < start and both != mine[1:]:
            capture.arrays[memory], has_changed = Status(mine.contents, *both), True
    return has_changed


class Turns(NamedTuple):
    """How many a loop makes."""

    count: Any  # None for any number
    stops: bool = False  # a turn may end it
    recomputes: bool = False


def loop(capture: Capture, turns: Turns, body: Callable[[Any], Any]) -> None:
    """`body` is given the number of the turn, and returns whether it is the last."""
    for pools in (False, True):
        join = _Join(capture, pools)
        try:
            with capture.tentatively():
                return _LoopCapture(join, turns, body).run()
        except Unsettled:
            if pools or not join.joiner.has_swaps:
                raise


class _LoopCapture:
    """Interprets the body until what it starts from has the forms of what it ends with."""

    def __init__(self, join: _Join, turns: Turns, body: Callable[[Any], Any]) -> None:
        self.join, self.capture, self.turns, self.body = join, join.capture, turns, body
        count, tracer = turns.count, self.capture.tracer
        self.count = count if count is None else fitted(count, (), INT)
        low, high = Bounds() if count is None else tracer.bounds(self.count)
        self.most = max(int(high), 0) if high < LARGEST else None
        self.least = 1 if count is None else int(max(0, min(low, 1) if turns.stops else low))
        self._sources: dict[Path, frozenset[object]] = {}  # that each array may have at the start
        self._listed: set[object] = set()  # and that the items of lists may have
        self._end: Snapshot | None = None

    def run(self) -> None:
        for entry in self.join.attempts():
            try:
                return self._attempt(entry)
            except TooNarrow as narrow:
                self.join.widen(narrow)
                self.join.forms.clear()
            except Again:
                continue

    def _attempt(self, entry: Snapshot) -> None:
        """Store the first values, then write a body that loads them and stores the next."""
        join, capture, tracer = self.join, self.capture, self.capture.tracer
        for spot in [s for s in join.forms if type(capture.earlier(s, entry.values)) is Rows]:
            length = capture.earlier(spot, entry.values).length
            join.forms[spot] = join.joiner.widened(Same(length), -1)
        storage = join.storage()
        storage.put(first := join.leaves(entry.values), True)
        for path, sources in self._sources.items():
            storage.sources[path] = storage.sources.get(path, frozenset()) | sources
        for table in _tables(capture):
            table.memory.sources |= self._listed
        if self._end is not None:
            _join_statuses(capture, self._end, join.start)
        until, index = Cell((), BOOL), tracer.stand_in(np.int64(0))
        tracer.store(until, False)
        tracer.integers.bound(
            index._node, Bounds(0, _ENDLESS if self.most is None else max(self.most - 1, 0))
        )
        capture.is_real &= self.count is None or bool(concrete(self.count) > 0)
        with tracer.block() as steps:
            join.take(storage)
            head = capture.snapshot()
            tracer.store(until, self.body(tracer.as_python_number(index)))
            self._settle(entry, head)
            last = join.leaves(capture.values)
            self._note_aliases(last)
            storage.put(last, True)
        step = Loop(
            None if self.count is None else tracer.ref(self.count), index._node, steps, self.most
        )
        step.args = (int(step.count),) if isinstance(step.count, np.integer) else step.args
        step.until, step.recomputes = until if self.turns.stops else None, self.turns.recomputes
        tracer.add(step)
        if self.least:  # then an array is no longer the one that it began with
            storage.surely_hold(first | last)
        self._leave(entry, head, storage)

    def _settle(self, entry: Snapshot, head: Snapshot) -> None:
        """Widen the forms to hold what the turn has assigned, and try again if any has changed."""
        join, capture = self.join, self.capture
        join.changed(entry)
        is_settled, end = True, capture.snapshot()
        for spot in dict.fromkeys([*join.forms, *join.changed(head)]):
            old = _carried(capture.earlier(spot, entry.values))
            form = join.forms.get(spot, Same(old))
            new = join.joiner.widened(form, _carried(capture.earlier(spot, end.values)))
            if new is not form:
                join.forms[spot], is_settled = new, False
        capture.arrays = dict(head.arrays)
        is_settled &= not _join_statuses(capture, end, join.start)
        capture.arrays, self._end = dict(end.arrays), end
        if any(m.original is not None and s.is_stale for m, s in end.arrays.items()):
            raise Unsettled("it writes to an array that may or may not be one from before it")
        if not is_settled:
            raise Again

    def _note_aliases(self, last: dict[Path, Leaf]) -> None:
        """The next turn may find an older array in a variable, or one array in two."""
        capture, start = self.capture, self.join.start
        found = {
            path: frozenset(x for x in leaf.sources if _birth(capture, x) < start)
            for path, leaf in last.items()
        }
        arrays = [
            (path, leaf.sources)
            for path, leaf in last.items()
            if leaf.value is not None and leaf.sources
        ]
        for (a, these), (b, those) in itertools.combinations(arrays, 2):
            if not these.isdisjoint(those):
                found[a], found[b] = found[a] | {(self, a, b)}, found[b] | {(self, a, b)}
        listed = set(self._listed)
        for table in _tables(capture):
            for path, sources in arrays:
                if not sources.isdisjoint(table.memory.sources):
                    found[path] |= {(self, path)}
                    listed.add((self, path))
            listed.update(
                x
                for x in table.memory.sources
                if _birth(capture, x) < start and x is not table.memory
            )
        is_new = len(listed) > len(self._listed)
        self._listed = listed
        is_new |= any(
            not each <= self._sources.get(path, frozenset()) for path, each in found.items()
        )
        self._sources = {p: s | self._sources.get(p, frozenset()) for p, s in found.items()}
        if is_new:
            raise Again

    def _leave(self, entry: Snapshot, head: Snapshot, storage: Cells) -> None:
        """Load the results, and work out each list's length from its growth in one turn."""
        capture, bounds = self.capture, {}
        for spot in self.join.forms:
            if type(new := capture.earlier(spot, capture.values)) is Rows:
                old = capture.earlier(spot, entry.values)
                most = old.most + self._growth(new.table, new.most - old.most)
                if most > new.table.room:
                    raise TooNarrow(new.table, new.table.form, most)
                bounds[spot] = old, old.least + self.least * (new.least - old.least), most
        self.join.take(storage)
        for spot, (old, least, most) in bounds.items():
            is_fixed = type(old.length) is int and least - old.least == most - old.most
            length = old.length + most - old.most if is_fixed else capture.values[spot].length
            capture.values[spot] = Rows(old.table, length, least, most)
        capture.is_real = head.is_real and self.most == 1 and capture.is_real

    def _growth(self, table: rows.Table, in_a_turn: int) -> int:
        """The most items that a list gains. A guess is guarded, and is not multiplied in full."""
        size = max(rows.row_size(table.form), 1)
        trips = self.most or max(_ROOM // size, 1024)
        table.is_guessed |= self.most is None
        enough = max(_MOST_ROOM // size, 16 * trips, in_a_turn)
        return min(trips * in_a_turn, enough) if table.is_guessed else trips * in_a_turn


def _tables(capture: Capture) -> list[rows.Table]:
    return [value.table for value in capture.values.values() if type(value) is Rows]


def _birth(capture: Capture, source: Any) -> int:
    """A source is a memory, a container's id, or a tuple that links the arrays of a loop."""
    if type(source) is tuple:
        return source[0].join.start - 1  # type: ignore[no-any-return]
    return source.birth if isinstance(source, Memory) else capture.birth(source)


def new_variable(capture: Capture, value: object = MISSING) -> Spot:
    """One that the interpreter needs for itself."""
    spot = capture.spot(capture.made(CellType()), "variable")
    capture.values[spot] = value
    return spot
