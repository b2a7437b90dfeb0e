"""What a loop runs over, as a count and a way to get each item."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrules.core.levels import Box
from gradrules.overdubbing.capture import containers, grids, rows
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.flow import new_variable
from gradrules.overdubbing.capture.memory import ArrayRef, entered
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import Capture, Spot
from gradrules.overdubbing.capture.subscripts import element_or_view, is_integer
from gradrules.program.region import INT
from gradrules.program.regions.integers import Bounds
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable, fitted, varies

MOST_ITEMS = 20_000  # that are taken one by one


@dataclass(eq=False)
class Walk:
    count: Any  # an int, or a stand-in of a Python int
    item: Callable[[Any], Any]
    is_fresh: Spot | None = None  # for an iterator, which gives its items once
    watched: Sequence[list[Any]] = ()  # lists that must not change their length meanwhile
    table: dict[Any, Any] | None = None  # for a view of a dict, which must not gain keys


def walk_of(capture: Capture, value: Any) -> Walk:
    kind = type(value := entered(capture, value))
    if kind is Walk:
        if value.table is not None:
            if len(containers.whole_dict(capture, value.table)) != value.count:
                raise Uncapturable("it keeps a view of a dict that gains keys")
        if value.is_fresh is not None:
            if capture.values[value.is_fresh] is not True:
                raise Uncapturable("it takes from an iterator twice")
            capture.values[value.is_fresh] = False
        return value  # type: ignore[no-any-return]
    if kind is range:
        return _counting(capture, value.start, len(value), value.step)
    if kind is ArrayRef and value.shape:
        return Walk(value.shape[0], lambda i: element_or_view(capture, value, [i]))
    if kind is list:
        return Walk(length_of(capture, value), lambda i: item_of(capture, value, i), None, [value])
    if kind is dict:
        value = tuple(containers.whole_dict(capture, value))
    elif kind is str:
        value = tuple(value)
    elif issubclass(kind, tuple) and (parts := containers.parts_of(capture, value)) is not None:
        value = tuple(parts.values())
    else:
        raise Uncapturable(f"it takes items from a {kind.__name__}")
    return Walk(len(value), lambda i: item_of(capture, value, i))


def items_of(capture: Capture, value: object) -> list[Any]:
    walk = walk_of(capture, value)
    if type(walk.count) is not int or walk.count > MOST_ITEMS:
        raise NeedsConstant("it takes apart a sequence that is long, or whose length varies")
    return [walk.item(i) for i in range(walk.count)]


def length_of(capture: Capture, items: list[Any]) -> Any:
    found = capture.present(containers.contents_of(capture, items))
    return found.length if type(found) is Rows else len(found)


def item_of(capture: Capture, sequence: Any, index: Any) -> Any:
    """Of a list or a tuple."""
    if type(sequence) is list:
        sequence = capture.present(containers.contents_of(capture, sequence))
    if type(sequence) is not Rows and varies(index):
        if (row := grids.row_at(capture, sequence, index)) is not None:
            return row
    if type(sequence) is Rows or varies(index):
        return rows.item_at(capture, rows.for_reading(capture, sequence), index)
    return sequence[index]


def set_item(capture: Capture, items: list[Any], index: Any, value: object) -> None:
    found = capture.present(containers.contents_of(capture, items))
    if type(found) is Items and isinstance(index, Box):
        form = rows.common_form(capture, (*found, value))
        found = rows.as_rows(capture, found, form, 0)
    if type(found) is Rows:
        capture.assign(capture.spot(items, "items"), found)  # which may refuse a change
        rows.set_at(capture, found, index, value)
    else:
        (changed := list(found))[index] = value
        capture.assign(capture.spot(items, "items"), Items(changed))


def _integer(capture: Capture, value: Any) -> Any:
    """As one of Python's."""
    if is_integer(value := entered(capture, value)):
        return capture.tracer.as_python_number(fitted(value, (), INT))
    return operator.index(value)


