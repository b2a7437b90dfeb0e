import dataclasses
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sympy as sp

import gradrules as gr
from gradrules.bridges.sympy import rule_from

x, y = sp.symbols("x y")


def imported(expr, *symbols):
    rule = rule_from(expr, *symbols)
    return gr.grad_from_rule(rule=rule)(lambda *args: rule(None, *args)[0])


UNARY = """sin tan sec csc cot coth sech acot asech atanh exp log sinc erf erfc erfi erfinv gamma
loggamma digamma LambertW Ei Si Ci Shi Chi fresnels fresnelc airyai airybi elliptic_k elliptic_e"""
CASES = [getattr(sp, name)(x) for name in UNARY.split()]
CASES += [sp.besselj(1, x), sp.besselk(2, x), sp.uppergamma(2.5, x), sp.beta(x, 2), x**x]
CASES += [sp.Piecewise((sp.sqrt(x - 1), x > 1), (x**4, True))]


@pytest.mark.parametrize("expr", CASES, ids=str)
def test_three_orders_agree_with_mpmath(expr):
    f = imported(expr, x)
    for order in range(4):
        assert f(0.6) == pytest.approx(float(expr.diff(x, order).subs(x, 0.6).evalf()), rel=1e-10)
        f = gr.gradient(f)


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_broadcasting_and_replay(backend):
    f = imported(sp.Abs(x) * y**2 + sp.Max(x, 0), x, y)
    both = gr.gradient(lambda a, b: f(a, b).sum(), (0, 1), backend=backend)
    prepared, b = gr.prepare(both, engine="numpy"), np.array([[1.0], [2.0]])
    for run, a in [(both, [-1.0, 2]), (prepared, [-1.0, 2]), (prepared, [3.0, -2])]:
        da, db = run(np.array(a), b)
        np.testing.assert_allclose(da, 5 * np.sign(a) + 2 * (np.array(a) > 0))
        np.testing.assert_allclose(db, 2 * b * np.abs(a).sum())


def test_steps_and_powers():
    assert gr.gradient(imported(x * sp.floor(2 * x), x))(1.2) == 2
    assert gr.hessian(imported(sp.Abs(sp.log(x)), x))(0.5) == pytest.approx(4)
    assert gr.hessian(imported(x**y, x, y))(0.0, 2) == 2


R = sp.sqrt(x**2 + y**2)
ONE_AT_ZERO = sp.Piecewise((1, sp.Eq(x, 0)), ((sp.exp(x) - 1) / x, True))
# The function and its first derivatives at zero, from its series.
SERIES = [
    (sp.sinc(x), [1, 0, -1 / 3, 0, 1 / 5]),
    (sp.sin(x) / x, [1, 0, -1 / 3, 0]),
    ((1 - sp.cos(x)) / x**2, [1 / 2, 0, -1 / 12]),
    (sp.log(1 + x) / x, [1, -1 / 2, 2 / 3]),
    (x / (sp.exp(x) - 1), [1, -1 / 2, 1 / 6]),
    (x * sp.coth(x), [1, 0, 2 / 3]),
    (sp.besselj(1, x) / x, [1 / 2, 0, -1 / 8]),
    (sp.Si(x), [0, 1, 0, -1 / 3]),
    (sp.LambertW(x), [0, 1, -2, 9]),
    (sp.elliptic_k(x), [np.pi / 2, np.pi / 8, 9 * np.pi / 64]),
    (ONE_AT_ZERO, [1, 1 / 2, 1 / 3]),
    (sp.Piecewise((sp.sin(x), x < 0), (sp.tan(x), x > 0), (0, True)), [0, 1, 0]),
    (sp.Piecewise((sp.exp(-1 / x), x > 0), (0, True)), [0, 0, 0]),
    (sp.Piecewise((x * sp.log(x - 1), x > 1), (x**2, True)), [0, 0, 2]),
    (sp.Abs(x) ** 3, [0, 0, 0]),
    ((1 + sp.Abs(x)) * sp.exp(-sp.Abs(x)), [1, 0, -1]),
    (sp.sign(x) * sp.log(1 + sp.Abs(x)), [0, 1]),
    (sp.cos(sp.sqrt(x)), [1, -1 / 2, 1 / 12]),
    (x**3 * sp.log(x), [0, 0, 0]),
]


