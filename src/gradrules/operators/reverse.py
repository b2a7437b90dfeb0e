"""Reverse mode: `vjp`, and the gradients that it gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.containers import LEAF, flatten
from gradrules.errors import ArgumentError, name_of
from gradrules.levels import Box
from gradrules.operands import as_array, dtype_of, is_number, shape_of
from gradrules.operators.arguments import (
    Argnums,
    Leaves,
    Partial,
    as_output,
    checked_argnums,
    untracked,
)
from gradrules.tape import Tape


class Recording:
    """One call of `f(x)` on a tape."""

    def __init__(self, f: Callable[[Any], Any], x: Any) -> None:
        self.inputs = Leaves(*flatten(x))
        with Tape() as tape:
            boxes = [tape.lift(value.copy("K")) for value in self.inputs.values]
            self._sources = [box._node for box in boxes]
            result = as_output(f(self.inputs.replaced(boxes)), f, tape)
            self._targets = [
                value._node if isinstance(value, Box) and value._trace is tape else None
                for value in result.values
            ]
            self.value = untracked(result.replaced(result.values), tape)
        self.outputs = Leaves(*flatten(self.value))
        self.tape = tape

    def pull(self, cotangents: list[Any]) -> list[Any]:
        pairs = zip(self._targets, cotangents, strict=True)
        seeds = [(node, g) for node, g in pairs if node is not None and g is not None]
        return self.tape.pull(seeds, self._sources)


def vjp(f: Callable[..., Any], /, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*args)` and its pullback, which maps a cotangent to one tangent for each argument."""
    partial = Partial(f, tuple(range(len(args))), False, args, {})
    recording = Recording(partial, partial.x)

    def pullback(cotangent: Any) -> Any:
        parts = recording.outputs.read_tangent(cotangent, "the cotangent")
        return recording.inputs.tangent(recording.pull(parts))

    return recording.value, pullback


def _value_and_gradient(partial: Partial) -> tuple[Any, Any]:
    recording = Recording(partial, partial.x)
    try:
        value = _real_scalar(recording.value, partial)
        seeds = [dtype_of(value).type(1) for _ in recording.outputs.values]
        return value, recording.inputs.tangent(recording.pull(seeds))
    finally:
        recording.tape.entries.clear()  # writes refer back to their arrays, which would linger


def _real_scalar(value: Any, f: Any) -> Any:
    if is_number(value) and not shape_of(value) and dtype_of(value).kind in "fiu":
        return value[()] if isinstance(value, np.ndarray) else as_array(value)
    if flatten(value)[1] is not LEAF:
        found, fix = f"a {type(value).__name__}", "Pass has_aux=True if it returns (value, aux)"
    elif not is_number(value):
        found, fix = repr(value), "Return the value to differentiate"
    elif shape_of(value):
        found, fix = f"an array of shape {value.shape}", "Sum it, or use gr.jacobian or gr.vjp"
    else:
        found, fix = f"a {dtype_of(value)}", "Return a real number, such as its np.abs"
    raise ArgumentError(
        f"a gradient needs a real scalar, but {name_of(f)} returned {found}. {fix}."
    )


class Derived:
    """An operator's result. A class, so that it can be pickled."""

    def __init__(self, f: Any, argnums: Argnums, has_aux: bool, with_value: bool) -> None:
        if not callable(f):
            raise ArgumentError(f"an operator takes a function, not {f!r}: gr.gradient(f)(x).")
        self._f, self._argnums = f, checked_argnums(argnums)
        self._has_aux, self._with_value = has_aux, with_value
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        partial = Partial(self._f, self._argnums, self._has_aux, args, kwargs)
        value, result = _value_and_gradient(partial)
        if self._with_value:
            return ((value, partial.aux) if self._has_aux else value), result
        return (result, partial.aux) if self._has_aux else result


def gradient(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a real scalar function, as a function of the same arguments."""
    return Derived(f, argnums, has_aux, with_value=False)


def value_and_gradient(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `gradient`, but the function returns `(value, gradient)`."""
    return Derived(f, argnums, has_aux, with_value=True)
