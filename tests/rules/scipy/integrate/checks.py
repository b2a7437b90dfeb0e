import numpy as np
from support import assert_close

import gradrules as gr

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def assert_slopes(f, x, expected, tol=1e-6):
    """In both modes, and from a replay that was traced elsewhere. The value is the plain call's."""
    followed, x = gr.overdub(f), np.array(x, float)
    value, reverse = gr.value_and_jacobian(followed, backend=gr.Reverse())(x)
    assert_close(value, f(x), 1e-12)
    prepared = gr.prepare(gr.jacobian(followed, backend=gr.Reverse()), engine="numpy")
    prepared(1.03 * x + 0.01)
    for found in (reverse, gr.jacobian(followed, backend=gr.Forward())(x), prepared(x)):
        assert_close(found, np.array(expected, float), tol, noise=tol)


def assert_like(f, exact, x, tol=1e-6, order=2):
    """The derivatives of a solve are those of its solution in closed form."""
    x = np.array(x, float)
    assert_slopes(f, x, gr.jacobian(exact)(x), tol)
    if order > 1:
        assert_close(gr.hessian(gr.overdub(f))(x), gr.hessian(exact)(x), 10 * tol, noise=10 * tol)
