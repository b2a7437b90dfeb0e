"""Python's own functions, and the methods of its containers, in interpreted code."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.callstack import user_line
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import dtype_of
from gradrules.core.reachable import MISSING
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.overdubbing.capture import containers, flow, objects, rows, stretches, walks
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import Joiner, Number, is_number
from gradrules.overdubbing.capture.library import Call, call_library, constant
from gradrules.overdubbing.capture.memory import ArrayRef, entered, example_of
from gradrules.overdubbing.capture.options import for_each_case, has_options
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import Capture, Either, Stretch
from gradrules.overdubbing.syntax import runtime
from gradrules.program.doubts import asked_if_instance, cast_doubt, needs_type
from gradrules.program.region import INT
from gradrules.program.regions.integers import LARGEST, truncated
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable, fitted, varies

if TYPE_CHECKING:
    from gradrules.overdubbing.capture.interpreter import SourceInterpreter


def truth(interpreter: SourceInterpreter, value: Any) -> Any:
    """A bool, or a stand-in of one."""
    capture = interpreter.capture
    if type(value) is Either and value.absent is None:
        return flow.branch(capture, value.flag, lambda: truth(interpreter, value.value), bool)
    kind = type(value := entered(capture, value))
    if kind is ArrayRef:
        value = Call(capture).given(value)
        value = np.reshape(value, ())[()]
    elif kind in (list, dict):
        value = _len(interpreter, value)
    elif containers.is_record(value):
        found = objects.special(interpreter, value, "bool")
        found = objects.special(interpreter, value, "len") if found is NotImplemented else found
        return True if found is NotImplemented else truth(interpreter, found)
    if varies(value):
        return capture.tracer.as_python_number(value if dtype_of(value).kind == "b" else value != 0)
    return bool(value if callable(value) or issubclass(kind, tuple) else constant(capture, value))


def negated(capture: Capture, holds: Any) -> Any:
    if varies(holds):
        return capture.tracer.as_python_number(np.logical_not(holds))
    return not holds


def chosen(capture: Capture, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`. Numbers need no branch."""
    if varies(condition):
        a, b, joiner = entered(capture, a), entered(capture, b), Joiner(capture, 0)
        if type(form := joiner.widened(joiner.first(a), b)) is Number:
            a, b = (fitted(x, (), form.dtype) for x in (a, b))
            result = np.where(condition, a, b)[()]
            cast_doubt(result, form.narrow)
            if form.dtype == INT:
                bounds = capture.tracer.bounds(a).joined(capture.tracer.bounds(b))
                capture.tracer.integers.bound(result._node, bounds)
            return capture.tracer.as_python_number(result) if form.is_weak else result
    return flow.branch(capture, condition, lambda: a, lambda: b)


def extreme_of_two(interpreter: SourceInterpreter, beats: str, best: Any, other: Any) -> Any:
    capture = interpreter.capture
    best, other = entered(capture, best), entered(capture, other)
    kinds = {type(concrete(best)), type(concrete(other))}
    if kinds == {int} and (isinstance(best, Box) or isinstance(other, Box)):  # so it has bounds
        found = (np.maximum if beats == "Gt" else np.minimum)(best, other)
        return capture.tracer.as_python_number(found)
    wins = truth(interpreter, objects.operate(interpreter, beats, other, best))
    return chosen(capture, wins, other, best)


def _folded(interpreter: SourceInterpreter, items: Any, start: object, step: Function) -> Any:
    """`step(total, item)` for each item."""
    capture = interpreter.capture
    total = flow.new_variable(capture, start)

    def visit(item: object) -> None:
        capture.values[total] = step(capture.values[total], item)

    interpreter.each(items, visit)
    return capture.values.pop(total)


def _extreme(beats: str) -> Function:
    """`min` or `max`, by the comparison with which a later item takes the lead."""

    def call(
        interpreter: SourceInterpreter, *args: Any, default: object = MISSING, key: object = None
    ) -> Any:
        capture = interpreter.capture
        if key is not None:
            raise Uncapturable("it takes an extreme by a key")

        def step(best: Any, item: object) -> Any:
            if type(best) is not Either:
                return item if best is MISSING else extreme_of_two(interpreter, beats, best, item)
            later = functools.partial(step, best.value, item)
            return flow.branch(capture, best.flag, later, lambda: item)

        best = _folded(interpreter, args if args[1:] else args[0], MISSING, step)
        if type(best) is Either and default is not MISSING:
            return chosen(capture, best.flag, best.value, default)
        if best is MISSING and default is MISSING:
            raise ValueError("the sequence is empty")
        return default if best is MISSING else capture.present(best)

    return call


