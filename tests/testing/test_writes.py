"""Checking rules that write: into declared arguments, into others, and into their cotangents."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from c_routines import library

import gradrules as gr
from gradrules.testing import check_gradient, check_rule

pytestmark = pytest.mark.filterwarnings("error")
X, Y = np.array([0.3, -0.7, 1.1]), np.array([1.0, 2.0, -0.5])


def add(a, x, y):
    y += a * x


def add_in_c(a, x, y):
    library().axpy(a, x, y, len(x))


def axpy(write=add, for_a=1, for_y=1, pushed=None, function=add, mutates="y"):
    f = gr.primitive(lambda a, x, y: function(a, x, y), mutates=mutates)

    @gr.grad(of=f)
    def pulled(a, x, y):
        return write(a, x, y), lambda g, gy: (for_a * np.sum(gy * x), a * gy, for_y * gy)

    if pushed is not None:

        @gr.grad(of=f, mode="forward")
        def forward(a, x, y):
            return pushed[0](a, x, y), lambda da, dx, dy: (None, pushed[1] * dy + da * x + a * dx)

    return f


def failure(checker, f, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        checker(f, *args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("a", [1.5, 0.0])  # at 0, the write changes nothing
@pytest.mark.parametrize(
    "f", [axpy(), axpy(add_in_c, function=add_in_c), axpy(pushed=(add, 1))], ids=["np", "c", "both"]
)
def test_a_right_rule_passes_and_the_arguments_stay(f, a):
    x, y = X.copy(), Y.copy()
    check_rule(f, a, x, y)
    check_rule(f, a, x, y=y)
    check_rule(lambda a, x, y: f(a, x[:2], y[::-2]), a, x, y)
    assert np.array_equal(x, X) and np.array_equal(y, Y)


@pytest.mark.parametrize("a", [1.5, 0.0])
@pytest.mark.parametrize(
    ("f", "words"),
    [
        (axpy(for_a=2), "wrong derivative in a"),
        (axpy(for_y=-1), "wrong derivative in y"),
        (axpy(pushed=(add, 2)), "wrong derivative in y in forward mode"),
        (axpy(lambda a, x, y: add(a + 1, x, y)), "The worst entry is the final y["),
        (axpy(pushed=(lambda a, x, y: add(a + 1, x, y), 1)), "The worst entry is the final y["),
    ],
)
def test_a_wrong_rule_fails(f, words, a):
    assert words in failure(check_rule, f, a, X, Y)


@pytest.mark.parametrize("y", [Y, np.outer(X, Y), Y + 1j * X, Y.astype("f4")])
def test_the_value_and_the_contents_on_entry(y):
    def squaring(keep=np.copy, for_value=1):
        @gr.grad(mutates="y")
        def square(y):
            old, total = keep(y), y.sum()
            y *= y
            return total, lambda g, gy: (for_value * g + 2 * np.conj(old) * gy,)

        return square

    check_rule(squaring(), y)
    assert "wrong derivative in y" in failure(check_rule, squaring(for_value=0), y)
    assert "wrong derivative in y" in failure(check_rule, squaring(keep=lambda y: y), y)


@pytest.mark.parametrize("fill", [0.0, 1e-310, 1e300, np.nan])
def test_an_output_buffer_may_hold_anything(fill):
    def cubing(factor):
        @gr.grad(mutates="out")
        def cube(x, out):
            library().cube(x, out, len(x))
            return out, lambda g, go: (factor * x * x * go, None)

        return cube

    check_rule(cubing(3), X, np.full(3, fill))
    assert "wrong derivative in x" in failure(check_rule, cubing(2), X, np.full(3, fill))


def test_a_write_that_assumes_c_order_fails():
    @gr.grad(mutates="y")
    def ramp(y):
        library().ramp(y, y, y.size)
        return None, lambda g, gy: (gy * np.arange(1.0, 1 + y.size).reshape(y.shape),)

    assert "y is in Fortran order" in failure(check_rule, ramp, np.outer(X, Y))


def test_a_write_that_changes_nothing_beside_a_constant():
    @gr.grad(mutates="y")
    def clip(y, *, least):
        np.maximum(y, least, out=y)
        return None, lambda g, gy: (2 * gy,)

    assert "constant factor: 2 " in failure(check_rule, clip, Y, least=-9.0)


@pytest.mark.parametrize("cls", [make_dataclass("Counter", ["calls"]), SimpleNamespace])
def test_integers_in_an_object_stay_too(cls):
    @gr.grad(mutates="counter")
    def double(x, counter):
        counter.calls += 1
        return 2 * x, lambda g, gc: (2 * g, None)

    check_rule(double, X, counter := cls(calls=np.zeros(1, int)))
    check_gradient(lambda x, counter: double(x, counter).sum(), X, counter)
    assert counter.calls == 0


def undeclared(function, write):
    f = gr.primitive(lambda a, x, y: function(a, x, y) or a * x)
    gr.grad(of=f)(lambda a, x, y: (write(a, x, y) or a * x, lambda g: (g @ x, a * g, None)))
    return f


@pytest.mark.parametrize("y", [Y, np.arange(3)])
@pytest.mark.parametrize("who", ["function", "rule", "both"])
def test_a_write_that_is_not_declared_fails(who, y):
    def spoil(a, x, y):
        y += 1

    function, rule = (
        spoil if who in (me, "both") else lambda *_: None for me in ("function", "rule")
    )
    given = y.copy()
    assert 'mutates="y"' in failure(check_rule, undeclared(function, rule), 1.5, X, given)
    assert np.array_equal(given, y)


def test_a_write_beside_the_declared_one_fails():
    def both(a, x, y):
        x *= a
        y += x

    assert 'mutates="x"' in failure(check_rule, axpy(both, function=both), 1.5, X, Y)


def test_tangents_and_cotangents_may_be_overwritten():
    @gr.grad
    def ramp(x):
        def in_place(g):
            library().ramp(g, g, len(g))
            return g

        return in_place(x.copy()), lambda g: (in_place(g),)

    @gr.grad(mode="forward")
    def sine(x):
        return np.sin(x), lambda t: np.multiply(t, np.cos(x), out=t)

    assert check_rule(ramp, X) is None and check_rule(sine, X) is None


@pytest.mark.parametrize("a", [1.5, 0.0])
def test_check_gradient_finds_a_rule_that_mutates(a):
    def model(f):
        def loss(x, a):
            y = np.sin(x)
            f(a, x[:2] ** 2, y[1:])
            return y @ y

        return loss

    check_gradient(model(axpy()), x := X.copy(), a)
    message = failure(check_gradient, model(axpy(for_y=2)), x, a)
    assert "At fault" in message and "the rule pulled" in message and "derivative in y" in message
    assert np.array_equal(x, X)


def test_check_gradient_of_a_model_that_mutates_its_argument():
    f = axpy()
    check_gradient(lambda y: f(2.0, X, y) or y @ y, y := Y.copy())
    assert np.array_equal(y, Y)


def test_a_write_to_a_sparse_matrix_is_a_fault():
    @gr.grad
    def product(matrix, x):
        before, value = matrix.copy(), matrix @ x
        matrix.data[0] = 7.0
        return value, lambda g: (np.outer(g, x), before.T @ g)

    with pytest.raises(AssertionError, match="wrote to the entries of a sparse"):
        check_rule(product, sp.csr_array(np.eye(2)), np.ones(2))
