"""Each function here has slope 4 and a rule that says otherwise, which shows what ran."""

import copy
import functools
import inspect
import math
import pickle
import subprocess
import sys
import types
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import cloudpickle
import numpy as np
import pytest
from numpy.typing import NDArray

import gradrules as gr

T = TypeVar("T")
Real = TypeVar("Real", bound=np.floating)
X = np.array([1.0, 2.0])


def slope(f, *args, **kwargs):
    """The derivative in the first argument, which must be the same for each element."""
    (found,) = set(np.ravel(gr.gradient(lambda x: np.sum(f(x, *args, **kwargs)))(X)))
    return found


def by_grad(rule):
    return gr.grad(rule)


def by_library(rule):
    """The same declaration, as a function with that signature and a library's rule."""

    @functools.wraps(rule)
    def function(*args, **kwargs):
        return rule(*args, **kwargs)[0]

    def library_rule(f, /, *args, **kwargs):
        value, pullback = rule(*args, **kwargs)
        return value, lambda g: (None, *pullback(g))

    library = gr.RuleLibrary("test")
    library.rrule(function)(library_rule)
    return gr.grad_from_rule(library=library)(function)


@pytest.fixture(params=[by_grad, by_library])
def declare(request):
    return request.param


class Scale:
    def __init__(self, factor):
        self.factor = factor


def test_typed_star_args(declare):
    @declare
    def f(x, *scales: Scale):
        factor = 3 + sum(scale.factor for scale in scales)
        return 4 * x, lambda g: (factor * g, *[None] * len(scales))

    assert slope(f) == 3
    assert slope(f, Scale(10), Scale(20)) == 33
    with pytest.raises(gr.NoRuleError, match=r"\*scales: .*Scale.*does not accept this str"):
        slope(f, Scale(10), "big")


def test_defaults_are_applied_and_counted(declare):
    @declare
    def f(x, k=3, /, m=1, *, n=1, **more):
        return 4 * x, lambda g: (k * m * n * more.get("extra", 1) * g, None, None)

    assert [slope(f), slope(f, 5), slope(f, m=2), slope(f, n=7, extra=2)] == [3, 5, 6, 42]


def test_tracked_positional_parameter_passed_by_name(declare):
    @declare
    def f(a, b):
        return 4 * b, lambda g: (None, 3 * g)

    assert slope(lambda x: f(b=x, a=1)) == 3


def test_the_functions_default_wins_over_the_library_rules():
    def rule(f, x, k=50, *, n=70, own=2):
        return f(x, k, n=n), lambda g: (None, k * n * own * g, None)

    @gr.grad_from_rule(rule=rule)
    def f(x, k=3, *, n=5):
        return 4 * x

    def theirs(x, k=7, *, n=11):
        return 4 * x

    @gr.grad_from_rule(of=theirs, rule=rule)
    def silent_about_defaults(x): ...

    assert slope(f) == 3 * 5 * 2
    assert slope(silent_about_defaults) == 7 * 11 * 2


def test_type_variables_in_every_place(declare):
    @declare
    def in_tracked(x: gr.TrackedArray[T]):
        return 4 * x, lambda g: (3 * g,)

    @declare
    def in_untracked(x, k: T):
        return 4 * x, lambda g: (3 * g, None)

    @declare
    def in_default(x, k: T = 1):
        return 4 * x, lambda g: (3 * g, None)

    @declare
    def in_keyword(x, *, k: T = 1):
        return 4 * x, lambda g: (3 * g,)

    @declare
    def bounded(x: NDArray[Real], k: Real):
        return 4 * x, lambda g: (3 * g, None)

    @declare
    def nested(x, items: list[T], one: T):
        return 4 * x, lambda g: (3 * g, None, None)

    assert slope(in_tracked) == slope(in_untracked, "a") == slope(in_default) == 3
    assert slope(in_keyword, k="a") == slope(bounded, np.float64(1)) == 3
    assert slope(nested, [1, 2], 3) == 3
    for f, *args in [(bounded, np.float32(1)), (bounded, 1), (nested, [1, "a"], 1)]:
        with pytest.raises(gr.NoRuleError):
            slope(f, *args)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_pep_695(declare, future):
    names = {"gr": gr, "np": np, "NDArray": NDArray, "declare": declare}
    source = f"""{future}
type Vector[S] = NDArray[S]
@declare
def f[T: np.floating](x: gr.TrackedArray[T], w: Vector[T]):
    return 4 * x, lambda g: (3 * g, None)
"""
    exec(source, names)
    assert slope(names["f"], X) == 3
    with pytest.raises(gr.NoRuleError):
        slope(names["f"], X.astype(np.float32))


