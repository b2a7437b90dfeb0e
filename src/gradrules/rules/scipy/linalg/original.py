"""Rules whose values, types and errors are those of SciPy's own call."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.methods import as_python
from gradrules.core import builtin
from gradrules.core.containers import flatten
from gradrules.core.levels import concrete, is_tracked
from gradrules.core.operands import unbox_objects
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.compiled import tied
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._formulas import with_formula


def derivative_of(function: Function) -> Callable[[Function], Function]:
    """Declare `formula(found, **arguments)`, which spells what SciPy `found` in tracked values.

    It gives None for a part that is constant. If it refuses, that matters only where the result's
    derivative is needed. It is not given the arguments that concern only LAPACK's work space.
    """

    def decorate(formula: Function) -> Function:
        @builtin.composite(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            given = {name: x for name, x in given.items() if not name.startswith("overwrite")}
            found = on_values(function, **given)
            tracked = [unbox_objects(x) for x in flatten(given)[0] if is_tracked(x)]
            if not any(np.size(x) for x in tracked):
                return found
            given = {name: x for name, x in given.items() if name not in ("check_finite", "lwork")}
            try:
                return with_value(formula(found, **given), found)
            except NoRuleError as error:
                return tied(found, tracked, error.args[0])

        return formula

    return decorate


def has_parts(result: Any) -> bool:
    """For a stack, some versions of SciPy return a list in place of the tuple."""
    return type(result) in (tuple, list)


def with_value(x: Any, value: Any) -> Any:
    """`value`, with the derivative of `x`. They may have parts."""
    if has_parts(value) and x is not None:
        return type(value)(with_value(*pair) for pair in zip(x, value, strict=True))
    if not is_tracked(x):
        return value
    y = with_formula(value, x)
    return as_python(y) if type(concrete(value)) is float else y
