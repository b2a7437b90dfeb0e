"""Shapes, joins, constructors and writers beside NumPy: values, types, aliasing and errors."""

import io

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import if_numpy

import gradrules as gr
from gradrules.core.containers import flatten

X = np.arange(1.0, 25.0).reshape(2, 3, 4) ** 1.5
PADS = [
    (mode, options)
    for mode, choices in {
        "constant": [{"constant_values": ((1, 2), (3, 4))}],
        "edge": [{}],
        "wrap": [{}],
        "reflect": [{}, {"reflect_type": "odd"}],
        "symmetric": [{}, {"reflect_type": "odd"}],
        "median": [{}, {"stat_length": 2}],
        "minimum": [{"stat_length": ((1, 2), (3, 9))}],
        "linear_ramp": [{"end_values": (1, -2)}],
    }.items()
    for options in choices
]
CALLS = [
    lambda x: [np.reshape(a, (6, 4), order) for a in (x, x.T) for order in "CFA"],
    *if_numpy(
        (2, 1), lambda: [lambda x: [np.reshape(x, -1, copy=True), np.reshape(x, -1, copy=False)]]
    ),
    lambda x: [
        np.ravel(a, order)
        for a in (
            x,
            x.T,
            x[::-1],
            x.swapaxes(0, 1),
            x[..., ::2],
            np.broadcast_to(x[0].T, (2, 4, 3)),
        )
        for order in "CFAK"
    ],
    lambda x: [np.rot90(x, k, axes) for k in range(-1, 4) for axes in ((0, 1), (-1, 0))],
    lambda x: [np.rollaxis(x, a, s) for a in range(-1, 3) for s in range(-1, 4)],
    lambda x: [np.squeeze(x[:1, :1, :1]), np.squeeze(x[0, 0, 0]), np.flip(x[0, 0, 0])],
    lambda x: [np.atleast_3d(x[0], x[0, 0], x), np.broadcast_arrays(x, x[0, 0, 0])],
    lambda x: [np.broadcast_arrays(x[0, 0, 0]), np.meshgrid(x[0, 0]), np.roll(x, 0)],
    lambda x: [np.meshgrid(x[0, 0], x[0], copy=False, sparse=s) for s in (True, False)],
    lambda x: [np.diagonal(x, k, 1, 0) for k in (-5, 0, 1)] + [np.diag(x[0]), np.diag(x[0, 0, :0])],
    lambda x: [sliding_window_view(x, 2, 1), sliding_window_view(x[0, 0], 4)],
    lambda x: [np.tile(x, 1), np.tile(x[0, 0, 0], 2), np.repeat(x, 1), np.repeat(x[0, 0, 0], 2)],
    lambda x: [np.resize(x, x.shape), np.resize(x, 0), np.resize(x[:0], 2), np.pad(x, 0)],
    *if_numpy((2, 4), lambda: [lambda x: [np.pad(x, {1: 1, -1: (0, 2)})]]),
    lambda x: [np.pad(x[:0], 1), np.pad(x[0, 0, 0], 1)],
    *if_numpy(
        (2, 2),
        lambda: [
            lambda x: [np.trim_zeros(np.pad(x[0], 1), t, axis=a) for t in "fb" for a in (None, 1)]
        ],
    ),
    lambda x: [np.trim_zeros(x[0, 0]), np.trim_zeros(0 * x[0, 0])],
    lambda x: [np.take(x, 1, 0), np.take(x, [], 1), np.take(x, [-9, 9], 1, mode="clip")],
    lambda x: [np.take(x, True), np.take_along_axis(x, np.array([3, 3]), None)],
    lambda x: [np.block(x), np.block([x[0, 0, 0], 1]), np.block([[[x]], [[x]]]), np.hstack(x)],
    lambda x: [np.insert(x, i, 7, 1) for i in (0, [1], [], slice(2), X[0, :, 0] > 2)],
    lambda x: [np.insert(x[0], 1, x[1, :2], 0), np.insert(x[0], [1], x[1, :, :2], 1)],
    lambda x: [np.delete(x, i, -1) for i in (1, [], slice(0, 4, 2), x[0, 0] > 2)],
    lambda x: [np.array_split(x, 5, 1), np.split(x, [3, 1, -1], 2)],
    *if_numpy((2, 1), lambda: [lambda x: [np.unstack(x[0, 0])]]),
    lambda x: np.apply_along_axis(np.sum, 0, x[0, 0]),
    lambda x: [np.linspace(x[0, 0], 3, n, e, True) for n in (0, 1, 3) for e in (True, False)],
    lambda x: [np.linspace(-x[0, 0], 3, 4, dtype=int), np.full_like(x, x[1, 1, 1], int)],
    lambda x: [np.geomspace(x[0, 0], 9, n) for n in (0, 1, 2)],
    lambda x: [np.asarray(x, like=x), np.array(x, like=x), np.asfortranarray(x.T, like=x)],
    lambda x: [np.tri(2, like=x), np.identity(2, like=x), np.arange(3, like=x)],
    lambda x: [np.loadtxt(io.StringIO("1 2"), like=x), np.frombuffer(bytes(8), like=x)],
    lambda x: [np.ix_(x[0, 0] > 2, [1, 0]), np.ix_(x[0, 0]), np.tril_indices_from(x[0], 1)],
    lambda x: [np.argwhere(x), np.flatnonzero(x), np.diag_indices_from(x[0, :, :3])],
    *[
        lambda x, m=mode, o=options: [
            np.pad(a, width, m, **o)
            for a in (x[0], x[0, :1, :2])
            for width in (1, (3, 0), ((11, 2), (4, 13)))
        ]
        for mode, options in PADS
    ],
]


