#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

/* Newton's method on E - e sin E = M. Started at pi, it converges for every 0 <= e < 1. */
static double anomaly(double M, double e) {
    double reduced = remainder(M, 2 * Py_MATH_PI);
    double E = copysign(Py_MATH_PI, reduced);
    for (int i = 0; i < 100; i++) {
        double step = (E - e * sin(E) - reduced) / (1 - e * cos(E));
        E -= step;
        if (!(fabs(step) > 1e-15 * fabs(E))) break;
    }
    return E + (M - reduced);
}

/* solve(M, e, out), on contiguous float64 buffers of one length. */
static PyObject *solve(PyObject *module, PyObject *args) {
    Py_buffer M, e, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &M, &e, &out)) return NULL;
    int same = M.len == out.len && e.len == out.len;
    for (size_t i = 0; same && i < out.len / sizeof(double); i++)
        ((double *)out.buf)[i] = anomaly(((double *)M.buf)[i], ((double *)e.buf)[i]);
    PyBuffer_Release(&M);
    PyBuffer_Release(&e);
    PyBuffer_Release(&out);
    if (!same) return PyErr_Format(PyExc_ValueError, "the buffers differ in length");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"solve", solve, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "orbits._kepler", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kepler(void) { return PyModuleDef_Init(&definition); }