def _reduce(
    interpreter: SourceInterpreter, f: object, items: object, start: object = MISSING
) -> Any:
    def step(total: object, item: object) -> object:
        if type(total) is Either and total.absent is MISSING:
            later = functools.partial(step, total.value, item)
            return flow.branch(interpreter.capture, total.flag, later, lambda: item)
        return item if total is MISSING else interpreter.call(f, [total, item], {})

    if (total := _folded(interpreter, items, start, step)) is MISSING:
        raise TypeError("the sequence is empty")
    return interpreter.capture.present(total) if start is MISSING else total


def _combining(name: str, neutral: int) -> Function:
    def call(interpreter: SourceInterpreter, items: object, /, start: object = neutral) -> Any:
        return _folded(
            interpreter, items, start, functools.partial(objects.operate, interpreter, name)
        )

    return call


def _lost_in(a: Any, b: Any) -> Any:
    """The rounding error of `a + b`, exactly (Knuth)."""
    part = (a + b) - a
    return (a - ((a + b) - part)) + (b - part)


def _fsum(interpreter: SourceInterpreter, items: object, /) -> Any:
    """A sum with its rounding errors. A run checks that what those lose cannot show."""
    capture = interpreter.capture

    def step(sums: Any, item: object) -> object:
        (total, error, doubt), x = sums, Call(capture).given(item)
        if not is_number(x) or dtype_of(x).kind == "c":
            raise Uncapturable("it gives fsum something other than real numbers")
        x = fitted(x, (), np.dtype(float))
        lost = _lost_in(stop_gradient(total), stop_gradient(x))
        return total + x, error + lost, doubt + np.abs(_lost_in(error, lost))

    total, error, doubt = _folded(interpreter, items, (np.float64(0),) * 3, step)
    slack = (doubt != 0) * (2 * doubt + np.finfo(float).eps * np.abs(error))
    low, high = (stop_gradient(total) + bound for bound in (error - slack, error + slack))
    capture.tracer.require(low == high, "an fsum needs more than twice the precision")
    total = total + error
    return capture.tracer.as_python_number(total) if varies(total) else float(total)


def _searching(wanted: bool) -> Function:
    """`any`, which stops at a true item, or `all`, which stops at a false one."""

    def call(interpreter: SourceInterpreter, items: object, /) -> Any:
        capture = interpreter.capture
        answer = flow.new_variable(capture, not wanted)

        def visit(item: object) -> object:
            capture.values[answer] = holds = truth(interpreter, item)
            return holds if wanted else negated(capture, holds)

        interpreter.each(items, visit, stops=True)
        return capture.values.pop(answer)

    return call


def _list(interpreter: SourceInterpreter, items: object = (), /) -> list[Any]:
    new = containers.new_list(interpreter.capture, ())
    interpreter.each(items, functools.partial(append, interpreter.capture, new))
    return new


def _len(interpreter: SourceInterpreter, value: Any, /) -> Any:
    capture = interpreter.capture
    if type(value) is Stretch:
        return value.count
    kind = type(value := entered(capture, value))
    if kind is list:
        return walks.length_of(capture, value)
    if containers.is_record(value):
        return objects.special(interpreter, value, "len")
    if kind is walks.Walk and value.is_fresh is None:
        return walks.walk_of(capture, value).count
    if kind is dict:
        return len(containers.whole_dict(capture, value))
    return len(example_of(capture, value)) if kind is ArrayRef else runtime.resolve(len)(value)


def _to_integer(python: Function, ufunc: np.ufunc) -> Function:
    def call(interpreter: SourceInterpreter, value: Any, /, *more: object) -> Any:
        capture, tracer = interpreter.capture, interpreter.capture.tracer
        value = Call(capture).given(value)
        if more or not isinstance(value, Box):
            return call_library(capture, python, [value, *more], {})
        value = np.reshape(value, ())[()] if isinstance(value, np.ndarray) else value
        if dtype_of(value).kind == "f":
            whole = ufunc(fitted(value, (), np.dtype(float)))
            error = ValueError(f"a number has no integer part, at {user_line()}")
            tracer.require(np.equal(whole, whole), "it makes an integer of NaN", error)
            tracer.require(np.abs(whole) < LARGEST, "an integer outgrows 62 bits")
            value = truncated.bind(whole)
        return tracer.as_python_number(fitted(value, (), INT))

    return call


