"""Users' rules and primitives inside compiled loops."""

import numpy as np
import pytest
from compiled_code import c_kepler, with_keplers_rule
from support import assert_close

import gradrules as gr

SERIES = np.sin(np.arange(200.0) ** 1.3)
POINTS = np.array([[0.3, 0.8], [-0.4, 0.5], [0.9, -0.2]])
V = np.array([0.6, -1.0])
MODES = {
    "value": lambda f: f,
    "reverse": gr.gradient,
    "forward": lambda f: lambda x: gr.jvp(f, (x,), (V,))[1],
    "hvp": lambda f: lambda x: gr.hvp(f)(x, V),
    "hessian": gr.hessian,
}


def model(sine):
    def f(p):
        y, total = 0.1, 0.0
        for u in SERIES:
            y = sine(p[1] * y + u) if u > p[0] else 0.9 * y * p[1]
            total += y * y
        return total

    return f


def plain_sine(x):
    return float(np.sin(float(x)))


@gr.grad
def inlined(x):
    return np.sin(x), lambda g: (g * np.cos(x),)


@gr.grad(opaque=True)
def opaque(x):
    return np.sin(x), lambda g: (g * np.cos(x),)


@gr.grad
def with_a_branch(x):
    y = np.sin(x) if x > 0 else -np.sin(-x)
    return y, lambda g: (g * np.cos(x),)


primitive, with_partials = gr.primitive(plain_sine), gr.primitive(lambda x: plain_sine(x))


@gr.grad(of=primitive)
def _(x):
    return primitive(x), lambda g: (g * np.cos(x),)


@gr.scalar_rule(of=with_partials)
def _(y, x):
    return np.cos(x)


SINES = {"inlined": inlined, "opaque": opaque, "with a branch": with_a_branch}
SINES |= {"primitive": primitive, "with partials": with_partials}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SINES)
def test_a_rule_in_an_arm_of_a_loop(name, mode, engine):
    fast = gr.prepare(MODES[mode](model(SINES[name])), engine=engine)
    if name == "opaque" and mode in ("hvp", "hessian"):
        with pytest.raises(gr.NoRuleError, match="only a first derivative"):
            fast(POINTS[0])
        return
    for p in POINTS:
        assert_close(fast(p), MODES[mode](model(np.sin))(p))
    text = fast.explain(p)
    assert "compiled: the loop" in text and "guards: none" in text and "since" not in text, text


def test_the_rule_is_used_and_not_the_body(engine):
    @gr.grad
    def halved_slope(x):
        return np.sin(x), lambda g: (g * np.cos(x) / 2,)

    slope = gr.gradient(model(halved_slope))
    fast = gr.prepare(slope, engine=engine)
    for p in POINTS:
        assert_close(fast(p), slope(p))
    assert abs(fast(p) - gr.gradient(model(np.sin))(p)).max() > 1


def test_a_compiled_function_is_called_by_pointer():
    f = gr.gradient(model(lambda x: kepler(x, 0.3)))
    kepler = with_keplers_rule(gr.primitive(c_kepler()))
    fast = gr.prepare(f, engine="native")
    for p in POINTS:
        assert_close(fast(p), f(p))
    text = fast.explain(p)
    assert "compiled: the loop" in text and "Python calls: none" in text, text


def test_a_primitive_sees_only_values_that_the_function_gives_it(engine):
    seen = set()

    @gr.primitive
    def root(x):
        assert x > 0
        seen.add(float(x))
        return np.sqrt(x)

    def f(p):
        total = 0.0
        for u in SERIES:
            if u > p[0]:
                total += root(u - p[0])
        return total

    fast = gr.prepare(f, engine=engine)
    points = [np.array([x]) for x in (2.0, 0.5, 0.2)]
    found, by_replays = [fast(p) for p in points], set(seen)
    seen.clear()
    assert_close(found, [f(p) for p in points])
    assert by_replays <= seen
    assert "guards: none" in fast.explain(points[1])


def test_a_replay_calls_a_primitive_afresh_and_in_order(engine):
    log = []

    @gr.nondifferentiable
    def note(i):
        log.append(int(i))
        return 1.0

    def f(p):
        total = 0.0
        for i, u in enumerate(SERIES):
            if u > p[0]:
                total += note(i) * p[1] ** 2
        return total

    fast = gr.prepare(gr.gradient(f), engine=engine)
    fast(POINTS[0])
    for p in POINTS:
        log.clear()
        assert_close(fast(p), [0, 2 * p[1] * np.sum(SERIES > p[0])])
        assert log == np.flatnonzero(SERIES > p[0]).tolist()


def test_a_primitive_with_state_gives_what_plain_calls_would(engine):
    def build():
        state = {"n": 0}

        @gr.nondifferentiable
        def tick(x):
            state["n"] += 1
            return float(state["n"])

        def f(p):
            total = 0.0
            for u in SERIES:
                if u > p[0]:
                    total += tick(p[0]) * p[1]
            return total

        return gr.gradient(f)

    fast, eager = gr.prepare(build(), engine=engine), build()
    for _ in range(3):
        assert_close(fast(POINTS[0]), eager(POINTS[0]))


def test_a_primitive_that_writes_to_its_argument(engine):
    @gr.grad(mutates="y")
    def scale(y, a):
        old = y.copy()
        y *= a
        return None, lambda g, gy: (gy * a, gy @ old)

    def f(p):
        y = p * 1.0
        for u in SERIES:
            if u > 0.9 * p[0] + 0.1:
                scale(y, 1 + p[1] / 100)
        return y @ y

    fast = gr.prepare(gr.gradient(f), engine=engine)
    for p in POINTS:
        assert_close(fast(p), gr.gradient(f)(p))


def test_the_error_of_a_primitive_comes_through(engine):
    @gr.primitive
    def checked(x):
        if x > 5:
            raise ValueError("too large")
        return x

    def f(p):
        total = 0.0
        for u in SERIES:
            total += checked(u * p[0]) if u > 0 else 0.0
        return total

    fast = gr.prepare(f, engine=engine)
    for p in POINTS:
        assert_close(fast(p), f(p))
        with pytest.raises(ValueError, match="too large"):
            fast(np.array([9.0, 0.0]))


def test_an_implicit_rule_in_an_arm():
    @gr.grad_from_rule(rule=gr.implicit_rule(lambda x, a: x**3 + x - a))
    def root(a):
        x = 0.0
        for _ in range(60):
            x -= (x**3 + x - a) / (3 * x * x + 1)
        return x

    f = model(root)
    fast = gr.prepare(gr.gradient(f))
    for p in POINTS:
        assert_close(fast(p), gr.gradient(f)(p))
    assert "unrolled" not in fast.explain(p)