def test_string_annotations_with_local_and_later_types(declare):
    class Local:
        pass

    @declare
    def f(x: "gr.TrackedArray", a: "Local", b: "list[Later]"):
        return 4 * x, lambda g: (3 * g, None, None)

    class Later:
        pass

    assert slope(f, Local(), [Later()]) == 3
    with pytest.raises(gr.NoRuleError):
        slope(f, Later(), [])


def test_an_annotation_that_names_nothing(declare):
    @declare
    def f(x: "Nowhere"):  # noqa: F821
        return 4 * x, lambda g: (3 * g,)

    with pytest.raises(gr.SignatureError, match="Nowhere"):
        slope(f)


@pytest.mark.parametrize("zero", [None, gr.ZeroTangent(), gr.NoTangent(), gr.Thunk(lambda: None)])
@pytest.mark.parametrize("x", [X, 2.0])
def test_zero_tangents(declare, zero, x):
    @declare
    def f(a, b):
        return 4 * a + 4 * b, lambda g: (zero, 3 * g)

    da, db = gr.gradient(lambda a, b: np.sum(f(a, b)), (0, 1))(x, x)
    np.testing.assert_array_equal(da, 0 * x, strict=True)
    np.testing.assert_array_equal(db, 0 * x + 3, strict=True)


def test_parameters_named_like_the_librarys_own(declare):
    @declare
    def f(f, args, of, self, function=1, *, kwargs=1, rule=1, cls=1):
        return 4 * f, lambda g: (args * of * self * kwargs * rule * cls * g, *[None] * 4)

    assert slope(lambda x: f(f=x, args=2, of=3, self=5, kwargs=7, rule=11, cls=13)) == 30030


def test_methods_of_every_kind(declare):
    class Model:
        @declare
        def method(self, x):
            return 4 * x, lambda g: (None, 3 * g)

        @classmethod
        @declare
        def of_class(cls, x):
            return 4 * x, lambda g: (None, 5 * g)

        @staticmethod
        @declare
        def static(x):
            return 4 * x, lambda g: (6 * g,)

        @declare
        def __call__(self, x):
            return 4 * x, lambda g: (None, 7 * g)

    m = Model()
    assert [slope(f) for f in (m.method, m.of_class, Model.of_class, m.static, m)] == [
        3,
        5,
        5,
        6,
        7,
    ]
    np.testing.assert_array_equal(m.method(X), 4 * X)


def test_decorator_above_classmethod_and_rule_added_later():
    class Model:
        @gr.primitive
        @classmethod
        def make(cls, x):
            return 4 * x

    @gr.grad(of=Model.make)
    def rule(cls, x):
        return cls.make(x), lambda g: (None, 3 * g)

    assert slope(Model.make) == 3


def test_callable_dataclasses(declare):
    @dataclass(frozen=True)
    class Linear:
        w: float
        name: str = "layer"

        @declare
        def __call__(self, x):
            return 4 * self.w * x, lambda g: (Linear(3 * np.sum(g * x), None), None)

    assert gr.gradient(lambda m: np.sum(m(X)))(Linear(2.0)) == Linear(9.0, None)


def test_a_library_rule_gets_a_callable_dataclass_as_f():
    def rule(f, x):
        return f(x), lambda g: (type(f)(3 * np.sum(g * x)), None)

    @dataclass
    class Declared:
        w: float

        @gr.grad_from_rule(rule=rule)
        def __call__(self, x):
            return 4 * self.w * x

    @dataclass
    class Theirs:
        w: float

        def __call__(self, x):
            return 4 * self.w * x

    def through_instance(w):
        @gr.grad_from_rule(of=Theirs(w), rule=rule)
        def layer(x): ...

        return np.sum(layer(X))

    assert gr.gradient(lambda w: np.sum(Declared(w)(X)))(2.0) == 9
    assert gr.gradient(through_instance)(2.0) == 9
    assert gr.gradient(gr.gradient(lambda w: through_instance(w) ** 2))(2.0) == 2 * 81


