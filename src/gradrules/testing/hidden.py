"""Finding floats in an argument that cannot be taken apart."""

import gc
import sys
from collections.abc import Collection
from types import FunctionType, MethodType, ModuleType

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.operands import is_inexact

_NO_DATA = (type, ModuleType, FunctionType, MethodType, str, bytes, range)
_FLOAT_CODES = set("efdg")  # in the format of a buffer


def hides_floats(leaf: object) -> bool:
    """Whether it is no float itself, but holds one. Code, logs and files hold none."""
    waiting, seen = ([] if is_inexact(leaf) else [leaf]), {}
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, _NO_DATA):
            continue
        seen[id(item)] = item
        if isinstance(item, float | complex) or _is_float_data(item):
            return True
        if isinstance(item, np.ndarray):
            waiting += list(item.flat) if item.dtype == object else []
        elif _may_hold_data(item):
            waiting += gc.get_referents(item)
    return False


def _is_float_data(item: object) -> bool:
    if isinstance(dtype := getattr(item, "dtype", None), np.dtype):
        return _has_floats(dtype)
    try:
        return memoryview(item).format[-1] in _FLOAT_CODES  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return "float" in str(dtype) or "complex" in str(dtype)  # another framework's tensor


def _has_floats(dtype: np.dtype[np.generic]) -> bool:
    fields = (dtype.fields or {}).values()
    return dtype.base.kind in "fc" or any(_has_floats(field[0]) for field in fields)


def _may_hold_data(item: object) -> bool:
    package = package_of(type(item))
    if package in sys.stdlib_module_names:
        return isinstance(item, Collection) or package in ("argparse", "types")
    return package not in (PACKAGE, "numba") and not hasattr(item, "__wrapped__")
