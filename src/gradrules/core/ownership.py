"""Which code is the user's, and so is rewritten by `overdub` and read for what it names."""

import sys
from types import FunctionType
from typing import Any

from gradrules.callstack import PACKAGE, package_of

# Looking into these would cost much and gain nothing.
_LEFT_ALONE = {
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", PACKAGE, "wrapt", "typeguard", "matplotlib", "IPython"),
    *("jax", "torch", "autograd", "sympy", "mpmath", "numba", "dask", "pytest", "_pytest"),
}


def is_users(value: Any) -> bool:
    """Whether a function or a class is outside the standard library and the large packages."""
    return package_of(value) not in _LEFT_ALONE


def is_users_module(name: object) -> bool:
    return str(name).partition(".")[0] not in _LEFT_ALONE


def has_users_code(function: FunctionType) -> bool:
    """By its globals, since `functools.wraps` changes what a function says of its module."""
    return is_users_module(function.__globals__.get("__name__"))
