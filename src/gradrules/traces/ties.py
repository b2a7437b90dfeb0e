"""Comparisons that the least move of the inputs would flip, and the words for them.

A *tie* is a comparison whose two sides are equal, or nearly so. It is on a knife's edge if the gap
between them *moves*: if its derivative is large enough to close it, when each input moves by its
own size, or by 1 where it is 0. `x == x.max()` is a tie that does not move.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import numpy as np

from gradrules.arrays import objects
from gradrules.callstack import Site, frame_package, user_site
from gradrules.core.levels import Box, Recorder, concrete
from gradrules.core.operands import dtype_of
from gradrules.core.operation import operation
from gradrules.core.telling import for_check, suspects, tell
from gradrules.core.values import Array, Mask, Operand, Plain
from gradrules.traces.batch import Batch

EDGE = 1e-11  # an ordering is on the edge if such a move of the inputs flips it
SEARCH = 1e-4  # a search, which stops at a tolerance, if such a move flips six steps in a row
COARSE = 0.02  # or any one step, if the source shows it to be a search
NARROW = 1e-4  # and a test of closeness, if such a move leaves its band
TOLERANCE = 1e-4  # the widest that makes `abs(u) < tolerance` a test of closeness
FINE = 1e-6  # the widest where more values come within it by chance

DOUBLES = {np.float64, float, int}
# The functions that take the sign of an argument, and its position.
SIGNS: dict[object, int] = {np.sign: 0, np.signbit: 0, np.heaviside: 0, np.copysign: 1}

_FLIPS = "would flip if the inputs moved by the least amount, so the derivative is only that of"
_AS_MEANT = "If that is what you mean, compare gr.stop_gradient(x)."
_WORDS = {
    "special": (
        f"a test of equality {_FLIPS} the branch for this very point",
        "If this is a special case, use a formula that also holds nearby (a series, np.expm1, "
        "scipy.special.exprel), or give the function a rule with @gr.grad. If it skips work, as a "
        f"shortcut or a memo's cache does, remove it. {_AS_MEANT}",
    ),
    "memo": (
        f"a comparison with a stored value {_FLIPS} the branch for this very point",
        "If this is a memo, the cached result has no derivative: differentiate the function "
        "without its cache, and cache gr.value_and_gradient(f) instead. If it is a special case, "
        f"use a formula that also holds nearby. {_AS_MEANT}",
    ),
    "branch": (
        f"an ordering {_FLIPS} one side",
        "If this is a kink, write it with np.maximum, np.minimum or abs, which take the mean of "
        "the slopes. If it ends a search, give the solution its derivative with gr.implicit_rule. "
        f"{_AS_MEANT}",
    ),
    "objects": (
        f"NumPy orders an object array of tracked values, where a tie {_FLIPS} one side",
        objects.FIX,
    ),
    "search": (
        "the comparisons of a search would flip if the inputs moved a little, so the derivative "
        "is only that of its steps, and not that of the solution",
        "Give the solution its derivative with gr.implicit_rule, or use scipy.optimize.brentq "
        f"under gr.overdub. {_AS_MEANT}",
    ),
    "tolerance": (
        f"a test against a tolerance {_FLIPS} the branch for this very point",
        "If this ends a search that began at its solution, give that its derivative with "
        "gr.implicit_rule. If it is a special case, use a series there. If it is a memo, "
        f"differentiate the function without its cache. {_AS_MEANT}",
    ),
    "trimmed": (
        f"a zero at the end of a polynomial is dropped, by a test that {_FLIPS} the shorter one",
        "Work on the coefficients with np.polyval, np.polyadd and np.convolve, which keep it.",
    ),
    "nan": (
        f"a test for NaN meets a 0 / 0, and {_FLIPS} what takes its place",
        "Use a formula that also holds at this point (a series, np.sinc, scipy.special.exprel), "
        f"or give the function a rule with @gr.grad. {_AS_MEANT}",
    ),
    "edge": (
        "scipy.ndimage samples exactly on the image's edge, where the result jumps if the inputs "
        "move by the least amount, and the derivative leaves that jump out",
        'Use mode="grid-constant", "grid-wrap", "nearest" or "mirror", which have no jump, or '
        "crop the border from the result.",
    ),
    "steps": (
        "the result uses the solution of solve_ivp at the solver's own steps, which move with the "
        "inputs, and the derivative leaves that move out",
        "Give t_eval, or use dense_output=True and call sol.sol at fixed times.",
    ),
    "slopes": (
        "the result uses a Pchip or Akima interpolant where its data are flat, straight or just at "
        "a limit of its slopes. It has a kink in the data there, and the derivative is one side's",
        "Start from other data, or use CubicSpline or np.interp, which are linear in the data.",
    ),
    "copies": (
        "the solver returned only some copies of a repeated eigenvalue or singular value, which "
        "part if the inputs move by the least amount, so the derivative is only that of the "
        "vector that it happened to find",
        "Choose a k that takes in all the copies, or perturb the matrix.",
    ),
    "unshared": (
        "out_axes has None for a result in which the members of vmap agree only at this very "
        "point, so the derivative is only that of the first",
        "Give that result an axis.",
    ),
    "kink": (
        "a second or higher derivative is taken exactly at a kink (a zero of abs, a norm or a "
        "distance, or a tie in maximum, clip or sort), where it has only a conventional slope",
        "If the function is smooth here, write it without the kink: with squares, a series or "
        "np.logaddexp. Otherwise move the point off the kink.",
    ),
}


class Topic(NamedTuple):
    """What a warning would be about."""

    site: Site
    kind: str  # a key of _WORDS
    inside: str = ""  # the package and the line that decided, if they are not the user's

    @staticmethod
    def of(frame: FrameType, kind: str) -> Topic:
        site, path = user_site(), frame.f_code.co_filename
        if site[:2] == (path, frame.f_lineno):
            return Topic(site, kind)
        line = f"{os.path.basename(path)}:{frame.f_lineno}"
        return Topic(site, kind, f"in {frame_package(frame)} ({line}), ")

    def tell(self) -> None:
        cause, fix = _WORDS[self.kind]
        tell(self.inside + cause, fix, self.site)


@dataclass(frozen=True, slots=True)
class Tie:
    """The gap `a - b` moves if its derivative exceeds both bounds in some element.

    Under `prepare` the bounds are traced, so that a replay can find this out again.
    """

    topic: Topic
    a: Operand
    b: Operand
    needed: Array | float  # to flip the decision; infinite in the elements that are not tied
    noise: Array | float  # what rounding may leave of a derivative that is zero


@operation
def has_count(mask: Plain, *, least: int, most: int) -> np.bool_:
    """One step for a guard, since a replay on NumPy pays for each call."""
    return np.True_ if least <= np.count_nonzero(mask) <= most else np.False_


def has_ties(mask: Mask, tied: bool = True) -> bool:
    """Whether any element of a mask is `tied`. A replay that has more or fewer traces again."""
    mask = for_check(mask)
    trace = getattr(mask, "_trace", None)
    if trace and (trace.has_members or (isinstance(trace, Recorder) and trace.has_stand_ins)):
        trace.forbid(mask if tied else np.logical_not(mask))
        return False
    plain = np.asarray(concrete(mask))
    least = most = int(np.count_nonzero(plain))
    count = most if tied else plain.size - most
    if isinstance(mask, Box) and isinstance(mask._trace, Recorder) and plain.size:
        if 1 < count < plain.size and mask._trace.is_unsteady:
            # Their number may depend on the data, as that of a rectifier's zeros does.
            least, most = (2, plain.size) if tied else (0, plain.size - 2)
        suspects(has_count.bind(mask, least=least, most=most) if plain.shape else mask)
    return count > 0


def precision_of(a: Operand, b: Operand) -> float:
    if type(a := concrete(a)) in DOUBLES and type(b := concrete(b)) in DOUBLES:
        return 2.0**-52
    floats = [dtype for dtype in map(dtype_of, (a, b)) if dtype.kind in "fc"]
    return max([2.0**-52, *[float(np.finfo(dtype).eps) for dtype in floats]])


def order_of(value: object) -> int:
    """Under how many derivatives a value is."""
    if not isinstance(value, Box):
        return 0
    return value._trace.differentiates + order_of(value._trace.below(value))


def is_batched(value: object) -> bool:
    """Whether a value is computed from a batch of tangents, and so has no one value."""
    while isinstance(value, Box) and type(value._trace) is not Batch:
        value = value._value
    return isinstance(value, Box)
