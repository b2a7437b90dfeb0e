from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import pytest
import scipy.special
import typeguard
from numpy.typing import ArrayLike, NDArray

import gradrules as gr

T = TypeVar("T")
Text = TypeVar("Text", str, bytes)
X = np.array([1.0, 2.0])


class Sized(Protocol):
    def size_of(self) -> int: ...


class Thing:
    def size_of(self):
        return 1


def slope(f, *args, x=X, **kwargs):
    return np.ravel(gr.gradient(lambda x: np.sum(f(x, *args, **kwargs)))(x))[0]


@pytest.fixture(params=["grad", "grad_from_rule"])
def overloaded(request):
    """A function of slope 4, with a rule of slope 10, 11, ... for each signature given."""

    def build(*signatures):
        f = gr.primitive(lambda *args: 4 * args[0])
        for factor, signature in enumerate(signatures, 10):

            def rule(*args, factor=factor):
                return 4 * args[0], lambda g: (factor * g, *[None] * (len(args) - 1))

            def library_rule(f, *args, rule=rule):
                value, pullback = rule(*args)
                return value, lambda g: (None, *pullback(g))

            names = {**globals(), "rule": rule}
            if request.param == "grad":
                passed = ", ".join(part.partition(":")[0] for part in signature.split("; "))
                exec(f"def declared({signature.replace(';', ',')}): return rule({passed})", names)
                gr.grad(of=f)(names["declared"])
            else:
                exec(f"def declared({signature.replace(';', ',')}): ...", names)
                gr.grad_from_rule(of=f, rule=library_rule)(names["declared"])
        return f

    return build


