"""Deciding, while a call is traced, whether a replay may make it by pointer.

Only then are there values, with which a pointer can be held against the function it stands for.
"""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.operands import dtype_of, is_number
from gradrules.core.operation import find_operation
from gradrules.core.pointers.finding import arity, is_compiled, is_ufunc, pointer_to
from gradrules.core.pointers.numba_functions import is_jitted
from gradrules.core.pointers.pointer import Kind, NoPointer, Pointer, PointerCall
from gradrules.core.telling import tell
from gradrules.core.values import Function, Plain
from gradrules.program.ir import Step, Var

_SAMPLES = 256  # elements of an array at which a pointer is compared with its function


class PointerCalls:
    """Those of one trace."""

    def __init__(self) -> None:
        self._found: dict[tuple[object, ...], Pointer] = {}
        self._steps: dict[int, list[Step]] = defaultdict(list)  # by the id of a compiled function
        self._distrusted: dict[int, str] = {}

    def mark(self, step: Step, args: Sequence[Any], kwargs: dict[str, Any], result: object) -> None:
        """Set `step.pointer`, from the plain values that the step was given and has returned."""
        function, compiled = _compiled_form(step.op)
        if compiled is None or type(step.op) is np.ufunc:  # whose loop needs no values to find
            return
        try:
            if id(compiled) in self._distrusted:
                raise NoPointer(self._distrusted[id(compiled)])
            values, references = args, step.args
            if kwargs or arity(compiled) not in (None, len(args)):
                values = _by_position(function, args, kwargs)
                references = _by_position(function, step.args, step.kwargs)
            pointer = self._pointer(function, compiled, values, result)
        except NoPointer as error:
            step.pointer = str(error)
            return
        given = [*step.args, *step.kwargs.values()]
        places = [next((i for i, x in enumerate(given) if x is ref), None) for ref in references]
        defaults = [None if type(ref) is Var else ref for ref in references]
        example = [np.asarray(x).item(-1) if np.size(x) else 0 for x in values]
        step.pointer = PointerCall(pointer, tuple(zip(places, defaults, strict=True)), example)
        self._steps[id(compiled)].append(step)
        if compiled is not function or pointer.mirrors_python:
            if reason := _objection(step.name, pointer, values, result, compiled is function):
                self._distrusted[id(compiled)] = reason
                for each in self._steps[id(compiled)]:
                    each.pointer = reason

    def _pointer(
        self, function: Function, compiled: Any, values: Sequence[Any], result: object
    ) -> Pointer:
        if arity(compiled) not in (None, len(values)):
            raise NoPointer("this call has another number of arguments than its signature")
        if not all(map(_is_real, values)):
            raise NoPointer("it is given something other than real numbers")
        arrays = [x for x in values if type(x) is np.ndarray and (x.ndim or is_jitted(function))]
        if arrays and compiled is function and not is_ufunc(function):
            raise NoPointer("it is given whole arrays")
        kinds: list[Kind] = [type(x) if type(x) in (float, int, bool) else x.dtype for x in values]
        key = (id(compiled), *map(repr, kinds))
        if key not in self._found:
            self._found[key] = pointer_to(compiled, kinds)
        pointer = self._found[key]
        for value, parameter in zip(values, pointer.parameters, strict=True):
            if dtype_of(value).kind == "f" and parameter.kind in "iu":
                raise NoPointer("it is given a float where it takes an integer")
        if compiled is function and not all(map(_is_real, _parts(result))):
            raise NoPointer("it returns something other than real numbers")
        return pointer


def _compiled_form(op: Any) -> tuple[Function, object]:
    """The function inside a wrapper, and what to take a pointer from, if anything."""
    function = getattr(op, "_self_function", op)
    found = None if function is op else find_operation(function)
    native = getattr(found and found.rules, "native", None)
    return function, function if native is None and is_compiled(function) else native


def _by_position(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        raise NoPointer("this call has other arguments than its signature") from None
    bound.apply_defaults()
    if bound.kwargs:
        raise NoPointer("it has a parameter that goes only by keyword")
    return bound.args


def _is_real(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    is_plain = type(value) in (float, bool, np.ndarray) or isinstance(value, np.generic)
    return is_plain and is_number(value) and dtype_of(value).kind in "biuf"


def _parts(result: object) -> tuple[Any, ...]:
    return () if result is None else result if type(result) is tuple else (result,)


def _objection(
    name: str, pointer: Pointer, values: Sequence[Any], result: object, is_own: bool
) -> str:
    """Why a pointer cannot stand for the Python function that gave this result, if it cannot."""
    parts = _parts(result)
    if is_own and not np.all(np.isfinite(parts)):
        return "its result is not finite, where Python may raise an error and compiled code not"
    if difference := _difference(pointer, values, parts):
        tell(
            f"{name} and its compiled form disagree: {difference}",
            f"A replay calls {name} itself. Make the two compute the same"
            + ("." if is_own else ", or drop native=."),
        )
        return "its compiled form disagrees with it"
    return ""


def _difference(pointer: Pointer, values: Sequence[Any], parts: Sequence[Any]) -> str:
    if len(parts) != len(pointer.results) or not all(map(_is_real, parts)):
        return "they return different kinds of result"
    try:
        shape = np.broadcast_shapes(*map(np.shape, values))
    except ValueError:
        shape = None
    if shape is None or any(np.shape(part) != shape for part in parts):
        return "the result does not have one element for each of the arguments'"
    pairs = zip(parts, pointer.results, strict=True)
    if any(dtype_of(x).kind != "f" and y.kind == "f" for x, y in pairs):
        return "only one of them returns floats"
    size = math.prod(shape)
    places = np.linspace(0, size - 1, min(size, _SAMPLES)).astype(int)
    columns = [np.broadcast_to(x, shape).flat[places] for x in values]
    expected = np.array([np.asarray(part).flat[places] for part in parts], float).T
    floats = [*map(dtype_of, (*values, *parts)), *pointer.parameters, *pointer.results]
    eps = max([float(np.finfo(dtype).eps) for dtype in floats if dtype.kind == "f"], default=0)
    try:
        with np.errstate(all="ignore"):
            return "" if _agree(pointer, columns, expected, eps) else "they give different values"
    except Exception as error:
        return f"only the compiled form raises a {type(error).__name__}"


def _agree(pointer: Pointer, columns: list[Plain], expected: Plain, eps: float) -> bool:
    """To half the digits, or next to a root as well as rounding allows."""

    def at(nudge: float) -> Plain:
        moved = [
            x * (1 + k * nudge) if x.dtype.kind == "f" else x for k, x in enumerate(columns, 1)
        ]
        given = [x.astype(dtype) for x, dtype in zip(moved, pointer.parameters, strict=True)]
        if pointer.convention == "c":  # cffi takes only Python's numbers
            given = [x.tolist() for x in given]
        rows = [_parts(pointer.call(*[x[i] for x in given])) for i in range(len(expected))]
        return np.array(rows, float).reshape(expected.shape)

    found = at(0)
    if np.all(is_close := np.isclose(found, expected, eps**0.5, 0, equal_nan=True)):
        return True
    if not np.array_equal(found, at(0), equal_nan=True):
        return True  # it has state, so there is nothing to compare
    scale = np.max(np.abs(expected), initial=0, where=np.isfinite(expected))
    rounding = np.abs(at(100 * eps) - found) + 100 * eps * scale
    return bool(np.all(is_close | (np.abs(found - expected) <= rounding)))
