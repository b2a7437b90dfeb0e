import numpy as np
import pytest

import gradrules as gr
from gradrules.testing import check_backend


class Central(gr.Backend):
    mode = "forward"

    def jvp(self, f, args, tangents):
        def at(h):
            return f(*[x + h * t for x, t in zip(args, tangents, strict=True)])

        return at(0.0), (at(1e-4) - at(-1e-4)) / 2e-4


class Borrowed(gr.Backend):
    mode = "reverse"

    def vjp(self, f, *args):
        return gr.vjp(f, *args)


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [
        (gr.Reverse(), 1e-14),
        (gr.Forward(), 1e-14),
        (gr.Forward(chunk=2), 1e-14),
        (gr.SecondOrder(gr.Forward(), gr.Reverse()), 1e-14),
        (gr.SecondOrder(gr.Reverse(), gr.Forward()), 1e-14),
        (gr.SecondOrder(gr.FiniteDifference(), gr.Reverse()), 1e-11),
        (gr.FiniteDifference(), 1e-9),
        (gr.ComplexStep(), 1e-11),
        (gr.Sparse(), 1e-14),
        (gr.Sparse(gr.Reverse()), 1e-14),
        (Central(), 1e-7),
        (Borrowed(), 1e-14),
    ],
    ids=lambda value: type(value).__name__,
)
def test_right_backends_pass(backend, tolerance):
    assert check_backend(backend, tolerance=tolerance) is None


class Scaled(Central):
    def jvp(self, f, args, tangents):
        value, tangent = super().jvp(f, args, tangents)
        return value, 1.001 * tangent


class Transposing(Borrowed):
    def jacobian(self, f, x):
        return np.transpose(super().jacobian(f, x))


class Unfinished(gr.Backend):
    mode = "reverse"


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Scaled(), "jvp of .*scalar to scalar"),
        (Transposing(), "jacobian of .*own methods.*scalar to matrix"),
        (Unfinished(), r"must implement vjp\(f, \*args\)"),
    ],
)
def test_wrong_backends_fail(backend, message):
    with pytest.raises(AssertionError, match=message):
        check_backend(backend)


def test_the_fallback_ignores_overrides():
    check_backend(Transposing().fallback())
    f = gr.jacobian(lambda x: x[:1] * x[1], backend=Transposing().fallback())
    assert f(np.array([2.0, 3.0])).tolist() == [[3, 2]]
