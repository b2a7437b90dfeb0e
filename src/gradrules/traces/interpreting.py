"""`interpret`: a trace that hands each operation to the user's function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from gradrules.arrays import views
from gradrules.arrays.scratch import Scratch, scratch_copy
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, concrete, recording_trace, this_thread, top_trace
from gradrules.core.operands import is_inexact, is_number, unbox_objects
from gradrules.core.operation import NO_MATCH, Operation, is_internal
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Array, Function
from gradrules.errors import ArgumentError
from gradrules.tracked import TrackedArray, box

P = ParamSpec("P")


class Interpreter(Trace):
    """Views and writes are left to the level below, whose values share memory as NumPy's do.

    An array's node lists the boxes that share its memory. While the trace is closed, its boxes
    are only their contents.
    """

    differentiates = False
    verbatim = True
    lends = False

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self._handler = handler

    def intercept(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_internal(op.function) or op.traits.about_form:
            return NO_MATCH
        return self._handle(op.function, args, kwargs)

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_internal(op.function):
            return self._below(op.bind, args, kwargs)
        return self._handle(op.function, args, kwargs)

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_internal(op.function):
            return self._below(lambda *a, **k: op.run_whole(a, k), args, kwargs)
        return self._handle(op.function, args, kwargs)

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if function is stop_gradient:
            return self._below(function, args, kwargs)
        if not is_internal(function):
            return self._handle(function, args, kwargs)

        def sealed(*args: object, **kwargs: object) -> Any:
            top = top_trace(flatten((args, kwargs))[0]) or recording_trace()
            if top is None:
                return function(*args, **kwargs)
            return top.process_primitive(function, args, kwargs)

        return self._below(sealed, args, kwargs)

    def _handle(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if self.closed is None:
            function = functools.partial(self._handler, function)
        result = self._below(function, args, kwargs)
        if result is None and args:  # as from np.copyto, which writes to its first argument
            self._written(args[0])
        return result

    def _below(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        closed = self.closed
        self.closed = closed or "its handler is running"
        try:
            opened = {name: self.opened(value) for name, value in kwargs.items()}
            result = function(*map(self.opened, args), **opened)
        finally:
            self.closed = closed
        return result if closed is not None else self.boxed(result, args)

    def opened(self, value: Any) -> Any:
        """A container one level down. One that holds none of our boxes keeps its identity."""
        leaves, structure = flatten(value)
        leaves = [unbox_objects(leaf) for leaf in leaves]
        return structure.build(map(self.open, leaves)) if any(map(self.owns, leaves)) else value

    def boxed(self, value: Any, sources: Sequence[Any] = ()) -> Any:
        leaves, structure = flatten(value)
        if not any(map(_is_data, leaves)):
            return value
        return structure.build(self._box(x, sources) if _is_data(x) else x for x in leaves)

    def _box(self, value: Array, sources: Sequence[Any]) -> Any:
        result = box(value, self, None)
        if type(result) is TrackedArray:
            result._node = []
            for source in sources:
                if type(source) is TrackedArray and source._trace is self:
                    if np.may_share_memory(concrete(source), concrete(value)):
                        result._node = source._node
            result._node.append(result)
        return result

    def lift(self, value: Any) -> Any:
        # A write goes to the level below, so the array must be able to hold its values too.
        for trace in this_thread.traces:
            level = value._trace.level if isinstance(value, Box) else 0
            if level < trace.level < self.level and trace.closed is None:
                if is_inexact(value) or not trace.differentiates:
                    value = trace.lift(value)
        return self._box(value, ())

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        if add:
            root._value = views.assign(root._value, self.opened(index), self.open(value), add)
            self._written(root)
        else:
            self._handle(operator.setitem, (root, index, value), {})

    def _written(self, array: Array) -> None:
        """Copies that were made of any of its aliases are out of date."""
        if type(array) is TrackedArray and array._trace is self:
            for alias in array._node:
                alias._frozen = None
                if alias._exposed:
                    views.refresh_exposed(alias)

    def release(self, box: Box) -> Any:
        return box._value


def _is_data(leaf: object) -> bool:
    return is_number(leaf) and type(leaf) not in (int, bool)


def interpret(f: Callable[P, Any], handler: Callable[..., Any]) -> Callable[P, Any]:
    """`f`, with each operation on its float and array arguments sent to the handler.

    `handler(op, *args, **kwargs)` gets the NumPy function or primitive itself, and what it returns
    is the operation's result. `op(*args, **kwargs)` changes nothing.
    """
    if not callable(f) or not callable(handler):
        raise ArgumentError(f"interpret takes a function and a handler, not {f!r} and {handler!r}.")

    @functools.wraps(f, updated=())
    def interpreted(*args: P.args, **kwargs: P.kwargs) -> Any:
        def entered(value: Any) -> Any:
            if type(value) is Scratch:
                return scratch_copy(value)
            return trace.boxed(unbox_objects(value))

        with Interpreter(handler) as trace:
            result = f(*map(entered, args), **{k: entered(v) for k, v in kwargs.items()})
            return trace.opened(result)

    return interpreted
