import numpy as np
import pytest
from habits import assert_as_plain

import gradrules as gr

X = np.array([[0.7, -1.3, 2.2], [1.6, 0.4, -0.9]])


def _after(statement):
    """A function that runs a statement, and returns the array and an earlier view of it."""

    def f(x):
        view, z = x[::-1], x * (1 + 2j)
        exec(statement, {"x": x, "z": z, "np": np})
        return x, view, z.real * z.imag

    return f


EXPRESSIONS = [
    "x.T, x.mT, x.transpose(1, 0), x.swapaxes(0, 1), x[None].squeeze(), x.reshape(3, 2)",
    "x.ravel(), x.flatten('F'), x.copy(), x.view(), x.view(float), x.view(np.ndarray)",
    "x.sum(0), x.mean(), x.prod(1), x.max(0), x.min(), x.std(ddof=1), x.var(1)",
    "x.cumsum(), x.cumprod(1), x.trace(), x.diagonal(1), x.dot(x.T), x.repeat(2, 0)",
    "x.take([0, 2], 1), x.compress([True, False], 0), (x > 0).astype(int).choose([x, x**2])",
    "x.clip(0), x.clip(max=1), x.clip(-1, x[0, 0]), x.round(0) * x",
    "x.argmax(), x.argmin(0), x.argsort(), x.argpartition(1)[:, 1], x.nonzero(), x.all(), x.any()",
    "np.sort(x[0]).searchsorted(0.1) * x, x.real, x.imag, x.conj(), (x * 1j).conjugate().imag",
    "x.item(4), x.item(1, 2), x.item((0, 1)), x[:1, :1].item(), x[0, 0].item(), x.tolist()",
    "x * (type(x.argmax().item()) is int) * ((x > 0).tolist()[0][0] is True)",
    "x.flat[4], x.T.flat[-2], x.flat[1::2], x.flat[[[0], [5]]], list(x.T.flat), x.flat[:0]",
    "x.flat[x.argmax()], x.flat[x.ravel() > 0], len(x.flat), x.ravel() * x.flat, x.flat > 0",
    "x * x.flags.c_contiguous, x.T.flags['F'], x.strides, x.base is None, x[0].base is x",
    "x * x.itemsize, x.nbytes, x.size, x.ndim, x.to_device(x.device), x.setflags(write=True) or 0",
    "x.astype(float, 'F').ravel('K'), x.astype(float, copy=False) is x, x.astype(int)",
    "x.astype(complex, casting='safe').real, x.T.astype(float, 'C', copy=False).strides",
    "x.__array_namespace__().sin(x)",
    "(s := x[0, 1]).sum(), s.T, s.real, s.conj(), s.reshape(1), s.clip(0), s.flat[0], s.tolist()",
    "(s := x[0, 1]).view(), s.squeeze(), s.astype(float), s.is_integer(), s.flatten(), s.mean()",
]
STATEMENTS = [
    "x[0].fill(x[1, 1] ** 2)",
    "x.sort()",
    "x.T.sort(axis=1, kind='stable')",
    "x.partition(1)",
    "x.put([0, 4], x[1, :2] ** 2)",
    "x.real = x**2",
    "z.real = x**2; z.imag = x[0]",
    "x.flat[3] = x[0, 0] ** 2",
    "x.T.flat[::2] = x[0, :2] ** 2",
    "x.flat[x.argmax()] = 0; x.flat[[1, 2]] *= x[1, 1]",
    "x.flat = [x[0, 1], 2.0]",
    "x.view()[0] = 1; x.conj()[1, 0] = 2; x.flat[:][4] = 3",
    "x.clip(0, 1, x)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_methods_and_attributes(expression):
    assert_as_plain(eval(f"lambda x: ({expression})"), X)


@pytest.mark.parametrize("statement", STATEMENTS)
def test_methods_that_write(statement):
    assert_as_plain(_after(statement), X)


@pytest.mark.parametrize(
    ("plain", "kind"), [(np.ndarray, gr.TrackedArray), (np.float64, gr.TrackedScalar)]
)
def test_every_public_name_is_there(plain, kind):
    removed = ("itemset", "newbyteorder", "ptp")  # older versions list them, but they only raise
    names = [name for name in dir(plain) if not name.startswith("_") and name not in removed]
    assert [name for name in names if not hasattr(kind, name)] == []

    def probe(x):
        value = x if plain is np.ndarray else x[0, 0]
        assert {name for name in names if not hasattr(value, name)} <= {"ctypes", "data"}
        return x.sum()

    gr.gradient(probe)(X)


def test_a_scalar_does_not_pass_for_an_array():
    names = ("__len__", "__iter__", "dot", "mT", "add", "isnan", "sign", "values")
    assert not any(hasattr(gr.TrackedScalar, name) for name in names)


ON_BYTES = [
    lambda x: x.tobytes(),
    lambda x: x.dumps(),
    lambda x: x.view(np.int64).tolist(),
    lambda x: x[0, 0].view(np.int64),
    lambda x: x.getfield(np.int32, 4).tolist(),
    lambda x: x.byteswap().tobytes(),
    lambda x: bytes(x.data),
    lambda x: x[0, 0].hex(),
    lambda x: x[0, 0].as_integer_ratio(),
    lambda x: x.ctypes.shape[0],
]


def test_the_refusal_of_bytes_warns_against_a_cache():
    with pytest.raises(gr.EscapeError, match="key of a cache"):
        gr.gradient(lambda x: hash(x.tobytes()) * x.sum())(X)


@pytest.mark.parametrize("f", ON_BYTES)
def test_bytes_are_refused_if_tracked_and_guarded_if_traced(f):
    with pytest.raises(gr.EscapeError):
        gr.gradient(f)(X)
    prepared = gr.prepare(f, engine="numpy")
    for x in (X, X * 1.1):
        assert prepared(x) == f(x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.resize(6),
        lambda x: x.setfield(0, np.int32),
        lambda x: x.byteswap(inplace=True),
        lambda x: x.setflags(align=False),
        lambda x: x.ctypes,
        lambda x: np.lib.stride_tricks.as_strided(x[:, ::2], (2,), (16,)),
    ],
)
@pytest.mark.parametrize("transform", [gr.gradient, gr.prepare])
def test_what_cannot_be_followed_is_refused(f, transform):
    with pytest.raises(gr.GradRulesError):
        transform(lambda x: f(x * 2))(X)


def test_astype_checks_casting():
    with pytest.raises(TypeError, match="Cannot cast"):
        gr.gradient(lambda x: x.astype(np.float32, casting="safe").sum())(X)


def test_reading_the_layout_traces_again_for_another():
    prepared = gr.prepare(lambda x: x * x.flags.c_contiguous, engine="numpy")
    assert prepared(X).all()
    assert not prepared(np.asfortranarray(X)).any()


def test_an_array_can_be_made_read_only_and_writeable_again():
    def f(x):
        y = 2 * x
        y.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            y[0][0] = 0
        assert not y.flags.writeable
        y.setflags(write=True)
        y[0] = 0
        return y.sum()

    found = gr.gradient(f)(X)
    assert not found[0].any() and (found[1:] == 2).all()


def test_indexing_a_scalar_is_refused_by_name():
    with pytest.raises(gr.NoRuleError, match=r"not subscriptable.*gr\.overdub"):
        gr.gradient(lambda s: s[..., None].sum())(1.0)
