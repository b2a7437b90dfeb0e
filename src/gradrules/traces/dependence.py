"""Finding which inputs each element depends on, for any values along the present path.

A box's node is an array of set numbers, one for each element. Operations that only move elements
move the numbers, and the others take unions, so nothing the size of the dense matrix is formed.

An operation's `Traits.sparsity` is one of the methods here that take `(op, value, args, kwargs)`,
and returns the numbers of the value. Without one, it is found from the operation's form.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import assign, is_view_of, was_written
from gradrules.core.containers import map_data, map_leaves
from gradrules.core.levels import Box, decide
from gradrules.core.linear_maps import Elementwise, UserCall
from gradrules.core.memory import room
from gradrules.core.operands import is_inexact, shape_of
from gradrules.core.operation import Operation
from gradrules.core.tangents import Spec
from gradrules.core.values import Array, Plain, Shape
from gradrules.errors import ArgumentError, EscapeError
from gradrules.traces.ties import Tie, Topic
from gradrules.traces.watchful import Watchful
from gradrules.tracked import box

MAX_ENTRIES = 100_000_000
_SURELY_FITS = 1_000_000
_BYTES_IN_A_UNION = 48  # for each entry


class Sets:
    """Sets of inputs, as the rows of a sparse matrix that only grows.

    Set 0 is empty, and set i + 1 holds input i.
    """

    def __init__(self, inputs: int) -> None:
        self.inputs, self.count = inputs, inputs + 1
        self._starts, self._members = np.append(0, np.arange(inputs + 1)), np.arange(inputs)

    def members(self, numbers: Any) -> tuple[Any, Any]:
        """The sizes of some sets, and their members one set after the other."""
        starts = self._starts[numbers]
        sizes = self._starts[numbers + 1] - starts
        check_entries(total := int(sizes.sum()))
        return sizes, self._members[
            np.repeat(starts + sizes - np.cumsum(sizes), sizes) + np.arange(total)
        ]

    def unions(self, groups: Plain, numbers: Plain, count: int) -> Plain:
        """For each of `count` groups, the number of the union of the sets in it."""
        pairs = _distinct(groups * self.count + numbers)
        groups, numbers = np.divmod(pairs[pairs % self.count > 0], self.count)
        result = np.zeros(count, np.intp)
        result[groups] = numbers
        mixed = np.bincount(groups, minlength=count) > 1
        if mixed.any():
            sizes, members = self.members(numbers[mixed[groups]])
            rows = (np.cumsum(mixed) - 1)[groups[mixed[groups]]]
            rows, members = np.divmod(
                _distinct(np.repeat(rows, sizes) * self.inputs + members), self.inputs
            )
            end = self._starts[self.count]
            self._members = _stored(self._members, end, members)
            self._starts = _stored(self._starts, self.count + 1, end + np.cumsum(np.bincount(rows)))
            result[mixed] = self.count + np.arange(rows[-1] + 1)
            self.count += int(rows[-1]) + 1
        return result

    def joint(self, arrays: Sequence[Any], shape: tuple[int, ...]) -> Any:
        """The elementwise union."""
        arrays = [np.broadcast_to(array, shape) for array in arrays] or [np.zeros(shape, np.intp)]
        if all(np.array_equal(arrays[0], other) for other in arrays[1:]):
            return arrays[0]
        return self.along(np.stack(arrays), (0,))[0]

    def along(self, numbers: Plain, axes: Sequence[int]) -> Plain:
        """The unions along some axes, which stay with length 1."""
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(numbers.shape))
        groups = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), numbers.shape)
        return self.unions(groups.ravel(), numbers.ravel(), math.prod(kept)).reshape(kept)


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES or (count > _SURELY_FITS and count * _BYTES_IN_A_UNION > room()[0]):
        raise ArgumentError(
            f"this matrix of derivatives is not sparse: finding its pattern takes {count:,} "
            "entries. A sum over all inputs, or a rule of unknown structure, makes it dense. Give "
            "Sparse the pattern=, or use products: gr.hvp, gr.jvp and gr.vjp."
        )


def _distinct(keys: Plain) -> Plain:
    keys = np.sort(keys)
    return keys[np.append(True, keys[1:] != keys[:-1])] if keys.size else keys


def _stored(array: Plain, at: int, values: Plain) -> Plain:
    if at + len(values) > len(array):
        array = np.append(array[:at], np.empty(at + len(values), array.dtype))
    array[at : at + len(values)] = values
    return array


class Dependence(Watchful):
    """It has no derivatives by which to judge its ties: they only show in its `topics`."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.sets = Sets(inputs)

    def lift(self, value: Any) -> Any:
        return box(value, self, np.zeros(value.shape, np.intp))

    def suspect(self, tie: Tie) -> None:
        pass

    def moving(self, outputs: Sequence[Any]) -> list[Topic]:
        return []

    def numbers(self, value: Any) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        return value._node if self.owns(value) else np.zeros(shape_of(value), np.intp)

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracked = [self.numbers(arg) for arg in args if self.owns(arg)]
        values = [self.open(arg) for arg in args]
        if op.derivative is None:
            answer = op.bind(*values, **kwargs)
            if op.traits.compares is not None:
                op.traits.compares(self, op, answer, *args, **kwargs)
            return answer
        value, derivative = op.derivative.linearize(op, values, kwargs)
        if op.traits.compares is not None:
            op.traits.compares(self, op, value, *args, **kwargs)
        is_ufunc = isinstance(op.function, np.ufunc) and op.function.signature is None
        if not is_inexact(value):
            return self._dense(value, tracked)
        if op.traits.sparsity is not None:
            numbers = op.traits.sparsity(self, op, value, args, kwargs)
        elif isinstance(derivative, Elementwise) or is_ufunc:
            numbers = self.elementwise(op, value, args, kwargs)
        elif op.traits.view:
            numbers = op.function(tracked[0], *map_leaves(decide, tuple(args[1:])), **kwargs)
        elif len(args) == 1 and kwargs.get("axis") is not None:
            numbers = self._along_axis(tracked[0], kwargs["axis"], value.shape)
        else:
            return self._dense(value, tracked)
        shared = any(map(was_written, args)) and not is_view_of(value, values[0])
        return box(value, self, np.array(numbers, copy=shared or None))

    def elementwise(
        self, op: Operation, value: Array, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Each element depends on those in its place, unless a constant factor there is zero."""
        numbers = [self.numbers(arg) for arg in args if self.owns(arg)]
        if op.traits.multilinear:
            for constant in [arg for arg in args if not isinstance(arg, Box)]:
                numbers = [n * (constant != 0) for n in numbers]
        return self.sets.joint(numbers, value.shape)

    def moved(
        self, op: Operation, value: Array, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Each element is one of the arguments', so the numbers move as the elements do."""
        return op.function(*map(self.numbers, args), **kwargs)

    def running(
        self, op: Operation, value: Array, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Plain:
        """Each element depends on those up to it along an axis."""
        rows = np.moveaxis(self.numbers(args[0]), kwargs["axis"], -1)
        n, lines = rows.shape[-1], math.prod(rows.shape[:-1])
        check_entries(lines * n * n // 2)
        later, earlier = np.tril_indices(n)
        groups = np.arange(lines)[:, None] * n + later
        found = self.sets.unions(groups.ravel(), rows[..., earlier].ravel(), rows.size)
        return np.moveaxis(found.reshape(rows.shape), -1, kwargs["axis"])

    def rows_by_columns(
        self, op: Operation, value: Array, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Each element depends on a row of the first argument and a column of the second."""
        return self._product(*args).reshape(value.shape)

    def _along_axis(self, numbers: Plain, axis: int | Shape, shape: Shape) -> Plain:
        found = self.sets.along(numbers, [a % numbers.ndim for a in np.atleast_1d(axis).tolist()])
        return np.broadcast_to(found, shape) if len(shape) == found.ndim else found.reshape(shape)

    def _product(self, a: Any, b: Any) -> Any:
        left, right = self.numbers(a), self.numbers(b)
        left, right = left[None] if a.ndim == 1 else left, right[:, None] if b.ndim == 1 else right
        shape = (
            *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
            left.shape[-2],
            right.shape[-1],
        )
        if not isinstance(a, Box) and a.ndim == 2 and not a.all():
            return self._by_matrix(a, right)
        if not isinstance(b, Box) and b.ndim == 2 and not b.all():
            return self._by_matrix(b.T, left.swapaxes(-1, -2)).swapaxes(-1, -2)
        rows, columns = (
            self.sets.along(left, [left.ndim - 1]),
            self.sets.along(right, [right.ndim - 2]),
        )
        return self.sets.joint([rows, columns], shape)

    def _by_matrix(self, matrix: Plain, numbers: Any) -> Plain:
        """`matrix @ numbers`, where the zeros of a constant matrix count."""
        shape = (*numbers.shape[:-2], len(matrix), numbers.shape[-1])
        rows, inner = np.nonzero(matrix)
        check_entries(len(rows) * math.prod(shape) // max(len(matrix), 1))
        groups = np.arange(math.prod(shape)).reshape(shape)[..., rows, :]
        found = self.sets.unions(groups.ravel(), numbers[..., inner, :].ravel(), math.prod(shape))
        return found.reshape(shape)

    def _dense(self, value: object, tracked: list[Any]) -> object:
        """Each element of the value depends on every element of the arguments."""
        everything = self.sets.along(np.concatenate([n.ravel() for n in tracked]), [0])[0]
        return map_data(
            lambda y: box(y, self, np.full(y.shape, everything)) if is_inexact(y) else y, value
        )

    def process_rule(self, call: UserCall) -> Any:
        tracked = [self.numbers(leaf) for leaf in call.leaves if self.owns(leaf)]
        wanted = [Spec.of(leaf) if self.owns(leaf) else None for leaf in call.leaves]
        value, derivative = call.linearize(wanted)
        if not derivative.is_elementwise:
            return self._dense(value, tracked)

        def boxed(y: Array) -> object:
            return box(y, self, np.array(self.sets.joint(tracked, y.shape))) if is_inexact(y) else y

        return map_leaves(boxed, value)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        incoming = self.numbers(value).copy()
        root._value = assign(root._value, index, self.open(value), add)
        numbers = root._node = root._node if root._version else np.array(root._node)
        index = map_leaves(decide, index)
        if not add:
            numbers[index] = incoming
            return
        old = np.array(numbers[index])
        # Writing a label to each target and reading them back finds the targets that repeat.
        numbers[index] = np.arange(old.size).reshape(old.shape)
        groups = np.ravel(numbers[index])
        both = np.concatenate([old.ravel(), np.broadcast_to(incoming, old.shape).ravel()])
        numbers[index] = self.sets.unions(np.tile(groups, 2), both, old.size)[groups].reshape(
            old.shape
        )
