"""A write that is not declared is harmless, or an error."""

import numpy as np
import pytest
import scipy.linalg as sl
from c_routines import X, check_every_way, check_second_order, library, ways
from support import assert_close

import gradrules as gr
from gradrules.errors import ArgumentError

M = np.array([[3.0, 1, 0], [1, 4, 1], [0, 2, 5]])
LU, INVERSE = sl.lu_factor(M), np.linalg.inv(M)


def lapack(b, trans=0):
    return sl.lu_solve(LU, b, trans, overwrite_b=True)


@gr.grad
def own(b):
    return lapack(b), lambda g: (lapack(g, 1),)


declared = gr.primitive(lapack)
gr.grad(of=declared)(lambda b, t=0: (declared(b, t), lambda g: (declared(g, 1 - t), None)))


@gr.grad
def in_numpy(b):
    b[:] = INVERSE @ b
    return b, lambda g: (INVERSE.T @ g,)


@gr.grad_from_rule(rule=gr.linear_rule(lambda g: lapack(g, 1)))
def linear(b):
    return lapack(b)


@gr.grad_from_rule(rule=gr.implicit_rule(lambda y, b: M @ y - b * b))
def implicit(b):
    b *= b
    return lapack(b)


@gr.grad_from_rule(rule=gr.finite_difference_rule())
def differenced(b):
    return lapack(b)


@gr.primitive
def exp_in_place(x):
    return np.exp(x, out=x)


gr.scalar_rule(of=exp_in_place)(lambda y, x: np.exp(x))
WRITERS = [own, declared, in_numpy, linear, implicit, differenced, exp_in_place]
each_writer = pytest.mark.parametrize("writer", WRITERS, ids=lambda f: f.__name__)


def fails_every_way(f, match):
    for gradient in ways(f):
        with pytest.raises(gr.GradRulesError, match=match) as caught:
            gradient(X)
        assert "mutates=" in str(caught.value) and "test_overwritten.py" in str(caught.value)


@each_writer
def test_a_temporary_may_be_overwritten(writer):
    check_every_way(lambda x: np.sum(writer(np.exp(x)) ** 2))


@each_writer
def test_so_may_an_array_that_is_not_used_again(writer):
    def f(x):
        b = np.exp(x)
        return np.sum(b) + np.sum(writer(b) ** 2)

    check_every_way(f)


@pytest.mark.parametrize("solve", [declared, in_numpy, linear])
def test_at_second_order(solve):
    check_second_order(
        lambda x: np.sum(solve(np.exp(x)) ** 2), lambda x: np.sum((INVERSE @ np.exp(x)) ** 2)
    )


@each_writer
@pytest.mark.parametrize("use", [lambda b, v: b[0], lambda b, v: v.sum(), lambda b, v: b[0] > 0])
def test_using_it_again_is_an_error(writer, use):
    def f(x):
        b = np.exp(x)
        view = b[1:]
        return writer(b).sum() + use(b, view)

    fails_every_way(f, "used again")


@each_writer
def test_so_is_returning_it(writer):
    def f(x):
        writer(b := np.exp(x))
        return b

    for operator in (gr.jacobian(f), gr.jacobian(f, backend=gr.Forward()), gr.prepare(f)):
        with pytest.raises(gr.GradRulesError, match="used again"):
            operator(X)


@each_writer
def test_an_input_belongs_to_the_caller(writer):
    fails_every_way(lambda x: writer(x[::-1]).sum(), "outlives the call")
    with pytest.raises(ArgumentError, match="outlives the call"):
        gr.prepare(writer)(X)


def test_the_error_reaches_an_outer_level():
    def f(x):
        b = np.exp(x)
        return declared(b) @ b

    with pytest.raises(gr.EscapeError, match="wrote to `b`"):
        gr.hessian(f)(X)


@gr.grad
def cube(x, out):
    library().cube(x, out, 3)
    return out, lambda g: (3 * x * x * g, None)


