"""What NumPy does differently on object arrays."""

import numpy as np
import pytest

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")
FINITE, WITH_NAN = np.array([1.0, 2.0, 0.5]), np.array([1.0, np.nan, 0.5])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.max(np.asarray(x)),
        lambda x: np.asarray(x).min(),
        lambda x: np.sort([x[0], x[1], x[2]])[0],
        lambda x: x[np.argmax(np.asarray(x))],
        lambda x: x[np.argmax([x[0], x[1], x[2]])],
        lambda x: np.maximum(np.asarray(x), 0.7).sum(),
        lambda x: np.fmax(np.asarray(x), 0.7).sum(),
        lambda x: np.clip(np.asarray(x), 0, 0.7).sum(),
        lambda x: np.nan_to_num(np.asarray(x)).sum(),
    ],
)
@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_nan_is_told(f, backend):
    gradient = gr.gradient(f, backend=backend)
    prepared = gr.prepare(gradient, engine="numpy")
    expected = gr.gradient(gr.overdub(f))(FINITE)
    assert gradient(FINITE).tolist() == prepared(FINITE).tolist() == expected.tolist()
    with pytest.warns(gr.DerivativeWarning, match="test_objects.py.* object array") as told:
        gradient(WITH_NAN)
    assert [each.category for each in told].count(gr.DerivativeWarning) == 1
    # `prepare` follows the source, so it makes no object array.
    followed = gr.gradient(gr.overdub(f), backend=backend)
    np.testing.assert_array_equal(prepared(WITH_NAN), followed(WITH_NAN))


@pytest.mark.parametrize("reduce", [np.nansum, np.nanmax, np.nanmean, np.nanmedian])
def test_what_skips_nan_is_right(reduce):
    found = gr.gradient(lambda x: reduce(np.asarray(x)))(WITH_NAN)
    assert found.tolist() == gr.gradient(reduce)(WITH_NAN).tolist()


def test_a_mask_of_nan_is_right():
    found = gr.gradient(lambda x: np.max(x[np.asarray(x) > 0]))(WITH_NAN)
    assert found.tolist() == [1, 0, 0]


def test_a_logical_function_is_told():
    with pytest.warns(gr.DerivativeWarning, match="not bools"):
        gr.gradient(lambda x: np.sum(x * np.logical_or(np.asarray(x), 0)))(FINITE)


def test_pythons_division_by_zero_is_explained():
    with pytest.raises(ZeroDivisionError) as raised:
        gr.gradient(lambda x: np.sum(1 / np.array([x, 0.0])))(1.0)
    assert "object arrays" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.max(np.asarray(x)),
        lambda x: np.max([x[0], x[1]]),
        lambda x: np.asarray(x).min(),
        lambda x: np.sort([x[0], x[1]])[0],
        lambda x: np.maximum(np.asarray(x), 1).sum(),
        lambda x: np.clip(np.asarray(x), 0, 1).sum(),
    ],
)
@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_a_tie_is_told(f, backend):
    gradient = gr.gradient(f, backend=backend)
    gradient(np.array([0.5, 2.0]))
    with pytest.warns(gr.DerivativeWarning, match="test_objects.py.* object array"):
        gradient(np.ones(2))
    followed = gr.gradient(gr.overdub(f), backend=backend)
    assert (
        gr.prepare(gradient, engine="numpy")(np.ones(2)).tolist() == followed(np.ones(2)).tolist()
    )


def test_a_tie_that_stays_one_is_right():
    assert gr.gradient(lambda x: np.max([2 * x, x + x]))(1.0) == 2


def test_a_mask_follows_the_convention_at_a_tie():
    def f(x):
        x = np.asarray(x)
        return np.sum(np.where(x > 1, x, 0))

    assert gr.gradient(f)(FINITE).tolist() == [0, 1, 0]


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
@pytest.mark.parametrize(
    ("test", "edge", "safe"),
    [
        (lambda x: np.any([x[0], x[1]]), [0.0, 0.0], [0.0, 1.0]),
        (lambda x: np.asarray(x).any(), [0.0, 0.0], [0.0, 1.0]),
        (lambda x: np.all([x[0], x[1]]), [1.0, 0.0], [1.0, 1.0]),
    ],
)
def test_a_zero_that_decides_any_or_all_is_told(test, edge, safe, backend):
    gradient = gr.gradient(lambda x: np.sum(np.sin(x)) if test(x) else 0.0, backend=backend)
    assert gradient(np.array(safe)) == pytest.approx(np.cos(safe))
    with pytest.warns(gr.DerivativeWarning, match="test_objects.py"):
        gradient(np.array(edge))
