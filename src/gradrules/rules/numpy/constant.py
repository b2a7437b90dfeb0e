"""Functions with no derivative: comparisons, rounding, and questions about shape and dtype."""

import operator
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete, note_layout
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.traces.ties import has_count
from gradrules.traces.watchful import Watchful

builtin.constant(np.less, operator=operator.lt, c={"fib": "{0} < {1}"})
builtin.constant(np.less_equal, operator=operator.le, c={"fib": "{0} <= {1}"})
builtin.constant(np.greater, operator=operator.gt, c={"fib": "{0} > {1}"})
builtin.constant(np.greater_equal, operator=operator.ge, c={"fib": "{0} >= {1}"})
builtin.constant(np.equal, c={"fib": "{0} == {1}"})
builtin.constant(np.not_equal, c={"fib": "{0} != {1}"})
builtin.constant(np.logical_and, c={"fib": "({0} != 0) & ({1} != 0)"})
builtin.constant(np.logical_or, c={"fib": "({0} != 0) | ({1} != 0)"})
builtin.constant(np.logical_xor, c={"fib": "({0} != 0) ^ ({1} != 0)"})
builtin.constant(np.logical_not, c={"fib": "{0} == 0"})
builtin.constant(np.bitwise_and, c={"bi": "{0} & {1}"})
builtin.constant(np.bitwise_or, c={"bi": "{0} | {1}"})
builtin.constant(np.bitwise_xor, c={"bi": "{0} ^ {1}"})
builtin.constant(np.invert, c={"b": "!{0}"})
builtin.constant(np.isnan, c="{0} != {0}")
builtin.constant(np.isinf, c="fabs#({0}) == INFINITY")
builtin.constant(np.isfinite, c="fabs#({0}) < INFINITY")
builtin.constant(np.floor, c="floor#({0})")
builtin.constant(np.ceil, c="ceil#({0})")
builtin.constant(np.trunc, c="trunc#({0})")
builtin.constant(np.rint, c="rint#({0})")
builtin.constant(np.signbit, np.isneginf, np.isposinf, np.isnat)
builtin.constant(np.left_shift, np.right_shift, np.bitwise_count, np.gcd, np.lcm)
builtin.constant(np.isreal, np.iscomplex, np.spacing, np.min_scalar_type)
builtin.constant(
    np.floor_divide,
    c={"i": "{1} == 0 ? 0 : {1} == -1 ? -{0} : {0} / {1} - ({0} % {1} != 0 && ({0} ^ {1}) < 0)"},
)
builtin.constant(np.round, np.around, np.fix)
builtin.constant(np.argsort, np.nonzero, np.unravel_index)
builtin.constant(np.allclose, np.isclose, np.array_equal, np.array_equiv)

builtin.describe(np.less, np.less_equal, np.greater, np.greater_equal, compares=Watchful.ordering)
builtin.describe(np.sign, compares=Watchful.sign)
builtin.describe(np.signbit, compares=Watchful.direction)
builtin.describe(np.round, np.around, compares=Watchful.rounding)
builtin.describe(np.isnan, np.isfinite, compares=Watchful.nan)
builtin.describe(np.equal, np.not_equal, compares=Watchful.equality)
builtin.describe(np.array_equal, np.array_equiv, compares=Watchful.whole_equality)
builtin.describe(np.isclose, np.allclose, compares=Watchful.closeness)
builtin.describe(np.any, np.all, np.logical_not, compares=Watchful.truth)
builtin.describe(np.nonzero, np.count_nonzero, np.flatnonzero, np.argwhere, compares=Watchful.truth)
builtin.describe(np.logical_and, np.logical_or, np.logical_xor, compares=Watchful.truths)
builtin.describe(np.isin, compares=Watchful.membership)


def _lower_count(low: Lowering, step: Step, mask: Any, *, least: int, most: int) -> GraphNode:
    ones = low.operand(mask, np.dtype(float))  # a sum of these vectorises, and is exact
    count = low.reduce("sum", ones, tuple(range(len(ones.shape))), ())
    bounds = [low.operand(float(bound), ones.dtype) for bound in (least, most)]
    return low.map("({0} >= {1}) & ({0} <= {2})", np.dtype(bool), count, *bounds)


builtin.constant(has_count, lower=_lower_count)

# The ufuncs behind np.strings, and one that is always 1.
_PRIVATE = """
    _center _expandtabs _expandtabs_length _ljust _lstrip_chars _lstrip_whitespace _partition
    _partition_index _replace _rjust _rpartition _rpartition_index _rstrip_chars _rstrip_whitespace
    _slice _strip_chars _strip_whitespace _zfill count endswith find index isalnum isalpha isdecimal
    isdigit islower isnumeric isspace istitle isupper rfind rindex startswith str_len _ones_like
"""
builtin.constant(*[builtin.optional("numpy._core.umath", name) for name in _PRIVATE.split()])


def _about_form(function: Any, layout: bool = False) -> None:
    """Shapes and dtypes are fixed in a trace, so these record nothing."""

    @builtin.composite(function, constant=True, about_form=not layout)
    def answer(*args: Any, **kwargs: Any) -> Any:
        if layout:
            note_layout()
        args, kwargs = map_leaves(concrete, (args, kwargs))
        return function(*args, **kwargs)


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _about_form(_function)
_about_form(np.can_cast)
_about_form(np.common_type)
_about_form(np.may_share_memory, layout=True)
_about_form(np.shares_memory, layout=True)
