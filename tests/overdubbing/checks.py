import numpy as np
from support import central_differences

import gradrules as gr

X = np.array([0.7, 1.3, 0.4])


def check_like_plain(f, x=X):
    """The plain call's value and differences: in both modes, from a replay, and twice over."""
    eager = gr.value_and_gradient(gr.overdub(f))
    forward = gr.value_and_gradient(gr.overdub(f), backend=gr.Forward())
    prepared = gr.prepare(eager)
    for operator, at in ((eager, x), (forward, x), (prepared, x), (prepared, 1.01 * x)):
        value, gradient = operator(at)
        np.testing.assert_allclose(value, f(at), rtol=1e-10)
        np.testing.assert_allclose(gradient, central_differences(f, at), rtol=1e-6, atol=1e-8)
    curvature = central_differences(lambda at: eager(at)[1] @ x, x)
    np.testing.assert_allclose(gr.hessian(gr.overdub(f))(x) @ x, curvature, rtol=1e-5, atol=1e-7)