@pytest.mark.parametrize("expr, series", SERIES, ids=lambda value: str(value)[:40])
@pytest.mark.filterwarnings("error")
def test_no_hole_at_or_near_zero(expr, series):
    f = imported(expr, x)
    for expected in series:
        assert f(0.0) == pytest.approx(expected, rel=1e-14, abs=0)
        assert [f(1e-10), f(1e-200)] == pytest.approx([expected] * 2, abs=1e-7)
        f = gr.gradient(f)


@pytest.mark.parametrize(
    "expr, point, gradient, hessian",
    [
        (x**y, (0.0, 3.0), [0, 0], [[0, 0], [0, 0]]),
        (x**y, (0.0, 2.0), [0, 0], [[2, 0], [0, 0]]),
        (R**3, (0.0, 0.0), [0, 0], [[0, 0], [0, 0]]),
        (x * y * R, (0.0, 0.0), [0, 0], [[0, 0], [0, 0]]),
        (sp.cos(R), (0.0, 0.0), [0, 0], [[-1, 0], [0, -1]]),
        (sp.sin(R) / R, (0.0, 0.0), [0, 0], [[-1 / 3, 0], [0, -1 / 3]]),
        (sp.sinc(x * y), (0.0, 3.0), [0, 0], [[-3, 0], [0, 0]]),
        ((x**y - 1) / y, (1.0, 0.0), [1, 0], [[-1, 0], [0, 0]]),
        ((x**3 - y**3) / (x - y), (1.0, 1.0), [3, 3], [[2, 1], [1, 2]]),
        (sp.log(sp.exp(x) + sp.exp(y)), (800.0, 800.0), [0.5, 0.5], [[0.25, -0.25], [-0.25, 0.25]]),
    ],
    ids=str,
)
def test_no_hole_in_two_variables(expr, point, gradient, hessian):
    f = imported(expr, x, y)
    np.testing.assert_allclose(gr.gradient(lambda p: f(*p))(np.array(point)), gradient)
    np.testing.assert_allclose(gr.hessian(lambda p: f(*p))(np.array(point)), hessian)


def test_integer_powers_of_zero_in_an_array():
    slope = gr.gradient(lambda a: imported(x**y, x, y)(a, np.arange(4)).sum())
    assert slope(np.zeros(4)).tolist() == [0, 1, 0, 0]
    assert gr.jacobian(slope)(np.zeros(4)).diagonal().tolist() == [0, 0, 2, 0]
    assert gr.gradient(lambda z: imported(sp.sin(x) / x + x, x)(z).real)(0j) == 1


def test_poles_of_the_gamma_function_that_cancel():
    assert gr.value_and_gradient(imported(1 / sp.gamma(x), x))(-2.0) == pytest.approx((0, 2))
    assert gr.gradient(imported(sp.binomial(x, 2), x))(0.0) == pytest.approx(-0.5)


def test_a_used_rule_is_pickled():
    f = imported(sp.sinc(x) + x, x)
    assert gr.gradient(f)(0.0) == 1
    assert gr.gradient(pickle.loads(cloudpickle.dumps(f)))(0.0) == 1


def test_parts_that_overflow():
    gompertz = imported(sp.exp(-sp.exp(x)) * sp.exp(x) / (1 + sp.exp(x)), x)
    assert [gr.gradient(gompertz)(at) for at in (800.0, 1e12)] == [0, 0]


@pytest.mark.parametrize("expr", [R, x * y / R**2, sp.sqrt(x), x * sp.log(x), x / sp.Abs(x), 1 / x])
@pytest.mark.filterwarnings("ignore")
def test_a_true_hole_stays(expr):
    value, slope = gr.value_and_gradient(imported(expr, x, y))(0.0, 0.0)
    assert not np.isfinite(value + slope)


