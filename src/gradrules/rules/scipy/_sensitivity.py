"""Integrals and trajectories as functions of one vector of parameters, `theta`.

The derivative of each is another of its kind, one order up, which gives every order.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from scipy import integrate

from gradrules.core.levels import concrete
from gradrules.core.operands import as_array
from gradrules.core.tangents import Thunk
from gradrules.core.telling import tell
from gradrules.decorators import grad, primitive
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.operators.api import jacobian
from gradrules.program.prepare import prepare
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate, extra
from gradrules.traces.watchful import unwatched


def real(value: Any, call: SolverCall) -> Any:
    value = as_array(value)
    if value.dtype.kind == "c":
        raise NoRuleError(
            f"{call.name} has no derivative rule for complex values. Split them into their real "
            "and imaginary parts."
        )
    return value.astype(float)


class Problem:
    """A call whose tracked values are packed into `theta`. The others are `fixed`."""

    solve: Callable[..., Any]

    def __init__(self, call: SolverCall, values: list[Any]) -> None:
        self.call = call
        self.shapes = [np.shape(concrete(value)) for value in values]
        self._prepared: dict[int, Any] = {}

    def pack(self, values: list[Any]) -> tuple[Any, list[Any]]:
        pairs = list(zip(values, self.call.moves, strict=True))
        theta = np.concatenate([np.ravel(real(v, self.call)) for v, moves in pairs if moves])
        return theta, [v for v, moves in pairs if not moves]

    def arguments(self, theta: Any, fixed: list[Any]) -> AbstractContextManager[Arguments]:
        values, rest, start = [], iter(fixed), 0
        for shape, moves in zip(self.shapes, self.call.moves, strict=True):
            end = start + moves * int(np.prod(shape))
            if moves:
                values.append(theta[start:end].reshape(shape) if shape else theta[start])
            else:
                values.append(next(rest))
            start = end
        return self.call.closure.filled(values)

    def function(self, order: int, /, *args: Any) -> Any:
        raise NotImplementedError

    def result(self, order: int, known: tuple[Any, Any], *args: Any) -> Any:
        """`known` is the value that SciPy found, and whether it converged."""
        if not order:
            return known[0].copy()
        if not known[1]:
            raise self.call.unconverged()
        with warnings.catch_warnings():  # of our own use of `prepare`, which stays right
            warnings.filterwarnings("ignore", ".* now run without a replay", RuntimeWarning)
            return self.solve(order, *args)

    def fast(self, order: int) -> Any:
        """`function`, for a solver's inner loop."""
        if order not in self._prepared:
            self._prepared[order] = prepare(
                functools.partial(self.function, order), engine="numpy", changes="ignore"
            )
        return self._prepared[order]

    def failed(self, reason: str) -> ArgumentError:
        return ArgumentError(
            f"{self.call.name} did not converge on the derivative ({reason.strip()}). The function "
            "needs a finite, integrable derivative in its parameters."
        )

    def check_jumps(self, solve: Callable[[Any], Any], theta: Any, slopes: Any) -> bool:
        """Differentiating under the integral misses a jump that moves, but a difference does not.

        So the function's ties, which mostly last an instant and do no harm, are `unwatched`.
        `solve` gives the value and a bound on its error. Returns whether it has warned.
        """
        step = 1e-4 * np.random.default_rng(0).uniform(0.5, 1, theta.size)
        step *= np.where(theta == 0, 1, theta)
        try:
            with np.errstate(all="ignore"):
                (down, a), (at, b), (up, c) = (solve(theta + k * step) for k in (-1, 0, 1))
        except (ArithmeticError, ValueError):  # the step left the function's domain
            return False
        size = np.max(np.abs(slopes) @ np.abs(step), axis=0)
        noise = np.abs(up - 2 * at + down) + np.max(a + b + c, axis=0)
        excess = np.abs((up - down) / 2 - slopes @ step) - noise
        cause = (
            f"the function given to {self.call.name} seems to jump at a place that depends on "
            "tracked values, or to have a special case at just these"
        )
        fix = "Split the range there, and pass that place as a limit; or remove the special case."
        if np.any(excess > 0.01 * size):
            raise NoRuleError(f"{cause}. {fix}")
        if is_told := bool(np.any(excess > 1e-4 * size)):
            tell(cause, fix)
        return is_told


