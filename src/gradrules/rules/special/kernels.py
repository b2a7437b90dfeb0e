"""The `lower` of each helper that derivatives of the gamma function pass through, for doubles."""

import math
from typing import Any

import numpy as np

from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.templates import Unsupported
from gradrules.program.ir import Step
from gradrules.rules.special import ufuncs as sp

_DOUBLE = np.dtype(float)
_SIGN = "(1 - 2 * (rint({0}) - 2 * floor(rint({0}) / 2)))"
_SINE = f"sin({math.pi!r} * ({{0}} - rint({{0}})))"
_COSINE = f"sin({math.pi!r} * (0.5 - fabs({{0}} - rint({{0}}))))"
_IS_LEFT = "{0} < 0 && {0} != rint({0})"  # of the origin, and at no pole


def _double(low: Lowering, step: Step, x: Any) -> GraphNode:
    if step.outputs[0].dtype != _DOUBLE:
        raise Unsupported
    return low.operand(x, _DOUBLE)


def lower_sin_pi(low: Lowering, step: Step, x: Any) -> GraphNode:
    return low.map(f"{_SIGN} * {_SINE}", _DOUBLE, _double(low, step, x))


def lower_cos_pi(low: Lowering, step: Step, x: Any) -> GraphNode:
    return low.map(f"{_SIGN} * {_COSINE}", _DOUBLE, _double(low, step, x))


def lower_digamma(low: Lowering, step: Step, x: Any) -> GraphNode:
    x = _double(low, step, x)
    psi = low.calls.ufunc(step, sp.psi, low.map(f"{_IS_LEFT} ? 1 - {{0}} : {{0}}", _DOUBLE, x))
    reflected = f"{_IS_LEFT} ? {{1}} - {math.pi!r} * {_COSINE} / {_SINE} : {{1}}"
    return low.map(reflected, _DOUBLE, x, psi)


def lower_zeta(low: Lowering, step: Step, s: Any, q: Any) -> GraphNode:
    if sp._zeta is None:
        raise Unsupported
    return low.calls.ufunc(step, sp._zeta, _double(low, step, s), _double(low, step, q))
