import re
import subprocess

import compiled_code as c
import numpy as np
import pytest
from scipy import special

import gradrules as gr
from gradrules.core.containers import flatten

STRICT = "cc -std=c99 -Wall -Wextra -pedantic -Werror".split()
TYPES = {"double": "f8", "float": "f4", "int64_t": "i8", "unsigned char": "?"}
X = np.array([0.3, -1.2, 2.0, 0.7])


def build(f, args, folder, level="-O2", libraries=()):
    """A C program on the export, written from its header alone, as a function of arrays."""
    source, header = gr.export_c(f, *args, name="model", directory=folder)
    rows = re.findall(r"\*   ((?:in|out)\d+): ([\w ]+)(.*)", header.read_text())
    rows = [(name, kind, tuple(map(int, re.findall(r"\d+", shape)))) for name, kind, shape in rows]
    lines = ['#include <stdio.h>\n#include <string.h>\n#include "model.h"', "int main(void) {"]
    lines += [f"static {kind} {name}[{int(np.prod(shape))}];" for name, kind, shape in rows]
    lines += ["static double work[MODEL_WORKSPACE_BYTES / 8];", "memset(work, 255, sizeof work);"]
    inputs = [name for name, *_ in rows if name.startswith("in")]
    lines += [f"if (!fread({name}, sizeof {name}, 1, stdin)) return 9;" for name in inputs]
    lines += [f"int status = model({', '.join(name for name, *_ in rows)}, work);"]
    outputs = rows[len(inputs) :]
    lines += [f"fwrite({name}, sizeof {name}, 1, stdout);" for name, *_ in outputs]
    (folder / "main.c").write_text("\n".join([*lines, "return status;", "}\n"]))
    command = [*STRICT, level, "main.c", source.name, "-o", "main", *libraries, "-lm"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    record = np.dtype([(name, TYPES[kind], shape) for name, kind, shape in outputs])

    def run(*values):
        data = b"".join(np.asarray(leaf).tobytes() for leaf in flatten(values)[0])
        done = subprocess.run([folder / "main"], input=data, capture_output=True)
        return done.returncode, list(np.frombuffer(done.stdout, record)[0])

    return run


def loss(p, data):
    h = np.tanh(data @ p["w"] + p["b"])
    return np.logaddexp(0, h).sum() + np.max(h) + np.sum(np.roll(h, 1, 0)[1:] * h[:-1] ** 3)


@pytest.mark.parametrize("wrap", [lambda f: f, gr.prepare], ids=["plain", "prepared"])
def test_c_agrees_with_python_at_other_inputs(wrap, tmp_path):
    rng = np.random.default_rng(0)
    f = gr.value_and_gradient(loss)
    points = [({"w": rng.normal(size=(3, 2)), "b": b}, rng.normal(size=(5, 3))) for b in (0.1, 0.4)]
    status, found = build(wrap(f), points[0], tmp_path)(*points[1])
    assert status == 0
    for a, b in zip(found, flatten(f(*points[1]))[0], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)


def test_a_long_trace_is_a_table(tmp_path):
    def orbit(x):
        a, b = x[0], x[1]
        for _ in iter(range(500)):  # which is unrolled
            a, b = a + 0.01 * np.sin(b), b - 0.01 * a
        return a * b

    f = gr.gradient(orbit)
    np.testing.assert_allclose(build(f, (X,), tmp_path, "-O0")(X / 2)[1][0], f(X / 2), rtol=1e-11)
    assert (tmp_path / "model.c").read_text().count(";") < 3000


def test_a_failed_guard_is_a_return_code(tmp_path):
    f = gr.gradient(lambda x: x @ x if x[0] > 0 else np.linalg.det(x.reshape(2, 2)))
    run = build(f, (X,), tmp_path)  # the second arm has no C
    assert run(-X)[0] == 1
    status, (gradient,) = run(2 * X)
    assert (status, gradient.tolist()) == (0, (4 * X).tolist())


def test_a_bad_index_is_a_return_code(tmp_path):
    run = build(gr.gradient(lambda x, i: x[i].sum()), (X, np.array([0, 1])), tmp_path)
    assert run(X, np.array([-1, 3]))[1][0].tolist() == [0, 0, 0, 2]
    assert [run(X, np.array([0, i]))[0] for i in (4, -5, 1 << 40)] == [1, 1, 1]


ODD = np.array([np.nan, -np.inf, -0.0, 5e-324, 0.1, 1.0, 1e308, 0.0])


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda x: (x * ODD, ODD, 3, x, x * ODD), (np.ones(8),)),
        (lambda x, unused: (x, 2.5), (X, 1.0)),
        (lambda x: (x * np.float32(0.1), x > 0, x[::-1], x[1]), (X.astype("f4"),)),
        (lambda i: (np.maximum(i, -(2**63) + 1), i == i, i.sum()), (np.arange(3),)),
        (lambda a: (a.T, a.ravel("K")), (X.reshape(2, 2),)),
    ],
)
def test_constants_dtypes_and_views_are_exact(f, args, tmp_path):
    status, found = build(f, args, tmp_path)(*args)
    assert status == 0
    assert [a.tobytes() for a in found] == [np.asarray(b).tobytes() for b in f(*args)]