class Integral(Problem):
    def function(self, order: int, /, *args: Any) -> Any:
        x, theta, fixed = args
        if order:
            return jacobian(lambda p: self.function(order - 1, x, unwatched(p), fixed))(theta)
        with self.arguments(theta, fixed) as given:
            return real(evaluate(given["func"], x, *extra(given)), self.call).reshape(())

    def solve(self, order: int, a: Any, b: Any, theta: Any, fixed: list[Any]) -> Any:
        with self.arguments(theta, fixed) as given:
            options = {k: given[k] for k in ("points", "weight", "wvar", "maxp1", "limlst")}
        options |= {k: min(given[k], 1e-10) for k in ("epsabs", "epsrel")}
        options |= {"limit": max(given["limit"], 200), "full_output": True}
        integrand = functools.cache(lambda x: self.fast(order)(np.float64(x), theta, fixed))
        result = np.empty((theta.size,) * order)
        for i in np.ndindex(result.shape):
            result[i], error, *rest = integrate.quad(
                lambda x, i=i: integrand(x)[i], a, b, **options
            )
            allowed = max(given["epsabs"], max(given["epsrel"], 1e-8) * abs(result[i]), 1e-13)
            diverges = len(rest) > 1 and ("divergent" in rest[1] or not error <= allowed)
            if diverges or not np.isfinite(result[i]):
                raise self.failed(rest[1] if diverges else "it is not finite")

        pieces = []

        def plain(share: float, p: Any) -> Any:
            ends = (a, b) if given["weight"] else (a, _between(a, b, share), b)
            value = bound = 0.0
            for span in itertools.pairwise(ends):
                with self.arguments(p, fixed) as moved:
                    there = options | {"points": moved["points"], "args": extra(moved)}
                    part, error, info, *_ = integrate.quad(moved["func"], *span, **there)
                value, bound = value + part, bound + 10 * error + 1e-9 * abs(part)
                pieces.append(info.get("last", 0))
            return np.array([value]), bound

        # QUADPACK takes a jump near a simple fraction of its range to be there, so it never moves.
        for share in (1 / np.e, 2 / np.pi, 0.2**0.5) if order == 1 else ():
            is_told = self.check_jumps(functools.partial(plain, share), theta, result[None])
            is_smooth = max(pieces, default=0) < 4
            if is_told or is_smooth or given["weight"]:
                break
        return result


def _between(a: float, b: float, share: float) -> float:
    low, high = sorted((a, b))
    if np.isfinite(high - low):
        return low + share * (high - low)
    return low + share if np.isfinite(low) else high - share if np.isfinite(high) else share


@primitive
def integral(
    problem: Integral, order: int, known: Any, a: Any, b: Any, theta: Any, fixed: Any
) -> Any:
    return problem.result(order, known, a, b, theta, fixed)


@grad(of=integral)
def _leibniz(problem: Any, order: int, known: Any, a: Any, b: Any, theta: Any, fixed: Any) -> Any:
    def pullback(g: Any) -> Any:
        def at(limit: Any, sign: int) -> Any:
            if np.isinf(limit):
                return 0.0
            return sign * np.sum(g * problem.function(order, limit, theta, fixed))

        def inside() -> Any:
            return np.tensordot(
                g, integral(problem, order + 1, (None, known[1]), a, b, theta, fixed), order
            )

        ends = Thunk(lambda: at(a, -1)), Thunk(lambda: at(b, 1))
        return None, None, None, *ends, Thunk(inside), None

    return integral(problem, order, known, a, b, theta, fixed), pullback


