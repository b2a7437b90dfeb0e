"""Rules that are right only for some layouts, as compiled code makes them."""

import ctypes

import numpy as np
import pytest

import gradrules as gr
from gradrules.testing import check_rule

A = np.array([[1.0, 2, 0.5], [-1, 3, 5]])
W = np.arange(1.0, 7).reshape(2, 3)


def seen_by_c(x):
    """What C reads at an array's address, if it takes that for one in C order."""
    memory = (ctypes.c_double * x.size).from_address(x.ctypes.data)
    return np.array(memory).reshape(x.shape)


def careful(x):
    return seen_by_c(np.ascontiguousarray(x))


def weighted(in_value=careful, in_pullback=careful, of_cotangent=careful):
    @gr.grad
    def squares(x):
        return W * in_value(x) ** 2, lambda g: (2 * W * in_pullback(x) * of_cotangent(g),)

    return squares


@pytest.mark.parametrize("x", [A, np.asfortranarray(A), np.repeat(A, 2, 1)[:, ::2]])
def test_a_careful_rule_passes(x):
    assert check_rule(weighted(), x) is None


@pytest.mark.parametrize(
    ("part", "entry"), [("in_value", "value"), ("in_pullback", "tangent of x")]
)
def test_assuming_c_order_fails(part, entry):
    words = rf"squares .* when x is in Fortran order.*{entry}\[\d, \d\].*np.ascontiguousarray"
    with pytest.raises(AssertionError, match=words):
        check_rule(weighted(**{part: seen_by_c}), A)


def test_a_cotangent_is_tried_in_fortran_order():
    @gr.grad
    def scaled(x):
        return np.multiply(x, 2), lambda g: (2 * seen_by_c(g),)

    with pytest.raises(AssertionError, match="in Fortran order"):
        check_rule(scaled, A)


def test_an_integer_argument_is_tried_too():
    @gr.grad
    def scaled(x, counts):
        factors = counts.ravel("K").reshape(counts.shape)
        return x * factors, lambda g: (g * factors, None)

    with pytest.raises(AssertionError, match="when counts is in Fortran order"):
        check_rule(scaled, A, W.astype(int))


def test_a_pushforward_is_tried_too():
    f = weighted()

    @gr.grad(of=f, mode="forward")
    def pushed(x):
        return f(x), lambda t: 2 * W * x * seen_by_c(t)

    with pytest.raises(AssertionError, match=r"pushed .* Fortran order.*the tangent of value"):
        check_rule(f, A)


def only_c(x):
    if not x.flags.c_contiguous:
        raise ValueError("ndarray is not C-contiguous")
    return careful(x)


def test_a_layout_may_be_refused_by_the_function_but_not_by_its_pullback_alone():
    check_rule(weighted(only_c, only_c), A)
    with pytest.raises(AssertionError, match=r"fails when x is in Fortran order.*not C-contiguous"):
        check_rule(weighted(in_pullback=only_c), A)


def test_a_broadcast_may_be_outside_the_domain():
    @gr.grad
    def inverse(a):
        y = np.linalg.inv(a)
        return y, lambda g: (-y.T @ g @ y.T,)

    assert check_rule(inverse, A @ A.T) is None


@pytest.mark.parametrize("x", [A[0], A, np.arange(1.0, 13).reshape(2, 3, 2)])
def test_each_layout_reaches_the_function(x):
    strides, double = set(), gr.grad(lambda x: (2 * x, lambda g: (2 * g,)))

    def f(x):
        if type(x) is np.ndarray:
            strides.add(x.strides)
        return double(x)

    check_rule(f, x)
    assert {x.strides, x.copy("F").strides} <= strides
    assert {0, -1} <= {np.sign(s[0]) for s in strides} and 16 in {s[-1] for s in strides}


def test_a_rule_may_count_on_the_order_that_it_is_promised():
    def only_fortran(g):
        if not g.flags.f_contiguous:
            raise ValueError("ndarray is not Fortran contiguous")
        return g

    @gr.grad(opaque=True)
    def to_fortran(x):
        return np.asfortranarray(2 * x), lambda g: (2 * only_fortran(g),)

    check_rule(to_fortran, A)
    double = gr.grad(lambda x: (2 * only_c(x), lambda g: (2 * g,)))
    check_rule(lambda x: double(x.copy("C").swapaxes(0, 1)), np.arange(12.0).reshape(2, 3, 2))
