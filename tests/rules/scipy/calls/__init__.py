"""A call of each SciPy function that is said to have a derivative.

Each module has a list `CALLS`. `test_calls.py` checks them, and the manual's table lists them.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    names: str  # the public functions and classes that it uses, such as "signal.welch"
    f: Callable  # of one float array, to numbers, arrays, or tuples and lists of them
    x: Any
    tol: float = 1e-6  # of the derivative, against differences
    order: int = 2  # the highest that is checked
    since: tuple = (1, 13)  # the first version of SciPy in which it works
    step: float = 1e-3  # of the differences, relative to each element or to 0.1


def every_call():
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return [call for module in modules for call in module.CALLS]
