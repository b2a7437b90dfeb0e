"""`primitive(f, native=pointer)`."""

import ctypes

import cffi
import cloudpickle
import numpy as np
import pytest
from compiled_code import (
    DOUBLE,
    by_pointer,
    c_function,
    c_kepler,
    orbit_gradient,
    replayed,
    with_keplers_rule,
)
from scipy import LowLevelCallable, special
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])


def iterated_kepler():
    calls = []

    @gr.primitive(native=c_kepler())
    def kepler(M, e=0.3):
        calls.append(1)
        E = M
        for _ in range(100):
            E = M + e * np.sin(E)
        return E

    return with_keplers_rule(kepler), calls


def test_a_replay_calls_the_pointer_for_each_element():
    kepler, calls = iterated_kepler()
    gradient = gr.prepare(gr.gradient(lambda M: np.sum(np.cos(kepler(M)))), engine="native")
    gradient(X / 2)
    calls.clear()
    assert_close(gradient(X), orbit_gradient(X, 0.3))
    assert not calls


def test_broadcasting_keywords_and_scalars():
    kepler, _ = iterated_kepler()
    by_pointer(lambda x: (kepler(e=x[:, None] / 4, M=x), kepler(x[0])), (X / 2,), X)


def test_a_ufunc_with_two_outputs():
    both = gr.primitive(lambda x: special.sici(x), native=special.sici)
    assert_close(by_pointer(both, (X / 2,), X), special.sici(X))


@pytest.mark.parametrize(
    ("f", "difference"),
    [
        (lambda x: x * 1.0001, "different values"),
        (lambda x: np.sum(x), "one element for each"),
        (lambda x: (x, x), "different kinds of result"),
        (lambda x: x > 0, "only one of them returns floats"),
    ],
)
def test_a_pointer_that_disagrees_is_told_and_not_used(f, difference):
    fast = gr.prepare(gr.primitive(f, native=c_function("t1")), engine="native")
    with pytest.warns(gr.DerivativeWarning, match=f"test_pointer_calls.py.*{difference}"):
        fast(X / 2)
        assert_close(fast(X), f(X))
        assert "since its compiled form disagrees" in fast.explain(X)


def test_rounding_at_a_root_is_no_disagreement_but_a_tiny_factor_is():
    sine = c_function("sin", path="libm.so.6")
    by_pointer(gr.primitive(lambda x: np.sin(np.pi - x), native=sine), (np.pi,), 1.0)
    with pytest.warns(gr.DerivativeWarning, match="different values"):
        gr.prepare(gr.primitive(lambda x: np.sin(2 * x), native=sine))(1e-30)


def test_empty_arrays_and_narrow_integers_stay_in_python():
    same = gr.primitive(lambda x: x * 1.0, native=c_function("t1"))
    for x in (np.zeros((0, 2)), np.arange(3, dtype=np.int32)):
        assert "since kernels hold only" in replayed(same, (x,), x)[1]


def test_one_disagreement_rules_out_the_earlier_calls_too():
    size = gr.primitive(lambda x: abs(x), native=c_function("t1"))
    fast = gr.prepare(lambda x: size(x[0]) + size(x[1]), engine="native")
    with pytest.warns(gr.DerivativeWarning):
        assert [fast(np.array([sign, -sign])) for sign in (1.0, -1.0)] == [2, 2]


def test_a_float_is_not_cut_to_an_integer():
    narrow = c_function("narrow", ctypes.c_int8, [ctypes.c_int64])
    found, explanation = replayed(gr.primitive(lambda x: x * 1, native=narrow), (1.0,), 2.5)
    assert found == 2.5 and "a float where it takes an integer" in explanation


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: np.sinc, "no compiled function"),
        (lambda: 0x1000, "no compiled function"),
        (lambda: ctypes.CFUNCTYPE(DOUBLE, DOUBLE)(), "null pointer"),
        (lambda: cffi.FFI().cast("double(*)(double)", 0), "null pointer"),
        (lambda: cffi.FFI().new("double *"), "no function type"),
        (lambda: c_function("t1", DOUBLE, None), "argtypes are not set"),
        (lambda: c_function("t1", None), "returns nothing"),
        (lambda: c_function("t1", DOUBLE, [ctypes.POINTER(DOUBLE)]), "LP_c_double"),
        (lambda: LowLevelCallable(c_function("t1"), signature="double (char *)"), r"char \*"),
        (c_kepler, "takes 2 arguments"),
        (lambda: special.jv, "takes 2 arguments"),
        (lambda: np.matmul, "generalised ufunc"),
    ],
)
def test_a_bad_pointer_is_refused_at_the_declaration(make, reason):
    with pytest.raises(gr.SignatureError, match=reason):
        gr.primitive(lambda x: x, native=make())


def test_a_pickle_leaves_the_pointer_behind():
    same = gr.primitive(lambda x: x * 1, native=c_function("t1"))
    assert_close(cloudpickle.loads(cloudpickle.dumps(gr.prepare(same)))(X), X)