def _example(interpreter: SourceInterpreter, value: Any) -> object:
    """Something of the same class."""
    value = entered(interpreter.capture, value)
    return np.empty(0) if type(value) is ArrayRef else concrete(value)


def _type(interpreter: SourceInterpreter, value: Any, /) -> type:
    needs_type(value)
    return type(_example(interpreter, value))


def _isinstance(interpreter: SourceInterpreter, value: Any, kinds: Any, /) -> bool:
    return asked_if_instance(value, kinds, isinstance(_example(interpreter, value), kinds))


def _require_between(interpreter: SourceInterpreter, edges: Any, value: Any, place: Any) -> None:
    """Make the two orderings that decide a bisection, so that their ties are looked for."""
    count, holds = edges.shape[0], functools.partial(objects.operate, interpreter, "LtE")
    below, above = (
        objects.item(interpreter, edges, np.minimum(np.maximum(i, 0), count - 1))
        for i in (place - 1, place)
    )
    is_between = ((place == 0) | holds(below, value)) & ((place == count) | holds(value, above))
    interpreter.capture.tracer.require(is_between, "it bisects a list that is not sorted")


def _bisecting(side: str) -> Function:
    def call(
        interpreter: SourceInterpreter,
        items: object,
        value: object,
        /,
        *more: object,
        **named: object,
    ) -> Any:
        if more or named:
            raise Uncapturable("it bisects a part of a list, or by a key")
        capture = interpreter.capture
        array, value = call_library(capture, np.asarray, [items], {}), entered(capture, value)
        if len(array.shape) != 1 or array.dtype.kind not in "fi" or not is_number(value):
            raise Uncapturable("it bisects something other than numbers")
        is_a_number = Call(capture).run(lambda x: ~np.isnan(stop_gradient(x)), [value], {})
        capture.tracer.require(is_a_number, "it bisects for NaN")
        found = Call(capture).run(np.searchsorted, [array, value, side], {})
        if varies(found) and array.shape[0]:
            _require_between(interpreter, array, value, found)
        return capture.tracer.as_python_number(found) if varies(found) else int(found)

    return call


def _getattr(interpreter: SourceInterpreter, owner: object, name: str, /, *default: object) -> Any:
    if default and not containers.is_record(owner):
        raise Uncapturable(f"it calls getattr with a default, on a {type(owner).__name__}")
    try:
        return objects.attribute(interpreter, owner, name)
    except AttributeError:
        if default:
            runtime.resolve(getattr)(owner, name, None)  # so that `prepare` knows of its absence
            return default[0]
        raise


def _dict(interpreter: SourceInterpreter, pairs: object = (), /, **more: object) -> Any:
    capture = interpreter.capture
    if type(pairs := capture.present(pairs)) is dict:
        parts = containers.whole_dict(capture, pairs)
    else:
        found = [walks.items_of(capture, pair) for pair in interpreter.all_of(pairs)]
        parts = {constant(capture, key): value for key, value in found}
    return containers.built(capture, dict, parts | more)


def _with_capture(function: Function) -> Function:
    def call(interpreter: SourceInterpreter, *args: Any, **kwargs: object) -> Any:
        capture = interpreter.capture
        args = tuple(map(interpreter.as_value, args))
        args = tuple(stretches.as_walk(capture, x) if type(x) is Stretch else x for x in args)
        return function(capture, *args, **kwargs)

    return call


def _on_constants(function: Function) -> Function:
    def call(interpreter: SourceInterpreter, *args: object, **kwargs: object) -> Any:
        capture = interpreter.capture
        args, kwargs = constant(capture, args), {k: constant(capture, v) for k, v in kwargs.items()}
        return Call(capture).taken(function(*args, **kwargs))

    return call


def _operator(name: str) -> Function:
    return lambda interpreter, *args: objects.operate(interpreter, name, *args)


