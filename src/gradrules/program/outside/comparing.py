"""Telling whether an outside value has changed, and which of its numbers can be an input."""

from __future__ import annotations

import array
import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from gradrules.arrays.labelled import Labelled, Labels, has_labels
from gradrules.core.containers import flatten
from gradrules.core.forms import is_sparse
from gradrules.core.reachable import ATOMS
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Array, Plain
from gradrules.program.outside.contents import FLOATS, MANY, is_atom, is_bag, is_container, items_of

_PLAIN = (list, tuple, dict)
_SIZED = (*_PLAIN, set, deque, bytearray, array.array)


def plain_data(container: Any) -> object:
    """A copy of lists, dicts and tuples with nothing else but atoms in them. None for any other."""
    parts = container.values() if type(container) is dict else container
    if ATOMS.issuperset(map(type, parts)) or all(map(is_atom, parts)):
        return copy.copy(container)
    copies = [x if is_atom(x) else plain_data(x) if type(x) in _PLAIN else None for x in parts]
    if any(new is None and old is not None for new, old in zip(copies, parts, strict=True)):
        return None
    if type(container) is dict:
        return dict(zip(container, copies, strict=True))
    return type(container)(copies)


def is_large(value: Any) -> bool:
    """Whether comparing it would slow a quick replay down."""
    if type(value) is np.ndarray:
        return value.nbytes > SMALL_BYTES
    return len(value) > MANY if type(value) in _SIZED else True


def keep(value: Any) -> object:
    """A copy, for `same` to compare with."""
    if type(value) is np.ndarray:
        return snapshot(value)
    is_view = is_sparse(value) or has_labels(value) or type(value) is np.void
    return value.copy() if is_view else copy.copy(value)


def same(value: Any, kept: Any) -> bool:
    """Whether a function could not tell a value from one that it was given before."""
    kind: Any = type(value)
    if value is kept or kind is not type(kept):
        return value is kept
    if kind in FLOATS or issubclass(kind, (np.ndarray, np.generic)):
        masks = [getattr(x, "_mask", False) for x in (value, kept)]
        return identical(np.asarray(value), np.asarray(kept)) and np.array_equal(*masks)
    if has_labels(value):
        return (
            bool(value.equals(kept))
            and _same_labels(value, kept)
            and same_items(value.attrs, kept.attrs)
        )
    if is_sparse(value):
        (entries, places), (old, old_places) = _stored(value), _stored(kept)
        return same(entries, old) and all(map(same, places, old_places))
    if kind in (MethodType, BuiltinFunctionType) or _is_hashed_by_value(kind):
        return (value == kept) is True
    return False


def _is_hashed_by_value(kind: Any) -> bool:
    return kind.__hash__ is not None and kind.__hash__ is not object.__hash__


def same_items(container: Any, kept: Any) -> bool:
    """`same`, for a container that held only atoms, or lists, tuples and dicts of them.

    To be equal is not enough: `==` overlooks a dict's order, an item's type and the sign of zero.
    """
    if type(container) not in _PLAIN and is_container(container):
        container = items_of(container)  # a subclass's `==` may mean anything
    try:
        if (container == kept) is not True:
            return False
    except ValueError:  # it holds an array now
        return False
    if type(container) not in _PLAIN and not isinstance(container, deque):
        return True
    if type(kept) is dict and not _same_in_turn(container.values(), kept.values()):
        return False
    return _same_in_turn(container, kept)


def _same_in_turn(items: Iterable[object], kept: Iterable[object]) -> bool:
    """Usually they are the very objects that were kept, which is quick to see."""
    return all(map(operator.is_, items, kept)) or all(map(_same_item, items, kept))


def _same_item(value: Any, kept: Any) -> bool:
    kind = type(value)
    if value is kept or kind is not type(kept):
        return value is kept
    if kind in _PLAIN:
        return same_items(value, kept)
    has_no_zero = kind not in FLOATS or (isinstance(value, float) and value != 0)
    return bool(value == kept) if has_no_zero else same(value, kept)


def comparison(value: object) -> Callable[[Any, Any], bool]:
    """What compares a value of this kind with its kept copy."""
    return same_items if is_container(value) or is_bag(value) else same


def _stored(matrix: Any) -> tuple[Any, list[object]]:
    """A sparse matrix's entries, and what says where they are. Each replay may compare these."""
    if matrix.format in ("csr", "csc"):
        return matrix.data, [matrix.shape, matrix.indices, matrix.indptr]
    if matrix.format == "coo" or matrix.ndim != 2:
        matrix = matrix.tocoo()
        return matrix.data, [matrix.shape, *matrix.coords]
    (entries,), structure = flatten(matrix, opens=is_sparse)
    return entries, [structure]


def _same_labels(value: Any, kept: Any) -> bool:
    mine, theirs = Labels.of(value), Labels.of(kept)
    return mine.equals(theirs) and bool(mine.name == theirs.name)


def numbers_of(value: Any) -> Any:
    """The part of a value that can be an input of a program. None if there is none."""
    kind = type(value)
    if kind in FLOATS:
        return value
    if is_sparse(value):
        value = _stored(value)[0] if value.ndim == 2 else None
    elif has_labels(value) and value.ndim == 1 and isinstance(value.dtype, np.dtype):
        value = value.to_numpy() if value.dtype.kind == "f" else None
    is_fit = type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative
    return value if is_fit else None


def numbers_like(value: Any, kept: Any) -> Plain | None:
    """The numbers of a column or a sparse matrix, if all else about it is as it was."""
    if type(value) is not type(kept) or (found := numbers_of(value)) is None:
        return None
    if (value.shape, found.dtype) != (kept.shape, kept.dtype):
        return None
    if is_sparse(value):
        return found if all(map(same, _stored(value)[1], _stored(kept)[1])) else None
    return found if _same_labels(value, kept) else None


def with_numbers(value: object, numbers: Array) -> object:
    """What stands for a value while its numbers are traced."""
    if has_labels(value):
        return Labelled(numbers, Labels.of(value))
    if is_sparse(value):
        return flatten(value, opens=is_sparse)[1].build([numbers])
    return numbers
