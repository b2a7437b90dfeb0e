"""The function that a rule belongs to, whatever it was wrapped in."""

import inspect
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np


class HasRules:
    """The base of a primitive's wrapper, for the modules that the wrapper itself imports."""

    __slots__ = ()
    _self_function: Any


def underlying(function: Any) -> Any:
    """The function inside a primitive, which may be a class's static or class method."""
    inner = function
    if type(function) is FunctionType and str(function.__module__).startswith("scipy.special"):
        # With SCIPY_ARRAY_API set, some ufuncs become functions that call them.
        inner = getattr(function, "__wrapped__", None)
        return inner if type(inner) is np.ufunc else function
    if type(inner) in (staticmethod, classmethod) or (
        type(inner) is MethodType and isinstance(inner.__self__, type)
    ):
        inner = inner.__func__
    return inner._self_function if issubclass(type(inner), HasRules) else function


def class_method(function: Any) -> object:
    """For a class method, in Python or in C, what its class keeps. Else None."""
    if type(function) in (MethodType, BuiltinFunctionType) and isinstance(function.__self__, type):
        return inspect.getattr_static(function.__self__, getattr(function, "__name__", ""), None)
    return None