@pytest.mark.parametrize(
    ("wide", "narrow", "only_wide", "both"),
    [
        (Any, float, "a", 1.0),
        (float, int, np.float32(1), np.int64(1)),
        (complex, float, 1j, 1),
        (int, bool, 1, True),
        (type, type[int], str, int),
        (int | str, str, 1, "a"),
        (str, Literal["fast"], "slow", "fast"),
        (np.ndarray, NDArray[np.float32], X, X.astype(np.float32)),
        (NDArray[np.floating], NDArray[np.float32], X, X.astype(np.float32)),
        (ArrayLike, float, [1.0], 1.0),
        (Sequence[float], list[int], [1, 2.0], [1, 2]),
        (tuple[int, ...], tuple[int, int], (1,), (1, 2)),
        (dict, dict[str, int], {"a": 1, "b": "c"}, {"a": 1}),
        (object, Sized, 1, Thing()),
        (T, Text, 1, b"a"),
        (object, Callable[[int], int], 1, abs),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_narrower_signature_wins(overloaded, monkeypatch, wide, narrow, only_wide, both, order):
    monkeypatch.setitem(globals(), "Hints", {"wide": wide, "narrow": narrow})
    f = overloaded(*["x; k: Hints['wide']", "x; k: Hints['narrow']"][::order])
    with typeguard.suppress_type_checks():
        assert [slope(f, only_wide), slope(f, both), slope(f, only_wide)] == [
            *[10, 11][::order],
            [10, 11][::order][0],
        ]


def test_tracked_annotations(overloaded):
    f = overloaded(
        "x; y",
        "x: gr.TrackedScalar; y",
        "x: gr.TrackedArray[np.float32]; y",
        "x: gr.TrackedArray[np.float64]; y: gr.Tracked",
    )
    assert [slope(f, X), slope(f, 1.0, x=2.0), slope(f, X, x=X.astype("f"))] == [10, 11, 12]
    assert slope(lambda x: f(x, x)) == 13


def test_a_value_that_prepare_only_traces_is_not_tracked(overloaded, engine):
    f = overloaded("x; y: np.ndarray", "x; y: gr.TrackedArray")
    assert gr.prepare(gr.gradient(lambda x, y: np.sum(f(x, y))), engine=engine)(X, X)[0] == 10


def test_a_fixed_parameter_beats_star_args(overloaded):
    f = overloaded("x; *rest", "x; y", "x")
    assert [slope(f), slope(f, 1), slope(f, 1, 2)] == [12, 11, 10]


def test_a_repeated_type_variable_is_narrower(overloaded):
    f = overloaded("x; a: T; b: T", "x; a; b")
    assert [slope(f, 1, 2), slope(f, 1, "b")] == [10, 11]


def test_a_tie_names_the_signature_that_settles_it(overloaded):
    tied = ["x: gr.TrackedArray; k", "x; k: int"]
    with pytest.raises(gr.AmbiguousRuleError, match=r"for \(x: TrackedArray, k: int\) to settle"):
        slope(overloaded(*tied), 1)
    assert slope(overloaded(*tied, "x: gr.TrackedArray; k: int"), 1) == 12


def test_declaring_a_signature_again_replaces_it(overloaded):
    assert slope(overloaded("x: NDArray[T]; k: T", "a: NDArray[T]; b: T"), 1.0) == 11


def test_no_match_lists_each_signature(overloaded):
    with pytest.raises(gr.NoRuleError) as caught:
        slope(overloaded("x; k: int", "x"), "a")
    assert "`k: int` does not accept this str" in str(caught.value)
    assert "takes 1 positional, not 2" in str(caught.value)


def test_stubs_that_lead_to_one_rule_are_no_tie():
    library = gr.RuleLibrary("test")
    f = gr.primitive(lambda a, b: 4 * a * b)

    @gr.grad_from_rule(of=f, library=library)
    def left(a: gr.Tracked, b): ...

    @gr.grad_from_rule(of=f, library=library)
    def right(a, b: gr.Tracked): ...

    with pytest.raises(gr.NoRuleError, match=r"RuleLibrary\('test'\) has none"):
        slope(f, 1.0)
    library.rrule(f)(lambda f, a, b: (f(a, b), lambda g: (None, 3 * g, 5 * g)))
    assert slope(lambda x: f(x, x)) == 8


def test_a_library_chooses_among_its_signatures():
    @gr.grad_from_rule
    def f(x):
        return 4 * x

    @gr.default_library.rrule(f)
    def for_arrays(f, x: np.ndarray):
        return f(x), lambda g: (None, 3 * g)

    @gr.default_library.rrule(f)
    def for_numbers(f, x: float):
        return f(x), lambda g: (None, 5 * g)

    assert [slope(f), slope(f, x=1.0)] == [3, 5]


def test_a_primitive_without_a_rule():
    with pytest.raises(gr.NoRuleError, match=r"@gr.grad\(of="):
        slope(gr.primitive(lambda x: x))


@pytest.mark.usefixtures("numpy_rules_restored")
def test_rules_for_numpy_win_where_they_fit():
    @gr.grad(of=np.sum)
    def sum_rule(a: NDArray[np.float32], axis=None):
        return np.sum(a, axis), lambda g: (np.full(a.shape, 3 * g), None)

    @gr.scalar_rule(of=np.multiply)
    def multiply_rule(y, a: int, b):
        return None, 5.0

    gr.scalar_rule(of=scipy.special.erf)(lambda y, x: 7.0)
    single = X.astype("f")
    assert [gr.gradient(lambda x: x.sum())(x)[0] for x in (single, X)] == [3, 1]
    assert gr.gradient(lambda x: np.sum(x, keepdims=True)[0])(single)[0] == 1
    assert [slope(lambda x: 4 * x), slope(lambda x: 4.0 * x)] == [5, 4]
    assert slope(scipy.special.erf) == 7


@pytest.mark.parametrize("call", [lambda f, x: f(X, k=x), lambda f, x: f(x, other=[x])])
def test_a_tracked_keyword_is_refused(call):
    f = gr.grad(lambda x, *, k=1, **more: (x * k, lambda g: (g * k,)))
    with pytest.raises(gr.EscapeError, match="positional"):
        slope(lambda x: call(f, x))
