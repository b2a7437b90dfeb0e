"""Users' classes as arguments, results and tangents."""

import functools
import threading
from collections import namedtuple
from types import SimpleNamespace

import attrs
import numpy as np
import pydantic
import pytest
from numpy.testing import assert_allclose

import gradrules as gr

V = np.array([1.0, 2.0])


@attrs.define(frozen=True, cache_hash=True, unsafe_hash=True)
class Slotted:
    k: float = attrs.field(validator=attrs.validators.gt(0), converter=float)
    v: np.ndarray = attrs.field(eq=False)
    name: str = "a"


@attrs.define(slots=False)
class Private:
    _k: float
    v: np.ndarray
    name: str = "a"
    k = property(lambda self: self._k)


class Model(pydantic.BaseModel, frozen=True, arbitrary_types_allowed=True):
    k: pydantic.PositiveFloat
    v: np.ndarray
    name: str = "a"


class Loose(pydantic.BaseModel, extra="allow"):
    name: str = "a"
    _k: float = 0.0
    k = property(lambda self: self._k)
    model_config = pydantic.ConfigDict(ignored_types=(property,))


def loose(k, v):
    model = Loose(v=v)
    model._k = k
    return model


class Spring:
    def __init__(self, k, v, name="a"):
        self.k, self.v, self.name = k, v, name


gr.register_container(
    Spring, lambda s: ([s.k, s.v], s.name), lambda name, parts: Spring(*parts, name)
)

each_class = pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Private,
        lambda k, v: Model(k=k, v=v),
        loose,
        lambda k, v: SimpleNamespace(k=k, v=v, name="a"),
        Spring,
    ],
    ids=["slots", "private", "pydantic", "extra", "namespace", "registered"],
)
BACKENDS = [None, gr.Forward(), gr.FiniteDifference()]


def energy(s):
    return -(s.k**2) * np.sum(s.v**3)


def check_gradient(found, k, v):
    assert_allclose(found.k, -2 * k * np.sum(v**3), 1e-6)
    assert_allclose(found.v, -3 * k**2 * v**2, 1e-6)


@each_class
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient(make, backend):
    found = gr.gradient(energy, backend=backend)(make(3.0, V))
    assert type(found) is type(make(3.0, V))
    check_gradient(found, 3, V)


@each_class
def test_second_order(make):
    product = gr.hvp(energy)(make(3.0, V), make(1.0, 0 * V))
    assert_allclose([product.k, *product.v], [-18, *(-18 * V**2)])
    hessian = gr.hessian(energy)(make(3.0, V))
    assert_allclose(hessian.v.v, np.diag(-54 * V))


@each_class
@pytest.mark.parametrize("inside", [False, True])
def test_prepared_gradient_follows_its_argument(make, inside):
    calls = []

    gradient = gr.gradient(lambda s: (calls.append(0), energy(s))[1])
    fast = gr.prepare((lambda s: gradient(s)) if inside else gradient, changes="ignore")
    for k in (3.0, 4.0, 5.0):
        check_gradient(fast(make(k, k * V)), k, k * V)
    assert len(calls) == 1


