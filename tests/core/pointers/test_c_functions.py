"""ctypes, cffi and capsules in a replay."""

import ctypes
import errno
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import cffi
import numpy as np
import pytest
from compiled_code import (
    DOUBLE,
    build,
    by_pointer,
    c_function,
    c_kepler,
    cffi_api,
    cffi_function,
    orbit_gradient,
    replayed,
    with_keplers_rule,
)
from scipy import LowLevelCallable, special
from scipy.special import cython_special
from support import assert_close

import gradrules as gr

X = np.array([0.3, 0.7, 1.1])
KEPLER = "double kepler(double, double);"


@pytest.mark.parametrize(
    "make",
    [
        lambda _: c_kepler(),
        lambda _: cffi_function(KEPLER, "kepler"),
        lambda folder: cffi_api(KEPLER, folder).kepler,
    ],
    ids=["ctypes", "cffi-abi", "cffi-api"],
)
def test_a_loop_of_scalar_calls_is_one_run_of_kernels(make, tmp_path):
    kepler = with_keplers_rule(gr.primitive(make(tmp_path)))
    gradient = gr.gradient(lambda M, e: sum(np.cos(kepler(m, e)) for m in M))
    M = np.linspace(0.1, 3, 40)
    assert_close(by_pointer(gradient, (M / 2, 0.1), M, 0.3), orbit_gradient(M, 0.3))


def test_arguments_and_results_are_converted_as_ctypes_does():
    c = ctypes
    third = gr.primitive(c_function("third", c.c_float, [c.c_float]))
    types = [c.c_byte, c.c_ushort, c.c_int, c.c_bool, c.c_float]
    mixed = gr.primitive(c_function("mixed", DOUBLE, types))
    narrow = gr.primitive(c_function("narrow", c.c_int8, [c.c_int64]))
    positive = gr.nondifferentiable(c_function("positive", c.c_bool))

    def f(x, n):
        a = mixed(n[0], n[1], np.int16(-5), x[0], 2)
        return third(x[1]), third(n[0]), a, narrow(n[1]), positive(-x[0]), third(x.astype("f")[2])

    found = by_pointer(f, (X / 2, np.array([1, 2])), X, np.array([200, -1]))
    assert found[0] == np.float32(0.7) / np.float32(3)
    assert found[2:5] == (-56 + 65535 - 5 + 2, -1, False)


def test_an_integer_beyond_int64_is_still_right():
    doubled = gr.primitive(c_function("doubled", ctypes.c_uint64, [ctypes.c_uint64]))
    fast = gr.prepare(lambda n: doubled(n[0]) / 2, engine="native")
    assert [fast(np.array([n])) for n in (3, 2**62)] == [3, 2**62]


def test_cffi_still_refuses_an_integer_that_does_not_fit():
    declaration = "double mixed(signed char, unsigned short, int, _Bool, float);"
    mixed = gr.primitive(cffi_function(declaration, "mixed"))
    fast = gr.prepare(lambda n: mixed(n[0], n[1], 0, n[2], 0.5), engine="native")
    assert "by pointer" in fast.explain(np.array([1, 1, 1]))
    assert fast(np.array([-128, 65535, 1])) == 65407.5
    for bad in ([128, 0, 0], [0, -1, 0], [0, 0, 2]):
        with pytest.raises(OverflowError):
            fast(np.array(bad))


class Halved(DOUBLE):
    @classmethod
    def from_param(cls, value):
        return DOUBLE(value / 2)


def with_errcheck():
    function = c_function("failing")
    function.errcheck = lambda result, *_: result + 1
    return function


@pytest.mark.parametrize(
    ("make", "expected", "reason"),
    [
        (with_errcheck, 3, "it has an errcheck"),
        (lambda: c_function("failing", loader=ctypes.PyDLL), 2, "it uses Python's C API"),
        (lambda: c_function("failing", DOUBLE, [Halved]), 1, "its signature has a Halved"),
        (lambda: ctypes.CFUNCTYPE(DOUBLE, DOUBLE)(lambda x: -x), -2, "it calls back into Python"),
        (lambda: cffi.FFI().callback("double(double)", lambda x: -x), -2, "it calls back"),
    ],
)
def test_what_needs_python_stays_there_and_says_why(make, expected, reason):
    found, explanation = replayed(gr.primitive(make()), (1.0,), 2.0)
    assert found == expected
    assert f", since {reason}" in explanation and "\nby pointer" not in explanation


def test_errno_is_still_kept():
    failing = c_function("failing", loader=functools.partial(ctypes.CDLL, use_errno=True))
    fast = gr.prepare(gr.primitive(failing), engine="native")
    for x, expected in [(1.0, 0), (-1.0, errno.EDOM), (1.0, 0)]:
        fast(x)
        assert ctypes.get_errno() == expected


def test_a_replay_keeps_a_cffi_library_open(tmp_path):
    ffi = cffi.FFI()
    ffi.cdef(KEPLER)
    library = ffi.dlopen(build(tmp_path / "own.so"))
    fast = gr.prepare(gr.primitive(library.kepler), engine="native")
    expected = fast(1.0, 0.3)
    ffi.dlclose(library)
    gc.collect()
    assert fast(1.0, 0.3) == expected


def test_a_c_function_runs_without_the_gil():
    meet = gr.primitive(c_function("meet"))
    fast = gr.prepare(lambda wanted: meet(wanted), engine="native")
    for _ in range(2):  # the trace, and a replay
        fast(0.0)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fast, [4.0, 4.0])) == [1, 1]


def test_low_level_callables():
    factor = DOUBLE(3)
    scaled = c_function("scaled", DOUBLE, [DOUBLE, ctypes.c_void_p])
    packed = c_function("packed", DOUBLE, [ctypes.c_int, ctypes.POINTER(DOUBLE)])
    data = ctypes.cast(ctypes.pointer(factor), ctypes.c_void_p)
    triple = gr.primitive(lambda x: 3 * x, native=LowLevelCallable(scaled, data))
    gap = gr.primitive(lambda x, y: 2 * x - y, native=LowLevelCallable(packed))
    cython = LowLevelCallable.from_cython(cython_special, "j0")
    j0 = gr.primitive(lambda x: special.j0(x), native=cython)
    found = by_pointer(lambda x: j0(gap(triple(x), x[0])), (X / 2,), X)
    assert_close(found, special.j0(6 * X - X[0]))