def described(call, x):
    x = x * 1
    leaves, structure = flatten(call(x))
    kinds = [isinstance(leaf, np.ndarray) for leaf in leaves]
    before = [np.copy(leaf) for leaf in leaves]
    x[...] = 2 * x  # views follow, and copies do not
    return structure, kinds, before + [np.copy(leaf) for leaf in leaves]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_results_and_aliasing_are_numpys(call, prepared):
    structure, kinds, expected = described(call, X)

    def f(x):
        found = described(call, x)
        assert found[:2] == (structure, kinds)
        return found[2]

    found = gr.prepare(f, engine="numpy")(X) if prepared else gr.vjp(f, X)[0]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-13, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.reshape(x.T, -1, copy=False),
        lambda x: np.reshape(x, -1, order="K"),
        lambda x: np.squeeze(x, 0),
        lambda x: np.transpose(x, (0, 1)),
        lambda x: np.diag(x),
        lambda x: np.diagonal(x, 0, 1, 1),
        lambda x: np.pad(x, -1),
        lambda x: np.pad(x, 1, "edge", constant_values=1),
        lambda x: np.pad(x, 1, "nothing"),
        lambda x: np.repeat(x, -1),
        lambda x: np.tile(x, -1),
        lambda x: np.take(x, 24),
        lambda x: np.take(x, np.array([1.0])),
        lambda x: np.split(x, 2, 1),
        lambda x: np.block([x, [x]]),
        lambda x: np.insert(x, 30, 1),
        lambda x: np.concatenate([x, x], dtype=int),
        lambda x: np.put(x * 1, [24], 1),
        lambda x: np.put(x * 1, [-25], 1),
        lambda x: np.copyto(x * 1, 1j),
        lambda x: np.geomspace(0, x),
    ],
)
def test_bad_input_raises_as_in_numpy(call):
    with pytest.raises((ValueError, TypeError, IndexError)) as plain:
        call(X)
    with pytest.raises(plain.type):
        gr.vjp(call, X)


WRITERS = [
    lambda a, v: np.copyto(a, v),
    lambda a, v: np.put(a, [2, 0], v),
    lambda a, v: np.put_along_axis(a, np.array([2, 0, 1]), v, 0),
    lambda a, v: np.putmask(a, v > 1, v),
    lambda a, v: np.place(a, v > 1, v),
]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_plain_target_takes_traced_values_but_not_tracked_ones(writer):
    def f(v):
        target = np.zeros(3)
        writer(target, v)
        return target + v

    prepared = gr.prepare(f, engine="numpy")
    for v in (np.array([1.0, 2.0, 3.0]), np.array([4.0, 0.0, 5.0])):
        np.testing.assert_array_equal(prepared(v), f(v))
    with pytest.raises(gr.EscapeError, match="plain array"):
        gr.vjp(f, v)


def test_what_a_triangle_or_diagonal_drops_gives_no_nan():
    x = np.array([[4.0, 0.0], [1.0, 4.0]])
    for keep, expected in ((np.tril, [[0.25, 0], [0.5, 0.25]]), (np.diagonal, np.eye(2) / 4)):
        found = gr.gradient(lambda x, keep=keep: np.sum(keep(np.sqrt(x))))(x)
        np.testing.assert_array_equal(found, expected)


def test_a_diagonal_is_read_only():
    def f(x):
        np.diagonal(x * 1)[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        gr.vjp(f, X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[np.flatnonzero(x > 1)],
        lambda x: np.argwhere(x > 1),
        lambda x: np.compress(x > 1, x),
        lambda x: np.trim_zeros(x),
        lambda x: np.delete(x, np.argmax(x)),
        lambda x: np.insert(x, np.argmax(x), 7),
        lambda x: np.roll(x, np.argmax(x)),
        lambda x: np.repeat(x, (x > 1) + 1),
        lambda x: np.take(x, np.argsort(x) + 2, mode="wrap"),
        lambda x: np.split(x, [np.argmax(x)])[1],
        lambda x: np.pad(x > 1, (np.argmax(x), 1), "reflect"),
        lambda x: np.arange(0, np.max(x), like=x),
        lambda x: np.full_like(np.ones(2), x[0]),
    ],
)
def test_a_prepared_call_follows_positions_that_depend_on_values(f, engine):
    prepared = gr.prepare(f, engine=engine)
    for x in np.array([[0.0, 2.0, 3.0], [4.0, 2.0, 0.0], [0.0, 5.0, 0.0]]):
        np.testing.assert_array_equal(prepared(x), f(x), strict=True)


def test_text_shows_the_values():
    def f(x):
        assert np.array2string(x, precision=1) == np.array2string(X, precision=1)
        return x

    gr.vjp(f, X)


def test_saving_is_refused():
    with pytest.raises(gr.NoRuleError, match="stop_gradient"):
        gr.vjp(lambda x: np.save(io.BytesIO(), x), X)