def test_what_needs_python_is_refused_by_name(tmp_path):
    @gr.primitive
    def solver(x):
        return x

    with pytest.raises(gr.GradRulesError, match=r"solver.*np\.linalg\.det"):
        gr.export_c(lambda a: np.linalg.det(solver(a)), np.eye(3), name="f", directory=tmp_path)
    with pytest.raises(gr.GradRulesError, match="complex128"):
        gr.export_c(lambda z: z, 1j, name="f", directory=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["", "2x", "a b", "a/b", "f\n", "é", "int", "sinf", "y0", "main", "_f", "puts", None]
)
def test_bad_names_are_refused(name, tmp_path):
    with pytest.raises(gr.GradRulesError, match="name="):
        gr.export_c(np.sin, X, name=name, directory=tmp_path)


def test_no_text_of_the_users_reaches_the_code(tmp_path):
    def zebra(p, label):
        return {"zebra */": p["zebra"] * 2, "note": label}

    for path in gr.export_c(zebra, {"zebra": X}, "zebra", name="f", directory=tmp_path / "zebra"):
        assert "zebra" not in path.read_text()


def test_a_prepared_functions_passes_apply(tmp_path):
    def to_cosine(program):
        return gr.trace(np.cos, X)

    found = build(gr.prepare(np.sin, passes=[to_cosine]), (X,), tmp_path)(X)[1][0]
    np.testing.assert_allclose(found, np.cos(X), rtol=1e-15)


@pytest.mark.parametrize(
    "make", [c.c_kepler, lambda: c.cffi_function("double kepler(double, double);", "kepler")]
)
def test_a_c_function_is_declared_and_linked(make, tmp_path):
    kepler = c.with_keplers_rule(gr.primitive(make()))
    f = gr.gradient(lambda x: sum(np.cos(kepler(m, 0.3)) for m in x))
    status, (found,) = build(f, (X,), tmp_path, libraries=[c.library_path()])(X / 2)
    assert status == 0
    np.testing.assert_allclose(found, c.orbit_gradient(X / 2, 0.3), rtol=1e-12)
    for name in ("model.c", "model.h"):
        assert "extern double kepler(double, double);" in (tmp_path / name).read_text()


def test_native_functions_of_the_c_library_over_arrays(tmp_path):
    erf = gr.primitive(lambda x: special.erf(x), native=c.c_function("erf", path="libm.so.6"))
    sin = c.c_function("sin", path="libm.so.6")
    del sin.__name__
    sin = gr.primitive(lambda x: np.sin(x), native=sin)
    found = build(lambda x: erf(sin(x)), (X,), tmp_path)(X / 2)[1][0]
    np.testing.assert_allclose(found, special.erf(np.sin(X / 2)), rtol=1e-14)


def test_a_function_of_cffis_api_mode_must_have_its_real_types(tmp_path):
    library = c.cffi_api("double kepler(double, double); double third(double);", tmp_path)
    kepler = gr.primitive(library.kepler)
    run = build(kepler, (1.0, 0.1), tmp_path, libraries=[c.library_path()])
    assert run(2.0, 0.3) == (0, [pytest.approx(kepler(2.0, 0.3), rel=1e-14)])
    with pytest.raises(gr.GradRulesError, match="types in cdef"):
        gr.export_c(gr.primitive(library.third), 1.0, name="fit", directory=tmp_path)


def renamed(name):
    function = c.c_function("failing")
    function.__name__ = name
    return function


def test_only_the_true_symbol_is_called(tmp_path):
    source, _ = gr.export_c(gr.primitive(renamed("third")), 1.0, name="fit", directory=tmp_path)
    assert "failing(" in source.read_text() and "third" not in source.read_text()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: renamed("f(x); int y"), "not a C identifier"),
        (lambda: c.c_function("t1"), "uses the name t1"),
        (lambda: c.c_function("fit_calls"), "uses the name fit_calls"),
        (lambda: special.erf, "inner loop has no symbol"),
    ],
)
def test_what_has_no_usable_symbol_is_refused(make, reason, tmp_path):
    with pytest.raises(gr.GradRulesError, match=reason):
        gr.export_c(gr.primitive(make()), 1.0, name="fit", directory=tmp_path)


@pytest.mark.parametrize(("name", "reason"), [("failing", "another function"), ("erf", "reserved")])
def test_two_functions_of_one_name_are_refused(name, reason, tmp_path):
    path = c.build(tmp_path / "other.so", f"double {name}(double x) {{ return -x; }}")
    f, g = gr.primitive(c.c_function("failing")), gr.primitive(c.c_function(name, path=path))
    with pytest.raises(gr.GradRulesError, match=reason):
        gr.export_c(lambda x: g(f(x)), 1.0, name="fit", directory=tmp_path)


def test_both_arms_and_any_number_of_turns(tmp_path):
    def g(x):
        y = x * 1
        while y @ y < 30:
            for i in range(1, 4):
                y[i] += np.sin(y[i - 1]) ** 2 / 9 if y[i] > 0 else np.cos(y[0]) / 3
        return y[1] * y[2] if x[3] > 0 else np.sum(y)

    slope = gr.value_and_gradient(g)
    run = build(slope, (X,), tmp_path)
    for x in (X, -X, X / 2):
        status, found = run(x)
        assert status == 0
        for a, b in zip(found, slope(x), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-11)
