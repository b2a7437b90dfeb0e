"""Pchip and Akima choose each node's slope from the data nearby, by formulas that have kinks.

Their source is followed. It tests whole arrays for those kinks, which no trace tells of, and takes
a slope that is not the mean of the sides. So a use of such a node's slope is told here.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import interpolate

from gradrules.core import builtin
from gradrules.core.levels import is_tracked
from gradrules.core.stopping import stop_gradient
from gradrules.core.telling import for_check
from gradrules.core.values import Function
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.rules.scipy._followed import construct
from gradrules.rules.scipy._formulas import column, doubles, largest
from gradrules.traces.kinks import note_jump
from gradrules.traces.ties import NARROW, has_ties

# A gap for each node, which is zero at a kink of its slope, the mask of the nodes on that kink, and
# the width of the band around it.
Kinks = Iterator[tuple[Any, Any, Any]]
_ROUNDING = 16 * np.finfo(float).eps
_AKIMA_CUTOFF = 1e-9  # SciPy's: of the largest weight, below which it takes a mean instead


def _pchip_kinks(m: Any, h: Any, noise: Any, given: dict[str, Any]) -> Kinks:
    """A slope is zero beside a flat secant. At an end it is clipped to between 0 and 3 secants."""
    node = column(np.arange(len(m) + 1), m)
    for beside in (np.concatenate([m[:1], m]), np.concatenate([m, m[-1:]])):
        yield beside, np.abs(for_check(beside)) <= noise, 0.0
    for end, own, other in ((0, 0, 1), (len(m), -1, -2)):
        slope = m[own] + h[own] * (m[own] - m[other]) / (h[own] + h[other])
        for gap in (slope, slope - 3 * m[own]):
            gaps = np.broadcast_to(gap, (len(node), *m.shape[1:]))
            yield gaps, (node == end) & (np.abs(for_check(gap)) <= noise), 0.0


def _akima_kinks(m: Any, h: Any, noise: Any, given: dict[str, Any]) -> Kinks:
    """A slope is a weighted mean of two secants, which is 0/0 where both weights vanish."""
    for _ in range(2):
        m = np.concatenate([2 * m[:1] - m[1:2], m, 2 * m[-1:] - m[-2:-1]])
    terms = [np.diff(m, axis=0)]
    if given.get("method") == "makima":
        terms.append((m[1:] + m[:-1]) / 2)
    gaps = [side for term in terms for side in (term[2:], term[:-2])]
    weights = sum(np.abs(for_check(gap)) for gap in gaps)
    cutoff = _AKIMA_CUTOFF * largest(weights)
    is_undecided = weights <= np.maximum(cutoff, noise)
    return ((gap, is_undecided, cutoff) for gap in gaps)


def _with_slopes(slopes: Any, h: Any) -> Any:
    """The coefficients of the cubics that are zero at the nodes, and have these slopes there."""
    left, right = slopes[:-1], slopes[1:]
    return np.stack([(left + right) / h**2, -(2 * left + right) / h, left, np.zeros(left.shape)])


def _declare(cls: Any, kinks: Function) -> None:
    @builtin.composite(cls)
    def build(*args: Any, **kwargs: Any) -> Any:
        self = construct(cls, *args, **kwargs)
        given, c = (
            inspect.signature(cls.__init__).bind(self, *args, **kwargs).arguments,
            twin_or_self(self.c),
        )
        if not is_tracked(c) or c.shape[1] < 2 or not c.size:  # two points give a line
            return self
        y = np.moveaxis(doubles(given["y"]), self.axis, 0)
        h = column(np.diff(doubles(given["x"])), y)
        size = largest(y) / np.min(for_check(h))  # which the secants' rounding is relative to
        for gap, at, band in kinks(np.diff(y, axis=0) / h, h, _ROUNDING * size, given):
            if has_ties(at):
                move = gap - stop_gradient(gap)
                change = move - move  # of the slopes: a tracked zero, whose uses can be seen
                # The tail of a decay is within the band too, but moves too slowly to leave it.
                needed = np.maximum(1e-9 * size, band / NARROW)
                note_jump(change, move, at, "slopes", needed, always=False)
                self.c = c = c + _with_slopes(change, h)
        return self


_declare(interpolate.PchipInterpolator, _pchip_kinks)
_declare(interpolate.Akima1DInterpolator, _akima_kinks)
