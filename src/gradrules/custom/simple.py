"""The commonest call of a user's rule, with the same checks but little of the machinery.

That is a first derivative in reverse mode, of a def that takes plain numbers and arrays by position
and returns one. Whatever turns out to be less simple is handed on to `RuleMap`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.arrays.views import read_only
from gradrules.core.containers import LEAF, flatten_data
from gradrules.core.levels import Fence
from gradrules.core.linear_maps import Derivative, Wanted
from gradrules.core.operands import is_inexact
from gradrules.core.snapshots import snapshot
from gradrules.core.tangents import Spec
from gradrules.core.values import Array, Function
from gradrules.custom.body import Body, RuleMap
from gradrules.custom.call import RuleDerivative
from gradrules.custom.checks import checked_value, value_and_map
from gradrules.custom.foreign import without_closed_boxes
from gradrules.custom.rule import Rule
from gradrules.custom.watch import Watch
from gradrules.errors import user_site
from gradrules.traces.sweep import FLOAT
from gradrules.traces.tape import Tape
from gradrules.tracked import TrackedArray, TrackedScalar

_ARRAY, _DOUBLE = np.ndarray, np.float64
_CONSTANTS = {float, int, _DOUBLE, str, bool, type(None)}


def call_simply(rule: Rule, tape: Tape, args: Sequence[Any]) -> object:
    """The tracked result, or NotImplemented if the call is not of this kind."""
    leaves, parents = [], []
    for arg in args:
        kind, parent = type(arg), None
        if (kind is TrackedArray or kind is TrackedScalar) and arg._trace is tape:
            parent = arg._node
            arg = arg._value
            if type(arg) is _ARRAY:
                arg = read_only(arg)
            elif type(arg) is not _DOUBLE:
                return NotImplemented
        elif kind is _ARRAY and arg.dtype is FLOAT:
            arg = snapshot(arg)
        elif kind not in _CONSTANTS:
            return NotImplemented
        leaves.append(arg)
        parents.append(parent)
    if not any(parents):
        return NotImplemented
    derivative = SimpleDerivative(rule, leaves, parents)
    with Fence(rule.function, None):
        try:
            result = rule.function(*leaves)
        except Exception as error:
            derivative.body().blame(error, "the rule")
            raise
        value, pullback = value_and_map(result, rule)
        is_simple = type(value) is _DOUBLE or (type(value) is _ARRAY and value.dtype is FLOAT)
        if is_simple:
            value = value.copy("K") if type(value) is _ARRAY else value
        else:
            outputs, structure = checked_value(without_closed_boxes(value), rule)
            value = structure.build(outputs)
    derivative.value, derivative.watch = value, Watch(pullback, leaves, rule=rule.function)
    return tape.record(value, derivative if is_simple else derivative.general(), parents)


class SimpleDerivative(Derivative):
    __slots__ = ("leaves", "parents", "rule", "site", "value", "watch")
    value: Any
    watch: Watch

    def __init__(self, rule: Rule, leaves: list[Any], parents: list[Any]) -> None:
        self.rule, self.leaves, self.parents, self.site = rule, leaves, parents, user_site()

    def describe(self) -> str:
        return repr(self.body())

    def body(self) -> Body:
        body = Body(self.rule, [LEAF] * len(self.leaves), [])
        body.specs = [None if p is None else Spec(p.shape, p.dtype) for p in self.parents]
        body.line = str(self.site)
        return body

    def general(self, watch: Watch | None = None) -> RuleDerivative:
        body = self.body()
        outputs, structure = flatten_data(self.value)
        linear = RuleMap(body, watch or self.watch, self.leaves, outputs, structure, None)
        derivative = RuleDerivative(body, self.leaves)
        derivative.followed = derivative.sealed = linear
        derivative.several = not is_inexact(self.value)
        return derivative

    def pull(self, g: Any, wanted: Wanted) -> Any:
        if type(g) is not _ARRAY and type(g) is not _DOUBLE:
            return self.general().pull(g, wanted)
        with Fence(self.rule.function, None):
            return self.watch.show(self._pull, g)

    def _pull(self, pullback: Function, g: Array) -> Any:
        try:
            result = pullback(read_only(g))
        except Exception as error:
            self.body().blame(error, "the pullback of")
            raise
        if type(result) is tuple and len(result) == len(self.parents):
            tangents: list[Any] = []
            for tangent, parent in zip(result, self.parents, strict=True):
                if parent is None or tangent is None:
                    tangents.append(None)
                elif _is_plainly_right(tangent, parent.shape):
                    tangents.append(tangent.copy() if parent.shape else tangent[()])
                else:
                    break
            else:
                return tangents
        # The full checks read the result that we have, and say what is wrong with it.
        return self.general(Watch(lambda _: result, ())).pull(g, self.parents)


def _is_plainly_right(tangent: object, shape: tuple[int, ...]) -> bool:
    if type(tangent) is not _ARRAY and type(tangent) is not _DOUBLE:
        return False
    return tangent.shape == shape and tangent.dtype is FLOAT
