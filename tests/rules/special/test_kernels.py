import mpmath
import numpy as np
import pytest
from scipy import special

import gradrules as gr

X = np.array([-30.25, -3 - 1e-9, -2.5, -1 + 1e-12, -0.3, 1e-8, 0.5, 3.0, 1e6])


def slope(f):
    return gr.gradient(lambda x: np.sum(f(x)))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_derivatives_of_gammaln_need_no_python(order):
    f = slope(special.gammaln)
    for _ in range(order):
        f = slope(f)
    fast = gr.prepare(f, engine="native")
    assert "Python calls: none" in fast.explain(np.abs(X) + 0.1)
    with mpmath.workdps(40):
        expected = [float(mpmath.psi(order, x)) for x in X]
    np.testing.assert_allclose(fast(X), expected, rtol=1e-12)


@pytest.mark.filterwarnings("ignore::gradrules.DerivativeWarning")
@pytest.mark.parametrize("function", [special.gammaln, special.rgamma, special.psi])
def test_poles_and_infinities_are_as_in_numpy(function):
    x = np.array([-np.inf, -1e300, -3, -2, -0.0, 0.0, np.inf, np.nan, -0.5])
    program = gr.trace(slope(function), X)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(gr.prepare(program, engine="native")(x), program(x), rtol=1e-14)


POINTS = np.r_[np.linspace(-5.3, 12.1, 31), 0, -0.0, -2, 1, 2, -37, 1e300, np.inf, -np.inf, np.nan]
UFUNCS = [special.gammaln, special.psi, special.erf, special.erfc, special.ndtr, special.expit]


@pytest.mark.filterwarnings("ignore::gradrules.DerivativeWarning")
@pytest.mark.parametrize("size", [1, 2, 15, POINTS.size])
def test_block_functions_agree_with_scipy_at_any_size(size):
    def f(x):
        rows = np.broadcast_to(x[:, None], (size, 16))  # only the outer loop changes these
        return [*(g(x) for g in UFUNCS), slope(special.gammaln)(x), special.gammaln(rows) + rows]

    x, prepared = POINTS[:size], gr.prepare(f, engine="native")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(np.column_stack(prepared(x)), np.column_stack(f(x)), rtol=1e-13)
    assert ("by pointer" in prepared.explain(x)) == (size < 16)
