"""Calls by pointer among the other kernels."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled_code import by_pointer, c_function, c_kepler, replayed, with_keplers_rule
from scipy import special
from support import assert_close

import gradrules as gr
from gradrules.dispatch.unwrapping import underlying
from gradrules.program.engines.native import toolchain

X = np.array([0.3, 0.7, 1.1])
kepler = with_keplers_rule(gr.primitive(c_kepler()))


def orbit(M):
    return sum(np.cos(kepler(m, 0.3)) for m in M)


def real_ufuncs():
    names = [name for name in special.__all__ if "_rad1" not in name]  # SciPy 1.13 crashes in them
    found = {underlying(getattr(special, name)) for name in names}
    ufuncs = [u for u in found if type(u) is np.ufunc and u.signature is None]
    loops = {u: [t for t in u.types if set(t) <= set("dlq->") and t[-1] == "d"] for u in ufuncs}
    return sorted([(u, t[0]) for u, t in loops.items() if t], key=lambda pair: pair[0].__name__)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_every_real_ufunc_of_scipy_special():
    ufuncs = real_ufuncs()
    assert len(ufuncs) > 180

    def f(x, n):
        calls = [u(*[x if code == "d" else n for code in loop[: u.nin]]) for u, loop in ufuncs]
        return tuple(part for y in calls for part in (y if type(y) is tuple else [y]))

    x, n = np.array([0.25, 0.5, 2.0]), np.array([1, 2, 3])
    fast = gr.prepare(f, engine="native")
    fast(x / 2, n + 1)
    for found, expected in zip(fast(x, n), f(x, n), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert "Python calls: none" in fast.explain(x, n)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: special.jv(x[:, :1], x[0]) * special.gammaln(x.T[::-1]).T,
        lambda x: (special.erf(x[1]) + special.erf(x[1, 2]), special.erf(x[:1, :1])),
        lambda x: special.eval_legendre(3, x) + special.jv(np.full((2, 1), 2.0), x),
        lambda x: special.xlogy(x > 1, x) + special.gamma(np.sum(x > 1)),
        lambda x: special.expit(x.astype("f") * 2),
        lambda x: special.betainc(2.0, x[0, 0], np.broadcast_to(x[0, 0] / 9, (4,))),
        lambda x: (*np.modf(x), *special.sici(x[0, 1]), special.airy(x)[2], np.ldexp(x, 2)),
        lambda x: (np.nextafter(x, 0), np.gcd(np.sum(x > 0, 0), 4), np.signbit(1 - x)),
    ],
)
def test_layouts_dtypes_and_several_outputs(f):
    x = np.arange(1.0, 7).reshape(2, 3) / 3
    by_pointer(f, (x / 2,), x)


def test_a_result_may_be_written_to_and_its_argument_too():
    def f(x):
        a = x * 2
        b, c = special.sici(a)
        a[0], b[1] = b[1], a[1]
        d = special.erf(b)
        b[0] += special.erf(a)[0]
        return a, b, c, d, special.sici(x * 2)[0]

    x = np.linspace(0.1, 1, 9)
    for found, expected in zip(by_pointer(f, (x / 2,), x), f(x), strict=True):
        assert_close(found, expected)


def test_derivatives_of_special_functions():
    f = gr.gradient(lambda x: np.sum(special.gammaln(x) + special.j0(x) + special.airy(x)[0]))
    expected = special.digamma(X) - special.j1(X) + special.airy(X)[1]
    assert_close(by_pointer(f, (X / 2,), X), expected)


@pytest.mark.parametrize("size", [3, 5000])
def test_an_error_in_a_loop_is_raised_before_the_next_primitive(size):
    fold, last = gr.primitive(c_function("fold")), c_function("last", argtypes=[])
    fast = gr.prepare(lambda x: fold(special.loggamma(x)[0]), engine="native")
    before = fast(np.full(size, 3.0))
    with special.errstate(singular="raise"), pytest.raises(special.SpecialFunctionError):
        fast(np.zeros(size))
    assert last() == before


def test_a_loop_is_not_blamed_for_an_earlier_overflow():
    fast = gr.prepare(lambda x: special.erf(np.minimum(np.exp(x), 1)), engine="native")
    fast(X)
    with special.errstate(all="raise"):
        assert_close(fast(1000 + X), np.full(3, special.erf(1)))


def test_primitives_are_called_in_order_and_none_is_dropped_or_merged():
    c_fold = c_function("fold")
    fold, reset = gr.primitive(c_fold), gr.primitive(c_function("reset", None, []))
    fold_each = gr.primitive(lambda x: np.vectorize(c_fold, "d")(x), native=c_fold)

    def f(x):
        reset()
        fold(1.0)
        a, b = fold_each(x), fold(x[0, 0]) + fold(x[0, 0])
        return a + fold_each(x), b, fold_each(np.full(2, 1.0)), fold(0.0)

    x = np.arange(6.0).reshape(2, 3)
    for found, expected in zip(by_pointer(f, (x / 2,), x), f(x), strict=True):
        assert_close(found, expected)


def test_no_call_is_made_past_a_guard_that_misses():
    fold, last = gr.primitive(c_function("fold")), c_function("last", argtypes=[])
    fast = gr.prepare(lambda x: fold(x[0]) if np.all(np.sin(x) > 0) else x[0], engine="native")
    before = fast(X)
    assert (fast(-X), last()) == (-X[0], before)


def test_the_c_holds_no_address(monkeypatch):
    sources, load = [], toolchain.load
    monkeypatch.setattr(toolchain, "load", lambda c, *how: sources.append(c) or load(c, *how))
    for name in ("j0", "j1"):
        f = gr.primitive(c_function(name, path="libm.so.6"))
        bessel = getattr(special, name)
        found = gr.prepare(lambda x, f=f, g=bessel: f(x) + g(x), engine="native")(1.0)
        assert_close(found, 2 * bessel(1.0))
    assert sources[:2] == sources[2:]


def test_pickles_and_threads():
    fast = gr.prepare(orbit, engine="native")
    fast(X)
    fast = pickle.loads(pickle.dumps(fast))
    points = [X + k / 50 for k in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, points)), list(map(orbit, points)))
    assert "by pointer: kepler (3x)" in fast.explain(X)


def test_other_dtypes_stay_in_python():
    explanation = replayed(lambda x: np.exp(x), (X.astype("g"),), X.astype("g") / 2)[1]
    assert "Python calls: np.exp" in explanation


def test_a_complex_ufunc_goes_by_pointer():
    assert "by pointer: erf" in replayed(lambda z: special.erf(z), (X + 1j,), X - 1j)[1]
