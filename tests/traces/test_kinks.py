"""Higher derivatives at a kink are right, or told."""

import math
import warnings

import numpy as np
import pytest
from scipy.spatial import distance

import gradrules as gr

R, F = gr.Reverse(), gr.Forward()
ORDERS = [(F, R), (R, R), (F, F), (R, F)]
ZERO, OFF = np.zeros(2), np.array([0.3, -0.8])
norm = np.linalg.norm


def told(f, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(*args)
    return [str(w.message) for w in caught if w.category is gr.DerivativeWarning]


def hessian(f, backends):
    return gr.hessian(gr.overdub(f), backend=gr.SecondOrder(*backends))


def softmax_loss(x):
    z = np.outer([1.0, 2, 3], np.append(x, 0))
    z = z - z.max(axis=1, keepdims=True)
    return np.sum(np.log(np.sum(np.exp(z), axis=1)) - z[:, 0])


def huber(x):
    size = np.abs(x)
    return np.sum(np.where(size < 1, size**2, 2 * size - 1))


def matern(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)


def stored(x):
    y = np.zeros_like(x)
    y[0] = abs(x[0])
    return y @ y


SIZES = {
    "abs": lambda x: np.abs(x),
    "complex": lambda x: np.abs(x[0] + 1j * x[1]),
    "norm": norm,
    "norm of rows": lambda x: norm(np.diag(x), axis=1, keepdims=True),
    "hypot": lambda x: np.hypot(x[0], x[1]),
    "math.hypot": lambda x: math.hypot(x[0], x[1]),
    "math.dist": lambda x: math.dist(x, (0, 0)),
    "sqrt": lambda x: np.sqrt(np.sum(x**2)),
    "half": lambda x: (x @ x) ** 0.5,
    "cdist": lambda x: distance.cdist(x[None], np.zeros((1, 2))),
    "pdist": lambda x: distance.pdist(np.stack([x, 0 * x]))[0],
    "std": lambda x: np.std(np.concatenate([x, -x])) * 2**0.5,
}
SQUARES = [
    lambda r: r**2,
    lambda r: r * r,
    np.square,
    lambda r: 0.5 * r * r * 2,
    lambda r: -4 * np.exp(-((r / 2) ** 2)),
    lambda r: r**2 + r**4,
]


@pytest.mark.parametrize("backends", ORDERS)
@pytest.mark.parametrize("name", SIZES)
def test_the_square_of_a_size_is_right_at_zero(name, backends):
    for square in SQUARES:
        derivative = hessian(lambda x, square=square: np.sum(square(SIZES[name](x))), backends)
        fast = gr.prepare(derivative, engine="numpy")
        fast(OFF)
        assert derivative(ZERO) == pytest.approx(2 * np.eye(2))
        assert fast(ZERO) == pytest.approx(2 * np.eye(2))


@pytest.mark.parametrize("backend", [R, F])
@pytest.mark.parametrize("size", [abs, lambda t: np.hypot(t, 0), lambda t: norm(t * np.eye(2)[0])])
def test_at_every_order(size, backend):
    f = lambda t: np.exp(-(size(t) ** 2))  # noqa: E731
    for expected in (0, -2, 0, 12):
        f = gr.derivative(f, backend=backend)
        assert f(0.0) == pytest.approx(expected)


def test_the_value_keeps_its_bits():
    x = np.append(0, np.random.default_rng(0).normal(size=50))
    f = lambda x: (np.hypot(x, 3 * x) / 7) ** 2  # noqa: E731
    value, _ = gr.jvp(lambda x: gr.jvp(f, (x,), (x + 1,))[0], (x,), (x + 1,))
    assert value.tobytes() == f(x).tobytes()


def test_a_program_serves_zero_wherever_it_was_traced():
    program = gr.trace(gr.hessian(lambda x: norm(x) ** 2), OFF)
    assert program(ZERO) == pytest.approx(2 * np.eye(2))


def test_a_size_that_was_written_to_is_no_longer_one():
    def f(x):
        r = np.abs(x)
        r[:] = 3 * x
        return np.sum(r**2)

    assert gr.hessian(f)(ZERO) == pytest.approx(18 * np.eye(2))


KINKS = {
    **{name: lambda x, size=size: np.sum(matern(size(x))) for name, size in SIZES.items()},
    "bare": lambda x: abs(x[0]),
    "stored": stored,
    "hinge": lambda x: np.sum(np.maximum(x, 0) ** 2),
    "softplus": lambda x: np.maximum(x[0], 0) + np.log1p(np.exp(-abs(x[0]))),
    "clip": lambda x: np.sum(np.clip(x, 0, 1)),
    "max": lambda x: x.max() ** 2,
    "sort": lambda x: np.sort(x)[0] ** 2,
    "partition": lambda x: np.partition(x, 1)[0],
    "square of a tie": lambda x: np.maximum(x[0] - x[1], x[1] - x[0]) ** 2,
    "range": lambda x: x.max() - x.min(),
    "square of a range": lambda x: np.ptp(x) ** 2,
    "square of a mirrored range": lambda x: (x.max() + (-x).max()) ** 2,
    "square of a gap": lambda x: np.diff(np.sort(x))[0] ** 2,
    "running maximum": lambda x: (np.maximum.accumulate(x)[1] - x.mean()) ** 2,
    "knot": lambda x: np.interp(x[0], [-1, 0, 1], [1, 0, 1]) ** 2,
    "quantile": lambda x: np.quantile([0, 1.0, 3], 0.5 + x[0]),
    "sign": lambda x: np.sum((-2 * np.sign(x) * x) ** 2),
    "floor": lambda x: np.maximum(norm(x), 1e-12) ** 2,
    "floor of a square": lambda x: np.clip(x @ x, 1e-12, None),
    "one weight of zero": lambda x: np.sum([0, 1.0] * np.abs(x)),
    "checkpoint": gr.checkpoint(lambda x: np.sum(np.exp(np.abs(x)))),
}


@pytest.mark.parametrize("backends", ORDERS)
@pytest.mark.parametrize("name", KINKS)
def test_any_other_use_is_told(name, backends):
    derivative = hessian(KINKS[name], backends)
    fast = gr.prepare(derivative, engine="numpy")
    for f in (derivative, fast, fast):
        assert not told(f, OFF)
        (message,) = told(f, ZERO)
        assert "at test_kinks.py:" in message
        assert ("NaN" if name in ("sqrt", "half") else "exactly at a kink") in message


def test_first_derivatives_follow_the_convention_and_sparse_hessians_tell():
    assert gr.gradient(KINKS["softplus"])(ZERO).tolist() == [0.5, 0]
    assert len(told(gr.hessian(KINKS["hinge"], backend=gr.Sparse()), ZERO)) == 1
    assert len(told(gr.hvp(KINKS["hinge"]), ZERO, OFF)) == 1


@pytest.mark.parametrize("backends", [(F, F), (R, F)])
@pytest.mark.parametrize("size", [lambda a: norm(a, 2), lambda a: np.linalg.svd(a).S[0]])
def test_a_singular_value_of_zero_is_told(size, backends):
    assert len(told(hessian(lambda x: size(x[None]) ** 2, backends), ZERO)) == 1


@pytest.mark.parametrize("backends", ORDERS)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: norm(x) * norm(x),
        lambda x: np.sum(abs(x) * abs(x)),
        lambda x: (r := abs(x)) @ r,
        lambda x: np.sum(np.stack([abs(x[0]), x[1], np.float64(2)]) ** 2),
        lambda x: np.sum(np.array([abs(x[0]), abs(x[1])]) ** 2),
        lambda x: (norm(x) - 0.0) ** 2,
        lambda x: np.sum((abs(x + np.array([0, 2])) - [0, 1.0]) ** 2),
        lambda x: np.sum(abs(x).astype(float) ** 2),
        lambda x: np.sum(np.where([True, False], abs(x), x) ** 2),
        lambda x: np.sum(distance.squareform(distance.pdist(np.stack([x, 0 * x]))) ** 2) / 2,
        lambda x: x @ x + 0.0 * np.exp(abs(x[0])),
    ],
)
def test_other_spellings_of_a_square(f, backends):
    derivative = hessian(f, backends)
    fast = gr.prepare(derivative, engine="numpy")
    fast(OFF)
    for g in (derivative, fast, gr.trace(derivative, ZERO)):
        assert g(ZERO) == pytest.approx(2 * np.eye(2))