@pytest.mark.parametrize("imported", [False, True])
def test_constructors(imported):
    def new_class():
        @dataclass
        class Box:
            value: float

            def __post_init__(self):
                self.value = 4 * self.value

        return Box

    def give_rule(cls, factor):
        def rule(f, value):
            return f(value), lambda g: (None, factor * g.value)

        if imported:
            assert gr.grad_from_rule(of=cls, rule=rule)(lambda value: ...) is cls
        else:
            gr.grad(of=gr.primitive(cls))(lambda value: (cls(value), lambda g: (factor * g.value,)))

    first, second, third = new_class(), new_class(), new_class()
    give_rule(first, 3)
    give_rule(second, 5)
    child = type("Child", (first,), {})
    for cls, expected in [(first, 3), (second, 5), (third, 4), (child, 4)]:
        assert gr.value_and_gradient(lambda x, cls=cls: cls(x).value)(2.0) == (8, expected)
        assert type(cls(1.0)) is cls
    assert list(inspect.signature(first).parameters) == ["value"]


def test_dataclass_above_primitive_and_named_tuples():
    @dataclass
    @gr.primitive
    class Point:
        x: float

    @gr.primitive
    class Pair(NamedTuple):
        a: float
        b: float = 1.0

    gr.grad(of=Point)(lambda x: (Point(x), lambda g: (3 * g.x,)))
    gr.grad(of=Pair)(lambda a, b: (Pair(a, b), lambda g: (5 * g.a, g.b)))
    assert gr.gradient(lambda x: Point(x).x + Pair(x).a)(1.0) == 8
    assert Point(1.0) == Point(1.0)


def test_functions_reached_through_a_module(declare):
    theirs = types.ModuleType("theirs")
    theirs.plain = lambda x: 4 * x
    theirs.ruled = declare(lambda x: (4 * x, lambda g: (3 * g,)))

    @gr.grad_from_rule(of=theirs.plain, rule=lambda f, x: (f(x), lambda g: (None, 5 * g)))
    def wrapped(x): ...

    assert [slope(theirs.ruled), slope(wrapped), slope(theirs.plain)] == [3, 5, 4]
    assert slope(gr.primitive(theirs.plain)) == 5


def test_some_arguments_tracked(declare):
    def never():
        raise AssertionError("evaluated for an untracked argument")

    @declare
    def f(x, a, b):
        return 4 * x, lambda g: (3 * g, gr.Thunk(never), gr.NotImplementedTangent("hard"))

    assert slope(f, X, X) == 3
    with pytest.raises(gr.NoRuleError, match="hard"):
        slope(lambda x: f(X, X, x))


def test_plain_calls_record_nothing(declare):
    @declare
    def f(x):
        return 4 * x, lambda g: (3 * g,)

    def loss(x):
        before = len(x._trace.entries)
        assert type(f(X)) is np.ndarray
        assert len(x._trace.entries) == before
        return np.sum(x)

    gr.gradient(loss)(X)


def test_a_wrapper_looks_like_its_function(declare):
    def original(x: float, /, k: int = 1, *, name: str = "a"):
        """The docstring."""
        return 4 * x, lambda g: (3 * g, None)

    f = declare(original)
    assert (f.__name__, f.__doc__, f.__module__) == ("original", "The docstring.", __name__)
    assert inspect.signature(f) == inspect.signature(original)
    assert copy.deepcopy(f) is copy.copy(f) is f


def test_cloudpickle_keeps_the_rule(declare):
    @declare
    def f(x: "gr.TrackedArray"):
        return 4 * x, lambda g: (3 * g,)

    slope(f)
    assert slope(cloudpickle.loads(cloudpickle.dumps(f))) == 3


MAIN = """
import math, pickle, subprocess, sys
import cloudpickle, gradrules as gr
import theirs

@gr.grad
def ruled(x):
    return 4 * x, lambda g: (3 * g,)

@gr.primitive
def recursive(x):
    return 4 * x

@gr.grad(of=recursive)
def recursive_rule(x):
    return recursive(x), lambda g: (5 * g,)

@gr.grad_from_rule
def imported(x):
    return 4 * x

@gr.default_library.rrule(imported)
def imported_rule(f, x):
    return f(x), lambda g: (None, 6 * g)

erf = gr.primitive(math.erf)

@gr.scalar_rule(of=erf)
def erf_rule(y, x):
    return 7.0

functions = [ruled, recursive, imported, erf, theirs.shipped]
check = "print([float(gr.gradient(f)(1.0)) for f in pickle.load(sys.stdin.buffer)])"
if len(sys.argv) > 1:
    exec(check)
else:
    assert pickle.loads(pickle.dumps(theirs.shipped)) is theirs.shipped
    subprocess.run([sys.executable, __file__, "child"], input=pickle.dumps(functions))
    bare = "import pickle, sys, gradrules as gr;" + check
    subprocess.run([sys.executable, "-c", bare], input=cloudpickle.dumps(functions))
"""


