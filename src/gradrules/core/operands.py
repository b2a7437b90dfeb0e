"""Turning what users pass for an array into a box, a plain array or a number."""

from typing import Any

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, concrete
from gradrules.core.operation import operation
from gradrules.core.values import Array, Plain
from gradrules.errors import NoRuleError

_PYTHON_NUMBERS = {float, complex, int, bool}
NUMBERS = (float, int, complex, np.number, np.bool_)


class HoldsArray:
    """Extension point: an object of ours that computes as the array inside it."""

    __slots__ = ()

    def _as_operand(self) -> Array:
        raise NotImplementedError


def as_operand(value: Any) -> Any:
    """Python's numbers stay as they are, since NumPy promotes them differently."""
    kind = type(value)
    if kind is np.ndarray:
        return value if value.dtype.kind != "O" else _from_objects(value)
    if isinstance(value, Box):
        return value._as(python=False) if value._is_python else value
    if kind in _PYTHON_NUMBERS or isinstance(value, (np.number, np.bool_)):
        return value
    if isinstance(value, NUMBERS):  # of a subclass, such as an enum, which NumPy converts
        return np.asarray(value)[()]
    if isinstance(value, (list, tuple)):
        if not _holds_box(value):
            return unbox_objects(np.asarray(value))
        return np.stack([as_operand(item) for item in value])
    if issubclass(kind, HoldsArray):
        return value._as_operand()
    if not isinstance(value, (np.matrix, np.ma.MaskedArray)):
        array = np.asarray(value)
        if array.ndim or array.dtype.kind in "biufc":
            return as_operand(array)
    raise NoRuleError(
        f"a {kind.__name__} cannot be combined with a tracked value: it does not compute as a "
        "NumPy array does. Convert it to a plain array first."
    )


def as_array(value: object) -> Any:
    """An operand that has `shape` and `dtype`: `np.asarray`, for values that may be tracked."""
    if isinstance(value, Box) and type(value._value) not in _PYTHON_NUMBERS:
        return value._as(python=False) if value._is_python else value
    operand = as_operand(value)
    if isinstance(operand, Box) and type(operand._value) in _PYTHON_NUMBERS:
        return operation(np.copy).bind(operand, order="K")[()]  # a Python number under `prepare`
    return operand if hasattr(operand, "shape") else np.asarray(operand)[()]


def computes_as_an_array(value: object) -> bool:
    """Whether NumPy's operators would convert a value, and not leave the operation to it."""
    if isinstance(value, (*NUMBERS, list, tuple, range)):
        return True
    if isinstance(value, (np.matrix, np.ma.MaskedArray)) or overrides_ufuncs(value):
        return False
    return hasattr(value, "__array__") and (
        getattr(value, "__array_priority__", 0) <= 0
        or hasattr(value, "__dlpack__")
        or hasattr(type(value), "__array_ufunc__")
    )


def overrides_ufuncs(value: object) -> bool:
    """Whether a value gives arithmetic its own meaning, as one with units does."""
    kind, default = type(value), np.ndarray.__array_ufunc__
    if getattr(kind, "__array_ufunc__", default) is default:
        return False
    return package_of(kind) not in (PACKAGE, "pandas")


def _holds_box(items: Any) -> bool:
    for item in items:
        if type(item) is float or type(item) is int:
            continue
        if isinstance(item, Box) or (isinstance(item, (list, tuple)) and _holds_box(item)):
            return True
        if type(item) is np.ndarray and item.dtype.kind == "O" and _holds_box(item.flat):
            return True
    return False


def _from_objects(array: Plain) -> Any:
    if array.flags.fnc:  # compiled code can tell
        return np.transpose(_from_objects(array.T))
    items = array.ravel().tolist()
    flat = as_operand(items) if _holds_box(items) else np.asarray(items)
    return np.reshape(flat, array.shape)


def unbox_objects(value: Any) -> Any:
    """An object array of tracked scalars as a tracked array; anything else unchanged."""
    if type(value) is np.ndarray and value.dtype.kind == "O" and _holds_box(value.flat):
        return _from_objects(value)
    return value


def is_number(value: object) -> bool:
    """Whether a leaf is a number or a numeric array, boxed or not."""
    value = concrete(value)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return isinstance(value, NUMBERS)


def is_inexact(value: Any) -> bool:
    """Whether a leaf is float or complex, and so can have a derivative."""
    value = concrete(value)
    if type(value) is np.ndarray:
        return value.dtype.kind in "fc"
    return isinstance(value, (float, complex, np.inexact))


def dtype_of(value: Any) -> np.dtype[Any]:
    value = concrete(value)
    try:
        return value.dtype  # type: ignore[no-any-return]
    except AttributeError:
        return np.asarray(value).dtype


def shape_of(value: object) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def first_box(value: object) -> Box | None:
    """A box inside containers or object arrays, whether it is tracked or only traced."""
    try:
        leaves = flatten(value)[0]
    except ValueError:  # it contains itself
        return None
    return next((x for x in map(unbox_objects, leaves) if isinstance(x, Box)), None)
