"""A call of an integrator as a function of one real vector of parameters, `theta`."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.telling import gathering, tell
from gradrules.core.values import Function, Plain
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.program.prepare import prepare
from gradrules.rules.scipy._solvers import Arguments, SolverCall
from gradrules.rules.scipy.integrate.switches import Switches

NUDGE = 1e-9  # of each parameter: enough to part two switches, and too little to show
_WORTH_COMPILING = 100_000  # steps of the callback that have run on the NumPy engine


def as_reals(value: Any, is_complex: bool | None = None) -> Any:
    """A vector of the real parts, followed by any imaginary ones."""
    value = np.ravel(as_array(value))
    if value.dtype.kind == "c" if is_complex is None else is_complex:
        value = np.concatenate([np.real(value), np.imag(value)])
    return value if value.dtype == float else np.real(value).astype(float)


def from_reals(reals: Any, is_complex: bool) -> Any:
    """Undoes `as_reals` along the last axis."""
    half = reals.shape[-1] // 2
    return reals[..., :half] + 1j * reals[..., half:] if is_complex else reals


def as_number(value: Any) -> Any:
    return as_reals(value, False)[0]


def direction(theta: Plain) -> Any:
    """A direction in which every parameter moves by about its own size, and no two alike."""
    rng = np.random.default_rng(0)
    shares = rng.uniform(0.5, 1, theta.size) * rng.choice([-1, 1], theta.size)
    return shares * np.where(theta == 0, 1, np.abs(theta))


@contextlib.contextmanager
def trying_points() -> Iterator[None]:
    """Silence ties and poles, which last only an instant or lie on a step that is rejected."""
    with warnings.catch_warnings(), gathering(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", ".* now run without a replay", RuntimeWarning)
        yield


class Problem:
    """The values that a call reaches: tracked ones in `theta`, and only traced ones in `fixed`."""

    def __init__(self, call: SolverCall, values: list[Any]) -> None:
        self.call = call
        self._forms = [(np.shape(x), np.iscomplexobj(x)) for x in map(concrete, values)]
        self._prepared: dict[Hashable, Function] = {}
        self._work: Counter[Hashable] = Counter()
        self.switches = Switches(self.slope, has_kinks=False)
        self.kinks = Switches(self.slope, has_kinks=True)  # where a first derivative jumps

    def slope(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        """The user's callback, as a real vector."""
        raise NotImplementedError

    def pack(self, values: list[Any]) -> tuple[Any, list[Any]]:
        pairs = list(zip(values, self.call.moves, strict=True))
        theta = np.concatenate([np.zeros(0), *[as_reals(v) for v, moves in pairs if moves]])
        # A trace takes an integer or a truth as an input only if it is an array.
        return theta, [v if is_inexact(v) else np.copy(v) for v, moves in pairs if not moves]

    def arguments(
        self, theta: Any, fixed: list[Any]
    ) -> contextlib.AbstractContextManager[Arguments]:
        values, rest, start = [], iter(fixed), 0
        for (shape, is_complex), moves in zip(self._forms, self.call.moves, strict=True):
            if moves:
                end = start + (1 + is_complex) * math.prod(shape)
                value, start = from_reals(theta[start:end], is_complex), end
                values.append(value.reshape(shape) if shape else value[0])
            else:
                values.append(next(rest))
        return self.call.closure.filled(values)

    def prepared(self, function: Function, level: int) -> Function:
        """`function(level, *args)` for an inner loop. It is compiled once that pays."""
        key = function, level

        def call(*args: Any) -> Any:
            before = self._work[key]
            self._work[key] = now = before + self.switches.length
            if key not in self._prepared or before < _WORTH_COMPILING <= now:
                engine: Any = "auto" if now >= _WORTH_COMPILING else "numpy"
                bound = functools.partial(function, level)
                self._prepared[key] = prepare(bound, engine=engine, changes="ignore")
            return self._prepared[key](*args)

        return call

    def failed(self, reason: str) -> ArgumentError:
        return ArgumentError(
            f"{self.call.name} did not converge on the derivative ({reason.strip()}). The function "
            "needs a finite, integrable derivative in its parameters."
        )

    def disagrees(self, evidence: str, fix: str) -> ArgumentError:
        return ArgumentError(
            f"the result of {self.call.name} is not that of the accurate solve from which its "
            f"derivative comes: {evidence}. It has missed a feature, or its tolerances are too "
            f"loose. {fix}"
        )

    def tell_of_kink(self, place: str) -> None:
        tell(
            "a second or higher derivative is taken exactly at a kink, where a switch in the "
            f"function given to {self.call.name} falls on {place}",
            "Move the point off the kink, or smooth the switch.",
        )

    def check_hidden_jumps(
        self, solve: Callable[[Plain], tuple[Plain, Any]], theta: Plain, change: Plain
    ) -> bool:
        """Comparisons in compiled code cannot be seen, but a difference shows a jump that moves.

        `solve` gives the value and a bound on its error, and `change` the value's derivative along
        `direction(theta)`. Returns whether it has warned.
        """
        step, expected = 1e-4 * direction(theta), 1e-4 * change
        try:
            with trying_points():
                (down, a), (at, b), (up, c) = (solve(theta + k * step) for k in (-1, 0, 1))
        except (ArithmeticError, ValueError):  # the step left the function's domain
            return False
        size = np.max(np.maximum(np.abs(expected), np.abs(up - down) / 2), axis=0)
        noise = np.abs(up - 2 * at + down) + np.max(a + b + c, axis=0)
        excess = np.abs((up - down) / 2 - expected) - noise
        cause = (
            f"the function given to {self.call.name} seems to jump at a place that depends on "
            "tracked values, inside a primitive, a solver, compiled code or a quotient like "
            "v / abs(v)"
        )
        fix = (
            "Make that comparison in the function itself, as by np.sign, or split the range there."
        )
        if np.any(excess > 0.01 * size):
            raise NoRuleError(f"{cause}. {fix}")
        if is_told := bool(np.any(excess > 1e-4 * size)):
            tell(cause, fix)
        return is_told


def on_both_sides(compute: Callable[[Any], list[Any]], theta: Any, nudge: Any) -> list[Any]:
    """`compute(theta)`. Where switches coincide it is the mean of two sides, as at any kink."""
    if not np.any(nudge):
        return compute(theta)
    return [
        (a + b) / 2 for a, b in zip(compute(theta + nudge), compute(theta - nudge), strict=True)
    ]