@pytest.mark.parametrize("make", [np.zeros_like, lambda x: np.zeros(3), lambda x: np.zeros(6)[3:]])
@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub])
def test_an_output_buffer(make, wrap):
    def f(x):
        out = make(x)
        cube(x, out)
        return out.sum()

    fails_every_way(wrap(f), "wrote to `out`")


@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub, gr.checkpoint])
def test_a_plain_temporary_is_harmless(wrap):
    check_every_way(wrap(lambda x: cube(x, np.zeros(3)) @ cube(x, out=np.zeros(6)[3:])))


def test_a_rule_may_overwrite_its_own_work_arrays():
    @gr.grad
    def twice_cubed(x):
        work = np.zeros(3)
        return 2 * cube(x, work), lambda g: (6 * x * x * g,)

    check_every_way(lambda x: twice_cubed(x).sum())


def test_a_write_that_tracing_did_not_see(engine):
    @gr.primitive
    def clip(x):
        return np.minimum(x, 1, out=x).sum()

    def f(x):
        y = 2 * x
        return clip(y) + y[0]

    harmless = gr.prepare(lambda x: clip(2 * x) + (2 * x)[0], engine=engine)
    harmful = gr.prepare(f, engine=engine)
    assert harmless(np.zeros(2)) == harmful(np.zeros(2)) == 0
    assert harmless(np.ones(2)) == harmless(np.ones(2)) == 4
    with pytest.raises(gr.EscapeError, match="used again"):
        harmful(np.ones(2))


def test_a_traced_program_keeps_the_values_that_it_needs():
    program = gr.trace(lambda x: np.sum(declared(np.exp(x)) ** 2), X)
    expected = 2 * np.exp(X) * (INVERSE.T @ INVERSE @ np.exp(X))
    assert_close(gr.gradient(program)(X), expected)
    assert_close(gr.trace(gr.gradient(program), X + 1)(X), expected)


each_way = pytest.mark.parametrize(
    "way",
    [
        gr.gradient,
        lambda f: gr.gradient(f, backend=gr.Forward()),
        lambda f: gr.prepare(gr.gradient(f), engine="numpy"),
    ],
    ids=["reverse", "forward", "prepared"],
)


def scaling_rule(returns_it):
    @gr.grad
    def scale(a, y):
        before = y.copy()
        y *= a
        if returns_it:
            return y, lambda g: (np.sum(g * before), a * g)
        return None, lambda g: (None, None)

    return scale


@each_way
@pytest.mark.parametrize("returns_it", [False, True])
@pytest.mark.parametrize("point", [np.zeros(3), np.ones(3)], ids=["zeros", "ones"])
def test_a_write_that_changes_nothing_at_this_point(point, returns_it, way):
    scale = scaling_rule(returns_it)

    def f(x):
        y = 2 * x
        scale(x[0], y)
        return np.sum(y)

    with pytest.raises(gr.GradRulesError, match="mutates="):
        way(f)(point)


def test_a_rule_that_returns_a_new_array_is_not_tried_for_such_a_write():
    calls = []

    @gr.grad
    def scaled(a, x):
        calls.append(a)
        return a * x, lambda g: (np.sum(g * x), a * g)

    assert_close(gr.gradient(lambda x: np.sum(scaled(1.0, x)))(X), np.ones_like(X))
    assert calls == [1.0]


@each_way
def test_a_nondifferentiable_function_that_overwrites_a_tracked_array(way):
    @gr.nondifferentiable
    def largest(y):
        y[::-1].sort()
        return y[0]

    def reused(x):
        y = 2 * x
        return largest(y) * y[0]

    x = np.array([1.0, 3, 2])
    assert_close(way(lambda x: largest(2 * x) * x[0])(x), [6, 0, 0])
    with pytest.raises(gr.GradRulesError, match="wrote to"):
        way(reused)(x)
