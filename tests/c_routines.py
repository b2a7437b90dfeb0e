"""Array routines in C, which ignore strides and NumPy's read-only flag."""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np
from support import assert_close, central_differences

import gradrules as gr

SOURCE = """
void cube(const double *x, double *y, int n) { while (n--) y[n] = x[n] * x[n] * x[n]; }
void axpy(double a, const double *x, double *y, int n) { while (n--) y[n] += a * x[n]; }
void ramp(const double *x, double *y, int n) { while (n--) y[n] = (n + 1) * x[n]; }
"""
X = np.array([0.3, 0.7, 1.1])


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/routines.so"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        lib = ctypes.CDLL(f"{folder}/routines.so")
    array = np.ctypeslib.ndpointer(np.float64)
    lib.cube.argtypes = lib.ramp.argtypes = [array, array, ctypes.c_int]
    lib.axpy.argtypes, lib.axpy.restype = [ctypes.c_double, array, array, ctypes.c_int], None
    return lib


def ways(f):
    """The gradient of `f` in both modes, eager and replayed by both engines."""
    for backend in (gr.Reverse(), gr.Forward()):
        gradient = gr.gradient(f, backend=backend)
        yield gradient
        for engine in ("native", "numpy"):
            yield _replayed(gr.prepare(gradient, engine=engine))


def _replayed(prepared):
    def call(x):
        prepared(x + 0.1)
        return prepared(x)

    return call


def check_every_way(f, x=X, reference=None):
    expected = central_differences(reference or f, x)
    for gradient in ways(f):
        assert_close(gradient(x), expected, 1e-8, noise=1e-9)


def check_second_order(f, reference, x=X):
    expected = gr.hessian(reference)(x)
    for outer in (gr.Reverse(), gr.Forward()):
        for inner in (gr.Reverse(), gr.Forward()):
            hessian = gr.jacobian(gr.gradient(f, backend=inner), backend=outer)
            assert_close(hessian(x), expected, 1e-10, noise=1e-12)
            assert_close(_replayed(gr.prepare(hessian))(x), expected, 1e-10, noise=1e-12)
