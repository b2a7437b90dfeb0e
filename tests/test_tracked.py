import copy
import enum
import math
import numbers
import pickle
from collections import abc
from fractions import Fraction

import numpy as np
import pytest
from habits import assert_as_plain
from support import assert_close, central_differences

import gradrules as gr

X = np.array([1.0, 2.0, 3.0])


def _fill(x):
    plain = np.zeros(3)
    plain[0] = x[0]


def _fill_slice(x):
    np.zeros(3)[:] = x


def _add_in_place(x):
    plain = np.zeros(3)
    plain += x


@pytest.mark.parametrize(
    "leak",
    [
        lambda x: float(x[0]),
        lambda x: complex(x[0]),
        lambda x: math.sin(x[0]),
        lambda x: np.float64(x[0]),
        lambda x: np.asarray(x, dtype=float),
        lambda x: np.array([x[0], 1.0], dtype=float),
        lambda x: np.array([x[0] * 1j]),
        lambda x: np.sin(x, out=np.empty(3)),
        lambda x: pickle.dumps(x),
        lambda x: {x[0]: 1},
        _fill,
        _fill_slice,
        _add_in_place,
    ],
)
def test_what_would_drop_a_derivative_raises(leak):
    with pytest.raises(gr.EscapeError, match=r"at test_tracked\.py:\d+"):
        gr.gradient(leak)(X)


@pytest.mark.parametrize("use", [lambda t: t * 2, lambda t: t > 0, np.sum, gr.stop_gradient])
def test_a_value_kept_after_its_trace(use):
    kept = []
    gr.gradient(lambda x: kept.append(x) or np.sum(x))(X)
    with pytest.raises(gr.EscapeError, match="had ended"):
        use(kept[0])
    with pytest.raises(gr.EscapeError, match="had ended"):
        gr.gradient(lambda x: np.sum(x * kept[0]))(X)


def test_a_function_with_no_rule():
    with pytest.raises(gr.NoRuleError, match=r"(?s)np\.packbits.*test_tracked\.py"):
        gr.gradient(lambda x: np.packbits(x))(X)


def test_numpys_own_error_on_object_arrays_gets_advice():
    with pytest.raises(TypeError) as caught:
        gr.gradient(lambda x: np.sum(np.sin(np.array([x[0], 1.0]))))(X)
    assert "np.stack" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.mean([x[0], x[1] ** 2]),
        lambda x: np.var([1.0, x[0], x[1]]),
        lambda x: np.sum(np.sin(np.asarray(x)) * x),
        lambda x: np.sum(x * [x[1], 1.0, 2]),
        lambda x: sum(x) * max(x) / min(*x),
        lambda x: x[0] * int(x[2] + 0.5) * round(x[1]) * math.floor(x[1] + 0.5),
        lambda x: x[0] ** 2 if isinstance(x, np.ndarray) and np.isscalar(x[0]) else 0.0,
        lambda x: x[1] * len(f"{x[0]:.1f} {len(x)}"),
        lambda x: np.sum(copy.deepcopy({"x": x})["x"] ** 2),
    ],
)
def test_ordinary_python_takes_the_plain_path(f):
    value, gradient = gr.value_and_gradient(f)(X)
    assert value == f(X)
    assert_close(gradient, central_differences(f, X), 1e-9)


def test_the_shape_cannot_be_assigned():
    with pytest.raises(gr.NoRuleError, match="reshape"):
        gr.gradient(lambda x: setattr(x, "shape", (3, 1)))(X)


class Doubler:
    """NumPy hands it one element at a time."""

    def __rmul__(self, other):
        return 2 * other + np.ndim(other)


class Deferred(Doubler):
    __array_ufunc__ = None


class Prior(Doubler):
    __array_priority__ = 100

    def __array__(self, dtype=None, copy=None):
        return np.ones(3)


class Units(np.lib.mixins.NDArrayOperatorsMixin):
    def __array__(self, dtype=None, copy=None):
        return np.ones(3)

    def __array_ufunc__(self, ufunc, method, *inputs):
        return ufunc(*[1000.0 if x is self else x for x in inputs])


def _kinds(value):
    kinds = (np.ndarray, float, int, numbers.Real, np.floating, abc.Iterable, abc.Sized)
    return [*[isinstance(value, kind) for kind in kinds], np.isscalar(value), np.iterable(value)]


def _objects_in_place(x):
    objects = np.array([x[0], 1.0, x[2]])
    objects += x
    objects *= x[1]
    x *= objects if objects.dtype != object else np.stack(list(objects))
    return objects, x


def _write_after_asarray(x):
    seen, kept = np.asarray(x), np.array(x)
    x[0] = x[1] ** 2
    return seen * x, kept


def _zero_dimensional(x):
    a = x[:1].reshape(())
    a += x[1]
    a[...] = a[()] * a
    return a, x, a.item(), _kinds(a), a.flat[0], len(f"{a:.2f}")