def test_pickles_carry_rules_to_another_process(tmp_path):
    shipped = "@gr.grad\ndef shipped(x):\n    return 4 * x, lambda g: (8 * g,)"
    (tmp_path / "theirs.py").write_text(f"import gradrules as gr\n{shipped}")
    (tmp_path / "main.py").write_text(MAIN)
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[3.0, 5.0, 6.0, 7.0, 8.0]"] * 2, done.stderr


def test_a_wrapped_c_function_pickles_by_value():
    assert pickle.loads(pickle.dumps(gr.nondifferentiable(math.floor)))(2.5) == 2


def test_scalar_rule_broadcasts_and_conjugates():
    f = gr.primitive(lambda a, b: a * b)
    gr.scalar_rule(of=f)(lambda y, a, b: (b, a))
    a, b = np.array([[1.0], [2.0]]), np.array([1j, 2.0, 3.0])
    _, pullback = gr.vjp(f, a, b)
    da, db = pullback(np.full((2, 3), 1j))
    np.testing.assert_array_equal(da, [[1.0], [1.0]], strict=True)
    np.testing.assert_array_equal(db, [3j, 3j, 3j])


def test_scalar_rule_mistakes():
    total = gr.primitive(lambda x: np.sum(x))
    gr.scalar_rule(of=total)(lambda y, x: 1.0)
    with pytest.raises(gr.TangentError, match="elementwise"):
        slope(total)
    f = gr.primitive(lambda a, b: a * b)
    gr.scalar_rule(of=f)(lambda y, a, b: b)
    with pytest.raises(gr.TangentError, match="2 partials"):
        slope(f, X)


def test_nondifferentiable_and_stop_gradient_hold_at_every_level():
    frozen = gr.nondifferentiable(lambda x, *, k: math.exp(x) * k)
    assert gr.gradient(lambda x: x * frozen(x, k=x))(1.0) == math.e
    cube = lambda x: x * x * gr.stop_gradient({"x": x})["x"]  # noqa: E731
    assert gr.gradient(gr.gradient(cube))(5.0) == 10


def _async():
    async def f(x):
        return x

    return f


def _generator(x):
    yield x


def _two(x, k=2):
    return x


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (lambda: gr.grad(lambda: 1), "no positional parameter"),
        (lambda: gr.grad(lambda *, x: 1), "no positional parameter"),
        (lambda: gr.grad_from_rule(lambda **kw: 1), "no positional parameter"),
        (lambda: gr.primitive(lambda: 1), "no positional parameter"),
        (lambda: gr.scalar_rule(of=np.sin)(lambda y: 1), "the result, then"),
        (lambda: gr.default_library.rrule(_two)(lambda f: 1), "the function, then"),
        (lambda: gr.grad(3), "takes a function"),
        (lambda: gr.grad_from_rule(Scale), "takes a function"),
        (lambda: gr.primitive("f"), "takes a function"),
        (lambda: gr.grad(_async()), "async or a generator"),
        (lambda: gr.grad_from_rule(_generator), "async or a generator"),
        (lambda: gr.grad(of=_two), r"gr.primitive\(_two\)"),
        (lambda: gr.scalar_rule(of=math.sin), "can never reach a rule"),
        (lambda: gr.grad(of=np.asarray), "can never reach a rule"),
        (lambda: gr.scalar_rule(_two), "of=f"),
        (lambda: gr.grad(_two, argnums=1), "gr.gradient"),
        (lambda: gr.grad(mode="backward"), "reverse"),
        (lambda: gr.grad(of=gr.primitive(_two))(lambda x, k=3: 1), "default 3"),
        (lambda: gr.grad_from_rule(of=_two)(lambda x, k=3: ...), "default 3"),
        (lambda: gr.grad_from_rule(of=_two)(lambda x: 2 * x), "would never run"),
        (lambda: gr.grad_from_rule(lambda x: ...), "no body"),
        (lambda: gr.grad_from_rule(rule=_two, library={}), "not both"),
        (lambda: gr.grad_from_rule(library=_two), "RuleLibrary"),
    ],
)
def test_bad_declarations(declaration, message):
    with pytest.raises(gr.SignatureError, match=message) as caught:
        declaration()
    assert "test_decorators.py" in str(caught.value)


def test_grad_in_the_sense_of_jax():
    with pytest.raises(gr.GradRulesError, match=r"gr\.gradient"):
        gr.grad(lambda x: x**2)(3.0)
