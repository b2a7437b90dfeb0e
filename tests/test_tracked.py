import copy
import math
import pickle

import numpy as np
import pytest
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