HABITS = [
    lambda x: (x, _kinds(x), _kinds(x[0]), _kinds(x[0] > 0), _kinds(x.argmax())),
    lambda x: (list(reversed(x)), sorted(x), sorted(x, key=abs), [*x], max(x), min(x), sum(x)),
    lambda x: (round(x[0], 1) * x, divmod(x, 0.43), divmod(5, x[1]), pow(x, 2), pow(2, x[0])),
    lambda x: x * len("%.1f %d %s %g" % (x[0], x[1], x.shape, x[2] * 0)),  # noqa: UP031
    lambda x: (copy.copy(x), copy.deepcopy([x, x[0]])),
    lambda x: (x, x == None, x != None, x[0] == None, x == "a", x[0] != "a"),  # noqa: E711
    lambda x: (x, x == object(), x[0] < Fraction(1, 2), x[0] in [None, "a", x[0]], 9.0 in x),
    lambda x: (x * Doubler(), x[0] * Doubler(), x * Deferred(), x * Prior()),
    lambda x: (x * Units(), Units() * x, np.add(x, Units())),
    lambda x: (x * Fraction(1, 3), Fraction(1, 3) * x[0], x[0] ** Fraction(2)),
    lambda x: [x[0]] * (x.argmax() + 1),
    lambda x: (np.array([x, x**2]) @ x, np.array([x[0], 2.0, 1]) * x, np.array([x, [1, 2, 3]]).T),
    lambda x: [f([x[0], x[1], 0.5]) for f in (np.mean, np.var, np.std, np.median, np.linalg.norm)],
    lambda x: (np.dot([x[0], 1], [2, x[1]]), np.mean([x, x**2], axis=0), np.std([x, x**2], 0)),
    lambda x: (np.sum([x, x]), np.max([x[0], x[1]]), np.prod(list(x)), np.average(list(x))),
    lambda x: np.vectorize(lambda a, b: a * b if a > 0 else a**2)(x, x[0]),
    lambda x: np.log(x, out=np.zeros_like(x), where=x > 0),
    lambda x: np.divide(x, [0, 2, 0], out=x * x, where=[False, True, False]),
    lambda x: (np.add(x, 1, x), np.multiply(x, 2, dtype=complex).real, np.sin(x, casting="no")),
    _objects_in_place,
    _write_after_asarray,
    _zero_dimensional,
]


@pytest.mark.parametrize("habit", HABITS)
def test_habits_give_the_plain_value_eager_and_prepared(habit):
    assert_as_plain(habit, np.array([0.72, -1.31, 2.23]))


def test_an_object_array_cannot_become_complex():
    with pytest.raises(gr.EscapeError, match=r"np\.stack"):
        gr.gradient(lambda x: np.exp(1j * np.array([x[0], x[1]])).imag.sum())(X)

    def named(x):
        phase, _, _ = np.asarray(x)
        return np.exp(2j * phase).imag + (phase * 1j).imag

    assert_close(gr.gradient(named)(X), [2 * np.cos(2) + 1, 0, 0])


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize("kind", [float, np.float64])
def test_comparisons_give_the_bools_of_the_plain_call(backend, kind, engine):
    def f(a):
        return a**2 * ((-a < 0) + (2 * a > 1)) + a * ((np.sin(a) > 0) + (np.sin(a) < 2))

    gradient = gr.value_and_gradient(f, backend=backend)
    prepared = gr.prepare(gradient, engine=engine)
    for x in map(kind, (2.0, 0.25, 3.0)):
        count = (-x < 0) + (2 * x > 1)
        assert gradient(x) == prepared(x) == (f(x), 2 * x * count + 1)
        assert gr.hessian(f, backend=backend)(x) == 2 * count


@pytest.mark.parametrize(
    "three",
    [
        type("Metres", (float,), {})(3),
        type("Phasor", (complex,), {})(3),
        enum.IntEnum("Order", {"CUBIC": 3}).CUBIC,
        enum.Enum("Factor", {"SAFE": 3.0}, type=float).SAFE,
    ],
    ids=lambda three: type(three).__name__,
)
def test_a_constant_may_be_of_a_subclass_of_a_number(three):
    def f(x):
        return abs(three * x + three / x + x**three + three**x)

    reverse, forward = gr.gradient(f), gr.gradient(f, backend=gr.Forward())
    for gradient in (reverse, forward, gr.prepare(reverse, engine="numpy")):
        assert_close(gradient(2.0), 3 - 3 / 4 + 12 + 9 * math.log(3))


class Percent(float):
    def __rmul__(self, other):
        return other * float(self) / 100


@pytest.mark.parametrize(("number", "slope"), [(float, 0.05), (np.float64, 5)])
def test_a_subclass_of_float_on_the_right_goes_first_as_in_python(number, slope):
    def f(x):
        return number(x) * Percent(5)

    both = gr.value_and_gradient(gr.overdub(f))
    for run in (both, gr.prepare(both, engine="numpy")):
        assert_close(run(2.0), (f(2.0), slope))
