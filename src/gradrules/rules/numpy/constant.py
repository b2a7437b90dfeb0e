"""Functions with no derivative: comparisons, rounding, and questions about shape and dtype."""

from typing import Any

import numpy as np
from numpy._core import umath

from gradrules.core.builtin import composite, no_derivative
from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete, this_thread
from gradrules.core.linear_maps import NoDerivative
from gradrules.core.operation import operation

no_derivative(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
no_derivative(np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
no_derivative(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
no_derivative(np.isnan, np.isinf, np.isfinite, np.signbit, np.isneginf, np.isposinf, np.isnat)
no_derivative(np.left_shift, np.right_shift, np.bitwise_count, np.gcd, np.lcm)
no_derivative(np.isreal, np.iscomplex, np.spacing, np.min_scalar_type)
no_derivative(np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.round, np.around, np.fix)
no_derivative(np.argmax, np.argmin, np.argsort, np.nonzero, np.unravel_index)
no_derivative(np.allclose, np.isclose, np.array_equal, np.array_equiv)

# The ufuncs behind np.strings, and one that is always 1.
_PRIVATE = """
    _center _expandtabs _expandtabs_length _ljust _lstrip_chars _lstrip_whitespace _partition
    _partition_index _replace _rjust _rpartition _rpartition_index _rstrip_chars _rstrip_whitespace
    _slice _strip_chars _strip_whitespace _zfill count endswith find index isalnum isalpha isdecimal
    isdigit islower isnumeric isspace istitle isupper rfind rindex startswith str_len _ones_like
"""
no_derivative(*[getattr(umath, name) for name in _PRIVATE.split() if hasattr(umath, name)])


def _about_form(function: Any, layout: bool = False) -> None:
    """Shapes and dtypes are fixed in a trace, so these record nothing."""

    operation(function).builtin = NoDerivative

    @composite(function)
    def answer(*args: Any, **kwargs: Any) -> Any:
        for trace in this_thread.traces if layout else ():
            trace.note_layout()
        args, kwargs = map_leaves(concrete, (args, kwargs))
        return function(*args, **kwargs)


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _about_form(_function)
_about_form(np.can_cast)
_about_form(np.common_type)
_about_form(np.may_share_memory, layout=True)
_about_form(np.shares_memory, layout=True)
