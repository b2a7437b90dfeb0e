"""State that a solver's function fills on plain values must not pass for a constant."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import gradrules as gr


@gr.grad_from_rule(rule=gr.implicit_rule(lambda y, f: f(y)))
def newton(f):
    return optimize.newton(f, 1.0, tol=1e-14)


SOLVERS = {
    "brentq": lambda k: optimize.brentq(lambda y: y - k(), 0, 100, xtol=1e-14),
    "quad": lambda k: integrate.quad(lambda y: 2 * y * k(), 0, 1)[0],
    "implicit_rule": lambda k: newton(lambda y: y - k()),
}


def cached(a):
    return functools.cache(lambda: a * a)


def lazy_item(a):
    memo = {}

    def k():
        if "k" not in memo:
            memo["k"] = a * a
        return memo["k"]

    return k


def lazy_attribute(a):
    state = SimpleNamespace(k=0.0, ready=False)

    def k():
        if not state.ready:
            state.k, state.ready = a * a, True
        return state.k

    return k


def lazy_variable(a):
    square = None

    def k():
        nonlocal square
        square = a * a if square is None else square
        return square

    return k


@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("make", [cached, lazy_item, lazy_attribute, lazy_variable])
def test_what_is_computed_on_first_use(make, solve):
    @gr.overdub
    def f(a):
        k = make(a)
        return solve(k) + solve(k) + k()

    assert_allclose(gr.value_and_gradient(f)(1.5), (6.75, 9), 1e-8)
    assert_allclose(gr.jvp(f, (1.5,), (1.0,))[1], 9, 1e-8)


def test_a_cache_of_constants_is_shared():
    table = functools.cache(lambda: 3.0)
    assert_allclose(
        gr.gradient(gr.overdub(lambda a: SOLVERS["brentq"](lambda: a * table())))(2.0), 3
    )
    assert table.cache_info().misses == 1


def test_reading_what_the_solve_assigned_is_told():
    def f(a):
        out = SimpleNamespace(flux=0.0)

        def residual(y):
            out.flux = a * y
            return y - a

        root = optimize.brentq(residual, 0, 10)
        return root + out.flux

    with pytest.warns(gr.DerivativeWarning, match="copy of `flux`"):
        gr.gradient(gr.overdub(f))(2.0)


def test_reading_its_work_array_is_told():
    def with_work(a):
        work = np.zeros(1)

        def residual(y):
            work[0] = a * y
            return work[0] - 1

        return optimize.brentq(residual, 0, 10)

    def reading_work(a):
        work = np.zeros(1)

        def residual(y):
            work[0] = a * y
            return work[0] - 1

        return optimize.brentq(residual, 0, 10) + work[0]

    assert_allclose(gr.gradient(gr.overdub(with_work))(2.0), -0.25)
    with pytest.warns(gr.DerivativeWarning, match="copy of `work`"):
        gr.gradient(gr.overdub(reading_work))(2.0)


def test_counters_in_containers_and_objects_count_the_solve():
    counts, box, model = {"n": 0}, [0], SimpleNamespace(n=0, a=None)

    def residual(y):
        counts["n"] += 1
        box[0] += 1
        model.n += 1
        return y * y - model.a

    def f(a):
        model.a = a
        return optimize.brentq(residual, 0, 10)

    assert_allclose(gr.gradient(gr.overdub(f))(4.0), 0.25)
    calls = optimize.brentq(lambda y: y * y - 4, 0, 10, full_output=True)[1].function_calls
    assert counts["n"] == box[0] == model.n == calls
