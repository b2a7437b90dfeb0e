"""The `lower` of the commonest special functions, and of their derivatives' helpers, for doubles.

Each call of a function is a map of its own, since only then does it run on vectors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.special import ufuncs as sp

_DOUBLE = np.dtype(float)
_SIGN = "(1 - 2 * (rint({0}) - 2 * floor(rint({0}) / 2)))"
_FEWEST = 16  # elements; for fewer, SciPy's own loop is about as quick, and takes no compiling


def _double(low: Lowering, step: Step, x: Any) -> GraphNode:
    if step.outputs[0].dtype != _DOUBLE:
        raise Unsupported
    return low.operand(x, _DOUBLE)


def _calling_library(low: Lowering, step: Step, x: Any, fewest: int = _FEWEST) -> GraphNode:
    """The argument of a step that block functions will do. Exported C has none of them."""
    if low.symbols is not None or step.kwargs or math.prod(step.outputs[0].shape) < fewest:
        raise Unsupported
    return _double(low, step, x)


def as_maps(*templates: str) -> Callable[..., GraphNode]:
    """The `lower` of a ufunc of one argument, to which the templates are applied in turn."""

    def lower(low: Lowering, step: Step, x: Any, **_: Any) -> GraphNode:
        node = _calling_library(low, step, x)
        for template in templates:
            node = low.map(template, _DOUBLE, node)
        return node

    return lower


def _signed_sine(low: Lowering, x: GraphNode, half_turns: str) -> GraphNode:
    sine = low.map("sin({0})", _DOUBLE, low.map(f"{math.pi!r} * ({half_turns})", _DOUBLE, x))
    return low.map(f"{_SIGN} * {{1}}", _DOUBLE, x, sine)


def lower_sin_pi(low: Lowering, step: Step, x: Any) -> GraphNode:
    return _signed_sine(low, _double(low, step, x), "{0} - rint({0})")


def lower_cos_pi(low: Lowering, step: Step, x: Any) -> GraphNode:
    return _signed_sine(low, _double(low, step, x), "0.5 - fabs({0} - rint({0}))")


def lower_digamma(low: Lowering, step: Step, x: Any) -> GraphNode:
    """At any size, since unlike SciPy's loop it keeps its digits next to the poles."""
    return low.map("digamma({0})", _DOUBLE, _calling_library(low, step, x, fewest=1))


def lower_zeta(low: Lowering, step: Step, s: Any, q: Any) -> GraphNode:
    if sp._zeta is None:
        raise Unsupported
    return low.calls.ufunc(step, sp._zeta, _double(low, step, s), _double(low, step, q))
