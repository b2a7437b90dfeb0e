"""The result of `overdub`: the door between code that is rewritten and code that may not be."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.callstack import is_ours, is_rewritten, stack
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import decide, is_tracked
from gradrules.core.transformed import HoldsUsersValues, Transformed
from gradrules.core.values import Function
from gradrules.errors import NoRuleError, name_of
from gradrules.overdubbing.promotion import seal_views, twins, twins_inside
from gradrules.overdubbing.ruled_calls import plain_result
from gradrules.overdubbing.subclasses import bare, has_twin, like
from gradrules.overdubbing.syntax import runtime

# By a function's id: itself, the count of declarations, its code, its defaults, and what `resolve`
# gave for those. It keeps closures alive, so it is emptied after each call.
copies: dict[int, tuple[object, int, object, object, Function]] = {}


def _seal_for_callers() -> None:
    """Those between here and the operator may not be rewritten. Only the stack names them."""
    frames = itertools.dropwhile(lambda frame: frame.f_globals is globals(), stack())
    for frame in itertools.takewhile(lambda frame: not is_ours(frame), frames):
        if not is_rewritten(frame):
            cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
            function = FunctionType(frame.f_code, frame.f_globals, closure=cells)
            seal_views(function, list(frame.f_locals.values()))


def _masked_objects(array: Any) -> Any:
    """A masked array can compute on objects. Its constructor is followed, and would undo this."""
    masked: Any = np.asarray(bare(array)).view(np.ma.MaskedArray)
    vars(masked).update(vars(array), _baseclass=np.ndarray, _sharedmask=True)
    return masked


# By class, what code that is not rewritten gets in place of an instance with tracked values.
stand_ins: dict[type, Function] = {np.ma.MaskedArray: _masked_objects}


def _returned_to_user(leaf: object) -> object:
    """An operator takes the bare array. A caller that is not rewritten would compute on with it."""
    if not isinstance(leaf, (np.matrix, np.ma.MaskedArray)) or not is_tracked(bare(leaf)):
        return _returned(leaf)
    if type(leaf) not in stand_ins:
        raise NoRuleError(
            f"a {type(leaf).__name__} with tracked values would lose its class, and so compute "
            "otherwise, outside gr.overdub. Overdub its caller too, or return np.asarray of it."
        )
    return stand_ins[type(leaf)](leaf)


def _returned(leaf: object) -> object:
    """With no derivative to keep, an instance of a subclass keeps its class, at a guard's cost."""
    if has_twin(leaf) and not is_tracked(data := bare(leaf)):
        return like(leaf, np.array(decide(data)))
    return plain_result(leaf)


class Overdubbed(Transformed, HoldsUsersValues):
    """The result of `overdub`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<overdubbed {name_of(self._function)}>"

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        named = getattr(sys.modules.get(self.__module__), getattr(self, "__name__", ""), None)
        return (
            self.__name__
            if named is self and self.__module__ != "__main__"
            else (Overdubbed, (self._function,))
        )

    def __call__(self, /, *args: Any, **kwargs: object) -> Any:
        try:
            result = runtime.resolve(self._function)(*args, **kwargs)
        finally:
            copies.clear()
        if not twins:
            return result
        _seal_for_callers()
        try:
            seen = twins_inside(result, in_objects=True)
            if not any(map(has_twin, flatten(seen)[0])):
                return seen
            caller = next(frame for frame in stack() if frame.f_globals is not globals())
            return map_leaves(_returned if is_ours(caller) else _returned_to_user, seen)
        except ValueError:  # it contains itself
            return result

    def _around(self, change: Callable[[Function], Function]) -> Function:
        return runtime.resolve(self._function)  # type: ignore[no-any-return]
