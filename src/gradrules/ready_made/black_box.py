"""The rule of a function that can only be called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, recording_trace
from gradrules.core.tangents import Spec
from gradrules.core.values import Array
from gradrules.custom.both_modes import ReadyMade, TrackedFlags
from gradrules.custom.maps import as_vector, from_vector, real_size
from gradrules.errors import NoRuleError, name_of
from gradrules.operators.arguments import Leaves, as_output
from gradrules.operators.differences import at_step, safe_step, slope, tell_if_rough
from gradrules.ready_made.base import split


def finite_difference_rule() -> Callable[..., tuple[Any, Any]]:
    """A rule that gives first derivatives, to about 10 digits, from plain calls of the function."""
    return DifferenceRule()


class DifferenceRule(ReadyMade):
    def __init__(self) -> None:
        self.__name__ = "finite_difference_rule()"

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        _need_plain((call, kwargs))
        layout, point, fixed = split(call, flags)

        def evaluate(moved: Sequence[Any]) -> Leaves:
            f, *args = layout.join([leaf.copy() for leaf in moved], fixed)
            return as_output(f(*args, **kwargs), f)

        outputs = evaluate(point)
        outputs = Leaves.of(outputs.replaced([y.copy() for y in outputs.values]))
        value, specs = outputs.replaced(outputs.values), outputs.specs
        centre = as_vector(outputs.values, specs)
        # The step must suit the least precise of the results.
        coarsest = min((np.finfo(s.dtype).dtype for s in specs), default=np.dtype(float))

        def along(directions: Sequence[Any]) -> Any:
            used = [i for i, direction in enumerate(directions) if np.any(direction)]
            if not used:
                return np.zeros_like(centre)

            def vector(*moved: object) -> Any:
                changed = dict(zip(used, moved, strict=True))
                found = evaluate([changed.get(i, x) for i, x in enumerate(point)])
                if found.specs != specs:
                    raise ValueError(f"the result of {name_of(call[0])} changes its form nearby")
                return as_vector(found.values, specs)

            at, towards = [point[i] for i in used], [directions[i] for i in used]
            found, error = slope(vector, at, towards, np.zeros(centre.shape, coarsest))
            reach = safe_step(at, towards, 1.0)

            def settles(typical: float) -> bool:
                scale = np.abs(found) + (typical + np.abs(centre)) / reach
                return bool(np.all(~np.isfinite(centre) | (error <= 0.01 * scale)))

            # Where value and slope both vanish, only values further off say what is small.
            if not settles(0) and not settles(_typical(vector, at, towards, reach)):
                raise NoRuleError(
                    f"finite differences of {name_of(call[0])} do not settle here: it jumps, is "
                    "noisy, varies too fast, or is at the edge of its domain. Write a rule for it."
                )
            tell_if_rough(
                vector, at, towards, name_of(call[0]), centre.astype(coarsest), found, error
            )
            return found

        def pushforward(*tangents: object) -> Any:
            _need_plain(tangents)
            return outputs.like(from_vector(along(layout.moving(tangents)), specs))

        if forward:
            return value, pushforward
        inputs = [Spec.of(leaf) for leaf in point]
        size = real_size(inputs)
        matrix = np.empty((size, centre.size))
        for i in range(size):
            matrix[i] = along(from_vector(np.eye(1, size, i)[0], inputs))

        def pullback(g: Any) -> tuple[Any, ...]:
            _need_plain(g)
            vector = as_vector(outputs.read_tangent(g, "the cotangent"), specs)
            used = vector != 0  # an unused result may be NaN
            return layout.tangents(from_vector(matrix[:, used] @ vector[used], inputs))

        return value, pullback


def _typical(
    vector: Callable[..., Any], at: Sequence[Any], towards: Sequence[Any], reach: Array
) -> float:
    """The size of the results around a point, up to 1."""
    try:
        with np.errstate(all="ignore"):
            size = np.max(np.abs([at_step(vector, at, towards, k * reach) for k in (-0.5, 0.5)]))
    except (ValueError, ArithmeticError):  # outside the domain
        return 1.0
    return float(np.fmin(1, 4 * size))


def _need_plain(values: object) -> None:
    """Failing on boxes makes the caller seal the rule, and run it on plain values."""
    if recording_trace() is not None or any(isinstance(v, Box) for v in flatten(values)[0]):
        raise NoRuleError("differences of finite differences would be inaccurate")
