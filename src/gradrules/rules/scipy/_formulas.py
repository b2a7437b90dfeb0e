"""Rules that take the value from SciPy's compiled code, and the derivative from a formula."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, concrete, holds_tracked, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.telling import for_check, suspects
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.promotion import writable
from gradrules.program.engines.native.lower import Lowering
from gradrules.rules.numpy.common import on_values


@operation
def _value(value: Any, formula: Any) -> Any:
    return np.copy(value) if isinstance(value, np.ndarray) else value


# It must not be simplified away, since a compiled loop is simplified before it is differentiated.
@builtin.scalar_rule(_value, lower=Lowering.convert)
def _value_partials(y: Any, value: Any, formula: Any) -> Any:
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


def differentiated_as(function: Function | None) -> Callable[[Function], Function]:
    """Give a function, which checks its own arguments, the derivatives of the decorated formula."""

    def declare(formula: Function) -> Function:
        @builtin.composite(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            assert function is not None
            value = on_copies(function, *args, **kwargs)
            leaves, structure = flatten(value)
            if not holds_tracked((args, kwargs)) or not any(np.size(leaf) for leaf in leaves):
                return value
            return structure.build(map(with_formula, leaves, flatten(formula(*args, **kwargs))[0]))

        return formula

    return declare


def _call_on_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    def copied(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return function(*map_leaves(copied, args), **map_leaves(copied, kwargs))


def on_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy's own result, as a constant. Compiled code may need writeable arrays in C's order."""
    return on_values(_call_on_copies, function, *args, **kwargs)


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
