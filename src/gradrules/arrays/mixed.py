"""Python's operators where the other operand is no box of the same trace and no ordinary number."""

import numbers
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.arrays import callers, labelled
from gradrules.arrays.protocols import store
from gradrules.arrays.views import ArrayBox
from gradrules.core.levels import Box, Recorder, concrete, decide, is_tracked, recording_trace
from gradrules.core.linear_maps import holds_pythons
from gradrules.core.operands import as_operand, computes_as_an_array, dtype_of, is_inexact
from gradrules.core.operation import Operation
from gradrules.core.values import Function

NUMBER_TYPES = {float, int, np.float64}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
# On Python's numbers, these raise where NumPy's give infinity or NaN.
_RAISING = {operator.truediv, operator.floordiv, operator.mod, operator.pow}
_PASSING_NAN = {operator.add, operator.sub, operator.mul, operator.truediv}


def operate(op: Operation, python: Function, box: Box, other: object, reflected: bool) -> object:
    """`python(box, other)`, or with the operands swapped, as the operator's method returns it."""
    if isinstance(other, Box) and other._is_python and holds_pythons(box) and not reflected:
        return getattr(other, _reflection(python))(box)  # both stand for Python's numbers
    args = (other, box) if reflected else (box, other)
    kind, is_scalar = type(other), not isinstance(box, ArrayBox)
    if not isinstance(other, Box) and kind is not np.ndarray:
        if kind in NUMBER_TYPES and other != other and python in _PASSING_NAN and is_scalar:
            if callers.is_pandas(depth=2) or callers.is_pandas(depth=3):
                return other  # in a column of objects, pandas would not skip a tracked NaN
        if kind is complex and box._trace.made_object_arrays and is_scalar:
            if python not in _COMPARISONS and is_tracked(box):
                callers.check_complex(box, depth=2)
        if labelled.has_labels(other):
            return labelled.call_ufunc(op.function, *args)
        if not computes_as_an_array(other) or (python is operator.mul and _repeats(box, other)):
            return _with_foreign(python, box, other, reflected)
    return op.call((as_operand(args[0]), as_operand(args[1])), {})


def _reflection(python: Function) -> str:
    name = python.__name__.strip("_")
    mirrored = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
    return f"__{mirrored.get(name, f'r{name}')}__"


def store_result(array: ArrayBox, result: object) -> object:
    """The end of `array += other`."""
    if not isinstance(result, Box) and labelled.has_labels(result):
        # The array is written to, and the name is bound to a Series, as in pandas.
        result = labelled.labelled(result)
        return labelled.Labelled(store(array, result._data).copy(), result._labels)
    return store(array, result)


def operate_as_python(
    method: Function, python: Function, box: Any, other: Any, reflected: bool
) -> object:
    """An operator of a box that stands for a Python number. `method` does it as NumPy would."""
    mine = box._as(python=False)
    if type(other) not in (float, int, bool, complex) and not (
        isinstance(other, Box) and (other._is_python or holds_pythons(other))
    ):
        if not reflected and (result := _by_subclass(python, box, other)) is not NotImplemented:
            return result
        if isinstance(other, (np.ndarray, np.generic)) and is_inexact(other):
            weak = np.result_type(concrete(box).item(), other.dtype)  # it does not widen float32
            mine = mine.astype(weak) if weak.itemsize < dtype_of(mine).itemsize else mine
        return method(mine, other)
    if python in _RAISING:
        a, b = (other, box) if reflected else (box, other)
        if python is operator.pow:
            return python_result(_python_power(a, b, lambda: method(mine, other)))
        _check_for_zero(b, python, a, b)
    return python_result(method(mine, other))


def _by_subclass(python: Function, box: Box, other: object) -> object:
    """Python lets a right operand go first, if it is of a subclass that overrides the operator."""
    if issubclass(type(other), box.__class__):
        if type(override := getattr(type(other), _reflection(python), None)) is FunctionType:
            return override(other, box)
    return NotImplemented


def _python_power(base: Any, exponent: Any, numpys: Callable[[], object]) -> object:
    """Python goes on in complex numbers, or raises, where NumPy gives NaN or infinity."""
    if type(exponent) is not int and dtype_of(base).kind == "f":
        if _untracked(base) < 0 and _untracked(exponent) % 1 != 0:
            return np.power(as_operand(base) + 0j, as_operand(exponent))
    if type(exponent) is not int or exponent < 0:
        _check_for_zero(base, operator.pow, base, exponent)
    if (recorder := recording_trace()) is not None and recorder.checks:
        return recorder.call_strictly(_power, (base, exponent), numpys)
    _power(base, exponent)  # it may overflow
    return numpys()


def _check_for_zero(operand: Any, python: Function, a: object, b: object) -> None:
    """Raise Python's ZeroDivisionError for `python(a, b)`, if an operand that is 0 causes one."""
    if _untracked(operand) == 0:  # under `prepare`, a guard
        try:
            python(_number(a), _number(b))
        except ZeroDivisionError:  # if a handler goes on, this test has picked a result
            np.equal(operand, 0)
            raise


def _untracked(value: Any) -> Any:
    """For a test of our own, which must not be taken for a decision of the user's."""
    while isinstance(value, Box) and value._trace.differentiates:
        value = value._open()
    return value


def _power(base: object, exponent: object) -> object:
    return operator.pow(_number(base), _number(exponent))


def _number(value: Any) -> object:
    return np.asarray(concrete(value)).item()


def python_result(result: object) -> object:
    """What an operator gives on Python's floats. Their bools add up, as in (x > 0) - (x < 0)."""
    if dtype_of(result).kind != "b":
        return result._as(python=True) if isinstance(result, Box) else result
    if isinstance(result, Box) and isinstance(result._trace, Recorder):
        return result._trace.as_python_number(result)
    return bool(result)


def _repeats(count: Box, items: object) -> bool:
    """Whether this is `[0.0] * n`."""
    return isinstance(items, (list, tuple)) and isinstance(count, numbers.Integral)


def _with_foreign(python: Function, box: Box, other: object, reflected: bool) -> object:
    """An operator whose other operand is no number or array."""
    if python in _COMPARISONS and (other is None or isinstance(other, str)):
        mine = concrete(box)  # the answer is the same for every value
    elif python in _COMPARISONS or not is_tracked(box):
        mine = decide(box)
    elif isinstance(other, numbers.Rational):
        mine, other = box, float(other)
    elif (
        not isinstance(box, ArrayBox)
        or hasattr(type(other), "__array_ufunc__")
        or getattr(other, "__array_priority__", 0) > 0
    ):
        return NotImplemented
    else:
        mine = np.asarray(box)  # NumPy gives such an object one element at a time
    return python(other, mine) if reflected else python(mine, other)
