import functools
import math

import numpy as np
import pytest
from scipy import optimize
from support import assert_close, central_differences

import gradrules as gr

from .modes import check_refusal, check_slope, replayed


class Model:
    def __init__(self, p):
        self.k = np.zeros(2)
        self.k[:] = p, 0.6

    def equations(self, x):
        return [x[0] ** 3 + x[1] - self.k[0], x[1] - self.k[1] * math.sin(x[0])]


def cubic(x, a, b):
    return x**3 + a * x - b


def in_a_loop(p):
    total = 0.0
    for b in (1.0, 2.0):
        total += optimize.brentq(lambda x: cubic(x, p, b * p), 0, 3, xtol=1e-15)  # noqa: B023
    return total


def system(p):
    sol = optimize.root(Model(p).equations, [1.0, 0.5], tol=1e-12)
    return sol.x[0] * sol["x"][1] + sol.fun[0] if sol.success else np.inf


CASES = {
    "loop": in_a_loop,
    "toms748": lambda p: optimize.toms748(cubic, 0, 3, (p, 1), full_output=True)[1].root,
    "newton": lambda p: optimize.newton(functools.partial(cubic, a=p, b=1), p, tol=1e-13),
    "fsolve": lambda p: optimize.fsolve(Model(p).equations, [1, 0.5], xtol=1e-12)[1],
    "root": system,
}


@pytest.mark.parametrize("name", CASES)
def test_every_mode(name):
    f = CASES[name]
    expected = central_differences(f, 1.3, 1e-2)
    check_slope(f, 1.3, expected)
    assert_close(replayed(f, [1.301, 1.3])[1], expected, 1e-7)


REFUSED = {
    "did not converge": lambda p: optimize.brentq(cubic, 0, 3, (p, 1.0), maxiter=2, disp=False),
    "singular": lambda p: optimize.bisect(lambda x: x**3 - (p - 1), -1, 2),
    "fjac": lambda p: optimize.root(lambda x: x - p, [0.0]).fjac[0, 0],
    "does not satisfy": lambda p: optimize.broyden1(lambda x: x**3 - 2 * p, [1.0], iter=1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    check_refusal(REFUSED[message], 1.0, message)


def test_more_equations_than_unknowns():
    check_slope(lambda s: optimize.root(lambda x: x - [s, 2 * s], [0], method="lm").x, 1.2, [1.5])


def test_a_complex_fixed_point():
    check_slope(lambda s: optimize.fixed_point(lambda z: 0.5j * z + s, 1j), 1.2, 0.8 + 0.4j)


def test_the_callback_keeps_its_side_effects():
    def f(p):
        calls = 0

        def counted(x):
            nonlocal calls
            calls += 1
            return x * x - p

        root, report = optimize.brentq(counted, 0, 3, full_output=True)
        assert calls == report.function_calls
        return root

    assert_close(gr.gradient(gr.overdub(f))(4.0), 0.25)


def test_a_root_that_is_zero_but_for_rounding():
    f = gr.overdub(lambda w: optimize.brentq(lambda x: np.expm1(x) - w, -1, 2))
    assert gr.gradient(f)(0.0) == pytest.approx(1)
