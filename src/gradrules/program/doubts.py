"""Numbers whose type depends on the path that made them, as that of `x if x > 0 else 0` does.

A program holds one in the wider type. Each operation on it is tried on the narrower type too.
Either the difference ends there, or it is handed on, or it would change a value and is refused.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.program.ir import Var

BY_WIDTH = (bool, np.bool_, int, np.int64, float, np.float64)
DTYPE_READERS = ("dtype", "tolist", "item")  # attributes whose results would carry no doubt
REASON = "a number's type depends on the path, where that matters: give it one type"
_DIVISIONS: dict[object, str] = {
    np.divide: "truediv",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
}
_NAMES: dict[object, str] = {
    **{np.add: "add", np.subtract: "sub", np.multiply: "mul", np.power: "pow", **_DIVISIONS},
    **{np.negative: "neg", np.positive: "pos", np.absolute: "abs", np.invert: "invert"},
    **{np.bitwise_and: "and_", np.bitwise_or: "or_", np.bitwise_xor: "xor"},
    **{np.less: "lt", np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge"},
    **{np.equal: "eq", np.not_equal: "ne"},
}


class Doubt(NamedTuple):
    narrow: type  # of the number, or of an array's elements
    origin: Any  # the region that gave it, if it has left one


def _lowest(value: object) -> Any:
    while isinstance(inner := getattr(value, "_value", None), Box):
        value = inner
    return value


def doubt_about(value: object) -> Doubt | None:
    if not isinstance(box := _lowest(value), Box) or not box._trace.records:
        return None
    return box._trace.doubts.known.get(box._node)  # type: ignore[attr-defined,no-any-return]


def cast_doubt(value: object, narrow: type | None, origin: object = None) -> None:
    """On a box that is new."""
    if narrow is not None and isinstance(box := _lowest(value), Box) and box._trace.records:
        box._trace.doubts.known[box._node] = Doubt(narrow, origin)  # type: ignore[attr-defined]


def doubt_array(array: object, items: Sequence[object]) -> None:
    """One that has its dtype from these items, all of which may be integers."""
    doubts = list(map(doubt_about, items))
    if (doubt := next(filter(None, doubts), None)) is not None:
        narrow = np.result_type(*map(_narrowed, items, doubts))
        cast_doubt(array, None if narrow == concrete(array).dtype else narrow.type, doubt.origin)


def needs_type(value: object) -> None:
    """What happens next depends on a value's type."""
    if (doubt := doubt_about(value)) is not None:
        _lowest(value)._trace.doubts.objection(doubt.origin, REASON)


def needs_dtype(value: object) -> None:
    """The same for its dtype, which Python's floats and NumPy's share."""
    if (doubt := doubt_about(value)) is not None and doubt.narrow is not float:
        needs_type(value)


def check_result_dtype(
    f: Function, args: Sequence[object], kwargs: dict[str, object], result: object
) -> None:
    """After a function that writes nothing. It may have asked for a dtype, as `zeros_like` does."""
    doubts = list(map(doubt_about, args))
    if not isinstance(result, (np.ndarray, Box)) or doubt_about(result):
        return
    if any(callable(x) and not isinstance(x, type) for x in (*args, *kwargs.values())):
        return  # users' code is never called on invented values
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            other = np.asarray(f(*map(_narrowed, args, doubts), **map_leaves(concrete, kwargs)))
    except Exception:  # as for a singular matrix. Each of its operations has been tried already.
        return
    if other.dtype != np.asarray(concrete(result)).dtype:
        for arg in args:
            needs_dtype(arg)


def has_fraction(array: Any) -> Any:
    """Where this holds, an array is one of floats whatever path has made it."""
    array = stop_gradient(array)
    return np.any(operation(np.not_equal).bind(array, operation(np.floor).bind(array)))


def asked_if_instance(value: object, kinds: Any, answer: bool) -> bool:
    """The answer of `isinstance`, which must be that of every path."""
    doubt = doubt_about(value)
    if doubt and not np.ndim(concrete(value)) and issubclass(doubt.narrow, kinds) != answer:
        needs_type(value)
    return answer


class Doubts:
    """Those of one tracer, whose owner says what an objection does."""

    objection: Callable[[Any, str], None]

    def __init__(self, holds: Callable[[Any], bool]) -> None:
        """`holds` has each run check a condition, and says whether this one meets it."""
        self.known: dict[Var, Doubt] = {}
        self._holds = holds

    def follow(self, f: Function, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        doubts = list(map(doubt_about, args))
        if (doubt := next(filter(None, doubts), None)) is None or not isinstance(result, Box):
            return
        narrowed = [_narrowed(x, each) for x, each in zip(args, doubts, strict=True)]
        is_pythons = f in _NAMES and {bool, int, float}.issuperset(map(type, narrowed))
        try:
            with np.errstate(all="ignore"):
                function = getattr(operator, _NAMES[f]) if is_pythons else f
                other = function(*narrowed, **map_leaves(concrete, kwargs))
        except Exception:  # as for a constant, such as a divisor of zero
            return self.objection(doubt.origin, REASON)
        real, theirs = concrete(result).dtype, np.asarray(other).dtype
        if f is np.multiply and real.kind == "b":  # the product of truths is their `and`
            other, theirs = True, real
        is_lossy = not np.can_cast(theirs, real) or (theirs != real and theirs.kind in "fc")
        is_lossy |= f in (np.add, np.matmul) and theirs.kind == "b" != real.kind  # that is an `or`
        if is_lossy or (is_pythons and not self._is_as_in_python(f, args, result, other)):
            self.objection(doubt.origin, REASON)
        elif is_pythons or theirs != real:
            self.known[result._node] = Doubt(
                type(other) if is_pythons else theirs.type, doubt.origin
            )

    def _is_as_in_python(self, f: Function, args: Sequence[Any], result: Any, other: Any) -> bool:
        """Python raises on a division by zero, and its integers lose no digits."""
        if f in _DIVISIONS and isinstance(args[1], Box):
            return self._holds(operation(np.not_equal).bind(stop_gradient(args[1]), 0))
        if f in (np.multiply, np.power) and type(other) is int:
            size = operation(np.fabs).bind(stop_gradient(result))
            return self._holds(np.logical_not(operation(np.greater).bind(size, 2.0**53)))
        return True


def _narrowed(value: object, doubt: Doubt | None) -> Any:
    """Only its type matters, and no operation fails on a one."""
    plain = map_leaves(concrete, value)
    if doubt is not None:
        return np.ones_like(plain, doubt.narrow) if np.ndim(plain) else doubt.narrow(1)
    return type(plain)(1) if isinstance(value, Box) and type(plain) in (int, float) else plain
