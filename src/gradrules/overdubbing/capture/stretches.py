"""Vectors whose length varies, such as `x[:i]`. Each use of one is a loop over its elements.

Arithmetic on them is put off until then, so it needs no memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradrules.core.levels import concrete
from gradrules.core.operation import traits_of
from gradrules.core.values import Function
from gradrules.overdubbing.capture import flow, subscripts
from gradrules.overdubbing.capture.library import Call
from gradrules.overdubbing.capture.memory import ArrayRef, entered, is_array, new_array, store
from gradrules.overdubbing.capture.state import Capture, Stretch
from gradrules.overdubbing.capture.turns import repeat
from gradrules.overdubbing.capture.walks import Walk
from gradrules.program.region import INT
from gradrules.program.regions.integers import Bounds
from gradrules.program.regions.tracer import NeedsConstant, fitted, varies

OPERATORS: dict[str, object] = {
    **{"Add": np.add, "Sub": np.subtract, "Mult": np.multiply, "Div": np.divide},
    **{"Pow": np.power, "USub": np.negative, "Abs": np.absolute, "MatMult": np.matmul},
}
_ROOM = 1 << 20  # elements, the most that one is copied into


def _integer(capture: Capture, value: Any, low: int, high: float) -> Any:
    """Its bounds go to a Var of its own, for they hold only in the present block."""
    if not varies(value):
        return int(value)
    value = fitted(value, (), INT) + 0
    capture.tracer.integers.bound(value._node, Bounds(low, high))
    return capture.tracer.as_python_number(value)


def _picked(capture: Capture, part: slice, n: Any) -> tuple[Any, int, Any]:
    """The start, the step and the count of a slice of `n` items."""
    start, stop, step = (entered(capture, x) for x in (part.start, part.stop, part.step))
    if varies(step) or not (step := 1 if step is None else operator.index(step)):
        raise NeedsConstant("the step of a slice varies")
    least, most = (0, n) if step > 0 else (-1, n - 1)

    def end(i: Any, default: Any) -> Any:
        if i is None:
            return default
        i = fitted(i if subscripts.is_integer(i) else operator.index(i), (), INT)
        i = i if capture.tracer.bounds(i).low >= 0 else i + n * (i < 0)
        return np.minimum(np.maximum(i, least), most)

    first, last = end(start, least if step > 0 else most), end(stop, most if step > 0 else least)
    span = last - first if step > 0 else first - last
    count = np.maximum(span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step), 0)
    return first, step, _integer(capture, count, 0, capture.tracer.bounds(n).high)


def _whole(capture: Capture, ref: ArrayRef) -> Stretch:
    if len(ref.shape) != 1:
        raise NeedsConstant("it has an array with several axes, one of whose lengths varies")

    def place(k: Any) -> ArrayRef:
        return subscripts.view(capture, ref, [_integer(capture, k, 0, ref.shape[0] - 1)])

    def item(k: Any) -> Any:
        return subscripts.element_or_view(capture, place(k), [])

    return capture.made(Stretch(ref.shape[0], ref.dtype, item, place))


def of_array(capture: Capture, ref: ArrayRef, parts: list[Any]) -> Stretch:
    """For a basic index, in which the length of a slice varies."""
    line = subscripts.view(capture, ref, [slice(None) if type(x) is slice else x for x in parts])
    part = next(x for x in parts if type(x) is slice)
    return item_of(capture, _whole(capture, line), part)  # type: ignore[no-any-return]


def item_of(capture: Capture, whole: Stretch, key: Any) -> Any:
    _check_not_stale(capture, whole)
    if type(key := entered(capture, key)) is not slice:
        key = key if subscripts.is_integer(key) else operator.index(key)
        key = key + whole.count * (key < 0)
        capture.tracer.require((key >= 0) & (key < whole.count), "an index is out of bounds")
        return _stored(capture, whole).item(
            np.minimum(np.maximum(key, 0), _room(capture, whole) - 1)
        )
    first, step, count = _picked(capture, key, whole.count)

    def moved(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda k: function(first + (k if step == 1 else k * step))

    place = whole.place and moved(whole.place)
    return capture.made(Stretch(count, whole.dtype, moved(whole.item), place, whole.moment))


def _moment(capture: Capture) -> tuple[object, int]:
    return capture.tracer.steps, capture.writes


def _check_not_stale(capture: Capture, stretch: Stretch) -> None:
    """What has been put off must still give the same."""
    if stretch.moment is not None:
        (block, writes), (then, earlier) = _moment(capture), stretch.moment
        if block is not then or writes != earlier:
            raise NeedsConstant("it keeps an array whose length varies")


def _operands(capture: Capture, args: Sequence[Any]) -> tuple[list[Any], Any]:
    """Each as a stretch or a number, and their length."""
    args = [x if type(x) is Stretch else entered(capture, x) for x in args]
    args = [_whole(capture, x) if type(x) is ArrayRef else x for x in args]
    first, *others = stretches = [x for x in args if type(x) is Stretch]
    for each in stretches:
        _check_not_stale(capture, each)
    for each in others:
        capture.tracer.require(each.count == first.count, "the lengths of two arrays differ")
    if any(type(x) is not Stretch and np.ndim(Call(capture).given(x)) for x in args):
        raise NeedsConstant(Stretch.reason)
    # No access depends on a guard before it.
    return args, functools.reduce(np.minimum, [each.count for each in stretches])


def mapped(capture: Capture, ufunc: np.ufunc, *given: Any) -> Stretch:
    args, count = _operands(capture, given)
    examples = [np.ones(1, x.dtype) if type(x) is Stretch else concrete(x) for x in args]

    def item(k: Any) -> Any:
        return Call(capture).run(ufunc, [x.item(k) if type(x) is Stretch else x for x in args], {})

    count = _integer(capture, count, 0, np.inf)
    return capture.made(Stretch(count, ufunc(*examples).dtype, item, None, _moment(capture)))


def _each(capture: Capture, stretch: Stretch, visit: Callable[[Any], object]) -> None:
    capture.is_at_start = False
    repeat(capture, stretch.count, lambda k: visit(k) is True, False)


def _total(capture: Capture, given: Any) -> Any:
    (stretch,), _ = _operands(capture, [given])
    total = flow.new_variable(capture, np.sum(np.zeros(1, stretch.dtype)))

    def add(k: Any) -> None:
        capture.values[total] = capture.values[total] + stretch.item(k)

    _each(capture, stretch, add)
    return capture.values.pop(total)


def dot(capture: Capture, *args: Any) -> Any:
    products = mapped(capture, np.multiply, *args)
    if products.dtype.kind != "f" or not all(type(x) is Stretch or is_array(x) for x in args):
        raise NeedsConstant(Stretch.reason)
    return _total(capture, products)


def _mean(capture: Capture, stretch: Stretch) -> Any:
    if stretch.dtype not in (float, INT):
        raise NeedsConstant(Stretch.reason)
    return _total(capture, stretch) / stretch.count


def _room(capture: Capture, stretch: Stretch) -> int:
    if (room := capture.tracer.bounds(stretch.count).high) > _ROOM:
        raise NeedsConstant(Stretch.reason)
    return max(int(room), 1)


def _padded(capture: Capture, stretch: Stretch, padding: float, room: int = 0) -> ArrayRef:
    """A copy, in an array that has room for the longest."""
    _check_not_stale(capture, stretch)
    ref = new_array(capture, np.full(room or _room(capture, stretch), padding, stretch.dtype))
    copy, writes = _whole(capture, ref), capture.writes
    _each(capture, stretch, lambda k: store(capture, copy.place(k), stretch.item(k)))  # type: ignore[misc]
    capture.writes = writes  # nothing else can see this array
    return ref


def room_to_carry(capture: Capture, stretch: Stretch) -> int:
    _check_not_stale(capture, stretch)
    if stretch.moment is None and stretch.padded is None:
        raise NeedsConstant("it keeps a view whose length varies")
    return _room(capture, stretch)


def packed(capture: Capture, vector: Any, room: int) -> tuple[Any, ArrayRef]:
    """Its length, and a copy that has some room."""
    if type(vector) is Stretch and vector.padded and vector.padded.shape == (room,):
        return vector.count, vector.padded
    source: Any = vector.padded if type(vector) is Stretch else entered(capture, vector)
    stretch = vector if type(vector) is Stretch else _whole(capture, source)
    copy = _padded(capture, stretch, 0, room)
    copy.memory.sources |= source.memory.sources if source else frozenset()
    return stretch.count, copy


def unpacked(capture: Capture, count: Any, padded: ArrayRef) -> Stretch:
    padded.memory.is_writable = False
    stretch = _whole(capture, padded)
    stretch.count, stretch.padded = _integer(capture, count, 0, padded.shape[0]), padded
    return stretch


def _stored(capture: Capture, stretch: Stretch) -> Stretch:
    """With elements that any turn of a loop may read."""
    return stretch if stretch.place else _whole(capture, _padded(capture, stretch, 0))


def _extreme(function: Any, padding: float, capture: Capture, stretch: Stretch) -> Any:
    if stretch.dtype.kind != "f":
        raise NeedsConstant(Stretch.reason)
    capture.tracer.require(stretch.count > 0, "it takes an extreme of no elements")
    return Call(capture).run(function, [_padded(capture, stretch, padding)], {})


def as_walk(capture: Capture, stretch: Stretch) -> Walk:
    return Walk(stretch.count, _stored(capture, stretch).item)


def assign(capture: Capture, target: Stretch, value: Any) -> None:
    """`target[...] = value`. The value is copied first, as the two may overlap."""
    if (place := target.place) is None:
        raise NeedsConstant("it writes to an array whose length varies")
    (_, value), count = _operands(capture, [target, value])
    source = _whole(capture, _padded(capture, value, 0)) if type(value) is Stretch else None
    span = Stretch(_integer(capture, count, 0, np.inf), target.dtype, target.item, place)
    _each(capture, span, lambda k: store(capture, place(k), source.item(k) if source else value))


def counting(capture: Capture, integers: Any) -> Stretch:
    """`np.arange`, from the like `range`."""

    def item(k: Any) -> Any:
        return fitted(integers.item(k), (), INT)

    return capture.made(Stretch(integers.count, INT, item, None, _moment(capture)))


_REDUCTIONS: dict[object, Function] = {np.sum: _total, np.mean: _mean}
for _function, _padding in [(np.max, -1), (np.argmax, -1), (np.min, 1), (np.argmin, 1)]:
    _REDUCTIONS[_function] = functools.partial(_extreme, _function, _padding * np.inf)


def call(capture: Capture, f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy, which is given one."""
    if f in _REDUCTIONS and len(args) == 1 and kwargs.keys() <= {"axis"}:
        normalize_axis_index(kwargs.get("axis") or 0, 1)
        return _REDUCTIONS[f](capture, *args)
    if f in (np.dot, np.inner, np.matmul) and len(args) == 2 and not kwargs:
        return dot(capture, *args)
    is_elementwise = type(f) is np.ufunc and (f.nin, f.nout, f.signature) == (len(args), 1, None)
    if not is_elementwise or kwargs or traits_of(f).compares is not None:
        raise NeedsConstant(Stretch.reason)
    return mapped(capture, f, *args)
