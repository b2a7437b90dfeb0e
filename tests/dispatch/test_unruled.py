"""Compiled code with no rule: the error names it, and the code in the error works."""

import ctypes
import functools
import importlib.util
import math
import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special
from scipy.linalg import blas
from support import assert_close, central_differences

import gradrules as gr

X = np.array([0.5, 1.0, 2.0])
C = """
double square(double x) { return x * x; }
double norm2(const double *x, int n) { double s = 0; while (n--) s += x[n] * x[n]; return s; }
int cube(const double *x, double *y, int n) { while (n--) y[n] = x[n] * x[n] * x[n]; return 0; }
"""
CYTHON = """
def cube(double x): return x * x * x
def product(double[::1] x): return x[0] * x[1]
def checked(x): raise ValueError("out of range")
cdef class Spring:
    def energy(self, double x): return x * x
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "k.so"]
    subprocess.run(command, input=C, text=True, check=True)
    return folder


@pytest.fixture(scope="module")
def with_ctypes(folder):
    lib, bare = (ctypes.CDLL(str(folder / "k.so")) for _ in range(2))
    real, array = ctypes.c_double, np.ctypeslib.ndpointer(float)
    lib.square.restype = lib.norm2.restype = bare.square.restype = bare.norm2.restype = real
    lib.square.argtypes, lib.norm2.argtypes = [real], [array, ctypes.c_int]
    lib.cube.argtypes = [array, array, ctypes.c_int]
    model = SimpleNamespace(lib=lib)
    return {"lib": lib, "bare": bare, "real": real, "ctypes": ctypes, "model": model}


@pytest.fixture(scope="module")
def with_cffi(folder):
    ffi = pytest.importorskip("cffi").FFI()
    ffi.cdef("double square(double); double norm2(const double *, int);")
    return {"ffi": ffi, "lib": ffi.dlopen(str(folder / "k.so"))}


@pytest.fixture(scope="module")
def with_numba():
    numba = pytest.importorskip("numba")

    @numba.guvectorize(["f8[:],f8[:]"], "(n)->(n)")
    def twice(x, out):
        for i in range(len(x)):
            out[i] = 2 * x[i]

    return {
        "product": numba.njit(lambda x: x[0] * x[1]),
        "typed": numba.njit("f8(f8)")(lambda x: x * x),
        "callback": numba.cfunc("f8(f8)")(lambda x: x * x),
        "each": numba.vectorize(["f8(f8)"])(lambda x: x * x),
        "twice": twice,
    }


@pytest.fixture(scope="module")
def with_cython(folder):
    pytest.importorskip("Cython")
    (folder / "springs.pyx").write_text(f"# distutils: extra_compile_args = -O0 -g0\n{CYTHON}")
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-i", "springs.pyx"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    spec = importlib.util.spec_from_file_location("springs", next(folder.glob("springs.*.so")))
    spec.loader.exec_module(springs := importlib.util.module_from_spec(spec))
    return {"springs": springs, "spring": springs.Spring()}


@pytest.fixture
def with_scipy():
    return {"blas": blas, "special": special}


def defined(source, names, path=None):
    """The model in `source`, which is a file of the user's if there is a path."""
    if path is not None:
        path.write_text(source)
    names = {"np": np, "__name__": "model", **names}
    exec(compile(source, str(path or "<typed>"), "exec"), names)
    return names["model_of"]


def pasted(source, message):
    """The source after doing what the message says."""
    code = textwrap.dedent("\n".join(re.findall(r"^    .*", message, re.MULTILINE))) + "\n"
    if above := re.search(r"above `(def \w+)`", message):
        return source.replace(above[1], code + above[1])
    new, old = re.search(r"use (\w+) in place of (.*):\n", message).groups()
    return code + (f"model_of = {new}" if old == "the lambda" else source.replace(old, new))


# The fixture, the name that the error must give, and the model's last lines.
CASES = [
    ("ctypes", "lib.square", "return lib.square(x[0]) * x[1]"),
    ("ctypes", "bare.square", "return bare.square(real(x[0])) * x[1]"),
    ("ctypes", "model.lib.norm2", "return model.lib.norm2(np.sin(x), 3)"),
    ("ctypes", "[lib][0].square", "return [lib][0].square(x[0])"),
    ("ctypes", "lib.square", "return sum([lib.square(\n        v\n    ) for v in x])"),
    ("ctypes", "square", "return sum(map(lib.square, x))"),
    ("ctypes", "lib.cube", "y = np.zeros(3); lib.cube(x, y, 3); return y.sum()"),
    ("ctypes", "lib.cube", "y = np.zeros(3); status = lib.cube(x, y, 3); return y.sum()"),
    ("ctypes", "bare.norm2", "return bare.norm2(x.ctypes.data_as(ctypes.c_void_p), 3)"),
    ("ctypes", "bare.norm2", "return bare.norm2(np.ctypeslib.as_ctypes(x), 3)"),
    ("ctypes", "bare.norm2", "return bare.norm2((real * 3)(*x), 3)"),
    ("cffi", "lib.square", "return lib.square(x[0])"),
    ("cffi", "lib.norm2", "return lib.norm2(ffi.from_buffer('double[]', x), 3)"),
    ("numba", "product", "return product(x * x)"),
    ("numba", "product", "return product(x=x * x)"),
    ("numba", "product", "return product(np.array([x[0], x[1]]))"),
    ("numba", "typed", "return typed(x[0])"),
    ("numba", "callback.ctypes", "return callback.ctypes(x[0])"),
    ("numba", "each", "return each(x).sum()"),
    ("numba", "twice", "return twice(x) @ x"),
    ("cython", "springs.cube", "return springs.cube(x[0])"),
    ("cython", "springs.product", "return springs.product(x)"),
    ("cython", "spring.energy", "return spring.energy(x[0])"),
    ("scipy", "blas.dnrm2", "return blas.dnrm2(x)"),
    ("scipy", "blas.drotg", "return blas.drotg(x[0], x[1])[0]"),
    ("scipy", "special.modfresnelp", "return special.modfresnelp(x)[0].real.sum()"),
]