def test_a_replay_sees_a_weight_leave_zero():
    fast = gr.prepare(gr.hessian(lambda x, weight: x @ x + weight * abs(x).sum()))
    assert fast(ZERO, 0.0) == pytest.approx(2 * np.eye(2))
    assert len(told(fast, ZERO, 0.5)) == 1


def test_the_same_call_twice_gives_two_arrays():
    def f(x):
        first, second = np.abs(x), np.abs(x)
        first[:] = 3 * x
        return np.sum(first**2 + second**2 + np.abs(x) ** 2)

    assert gr.hessian(f)(ZERO) == pytest.approx(22 * np.eye(2))


def logsumexp(x):
    z = np.outer([1.0, 2], x)
    shifted = z - z.max(axis=1, keepdims=True)
    return np.sum(z.max(axis=1) + np.log(np.sum(np.exp(shifted), axis=1)))


def over_pairs(size):
    return lambda x: np.sum(matern(size((x + np.array([0, 1.0]))[:, None])))


@pytest.mark.parametrize("backends", ORDERS)
@pytest.mark.parametrize(
    "f",
    [
        softmax_loss,
        logsumexp,
        huber,
        lambda x: np.sum((np.sign(x) * np.maximum(np.abs(x) - 1, 0) - x) ** 2),
        lambda x: np.interp(x[0], [-1, 0, 1], [-1, 0, 1]) ** 2,
        lambda x: np.sum(np.interp([0, 1.0], [0, 1], x) ** 2),
        over_pairs(lambda z: np.maximum(np.abs(z - z.T), 1e-12)),
        over_pairs(lambda z: np.sign(z - z.T) * (z - z.T)),
        over_pairs(lambda z: distance.cdist(z, z)),
        over_pairs(lambda z: np.abs(z - z.T)),
        over_pairs(lambda z: norm(z[:, None] - z, axis=-1)),
        lambda x: np.sum(np.maximum(np.maximum(x - [1, -1], 0), 0) ** 2),
        lambda x: np.sum(x**2) * (np.abs(x).max() < 1),
        lambda x: np.sum(np.sinc(x)) + norm(x + np.array([0, 1.0])),
    ],
)
def test_a_kink_that_does_not_move_or_does_not_matter(f, backends):
    gradient, h = gr.gradient(gr.overdub(f)), 1e-6
    expected = [(gradient(h * e) - gradient(-h * e)) / (2 * h) for e in np.eye(2)]
    assert hessian(f, backends)(ZERO) == pytest.approx(np.array(expected), abs=1e-4)
