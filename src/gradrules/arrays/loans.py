"""Lending arrays to primitives and rules.

Compiled code ignores strides and NumPy's read-only flag. So it gets contiguous, writable copies,
and a copy that differs from its original afterwards shows that it wrote to that argument.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from gradrules.arrays.views import ArrayBox
from gradrules.core.containers import (
    COMMON_LEAVES,
    LEAF,
    Structure,
    flatten_data,
    holds,
    holds_live,
)
from gradrules.core.levels import Box, Trace, concrete, recording_trace
from gradrules.core.operands import is_inexact, is_number
from gradrules.core.operation import operation
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Plain

MemoryOrder = Literal["C", "F"]
# Pullbacks keep what they were lent, so calls share the copy of a large array that is unchanged.
_shared: weakref.WeakValueDictionary[object, Plain] = weakref.WeakValueDictionary()


def _private_copy(array: Plain, *, order: MemoryOrder) -> Plain:
    return array.copy(order)


PRIVATE_COPY = operation(_private_copy)  # as np.copy, but `interpret` does not show it


def order_of(array: object) -> MemoryOrder:
    return "F" if concrete(array).flags.fnc else "C"


def is_array(leaf: object) -> bool:
    return type(leaf) is np.ndarray or issubclass(type(leaf), ArrayBox) or is_misread(leaf)


def is_misread(leaf: Any) -> bool:
    """Whether it is a plain array, of any class, whose elements compiled code would not find."""
    return issubclass(type(leaf), np.ndarray) and not ((flags := leaf.flags).aligned and flags.forc)


def holds_misread(value: object) -> bool:
    return holds(value, is_misread)


def private_copy(leaf: Any, order: MemoryOrder | None = None) -> Any:
    """A contiguous copy of an array, boxed or not, that nothing else refers to."""
    if type(leaf) is np.ndarray:
        return leaf.copy(order or "A")
    if issubclass(type(leaf), ArrayBox):
        return PRIVATE_COPY.bind(leaf, order=order or order_of(leaf))
    return leaf.copy(order or "A") if is_misread(leaf) else leaf


def lend(leaf: Any, order: MemoryOrder | None = None) -> Any:
    """`private_copy`, for an argument that is expected to stay as it is."""
    if type(leaf) is not np.ndarray:
        return private_copy(leaf, order)
    if leaf.nbytes <= SMALL_BYTES:
        return leaf.copy(order or "A")
    order = order or order_of(leaf)
    owner = leaf if leaf.base is None else leaf.base
    key = id(owner), leaf.shape, leaf.strides, order, threading.get_ident()
    copy = _shared.get(key)
    if copy is None or not (copy.flags.writeable and identical(copy, leaf)):
        copy = _shared[key] = leaf.copy(order)
        if (recorder := recording_trace()) is not None:  # kept, so that a program stores it once
            recorder.at_end.append(functools.partial(id, copy))
    return copy


def frozen(leaf: Any) -> Any:
    """A snapshot that will be lent in the order in which the array itself would be."""
    is_strided = is_array(leaf) and len(leaf.shape) > 1 and not concrete(leaf).flags.forc
    return snapshot(lend(leaf) if is_strided else leaf)


def able_to_hold(top: Trace | None, copy: object) -> object:
    """A private copy as an array into which the boxes of `top` can be written."""
    if top is None or top.closed is not None or top.owns(copy):
        return copy
    return top.lift(copy) if is_array(copy) and is_inexact(copy) else copy


def was_overwritten(copy: Any, original: Any) -> bool:
    if type(copy) is not np.ndarray:
        if copy is original:
            return False
        if isinstance(copy, Box):
            return getattr(copy, "_version", 0) > 0
        copy, original = np.asarray(copy), np.asarray(original)
    if copy.nbytes <= SMALL_BYTES:
        return bool(copy.tobytes() != original.tobytes())
    return not identical(copy, original)


def data_in(value: object, opens_all: bool = False) -> tuple[list[Any], Structure]:
    """An argument's leaves. What holds no data keeps its identity: it may be a log or a solver."""
    if type(value) in COMMON_LEAVES:
        return [value], LEAF
    leaves, structure = flatten_data(value, opens=lambda x: holds_live(x) or holds_misread(x))
    if structure is not LEAF and not any(isinstance(x, Box) or is_misread(x) for x in leaves):
        is_data = opens_all or isinstance(value, (list, tuple, dict))
        if not is_data or not any(map(is_number, leaves)):
            return [value], LEAF
    return leaves, structure


class Loan:
    """The arguments of a call, with a copy in place of each array."""

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        opened: Callable[[Any], Any] = lambda leaf: leaf,
        take_apart: Callable[[Any], tuple[list[Any], Structure]] = data_in,
        orders: Iterable[MemoryOrder] = (),
    ) -> None:
        """`opened` gives the value that stands for a leaf. `orders` are those of the arrays."""
        self.arrays: list[tuple[Any, Any, Any]] = []  # each as the caller's, opened, and copied
        remaining = iter(orders)

        def lent(leaf: object) -> object:
            if not is_array(source := opened(leaf)):
                return source
            self.arrays.append((leaf, source, copy := lend(source, next(remaining, None))))
            return copy

        parts = map(take_apart, (*args, *kwargs.values()))
        values = [structure.build(map(lent, leaves)) for leaves, structure in parts]
        self.args = values[: len(args)]
        self.kwargs = dict(zip(kwargs, values[len(args) :], strict=True))

    def written(self) -> list[bool]:
        return [was_overwritten(copy, source) for _, source, copy in self.arrays]

    def writes(self) -> list[tuple[Any, Any]]:
        """The caller's arrays whose copies were written to, with those."""
        return [(leaf, copy) for leaf, source, copy in self.arrays if was_overwritten(copy, source)]


def overlaps(array: object, others: Sequence[object]) -> bool:
    memory = concrete(array)
    return any(np.shares_memory(memory, concrete(other)) for other in others if is_array(other))
