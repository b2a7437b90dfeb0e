"""Libraries: what is followed, what just runs, and what is refused."""

import contextlib
import ctypes
import json
import math
import os
import statistics
import struct

import numpy as np
import pytest
from overdubbing.checks import X, check_like_plain
from scipy import integrate, ndimage, optimize, signal, sparse, spatial, stats

import gradrules as gr

POINTS = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1.2]])
Polynomial = np.polynomial.Polynomial

FOLLOWED = [
    optimize.rosen,
    lambda x: (Polynomial(x) * Polynomial([1, 2])).deriv()(0.3),
    lambda x: np.polynomial.chebyshev.chebval(x, x).sum(),
    lambda x: np.polynomial.Legendre([1, 2, 3])(x).sum(),
    lambda x: np.poly1d(x)(2.0),
    lambda x: np.sum(np.r_[np.diag(x), np.outer(x, x)][:, 0] ** 2),
    lambda x: np.r_["0,2", x, 2 * x][1] @ np.c_[x, x**2][:, 1] + np.r_[x[0], 1:3, x].prod(),
    lambda x: stats.zscore(x)[0] + stats.gmean(x),
    lambda x: signal.detrend(x, type="constant")[0],
    lambda x: np.array(x, copy=np._CopyMode.IF_NEEDED) @ x,
    lambda x: np.concatenate([v[..., None] for v in x**2]).sum() + x[0][()] * x[1][None][0],
    lambda x: statistics.mean(x) * statistics.stdev(v * v for v in x),
    lambda x: sum(i * v for (i,), v in np.ndenumerate(x)),
    lambda x: np.apply_along_axis(lambda v: np.add(v, x, out=np.zeros(3)), 1, np.outer(x, x)).sum(),
    lambda x: np.apply_along_axis(lambda v: math.sin(v @ x), 1, np.eye(3)).sum(),
    lambda x: x[0] * (2 if hasattr(float(x[0]), "shape") else 3) + 0 * len(json.dumps(x.tolist())),
    lambda x: np.rec.fromarrays([x, x * x], names="a,b").b.sum(),
    # These return no floats.
    lambda x: 0.0 if sparse.issparse(x) else x @ x,
    lambda x: x[spatial.KDTree(x[:, None]).query([0.0])[1]] ** 2,
    lambda x: x[spatial.cKDTree(POINTS).query(x[:2])[1] - 1] ** 2,
    lambda x: x[spatial.Delaunay(POINTS * x[0]).simplices.min()] ** 2,
    lambda x: np.outer(x, x)[optimize.linear_sum_assignment(np.outer(x, x))].sum(),
    lambda x: x[signal.find_peaks(x)[0]].sum() ** 2,
]


@pytest.mark.parametrize("case", range(len(FOLLOWED)))
def test_like_the_plain_call(case):
    check_like_plain(FOLLOWED[case])


def in_a_tree(x):
    return spatial.KDTree(x[:, None])


class Metres(float):
    pass


class Phasor(complex):
    pass


class Reading(float):
    def __new__(cls, value, error=0.0):
        self = super().__new__(cls, value)
        self.error = error
        return self


def test_a_subclass_of_float_may_have_tracked_attributes():
    check_like_plain(lambda x: Reading(Reading(2.0, x[1])) * Reading(1.0, x[0]).error * Metres(3))


