"""Giving a derivative to a value that plain code has already computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.operators.api import vjp


def with_pullback(known: Any, pullback: Callable[..., Sequence[Any]], *args: Any) -> Any:
    """`known` as a function of `args`, whose tangents are `pullback(g, value, *args)`.

    That `value` is again such a function, which gives every order.
    """
    return known_value.bind(as_array(known), *args, pullback=pullback)


@operation
def known_value(known: Any, *args: Any, pullback: Any) -> Any:
    return known.copy("K")


@builtin.grad(known_value)
def _known_rule(known: Any, *args: Any, pullback: Any) -> Any:
    value = known_value.bind(known, *args, pullback=pullback)
    return value, lambda g: (None, *pullback(g, value, *args))


def tracked_among(args: Sequence[Any]) -> list[int]:
    """Their positions. A pullback cannot tell, as it is given the arguments opened."""
    return [i for i, arg in enumerate(args) if is_tracked(arg)]


def pulled(
    function: Callable[[list[Any]], Any], args: Sequence[Any], moving: Sequence[int], g: Any
) -> list[Any]:
    """`g` pulled back through `function(args)` to the `moving` ones, if one of them is needed."""

    def of_moving(*moved: Any) -> Any:
        given = dict(zip(moving, moved, strict=True))
        return function([given.get(i, arg) for i, arg in enumerate(args)])

    @functools.cache
    def tangents() -> dict[int, Any]:
        return dict(zip(moving, vjp(of_moving, *[args[i] for i in moving])[1](g), strict=True))

    def tangent(i: int) -> Any:
        return Thunk(lambda: tangents()[i]) if i in moving else None

    return [tangent(i) for i in range(len(args))]