def test_a_kink_keeps_its_convention():
    assert gr.gradient(imported(sp.Abs(x) + sp.Max(x, 0), x))(0.0) == 0.5
    assert gr.hessian(imported(sp.Max(x, 0) ** 2, x))(0.0) == 0.5


def test_dtypes():
    f = imported(x**2 * y, x, y)
    value, slope = gr.value_and_gradient(f)(np.float32(3), 2)
    assert (value.dtype, slope.dtype, slope) == (np.float32, np.float32, 12)
    assert gr.gradient(lambda z: f(z, 1).real)(1 + 2j) == 2 - 4j
    with pytest.raises(gr.GradRulesError, match="no complex derivative"):
        gr.gradient(lambda z: imported(sp.Abs(x), x)(z).real)(1 + 2j)


def test_several_expressions():
    assert gr.derivative(imported((x**2, 1), x))(3.0) == (6, 0)
    matrix = imported(sp.Matrix([[x, x**2], [1, x**3]]), x)
    np.testing.assert_allclose(gr.derivative(matrix)(2.0), [[1, 4], [0, 12]])
    np.testing.assert_allclose(gr.gradient(lambda a: matrix(a).sum())(np.arange(2.0)), [1, 6])


def test_a_name_is_only_a_name():
    odd = sp.Symbol("1 / 0) lambda:")
    assert gr.gradient(imported(odd**2, odd))(3.0) == 6


def test_bad_input():
    for args in [("x**2", x), (x * y, x), (x, x, x), (x, "x"), (x,)]:
        with pytest.raises(gr.SignatureError):
            rule_from(*args)
    with pytest.raises(gr.NoRuleError, match="Derivative"):
        gr.gradient(imported(sp.besselj(x, y), x, y))(1.0, 2.0)
    with pytest.raises(gr.NoRuleError, match="have no sin"):
        gr.gradient(imported(sp.Function("sin")(x), x))(1.0)


def test_missing_framework():
    code = "import sys; sys.modules['sympy'] = None; import gradrules.bridges.sympy"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install sympy" in result.stderr


def test_manual():
    text = (Path(__file__).parents[2] / "docs/bridges.md").read_text()
    blocks = re.findall(r"```py\n(.*?)```", text.split("## SymPy\n")[1].split("\n## ")[0], re.S)
    assert blocks
    exec("\n".join(blocks), {})


def test_a_tracked_field_is_an_error():
    @dataclasses.dataclass
    class Scale:
        k: float

        def __call__(self, x):
            return self.k * x

    rule = rule_from(2 * x, x)

    def scaled(k, v):
        return gr.grad_from_rule(of=Scale(k), rule=rule)(lambda x: ...)(v)

    assert gr.gradient(scaled, 1)(2.0, 3.0) == 2
    with pytest.raises(gr.NoRuleError, match="fields"):
        gr.gradient(scaled)(2.0, 3.0)


def test_factorial_below_zero():
    assert imported(sp.factorial(x), x)(-0.5) == pytest.approx(np.sqrt(np.pi))


@pytest.mark.parametrize(
    ("expr", "order", "at", "expected"),
    [
        (1e-20 * x / (sp.exp(x) - 1), 1, 1e-9, -0.5e-20),
        ((1 - sp.cos(0.3 * x)) / x**2, 2, 1e-7, -(0.3**4) / 12),
        (sp.sin(0.3 * x) / (0.3 * x), 1, 1e-14, -0.03e-14),
        (sp.asinh(sp.exp(x)), 1, 400.0, 1),
        (sp.sqrt(1 + x**2), 1, 1e200, 1),
    ],
)
def test_small_factors_float_coefficients_and_overflows_that_end_finite(expr, order, at, expected):
    f = imported(expr, x)
    for _ in range(order):
        f = gr.gradient(f)
    assert f(at) == pytest.approx(expected, rel=1e-6, abs=0)