_INTERPRETED: list[tuple[object, Function]] = [
    *((min, _extreme("Lt")), (max, _extreme("Gt")), (sum, _combining("Add", 0))),
    *((math.prod, _combining("Mult", 1)), (math.fsum, _fsum)),
    *((any, _searching(True)), (all, _searching(False)), (bool, truth), (len, _len)),
    *((list, _list), (dict, _dict), (getattr, _getattr), (abs, _operator("Abs"))),
    (tuple, lambda interpreter, items=(): tuple(interpreter.all_of(items))),
    *((int, _to_integer(int, np.trunc)), (round, _to_integer(round, np.rint))),
    *(
        (getattr(math, n), _to_integer(getattr(math, n), getattr(np, n)))
        for n in ("floor", "ceil", "trunc")
    ),
    *((range, _with_capture(walks.of_range)), (zip, _with_capture(walks.zipped))),
    *((enumerate, _with_capture(walks.enumerated)), (reversed, _with_capture(walks.backwards))),
    (itertools.pairwise, _with_capture(walks.pairwise)),
    (itertools.product, _with_capture(walks.product)),
    (slice, lambda interpreter, *args: slice(*args)),
    (isinstance, _isinstance),
    (type, _type),
    *((bisect.bisect_left, _bisecting("left")), (bisect.bisect_right, _bisecting("right"))),
    (pow, _operator("Pow")),
    (divmod, lambda i, a, b: (_operator("FloorDiv")(i, a, b), _operator("Mod")(i, a, b))),
    (functools.reduce, _reduce),
    (functools.partial, lambda i, *args, **kwargs: i.partial(*args, **kwargs)),
    *((f, _on_constants(f)) for f in (sorted, str, repr, format)),
    *(
        (getattr(operator, name), _operator(node))
        for node, name in objects.SPECIAL.items()
        if hasattr(operator, name)
    ),
]
FUNCTIONS = {id(function): interpreted for function, interpreted in _INTERPRETED}


def append(capture: Capture, items: list[Any], value: object) -> None:
    if containers.is_outside(capture, items):
        raise Uncapturable("it appends to a list that outlasts the call")
    found = capture.present(containers.contents_of(capture, items))
    longer = rows.appended(capture, found, value) if type(found) is Rows else Items((*found, value))
    capture.assign(capture.spot(items, "items"), longer)


def container_method(
    interpreter: SourceInterpreter, owner: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    capture = interpreter.capture
    if type(owner) is dict:
        return _dict_method(interpreter, owner, name, *args, **kwargs)
    if name == "_replace":
        parts = dict(zip(owner._fields, walks.items_of(capture, owner), strict=True))
        return type(owner)(**parts | kwargs)
    if type(owner) is not list or kwargs:
        raise Uncapturable(f"it calls the method {name} of a {type(owner).__name__}")
    if name == "append":
        return append(capture, owner, *args)
    if name == "extend":
        return interpreter.each(*args, functools.partial(append, capture, owner))  # type: ignore[call-arg]
    items = list(containers.items_of(capture, owner))
    if name == "copy":
        return containers.new_list(capture, items)
    if name not in ("pop", "insert", "reverse", "clear"):
        raise NeedsConstant(f"it calls the method {name} of a list")
    result = getattr(items, name)(*[constant(capture, arg) for arg in args[:1]], *args[1:])
    objects.set_items(capture, owner, items)
    return result


def _dict_method(
    interpreter: SourceInterpreter, table: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    capture = interpreter.capture
    if name == "get" and has_options(args[0]):
        return for_each_case(
            capture, functools.partial(_dict_method, interpreter, table, name), *args
        )
    if name == "get":
        found = containers.dict_item(capture, table, constant(capture, args[0]))
        default = args[1] if args[1:] else None
        if type(found) is Either and found.absent is MISSING:
            return flow.branch(capture, found.flag, lambda: found.value, lambda: default)
        return default if found is MISSING else found
    if name == "update":
        given = containers.whole_dict(capture, _dict(interpreter, *args, **kwargs))
        for key, value in given.items():
            objects.set_item(interpreter, table, key, value)
        return None
    if name == "copy":
        return _dict(interpreter, table)
    if name not in ("keys", "values", "items"):
        raise Uncapturable(f"it calls the method {name} of a dict")

    def item(i: Any) -> Any:
        view = getattr(containers.whole_dict(capture, table), name)()
        return walks.item_of(capture, tuple(view), i)

    return capture.made(walks.Walk(len(containers.whole_dict(capture, table)), item, table=table))