REFUSED = {
    "Metres is a subclass of float": lambda x: Metres(x[0]),
    "Reading is a subclass of float": lambda x: Reading(x[0]),
    "Phasor is a subclass of complex": lambda x: Phasor(1, x[0]).imag,
    "bracket": lambda x: optimize.bracket(lambda z: (z - x[0]) ** 2)[1],
    "milp": lambda x: optimize.milp(x).fun,
    "RK45": lambda x: integrate.RK45(lambda t, y: -x[0] * y, 0, [1.0], 1).y[0],
    "remez": lambda x: signal.remez(5, [0, 0.1, 0.3, 0.5], x[:2])[0],
    "KDTree": lambda x: in_a_tree(x).data.sum(),
    "ConvexHull": lambda x: spatial.ConvexHull(POINTS * x[0]).volume,
    "c_double": lambda x: ctypes.c_double(x[0]).value,
    "pack": lambda x: struct.unpack("d", struct.pack("d", x[0]))[0],
    "nditer": lambda x: sum(np.nditer(x)),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_the_obstacle_is_named(name, backend):
    with pytest.raises(gr.NoRuleError, match=name) as caught:
        gr.gradient(gr.overdub(REFUSED[name]), backend=backend)(X)
    message = str(caught.value)
    assert "finite_difference_rule" in message and "overdub" not in message
    assert f"at {os.path.basename(__file__)}:" in message


def test_the_way_on_that_the_error_shows():
    @gr.grad_from_rule(rule=gr.finite_difference_rule())
    def blurred(x):
        return ndimage.gaussian_filter(x, 1.0)

    found = gr.jacobian(gr.overdub(blurred))(X)
    np.testing.assert_allclose(found, ndimage.gaussian_filter1d(np.eye(3), 1.0, 0), 1e-8)


def test_an_error_names_the_package_too():
    with pytest.raises(gr.GradRulesError, match=r"in scipy \(\w+.py:\d+\), at test_compiled.py"):
        gr.gradient(gr.overdub(REFUSED["remez"]))(X)


def test_a_solver_runs_on_plain_values():
    check_like_plain(lambda x: x[0] * optimize.bracket(lambda z: (z - 2) ** 2)[1])


def test_a_solver_takes_a_value_that_is_stopped_in_its_callback():
    def f(x):
        return x[0] * optimize.bracket(lambda z: (z - gr.stop_gradient(x[1])) ** 2)[1]

    assert gr.gradient(gr.overdub(f))(X).tolist() == [f(X) / X[0], 0, 0]


def suppressed(x):
    with contextlib.suppress(Exception):
        return REFUSED["bracket"](x)
    return 1e10


def penalised(x):
    try:
        return REFUSED["bracket"](x)
    except Exception:
        return 1e10


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (penalised, "a handler caught"),
        (suppressed, "a handler caught"),
        (lambda x: float(f"{x[0]:.6f}") * x[1], "read from text"),
        (lambda x: json.loads(json.dumps(x.tolist()))[0] * x[1], "read from text"),
        (lambda x: {"0.7": 1.0}[str(x[0])] * x[1], "looked up by the text"),
    ],
)
def test_a_derivative_that_is_lost_without_an_error_is_told(f, cause):
    with pytest.warns(gr.DerivativeWarning, match=cause):
        gr.gradient(gr.overdub(f))(X)


RAISING = [
    lambda t: 1 / float(t),
    lambda t: float(t) ** -1,
    lambda t: 1.0 % float(t),
    lambda t: math.log(t),
    lambda t: math.sqrt(t - 0.5),
    lambda t: math.exp(1000 - 1000 * t),
]


@pytest.mark.parametrize("g", RAISING)
def test_python_raises_what_it_would(g):
    def f(t):
        try:
            return g(t)
        except (ArithmeticError, ValueError):
            return 7 * t

    prepared = gr.prepare(gr.gradient(gr.overdub(f)))
    prepared(1.0)
    divides_by_zero = g in RAISING[:3]  # which is a special case for this one point
    for derivative in (gr.gradient(gr.overdub(f)), prepared):
        with pytest.warns(gr.DerivativeWarning) if divides_by_zero else contextlib.nullcontext():
            assert derivative(0.0) == 7


def test_a_float_is_pythons():
    def f(x):
        assert type(float(x[0])) is float and (float(x[0]) * np.ones(1, "f4")).dtype == "f4"
        assert f"{float(x[0])!r} {[x[1]]} {x:}" + " %g" % x[2] == f"0.7 {[X[1]]} {X} 0.4"  # noqa: UP031
        return ((-float(x[0])) ** 0.5).imag

    found = gr.gradient(gr.overdub(f))(X)
    assert found.tolist() == pytest.approx([0.5 / math.sqrt(X[0]), 0, 0])


def test_a_primitive_of_a_builtin_leaves_the_builtin_alone():
    gr.primitive(abs)
    assert gr.gradient(gr.overdub(lambda x: abs(x)))(-2.0) == -1


def test_the_package_that_reads_a_number_from_text_is_named(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tidy_digits.py").write_text("def tidy(v):\n    return float(f'{v:.18f}')\n")
    monkeypatch.syspath_prepend(folder)
    tidy = __import__("tidy_digits").tidy
    with pytest.warns(gr.DerivativeWarning, match=r"\(tidy_digits.py:2\), at test_compiled.py"):
        gr.gradient(gr.overdub(lambda x: tidy(x[0]) * x[1]))(X)


def test_a_float_is_told_from_numpys_by_a_missing_attribute():
    def scaled(value):
        try:
            return value * (2 + len(value.shape))
        except AttributeError:
            return value * 5

    gradient = gr.gradient(gr.overdub(lambda x: scaled(float(x[0])) + scaled(x[1])))
    for run in (gradient, gr.prepare(gradient, engine="numpy")):
        assert run(np.ones(2)).tolist() == [5, 2]
