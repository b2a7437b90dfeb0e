import contextlib
import functools
import multiprocessing
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import gradrules as gr
from gradrules.operators import dense

X, ZERO = np.array([0.3, 0.7, 1.1]), np.zeros(8)


def as_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def told(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return [w for w in seen if w.category is gr.DerivativeWarning]


def counted(f):
    def call(*args):
        call.count += 1
        return f(*args)

    call.count = 0
    return call


@pytest.mark.parametrize("rows", [1, 3, 500])
@pytest.mark.parametrize("options", [{}, {"progress": True}, {"backend": gr.Forward()}])
def test_a_jacobian_runs_its_function_once(rows, options):
    matrix = np.cos(np.arange(3.0 * rows)).reshape(rows, 3)
    f = counted(lambda x: (np.sin(matrix @ x), f.count))
    found, aux = gr.jacobian(f, has_aux=True, **options)(X)
    np.testing.assert_allclose(found, np.cos(matrix @ X)[:, None] * matrix, atol=1e-15)
    assert f.count == aux == 1


@pytest.mark.parametrize("wrap", [lambda f: f, gr.prepare])
def test_a_hessian_has_one_random_draw(wrap):
    rng = np.random.default_rng(0)
    found = wrap(gr.hessian(lambda x: rng.normal() * x.sum() ** 2))(np.ones(2500))
    assert (found == 2 * np.random.default_rng(0).normal()).all()


def test_a_constant_argument_is_written_to_once():
    def f(x, d):
        d *= 2
        return d * x

    assert gr.jacobian(f)(X, np.ones(3)).tolist() == (2 * np.eye(3)).tolist()


def fitted(p, data):
    return sum(p * t for t in data) + 0 * p


@pytest.mark.parametrize(
    "backend",
    [None, gr.Sparse(), gr.FiniteDifference(), gr.ComplexStep(), gr.Forward().fallback()],
)
def test_an_iterator_that_is_an_argument(backend):
    data = (t for t in (1.0, 2.0))
    found = gr.jacobian(fitted, backend=backend)(0 * X, data)
    np.testing.assert_allclose(as_dense(found), 3 * np.eye(3), atol=1e-10)
    assert list(data) == []


def test_the_leaves_of_a_result_share_a_run():
    f = counted(lambda x: {"a": x**2, "b": x.sum(), "c": (x[0] * x[:2], "text")})
    value, pullback = gr.vjp(f, X, backend=gr.Reverse().fallback())
    (found,) = pullback({"a": np.ones(3), "b": 2.0, "c": None})
    np.testing.assert_allclose(found, 2 * X + 2)
    assert f.count == 1
    np.testing.assert_equal(value, f(X))


def dropout():
    rng = np.random.default_rng(0)
    return lambda w: w * (rng.random(8) < 0.5)


def random_factor():
    rng = np.random.default_rng(0)
    return lambda w: w * rng.normal()


def minibatch():
    rng = np.random.default_rng(0)
    return lambda w: 2 * w[rng.permutation(8)]


def used_up():
    return functools.partial(fitted, data=iter([1.0, 2.0]))


def written_constant():
    scale = np.ones(8)
    return lambda w: w * np.multiply(scale, 2, out=scale)


def random_write():
    rng = np.random.default_rng(0)

    def f(w):
        y = w * 1.0
        view = y[:]
        y[rng.permutation(8)[:4]] = 0
        return view * 1.0

    return f


def random_argument_of_a_rule():
    rng = np.random.default_rng(0)
    scaled = gr.grad(lambda w, c: (w * c, lambda g: (g * c, None)))
    return lambda w: scaled(w, rng.random(8))


CHANGING = [
    *(dropout, random_factor, minibatch, used_up, written_constant, random_write),
    random_argument_of_a_rule,
]


def on_threads(f, backend=None):
    def call(x):
        with ThreadPoolExecutor(1) as pool:
            return gr.jacobian(f, backend=backend, executor=pool)(x)

    return call


RERUNNING = {
    "chunks": lambda f: gr.jacobian(f, backend=gr.Forward(3)),
    "sparse": lambda f: gr.jacobian(f, backend=gr.Sparse()),
    "generic": lambda f: gr.jacobian(f, backend=gr.Forward().fallback()),
    "differences": lambda f: gr.jacobian(f, backend=gr.FiniteDifference()),
    "threads": on_threads,
    "forward threads": lambda f: on_threads(f, gr.Forward()),
    "hessian": lambda f: gr.hessian(
        lambda w: np.cumsum(f(w))[::3] @ np.cumsum(w)[::3],
        backend=gr.SecondOrder(gr.Forward(3), gr.Reverse()),
    ),
}


@pytest.mark.parametrize("operator", RERUNNING.values(), ids=RERUNNING)
@pytest.mark.parametrize("make", CHANGING)
def test_another_run_is_told_where_the_values_agree(make, operator):
    (warning,) = [w for w in told(lambda: operator(make())(ZERO)) if "run again" in str(w.message)]
    assert warning.filename == __file__


def test_a_given_pattern_does_not_hide_the_first_run():
    with pytest.warns(gr.DerivativeWarning, match="run again"):
        gr.jacobian(used_up(), backend=gr.Sparse(pattern=np.eye(8)))(ZERO)


@pytest.mark.parametrize("make", [make for make in CHANGING if make is not written_constant])
def test_a_checkpoint_that_does_something_else(make):
    gradient = gr.gradient(lambda w: gr.checkpoint(make())(w) @ np.arange(8.0))
    prepared = gr.prepare(gradient, engine="numpy")
    for call in (gradient, prepared, prepared):
        (warning,) = told(lambda call=call: call(ZERO))
        assert "for its checkpoint" in str(warning.message)


def test_a_checkpoint_that_picks_another_argument():
    picks = iter([0, 1])
    block = gr.checkpoint(lambda *both: 2 * both[next(picks)])
    with pytest.warns(gr.DerivativeWarning, match="checkpoint"):
        gr.gradient(lambda w: block(w[0], w[1]))(ZERO)


class Busy:
    """It has a counter, a log, work arrays and a constant whose last digits vary."""

    def __init__(self):
        self.calls, self.log, self.work = iter(range(10**6)), [], np.zeros(8)

    def __call__(self, w):
        call = next(self.calls)
        if call % 2:
            self.log.append(gr.stop_gradient(np.sum(w * call)))
        self.work[:] = np.arange(8) * (1 + call % 3 * 2e-16)
        y = np.empty_like(w)
        y[:] = np.sin(w) * self.work
        self.work[:] = call
        return y


@pytest.mark.parametrize("name", sorted(RERUNNING.keys() - {"hessian"}))
def test_state_that_does_not_reach_the_result_is_healthy(name):
    expected = np.diag(np.arange(8.0))
    np.testing.assert_allclose(as_dense(RERUNNING[name](Busy())(ZERO)), expected, atol=1e-9)


def test_nested_checkpoints_with_such_state_are_healthy():
    busy = Busy()

    def outer(w):
        inner = gr.gradient(lambda v: np.sum(v * v * w))(np.ones(8))
        return gr.checkpoint(busy)(w) + inner

    def f(w):
        gr.gradient(lambda v: np.sum(v * w))(np.ones(8))
        return np.sum(gr.checkpoint(outer)(w))

    np.testing.assert_allclose(gr.gradient(f)(ZERO), np.arange(8) + 2)


def test_the_rerun_after_a_nan():
    rng = np.random.default_rng(0)

    def f(w):
        return np.append(np.sqrt(w[0]), w * rng.normal(size=8))

    with pytest.warns(gr.DerivativeWarning, match="run again"):
        gr.jacobian(f, backend=gr.Forward())(ZERO)


def test_an_error_in_a_later_run_names_the_cause():
    data = iter([1.0, 2.0])
    with pytest.raises(ValueError, match="had to be run again"):
        gr.jacobian(lambda p: np.stack([p * t for t in data]), backend=gr.Forward(1))(X)


def catching(x):
    with contextlib.suppress(TypeError):
        x.tobytes()
    return 2 * x


def drawing(x):
    return x * np.random.default_rng().normal()


def test_processes_send_back_their_warnings_and_fingerprints():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for backend in (None, gr.Forward()):
            for f, words in [(catching, "a handler caught"), (drawing, "run again")]:
                jacobian = gr.jacobian(f, backend=backend, executor=pool)
                (warning,) = told(functools.partial(jacobian, ZERO))
                assert words in str(warning.message)


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [1, 2000])
def test_a_tape_that_grows_too_long_is_given_up(rows, monkeypatch):
    monkeypatch.setattr(dense, "BATCH_ELEMENTS", 1 << 14)

    def simulate(p, rng=None):
        y = np.ones(2000) * p[0] * (1 if rng is None else rng.normal())
        for _ in range(200):
            y = y * np.exp(p[1] / 200)
        return y[:rows]

    found, peak = peak_of(lambda: gr.jacobian(simulate)(X[:2]))
    np.testing.assert_allclose(found, [[np.exp(0.7), 0.3 * np.exp(0.7)]] * rows)
    assert rows == 1 or peak < 50 * 8 * 2000
    with pytest.warns(gr.DerivativeWarning, match="run again"):
        gr.jacobian(simulate)(ZERO[:2], np.random.default_rng(0))


