"""What primitives and rules are given: contiguous, writable arrays of their own."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
import scipy.linalg as sl
from c_routines import X, check_every_way, check_second_order, library, ways
from support import assert_close

import gradrules as gr
from gradrules.errors import ArgumentError

M = np.array([[3.0, 1, 0], [1, 4, 1], [0, 2, 5]])
LU = sl.lu_factor(M)
A = np.arange(6.0).reshape(2, 3) / 4 + 0.3


def as_c_sees(a):
    assert a.flags.c_contiguous and a.flags.writeable and a.flags.aligned
    return np.array(np.ctypeslib.as_ctypes(a))


@gr.grad
def cube(x):
    return as_c_sees(x) ** 3, lambda g: (3 * x * x * as_c_sees(g),)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[::2], lambda x: x[::-1], lambda x: np.broadcast_to(x[1], 4)]
)
def test_arguments_and_cotangents_are_contiguous_and_writable(view):
    check_every_way(lambda x: cube(view(x)).sum(), reference=lambda x: np.sum(view(x) ** 3))


def test_so_are_constants_and_the_tangents_of_a_pushforward():
    data = np.arange(6.0)[::2]
    data.flags.writeable = False

    @gr.grad(mode="forward")
    def scaled(x, k, *, shift):
        value = as_c_sees(x) * as_c_sees(k) + as_c_sees(shift)
        return value, lambda dx, dk: as_c_sees(dx) * k + 0 * as_c_sees(dk)

    check_every_way(lambda x: np.sum(scaled(x[::-1], data, shift=data) ** 2))


def test_so_are_those_of_a_scalar_rule():
    square = gr.primitive(lambda x: as_c_sees(x) ** 2)
    gr.scalar_rule(of=square)(lambda y, x: 2 * as_c_sees(y) / as_c_sees(x))
    check_every_way(lambda x: square(x[::2]).sum())


def test_a_plain_call_gets_them_too_and_its_writes_go_back():
    fill = gr.primitive(lambda x, out: library().cube(x, out, 2) * 0 or out)
    x, out = np.arange(4.0), np.zeros(4)
    part = out[1::2]
    assert fill(x[::2], out=part) is part
    assert out.tolist() == [0, 0, 0, 8]
    part.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        fill(x[1::2], part)


def ramp(x):
    """Scales the elements by their places in memory."""
    y = np.empty_like(x)
    library().ramp(x, y, x.size)
    return y


RAMPS = {"def": gr.grad(lambda x: (ramp(x), lambda g: (ramp(g),))), "of": gr.primitive(ramp)}
gr.grad(of=RAMPS["of"])(lambda x: (RAMPS["of"](x), lambda g: (RAMPS["of"](g),)))


@pytest.mark.parametrize("form", RAMPS)
@pytest.mark.parametrize("before", [np.sin, np.transpose, np.asfortranarray, lambda a: np.sin(a.T)])
@pytest.mark.parametrize("after", [np.sin, lambda y: np.sin(y.T).ravel()[1:], lambda y: y.T @ y])
def test_a_cotangent_lies_in_memory_as_its_value_did(form, before, after):
    def f(a):
        return np.sum(after(RAMPS[form](before(a))))

    check_every_way(f, A)


def test_a_batch_of_cotangents_lies_so_too():
    def f(a):
        return RAMPS["of"](np.asfortranarray(a)).T

    expected = gr.jacobian(f, backend=gr.FiniteDifference())(A)
    for backend in (gr.Reverse(), gr.Forward()):
        assert_close(gr.jacobian(f, backend=backend)(A), expected, 1e-7, noise=1e-7)


def test_a_replay_keeps_to_the_order_of_each_input(engine):
    f = gr.prepare(lambda a: RAMPS["of"](2 * a), engine=engine)
    for a in (A, np.asfortranarray(A), A + 1, np.asfortranarray(A + 1)):
        assert_close(f(a), ramp(2 * a))


def test_a_pullback_may_overwrite_its_cotangent():
    @gr.grad
    def solve(b):
        return sl.lu_solve(LU, b), lambda g: (sl.lu_solve(LU, g, trans=1, overwrite_b=True),)

    check_every_way(lambda x: np.sum(np.sin(x * x + solve(x))))


def test_it_may_do_so_in_numpy_at_any_order():
    @gr.grad
    def sine(x):
        def pullback(g):
            g *= np.cos(x)
            return (g,)

        return np.sin(x), pullback

    check_second_order(lambda x: np.sum((x + sine(x)) ** 3), lambda x: np.sum((x + np.sin(x)) ** 3))


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize("target", ["argument", "local"])
def test_a_pullback_may_destroy_what_it_has_used(size, target):
    @gr.grad
    def square(x):
        slope = x if target == "argument" else 1 * x

        def pullback(g):
            slope[...] *= 2 * g
            return (slope,)

        return x * x, pullback

    x = np.linspace(1, 2, size)
    _, pullback = gr.vjp(square, x)
    for weight in (3, 5):
        assert_close(pullback(np.full(size, weight * 1.0))[0], 2 * weight * x)
    check_every_way(lambda x: np.sum(square(np.sin(x)) ** 2))
    assert_close(gr.prepare(gr.jacobian(square, backend=gr.Reverse()))(X), np.diag(2 * X))


def test_calls_share_their_copy_of_a_large_constant():
    matrix = np.eye(300)
    times = gr.grad(lambda m, x: (m @ x, lambda g: (None, m.T @ g)))

    def f(x):
        for _ in range(50):
            x = times(matrix, x)
        return x.sum()

    for gradient in (gr.gradient(f), gr.prepare(gr.gradient(f), engine="numpy")):
        tracemalloc.start()
        found = gradient(np.ones(300))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_close(found, np.ones(300))
        assert peak < 15 * matrix.nbytes


def test_a_shared_copy_that_one_call_overwrites_is_whole_for_the_others():
    @gr.grad
    def weighted(w, x, *, destroys):
        value = w @ np.tile(x, 200)
        if destroys:
            w[:] = 0
            return value, lambda g: (None, np.full(3, 200 * g))
        return value, lambda g: (None, g * w.reshape(200, 3).sum(0))

    def f(x):
        return sum(weighted(np.ones(600), x, destroys=d) for d in (False, True, False))

    for gradient in ways(f):
        assert_close(gradient(X), np.full(3, 600.0))


def test_typed_numba_signatures_and_gufuncs():
    numba = pytest.importorskip("numba")

    @numba.guvectorize(["f8[::1],f8[::1]"], "(n)->(n)")
    def twice(x, out):
        out[:] = 2 * x

    @gr.grad_from_rule(of=twice, rule=gr.linear_rule(lambda g: twice(g)))
    def doubled(x): ...

    product = numba.njit("f8[::1](f8[::1], f8[::1])")(lambda a, b: a * b)
    square = gr.grad(lambda x: (product(x, x), lambda g: (2 * product(x, g),)))
    check_every_way(lambda x: square(doubled(x[::-1])).sum(), reference=lambda x: 4 * x @ x)


def test_pywavelets():
    pywt = pytest.importorskip("pywt")

    @gr.grad
    def haar(x):
        return pywt.dwt(x, "haar"), lambda g: (pywt.idwt(*g, "haar"),)

    check_every_way(lambda x: haar(np.sin(x))[0].sum() + haar(x)[1] @ x[:2], np.arange(1.0, 5))


@dataclasses.dataclass
class Table:
    weights: np.ndarray


def test_columns_of_a_memmap_and_arrays_in_a_constant_object_are_contiguous(tmp_path):
    stored = np.memmap(tmp_path / "table", float, "w+", shape=(3, 2))
    stored[:] = A.T

    @gr.grad
    def weighted(x, column, table):
        w = as_c_sees(column) + as_c_sees(table.weights)
        return x @ w, lambda g: (g * w, None, None)

    check_every_way(
        lambda x: weighted(x, stored[:, 0], Table(M[:, 1])) ** 2,
        reference=lambda x: (x @ (A[0] + M[:, 1])) ** 2,
    )


@gr.grad
def overwriting_solve(b):
    return sl.lu_solve(LU, b, overwrite_b=True), lambda g: (sl.lu_solve(LU, g, trans=1),)


@gr.grad
def squaring(y):
    y *= y
    return np.sum(y), lambda g: (2 * g * np.sqrt(y),)


@gr.grad
def adding(a, y):
    sl.blas.daxpy(X, y, a=a)
    return np.sum(y), lambda g: (g * X.sum(), g * np.ones(3))


@pytest.mark.parametrize(
    ("call", "start"), [(overwriting_solve, 0), (squaring, 1), (lambda y: adding(0 * y[0], y), 2)]
)
def test_a_write_that_changes_nothing_at_a_natural_start_is_refused(call, start):
    def f(x):
        y = 1.0 * x
        return np.sum(call(y)) + np.sum(y)

    with pytest.raises(gr.GradRulesError, match="wrote to"):
        gr.gradient(f)(np.full(3, float(start)))


def test_the_advice_names_the_parameter_that_holds_the_array():
    @gr.grad
    def step(state):
        state["u"] += 1
        return 0.0, lambda g: (None,)

    with pytest.raises(ArgumentError, match='mutates="state"'):
        gr.gradient(lambda x: step({"u": x}))(X)
