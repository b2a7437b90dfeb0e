"""Rules that take the value from SciPy's compiled code, and the derivative from a formula."""

from typing import Any

import numpy as np

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.levels import Box, concrete, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.telling import for_check, suspects
from gradrules.errors import NoRuleError
from gradrules.overdubbing.promotion import writable
from gradrules.program.passes.simplifying import first_argument


@operation
def _value(value: Any, formula: Any) -> Any:
    return np.copy(value) if isinstance(value, np.ndarray) else value


@builtin.scalar_rule(_value, simplify=first_argument)
def _(y: Any, value: Any, formula: Any) -> Any:
    return None, 1


def with_formula(value: Any, formula: Any) -> Any:
    """`value`, with the derivatives of a formula that gives the same numbers but for rounding."""
    if not is_tracked(formula):
        return value
    value = as_array(value)
    return _value.bind(value, np.reshape(formula, value.shape))


def with_checked_formula(value: Any, formula: Any, what: str, size: Any = 0.0) -> Any:
    """The same where SciPy may depart from the formula. `size` is that of terms that may cancel."""
    if not is_tracked(formula):
        return value
    theirs = for_check(as_array(value))
    ours, finite = np.reshape(for_check(formula), theirs.shape), np.isfinite(theirs)
    with np.errstate(all="ignore"):
        precision = max(np.finfo(array.dtype).eps for array in (theirs, ours)) ** 0.4
        allowed = precision * (largest(theirs) + size)
        agrees = suspects(np.all(~finite | (np.abs(ours - theirs) <= allowed)))
    if not agrees:
        raise NoRuleError(
            f"no derivative is known here for {what}. Change those inputs, or pass them through "
            "gr.stop_gradient if no derivative should flow."
        )
    return with_formula(value, formula)


def largest(array: Any) -> Any:
    """The size of the largest finite element, as a constant."""
    array = for_check(as_array(array))
    return np.max(np.where(np.isfinite(array), np.abs(array), 0)) if array.size else 0.0


def fill(out: Any, value: Any) -> None:
    """Write a kernel's result into the array that SciPy gave it, which may be a plain one."""
    writable(out, value, kinds="biufc")[...] = value


def doubles(value: Any) -> Any:
    value = as_array(value)
    dtype = np.complex128 if value.dtype.kind == "c" else np.float64
    return value if value.dtype == dtype else value.astype(dtype)


def rows_at(array: Any, index: Any) -> Any:
    """`array[index]`. A plain array would ask a traced index for its value."""
    return getitem(array, index) if isinstance(index, Box) else array[index]


def column(v: Any, like: Any) -> Any:
    """A vector that broadcasts along the first axis of `like`."""
    return np.reshape(v, (np.size(concrete(v)), *[1] * (like.ndim - 1)))
