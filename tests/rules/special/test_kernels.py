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
