import dataclasses
import re
import subprocess
import sys
from pathlib import Path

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
    assert "pip install 'gradrules[sympy]'" in result.stderr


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
