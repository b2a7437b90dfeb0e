"""Second derivatives at tied eigenvalues. `traces/splitting.py` has the idea."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.core.containers import flatten_data
from gradrules.core.levels import concrete, this_thread, top_trace
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check, gathering, suspects
from gradrules.core.values import Array, Parts
from gradrules.errors import NoRuleError
from gradrules.operators.arguments import Leaves, as_output
from gradrules.operators.modes import Forward
from gradrules.operators.partial import Partial
from gradrules.operators.reruns import Run, tell_of_rerun
from gradrules.traces.kinks import irregular
from gradrules.traces.splitting import Amounts, splitting_ties

_UNSYMMETRIC = (
    "the result has no second derivative here: it depends on repeated eigenvalues or singular "
    "values, and not on all of them alike. Treat the tied ones symmetrically, as a sum or a "
    "product over one call's values does, or perturb the matrix."
)
_WRITTEN = (
    "a second derivative at repeated eigenvalues or singular values runs the function again, but "
    "that has written to its argument. Write to a copy."
)
_FORWARD = Forward(3)


class SplittingPartial(Partial):
    """A `Partial` whose result has the term that the means of tied values leave out."""

    def __call__(self, x: Any) -> Any:
        if len(this_thread.traces) < 2:
            return super().__call__(x)
        leaves = flatten_data(x)[0]
        with splitting_ties(top_trace(leaves)) as first:
            result = super().__call__(x)
        if first.place is None:
            return result
        if any(map(was_written, leaves)):
            raise NoRuleError(_WRITTEN).at(first.place)
        outputs = as_output(result, self)
        if not self._is_symmetric(x):
            raise NoRuleError(_UNSYMMETRIC).at(first.place)
        with gathering():  # the function has given its warnings
            values, _, _, terms = _two_derivatives(
                lambda unit, spread: self._split(x, Amounts(unit, spread)), 0.0, 0.0
            )
        if not _run(values).repeats(_run(outputs.values)):
            tell_of_rerun(self, "for a second derivative at repeated eigenvalues")
        return outputs.replaced([y + term for y, term in zip(outputs.values, terms, strict=True)])

    def _split(self, x: object, amounts: Amounts) -> Parts:
        with splitting_ties(top_trace(flatten_data(x)[0]), amounts):
            return as_output(super().__call__(x), self).values

    def _is_symmetric(self, x: object) -> bool:
        """Whether a split has no slope, also as `x` moves, and the same curvature in any direction.

        Then the curvature along a and b is that along u and u (a . b).
        """
        inputs = Leaves.of(stop_gradient(x))

        def probed(inner: Array, outer: Array) -> Parts:
            moved = inputs.replaced([_moved(value, outer[2]) for value in inputs.values])
            return self._split(moved, Amounts(inner[0], 0.0, inner[1], outer[0], outer[1]))

        found = _two_derivatives(probed, np.zeros(2), np.zeros(3))
        for parts in zip(*found, strict=True):
            y, inner, outer, both = map(for_check, parts)
            along_a_b, along_u = both[..., 1, 0], both[..., 0, 1]
            fault = abs(inner[..., 1]) + abs(both[..., 1, 2]) + abs(along_a_b - along_u)
            size = abs(along_a_b) + abs(along_u) + abs(outer[..., 2])
            eps = float(np.finfo(y.dtype).eps)
            noise = eps**0.5 * size + 500 * eps * np.max(size + abs(y), initial=0)
            if suspects(np.any(fault > noise)):
                return False
        return True


def _moved(x: Array, amount: Array) -> Array:
    direction = np.where(x == 0, 1, x) * irregular(x.shape, x.dtype)
    return x + (amount * direction).astype(x.dtype)


def _two_derivatives(f: Callable[[Any, Any], Parts], u: object, v: object) -> list[Parts]:
    """`f(u, v)`, and its Jacobians in `u`, in `v` and in both."""
    (value, in_u), (in_v, in_both) = _FORWARD.value_and_jacobian(
        lambda v: _FORWARD.value_and_jacobian(lambda u: f(u, v), u), v
    )
    return [value, in_u, in_v, in_both]


def _run(values: Parts) -> Run:
    return Run(list(map(concrete, values)))