class Flow(Problem):
    """An initial value problem in the time since its start.

    The state of each order is that of the one below, followed by its Jacobian in `theta`.
    """

    def slope(self, given: Arguments, call: Callable[..., Any], s: Any, y: Any) -> Any:
        if self.call.name == "odeint":
            t = as_array(given["t"])[0] + s
            return call(given["func"], *((t, y) if given["tfirst"] else (y, t)), *given["args"])
        args = () if given["args"] is None else given["args"]
        y = y[:, None] if given["vectorized"] else y
        return call(given["fun"], given["t_span"][0] + s, y, *args)

    def start(self, order: int, theta: Any, fixed: list[Any]) -> Any:
        if not order:
            with self.arguments(theta, fixed) as given:
                return np.ravel(real(given["y0"], self.call))
        below = functools.partial(self.start, order - 1, fixed=fixed)
        return np.concatenate([below(theta), np.ravel(jacobian(lambda p: below(p))(theta))])

    def function(self, order: int, /, *args: Any) -> Any:
        s, z, theta, fixed = args
        if not order:
            with self.arguments(theta, fixed) as given:
                slope = self.slope(given, evaluate, s, z)
            return np.broadcast_to(np.ravel(real(slope, self.call)), z.shape)
        n = z.size // (1 + theta.size)
        y, slopes = z[:n], z[n:].reshape(n, theta.size)
        change = jacobian(
            lambda d: self.function(order - 1, s, y + slopes @ unwatched(d), theta + d, fixed)
        )
        parts = self.function(order - 1, s, y, theta, fixed), change(np.zeros(theta.size))
        return np.concatenate([np.ravel(part) for part in parts])

    def solve(self, order: int, times: Any, theta: Any, fixed: list[Any]) -> Any:
        with self.arguments(theta, fixed) as given:
            rtol, atol = (
                tightest if given.get(name) is None else min(np.min(given[name]), tightest)
                for name, tightest in (("rtol", 1e-9), ("atol", 1e-11))
            )
        options = {"rtol": max(rtol, 1e-13), "atol": atol or 1e-30, "dense_output": True}
        options["method"] = given.get("method", "LSODA")
        options["max_step"] = given.get("max_step") or given.get("hmax") or np.inf

        def states(slope: Any, start: Any) -> Any:
            result = np.tile(start, (times.size, 1))
            for side in filter(np.any, (times > 0, times < 0)):
                end = max(times[side], key=abs)
                found = integrate.solve_ivp(slope, (0, end), start, **options)
                if not found.success or not np.all(np.isfinite(found.y)):
                    raise self.failed(found.message)
                result[side] = found.sol(times[side]).T
            return result

        def plain(p: Any) -> Any:
            start = self.start(0, p, fixed)
            with self.arguments(p, fixed) as moved:
                slope = functools.partial(self.slope, moved, lambda f, *args: f(*args))
                y = states(lambda s, y: np.array(slope(s, y), float).ravel(), start)
            return y, 100 * (options["rtol"] * np.abs(y) + atol)

        fast = self.fast(order)
        z = states(
            lambda s, z: fast(np.float64(s), z, theta, fixed), self.start(order, theta, fixed)
        )
        if order == 1 and times.size:
            n = z.shape[1] // (1 + theta.size)
            self.check_jumps(plain, theta, z[:, n:].reshape(-1, n, theta.size))
        return z


@primitive
def trajectory(problem: Flow, order: int, known: Any, times: Any, theta: Any, fixed: Any) -> Any:
    """A row for each time."""
    return problem.result(order, known, times, theta, fixed)


@grad(of=trajectory)
def _sensitivities(problem: Any, order: int, known: Any, times: Any, theta: Any, fixed: Any) -> Any:
    z = trajectory(problem, order, known, times, theta, fixed)
    count, n = z.shape

    def pullback(g: Any) -> Any:
        def along() -> Any:
            rows = [problem.function(order, times[i], z[i], theta, fixed) for i in range(count)]
            return np.sum(g * np.stack(rows), axis=1)

        def across() -> Any:
            above = trajectory(problem, order + 1, (None, known[1]), times, theta, fixed)
            return np.tensordot(g, above[:, n:].reshape(count, n, theta.size), 2)

        return None, None, None, Thunk(along), Thunk(across), None

    return z, pullback
