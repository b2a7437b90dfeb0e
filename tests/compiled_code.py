"""A small C library, for the tests of calls by pointer."""

import ctypes
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import cffi
import numpy as np

import gradrules as gr

SOURCE = """
#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <unistd.h>
double kepler(double M, double e) {
    double E = M;
    for (int i = 0; i < 8; i++) E -= (E - e * sin(E) - M) / (1 - e * cos(E));
    return E;
}
float third(float x) { return x / 3; }
double mixed(signed char a, unsigned short b, int c, _Bool d, float e) { return a + b + c + d * e; }
int8_t narrow(int64_t n) { return (int8_t)n; }
uint64_t doubled(uint64_t n) { return 2 * n; }
_Bool positive(double x) { return x > 0; }
double failing(double x) { errno = x < 0 ? EDOM : 0; return x; }
double scaled(double x, void *factor) { return x * *(double *)factor; }
double packed(int n, double *x) { return n * x[0] - x[1]; }
double t1(double x) { return x; }
double fit_calls(double x) { return x; }

static double state;
void reset(void) { state = 0; }
double last(void) { return state; }
double fold(double x) { return state = state / 2 + x; }

static int arrived;
double meet(double wanted) {  /* 1 if so many calls have begun within five seconds */
    __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
    for (int i = 0; i < 5000; i++, usleep(1000))
        if (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) >= wanted) return 1;
    return 0;
}
"""
DOUBLE = ctypes.c_double


def build(path, source=SOURCE):
    command = ["cc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", path, "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    path = build(Path(folder.name, "libsample.so"))
    return folder, path, ctypes.CDLL(path)  # which keeps it loaded for cffi too


def library_path():
    return _built()[1]


def c_function(name, restype=DOUBLE, argtypes=(DOUBLE,), loader=ctypes.CDLL, path=None):
    """A new ctypes function each time, so that no test sees another's rules."""
    function = loader(path or library_path())[name]
    function.restype, function.argtypes = restype, argtypes
    return function


def c_kepler():
    return c_function("kepler", DOUBLE, [DOUBLE, DOUBLE])


def cffi_function(declaration, name):
    ffi = cffi.FFI()
    ffi.cdef(declaration)
    return getattr(ffi.dlopen(library_path()), name)


def cffi_api(declarations, folder):
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    ffi.set_source("_sample", SOURCE, extra_compile_args=["-O0"])
    spec = importlib.util.spec_from_file_location("_sample", ffi.compile(str(folder)))
    return importlib.util.module_from_spec(spec).lib


def with_keplers_rule(kepler):
    @gr.scalar_rule(of=kepler)
    def partials(E, M, e):
        slope = 1 / (1 - e * np.cos(E))
        return slope, slope * np.sin(E)

    return kepler


def orbit_gradient(M, e):
    """That of `sum(cos(kepler(M, e)))` in M, by fixed-point iteration and algebra."""
    E = M
    for _ in range(100):
        E = M + e * np.sin(E)
    return -np.sin(E) / (1 - e * np.cos(E))


def replayed(f, traced_at, *args):
    """The native engine's result, which must be the NumPy engine's, and its explanation."""
    native, plain = gr.prepare(f, engine="native"), gr.prepare(f, engine="numpy")
    native(*traced_at), plain(*traced_at)
    found, expected = native(*args), plain(*args)
    for a, b in zip(*[x if type(x) is tuple else (x,) for x in (found, expected)], strict=True):
        assert type(a) is type(b)
        np.testing.assert_allclose(a, b, rtol=1e-13, strict=True)
    return found, native.explain(*args)


def by_pointer(f, traced_at, *args):
    found, explanation = replayed(f, traced_at, *args)
    assert "\nby pointer: " in explanation and "Python calls: none" in explanation, explanation
    return found
