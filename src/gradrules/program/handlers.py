"""Errors that a function may catch. A replay must not pass by one that the plain call raises.

Compiled steps raise nothing, but such an error comes with a result that is not finite, or tiny.
So a quick guard looks for that, and only a trace that finds it asks Python for the outcome.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gradrules.core.float_errors import Raising
from gradrules.core.values import Array, Function
from gradrules.program.ir import GuardMiss


def raising_by_warnings() -> Raising:
    """The kinds of floating-point error that NumPy warns of, if a filter makes that an error."""
    for action, _, category, _, _ in warnings.filters:
        if issubclass(RuntimeWarning, category) and action == "error":
            return tuple([kind for kind, mode in np.geterr().items() if mode == "warn"])
    return ()


def is_ordinary(result: Array, operands: Sequence[Any], may_underflow: bool) -> Any:
    """True only if computing the result gave no floating-point error."""
    fine = np.isfinite(result)
    if may_underflow:
        is_exact = functools.reduce(np.logical_or, [np.equal(x, 0) for x in operands], np.False_)
        fine = fine & ((np.abs(result) >= np.finfo(result.dtype).tiny) | is_exact)
    return np.all(fine) if result.shape else fine


def has_outcome(
    function: Function, kinds: Raising, error: type | None, /, *args: object, **kwargs: object
) -> None:
    """A guard: the call raises this error, or with None it raises none."""
    found: type | None = None
    modes: dict[str, Literal["raise"]] = dict.fromkeys(kinds, "raise")
    try:
        with np.errstate(**modes):  # type: ignore[arg-type]
            function(*args, **kwargs)
    except Exception as raised:
        found = type(raised)
    if found is not (FloatingPointError if error is RuntimeWarning else error):
        raise GuardMiss
