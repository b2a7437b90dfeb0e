"""The order of an array's axes in memory, which `ravel("K")`, `order="A"` and reshapes can see."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, concrete
from gradrules.core.values import Array, Function, Plain

Order = list[int]  # of axes, the slowest first
_MOST_FORMS = 1024
_orders: dict[object, list[Order | None]] = {}  # of results, by the form of the call


def copy_in_layout(array: Any) -> Any:
    """A copy that code cannot tell from the original by the order in which it reads it."""
    copy = array.copy("K")
    return copy if copy.ndim < 2 else laid_out_as(array, copy)


def laid_out_as(model: Array, array: Any) -> Any:
    """`array`, or a copy of it, with its axes in memory as those of `model` are."""
    if array.ndim < 2:
        return array
    plain = concrete(model)
    array = _in_order(array, memory_order(plain))
    if concrete(array).flags.fnc and not plain.flags.fnc:
        # The model has gaps, so order="A" reads it by rows. One more row makes a gap here.
        longer = np.copy(np.concatenate([array, array[:1]]), "F")
        return longer[:-1]
    return array


def as_it_would_lie(
    result: object, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> object:
    """A rule's result, in the layout of the function's own.

    That differs between versions and follows no one rule, so the function is asked, once for each
    form of the call.
    """
    leaves, structure = flatten(result)
    if not any(isinstance(leaf, Box) and len(leaf.shape) > 1 for leaf in leaves):
        return result
    given, call = flatten((tuple(args), kwargs))
    given = list(map(concrete, given))
    key = (id(function), *kwargs, *map(_form, given))
    if (orders := _orders.get(key)) is None:
        # Copies, as it may be allowed to overwrite them.
        plain, named = call.build(copy_in_layout(x) if _is_plain(x) else x for x in given)
        try:
            with np.errstate(all="ignore"):
                own = flatten(function(*plain, **named))[0]
        except Exception:  # a batch has no values, and an object array may hold boxes
            return result
        if len(_orders) >= _MOST_FORMS:
            _orders.clear()
        orders = _orders[key] = [memory_order(y) if _is_plain(y) else None for y in own]
    if len(orders) != len(leaves):
        return result
    return structure.build(
        _in_order(leaf, order) if order and len(order) == np.ndim(leaf) else leaf
        for leaf, order in zip(leaves, orders, strict=True)
    )


def _is_plain(value: object) -> bool:
    return type(value) is np.ndarray


def _form(leaf: Any) -> object:
    if _is_plain(leaf):
        return leaf.shape, leaf.strides, leaf.dtype
    return leaf if isinstance(leaf, (int, str)) else type(leaf)


def memory_order(array: Plain) -> Order:
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    # An array that NumPy's iterator allocates lies in the order that the iterator takes.
    strides = np.nditer([array, None], ["zerosize_ok", "refs_ok"], order="K").operands[1].strides
    return sorted(range(array.ndim), key=lambda axis: -strides[axis])


def _in_order(array: Any, order: Order) -> Any:
    plain = concrete(array)
    if plain.transpose(order).flags.c_contiguous or memory_order(plain) == order:
        return array
    if order == sorted(order):
        return np.copy(array, "C")
    return np.transpose(np.copy(np.transpose(array, order), "C"), np.argsort(order).tolist())