def _counting(capture: Capture, start: Any, count: Any, step: int, stop: Any = None) -> Walk:
    tracer = capture.tracer

    def item(i: Any) -> Any:
        value = i if step == 1 else i * step
        value = value if type(start) is int and not start else value + start
        if varies(value) and stop is not None and varies(i):
            first, last = tracer.bounds(start), tracer.bounds(stop)
            bounds = (
                Bounds(first.low, last.high - 1) if step > 0 else Bounds(last.low + 1, first.high)
            )
            # The bounds go to a Var of its own, for they hold only while the loop runs.
            value = value + 0 if value is i else value
            tracer.integers.bound(value._node, bounds)
        return value

    return Walk(count, item)


def of_range(capture: Capture, *args: Any) -> object:
    args = tuple(_integer(capture, arg) for arg in args)
    if not any(map(is_integer, args)):
        return range(*args)
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    if is_integer(step) or not step:
        raise NeedsConstant("the step of a range varies")
    tracer, span = capture.tracer, stop - start if step > 0 else start - stop
    if not (known := tracer.integers.affine(tracer.ref(span))).terms:
        count: Any = len(range(0, known.constant, abs(step)))
    else:
        count = span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)
        count = tracer.as_python_number(np.maximum(count, 0))
    return capture.made(_counting(capture, start, count, step, stop))


def _iterator(capture: Capture, count: Any, item: Any, walks: Sequence[Walk]) -> Walk:
    watched = [each for walk in walks for each in walk.watched]
    return capture.made(Walk(count, item, new_variable(capture, True), watched))


def zipped(capture: Capture, *values: object, strict: bool = False) -> Walk:
    if len(set(map(id, iterators := [x for x in values if type(x) is Walk]))) < len(iterators):
        raise Uncapturable("it takes from an iterator twice")
    walks = [walk_of(capture, value) for value in values]
    count = walks[0].count if walks else 0
    for walk in walks[1:]:
        if strict:
            capture.tracer.require(count == walk.count, "zip is given sequences of unlike lengths")
        if type(count) is type(walk.count) is int:
            count = min(count, walk.count)
        else:
            count = capture.tracer.as_python_number(np.minimum(count, walk.count))
    return _iterator(capture, count, lambda i: tuple([walk.item(i) for walk in walks]), walks)


def enumerated(capture: Capture, iterable: object, start: Any = 0) -> Walk:
    walk, start = walk_of(capture, iterable), _integer(capture, start)
    return _iterator(capture, walk.count, lambda i: (i + start, walk.item(i)), [walk])


def backwards(capture: Capture, sequence: object) -> Walk:
    if getattr(sequence, "is_fresh", None) is not None:
        raise TypeError("an iterator is not reversible")
    walk = walk_of(capture, sequence)

    def item(i: Any) -> Any:
        at = walk.count - 1 - i
        if isinstance(i, Box):
            capture.tracer.integers.bound(at._node, Bounds(0, capture.tracer.bounds(at).high))
        return walk.item(at)

    return _iterator(capture, walk.count, item, [walk])


def pairwise(capture: Capture, iterable: object) -> Walk:
    walk = walk_of(capture, iterable)
    if type(walk.count) is not int:
        raise NeedsConstant("it pairs the items of a sequence whose length varies")
    earlier = new_variable(capture, walk.item(0) if walk.count else None)

    def item(i: Any) -> tuple[Any, Any]:
        first, capture.values[earlier] = capture.values[earlier], walk.item(i + 1)
        return first, capture.values[earlier]

    return _iterator(capture, max(walk.count - 1, 0), item, [walk])


def product(capture: Capture, *iterables: object, repeat: int = 1) -> Walk:
    """Of ranges and constants, which stay as they are."""
    if not all(type(each) in (range, tuple) for each in iterables):
        iterables = tuple(x if type(x) is range else tuple(items_of(capture, x)) for x in iterables)
    walks = [walk_of(capture, each) for each in iterables] * repeat
    counts = [walk.count for walk in walks]

    def item(i: Any) -> tuple[Any, ...]:
        strides = [int(np.prod(counts[k + 1 :], dtype=int)) for k in range(len(walks))]
        return tuple([w.item(i // n % w.count) for w, n in zip(walks, strides, strict=True)])

    return _iterator(capture, int(np.prod(counts, dtype=int)), item, ())
