"""One rule gives every mode."""

import itertools
import math
import re

import numpy as np
import pytest
from support import assert_close, foreign

import gradrules as gr

A = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 7.0]])
X = np.array([0.5, -1.0, 2.0])
MODES = [gr.Reverse(), gr.Forward()]


@pytest.fixture(params=["eager", "native", "numpy"])
def run(request):
    def call(f, x):
        if request.param != "eager":
            f = gr.prepare(f, engine=request.param)
            f(x + 0.25)
        return f(x)

    return call


@pytest.mark.parametrize("backend", MODES)
@pytest.mark.parametrize("seen", [lambda x: x, foreign], ids=["traceable", "foreign"])
@pytest.mark.parametrize("form", ["grad", "forward", "rrule", "frule"])
def test_either_mode_from_the_other(run, backend, seen, form):
    # The rules say 3 A diag(x), where the truth is 2 A diag(x).
    f, library = gr.primitive(lambda x, k=1: A @ x**2), gr.RuleLibrary("test")
    pull = lambda x, g: 3 * seen(x) * (seen(g) @ A)  # noqa: E731
    push = lambda x, t: 3 * A @ (seen(x) * seen(t))  # noqa: E731
    if form == "grad":
        gr.grad(of=f)(lambda x, k: (f(x), lambda g: (pull(x, g), None)))
    elif form == "forward":
        gr.grad(of=f, mode="forward")(lambda x, k: (f(x), lambda t, _: push(x, t)))
    else:
        gr.grad_from_rule(of=f, library=library)(lambda x, k: ...)
    library.rrule(f)(lambda f, x, k: (f(x), lambda g: (None, pull(x, g), None)))
    if form == "frule":
        library._rules.clear()
        library.frule(f)(lambda f, x, k: (f(x), lambda _, t, __: push(x, t)))
    assert_close(run(gr.jacobian(f, backend=backend), X), 3 * A * X)


def test_what_a_pushforward_receives():
    seen = []

    @gr.grad(mode="forward")
    def f(x, data, n, name):
        def pushforward(*tangents):
            seen.append([None if t is None else np.array(t).tolist() for t in tangents])
            return tangents[0]

        return x, pushforward

    gr.jvp(lambda x: f(x, X, 3, "text"), (1.0,), (2.0,))
    assert seen == [[2, [0, 0, 0], None, None]]
    with pytest.raises(gr.TangentError, match=r"pushforward of .* for the value"):
        gr.jvp(gr.grad(mode="forward")(lambda x: (x, lambda t: t[:1])), (X,), (X,))


@pytest.mark.parametrize("seen", [lambda x: x, foreign], ids=["traceable", "foreign"])
@pytest.mark.parametrize(
    "bend", [lambda g: np.clip(g, -1e6, 1e6), lambda g: g + 1, np.abs, lambda g: g / np.max(abs(g))]
)
def test_a_map_that_is_not_linear_has_only_its_own_mode(run, seen, bend):
    backward = gr.grad(lambda x: (x, lambda g: (bend(seen(g)),)))
    forward = gr.grad(mode="forward")(lambda x: (x, lambda t: bend(seen(t))))
    assert_close(run(gr.gradient(lambda x: np.sum(backward(x))), X), bend(np.ones(3)))
    for wrong in (
        lambda x: gr.jvp(backward, (x,), (X,)),
        lambda x: gr.jvp(backward, (x,), (X,), backend=gr.Reverse()),
        gr.gradient(lambda x: np.sum(forward(x))),
    ):
        with pytest.raises(gr.NoRuleError, match="not linear"):
            run(wrong, X)


def test_the_size_limit_is_only_for_maps_that_cannot_be_traced():
    x = np.ones(5000)
    assert gr.jvp(gr.grad(lambda x: (x, lambda g: (3 * g,))), (x,), (x,))[1][0] == 3
    with pytest.raises(gr.NoRuleError, match="the limit is 4096"):
        gr.jvp(gr.grad(lambda x: (x, lambda g: (3 * foreign(g),))), (x,), (x,))