@each_class
def test_result(make):
    value, tangent = gr.jvp(lambda s: s, (make(3.0, V),), (make(1.0, 2 * V),))
    assert (value.k, value.name, tangent.k) == (3, "a", 1)
    fast = gr.prepare(lambda s: s)
    assert [fast(make(k, V)).k for k in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_result_holds_an_array_that_was_filled():
    @gr.overdub
    def f(x):
        out = SimpleNamespace(y=np.zeros(2), steps=3)
        out.y[0] = x[0] * x[1]
        return out

    assert_allclose(gr.jacobian(f)(V).y, [[2, 1], [0, 0]])
    assert_allclose(gr.prepare(gr.jacobian(f))(V).y, [[2, 1], [0, 0]])


@each_class
@pytest.mark.parametrize("opaque", [False, True])
def test_rule(make, opaque):
    @gr.grad(opaque=opaque)
    def ruled(s):
        return energy(s), lambda g: (gr.gradient(lambda s: g * energy(s))(s),)

    for backend in BACKENDS:
        check_gradient(gr.gradient(ruled, backend=backend)(make(3.0, V)), 3, V)
    fast = gr.prepare(gr.gradient(ruled))
    for k in (3.0, 4.0):
        check_gradient(fast(make(k, V)), k, V)
    if not opaque:
        assert_allclose(gr.hessian(ruled)(make(3.0, V)).v.v, np.diag(-54 * V))


def test_tangent_may_be_a_dict_where_validators_forbid_an_instance():
    @gr.grad
    def ruled(s):
        return -s.k, lambda g: ({"k": -g, "v": None, "name": None},)

    assert gr.gradient(ruled)(Slotted(1.0, V)).k == -1


@pytest.mark.parametrize("kind", [SimpleNamespace, Spring])
def test_rule_returns_an_object(kind):
    @gr.grad
    def split(x):
        value = kind(k=np.sum(x**2), v=x**3)
        return value, lambda g: (2 * g.k * x + 3 * g.v * x**2,)

    def f(x):
        s = split(x)
        return s.k + np.sum(s.v)

    want = 2 * V + 3 * V**2
    for backend in BACKENDS:
        assert_allclose(gr.gradient(f, backend=backend)(V), want, 1e-6)
    fast = gr.prepare(gr.gradient(f))
    fast(V + 1)
    assert_allclose(fast(V), want)
    assert_allclose(gr.hessian(f)(V), np.diag(2 + 6 * V))


def test_cached_property_is_computed_again():
    @attrs.define
    class Square:
        side: float

        @functools.cached_property
        def area(self):
            return self.side**2

    @attrs.define(slots=False)
    class Open:
        side: float
        area = functools.cached_property(lambda self: self.side**2)

    for square in (Square(3.0), Open(3.0)):
        assert square.area == 9
        assert gr.gradient(lambda s: s.area)(square).side == 6


@pytest.mark.parametrize("make", [Slotted, loose, lambda k, v: SimpleNamespace(k=k, v=v)])
@pytest.mark.parametrize("wrap", [gr.gradient, gr.hessian, lambda f: gr.prepare(gr.gradient(f))])
def test_constant_keeps_its_identity(make, wrap):
    constant, seen = make(3.0, V), []

    @gr.grad(opaque=False)
    def scaled(x, s):
        seen.append(s)
        return x * s.k, lambda g: (g * s.k, None)

    wrap(gr.checkpoint(lambda x: scaled(x, constant) ** 2))(1.0)
    assert seen and all(s is constant for s in seen)


def test_log_that_contains_itself_and_an_old_tracked_value():
    log = SimpleNamespace(calls=0, lock=threading.Lock())
    log.self, log.all = log, [log]

    @gr.grad
    def double(x, log):
        log.calls += 1
        return 2 * x, lambda g: (2 * g, None)

    def f(x):
        y = double(x, log)
        log.last = y
        return double(y, log)

    assert [gr.gradient(f)(1.0) for _ in range(2)] == [4, 4]
    assert log.calls == 4
    with pytest.raises(ValueError, match="contain itself"):
        gr.gradient(lambda s: 1.0)(log)


def test_counter_among_the_parameters_keeps_its_identity():
    counter = SimpleNamespace(calls=0)

    def f(p):
        p["counter"].calls += 1
        return p["w"] ** 2

    assert gr.gradient(f)({"w": 3.0, "counter": counter}) == {"w": 6, "counter": None}
    assert counter.calls == 1


class Grid:
    def __init__(self, weight, static):
        self.weight, self.static = weight, static


@pytest.fixture
def grid():
    gr.register_container(Grid, lambda g: ([g.weight], g.static), lambda s, c: Grid(*c, s))


class Settings:
    scale = 1.0


@pytest.mark.parametrize(
    ("static", "read", "change"),
    [
        (np.ones(2), lambda s: s[0], lambda s: s.fill(5)),
        ({"a": [1.0]}, lambda s: s["a"][0], lambda s: s["a"].insert(0, 5.0)),
        ({1}, max, lambda s: s.add(5)),
        (Settings(), lambda s: s.scale, lambda s: setattr(s, "scale", 5.0)),
        (SimpleNamespace(a=1), lambda s: s.a, lambda s: setattr(s, "a", 5)),
    ],
)
def test_static_part_changes_in_place(grid, static, read, change):
    fast = gr.prepare(gr.gradient(lambda g: g.weight * read(g.static)))
    assert [fast(Grid(2.0, static)).weight for _ in range(2)] == [1, 1]
    change(static)
    assert fast(Grid(2.0, static)).weight == 5
    assert fast(Grid(2.0, static)).static is static


@pytest.mark.parametrize("hide", [lambda x: x, lambda x: {"a": [x]}, lambda x: Spring(x, x)])
def test_tracked_value_in_the_static_part_is_told(grid, hide):
    with pytest.raises(gr.EscapeError, match="static part of a Grid"):
        gr.jacobian(lambda x: Grid(x, hide(x)))(1.0)


def test_registering_again_replaces(grid):
    fast = gr.prepare(gr.gradient(lambda g: g.weight * g.static))
    assert fast(Grid(2.0, 3.0)).static == 3
    gr.register_container(Grid, lambda g: ([g.weight, g.static], None), lambda _, c: Grid(*c))
    assert fast(Grid(2.0, 3.0)).static == 2


def test_subclass_is_told_to_register():
    class Stiff(Spring):
        pass

    with pytest.raises(ValueError, match="only its base Spring is registered"):
        gr.gradient(lambda p: energy(p[0]))([Stiff(1.0, V)])


def test_unflatten_never_sees_a_value_of_the_program():
    class Checked:
        def __init__(self, v):
            assert v.shape == (2,) and v.sum() is not None
            self.v = v

    gr.register_container(Checked, lambda c: ([c.v], None), lambda _, parts: Checked(*parts))
    total = gr.primitive(lambda c: float(c.v.sum()))
    fast = gr.prepare(lambda x: total(Checked(2 * x)))
    assert [fast(V), fast(2 * V)] == [6, 12]
    assert "Checked(" in str(gr.trace(lambda x: total(Checked(2 * x)), V))


def test_prepared_function_assigns_to_a_registered_argument():
    def step(s):
        s.k = 2 * s.k
        return s.k

    fast, spring = gr.prepare(step), Spring(1.0, V)
    assert [fast(spring), fast(spring), fast(spring), spring.k] == [2, 4, 8, 8]


def test_bad_registrations():
    for cls in (list, dict, np.ndarray, float, 3):
        with pytest.raises(gr.SignatureError):
            gr.register_container(cls, list, list)
    gr.register_container(Grid, lambda g: (g.weight, None), list)
    with pytest.raises(ValueError, match="children in a list"):
        gr.gradient(lambda g: 1.0)(Grid(V, None))


def test_tracked_attribute_that_is_left_out_is_told():
    gr.register_container(Grid, lambda g: ([g.weight], None), lambda _, c: Grid(*c, 1.0))
    with pytest.raises(gr.EscapeError, match="attribute static of this Grid"):
        gr.jacobian(lambda x: Grid(x, x))(1.0)


def test_log_inside_an_object_with_tracked_values_keeps_its_identity():
    log = []

    @gr.grad
    def square(s):
        s.log.append(float(s.k))
        return s.k**2, lambda g: (SimpleNamespace(k=2 * g * s.k, log=None),)

    assert gr.gradient(lambda k: square(SimpleNamespace(k=k, log=log)))(3.0) == 6
    assert log == [3]


def test_ready_made_rules_take_and_return_objects():
    @gr.grad_from_rule(rule=gr.linear_rule(lambda g: SimpleNamespace(v=np.cumsum(g[::-1])[::-1])))
    def running_total(s):
        return np.cumsum(s.v)

    hessian = gr.hessian(lambda v: np.sum(running_total(SimpleNamespace(v=v)) ** 2))(V)
    assert_allclose(hessian, [[4, 2], [2, 2]])

    @gr.grad_from_rule(rule=gr.implicit_rule(lambda u, s: u.y**3 - s.k * s.v))
    def root(s):
        return SimpleNamespace(y=np.cbrt(s.k * s.v), steps=3)

    found = gr.hessian(lambda v: np.sum(root(Spring(8.0, v)).y))(V)
    assert_allclose(found, np.diag(-4 / 9 * V ** (-5 / 3)))


def test_prepared_function_reads_an_object_from_elsewhere():
    s = SimpleNamespace(k=2.0, v=[V.copy()])
    slope = gr.gradient(lambda s, x: s.k**2 * s.v[0] @ x)
    fast = gr.prepare(lambda x: slope(s, x).k, changes="follow")
    assert fast(V) == 20
    s.k, s.v[0][0] = 3.0, 2
    assert fast(V) == 36


class Named:
    def __init__(self, **values):
        self.values = values


gr.register_container(
    Named,
    lambda named: (list(named.values.values()), tuple(named.values)),
    lambda names, children: Named(**dict(zip(names, children, strict=True))),
)


def test_tangent_with_another_static_part_is_told():
    def f(p):
        return p.values["a"] + 10 * p.values["b"]

    point = Named(a=1.0, b=2.0)
    assert gr.jvp(f, (point,), (Named(a=1.0, b=0.0),))[1] == 1
    with pytest.raises(gr.TangentError, match="static part"):
        gr.jvp(f, (point,), (Named(b=0.0, a=1.0),))
    with pytest.raises(gr.TangentError, match="static part"):
        gr.gradient(gr.grad(lambda p: (f(p), lambda g: (Named(b=10 * g, a=g),))))(point)


def test_static_part_that_cannot_be_compared():
    gr.register_container(Grid, lambda g: ([g.weight], lambda w: Grid(w, 0)), lambda s, c: s(*c))
    assert gr.jvp(lambda g: g.weight**2, (Grid(3.0, 0),), (Grid(1.0, 0),))[1] == 6


def test_named_tuple_that_overrides_a_default_is_told():
    class Point(namedtuple("Point", "a")):
        scale = 1.0

    point, gradient = Point(2.0), gr.gradient(lambda p: p.a * p.scale)
    assert gradient(point).a == 1
    point.scale = 5.0
    with pytest.raises(gr.GradRulesError, match="attribute scale"):
        gradient(point)
    assert gr.gradient(lambda x, p: x * p.scale)(1.0, point) == 5
