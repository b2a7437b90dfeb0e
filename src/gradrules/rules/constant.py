"""Functions with no derivative: comparisons, rounding, and questions about shape and dtype."""

from typing import Any

import numpy as np

from gradrules.builtin import composite, no_derivative
from gradrules.containers import map_leaves
from gradrules.derivative import NoDerivative
from gradrules.levels import concrete
from gradrules.operation import operation

no_derivative(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
no_derivative(np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
no_derivative(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
no_derivative(np.isnan, np.isinf, np.isfinite, np.signbit)
no_derivative(np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.round)
no_derivative(np.argmax, np.argmin, np.argsort, np.nonzero, np.unravel_index)
no_derivative(np.allclose, np.isclose, np.array_equal)
operation(np.sign).builtin = NoDerivative


def _about_form(function: Any) -> None:
    """Shapes and dtypes are fixed in a trace, so these record nothing."""

    operation(function).builtin = NoDerivative

    @composite(function)
    def answer(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(concrete, (args, kwargs))
        return function(*args, **kwargs)


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _about_form(_function)
