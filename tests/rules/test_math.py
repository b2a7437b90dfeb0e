"""`math` and Python's number types give Python's own values, at the ends of the range too."""

import cmath
import math

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

CASES = {
    "fsum": (lambda k: math.fsum([1e16, k, -1e16]), 1.0, 1),
    "fsum of an array": (lambda k: math.fsum(k * np.array([1e100, 1, -1e100, 0])[1::2]), 3.0, 1),
    "round": (lambda k: k * round(k, 2), 2.675, 2.67),
    "round far": (lambda k: k * round(k, 320), 3.0, 3),
    "remainder": (lambda k: math.remainder(1.0, k), 0.1, -10),
    "remainder of much": (lambda k: math.remainder(k, 3.0), 1e22, 1),
    "dist": (lambda k: math.dist([3 * k, 0], (0, 4 * k)), 2.0**600, 5),
    "dist of little": (lambda k: math.dist([3 * k, 0], (0, 4 * k)), 2.0**-1000, 5),
    "ldexp": (lambda k: k + math.ldexp(k, -(2**40)), 1.0, 1),
    "branch": (lambda k: cmath.sqrt(complex(-k, -0.0)).imag, 4.0, -0.25),
    "complex": (lambda k: complex(k, math.inf).real, 4.0, 1),
}
if hasattr(math, "sumprod"):
    CASES["sumprod"] = (lambda k: math.sumprod([1e22, k, -1e22], [1.0, k, 1.0]), 3.0, 6)
if hasattr(math, "fma"):
    CASES["fma"] = (lambda k: math.fma(k, 0.1, -0.1 * 0.1), 0.1, 0.1)


@pytest.mark.parametrize("name", CASES)
def test_the_value_is_pythons(name):
    f, x, slope = CASES[name]
    both = gr.value_and_gradient(gr.overdub(f))
    prepared = gr.prepare(both, engine="numpy")
    prepared(0.7)
    for value, found in (both(x), prepared(x), gr.jvp(gr.overdub(f), (x,), (1.0,))):
        assert value == f(x)
        assert_close(found, slope)


def test_the_value_is_pythons_in_one_program(engine):
    def each(ks):
        return [f(k) for (f, _, _), k in zip(CASES.values(), ks, strict=True)]

    points = [x for _, x, _ in CASES.values()]
    prepared = gr.prepare(each, engine=engine)
    prepared([0.7] * len(points))
    assert prepared(points) == each(points)


def test_results_are_python_floats():
    def f(k):
        results = math.fsum([k]), math.dist([k], [0]), round(k, 1), math.remainder(k, 2)
        assert [type(result) for result in results] == [float] * 4
        assert type(round(np.float64(k), 1)) is np.float64
        return sum(results)

    assert gr.gradient(gr.overdub(f))(0.3) == 3


def test_errors_are_pythons():
    with pytest.raises(ValueError, match="same number of dimensions"):
        gr.gradient(gr.overdub(lambda k: math.dist([k], [1, 2])))(1.0)
    prepared = gr.prepare(gr.value_and_gradient(lambda k: math.fsum([k, k])), engine="numpy")
    prepared(1.0)
    with pytest.raises(OverflowError):
        prepared(1e308)


def test_a_squared_distance_has_its_hessian_at_zero():
    f = gr.overdub(lambda x: math.dist(x, (0, 0)) ** 2)
    assert_close(gr.hessian(f)(np.zeros(2)), 2 * np.eye(2))


def test_fsum_is_exact_in_a_compiled_loop(engine):
    calls = []

    def f(x):
        total = 0.0
        for k in range(1, 40):
            total += math.fsum(x[i] * k for i in range(5)) + math.fsum([x[0], x[1], -x[0]])
        return total

    both = gr.value_and_gradient(f)
    prepared = gr.prepare(lambda x: calls.append(1) or both(x), engine=engine)
    for x in ([1.0, 2, 3, 4, 5], [1e16, 1, -1e16, 0.5, 0.25]):
        value, gradient = prepared(np.array(x))
        assert value == f(x)
        assert_close(gradient, [780, 819, 780, 780, 780])
    assert len(calls) == 1
    beyond = [1e100, 1e50, 1, -1e100, -1e50]
    assert prepared(np.array(beyond))[0] == f(beyond)
    assert gr.prepare(lambda x: math.fsum(v for v in x), engine=engine)(np.array(beyond)) == 1


@pytest.mark.parametrize("convert", [float, complex, math.sqrt, math.isnan, cmath.exp])
@pytest.mark.parametrize("pick", [lambda x: x, lambda x: [x[0]], lambda x: [x[0], x]])
def test_a_sequence_is_told_from_a_number_by_pythons_error(convert, pick):
    def f(x):
        try:
            convert(pick(x))
        except TypeError:
            return x @ x
        return x[0]

    x, gradient = np.array([[1.0, 2], [3, 4]]), gr.gradient(gr.overdub(f))
    assert_close(gradient(x[0]), 2 * x[0])
    assert_close(gr.prepare(gradient, engine="numpy")(x[0]), 2 * x[0])
    assert_close(gr.vmap(gradient)(x), 2 * x)


def test_a_complex_number_is_told_from_a_real_one():
    def f(k):
        try:
            return float(complex(k, 1))
        except TypeError:
            return 3 * k

    assert gr.gradient(gr.overdub(f))(1.0) == 3


def test_complex_of_an_array_is_numpys_error_without_overdub():
    def f(x):
        try:
            return complex(x).real
        except TypeError:
            return x @ x

    assert_close(gr.gradient(f)(np.array([1.0, 2])), [2, 4])
