"""Running code that is written for one tangent on a stack of them.

A box's node is the stack, with the batch as its first axis. Its value is a placeholder that has one
member's shape, dtype and layout, and whose contents mean nothing.

An operation's `Traits.batch` is called as `batch(trace, *args, **kwargs)`. It returns the result's
stack or its box, or None to decline. Without one, elementwise operations broadcast, those along an
axis move it on by one, and the rest run once for each member.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.loans import Loan
from gradrules.arrays.overwritten import note_write
from gradrules.arrays.views import (
    assign,
    bind_view,
    getitem,
    is_basic,
    is_view_of,
    was_written,
)
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.levels import Box, Trace, concrete, decide, top_trace
from gradrules.core.linear_maps import ElementwiseRule
from gradrules.core.operands import as_array, dtype_of, is_number, shape_of
from gradrules.core.operation import Operation
from gradrules.core.snapshots import own_copy
from gradrules.core.tangents import spread
from gradrules.core.values import Array, Function, Index
from gradrules.errors import EscapeError, NoRuleError, name_of
from gradrules.tracked import box

_ALL = slice(None)


class Batch(Trace):
    differentiates = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def member(self, stack: Any, is_array: bool = False) -> Any:
        """The box that stands for any one member of a stack."""
        example = np.empty(stack.shape[1:], dtype_of(stack))
        return box(example if is_array or example.shape else example[()], self, stack)

    def stack(self, value: Any) -> Any:
        """All members of a value. One that is not batched is the same in each."""
        if self.owns(value):
            return value._node
        return spread(as_array(value), (self.size, *shape_of(value)))

    def aligned(self, value: object, ndim: int) -> Any:
        """A value that broadcasts against stacks whose members have `ndim` axes."""
        if not self.owns(value):
            return value
        if len(value.shape) == ndim:
            return value._node
        return np.reshape(
            value._node, (self.size, *((1,) * ndim + value.shape)[len(value.shape) :])
        )

    def lift(self, value: Any) -> Any:
        return self.member(np.copy(self.stack(value)), isinstance(value, np.ndarray))

    def stripped(self, box: Box, strip: Function) -> Any:
        return self.member(strip(box._node), isinstance(box, np.ndarray))

    def release(self, box: Box) -> Any:
        if self.closed is None and dtype_of(box).kind == "b" and not box.shape:
            if not np.any(box._node):
                return np.False_
            if np.all(box._node):
                return np.True_
        raise EscapeError(
            str(self.closed or "a batch of tangents has no one value to decide on or convert.")
        )

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        result = self._together(op, args, kwargs)
        if result is None:
            result = self._in_turn(op.bind, args, kwargs)
            if not op.traits.view:
                return result
            result = result._node
        if isinstance(result, tuple):
            return map_leaves(self.member, result)
        if not op.traits.view:
            # Of scalars, np.where gives an array with no axes.
            return result if self.owns(result) else self.member(result, op.function is np.where)
        example = op.function(*map_leaves(concrete, tuple(args)), **kwargs)
        if was_written(args[0]) and not is_view_of(example, args[0]):
            result = np.copy(result)  # the stack may be a view where one member is not
        return box(example, self, result)

    def _together(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result's stack, or None if the operation must run member by member."""
        function = op.function
        if op.traits.batch is not None:
            return op.traits.batch(self, *args, **kwargs)
        is_ufunc = isinstance(function, np.ufunc) and function.signature is None
        if is_ufunc or isinstance(op.derivative, ElementwiseRule):
            ndim = max(len(shape_of(arg)) for arg in args)
            aligned = [self.aligned(arg, ndim) for arg in args]
            return function(*aligned, **kwargs) if op.is_numpy else op.bind(*aligned, **kwargs)
        axes = {name: kwargs[name] for name in ("axis", "axis1", "axis2") if name in kwargs}
        if len(args) == 1 and axes and None not in axes.values():
            shifted = map_leaves(lambda axis: axis + (axis >= 0), axes)
            bind = functools.partial(bind_view, op) if op.traits.view else op.bind
            return bind(args[0]._node, **(kwargs | shifted))
        return None

    def _in_turn(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        leaves, structure = flatten((tuple(args), kwargs))
        calls = (
            structure.build(x._node[i] if self.owns(x) else x for x in leaves)
            for i in range(self.size)
        )
        return self._stacked(function, leaves, (function(*one, **named) for one, named in calls))

    def _stacked(self, function: Function, given: list[Any], members: Iterable[object]) -> object:
        """One result from each member's. An object that was `given` is not taken apart."""
        results = []
        for member in members:
            parts, structure = flatten_data(member, lambda x: not any(x is y for y in given))
            results.append((list(map(own_copy, parts)), structure))  # it may reuse its buffers
        if results[0][1].has_objects() and any(each[1] != results[0][1] for each in results):
            raise NoRuleError(
                f"{name_of(function)} gave results of different forms, such as sparse matrices "
                "with different patterns, for the directions of one batch. Use gr.Forward(1)."
            )
        columns = zip(*[parts for parts, _ in results], strict=True)
        return results[0][1].build(
            self._from_each(column) if is_number(column[0]) else column[0] for column in columns
        )

    def _from_each(self, values: Sequence[Any]) -> Any:
        return self.member(np.stack(values), isinstance(values[0], np.ndarray))

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(op.function) is np.ufunc and not kwargs:
            return Batch.process(self, op, args, kwargs)
        stack = None if op.traits.batch is None else op.traits.batch(self, *args, **kwargs)
        return self._in_turn(op.function, args, kwargs) if stack is None else self.member(stack)

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        writes: dict[int, tuple[object, object]] = {}

        def call(i: int) -> object:
            loan = Loan(args, kwargs, lambda x: x._node[i] if self.owns(x) else x)
            result = function(*loan.args, **loan.kwargs)
            writes.update({id(write[0]): write for write in loan.writes()})
            return result

        given = flatten((tuple(args), kwargs))[0]
        stacked = self._stacked(function, given, map(call, range(self.size)))
        for leaf, contents in writes.values():
            note_write(leaf, contents, name_of(function), None)
        return stacked

    def picked(self, x: Any, index: Index) -> Any:
        """The stack of `x[index]`."""
        if top_trace((index,)) is not self:
            picked = getitem(x._node, _for_each_member(index))
            ahead = _axes_ahead_of_batch(index)
            return np.moveaxis(picked, ahead, 0) if ahead else picked
        if (own := self._own_indices(index, x.ndim)) is None:
            return None
        if not self.owns(x):
            return np.moveaxis(getitem(x, own.parts[1:]), own.start, 0)
        return np.moveaxis(getitem(x._node, own.parts), own.at_front, own.in_place)

    def _own_indices(self, index: Any, ndim: int) -> _OwnIndices | None:
        """For an index that differs between members. None if it has a mask."""
        parts = index if type(index) is tuple else (index,)
        places = [i for i, part in enumerate(parts) if type(part) is int or not is_basic(part)]
        if any(dtype_of(parts[i]).kind == "b" for i in places):
            return None
        rank, start = max(len(shape_of(parts[i])) for i in places), 0
        if places[-1] - places[0] + 1 == len(places):
            skipped = ndim - sum(part is not None and part is not ... for part in parts)
            start = sum(skipped if part is ... else 1 for part in parts[: places[0]])
        members = np.arange(self.size).reshape(self.size, *(1,) * rank)
        return _OwnIndices((members, *[self.aligned(part, rank) for part in parts]), rank, start)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        own = self._own_indices(index, root.ndim) if top_trace((index,)) is self else None
        if own is None and top_trace((index,)) is self:
            index = map_leaves(decide, index)
        whole = root._node if root._version else np.copy(root._node)  # it may have been shared
        if shape_of(value) or self.owns(value):
            ndim = np.ndim(concrete(root)[map_leaves(concrete, index)])
            ahead = 0 if own else _axes_ahead_of_batch(index)
            if own or ahead:
                value = value if self.owns(value) else self.member(self.stack(value))
            value = self.aligned(value, ndim)
            if own or ahead:
                value = np.moveaxis(value, *((own.in_place, own.at_front) if own else (0, ahead)))
        root._node = assign(whole, own.parts if own else _for_each_member(index), value, add)


class _OwnIndices(NamedTuple):
    """An index into a stack that picks each member's own elements."""

    parts: tuple[Any, ...]
    rank: int  # of one member's index arrays, whose axes it puts right after the batch
    start: int  # where those axes stand in one member's result

    @property
    def at_front(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + self.rank))

    @property
    def in_place(self) -> tuple[int, ...]:
        return tuple(self.start + axis for axis in self.at_front)


def in_any_member(condition: Array) -> bool:
    """Whether a mask has a true element, in any member if it is batched."""
    while isinstance(condition, Box) and type(condition._trace) is Batch:
        condition = condition._node
    return bool(np.any(condition))


def _for_each_member(index: Index) -> tuple[Any, ...]:
    return (_ALL, *index) if type(index) is tuple else (_ALL, index)


def _axes_ahead_of_batch(index: Index) -> int:
    """NumPy moves the axes of index arrays to the front unless the arrays stand together."""
    if type(index) is not tuple or is_basic(index):
        return 0
    places = [i for i, part in enumerate(index) if type(part) is int or not is_basic(part)]
    if places[-1] - places[0] + 1 == len(places):
        return 0
    return max(1 if dtype_of(index[i]).kind == "b" else len(shape_of(index[i])) for i in places)