@pytest.mark.parametrize("name", ["chunks", "forward threads"])
def test_a_warning_that_only_a_later_chunk_finds(name):
    (warning,) = told(lambda: RERUNNING[name](lambda w: w if w[7] == 0 else 2 * w)(ZERO))
    assert "equality" in str(warning.message)


def test_a_tie_is_told_once_when_the_tape_is_given_up(monkeypatch):
    monkeypatch.setattr(dense, "BATCH_ELEMENTS", 1 << 10)

    def f(w):
        y = np.cumsum(w)
        for _ in range(100):
            y = gr.checkpoint(np.sin)(y) if w[7] == 0 else y
        return y

    (warning,) = told(lambda: gr.jacobian(f)(ZERO))
    assert "equality" in str(warning.message)


def in_place(terms):
    total = np.zeros_like(terms[0])
    for term in terms:
        total += term
    return total


@pytest.mark.parametrize("add", [sum, in_place])
def test_the_order_of_a_sum_does_not_count_but_its_terms_do(add):
    def jacobian(*runs):
        factors = iter(runs)
        return gr.jacobian(lambda x: add([k * x for k in next(factors)]), backend=gr.Forward(4))

    np.testing.assert_array_equal(jacobian([1, 2, 3], [3, 1, 2])(ZERO), 6 * np.eye(8))
    assert len(told(lambda: jacobian([1, 2, 3], [1, 2, 2])(ZERO))) == 1
