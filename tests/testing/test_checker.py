"""`check_rule`'s options, and the arguments that it opens or says it has skipped."""

import array
import logging
import math
from collections import deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve
from support import foreign

import gradrules as gr
from gradrules.testing import check_rule

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([0.3, -0.7, 1.1])
A = np.array([[3.0, 1, 0], [1, 4, 1], [0, 2, 5]])


def sine(slope, value=np.sin):
    f = gr.primitive(lambda x: np.sin(x))
    gr.grad(of=f)(lambda x: (value(x), lambda g: (g * slope(x),)))
    return f


@pytest.mark.parametrize("x", [X, 0.4, np.linspace(0, 1, 50)])
@pytest.mark.parametrize(
    ("name", "slope"),
    [("rtol", lambda x: np.cos(x) * (1 + 1e-4)), ("atol", lambda x: np.cos(x) + 1e-4)],
)
def test_a_tolerance_decides(name, slope, x):
    check_rule.options(**{name: 3e-4})(sine(slope), x)
    for checker in (check_rule, check_rule.options(**{name: 1e-6})):
        with pytest.raises(AssertionError, match="wrong derivative"):
            checker(sine(slope), x)


def test_a_tolerance_may_be_tighter():
    nearly, tight = sine(lambda x: np.cos(x) * (1 + 1e-7)), check_rule.options(rtol=1e-9)
    check_rule(nearly, X)
    tight(sine(np.cos), X)
    with pytest.raises(AssertionError, match="wrong derivative"):
        tight(nearly, X)


def test_a_loose_tolerance_admits_single_precision():
    @gr.grad
    def rough(x):
        return 2 * x, lambda g: ((2 * g).astype("f4"),)

    check_rule.options(rtol=1e-3)(rough, X)


def test_the_order_decides():
    second = sine(lambda x: np.cos(gr.stop_gradient(x)))
    cosine = gr.primitive(lambda x: np.cos(x))
    gr.scalar_rule(of=cosine)(lambda y, x: -np.sin(gr.stop_gradient(x)))
    for f, order, words in [(second, 2, "second"), (sine(cosine), 3, "third")]:
        check_rule.options(order=order - 1)(f, X)
        with pytest.raises(AssertionError, match=f"wrong {words} derivative"):
            check_rule.options(order=order)(f, X)
    for f in (sine(np.cos), gr.grad(lambda x: (x @ x, lambda g: (2 * g * x,)))):
        check_rule.options(order=4)(f, X)


def test_an_order_that_is_asked_for_must_exist():
    check_rule(first_only := sine(math.cos, math.sin), 0.3)
    with pytest.raises(AssertionError, match="only a first derivative"):
        check_rule.options(order=2)(first_only, 0.3)


def test_options_chain_and_change_nothing_else():
    f = sine(lambda x: np.cos(gr.stop_gradient(x)) * (1 + 1e-4))
    loose = check_rule.options(rtol=1e-3)
    loose.options(order=1).options()(f, X)
    for checker, words in [(loose, "second derivative"), (check_rule, "constant factor")]:
        with pytest.raises(AssertionError, match=words):
            checker(f, X)


def test_a_keyword_with_an_options_name_goes_to_the_function():
    f = gr.grad(lambda x, *, rtol, order: (rtol * order * x, lambda g: (rtol * order * g,)))
    check_rule.options(order=1)(f, X, rtol=2.0, order=3)


@pytest.mark.parametrize(
    "options",
    [
        *[{name: x} for name in ("rtol", "atol") for x in (-1, math.nan, math.inf, "1e-3", True)],
        *[{"order": order} for order in (0, 1.5, "2", True)],
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        check_rule.options(**options)


def test_the_cost_of_a_mode_that_only_the_check_uses_is_not_told():
    f, x = gr.grad(lambda x: (3 * x, lambda g: (3 * foreign(g),))), np.ones(101)
    check_rule(f, x)
    with pytest.warns(RuntimeWarning, match="101 calls"):
        gr.jvp(f, (x,), (x,))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_a_sparse_argument_is_checked(kind):
    def solver(factor):
        @gr.grad
        def solve(matrix, b):
            u = spsolve(matrix.tocsc(), b)

            def pullback(g):
                w, at = spsolve(matrix.T.tocsc(), g), matrix.tocoo()
                entries = -factor * w[at.row] * u[at.col]
                return kind((entries, (at.row, at.col)), matrix.shape), w

            return u, pullback

        return solve

    check_rule(solver(1), kind(A), X)
    with pytest.raises(AssertionError, match=r"in matrix.data.*constant factor: 2 "):
        check_rule(solver(2), kind(A), X)


class Spring:
    def __init__(self, k, name="left"):
        self.k, self.name = k, name


class Registered(Spring):
    pass


gr.register_container(Registered, lambda s: ([s.k], s.name), lambda n, k: Registered(*k, n))


@pytest.mark.parametrize("cls", [Registered, SimpleNamespace])
def test_objects_are_checked_as_arguments_and_results(cls):
    def squaring(factor):
        return gr.grad(lambda s: (cls(k=s.k**2), lambda g: (cls(k=factor * g.k * s.k),)))

    check_rule(squaring(2), cls(k=X))
    with pytest.raises(AssertionError, match=r"wrong derivative in s[.\[].*constant factor"):
        check_rule(squaring(3), cls(k=X))


@gr.grad
def double(x, other):
    return 2 * x, lambda g: (2 * g, None)


@pytest.mark.parametrize(
    "other",
    [
        *(Spring(2.0), Spring(Spring({"k": X})), deque([1.0]), pd.DataFrame(A)),
        *(array.array("d", X), np.array([1.0, None]), np.zeros(2, "i4,f8")),
    ],
    ids=lambda other: type(other).__name__,
)
def test_floats_that_cannot_be_reached_are_told(other):
    with pytest.warns(UserWarning, match=r"skipped other\[1\] \(a \w+\).*register") as caught:
        check_rule(double, X, [3, other])
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValueError, match=r"nothing to check\. check_rule skipped other"):
        check_rule(double, 1, other)


@pytest.mark.parametrize(
    "other",
    [Spring(2), "text", np.sin, lambda: X, double, np.random.default_rng(0), logging.getLogger()],
    ids=lambda other: type(other).__name__,
)
def test_what_holds_no_floats_is_not_told(other):
    assert check_rule(double, X, other) is None


def test_a_sparse_matrix_of_integers_is_a_constant():
    product = gr.grad(lambda matrix, x: (matrix @ x, lambda g: (None, matrix.T @ g)))
    assert check_rule(product, sparse.csr_array(A.astype(int)), X) is None
