"""What rewritten code calls for its operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.callstack import package_of
from gradrules.core.forms import is_sparse
from gradrules.core.levels import Box, live_traces
from gradrules.core.operands import as_array, first_box, unbox_objects
from gradrules.core.operation import find_operation
from gradrules.core.values import Function
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.contents import is_involved
from gradrules.overdubbing.following import INERT, meet, meet_class
from gradrules.overdubbing.leftovers import storing_in
from gradrules.overdubbing.libraries import is_followed_library
from gradrules.overdubbing.numpy_calls import converted
from gradrules.overdubbing.promotion import (
    is_subclassed,
    twin_or_self,
    twins,
    twins_inside,
    writable,
)
from gradrules.overdubbing.reading import adding_to, equating, readers, touching
from gradrules.overdubbing.ruled_calls import for_rule
from gradrules.overdubbing.syntax import ARITHMETIC, COMPARISONS, UNARY, in_runtime, runtime
from gradrules.overdubbing.text import shown
from gradrules.tracked import TrackedArray, TrackedScalar

ARRAYS = frozenset((np.ndarray, TrackedArray))
_NUMBERS = frozenset((float, int, bool, complex, np.float64))
_NUMERIC = _NUMBERS | ARRAYS | {TrackedScalar}
Binary = Callable[[Any, Any], Any]


def _binary(name: str) -> Binary:
    python = getattr(operator, f"__{name}__")

    def apply(a: object, b: object) -> Any:
        if type(a) in _NUMBERS and type(b) in _NUMBERS:
            return python(a, b)
        if twins:
            a, b = twin_or_self(a), twin_or_self(b)
        if (type(a) in _NUMERIC and type(b) in _NUMERIC) or not live_traces:
            return python(a, b)
        return _with_objects(name, python, a, b)

    return apply


def _with_objects(name: str, python: Function, a: Any, b: Any) -> object:
    runtime.handed((a, b))
    if readers and name in ("eq", "ne"):
        equating((a, b))
    if name == "mod" and type(a) in (str, bytes):
        return a % shown(b)
    if type(a) in INERT and type(b) in INERT:
        return python(a, b)
    for mine, other in ((a, b), (b, a)):
        if type(other) in (list, tuple, dict):
            if type(mine) in ARRAYS and type(other) is not dict:
                if first_box(seen := converted(other)) is not None:
                    return python(a, as_array(seen)) if mine is a else python(as_array(seen), b)
            elif name not in ("add", "mul", "or"):  # the items are compared
                meet((a, b))
                return python(twins_inside(a), twins_inside(b))
        elif type(other) not in INERT:
            runtime.used(other)
            if (result := _by_rule(name, mine, other, other is a)) is not NotImplemented:
                return result
    if is_subclassed(a) or is_subclassed(b):
        if is_involved(a, b):
            return subclasses.operate(name, a, b)
    elif any(is_followed_library(type(x)) for x in (a, b) if type(x) not in INERT):
        if is_involved(a, b):
            meet_class(type(a), library=True)
            meet_class(type(b), library=True)
    for mine, other in ((a, b), (b, a)):
        # NumPy would call the ufunc, or convert the object, from C.
        if type(mine) in ARRAYS and type(other) not in INERT and hasattr(type(other), "__array__"):
            is_foreign = package_of(type(other)) not in ("pandas", "gradrules", "numpy")
            if is_foreign and is_involved(other):
                return subclasses.operate(name, a, b)
    return python(a, b)


def _by_rule(name: str, mine: object, other: Any, is_left: bool) -> object:
    """An operator of one of SciPy's classes, or of our tracked form of one."""
    cls = other.__class__ if package_of(type(other)) == "gradrules" else type(other)
    if package_of(cls) == "scipy" and first_box(mine) is not None:
        op = find_operation(getattr(cls, f"__{name}__" if is_left else f"__r{name}__", None))
        if op is not None and op.needs_wrapper:
            return op.run_builtin((other, mine), {})
    return NotImplemented


def takes_over_from_list(name: str, value: object) -> bool:
    """Whether `items += value` or `*=` is arithmetic. Python asks NumPy's types first."""
    if issubclass(type(value), np.generic):  # a count leaves the list to repeat itself
        return name.lower() == "add" and not isinstance(value, (str, bytes))
    return issubclass(type(value), (np.ndarray, Box)) or has_labels(value)


def _in_place(name: str) -> Binary:
    special = f"__i{name}__"
    python, binary = getattr(operator, special), _binary(name)

    def apply(a: Any, b: Any) -> Any:
        kind = type(a)
        if (kind in _NUMBERS and type(b) in _NUMBERS) or not live_traces:
            return python(a, b)
        runtime.handed(b)
        if readers:
            touching(a)
        if kind in ARRAYS:
            if is_subclassed(b) and is_involved(a, b):
                return subclasses.call_method(a, special, (b,), {})
            b = b if type(b) in _NUMBERS else unbox_objects(converted(twins_inside(b)))
            result = python(target := writable(a, b), twin_or_self(b))
            return a if result is target else result  # pandas gives an object of its own
        if not hasattr(kind, special) or (kind is list and takes_over_from_list(name, b)):
            return binary(a, b)
        if kind in (list, dict):
            (adding_to if kind is list and name == "add" else runtime.handed)(a)
            storing_in(a)
            return python(a, runtime.iterable(b) if kind is list and name == "add" else b)
        a, b = twin_or_self(a), twin_or_self(b)
        if is_sparse(a) and (box := first_box(for_rule(b))) is not None:
            is_scaled = name in ("mul", "truediv") and isinstance(b, TrackedScalar)
            return python(writable(a, box), b) if is_scaled or a.format == "lil" else binary(a, b)
        meet_class(kind)
        meet_class(type(b))
        if is_subclassed(a) and is_involved(a, b):
            return runtime.resolve(getattr(a, special))(b)
        return python(a, b)

    return apply


def _unary(name: str) -> Callable[[Any], Any]:
    python = getattr(operator, name)

    def apply(a: Any) -> Any:
        if type(a) in _NUMBERS:
            return python(a)
        if subclasses.has_twin(a):
            return runtime.resolve(getattr(a, name))()
        return python(runtime.used(a))

    return apply


class Augmented:
    """The left side of `a[i] += b` or `a.x += b`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


for _node, _name in ARITHMETIC.items():
    _apply = in_runtime(_in_place(_name), f"In{_node}")
    setattr(Augmented, f"__i{_name}__", lambda self, b, apply=_apply: apply(self.value, b))
for _node, _name in (ARITHMETIC | COMPARISONS).items():
    in_runtime(_binary(_name), _node)
for _node, _name in UNARY.items():
    in_runtime(_unary(f"__{_name}__"), _node)
