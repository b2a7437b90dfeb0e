"""Which code is the user's, and so is rewritten."""

import sys
from typing import Any

# Rewriting these would cost much and gain nothing.
_LEFT_ALONE = {
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", "gradrules", "wrapt", "typeguard", "matplotlib", "IPython"),
    *("jax", "torch", "autograd", "sympy", "mpmath", "numba", "dask", "pytest", "_pytest"),
}


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def is_users(value: Any) -> bool:
    """Whether a function or a class is outside the standard library and the large packages."""
    return package_of(value) not in _LEFT_ALONE


def has_users_code(function: Any) -> bool:
    """By its globals, since `functools.wraps` changes what a function says of its module."""
    return str(function.__globals__.get("__name__")).partition(".")[0] not in _LEFT_ALONE
