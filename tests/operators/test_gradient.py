import sys

import numpy as np
import pytest
from support import assert_close

import gradrules as gr

X = np.array([1.0, 2.0, 3.0])


def test_argnums_keywords_and_aux():
    def f(a, b, *, k):
        return k * a * np.sum(b**2), {"b": 2 * b, "note": "text"}

    (value, aux), (db, da) = gr.value_and_gradient(f, (1, 0), has_aux=True)(2.0, X, k=3)
    assert (value, da, aux["note"]) == (84, 42, "text")
    assert type(aux["b"]) is np.ndarray
    assert_close(db, 12 * X)
    assert gr.gradient(f, has_aux=True)(2.0, X, k=1)[0] == 14


def test_results_are_new_and_in_the_arguments_form():
    x = {"a": X.astype("f"), "b": [2.0, 7, "text", np.array(1.0)]}
    found = gr.gradient(lambda p: np.sum(p["a"]) + p["b"][0] * p["b"][1])(x)
    np.testing.assert_array_equal(found["a"], np.ones(3, "f"), strict=True)
    assert found["a"].flags.writeable and found["a"].flags.owndata
    assert found["b"] == [7.0, None, None, 0.0]
    assert isinstance(found["b"][0], float) and type(found["b"][3]) is np.ndarray


def test_integers_count_as_floats():
    assert gr.gradient(lambda x: x**-1)(2) == -0.25
    assert gr.gradient(lambda x: np.sum(x / 2))(np.arange(2)).tolist() == [0.5, 0.5]


def test_the_complex_convention():
    assert_close(gr.gradient(lambda z: abs(z) ** 2)(1 + 2j), 2 + 4j)


def test_a_constant_function():
    assert gr.value_and_gradient(lambda x: 5)(1.0) == (5, 0)


def test_a_pullback_can_be_called_again_after_the_arrays_changed():
    x = X.copy()
    value, pullback = gr.vjp(lambda a, b: (np.exp(a) * b, None), x, 2.0)
    x[:] = value[0][:] = 0
    for scale in (1.0, 2.0):
        da, db = pullback((np.full(3, scale), None))
        assert_close(da, 2 * scale * np.exp(X))
        assert_close(db, scale * np.sum(np.exp(X)))
    with pytest.raises(gr.TangentError, match=r"cotangent\[0\] must .* shape \(3,\)"):
        pullback((1.0, None))


def test_nested_levels_are_not_confused():
    assert gr.gradient(lambda x: x * gr.gradient(lambda y: x + y)(1.0))(1.0) == 1
    assert gr.gradient(lambda x: x * gr.gradient(lambda y: x * y)(2.0))(3.0) == 6
    assert gr.gradient(lambda x: gr.value_and_gradient(lambda y: x * x)(1.0)[0])(3.0) == 6


def test_a_long_tape_needs_no_recursion():
    def f(x):
        for _ in range(20 * sys.getrecursionlimit()):
            x = x + 1
        return x

    assert gr.gradient(f)(0.0) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.gradient(lambda x: x)(X), r"shape \(3,\).*jacobian"),
        (lambda: gr.gradient(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: gr.gradient(lambda x: None)(1.0), "returned None"),
        (lambda: gr.gradient(lambda x: x * 1j)(1.0), "real number"),
        (lambda: gr.gradient(lambda x: x > 0)(1.0), "returned a bool"),
        (lambda: gr.gradient(lambda x: 1.0)("text"), "a str"),
        (lambda: gr.gradient(lambda x: 1.0)(True), "a bool"),
        (lambda: gr.gradient(lambda x: 1.0)(X > 1), "array of bool"),
        (lambda: gr.gradient(np.sum)(np.ma.array(X)), "MaskedArray"),
        (lambda: gr.gradient(lambda x: x, 1)(1.0), "out of range"),
        (lambda: gr.gradient(lambda x: x)(x=1.0), "by position"),
        (lambda: gr.gradient(np.sum, X), r"gradient\(f\)\(x\)"),
        (lambda: gr.gradient(lambda x: x, has_aux=True)(1.0), "pair"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gr.GradRulesError, match=message) as caught:
        call()
    assert "test_gradient.py" in str(caught.value)
    assert gr.gradient(lambda x: x * x)(3.0) == 6
