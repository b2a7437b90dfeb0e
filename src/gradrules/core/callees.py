"""Telling compiled routines from Python, and from the code that only leads to them."""

import sys
from _ctypes import CFuncPtr
from collections.abc import Collection
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType, FunctionType, MethodType

from gradrules.callstack import PACKAGE, frame_package, package_of

BUILT_IN = {*sys.stdlib_module_names, "numpy", "pandas"}  # `overdub` knows what to do with these
_BINDINGS = {"ctypes", "_ctypes", "cffi", "_cffi_backend"}


def is_extension(frame: FrameType) -> bool:
    """Whether it is one that Cython makes up for a traceback."""
    return _is_extension_file(frame.f_globals.get("__file__"))


def _is_extension_file(path: object) -> bool:
    return str(path).endswith(tuple(EXTENSION_SUFFIXES))


def is_wrapper(callee: object) -> bool:
    """Whether it passes for the function inside it, as a primitive or a cache does."""
    return hasattr(callee, "__wrapped__")


def is_glue(frame: FrameType) -> bool:
    """Whether it is of the Python code that only passes a call on to compiled code."""
    is_numpys = str(frame.f_globals.get("__name__")).startswith("numpy.ctypeslib")
    return is_numpys or frame_package(frame) in {*_BINDINGS, "numba"}


def is_from(function: object, packages: Collection[str]) -> bool:
    """By its module, or for a method in C by its class's. A ufunc or an f2py routine has none."""
    if getattr(function, "__module__", None) is None:
        if hasattr(function, "__self__"):
            return package_of(type(function.__self__)) in packages
        function = getattr(function, "__objclass__", None)
    return package_of(function) in packages


def is_pointer(callee: object) -> bool:
    """Whether it is a C function, as ctypes or cffi gives it."""
    is_cffis = package_of(type(callee)) == "_cffi_backend" and callable(callee)
    return is_cffis or isinstance(callee, CFuncPtr)


def converts(callee: object) -> bool:
    """Whether it is a means of ctypes or cffi to make an argument, and no routine itself."""
    if isinstance(callee, type):
        return any(package_of(base) in _BINDINGS for base in callee.__mro__)
    if str(getattr(callee, "__module__", None)).startswith("numpy.ctypeslib"):
        return True
    return not is_pointer(callee) and not is_wrapper(callee) and is_from(callee, _BINDINGS)


def is_routine(callee: object) -> bool:
    """Whether it is compiled, and is not a part of Python or NumPy."""
    if is_pointer(callee) or package_of(type(callee)) == "numba":
        return True
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    if not callable(function) or converts(function) or is_from(function, {*BUILT_IN, PACKAGE}):
        return False
    if isinstance(function, type):
        return _is_extension_file(getattr(sys.modules.get(function.__module__), "__file__", None))
    is_pythons = FunctionType in (type(function), type(type(function).__call__))
    return not is_pythons and not is_wrapper(function)