@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub], ids=["plain", "overdub"])
@pytest.mark.parametrize(("kind", "name", "body"), CASES)
def test_the_code_in_the_error_works(request, tmp_path, wrap, kind, name, body):
    names, source = request.getfixturevalue(f"with_{kind}"), f"def model_of(x):\n    {body}\n"
    model = defined(source, names, tmp_path / "model.py")
    for backend in (gr.Reverse(), gr.Forward()):
        with pytest.raises(gr.GradRulesError) as caught:
            gr.gradient(wrap(model), backend=backend)(X)
        message = str(caught.value)
        assert isinstance(caught.value, TypeError) and message.endswith("at model.py:2")
        assert f"{name} has no derivative rule" in message or "map(" in body
    mended = defined(pasted(source, message), names, tmp_path / "mended.py")
    assert_close(gr.gradient(wrap(mended))(X), central_differences(model, X), 1e-7)


@pytest.mark.parametrize(
    ("source", "has_file"),
    [
        ("model_of = lambda x: bare.square(real(x[0])) * x[1]", True),
        ("model_of = lambda x: model.lib.square(x[0]) * x[1]", False),
        ("def model_of(x):\n y = np.zeros(3)\n lib.cube(x, y, 3)\n return y.sum()", False),
    ],
)
def test_in_a_lambda_and_with_no_source(with_ctypes, tmp_path, source, has_file):
    model = defined(source, with_ctypes, tmp_path / "model.py" if has_file else None)
    with pytest.raises(gr.EscapeError, match=r"\.(square|cube) has no derivative rule") as caught:
        gr.prepare(gr.gradient(model))(X)
    mended = defined(pasted(source, str(caught.value)), with_ctypes)
    assert_close(gr.prepare(gr.gradient(mended))(X), central_differences(model, X), 1e-7)


@pytest.mark.parametrize("wrap", [lambda f: f, gr.overdub], ids=["plain", "overdub"])
def test_a_compiled_function_that_is_given_to_an_operator(with_ctypes, wrap):
    lib = with_ctypes["lib"]
    with pytest.raises(gr.EscapeError, match=r"(?s)^lib.square has no.*return lib.square\("):
        gr.gradient(wrap(lib.square))(1.0)


def test_a_call_that_goes_past_its_rule(folder):
    square = ctypes.CDLL(str(folder / "k.so")).square
    square.restype, square.argtypes = ctypes.c_double, [ctypes.c_double]
    gr.scalar_rule(of=gr.primitive(square))(lambda y, x: 2 * x)
    with pytest.raises(gr.EscapeError, match=r"past its rule. Call gr.primitive\(square\)"):
        gr.gradient(lambda x: square(x))(3.0)
    assert gr.gradient(lambda x: gr.primitive(square)(x))(3.0) == 6


def test_a_compiled_primitive_with_no_rule(folder):
    square = ctypes.CDLL(str(folder / "k.so")).square
    square.restype, square.argtypes = ctypes.c_double, [ctypes.c_double]
    source, names = "model_of = lambda x: wrapped(x)", {"wrapped": gr.primitive(square)}
    with pytest.raises(gr.NoRuleError, match="primitive with no rule") as caught:
        gr.gradient(defined(source, names))(3.0)
    assert_close(gr.gradient(defined(pasted(source, str(caught.value)), names))(3.0), 6, 1e-8)


def test_other_errors_are_left_alone(with_ctypes, with_cython):
    lib, springs = with_ctypes["lib"], with_cython["springs"]
    cached, empty = functools.cache(lambda x: x), type("Empty", (), {})
    others = [
        (ctypes.ArgumentError, "argument 1", lambda x: x * lib.square("text")),
        (ctypes.ArgumentError, "argument 1", lambda x: lib.norm2(x.shape, len(x))),
        (ValueError, "^out of range$", lambda x: springs.checked(x)),
        (TypeError, "^.*takes 0 positional", lambda x: [lambda: 0][0](x)),
        (gr.EscapeError, "^converting.*overdub", lambda x: math.sin(x[0])),
        (gr.EscapeError, "^converting.*overdub", lambda x: [math.sin][0](x[0])),
        (gr.EscapeError, "^converting.*overdub", lambda x: lib.square(float(x[0]))),
        (gr.EscapeError, "as a key", lambda x: cached(x[0])),
        (TypeError, "takes no arguments", lambda x: empty(x)),
        (gr.EscapeError, "did not arrive", lambda x: gr.primitive(lambda _: lib.square(x[0]))(1)),
    ]
    for kind, words, f in others:
        with pytest.raises(kind, match=words) as caught:
            gr.gradient(f)(X)
        assert "finite_difference_rule()" not in str(caught.value)