def test_a_complex_map_from_basis_vectors():
    opaque = gr.nondifferentiable(lambda g: g)
    f = gr.grad(lambda z: (z, lambda g: ((2 - 1j) * complex(g) + complex(opaque(g)).conjugate(),)))
    assert_close(gr.jvp(f, (1j,), (1 + 3j,))[1], (2 + 1j) * (1 + 3j) + (1 - 3j))


@gr.primitive
def kepler(M, e):
    E = M
    while abs(step := (E - e * math.sin(E) - M) / (1 - e * math.cos(E))) > 1e-15:
        E -= step
    return E


@gr.scalar_rule(of=kepler)
def kepler_partials(E, M, e):
    dM = 1 / (1 - e * np.cos(E))
    return dM, dM * np.sin(E)


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)))
def test_kepler_to_third_order(run, modes):
    e, E = 0.3, kepler(1.0, 0.3)
    d, s, c = 1 / (1 - e * math.cos(E)), e * math.sin(E), e * math.cos(E)
    f = lambda M: kepler(M, e)  # noqa: E731
    for mode, expected in zip(modes, [d, -s * d**3, 3 * s * s * d**5 - c * d**4], strict=True):
        f = gr.derivative(f, backend=mode)
        assert_close(run(f, 1.0), expected)


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=2)))
def test_second_order_follows_the_rule_in_any_modes(run, modes):
    backend = gr.SecondOrder(*modes)
    for mode, slope in [("reverse", lambda g: (3 * g,)), ("forward", lambda t: 3 * t)]:
        f = gr.grad(mode=mode)(lambda x, *, slope=slope: (4 * x, slope))
        assert run(gr.hessian(lambda x, f=f: f(x) ** 2, backend=backend), 1.0) == 18
    sealed = gr.grad(lambda x: (math.sin(x), lambda g: (g * math.cos(x),)))
    with pytest.raises(gr.NoRuleError, match="only a first derivative"):
        run(gr.hessian(sealed, backend=backend), 1.0)


@pytest.mark.parametrize("hide", [gr.stop_gradient, lambda g: np.round(g, 13)])
def test_a_linear_map_that_hides_from_the_tape(run, hide):
    f = gr.grad(lambda x: (x * x, lambda g: (2 * x * hide(g),)))
    for backend in MODES:
        assert_close(run(lambda x, b=backend: gr.jvp(f, (x,), (X,), backend=b)[1], X), 2 * X * X)


@pytest.mark.parametrize(
    ("declared", "backend", "fix"),
    [
        ("reverse", gr.Forward(), r'a pushforward as well, with @gr.grad\(of=f, mode="forward"\)'),
        ("forward", gr.Reverse(), r"a pullback as well, with @gr.grad\(of=f\)"),
    ],
)
def test_many_calls_of_a_map_are_told_once(run, declared, backend, fix, recwarn):
    @gr.grad(mode=declared)
    def triple(x):
        return 3 * x, lambda g: (3 * foreign(g),) if declared == "reverse" else 3 * foreign(g)

    def slope(size):
        f = lambda t: np.sum(triple(t * np.ones(size)))  # noqa: E731
        return run(gr.derivative(f, backend=backend), 1.0)

    assert slope(100) == 300 and not recwarn
    with pytest.warns(RuntimeWarning, match=fix) as caught:
        assert [slope(101), slope(102)] == [303, 306]
    (warning,) = caught
    assert warning.category is RuntimeWarning and warning.filename == __file__
    line = slope.__code__.co_firstlineno + 1
    assert re.match(rf"at test_maps.py:{line}, .* 101 calls of .* triple \(", str(warning.message))


def test_a_transposed_pullback_that_calls_a_primitive_is_replayed_afresh():
    cosine = gr.primitive(lambda x: np.cos(x))

    @gr.grad
    def sine(x):
        x = np.asarray(memoryview(np.atleast_1d(x)))[0]  # so that prepare cannot follow the rule
        return np.sin(x), lambda g: (g * cosine(x),)

    prepared = gr.prepare(gr.derivative(sine), engine="numpy")
    for x in (1.0, 2.0):
        assert np.isclose(prepared(x), np.cos(x))
